//! A rank's environment variables.
//!
//! From weakest to strongest: the host's login, the caller's variables, rankrun's defaults (only where
//! nothing is set), the rank's identity and wire-up, and `-x`.

mod gpus;
mod linkage;
mod search;
mod site;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use plan::Rank;
use proto::{Elastic, Go, JobSpec, OwnNode, Program, Spec, Starter, Variables};
use store::Secret;

pub use gpus::{cpus_near_gpus, gpus, visible_gpus};
pub use linkage::{interpreter, libraries, library};
pub use search::{cannot_start, locate};
pub use site::{Site, has_accelerated_hardware, has_active_rdma_port, has_rdma};

/// Variables by name.
pub type Environment = BTreeMap<OsString, OsString>;

/// Lists the defaults that rankrun set, so that a job started by a rank does not take them for the user's.
const DEFAULTS_LIST: &str = "RANKRUN_DEFAULTS";

// In these lists a final `*` stands for any ending.

/// What a launcher tells a rank about its job. Inherited, it would tie the new job to the old one.
const WIRE_UP: &str = "RANKRUN_JOB RANKRUN_RANK RANKRUN_SIZE RANKRUN_LOCAL_* RANKRUN_HOST RANKRUN_DEFAULTS RANKRUN_SECRET \
    RANKRUN_POOL RANKRUN_HUB PMI_* PMIX_NAMESPACE PMIX_RANK PMIX_ID PMIX_SERVER_* PMIX_SYSTEM_TMPDIR PMIX_SECURITY_MODE PMIX_PTL_MODULE \
    PMIX_GDS_MODULE PMIX_BFROP_* PMIX_DSTORE_* PMIX_VERSION PMIX_HOSTNAME PMIX_LAUNCHER_* PRTE_LAUNCHED \
    PRTE_SHARED_FS OMPI_COMM_WORLD_* OMPI_WORLD_* OMPI_UNIVERSE_SIZE OMPI_APP_CTX_NUM_PROCS OMPI_NUM_APP_CTX \
    OMPI_FIRST_RANKS OMPI_COMMAND OMPI_ARGV OMPI_FILE_LOCATION OMPI_PARENT_PORT OMPI_MCA_orte_* OMPI_MCA_ess* \
    OMPI_MCA_pmix OMPI_MCA_schizo OMPI_MCA_initial_wdir OMPI_MCA_num_procs OMPI_MCA_mpi_oversubscribe HYDI_* \
    MPI_LOCALNRANKS MPI_LOCALRANKID MPIR_CVAR_PMI_VERSION MPIR_CVAR_CH3_INTERFACE_HOSTNAME RANK WORLD_SIZE \
    LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK ROLE_WORLD_SIZE MASTER_ADDR MASTER_PORT \
    TORCHELASTIC_* SLURM_GTIDS SLURM_TASK_PID SLURM_EXTERNAL_LAUNCHER";

/// What describes a host or a login, and so is wrong anywhere else.
const LOGIN: &str = "HOSTNAME HOST HOSTTYPE MACHTYPE OSTYPE DISPLAY WAYLAND_DISPLAY XAUTHORITY SSH_AUTH_SOCK \
    SSH_AGENT_PID SSH_CLIENT SSH_CONNECTION SSH_TTY XDG_SESSION_* XDG_RUNTIME_DIR XDG_SEAT XDG_VTNR \
    DBUS_SESSION_BUS_ADDRESS KRB5CCNAME MAIL TMUX TMUX_PANE STY GPG_TTY PWD OLDPWD SHLVL _ SLURMD_NODENAME \
    SLURM_CPUS_ON_NODE SLURM_CPU_BIND* SLURM_GPUS_ON_NODE SLURM_JOB_GPUS SLURM_STEP_GPUS SLURM_TOPOLOGY_* \
    SLINGSHOT_*";

/// What a host knows better than the caller, if it says anything.
const HOST_WINS: &str = "HOME USER LOGNAME SHELL TMPDIR";

/// The lists of the GPUs that a process may use. A host's own win too.
const DEVICE_LISTS: &str =
    "CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK";

fn host_wins(name: &OsStr) -> bool {
    listed(HOST_WINS, name) || listed(DEVICE_LISTS, name)
}

/// This process's lists of GPUs.
pub fn device_lists() -> Variables {
    std::env::vars_os().filter(|(name, _)| listed(DEVICE_LISTS, name)).collect()
}

