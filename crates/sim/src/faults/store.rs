//! Performs the coordinator's tasks on a real catalog of snapshots in memory. The journal is only a counter.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use coordinator::task::{
    Commit, Committed, Interval, JournalView, Newest, RestorePoint, SavedOutput, StoreReply, StoreTask,
    Summary,
};
use plan::RankSet;
use proto::Spec;
use proto::control::Saved;
use proto::request::JournalPiece;
use snapshot::storage::Memory;
use snapshot::{Catalog, Error, Lock, PartReader, Pending, Snapshot, Verify, key};

use super::part::Contents;

/// How many snapshots stay.
const KEEP: usize = 2;

pub(super) struct Store {
    lock: Lock,
    pending: Option<Pending>,
    /// The snapshots that a fault has damaged.
    damaged: BTreeSet<u64>,
    newest_interval: u64,
    /// Whether the journal's files have been opened, and not read yet.
    has_unread_journal: bool,
}

impl Store {
    pub fn open(storage: &Memory) -> Self {
        let lock = Lock::take(&Catalog::new(storage.clone())).expect("no other job has it");
        let (pending, damaged, newest_interval, has_unread_journal) = Default::default();
        Self { lock, pending, damaged, newest_interval, has_unread_journal }
    }

    /// Overwrites the first part of the newest good snapshot, if there is any.
    pub fn damage(&mut self) -> Result<(), Error> {
        let Some(Snapshot { seq, manifest, .. }) = self.lock.newest_good(None, Verify::Data)?.good else {
            return Ok(());
        };
        self.damaged.insert(seq);
        self.lock.storage().put(&key::part(seq, 0), &vec![0; manifest.parts[0].bytes as usize])
    }

    /// Whether snapshot `seq` can be restored, or could be but for a fault that has damaged it.
    pub fn is_good(&self, seq: u64) -> bool {
        let is_whole =
            |snapshot: &Snapshot| self.damaged.contains(&seq) || snapshot.verify(Verify::Data).is_ok();
        self.lock.snapshot(seq).is_ok_and(|snapshot| is_whole(&snapshot) && !snapshot.is_superseded())
    }

    pub fn has_good(&self) -> bool {
        self.lock.list().is_ok_and(|all| all.iter().any(|listed| self.is_good(listed.seq)))
    }

    pub fn is_finished(&self) -> bool {
        self.lock.is_finished()
    }

    pub fn find_newest(&self, before: Option<u64>) -> Result<Newest, Error> {
        let newest = self.lock.newest_good(before, Verify::Metadata)?;
        let damaged =
            newest.skipped.into_iter().filter(|(_, error)| !matches!(error, Error::Incomplete { .. }));
        let point = newest.good.map(|Snapshot { seq, manifest, .. }| {
            let (spec, exited, age): (Spec, RankSet, Duration) =
                wire::decode(&manifest.launcher).expect("a record reads back");
            Box::new(RestorePoint {
                seq,
                parts: manifest.parts,
                spec,
                exited,
                age,
                cost: Default::default(),
                output: SavedOutput::Unshown,
            })
        });
        Ok(Newest { point, damaged: damaged.map(|(seq, error)| (seq, error.into())).collect() })
    }

