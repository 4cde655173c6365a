//! The launcher's record in a snapshot's manifest, as it is stored.
//!
//! These types are the format, with those of the placement and of the streams' marks inside them. A change of a live
//! type either stops the conversions here from compiling, or fails the test of the pinned schema.

mod parts;
mod v1;

use std::ffi::OsString;
use std::time::Duration;

use bytes::Bytes;
use coordinator::task::{RestorePoint, SavedOutput};
use plan::{HostTable, RankSet};
use proto::{AttemptSpec, Cost, Error, Plan, Spec, Stream};
use serde::{Deserialize, Serialize};
use snapshot::Snapshot;

use crate::console::Streams;
use crate::stdin;

/// A job at a snapshot. This is format 2.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    job: parts::Job,
    /// The machine of each host, unless those are the ones that the placement names.
    machines: HostTable,
    /// Whether every rank ran on the launcher's machine.
    was_local: bool,
    /// How often the ranks had been started or restored before.
    generation: u32,
    settings: parts::Settings,
    limits: parts::Limits,
    policy: parts::Policy,
    presentation: parts::Presentation,
    scripts: Vec<parts::Script>,
    /// The ranks that had exited.
    exited: RankSet,
    /// How long the job had run, over all its attempts and launchers.
    age: Duration,
    /// Format 1 does not say.
    cost: Option<parts::Cost>,
    marks: Marks,
}

/// Where stdin and the output stood.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Marks {
    pub input: stdin::Mark,
    /// What the ranks had written and the launcher had not, unless `streams` has that.
    pub unwritten: Vec<(Stream, Bytes)>,
    /// Only memory images have these, and none of format 1.
    pub streams: Option<Streams>,
}

impl Record {
    /// `plan` gives the options that only the launcher acts on.
    pub fn new(plan: Plan, point: RestorePoint, marks: Marks) -> Self {
        let was_local = point.spec.is_local();
        let Spec { job, attempt, settings } = point.spec;
        Self {
            job: job.into(),
            machines: attempt.machines,
            was_local,
            generation: attempt.generation,
            settings: settings.into(),
            limits: plan.limits.into(),
            policy: plan.policy.into(),
            presentation: plan.presentation.into(),
            scripts: plan.scripts.into_iter().map(Into::into).collect(),
            exited: point.exited,
            age: point.age,
            cost: Some(point.cost.into()),
            marks,
        }
    }

    /// Reads the record of a snapshot of any format.
    pub fn read(snapshot: &Snapshot) -> Result<Self, Error> {
        let record = match snapshot.manifest.version {
            1 => wire::decode::<v1::Record>(&snapshot.manifest.launcher).map(Self::from),
            _ => wire::decode(&snapshot.manifest.launcher),
        };
        let what = || format!("cannot read the job's description in {}", snapshot.path.display());
        record.map_err(|error| Error::launcher(what()).because(error))
    }

    pub fn was_local(&self) -> bool {
        self.was_local
    }

    /// The checkpoint directory, as the user named it.
    pub fn named_directory(&self) -> Option<&OsString> {
        self.policy.directory.as_ref()
    }

    pub fn cost(&self) -> Option<Cost> {
        self.cost.clone().map(Into::into)
    }

    pub fn marks(&self) -> &Marks {
        &self.marks
    }

    /// The job on the machines that it had. It has yet to be [located](crate::locate::locate).
    pub fn spec(&self) -> Spec {
        let attempt = AttemptSpec {
            machines: self.machines.clone(),
            generation: self.generation,
            ..Default::default()
        };
        Spec { job: self.job.clone().into(), attempt, settings: self.settings.clone().into() }
    }

    /// Likewise, with the options that it had.
    pub fn plan(&self) -> Plan {
        Plan {
            spec: self.spec(),
            limits: self.limits.clone().into(),
            policy: self.policy.clone().into(),
            presentation: self.presentation.clone().into(),
            scripts: self.scripts.iter().cloned().map(Into::into).collect(),
        }
    }

    /// `snapshot` is the one that has this record.
    pub fn point(&self, snapshot: &Snapshot) -> Box<RestorePoint> {
        Box::new(RestorePoint {
            seq: snapshot.seq,
            parts: snapshot.manifest.parts.clone(),
            spec: self.spec(),
            exited: self.exited.clone(),
            age: self.age,
            cost: self.cost().unwrap_or_default(),
            output: SavedOutput::Unshown,
        })
    }
}

#[cfg(test)]
mod tests {
    use proto::{CheckpointMode, CommandLine};
    use samples::Sample;

    use super::*;

    #[test]
    fn a_record_of_format_1_is_migrated() {
        let record = Record::read(&Sample::open("sample-v1").snapshot).unwrap();
        let Plan { spec: Spec { job, .. }, policy, .. } = record.plan();
        assert_eq!(CommandLine::of(&job).to_string(), "-n 1 --wdir /tmp/sample bash rank");
        assert_eq!((&*job.name, job.mode, policy.keep), ("sample", Some(CheckpointMode::Image), 2));
        assert!(record.was_local() && format!("{:?}", record.marks.input).contains("position: 6"));

        let record = Record::read(&Sample::open("sample-v1-app-hosts").snapshot).unwrap();
        assert!(record.spec().saves_itself() && !record.was_local());
    }

    #[test]
    fn every_stored_record_is_read_whole() {
        samples::assert_compatible_in::<v1::Record>(1..=1, "launcher");
        samples::assert_compatible_in::<Record>(2..=snapshot::FORMAT_VERSION, "launcher");
    }

    #[test]
    fn a_record_loses_nothing_on_its_way_through_the_live_types() {
        for sample in Sample::all() {
            let record = Record::read(&sample.snapshot).unwrap();
            let again = Record::new(record.plan(), *record.point(&sample.snapshot), record.marks.clone());
            let again = Record {
                was_local: record.was_local,
                cost: record.cost.clone().and(again.cost.clone()),
                ..again
            };
            assert_eq!(wire::encode(&again), wire::encode(&record), "{}", sample.name);
        }
    }
}
