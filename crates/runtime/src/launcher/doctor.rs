//! Tries hosts out with a job that has no ranks.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use plan::HostList;
use wire::{DaemonId, Epoch, Facts, Order, Problem, Readers, Report, Settings};

use super::attempt::Attempt;
use super::{Launcher, catch_signals};
use crate::failure::Failure;
use crate::job::{Job, Plan};
use crate::wait;

const PING_LIMIT: Duration = Duration::from_secs(5);

/// What was found on one host.
#[derive(Clone, Debug)]
pub struct Finding {
    /// Its address on the path that works.
    pub address: IpAddr,
    /// The round trip from this host.
    pub round_trip: Option<Duration>,
    /// The rest.
    pub facts: Facts,
}

/// What was found on some hosts.
#[derive(Clone, Debug)]
pub struct Examination {
    /// Each host, and what it showed if it came up.
    pub hosts: Vec<(String, Option<Finding>)>,
    /// What would hinder a job, each with its hosts and its remedy.
    pub warnings: Vec<String>,
    /// Why no job can run on these hosts.
    pub failure: Option<Failure>,
}

/// Fails unless a daemon starts on each of `hosts`.
pub(crate) fn try_out(hosts: HostList, settings: Settings) -> Result<(), Failure> {
    examine(Some(hosts), settings)?.failure.map_or(Ok(()), Err)
}

pub(super) fn plan_without_ranks(
    name: &str,
    hosts: Option<HostList>,
    settings: Settings,
) -> Result<Plan, Failure> {
    let settings =
        Settings { readers: Readers::Nobody, binding: Default::default(), ship: false, ..settings };
    Job { name: Some(name.into()), hosts, ppn: Some(1), settings, ..Job::default() }.plan()
}

/// Starts a daemon on each of `hosts`, or on this one, and asks what it sees.
pub fn examine(hosts: Option<HostList>, settings: Settings) -> Result<Examination, Failure> {
    let mut plan = plan_without_ranks("doctor", hosts, settings)?;
    // So that no host hides another.
    plan.spec.settings.fanout = plan.spec.daemons();
    let examine = async {
        let mut launcher = Launcher::new(catch_signals(&plan)?, plan, None)?;
        let spec = launcher.plan.spec.clone();
        let mut attempt = Attempt::begin(&mut launcher, spec.clone(), Epoch::default())?;
        let mut ready = attempt.await_hosts(spec.settings.start_limit()).await;
        let (mut round_trips, deadline) = (BTreeMap::new(), Instant::now() + PING_LIMIT);
        if ready.contains_key(&DaemonId::ROOT) {
            attempt.order(DaemonId::ROOT.into(), &Order::Ping);
            while round_trips.len() < ready.len() && Instant::now() < deadline {
                if let Some((_, Report::Pong(daemon, time), _)) = attempt.step(Some(deadline)).await {
                    round_trips.insert(daemon, time);
                }
            }
        }
        let failure = attempt.dismiss().await.err();
        launcher.close(Ok(())).await?;

        let (mut hosts, mut hindrances) =
            (Vec::new(), BTreeMap::<Problem, std::collections::BTreeSet<_>>::new());
        for daemon in (0..spec.daemons()).map(DaemonId).filter(|&daemon| spec.host_of(daemon).is_some()) {
            let round_trip = round_trips.remove(&daemon);
            let finding = ready
                .remove(&daemon)
                .and_then(|ready| Some(Finding { address: ready.address, round_trip, facts: ready.facts? }));
            for problem in finding.iter().flat_map(|finding| &finding.facts.problems) {
                hindrances.entry(problem.clone()).or_default().insert(daemon);
            }
            hosts.push((spec.host_name(daemon), finding));
        }
        let warnings = hindrances
            .iter()
            .map(|(problem, daemons)| Failure::at(&spec, daemons, problem).message)
            .collect();
        Ok(Examination { hosts, warnings, failure })
    };
    wait::block_on(examine).map_err(Failure::cannot("start"))?
}
