//! Requests for a snapshot, wherever they come from: a command, a signal or the clock.

use std::time::{Duration, Instant};

use plan::Host;

use super::desk::Call;
use crate::control::Reply;
use crate::failure::Failure;

/// The most callers that may wait for a snapshot.
const MAX_CALLERS: usize = 64;
/// The shortest and the longest pause between snapshots that replace inexact ones.
const REPLACEMENT_PAUSE: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(3600));

/// What becomes of the job once it is saved.
#[derive(Clone, Debug, Default)]
pub(super) enum Sequel {
    #[default]
    Continue,
    /// It goes on with each of its hosts on these machines.
    Move(Vec<Host>),
    Stop,
}

/// One snapshot, which serves all who asked for one before it began.
#[derive(Default)]
pub(super) struct Wish {
    pub sequel: Sequel,
    /// How the job ends if it cannot be saved. Without this it runs on.
    pub otherwise: Option<Failure>,
    callers: Vec<Call>,
}

pub(super) struct Wishes {
    next: Option<Wish>,
    /// Those who wait for the snapshot or the move that is under way.
    served: Option<Vec<Call>>,
    /// Whether a move has been asked for and is not over.
    pub is_moving: bool,
    last_failure: Option<Failure>,
    every: Option<Duration>,
    /// When the clock next asks.
    due: Option<Instant>,
    /// When one is next tried because no earlier one is exact any more, and the pause after that try.
    replacement: (Option<Instant>, Duration),
    /// Whether the one that is under way would be that replacement.
    is_replacing: bool,
}

impl Wishes {
    pub fn new(every: Option<Duration>) -> Self {
        let (next, served, last_failure, due, replacement) = Default::default();
        Self { next, served, is_moving: false, last_failure, every, due, replacement, is_replacing: false }
    }

    /// When [`Self::begin`] next has a snapshot that nobody has asked for.
    pub fn due(&self) -> Option<Instant> {
        self.due.into_iter().chain(self.replacement.0).min()
    }

    /// Asks for a snapshot in the place of those that are no longer exact. The cause may last, so each further one
    /// waits longer. Returns how long this one does.
    pub fn replace_all(&mut self) -> Duration {
        let (due, pause) = &mut self.replacement;
        let wait = due.get_or_insert(Instant::now() + *pause).saturating_duration_since(Instant::now());
        *pause = (*pause * 2).clamp(REPLACEMENT_PAUSE.0, REPLACEMENT_PAUSE.1);
        wait
    }

    /// Asks for a snapshot, after the one that is under way if there is any.
    pub fn add(&mut self, sequel: Sequel, caller: Option<Call>) -> &mut Wish {
        let wish = self.next.get_or_insert_default();
        let refusal = match (&wish.sequel, &sequel) {
            _ if caller.is_some() && wish.callers.len() == MAX_CALLERS => {
                Some("too many requests are waiting")
            }
            (Sequel::Stop, Sequel::Move(_)) => Some("it is about to be stopped"),
            _ => None,
        };
        if let (Some(why), Some(caller)) = (refusal, &caller) {
            caller.tell(Reply::Refused(why.into()));
            return wish;
        }
        self.is_moving |= matches!(sequel, Sequel::Move(_));
        if !matches!(sequel, Sequel::Continue) {
            wish.sequel = sequel;
        }
        caller.iter().filter(|_| self.served.is_some()).for_each(|caller| caller.tell(Reply::Queued));
        wish.callers.extend(caller);
        wish
    }

    /// Whether the job is to stop at its next snapshot, so that it had better not start again.
    pub fn is_stopping(&self) -> bool {
        self.next.as_ref().is_some_and(|wish| wish.otherwise.is_some())
    }

    /// The snapshot to take now, if any is wanted.
    pub fn begin(&mut self) -> Option<Wish> {
        let is_due = self.due().is_some_and(|due| due <= Instant::now());
        let mut wish = self.next.take().or_else(|| is_due.then(Wish::default))?;
        self.due.take_if(|due| *due <= Instant::now());
        self.is_replacing = self.replacement.0.take().is_some();
        self.served = Some(std::mem::take(&mut wish.callers));
        Some(wish)
    }

    /// Lets the snapshot that stops the job serve those who asked while it was being taken.
    pub fn serve_all(&mut self) {
        let later = self.next.as_mut().filter(|wish| !matches!(wish.sequel, Sequel::Move(_)));
        self.served.get_or_insert_default().extend(later.into_iter().flat_map(|wish| wish.callers.drain(..)));
    }

    /// Whether a snapshot has failed in another way than the last that did. The clock would repeat it for ever.
    pub fn is_news(&mut self, failure: &Failure) -> bool {
        self.last_failure.replace(failure.clone()).as_ref() != Some(failure)
    }

    pub fn show(&self, reply: &Reply) {
        self.served.iter().flatten().for_each(|caller| caller.tell(reply.clone()));
    }

    pub fn show_progress(&self, done: u64, total: u64) {
        self.served.iter().flatten().for_each(|caller| caller.tell_if_idle(Reply::Progress(done, total)));
    }

    /// Answers those who wait for what was under way, and returns them. The period between snapshots starts again.
    pub fn finish(&mut self, reply: &Reply) -> Vec<Call> {
        self.due = self.every.map(|every| Instant::now() + every);
        self.is_moving = self.next.as_ref().is_some_and(|wish| matches!(wish.sequel, Sequel::Move(_)));
        self.last_failure.take_if(|_| matches!(reply, Reply::Saved(_)));
        if std::mem::take(&mut self.is_replacing) && matches!(reply, Reply::Failed(_)) {
            self.replace_all();
        }
        self.show(reply);
        self.served.take().unwrap_or_default()
    }
}
