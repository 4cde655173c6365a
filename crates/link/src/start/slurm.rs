//! Starting all daemons of a job as one Slurm step, with one task on each node.
//!
//! Slurm gives every task the same stdin. First comes the bootstrap, and then the contact of each daemon that has
//! children, once it is up. A task starts those of its node's daemons whose parent that is.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use proto::text::quoted;
use proto::{Bootstrap, Error, Spec};
use tokio::sync::mpsc;
use wire::{Contact, DaemonId, Frame, Message, Tag};

use super::{Announcement, DAEMON_FLAG, Shell, bootstrap_frame, ssh};

/// Starts the name of a copy of rankrun that Slurm has made, and that removes itself.
pub const COPY_PREFIX: &str = "/tmp/rankrun-sent.";

/// These leave each task all of its node's share of the allocation, and keep the step alive when one is lost.
const OPTIONS: [&str; 9] = [
    "--ntasks-per-node=1",
    "--cpu-bind=none",
    "--mpi=none",
    "--no-kill",
    "--kill-on-bad-exit=0",
    "--wait=0",
    "--overlap",
    "--input=all",
    "--job-name=rankrun",
];
/// What the user has set for steps of their own, and would narrow or garble this one.
const STEP_VARIABLES: [&str; 22] = [
    "SRUN_CPUS_PER_TASK",
    "SLURM_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_CPUS_PER_GPU",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_NTASKS_PER_TRES",
    "SLURM_GPU_BIND",
    "SLURM_TRES_BIND",
    "SLURM_MEM_BIND",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_DISTRIBUTION",
    "SLURM_HOSTFILE",
    "SLURM_LABELIO",
    "SLURM_UNBUFFEREDIO",
    "SLURM_STDOUTMODE",
    "SLURM_STDERRMODE",
    "SLURM_EXPORT_ENV",
    "SRUN_EXPORT_ENV",
    "SRUN_OUTPUT",
    "SRUN_ERROR",
];

/// Runs the step until it ends, and returns why it did. `failed` hears of daemons that give up.
pub async fn carry(
    bootstrap: Bootstrap,
    mut parents: mpsc::UnboundedReceiver<Contact>,
    mut failed: impl FnMut(DaemonId, Error),
) -> Error {
    let mut step = match open(&bootstrap.spec).await {
        Ok(step) => step,
        Err(error) => return error,
    };
    step.write(&bootstrap_frame(&bootstrap).to_vec()).await;
    let (mut known, mut is_wanted) = (BTreeSet::new(), true);
    loop {
        tokio::select! {
            parent = parents.recv(), if is_wanted => match parent {
                Some(parent) if known.insert(parent.daemon()) => {
                    let message = Message::new(Tag::START, &parent);
                    step.write(&Frame::new(bootstrap.identity.epoch, DaemonId::ROOT, wire::Audience::ALL, message).to_vec()).await;
                }
                Some(_) => {}
                None => {
                    is_wanted = false;
                    step.hang_up();
                }
            },
            line = step.next_line() => match line {
                Some(line) => Announcement::failure(&line).into_iter().for_each(|(daemon, error)| failed(daemon, error)),
                None => return ended(&mut step).await,
            },
        }
    }
}

/// Starts a task on every node, and waits until all are ready for the bootstrap.
async fn open(spec: &Spec) -> Result<Shell, Error> {
    let nodes: BTreeSet<_> = spec.newest_daemons().filter_map(|daemon| spec.step_node(daemon)).collect();
    let name = getrandom::u64().map_err(Error::cannot_start_daemon)?;
    let copy = format!("--bcast={COPY_PREFIX}{name:016x}");
    let (script, path) = (
        ssh::script(spec),
        spec.attempt.build.as_ref().map(|build| build.path.as_os_str()).unwrap_or_default(),
    );
    // Where a node lacks this build, Slurm sends it to all.
    let tasks: [[&OsStr; 3]; 2] = [
        ["/bin/sh".as_ref(), "-c".as_ref(), OsStr::from_bytes(&script)],
        [copy.as_ref(), path, DAEMON_FLAG.as_ref()],
    ];
    for task in tasks {
        let mut step =
            Shell::spawn(srun(&nodes, task), "put Slurm's commands on PATH, or use ssh with --ssh ssh")?;
        let mut answers = Vec::new();
        while answers.len() < nodes.len() {
            match step.next_line().await {
                Some(line) => answers.push(line),
                None => return Err(ended(&mut step).await),
            }
        }
        if answers.iter().all(|answer| answer == "ready") {
            return Ok(step);
        }
        step.hang_up();
        step.wait().await;
    }
    Err(Error::cannot_start_daemon("the copy of rankrun that Slurm sent does not run")
        .help("install this rankrun on a file system that the nodes share"))
}

fn srun(nodes: &BTreeSet<String>, task: [&OsStr; 3]) -> Command {
    let mut srun = Command::new("srun");
    srun.args(["--nodes", "--ntasks"].map(|option| format!("{option}={}", nodes.len())));
    srun.arg(format!("--nodelist={}", node_list(nodes))).args(OPTIONS).args(task);
    for name in STEP_VARIABLES {
        srun.env_remove(name).env_remove(format!("{name}_HET_GROUP_0"));
    }
    // A step of this kind has all that the job has on its nodes, but does not outlive one of them. As a variable,
    // the option does no harm before Slurm 23.11, which lacks it.
    if would_lack_gpus() {
        srun.env("SLURM_EXTERNAL_LAUNCHER", "1");
    }
    srun
}

/// Before 23.11, Slurm reads no text after a range, as in `n[1-2]-ib`.
fn node_list(nodes: &BTreeSet<String>) -> String {
    let (numbered, others): (Vec<_>, Vec<_>) =
        nodes.iter().map(String::as_str).partition(|node| node.ends_with(|c: char| c.is_ascii_digit()));
    let ranges = plan::compress_hosts(numbered);
    Vec::from_iter(others.into_iter().chain([&*ranges]).filter(|part| !part.is_empty())).join(",")
}

/// Whether a step is sure to get all of the job's GPUs.
pub fn gives_all_gpus() -> bool {
    let release = || {
        let words = String::from_utf8(Command::new("srun").arg("--version").output().ok()?.stdout).ok()?;
        let mut numbers =
            words.split_whitespace().nth(1)?.split('.').map(|number| number.parse::<u32>().ok());
        numbers.next()?.zip(numbers.next()?)
    };
    !would_lack_gpus() || release().is_some_and(|release| release >= (23, 11))
}

/// A step inherits the job's request for GPUs. Unless that is by the node, it does not fit one with fewer tasks
/// and nodes.
fn would_lack_gpus() -> bool {
    let requests = ["SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET", "SLURM_NTASKS_PER_GPU"];
    let variable = |name| plan::slurm_variable(name, |name| std::env::var(name).ok());
    requests.into_iter().any(|name| variable(name).is_some())
        || variable("SLURM_TRES_PER_TASK").is_some_and(|each| each.contains("gres"))
}

async fn ended(step: &mut Shell) -> Error {
    let (status, words) = step.wait().await;
    Error::cannot_start_daemon(format!("srun ended early ({status}){}", quoted(&words)))
}
