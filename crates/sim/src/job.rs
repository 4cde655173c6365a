//! The job that both simulations run, and what its hosts say when they are up.

use std::net::Ipv4Addr;
use std::time::Duration;

use plan::{Host, HostList, MapBy, Placement, ProgramRequest, Request};
use proto::{AttemptSpec, JobSpec, Limits, Plan, Program, Ready, Report, Settings, Spec};
use wire::DaemonId;

/// From SIGTERM to SIGKILL.
const GRACE: Duration = Duration::from_secs(2);

/// One program with a rank in each slot of `hosts`, and no snapshots.
pub(crate) fn plan(hosts: impl Iterator<Item = Host>, settings: Settings) -> Result<Plan, plan::Error> {
    let (hosts, programs) = (HostList::of(hosts)?, vec![ProgramRequest::default()]);
    let program = Program {
        path: "solver".into(),
        arguments: Vec::new(),
        environment: Vec::new(),
        directory: "/".into(),
    };
    let job = JobSpec {
        is_script: false,
        id: "simulated".into(),
        name: "solver".into(),
        placement: Placement::new(&Request { hosts, programs, ppn: None, map_by: MapBy::Slot })?,
        programs: vec![program],
        environment: Vec::new(),
        umask: 0o22,
        terminals: [None; 2],
        elastic: None,
        mode: None,
    };
    Ok(Plan {
        spec: Spec { job, attempt: AttemptSpec { head: "head".into(), ..AttemptSpec::default() }, settings },
        limits: Limits { grace: GRACE, ..Limits::default() },
        policy: Default::default(),
        presentation: Default::default(),
        scripts: Vec::new(),
    })
}

pub(crate) fn address(daemon: DaemonId) -> Ipv4Addr {
    (10 << 24 | daemon.0).into()
}

pub(crate) fn ready(daemon: DaemonId) -> Report {
    Report::Ready(Box::new(Ready {
        address: address(daemon).into(),
        addresses: vec![address(daemon).into()],
        has_bridge: false,
        master_port: None,
        error: None,
        warnings: Vec::new(),
        can_restore: true,
        has_fabric: false,
        facts: None,
    }))
}
