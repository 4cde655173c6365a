//! The orders that daemons answer, above all the steps of saving and restoring a job.
//!
//! The launcher gives a step to every host that has ranks, and has all their replies before it gives the next.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use hub::HookSummary;
use hub::protocol::HookRequest;
use journal::{Conflict, Difference, Share, Sighting};
use netvirt::{HostConnections, Pairing, Route};
use overlay::FenceAlgorithm;
use plan::{Rank, RankSet};
use serde::{Deserialize, Serialize};
use snapshot::{Compression, PartSummary};
use stacks::Standstill;
use wire::{DaemonId, Lane};

use crate::control::StepStatus;
use crate::error::Error;
use crate::rank::{Thread, Usage};
use crate::spec::{Growth, Spec};

/// The most connections to the outside that are named.
pub const MAX_OUTSIDE: usize = 16;
/// The most differences or conflicts that one host lists.
pub const MAX_LISTED: usize = 100_000;
/// The record by which a part says that every rank needs all files, and that their number may change.
pub const SHARED_FILES: &str = "shared-files";

crate::requests! {
    /// Any request to a daemon.
    enum Request;
    /// Any reply of a daemon's.
    enum Reply;
    #[derive(Clone, Debug, Serialize, Deserialize)]

    /// Append `piece` to this host's copy of the program with this index.
    Ship { program: usize, piece: Bytes } -> ();
    /// Take note of a world that is being spawned, and find its programs.
    Grow { growth: Box<Growth> } -> ();
    /// Take this `spec`, which has more hosts. The root starts their daemons.
    AddHosts { spec: Box<Spec> } -> ();
    /// Read every rank's call stacks.
    Stacks -> Vec<(Rank, Result<Vec<Thread>, String>)>;
    /// Say what each rank has used so far, those that have ended too.
    MeasureUsage -> Vec<(Rank, Usage)>;
    /// List the steps of the script on this host.
    ListSteps -> Vec<StepStatus>;
    /// Name a rank that has made progress since the `round` before. Look at the `witness` alone, if there is one.
    FindProgress { round: u64, witness: Option<Rank> } -> Option<Rank>;
    /// Say where the ranks stand, unless one turns out to make progress within `time`.
    Diagnose { time: Duration } -> Diagnosis;
    /// Report the ranks that are dead or dying at this moment, and then reply.
    Census -> ();
    /// Ask every process to end, the ranks with `signal`, and reply when all have.
    Terminate { signal: i32 } -> ();
    /// Time so many `rounds` of `work`, with so many `bytes`.
    Benchmark { work: Work, bytes: usize, rounds: usize } -> Timed;

    /// Get ready to write a part, while the ranks still run. It may share chunks with this host's `earlier` part. With
    /// `in_background`, take the memory for a copy of the ranks'.
    BeginPart { to: Destination, earlier: Option<(u64, PartSummary)>, in_background: bool } -> ();
    /// Pass `request` on to the programs that take part in snapshots, and sum up their answers.
    Hook { request: HookRequest } -> HookSummary;
    /// Keep MPI from the libfabric layer, which takes in what is sent to it from now on, and count its messages.
    DrainFabric -> Drained;
    /// Have the layer give up its devices. No message is in flight.
    CloseFabric -> ();
    /// Have the layer take a network, which is TCP if the job `falls_back`. The daemon fills in the `interface` that
    /// reaches the other hosts. The reply is `None` if the ranks have no layer.
    OpenFabric { falls_back: bool, interface: Option<String> } -> Option<Opened>;
    /// Have the layer connect to its old peers. `names` are those of all hosts' endpoints.
    JoinFabric { names: Bytes } -> ();
    /// Let MPI go on.
    ResumeFabric -> ();
    /// Stop the ranks, and then all traffic with them.
    Freeze -> ();
    /// Bring the bytes in TCP connections to rest, and list the connections that leave this host.
    Settle -> HostConnections;
    /// List the TCP connections that have been closed on this machine, and are not over yet.
    ListClosing -> Vec<Route>;
    /// Do nothing. The reply counts the daemon's traffic once more, and follows all that the keeper had to do.
    Count -> ();
    /// Put the ranks' memory images into the part. `pairing` says where their connections lead. Gives who is connected
    /// to what outside the job.
    SaveImages { pairing: Pairing } -> Vec<String>;
    /// Set this host's share aside, of the files that the ranks have written together.
    TakeShare -> ();
    /// Put the files that the ranks have written for the snapshot into the part.
    SaveFiles -> ();
    /// Write the rest of the part, and make it durable. The ranks may run meanwhile.
    FinishPart -> Part;
    /// Send what is in the ranks' stdout and stderr, for a job that saves itself and stops.
    FlushOutput -> ();
    /// Record the ranks' changes to files in a new `interval` of the journal with the id `journal`, but for the
    /// `exempt` paths. The ranks are frozen, or have yet to start.
    Record { journal: Option<String>, interval: u64, exempt: Vec<OsString> } -> ();
    /// Make what the ranks did to files before that interval durable.
    SyncFiles -> ();
    /// Send up to `length` more bytes of the part that this host has kept.
    Upload { length: u64 } -> Bytes;
    /// Let the ranks run for their last hooks, but take no more of their output.
    Wake -> ();

    /// Append `piece` to the part that is coming from the launcher.
    Download { piece: Bytes } -> ();
    /// See whether this host can restore the images in a part.
    Examine { source: Source } -> Access<Examined>;
    /// Take the files of this host's ranks out of a part. Reply false instead if it has [`SHARED_FILES`].
    Unpack { source: Source } -> Access<bool>;
    /// Say whether this host's *pool*, a directory for the files of all ranks, is in the checkpoint directory.
    FindPool -> bool;
    /// Take all files out of a part, into the pool.
    FillPool { source: Source } -> Access<()>;
    /// Show this host's ranks the pool of snapshot `seq`, with or without the messages that they had.
    LinkPool { seq: u64, has_messages: bool } -> ();
    /// Say what is at these paths, which shows who shares a file system.
    Look { paths: Vec<OsString> } -> Vec<Option<Sighting>>;
    /// Append these pieces to this host's copy of the journal.
    DownloadJournal { pieces: Vec<JournalPiece> } -> ();
    /// Work out how to take this host's `share` of the files back.
    PlanUndo { target: UndoTarget, share: Share, is_downloaded: bool } -> Access<UndoPlan>;
    /// Take the files back as planned, and say where anything that they held is kept. Unless [`KeepUndo`] follows, the
    /// host reverses this when it ends.
    Undo -> Option<OsString>;
    /// Look at the part's files again, now that these directories have changed.
    Recheck { directories: Vec<OsString> } -> OpenFiles;
    /// Rebuild the ranks, stopped. `resolvers` are those of all hosts, and `secret` signs the requests to them.
    Restore { resolvers: Vec<Bytes>, secret: [u8; 32] } -> ();
    /// Make the undoing final, since the restart can no longer fail.
    KeepUndo -> ();
    /// Cut these files back to these lengths, for want of a journal.
    CutBack { lengths: Vec<(OsString, u64)> } -> Vec<Cut>;
}

