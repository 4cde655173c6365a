//! Gathers the news that every rank gives rise to, so that the launcher hears it once for each host.

use std::time::{Duration, Instant};

use plan::Rank;
use proto::{Report, Stream};

/// The longest that such news is held back.
const DELAY: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(crate) struct ReportBatch {
    finished: Vec<Rank>,
    closed: Vec<Stream>,
    pub due: Option<Instant>,
}

impl ReportBatch {
    /// Notes a rank that has exited with status 0, and owes nothing to MPI.
    pub fn finish(&mut self, rank: Rank) {
        self.finished.push(rank);
        self.due.get_or_insert_with(|| Instant::now() + DELAY);
    }

    pub fn close(&mut self, stream: Stream) {
        self.closed.push(stream);
        self.due.get_or_insert_with(|| Instant::now() + DELAY);
    }

    /// The reports of the ranks and of the streams, where there are any.
    pub fn take(&mut self) -> (Option<Report>, Option<Report>) {
        let Self { finished, closed, .. } = std::mem::take(self);
        (
            (!finished.is_empty()).then(|| Report::Finished(finished.into_iter().collect())),
            (!closed.is_empty()).then_some(Report::Closed(closed)),
        )
    }
}
