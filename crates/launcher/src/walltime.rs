//! Says when to save a job so that it is safe before its Slurm allocation ends.

use std::pin::Pin;
use std::time::{Duration, Instant};

use coordinator::Input;

use crate::batch;

/// How often Slurm is asked again.
const QUERY_INTERVAL: Duration = Duration::from_secs(300);
/// Unless the user says, the margin is a tenth of the allocation, within these bounds.
const MARGINS: (Duration, Duration) = (Duration::from_secs(20), Duration::from_secs(600));
/// The margin is at least so many of the slowest snapshot: one that has just begun, the last, and one to spare.
const SNAPSHOTS_IN_MARGIN: u32 = 3;
/// In an allocation of at least this length, a job that has no snapshot by half-time gets one, to see how long it takes.
const WORTH_A_TRIAL: Duration = Duration::from_secs(3600);

/// How long Slurm gets to answer, and how long once the time has come, when waiting eats the margin.
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
const CHECK_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_secs(3);

type Query = Pin<Box<dyn Future<Output = Option<Instant>>>>;

pub(crate) struct Walltime {
    began: Instant,
    margin: Option<Duration>,
    /// How long the slowest snapshot has taken, once any was tried.
    slowest: Option<Duration>,
    /// `None` outside Slurm, and once the time has come.
    query: Option<Query>,
    end: Option<Instant>,
    /// Whether the time seems to have come, and Slurm is being asked if it has.
    is_checking: bool,
}

impl Walltime {
    pub fn new(is_savable: bool, margin: Option<Duration>, slowest: Option<Duration>) -> Self {
        let query =
            batch::slurm_nodes().filter(|_| is_savable).map(|_| ask_in(Duration::ZERO, None, QUERY_TIMEOUT));
        Self { began: Instant::now(), margin, slowest, query, end: None, is_checking: false }
    }

    pub fn note_snapshot(&mut self, took: Duration) {
        self.slowest = self.slowest.max(Some(took));
    }

    /// After a snapshot that was to stop the job has failed: if the time has come, it comes again shortly.
    pub fn try_again(&mut self) {
        if self.query.is_none() && self.end.is_some() {
            self.check_in(RETRY_PAUSE);
        }
    }

    /// Returns when the job should be saved: perhaps once at half-time, and once before the end.
    pub async fn next(&mut self) -> Input {
        loop {
            let trial = self.trial();
            let due = self.due().filter(|_| !self.is_checking);
            let Some(query) = &mut self.query else { return std::future::pending().await };
            tokio::select! {
                end = query => {
                    (self.end, self.is_checking) = (end, false);
                    self.query = self.due().is_none_or(|due| Instant::now() < due).then(|| ask_in(QUERY_INTERVAL, end, QUERY_TIMEOUT));
                    if let (None, Some(end)) = (&self.query, end) {
                        return Input::AllocationEnding(end.saturating_duration_since(Instant::now()));
                    }
                }
                () = link::wait::until(due) => self.check_in(Duration::ZERO),
                () = link::wait::until(trial) => {
                    self.note_snapshot(Duration::ZERO);
                    return Input::AllocationHalfOver;
                }
            }
        }
    }

    fn check_in(&mut self, pause: Duration) {
        (self.query, self.is_checking) = (Some(ask_in(pause, self.end, CHECK_TIMEOUT)), true);
    }

    fn due(&self) -> Option<Instant> {
        let slowest = self.slowest.unwrap_or_default();
        self.end.map(|end| end - margin(end.saturating_duration_since(self.began), self.margin, slowest))
    }

    fn trial(&self) -> Option<Instant> {
        let length = self.end?.saturating_duration_since(self.began);
        (length >= WORTH_A_TRIAL && self.margin.or(self.slowest).is_none()).then(|| self.began + length / 2)
    }
}

fn ask_in(pause: Duration, known: Option<Instant>, limit: Duration) -> Query {
    let time = tokio::time::Instant::now() + pause;
    Box::pin(async move {
        tokio::time::sleep_until(time).await;
        batch::slurm_end(known, limit).await
    })
}

/// How long before the end of an allocation of this `length` the job is saved. It always gets some of it to run.
fn margin(length: Duration, given: Option<Duration>, slowest: Duration) -> Duration {
    let guess = (length / 10).clamp(MARGINS.0, MARGINS.1).max(slowest * SNAPSHOTS_IN_MARGIN).min(length / 2);
    given.map_or(guess, |given| given.min(length.saturating_sub(Duration::from_secs(1))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_margin_allows_for_the_slowest_snapshot_and_leaves_time_to_run() {
        let margin = |length, slowest| {
            margin(Duration::from_secs(length), None, Duration::from_secs(slowest)).as_secs()
        };
        assert_eq!(
            [margin(30, 0), margin(60, 0), margin(3600, 0), margin(86400, 0), margin(86400, 900)],
            [15, 20, 360, 600, 2700]
        );
    }

    #[test]
    fn a_long_allocation_times_a_snapshot_unless_one_was_timed_or_the_margin_is_given() {
        let (hour, some) = (Duration::from_secs(3600), Some(Duration::from_secs(9)));
        let trial = |length, margin, slowest| {
            let walltime = Walltime::new(false, margin, slowest);
            let walltime = Walltime { end: Some(walltime.began + length), ..walltime };
            walltime.trial().map(|trial| trial - walltime.began)
        };
        assert_eq!(trial(hour * 2, None, None), Some(hour));
        assert_eq!(
            [trial(hour / 2, None, None), trial(hour, some, None), trial(hour, None, some)],
            [None; 3]
        );
    }
}
