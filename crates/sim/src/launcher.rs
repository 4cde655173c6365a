//! A simulated launcher: it places the job for real, and then counts reports.

use std::net::Ipv4Addr;
use std::time::Duration;

use plan::{Host, HostList, MapBy, Placement, ProgramRequest, Request};
use wire::{Go, Order, Program, Report, Settings, Spec, Starter};

use crate::{Model, Outcome};

/// A login's environment is about this large.
const ENVIRONMENT_BYTES: usize = 4 << 10;

pub(crate) fn plan(model: &Model) -> Result<Spec, plan::Error> {
    let name = |host: u32| match model.odd_names {
        true => format!("worker-{:08x}.cluster", host.wrapping_mul(0x9e37_79b9)),
        false => format!("node{host:06}"),
    };
    let hosts =
        HostList::of((0..model.hosts).map(|host| Host { name: name(host), user: None, slots: model.ppn }))?;
    let request =
        Request { hosts, programs: vec![ProgramRequest::default()], ppn: None, map_by: MapBy::Slot };
    Ok(Spec {
        id: "simulated".into(),
        name: "solver".into(),
        placement: Placement::new(&request)?,
        machines: Default::default(),
        is_restored: false,
        is_savable: false,
        saves_itself: false,
        lives: 0,
        restarts: 0,
        starter: Starter::Ssh,
        is_in_slurm: false,
        elastic: None,
        home: None,
        aliases: Vec::new(),
        head: "head".into(),
        programs: vec![Program {
            path: "solver".into(),
            arguments: Vec::new(),
            environment: Vec::new(),
            directory: "/".into(),
        }],
        environment: vec![("ALL".into(), "x".repeat(ENVIRONMENT_BYTES).into())],
        umask: 0o22,
        terminals: [None; 2],
        build: None,
        settings: Settings { fanout: model.fanout, host_timeout: model.host_timeout, ..Settings::default() },
    })
}

/// How many daemons have sent each report.
#[derive(Default)]
pub(crate) struct Launcher {
    ready: u32,
    started: u32,
    finished: u32,
    drained: u32,
    pub has_failed: bool,
}

impl Launcher {
    /// Gives the order for all that follows from `report`, if any does.
    pub fn take(
        &mut self,
        report: &Report,
        now: Duration,
        hosts: u32,
        outcome: &mut Outcome,
    ) -> Option<Order> {
        let is_last = |count: &mut u32, all| std::mem::replace(count, *count + 1) + 1 == all;
        let now = Some(now.as_secs_f64());
        match report {
            _ if self.has_failed => {}
            Report::Ready(_) if is_last(&mut self.ready, hosts + 1) => {
                outcome.ready = now;
                let master_address = Ipv4Addr::LOCALHOST.into();
                return Some(Order::Go(Go {
                    master_address,
                    master_port: 29500,
                    steer: false,
                    resumed_without: None,
                }));
            }
            Report::Started(_) if is_last(&mut self.started, hosts) => outcome.launched = now,
            Report::Finished(_) if is_last(&mut self.finished, hosts) => return Some(Order::Finish),
            Report::Drained if is_last(&mut self.drained, hosts + 1) => outcome.ended = now,
            Report::Lost(..) | Report::Failed(_) => {
                self.has_failed = true;
                return Some(Order::Kill);
            }
            _ => {}
        }
        None
    }
}
