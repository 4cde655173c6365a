//! Takes the files that hold the ranks' output back to a snapshot's marks. All of it waits for disks.
//!
//! A file that cannot be taken back is named and left, since a repeated line is no reason to lose a job.

use std::fs::File;
use std::io::{self, Seek};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use proto::text::reason;
use proto::{Channel, Stream};
use snapshot::Workspace;
use snapshot::cut_off::{self, keep_tail};

use super::comparison::Difference;
use super::log::{self, COPY, Copier, Log, NOWHERE, RUNS};
use super::mark::{self, Mark};
use super::removal;

/// The most files that are warned of.
const MAX_WARNINGS: usize = 8;

pub(crate) struct Rollback {
    pub(super) logs: Vec<LogRollback>,
    pub(super) files: Vec<FileRollback>,
    /// The directories of copies that no later snapshot will know.
    pub(super) expired: Vec<PathBuf>,
    workspace: Workspace,
    pub(super) cut_off: PathBuf,
    /// Where the tails that may have had some of stderr are kept.
    kept: Vec<PathBuf>,
    warnings: Vec<String>,
}

pub(super) struct LogRollback {
    pub screen: usize,
    pub log: Log,
    pub has_stderr: bool,
    /// Where to go back to, if that is known. Afterwards, where the copy ends.
    pub mark: Option<Mark>,
    /// Whether the user wants the log as it is.
    pub is_left: bool,
    /// The range of the copy that [`Rollback::refill`] writes. `None` unless the log has gone back.
    pub missing: Option<Range<u64>>,
}

/// A file that has one stream of one rank.
pub(super) struct FileRollback {
    pub stream: Stream,
    pub path: Arc<Path>,
    /// Where to go back to, if anywhere. Afterwards, where the file ends.
    pub mark: Option<Mark>,
    pub has_gone_back: bool,
}

impl Rollback {
    pub(super) fn new(logs: Vec<LogRollback>, files: Vec<FileRollback>, checkpoints: &Workspace) -> Self {
        let (expired, kept, warnings) = Default::default();
        Self {
            logs,
            files,
            expired,
            workspace: checkpoints.clone(),
            cut_off: cut_off::within(&checkpoints.location()),
            kept,
            warnings,
        }
    }

    /// The files that [`Self::cut`] and [`Self::refill`] would change.
    pub fn changes(&self) -> Vec<PathBuf> {
        let logs = self.logs.iter().filter(|log| log.changes().unwrap_or(false));
        let files = self.files.iter().filter(|file| file.changes().unwrap_or(false));
        logs.map(|it| it.log.path.clone()).chain(files.map(|file| file.path.to_path_buf())).collect()
    }

    /// Takes out what came after the marks.
    pub fn cut(&mut self) {
        self.expired.iter().for_each(|directory| log::remove(&self.workspace, directory));
        for it in &mut self.logs {
            // The cut is pushed before the copy grows again, which would hide it.
            if let Err(error) = it.cut(&self.cut_off, &mut self.kept).and(it.log.push(&[RUNS, COPY])) {
                self.warnings.push(cannot_take_back(&it.log.path, &error));
            }
            it.mark = it.log.end_of_copy();
            // A description that does not append would leave a hole, or write over what stays.
            if it.mark.is_some() {
                let _ = (&*it.log.given).seek(io::SeekFrom::End(0));
            }
        }
        for it in &mut self.files {
            if let Err(error) = it.cut(&self.cut_off, &mut self.kept) {
                self.warnings.push(cannot_take_back(&it.path, &error));
            }
            it.mark = it.open(false).ok().flatten().and_then(|file| Mark::at_end(&file).ok());
        }
    }

    /// Writes what the logs lack of the output before the marks.
    pub fn refill(&mut self) {
        for LogRollback { log, missing, .. } in &self.logs {
            let Some(missing) = missing.clone().filter(|missing| !missing.is_empty()) else { continue };
            let outcome = Copier::open(log).and_then(|mut copier| copier.write_again(missing, &log.given));
            let _ = log.push(&[RUNS]);
            self.warnings.extend(outcome.err().map(|error| {
                let (path, copy) = (log.path.display(), log.directory.join(COPY));
                let why = reason(&error);
                format!("cannot write the earlier output to {path}: {why}\n  help: {} has it", copy.display())
            }));
        }
    }

