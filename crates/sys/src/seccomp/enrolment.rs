//! How new processes put themselves under a supervisor's filter, and hand it their traps.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use super::{Filter, Rule, Trap, Wait};
use crate::passing;

/// A message is an error number, then any relayed rules. The trap and the relay's socket are attached to it.
const MAX_MESSAGE: usize = 4096;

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

/// The calls of a filter that are for a second supervisor.
#[derive(Debug)]
pub struct Relayed {
    /// Which calls those are.
    pub rules: Vec<Rule>,
    /// Where to pass them on to.
    pub socket: OwnedFd,
}

/// A new filter's trap, or why a process runs without the filter.
pub type Enrolled = Result<(Trap, Option<Relayed>), Errno>;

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
            Ok(trap) => self.send(&0i32.to_ne_bytes(), &[trap.as_fd()]),
            Err(error) => self.send(&error.raw_os_error().to_ne_bytes(), &[]),
        }
    }

    /// Installs the filter with more rules, for a second supervisor. A thread can have only one trap, so the first
    /// takes all calls, and passes those that are not its own on to `relay`.
    pub fn enrol_with(&self, rules: &[Rule], relay: BorrowedFd) -> io::Result<Trap> {
        let trap = Trap::install(&Filter::new(&[&self.rules, rules].concat()), Wait::Killable)?;
        let message =
            [&0i32.to_ne_bytes()[..], &rmp_serde::to_vec(rules).map_err(io::Error::other)?].concat();
        self.send(&message, &[trap.as_fd(), relay]).map(|()| trap)
    }

    fn send(&self, message: &[u8], descriptors: &[BorrowedFd]) -> io::Result<()> {
        passing::send(&self.socket, message, descriptors).map(drop)
    }
}

impl Iterator for Enrolments {
    type Item = Enrolled;

    /// Waits for the next process. There is none once the other end is closed.
    fn next(&mut self) -> Option<Enrolled> {
        let (mut message, mut descriptors) = ([0; MAX_MESSAGE], Vec::new());
        loop {
            match passing::receive(&self.0, &mut message, &mut descriptors).map_err(super::errno) {
                Ok(0) => return None,
                Ok(_) => break,
                Err(Errno::INTR) => {}
                Err(error) => return Some(Err(error)),
            }
        }
        let ((error, rules), mut descriptors) = (message.split_first_chunk()?, descriptors.into_iter());
        let Some(trap) = descriptors.next() else {
            return Some(Err(Errno::from_raw_os_error(i32::from_ne_bytes(*error))));
        };
        let relayed = descriptors.next().map(|socket| {
            rmp_serde::from_slice(rules).map(|rules| Relayed { rules, socket }).map_err(|_| Errno::BADMSG)
        });
        Some(relayed.transpose().map(|relayed| (trap.into(), relayed)))
    }
}
