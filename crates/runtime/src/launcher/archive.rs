//! A job's checkpoint directory as the launcher sees it: whose it is, and where to go on from.

use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use journal::Journal;
use plan::RankSet;
use serde::{Deserialize, Serialize};
use snapshot::{Catalog, Lock, Snapshot, Verify};
use wire::{Spec, Stream};

use super::console::Streams;
use super::input::Mark;
use crate::command::Command;
use crate::control::Holder;
use crate::failure::{Failure, typed};
use crate::job::Plan;

/// Says which job the directory is for.
const COMMAND_FILE: &str = "rankrun.command";
/// A launcher that has just been killed, or a `rankrun checkpoint`, may hold the lock for a moment.
const LOCK_PATIENCE: Duration = Duration::from_millis(500);

/// The launcher's share of a snapshot. Part of the snapshot format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Record {
    pub plan: Plan,
    /// The ranks that had exited.
    pub exited: RankSet,
    pub input: Mark,
    /// What the ranks had written and the launcher had not, unless `streams` has that.
    pub output: Vec<(Stream, Bytes)>,
    /// Where the output stood. Only memory images have it, and none of format 1.
    #[serde(default)]
    pub streams: Option<Streams>,
    /// How long the job had run, over all its lives.
    pub age: Duration,
}

/// A snapshot to go on from.
#[derive(Clone, Debug)]
pub(super) struct Origin {
    pub snapshot: Snapshot,
    pub record: Record,
}

#[derive(Clone, Debug)]
pub(super) struct Archive(pub Arc<Lock>);

impl Origin {
    pub fn of(snapshot: Snapshot) -> Result<Self, Failure> {
        let unreadable = |error| {
            Failure::launcher(format!(
                "cannot read the job's description in {}: {error}",
                snapshot.path.display()
            ))
        };
        Ok(Self { record: wire::decode(&snapshot.manifest.launcher).map_err(unreadable)?, snapshot })
    }
}

impl Archive {
    pub fn take(directory: Catalog) -> Result<Self, Failure> {
        let deadline = Instant::now() + LOCK_PATIENCE;
        loop {
            match Lock::take(&directory) {
                Err(snapshot::Error::Busy { .. }) if Instant::now() < deadline => {
                    std::thread::sleep(LOCK_PATIENCE / 20)
                }
                Err(busy @ snapshot::Error::Busy { .. }) => {
                    return Err(Holder::of(&directory).map_or(busy.into(), |it| it.refusal(directory.path())));
                }
                outcome => return Ok(Self(Arc::new(outcome?))),
            }
        }
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn journal(&self) -> Journal {
        Journal::within(self.path())
    }

    /// Leaves the newest `keep` good snapshots, those that are `spared`, where 0 is the job's start, and the part of
    /// the journal that they need.
    pub fn prune(&self, keep: usize, spared: &[u64]) -> Result<(), Failure> {
        self.0.prune(keep, spared)?;
        self.journal().prune(spared.iter().copied().fold(self.oldest()?, u64::min)).map_err(Failure::launcher)
    }

    /// The number of the oldest snapshot, or 0.
    pub fn oldest(&self) -> Result<u64, Failure> {
        Ok(self.0.list()?.into_iter().find(|listed| listed.manifest.is_ok()).map_or(0, |oldest| oldest.seq))
    }

    /// Says how to try the snapshot before `seq`, or that there is none.
    pub fn advise_on_earlier(&self, seq: u64) -> String {
        match self.newest(Some(seq), drop) {
            Ok(Some(Origin { snapshot: Snapshot { seq, .. }, .. })) => format!(
                "\n  help: `rankrun restart {} --seq {seq} --dry-run` tells whether snapshot {seq} would do instead",
                typed(self.path())
            ),
            _ => "\n  there is no earlier snapshot to use instead".into(),
        }
    }

    /// Notes that the job has run to its end. Without a snapshot there is then nothing to go back to.
    pub fn finish(&self) -> Result<(), Failure> {
        self.0.set_finished(true)?;
        if !self.has_snapshots()? {
            // What stays does no harm, and goes when the directory is next used.
            let _ = self.journal().clear();
        }
        Ok(())
    }

    /// Whether any snapshot was ever completed here, be it damaged now.
    pub fn has_snapshots(&self) -> Result<bool, Failure> {
        Ok(self
            .0
            .list()?
            .iter()
            .any(|listed| !matches!(listed.manifest, Err(snapshot::Error::Incomplete { .. }))))
    }

    /// The newest good snapshot, below `before` if that is given. `warn` hears of damaged ones.
    pub fn newest(
        &self,
        before: Option<u64>,
        mut warn: impl FnMut(String),
    ) -> Result<Option<Origin>, Failure> {
        let newest = self.0.newest_good(before, Verify::Metadata)?;
        for (seq, error) in newest.skipped {
            if !matches!(error, snapshot::Error::Incomplete { .. }) {
                warn(passing_over(seq, &error.to_string()));
            }
        }
        newest.good.map(Origin::of).transpose()
    }

    pub fn no_good_snapshot(&self) -> Failure {
        let path = self.path().display();
        Failure::launcher(format!(
            "{path} has no good snapshot\n  help: `rankrun inspect {path} --verify` shows what is there"
        ))
    }

    /// Makes the directory that of a job which starts afresh.
    pub fn dedicate(&self, spec: &Spec) -> Result<(), Failure> {
        let path = self.path().join(COMMAND_FILE);
        let file = std::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(&wire::encode(&Command::of(spec))))
            .map_err(Failure::cannot(format!("write {}", path.display())))?;
        Ok(self.0.set_finished(false)?)
    }

    /// Refuses a job other than the one that the directory is for.
    pub fn require_same(&self, spec: &Spec, saved: Option<&Spec>) -> Result<(), Failure> {
        let noted =
            || wire::decode(&std::fs::read(self.path().join(COMMAND_FILE))?).map_err(io::Error::other);
        let saved = saved.map(Command::of).or_else(|| noted().ok());
        saved.and_then(|saved| saved.contrast(&Command::of(spec))).map_or(Ok(()), |contrast| {
            Err(Failure::launcher(format!(
                "{} is for another command line\n  {contrast}\n  help: give the saved one, or another --checkpoint-dir",
                self.path().display(),
            )))
        })
    }
}

pub(super) fn passing_over(seq: u64, damage: &str) -> String {
    format!("passing over snapshot {seq}: {}", damage.lines().next().unwrap_or_default())
}

pub(super) fn describe_job(spec: &Spec) -> String {
    let hosts = super::machines::list(&super::machines::present(spec));
    format!(
        "Job:      {} ({})\nHosts:    {hosts:.400}\nCommand:  rankrun {}",
        spec.name,
        spec.id,
        Command::of(spec)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_launchers_record_of_format_1_is_read() {
        let Record { plan, input, .. } = Origin::of(crate::sample::open().0).unwrap().record;
        assert_eq!(Command::of(&plan.spec).to_string(), "-n 1 --wdir /tmp/sample bash rank");
        assert_eq!((&*plan.spec.name, plan.survival.keep), ("sample", 2));
        assert!(format!("{input:?}").contains("position: 6"));
    }

    #[test]
    fn every_stored_record_of_a_launcher_is_read_whole() {
        samples::assert_compatible::<Record>("launcher");
    }
}
