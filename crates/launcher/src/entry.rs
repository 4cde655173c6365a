//! The ways into a job: afresh, with `--resume`, or with `rankrun restart`.

mod copies;
mod scripts;

use std::io::IsTerminal;
use std::path::PathBuf;

use coordinator::{Coordinator, Preview, machines};
use link::wait::{self, Signals};
use plan::{Host, HostId, HostList};
use proto::{
    AttemptSpec, CheckpointMode, Error, Event, JobSpec, Kind, Plan, Presentation, Settings, Spec, Starter,
};
use snapshot::Verify;

use crate::checkpoint_dir::{CheckpointDir, SavedJob};
use crate::console;
use crate::control::mailbox;
use crate::driver::{Resources, drive};
use crate::followers::Followers;
use crate::frontend::prepare_process;
use crate::locate::{locate, this_host};
use crate::location::Location;
use crate::shared_files::{SharedDirectory, require_resizable};
use crate::stderr::warn;
use crate::store_tasks::Store;

/// What `rankrun restart` was asked.
#[derive(Clone, Debug)]
pub struct Restart {
    /// The checkpoint directory, or one snapshot in it.
    pub directory: PathBuf,
    /// The one snapshot to use, in place of the newest good one.
    pub seq: Option<u64>,
    /// Where to run, in place of where the job ran.
    pub hosts: Option<HostList>,
    /// How many ranks to start, in a job that saves itself.
    pub ranks: Option<u32>,
    /// Whether a job that ran to its end may be restarted, one whose script was edited, and a snapshot used that its
    /// files cannot go back to, or whose program has not allowed another number of ranks.
    pub force: bool,
}

/// A job, and where this launcher takes it up.
pub(crate) struct Launch {
    plan: Plan,
    directory: Option<CheckpointDir>,
    entry: coordinator::Entry,
}

/// Runs a job to its end, and shows its output. A failure's message has been shown, if it is silent.
pub fn run(plan: Plan) -> Result<(), Error> {
    enter(plan)?.block_on()
}

/// Like [`run`], for the job in a snapshot. `amend` may change the options that it was saved with.
pub fn restart(request: Restart, amend: impl FnOnce(&mut Plan)) -> Result<(), Error> {
    let launch = reenter(request, false, amend)?;
    launch.directory.iter().for_each(|directory| mailbox::clear(directory));
    launch.block_on()
}

/// Finds out what [`restart`] would do, and changes nothing.
pub fn preview_restart(request: Restart, amend: impl FnOnce(&mut Plan)) -> Result<Preview, Error> {
    let Launch { mut plan, directory, entry } = reenter(request, true, amend)?;
    // So that no files are made for the output.
    plan.presentation = Presentation::default();
    let store = directory.map(|directory| Store::new(directory, plan.clone()));
    let resources = Resources { store, is_dry_run: true, ..Resources::default() };
    let begin = |now, plan| Coordinator::preview(now, plan, entry);
    wait::block_on(async { drive(prepare_process(&mut plan)?, plan, resources, begin).await })
        .map_err(Error::cannot("start"))?
}

/// Claims the job's checkpoint directory, if it has one, and looks there for where to go on.
pub(crate) fn enter(mut plan: Plan) -> Result<Launch, Error> {
    let Some(path) = &plan.policy.directory else {
        return Ok(Launch { plan, directory: None, entry: Default::default() });
    };
    let directory = CheckpointDir::take(&Location::create(path)?, false)?;
    plan.scripts = scripts::of(&plan.spec.job);
    mailbox::clear(&directory);
    let found = match (plan.policy.resume, directory.has_snapshots()?) {
        (false, true) => return Err(holds_earlier_run(&directory)),
        (true, has_snapshots) if has_snapshots || directory.is_finished() => {
            Some(resume(&mut plan, &directory)?)
        }
        _ => start_afresh(&plan, &directory).map(|()| None)?,
    };
    Ok(Launch::new(plan, directory, found))
}

fn holds_earlier_run(directory: &CheckpointDir) -> Error {
    let (state, resume) = if directory.is_finished() {
        (", which ran to its end", "")
    } else {
        ("", "go on from them with --resume, or ")
    };
    Error::launcher(format!("{} holds the snapshots of an earlier run{state}", directory.path().display()))
        .help(format!("{resume}remove them, or choose another --checkpoint-dir"))
}

