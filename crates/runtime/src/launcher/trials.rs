//! Has the daemons of a job without ranks time round trips and fences, for `rankrun bench`.

use std::collections::BTreeSet;
use std::time::Duration;

use plan::{HostId, HostList};
use wire::{DaemonId, FenceAlgorithm, Lane, Order, Report, Settings, Trial, Work};

use super::attempt::Attempt;
use super::rankless;
use crate::failure::Failure;

const WARM_UP_ROUNDS: usize = 3;
/// A direct link is made during the warm-up, which is repeated this often at most to wait for it.
const MAX_WARM_UPS: usize = 50;
/// A measurement takes as many rounds as fit into this time, within these bounds.
const TIME_FOR_EACH: Duration = Duration::from_millis(500);
const ROUNDS: (usize, usize) = (5, 2000);
/// The most times that all hosts together report of one measurement.
const MAX_TIMES: usize = 1 << 20;
/// The most that a fence may bring each host.
const MAX_GATHERED: usize = 1 << 30;

/// What is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// A round trip between the first host and the last, on a link of their own.
    Direct,
    /// The same along the tree.
    ByTree,
    /// A fence of all hosts.
    Fence(FenceAlgorithm),
}

/// The times of one subject at one size.
#[derive(Clone, Debug)]
pub struct Timing {
    /// What was timed.
    pub subject: Subject,
    /// The size of each message, or of each host's contribution.
    pub bytes: usize,
    /// For each round, the time on the host where it was longest. Empty if no direct link could be made.
    pub rounds: Vec<Duration>,
}

/// Times each of `subjects` at each of `sizes`. Gives the hosts' names too.
pub fn time(
    hosts: Option<HostList>,
    settings: Settings,
    subjects: &[Subject],
    sizes: &[usize],
) -> Result<(Vec<String>, Vec<Timing>), Failure> {
    let plan = rankless::plan("bench", hosts, settings)?;
    let names: Vec<_> = plan.spec.placement.hosts().iter().map(|host| host.name).collect();
    let gathers_too_much = |&bytes: &usize| bytes.saturating_mul(names.len()) > MAX_GATHERED;
    if names.len() < 2 {
        return Err(Failure::usage(
            "this measures between hosts, and needs two or more\n  help: name them with -H",
        ));
    } else if subjects.iter().any(|it| matches!(it, Subject::Fence(_))) && sizes.iter().any(gathers_too_much)
    {
        return Err(Failure::usage(
            "such a fence would bring each host more than 1 GiB\n  help: give smaller --sizes",
        ));
    }
    let (timings, verdict) = rankless::run(plan, async |attempt| {
        attempt.await_hosts(Duration::ZERO).await;
        let mut timings = Vec::new();
        for (&subject, &bytes) in
            subjects.iter().flat_map(|subject| sizes.iter().map(move |bytes| (subject, bytes)))
        {
            timings.push(Timing { subject, bytes, rounds: attempt.measure(subject, bytes).await });
        }
        timings
    })?;
    verdict.map(|()| (names, timings))
}

impl Attempt<'_> {
    async fn measure(&mut self, subject: Subject, bytes: usize) -> Vec<Duration> {
        let [first, last] =
            [0, self.spec.placement.hosts().len() - 1].map(|host| self.spec.daemon_on(HostId(host)));
        // Only the control lane uses direct links.
        let (work, daemons) = match subject {
            Subject::Direct => (Work::PingPong(last, Lane::Control), [first].into()),
            Subject::ByTree => (Work::PingPong(last, Lane::Bulk), [first].into()),
            Subject::Fence(algorithm) => (Work::Fence(algorithm), self.hosts()),
        };
        for _ in 0..MAX_WARM_UPS {
            let (times, is_direct) =
                self.hold_trial(Trial { work, bytes, rounds: WARM_UP_ROUNDS }, &daemons).await;
            if let Some(quickest) = times.iter().min().filter(|_| is_direct || subject != Subject::Direct) {
                let most = (MAX_TIMES / daemons.len()).clamp(ROUNDS.0, ROUNDS.1);
                let rounds = (TIME_FOR_EACH.div_duration_f64(*quickest) as usize).clamp(ROUNDS.0, most);
                // The first rounds absorb the hosts' unequal starts.
                let (times, _) =
                    self.hold_trial(Trial { work, bytes, rounds: WARM_UP_ROUNDS + rounds }, &daemons).await;
                return times.into_iter().skip(WARM_UP_ROUNDS).collect();
            }
        }
        Vec::new()
    }

    async fn hold_trial(&mut self, trial: Trial, daemons: &BTreeSet<DaemonId>) -> (Vec<Duration>, bool) {
        if self.verdict.is_alarmed() {
            return (Vec::new(), false);
        }
        self.order(daemons.iter().copied().collect(), &Order::Trial(trial));
        let timed = |report| {
            if let Report::Timed(times, is_direct) = report { Some((times, is_direct)) } else { None }
        };
        let answers = self.gather_from(daemons.clone(), None, |it| it.verdict.is_alarmed(), timed).await;
        let longest = |(mut longest, _): (Vec<Duration>, bool), (times, is_direct): (Vec<Duration>, bool)| {
            longest.iter_mut().zip(times).for_each(|(longest, time)| *longest = time.max(*longest));
            (longest, is_direct)
        };
        answers.given.into_values().reduce(longest).unwrap_or_default()
    }
}
