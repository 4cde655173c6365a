//! Requests for a snapshot, wherever they come from: a command, a signal, a rank or the clock.

use std::time::{Duration, Instant};

use plan::Host;
use proto::control::Response;
use proto::{Cost, Error, Period};

use super::caller::Caller;

/// The most callers that may wait for a snapshot.
const MAX_CALLERS: usize = 64;
/// The shortest and the longest pause between snapshots that replace inexact ones.
const REPLACEMENT_PAUSE: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(3600));
/// The least running time between snapshots that are to take a share of it.
const MIN_INTERVAL: Duration = Duration::from_secs(1);

/// What becomes of the job once it is saved.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum AfterCheckpoint {
    #[default]
    Continue,
    /// It goes on with each of its hosts on these machines.
    Move(Vec<Host>),
    /// It goes on with the hosts that have joined it by then.
    Resize,
    Stop,
}

/// One snapshot, which serves all who asked for a snapshot before it began.
#[derive(Default)]
pub(crate) struct Checkpoint {
    pub after: AfterCheckpoint,
    /// How the job ends if it cannot be saved. Without this it runs on.
    pub otherwise: Option<Error>,
    /// Whether only the clock has asked for it.
    pub is_periodic: bool,
}

#[derive(Default)]
pub(crate) struct CheckpointQueue {
    next: Option<(Checkpoint, Vec<Caller>)>,
    /// Those who wait for the snapshot or the move that is under way.
    served: Option<Vec<Caller>>,
    /// Whether a move has been asked for and is not over.
    is_moving: bool,
    last_failure: Option<Error>,
    every: Option<Period>,
    /// What the last snapshot has cost, be it one that failed.
    cost: Cost,
    /// When the next periodic snapshot is due.
    periodic: Option<Instant>,
    /// The last interval of the journal that lacks a change. No snapshot before it is exact.
    unrecorded: Option<u64>,
    /// When a snapshot is next tried to replace those, and the pause before the try after that.
    replacement: (Option<Instant>, Duration),
    /// Whether the snapshot that is under way would be that replacement.
    is_replacing: bool,
}

impl CheckpointQueue {
    pub fn new(every: Option<Period>) -> Self {
        Self { every, ..Self::default() }
    }

    /// When [`Self::begin`] next has a snapshot that nobody has asked for.
    pub fn due(&self) -> Option<Instant> {
        self.periodic.into_iter().chain(self.replacement.0).min()
    }

    pub fn is_moving(&self) -> bool {
        self.is_moving
    }

    /// Whether the job is to stop at its next snapshot, so that it had better not start again.
    pub fn is_stopping(&self) -> bool {
        self.next.as_ref().is_some_and(|(checkpoint, _)| checkpoint.otherwise.is_some())
    }

    pub fn unrecorded(&self) -> Option<u64> {
        self.unrecorded
    }

    /// Asks for a snapshot because `interval` of the journal lacks a change. Returns how long that snapshot waits.
    pub fn note_unrecorded(&mut self, interval: u64, now: Instant) -> Duration {
        self.unrecorded = self.unrecorded.max(Some(interval));
        self.replace(now)
    }

    /// The cause may last, so each further replacement waits longer.
    fn replace(&mut self, now: Instant) -> Duration {
        let (due, pause) = &mut self.replacement;
        let wait = due.get_or_insert(now + *pause).saturating_duration_since(now);
        *pause = (*pause * 2).clamp(REPLACEMENT_PAUSE.0, REPLACEMENT_PAUSE.1);
        wait
    }

    /// Asks for a snapshot, after the one that is under way if there is any.
    pub fn add(&mut self, after: AfterCheckpoint) -> &mut Checkpoint {
        self.is_moving |= matches!(after, AfterCheckpoint::Move(_));
        let (checkpoint, _) = self.next.get_or_insert_default();
        if after != AfterCheckpoint::Continue && checkpoint.after != AfterCheckpoint::Stop {
            checkpoint.after = after;
        }
        checkpoint
    }

