//! The init of a restarted job's pid namespace, which answers the job's trapped calls about addresses and parents.
//!
//! It lives exactly as long as the ranks may, and waits for nothing but its one `poll`.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use netvirt::{Translations, Translator};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::process::Pid;
use sys::seccomp::{Answer, Call, Enrolment, Filter, Rule, Trap, Wait};
use sys::status::Status;

use crate::error::{During, Error, Result};
use crate::proc_links::ProcLinks;

/// What runs in the init.
pub struct Init {
    translator: Translator,
    /// What `getppid` gave the ranks before the restart. Their new parent is outside the namespace, and has no pid in
    /// it.
    parent: Option<i32>,
    control: UnixStream,
}

/// The other end of the init's control socket. The trap is sent over it once. Each later byte asks for the
/// [`Translations`].
#[derive(Debug)]
pub struct InitHandle(UnixStream);

impl InitHandle {
    /// Puts this process and its future offspring under the seccomp filter, and hands the trap to the init. With
    /// `files`, the file supervisor receives all trapped calls, and relays the init's to it.
    pub fn install_filter(&self, files: Option<&Enrolment>) -> io::Result<()> {
        let rules = [Translator::rules(), vec![Rule::trap(libc::SYS_getppid, &[])]].concat();
        let (inits_end, supervisors_end) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let trap = match files {
            Some(files) => files.enrol_with(&rules, supervisors_end.as_fd())?,
            None => Trap::install(&Filter::new(&rules), Wait::Interruptible)?,
        };
        if !trap.is_supported() {
            return Err(io::Error::other("the kernel is older than Linux 5.14"));
        }
        let descriptors = Vec::from_iter([trap.as_fd()].into_iter().chain(files.map(|_| inits_end.as_fd())));
        sys::passing::send(&self.0, &[0], &descriptors).map(drop)
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// With the ranks stopped, the init touches none of their sockets once this has returned.
    pub fn translations(&self) -> Result<Translations> {
        let ask = || -> Result<Translations> {
            (&self.0).write_all(&[0])?;
            rmp_serde::from_read(BufReader::new(&self.0)).map_err(Error::failed)
        };
        ask().during("reach the process that translates the job's addresses")
    }
}

impl Init {
    pub fn new(translator: Translator, parent: Option<i32>) -> io::Result<(Self, InitHandle)> {
        let (control, handle) = UnixStream::pair()?;
        Ok((Self { translator, parent, control }, InitHandle(handle)))
    }

    /// Every descriptor that it owns.
    pub fn descriptors(&mut self) -> Vec<RawFd> {
        [self.translator.descriptors(), vec![self.control.as_raw_fd()]].concat()
    }

    /// Once it has been given a trap, it returns only if the file supervisor has died. That kills the job, whose trapped
    /// calls would otherwise wait for ever, and with them a capture.
    pub fn run(mut self) {
        let mut received = Vec::<OwnedFd>::new();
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
        let (mut job_lives, mut handle_is_open) = (true, true);
        loop {
            let [trapped, asked] =
                self.wait([job_lives.then_some(calls), handle_is_open.then(|| self.control.as_fd())]);
            if relay.is_some() && trapped.contains(PollFlags::HUP) {
                return;
            }
            job_lives &= !trapped.contains(PollFlags::HUP);
            self.translator.serve(&trap);
            if trapped.contains(PollFlags::IN)
                && let Some(call) = receive()
            {
                self.handle(&trap, call);
            }
            if !asked.is_empty() {
                handle_is_open = self.send_translations().is_ok();
            }
        }
    }

    /// Waits until the translator has work or one of `own` is readable. Returns what each of `own` is ready for.
    fn wait(&self, own: [Option<BorrowedFd>; 2]) -> [PollFlags; 2] {
        let (translators, timeout) = self.translator.watched();
        let mut watched = Vec::from_iter(own.iter().flatten().map(|it| PollFd::new(it, PollFlags::IN)));
        watched.extend(translators);
        // Waking early does no harm.
        let _ =
            rustix::event::poll(&mut watched, timeout.and_then(|it| Timespec::try_from(it).ok()).as_ref());
        let mut ready = watched.iter().map(PollFd::revents);
        own.map(|descriptor| descriptor.and_then(|_| ready.next()).unwrap_or(PollFlags::empty()))
    }

    fn handle(&mut self, trap: &Trap, call: Call) {
        // A trapped call is the only sign of a new process that the init gets.
        let process = ProcLinks::own().and_then(|links| links.admit(call.thread?));
        if call.number == libc::SYS_getppid {
            let parent = self.parent.filter(|_| process.or(call.thread).is_some_and(is_sibling));
            trap.answer(&call, parent.map_or(Answer::Proceed, |parent| Answer::Value(parent.into())));
        } else {
            self.translator.handle(trap, call, process);
        }
    }

    fn send_translations(&mut self) -> io::Result<()> {
        self.control.read_exact(&mut [0])?;
        let mut handle = BufWriter::new(&self.control);
        rmp_serde::encode::write(&mut handle, &self.translator.translations()).map_err(io::Error::other)?;
        handle.flush()
    }
}

/// Whether a thread's process has the same parent as the init, as the ranks have.
fn is_sibling(thread: Pid) -> bool {
    let parent = |status: io::Result<Status>| status.ok()?.number("PPid");
    parent(Status::of(thread)).is_some_and(|its| Some(its) == parent(Status::in_directory("/proc/self")))
}
