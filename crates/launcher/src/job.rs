//! The one description of a job that every command line is parsed into, and the plan made from it.

mod script;

use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use environment::Site;
use plan::{Host, HostId, HostList, MapBy, Placement, ProgramRequest, Rank, Request};
use proto::{
    AttemptSpec, CheckpointMode, CheckpointPolicy, Elastic, Error, JobSpec, Limits, Plan, Presentation,
    Readers, Settings, Spec, Variables,
};
use rustix::fs::Mode;

use crate::locate::{locate, this_host};
use crate::step::Claim;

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
    /// Where each rank runs, if that is [settled](Self::settle) already.
    pub placement: Option<Placement>,
    /// The only variables that the ranks get from the caller, if not all.
    pub forwarded: Option<Vec<OsString>>,
    /// What ranks are told if they are started as `torchrun` would.
    pub elastic: Option<Elastic>,
    /// What to run.
    pub programs: Vec<Program>,
    /// What the daemons act on.
    pub settings: Settings,
    /// How the launcher shows it.
    pub presentation: Presentation,
    /// How long it may take.
    pub limits: Limits,
    /// When it is saved, and what happens when it fails.
    pub policy: CheckpointPolicy,
    /// How it is saved, if it has a checkpoint directory. A job that is resumed stays as it was.
    pub mode: CheckpointMode,
    /// Whether its one program is a job script, whose steps get the hosts.
    pub is_script: bool,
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

impl Job {
    /// Takes the `placement` that a rankfile or another launcher's rules give on the job's hosts. The other fields then
    /// say the same as nearly as they can, for a job that is to run elsewhere: in rankrun's own terms if it `may_move`
    /// and they fit, and otherwise by each program's hosts.
    pub fn settle(&mut self, placement: Placement, may_move: bool) -> Result<(), Error> {
        let shares = |placement: &Placement| {
            let hosts = (0..).map(HostId).zip(placement.hosts().iter());
            Vec::from_iter(hosts.map(|(id, host)| (host.name, placement.ranks_on(id))))
        };
        let sizes = (0..self.programs.len()).map(|index| Some(placement.program_ranks(index).len() as u32));
        let mut programs = Vec::from_iter(sizes.map(|ranks| ProgramRequest { ranks, hosts: None }));
        let (wanted, map_by) = (shares(&placement), self.settings.binding.map_by);
        let fits = |cycles: &bool| {
            let map_by = if *cycles { MapBy::Cycle } else { map_by };
            let request = |hosts| Request { hosts, programs: programs.clone(), ppn: self.ppn, map_by };
            let hosts = self.hosts.clone().unwrap_or_else(|| HostList::single(&this_host()));
            Placement::new(&request(hosts)).is_ok_and(|own| shares(&own) == wanted)
        };
        let cycles = [false, true].into_iter().filter(|_| may_move).find(fits);
        if cycles.is_none() {
            self.ppn = None;
            for (index, program) in programs.iter_mut().enumerate() {
                let slot = |rank| Host { slots: 1, ..placement.host(placement.host_of(Rank(rank))) };
                program.hosts = Some(HostList::of(placement.program_ranks(index).map(slot))?);
            }
        }
        self.programs.iter_mut().zip(programs).for_each(|(program, request)| program.placement = request);
        (self.cycles, self.placement) = (cycles == Some(true), Some(placement));
        Ok(())
    }

    /// Places the job, and takes down what its ranks inherit from the caller. Starts nothing.
    pub fn plan(self) -> Result<Plan, Error> {
        let (mut plan, request) = self.place()?;
        note_unused(&mut plan.spec, &request);
        locate(&mut plan.spec).map(|()| plan)
    }

    /// Likewise, on slots that no other step of the same script or allocation has. Keep them until the job has ended.
    pub fn plan_on_free_slots(self) -> Result<(Plan, Claim), Error> {
        let (mut plan, request) = self.place()?;
        note_unused(&mut plan.spec, &request);
        // A step that can never run does not wait first.
        locate(&mut plan.spec)?;
        let alone = plan.spec.job.placement.clone();
        let claim = Claim::take(&mut plan.spec, &request)?;
        if plan.spec.job.placement != alone {
            note_unused(&mut plan.spec, &request);
            locate(&mut plan.spec)?;
        }
        Ok((plan, claim))
    }

