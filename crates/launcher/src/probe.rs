//! Jobs that have daemons and no ranks, by which `rankrun doctor` examines hosts and `rankrun bench` times them.

use std::time::Instant;

use coordinator::{Coordinator, Examination, Promise, Subject, Timing};
use link::wait;
use plan::HostList;
use proto::{Error, Plan, Readers, Settings};

use crate::driver::{Resources, drive};
use crate::frontend::prepare_process;
use crate::job::Job;

/// The most that a fence may bring each host.
const MAX_GATHERED: usize = 1 << 30;

/// Starts a daemon on each of `hosts`, or on this one, and asks what it sees.
pub fn examine(hosts: Option<HostList>, settings: Settings) -> Result<Examination, Error> {
    let mut plan = plan("doctor", hosts, settings)?;
    // So that no host hides another.
    plan.spec.settings.fanout = plan.spec.daemons();
    run(plan, Coordinator::doctor)
}

/// Times each of `subjects` at each of `sizes`. Gives the hosts' names too.
pub fn time(
    hosts: Option<HostList>,
    settings: Settings,
    subjects: &[Subject],
    sizes: &[usize],
) -> Result<(Vec<String>, Vec<Timing>), Error> {
    let plan = plan("bench", hosts, settings)?;
    let names = Vec::from_iter(plan.spec.job.placement.hosts().iter().map(|host| host.name));
    let gathers_too_much = |&bytes: &usize| bytes.saturating_mul(names.len()) > MAX_GATHERED;
    if names.len() < 2 {
        return Err(
            Error::usage("this measures between hosts, and needs two or more").help("name them with -H")
        );
    } else if subjects.iter().any(|it| matches!(it, Subject::Fence(_))) && sizes.iter().any(gathers_too_much)
    {
        return Err(
            Error::usage("such a fence would bring each host more than 1 GiB").help("give smaller --sizes")
        );
    }
    let cases =
        subjects.iter().flat_map(|&subject| sizes.iter().map(move |&bytes| (subject, bytes))).collect();
    Ok((names, run(plan, |now, plan| Coordinator::benchmark(now, plan, cases))?))
}

fn plan(name: &str, hosts: Option<HostList>, settings: Settings) -> Result<Plan, Error> {
    let settings =
        Settings { readers: Readers::Nobody, binding: Default::default(), ship: false, ..settings };
    Job { name: Some(name.into()), hosts, ppn: Some(1), settings, ..Job::default() }.plan()
}

fn run<T>(
    mut plan: Plan,
    begin: impl FnOnce(Instant, Plan) -> (Coordinator, Promise<T>),
) -> Result<T, Error> {
    let outcome =
        wait::block_on(async { drive(prepare_process(&mut plan)?, plan, Resources::default(), begin).await });
    // The command may have more to do, and Ctrl-C has to end that.
    sys::signal::unblock_all();
    outcome.map_err(Error::cannot("start"))?
}
