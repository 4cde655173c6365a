//! The ways into a job: afresh, with `--resume`, or with `rankrun restart`.

use std::path::PathBuf;

use plan::{Host, HostList};
use snapshot::{Directory, Scrutiny};

use super::archive::{Archive, Origin};
use super::career::Career;
use super::{Launcher, machines};
use crate::failure::{Failure, warn};
use crate::job::{self, Plan};
use crate::wait;

/// What `rankrun restart` was asked.
#[derive(Clone, Debug)]
pub struct Restart {
    /// The checkpoint directory.
    pub directory: PathBuf,
    /// The one snapshot to use, in place of the newest good one.
    pub seq: Option<u64>,
    /// Where to run, in place of where the job ran.
    pub hosts: Option<HostList>,
    /// Whether a job that ran to its end may be restarted.
    pub force: bool,
}

/// Runs a job to its end, and shows its output. A failure's message is empty if it has been shown.
pub fn run(plan: Plan) -> Result<(), Failure> {
    let Some(directory) = &plan.survival.directory else { return launch(plan, None, None, false) };
    let archive = Archive::take(Directory::create(directory)?)?;
    let (path, has_snapshots) = (archive.path().display(), archive.has_snapshots()?);
    if !plan.survival.resume && has_snapshots {
        return Err(Failure::launcher(format!(
            "{path} holds the snapshots of an earlier run\n  help: go on from them with --resume, or remove them, or choose another --checkpoint-dir"
        )));
    } else if !plan.survival.resume || !has_snapshots && !archive.0.is_finished() {
        archive.dedicate(&plan.spec)?;
        return launch(plan, Some(archive), None, false);
    }

    let origin = archive.newest(None, warn)?;
    archive.require_same(&plan.spec, origin.as_ref().map(|origin| &origin.record.plan.spec))?;
    if archive.0.is_finished() {
        warn(format!("the job in {path} has already run to its end, so there is nothing to resume"));
        return Ok(());
    }
    // The ranks are the saved ones. How they are reached and shown is as this command line says.
    let origin = origin.ok_or_else(|| archive.no_good_snapshot())?;
    let mut spec = origin.record.plan.spec.clone();
    let machines = machines::spread(&spec, plan.spec.placement.hosts());
    (spec.name, spec.settings) =
        (plan.spec.name, wire::Settings { readers: spec.settings.readers, ..plan.spec.settings });
    job::relocate(&mut spec, machines)?;
    launch(Plan { spec, ..plan }, Some(archive), Some(origin), false)
}

/// Like [`run`], for the job in a snapshot. `amend` may change the options that it was saved with.
pub fn restart(request: Restart, amend: impl FnOnce(&mut Plan)) -> Result<(), Failure> {
    let archive = Archive::take(Directory::open(&request.directory)?)?;
    if archive.0.is_finished() && !request.force {
        return Err(Failure::launcher(format!(
            "the job in {} has already run to its end\n  restarting it would cut its files back to the snapshot\n  help: if that is what you want, add --force",
            archive.path().display()
        )));
    }
    let origin = match request.seq {
        Some(seq) => Origin::of(
            archive
                .0
                .snapshot(seq)
                .and_then(|snapshot| snapshot.verify(Scrutiny::Metadata).map(|()| snapshot))?,
        )?,
        None => archive.newest(None, warn)?.ok_or_else(|| archive.no_good_snapshot())?,
    };
    let mut plan = origin.record.plan.clone();
    plan.survival.directory = Some(archive.path().to_owned());
    amend(&mut plan);
    let machines = match &request.hosts {
        Some(hosts) => machines::spread(&plan.spec, hosts.hosts()),
        None => where_it_ran(&plan.spec),
    };
    job::relocate(&mut plan.spec, machines)?;
    launch(plan, Some(archive), Some(origin), request.seq.is_some())
}

/// The same machines, but that a job which ran all on the launcher's does so again.
fn where_it_ran(spec: &wire::Spec) -> Vec<Host> {
    let mut machines = machines::present(spec);
    if spec.is_local() {
        machines.fill(Host { name: job::this_host(), user: None, slots: 1 });
    }
    machines
}

fn launch(
    mut plan: Plan,
    archive: Option<Archive>,
    origin: Option<Origin>,
    is_pinned: bool,
) -> Result<(), Failure> {
    plan.spec.is_restored = origin.is_some();
    let launch = async {
        let mut launcher = Launcher::new(plan, archive)?;
        let outcome = Career::pursue(&mut launcher, origin, is_pinned).await;
        launcher.close(outcome).await
    };
    wait::block_on(launch).map_err(Failure::cannot("start"))?
}
