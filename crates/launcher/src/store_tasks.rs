//! Does the coordinator's tasks in the checkpoint directory. Every call may wait long for a disk.

mod journal_files;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use coordinator::task::*;
use proto::control::Saved;
use proto::{Error, JobSpec, Kind, Plan};
use snapshot::{PartReader, PartSummary, Pending, Verify};

use self::journal_files::JournalFiles;
use crate::checkpoint_dir::{CheckpointDir, SavedJob};
use crate::console::changed_streams;
use crate::location::Location;
use crate::route;
use crate::saved::{Marks, Record};

/// How long the root of an earlier launcher gets to end its ranks, and finish its log.
const WRITER_TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) struct Store {
    /// The parts that are being sent to hosts, by snapshot and host.
    downloads: BTreeMap<(u64, u32), PartReader>,
    /// The snapshot that is being taken.
    pending: Option<Pending>,
    /// For its record.
    marks: Marks,
    journal_files: Option<JournalFiles>,
    plan: Plan,
    /// Last, so that the lock outlasts the removal of a snapshot that is pending.
    directory: CheckpointDir,
}

impl Store {
    pub fn new(directory: CheckpointDir, plan: Plan) -> Self {
        Self {
            downloads: BTreeMap::new(),
            pending: None,
            marks: Marks::default(),
            journal_files: None,
            plan,
            directory,
        }
    }

    /// Sets what the next [`Commit`] stores of stdin and the output.
    pub fn set_marks(&mut self, marks: Marks) {
        self.marks = marks;
    }

    pub fn location(&self) -> &Location {
        self.directory.location()
    }

    pub fn record(&self, seq: u64) -> Result<Record, Error> {
        Record::read(&self.directory.snapshot(seq)?)
    }

    pub fn is_resizable(&self, seq: u64) -> Result<bool, Error> {
        Ok(crate::shared_files::is_resizable(&SavedJob::of(self.directory.snapshot(seq)?)?))
    }

    pub fn perform(&mut self, task: StoreTask) -> Result<StoreReply, Error> {
        use {StoreReply as Reply, StoreTask as Task};
        self.directory.renew()?;
        let (directory, journal) = (&self.directory, self.directory.journal());
        let interval = |number| Interval { journal: journal.id(), number };
        Ok(match task {
            Task::Begin(_) => {
                let pending = self.pending.insert(directory.begin()?);
                Reply::Begin((pending.seq(), pending.token()))
            }
            Task::AppendParts(AppendParts { pieces }) => Reply::AppendParts(self.append_parts(pieces)?),
            Task::Commit(commit) => Reply::Commit(self.commit(commit)?),
            Task::Abandon(_) => {
                self.pending = None;
                Reply::Abandon(())
            }

            Task::FindNewest(FindNewest { before }) => {
                let mut damaged = Vec::new();
                let origin = directory.newest(before, |seq, damage| damaged.push((seq, damage)))?;
                Reply::FindNewest(Newest { point: origin.map(|it| it.record.point(&it.snapshot)), damaged })
            }
            Task::Summarize(_) => Reply::Summarize(Summary {
                oldest: directory.oldest()?.unwrap_or(0),
                has_snapshots: directory.has_snapshots()?,
                reaches_start: journal.since(0).is_ok_and(|chain| chain.is_whole),
            }),
            Task::VerifyData(VerifyData { seq }) => {
                Reply::VerifyData(directory.snapshot(seq)?.verify(Verify::Data)?)
            }
            Task::ReadParts(read) => Reply::ReadParts(self.read_parts(read)?),
            Task::GoOnFrom(GoOnFrom { seq }) => Reply::GoOnFrom(directory.go_on_from(seq)?),
            Task::FindChangedOutput(FindChangedOutput { seq }) => {
                Reply::FindChangedOutput(self.changed_output(seq)?)
            }
            Task::Finish(_) => {
                directory.set_finished(true)?;
                if !directory.has_snapshots()? {
                    // There is nothing to go back to. What stays does no harm, and goes when the directory is next used.
                    let _ = journal.clear();
                }
                Reply::Finish(())
            }

            Task::ContinueJournal(ContinueJournal { snapshot }) => {
                let number = journal.newest().and_then(|newest| journal.begin(snapshot, newest));
                Reply::ContinueJournal(interval(number.map_err(Error::launcher)?))
            }
            Task::RestartJournal(RestartJournal { snapshot, previous }) => {
                let number = journal.begin(snapshot, previous).map_err(Error::launcher)?;
                // The next snapshot tries again.
                let _ = journal.prune(0);
                Reply::RestartJournal(interval(number))
            }
            Task::MeasureJournal(_) => Reply::MeasureJournal(journal.newest_length()),
            Task::ReadJournal(read) => Reply::ReadJournal(self.read_journal(read)?.into()),
            Task::OpenJournalFiles(OpenJournalFiles { share }) => {
                self.journal_files =
                    Some(JournalFiles::new(&journal, share.files(&journal).map_err(Error::launcher)?));
                Reply::OpenJournalFiles(())
            }
            Task::ReadJournalFiles(ReadJournalFiles { length }) => {
                let pieces = self.journal_files.as_mut().map_or(Ok(Vec::new()), |files| files.read(length));
                Reply::ReadJournalFiles(pieces.map_err(Error::cannot("read the journal"))?)
            }
        })
    }