fn listed(list: &str, name: &OsStr) -> bool {
    list.split(' ').any(|entry| match entry.strip_suffix('*') {
        Some(prefix) => name.as_bytes().starts_with(prefix.as_bytes()),
        None => name == entry,
    })
}

/// `variables` without what an enclosing job put there.
fn own(mut variables: Environment) -> Environment {
    if let Some(defaults) = variables.remove(OsStr::new(DEFAULTS_LIST)) {
        let defaults = defaults.to_string_lossy();
        // One that the rank has changed since is the user's.
        variables.retain(|name, value| {
            !defaults.split(' ').any(|set| set == format!("{}={}", name.display(), value.display()))
        });
    }
    leave_script(&mut variables);
    variables.retain(|name, _| !listed(WIRE_UP, name));
    variables
}

/// Takes out what leads to a script's directory. On any other host, and later on this one, another user may have its name.
fn leave_script(variables: &mut Environment) {
    let Some(directory) = variables.get(OsStr::new("RANKRUN_POOL")).map(PathBuf::from) else { return };
    if let Some(path) = variables.get_mut(OsStr::new("PATH")) {
        let others = std::env::split_paths(path).filter(|place| !place.starts_with(&directory));
        *path = std::env::join_paths(others).unwrap_or_default();
    }
    variables.remove(OsStr::new("_"));
    let users = variables.remove(OsStr::new("RANKRUN_BASH_ENV")).filter(|file| !file.is_empty());
    if variables.get(OsStr::new("BASH_ENV")).is_some_and(|file| Path::new(file).starts_with(&directory)) {
        variables.remove(OsStr::new("BASH_ENV"));
        variables.extend(users.map(|file| ("BASH_ENV".into(), file)));
    }
}

/// This process's variables, as they would be outside any job of rankrun's.
pub fn outside_jobs() -> Environment {
    own(std::env::vars_os().collect())
}

/// Those of `variables` for which each host's own value wins.
pub fn hosts_own(variables: Environment) -> Variables {
    variables.into_iter().filter(|(name, _)| host_wins(name)).collect()
}

/// Lets such variables win on every host of a step if its script has changed them from their `first` values.
pub fn insist_on_changes(step: &mut JobSpec, first: &Variables) {
    let changed = step.environment.iter().filter(|it| host_wins(&it.0) && !first.contains(it));
    step.programs
        .iter_mut()
        .for_each(|program| drop(program.environment.splice(..0, changed.clone().cloned())));
}

/// What this process's environment gives to the ranks on every host.
pub fn of_caller() -> Variables {
    let mut variables = to_forward(std::env::vars_os().collect());
    // An empty secret matters only to a job that is joined, which refuses it.
    if let Ok(Some(secret)) = Secret::in_variable() {
        give_store_key(&mut variables, &secret);
    }
    variables
}

/// The caller's variables that are sent to every host.
fn to_forward(caller: Environment) -> Variables {
    own(caller).into_iter().filter(|(name, _)| !listed(LOGIN, name)).collect()
}

/// Lets ranks into their user's `tcp://` stores. They do not get the secret, with which they could join other jobs.
pub fn give_store_key(variables: &mut Variables, secret: &Secret) {
    variables.retain(|(name, _)| name != Secret::STORE_KEY_VARIABLE);
    variables.push((Secret::STORE_KEY_VARIABLE.into(), secret.store_key().into()));
}

/// How Open MPI leads a spawned world to its parents.
pub const PARENT_PORT: &str = "OMPI_PARENT_PORT";

/// Those of the variables that a rank gives for a world that it spawns which hold for that world.
pub fn for_spawned(given: Environment) -> Variables {
    let port =
        given.get_key_value(OsStr::new(PARENT_PORT)).map(|(name, value)| (name.clone(), value.clone()));
    to_forward(given).into_iter().filter(|(name, _)| !host_wins(name)).chain(port).collect()
}

