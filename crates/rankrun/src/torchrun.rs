//! `rankrun torchrun`: PyTorch's launcher's command line, translated into one node's share of a job.

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::net::ToSocketAddrs;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, CommandFactory, FromArgMatches, Parser};
use launcher::{Job, Join, Place, Program};
use plan::{HostList, ProgramRequest};
use proto::{CheckpointMode, Elastic, Error, Limits, Logs, Network, Presentation, Readers, Settings};

use crate::launch::{self, Launch};
use crate::options::{Admission, Checkpoints, Links, Schedule, TIMES};
use crate::{grammar, values};

const STATIC_PORT: u16 = 29500;
const C10D_PORT: u16 = 29400;

/// Runs a PyTorch job, with torchrun's flags. Each may be spelt with `_`, cut short, or set as PET_NAME.
#[derive(Debug, Parser)]
#[command(
    name = "torchrun",
    version,
    after_help = TIMES,
    no_binary_name = true,
    infer_long_args = true,
    args_override_self = true
)]
struct Torchrun {
    /// How many nodes; with a range, the job grows and shrinks as they come and go
    #[arg(long, value_name = "N|MIN:MAX", default_value = "1", value_parser = values::nodes)]
    nnodes: RangeInclusive<u32>,
    /// Workers on this node
    #[arg(long, value_name = "N|auto|cpu|gpu|xpu", default_value = "1", value_parser = workers)]
    nproc_per_node: u32,
    /// How the nodes meet: by their --node-rank, or in any order
    #[arg(long, value_name = "NAME", default_value = "static", value_parser = ["static", "c10d"])]
    rdzv_backend: String,
    /// Where they meet
    #[arg(long, value_name = "HOST[:PORT]", default_value = "", hide_default_value = true)]
    rdzv_endpoint: String,
    /// The same on all nodes of a job
    #[arg(long, value_name = "ID")]
    rdzv_id: Option<String>,
    /// Of these, join_timeout, timeout, last_call_timeout, keep_alive_interval, keep_alive_max_attempt and is_host have an effect
    #[arg(long, value_name = "KEY=VALUE,...", default_value = "", hide_default_value = true)]
    rdzv_conf: String,
    /// Run on this node alone, on a free port
    #[arg(long)]
    standalone: bool,
    /// This node's place, for the static backend
    #[arg(long, value_name = "I", default_value = "0")]
    node_rank: u32,
    /// Node 0, for the static backend [default: 127.0.0.1]
    #[arg(long, value_name = "HOST")]
    master_addr: Option<String>,
    /// Its port [default: 29500, or a free one for one node]
    #[arg(long, value_name = "PORT")]
    master_port: Option<u16>,
    /// This node's address towards the others
    #[arg(long, value_name = "HOST")]
    local_addr: Option<String>,
    /// The workers' role, which starts the labels of --tee
    #[arg(long, default_value = "default")]
    role: String,
    /// Show each worker one GPU, and tell it that it is local rank 0
    #[arg(long)]
    virtual_local_rank: bool,
    /// Seconds from SIGTERM to SIGKILL [default: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, or 30]
    #[arg(long, value_name = "T", value_parser = values::duration)]
    shutdown_timeout: Option<Duration>,
    /// Where the logs go
    #[arg(long, value_name = "DIR")]
    log_dir: Option<PathBuf>,
    /// Streams that go to files: 1 stdout, 2 stderr, 3 both; or by local rank, as 0:1,1:2
    #[arg(short, long, value_name = "STREAMS", default_value = "0")]
    redirects: String,
    /// Streams that go to files and are shown too
    #[arg(short, long, value_name = "STREAMS", default_value = "0")]
    tee: String,
    /// Show only these local ranks' output
    #[arg(long, value_name = "I,...", value_delimiter = ',')]
    local_ranks_filter: Option<Vec<u32>>,
    /// Copy the lines of --tee's stdout that have any of these words to filtered_stdout.log; ,, stands for a comma
    #[arg(long, value_name = "WORD,...", default_value = "", hide_default_value = true)]
    duplicate_stdout_filters: String,
    /// The same for stderr
    #[arg(long, value_name = "WORD,...", default_value = "", hide_default_value = true)]
    duplicate_stderr_filters: String,
    /// console prints the lines of --events on stderr
    #[arg(long, value_name = "NAME", default_value = "null", value_parser = ["null", "console"])]
    event_log_handler: String,
    /// Keep each worker on the NUMA node of its GPU
    #[arg(long, value_name = "MODE", value_parser = ["node"])]
    numa_binding: Option<String>,
    /// SCRIPT is a module, as for `python -m`
    #[arg(short, long, conflicts_with = "no_python")]
    module: bool,
    /// SCRIPT is a program
    #[arg(long)]
    no_python: bool,
    /// Print the placement, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Call the job this, in place of its script's name
    #[arg(long, value_name = "JOB")]
    name: Option<String>,
    #[command(flatten)]
    admission: Admission,
    #[command(flatten)]
    idle: Idle,
    /// The script and its arguments
    #[arg(value_name = "SCRIPT", required = true, trailing_var_arg = true)]
    words: Vec<OsString>,
    #[command(flatten)]
    checkpoints: Checkpoints,
    #[command(flatten)]
    schedule: Schedule,
    #[command(flatten)]
    monitoring: crate::options::Monitoring,
    #[command(flatten)]
    links: Links,
}

