//! `rankrun doctor`: tries hosts out with a job that has no ranks.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use proto::{Error, Facts, Order, Report};
use wire::{DaemonId, Epoch};

use crate::attempt::Attempt;
use crate::control::Control;
use crate::interface::Input;
use crate::phases::start::await_hosts;

const PING_TIMEOUT: Duration = Duration::from_secs(5);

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
    pub warnings: Vec<Error>,
    /// Why no job can run on these hosts.
    pub failure: Option<Error>,
}

pub(crate) async fn run(control: &mut Control) -> Result<Examination, Error> {
    let spec = control.plan().spec.clone();
    let mut attempt = Attempt::begin(control, spec.clone(), Epoch::default()).await?;
    let mut ready = await_hosts(&mut attempt, spec.settings.start_limit()).await;
    let (mut round_trips, deadline) = (BTreeMap::new(), attempt.now() + PING_TIMEOUT);
    if ready.contains_key(&DaemonId::ROOT) {
        attempt.port().order(DaemonId::ROOT.into(), Order::Ping);
        while round_trips.len() < ready.len() && attempt.now() < deadline {
            if let Some(Input::Report(_, Report::Pong(daemon, time))) = attempt.wait(Some(deadline)).await {
                round_trips.insert(daemon, time);
            }
        }
    }
    let failure = attempt.end().await.err();

    let mut finding = |daemon| {
        let ready = ready.remove(&daemon)?;
        Some(Finding { address: ready.address, round_trip: round_trips.remove(&daemon), facts: ready.facts? })
    };
    let findings = Vec::from_iter(spec.hosts().into_iter().map(|daemon| (daemon, finding(daemon))));
    let problems = findings.iter().flat_map(|(daemon, finding)| {
        finding.iter().flat_map(|finding| &finding.facts.problems).map(|problem| (*daemon, problem))
    });
    let warnings = spec.locate_errors(problems);
    let hosts = findings.into_iter().map(|(daemon, finding)| (spec.host_name(daemon), finding)).collect();
    Ok(Examination { hosts, warnings, failure })
}
