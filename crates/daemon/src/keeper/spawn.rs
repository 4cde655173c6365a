//! Starts one rank.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use environment::{Environment, Site};
use plan::{CpuSet, Rank};
use proto::text::reason;
use proto::{Error, Go, Kind, Spec};
use rustix::process::{Pid, Rlimit};
use sys::process::Setup;
use sys::seccomp::Enrolment;

use super::script;

/// Where a rank finds its PMI socket: above the numbers that scripts use, below those that bash takes.
pub(crate) const PMI_FD: RawFd = 50;

/// The daemon's ends of what a rank holds.
pub(crate) struct RankStreams {
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    pub pmi: OwnedFd,
    pub stdin: Option<OwnedFd>,
}

impl From<RankStreams> for Vec<OwnedFd> {
    fn from(ends: RankStreams) -> Self {
        [ends.stdout, ends.stderr, ends.pmi].into_iter().chain(ends.stdin).collect()
    }
}

impl RankStreams {
    pub fn from_descriptors(descriptors: Vec<OwnedFd>) -> Option<Self> {
        let mut each = descriptors.into_iter();
        Some(Self { stdout: each.next()?, stderr: each.next()?, pmi: each.next()?, stdin: each.next() })
    }
}

/// A program as it runs on this host.
pub(super) struct Prepared {
    pub path: PathBuf,
    /// Whether the launcher is to fill that file.
    pub shipped: bool,
    pub variables: Environment,
}

pub(super) struct Spawner {
    pub spec: Rc<Spec>,
    file_limit: Rlimit,
    accelerated: bool,
    /// Ranks from here on were spawned by others, and get no stdin.
    first_spawned: u32,
    /// With the interface that reaches the other hosts, and the directory for shared memory if it has to be private.
    go: Option<(Go, Option<String>, Option<PathBuf>)>,
    /// Those that have ranks here, by their index in the job.
    pub programs: BTreeMap<usize, Prepared>,
    /// By local rank, where ranks are bound.
    pub cpus: Vec<CpuSet>,
    /// A variable and its value by local rank, where GPUs are shared out.
    pub gpus: Option<(&'static str, Vec<String>)>,
    pub supervisor: Option<Arc<Enrolment>>,
    /// Rank 0's stdin, until the last of the ranks that share it has started.
    shared_stdin: Cell<Option<OwnedFd>>,
    /// The directory of the libfabric layer, if ranks get that.
    pub layer: Option<PathBuf>,
    /// Where the steps meet, if the job is a script.
    pub pool: Option<pool::Directory>,
}

impl Spawner {
    pub fn new(spec: Rc<Spec>, file_limit: Rlimit, accelerated: bool) -> Self {
        Self {
            file_limit,
            accelerated,
            go: None,
            first_spawned: spec.job.placement.size(),
            spec,
            programs: BTreeMap::new(),
            cpus: Vec::new(),
            gpus: None,
            supervisor: None,
            shared_stdin: Cell::new(None),
            layer: None,
            pool: None,
        }
    }

    /// Appends a piece to a program that is being shipped.
    pub fn receive(&self, program: usize, piece: &[u8]) -> Result<(), Error> {
        let Some(Prepared { path, shipped: true, .. }) = self.programs.get(&program) else { return Ok(()) };
        let append = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            File::options().create(true).append(true).mode(0o700).open(path)?.write_all(piece)
        };
        append().map_err(|error| {
            Error::failed(
                "cannot store the shipped program",
                reason(&error),
                "set TMPDIR to a directory with room",
            )
        })
    }

    /// Completes each program's environment, now that the network is known. `segments` is a directory for shared
    /// memory, where other daemons of the job run on this machine too.
    pub fn begin(&mut self, go: Go, interface: Option<String>, segments: Option<PathBuf>) {
        self.go = Some((go, interface, segments));
        self.add_defaults(0);
        rustix::process::umask(rustix::fs::Mode::from_bits_truncate(self.spec.job.umask));
    }

    /// Completes the environments of the programs from `first` on.
    pub fn add_defaults(&mut self, first: usize) {
        let Some((go, interface, segments)) = &self.go else { return };
        for (_, Prepared { path, variables, .. }) in self.programs.range_mut(first..) {
            let site = Site::read(variables, Some(path), self.accelerated);
            let mut defaults = if self.spec.settings.tune { site.tuning() } else { Vec::new() };
            defaults.extend(site.job_keys(&self.spec.job.id));
            defaults.extend(interface.iter().flat_map(|interface| site.steering(interface, go.steer)));
            defaults.extend(segments.iter().flat_map(|directory| site.private_segments(directory)));
            defaults.extend(site.fault_tolerance().filter(|_| self.spec.settings.keep_going));
            if self.spec.takes_images() || script::is_in_saved_script() {
                defaults.extend(site.savable(environment::has_rdma(), self.layer.as_deref(), path));
                let is_alone = self.spec.job.placement.hosts().len() == 1;
                defaults.extend(site.without_tcp_rendezvous().filter(|_| is_alone));
            }
            environment::add_defaults(variables, defaults);
        }
    }

    pub fn spawn(&self, rank: Rank, wire_up: Vec<(String, String)>) -> Result<(Pid, RankStreams), Error> {
        let index = self.spec.job.placement.program_of(rank);
        let program = &self.spec.job.programs[index];
        self.try_spawn(rank, index, wire_up).map_err(|error| {
            let error = environment::cannot_start(program, &error);
            if error.kind() != Kind::NotFound {
                return error;
            }
            // The file itself was there a moment ago.
            match self.programs.get(&index).and_then(|prepared| environment::interpreter(&prepared.path)) {
                Some(line) if line.ends_with('\r') => {
                    error.help("it has Windows line ends; remove them with `sed -i 's/\\r$//' FILE`")
                }
                Some(line) => error.help(format!("its interpreter, {line}, is missing")),
                None => error.help("the loader that its ELF header names is missing"),
            }
        })
    }