/// What only concerns torchrun's own workings.
#[derive(Debug, clap::Args)]
struct Idle {
    #[arg(long, hide = true)]
    run_path: bool,
    #[arg(long, hide = true)]
    monitor_interval: Option<f64>,
    #[arg(long, hide = true, value_parser = ["spawn", "fork", "forkserver"])]
    start_method: Option<String>,
    #[arg(long, hide = true, value_parser = ["default"])]
    logs_specs: Option<String>,
    #[arg(long, hide = true, default_value = "SIGTERM,SIGINT,SIGHUP,SIGQUIT")]
    signals_to_handle: String,
}

fn workers(text: &str) -> Result<u32, String> {
    let cpus = || sys::process::allowed_cpus().map_or(1, |cpus| cpus.len() as u32);
    match (text, environment::gpus()) {
        ("gpu" | "xpu", 0) => Err("this node has no GPU".into()),
        ("cpu", _) | ("auto", 0) => Ok(cpus()),
        ("gpu" | "xpu" | "auto", gpus) => Ok(gpus),
        _ => values::count(text),
    }
}

pub fn grammar() -> clap::Command {
    Torchrun::command().mut_args(|option| {
        let Some(long) = option.get_long().map(|long| long.replace('-', "_")) else { return option };
        let option = option.env(format!("PET_{}", long.to_uppercase())).hide_env(true);
        let option = if long.contains('_') { option.alias(long) } else { option };
        if matches!(option.get_action(), ArgAction::SetTrue) {
            option.value_parser(clap::builder::FalseyValueParser::new())
        } else {
            option
        }
    })
}

pub fn translate(words: Vec<OsString>) -> Result<Launch, Error> {
    let line = grammar().try_get_matches_from(words).and_then(|matches| Torchrun::from_arg_matches(&matches));
    line.map_err(|error| grammar::failure(&error, "`rankrun torchrun --help` lists the flags"))?.launch()
}

