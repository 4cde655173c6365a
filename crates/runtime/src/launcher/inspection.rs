//! Describes the snapshots in a checkpoint directory.

use std::path::Path;
use std::time::SystemTime;

use serde::Serialize;
use snapshot::{Directory, Scrutiny};

use super::archive::{Origin, describe_job};
use crate::failure::Failure;

/// One snapshot, as `rankrun inspect` shows it.
#[derive(Clone, Debug, Serialize)]
pub struct Inspected {
    /// Its number.
    pub seq: u64,
    /// When it was committed, or else begun, in the form of RFC 3339.
    pub created: String,
    /// How many ranks it has; 0 if that cannot be read.
    pub ranks: u32,
    /// Its size on disk; 0 likewise.
    pub bytes: u64,
    /// Whether it was committed, and no damage was found.
    pub complete: bool,
    /// The damage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub damage: Option<String>,
}

/// What a checkpoint directory holds.
#[derive(Clone, Debug)]
pub struct Inspection {
    /// Oldest first.
    pub snapshots: Vec<Inspected>,
    /// The job's name, hosts and command line, as lines for people.
    pub job: Option<String>,
    /// Whether the job ran to its end.
    pub is_finished: bool,
    /// All the damage, in one message.
    pub damage: Option<Failure>,
}

/// Looks at every snapshot's metadata, and with `verify`, at every byte.
pub fn inspect(path: &Path, verify: bool) -> Result<Inspection, Failure> {
    let (directory, mut snapshots, mut job) = (Directory::open_around(path)?.0, Vec::new(), None);
    for listed in directory.list()? {
        let scrutinize = |snapshot: snapshot::Snapshot| {
            snapshot.verify(if verify { Scrutiny::Data } else { Scrutiny::Metadata }).map(|()| snapshot)
        };
        let (complete, damage) = match directory.snapshot(listed.seq).and_then(scrutinize) {
            Ok(snapshot) => {
                job = Origin::of(snapshot).ok().map(|origin| describe_job(&origin.record.plan.spec));
                (true, None)
            }
            // The job may have pruned it meanwhile.
            Err(_) if listed.manifest.is_ok() && directory.snapshot(listed.seq).is_err() => continue,
            Err(snapshot::Error::Incomplete { .. } | snapshot::Error::Missing { .. }) => (false, None),
            Err(error) => (false, error.to_string().lines().next().map(String::from)),
        };
        let begun = || {
            directory
                .path_of(listed.seq)
                .metadata()
                .and_then(|found| found.modified())
                .unwrap_or(SystemTime::UNIX_EPOCH)
        };
        let (created, ranks, bytes) =
            listed.manifest.map_or_else(|_| (begun(), 0, 0), |it| (it.created, it.ranks, it.bytes));
        let created = humantime::format_rfc3339_seconds(created.max(SystemTime::UNIX_EPOCH)).to_string();
        snapshots.push(Inspected { seq: listed.seq, created, ranks, bytes, complete, damage });
    }
    let damage: Vec<_> = snapshots.iter().filter_map(|snapshot| snapshot.damage.as_deref()).collect();
    let damage = (!damage.is_empty()).then(|| {
        Failure::launcher(damage.join("\nrankrun: ") + "\n  help: a restart passes over damaged snapshots")
    });
    Ok(Inspection { snapshots, job, is_finished: directory.is_finished(), damage })
}