fn start_afresh(plan: &Plan, directory: &CheckpointDir) -> Result<(), Error> {
    // A job that is resumed before its first snapshot still takes its files back to its start.
    if plan.policy.resume && directory.require_same(&plan.spec.job, None).is_ok() {
        copies::require_original(directory, None)?;
    } else {
        console::forget_streams(directory.location().workspace());
        directory.journal().clear().map_err(Error::launcher)?;
    }
    directory.dedicate(&plan.spec.job)
}

/// Makes `plan` go on from the newest snapshot. How the ranks are reached and shown is as its command line says.
fn resume(plan: &mut Plan, directory: &CheckpointDir) -> Result<SavedJob, Error> {
    let found = directory.newest(None, pass_over)?;
    let saved = found.as_ref().map(|found| found.record.plan());
    saved.iter().try_for_each(|saved| copies::require_in_place(directory, &saved.spec))?;
    directory.require_same(&plan.spec.job, saved.as_ref().map(|saved| &saved.spec.job))?;
    if directory.is_finished() {
        console::refill_logs(directory.location().workspace());
        let path = directory.path().display();
        let what = format!("the job in {path} has already run to its end, so there is nothing to resume");
        return Err(Error::new(Kind::Exit(0), what));
    }
    let (found, saved) = found.zip(saved).ok_or_else(|| Error::no_good_snapshot(directory.path(), None))?;
    copies::require_original(directory, Some(&found.record))?;
    if saved.spec.saves_itself() {
        // The programs start afresh, as this command line says.
        (plan.spec.job.id, plan.spec.job.mode) = (saved.spec.job.id, Some(CheckpointMode::App));
        return require_resizable(&found, plan.spec.job.placement.size(), false).map(|()| found);
    }

    if let Some(bytes) = found.record.marks().input.piped_bytes().filter(|_| !std::io::stdin().is_terminal())
    {
        let what = format!("the job has had {bytes} bytes of stdin already, and the new stdin follows them");
        warn(Error::launcher(what).help("if that repeats them, start afresh with stdin from a file"));
    }
    scripts::require_unchanged(&saved.scripts, directory.path())?;
    let (machines, given) = (machines_for(&saved.spec, &plan.spec, directory)?, plan.spec.clone());
    plan.spec = Spec {
        job: JobSpec { name: given.job.name, ..saved.spec.job },
        attempt: AttemptSpec { machines: machines.into_iter().collect(), ..given.attempt },
        settings: Settings { readers: saved.spec.settings.readers, ..given.settings },
    };
    locate(&mut plan.spec).map(|()| found)
}

/// The machine for each host of the `saved` job, among those that the `given` one names.
fn machines_for(saved: &Spec, given: &Spec, directory: &CheckpointDir) -> Result<Vec<Host>, Error> {
    let (old, new) = (&saved.job.placement, &given.job.placement);
    let (count, named) = (old.hosts().len(), Vec::from_iter(new.hosts().iter()));
    if given.attempt.starter != Starter::Join {
        Ok(machines::spread(saved, &named))
    } else if count == new.hosts().len()
        && (0..count).map(HostId).all(|host| old.ranks_on(host) == new.ranks_on(host))
    {
        Ok(named)
    } else {
        let what = format!("{} has the ranks on {count} hosts, in other shares", directory.path().display());
        Err(Error::launcher(what).help("join with as many hosts, and the same --ppn or --nproc-per-node"))
    }
}