    pub fn perform(&mut self, task: StoreTask) -> Result<StoreReply, Error> {
        Ok(match task {
            StoreTask::Begin(_) => {
                let pending = self.pending.insert(self.lock.begin()?);
                StoreReply::Begin((pending.seq(), pending.token()))
            }
            StoreTask::AppendParts(append) => {
                let pending = self.pending.as_mut().expect("a snapshot has begun");
                StoreReply::AppendParts(
                    append.pieces.iter().try_for_each(|(part, bytes)| pending.append(part, bytes))?,
                )
            }
            StoreTask::Commit(commit) => StoreReply::Commit(self.commit(commit)?),
            StoreTask::Abandon(_) => {
                self.pending = None;
                StoreReply::Abandon(())
            }
            StoreTask::FindNewest(find) => StoreReply::FindNewest(self.find_newest(find.before)?),
            StoreTask::Summarize(_) => {
                let (oldest, has_snapshots) = (self.lock.oldest()?.unwrap_or(0), self.lock.has_snapshots()?);
                StoreReply::Summarize(Summary { oldest, has_snapshots, reaches_start: true })
            }
            StoreTask::ReadParts(read) => {
                let piece = |part| {
                    PartReader::open(&**self.lock.storage(), read.seq, part)?
                        .read_bundle(read.offset, read.length)
                };
                let pieces = read.parts.iter().map(|part| piece(part).map(Into::into));
                StoreReply::ReadParts(pieces.collect::<Result<_, _>>()?)
            }
            StoreTask::GoOnFrom(from) => StoreReply::GoOnFrom(self.lock.go_on_from(from.seq)?),
            StoreTask::Finish(_) => StoreReply::Finish(self.lock.set_finished(true)?),
            StoreTask::ContinueJournal(_) => StoreReply::ContinueJournal(self.begin_interval()),
            StoreTask::RestartJournal(_) => StoreReply::RestartJournal(self.begin_interval()),
            StoreTask::MeasureJournal(_) => StoreReply::MeasureJournal(0),
            StoreTask::ReadJournal(_) => StoreReply::ReadJournal(
                JournalView { newest: self.newest_interval, ..Default::default() }.into(),
            ),
            StoreTask::OpenJournalFiles(_) => {
                self.has_unread_journal = true;
                StoreReply::OpenJournalFiles(())
            }
            StoreTask::ReadJournalFiles(_) => {
                let (path, bytes, modified) = ("log".into(), "change".into(), SystemTime::UNIX_EPOCH);
                let piece = JournalPiece { path, bytes, mode: 0o600, modified };
                let is_unread = std::mem::take(&mut self.has_unread_journal);
                StoreReply::ReadJournalFiles(Vec::from_iter(is_unread.then_some(piece)))
            }
            other => unreachable!("the modelled job needs no {}", other.name()),
        })
    }

    fn begin_interval(&mut self) -> Interval {
        self.newest_interval += 1;
        Interval { journal: None, number: self.newest_interval }
    }

    fn commit(&mut self, Commit { point, is_final, spared }: Commit) -> Result<Committed, Error> {
        let pending = self.pending.take().expect("a snapshot has begun");
        self.check_parts(&point, &pending);
        let RestorePoint { parts, spec, exited, age, .. } = *point;
        let record = wire::encode(&(&spec, exited, age));
        let snapshot = pending.commit(spec.job.placement.size(), parts, record.into())?;
        if is_final {
            snapshot.mark_final()?;
        }
        let saved = Saved { seq: snapshot.seq, path: snapshot.path, bytes: snapshot.manifest.bytes };
        Ok(Committed { saved, unpruned: self.lock.prune(KEEP, &spared).err().map(Into::into) })
    }

    fn check_parts(&self, point: &RestorePoint, pending: &Pending) {
        let (placement, hosts) =
            (&point.spec.job.placement, Vec::from_iter(point.parts.iter().map(|it| it.host)));
        assert_eq!(hosts, Vec::from_iter(0..placement.hosts().len()), "a snapshot lacks a host's part");
        for summary in &point.parts {
            let contents = Contents::read(&**self.lock.storage(), pending.seq(), summary);
            let contents = contents.unwrap_or_else(|error| panic!("a snapshot lacks a whole part: {error}"));
            assert_eq!(contents.token, pending.token(), "a snapshot has a part of another try");
            let ranks = placement.ranks_on(plan::HostId(summary.host));
            let is_accounted = |rank| contents.live.contains(rank) != point.exited.contains(rank);
            assert!(
                point.spec.saves_itself() || ranks.iter().all(is_accounted),
                "a snapshot has lost a rank"
            );
        }
    }
}