/// All that the user and this host give to `program`.
pub fn inherited(spec: &Spec, program: &Program) -> Environment {
    let mut hosts = outside_jobs();
    if spec.attempt.starter == Starter::Agent {
        // The rest is what the script began with, and may have unset since.
        hosts.retain(|name, _| host_wins(name) || listed(LOGIN, name));
    }
    let mut variables = merge(hosts, &spec.job.environment);
    // A script may have narrowed the lists, to run several jobs on its node.
    let is_here = |node: &&OwnNode| std::env::var("SLURMD_NODENAME").is_ok_and(|name| name == node.name);
    variables.extend(spec.attempt.own_node.iter().filter(is_here).flat_map(|node| node.devices.clone()));
    variables.insert("PWD".into(), program.directory.clone().into());
    if spec.attempt.object_store.is_some() && spec.takes_images() {
        // A memory image holds its process's variables.
        variables.retain(|name, _| !proto::is_credential(name));
    }
    variables.extend(program.environment.iter().cloned());
    variables
}

fn merge(mut host: Environment, forwarded: &Variables) -> Environment {
    let is_under_pbs = forwarded.iter().any(|(name, _)| name == "PBS_JOBID");
    for (name, value) in forwarded {
        // PBS lists the GPUs of the caller's own host, which has that list already: by their UUIDs, or none at all.
        let has_uuids = || {
            value
                .to_string_lossy()
                .split(',')
                .any(|gpu| ["GPU-", "MIG-"].iter().any(|it| gpu.starts_with(it)))
        };
        let useless = name == "TMPDIR" && !Path::new(value).is_dir()
            || listed(DEVICE_LISTS, name) && (has_uuids() || is_under_pbs && value.is_empty());
        if !(useless || host_wins(name) && host.contains_key(name)) {
            host.insert(name.clone(), value.clone());
        }
    }
    host
}

/// Takes out of a script's `variables` what tells of its daemon's Slurm step. A batch script is in none.
pub fn leave_slurm_step(variables: &mut Environment, spec: &Spec) {
    let is_callers = |name: &OsString| spec.job.environment.iter().any(|(its, _)| its == name);
    variables.retain(|name, _| !listed("SLURM_STEP* SLURM_SRUN_* SLURM_PMI*", name) || is_callers(name));
}

/// Adds `defaults`, which a [`Site`] chose among the variables that are not set.
pub fn add_defaults(variables: &mut Environment, defaults: Vec<(String, String)>) {
    if !defaults.is_empty() {
        let list: Vec<_> = defaults.iter().map(|(name, value)| format!("{name}={value}")).collect();
        variables.insert(DEFAULTS_LIST.into(), list.join(" ").into());
    }
    variables.extend(defaults.into_iter().map(|(name, value)| (name.into(), value.into())));
}

/// Who `rank` is, in rankrun's words and PyTorch's. In Slurm's too, where a program would otherwise find
/// the words that describe its daemon.
pub fn identity(spec: &Spec, go: &Go, rank: Rank, inherited: &Environment) -> Vec<(&'static str, String)> {
    let placement = &spec.job.placement;
    let host = placement.host_of(rank);
    let in_slurm = inherited.contains_key(OsStr::new("SLURM_PROCID"));
    let numbers: [(&[&str], u32); 5] = [
        (&["RANKRUN_RANK", "RANK", "SLURM_PROCID"], rank.0),
        (&["RANKRUN_SIZE", "WORLD_SIZE", "SLURM_NTASKS", "SLURM_NPROCS"], placement.size()),
        (&["RANKRUN_LOCAL_RANK", "LOCAL_RANK", "SLURM_LOCALID"], placement.local_rank(rank)),
        (&["RANKRUN_LOCAL_SIZE", "LOCAL_WORLD_SIZE"], placement.ranks_on(host).len()),
        (&["GROUP_RANK", "SLURM_NODEID"], host.0),
    ];
    let numbers = numbers
        .into_iter()
        .flat_map(|(names, number)| names.iter().map(move |&name| (name, number.to_string())));
    let words = [
        ("RANKRUN_JOB", spec.job.id.clone()),
        ("RANKRUN_HOST", placement.host(host).name),
        ("MASTER_ADDR", go.master_address.to_string()),
        ("MASTER_PORT", go.master_port.to_string()),
    ];
    numbers.filter(|(name, _)| in_slurm || !name.starts_with("SLURM_")).chain(words).collect()
}

