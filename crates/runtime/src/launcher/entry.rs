//! The ways into a job: afresh, with `--resume`, or with `rankrun restart`.

use std::io::IsTerminal;
use std::path::PathBuf;

use plan::{Host, HostId, HostList};
use snapshot::{Catalog, Verify};
use wire::Starter;

use super::archive::{Archive, Origin};
use super::career::Career;
use super::join::Followers;
use super::{Launcher, Preview, catch_signals, copies, machines, preview, scripts};
use crate::control::mailbox;
use crate::failure::{Failure, warn};
use crate::job::{self, Plan};
use crate::relocation;
use crate::wait::{self, Signals};

/// What `rankrun restart` was asked.
#[derive(Clone, Debug)]
pub struct Restart {
    /// The checkpoint directory, or one snapshot in it.
    pub directory: PathBuf,
    /// The one snapshot to use, in place of the newest good one.
    pub seq: Option<u64>,
    /// Where to run, in place of where the job ran.
    pub hosts: Option<HostList>,
    /// Whether a job that ran to its end may be restarted, one whose script was edited, and a snapshot used that its
    /// files cannot go back to.
    pub force: bool,
}

/// Where a launcher takes a job up.
pub(super) struct Entry {
    pub plan: Plan,
    archive: Option<Archive>,
    origin: Option<Origin>,
    /// Whether the user named the snapshot.
    is_pinned: bool,
    is_forced: bool,
}

/// Runs a job to its end, and shows its output. A failure's message is empty if it has been shown.
pub fn run(plan: Plan) -> Result<(), Failure> {
    enter(plan)?.launch()
}

/// Claims the job's checkpoint directory, if it has one, and looks there for where to go on.
pub(super) fn enter(mut plan: Plan) -> Result<Entry, Failure> {
    let Some(directory) = &plan.survival.directory else {
        return Ok(Entry { plan, archive: None, origin: None, is_pinned: false, is_forced: false });
    };
    let archive = Archive::take(Catalog::new(snapshot::storage::Directory::create(directory)?))?;
    plan.survival.scripts = scripts::of(&plan.spec);
    mailbox::clear(archive.path());
    let (path, has_snapshots) = (archive.path().display(), archive.has_snapshots()?);
    if !plan.survival.resume && has_snapshots {
        let more = if archive.0.is_finished() {
            ", which ran to its end\n  help:"
        } else {
            "\n  help: go on from them with --resume, or"
        };
        return Err(Failure::launcher(format!(
            "{path} holds the snapshots of an earlier run{more} remove them, or choose another --checkpoint-dir"
        )));
    } else if !plan.survival.resume || !has_snapshots && !archive.0.is_finished() {
        if !plan.survival.resume || archive.require_same(&plan.spec, None).is_err() {
            super::console::forget_streams(archive.path());
            archive.journal().clear().map_err(Failure::launcher)?;
        } else {
            copies::require_original(&archive, None)?;
        }
        archive.dedicate(&plan.spec)?;
        return Ok(Entry { plan, archive: Some(archive), origin: None, is_pinned: false, is_forced: false });
    }

    let origin = archive.newest(None, warn)?;
    origin.iter().try_for_each(|origin| copies::require_in_place(&archive, origin))?;
    archive.require_same(&plan.spec, origin.as_ref().map(|origin| &origin.record.plan.spec))?;
    if archive.0.is_finished() {
        super::console::refill_logs(archive.path());
        return Err(Failure::new(
            0,
            format!("the job in {path} has already run to its end, so there is nothing to resume"),
        ));
    }
    // The ranks are the saved ones. How they are reached and shown is as this command line says.
    let origin = origin.ok_or_else(|| archive.no_good_snapshot())?;
    copies::require_original(&archive, Some(&origin))?;
    if origin.record.plan.spec.saves_itself {
        // The programs start afresh, as this command line says.
        let spec = wire::Spec { id: origin.record.plan.spec.id.clone(), saves_itself: true, ..plan.spec };
        return Ok(Entry {
            plan: Plan { spec, ..plan },
            archive: Some(archive),
            origin: Some(origin),
            is_pinned: false,
            is_forced: false,
        });
    } else if let Some(bytes) = origin.record.input.piped_bytes().filter(|_| !std::io::stdin().is_terminal())
    {
        warn(format!(
            "the job has had {bytes} bytes of stdin already, and the new stdin follows them\n  help: if that repeats them, start afresh with stdin from a file"
        ));
    }
    scripts::require_unchanged(&origin.record.plan.survival.scripts, archive.path())?;
    let mut spec = origin.record.plan.spec.clone();
    let (saved, given) = (&spec.placement, &plan.spec.placement);
    let machines = if plan.spec.starter != Starter::Join {
        machines::spread(&spec, &Vec::from_iter(given.hosts().iter()))
    } else if saved.hosts().len() == given.hosts().len()
        && (0..saved.hosts().len()).map(HostId).all(|host| saved.ranks_on(host) == given.ranks_on(host))
    {
        given.hosts().iter().collect()
    } else {
        return Err(Failure::launcher(format!(
            "{path} has the ranks on {} hosts, in other shares\n  help: join with as many hosts, and the same --ppn",
            saved.hosts().len()
        )));
    };
    (spec.starter, spec.home, spec.aliases) = (plan.spec.starter, plan.spec.home, plan.spec.aliases);
    (spec.name, spec.settings) =
        (plan.spec.name, wire::Settings { readers: spec.settings.readers, ..plan.spec.settings });
    relocation::relocate(&mut spec, machines)?;
    Ok(Entry {
        plan: Plan { spec, ..plan },
        archive: Some(archive),
        origin: Some(origin),
        is_pinned: false,
        is_forced: false,
    })
}

