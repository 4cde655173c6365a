//! Finds every open file description of a job, tells which descriptors share one, and sorts them by kind.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::fmt::Display;
use std::fs::{self, File, Metadata};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;

use netvirt::Alias;
use netvirt::socket::Cookie;
use netvirt::{HostConnections, Pairing};
use rustix::fs::OFlags;
use rustix::net::{AddressFamily, SocketType, ipproto, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use sys::kcmp::compare_descriptions;

use super::{Descriptions, Id, Slot, Table, epoll, event, file, lock, pipe, tcp, terminal, udp, unix};
use crate::capture::Shared;
use crate::error::{CLOSE_IT, During, Error, Result, SAVE_IT_YOURSELF};
use crate::files::Identity;
use crate::ipc::posix_queue::{self, Queue};
use crate::stop::Stopped;

#[derive(Default)]
pub struct Census {
    held: Vec<Held>,
    /// In the kernel's order, since all eventfds and their like are one file.
    by_file: HashMap<Identity, Vec<Id>>,
    ours: Vec<(u64, Id)>,
}

enum Protocol {
    Unix,
    Tcp,
    Udp,
    Other(u16),
}

/// Our duplicate of one description. Its offset and flags are the job's own, so it must be left as it is.
pub(super) struct Held {
    pub id: Id,
    file: File,
    pub metadata: Metadata,
    pub flags: OFlags,
    /// What its link in `/proc` says.
    pub shown_as: PathBuf,
    /// Who has it, for messages.
    pub holder: String,
    pub places: Vec<Place>,
}

/// A descriptor in some process.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub process: Pid,
    /// The process's pid as it knows it.
    pub known_as: i32,
    pub number: RawFd,
}

/// The text of a descriptor's `fdinfo`.
pub(super) struct Info(String);

impl Census {
    pub fn add_process(&mut self, process: &Stopped, known_as: i32) -> Result<Table> {
        let pidfd = pidfd_open(process.pid, PidfdFlags::empty())?;
        let mut table = Table::default();
        for entry in fs::read_dir(format!("/proc/{}/fd", process.pid))? {
            let Ok(number) = entry?.file_name().to_string_lossy().parse() else { continue };
            let duplicate = pidfd_getfd(&pidfd, number, PidfdGetfdFlags::empty());
            let held = self.add(duplicate.during(format_args!("take descriptor {number}"))?, process)?;
            held.places.push(Place { process: process.pid, known_as, number });

            let info = Info::read(process.pid, number)?;
            let close_on_exec = info.number("flags", 8)? & libc::O_CLOEXEC as u64 != 0;
            let locks = lock::Lock::capture(held, &info)?;
            table.0.insert(number, Slot { description: held.id, close_on_exec, locks });
        }
        Ok(table)
    }

    pub fn add_ours(&mut self, ours: &[(u64, BorrowedFd)]) -> Result<()> {
        for (label, descriptor) in ours {
            let id = self.add(descriptor.try_clone_to_owned()?, "rankrun's link to a rank")?.id;
            self.ours.push((*label, id));
        }
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.held.len()
    }

    pub fn settle(&self, aliases: &HashMap<Cookie, Alias>) -> Result<HostConnections> {
        tcp::live::settle(&self.tcp_sockets(aliases)?).during("empty the job's TCP send queues")
    }

    pub fn capture(
        self,
        aliases: &HashMap<Cookie, Alias>,
        pairing: &Pairing,
        shared: &mut Shared,
    ) -> Result<Descriptions> {
        let mut all = Descriptions { ours: self.ours.clone(), ..Descriptions::default() };
        let [mut pipes, mut terminals, mut unix] = [const { Vec::new() }; 3];
        let mut queues = HashMap::new();
        for held in &self.held {
            all.flags.insert(held.id, held.flags.bits());
            let (kind, name) = (held.metadata.file_type(), held.shown_as.to_string_lossy());
            let mut sort = || -> Result<()> {
                match name.strip_prefix("anon_inode:") {
                    _ if held.flags.contains(OFlags::ASYNC) => {
                        return Err(held.refused("set to raise SIGIO", SAVE_IT_YOURSELF));
                    }
                    Some("[eventpoll]") => all.epolls.push(epoll::Epoll::capture(held)?),
                    Some(kind) => all.events.push((held.id, event::Event::capture(held, kind)?)),
                    None if kind.is_fifo() => pipes.push(held),
                    None if terminal::is_pseudo_terminal(held) => terminals.push(held),
                    None if kind.is_socket() => match held.protocol()? {
                        Protocol::Unix => unix.push(held),
                        Protocol::Tcp => {}
                        Protocol::Udp => all.udp.push(udp::Socket::capture(held)?),
                        // The C library has one for as long as it takes to list the network interfaces.
                        Protocol::Other(family) if family == AddressFamily::NETLINK.as_raw() => {
                            return Err(Error::not_now(format_args!(
                                "{} has a netlink socket open",
                                held.holder
                            )));
                        }
                        Protocol::Other(family) => {
                            let what = format!("a socket of family {family} that is not TCP or UDP");
                            return Err(held.refused(what, SAVE_IT_YOURSELF));
                        }
                    },
                    None if kind.is_file() && posix_queue::is_queue(held.as_fd()) => {
                        let index = *queues.entry(held.metadata.ino()).or_insert(all.queues.len());
                        if index == all.queues.len() {
                            let refused = || held.refused("a message queue with mq_notify", SAVE_IT_YOURSELF);
                            all.queues
                                .push(Queue::capture(held.as_fd(), &held.shown_as)?.ok_or_else(refused)?);
                        }
                        all.queue_ends.insert(held.id, index);
                    }
                    None => match file::ProcessFile::capture(held) {
                        Some(file) => drop(all.process_files.insert(held.id, file)),
                        None => all.files.push(file::OpenFile::capture(held, shared)?),
                    },
                }
                Ok(())
            };
            sort().during(format_args!("save {name}, held by {}", held.holder))?;
        }
        all.pipes = pipe::capture(&pipes).during("save a pipe")?;
        all.unix = unix::Sockets::capture(&unix, &mut shared.outside).during("save a Unix socket")?;
        all.tcp = tcp::Sockets::capture(&self.tcp_sockets(aliases)?, pairing, &mut shared.outside)
            .during("save a TCP socket")?;
        all.terminals = terminal::capture(&terminals).during("save a terminal")?;
        Ok(all)
    }

