//! The keeper's part in a job script, and in the steps of one.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use environment::Environment;
use plan::Rank;
use pool::{Directory, Hold};
use proto::text::reason;
use proto::{Error, Share, Spec};

/// Whether this daemon serves a step of a script that has snapshots.
pub(crate) fn is_in_saved_script() -> bool {
    Directory::current().is_some_and(|(_, pool)| pool.is_saved)
}

/// The directory of the libfabric layer that such a script's keeper steers, if the script has one.
pub(super) fn layer_of_script() -> Option<PathBuf> {
    std::env::var_os(fabric::VARIABLE).filter(|_| is_in_saved_script()).map(Into::into)
}

pub(super) fn create_pool(spec: &Spec, session: &Path) -> Result<Directory, Error> {
    let directory = Directory::within(session);
    let failed = |error| {
        Error::failed(
            "cannot prepare for the script's steps",
            reason(&error),
            "set TMPDIR to a directory with room",
        )
    };
    let hosts_own = environment::hosts_own(environment::inherited(spec, &spec.job.programs[0]));
    directory.create(spec, hosts_own).map_err(failed).map(|()| directory)
}

/// What the script, or an agent, gets besides the `inherited` variables. `path` is its program.
pub(super) fn variables(
    directory: &Directory,
    rank: Rank,
    path: &Path,
    inherited: &Environment,
) -> Vec<(&'static str, OsString)> {
    let mut variables = vec![(pool::VARIABLE, directory.path().into())];
    if rank == Rank(0) {
        let is_bash = path.file_name() == Some(OsStr::new("bash"))
            || environment::interpreter(path).is_some_and(|line| line.contains("bash"));
        variables.extend(directory.variables(is_bash, |name| inherited.get(name)));
    }
    variables
}

/// The GPUs of each of so many `ranks`, by the numbers of its slots. `None` if they have to share slots.
pub(super) fn gpus_of_slots(
    share: &Share,
    visible: &[String],
    per_rank: u32,
    ranks: usize,
) -> Option<Vec<String>> {
    let all = plan::assign_gpus(visible, per_rank, (visible.len() as u32).checked_div(per_rank)?).ok()?;
    let own = |slots: &[u32]| all.get(((slots[0] / share.width) as usize).checked_rem(all.len())?).cloned();
    share
        .slots
        .chunks(share.width as usize)
        .map(own)
        .collect::<Option<Vec<_>>>()
        .filter(|own| own.len() == ranks)
}

/// Fails if this moment is no good for a snapshot of one of the steps.
pub(super) fn require_open_gate(directory: &Directory) -> Result<(), freeze::Error> {
    let why = "a step is starting or ending, is in the middle of MPI_Init, or has a program with hooks for snapshots";
    if directory.is_gate_open() { Ok(()) } else { Err(freeze::Error::NotNow { why: why.into() }) }
}

/// Keeps new steps waiting, from a try at a snapshot that has failed until one succeeds or no more follow.
#[derive(Default)]
pub(super) struct Retries {
    hold: Option<Hold>,
    /// When it is clear that no try follows.
    over_at: Option<Instant>,
}

impl Retries {
    /// Longer than the coordinator's pause between two tries.
    const TIMEOUT: Duration = Duration::from_secs(2);

    pub fn note_failure(&mut self, directory: &Directory) {
        self.hold = self.hold.take().or_else(|| directory.hold_steps());
        self.over_at = Some(Instant::now() + Self::TIMEOUT);
    }

    pub fn note_try(&mut self) {
        self.over_at = None;
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.over_at
    }

    pub fn expire(&mut self) {
        if self.over_at.is_some_and(|time| time <= Instant::now()) {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_has_the_gpus_that_go_with_its_slots() {
        let visible = ["a", "b", "c", "d"].map(String::from);
        let gpus = |slots: &[u32], width, per_rank, ranks| {
            gpus_of_slots(&Share { slots: slots.into(), width, of: 8 }, &visible, per_rank, ranks)
                .map(|it| it.join(" "))
        };
        assert_eq!(gpus(&[4, 5], 2, 1, 1).unwrap(), "c");
        assert_eq!(gpus(&[0, 3], 1, 1, 2).unwrap(), "a d");
        assert_eq!(gpus(&[1], 1, 2, 1).unwrap(), "c,d");
        assert_eq!(gpus(&[1], 1, 1, 2), None);
    }
}
