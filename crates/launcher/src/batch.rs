//! What a batch system has given this process: hosts, and time.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant, SystemTime};

use plan::{Allocation, HostList, MAX_HOSTFILE_BYTES};
use proto::{Error, Kind, PbsJob};

/// The contents of a file that the user wrote, which is called `what`. It may be as large as a hostfile.
pub fn read_input(path: &Path, what: &str) -> Result<Vec<u8>, Error> {
    let (mut contents, action) = (Vec::new(), format!("read the {what} {}", path.display()));
    let read =
        File::open(path).and_then(|file| file.take(MAX_HOSTFILE_BYTES as u64 + 1).read_to_end(&mut contents));
    match read.map_err(|error| Error::cannot(&action)(error).of_kind(Kind::Usage))? {
        ..=MAX_HOSTFILE_BYTES => Ok(contents),
        _ => Err(Error::usage(format!("cannot {action}"))
            .because(format!("it is larger than the limit of {} MiB", MAX_HOSTFILE_BYTES >> 20))
            .help("check that it is the right file")),
    }
}

/// The hosts in a hostfile of any dialect.
pub fn read_hostfile(path: &Path) -> Result<HostList, Error> {
    Ok(HostList::from_hostfile(&path.display().to_string(), &read_input(path, "hostfile")?)?)
}

/// The hosts of the script or the allocation that this process is in. A rank of another job has only its own host to use.
pub fn allocation() -> Result<Option<HostList>, Error> {
    let variable = |name: &str| std::env::var(name).ok();
    if let Some((_, pool)) = pool::Directory::current() {
        return Ok(Some(HostList::of(pool.list())?));
    } else if variable("RANKRUN_JOB").is_some() && variable(pool::VARIABLE).is_none() {
        return Ok(None);
    }
    Ok(match Allocation::find(variable)? {
        Some(Allocation::File(path)) => Some(read_hostfile(path.as_ref())?),
        Some(Allocation::Hosts(hosts)) => Some(hosts),
        None => None,
    })
}

/// The nodes on which `srun` can start a task.
pub(crate) fn slurm_nodes() -> Option<HostList> {
    std::env::var_os("SLURM_JOB_ID")?;
    HostList::parse(&plan::slurm_variable("SLURM_JOB_NODELIST", |name| std::env::var(name).ok())?).ok()
}

/// Whether ranks that all run on this node are better off in a new Slurm step than beside this process.
pub(crate) fn wants_step() -> bool {
    // A step would take them out of the rank, or the container, in which they were meant to run.
    let enclosures = ["RANKRUN_JOB", "APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"];
    !plan::is_slurm_step(|name| std::env::var(name).ok())
        && enclosures.iter().all(|name| std::env::var_os(name).is_none())
        && on_path("srun").is_some()
        && link::start::slurm::gives_all_gpus()
}

/// The PBS job that this process is in, if others can be attached to it.
pub(crate) fn pbs_job() -> Option<PbsJob> {
    Some(PbsJob { id: std::env::var("PBS_JOBID").ok()?, attach: on_path("pbs_attach")? })
}

fn on_path(command: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    std::path::absolute(
        std::env::split_paths(&path).map(|place| place.join(command)).find(|file| file.is_file())?,
    )
    .ok()
}

/// When Slurm will end this allocation, if it has a limit. An administrator or preemption may move that. If Slurm
/// does not say within `limit`, the end that was `known` stands.
pub(crate) async fn slurm_end(known: Option<Instant>, limit: Duration) -> Option<Instant> {
    // In seconds since the epoch, or a word if it has none.
    let end = async { ask_squeue(&std::env::var("SLURM_JOB_ID").ok()?, "%e").await };
    match tokio::time::timeout(limit, end).await {
        Ok(Some(end)) => instant_at(&end),
        _ => known.or_else(|| instant_at(&std::env::var("SLURM_JOB_END_TIME").ok()?)),
    }
}

/// Whether Slurm says within `limit` that it has stopped the processes of `job`, and may let them go on.
pub(crate) fn is_suspended(job: &str, limit: Duration) -> bool {
    let ask = || link::wait::block_on(async { tokio::time::timeout(limit, ask_squeue(job, "%T")).await });
    // The caller's thread may have an event loop already.
    let answer = std::thread::scope(|scope| scope.spawn(ask).join());
    matches!(answer, Ok(Ok(Ok(Some(state)))) if ["SUSPENDED", "STOPPED"].contains(&&*state))
}

async fn ask_squeue(job: &str, field: &str) -> Option<String> {
    let mut squeue = tokio::process::Command::new("squeue");
    squeue
        .args(["--noheader", &format!("--format=%A {field}"), "--jobs", job])
        .env("SLURM_TIME_FORMAT", "%s");
    // These filter the answer even where a job is named.
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SQUEUE_")) {
        squeue.env_remove(name);
    }
    sys::process::Setup { die_with_parent: true, ..Default::default() }.apply(squeue.as_std_mut());
    let answer = squeue.stdin(Stdio::null()).kill_on_drop(true).output().await.ok()?;
    // One job of an array has the array's own number, which lists them all.
    let answer = String::from_utf8_lossy(&answer.stdout);
    answer.lines().find_map(|line| Some(line.strip_prefix(job)?.strip_prefix(' ')?.to_owned()))
}

fn instant_at(seconds: &str) -> Option<Instant> {
    let time = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds.trim().parse().ok()?))?;
    Instant::now().checked_add(time.duration_since(SystemTime::now()).unwrap_or_default())
}
