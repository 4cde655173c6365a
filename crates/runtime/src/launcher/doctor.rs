//! Tries hosts out with a job that has no ranks.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use plan::HostList;
use wire::{DaemonId, Facts, Order, Ready, Report, Settings};

use super::attempt::Attempt;
use super::rankless;
use crate::failure::Failure;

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

/// Starts a daemon on each of `hosts`, or on this one, and asks what it sees.
pub fn examine(hosts: Option<HostList>, settings: Settings) -> Result<Examination, Failure> {
    let mut plan = rankless::plan("doctor", hosts, settings)?;
    // So that no host hides another.
    plan.spec.settings.fanout = plan.spec.daemons();
    let spec = plan.spec.clone();
    let (mut findings, verdict) = rankless::run(plan, async |attempt| attempt.find().await)?;
    let problems = findings.iter().map(|(&daemon, finding)| (daemon, &finding.facts.problems[..]));
    let warnings = Failure::each(&spec, problems).into_iter().map(|warning| warning.message).collect();
    let daemons = (0..spec.daemons()).map(DaemonId).filter(|&daemon| spec.host_of(daemon).is_some());
    let hosts = daemons.map(|daemon| (spec.host_name(daemon), findings.remove(&daemon))).collect();
    Ok(Examination { hosts, warnings, failure: verdict.err() })
}

impl Attempt<'_> {
    async fn find(&mut self) -> BTreeMap<DaemonId, Finding> {
        let ready = self.await_hosts(self.spec.settings.start_limit()).await;
        let (mut round_trips, deadline) = (BTreeMap::new(), Instant::now() + PING_LIMIT);
        if ready.contains_key(&DaemonId::ROOT) {
            self.order(DaemonId::ROOT.into(), &Order::Ping);
            while round_trips.len() < ready.len() && Instant::now() < deadline {
                if let Some((_, Report::Pong(daemon, time), _)) = self.step(Some(deadline)).await {
                    round_trips.insert(daemon, time);
                }
            }
        }
        let finding = |(daemon, Ready { address, facts, .. })| {
            self.spec.host_of(daemon)?;
            Some((daemon, Finding { address, round_trip: round_trips.remove(&daemon), facts: facts? }))
        };
        ready.into_iter().filter_map(finding).collect()
    }
}