/// What `torchrun` tells a worker besides, and that depends on where and when it runs.
pub fn elastic(spec: &Spec, elastic: &Elastic, rank: Rank) -> Vec<(&'static str, OsString)> {
    let (placement, local_rank) = (&spec.job.placement, spec.job.placement.local_rank(rank));
    let (host, roles) = (placement.host_of(rank), &spec.attempt.roles);
    let in_role = |hosts: usize| -> u32 {
        let alike = (0..hosts).filter(|&other| roles.get(other) == roles.get(host.0 as usize));
        alike.map(|other| placement.ranks_on(plan::HostId(other as u32)).len()).sum()
    };
    let (role_rank, role_size) = match roles.len() {
        0 => (rank.0, placement.size()),
        hosts => {
            (in_role(host.0 as usize) + local_rank, in_role(hosts.min(placement.hosts().len() as usize)))
        }
    };
    let numbers = [
        ("ROLE_RANK", role_rank),
        ("ROLE_WORLD_SIZE", role_size),
        ("GROUP_WORLD_SIZE", placement.hosts().len()),
        ("TORCHELASTIC_RESTART_COUNT", spec.attempt.restarts),
        ("LOCAL_RANK", if elastic.is_virtual { 0 } else { local_rank }),
    ];
    let report = elastic
        .directory(spec.attempt.restarts, local_rank)
        .filter(|directory| std::fs::create_dir_all(directory).is_ok());
    let numbers = numbers.into_iter().map(|(name, number)| (name, number.to_string().into()));
    numbers
        .chain([(
            "TORCHELASTIC_ERROR_FILE",
            report.map(|directory| directory.join("error.json")).unwrap_or_default().into(),
        )])
        .collect()
}

/// The port at which `torchrun`'s workers expect a store of their launcher's, if they do: the user's, or else `free`.
pub fn agent_store_port(spec: &Spec, free: u16) -> Option<u16> {
    let variables = &spec.job.elastic.as_ref().and(spec.job.programs.first())?.environment;
    let value = |name| variables.iter().rfind(|(its, _)| its == name).and_then(|(_, value)| value.to_str());
    (value("TORCHELASTIC_USE_AGENT_STORE") == Some("True"))
        .then(|| value("MASTER_PORT").and_then(|port| port.parse().ok()).unwrap_or(free))
}

/// An argument as `torchrun` passes it on: with the worker's local rank for `${local_rank}`, and `$` for `$$`.
pub fn expand(argument: &OsStr, local_rank: usize) -> OsString {
    let (mut rest, mut expanded) = (argument.as_bytes(), Vec::new());
    while let [first, tail @ ..] = rest {
        let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
        let bare = rest.strip_prefix(b"$local_rank").filter(|after| !after.first().is_some_and(is_word));
        if let Some(after) = rest.strip_prefix(b"${local_rank}").or(bare) {
            expanded.extend(local_rank.to_string().bytes());
            rest = after;
        } else {
            expanded.push(*first);
            rest = rest.strip_prefix(b"$$").unwrap_or(tail);
        }
    }
    OsStr::from_bytes(&expanded).into()
}

#[cfg(test)]
fn parse(assignments: &str) -> Environment {
    assignments
        .split(';')
        .filter_map(|it| it.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wire_up_logins_and_an_outer_jobs_defaults_are_not_forwarded() {
        let caller = parse(
            "A=1;PMI_FD=7;PMIX_SERVER_URI41=x;RANK=3;HOSTNAME=h;SSH_TTY=t;SLINGSHOT_VNIS=9;B=2;C=4;RANKRUN_DEFAULTS=B=2 C=3",
        );
        assert_eq!(Environment::from_iter(to_forward(caller)), parse("A=1;C=4"));
    }

    #[test]
    fn torchruns_macro_is_expanded_as_a_python_template_would_be() {
        let expanded = expand("${local_rank}/$local_rank.$local_ranks $$local_rank $other $".as_ref(), 3);
        assert_eq!(expanded, "3/3.$local_ranks $local_rank $other $");
    }

    #[test]
    fn a_hosts_own_devices_and_home_win_over_the_callers() {
        let forwarded =
            parse("PATH=/mine;HOME=/head;CUDA_VISIBLE_DEVICES=0;HIP_VISIBLE_DEVICES=1;TMPDIR=/no/such");
        let merged =
            merge(parse("PATH=/bin;HOME=/node;CUDA_VISIBLE_DEVICES=2,3"), &forwarded.into_iter().collect());
        assert_eq!(merged, parse("PATH=/mine;HOME=/node;CUDA_VISIBLE_DEVICES=2,3;HIP_VISIBLE_DEVICES=1"));
    }
}
