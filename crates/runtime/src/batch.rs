//! What a batch system has given this process: hosts, and time.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant, SystemTime};

use plan::{Allocation, HostList, MAX_HOSTFILE_BYTES};

use crate::failure::Failure;

/// Slurm numbers the steps that are not `srun`'s, such as an interactive shell, from here.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;
const QUERY_LIMIT: Duration = Duration::from_secs(30);

/// The contents of a file that the user wrote, which is called `what`. It may be as large as a hostfile.
pub fn read_input(path: &Path, what: &str) -> Result<Vec<u8>, Failure> {
    let (mut contents, action) = (Vec::new(), format!("read the {what} {}", path.display()));
    let read =
        File::open(path).and_then(|file| file.take(MAX_HOSTFILE_BYTES as u64 + 1).read_to_end(&mut contents));
    match read.map_err(|error| Failure::usage(Failure::cannot(&action)(error)))? {
        ..=MAX_HOSTFILE_BYTES => Ok(contents),
        _ => Err(Failure::usage(format!(
            "cannot {action}: it is larger than the limit of {} MiB\n  help: check that it is the right file",
            MAX_HOSTFILE_BYTES >> 20
        ))),
    }
}

/// The hosts of the allocation that this process is in. One task of many has only its own host to use.
pub fn allocation() -> Result<Option<HostList>, Failure> {
    let variable = |name: &str| std::env::var(name).ok();
    let is_step = variable("SLURM_STEP_ID")
        .and_then(|id| id.parse::<u32>().ok())
        .is_some_and(|id| id < FIRST_SPECIAL_STEP);
    if variable("RANKRUN_JOB").is_some()
        || is_step && variable("SLURM_STEP_NUM_TASKS").as_deref() != Some("1")
    {
        return Ok(None);
    }
    Ok(match Allocation::find(variable)? {
        Some(Allocation::File(path)) => {
            Some(HostList::from_hostfile(&path, &read_input(path.as_ref(), "hostfile")?)?)
        }
        Some(Allocation::Hosts(hosts)) => Some(hosts),
        None => None,
    })
}

/// The nodes on which `srun` can start a task.
pub(crate) fn slurm_nodes() -> Option<HostList> {
    std::env::var_os("SLURM_JOB_ID")?;
    HostList::parse(&std::env::var("SLURM_JOB_NODELIST").ok()?).ok()
}

/// When Slurm will end this allocation, if it has a limit. An administrator or preemption may move that.
pub(crate) async fn slurm_end() -> Option<Instant> {
    let mut squeue = tokio::process::Command::new("squeue");
    squeue
        .args(["--noheader", "--format=%e", "--jobs"])
        .arg(std::env::var_os("SLURM_JOB_ID")?)
        .env("SLURM_TIME_FORMAT", "%s");
    sys::process::Setup { die_with_parent: true, ..Default::default() }.apply(squeue.as_std_mut());
    let answer =
        tokio::time::timeout(QUERY_LIMIT, squeue.stdin(Stdio::null()).kill_on_drop(true).output()).await;
    let seconds = match answer.ok().and_then(Result::ok).filter(|answer| answer.status.success()) {
        Some(answer) => String::from_utf8(answer.stdout).ok()?,
        None => std::env::var("SLURM_JOB_END_TIME").ok()?,
    };
    let end = SystemTime::UNIX_EPOCH
        .checked_add(Duration::from_secs(seconds.lines().next()?.trim().parse().ok()?))?;
    Instant::now().checked_add(end.duration_since(SystemTime::now()).unwrap_or_default())
}