impl Request {
    /// Whether it only asks about ranks that run, and so may come at any time.
    pub fn is_inquiry(&self) -> bool {
        matches!(
            self,
            Self::Stacks(_)
                | Self::MeasureUsage(_)
                | Self::ListSteps(_)
                | Self::FindProgress(_)
                | Self::Diagnose(_)
        )
    }

    /// The lane of the request and its reply. In the bulk lane a reply follows the output that came before it.
    pub fn lane(&self) -> Lane {
        match self {
            _ if self.is_inquiry() => Lane::Control,
            Self::Grow(_) | Self::AddHosts(_) | Self::Census(_) | Self::Terminate(_) | Self::Benchmark(_) => {
                Lane::Control
            }
            _ => Lane::Bulk,
        }
    }
}

/// How far the traffic of a host's libfabric layers is from rest.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Drained {
    /// Whether any endpoint is open.
    pub is_open: bool,
    /// Whether any has a transfer under way.
    pub is_busy: bool,
    /// How many messages they have sent since they took their devices.
    pub sent: u64,
    /// How many they have received.
    pub received: u64,
}

/// The network that a host's libfabric layers have taken.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Opened {
    /// libfabric's name for its kind.
    pub provider: String,
    /// The names of their endpoints there. The launcher only passes them on.
    pub names: Bytes,
}

