//! The commands and their options, which are also the text of `--help`.

pub mod bench;

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use overlay::FenceAlgorithm;
use plan::{BindTo, HostList, MapBy};
use proto::{Network, Readers};

use crate::values;

const EXAMPLES: &str = "Examples:
  rankrun -n 4 ./solver input.dat
  rankrun -n 64 -H 'node[1-8]' ./solver
  rankrun -n 1 ./master : -n 7 ./worker
  rankrun -n 4 --checkpoint-dir snaps --checkpoint-every 1h ./solver
  rankrun restart snaps

`rankrun run --help` lists the options for running a job.";

pub const TIMES: &str = "T is a time such as 500ms, 90s, 10m, 2h, 1:30:00, or bare seconds.";

/// The options that only a script's steps can have.
const NOT_FOR_SCRIPTS: [&str; 11] = [
    "ranks",
    "ship",
    "keep_going",
    "join",
    "map_by",
    "bind_to",
    "cpus_per_rank",
    "rankfile",
    "gpus_per_rank",
    "stdin",
    "hang_timeout",
];

const STATUSES: &str = "The exit status is that of the first rank to fail, or:
  0         every rank exited 0
  1         a rank exited 0 while others waited for it
  2         wrong usage
  75        the job was saved and stopped; `rankrun restart` goes on
  124       the job ran into --timeout or --hang-timeout
  125       a host was unreachable or lost, or a snapshot unusable
  126, 127  the program cannot be run, or was not found
  128 + N   a rank or rankrun was ended by signal N";

/// Starts MPI and PyTorch jobs on one host or many, and can freeze, move and resume them.
#[derive(Debug, Parser)]
#[command(name = "rankrun", version, after_help = EXAMPLES, arg_required_else_help = true)]
#[command(override_usage = "rankrun [run] [OPTIONS] PROGRAM [ARGS]...\n       rankrun COMMAND ...")]
pub struct CommandLine {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Run a job; the word `run` may be left out
    #[command(
        override_usage = "rankrun [run] [OPTIONS] PROGRAM [ARGS]...\n           [: [-n N] [-x ...] [-H ...] PROGRAM [ARGS]...]..."
    )]
    #[command(after_help = format!("{TIMES}\n\n{STATUSES}"))]
    Run(Box<Run>),
    /// List the running jobs, or one job's ranks, or a script's steps
    Ps {
        /// A name, an id, or the job's checkpoint directory
        job: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Keep the job's ranks on screen, with the slow and the large ones first
        #[arg(long, requires = "job", conflicts_with = "json")]
        watch: bool,
    },
    /// End a job without saving it, or signal its ranks
    #[command(after_help = "`rankrun checkpoint JOB --term` saves a job before it ends it.")]
    Kill {
        /// A name, an id, or the job's checkpoint directory
        job: String,
        /// TERM and INT end the job after its grace period, and KILL at once; others go to the ranks
        #[arg(short, long, value_name = "SIG", default_value = "TERM", value_parser = values::signal)]
        signal: i32,
    },
    /// Show every rank's call stack, with equal ones merged
    Stacks {
        /// A name, an id, or the job's checkpoint directory
        job: String,
    },
    /// Run gdb on a rank, on its host
    Debug {
        /// A name, an id, or the job's checkpoint directory
        job: String,
        /// The rank
        rank: u32,
    },
    /// Save a job; returns once the snapshot is durable
    Checkpoint {
        /// A name, an id, or the job's checkpoint directory
        #[arg(value_name = "JOB|DIR", value_parser = values::checkpoint_dir())]
        job: PathBuf,
        /// Then stop the job, with status 75
        #[arg(long)]
        term: bool,
    },
    /// Go on with a job from its newest good snapshot
    Restart(Box<Restart>),
    /// Move a running job's ranks off a host
    Migrate {
        /// A name, an id, or the job's checkpoint directory
        job: String,
        /// The host to leave, or a list of them
        #[arg(long, value_name = "HOST", value_parser = values::hosts)]
        off: HostList,
        /// The host to take its place [default: a spare, else the job's other hosts]
        #[arg(long, value_name = "HOST", value_parser = values::hosts)]
        onto: Option<HostList>,
    },
    /// List the snapshots in a checkpoint directory
    Inspect {
        #[arg(value_name = "DIR", help = "The checkpoint directory", value_parser = values::checkpoint_dir())]
        directory: PathBuf,
        /// Read every byte, and exit with status 125 if a snapshot is damaged
        #[arg(long)]
        verify: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Measure communication between hosts or ranks
    #[command(subcommand)]
    Bench(bench::Bench),
    /// Run a job with the flags of mpiexec or mpirun
    Mpiexec {
        #[arg(skip)]
        words: Vec<OsString>,
    },
    /// Run a job with the flags of torchrun
    Torchrun {
        #[arg(skip)]
        words: Vec<OsString>,
    },
    /// Show what works on some hosts, and how to mend the rest
    #[command(after_help = TIMES)]
    Doctor {
        #[command(flatten)]
        hosts: Hosts,
        /// Time this storage, save a tiny job there on the first host, and restart it on the last
        #[arg(long, value_name = "DIR", value_parser = values::checkpoint_dir())]
        checkpoint_dir: Option<PathBuf>,
        #[command(flatten)]
        links: Links,
    },
    /// Print the script that completes rankrun's commands and options in a shell
    Completions {
        /// The shell
        shell: Shell,
    },
    /// Write the manual pages into a directory
    ManPages {
        #[arg(value_name = "DIR", help = "Such as ~/.local/share/man/man1")]
        directory: PathBuf,
    },
}

