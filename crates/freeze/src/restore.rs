//! Rebuilds a job from its image, as children of the caller.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use netvirt::Aliases;
use netvirt::{JobNetwork, Resolver, ResolverInfo};
use netvirt::{Translator, reconnect};
use rustix::process::Pid;
use snapshot::PartReader;
use sys::seccomp::Enrolment;
use sys::trace::Tracee;

use crate::blobs::Loader;
use crate::descriptor::Opened;
use crate::descriptor::limit::RaisedLimit;
use crate::error::{During, Error, Result};
use crate::files::sources::FileSources;
use crate::files::stored::{Recreated, shared_names};
use crate::host::HostView;
use crate::image::{Image, Process, State};
use crate::init::{Init, InitHandle};
use crate::interrupted::timeout::Timeout;
use crate::memory::MappedFiles;
use crate::namespace::RestoreNamespace;
use crate::process::{Thread, ids, zombie};
use crate::remote::Remote;
use crate::tree::RestoredTree;
use crate::waits::Waits;

/// A job that has been rebuilt. Dropping it before [`release`](Self::release) kills the ranks and removes
/// what was created; afterwards it does nothing. Keep it, for the next [`Frozen::stop`](crate::Frozen::stop).
#[derive(Debug)]
pub struct Restored {
    /// Whether the ranks have the libfabric layer, and the kernel will let it use an RDMA device.
    pub can_use_rdma: bool,
    /// Each rank with its pid as the caller sees it, which is also its process group.
    pub ranks: Vec<(u32, Pid)>,
    /// The caller's new ends, under the labels that it gave at the capture. They are for it to take.
    pub ours: Vec<(u64, OwnedFd)>,
    /// Files and whole directories for the caller to remove when the job has ended.
    pub created: Vec<PathBuf>,
    /// The job's temporary files, those in `/dev/shm`, and its POSIX queues, for the next [`LocalFiles`](crate::LocalFiles).
    pub made: Vec<PathBuf>,
    init: Pid,
    tree: RestoredTree,
    /// With their processes, until they are released.
    threads: Vec<(Pid, Tracee, Option<Timeout>)>,
    init_handle: InitHandle,
    /// The files that were made from the image, which stay unless the restore fails.
    stored: Vec<PathBuf>,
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
            (restored.created, restored.stored) = (created, stored);
            Ok(restored)
        }
        Err(error) => {
            remove(&[created, stored].concat());
            Err(error)
        }
    }
}

impl Restored {
    /// Lets the ranks run. Call it once all hosts have taken their files back, since they may share some.
    pub fn release(&mut self, waits: &Waits) {
        self.tree.release();
        for (process, thread, timeout) in self.threads.drain(..).rev() {
            // A thread that has been killed meanwhile is left for the caller to reap.
            let _ = waits.release(process, thread, timeout);
        }
    }

    /// The one child of the caller that is no part of the job: the init of the ranks' pid namespace, which
    /// also translates their addresses. It never exits by itself, so it must not be waited for; killing it
    /// kills whatever is left of the job.
    pub fn init(&self) -> Pid {
        self.init
    }

    pub(crate) fn init_handle(&self) -> &InitHandle {
        &self.init_handle
    }
}

