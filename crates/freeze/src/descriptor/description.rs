//! One open file description of a stopped job, as the module for its kind gets it.

use std::fmt::Display;
use std::fs::{self, File, Metadata};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::net::{AddressFamily, SocketType, ipproto, sockopt};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::error::{CLOSE_IT, Error, Result, help_for};

const AS_SCRIPT: &str = "start the job with `rankrun --script`, in which mpirun, mpiexec and rankrun can be saved; \
    write rankrun for srun";

/// Names one open file description within an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Id(pub(super) usize);

/// Our duplicate of one description. Its offset and flags are the job's own, so it must be left as it is.
pub struct Description {
    id: Id,
    file: File,
    metadata: Metadata,
    flags: OFlags,
    shown_as: PathBuf,
    holder: String,
    descriptors: Vec<ProcessFd>,
}

/// A descriptor in some process.
#[derive(Clone, Copy)]
pub struct ProcessFd {
    pub process: Pid,
    /// The process's pid as it knows it.
    pub known_as: i32,
    pub number: RawFd,
}

pub enum Protocol {
    Unix,
    Tcp,
    Udp,
    /// With its address family.
    Other(u16),
}

/// The text of a descriptor's `fdinfo`.
pub struct FdInfo(String);

impl Description {
    pub fn new(id: Id, file: File, metadata: Metadata, holder: String) -> Result<Self> {
        let flags = rustix::fs::fcntl_getfl(&file)?;
        let shown_as = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        Ok(Self { id, file, metadata, flags, shown_as, holder, descriptors: Vec::new() })
    }

    pub fn add_descriptor(&mut self, descriptor: ProcessFd) {
        self.descriptors.push(descriptor);
    }

    pub fn id(&self) -> Id {
        self.id
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub fn flags(&self) -> OFlags {
        self.flags
    }

    /// What its link in `/proc` says.
    pub fn shown_as(&self) -> &Path {
        &self.shown_as
    }

    /// Who has it, for messages.
    pub fn holder(&self) -> &str {
        &self.holder
    }

    /// The job's descriptors that refer to it.
    pub fn descriptors(&self) -> &[ProcessFd] {
        &self.descriptors
    }

    pub fn info(&self) -> Result<FdInfo> {
        FdInfo::read(rustix::process::getpid(), self.file.as_raw_fd())
    }

    /// Whether some process of the job holds it, rather than the caller alone.
    pub fn belongs_to_job(&self) -> bool {
        !self.descriptors.is_empty()
    }

    pub fn protocol(&self) -> Result<Protocol> {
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
        let help = if self.is_of_launcher() { AS_SCRIPT } else { help };
        match self.descriptors.first() {
            Some(first) => {
                Error::refused(&self.holder, format_args!("descriptor {} is {what}", first.number), help)
            }
            None => Error::refused(&self.holder, format_args!("it is {what}"), help),
        }
    }

    pub fn refused_as_unknown(&self) -> Error {
        let name = self.shown_as.to_string_lossy();
        self.refused(&name, help_for(&name))
    }

    /// Refuses a connection to the outside if a launcher has it. Its ranks there would be in no image.
    pub fn require_no_launcher(&self) -> Result<()> {
        match self.is_of_launcher() {
            true => Err(Error::refused(
                &self.holder,
                "it is a launcher with processes outside the job",
                AS_SCRIPT,
            )),
            false => Ok(()),
        }
    }

    fn is_of_launcher(&self) -> bool {
        const LAUNCHERS: [&str; 6] = ["mpirun", "mpiexec", "orterun", "prterun", "srun", "rankrun"];
        let name = self
            .descriptors
            .first()
            .and_then(|it| fs::read_to_string(format!("/proc/{}/comm", it.process)).ok());
        name.is_some_and(|name| name.trim_end().split('.').next().is_some_and(|it| LAUNCHERS.contains(&it)))
    }

    /// Describes it as a connection to `peer`, which is no part of the job.
    pub fn outside(&self, peer: impl Display) -> Option<String> {
        self.belongs_to_job().then(|| format!("{} to {peer}", self.holder))
    }

    pub fn refused_as_outside(&self, what: impl Display) -> Error {
        self.refused(format_args!("{what}, outside the job"), CLOSE_IT)
    }
}

impl AsFd for Description {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl FdInfo {
    pub fn read(process: Pid, number: RawFd) -> Result<Self> {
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

/// What `poll` says of a descriptor right now.
pub fn readiness(descriptor: impl AsFd) -> Result<PollFlags> {
    readiness_for(descriptor, PollFlags::IN | PollFlags::RDHUP)
}

pub fn readiness_for(descriptor: impl AsFd, wanted: PollFlags) -> Result<PollFlags> {
    let mut entry = [PollFd::new(&descriptor, wanted)];
    rustix::io::retry_on_intr(|| poll(&mut entry, Some(&Timespec::default())))?;
    Ok(entry[0].revents())
}