/// One program of a job, with what may differ between programs.
#[derive(Debug, Parser)]
#[command(name = "rankrun", no_binary_name = true, args_override_self = true, disable_help_flag = false)]
pub struct Program {
    /// Number of ranks [default: one for each slot]; also -np
    #[arg(short = 'n', long = "np", value_name = "N", value_parser = values::count, allow_negative_numbers = true)]
    pub ranks: Option<u32>,
    #[command(flatten)]
    pub hosts: Hosts,
    /// Set a variable, or insist on the caller's value of it
    #[arg(short = 'x', value_name = "NAME[=VALUE]")]
    pub variables: Vec<OsString>,
    /// Run in this directory [default: the current one]
    #[arg(long, value_name = "DIR")]
    pub wdir: Option<PathBuf>,
    /// The program and its arguments, up to a lone `:`; after `--`, up to the end
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub words: Vec<OsString>,
}

#[derive(Debug, Args)]
pub struct Hosts {
    /// Hosts and their slots, such as node[01-16]:4,gpu1,ada@bigmem [default: the allocation, or this host]
    #[arg(short = 'H', long, value_name = "LIST")]
    pub hosts: Vec<String>,
    /// Read hosts from a file of Open MPI, Hydra, PBS, LSF, Grid Engine or DeepSpeed
    #[arg(long, value_name = "FILE", conflicts_with = "hosts")]
    pub hostfile: Option<PathBuf>,
}

#[derive(Debug, Args)]
#[command(args_override_self = true)]
pub struct Run {
    #[command(flatten)]
    pub first: Program,
    /// Call the job this, in place of its program's name
    #[arg(long, value_name = "JOB")]
    pub name: Option<String>,
    /// Run PROGRAM once, as a job script; rankrun, mpirun, mpiexec and torchrun in it are steps on the hosts
    #[arg(long, conflicts_with_all = NOT_FOR_SCRIPTS)]
    pub script: bool,
    /// Send the program to the hosts
    #[arg(long)]
    pub ship: bool,
    /// When a rank fails, tell the others and let them go on
    #[arg(long)]
    pub keep_going: bool,
    /// Leave the MPI library's start-up settings alone
    #[arg(long)]
    pub no_tune: bool,
    /// Print the placement, and start nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Print it as JSON
    #[arg(long, requires = "dry_run")]
    pub json: bool,
    /// Show the CPUs for hosts whose /sys/devices/system is like this copy, and not like this host's
    #[arg(long, value_name = "DIR", requires = "dry_run")]
    pub topology: Option<PathBuf>,
    #[command(flatten)]
    pub placement: Placement,
    #[command(flatten)]
    pub streams: Streams,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub monitoring: Monitoring,
    #[command(flatten)]
    pub checkpoints: Checkpoints,
    #[command(flatten)]
    pub schedule: Schedule,
    #[command(flatten)]
    pub links: Links,
    #[command(flatten)]
    pub joining: Joining,
    /// The programs after the first.
    #[arg(skip)]
    pub others: Vec<Program>,
}

