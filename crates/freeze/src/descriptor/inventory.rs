//! Finds every open file description of a job, tells which descriptors share one, and sorts them by kind.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use netvirt::socket::Cookie;
use netvirt::{Alias, HostConnections, Pairing};
use rustix::fs::OFlags;
use rustix::net::AddressFamily;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use sys::kcmp::compare_descriptions;

use super::description::{Description, FdInfo, Id, ProcessFd, Protocol};
use super::table::Table;
use super::{Descriptions, epoll, event, file, lock, pipe, tcp, terminal, udp, unix};
use crate::error::{During, Error, Result, SAVE_IT_YOURSELF};
use crate::files::Identity;
use crate::files::collector::FileCollector;
use crate::ipc::posix_queue::{self, Queue};
use crate::stopped::StoppedProcess;

#[derive(Default)]
pub struct Inventory {
    all: Vec<Description>,
    /// Each list is sorted as `kcmp` sorts. It can be long, since all eventfds and their like are one file.
    by_file: HashMap<Identity, Vec<Id>>,
    ours: Vec<(u64, Id)>,
}

impl Inventory {
    pub fn add_process(&mut self, process: &StoppedProcess, known_as: i32) -> Result<Table> {
        let pidfd = pidfd_open(process.pid(), PidfdFlags::empty())?;
        let mut table = Table::default();
        for entry in fs::read_dir(format!("/proc/{}/fd", process.pid()))? {
            let Ok(number) = entry?.file_name().to_string_lossy().parse() else { continue };
            let duplicate = pidfd_getfd(&pidfd, number, PidfdGetfdFlags::empty());
            let description =
                self.add(duplicate.during(format_args!("take descriptor {number}"))?, process)?;
            description.add_descriptor(ProcessFd { process: process.pid(), known_as, number });

            let info = FdInfo::read(process.pid(), number)?;
            let close_on_exec = info.number("flags", 8)? & libc::O_CLOEXEC as u64 != 0;
            let locks = lock::Lock::capture(description, &info)?;
            table.insert(number, description.id(), close_on_exec, locks);
        }
        Ok(table)
    }

    pub fn add_ours(&mut self, ours: &[(u64, BorrowedFd)]) -> Result<()> {
        for (label, descriptor) in ours {
            let id = self.add(descriptor.try_clone_to_owned()?, "rankrun's link to a rank")?.id();
            self.ours.push((*label, id));
        }
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn settle(&self, aliases: &HashMap<Cookie, Alias>) -> Result<HostConnections> {
        tcp::live::settle(&self.tcp_sockets(aliases)?).during("empty the job's TCP send queues")
    }

    /// Has the module for each kind capture its descriptions. Describes the connections that leave the job in
    /// `outside`.
    pub fn capture(
        self,
        aliases: &HashMap<Cookie, Alias>,
        pairing: &Pairing,
        files: &mut FileCollector,
        outside: &mut Vec<String>,
    ) -> Result<(Descriptions, terminal::Masters)> {
        let mut all = Descriptions { ours: self.ours.clone(), ..Descriptions::default() };
        let [mut pipes, mut terminals, mut unix] = [const { Vec::new() }; 3];
        let mut queues = HashMap::new();
        for description in &self.all {
            all.flags.insert(description.id(), description.flags().bits());
            let (kind, name) = (description.metadata().file_type(), description.shown_as().to_string_lossy());
            let mut sort = || -> Result<()> {
                match name.strip_prefix("anon_inode:") {
                    _ if description.flags().contains(OFlags::ASYNC) => {
                        return Err(description.refused("set to raise SIGIO", SAVE_IT_YOURSELF));
                    }
                    Some("[eventpoll]") => all.epolls.push(epoll::Epoll::capture(description)?),
                    Some(kind) => {
                        all.events.push((description.id(), event::Event::capture(description, kind)?))
                    }
                    None if kind.is_fifo() => pipes.push(description),
                    None if terminal::is_pseudo_terminal(description) => terminals.push(description),
                    None if kind.is_socket() => match description.protocol()? {
                        Protocol::Unix => unix.push(description),
                        Protocol::Tcp => {}
                        Protocol::Udp => all.udp.push(udp::Socket::capture(description)?),
                        // The C library has such a socket for as long as it takes to list the network interfaces.
                        Protocol::Other(family) if family == AddressFamily::NETLINK.as_raw() => {
                            return Err(Error::not_now(format_args!(
                                "{} has a netlink socket open",
                                description.holder()
                            )));
                        }
                        Protocol::Other(family) => {
                            let what = format!("a socket of family {family} that is not TCP or UDP");
                            return Err(description.refused(what, SAVE_IT_YOURSELF));
                        }
                    },
                    None if kind.is_file() && posix_queue::is_queue(description.as_fd()) => {
                        let index = *queues.entry(description.metadata().ino()).or_insert(all.queues.len());
                        if index == all.queues.len() {
                            let refused =
                                || description.refused("a message queue with mq_notify", SAVE_IT_YOURSELF);
                            all.queues.push(
                                Queue::capture(description.as_fd(), description.shown_as())?
                                    .ok_or_else(refused)?,
                            );
                        }
                        all.queue_ends.insert(description.id(), index);
                    }
                    None => match file::ProcessFile::capture(description) {
                        Some(file) => drop(all.process_files.insert(description.id(), file)),
                        None => all.files.push(file::OpenFile::capture(description, files)?),
                    },
                }
                Ok(())
            };
            sort().during(format_args!("save {name}, held by {}", description.holder()))?;
        }
        // First, since a pipe or a terminal whose other end is on its way through one seems to lead out of the job.
        all.unix = unix::Sockets::capture(&unix, outside).during("save a Unix socket")?;
        all.pipes = pipe::capture(&pipes).during("save a pipe")?;
        all.tcp = tcp::Sockets::capture(&self.tcp_sockets(aliases)?, pairing, outside)
            .during("save a TCP socket")?;
        let masters;
        (all.terminals, masters) = terminal::capture(&terminals).during("save a terminal")?;
        Ok((all, masters))
    }

    fn tcp_sockets(&self, aliases: &HashMap<Cookie, Alias>) -> Result<Vec<tcp::live::LiveSocket<'_>>> {
        let sockets = self.all.iter().filter(|description| description.metadata().file_type().is_socket());
        let tcp: Vec<_> =
            sockets.filter(|description| matches!(description.protocol(), Ok(Protocol::Tcp))).collect();
        tcp::live::examine(&tcp, aliases).during("examine a TCP socket")
    }

    fn add(&mut self, descriptor: OwnedFd, holder: impl Display) -> Result<&mut Description> {
        let file = File::from(descriptor);
        let metadata = file.metadata()?;
        let candidates = self.by_file.entry(Identity::from(&metadata)).or_default();
        let mut failure = Ok(());
        let position = candidates.binary_search_by(|&Id(index)| {
            compare_descriptions(self.all[index].as_fd(), file.as_fd()).unwrap_or_else(|error| {
                failure = Err(error);
                Ordering::Equal
            })
        });
        let id = Id(self.all.len());
        match failure.during("compare descriptors").map(|()| position)? {
            Ok(known) => return Ok(&mut self.all[candidates[known].0]),
            Err(position) => candidates.insert(position, id),
        }
        self.all.push(Description::new(id, file, metadata, holder.to_string())?);
        Ok(&mut self.all[id.0])
    }
}
