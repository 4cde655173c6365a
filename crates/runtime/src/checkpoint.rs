//! The steps of saving and restoring a job, as the launcher orders them and keepers answer them.
//!
//! The launcher gives each step to every host that has ranks, and has all their answers before it gives the next.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use freeze::{Nameplate, Pairing};
use hub::protocol::Cue;
use journal::{Conflict, Difference, Share, Sighting};
use serde::{Deserialize, Serialize};
use snapshot::path::{As, Raw};
use snapshot::{Compression, PartSummary};
use wire::Problem;

use crate::failure::problem;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Step {
    /// Pass this on to the programs that take part. The cue to continue has no answer.
    Cue(Cue),
    /// Answer the last cue now, unless that is done. Has no answer of its own.
    Hurry,
    /// Stop the ranks, and then all traffic with them.
    Freeze,
    /// Bring the bytes in TCP connections to rest.
    Settle,
    /// Send what is in the ranks' stdout and stderr, for a job that saves itself and stops.
    EmptyPipes,
    /// Do nothing; the answer counts the daemons' traffic once more.
    Count,
    /// Write a part with the ranks' images.
    Save(Destination, Pairing),
    /// Write a part with the files that the ranks have written.
    Pack(Destination),
    /// Record the ranks' changes to files in a new interval of the journal. They are frozen, or have yet to start.
    Record(Recording),
    /// Make what the ranks did to files before that interval durable.
    SyncFiles,
    /// Send so many more bytes of the part that was kept.
    Upload(u64),
    /// Let the job go on. Has no answer.
    Thaw,
    /// Let the ranks run for their last hooks, but take no more of their output.
    Wake,
    /// The snapshot takes the job's place: nothing that is in it may be shown. Has no answer.
    Retire,

    /// See whether this host can take a part: the one in this directory, or else the one that was downloaded.
    Examine(#[serde(with = "wire::path::optional")] Option<PathBuf>, PartSummary),
    /// Take this host's ranks' files out of such a part.
    Unpack(#[serde(with = "wire::path::optional")] Option<PathBuf>, PartSummary),
    /// The next bytes of a part.
    Download(Bytes),
    /// Say what is at these paths, which tells who shares a file system.
    Look(Vec<OsString>),
    /// Work out how to take this host's share of the files back.
    PlanUndo(Undo),
    /// The next bytes of the journal's files.
    DownloadJournal(Vec<JournalPiece>),
    /// Take the files back as planned. Unless [`Step::KeepUndo`] follows, the host reverses that when it ends.
    Undo,
    /// Look at the part's files again, now that these directories have changed.
    Recheck(Vec<OsString>),
    /// The restart will not fail any more.
    KeepUndo,
    /// Rebuild the ranks, stopped.
    Restore { nameplates: Vec<Nameplate>, secret: [u8; 32] },
    /// Cut the job's open files back, for want of a journal, and keep their tails here. These paths are exempt.
    CutBack(#[serde(with = "wire::path")] PathBuf, #[serde(with = "As::<Vec<Raw>>")] Vec<PathBuf>),
    /// Let the ranks run. Has no answer.
    Release,
}

/// A part goes into `snapshot` if that has a file called `token`, and so is shared. Else it is kept, to be uploaded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Destination {
    #[serde(with = "wire::path")]
    pub snapshot: PathBuf,
    pub token: String,
    pub compression: Compression,
}

/// A journal, as the launcher sees it. A host shares it if it finds the same id there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct JournalAddress {
    /// The checkpoint directory.
    #[serde(with = "wire::path")]
    pub directory: PathBuf,
    /// There is none before the first interval.
    pub id: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Recording {
    pub journal: JournalAddress,
    pub interval: u64,
    #[serde(with = "As::<Vec<Raw>>")]
    pub exempt: Vec<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Undo {
    pub journal: JournalAddress,
    pub is_downloaded: bool,
    /// The journal's newest interval, or 0.
    pub newest: u64,
    /// The snapshot to go back to, or 0 for the job's start.
    pub snapshot: u64,
    pub share: Share,
    pub options: journal::Options,
    /// Whether nothing may be changed, not even to reverse an earlier rollback that was cut short.
    pub is_dry_run: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct JournalPiece {
    /// Within the journal's directory.
    #[serde(with = "wire::path")]
    pub path: PathBuf,
    pub bytes: Bytes,
    pub mode: u32,
    pub modified: std::time::SystemTime,
}

/// How the files that a host's ranks had open differ from what they were at the snapshot.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct OpenFiles {
    pub unusable: Vec<(OsString, Setback)>,
    /// Those of them that have other names too, under which a rollback may mend them.
    pub linked: BTreeSet<OsString>,
    /// With whether the ranks only read them.
    pub changed_in_place: Vec<(OsString, bool)>,
    pub grown: Vec<OsString>,
}

/// The most connections to the outside that are named.
pub(crate) const MAX_OUTSIDE: usize = 16;
/// The most differences or conflicts that one host lists.
pub(crate) const MAX_LISTED: usize = 100_000;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    /// So many bytes of so many are done, and the answer is still to come.
    Progress(u64, u64),
    Done,
    Heeded(hub::Tally),
    Frozen,
    Settled(freeze::Ends),
    Saved {
        summary: PartSummary,
        is_kept: bool,
        /// Who is connected to what outside the job.
        outside: Vec<String>,
    },
    Piece(Bytes),
    Thawed,
    Woken,
    /// The host cannot read its part, or the journal, where the launcher can.
    Lacking,
    Examined(Nameplate, OpenFiles),
    Rechecked(OpenFiles),
    Seen(Vec<Option<Sighting>>),
    Planned {
        differences: Vec<Difference>,
        /// How many there are in all.
        count: usize,
        conflicts: Vec<Conflict>,
    },
    /// Where the host has kept what it displaced, if anything.
    Undone(Option<OsString>),
    /// For each file, what it lost and where that is kept.
    Cut(Vec<String>),
    Released,
}

/// Why a step was not taken.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Setback {
    /// It may work in a moment.
    NotNow(Problem),
    /// A rank does not stop, and may do so later.
    Stuck(Problem),
    /// It may work with an earlier snapshot.
    Damaged(String),
    /// A file of the job's is gone or shorter.
    Outdated(Problem),
    Failed(Problem),
}

/// How many messages of fences and hubs a daemon has sent and received.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Traffic {
    pub sent: u64,
    pub received: u64,
}