impl Drop for Restored {
    fn drop(&mut self) {
        if self.tree.init().is_some() {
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
    image.made.prepare();
    let stored = Recreated::new(&image.stored, loader, stored)?;
    let all_files = FileSources::new(&image.kept, &stored);
    let opened = image.descriptions.open(all_files, reconnected, &mut aliases, created)?;
    let mut mapped = MappedFiles::new(all_files);
    image.living().try_for_each(|living| living.memory.open_files(&mut mapped))?;

    let occupied = image.living().flat_map(|living| living.memory.occupied()).collect();
    let present = HostView::present();
    let view = image.host.view.as_ref().unwrap_or(&present);
    let (init, handle) = Init::new(Translator::new(network, aliases), view.parent())?;
    let create_ipc = || {
        image.segments.create().and_then(|()| image.system_v.create())?;
        image.descriptions.queues.iter().try_for_each(|queue| queue.create())
    };
    let mut namespace = RestoreNamespace::new(view, &create_ipc, occupied, init, (&handle, files))?;
    image.segments.fill(&namespace.template(), loader)?;
    let leaders = create_processes(image, &mut namespace, &opened, &mapped, loader)?;
    ids::join_groups(&Vec::from_iter(image.processes.iter().map(|process| &process.ids)), &leaders)?;

    let (has_same_vdso, mut can_use_rdma) = (image.host.has_this_vdso()?, image.private.has_fabric_layer());
    let (mut ranks, mut filled, mut suspended) = (Vec::new(), Vec::new(), Vec::new());
    for (process, mut leader) in image.processes.iter().zip(leaders) {
        let (ids, action) = (&process.ids, action(process));
        match &process.state {
            State::Zombie { wait_status } => {
                zombie::die(&leader, *wait_status, namespace.tree()).during(action)?
            }
            State::Living(living) => {
                let registers = Vec::from_iter(living.execution.threads.iter().map(Thread::registers));
                living.memory.adapt_to_cpu(leader.memory(), &registers).during(&action)?;
                let (present, saved) =
                    ((namespace.parked_vdso(), has_same_vdso), image.host.saved_vdso.as_ref());
                let detour =
                    living.memory.restore_vdso(&mut leader, &registers, present, saved).during(&action)?;
                let mut threads =
                    living.execution.create_threads(&leader, namespace.tree()).during(&action)?;
                if can_use_rdma {
                    can_use_rdma =
                        living.execution.share_credentials(&mut threads, namespace.tree()).during(&action)?;
                }
                ranks.extend(ids.rank.filter(|_| ids.parent.is_none()).map(|rank| (rank, leader.pid())));
                suspended.extend(process.is_suspended.then(|| leader.pid()));
                filled.push((living, ids.pid, leader, threads, detour, action));
            }
        }
    }
    image.segments.mark_removed(&namespace.template())?;

    if let Some(parent) = view.parent() {
        namespace.reserve_pid(parent).during("reserve the pid of the ranks' old parent")?;
    }

    // Every pid exists by now, which descriptors into /proc need, and no timer runs while memory loads.
    namespace.link_into_proc()?;
    let mut all_threads = Vec::new();
    for (living, pid, leader, threads, detour, action) in filled {
        living
            .descriptors
            .install(pid, &leader, &image.descriptions, &opened, &mut || loader.idle())
            .during(&action)?;
        living.adjustments.iter().try_for_each(|noted| noted.restore(&leader)).during(&action)?;
        let timeouts =
            living.execution.restore(pid, &leader, &threads, &|at| detour.apply(at)).during(&action)?;
        let with_timeouts = threads.iter().zip(timeouts);
        all_threads.extend(with_timeouts.map(|(thread, timeout)| (leader.pid(), thread.tracee(), timeout)));
    }
    image.descriptions.queues.iter().try_for_each(|queue| queue.finish(&namespace.template()))?;
    suspended
        .into_iter()
        .try_for_each(|pid| rustix::process::kill_process(pid, rustix::process::Signal::STOP))?;
    stored.protect()?;
    let ours = image.descriptions.ours(&opened)?;
    let (init, tree) = namespace.finish()?;
    let queues = image.descriptions.queues.iter().filter_map(|queue| queue.path());
    Ok(Restored {
        ranks,
        ours,
        can_use_rdma,
        created: Vec::new(),
        stored: Vec::new(),
        made: shared_names(&image.stored).chain(image.made.names()).cloned().chain(queues).collect(),
        init,
        tree,
        threads: all_threads,
        init_handle: handle,
    })
}

/// Creates every process, and gives it its memory. Forking is cheap only while the parent is empty, so all processes
/// are created before any gets its memory. The exceptions are those that inherit pages, and their descendants.
fn create_processes(
    image: &Image,
    namespace: &mut RestoreNamespace,
    opened: &Opened,
    mapped: &MappedFiles,
    loader: &mut Loader,
) -> Result<Vec<Remote>> {
    let template = namespace.template();
    let mut early = Vec::<Option<Remote>>::new();
    for process in &image.processes {
        let parent = process.ids.parent.map(|index| early.get(index).ok_or(index)).transpose();
        early.push(match parent.map_err(|_| Error::failed("a process comes before its parent"))? {
            Some(None) => None,
            Some(_) if process.memory().is_some_and(|memory| memory.inherits()) => None,
            parent => Some(process.ids.create(
                parent.and_then(Option::as_ref).unwrap_or(&template),
                namespace.tree(),
                opened,
            )?),
        });
    }
    let mut leaders = Vec::new();
    for (process, early) in image.processes.iter().zip(early) {
        let parent = process.ids.parent.filter(|_| early.is_none());
        let leader = match early {
            Some(leader) => leader,
            None => process.ids.create(
                parent.map_or(&template, |index| &leaders[index]),
                namespace.tree(),
                opened,
            )?,
        };
        if let Some(memory) = process.memory() {
            let parent = parent.and_then(|index| image.processes[index].memory());
            memory.restore(process.ids.pid, &leader, parent, mapped, loader).during(action(process))?;
        }
        leaders.push(leader);
    }
    Ok(leaders)
}

fn action(Process { ids, .. }: &Process) -> String {
    match ids.rank {
        Some(rank) => format!("restore process {} of rank {rank}", ids.pid),
        None => format!("restore process {}", ids.pid),
    }
}

fn remove(paths: &[PathBuf]) {
    for path in paths {
        let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
    }
}
