//! Keeps a snapshot from before a hang, and tells when a failure calls for going back to it.
//!
//! A job may hang long before it fails, and every snapshot in between holds the hang. Output, changes to files,
//! and the progress that the watchdog sees show that the snapshot before them was taken in time. The last such snapshot is the *anchor*.

use std::time::Duration;

use proto::{Error, Kind};

/// An interval of the journal that is larger than this counts as progress, so that it is not kept without end.
const MAX_IDLE_JOURNAL: u64 = 1 << 20;
/// How much older a job may get before it fails again, and still have come no further.
const SAME_AGE: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(crate) struct HangGuard {
    /// 0 is the job's start.
    anchor: u64,
    /// The snapshot that the job has last passed, or gone back to.
    latest: u64,
    /// Whether there has been progress since `latest`.
    has_progressed: bool,
    /// The size of the journal's interval when it began.
    idle_journal: u64,
    /// The status of the last failure, and the job's age then.
    last_failure: Option<(u8, Duration)>,
    /// The newest snapshot that the job has gone back behind, and its age there. The failure may have been no hang.
    furthest: Option<(u64, Duration)>,
}

impl HangGuard {
    /// For a job whose oldest snapshot is `anchor`.
    pub fn new(anchor: u64) -> Self {
        Self { anchor, ..Self::default() }
    }

    pub fn anchor(&self) -> u64 {
        self.anchor
    }

    /// The job goes on from a snapshot, or its start.
    pub fn return_to(&mut self, snapshot: u64) {
        (self.anchor, self.latest, self.has_progressed) = (self.anchor.min(snapshot), snapshot, false);
    }

    /// The job goes back behind this snapshot, which it reached at this age.
    pub fn leave_behind(&mut self, snapshot: u64, age: Duration) {
        self.furthest.get_or_insert((snapshot, age));
    }

    pub fn interval_began(&mut self, bytes: u64) {
        self.idle_journal = bytes;
    }

    pub fn interval_ended(&mut self, bytes: u64) {
        self.has_progressed |= bytes > self.idle_journal.min(MAX_IDLE_JOURNAL);
    }

    pub fn note_progress(&mut self, has_progressed: bool) {
        self.has_progressed |= has_progressed;
    }

    /// The anchor as things stand now, and so once the snapshot that is being taken is committed.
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
    pub fn is_repeat(&mut self, failure: &Error, age: Duration, ran: Duration) -> bool {
        // These come from outside, and an older snapshot would meet them too.
        let is_outside =
            [Kind::Launcher, Kind::Signal(libc::SIGKILL)].map(Kind::status).contains(&failure.status());
        let is_same = |(status, then)| status == failure.status() && age <= then + SAME_AGE.max(ran / 10);
        self.last_failure.replace((failure.status(), age)).is_some_and(is_same) && !is_outside
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_anchor_is_the_last_snapshot_that_output_or_a_change_has_followed() {
        let mut guard = HangGuard { idle_journal: 50, ..HangGuard::default() };
        let intervals = [(false, 50), (true, 50), (false, 90), (false, 50), (false, 50)];
        let anchors = (1..).zip(intervals).map(|(snapshot, (has_output, journal))| {
            guard.note_progress(has_output);
            guard.interval_ended(journal);
            guard.commit(snapshot);
            guard.anchor
        });
        assert_eq!(Vec::from_iter(anchors), [0, 1, 2, 2, 2]);
    }

    #[test]
    fn a_snapshot_that_was_passed_over_stays_until_the_job_has_come_as_far_again() {
        let mut guard = HangGuard { furthest: Some((5, Duration::from_secs(9))), ..HangGuard::default() };
        assert_eq!([8, 9].map(|age| guard.spared(Duration::from_secs(age))), [vec![0, 5], vec![0]]);
    }

    #[test]
    fn a_failure_is_a_repeat_if_the_job_came_no_further_and_was_not_killed() {
        let mut guard = HangGuard::default();
        let failures = [(142, 100), (142, 101), (142, 200), (1, 200), (137, 200), (137, 200)];
        let repeats = failures.map(|(status, age)| {
            guard.is_repeat(
                &Error::new(Kind::Exit(status), ""),
                Duration::from_secs(age),
                Duration::from_secs(5),
            )
        });
        assert_eq!(repeats, [false, true, false, false, false, false]);
    }
}