    fn place(mut self) -> Result<(Plan, Request), Error> {
        if self.is_script {
            script::lay_out(&mut self)?;
        }
        let Self {
            name,
            hosts,
            ppn,
            cycles,
            placement,
            forwarded,
            elastic,
            programs,
            settings,
            mut presentation,
            limits,
            policy,
            mode,
            is_script,
        } = self;
        presentation.output = presentation
            .output
            .map(|output| Ok::<_, Error>(current_directory()?.join(output)))
            .transpose()?;

        let mut requests: Vec<_> = programs.iter().map(|program| program.placement.clone()).collect();
        if requests.is_empty() {
            requests.push(ProgramRequest::default());
        }
        let hosts = hosts.map_or_else(crate::batch::allocation, |hosts| Ok(Some(hosts)))?;
        let has_no_list = hosts.is_none() && ppn.is_none() && requests.iter().all(|it| it.hosts.is_none());
        let hosts = hosts.unwrap_or_else(|| HostList::single(&this_host()));
        let map_by = if cycles { MapBy::Cycle } else { settings.binding.map_by };
        let request = Request { hosts, programs: requests, ppn, map_by };
        let placement = placement.map_or_else(|| Placement::new(&request), Ok)?;
        if let Readers::One(rank) = settings.readers
            && rank.0 >= placement.size()
        {
            let last = placement.size() - 1;
            return Err(Error::usage(format!(
                "--stdin names rank {rank}, but the job's last rank is {last}"
            )));
        }

        let shown = presentation.output.is_none() && presentation.logs.is_none();
        let mut inherited = environment::of_caller();
        inherited.retain(|(name, _)| forwarded.as_ref().is_none_or(|names| names.contains(name)));
        let job = JobSpec {
            id: hex::encode(crate::random::<4>()?),
            name: name_of(name, programs.first())?,
            placement,
            mode: policy.directory.as_ref().map(|_| mode),
            is_script,
            elastic,
            programs: programs
                .into_iter()
                .map(|program| program.settle(settings.ship))
                .collect::<Result<_, _>>()?,
            environment: inherited,
            umask: umask(),
            terminals: [sys::terminal::size(io::stdout()), sys::terminal::size(io::stderr())]
                .map(|size| size.filter(|_| shown)),
        };
        let spec = Spec { job, attempt: AttemptSpec { has_no_list, ..AttemptSpec::default() }, settings };
        Ok((Plan { spec, limits, policy, presentation, scripts: Vec::new() }, request))
    }
}

/// Notes the listed hosts that have no rank, for ranks that are spawned. In a job with memory images, a host that came
/// later would miss the journal of the job's files.
fn note_unused(spec: &mut Spec, request: &Request) {
    let used =
        HashSet::<_>::from_iter(spec.job.placement.hosts().iter().map(|host| host.name.to_lowercase()));
    let is_unused = |host: &&Host| !used.contains(&host.name.to_lowercase());
    let listed = request.hosts.hosts().iter().filter(|_| !spec.takes_images()).filter(is_unused);
    let unused =
        listed.map(|host| Host { slots: request.ppn.unwrap_or(host.slots), ..host.clone() }).collect();
    spec.attempt.unused = unused;
}

impl Program {
    fn settle(self, is_shipped: bool) -> Result<proto::Program, Error> {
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
        Ok(proto::Program { path, arguments: self.arguments, environment: self.environment, directory })
    }
}

/// The start-up settings that the first program would get on a host like this one.
pub fn tuning(spec: &Spec) -> Vec<(String, String)> {
    let Some(program) = spec.job.programs.first().filter(|_| spec.settings.tune) else {
        return Vec::new();
    };
    let variables = environment::inherited(spec, program);
    let path = environment::locate(program, &variables, false).ok();
    Site::read(&variables, path.as_deref(), environment::has_accelerated_hardware()).tuning()
}

fn name_of(given: Option<String>, first: Option<&Program>) -> Result<String, Error> {
    match given {
        Some(name) if name.is_empty() || name.len() > MAX_NAME || name.contains(char::is_control) => {
            Err(Error::usage(format!("--name takes 1 to {MAX_NAME} bytes, and no control characters")))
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
fn current_directory() -> Result<PathBuf, Error> {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    match std::env::var_os("PWD").map(PathBuf::from) {
        Some(named)
            if named.is_absolute()
                && identity(&named).is_some_and(|it| Some(it) == identity(".".as_ref())) =>
        {
            Ok(named)
        }
        _ => std::env::current_dir().map_err(Error::cannot("find the current directory")),
    }
}

fn umask() -> u32 {
    let mask = rustix::process::umask(Mode::empty());
    rustix::process::umask(mask);
    mask.bits()
}
