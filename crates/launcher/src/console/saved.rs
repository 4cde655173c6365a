//! The console's share of a memory image, and how the console goes on from it.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use plan::Rank;
use proto::{Channel, Presentation, Spec, Stream};
use serde::{Deserialize, Serialize};
use snapshot::Workspace;

use super::destination::descriptor;
use super::log::{self, Log};
use super::mark::Mark;
use super::merge::OpenLine;
use super::rollback::{FileRollback, LogRollback, Rollback};
use super::routes::Routes;
use super::sink::Marks;
use super::{Author, Console, Piece, screen_channels};

/// The most logs of a job's earlier runs whose copies are kept.
const MAX_LOGS: usize = 1024;

/// Part of the snapshot format. The default stands for the job's start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Streams {
    /// Where the copy of each log that the job has had ends, oldest first. `None` if it could not be written.
    logs: Vec<(OsString, Option<Mark>)>,
    /// Where each stream's own file ends. One that is not listed is empty.
    files: Vec<(Stream, Mark)>,
    /// Which of `torchrun`'s directories has those files.
    attempt: Option<u32>,
    /// What those files lack.
    unfiled: Vec<(Stream, Bytes)>,
    /// What stdout and stderr lack, with its labels.
    unshown: Vec<(Stream, Bytes)>,
    /// The lines that are unfinished after that.
    open_lines: Vec<OpenLine>,
    /// What waits for those lines to end, without labels.
    waiting: Vec<(Stream, Bytes)>,
}

/// What a console knows whose output goes back with the job.
pub(super) struct History {
    pub checkpoints: Workspace,
    /// For each screen.
    pub logs: Vec<Option<Log>>,
    /// The marks of logs that only earlier runs wrote to.
    pub earlier_logs: Vec<(OsString, Option<Mark>)>,
    /// Whether files may hold output from before the job's start.
    pub is_resumed: bool,
    /// Whether ranks have run under this launcher.
    pub has_begun: bool,
}

/// The files that going back to `streams` would change, but for those in `leave`. Changes nothing.
pub(crate) fn changed_streams(
    checkpoints: &Workspace,
    (spec, presentation): (&Spec, &Presentation),
    streams: &Streams,
    leave: &[PathBuf],
) -> Vec<PathBuf> {
    let mut routes = Routes::new(presentation);
    routes.pin_attempt(streams.attempt);
    History::new(checkpoints, true).rollback(spec, &mut routes, Some(streams), leave).changes()
}

/// Writes the output of a job that has finished to stdout and stderr again, where those are its logs and were emptied.
pub fn refill_logs(checkpoints: &Workspace) {
    let logs = History::new(checkpoints, true).logs.into_iter().flatten().map(|log| {
        let mark = log.end_of_copy();
        LogRollback { screen: 0, log, has_stderr: false, mark, is_left: false, missing: None }
    });
    let mut rollback = Rollback::new(logs.collect(), Vec::new(), checkpoints);
    rollback.cut();
    rollback.refill();
    rollback.take_messages().into_iter().for_each(crate::stderr::warn);
}

impl History {
    pub fn new(checkpoints: &Workspace, is_resumed: bool) -> Self {
        let logs =
            screen_channels().iter().map(|&channel| Log::of(descriptor(channel), checkpoints)).collect();
        Self {
            checkpoints: checkpoints.clone(),
            logs,
            earlier_logs: Vec::new(),
            is_resumed,
            has_begun: false,
        }
    }

