//! A thread in a trapped call: what its pointers hold, and which files its paths mean.
//!
//! `None` means that the call is bound to fail, or is about nothing that could be recorded.

use std::ffi::OsString;
use std::fs;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use journal::Recorder;
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::process::Pid;
use sys::descriptor::Descriptor;
use sys::memory::{Address, Memory};
use sys::seccomp::{Call, Trap};
use sys::stat::Stat;

use crate::relay::Relay;

/// The most symbolic links that a path may lead through; the kernel's limit.
const MAX_LINKS: usize = 40;

pub struct Caller<'a> {
    trap: &'a Trap,
    recorder: &'a Recorder,
    relay: Option<&'a Relay>,
    call: Call,
    thread: Pid,
    is_confined: bool,
}

impl<'a> Caller<'a> {
    pub fn new(
        trap: &'a Trap,
        recorder: &'a Recorder,
        relay: Option<&'a Relay>,
        call: Call,
        thread: Pid,
        is_confined: bool,
    ) -> Self {
        Self { trap, recorder, relay, call, thread, is_confined }
    }

    pub fn recorder(&self) -> &Recorder {
        self.recorder
    }

    /// Only a restarted job has one.
    pub fn relay(&self) -> Option<&Relay> {
        self.relay
    }

    pub fn call(&self) -> &Call {
        &self.call
    }

    pub fn thread(&self) -> Pid {
        self.thread
    }

    /// Whether it may have other mounts or fewer rights than this process.
    pub fn is_confined(&self) -> bool {
        self.is_confined
    }

    /// Whether it is still in the call, and so whether its id and its pointers still mean what they did.
    pub fn is_waiting(&self) -> bool {
        self.trap.is_waiting(&self.call)
    }

    /// Gives it a descriptor for `file`: `number`, or else the lowest that is free. Returns which.
    pub fn give(&self, file: BorrowedFd, number: Option<u32>, close_on_exec: bool) -> Result<i32, Errno> {
        self.trap.give(&self.call, file, number, close_on_exec)
    }

    pub fn descriptor(&self, number: u64) -> Descriptor {
        Descriptor { thread: self.thread, number: number as u32 }
    }

    /// Up to `length` bytes of its memory.
    fn some_bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        let length = Memory(self.thread).read_some(Address(address), &mut bytes).inspect_err(|error| {
            if error.kind() == std::io::ErrorKind::PermissionDenied {
                self.recorder.abandon(format!("process {} does not let its memory be read", self.thread));
            }
        });
        bytes.truncate(length.ok()?);
        Some(bytes)
    }

    pub fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        self.some_bytes(address, length).filter(|bytes| bytes.len() == length)
    }

    pub fn words(&self, address: u64, count: usize) -> Option<Vec<u64>> {
        let bytes = self.bytes(address, count * 8)?;
        Some(bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect())
    }

    pub fn text(&self, address: u64) -> Option<Vec<u8>> {
        [256, libc::PATH_MAX as usize].into_iter().find_map(|length| {
            let mut bytes = self.some_bytes(address, length)?;
            bytes.truncate(bytes.iter().position(|&byte| byte == 0)?);
            Some(bytes)
        })
    }

    pub fn path(&self, address: u64) -> Option<PathBuf> {
        self.text(address).map(|text| OsString::from_vec(text).into())
    }

    /// The real path of the name that `path` ends in, from the caller's descriptor `directory`.
    pub fn locate(&self, directory: u64, path: &Path) -> Option<PathBuf> {
        // In this process, `/proc/self` and `/dev/fd` would lead to the supervisor's own files.
        let own = ["/proc/self", "/proc/thread-self"].iter().find_map(|own| path.strip_prefix(own).ok());
        let (base, rest) = match (own, path.strip_prefix("/dev/fd"), path.strip_prefix("/")) {
            _ if path.as_os_str().is_empty() => return None,
            (Some(rest), ..) => (format!("/proc/{}", self.thread).into(), rest),
            (_, Ok(rest), _) => (format!("/proc/{}/fd", self.thread).into(), rest),
            _ if path.starts_with("/proc") => return None,
            (.., Ok(rest)) if self.is_confined => (format!("/proc/{}/root", self.thread).into(), rest),
            (.., Ok(rest)) => (PathBuf::from("/"), rest),
            _ if directory as i32 == libc::AT_FDCWD => (format!("/proc/{}/cwd", self.thread).into(), path),
            _ => (self.descriptor(directory).link(), path),
        };
        let (parent, name) = match rest.file_name() {
            Some(name) => (base.join(rest.parent()?), Some(name)),
            None => (base.join(rest), None),
        };
        let mut real = if path.is_relative() && name.is_some_and(|name| name == path) {
            fs::read_link(base).ok()?
        } else if let Some(real) = name.and_then(|_| without_links(&base, rest.parent()?)) {
            real
        } else {
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let parent = rustix::fs::open(&parent, flags, Mode::empty()).ok()?;
            fs::read_link(format!("/proc/self/fd/{}", parent.as_raw_fd())).ok()?
        };
        let identity = |path: &Path| Stat::cached(path).ok().map(|stat| stat.identity);
        if self.is_confined && identity(&real) != identity(&parent) && !real.starts_with("/dev") {
            self.recorder.abandon(format!("process {} changes files in a container", self.thread));
            return None;
        }
        real.extend(name);
        Some(real)
    }

    /// The same, but through any symbolic links at the end, and with what is there.
    pub fn follow(&self, directory: u64, path: &Path) -> Option<(PathBuf, Option<Stat>)> {
        let mut real = self.locate(directory, path)?;
        for _ in 0..MAX_LINKS {
            let found = Stat::of_name(&real).ok()?;
            if found.is_none_or(|found| found.kind != FileType::Symlink) {
                return Some((real, found));
            }
            let target = fs::read_link(&real).ok()?;
            // A link of the kernel's may lead to a pipe, or to a file that has lost the name which it shows.
            if real.starts_with("/proc") {
                let found = Stat::of_name(&target).ok()?.filter(|_| target.is_absolute())?;
                return (Stat::cached(&real).ok()?.identity == found.identity)
                    .then_some((target, Some(found)));
            }
            real = self.locate(directory, &real.parent()?.join(target))?;
        }
        None
    }
}

/// The real path of a `directory` below `base`, if it has no symbolic link in it. This spares a look-up in `/proc`.
fn without_links(base: &Path, directory: &Path) -> Option<PathBuf> {
    let mut real = if base == Path::new("/") { base.to_owned() } else { fs::read_link(base).ok()? };
    for component in directory.components().filter(|component| *component != Component::CurDir) {
        let Component::Normal(name) = component else { return None };
        real.push(name);
    }
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat2(CWD, &real, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).ok().map(|_| real)
}
