//! A job that has daemons and no ranks, by which hosts are examined or timed.

use plan::HostList;
use wire::{Epoch, Readers, Settings};

use super::attempt::Attempt;
use super::{Launcher, catch_signals};
use crate::failure::Failure;
use crate::job::{Job, Plan};
use crate::wait;

pub(super) fn plan(name: &str, hosts: Option<HostList>, settings: Settings) -> Result<Plan, Failure> {
    let settings =
        Settings { readers: Readers::Nobody, binding: Default::default(), ship: false, ..settings };
    Job { name: Some(name.into()), hosts, ppn: Some(1), settings, ..Job::default() }.plan()
}

/// Starts the daemons for `work`, and ends them. Gives what it found, and the verdict on the hosts.
pub(super) fn run<T>(
    plan: Plan,
    work: impl AsyncFnOnce(&mut Attempt<'_>) -> T,
) -> Result<(T, Result<(), Failure>), Failure> {
    let outcome = wait::block_on(async {
        let spec = plan.spec.clone();
        let mut launcher = Launcher::new(catch_signals(&plan)?, plan, None)?;
        let mut attempt = Attempt::begin(&mut launcher, spec, Epoch::default())?;
        let found = work(&mut attempt).await;
        let verdict = attempt.dismiss().await;
        launcher.close(Ok(())).await.map(|()| (found, verdict))
    });
    // The command may have more to do, and Ctrl-C has to end that.
    sys::signal::unblock_all();
    outcome.map_err(Failure::cannot("start"))?
}
