//! The one description of a job that every command line is parsed into, and the plan made from it.

use std::ffi::OsString;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use plan::{Host, HostId, HostList, Placement, ProgramRequest, Request};
use rustix::fs::Mode;
use wire::{Build, Network, Readers, Settings, Spec, Variables};

use crate::environment::{self, Site};
use crate::failure::Failure;

/// The longest name of a job, in bytes. It has to fit the address of the job's control socket.
const MAX_NAME: usize = 56;

/// A job as the user asked for it.
#[derive(Clone, Debug)]
pub struct Job {
    /// What to call it; by default, after its first program.
    pub name: Option<String>,
    /// Where to run it; by default, here.
    pub hosts: Option<HostList>,
    /// Ranks per host.
    pub ppn: Option<u32>,
    /// What to run.
    pub programs: Vec<Program>,
    /// What the daemons act on.
    pub settings: Settings,
    /// What the launcher acts on.
    pub presentation: Presentation,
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
#[derive(Clone, Debug, Default)]
pub struct Presentation {
    /// Whether each line starts with its rank.
    pub label: bool,
    /// A directory that takes the output, in a file for each rank and stream.
    pub output: Option<PathBuf>,
    /// How long the whole job may take.
    pub timeout: Option<Duration>,
    /// From SIGTERM to SIGKILL.
    pub grace: Duration,
}

/// A job with every rank placed.
#[derive(Clone, Debug)]
pub struct Plan {
    /// What the daemons are told.
    pub spec: Spec,
    pub(crate) presentation: Presentation,
}

impl Job {
    /// Places the job, and takes down what its ranks inherit from the caller. Starts nothing.
    pub fn plan(self) -> Result<Plan, Failure> {
        let Self { name, hosts, ppn, programs, mut settings, presentation } = self;
        let head = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let mut requests: Vec<_> = programs.iter().map(|program| program.placement.clone()).collect();
        if requests.is_empty() {
            requests.push(ProgramRequest::default());
        }
        let hosts = hosts.unwrap_or_else(|| HostList::single(&head));
        let placement =
            Placement::new(&Request { hosts, programs: requests, ppn, map_by: settings.binding.map_by })?;
        if let Readers::One(rank) = settings.readers
            && rank.0 >= placement.size()
        {
            let last = placement.size() - 1;
            return Err(Failure::usage(format!(
                "--stdin names rank {rank}, but the job's last rank is {last}"
            )));
        }

        let mut aliases = local_hosts(placement.hosts(), &head);
        let all_here = aliases.len() == placement.hosts().len();
        if all_here && aliases.len() > 1 {
            let loopback = ipnet::IpNet::from(IpAddr::from(Ipv4Addr::LOCALHOST));
            settings.network.get_or_insert(Network::Subnet(loopback));
        }
        let home = (!aliases.is_empty()).then(|| aliases.remove(0));
        let build = (home.is_none() || placement.hosts().len() > 1).then(this_build).transpose()?;
        let shown = presentation.output.is_none();
        let spec = Spec {
            id: crate::hex(&crate::random::<4>().map_err(Failure::cannot("name the job"))?),
            name: name_of(name, programs.first())?,
            placement,
            home,
            aliases,
            head,
            programs: programs.into_iter().map(Program::settle).collect::<Result<_, _>>()?,
            environment: environment::to_forward(std::env::vars_os().collect()),
            umask: umask(),
            terminals: [sys::terminal::size(io::stdout()), sys::terminal::size(io::stderr())]
                .map(|size| size.filter(|_| shown)),
            build,
            settings,
        };
        Ok(Plan { spec, presentation })
    }
}

impl Program {
    fn settle(self) -> Result<wire::Program, Failure> {
        let directory = match self.directory {
            Some(directory) if directory.is_absolute() => directory,
            Some(directory) => current_directory()?.join(directory),
            None => current_directory()?,
        };
        Ok(wire::Program {
            path: self.path,
            arguments: self.arguments,
            environment: self.environment,
            directory,
        })
    }
}

impl Plan {
    /// The start-up settings that the first program would get on a host like this one.
    pub fn tuning(&self) -> Vec<(String, String)> {
        let Some(program) = self.spec.programs.first().filter(|_| self.spec.settings.tune) else {
            return Vec::new();
        };
        let variables = environment::inherited(&self.spec, program);
        let path = crate::keeper::locate(program, &variables).ok();
        Site::read(&variables, path.as_deref(), environment::has_accelerated_hardware()).tuning()
    }
}

/// The hosts that are this one.
fn local_hosts(hosts: &[Host], head: &str) -> Vec<HostId> {
    let addresses = std::cell::LazyCell::new(|| sys::interface::addresses().unwrap_or_default());
    let is_local = |host: &Host| match host.name.parse::<IpAddr>() {
        _ if host.user.is_some() => false,
        Ok(ip) => ip.is_loopback() || addresses.iter().any(|address| address.ip == ip),
        Err(_) => {
            let short = head.split('.').next().unwrap_or(head);
            ["localhost", head, short].iter().any(|name| host.name.eq_ignore_ascii_case(name))
        }
    };
    (0..).map(HostId).zip(hosts).filter(|(_, host)| is_local(host)).map(|(id, _)| id).collect()
}

fn this_build() -> Result<Build, Failure> {
    let find = || Ok::<_, io::Error>(Build { id: crate::build_id()?, path: std::env::current_exe()? });
    find().map_err(Failure::cannot("read rankrun's own executable"))
}

fn name_of(given: Option<String>, first: Option<&Program>) -> Result<String, Failure> {
    match given {
        Some(name) if name.is_empty() || name.len() > MAX_NAME || name.contains(char::is_control) => {
            Err(Failure::usage(format!("--name takes 1 to {MAX_NAME} bytes, and no control characters")))
        }
        Some(name) => Ok(name),
        None => {
            let file =
                first.and_then(|program| Path::new(&program.path).file_name()).unwrap_or("job".as_ref());
            let mut name = file.to_string_lossy().replace(char::is_control, "?");
            while name.len() > MAX_NAME {
                name.pop();
            }
            Ok(name)
        }
    }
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
