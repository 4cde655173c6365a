//! Starting a job. No rank runs until every host is up and has found that it can run its own.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use plan::{Rank, RankSet};
use proto::control::Response;
use proto::request::Ship;
use proto::text::period;
use proto::{Activity, Error, Event, Go, Ready, Report, Spec, Starter};
use tracing::info;
use wire::DaemonId;

use super::fabric;
use super::restore::Restore;
use crate::attempt::{Attempt, PhaseError};
use crate::barrier::Barrier;
use crate::hang_guard::HangGuard;
use crate::interface::{Input, Output, StreamOrder};
use crate::task::ReadProgram;

/// After a first host has failed, how long the others get to say whether they fail too.
const STRAGGLER_TIMEOUT: Duration = Duration::from_secs(3);
/// How much of a shipped program is on its way at once.
const SHIP_BYTES: u64 = 1 << 20;

pub(crate) type Hosts = BTreeMap<DaemonId, Box<Ready>>;

/// Returns whether the ranks run.
pub(super) async fn start(
    attempt: &mut Attempt<'_>,
    restore: &mut Restore<'_>,
    guard: &mut HangGuard,
) -> bool {
    let (spec, point) = (attempt.spec(), restore.point());
    attempt.control_mut().set_resuming(point.is_some());
    let hosts = await_hosts(attempt, STRAGGLER_TIMEOUT).await;
    if attempt.has_failed() {
        return false;
    }
    let warnings = hosts.iter().flat_map(|(&daemon, host)| host.warnings.iter().map(move |it| (daemon, it)));
    spec.locate_errors(warnings).into_iter().for_each(|warning| attempt.port().emit(Event::Warning(warning)));
    // A host that is restored says at once if none of its ranks reads any more.
    let reads = |&daemon: &DaemonId| {
        !spec.is_guest(daemon)
            && spec.ranks_of(daemon).iter().any(|rank| spec.settings.readers.includes(rank))
    };
    attempt
        .port()
        .send(Output::Streams(StreamOrder::FeedInput(hosts.keys().copied().filter(reads).collect())));

    // Images hold their programs. Any other ranks start afresh, on the files that `restore` gives them.
    let is_afresh = point.is_none() || spec.saves_itself();
    if is_afresh && spec.settings.ship && !ship(attempt).await || !restore.run(attempt, guard).await {
        return false;
    } else if is_afresh {
        let has_fabric = fabric::offer(attempt, &hosts);
        let Some(go) = go(&spec, &hosts, point.map(|point| point.exited.clone()), has_fabric) else {
            return false;
        };
        attempt.go(go);
    }
    info!("the ranks run");
    let now = attempt.now();
    attempt.note_cut(now);
    if let Some(point) = point {
        attempt.pass(point);
        attempt.control_mut().queue_mut().note_cost(point.cost);
    }
    attempt.control_mut().queue_mut().finish(&Response::Done, now);
    attempt.monitor_mut().release(point.map(|point| point.age).unwrap_or_default());
    true
}

fn go(spec: &Spec, hosts: &Hosts, resumed_without: Option<RankSet>, has_fabric: bool) -> Option<Go> {
    let first = hosts.get(&spec.daemon_of(Rank(0)))?;
    Some(Go {
        resumed_without,
        has_fabric,
        master_address: first.address,
        master_port: first.master_port.unwrap_or_default(),
        steer: spec.job.placement.hosts().len() + spec.attempt.unused.len() > 1
            && (spec.network().is_some() || has_false_paths(spec, hosts)),
    })
}

/// Whether a host has an address that does not lead to it from the others.
fn has_false_paths(spec: &Spec, hosts: &Hosts) -> bool {
    let is_machine = |daemon| spec.host_of(daemon).is_some_and(|host| !spec.attempt.aliases.contains(&host));
    let (mut machines, mut seen) = (hosts.iter().filter(|(daemon, _)| is_machine(**daemon)), HashSet::new());
    machines.any(|(_, host)| host.has_bridge || !host.addresses.iter().all(|address| seen.insert(*address)))
}

