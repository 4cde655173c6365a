//! The supervisor: answers a restarted job's calls about addresses, and its neighbours' questions.
//!
//! It is the init of the ranks' pid namespace, so it lives exactly as long as they may. It has one thread,
//! and waits for nothing but its one `poll`. A signal or a snapshot can interrupt a trapped call at any
//! point, after which the call comes again: so every handler can be repeated.

mod accept;
mod bind;
mod caller;
mod connect;
mod interfaces;

use std::collections::HashMap;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use serde::{Deserialize, Serialize};
use sys::seccomp::{Answer, Call, Enrolment, Filter, Rule, Test, Trap, Wait};

use self::accept::Reception;
use self::caller::Caller;
use self::connect::Lookup;
use super::aliases::{Aliases, Cookie};
use super::door::Neighbourhood;
use super::homes::Homes;
use super::{Alias, wait};
use crate::arch::{self, SocketCall};
use crate::error::{During, Error, Result};
use crate::proc_links::ProcLinks;

/// How often calls that are kept waiting are checked for having timed out or been interrupted.
const TICK: Duration = Duration::from_millis(250);

pub struct Supervisor {
    around: Neighbourhood,
    aliases: Aliases,
    control: UnixStream,
    /// At most one for each thread of the job.
    lookups: Vec<Lookup>,
    reception: Reception,
}

/// The other end of a supervisor, for the ranks' parent.
#[derive(Debug)]
pub struct Control(UnixStream);

/// What a snapshot needs from a supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub aliases: HashMap<Cookie, Alias>,
    pub homes: Homes,
    /// Whether it holds a connection that no rank has been given yet.
    pub holds_connection: bool,
}

impl Report {
    pub fn of_unmoved_ranks() -> Result<Self> {
        Ok(Self { aliases: HashMap::new(), homes: Homes::here()?, holds_connection: false })
    }
}

impl Control {
    /// Traps the calls of this process and its offspring, and hands the trap to the supervisor. With `files`, the
    /// supervisor of files receives all calls, and relays ours.
    pub fn arm(&self, files: Option<&Enrolment>) -> io::Result<()> {
        let calls = arch::SOCKET_CALLS.iter().map(|&(number, _)| Rule::trap(number, &[]));
        let requests =
            interfaces::REQUESTS.map(|request| Rule::trap(libc::SYS_ioctl, &[Test::Is(1, request)]));
        let rules = Vec::from_iter(calls.chain(requests));
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let trap = match files {
            Some(files) => files.enrol_with(&rules, theirs.as_fd())?,
            None => Trap::install(&Filter::new(&rules), Wait::Interruptible)?,
        };
        if !trap.is_supported() {
            return Err(io::Error::other("the kernel is older than Linux 5.14"));
        }
        let descriptors = Vec::from_iter([trap.as_fd()].into_iter().chain(files.map(|_| ours.as_fd())));
        sys::passing::send(&self.0, &[0], &descriptors).map(drop)
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// With the ranks stopped, the supervisor touches none of their sockets once this has returned.
    pub fn report(&self) -> Result<Report> {
        let ask = || -> Result<Report> {
            (&self.0).write_all(&[0])?;
            rmp_serde::from_read(BufReader::new(&self.0)).map_err(Error::failed)
        };
        ask().during("reach the process that translates the job's addresses")
    }
}

impl Supervisor {
    pub fn new(around: Neighbourhood, aliases: Aliases) -> io::Result<(Self, Control)> {
        let (control, far) = UnixStream::pair()?;
        Ok((
            Self { around, aliases, control, lookups: Vec::new(), reception: Reception::default() },
            Control(far),
        ))
    }

    /// Every descriptor that it owns.
    pub fn descriptors(&mut self) -> Vec<RawFd> {
        [[self.around.porch.clear(), self.control.as_raw_fd()], self.aliases.descriptors()].concat()
    }

