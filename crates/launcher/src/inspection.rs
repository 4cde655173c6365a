//! Describes the snapshots in a checkpoint directory.

use std::path::Path;
use std::time::SystemTime;

use proto::{CommandLine, Error, JobSpec, Spec};
use serde::Serialize;
use snapshot::Verify;

use crate::location::Location;
use crate::route;
use crate::saved::Record;

/// One snapshot, as `rankrun inspect` shows it.
#[derive(Clone, Debug, Serialize)]
pub struct Inspected {
    /// Its number.
    pub seq: u64,
    /// When it was committed, or else begun, in the form of RFC 3339.
    pub created: String,
    /// How many ranks it has; 0 if that cannot be read.
    pub ranks: u32,
    /// Its size, with what it shares with other snapshots; 0 likewise.
    pub bytes: u64,
    /// How much of that was written for it.
    pub new_bytes: u64,
    /// For how many seconds the job stood still, if that is known.
    pub pause_seconds: Option<f64>,
    /// The size of the journal that takes the job's files back to it, from the next snapshot or from now.
    pub journal_bytes: u64,
    /// Whether that journal is whole, or there is no need for one.
    pub exact: bool,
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
    /// The size of the whole journal.
    pub journal_bytes: u64,
    /// Whether the job ran to its end.
    pub is_finished: bool,
    /// All the damage, in one message.
    pub damage: Option<Error>,
}

/// Looks at every snapshot's metadata, and with `verify`, at every byte.
pub fn inspect(path: &Path, verify: bool) -> Result<Inspection, Error> {
    let (directory, mut snapshots, mut job) = (Location::open_around(path)?.0, Vec::new(), None);
    let journal = journal::Journal::of(directory.workspace());
    let intervals = journal.fetch().and_then(|()| journal.sizes()).map_err(Error::launcher)?;
    for listed in directory.list()? {
        let (mut exact, mut cost) = (false, None);
        let scrutinize = |snapshot: snapshot::Snapshot| {
            snapshot.verify(if verify { Verify::Data } else { Verify::Metadata }).map(|()| snapshot)
        };
        let (complete, damage) = match directory.snapshot(listed.seq).and_then(scrutinize) {
            Ok(snapshot) => {
                exact = match verify {
                    true => route::verified(&journal, Some(&snapshot), None, false).is_ok(),
                    false => route::to(&journal, Some(&snapshot), None, false).is_ok(),
                };
                let record = Record::read(&snapshot).ok();
                let spec = record.as_ref().map(Record::spec);
                cost = record.and_then(|record| record.cost());
                exact |= spec.as_ref().is_some_and(|spec| spec.saves_itself());
                job = spec.as_ref().map(describe_job);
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
                .unwrap_or(SystemTime::now())
        };
        let (created, ranks, bytes, new_bytes) = listed
            .manifest
            .map_or_else(|_| (begun(), 0, 0, 0), |it| (it.created, it.ranks, it.bytes, it.new_bytes()));
        let created = humantime::format_rfc3339_seconds(created.max(SystemTime::UNIX_EPOCH)).to_string();
        // An interval whose snapshot was abandoned counts for the one that got its number.
        let its_intervals = intervals.iter().filter(|(snapshot, _)| *snapshot == Some(listed.seq));
        let journal_bytes = its_intervals.map(|(_, bytes)| bytes).sum();
        snapshots.push(Inspected {
            seq: listed.seq,
            created,
            ranks,
            bytes,
            new_bytes,
            pause_seconds: cost.map(|cost| cost.pause.as_secs_f64()),
            journal_bytes,
            exact,
            complete,
            damage,
        });
    }
    let damage = all_damage(&snapshots);
    let journal_bytes = intervals.iter().map(|(_, bytes)| bytes).sum();
    Ok(Inspection { snapshots, job, journal_bytes, is_finished: directory.is_finished(), damage })
}

fn all_damage(snapshots: &[Inspected]) -> Option<Error> {
    let help = match snapshots.iter().rfind(|snapshot| snapshot.complete && snapshot.exact) {
        Some(good) => format!("a restart passes over damaged snapshots, and can use snapshot {}", good.seq),
        None => "no snapshot here is usable; start the job afresh, with another --checkpoint-dir".into(),
    };
    let mut errors =
        Vec::from_iter(snapshots.iter().filter_map(|it| it.damage.as_ref()).map(Error::launcher));
    let last = errors.pop()?.help(help);
    errors.into_iter().chain([last]).reduce(Error::and)
}

fn describe_job(spec: &Spec) -> String {
    let (JobSpec { name, id, .. }, hosts) = (&spec.job, coordinator::machines::list(&spec.machines()));
    format!(
        "Job:      {name} ({id})\nHosts:    {hosts:.400}\nCommand:  rankrun {}",
        CommandLine::of(&spec.job)
    )
}