impl std::ops::Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { sent: self.sent + other.sent, received: self.received + other.received }
    }
}

/// The payload of [`wire::Report::Checkpoint`].
pub(crate) type Reply = (Result<Answer, Setback>, Traffic);

impl Step {
    /// The step as a daemon may take it that trusts only its own command line: within its own checkpoint `directory`.
    /// Only a leader with which that `is_shared` may ask about other paths.
    pub fn confine(self, directory: Option<&Path>, is_shared: bool) -> Result<Self, Problem> {
        let refusal = unshared_directory;
        let directory = directory.ok_or_else(refusal)?;
        let within = |path: PathBuf| {
            let name = path.file_name().filter(|name| name.as_encoded_bytes().starts_with(b"snapshot-"));
            name.map(|name| directory.join(name)).ok_or_else(refusal)
        };
        let confined = |to: Destination| match to.token.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            true => Ok(Destination { snapshot: within(to.snapshot)?, ..to }),
            false => Err(refusal()),
        };
        let own = |journal| JournalAddress { directory: directory.to_owned(), ..journal };
        Ok(match self {
            Self::Record(it) => Self::Record(Recording { journal: own(it.journal), ..it }),
            Self::Look(_) | Self::Recheck(_) | Self::PlanUndo(_) if !is_shared => return Err(refusal()),
            Self::PlanUndo(it) if !it.is_downloaded => {
                Self::PlanUndo(Undo { journal: own(it.journal), ..it })
            }
            Self::Save(to, pairing) => Self::Save(confined(to)?, pairing),
            Self::Pack(to) => Self::Pack(confined(to)?),
            Self::Unpack(Some(snapshot), part) => Self::Unpack(Some(within(snapshot)?), part),
            Self::Examine(Some(snapshot), part) => Self::Examine(Some(within(snapshot)?), part),
            Self::CutBack(_, exempt) => Self::CutBack(directory.join("cut-off"), exempt),
            Self::PlanUndo(_)
            | Self::DownloadJournal(_)
            | Self::Unpack(None, _)
            | Self::Upload(_)
            | Self::Examine(None, _)
            | Self::Download(_) => {
                return Err(refusal());
            }
            Self::Cue(_)
            | Self::Hurry
            | Self::Wake
            | Self::Freeze
            | Self::Settle
            | Self::EmptyPipes
            | Self::Count
            | Self::Thaw
            | Self::Retire
            | Self::SyncFiles
            | Self::Look(_)
            | Self::Undo
            | Self::Recheck(_)
            | Self::KeepUndo
            | Self::Restore { .. }
            | Self::Release => self,
        })
    }
}

/// Why a host of a job that is joined takes no part in a snapshot.
pub(crate) fn unshared_directory() -> Problem {
    problem(
        "cannot use a snapshot",
        "the hosts of a job that is joined do not hand each other files",
        "give every host the same --checkpoint-dir, on a file system that they share",
    )
}

impl JournalAddress {
    pub fn of(directory: &Path) -> Self {
        Self { directory: directory.to_owned(), id: journal::Journal::within(directory).id() }
    }

    /// The journal, if this host shares it.
    pub fn open(&self) -> Option<journal::Journal> {
        let journal = journal::Journal::within(&self.directory);
        (self.directory.is_dir() && journal.id() == self.id).then_some(journal)
    }
}

impl Setback {
    /// `error`, as the reason why `what` failed.
    pub fn of_journal(what: &str, error: journal::Error) -> Self {
        match error {
            journal::Error::Incomplete { .. } => Self::Damaged(error.to_string()),
            error => Self::Failed(problem(
                what,
                error,
                "check the permissions of that file and its directory, and that its disk has room",
            )),
        }
    }

    /// `error`, as the reason why `what` failed.
    pub fn of(what: &str, error: impl Into<freeze::Error>) -> Self {
        match error.into() {
            freeze::Error::NotNow { why } => Self::NotNow(problem(what, why, "try again later")),
            freeze::Error::Stuck { why } => Self::Stuck(problem(
                what,
                why,
                "see whether a file system hangs, or allow more with --checkpoint-timeout",
            )),
            freeze::Error::Damaged(error) => Self::Damaged(crate::Failure::from(error).message),
            error @ freeze::Error::Outdated { .. } => Self::Outdated(explain(what, error)),
            error => Self::Failed(explain(what, error)),
        }
    }
}

pub(crate) fn explain(what: &str, error: freeze::Error) -> Problem {
    match error {
        freeze::Error::Refused { holder, what, help } => problem(format!("cannot save {holder}"), what, help),
        freeze::Error::Unfit { why, help } => problem(what, why, help),
        freeze::Error::Outdated { why } => problem(what, why, "put back the file that the job was using"),
        freeze::Error::Storage(error) => problem(what, &error, &error.help()),
        error => Problem { what: what.into(), ..crate::failure::from_message(&error.to_string()) },
    }
}