    /// What the user should know, and has not been told yet.
    pub fn take_messages(&mut self) -> Vec<String> {
        let mut messages = std::mem::take(&mut self.warnings);
        if let more @ 1.. = messages.len().saturating_sub(MAX_WARNINGS) {
            messages.splice(MAX_WARNINGS.., [format!("{more} more files of output were not taken back")]);
        }
        let place = match &std::mem::take(&mut self.kept)[..] {
            [] => return messages,
            [only] => only.clone(),
            _ => self.cut_off.clone(),
        };
        messages.push(format!("the output that the job has gone back on is kept in {}", place.display()));
        messages
    }
}

fn cannot_take_back(path: &Path, error: &io::Error) -> String {
    format!("cannot take {} back, so it may repeat or lack some output: {}", path.display(), reason(error))
}

impl LogRollback {
    fn changes(&self) -> io::Result<bool> {
        let (Some(copy), Some(mark), false) = (self.log.open(COPY)?, &self.mark, self.is_left) else {
            return Ok(false);
        };
        Ok(removal::is_unfinished(&self.log)
            || mark.fits(&copy)? && Difference::of(&self.log, &copy, mark)?.changes_log())
    }

    fn cut(&mut self, cut_off: &Path, kept: &mut Vec<PathBuf>) -> io::Result<()> {
        let (log, Some(mark)) = (&self.log, &self.mark) else { return Ok(()) };
        let copy = match log.open(COPY)? {
            Some(copy) if mark.fits(&copy)? => copy,
            None if mark.length == 0 => return Ok(()),
            _ if self.is_left => return Ok(()),
            _ => return Err(io::Error::other(format!("{} lacks its copy", log.directory.display()))),
        };
        if self.is_left {
            return copy.set_len(mark.length);
        }
        removal::finish(log)?;
        let (difference, length) = (Difference::of(log, &copy, mark)?, copy.metadata()?.len());
        // A lone newline is the one that made way for a message of the launcher's.
        let has_tail =
            !matches!(&mark::read(&copy, mark.length..length.min(mark.length + 2))?[..], b"" | b"\n");
        if has_tail {
            let (tail, _) = keep_tail(&copy, mark.length, &log.path, cut_off)?;
            kept.extend(self.has_stderr.then_some(tail));
        }
        removal::excise(log, &difference.surplus)?;
        if difference.missing.start < length {
            Copier::open(log)?.list(difference.missing.start, NOWHERE)?;
            copy.set_len(mark.length)?;
        }
        self.missing = Some(difference.missing);
        if difference.is_edited && has_tail && difference.surplus.is_empty() {
            return Err(io::Error::other("it has been edited"));
        }
        Ok(())
    }
}

impl FileRollback {
    /// Opens it, if it is a regular file.
    fn open(&self, writes: bool) -> io::Result<Option<File>> {
        self.path.is_file().then(|| File::options().read(true).write(writes).open(&self.path)).transpose()
    }

    fn changes(&self) -> io::Result<bool> {
        let (Some(mark), Some(file)) = (&self.mark, self.open(false)?) else { return Ok(false) };
        Ok(mark.fits(&file)? && file.metadata()?.len() > mark.length)
    }

    fn cut(&mut self, cut_off: &Path, kept: &mut Vec<PathBuf>) -> io::Result<()> {
        let Some(mark) = &self.mark else { return Ok(()) };
        if let Some(file) = self.open(false)?.filter(|file| file.metadata().is_ok_and(|it| it.len() > 0)) {
            if !mark.fits(&file)? {
                return Err(io::Error::other("it no longer has what it had at the snapshot"));
            } else if file.metadata()?.len() > mark.length {
                let writable = self.open(true)?;
                let (tail, _) = keep_tail(&file, mark.length, &self.path, cut_off)?;
                kept.extend((self.stream.1 == Channel::Stderr).then_some(tail));
                writable.map_or(Ok(()), |file| file.set_len(mark.length))?;
            }
        }
        self.has_gone_back = true;
        Ok(())
    }
}

#[cfg(test)]
mod tests;