fn reenter(request: Restart, is_dry_run: bool, amend: impl FnOnce(&mut Plan)) -> Result<Launch, Error> {
    let (directory, seq) = open_for_restart(&request, is_dry_run)?;
    let found = match seq {
        Some(seq) => pinned(&directory, seq)?,
        None => directory
            .newest(None, pass_over)?
            .ok_or_else(|| Error::no_good_snapshot(directory.path(), None))?,
    };
    let mut plan = found.record.plan();
    copies::require_original(&directory, Some(&found.record))?;
    copies::require_in_place(&directory, &plan.spec)?;
    if request.force || plan.spec.saves_itself() {
        plan.scripts = scripts::of(&plan.spec.job);
    }
    scripts::require_unchanged(&plan.scripts, directory.path())?;
    (plan.policy.directory, plan.policy.resume) = (Some(directory.path().to_owned()), false);
    if directory.location().workspace().is_mirrored() {
        // The snapshot has none.
        plan.spec.job.environment.extend(std::env::vars_os().filter(|(name, _)| proto::is_credential(name)));
    }
    amend(&mut plan);

    let spec = &mut plan.spec;
    let size = request.ranks.filter(|&ranks| ranks != spec.job.placement.size());
    size.map_or(Ok(()), |ranks| require_resizable(&found, ranks, request.force))?;
    match request.hosts.map_or_else(crate::batch::allocation, |hosts| Ok(Some(hosts)))? {
        Some(hosts) if spec.saves_itself() => machines::place_on(spec, hosts, size)?,
        Some(hosts) => spec.attempt.machines = machines::spread(spec, hosts.hosts()).into_iter().collect(),
        None => {
            // The same machines, but a job that ran all on its launcher's does so again.
            let mut machines = spec.machines();
            if found.record.was_local() {
                machines.fill(Host { name: this_host(), user: None, slots: 1 });
            }
            match size {
                Some(_) => machines::place_on(spec, HostList::of(machines)?, size)?,
                None => machines::move_to(spec, machines)?,
            }
        }
    }
    locate(spec)?;
    let mut launch = Launch::new(plan, directory, Some(found));
    (launch.entry.is_pinned, launch.entry.is_forced) = (seq.is_some(), request.force);
    Ok(launch)
}

/// Gives the number of the snapshot too, if the user has named one.
fn open_for_restart(request: &Restart, is_dry_run: bool) -> Result<(CheckpointDir, Option<u64>), Error> {
    let (catalog, named) = Location::open_around(&request.directory)?;
    let path = catalog.path().display();
    if let Some((named, seq)) = named.zip(request.seq).filter(|(named, seq)| named != seq) {
        let error = Error::usage(format!("the path names snapshot {named}, and --seq names {seq}"));
        return Err(error.help("leave --seq out, or give the checkpoint directory"));
    } else if catalog.list()?.is_empty() {
        let error = Error::launcher(format!("{path} has no snapshots"));
        return Err(error.help("give the --checkpoint-dir of a job that has been saved"));
    }
    let directory = CheckpointDir::take(&catalog, is_dry_run)?;
    if directory.is_finished() && !request.force {
        return Err(Error::launcher(format!("the job in {path} has already run to its end"))
            .detail("restarting it would take its files back to the snapshot")
            .help("if that is what you want, add --force"));
    }
    Ok((directory, request.seq.or(named)))
}

fn pinned(directory: &CheckpointDir, seq: u64) -> Result<SavedJob, Error> {
    let snapshot =
        directory.snapshot(seq).and_then(|snapshot| snapshot.verify(Verify::Metadata).map(|()| snapshot));
    SavedJob::of(snapshot.map_err(|error| {
        let earlier = directory.newest(Some(seq), |_, _| {}).ok().flatten();
        Error::from(error).with_earlier_snapshot(directory.path(), earlier.map(|found| found.snapshot.seq))
    })?)
}

fn pass_over(seq: u64, damage: Error) {
    Event::SnapshotPassedOver { seq, damage }.message().into_iter().for_each(warn);
}

impl Launch {
    fn new(mut plan: Plan, directory: CheckpointDir, found: Option<SavedJob>) -> Self {
        directory.location().describe_in(&mut plan.spec.attempt);
        plan.spec.attempt.lease = Some(directory.lease_number());
        // For the console, which then appends to its files. Each attempt sets this anew.
        plan.spec.attempt.is_restored = found.is_some();
        let point = found.map(|found| found.record.point(&found.snapshot));
        Self { plan, directory: Some(directory), entry: coordinator::Entry { point, ..Default::default() } }
    }

    fn block_on(mut self) -> Result<(), Error> {
        let run = async {
            let signals = prepare_process(&mut self.plan)?;
            self.run(signals, None).await
        };
        wait::block_on(run).map_err(Error::cannot("start"))?
    }

    pub async fn run(self, signals: Signals, followers: Option<Followers>) -> Result<(), Error> {
        let Self { plan, directory, entry } = self;
        crate::events::start(&plan.spec, entry.point.as_ref().map(|point| point.seq));
        let _shared = SharedDirectory::make(&plan.spec);
        let store = directory.map(|directory| Store::new(directory, plan.clone()));
        let saving_time = entry.point.as_ref().map(|point| point.cost.duration).filter(|it| !it.is_zero());
        let resources = Resources { store, followers, saving_time, is_dry_run: false };
        drive(signals, plan, resources, |now, plan| Coordinator::run(now, plan, entry)).await
    }
}
