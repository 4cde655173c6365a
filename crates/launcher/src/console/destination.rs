//! Where a sink's thread writes: to the launcher's stdout or stderr, or to a file for each stream.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use proto::text::reason;
use proto::{Channel, Error, Kind};
use rustix::io::Errno;

use super::log::{COPY, Copier, Log, RUNS};
use super::outlet::{self, Outlet};
use super::routes::name;
use super::{Author, Piece};

/// The most files of `--output` that are open at once.
const MAX_OPEN_FILES: usize = 256;

pub(super) enum Destination {
    /// The launcher's own stdout and stderr.
    Screen,
    /// The same, where that is a pipe or a socket and a snapshot has to know how much its reader got.
    Reader(Outlet),
    /// The same, where that is a file that goes back with the job. The copy is opened for the ranks' first byte.
    Log(Log, Option<Copier>),
    Files(Files),
}

pub(super) struct Files {
    appends: bool,
    begun: HashSet<Arc<Path>>,
    open: HashMap<Arc<Path>, File>,
}

/// How far a write has come.
#[derive(Default)]
pub(super) struct Outcome {
    pub bytes: usize,
    pub failure: Option<Error>,
    pub warning: Option<String>,
}

impl Destination {
    /// Unless it `appends`, a file that is there is emptied first.
    pub fn files(appends: bool) -> Self {
        Self::Files(Files { appends, begun: HashSet::new(), open: HashMap::new() })
    }

    /// How long a little output may wait for more after a write. An object store charges for each request.
    pub fn pause(&self) -> Option<Duration> {
        matches!(self, Self::Log(log, _) if log.workspace.is_mirrored()).then_some(Duration::from_secs(1))
    }

    /// Writes a batch, all of it unless it fails or a [`Self::Reader`] has no room. A log's copy has `copied` bytes.
    pub fn write(&mut self, batch: &[Piece], copied: u64) -> Outcome {
        let mut outcome = Outcome::default();
        let Outcome { bytes, failure, warning } = &mut outcome;
        *failure = match self {
            Self::Screen => batch.chunk_by(|a, b| a.stream.1 == b.stream.1).try_for_each(|pieces| write_to_screen(pieces, bytes)),
            // Where the batch has both channels, they are one pipe or socket.
            Self::Reader(outlet) => batch.first().map_or(Ok(()), |first| {
                let written = outlet.write(descriptor(first.stream.1), &slices(batch));
                written.map(|length| *bytes = length).map_err(|error| cannot_write(first.stream.1, error))
            }),
            Self::Log(log, copier) => {
                // Where the batch has both channels, they are one file, and each step costs a request to an object store.
                let is_mirrored = log.workspace.is_mirrored();
                let mut copy = CopyStep { log, copier, at: copied, error: None };
                let written = batch
                    .chunk_by(|a, b| is_mirrored || a.stream.1 == b.stream.1)
                    .flat_map(|pieces| pieces.chunk_by(|a, b| a.author == b.author))
                    .try_for_each(|pieces| copy.write(pieces, bytes));
                *warning = copy.error.map(|error| {
                    let (path, why) = (copy.log.path.display(), reason(&error));
                    format!("cannot keep a copy of {path} in the checkpoint directory: {why}\n  the job runs on, but after a restart that file may repeat or lack some output")
                });
                if warning.is_some() {
                    *self = Self::Screen;
                }
                written
            }
            Self::Files(files) => {
                batch.chunk_by(|a, b| a.route.file == b.route.file).try_for_each(|pieces| {
                    let Some(path) = &pieces[0].route.file else { return Ok(()) };
                    let written = files.write(path, pieces, bytes);
                    written.map_err(Error::cannot(format!("write {}", path.display())))
                })
            }
        }
        .err();
        outcome
    }
}

/// Writes one batch to a log and its copy.
struct CopyStep<'a> {
    log: &'a Log,
    copier: &'a mut Option<Copier>,
    at: u64,
    error: Option<io::Error>,
}

impl CopyStep<'_> {
    fn write(&mut self, pieces: &[Piece], written: &mut usize) -> Result<(), Error> {
        let bytes = Vec::from_iter(pieces.iter().map(|piece| &piece.bytes[..])).concat();
        if pieces[0].author == Author::Launcher || bytes.is_empty() {
            return write_to_screen(pieces, written);
        }
        let (fd, at) = (descriptor(pieces[0].stream.1), self.at);
        self.with_copier(|copier| copier.add(at, &bytes, fd));
        // Output does not wait for an object store that is down. The next push catches up.
        let _ = self.log.push(&[RUNS, COPY]);
        write_to_screen(pieces, written)?;
        self.with_copier(|copier| copier.confirm(&bytes, fd));
        self.at += bytes.len() as u64;
        Ok(())
    }

    fn with_copier(&mut self, work: impl FnOnce(&mut Copier) -> io::Result<()>) {
        if self.error.is_none() {
            let copier = self.copier.take().map_or_else(|| Copier::open(self.log), Ok);
            self.error = copier.and_then(|copier| work(self.copier.insert(copier))).err();
        }
    }
}

impl Files {
    fn write(&mut self, path: &Arc<Path>, pieces: &[Piece], written: &mut usize) -> io::Result<()> {
        let file = match self.open.remove(path) {
            Some(file) => file,
            None => {
                let empties = !self.appends && self.begun.insert(path.clone());
                path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
                // It may be cut back while it is open.
                let mut options = File::options();
                options.create(true).write(true).custom_flags(libc::O_APPEND).truncate(empties).open(path)?
            }
        };
        write_all(file.as_fd(), pieces, written)?;
        if self.open.len() < MAX_OPEN_FILES && pieces.last().is_some_and(|last| !last.bytes.is_empty()) {
            self.open.insert(path.clone(), file);
        }
        Ok(())
    }
}

pub(super) fn descriptor(channel: Channel) -> BorrowedFd<'static> {
    if channel == Channel::Stdout { rustix::stdio::stdout() } else { rustix::stdio::stderr() }
}

fn write_to_screen(pieces: &[Piece], written: &mut usize) -> Result<(), Error> {
    let (channel, before) = (pieces[0].stream.1, *written);
    let fd = descriptor(channel);
    let is_device = || rustix::fs::fstat(fd).is_ok_and(|stat| stat.st_mode & libc::S_IFMT == libc::S_IFCHR);
    match write_all(fd, pieces, written) {
        // A job that has survived the closing of its terminal is meant to.
        Err(Errno::IO) if is_device() => {
            *written = before + pieces.iter().map(|piece| piece.bytes.len()).sum::<usize>();
            Ok(())
        }
        outcome => outcome.map_err(|error| cannot_write(channel, error)),
    }
}

fn cannot_write(channel: Channel, error: Errno) -> Error {
    match error {
        Errno::PIPE => Error::new(Kind::Signal(libc::SIGPIPE), ""),
        error => Error::cannot(format!("write to {}", name(channel)))(error),
    }
}

fn slices(pieces: &[Piece]) -> Vec<IoSlice<'_>> {
    pieces.iter().filter(|piece| !piece.bytes.is_empty()).map(|piece| IoSlice::new(&piece.bytes)).collect()
}

fn write_all(fd: BorrowedFd<'_>, pieces: &[Piece], written: &mut usize) -> Result<(), Errno> {
    let mut slices = slices(pieces);
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        match rustix::io::writev(fd, rest) {
            Ok(length) => {
                *written += length;
                IoSlice::advance_slices(&mut rest, length);
            }
            // Whoever shares the descriptor may have made it non-blocking.
            Err(Errno::AGAIN | Errno::INTR) => outlet::await_room(fd),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
