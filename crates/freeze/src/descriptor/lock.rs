//! File locks: `flock`, POSIX and open-file-description locks.

use std::io;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::description::{Description, FdInfo};
use crate::error::{Error, Result, SAVE_IT_YOURSELF};
use crate::remote::Remote;

/// NFS, Lustre, GPFS, Ceph and SMB, by `statfs`. Their servers keep a dead host's locks for a while.
const NETWORK_FILE_SYSTEMS: [u32; 5] = [0x6969, 0x0bd0_0bd0, 0x4750_4653, 0x00c3_6400, 0xfe53_4d42];
/// Twice the usual lease of NFS 4.
const DEAD_HOST_TIMEOUT: Duration = Duration::from_secs(180);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, Serialize, Deserialize)]
pub struct Lock {
    kind: Kind,
    exclusive: bool,
    start: u64,
    /// 0 means to the end, however far that moves.
    length: u64,
}

#[derive(Debug, Serialize, Deserialize)]
enum Kind {
    Flock,
    Posix,
    Description,
}

impl Lock {
    /// `info` must be from the holder's own process, since a POSIX lock is shown only to its owner.
    pub fn capture(description: &Description, info: &FdInfo) -> Result<Vec<Self>> {
        let refused = || {
            description
                .refused(format_args!("{}, with a lease", description.shown_as().display()), SAVE_IT_YOURSELF)
        };
        info.values("lock").map(|line| Self::parse(line).ok_or_else(refused)).collect()
    }

    /// Parses `1: POSIX ADVISORY WRITE 359 00:13:11691 0 EOF`.
    fn parse(line: &str) -> Option<Self> {
        let [_, kind, _, access, _, _, first, last] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let kind = match kind {
            "FLOCK" => Kind::Flock,
            "POSIX" => Kind::Posix,
            "OFDLCK" => Kind::Description,
            _ => return None,
        };
        let start = first.parse().ok()?;
        let length = if last == "EOF" { 0 } else { last.parse::<u64>().ok()?.checked_sub(start)? + 1 };
        Some(Self { kind, exclusive: access == "WRITE", start, length })
    }

    /// `idle` is called while it waits for the lock.
    pub fn restore(&self, process: &Remote, number: RawFd, idle: &mut dyn FnMut()) -> Result<()> {
        let (link, start) = (format!("/proc/{}/fd/{number}", process.pid()), Instant::now());
        let is_on_network = || {
            rustix::fs::statfs(&link).is_ok_and(|mount| NETWORK_FILE_SYSTEMS.contains(&(mount.f_type as u32)))
        };
        loop {
            let Err(error) = self.take(process, number) else { return Ok(()) };
            let may_expire =
                matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) && is_on_network();
            if may_expire && start.elapsed() < DEAD_HOST_TIMEOUT {
                idle();
                std::thread::sleep(RETRY_INTERVAL);
                continue;
            }
            let file = std::fs::read_link(&link).unwrap_or_default();
            let why = format!("the job's lock on {} cannot be taken again: {error}", file.display());
            let help = match may_expire {
                true => {
                    "stop whatever holds the lock now. If the job's host has crashed, NFS 3 keeps its locks until it \
                    reboots; or put a copy of the file in the file's place"
                }
                false => "stop whatever holds the lock now",
            };
            return Err(Error::unfit(why, help));
        }
    }

    fn take(&self, process: &Remote, number: RawFd) -> io::Result<u64> {
        let lock_range = |command: i32| {
            let access = if self.exclusive { libc::F_WRLCK } else { libc::F_RDLCK };
            let flock = process.stage(&[0, self.start, self.length, 0])?;
            process.stage_at(0, &(access as i16).to_ne_bytes())?;
            process.call(libc::SYS_fcntl, &[number as u64, command as u64, flock])
        };
        match self.kind {
            Kind::Posix => lock_range(libc::F_SETLK),
            Kind::Description => lock_range(libc::F_OFD_SETLK),
            Kind::Flock => {
                let access = if self.exclusive { libc::LOCK_EX } else { libc::LOCK_SH };
                process.call(libc::SYS_flock, &[number as u64, (access | libc::LOCK_NB) as u64])
            }
        }
    }
}