    /// Never returns once it has been given a trap.
    pub fn run(mut self) {
        let mut received = Vec::new();
        let _ = sys::passing::receive(&self.control, &mut [0], &mut received);
        let mut received = received.into_iter();
        let (Some(trap), relay) = (received.next().map(Trap::from), received.next()) else { return };
        let calls = relay.as_ref().map_or(trap.as_fd(), AsFd::as_fd);
        let receive = || match &relay {
            Some(relay) => {
                let mut bytes = [0; _];
                (rustix::io::read(relay, &mut bytes).ok()? == bytes.len()).then(|| Call::from_bytes(bytes))
            }
            None => trap.receive().ok(),
        };
        let (mut job_lives, mut parent_listens) = (true, true);
        loop {
            let [trapped, asked] = self.wait([(calls, job_lives), (self.control.as_fd(), parent_listens)]);
            job_lives &= !trapped.contains(PollFlags::HUP);
            self.serve_accepts(&trap);
            if trapped.contains(PollFlags::IN)
                && let Some(call) = receive()
                && let Some(answer) = self.handle(&trap, call)
            {
                trap.answer(&call, answer);
            }
            self.answer_neighbours();
            self.serve_lookups(&trap);
            if !asked.is_empty() {
                parent_listens = self.report().is_ok();
            }
        }
    }

    /// Waits for anything to do, and returns what each of `chief` is ready for, if it is still wanted.
    fn wait(&self, chief: [(BorrowedFd, bool); 2]) -> [PollFlags; 2] {
        let wanted = chief.iter().filter(|(_, wanted)| *wanted);
        let mut watched: Vec<_> =
            wanted.map(|(descriptor, _)| PollFd::new(descriptor, PollFlags::IN)).collect();
        let idle = watched.len();
        watched.extend(self.lookups.iter().filter_map(Lookup::watched).chain(self.reception.watched()));
        let limit = (watched.len() > idle).then_some(TICK);
        watched.extend(self.around.porch.watched());
        wait(&mut watched, limit);
        let mut ready = watched.iter().map(PollFd::revents);
        chief.map(|(_, wanted)| wanted.then(|| ready.next()).flatten().unwrap_or(PollFlags::empty()))
    }

    /// Returns no answer if one has been given, or is to come later.
    fn handle(&mut self, trap: &Trap, call: Call) -> Option<Answer> {
        // A trapped call is the only sign that we get of a new process.
        let process = ProcLinks::own().and_then(|links| links.admit(call.thread?));
        if call.number == libc::SYS_ioctl {
            return Some(self.show_interfaces(trap, &call));
        }
        let kind = arch::SOCKET_CALLS.iter().find(|(number, _)| *number == call.number);
        // Whatever is not a TCP socket is the kernel's business.
        let (Some(&(_, kind)), Some(caller)) = (kind, Caller::of(trap, call, process)) else {
            return Some(Answer::Proceed);
        };
        let outcome = match kind {
            SocketCall::Bind => self.bind(&caller).map(Some),
            SocketCall::Listen => self.listen(&caller).map(Some),
            SocketCall::Connect => self.connect(trap, caller),
            SocketCall::Accept => self.accept(trap, caller, 0),
            SocketCall::AcceptWithFlags => self.accept(trap, caller, call.arguments[3] as u32),
            SocketCall::OwnName => self.tell_name(trap, &caller).map(Some),
            SocketCall::PeerName => self.tell_peer(trap, &caller).map(Some),
        };
        outcome.unwrap_or_else(|error| Some(Answer::Fail(error)))
    }

    fn report(&mut self) -> io::Result<()> {
        self.control.read_exact(&mut [0])?;
        let holds_connection = self.reception.holds_connection(&mut self.aliases);
        let report = Report {
            aliases: self.aliases.all().clone(),
            homes: self.around.homes.clone(),
            holds_connection,
        };
        let mut parent = BufWriter::new(&self.control);
        rmp_serde::encode::write(&mut parent, &report).map_err(io::Error::other)?;
        parent.flush()
    }
}
