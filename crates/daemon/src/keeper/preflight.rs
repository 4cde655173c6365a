//! Finds out, before any rank runs, whether this host can run its ranks.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use environment::{Environment, Site};
use plan::{CpuSet, HostId, Pinning, RankSet, Shape, Topology};
use proto::text::reason;
use proto::{Error, Fabric, Growth, Kind, Share, Spec, Starter};
use rustix::fs::{Access, StatVfsMountFlags};
use rustix::process::{Resource, Rlimit};
use serde::{Deserialize, Serialize};

use super::script;
use super::spawn::{Prepared, Spawner};

const SYSFS: &str = "/sys/devices/system";
/// A daemon holds a rank's stdout, stderr, PMI socket and PMIx connection, and perhaps its stdin.
const FILES_PER_RANK: u64 = 4;
/// For links, ssh and the daemon's own needs.
const SPARE_FILES: u64 = 32;

/// What the daemon needs to know of its host.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Preflight {
    pub shape: Shape,
    /// Each local rank's CPUs, and what they share. Empty where ranks are not bound.
    pub bindings: Vec<(String, String)>,
    /// The machine in hwloc's XML, and a file that holds it, if libraries are to be spared finding it out.
    pub topology: Option<(String, String)>,
    pub warnings: Vec<Error>,
    pub can_restore: bool,
    pub has_fabric: bool,
}

pub(super) fn check(
    spec: &Rc<Spec>,
    host: Option<HostId>,
    session: &Path,
    file_limit: Rlimit,
) -> Result<(Spawner, Preflight), Error> {
    let settings = &spec.settings;
    let ranks = host
        .filter(|_| !spec.job.programs.is_empty())
        .map(|host| spec.job.placement.ranks_on(host))
        .unwrap_or_default();
    let accelerated = environment::has_accelerated_hardware();
    let mut spawner = Spawner::new(spec.clone(), file_limit, accelerated);
    if !spec.attempt.is_restored {
        let shipped_to = (settings.ship && host != spec.own_host()).then_some(session);
        let may_ship = !spec.is_local() && spec.attempt.starter != Starter::Join;
        spawner.pool =
            host.filter(|_| spec.job.is_script).map(|_| script::create_pool(spec, session)).transpose()?;
        for index in programs_of(spec, &ranks) {
            let program = &spec.job.programs[index];
            let prepared = match spawner.pool.as_ref().and_then(|pool| pool.stand_in(&program.path)) {
                Some(path) => Prepared { path, shipped: false, variables: variables_of(spec, program) },
                None => prepare(spec, index, shipped_to, may_ship && !spec.job.is_script)?,
            };
            spawner.programs.insert(index, prepared);
        }
    }
    check_file_limit(ranks.len(), spec.takes_images())?;

    let allowed = sys::process::allowed_cpus()
        .map_err(|error| Error::failed("cannot list the CPUs", reason(&error), ""))?;
    // That takes some twenty files for each core, which is most of a short step's time.
    let read = || Topology::read(SYSFS.as_ref(), &allowed.iter().copied().collect());
    let topology = pool::Directory::current().map_or_else(read, |(pool, _)| pool.remember(&allowed, read));
    let mut warnings = Vec::new();
    host.map_or(Ok(()), |_| crate::checkpoints::check(spec))?;
    let can_restore = host.is_none() || check_snapshots(spec, &mut warnings)?;
    let has_fabric = match spawner.programs.values().next().filter(|_| spec.takes_images()) {
        Some(program) => check_fabric(spec, &program.variables, session, &mut warnings),
        None => false,
    };
    if let Some(host) = host.filter(|_| !ranks.is_empty()) {
        // Beside other steps, the cores of this one's slots come first. A rankfile counts all cores, and so does another
        // launcher in a step that no other is ahead of.
        let is_confined = |share: &&Share| match settings.pinning {
            Some(Pinning::Ranks(_)) => false,
            Some(_) => share.slots.first() != Some(&0),
            None => settings.binding.binds(),
        };
        let own = (spec.share(host).filter(is_confined))
            .map(|it| Topology::read(SYSFS.as_ref(), &topology.cpus_of_slots(&it.slots, it.of)));
        let bind = |topology| spec.cpus_on(host, topology);
        match own.as_ref().and_then(|own| bind(own).ok()).map_or_else(|| bind(&topology), Ok) {
            Ok(cpus) => spawner.cpus = cpus,
            Err(error) if spec.attempt.is_restored => {
                warnings.push(Error::usage("ranks are left unbound").because(error.problem()))
            }
            Err(error) => return Err(unplaceable("cannot bind ranks", error)),
        }
    }
    if let Some(first) = spawner.programs.values().next().filter(|_| settings.near_gpu) {
        spawner.cpus = environment::cpus_near_gpus(&first.variables, ranks.len())?;
    }
    if settings.shows_bindings && !ranks.is_empty() {
        warnings.push(describe_bindings(&ranks, &spawner.cpus));
    }
    if let (Some(per_rank), Some(first)) = (settings.gpus_per_rank, spawner.programs.values().next()) {
        let (variable, visible) = environment::visible_gpus(&first.variables);
        let shares = plan::assign_gpus(&visible, per_rank, ranks.len())
            .map_err(|error| unplaceable("cannot share out GPUs", error))?;
        let beside_others =
            host.and_then(|host| script::gpus_of_slots(spec.share(host)?, &visible, per_rank, shares.len()));
        let shares = beside_others.unwrap_or(shares);
        spawner.gpus = Some((variable, shares));
    }

    // The XML has no PCI devices, so it would hide from a library the cards that it has to choose among.
    let described =
        (settings.tune && !accelerated && !ranks.is_empty()).then(|| topology.hwloc_xml()).and_then(|xml| {
            let path = session.join("topology.xml");
            std::fs::write(&path, &xml).ok().map(|()| (xml, path.display().to_string()))
        });
    let preflight = Preflight {
        shape: topology.shape(),
        bindings: spawner.cpus.iter().map(|cpus| (cpus.to_string(), topology.locality(cpus))).collect(),
        topology: described,
        warnings,
        can_restore,
        has_fabric,
    };
    Ok((spawner, preflight))
}