    fn append_parts(&mut self, pieces: Vec<(PartSummary, Bytes)>) -> Result<(), Error> {
        let pending = self.pending.as_mut().ok_or_else(not_begun)?;
        Ok(pieces.iter().try_for_each(|(part, bytes)| pending.append(part, bytes))?)
    }

    fn commit(&mut self, Commit { mut point, is_final, spared }: Commit) -> Result<Committed, Error> {
        let (ranks, parts) = (point.spec.job.placement.size(), point.parts.clone());
        if self.location().workspace().is_mirrored() {
            // A restart has its own. Others may be able to read the bucket.
            let JobSpec { environment, programs, .. } = &mut point.spec.job;
            let all = programs.iter_mut().map(|program| &mut program.environment).chain([environment]);
            all.for_each(|variables| variables.retain(|(name, _)| !proto::is_credential(name)));
        }
        let record = Record::new(self.plan.clone(), *point, std::mem::take(&mut self.marks));
        let snapshot =
            self.pending.take().ok_or_else(not_begun)?.commit(ranks, parts, wire::encode(&record).into())?;
        if is_final {
            // Without the mark a restart only has more to check.
            let _ = snapshot.mark_final();
        }
        let saved = Saved { seq: snapshot.seq, path: snapshot.path, bytes: snapshot.manifest.bytes };
        Ok(Committed { saved, unpruned: self.prune(&spared).err() })
    }

    /// Leaves the newest snapshots, the `spared`, where 0 is the job's start, and what these need of the journal.
    fn prune(&self, spared: &[u64]) -> Result<(), Error> {
        self.directory.prune(self.plan.policy.keep, spared)?;
        let oldest = spared.iter().copied().fold(self.directory.oldest()?.unwrap_or(0), u64::min);
        self.directory.journal().prune(oldest).map_err(Error::launcher)
    }

    fn read_parts(
        &mut self,
        ReadParts { seq, parts, offset, length }: ReadParts,
    ) -> Result<Vec<Bytes>, Error> {
        let mut open = std::mem::take(&mut self.downloads);
        let read = |summary: &PartSummary| {
            let part = match open.remove(&(seq, summary.host)) {
                Some(part) => part,
                None => PartReader::open(&**self.directory.storage(), seq, summary)?,
            };
            let piece = part.read_bundle(offset, length)?;
            self.downloads.extend((piece.len() as u64 == length).then_some(((seq, summary.host), part)));
            Ok(piece.into())
        };
        parts.iter().map(read).collect()
    }

    fn changed_output(&self, seq: u64) -> Result<Vec<PathBuf>, Error> {
        let record = self.record(seq)?;
        let (presentation, leave) = (record.plan().presentation, &self.plan.policy.no_rollback);
        let changed = |streams| {
            changed_streams(self.location().workspace(), (&self.plan.spec, &presentation), streams, leave)
        };
        Ok(record.marks().streams.as_ref().map(changed).unwrap_or_default())
    }

    fn read_journal(
        &self,
        ReadJournal { snapshot, unrecorded, is_forced }: ReadJournal,
    ) -> Result<JournalView, Error> {
        let (journal, snapshot) =
            (self.directory.journal(), snapshot.map(|seq| self.directory.snapshot(seq)));
        journal.await_writer(WRITER_TIMEOUT);
        let (route, usage) =
            route::verified(&journal, snapshot.transpose()?.as_ref(), unrecorded, is_forced)?;
        let newest = journal.newest().map_err(|error| Error::new(Kind::Damaged, error))?;
        Ok(JournalView { id: journal.id(), newest: newest.unwrap_or(0), route, usage })
    }
}

fn not_begun() -> Error {
    Error::failed("cannot save the job", "no snapshot was begun", "report this as a bug")
}