    fn rollback(
        &self,
        spec: &Spec,
        routes: &mut Routes,
        to: Option<&Streams>,
        leave: &[PathBuf],
    ) -> Rollback {
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
        let leave = Vec::from_iter(leave.iter().map(|path| real(path)));
        let is_left = |path: &Path| leave.iter().any(|left| real(path).starts_with(left));

        let logs = self.logs.iter().enumerate().filter_map(|(screen, log)| {
            let log = log.clone()?;
            // All that the job has written to a log which the snapshot does not know came after it.
            let known = |to: &Streams| to.logs.iter().find(|(path, _)| *path == log.path).cloned();
            let mark = to.and_then(|to| known(to).map_or(Some(Mark::default()), |(_, mark)| mark));
            let (has_stderr, is_left) = (screen + 1 == self.logs.len(), is_left(&log.path));
            Some(LogRollback { screen, log, has_stderr, mark, is_left, missing: None })
        });

        let marks = to.map(|to| HashMap::<_, _>::from_iter(to.files.iter().cloned()));
        let has_files = routes.has_files() && (self.is_resumed || self.has_begun);
        // In a job that hosts have joined, each host's launcher writes the files of its ranks.
        let ranks = (0..spec.job.placement.size()).map(Rank);
        let ranks = ranks.filter(|&rank| has_files && !spec.is_guest(spec.daemon_of(rank)));
        let streams = ranks.flat_map(|rank| [Channel::Stdout, Channel::Stderr].map(|it| Stream(rank, it)));
        let files = streams.filter_map(|stream| {
            let path = routes.of(stream, spec).file?;
            let mark = marks.as_ref().map(|marks| marks.get(&stream).cloned().unwrap_or_default());
            Some(FileRollback { stream, mark: mark.filter(|_| !is_left(&path)), path, has_gone_back: false })
        });
        Rollback::new(logs.collect(), files.collect(), &self.checkpoints)
    }
}

impl Console {
    /// Where the ranks' output stands, if it goes back with the job.
    pub fn streams(&mut self, spec: &Spec) -> Option<Streams> {
        self.pass_on();
        let history = self.history.as_ref()?;
        let (marks, unfiled) = self.files.unwritten();
        let mut streams = Streams {
            logs: history.earlier_logs.clone(),
            files: marks.files.into_iter().filter(|(_, mark)| mark.length > 0).collect(),
            attempt: Some(self.routes.attempt(spec)),
            unfiled,
            ..Streams::default()
        };
        for ((merge, sink), log) in self.screens.iter().zip(&history.logs) {
            let (marks, unshown) = sink.unwritten();
            let mark = (!sink.has_lost_copy()).then_some(marks.copy);
            streams.logs.extend(log.as_ref().map(|log| (log.path.clone().into(), mark)));
            streams.unshown.extend(unshown);
            streams.open_lines.extend(merge.open_line());
            streams.waiting.extend(merge.waiting().map(|piece| (piece.stream, piece.bytes.clone())));
        }
        Some(streams)
    }

    /// Gives the work that makes durable all that `streams` counts as written.
    pub fn sync(&mut self, spec: &Spec, streams: Option<&Streams>) -> impl FnOnce() + use<> {
        let logs = Vec::from_iter(self.history.iter().flat_map(|it| it.logs.iter().flatten().cloned()));
        let marks = streams.iter().flat_map(|streams| &streams.files);
        let marks = marks.filter(|(stream, _)| stream.0.0 < spec.job.placement.size());
        let files = Vec::from_iter(marks.filter_map(|&(stream, _)| self.routes.of(stream, spec).file));
        // A job is saved precisely when its output fails. Going back notices what a file has lost.
        move || {
            logs.iter().for_each(|log| drop(log.sync()));
            let files = files.iter().map(|path| &**path).filter(|path| path.is_file());
            let directories = BTreeSet::from_iter(files.clone().filter_map(Path::parent));
            for path in files.chain(directories) {
                let _ = std::fs::File::open(path).and_then(|file| file.sync_all());
            }
        }
    }

    /// Whether output waits to be written to a file that goes back with the job.
    pub fn is_busy_with_files(&mut self) -> bool {
        self.pass_on();
        let logs = self.history.iter().flat_map(|history| &history.logs);
        self.screens.iter().zip(logs).any(|((_, sink), log)| log.is_some() && sink.is_busy())
            || self.history.is_some() && self.files.is_busy()
    }

