//! Rebuilds a job from its image, as children of the caller.

pub(crate) mod cradle;

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use netvirt::Aliases;
use netvirt::{JobNetwork, Resolver, ResolverInfo};
use netvirt::{Translator, reconnect};
use rustix::process::Pid;
use snapshot::PartReader;
use sys::seccomp::Enrolment;
use sys::trace::Tracee;

use self::cradle::{Brood, Cradle};
use crate::bulk::Loader;
use crate::descriptor::{Opened, RaisedLimit};
use crate::error::{During, Error, Result};
use crate::files::Files;
use crate::files::kept::{Cut, KeptFiles};
use crate::files::stored::{Recreated, shared_names};
use crate::host::View;
use crate::image::{Image, Process, State};
use crate::init::{Init, InitHandle};
use crate::memory::MappedFiles;
use crate::process::{Thread, family};
use crate::remote::Remote;
use crate::waits::Waits;
use crate::waits::timeout::Timeout;

/// A job that has been rebuilt. Dropping it before [`release`](Self::release) kills the ranks and removes
/// what was created; afterwards it does nothing. Keep it, for the next [`Frozen::stop`](crate::Frozen::stop).
#[derive(Debug)]
pub struct Restored {
    /// Each rank with its pid as the caller sees it, which is also its process group.
    pub ranks: Vec<(u32, Pid)>,
    /// The caller's new ends, under the labels that it gave at the capture. They are for it to take.
    pub ours: Vec<(u64, OwnedFd)>,
    /// Files and whole directories for the caller to remove when the job has ended.
    pub created: Vec<PathBuf>,
    /// The job's files in `/dev/shm`.
    pub shared_memory: Vec<PathBuf>,
    init: Pid,
    brood: Brood,
    /// With their processes, until they are released.
    threads: Vec<(Pid, Tracee, Option<Timeout>)>,
    pub(crate) supervisor: InitHandle,
    /// The files that were made from the image, which stay unless the restore fails.
    stored: Vec<PathBuf>,
    /// Empty once the outputs have been cut back.
    kept: KeptFiles,
}

