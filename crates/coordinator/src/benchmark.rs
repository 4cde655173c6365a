//! `rankrun bench`: has the daemons of a job without ranks time round trips and fences.

use std::collections::BTreeSet;
use std::time::Duration;

use overlay::FenceAlgorithm;
use plan::HostId;
use proto::Error;
use proto::request::{Benchmark, Timed, Work};
use wire::{DaemonId, Epoch, Lane};

use crate::attempt::{Attempt, PhaseError};
use crate::barrier::ask_each;
use crate::control::Control;
use crate::phases::start::await_hosts;

const WARM_UP_ROUNDS: usize = 3;
/// A direct link is made during the warm-up, which is repeated this often at most to wait for the link.
const MAX_WARM_UPS: usize = 50;
/// A measurement takes as many rounds as fit into this time, within these bounds.
const TIME_FOR_EACH: Duration = Duration::from_millis(500);
const ROUNDS: (usize, usize) = (5, 2000);
/// The most times that all hosts together report of one measurement.
const MAX_TIMES: usize = 1 << 20;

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

pub(crate) async fn run(control: &mut Control, cases: Vec<(Subject, usize)>) -> Result<Vec<Timing>, Error> {
    let spec = control.plan().spec.clone();
    let (mut attempt, mut timings) = (Attempt::begin(control, spec, Epoch::default()).await?, Vec::new());
    await_hosts(&mut attempt, Duration::ZERO).await;
    for (subject, bytes) in cases {
        match measure(&mut attempt, subject, bytes).await {
            Ok(rounds) => timings.push(Timing { subject, bytes, rounds }),
            Err(failure) => attempt.fail(failure),
        }
    }
    attempt.end().await.map(|()| timings)
}

async fn measure(
    attempt: &mut Attempt<'_>,
    subject: Subject,
    bytes: usize,
) -> Result<Vec<Duration>, PhaseError> {
    let spec = attempt.spec();
    let [first, last] = [0, spec.job.placement.hosts().len() - 1].map(|host| spec.daemon_on(HostId(host)));
    // Only the control lane uses direct links.
    let (work, daemons) = match subject {
        Subject::Direct => (Work::PingPong(last, Lane::Control), [first].into()),
        Subject::ByTree => (Work::PingPong(last, Lane::Bulk), [first].into()),
        Subject::Fence(algorithm) => (Work::Fence(algorithm), spec.hosts()),
    };
    for _ in 0..MAX_WARM_UPS {
        let warm = time(attempt, &daemons, Benchmark { work, bytes, rounds: WARM_UP_ROUNDS }).await?;
        if let Some(quickest) =
            warm.rounds.iter().min().filter(|_| warm.is_direct || subject != Subject::Direct)
        {
            let most = (MAX_TIMES / daemons.len()).clamp(ROUNDS.0, ROUNDS.1);
            let rounds = (TIME_FOR_EACH.div_duration_f64(*quickest) as usize).clamp(ROUNDS.0, most);
            // The first rounds absorb the hosts' unequal starts.
            let timed =
                time(attempt, &daemons, Benchmark { work, bytes, rounds: WARM_UP_ROUNDS + rounds }).await?;
            return Ok(timed.rounds.into_iter().skip(WARM_UP_ROUNDS).collect());
        }
    }
    Ok(Vec::new())
}

/// Each round's time on the slowest of `daemons`.
async fn time(
    attempt: &mut Attempt<'_>,
    daemons: &BTreeSet<DaemonId>,
    request: Benchmark,
) -> Result<Timed, PhaseError> {
    if attempt.has_failed() {
        return Err(PhaseError::Ending);
    }
    let replies = ask_each(attempt, daemons.iter().map(|&daemon| (daemon, request.clone()))).await?;
    let slower = |mut slowest: Timed, timed: Timed| {
        slowest.rounds.iter_mut().zip(timed.rounds).for_each(|(longest, time)| *longest = time.max(*longest));
        slowest
    };
    Ok(replies.each.into_iter().map(|(_, timed)| timed).reduce(slower).unwrap_or_default())
}