    /// Binds a restored rank and all its threads and children, if ranks are bound.
    pub fn bind(&self, rank: Rank, pid: Pid) {
        if let Some(cpus) = self.cpus.get(self.spec.job.placement.local_rank(rank) as usize) {
            let cpus: Vec<_> = cpus.iter().collect();
            sys::family::descendants(pid)
                .into_iter()
                .chain([pid])
                .for_each(|pid| sys::process::bind(pid, &cpus));
        }
    }

    fn try_spawn(
        &self,
        rank: Rank,
        index: usize,
        mut wire_up: Vec<(String, String)>,
    ) -> io::Result<(Pid, RankStreams)> {
        let (spec, program) = (&*self.spec, &self.spec.job.programs[index]);
        let (Some((go, ..)), Some(prepared)) = (&self.go, self.programs.get(&index)) else {
            return Err(io::Error::other("this host was not prepared for it"));
        };
        let local = spec.job.placement.local_rank(rank) as usize;
        let mut identity = environment::identity(spec, go, rank, &prepared.variables);
        if spec.job.is_script && rank == Rank(0) {
            // What the script runs by itself is no rank of this job.
            identity.retain(|(name, _)| *name == "RANKRUN_JOB");
            wire_up.clear();
        }
        let name = prepared.path.file_stem().and_then(OsStr::to_str);
        if matches!(name, Some("mpirun" | "mpiexec" | "orterun")) {
            // Open MPI 4's launcher would take it for a recursive call.
            wire_up.retain(|(name, _)| name != "OMPI_UNIVERSE_SIZE");
        }
        let for_steps =
            self.pool.as_ref().map(|it| script::variables(it, rank, &prepared.path, &prepared.variables));
        let elastic = spec
            .job
            .elastic
            .as_ref()
            .map(|elastic| environment::elastic(spec, elastic, rank))
            .unwrap_or_default();
        let gpus = self.gpus.iter().filter_map(|(name, shares)| Some((name, shares.get(local)?)));
        // A later one wins.
        let mut variables =
            BTreeMap::from_iter(prepared.variables.iter().map(|(name, value)| pair(name, value)));
        variables.extend(identity.iter().map(|(name, value)| pair(name, value)));
        variables.extend(elastic.iter().map(|(name, value)| pair(name, value)));
        variables.extend(wire_up.iter().map(|(name, value)| pair(name, value)));
        // As prepared, since turning RDMA off may have replaced one of them.
        variables.extend(
            program
                .environment
                .iter()
                .map(|(name, value)| pair(name, prepared.variables.get(name).unwrap_or(value))),
        );
        variables.extend(gpus.map(|(name, value)| pair(name, value)));
        variables.extend(for_steps.iter().flatten().map(|(name, value)| pair(name, value)));
        let expanded = spec
            .job
            .elastic
            .as_ref()
            .map(|_| Vec::from_iter(program.arguments.iter().map(|it| environment::expand(it, local))));

        let ((stdout, its_stdout), (stderr, its_stderr)) =
            (outlet(spec.job.terminals[0])?, outlet(spec.job.terminals[1])?);
        let its_stderr = if spec.settings.merges_output { its_stdout.try_clone()? } else { its_stderr };
        let (its_stdin, stdin) = (spec.settings.readers.includes(rank) && rank.0 < self.first_spawned)
            .then(io::pipe)
            .transpose()?
            .unzip();
        let its_stdin = its_stdin.map(OwnedFd::from).or_else(|| self.shared_stdin.take());
        let is_last =
            local + 1 == spec.job.placement.ranks_on(spec.job.placement.host_of(rank)).len() as usize;
        if let Some(pipe) = its_stdin.as_ref().filter(|_| spec.shares_stdin() && !is_last) {
            self.shared_stdin.set(Some(pipe.try_clone()?));
        }
        let its_stdin = its_stdin.map_or_else(|| File::open("/dev/null").map(OwnedFd::from), Ok)?;
        let (pmi, its_pmi) = UnixStream::pair()?;
        let process = sys::spawn::Program {
            path: &prepared.path,
            arguments: [&program.path]
                .into_iter()
                .chain(expanded.as_ref().unwrap_or(&program.arguments))
                .map(AsRef::as_ref)
                .collect(),
            variables: variables.into_iter().collect(),
            directory: &program.directory,
            streams: [its_stdin.as_fd(), its_stdout.as_fd(), its_stderr.as_fd()],
            setup: Setup {
                die_with_parent: true,
                file_limit: Some(self.file_limit),
                cpus: self.cpus.get(local).map(|cpus| cpus.iter().collect()).unwrap_or_default(),
                descriptor: Some((its_pmi.into(), PMI_FD)),
                supervisor: self.supervisor.clone(),
                ..Setup::default()
            },
        };
        let pid = process.spawn()?;
        Ok((pid, RankStreams { stdout, stderr, pmi: pmi.into(), stdin: stdin.map(Into::into) }))
    }
}

fn pair<'a>(name: &'a impl AsRef<OsStr>, value: &'a impl AsRef<OsStr>) -> (&'a OsStr, &'a OsStr) {
    (name.as_ref(), value.as_ref())
}

/// The reading and writing ends of a stream: a terminal where the user's is one, while any are left.
fn outlet(terminal: Option<(u16, u16)>) -> io::Result<(OwnedFd, OwnedFd)> {
    match terminal.map(sys::terminal::open) {
        Some(Ok(ends)) => Ok(ends),
        _ => io::pipe().map(|(reading, writing)| (reading.into(), writing.into())),
    }
}