#[derive(Debug, Args)]
#[command(args_override_self = true, after_help = format!("An option that is left out stays as the job had it, but for --overwrite, --events and --summary.\n{TIMES}"))]
#[command(mut_arg("hosts", |hosts| hosts.help("Go on here, such as node[01-16] [default: the allocation, or where it ran]")))]
pub struct Restart {
    /// The job's checkpoint directory, or one snapshot in it
    #[arg(value_name = "DIR", id = "checkpoint_dir", value_parser = values::checkpoint_dir())]
    pub directory: PathBuf,
    /// Use this snapshot and no other
    #[arg(long, value_name = "N")]
    pub seq: Option<u64>,
    /// Go on with this many ranks, in a job that saves itself [default: as many as it had]
    #[arg(short = 'n', long = "np", value_name = "N", value_parser = values::count)]
    pub ranks: Option<u32>,
    /// Restart although the job ran to its end, its script was edited, its files cannot be taken back, or its program has not allowed -n
    #[arg(long)]
    pub force: bool,
    /// Check the snapshot and the hosts, list the files that would be taken back, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Print that as JSON
    #[arg(long, requires = "dry_run")]
    pub json: bool,
    #[command(flatten)]
    pub hosts: Hosts,
    /// End the job after this long, with status 124
    #[arg(long, value_name = "T|none", value_parser = values::limit)]
    pub timeout: Option<values::Limit>,
    #[command(flatten)]
    pub monitoring: Monitoring,
    #[command(flatten)]
    pub schedule: Schedule,
    #[command(flatten)]
    pub links: Links,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Checkpoints and recovery")]
pub struct Checkpoints {
    /// Make the job checkpointable, with its snapshots here or at s3://BUCKET/PREFIX; SIGTERM then saves and stops it
    #[arg(long, value_name = "DIR", value_parser = values::checkpoint_dir())]
    pub checkpoint_dir: Option<PathBuf>,
    /// Memory images taken from outside, or files that the program writes [default: image]
    #[arg(long, value_name = "MODE", value_parser = ["image", "app"], requires = "checkpoint_dir")]
    pub checkpoint_mode: Option<String>,
    /// Go on from the newest good snapshot in DIR, or start afresh if there is none
    #[arg(long, requires = "checkpoint_dir")]
    pub resume: bool,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Checkpoints and recovery")]
pub struct Schedule {
    /// Take a snapshot after each such time of running, or so often that it costs such a share of the time, as in 2%
    #[arg(long, value_name = "T|N%", value_parser = values::period, requires = "checkpoint_dir")]
    pub checkpoint_every: Option<proto::Period>,
    /// Take a snapshot when rankrun gets this signal
    #[arg(long, value_name = "SIG", value_parser = values::spare_signal, requires = "checkpoint_dir")]
    pub checkpoint_signal: Option<i32>,
    /// Under Slurm, save and stop this long before the time limit [default: a tenth of it, from 20s to 10m]
    #[arg(long, value_name = "T", value_parser = values::positive_duration, requires = "checkpoint_dir")]
    pub checkpoint_margin: Option<Duration>,
    /// How long ranks may take to reach a safe point, and again to run their hooks [default: 60s, and 10m for on_save]
    #[arg(long, value_name = "T", value_parser = values::positive_duration, requires = "checkpoint_dir")]
    pub checkpoint_timeout: Option<Duration>,
    /// Compress snapshots with LZ4
    #[arg(long, requires = "checkpoint_dir")]
    pub checkpoint_compress: bool,
    /// How many snapshots stay [default: 2]
    #[arg(long, value_name = "N", value_parser = values::count, requires = "checkpoint_dir")]
    pub keep: Option<u32>,
    /// Let this file or directory keep what the job did to it when the job goes back; may be repeated
    #[arg(long, value_name = "PATH", value_parser = values::real_path(), requires = "checkpoint_dir")]
    pub no_rollback: Vec<PathBuf>,
    /// Take files back although others have changed them too; what they hold is kept in DIR/cut-off
    #[arg(long, requires = "checkpoint_dir")]
    pub overwrite: bool,
    /// After a lost rank or host, go back to the newest snapshot or the start, up to N times [default: 0]
    #[arg(long, value_name = "N")]
    pub max_restarts: Option<u32>,
    /// Hosts that take the place of lost ones, under --max-restarts, or of those that `migrate` leaves
    #[arg(long, value_name = "LIST", value_parser = values::hosts)]
    pub spare: Option<HostList>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Placement")]
pub struct Placement {
    /// Ranks per host
    #[arg(long, value_name = "N", value_parser = values::count)]
    pub ppn: Option<u32>,
    /// Where the next rank goes
    #[arg(long, value_name = "slot|node|socket|numa", default_value = "slot", value_parser = values::plain::<MapBy>)]
    pub map_by: MapBy,
    /// What a rank is confined to
    #[arg(long, value_name = "none|core|socket|numa", default_value = "none", value_parser = values::plain::<BindTo>)]
    pub bind_to: BindTo,
    /// Bind each rank to this many cores
    #[arg(long, value_name = "N", value_parser = values::count)]
    pub cpus_per_rank: Option<u32>,
    /// Take the host and the cores of each rank from a file with lines such as `rank 0=node1 slot=0-1`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["ppn", "map_by", "bind_to", "cpus_per_rank", "join"])]
    pub rankfile: Option<PathBuf>,
    /// Show each rank this many GPUs of its own
    #[arg(long, value_name = "N", value_parser = values::count)]
    pub gpus_per_rank: Option<u32>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Joining, where every host starts its own rankrun")]
#[command(group = clap::ArgGroup::new("secret").args(["secret_file", "insecure"]).requires("join"))]
pub struct Joining {
    /// Meet the other hosts at tcp://HOST:PORT, in the shared directory file:///DIR, or through redis://HOST
    #[arg(long, value_name = "URL", value_parser = values::Place, requires = "nodes", conflicts_with_all = ["hosts", "hostfile", "ship", "spare"])]
    pub join: Option<launcher::Place>,
    /// How many hosts join; --ppn gives this one's ranks, or -n those of all
    #[arg(long, value_name = "N|MIN:MAX", value_parser = values::nodes, requires = "join")]
    pub nodes: Option<RangeInclusive<u32>>,
    /// This host's place among them, from 0 [default: by name]
    #[arg(long, value_name = "I", requires = "join")]
    pub node_rank: Option<u32>,
    #[command(flatten)]
    pub admission: Admission,
}

// Which hosts may join. `torchrun` has these options too.
#[derive(Debug, Args)]
pub struct Admission {
    /// Holds the secret that the hosts share [default: RANKRUN_SECRET_FILE, the value of RANKRUN_SECRET, or ~/.config/rankrun/secret, which is made on first use]
    #[arg(long, value_name = "FILE")]
    pub secret_file: Option<PathBuf>,
    /// Use no secret, so that whoever reaches the port can join; give it on every host
    #[arg(long, conflicts_with = "secret_file")]
    pub insecure: bool,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Streams")]
pub struct Streams {
    /// Start each line with [RANK]
    #[arg(long)]
    pub label: bool,
    /// Write to DIR/rank-N.stdout and DIR/rank-N.stderr instead
    #[arg(long, value_name = "DIR")]
    pub output: Option<PathBuf>,
    /// Who reads stdin
    #[arg(long, value_name = "RANK|all|none", default_value = "0", value_parser = values::readers)]
    pub stdin: Readers,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Time limits")]
pub struct Limits {
    /// End the job after this long, with status 124
    #[arg(long, value_name = "T", value_parser = values::positive_duration)]
    pub timeout: Option<Duration>,
    /// Time from SIGTERM to SIGKILL
    #[arg(long, value_name = "T", default_value = "5s", value_parser = values::duration)]
    pub grace: Duration,
}

#[derive(Debug, Default, Args)]
#[command(next_help_heading = "Watching the job")]
pub struct Monitoring {
    /// After this long without progress, name the ranks to blame, and recover or end with status 124
    #[arg(long, value_name = "T|none", value_parser = values::hang_timeout)]
    pub hang_timeout: Option<values::Limit>,
    /// Append what happens to the job to this file, as lines of JSON
    #[arg(long, value_name = "FILE")]
    pub events: Option<PathBuf>,
    /// Say at the end where the time went, and what the ranks used
    #[arg(long)]
    pub summary: bool,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Reaching the hosts")]
pub struct Links {
    /// The remote shell, with its options [default: ssh; in a Slurm allocation, srun]
    #[arg(long, value_name = "COMMAND", value_parser = values::command)]
    pub ssh: Option<values::Words>,
    /// Use only this network
    #[arg(long, value_name = "CIDR|IFACE", value_parser = values::network)]
    pub network: Option<Network>,
    /// The libfabric provider for MPI in a job with memory images [default: auto: verbs if all hosts have RDMA]
    #[arg(long, value_name = "auto|off|PROVIDER", value_parser = values::fabric)]
    pub fabric: Option<proto::Fabric>,
    /// Listen only on these ports
    #[arg(long, value_name = "LOW-HIGH", value_parser = values::ports)]
    pub ports: Option<RangeInclusive<u16>>,
    /// How long hosts may take to come up [default: 60s; 10s for one that refuses ssh]
    #[arg(long, value_name = "T", value_parser = values::positive_duration)]
    pub start_timeout: Option<Duration>,
    /// The silence after which a host counts as lost [default: 60s]
    #[arg(long, value_name = "T", value_parser = values::host_timeout)]
    pub host_timeout: Option<Duration>,
    /// How ranks' start-up data travels [default: auto]
    #[arg(long, value_name = "auto|tree|ring|bruck", value_parser = values::fence)]
    pub fence: Option<FenceAlgorithm>,
    /// The most daemons that one daemon starts and watches [default: 32]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1024))]
    pub fanout: Option<u32>,
    /// Explain each step, with its time
    #[arg(short, long)]
    pub verbose: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Shell {
    Bash,
    Fish,
    Zsh,
}
