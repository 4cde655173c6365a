//! One request to many daemons, and the wait for all their replies.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use proto::control::{JobState, Response};
use proto::request::{Reply, Request};
use proto::{Activity, Ask, Error, Event, Order, Report, RequestId, Traffic};
use tracing::debug;
use wire::{Audience, DaemonId};

use crate::attempt::{Attempt, PhaseError};
use crate::interface::Input;
use crate::port;

/// Every host's reply, in the order of the daemons, and the sum of their traffic when they gave them.
pub(crate) struct Replies<T> {
    pub each: Vec<(DaemonId, T)>,
    pub traffic: Traffic,
}

pub(crate) struct Barrier<R: Ask<Request, Reply>> {
    id: RequestId,
    due: BTreeSet<DaemonId>,
    replies: Replies<R::Reply>,
    errors: Vec<(DaemonId, Error)>,
    /// Whether a daemon was lost before it had replied.
    has_gap: bool,
    /// The monitor's count of losses when `due` was last checked against it.
    losses: u32,
    /// Each host's bytes that are done and in all, and the sums of both.
    progress: (BTreeMap<DaemonId, (u64, u64)>, u64, u64),
}

/// Gives every host that has ranks the same step, and waits until all have taken it.
pub(crate) async fn ask_hosts<R: Ask<Request, Reply>>(
    attempt: &mut Attempt<'_>,
    request: R,
) -> Result<Replies<R::Reply>, PhaseError> {
    Barrier::hosts(attempt, request).finish(attempt).await
}

/// Gives each of some daemons a step of its own, and waits until all have taken it.
pub(crate) async fn ask_each<R: Ask<Request, Reply>>(
    attempt: &mut Attempt<'_>,
    requests: impl IntoIterator<Item = (DaemonId, R)>,
) -> Result<Replies<R::Reply>, PhaseError> {
    let (id, mut due) = (attempt.port().new_id(), BTreeSet::new());
    for (daemon, request) in requests {
        attempt.port().order(daemon.into(), order(id, request.into()));
        due.insert(daemon);
    }
    Barrier::<R>::new(id, due).finish(attempt).await
}

fn order(id: RequestId, request: Request) -> Order {
    debug!("request {}: {}", id.0, request.name());
    Order::Request(id, request.into())
}

impl<R: Ask<Request, Reply>> Barrier<R> {
    fn new(id: RequestId, due: BTreeSet<DaemonId>) -> Self {
        let replies = Replies { each: Vec::new(), traffic: Traffic::default() };
        Self { id, due, replies, errors: Vec::new(), has_gap: false, losses: 0, progress: Default::default() }
    }

    /// Asks the daemons that have ranks.
    pub fn hosts(attempt: &Attempt<'_>, request: R) -> Self {
        let id = attempt.port().new_id();
        attempt.order_hosts(order(id, request.into()));
        Self::new(id, attempt.spec().hosts())
    }

    /// Asks all daemons that are still at work.
    pub fn daemons(attempt: &Attempt<'_>, request: R) -> Self {
        let id = attempt.port().new_id();
        attempt.port().order(Audience::ALL, order(id, request.into()));
        Self::new(id, attempt.monitor().processes().at_work())
    }

    /// Whether no reply is still to come.
    pub fn is_complete(&self) -> bool {
        self.due.is_empty()
    }

    pub fn replies(&self) -> &[(DaemonId, R::Reply)] {
        &self.replies.each
    }

    pub fn errors(&self) -> &[(DaemonId, Error)] {
        &self.errors
    }

    /// Waits until each daemon has replied or is lost, or until `deadline`, or until `give_up` says so.
    pub async fn wait(
        &mut self,
        attempt: &mut Attempt<'_>,
        deadline: Option<Instant>,
        give_up: fn(&Attempt<'_>, &Self) -> bool,
    ) {
        loop {
            self.forget_lost(attempt);
            if self.is_complete() || give_up(attempt, self) || deadline.is_some_and(|it| it <= attempt.now())
            {
                break;
            }
            match attempt.wait(deadline).await {
                Some(Input::Report(from, Report::Reply(id, reply, traffic))) if id == self.id => {
                    self.replies.traffic = self.replies.traffic + traffic;
                    self.add(from, reply);
                }
                Some(Input::Report(from, Report::Progress(id, done, total))) if id == self.id => {
                    self.show_progress(attempt, from, done, total);
                }
                Some(Input::Report(_, Report::Reply(id, ..))) => {
                    debug!("request {} is no longer waited for", id.0)
                }
                _ => {}
            }
        }
        if !self.progress.0.is_empty() {
            attempt.port().emit(Event::ProgressEnded);
        }
    }

    /// Waits for the rest. It succeeds only if every daemon that was asked has.
    pub async fn finish(mut self, attempt: &mut Attempt<'_>) -> Result<Replies<R::Reply>, PhaseError> {
        self.wait(attempt, None, |attempt, _| attempt.has_failed()).await;
        if self.has_gap || !self.is_complete() {
            return Err(PhaseError::Ending);
        } else if !self.errors.is_empty() {
            return Err(PhaseError::Hosts(self.errors));
        }
        self.replies.each.sort_by_key(|(daemon, _)| *daemon);
        Ok(self.replies)
    }

    fn add(&mut self, from: DaemonId, reply: Result<Box<Reply>, Error>) {
        let reply = if self.due.remove(&from) { reply } else { Err(port::wrong_reply()) };
        match reply.and_then(|reply| port::unwrap::<R, _, _>(*reply)) {
            Ok(reply) => self.replies.each.push((from, reply)),
            Err(error) => self.errors.push((from, error)),
        }
    }

    fn forget_lost(&mut self, attempt: &Attempt<'_>) {
        let (processes, before) = (attempt.monitor().processes(), self.due.len());
        if std::mem::replace(&mut self.losses, processes.losses()) != processes.losses() {
            self.due.retain(|&daemon| processes.is_at_work(daemon));
            self.has_gap |= self.due.len() < before;
        }
    }

    fn show_progress(&mut self, attempt: &Attempt<'_>, from: DaemonId, its_done: u64, its_total: u64) {
        let (hosts, done, total) = &mut self.progress;
        let (was_done, was_total) = hosts.insert(from, (its_done, its_total)).unwrap_or_default();
        (*done, *total) = (*done - was_done + its_done, *total - was_total + its_total);
        let activity = match attempt.monitor().state() {
            JobState::Starting => Some(Activity::Restoring),
            // A bar would come between the lines of ranks that run.
            JobState::Running => None,
            _ => Some(Activity::Saving),
        };
        activity.inspect(|&activity| {
            attempt.port().emit(Event::Progress { activity, done: *done, total: *total })
        });
        attempt.control().queue().tell(&Response::Progress(*done, *total));
    }
}
