//! Tells from which snapshot the job is known to have got somewhere, and when a failure calls for going further back.
//!
//! A job may hang long before it fails, and every snapshot in between holds the hang. Output, and changes to files,
//! show that the snapshot before them was taken in time.

use std::time::Duration;

use crate::failure::{Failure, status};

/// An interval of the journal that is larger than this counts as progress, so that it is not kept without end.
const MAX_IDLE_JOURNAL: u64 = 1 << 20;
/// How much older a job may get before it fails again, and still have come no further.
const SAME_AGE: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(super) struct Headway {
    /// The last snapshot after which there was progress; 0 is the job's start.
    pub anchor: u64,
    /// The snapshot that the job has last passed, or gone back to.
    latest: u64,
    /// Whether there was progress between that and the last freeze.
    has_progressed: bool,
    /// Whether there has been output since that freeze.
    pub has_output: bool,
    /// The size of the journal's interval when it began.
    pub idle_journal: u64,
    /// The status of the last failure, and the job's age then.
    last_failure: Option<(u8, Duration)>,
    /// The newest snapshot that the job has gone back behind, and its age in that. The failure may have been no hang.
    pub furthest: Option<(u64, Duration)>,
}

impl Headway {
    /// The job goes on from a snapshot, or its start.
    pub fn return_to(&mut self, snapshot: u64) {
        (self.anchor, self.latest) = (self.anchor.min(snapshot), snapshot);
        (self.has_progressed, self.has_output) = (false, false);
    }

    /// The job is frozen, and the journal's interval has this size.
    pub fn freeze(&mut self, journal: u64) {
        self.has_progressed |=
            std::mem::take(&mut self.has_output) || journal > self.idle_journal.min(MAX_IDLE_JOURNAL);
    }

    /// The anchor, once the snapshot that is being taken is committed.
    pub fn next_anchor(&self) -> u64 {
        if self.has_progressed { self.latest } else { self.anchor }
    }

    /// The snapshots that must stay beside one that is taken at this `age`.
    pub fn spared(&mut self, age: Duration) -> Vec<u64> {
        self.furthest.take_if(|&mut (_, reached)| reached <= age);
        [self.next_anchor()].into_iter().chain(self.furthest.map(|(snapshot, _)| snapshot)).collect()
    }

    pub fn commit(&mut self, snapshot: u64) {
        (self.anchor, self.latest, self.has_progressed) = (self.next_anchor(), snapshot, false);
    }

    /// Whether the ranks have failed as they did last time, without having come further. The attempt ran for `ran`.
    pub fn is_repeat(&mut self, failure: &Failure, age: Duration, ran: Duration) -> bool {
        // These come from outside, and an older snapshot would meet them too.
        let is_outside = [status::LAUNCHER, 128 + libc::SIGKILL as u8].contains(&failure.status);
        let is_same = |(status, then)| status == failure.status && age <= then + SAME_AGE.max(ran / 10);
        self.last_failure.replace((failure.status, age)).is_some_and(is_same) && !is_outside
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_anchor_is_the_last_snapshot_that_output_or_a_change_has_followed() {
        let mut headway = Headway { idle_journal: 50, ..Headway::default() };
        let intervals = [(false, 50), (true, 50), (false, 90), (false, 50), (false, 50)];
        let anchors = (1..).zip(intervals).map(|(snapshot, (has_output, journal))| {
            headway.has_output = has_output;
            headway.freeze(journal);
            headway.commit(snapshot);
            headway.anchor
        });
        assert_eq!(Vec::from_iter(anchors), [0, 1, 2, 2, 2]);
    }

    #[test]
    fn a_snapshot_that_was_passed_over_stays_until_the_job_has_come_as_far_again() {
        let mut headway = Headway { furthest: Some((5, Duration::from_secs(9))), ..Headway::default() };
        assert_eq!([8, 9].map(|age| headway.spared(Duration::from_secs(age))), [vec![0, 5], vec![0]]);
    }

    #[test]
    fn a_failure_is_a_repeat_if_the_job_came_no_further_and_was_not_killed() {
        let mut headway = Headway::default();
        let failures = [(142, 100), (142, 101), (142, 200), (1, 200), (137, 200), (137, 200)];
        let repeats = failures.map(|(status, age)| {
            headway.is_repeat(&Failure::new(status, ""), Duration::from_secs(age), Duration::from_secs(5))
        });
        assert_eq!(repeats, [false, true, false, false, false, false]);
    }
}
