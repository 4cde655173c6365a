//! Another process's descriptors.
//!
//! [`Descriptor`] looks through `/proc` only. Prefer it to [`take_descriptor`]: closing a duplicate makes NFS flush the
//! file, and holding a duplicate keeps the file's locks.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{OwnedFd, RawFd};
use std::path::PathBuf;

use rustix::fs::OFlags;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

/// A number in a thread's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptor {
    /// Whose it is.
    pub thread: Pid,
    /// Which.
    pub number: u32,
}

/// What a descriptor shares with its duplicates.
#[derive(Clone, Copy, Debug)]
pub struct Description {
    /// Where the next plain write goes, unless it appends.
    pub offset: u64,
    /// The access mode and status flags.
    pub flags: OFlags,
}

impl Descriptor {
    /// All of a process's. There are none once it is gone.
    pub fn all_of(thread: Pid) -> io::Result<Vec<Self>> {
        let entries = match fs::read_dir(format!("/proc/{thread}/fd")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let numbers = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        Ok(numbers.map(|number| Self { thread, number }).collect())
    }

    /// A link that leads to its file, and reads as that file's present name.
    pub fn link(self) -> PathBuf {
        format!("/proc/{}/fd/{}", self.thread, self.number).into()
    }

    /// Whether the number is in use.
    pub fn is_open(self) -> bool {
        self.link().is_symlink()
    }

    /// Reads its description.
    pub fn describe(self) -> io::Result<Description> {
        let mut text = [0; 64];
        let length = File::open(format!("/proc/{}/fdinfo/{}", self.thread, self.number))?.read(&mut text)?;
        let parse = || {
            let mut values =
                str::from_utf8(&text[..length]).ok()?.split_ascii_whitespace().skip(1).step_by(2);
            let (offset, flags) = (values.next()?.parse::<i64>().ok()?, values.next()?);
            let flags = OFlags::from_bits_retain(u32::from_str_radix(flags, 8).ok()?);
            Some(Description { offset: offset as u64, flags })
        };
        parse().ok_or_else(|| io::ErrorKind::InvalidData.into())
    }
}

impl Description {
    /// Whether it was opened for writing.
    pub fn is_writable(&self) -> bool {
        self.flags.intersects(OFlags::WRONLY | OFlags::RDWR)
    }

    /// Whether every write goes to the end.
    pub fn appends(&self) -> bool {
        self.flags.contains(OFlags::APPEND)
    }
}

/// A duplicate of a descriptor of a process that this one may trace. `process` must be the id of its main thread.
pub fn take_descriptor(process: Pid, number: RawFd) -> rustix::io::Result<OwnedFd> {
    pidfd_getfd(pidfd_open(process, PidfdFlags::empty())?, number, PidfdGetfdFlags::empty())
}
