//! The one description of a job that every command line is parsed into, and the plan made from it.

use std::ffi::OsString;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use plan::{Host, HostList, HostTable, MapBy, Placement, ProgramRequest, Request};
use rustix::fs::Mode;
use serde::{Deserialize, Serialize};
use snapshot::path::{As, Raw};
use wire::{Elastic, Readers, Settings, Spec, Starter, Variables};

use crate::environment::{self, Site};
use crate::failure::Failure;
use crate::relocation::relocate;

/// The longest name of a job, in bytes. It has to fit the address of the job's control socket.
const MAX_NAME: usize = 56;

/// A job as the user asked for it.
#[derive(Clone, Debug, Default)]
pub struct Job {
    /// What to call it; by default, after its first program.
    pub name: Option<String>,
    /// Where to run it; by default, on the batch system's allocation, or else here.
    pub hosts: Option<HostList>,
    /// Ranks per host.
    pub ppn: Option<u32>,
    /// Whether ranks beyond the slots go round the hosts again, as under Hydra.
    pub cycles: bool,
    /// What ranks are told if they are started as `torchrun` would.
    pub elastic: Option<Elastic>,
    /// What to run.
    pub programs: Vec<Program>,
    /// What the daemons act on.
    pub settings: Settings,
    /// How the launcher shows it.
    pub presentation: Presentation,
    /// How it outlives its hosts.
    pub survival: Survival,
}

/// One of a job's programs.
#[derive(Clone, Debug)]
pub struct Program {
    /// Its name or path.
    pub path: OsString,
    /// Its arguments.
    pub arguments: Vec<OsString>,
    /// Variables that win over all others.
    pub environment: Variables,
    /// Where it runs; by default, in the caller's directory.
    pub directory: Option<PathBuf>,
    /// How many ranks run it, and on which hosts.
    pub placement: ProgramRequest,
}

/// How the launcher shows a job and bounds it in time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Presentation {
    /// What each line starts with. `%r` stands for its rank, `%h` for its host and `%s` for `stdout` or `stderr`.
    pub label: Option<String>,
    /// What goes where, in place of `label` and `output`, for a job that was started as `torchrun` would.
    pub logs: Option<Logs>,
    /// A directory that takes the output, in a file for each rank and stream.
    #[serde(with = "wire::path::optional")]
    pub output: Option<PathBuf>,
    /// How long the whole job may take.
    pub timeout: Option<Duration>,
    /// From SIGTERM to SIGKILL.
    pub grace: Duration,
}

/// Where `torchrun` sends each worker's stdout and stderr.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Logs {
    /// Starts the label of a line that goes both ways.
    pub role: String,
    /// By local rank, the streams that go to a file alone: 1 for stdout, 2 for stderr, 3 for both.
    pub redirects: Vec<u8>,
    /// Likewise, those that go to a file and are shown too.
    pub tee: Vec<u8>,
    /// The only local ranks whose output is shown, if not all.
    pub shown: Option<Vec<u32>>,
}

/// When a job is saved, and what happens when it fails.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Survival {
    /// Where its snapshots go. Without this it has none.
    #[serde(with = "wire::path::optional")]
    pub directory: Option<PathBuf>,
    /// Whether it goes on from the newest one there.
    pub resume: bool,
    /// Whether the user has asked for snapshots that the program writes. A job that is resumed stays as it was.
    #[serde(skip)]
    pub is_by_program: bool,
    /// How long ranks may take to reach a safe point, and then to run their hooks, if the user said.
    #[serde(default)]
    pub patience: Option<Duration>,
    /// The running time between snapshots.
    pub every: Option<Duration>,
    /// A signal that takes one.
    pub signal: Option<i32>,
    /// How long before the end of a Slurm allocation the job is saved and stopped, if the user said.
    pub margin: Option<Duration>,
    /// How many stay.
    pub keep: usize,
    /// Whether they are compressed.
    pub compress: bool,
    /// How often the job goes back to its newest one, or its start, by itself.
    pub max_restarts: u32,
    /// Machines that take the place of lost ones.
    pub spares: Vec<Host>,
    /// Files and directories that keep what the job did to them, by their real paths.
    #[serde(default, with = "As::<Vec<Raw>>")]
    pub no_rollback: Vec<PathBuf>,
    /// Whether files go back although others have changed them too. Holds for one launcher.
    #[serde(skip)]
    pub overwrites: bool,
    /// The scripts that the job began with.
    #[serde(default)]
    pub scripts: Vec<crate::launcher::Script>,
}

/// A job with every rank placed. Part of the snapshot format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// What the daemons are told.
    pub spec: Spec,
    /// How the launcher shows the job.
    pub presentation: Presentation,
    /// How the job outlives its hosts.
    pub survival: Survival,
}