/// Rebuilds the job in `part`, stopped, verifying its data as it is loaded. The job's files must have passed
/// [`check()`](crate::check()). None is changed, but for [`Findings::in_image`](crate::Findings::in_image).
///
/// All hosts must do this at the same time, since they first make their connections again; one gives up after
/// a minute without a sign of the others. `resolvers` are those of all hosts. `secret` is the same on
/// all, random, and new for each restart. `files` is the supervisor of the job's files, if it has one.
/// `progress` is told how many bytes are done, and of how many.
pub fn restore(
    part: &PartReader,
    resolver: Resolver,
    resolvers: &[ResolverInfo],
    secret: &[u8],
    files: Option<&Enrolment>,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<Restored> {
    let image = Image::read(part)?;
    image.check_host(part)?;
    let _limit = RaisedLimit::new();
    let (mut created, mut stored) = (Vec::new(), Vec::new());
    let (network, mut loader) = (JobNetwork::new(resolver, resolvers, secret), Loader::new(part, progress));
    match rebuild(&image, network, files, &mut loader, &mut created, &mut stored) {
        Ok(mut restored) => {
            (restored.created, restored.stored, restored.kept) = (created, stored, image.kept);
            Ok(restored)
        }
        Err(error) => {
            remove(&[created, stored].concat());
            Err(error)
        }
    }
}

impl Restored {
    /// Cuts the job's outputs back to their length at the snapshot, keeping their tails in `keep_tails_in`. That is
    /// the best that can be done without a journal, as for a snapshot of format 1. What is at or below an `exempt` path stays.
    /// Call it once all hosts are restored, so that a restart which fails changes nothing.
    pub fn cut_back(&mut self, keep_tails_in: &Path, exempt: &[PathBuf]) -> Result<Vec<Cut>> {
        std::mem::take(&mut self.kept).cut_back(keep_tails_in, exempt)
    }

    /// Lets the ranks run. Call it once all hosts have cut back, since they may share files.
    pub fn release(&mut self, waits: &Waits) {
        self.kept = KeptFiles::default();
        self.brood.let_go();
        for (process, thread, timeout) in self.threads.drain(..).rev() {
            // One that has been killed meanwhile is left for the caller to reap.
            let _ = waits.release(process, thread, timeout);
        }
    }

    /// The one child of the caller that is no part of the job: the init of the ranks' pid namespace, which
    /// also translates their addresses. It never exits by itself, so it must not be waited for; killing it
    /// kills whatever is left of the job.
    pub fn init(&self) -> Pid {
        self.init
    }
}

impl Drop for Restored {
    fn drop(&mut self) {
        if self.brood.is_held() {
            remove(&self.created);
            remove(&self.stored);
        }
    }
}

fn rebuild(
    image: &Image,
    mut network: JobNetwork,
    files: Option<&Enrolment>,
    loader: &mut Loader,
    created: &mut Vec<PathBuf>,
    stored: &mut Vec<PathBuf>,
) -> Result<Restored> {
    // First, while the other hosts are at the same point.
    let reconnected = reconnect(image.descriptions.links(), &mut network, &mut || loader.idle())?;
    let mut aliases = Aliases::new(network.is_reached_by_ipv4())?;

    // Everything that the processes will hold or map is opened here first, for them to inherit.
    image.private.restore(created)?;
    let stored = Recreated::new(&image.stored, loader, stored)?;
    let all_files = Files { kept: &image.kept, stored: &stored };
    let opened = image.descriptions.open(all_files, reconnected, &mut aliases, created)?;
    let mut mapped = MappedFiles::new(all_files);
    image.living().try_for_each(|living| living.memory.open_files(&mut mapped))?;

    let occupied = image.living().flat_map(|living| living.memory.occupied()).collect();
    let (present, (supervisor, control)) = (View::present(), Init::new(Translator::new(network, aliases))?);
    let view = image.host.view.as_ref().unwrap_or(&present);
    let furnish = || {
        image.segments.create().and_then(|()| image.system_v.create())?;
        image.descriptions.queues.iter().try_for_each(|queue| queue.create())
    };
    let mut cradle = Cradle::new(view, &furnish, occupied, supervisor, (&control, files))?;
    image.segments.fill(&cradle.founder, loader)?;
    let leaders = create_processes(image, &mut cradle, &opened, &mapped, loader)?;
    family::join_groups(&Vec::from_iter(image.processes.iter().map(|process| &process.kinship)), &leaders)?;

    let (mut ranks, mut filled, mut suspended) = (Vec::new(), Vec::new(), Vec::new());
    for (process, leader) in image.processes.iter().zip(leaders) {
        let (kinship, action) = (&process.kinship, action(process));
        match &process.state {
            State::Zombie { wait_status } => {
                family::die(&leader, *wait_status, &mut cradle).during(action)?
            }
            State::Living(living) => {
                let places = Vec::from_iter(living.execution.threads.iter().map(Thread::instruction));
                living.memory.adapt(leader.memory(), &places).during(&action)?;
                let threads = living.execution.create_threads(&leader, &mut cradle).during(&action)?;
                ranks.extend(
                    kinship.rank.filter(|_| kinship.parent.is_none()).map(|rank| (rank, leader.pid())),
                );
                suspended.extend(process.is_suspended.then(|| leader.pid()));
                filled.push((living, kinship.pid, leader, threads, action));
            }
        }
    }
    image.segments.mark_removed(&cradle.founder)?;

    // Every pid exists by now, which descriptors into /proc need, and no timer runs while memory loads.
    cradle.publish()?;
    let mut all_threads = Vec::new();
    for (living, pid, leader, threads, action) in filled {
        living.descriptors.install(pid, &leader, &image.descriptions, &opened).during(&action)?;
        living.adjustments.iter().try_for_each(|noted| noted.restore(&leader)).during(&action)?;
        living.execution.restore(pid, &leader, &threads).during(&action)?;
        let saved = threads.iter().zip(&living.execution.threads);
        all_threads.extend(saved.map(|(thread, saved)| (leader.pid(), thread.tracee, saved.timeout())));
    }
    image.descriptions.queues.iter().try_for_each(|queue| queue.finish(&cradle.founder))?;
    suspended
        .into_iter()
        .try_for_each(|pid| rustix::process::kill_process(pid, rustix::process::Signal::STOP))?;
    stored.protect()?;
    let ours = image.descriptions.ours(&opened)?;
    let (init, brood) = cradle.finish()?;
    Ok(Restored {
        ranks,
        ours,
        created: Vec::new(),
        stored: Vec::new(),
        shared_memory: shared_names(&image.stored).cloned().collect(),
        init,
        brood,
        threads: all_threads,
        supervisor: control,
        kept: KeptFiles::default(),
    })
}

/// Creates every process, and gives it its memory. Forking is cheap only while the parent is empty, so all come before
/// any memory, but for those that inherit pages and their descendants.
fn create_processes(
    image: &Image,
    cradle: &mut Cradle,
    opened: &Opened,
    mapped: &MappedFiles,
    loader: &mut Loader,
) -> Result<Vec<Remote>> {
    let mut early = Vec::<Option<Remote>>::new();
    for process in &image.processes {
        let parent = process.kinship.parent.map(|index| early.get(index).ok_or(index)).transpose();
        early.push(match parent.map_err(|_| Error::failed("a process comes before its parent"))? {
            Some(None) => None,
            Some(_) if process.memory().is_some_and(|memory| memory.inherits()) => None,
            parent => Some(process.kinship.create(parent.and_then(Option::as_ref), cradle, opened)?),
        });
    }
    let mut leaders = Vec::new();
    for (process, early) in image.processes.iter().zip(early) {
        let parent = process.kinship.parent.filter(|_| early.is_none());
        let mut leader = match early {
            Some(leader) => leader,
            None => process.kinship.create(parent.map(|index| &leaders[index]), cradle, opened)?,
        };
        if let Some(memory) = process.memory() {
            let start = (&cradle.parked, parent.and_then(|index| image.processes[index].memory()));
            memory
                .restore(process.kinship.pid, &mut leader, start, mapped, loader)
                .during(action(process))?;
        }
        leaders.push(leader);
    }
    Ok(leaders)
}

fn action(Process { kinship, .. }: &Process) -> String {
    match kinship.rank {
        Some(rank) => format!("restore process {} of rank {rank}", kinship.pid),
        None => format!("restore process {}", kinship.pid),
    }
}

fn remove(paths: &[PathBuf]) {
    for path in paths {
        let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
    }
}