    /// Plans the way back to `streams`, or only finds out where the files end if there are none.
    pub fn rollback(
        &mut self,
        spec: &Spec,
        streams: Option<&Streams>,
        leave: &[PathBuf],
    ) -> Option<Rollback> {
        let history = self.history.as_mut()?;
        let Some(streams) = streams else {
            return (!history.has_begun).then(|| history.rollback(spec, &mut self.routes, None, leave));
        };
        self.routes.pin_attempt(streams.attempt);
        let mut rollback = history.rollback(spec, &mut self.routes, Some(streams), leave);
        let is_present = |path: &OsString| history.logs.iter().flatten().any(|log| log.path == *path);
        let mut earlier = Vec::from_iter(streams.logs.iter().filter(|(path, _)| !is_present(path)).cloned());
        let expired = earlier.drain(..earlier.len().saturating_sub(MAX_LOGS));
        rollback.expired =
            expired.map(|(path, _)| log::directory_for(path.as_ref(), &history.checkpoints)).collect();
        history.earlier_logs = earlier;
        // An earlier attempt's last lines go through the files, and so are kept.
        self.release();
        self.pass_on();
        // No message may add a line break to a copy while that is being cut.
        rollback.logs.iter().for_each(|log| self.break_line(log.screen));
        Some(rollback)
    }

    /// Goes on from `streams`, once `rollback` is done.
    pub fn go_on(&mut self, spec: &Spec, streams: Option<&Streams>, rollback: Rollback) {
        let Some(history) = &mut self.history else { return };
        // What this launcher has written once, and could not take back, it does not write again.
        let is_first = !std::mem::replace(&mut history.has_begun, true);
        let mut has_gone_back = vec![false; self.screens.len()];
        for log in rollback.logs {
            has_gone_back[log.screen] = log.missing.is_some();
            self.screens[log.screen]
                .1
                .set_marks(Marks { copy: log.mark.unwrap_or_default(), ..Marks::default() });
        }
        let files = HashMap::<_, _>::from_iter(rollback.files.into_iter().map(|file| (file.stream, file)));
        let marks = files.iter().filter_map(|(&stream, file)| Some((stream, file.mark.clone()?)));
        self.files.set_marks(Marks { files: marks.collect(), ..Marks::default() });
        let Some(streams) = streams else { return };

        let last = self.screens.len() - 1;
        let screen = |stream: Stream| (stream.1 as usize).min(last);
        let lacks = |stream: Stream| is_first || has_gone_back[screen(stream)];
        for (stream, bytes) in streams.unshown.iter().filter(|(stream, _)| lacks(*stream)) {
            self.screen(stream.1).1.push(Piece::plain(*stream, bytes.clone(), Author::Rank));
        }
        for line in streams.open_lines.iter().filter(|line| lacks(line.stream)) {
            // On a terminal, or behind a message of the launcher's, the line begins anew with its label.
            let index = screen(line.stream);
            let is_unbroken = index != last && !descriptor(line.stream.1).is_terminal();
            if is_unbroken || has_gone_back[index] || streams.unshown.iter().any(|it| screen(it.0) == index) {
                self.screens[index].0.reopen(*line);
            }
        }
        let is_known = |(stream, _): &&(Stream, Bytes)| stream.0.0 < spec.job.placement.size();
        for (stream, bytes) in streams.unfiled.iter().filter(is_known) {
            let piece = Piece {
                route: self.routes.of(*stream, spec),
                ..Piece::plain(*stream, bytes.clone(), Author::Rank)
            };
            match files.get(stream) {
                Some(file) if is_first || file.has_gone_back => self.files.push(piece),
                None if is_first => self.screen(stream.1).0.push(piece),
                _ => {}
            }
        }
        for (stream, bytes) in streams.waiting.iter().filter(is_known).filter(|(stream, _)| lacks(*stream)) {
            let piece = Piece {
                route: self.routes.of(*stream, spec),
                ..Piece::plain(*stream, bytes.clone(), Author::Rank)
            };
            self.screen(stream.1).0.push(piece);
        }
    }
}
