//! The I/O that a coordinator has its driver do, and waits for.

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use journal::{Share, Usage};
use plan::{HostList, RankSet};
use proto::control::Saved;
use proto::request::JournalPiece;
use proto::{Cost, Error, Spec};
use snapshot::PartSummary;
use wire::{DaemonId, Epoch};

proto::requests! {
    /// Work on the launcher's own host, which waits for no disk of the job's.
    enum LocalTask;
    /// What comes of a [`LocalTask`].
    enum LocalReply;
    #[derive(Debug)]

    /// Work out which machines of `spec` are this host, and how daemons get to the others.
    Locate { spec: Box<Spec> } -> Box<Spec>;
    /// Put a job whose hosts join it on those that it has now, which the `lost` are not among. The `snapshot` that it
    /// goes on from may forbid another number of ranks.
    Regroup { spec: Box<Spec>, lost: Vec<DaemonId>, snapshot: Option<u64> } -> Regrouped;
    /// Start a new tree of daemons. Gives a secret for the restored ranks' resolvers.
    StartDaemons { spec: Rc<Spec>, epoch: Epoch } -> [u8; 32];
    /// End the daemons, and wait up to `timeout` for the root to exit. No report of theirs may follow.
    StopDaemons { timeout: Duration } -> ();
    /// Read up to `length` bytes at `offset` of the program with this `index`. Gives its whole length too.
    ReadProgram { index: usize, offset: u64, length: u64 } -> (Bytes, u64);
    /// Read the hostfile that a rank has named for the ranks that it spawns.
    ReadHostfile { path: PathBuf } -> HostList;

    /// Note where stdin stands, for the next [`Commit`], once no read of it is under way.
    MarkInput -> ();
    /// Note where the output stands, for the next [`Commit`]. If the job `is_stopping`, first give slow readers a
    /// moment, and hold the rest back. Gives whether ranks have printed anything since the last mark or rewind.
    MarkOutput { is_stopping: bool } -> bool;
    /// Make stdin go on from where it stood at `snapshot`, or else at the start. This launcher `has_passed` that place,
    /// or else an earlier launcher has.
    RewindInput { snapshot: Option<u64>, has_passed: bool } -> ();
    /// Take the output back to where it stood at `snapshot`, or else at the start, and show what the snapshot holds.
    RewindOutput { snapshot: Option<(u64, SavedOutput)> } -> ();
}

proto::requests! {
    /// Work in the checkpoint directory, which may wait long for a disk.
    enum StoreTask;
    /// What comes of a [`StoreTask`].
    enum StoreReply;
    #[derive(Debug)]

    /// Begin the next snapshot. Gives its number and its token.
    Begin -> (u64, u64);
    /// Append to the parts that hosts upload for that snapshot.
    AppendParts { pieces: Vec<(PartSummary, Bytes)> } -> ();
    /// Complete that snapshot, with the latest marks of stdin and output, and prune all but the `spared` and the newest.
    /// `is_final` says that the job has stopped there.
    Commit { point: Box<RestorePoint>, is_final: bool, spared: Vec<u64> } -> Committed;
    /// Remove what was written of that snapshot.
    Abandon -> ();

    /// Find the newest good snapshot, among those numbered below `before` if that is given.
    FindNewest { before: Option<u64> } -> Newest;
    /// Say what the directory has.
    Summarize -> Summary;
    /// Read all of a snapshot, to find damage.
    VerifyData { seq: u64 } -> ();
    /// Read up to `length` bytes at `offset` of each of these parts, which the earlier ones that it needs follow.
    ReadParts { seq: u64, parts: Vec<PartSummary>, offset: u64, length: u64 } -> Vec<Bytes>;
    /// Make this snapshot the job's newest. 0 is its start.
    GoOnFrom { seq: u64 } -> ();
    /// List the files of output that a restart from this snapshot would change.
    FindChangedOutput { seq: u64 } -> Vec<PathBuf>;
    /// Note that the job has run to its end.
    Finish -> ();

    /// Begin the journal's next interval at `snapshot`, which is being taken.
    ContinueJournal { snapshot: u64 } -> Interval;
    /// Begin an interval at `snapshot`, which the job has gone back to. All intervals after `previous` are undone.
    RestartJournal { snapshot: u64, previous: Option<u64> } -> Interval;
    /// Give the size of the newest interval.
    MeasureJournal -> u64;
    /// Find the way back to `snapshot`, or else to the start. The `unrecorded` interval is known to lack a change.
    /// Unless the restart `is_forced`, a journal that does not lead there is damage.
    ReadJournal { snapshot: Option<u64>, unrecorded: Option<u64>, is_forced: bool } -> Box<JournalView>;
    /// Choose the journal's files that `share` needs, for [`ReadJournalFiles`].
    OpenJournalFiles { share: Share } -> ();
    /// Read about `length` more bytes of those files. Gives nothing at their end.
    ReadJournalFiles { length: u64 } -> Vec<JournalPiece>;
}

