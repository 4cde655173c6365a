//! Requests for a snapshot, wherever they come from: a command, a signal or the clock.

use std::time::{Duration, Instant};

use plan::Host;

use super::desk::Call;
use crate::control::Reply;
use crate::failure::Failure;

/// The most callers that may wait for a snapshot.
const MAX_CALLERS: usize = 64;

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
    pub due: Option<Instant>,
}

impl Wishes {
    pub fn new(every: Option<Duration>) -> Self {
        Self { next: None, served: None, is_moving: false, last_failure: None, every, due: None }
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
        let is_due = self.due.take_if(|due| *due <= Instant::now()).is_some();
        let mut wish = self.next.take().or_else(|| is_due.then(Wish::default))?;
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
        self.show(reply);
        self.served.take().unwrap_or_default()
    }
}
