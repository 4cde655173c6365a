//! Says when to save a job so that it is safe before its Slurm allocation ends.

use std::pin::Pin;
use std::time::{Duration, Instant};

use crate::batch;

/// How often Slurm is asked again.
const QUERY_INTERVAL: Duration = Duration::from_secs(300);
/// Unless the user says, the margin is a tenth of the allocation, within these bounds.
const MARGINS: (Duration, Duration) = (Duration::from_secs(20), Duration::from_secs(600));

/// How long Slurm gets to answer, and how long once the time has come, when waiting eats the margin.
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
const CHECK_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_secs(3);

type Query = Pin<Box<dyn Future<Output = Option<Instant>>>>;

pub(crate) struct Walltime {
    began: Instant,
    margin: Option<Duration>,
    /// How long the slowest snapshot has taken.
    slowest: Duration,
    /// `None` outside Slurm, and once the time has come.
    query: Option<Query>,
    end: Option<Instant>,
    /// Whether the time seems to have come, and Slurm is being asked if it has.
    is_checking: bool,
}

impl Walltime {
    pub fn new(is_savable: bool, margin: Option<Duration>) -> Self {
        let query =
            batch::slurm_nodes().filter(|_| is_savable).map(|_| ask_in(Duration::ZERO, None, QUERY_TIMEOUT));
        Self { began: Instant::now(), margin, slowest: Duration::ZERO, query, end: None, is_checking: false }
    }

    pub fn note_snapshot(&mut self, took: Duration) {
        self.slowest = self.slowest.max(took);
    }

    /// After a snapshot that was to stop the job has failed: if the time has come, it comes again shortly.
    pub fn try_again(&mut self) {
        if self.query.is_none() && self.end.is_some() {
            self.check_in(RETRY_PAUSE);
        }
    }

    /// Returns, once, when the job should be saved, with the time that is then left.
    pub async fn next(&mut self) -> Duration {
        loop {
            let due = self.due().filter(|_| !self.is_checking);
            let Some(query) = &mut self.query else { return std::future::pending().await };
            tokio::select! {
                end = query => {
                    (self.end, self.is_checking) = (end, false);
                    self.query = self.due().is_none_or(|due| Instant::now() < due).then(|| ask_in(QUERY_INTERVAL, end, QUERY_TIMEOUT));
                    if let (None, Some(end)) = (&self.query, end) {
                        return end.saturating_duration_since(Instant::now());
                    }
                }
                () = link::wait::until(due) => self.check_in(Duration::ZERO),
            }
        }
    }

    fn check_in(&mut self, pause: Duration) {
        (self.query, self.is_checking) = (Some(ask_in(pause, self.end, CHECK_TIMEOUT)), true);
    }

    fn due(&self) -> Option<Instant> {
        self.end.map(|end| end - margin(end.saturating_duration_since(self.began), self.margin, self.slowest))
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
    let guess = (length / 10).clamp(MARGINS.0, MARGINS.1).max(slowest * 2).min(length / 2);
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
            [15, 20, 360, 600, 1800]
        );
    }
}