/// Adds a world that is being spawned, and finds the programs of its ranks on `host`.
pub(super) fn grow(spawner: &mut Spawner, host: Option<HostId>, growth: &Growth) -> Result<(), Error> {
    Rc::make_mut(&mut spawner.spec).job.grow(growth);
    let (Some(host), spec, first) = (host, spawner.spec.clone(), growth.world.first_program) else {
        return Ok(());
    };
    for index in programs_of(&spec, &spec.job.placement.ranks_on(host)).split_off(&first) {
        spawner.programs.insert(index, prepare(&spec, index, None, false)?);
    }
    spawner.add_defaults(first);
    Ok(())
}

fn programs_of(spec: &Spec, ranks: &RankSet) -> BTreeSet<usize> {
    ranks.iter().map(|rank| spec.job.placement.program_of(rank)).collect()
}

/// Finds a program, unless it is to be `shipped_to` a directory. `may_ship` says whether that would cure its absence.
fn prepare(spec: &Spec, index: usize, shipped_to: Option<&Path>, may_ship: bool) -> Result<Prepared, Error> {
    let program = &spec.job.programs[index];
    check_directory(&program.directory)?;
    let variables = variables_of(spec, program);
    let name = Path::new(&program.path).file_name().unwrap_or_default();
    let path = match shipped_to {
        Some(directory) => directory.join(format!("program.{index}")).join(name),
        None => environment::locate(program, &variables, may_ship)?,
    };
    Ok(Prepared { path, shipped: shipped_to.is_some(), variables })
}

fn variables_of(spec: &Spec, program: &proto::Program) -> Environment {
    let mut variables = environment::inherited(spec, program);
    if spec.job.is_script {
        environment::leave_slurm_step(&mut variables, spec);
    }
    variables
}

/// Whether this host can restore images. A user who counts on them has to know now, and not when one is needed.
fn check_snapshots(spec: &Spec, warnings: &mut Vec<Error>) -> Result<bool, Error> {
    let is_asked = spec.takes_images() || spec.job.programs.is_empty();
    let can_restore = match is_asked.then(freeze::probe) {
        None | Some(Ok(())) => true,
        Some(Err(error)) if spec.attempt.is_restored => {
            return Err(Error::of_engine("cannot restart", error));
        }
        Some(Err(error)) => {
            warnings.push(Error::of_engine("snapshots cannot be restarted", error));
            false
        }
    };
    Ok(can_restore)
}

/// Whether ranks with these `variables` can be given the libfabric layer here. Warns if RDMA goes unused for want of it.
fn check_fabric(spec: &Spec, variables: &Environment, session: &Path, warnings: &mut Vec<Error>) -> bool {
    let (has_rdma, is_named) = (environment::has_rdma(), matches!(spec.settings.fabric, Fabric::Provider(_)));
    if !has_rdma && !is_named {
        return false;
    }
    let site = Site::read(variables, None, true);
    let cause = if rustix::fs::statvfs(session)
        .is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC))
    {
        "no library can be loaded from the directory for temporary files"
    } else if is_named {
        warnings.extend(site.layer_warning().filter(|_| has_rdma));
        return true;
    } else if spec.settings.fabric == Fabric::Off {
        "--fabric is off"
    } else if spec.job.placement.hosts().len() == 1 {
        "a job on one host needs none"
    } else if !environment::has_active_rdma_port() {
        "no device has an active port for verbs"
    } else if !site.allows_layer() {
        "FI_PROVIDER names another provider than verbs, which only --fabric can choose for a job that is saved"
    } else {
        warnings.extend(site.layer_warning());
        return true;
    };
    warnings.push(site.rdma_warning(cause));
    false
}

fn describe_bindings(ranks: &RankSet, cpus: &[CpuSet]) -> Error {
    let start = Error::launcher(if cpus.is_empty() { "no rank is bound" } else { "ranks are bound" });
    ranks.iter().zip(cpus).fold(start, |text, (rank, cpus)| text.detail(format!("rank {rank}: CPUs {cpus}")))
}

fn unplaceable(what: &str, error: plan::Error) -> Error {
    Error::from(error).during(what)
}

fn check_directory(directory: &Path) -> Result<(), Error> {
    rustix::fs::access(directory.join("."), Access::EXEC_OK).map_err(|error| {
        let error = Error::cannot(format!("enter {}", directory.display()))(error);
        error.of_kind(Kind::CannotRun).help("create it there, or choose another with --wdir of `rankrun run`")
    })
}

fn check_file_limit(ranks: u32, takes_images: bool) -> Result<(), Error> {
    // For a snapshot, the daemon makes a copy of each.
    let needed = u64::from(ranks) * FILES_PER_RANK * if takes_images { 2 } else { 1 } + SPARE_FILES;
    match rustix::process::getrlimit(Resource::Nofile).current {
        Some(limit) if limit < needed => Err(Error::failed(
            format!("cannot serve {ranks} ranks"),
            format!("that takes {needed} open files, and the hard limit is {limit}"),
            "raise `ulimit -Hn`, or put fewer ranks on a host",
        )),
        _ => Ok(()),
    }
}
