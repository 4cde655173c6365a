//! A POSIX message queue that the job has made or has open.
//!
//! It cannot be peeked at, so its messages are taken out and put back. That must not be done to other programs' queues.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use sys::descriptor::take_descriptor;
use sys::ipc::{PosixQueue, QUEUE_DIRECTORY};

use crate::error::{During, Error, Result, SAVE_IT_YOURSELF};
use crate::files::reopen;
use crate::remote::Remote;

#[derive(Debug, Serialize, Deserialize)]
pub struct Queue {
    /// Without its slash. A queue that had been unlinked gets a made-up name until all its holders have opened it.
    name: ByteBuf,
    is_unlinked: bool,
    mode: u32,
    /// The most messages, and the most bytes in one.
    limits: [i64; 2],
    /// With their priorities, in the order of delivery.
    messages: Vec<(u32, ByteBuf)>,
}

pub fn is_queue(file: BorrowedFd) -> bool {
    const MQUEUE_MAGIC: u64 = 0x1980_0202;
    rustix::fs::fstatfs(file).is_ok_and(|mount| mount.f_type as u64 == MQUEUE_MAGIC)
}

impl Queue {
    /// `None` if a process has asked to be notified of its next message, which cannot be saved.
    pub fn capture(file: BorrowedFd, shown_as: &Path) -> Result<Option<Self>> {
        let own = File::from(reopen(file, OFlags::RDWR | OFlags::NONBLOCK)?);
        if !io::read_to_string(&own)?.split_whitespace().any(|word| word == "NOTIFY_PID:0") {
            return Ok(None);
        }
        let (metadata, queue) = (own.metadata()?, PosixQueue(own.as_fd()));
        let (limits, mut messages) = (queue.limits()?, Vec::new());
        while let Some((priority, text)) = queue.receive(limits[1] as usize)? {
            messages.push((priority, ByteBuf::from(text)));
        }
        messages.iter().try_for_each(|(priority, text)| queue.send(*priority, text))?;
        let name = match shown_as.file_name().filter(|_| metadata.nlink() > 0) {
            Some(name) => name.as_bytes().to_vec(),
            None => format!("rankrun-unlinked-{}", metadata.ino()).into_bytes(),
        };
        let (is_unlinked, mode) = (metadata.nlink() == 0, metadata.mode() & 0o777);
        Ok(Some(Self { name: name.into(), is_unlinked, mode, limits, messages }))
    }

    /// Captures a queue that no process has open, unless it has been unlinked. `process` is any of the job's.
    pub fn capture_closed(path: &Path, process: &Remote) -> Result<Option<Self>> {
        let name = process.stage_path(path.strip_prefix(QUEUE_DIRECTORY).unwrap_or(path))?;
        let number = match process.call(libc::SYS_mq_open, &[name, libc::O_RDONLY as u64]) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            number => number?,
        };
        let file = take_descriptor(process.pid(), number as i32);
        process.call(libc::SYS_close, &[number])?;
        let refused =
            || Error::refused(path.display(), "it is a message queue with mq_notify", SAVE_IT_YOURSELF);
        Self::capture(file?.as_fd(), path)?.ok_or_else(refused).map(Some)
    }

    /// Its name below [`QUEUE_DIRECTORY`], unless it has been unlinked.
    pub fn path(&self) -> Option<PathBuf> {
        (!self.is_unlinked).then(|| Path::new(QUEUE_DIRECTORY).join(OsStr::from_bytes(&self.name)))
    }

    /// Creates it in the calling process's new IPC namespace.
    pub fn create(&self) -> Result<()> {
        let create = || {
            let file = PosixQueue::create(&CString::new(&self.name[..])?, self.limits)?;
            rustix::fs::fchmod(&file, rustix::fs::Mode::from_raw_mode(self.mode))?;
            self.messages
                .iter()
                .try_for_each(|(priority, text)| PosixQueue(file.as_fd()).send(*priority, text))
        };
        create().during(format_args!("create the message queue /{}", self.name.escape_ascii()))
    }

    /// Has a process open it, and returns the descriptor's number.
    pub fn open(&self, process: &Remote, flags: OFlags) -> io::Result<u64> {
        process.call(libc::SYS_mq_open, &[self.stage_name(process)?, flags.bits().into()])
    }

    /// Takes a made-up name away, through any process of the namespace.
    pub fn finish(&self, process: &Remote) -> io::Result<()> {
        if self.is_unlinked {
            process.call(libc::SYS_mq_unlink, &[self.stage_name(process)?])?;
        }
        Ok(())
    }

    fn stage_name(&self, process: &Remote) -> io::Result<u64> {
        process.stage_path(OsStr::from_bytes(&self.name).as_ref())
    }
}
