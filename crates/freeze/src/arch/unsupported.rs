//! Architectures without a port: every way in is refused, and the types have no values.

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use sys::memory::{Address, Memory};
use sys::trace::Tracee;

use crate::error::{Error, Result};

pub const SYSCALL_INSTRUCTION: &[u8] = &[];

pub const POLL: Option<libc::c_long> = None;
pub const EPOLL_WAIT: Option<libc::c_long> = None;

fn refusal() -> Error {
    let why = format!("memory images work on x86-64 only, and this host is {}", std::env::consts::ARCH);
    Error::unfit(why, "have the program save itself, with rankrun's library and --checkpoint-mode app")
}

pub fn require_support() -> Result<()> {
    Err(refusal())
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Registers {}

impl Registers {
    pub fn read(_: Tracee) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn write(&self, _: Tracee) -> io::Result<()> {
        match *self {}
    }

    pub fn instruction(&self) -> Address {
        match *self {}
    }

    pub fn stack(&self) -> Address {
        match *self {}
    }

    pub fn jump(&mut self, _: Address) {
        match *self {}
    }

    pub fn prepare_call(&mut self, _: Address, _: libc::c_long, _: &[u64]) {
        match *self {}
    }

    pub fn call(&self) -> Option<libc::c_long> {
        match *self {}
    }

    pub fn call_in_code(&self, _: Memory) -> Option<libc::c_long> {
        match *self {}
    }

    pub fn arguments(&self) -> [u64; 6] {
        match *self {}
    }

    pub fn mark_call(&mut self) {
        match *self {}
    }

    pub fn is_call_marked(&self) -> bool {
        match *self {}
    }

    pub fn set_call(&mut self, _: libc::c_long) {
        match *self {}
    }

    pub fn result(&self) -> i64 {
        match *self {}
    }

    pub fn set_result(&mut self, _: i64) {
        match *self {}
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ExtendedState {}

impl ExtendedState {
    pub fn read(_: Tracee) -> Result<Self> {
        Err(refusal())
    }

    pub fn check(&self) -> Result<()> {
        match *self {}
    }

    pub fn write(&self, _: Tracee) -> Result<()> {
        match *self {}
    }
}

pub fn widen_trampolines(_: Memory, _: Range<Address>, _: &[Address]) -> Result<()> {
    Err(refusal())
}

pub fn signal_frame_size() -> u64 {
    0
}

pub fn enabled_features(_: impl FnOnce(libc::c_long, u64) -> io::Result<u64>) -> u64 {
    0
}

pub fn enable_features(_: u64, _: impl FnOnce(libc::c_long, &[u64]) -> io::Result<u64>) -> io::Result<()> {
    Ok(())
}

pub fn instruction_sets() -> Result<Vec<String>> {
    Err(refusal())
}

pub fn may_be_used(_: &str, _: u64) -> bool {
    true
}

pub struct CpuMask;

impl CpuMask {
    pub fn in_environment(_: &[u8]) -> Self {
        Self
    }

    pub fn hides(&self, _: &str) -> bool {
        false
    }

    pub fn variable_for(_: &[&str]) -> String {
        String::new()
    }
}

pub mod vdso {
    use sys::memory::Address;

    pub const FUNCTIONS: [(&str, libc::c_long); 0] = [];
    pub const NEAR_JUMP: usize = 0;
    pub const THUNK: usize = 1;

    pub fn near_jump(_: usize, _: usize) -> [u8; NEAR_JUMP] {
        []
    }

    pub fn jump_thunk(_: Address) -> [u8; THUNK] {
        [0]
    }

    pub fn call_thunk(_: libc::c_long) -> [u8; THUNK] {
        [0]
    }

    pub fn forget_counter(_: &mut [u8]) {}

    pub fn drop_rdpid(_: &mut [u8]) {}

    pub struct SignalFrame {
        pub slot: Address,
        pub instruction: Address,
        pub stack: Address,
    }

    pub fn signal_frames(_: Address, _: &[u8]) -> Vec<SignalFrame> {
        Vec::new()
    }
}
