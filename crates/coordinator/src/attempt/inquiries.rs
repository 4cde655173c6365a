//! Asks the hosts about their ranks for `rankrun stacks` and `rankrun ps JOB`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use plan::{Rank, RankSet};
use proto::control::{JobState, Response};
use proto::request::{ListSteps, MeasureUsage, Reply, Request, Stacks};
use proto::{Ask, Error, RequestId};
use wire::DaemonId;

use super::poll::Poll;
use crate::control::{Caller, Question};
use crate::monitor::Monitor;
use crate::port::Port;

/// How long hosts get to read their ranks' stacks, and to say what the ranks use.
const STACKS_TIMEOUT: Duration = Duration::from_secs(20);
pub(crate) const USAGE_TIMEOUT: Duration = Duration::from_secs(2);

/// Those who ask while the hosts are being asked get the same answer.
#[derive(Default)]
pub(super) struct Inquiries {
    stacks: Option<Inquiry<Stacks>>,
    usage: Option<Inquiry<MeasureUsage>>,
    steps: Option<Inquiry<ListSteps>>,
}

struct Inquiry<R: Ask<Request, Reply>> {
    poll: Poll<R>,
    deadline: Instant,
    callers: Vec<Caller>,
}

impl Inquiries {
    pub fn add(&mut self, port: &Port, monitor: &Monitor, caller: Caller, question: Question) {
        match question {
            Question::Stacks => {
                Inquiry::join(&mut self.stacks, port, monitor, (Stacks, STACKS_TIMEOUT)).push(caller)
            }
            // Not every daemon is there to be asked.
            Question::Ranks if matches!(monitor.state(), JobState::Starting | JobState::Ending) => {
                caller.tell(Response::Ranks(monitor.processes().statuses(monitor.spec())));
            }
            Question::Steps if !monitor.is_running() => caller.tell(Response::Steps(Vec::new())),
            Question::Steps => {
                Inquiry::join(&mut self.steps, port, monitor, (ListSteps, STACKS_TIMEOUT)).push(caller)
            }
            Question::Ranks => {
                Inquiry::join(&mut self.usage, port, monitor, (MeasureUsage, USAGE_TIMEOUT)).push(caller)
            }
        }
    }

    /// The id and the deadline of each that is under way.
    fn open(&self) -> impl Iterator<Item = (RequestId, Instant)> {
        let (stacks, usage) = (self.stacks.iter().map(Inquiry::key), self.usage.iter().map(Inquiry::key));
        stacks.chain(usage).chain(self.steps.iter().map(Inquiry::key))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.open().map(|(_, deadline)| deadline).min()
    }

    pub fn awaits(&self, id: RequestId) -> bool {
        self.open().any(|(its, _)| its == id)
    }

    pub fn add_reply(&mut self, id: RequestId, daemon: DaemonId, reply: Result<Box<Reply>, Error>) {
        match (&mut self.stacks, &mut self.usage, &mut self.steps) {
            (Some(it), ..) if it.poll.id() == id => it.poll.add_reply(daemon, reply),
            (_, Some(it), _) if it.poll.id() == id => it.poll.add_reply(daemon, reply),
            (.., Some(it)) => it.poll.add_reply(daemon, reply),
            _ => {}
        }
    }

    /// Answers those whose replies have come or whose time is up by `now`. Without a time, answers all.
    pub fn answer(&mut self, monitor: &Monitor, now: Option<Instant>) {
        if let Some(Inquiry { poll, callers, .. }) = self.stacks.take_if(|it| it.is_over(monitor, now)) {
            let response = stacks(poll, monitor);
            callers.into_iter().for_each(|caller| caller.tell(response.clone()));
        }
        if let Some(Inquiry { poll, callers, .. }) = self.steps.take_if(|it| it.is_over(monitor, now)) {
            let steps = Vec::from_iter(poll.replies.into_iter().flat_map(|(_, it)| it.unwrap_or_default()));
            callers.into_iter().for_each(|caller| caller.tell(Response::Steps(steps.clone())));
        }
        if let Some(Inquiry { poll, callers, .. }) = self.usage.take_if(|it| it.is_over(monitor, now)) {
            let mut statuses = monitor.processes().statuses(monitor.spec());
            for (rank, usage) in poll.replies.into_iter().flat_map(|(_, reply)| reply.unwrap_or_default()) {
                statuses.get_mut(rank.0 as usize).into_iter().for_each(|status| status.usage = Some(usage));
            }
            callers.into_iter().for_each(|caller| caller.tell(Response::Ranks(statuses.clone())));
        }
    }
}

impl<R: Ask<Request, Reply>> Inquiry<R> {
    /// Gives the callers of the one that is under way, or of a new one.
    fn join<'a>(
        slot: &'a mut Option<Self>,
        port: &Port,
        monitor: &Monitor,
        (request, timeout): (R, Duration),
    ) -> &'a mut Vec<Caller> {
        let begin = || Self {
            poll: Poll::begin(port, monitor, None, request),
            deadline: port.now() + timeout,
            callers: Vec::new(),
        };
        &mut slot.get_or_insert_with(begin).callers
    }

    fn key(&self) -> (RequestId, Instant) {
        (self.poll.id(), self.deadline)
    }

    fn is_over(&mut self, monitor: &Monitor, now: Option<Instant>) -> bool {
        self.poll.is_complete(monitor) || now.is_none_or(|now| self.deadline <= now)
    }
}

fn stacks(poll: Poll<Stacks>, monitor: &Monitor) -> Response {
    let (spec, mut groups) = (monitor.spec(), BTreeMap::<_, Vec<Rank>>::new());
    let is_unheard = |&rank: &Rank| poll.due.contains(&spec.daemon_of(rank));
    for rank in monitor.processes().running().iter().filter(is_unheard) {
        groups.entry(Err("the host did not answer".into())).or_default().push(rank);
    }
    for (daemon, reply) in poll.replies {
        let failed =
            |error: Error| spec.ranks_of(daemon).iter().map(|rank| (rank, Err(error.headline()))).collect();
        reply
            .unwrap_or_else(failed)
            .into_iter()
            .for_each(|(rank, threads)| groups.entry(threads).or_default().push(rank));
    }
    Response::Stacks(
        groups.into_iter().map(|(threads, ranks)| (RankSet::from_iter(ranks), threads)).collect(),
    )
}