/// Like [`run`], for the job in a snapshot. `amend` may change the options that it was saved with.
pub fn restart(request: Restart, amend: impl FnOnce(&mut Plan)) -> Result<(), Failure> {
    let entry = reenter(request, amend)?;
    entry.archive.iter().for_each(|archive| mailbox::clear(archive.path()));
    entry.launch()
}

/// Finds out what [`restart`] would do, and changes nothing.
pub fn preview_restart(request: Restart, amend: impl FnOnce(&mut Plan)) -> Result<Preview, Failure> {
    let Entry { plan, archive, origin, is_pinned, is_forced } = reenter(request, amend)?;
    let (archive, origin) = archive.zip(origin).ok_or_else(|| Failure::launcher("there is no snapshot"))?;
    preview::run(plan, archive, origin, is_pinned, is_forced)
}

fn reenter(request: Restart, amend: impl FnOnce(&mut Plan)) -> Result<Entry, Failure> {
    let (directory, named) = Catalog::open_around(&request.directory)?;
    if let Some((named, seq)) = named.zip(request.seq).filter(|(named, seq)| named != seq) {
        return Err(Failure::usage(format!(
            "the path names snapshot {named}, and --seq names {seq}\n  help: leave --seq out, or give the checkpoint directory"
        )));
    }
    if directory.list()?.is_empty() {
        return Err(Failure::launcher(format!(
            "{} has no snapshots\n  help: give the --checkpoint-dir of a job that has been saved",
            directory.path().display()
        )));
    }
    let (archive, seq) = (Archive::take(directory)?, request.seq.or(named));
    if archive.0.is_finished() && !request.force {
        return Err(Failure::launcher(format!(
            "the job in {} has already run to its end\n  restarting it would take its files back to the snapshot\n  help: if that is what you want, add --force",
            archive.path().display()
        )));
    }
    let origin = match seq {
        Some(seq) => Origin::of(
            archive
                .0
                .snapshot(seq)
                .and_then(|snapshot| snapshot.verify(Verify::Metadata).map(|()| snapshot))
                .map_err(|error| Failure::launcher(format!("{error}{}", archive.advise_on_earlier(seq))))?,
        )?,
        None => archive.newest(None, warn)?.ok_or_else(|| archive.no_good_snapshot())?,
    };
    copies::require_original(&archive, Some(&origin))?;
    copies::require_in_place(&archive, &origin)?;
    let mut plan = origin.record.plan.clone();
    if request.force || plan.spec.saves_itself {
        plan.survival.scripts = scripts::of(&plan.spec);
    }
    scripts::require_unchanged(&plan.survival.scripts, archive.path())?;
    (plan.survival.directory, plan.survival.resume) = (Some(archive.path().to_owned()), false);
    amend(&mut plan);
    let (hosts, at_home) =
        (request.hosts.map_or_else(crate::allocation, |hosts| Ok(Some(hosts)))?, where_it_ran(&plan.spec));
    plan.spec.starter = Starter::Ssh;
    match hosts {
        Some(hosts) if plan.spec.saves_itself => relocation::place_on(&mut plan.spec, hosts)?,
        Some(hosts) => {
            let machines = machines::spread(&plan.spec, hosts.hosts());
            relocation::relocate(&mut plan.spec, machines)?
        }
        None => relocation::move_to(&mut plan.spec, at_home)?,
    }
    Ok(Entry {
        plan,
        archive: Some(archive),
        origin: Some(origin),
        is_pinned: seq.is_some(),
        is_forced: request.force,
    })
}

/// The same machines, but that a job which ran all on the launcher's does so again.
fn where_it_ran(spec: &wire::Spec) -> Vec<Host> {
    let mut machines = machines::present(spec);
    if spec.is_local() {
        machines.fill(Host { name: job::this_host(), user: None, slots: 1 });
    }
    machines
}

impl Entry {
    fn launch(self) -> Result<(), Failure> {
        wait::block_on(async {
            let signals = catch_signals(&self.plan)?;
            self.pursue(signals, None).await
        })
        .map_err(Failure::cannot("start"))?
    }

    pub async fn pursue(mut self, signals: Signals, followers: Option<Followers>) -> Result<(), Failure> {
        // For the console, which then appends to its files. Each attempt sets this anew.
        self.plan.spec.is_restored = self.origin.is_some();
        let mut launcher = Launcher::new(signals, self.plan, self.archive)?;
        (launcher.followers, launcher.is_forced) = (followers, self.is_forced);
        let outcome = Career::pursue(&mut launcher, self.origin, self.is_pinned).await;
        launcher.close(outcome).await
    }
}