/// A snapshot to go on from, as far as decisions depend on it.
#[derive(Clone, Debug)]
pub struct RestorePoint {
    /// Its number.
    pub seq: u64,
    /// One for each host, in order.
    pub parts: Vec<PartSummary>,
    /// The job as it ran then.
    pub spec: Spec,
    /// The ranks that had exited.
    pub exited: RankSet,
    /// How long the job had run, over all its attempts and launchers.
    pub age: Duration,
    /// What taking it has cost.
    pub cost: Cost,
    /// What has become of the output that it holds.
    pub output: SavedOutput,
}

/// What a launcher has done with the ranks' output up to a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SavedOutput {
    /// An earlier launcher left some of it unwritten.
    Unshown,
    /// This launcher has shown it, and perhaps more.
    Shown,
    /// The job has not run since, and the output is still on its way to its reader.
    InFlight,
}

/// What comes of [`Regroup`].
#[derive(Debug)]
pub enum Regrouped {
    /// The job, on its hosts.
    Ready(Box<Spec>),
    /// It has too few. [`Input::HostsCame`](crate::Input::HostsCame) says when another try is worth it.
    Short {
        /// How many it lacks.
        missing: usize,
        /// How long they may take, unless none can come.
        timeout: Option<Duration>,
    },
}

/// What comes of a [`Commit`].
#[derive(Debug)]
pub struct Committed {
    /// The snapshot.
    pub saved: Saved,
    /// Why older ones are still there.
    pub unpruned: Option<Error>,
}

/// What comes of [`FindNewest`].
#[derive(Debug, Default)]
pub struct Newest {
    /// The newest good snapshot.
    pub point: Option<Box<RestorePoint>>,
    /// The damaged ones that are newer, newest first.
    pub damaged: Vec<(u64, Error)>,
}

/// What comes of [`Summarize`].
#[derive(Debug, Default)]
pub struct Summary {
    /// The oldest complete snapshot, or 0.
    pub oldest: u64,
    /// Whether any snapshot was ever completed, be it damaged now.
    pub has_snapshots: bool,
    /// Whether the journal can take the files back to the job's start.
    pub reaches_start: bool,
}

/// An interval of the journal that has just begun.
#[derive(Debug)]
pub struct Interval {
    /// The journal's id.
    pub journal: Option<String>,
    /// The interval's number.
    pub number: u64,
}

/// What comes of [`ReadJournal`].
#[derive(Debug, Default)]
pub struct JournalView {
    /// The journal's id.
    pub id: Option<String>,
    /// Its newest interval, or 0.
    pub newest: u64,
    /// The way back.
    pub route: Route,
    /// The file systems that hosts have changed on that way.
    pub usage: Usage,
}

/// How the job's files get back to a snapshot.
#[derive(Debug, Default)]
pub struct Route {
    /// The intervals to undo, newest first.
    pub intervals: Vec<u64>,
    /// The interval that led up to the snapshot.
    pub previous: Option<u64>,
    /// Whether open files are cut back to their old lengths too, since the journal does not reach the snapshot.
    pub cuts_back: bool,
    /// What is wrong with the journal, if the user has asked to go on even so.
    pub forced_despite: Option<String>,
}