    fn tcp_sockets(&self, aliases: &HashMap<Cookie, Alias>) -> Result<Vec<tcp::live::Live<'_>>> {
        let sockets = self.held.iter().filter(|held| held.metadata.file_type().is_socket());
        let tcp: Vec<_> = sockets.filter(|held| matches!(held.protocol(), Ok(Protocol::Tcp))).collect();
        tcp::live::examine(&tcp, aliases).during("examine a TCP socket")
    }

    fn add(&mut self, descriptor: OwnedFd, holder: impl Display) -> Result<&mut Held> {
        let file = File::from(descriptor);
        let metadata = file.metadata()?;
        let candidates = self.by_file.entry(Identity::from(&metadata)).or_default();
        let mut failure = Ok(());
        let position = candidates.binary_search_by(|&Id(index)| {
            compare_descriptions(self.held[index].as_fd(), file.as_fd()).unwrap_or_else(|error| {
                failure = Err(error);
                Ordering::Equal
            })
        });
        let id = Id(self.held.len());
        match failure.during("compare descriptors").map(|()| position)? {
            Ok(known) => return Ok(&mut self.held[candidates[known].0]),
            Err(position) => candidates.insert(position, id),
        }
        let flags = rustix::fs::fcntl_getfl(&file)?;
        let shown_as = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        self.held.push(Held {
            id,
            file,
            metadata,
            flags,
            shown_as,
            holder: holder.to_string(),
            places: Vec::new(),
        });
        Ok(&mut self.held[id.0])
    }
}

impl Held {
    pub fn info(&self) -> Result<Info> {
        Info::read(rustix::process::getpid(), self.file.as_raw_fd())
    }

    /// Whether some process of the job holds it, rather than the caller alone.
    pub fn is_the_jobs(&self) -> bool {
        !self.places.is_empty()
    }

    fn protocol(&self) -> Result<Protocol> {
        let is_raw = sockopt::socket_type(self)? == SocketType::RAW;
        Ok(match (sockopt::socket_domain(self)?, sockopt::socket_protocol(self)?) {
            (AddressFamily::UNIX, _) => Protocol::Unix,
            (AddressFamily::INET | AddressFamily::INET6, Some(ipproto::TCP)) if !is_raw => Protocol::Tcp,
            (AddressFamily::INET | AddressFamily::INET6, Some(ipproto::UDP)) if !is_raw => Protocol::Udp,
            (family, _) => Protocol::Other(family.as_raw()),
        })
    }

    pub fn is_readable(&self) -> bool {
        self.flags & OFlags::ACCMODE != OFlags::WRONLY
    }

    pub fn is_writable(&self) -> bool {
        self.flags & OFlags::ACCMODE != OFlags::RDONLY
    }

    /// Refuses it for being `what`.
    pub fn refused(&self, what: impl Display, help: &'static str) -> Error {
        match self.places.first() {
            Some(place) => {
                Error::refused(&self.holder, format_args!("descriptor {} is {what}", place.number), help)
            }
            None => Error::refused(&self.holder, format_args!("it is {what}"), help),
        }
    }

    pub fn refused_as_unknown(&self) -> Error {
        let name = self.shown_as.to_string_lossy();
        self.refused(&name, way_out(&name))
    }

    /// Describes it as a connection to `peer`, which is no part of the job.
    pub fn outside(&self, peer: impl Display) -> Option<String> {
        self.is_the_jobs().then(|| format!("{} to {peer}", self.holder))
    }

    pub fn refused_as_outside(&self, what: impl Display) -> Error {
        self.refused(format_args!("{what}, outside the job"), CLOSE_IT)
    }
}

impl AsFd for Held {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Info {
    fn read(process: Pid, number: RawFd) -> Result<Self> {
        Ok(Self(fs::read_to_string(format!("/proc/{process}/fdinfo/{number}"))?))
    }

    /// The rest of each line that starts with `key` and a colon.
    pub fn values(&self, key: &str) -> impl Iterator<Item = &str> {
        self.0.lines().filter_map(move |line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
    }

    pub fn number(&self, key: &str, radix: u32) -> Result<u64> {
        let number = self.values(key).next().and_then(|digits| u64::from_str_radix(digits, radix).ok());
        number.ok_or_else(|| Error::failed(format_args!("the kernel does not show its {key}")))
    }
}

/// What to do about a device or kernel object, going by its name, that cannot be saved.
pub fn way_out(name: &str) -> &'static str {
    let mentions = |words: &[&str]| words.iter().any(|word| name.contains(word));
    if mentions(&["nvidia", "/dev/kfd", "/dev/dri"]) {
        "a GPU's state cannot be saved from outside; have the program save itself, with rankrun's library and --checkpoint-mode app"
    } else if mentions(&["infiniband", "/dev/hfi", "/dev/cxi", "/dev/xpmem", "/dev/knem"]) {
        "have the MPI library use only shared memory and TCP"
    } else if mentions(&["io_uring"]) {
        "turn io_uring off (in PyTorch, with USE_LIBUV=0)"
    } else {
        SAVE_IT_YOURSELF
    }
}