/// Waits for every daemon to be ready or to fail. Once one has failed, the rest get `straggler_timeout`.
pub(crate) async fn await_hosts(attempt: &mut Attempt<'_>, straggler_timeout: Duration) -> Hosts {
    let (spec, mut hosts, mut retried) = (attempt.spec(), Hosts::new(), BTreeMap::new());
    let (limit, total) = (spec.settings.start_limit(), spec.job.placement.hosts().len().into());
    let (mut deadline, mut cut_short) = (attempt.now() + limit, None);
    let (mut due, mut done) = (attempt.monitor().processes().expected(), 0);
    while !due.is_empty() && attempt.control().shutdown().is_none() {
        let (now, losses) = (attempt.now(), attempt.monitor().processes().losses());
        if now >= deadline {
            give_up_on(attempt, due, retried);
            break;
        } else if attempt.has_failed() && now >= *cut_short.get_or_insert(now + straggler_timeout) {
            break;
        }
        // A bar would come between the lines of ranks that run.
        if !attempt.monitor().is_running() {
            attempt.port().emit(Event::Progress { activity: Activity::StartingHosts, done, total });
        }
        match attempt.wait(cut_short.into_iter().chain([deadline]).min()).await {
            Some(Input::Report(daemon, Report::Ready(ready))) => {
                done += u64::from(due.remove(&daemon) && spec.host_of(daemon).is_some());
                hosts.insert(daemon, ready);
                // Unless the user set a limit, the limit is on making no progress.
                if spec.settings.start_timeout.is_none() {
                    deadline = attempt.now() + limit;
                }
            }
            Some(Input::Report(_, Report::Retrying(daemon, error))) => {
                info!("trying again: {}", error.clone().on(&spec.host_name(daemon)));
                retried.insert(daemon, error);
            }
            // The time for which Ctrl-Z has stopped the launcher is not the hosts'.
            Some(Input::Resumed) => deadline = attempt.now() + limit,
            _ => {}
        }
        let processes = attempt.monitor().processes();
        if losses != processes.losses() {
            due.retain(|&daemon| processes.is_at_work(daemon));
        }
    }
    attempt.port().emit(Event::ProgressEnded);
    hosts
}

fn give_up_on(
    attempt: &mut Attempt<'_>,
    mut late: BTreeSet<DaemonId>,
    mut retried: BTreeMap<DaemonId, Error>,
) {
    // The root reports only once its children have called.
    if late.len() > 1 {
        late.remove(&DaemonId::ROOT);
    }
    let spec = attempt.spec();
    let check = match spec.attempt.starter {
        Starter::Ssh => "`ssh HOST true` works",
        Starter::Slurm => "`srun --overlap true` works",
        Starter::Agent => "the script's stderr gives no reason",
        Starter::Join => "the rankrun there still runs",
    };
    let why = format!("it did not come up within {}", period(spec.settings.start_limit()));
    let timeout = Error::cannot_start_daemon(why)
        .help(format!("check that {check}, or allow more time with --start-timeout"));
    for daemon in attempt.monitor().processes().topmost(&late) {
        attempt.monitor_mut().refuse(daemon, retried.remove(&daemon).unwrap_or_else(|| timeout.clone()));
    }
}

/// Sends the programs to all hosts. Returns whether they have them.
async fn ship(attempt: &mut Attempt<'_>) -> bool {
    for index in 0..attempt.spec().job.programs.len() {
        let shipped = ship_program(attempt, index).await;
        attempt.port().emit(Event::ProgressEnded);
        if let Err(failure) = shipped {
            attempt.fail(failure);
            return false;
        }
    }
    true
}

async fn ship_program(attempt: &mut Attempt<'_>, index: usize) -> Result<(), PhaseError> {
    let mut done = 0;
    loop {
        let (piece, total) = attempt.perform(ReadProgram { index, offset: done, length: SHIP_BYTES }).await?;
        let length = piece.len() as u64;
        Barrier::daemons(attempt, Ship { program: index, piece }).finish(attempt).await?;
        done += length;
        attempt.port().emit(Event::Progress { activity: Activity::Shipping, done, total });
        if length < SHIP_BYTES {
            info!("shipped {}", attempt.spec().job.programs[index].path.display());
            return Ok(());
        }
    }
}
