//! Descriptors, and the open file descriptions that they refer to.
//!
//! A capture takes a duplicate of every description in the job, once, and hands each to the module for its
//! kind. A restore opens them all in the calling process; each new process inherits the lot, moves its own
//! into place and closes the rest.

mod census;
mod epoll;
mod event;
mod file;
mod lock;
mod pipe;
mod renumbering;
mod socket_options;
mod tcp;
pub mod terminal;
mod udp;
mod unix;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::PathBuf;

use netvirt::Aliases;
use netvirt::Link;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::process::{Resource, Rlimit, setrlimit};
use serde::{Deserialize, Serialize};

pub use self::census::{Census, way_out};
use crate::error::{During, Error, Result};
use crate::files::Files;
use crate::ipc::posix_queue::Queue;
use crate::remote::Remote;

/// Names one open file description within an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Id(usize);

/// Every open file description of a host, by kind.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Descriptions {
    /// The access mode and status flags of each.
    flags: BTreeMap<Id, u32>,
    files: Vec<file::OpenFile>,
    process_files: BTreeMap<Id, file::ProcessFile>,
    pipes: Vec<pipe::Pipe>,
    terminals: Vec<terminal::Terminal>,
    unix: unix::Sockets,
    tcp: tcp::Sockets,
    udp: Vec<udp::Socket>,
    epolls: Vec<epoll::Epoll>,
    events: Vec<(Id, event::Event)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub queues: Vec<Queue>,
    /// Each with the index of its queue.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    queue_ends: BTreeMap<Id, usize>,
    /// The caller's, by label.
    ours: Vec<(u64, Id)>,
}

/// One process's descriptors, by number.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Table(BTreeMap<RawFd, Slot>);

#[derive(Debug, Serialize, Deserialize)]
struct Slot {
    description: Id,
    close_on_exec: bool,
    locks: Vec<lock::Lock>,
}

/// The descriptions of an image, open again in the calling process.
pub struct Opened {
    descriptors: HashMap<Id, OwnedFd>,
}

impl Descriptions {
    /// The connections to other hosts, each with what this end has yet to read.
    pub fn links(&self) -> Vec<(Link, &[u8])> {
        self.tcp.links()
    }

    /// `reconnected` has a socket for each link. Adds to `created` any names that it makes in the file system.
    pub fn open(
        &self,
        files: Files,
        reconnected: HashMap<usize, OwnedFd>,
        aliases: &mut Aliases,
        created: &mut Vec<PathBuf>,
    ) -> Result<Opened> {
        let mut opened = Opened { descriptors: HashMap::new() };
        self.files.iter().try_for_each(|file| file.restore(self, files, &mut opened))?;
        self.pipes.iter().try_for_each(|pipe| pipe.restore(self, &mut opened)).during("recreate a pipe")?;
        self.terminals
            .iter()
            .try_for_each(|pty| pty.restore(self, &mut opened))
            .during("recreate a terminal")?;
        self.unix.restore(&mut opened, created).during("recreate a Unix socket")?;
        self.tcp.restore(reconnected, aliases, &mut opened).during("recreate a TCP socket")?;
        self.udp.iter().try_for_each(|socket| socket.restore(&mut opened)).during("recreate a UDP socket")?;
        self.epolls.iter().try_for_each(|epoll| epoll.create(&mut opened))?;
        for (id, event) in &self.events {
            opened.insert(*id, event.restore().during("recreate an eventfd, timerfd or signalfd")?)?;
        }
        for (&id, descriptor) in &opened.descriptors {
            if !self.flags(id).contains(OFlags::PATH) {
                rustix::fs::fcntl_setfl(descriptor, self.flags(id)).during("set a descriptor's flags")?;
            }
        }
        Ok(opened)
    }

    pub fn ours(&self, opened: &Opened) -> Result<Vec<(u64, OwnedFd)>> {
        self.ours.iter().map(|&(label, id)| Ok((label, opened.get(id)?.try_clone_to_owned()?))).collect()
    }

    /// The master of a process's controlling terminal, if that is among them.
    pub fn master_of(&self, device: u64) -> Option<Id> {
        self.terminals.iter().find_map(|terminal| terminal.master_if(device))
    }

    /// Whether a process has to open it by itself, within its namespaces.
    fn is_local(&self, id: Id) -> bool {
        self.process_files.contains_key(&id) || self.queue_ends.contains_key(&id)
    }

    fn flags(&self, id: Id) -> OFlags {
        OFlags::from_bits_retain(self.flags.get(&id).copied().unwrap_or(0))
    }
}

impl Opened {
    fn insert(&mut self, id: Id, descriptor: impl Into<OwnedFd>) -> Result<()> {
        self.descriptors.insert(id, descriptor.into());
        Ok(())
    }

    fn get(&self, id: Id) -> Result<BorrowedFd<'_>> {
        self.descriptors
            .get(&id)
            .map(AsFd::as_fd)
            .ok_or_else(|| Error::failed("the image lacks a description"))
    }
}

