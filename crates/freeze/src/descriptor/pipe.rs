//! Pipes and FIFOs, with the bytes in them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::event::PollFlags;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::{Errno, ioctl_fionread};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_getpipe_size, fcntl_setpipe_size, pipe_with, tee};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use snapshot::path::{As, Raw};

use super::description::{Description, Id, readiness};
use super::opened::Opened;
use crate::error::{Error, Result, SAVE_IT_YOURSELF};
use crate::files::names::free_name;
use crate::files::reopen;

#[derive(Debug, Serialize, Deserialize)]
pub struct Pipe {
    /// Only a FIFO has one.
    #[serde(with = "As::<Option<Raw>>")]
    path: Option<PathBuf>,
    capacity: usize,
    contents: ByteBuf,
    /// If these only read or only write, the other end is closed.
    ends: Vec<Id>,
}

pub fn capture(ends: &[&Description]) -> Result<Vec<Pipe>> {
    let mut by_pipe = BTreeMap::<_, Vec<_>>::new();
    for &end in ends {
        by_pipe.entry((end.metadata().dev(), end.metadata().ino())).or_default().push(end);
    }
    by_pipe.values().map(|ends| Pipe::capture(ends)).collect()
}

impl Pipe {
    fn capture(ends: &[&Description]) -> Result<Self> {
        let (any, reader) = (ends[0], ends.iter().find(|end| end.is_readable()));
        let path =
            Some(any.shown_as().to_owned()).filter(|path| path.is_absolute() && any.metadata().nlink() > 0);
        let has_both = reader.is_some() && ends.iter().any(|end| end.is_writable());
        // A FIFO that nobody has opened for writing yet does not report a hang-up.
        let awaits_writer = path.is_some() && reader.is_some();
        if !has_both && !awaits_writer && !readiness(any)?.intersects(PollFlags::HUP | PollFlags::ERR) {
            return Err(any.refused_as_outside("a pipe to a process"));
        }
        if let Some(end) = ends.iter().find(|end| end.flags().contains(OFlags::DIRECT)) {
            return Err(end.refused("a pipe in packet mode", SAVE_IT_YOURSELF));
        }
        let capacity = fcntl_getpipe_size(any)?;
        let contents = reader.map_or(Ok(Vec::new()), |reader| peek(reader, capacity))?.into();
        Ok(Self { path, capacity, contents, ends: ends.iter().map(|end| end.id()).collect() })
    }

    pub fn restore(&self, opened: &mut Opened) -> Result<()> {
        // With both directions open here, opening either end cannot block.
        let both = match &self.path {
            Some(path) => open_fifo(path)?,
            None => reopen(pipe_with(PipeFlags::CLOEXEC)?.0, OFlags::RDWR | OFlags::NONBLOCK)?,
        };
        if fcntl_getpipe_size(&both)? != self.capacity {
            fcntl_setpipe_size(&both, self.capacity)?;
        }
        let mut both = File::from(both);
        both.write_all(&self.contents)?;
        self.ends
            .iter()
            .try_for_each(|&id| opened.insert(id, reopen(&both, opened.flags(id) & OFlags::ACCMODE)?))
    }
}

/// Copies a pipe's contents without consuming them.
fn peek(reader: &Description, capacity: usize) -> Result<Vec<u8>> {
    let mut contents = vec![0; ioctl_fionread(reader)? as usize];
    if !contents.is_empty() {
        let (mut copy, into) = std::io::pipe()?;
        fcntl_setpipe_size(&into, capacity)?;
        if tee(reader, &into, contents.len(), SpliceFlags::NONBLOCK)? != contents.len() {
            return Err(Error::not_now(format_args!("a pipe of {} is still in use", reader.holder())));
        }
        copy.read_exact(&mut contents)?;
    }
    Ok(contents)
}

fn open_fifo(path: &Path) -> Result<OwnedFd> {
    if !path.try_exists()? {
        free_name(path)?;
    }
    match rustix::fs::mkfifoat(CWD, path, Mode::RUSR | Mode::WUSR) {
        Ok(()) | Err(Errno::EXIST) => {}
        Err(error) => return Err(error.into()),
    }
    Ok(rustix::fs::open(path, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?)
}
