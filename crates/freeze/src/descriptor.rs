//! Descriptors, and the open file descriptions that they refer to.
//!
//! A capture takes a duplicate of every description in the job, once, and hands each to the module for its
//! kind. A restore opens them all in the calling process; each new process inherits them all, moves its own
//! into place and closes the rest.

mod description;
mod epoll;
mod event;
mod file;
mod inventory;
pub mod limit;
mod lock;
mod opened;
mod pipe;
mod renumbering;
mod socket_options;
mod table;
mod tcp;
pub mod terminal;
mod udp;
mod unix;

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use netvirt::{Aliases, Link};
use serde::{Deserialize, Serialize};

pub use self::description::Id;
pub use self::inventory::Inventory;
pub use self::opened::Opened;
pub use self::table::Table;
pub use self::tcp::live::closing_connections;
use crate::error::{During, Result};
use crate::files::sources::FileSources;
use crate::ipc::posix_queue::Queue;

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

impl Descriptions {
    /// The connections to other hosts, each with what this end has yet to read.
    pub fn links(&self) -> Vec<(Link, &[u8])> {
        self.tcp.links()
    }

    /// `reconnected` has a socket for each link. Adds to `created` any names that it makes in the file system.
    pub fn open(
        &self,
        files: FileSources,
        reconnected: HashMap<usize, OwnedFd>,
        aliases: &mut Aliases,
        created: &mut Vec<PathBuf>,
    ) -> Result<Opened> {
        let mut opened = Opened::new(self.flags.clone());
        self.files.iter().try_for_each(|file| file.restore(files, &mut opened))?;
        self.pipes.iter().try_for_each(|pipe| pipe.restore(&mut opened)).during("recreate a pipe")?;
        self.terminals.iter().try_for_each(|pty| pty.restore(&mut opened)).during("recreate a terminal")?;
        self.unix.restore(&mut opened, created).during("recreate a Unix socket")?;
        self.tcp.restore(reconnected, aliases, &mut opened).during("recreate a TCP socket")?;
        self.udp.iter().try_for_each(|socket| socket.restore(&mut opened)).during("recreate a UDP socket")?;
        self.epolls.iter().try_for_each(|epoll| epoll.create(&mut opened))?;
        for (id, event) in &self.events {
            opened.insert(*id, event.restore().during("recreate an eventfd, timerfd or signalfd")?)?;
        }
        opened.set_status_flags().during("set a descriptor's flags")?;
        Ok(opened)
    }

    pub fn ours(&self, opened: &Opened) -> Result<Vec<(u64, OwnedFd)>> {
        self.ours.iter().map(|&(label, id)| Ok((label, opened.get(id)?.try_clone_to_owned()?))).collect()
    }

    /// Whether a process has to open it by itself, within its namespaces.
    fn is_local(&self, id: Id) -> bool {
        self.process_files.contains_key(&id) || self.queue_ends.contains_key(&id)
    }
}