impl Job {
    /// Places the job, and takes down what its ranks inherit from the caller. Starts nothing.
    pub fn plan(self) -> Result<Plan, Failure> {
        let Self { name, hosts, ppn, cycles, elastic, programs, settings, mut presentation, survival } = self;
        presentation.output = presentation
            .output
            .map(|output| Ok::<_, Failure>(current_directory()?.join(output)))
            .transpose()?;

        let mut requests: Vec<_> = programs.iter().map(|program| program.placement.clone()).collect();
        if requests.is_empty() {
            requests.push(ProgramRequest::default());
        }
        let hosts = hosts
            .map_or_else(crate::allocation, |hosts| Ok(Some(hosts)))?
            .unwrap_or_else(|| HostList::single(&this_host()));
        let map_by = if cycles { MapBy::Cycle } else { settings.binding.map_by };
        let placement = Placement::new(&Request { hosts, programs: requests, ppn, map_by })?;
        if let Readers::One(rank) = settings.readers
            && rank.0 >= placement.size()
        {
            let last = placement.size() - 1;
            return Err(Failure::usage(format!(
                "--stdin names rank {rank}, but the job's last rank is {last}"
            )));
        }

        let shown = presentation.output.is_none() && presentation.logs.is_none();
        let mut spec = Spec {
            id: crate::random_name::<4>().map_err(Failure::cannot("name the job"))?,
            name: name_of(name, programs.first())?,
            placement,
            machines: HostTable::default(),
            is_restored: false,
            is_savable: survival.directory.is_some(),
            saves_itself: survival.is_by_program,
            lives: 0,
            restarts: 0,
            starter: Starter::Ssh,
            is_in_slurm: false,
            elastic,
            home: None,
            aliases: Vec::new(),
            head: String::new(),
            programs: programs
                .into_iter()
                .map(|program| program.settle(settings.ship))
                .collect::<Result<_, _>>()?,
            environment: environment::of_caller(),
            umask: umask(),
            terminals: [sys::terminal::size(io::stdout()), sys::terminal::size(io::stderr())]
                .map(|size| size.filter(|_| shown)),
            build: None,
            settings,
        };
        relocate(&mut spec, Vec::new())?;
        Ok(Plan { spec, presentation, survival })
    }
}

impl Program {
    fn settle(self, is_shipped: bool) -> Result<wire::Program, Failure> {
        let directory = match self.directory {
            Some(directory) if directory.is_absolute() => directory,
            Some(directory) => current_directory()?.join(directory),
            None => current_directory()?,
        };
        // With --wdir, a program that is shipped may still be named from where the caller is.
        let is_here =
            |path: &Path| path.components().count() > 1 && path.is_file() && !directory.join(path).exists();
        let path = if is_shipped && is_here(self.path.as_ref()) {
            current_directory()?.join(self.path).into()
        } else {
            self.path
        };
        Ok(wire::Program { path, arguments: self.arguments, environment: self.environment, directory })
    }
}

impl Plan {
    /// The start-up settings that the first program would get on a host like this one.
    pub fn tuning(&self) -> Vec<(String, String)> {
        let Some(program) = self.spec.programs.first().filter(|_| self.spec.settings.tune) else {
            return Vec::new();
        };
        let variables = environment::inherited(&self.spec, program);
        let path = environment::locate(program, &variables, false).ok();
        Site::read(&variables, path.as_deref(), environment::has_accelerated_hardware()).tuning()
    }
}

/// This machine's name.
pub fn this_host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn name_of(given: Option<String>, first: Option<&Program>) -> Result<String, Failure> {
    match given {
        Some(name) if name.is_empty() || name.len() > MAX_NAME || name.contains(char::is_control) => {
            Err(Failure::usage(format!("--name takes 1 to {MAX_NAME} bytes, and no control characters")))
        }
        Some(name) => Ok(name),
        None => Ok(default_name(first.map_or(Path::new(""), |program| program.path.as_ref()))),
    }
}

/// What a job is called after this program or script.
pub fn default_name(program: &Path) -> String {
    let mut name =
        program.file_name().unwrap_or("job".as_ref()).to_string_lossy().replace(char::is_control, "?");
    while name.len() > MAX_NAME {
        name.pop();
    }
    name
}

/// By the shell's name for it where that is right: an automounter's link is valid on all hosts, and its
/// target may not be.
fn current_directory() -> Result<PathBuf, Failure> {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    match std::env::var_os("PWD").map(PathBuf::from) {
        Some(named)
            if named.is_absolute()
                && identity(&named).is_some_and(|it| Some(it) == identity(".".as_ref())) =>
        {
            Ok(named)
        }
        _ => std::env::current_dir().map_err(Failure::cannot("find the current directory")),
    }
}

fn umask() -> u32 {
    let mask = rustix::process::umask(Mode::empty());
    rustix::process::umask(mask);
    mask.bits()
}