    /// For a job that has got its new hosts some other way.
    pub fn drop_resize(&mut self) {
        let resize = self.next.iter_mut().filter(|(it, _)| it.after == AfterCheckpoint::Resize);
        resize.for_each(|(it, _)| it.after = AfterCheckpoint::Continue);
    }

    /// Like [`Self::add`], for a command that waits.
    pub fn add_for(&mut self, caller: Caller, after: AfterCheckpoint) {
        let (checkpoint, callers) = self.next.get_or_insert_default();
        if callers.len() == MAX_CALLERS {
            return caller.refuse(Error::launcher("too many requests are waiting"));
        } else if checkpoint.after == AfterCheckpoint::Stop && matches!(after, AfterCheckpoint::Move(_)) {
            return caller.refuse(Error::launcher("it is about to be stopped"));
        } else if self.served.is_some() {
            caller.tell(Response::Queued);
        }
        callers.push(caller);
        self.add(after);
    }

    /// The snapshot to take now, if any is wanted.
    pub fn begin(&mut self, now: Instant) -> Option<Checkpoint> {
        let is_due = self.due().is_some_and(|due| due <= now);
        let periodic = || (Checkpoint { is_periodic: true, ..Checkpoint::default() }, Vec::new());
        let (checkpoint, callers) = self.next.take().or_else(|| is_due.then(periodic))?;
        self.periodic.take_if(|due| *due <= now);
        (self.is_replacing, self.served) = (self.replacement.0.take().is_some(), Some(callers));
        Some(checkpoint)
    }

    /// Lets the snapshot that stops the job serve those who asked while it was being taken.
    pub fn serve_all(&mut self) {
        let later = self.next.as_mut().filter(|(it, _)| !matches!(it.after, AfterCheckpoint::Move(_)));
        self.served
            .get_or_insert_default()
            .extend(later.into_iter().flat_map(|(_, callers)| callers.drain(..)));
    }

    /// Whether this failure differs from the last snapshot's. Periodic snapshots would repeat one message for ever.
    pub fn is_news(&mut self, error: &Error) -> bool {
        self.last_failure.replace(error.clone()).as_ref() != Some(error)
    }

    /// For the period that [`Self::finish`] starts.
    pub fn note_cost(&mut self, cost: Cost) {
        self.cost = cost;
    }

    /// Tells those who wait for what is under way.
    pub fn tell(&self, response: &Response) {
        self.served.iter().flatten().for_each(|caller| caller.tell(response.clone()));
    }

    /// Gives those who wait for what was under way their last response, and returns them. The period between snapshots
    /// starts again.
    pub fn finish(&mut self, response: &Response, now: Instant) -> Vec<Caller> {
        self.periodic = self.every.and_then(|every| now.checked_add(interval(every, self.cost)));
        self.is_moving =
            self.next.as_ref().is_some_and(|(it, _)| matches!(it.after, AfterCheckpoint::Move(_)));
        self.last_failure.take_if(|_| matches!(response, Response::Saved(_)));
        if std::mem::take(&mut self.is_replacing) && matches!(response, Response::Failed(_)) {
            self.replace(now);
        }
        self.tell(response);
        self.served.take().unwrap_or_default()
    }
}

/// The time from the end of a snapshot with this `cost` to the beginning of the next.
fn interval(every: Period, Cost { pause, interference, duration }: Cost) -> Duration {
    match every {
        Period::Fixed(interval) => interval,
        Period::Share(share) => {
            let seconds = (pause + interference).as_secs_f64() * (1.0 / share - 1.0);
            // The storage, which others use too, is left alone for at least half of the time.
            Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX).max(duration).max(MIN_INTERVAL)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_gives_the_interval_at_which_snapshots_cost_that_much() {
        let seconds = |share, costs: [u64; 3]| {
            let [pause, interference, duration] = costs.map(Duration::from_secs);
            interval(Period::Share(share), Cost { pause, interference, duration }).as_secs_f64().round()
        };
        let intervals = [seconds(0.02, [1, 1, 9]), seconds(0.5, [3, 0, 3]), seconds(0.02, [1, 0, 600])];
        assert_eq!((intervals, seconds(0.02, [0; 3])), ([98.0, 3.0, 600.0], 1.0));
    }
}
