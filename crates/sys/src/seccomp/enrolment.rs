//! How new processes put themselves under a supervisor's filter, and hand it their traps.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use super::{Filter, Rule, Trap, Wait};
use crate::passing;

/// The processes' end.
#[derive(Debug)]
pub struct Enrolment {
    rules: Vec<Rule>,
    filter: Filter,
    socket: OwnedFd,
}

/// The supervisor's end.
#[derive(Debug)]
pub struct Enrolments(OwnedFd);

/// A trap, and the socket that came with it. Or why a process runs without the filter.
pub type Enrolled = Result<(Trap, Option<OwnedFd>), Errno>;

impl Enrolment {
    /// Both ends, for a filter with these rules.
    pub fn new(rules: Vec<Rule>) -> io::Result<(Self, Enrolments)> {
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self { filter: Filter::new(&rules), rules, socket: ours }, Enrolments(theirs)))
    }

    /// Installs the filter, or tells the supervisor why that is impossible. Allocates nothing.
    pub fn enrol_alone(&self) -> io::Result<()> {
        match Trap::install(&self.filter, Wait::Killable) {
            Ok(trap) => self.send(0, &[trap.as_fd()]),
            Err(error) => self.send(error.raw_os_error(), &[]),
        }
    }

    /// Installs the filter with more rules, for a second supervisor. A thread can have only one trap, so the first
    /// takes all calls, and passes those that are not its own on to `relay`.
    pub fn enrol_with(&self, rules: &[Rule], relay: BorrowedFd) -> io::Result<Trap> {
        let trap = Trap::install(&Filter::new(&[&self.rules, rules].concat()), Wait::Killable)?;
        self.send(0, &[trap.as_fd(), relay]).map(|()| trap)
    }

    fn send(&self, error: i32, descriptors: &[BorrowedFd]) -> io::Result<()> {
        passing::send(&self.socket, &error.to_ne_bytes(), descriptors).map(drop)
    }
}

impl Iterator for Enrolments {
    type Item = Enrolled;

    /// Waits for the next process. There is none once the other end is closed.
    fn next(&mut self) -> Option<Enrolled> {
        let (mut error, mut descriptors) = ([0; 4], Vec::new());
        loop {
            match passing::receive(&self.0, &mut error, &mut descriptors).map_err(super::errno) {
                Ok(0) => return None,
                Ok(_) => break,
                Err(Errno::INTR) => {}
                Err(error) => return Some(Err(error)),
            }
        }
        let mut descriptors = descriptors.into_iter();
        let trap = descriptors.next().ok_or_else(|| Errno::from_raw_os_error(i32::from_ne_bytes(error)));
        Some(trap.map(|trap| (trap.into(), descriptors.next())))
    }
}