/// Where a host writes its part. A host that does not find the `token` keeps the part, for [`Upload`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Destination {
    /// The snapshot's number.
    pub seq: u64,
    /// See [`snapshot::key::token`].
    pub token: u64,
    /// How chunks are stored.
    pub compression: Compression,
}

/// A part that a host has written.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    /// For the manifest.
    pub summary: PartSummary,
    /// Whether it is still on that host.
    pub is_kept: bool,
    /// For how long writing it has kept CPUs from ranks that ran.
    pub interference: Duration,
}

/// A part that a host is to read.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Source {
    /// The snapshot's number.
    pub seq: u64,
    /// From the manifest.
    pub summary: PartSummary,
    /// Whether it has come by [`Download`].
    pub is_downloaded: bool,
}

/// The reply to a request that needs something in the checkpoint directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Access<T> {
    /// The host could read it.
    Done(T),
    /// The host does not share the directory, and has to be sent what it needs.
    Lacking,
}

/// What a host found in its part.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Examined {
    /// How the other hosts' restored ranks reach this host's, encoded. The launcher only passes it on.
    pub resolver: Bytes,
    /// The files that its ranks had open.
    pub files: OpenFiles,
}

/// How the files that a host's ranks had open differ from what they were at the snapshot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct OpenFiles {
    /// Those that the ranks could not go on with.
    pub unusable: Vec<(OsString, Error)>,
    /// Those of the unusable that have other names too, under which undoing may mend them.
    pub linked: BTreeSet<OsString>,
    /// Those that have the right length and other contents, with whether the ranks only read them.
    pub changed_in_place: Vec<(OsString, bool)>,
    /// Those that the ranks had open for writing.
    pub outputs: Vec<OutputFile>,
}

/// A file that a host's ranks had open for writing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OutputFile {
    /// Which.
    pub path: OsString,
    /// Its length at the snapshot, as this host saw it.
    pub saved_length: u64,
    /// Its length now.
    pub length: u64,
    /// Its number in its file system.
    pub inode: u64,
    /// Whether that is one that other machines cannot mount, unless this one exports it.
    pub is_on_disk: bool,
}

/// Where the job's files are to go back to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UndoTarget {
    /// The journal's id. A host shares the journal if it finds the same id in its checkpoint directory.
    pub journal: Option<String>,
    /// The journal's newest interval, or 0.
    pub newest: u64,
    /// The snapshot to go back to, or 0 for the job's start.
    pub snapshot: u64,
    /// The user's say.
    pub options: journal::Options,
    /// Whether nothing may be changed, not even to reverse an earlier rollback that was cut short.
    pub is_dry_run: bool,
}

/// What undoing one host's share would do.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct UndoPlan {
    /// The first [`MAX_LISTED`] changes.
    pub differences: Vec<Difference>,
    /// How many more there are.
    pub unlisted: usize,
    /// The files that others have changed too.
    pub conflicts: Vec<Conflict>,
}

/// The next bytes of one of the journal's files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JournalPiece {
    /// Within the journal's directory.
    pub path: OsString,
    /// What to append.
    pub bytes: Bytes,
    /// The file's mode.
    pub mode: u32,
    /// The file's time of modification.
    pub modified: SystemTime,
}

/// A file that was cut back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cut {
    /// Which.
    pub file: OsString,
    /// How much it lost.
    pub bytes: u64,
    /// Where those bytes are now.
    pub kept_as: OsString,
}

/// One round of a [`Benchmark`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Work {
    /// A round trip to this daemon, in this lane.
    PingPong(DaemonId, Lane),
    /// A fence of all hosts.
    Fence(FenceAlgorithm),
}

/// What a [`Benchmark`] found.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Timed {
    /// How long each round took.
    pub rounds: Vec<Duration>,
    /// Whether a link leads straight to the peer.
    pub is_direct: bool,
}

/// What comes of [`Diagnose`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Diagnosis {
    /// Where the ranks stand.
    Standstill(Vec<(RankSet, Standstill)>),
    /// One has returned from its call.
    Progress,
    /// They cannot be looked at now.
    Unknown,
}