impl Table {
    /// Gives a process that has inherited `opened` these descriptors, and no others.
    pub fn install(&self, pid: i32, process: &Remote, all: &Descriptions, opened: &Opened) -> Result<()> {
        let mut wanted = BTreeMap::new();
        for (&number, slot) in self.0.iter().filter(|(_, slot)| !all.is_local(slot.description)) {
            wanted.insert(number, opened.get(slot.description)?.as_raw_fd());
        }
        let close_all_but = |kept: BTreeSet<RawFd>| {
            let mut first = 0;
            for kept in kept.into_iter().map(|number| number as u64).chain([u32::MAX.into()]) {
                if first < kept {
                    process.call(libc::SYS_close_range, &[first, kept - 1, 0])?;
                }
                first = kept + 1;
            }
            io::Result::Ok(())
        };
        for (from, to) in renumbering::order(&wanted) {
            match self.0.get(&to) {
                Some(slot) if from == to => slot.set_flag(process, to)?,
                Some(slot) => slot.place(process, from as u64, to)?,
                None => drop(process.call(libc::SYS_dup3, &[from as u64, to as u64, 0])?),
            }
        }
        close_all_but(wanted.into_keys().collect())?;
        for (&number, slot) in &self.0 {
            let flags = all.flags(slot.description);
            if let Some(file) = all.process_files.get(&slot.description) {
                file.restore(process, flags, number, slot)?;
            } else if let Some(queue) =
                all.queue_ends.get(&slot.description).and_then(|&at| all.queues.get(at))
            {
                slot.adopt(process, queue.open(process, flags).during("open a message queue")?, number)?;
            }
        }
        // Only now: closing any descriptor of a file drops the POSIX locks that the process has on it.
        for (&number, slot) in &self.0 {
            slot.locks.iter().try_for_each(|lock| lock.restore(process, number))?;
        }
        all.epolls.iter().try_for_each(|epoll| epoll.fill(pid, process))
    }
}

impl Slot {
    fn place(&self, process: &Remote, from: u64, number: RawFd) -> Result<()> {
        let flags = if self.close_on_exec { libc::O_CLOEXEC } else { 0 };
        let placed = process.call(libc::SYS_dup3, &[from, number as u64, flags as u64]);
        placed.map(drop).during(format_args!("give it descriptor {number}"))
    }

    /// The same for a descriptor that has just been opened, and may have that number already.
    fn adopt(&self, process: &Remote, new: u64, number: RawFd) -> Result<()> {
        if new == number as u64 {
            return self.set_flag(process, number);
        }
        self.place(process, new, number)?;
        Ok(process.call(libc::SYS_close, &[new]).map(drop)?)
    }

    fn set_flag(&self, process: &Remote, number: RawFd) -> Result<()> {
        Ok(process
            .call(libc::SYS_fcntl, &[number as u64, libc::F_SETFD as u64, self.close_on_exec.into()])
            .map(drop)?)
    }
}

/// Lifts the soft limit on open files for a while, since we hold every process's descriptors at once.
pub struct RaisedLimit(Rlimit);

impl RaisedLimit {
    pub fn new() -> Self {
        Self(sys::process::raise_file_limit())
    }
}

impl Drop for RaisedLimit {
    fn drop(&mut self) {
        let _ = setrlimit(Resource::Nofile, self.0);
    }
}

/// Refuses a job whose `count` files a restore could not hold all at once, under this host's limit.
pub fn require_room(count: usize) -> Result<()> {
    /// For the caller's own, and those that a restore has open for a moment.
    const RESERVE: u64 = 64;
    match rustix::process::getrlimit(Resource::Nofile).maximum {
        Some(limit) if count as u64 + RESERVE > limit => Err(Error::refused(
            "the job",
            format_args!(
                "a restart would need {} open files, and the limit is {limit}",
                count as u64 + RESERVE
            ),
            "raise the hard limit, which `ulimit -Hn` shows",
        )),
        _ => Ok(()),
    }
}

/// What `poll` says of a descriptor right now.
fn readiness(descriptor: impl AsFd) -> Result<PollFlags> {
    await_readiness(descriptor, PollFlags::IN | PollFlags::RDHUP, 0)
}

fn await_readiness(descriptor: impl AsFd, wanted: PollFlags, seconds: i64) -> Result<PollFlags> {
    let mut entry = [PollFd::new(&descriptor, wanted)];
    rustix::io::retry_on_intr(|| poll(&mut entry, Some(&Timespec { tv_sec: seconds, tv_nsec: 0 })))?;
    Ok(entry[0].revents())
}

fn address_taken(address: impl std::fmt::Display, error: rustix::io::Errno) -> Error {
    let help = "stop whatever has that address now, or restart on a host where the job can have it";
    Error::unfit(format_args!("the job's address {address} cannot be had: {error}"), help)
}