impl Torchrun {
    fn launch(mut self) -> Result<Launch, Error> {
        let is_static = self.rdzv_backend == "static";
        let is_named = !self.rdzv_endpoint.is_empty() || self.master_port.is_some_and(|port| port != 0);
        let is_standalone = self.standalone || *self.nnodes.end() == 1 && is_static && !is_named;
        let unique = format!("{:016x}", RandomState::new().hash_one(std::process::id()));
        let run_id =
            if is_standalone { unique.clone() } else { self.rdzv_id.clone().unwrap_or("none".into()) };
        let (host, port) = self.endpoint(is_static)?;
        let join = (!is_standalone && *self.nnodes.end() > 1)
            .then(|| self.join(Place::Tcp(host.clone(), port), &run_id, is_static))
            .transpose()?;

        let (redirects, tee) =
            (streams(&self.redirects, self.nproc_per_node)?, streams(&self.tee, self.nproc_per_node)?);
        let has_files = redirects.iter().chain(&tee).any(|&streams| streams != 0);
        let mode = self.checkpoints.mode();
        // An image outlasts the directory that its variables name, and the launcher's store.
        let takes_images = self.checkpoints.checkpoint_dir.is_some() && mode == CheckpointMode::Image;
        // In a script, one node's workers may have any host, unless they are told where rank 0 is.
        let is_movable = is_standalone && pool::Directory::current().is_some();
        let temporary = std::env::temp_dir().join(format!("{}{unique}", launch::TORCH_LOGS));
        let base = self.log_dir.clone().or((has_files || !takes_images && !is_movable).then_some(temporary));
        let base = base
            .filter(|base| base != "/dev/null")
            .map(std::path::absolute)
            .transpose()
            .map_err(Error::cannot("find --log-dir"))?;
        let elastic = Elastic {
            logs: base.map(|base| base.join(format!("{}_{unique:.8}", run_id.replace('/', "_")))),
            is_virtual: self.virtual_local_rank,
        };
        let logs = (has_files || self.local_ranks_filter.is_some()).then(|| Logs {
            role: self.role.clone(),
            redirects,
            tee,
            shown: self.local_ranks_filter.clone(),
        });

        let filters =
            [&self.duplicate_stdout_filters, &self.duplicate_stderr_filters].map(|list| words(list));
        if takes_images && filters.iter().any(|words| !words.is_empty()) {
            return Err(Error::usage(
                "the files of --duplicate-*-filters cannot be taken back to a snapshot",
            )
            .help("search the workers' own logs instead"));
        }
        if self.event_log_handler == "console" {
            self.monitoring.events.get_or_insert("/dev/stderr".into());
        }
        let host_timeout = self.host_timeout(is_static)?;
        let has_store =
            !takes_images && std::env::var("TORCH_DISABLE_SHARE_RDZV_TCP_STORE").as_deref() != Ok("1");

        let policy = self.schedule.amend(self.checkpoints.policy());
        let mut variables = vec![
            ("ROLE_NAME", self.role),
            ("TORCHELASTIC_RUN_ID", run_id),
            ("TORCHELASTIC_MAX_RESTARTS", policy.max_restarts.to_string()),
            ("TORCHELASTIC_SIGNALS_TO_HANDLE", self.idle.signals_to_handle),
            ("TORCHELASTIC_USE_AGENT_STORE", if has_store { "True" } else { "False" }.into()),
        ];
        let defaults =
            [("TORCH_NCCL_ASYNC_ERROR_HANDLING", true), ("OMP_NUM_THREADS", self.nproc_per_node > 1)];
        variables.extend(
            defaults
                .into_iter()
                .filter(|(name, wanted)| *wanted && std::env::var_os(name).is_none())
                .map(|(name, _)| (name, "1".into())),
        );
        if is_static && !is_standalone {
            variables.extend([("MASTER_ADDR", host), ("MASTER_PORT", port.to_string())]);
        }

        let script = PathBuf::from(&self.words[0]);
        let interpreter = [python(), "-u".into()]
            .into_iter()
            .chain(self.module.then(|| "-m".into()))
            .filter(|_| !self.no_python);
        let mut words = interpreter.chain(self.words);
        let program = Program {
            path: words.next().unwrap_or_default(),
            arguments: words.collect(),
            environment: variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
            directory: None,
            placement: ProgramRequest { ranks: Some(self.nproc_per_node), hosts: None },
        };
        let network = self.local_addr.as_deref().filter(|_| join.is_some()).map(network_of).transpose()?;
        let settings = Settings {
            network,
            readers: Readers::One(plan::Rank(0)),
            gpus_per_rank: self.virtual_local_rank.then_some(1),
            near_gpu: self.numa_binding.is_some(),
            host_timeout,
            ..Settings::default()
        };
        let inherited = std::env::var("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
            .ok()
            .and_then(|seconds| values::duration(&seconds).ok());
        let job = Job {
            name: self.name.or_else(|| Some(launcher::default_name(&script))),
            hosts: (!is_movable).then(|| HostList::single(&launcher::this_host())),
            ppn: is_movable.then_some(self.nproc_per_node),
            elastic: Some(elastic),
            programs: vec![program],
            settings: self.links.amend(settings),
            presentation: Presentation { logs, filters, ..Presentation::default() },
            limits: Limits {
                grace: self.shutdown_timeout.or(inherited).unwrap_or(Duration::from_secs(30)),
                ..Limits::default()
            },
            mode,
            policy,
            ..Job::default()
        };
        Ok(Launch {
            job,
            join,
            dry_run: self.dry_run,
            json: false,
            topology: None,
            monitoring: self.monitoring,
        })
    }

    fn endpoint(&self, is_static: bool) -> Result<(String, u16), Error> {
        match self.rdzv_endpoint.as_str() {
            "" if is_static => Ok((
                self.master_addr.clone().unwrap_or("127.0.0.1".into()),
                self.master_port.unwrap_or(STATIC_PORT),
            )),
            "" => Ok(("localhost".into(), C10D_PORT)),
            endpoint => {
                let parts = values::endpoint(endpoint, Some(if is_static { STATIC_PORT } else { C10D_PORT }));
                parts.map_err(|help| {
                    Error::usage(format!("--rdzv-endpoint cannot be {endpoint:.80}")).help(help)
                })
            }
        }
    }

    /// The value in `--rdzv-conf` of the first of `keys` that it has, or else of `default`.
    fn setting<T>(
        &self,
        keys: &[&str],
        default: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<T, Error> {
        let mut pairs = self.rdzv_conf.split(',').filter_map(|pair| pair.split_once('='));
        let value =
            pairs.find(|(key, _)| keys.contains(&key.trim())).map_or(default, |(_, value)| value.trim());
        parse(value).map_err(|help| {
            Error::usage(format!("--rdzv-conf cannot have {}={value:.40}", keys[0])).help(help)
        })
    }

    /// A job that can do without a node gives up on it as soon as `torchrun` does.
    fn host_timeout(&self, is_static: bool) -> Result<Duration, Error> {
        if is_static || self.nnodes.start() == self.nnodes.end() {
            return Ok(Settings::default().host_timeout);
        }
        let interval = self.setting(&["keep_alive_interval"], "5", values::positive_duration)?;
        let silence =
            interval.saturating_mul(self.setting(&["keep_alive_max_attempt"], "3", values::count)?);
        values::host_timeout(&silence.as_secs_f64().to_string()).map_err(|help| {
            Error::usage("--rdzv-conf has keep_alive settings that allow too little silence, or too much")
                .help(help)
        })
    }

    fn join(&self, place: Place, run_id: &str, is_static: bool) -> Result<Join, Error> {
        let nodes = if is_static { *self.nnodes.end()..=*self.nnodes.end() } else { self.nnodes.clone() };
        let join = launch::join(place, nodes, is_static.then_some(self.node_rank), &self.admission)?;
        let timeout = || self.setting(&["join_timeout", "timeout"], "600", values::duration);
        Ok(Join {
            run_id: Some(run_id.into()),
            leads: self.setting(&["is_host"], "", truth)?,
            role: self.role.clone(),
            slots: self.nproc_per_node,
            timeout: self.links.start_timeout.map_or_else(timeout, Ok)?,
            last_call: self.setting(&["last_call_timeout"], "30", values::duration)?,
            frees_port: is_static,
            ..join
        })
    }
}

fn truth(text: &str) -> Result<Option<bool>, String> {
    match text.to_lowercase().as_str() {
        "" => Ok(None),
        "1" | "true" | "t" | "yes" | "y" => Ok(Some(true)),
        "0" | "false" | "f" | "no" | "n" => Ok(Some(false)),
        _ => Err("give true or false".into()),
    }
}

/// The words of a list in which two commas stand for one.
fn words(list: &str) -> Vec<String> {
    let marked = list.replace(",,", "\0");
    marked.split(',').filter(|word| !word.is_empty()).map(|word| word.replace('\0', ",")).collect()
}

/// The streams that `text` names, for each local rank.
fn streams(text: &str, workers: u32) -> Result<Vec<u8>, Error> {
    let read = || {
        let mask = |mask: &str| mask.trim().parse().ok().filter(|&mask: &u8| mask <= 3);
        let mut streams = vec![if text.contains(':') { 0 } else { mask(text)? }; workers as usize];
        for entry in text.split(',').filter(|_| text.contains(':')) {
            let (worker, its) = entry.split_once(':')?;
            let (worker, its) = (worker.trim().parse::<usize>().ok()?, mask(its)?);
            streams.get_mut(worker).into_iter().for_each(|streams| *streams = its);
        }
        Some(streams)
    };
    read().ok_or_else(|| {
        Error::usage(format!("{text:.40} names no streams"))
            .help("give 0 to 3, or those by local rank, as in 0:1,1:2")
    })
}

/// The user's choice, or the interpreter of the environment that this command is installed in, or the first on PATH.
fn python() -> OsString {
    let called = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let search = std::env::var_os("PATH").filter(|_| called.components().count() == 1).unwrap_or_default();
    let link =
        std::env::split_paths(&search).map(|directory| directory.join(&called)).find(|path| path.is_file());
    let beside = link
        .into_iter()
        .chain(std::env::current_exe())
        .map(|path| path.with_file_name("python3"))
        .find(|path| path.is_file());
    let beside = beside.and_then(|path| std::path::absolute(path).ok()).map(OsString::from);
    std::env::var_os("PYTHON_EXEC").or(beside).unwrap_or("python3".into())
}

fn network_of(host: &str) -> Result<Network, Error> {
    let address = (host, 0).to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    address
        .map(|address| Network::Subnet(address.ip().into()))
        .ok_or_else(|| Error::usage(format!("--local-addr names {host:.80}, which has no address")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streams_are_named_for_all_workers_or_for_each() {
        assert_eq!((streams("3", 2), streams("0:1, 2:2,7:3", 3)), (Ok(vec![3, 3]), Ok(vec![1, 0, 2])));
        assert!(["4", "", "0:1,2", "a:1"].iter().all(|text| streams(text, 2).is_err()));
    }
}
