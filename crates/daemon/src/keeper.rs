//! The keeper: the ranks' parent. It spawns, reaps, signals and traces them, and does whatever may wait for a disk.
//!
//! It blocks freely, and has a second thread only while a snapshot is written in the background.
//! It ends the job by itself when its daemon dies or falls silent.

mod cgroup_conf;
mod channel;
mod cleanup;
mod fabric;
mod handle;
mod messages;
mod part;
mod preflight;
mod reaper;
mod record;
mod restore;
mod save;
mod saved_files;
mod script;
mod session;
mod shared_files;
mod spawn;
mod undo;
mod usage;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use freeze::{Frozen, Waits};
use journal::Sighting;
use overlay::{Change, Liveness, Timing};
use plan::Rank;
use proto::Error;
use proto::request::{Reply, Request};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Rlimit, Signal};
use sys::seccomp::Enrolment;
use tracing::debug;

use self::channel::Channel;
pub(crate) use self::cleanup::temporary_directories;
use self::fabric::Fabric;
pub(crate) use self::handle::KeeperHandle;
pub(crate) use self::messages::{Command, Notice};
pub(crate) use self::preflight::Preflight;
use self::reaper::Reaper;
use self::restore::Restorer;
use self::save::Saver;
use self::script::Retries;
pub(crate) use self::script::is_in_saved_script;
use self::session::{Session, out_of_turn};
pub(crate) use self::shared_files::{RESTORED, SAVING};
use self::spawn::Spawner;
pub(crate) use self::spawn::{PMI_FD, RankStreams};
use self::undo::Undo;
use crate::reply::ReplyTo;

/// How long killed processes may take to go before they are reported as left.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// How many ranks are started before the daemon is woken for them, and before any is reaped.
const SPAWNS_PER_TURN: usize = 8;

struct Keeper {
    session: Session,
    /// `None` if this host cannot run its ranks.
    spawner: Option<Spawner>,
    reaper: Reaper,
    saver: Saver,
    restorer: Restorer,
    undo: Undo,
    fabric: Fabric,
    retries: Retries,
    /// The ranks' timeouts that a snapshot has interrupted.
    waits: Waits,
    /// Puts ranks under the supervisor, if their changes to files are recorded.
    enrolment: Option<Arc<Enrolment>>,
}

/// The keeper's life, from the fork on.
fn run(session: Session, daemon: Pid, file_limit: Rlimit, enrolment: Option<Enrolment>) -> ! {
    let (spawner, saver, restorer, undo, fabric, retries, waits) = Default::default();
    let (reaper, enrolment) = (Reaper::new(session.spec().job.is_script), enrolment.map(Arc::new));
    let mut keeper =
        Keeper { session, spawner, reaper, saver, restorer, undo, fabric, retries, waits, enrolment };
    let was_asked = keeper.serve(daemon, file_limit).is_ok();
    let Keeper { session, saver, restorer, undo, .. } = &mut keeper;
    saver.kill();
    saver.drop_part();
    *restorer = Restorer::default();
    // Restored ranks have sessions of their own.
    if was_asked && !session.spec().attempt.is_restored {
        detached().into_iter().for_each(|names| session.tell(&Notice::Detached(names)));
    }
    let left = sys::family::kill_descendants(&[], KILL_TIMEOUT);
    session.cleanup().remove();
    // Only now, since reversing may put a file back under a name that a failed restore has used.
    undo.reverse();
    session.release_claim();
    if was_asked {
        session.tell(&Notice::Swept(left.into_iter().map(number).collect()));
        let _ = session.channel().flush_within(KILL_TIMEOUT);
    }
    std::process::exit(0)
}

/// Names the orphans that have left the ranks' session, as one does that is meant to outlive them.
fn detached() -> Option<String> {
    const MAX_NAMED: usize = 4;
    let session = rustix::process::getsid(None).ok()?;
    let describe = |pid: Pid| {
        let is_running = sys::family::Stat::of(pid).is_some_and(|stat| !stat.is_exiting());
        (is_running && rustix::process::getsid(Some(pid)).ok()? != session).then_some(())?;
        let name = std::fs::read_to_string(format!("/proc/{pid}/comm")).ok()?;
        // A daemon of an inner job, or PyTorch's manager of shared memory, may still be clearing up.
        (!["rankrun", "torch_shm_manag"].contains(&name.trim_end()))
            .then(|| format!("{} (pid {pid})", name.trim_end()))
    };
    let names =
        Vec::from_iter(sys::family::children(rustix::process::getpid()).into_iter().filter_map(describe));
    let more = if names.len() > MAX_NAMED { " and more" } else { "" };
    (!names.is_empty()).then(|| names[..names.len().min(MAX_NAMED)].join(", ") + more)
}

impl Keeper {
    /// Returns `Ok` when asked to sweep, and an error when the daemon is gone.
    fn serve(&mut self, daemon: Pid, file_limit: Rlimit) -> io::Result<()> {
        // `pkill -9 rankrun` must leave someone to clear up, and so must a signal to the daemon's group.
        rustix::thread::set_name(c"rank-keeper")?;
        rustix::process::setpgid(None, None)?;
        // Ranks may signal their parent, to say that they are ready.
        let standard =
            (1..32).filter(|signal| ![libc::SIGCHLD, libc::SIGKILL, libc::SIGSTOP].contains(signal));
        standard.chain(libc::SIGRTMIN()..=libc::SIGRTMAX()).for_each(sys::signal::ignore);
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let children = sys::signal::descriptor(&[libc::SIGCHLD])?;
        self.waits.shield().set(self.session.spec().is_savable() && cgroup_conf::signals_every_process());
        let preflight = self.preflight(file_limit);
        self.session.tell(&Notice::Preflight(preflight));

        let timing = Timing::new(self.session.spec().settings.host_timeout);
        let (mut lease, mut heard, mut tick) =
            (Liveness::new(timing), false, Instant::now() + timing.interval);
        loop {
            link::log::take().into_iter().for_each(|line| self.session.tell(&Notice::Log(line)));
            let due = self.waits.deadline().filter(|_| !self.is_tracing()).map_or(tick, |it| it.min(tick));
            let due = self.retries.deadline().map_or(due, |it| it.min(due));
            let part = self.saver.part().filter(|_| !self.saver.is_frozen());
            let due = part.map_or(due, |_| due.min(Instant::now() + part::WATCH_INTERVAL));
            wait(
                self.session.channel(),
                [children.as_fd()].into_iter().chain(part.and_then(|it| it.descriptor())),
                due,
            )?;
            for _ in 0..SPAWNS_PER_TURN {
                let Some((command, descriptors)) = self.session.channel().receive()? else { break };
                // The lease starts with the daemon's first word: until then it may be dialling its parent.
                if !std::mem::replace(&mut heard, true) {
                    lease.watch((), timing.lease);
                }
                let is_spawn = match command {
                    Command::Sweep => return Ok(()),
                    _ => matches!(command, Command::Spawn(..)),
                };
                self.obey(command, descriptors);
                if !is_spawn {
                    break;
                }
            }
            while sys::signal::receive(&children).is_ok() {}
            self.reap();
            self.saver.poll(&mut self.session);
            self.retries.expire();
            if Instant::now() >= tick {
                tick = Instant::now() + timing.interval;
                if matches!(lease.tick(|()| std::mem::take(&mut heard))[..], [((), Change::Lost(_))]) {
                    // A frozen daemon would hold its sockets, and so its ssh, for ever.
                    if rustix::process::getppid() == Some(daemon) {
                        rustix::process::kill_process(daemon, Signal::KILL)?;
                    }
                    return Err(io::ErrorKind::TimedOut.into());
                }
            }
        }
    }

    fn preflight(&mut self, file_limit: Rlimit) -> Result<Box<Preflight>, Error> {
        let (spec, host) = (self.session.spec().clone(), self.session.host().ok());
        let (mut spawner, preflight) = preflight::check(&spec, host, self.session.directory(), file_limit)?;
        spawner.supervisor = self.enrolment.clone();
        self.spawner = Some(spawner);
        if !spec.attempt.is_restored {
            self.session.claim()?;
        }
        Ok(preflight.into())
    }

    /// Whether the engine traces the ranks, so that waiting for any child would take its events.
    fn is_tracing(&self) -> bool {
        self.saver.is_frozen() || self.restorer.is_holding()
    }

    fn reap(&mut self) {
        if !self.is_tracing() {
            let notices = self.reaper.reap(&self.waits);
            self.fabric.poll(&mut self.session, !notices.is_empty() && self.reaper.ranks().next().is_none());
            notices.iter().for_each(|notice| self.session.tell(notice));
            self.waits.serve();
        }
    }

    fn obey(&mut self, command: Command, mut descriptors: Vec<OwnedFd>) {
        let session = &mut self.session;
        match (command, &mut self.spawner) {
            (Command::Request(reply_to, request), _) => {
                let (name, began) = (request.name(), Instant::now());
                if let Some(reply) = self.answer(*request, reply_to, descriptors.pop()).transpose() {
                    debug!("{name} took the keeper {:.1?}", began.elapsed());
                    self.session.tell(&Notice::Reply(reply_to, reply.map(Box::new)));
                }
            }
            (Command::Begin(go, interface), Some(spawner)) => {
                let is_alias =
                    session.host().is_ok_and(|host| session.spec().attempt.aliases.contains(&host));
                match go.has_fabric.then(|| self.fabric.install(session, interface.as_deref())).transpose() {
                    Ok(layer) => spawner.layer = layer.map(Into::into).or_else(script::layer_of_script),
                    Err(error) => return session.tell(&Notice::Failed(error)),
                }
                spawner.begin(go, interface, is_alias.then(|| session.directory().into()));
                self.undo.close();
            }
            (Command::Spawn(rank, wire_up), Some(spawner)) => match spawner.spawn(rank, wire_up) {
                Ok((pid, streams)) => {
                    debug!("rank {rank} has pid {pid}");
                    self.waits.shield().cover(pid);
                    self.reaper.add(pid, rank);
                    session.channel().queue(&Notice::Spawned(rank, number(pid)), streams.into());
                }
                Err(error) => session.tell(&Notice::Failed(error)),
            },
            (Command::Remove(path), _) => session.cleanup().add(path),
            (Command::Signal(signal), _) => self.reaper.signal(signal),
            (Command::Descriptors(labels), _) => {
                self.saver.add_descriptors(labels.into_iter().zip(descriptors))
            }
            (Command::DaemonState { record, local_files }, _) => {
                self.saver.set_daemon_state(record, local_files)
            }
            (Command::Savers(ranks), _) => self.saver.set_savers(ranks),
            (Command::Thaw, _) => {
                self.saver.thaw(session);
                session.tell(&Notice::Thawed);
            }
            (Command::DropPart, _) => {
                self.saver.drop_part();
                self.script().iter().for_each(|directory| self.retries.note_failure(directory));
            }
            (Command::Release, _) => {
                self.restorer.release(&self.waits);
                self.undo.close();
                session.tell(&Notice::Released);
            }
            (Command::Alive | Command::Sweep | Command::Begin(..) | Command::Spawn(..), _) => {}
        }
    }

    /// Returns the reply, unless the reaper or the saver will give it later.
    fn answer(
        &mut self,
        request: Request,
        to: ReplyTo,
        listener: Option<OwnedFd>,
    ) -> Result<Option<Reply>, Error> {
        let saving = |error| Error::of_engine(save::WHAT, error);
        let restoring = |error| Error::of_engine(restore::WHAT, error);
        let unexpected = || Error::cannot("serve a request")(out_of_turn());
        let (is_tracing, steps) = (self.is_tracing(), self.script());
        let Self { session, spawner, reaper, saver, restorer, undo, fabric, .. } = self;
        Ok(Some(match request {
            Request::Ship(it) => {
                Reply::Ship(spawner.as_ref().ok_or_else(unexpected)?.receive(it.program, &it.piece)?)
            }
            Request::Grow(it) => {
                let spawner = spawner.as_mut().ok_or_else(unexpected)?;
                Reply::Grow(preflight::grow(spawner, session.host().ok(), &it.growth)?)
            }
            Request::Stacks(_) => Reply::Stacks(self.stacks()),
            Request::MeasureUsage(_) => Reply::MeasureUsage(reaper.usage()),
            Request::ListSteps(_) => Reply::ListSteps(steps.map(|it| it.list_steps()).unwrap_or_default()),
            // Ranks that a snapshot holds show nothing either way.
            Request::FindProgress(_) if is_tracing => Reply::FindProgress(None),
            Request::FindProgress(it) => Reply::FindProgress(reaper.find_progress(it.round, it.witness)),
            Request::Diagnose(_) if is_tracing => Reply::Diagnose(proto::request::Diagnosis::Unknown),
            Request::Diagnose(it) => {
                let _gate = pool::Gate::close();
                Reply::Diagnose(reaper.diagnose(it.time))
            }
            Request::Census(_) => {
                reaper.report_census(to);
                return Ok(None);
            }
            Request::Terminate(it) => {
                reaper.terminate(to, it.signal);
                return Ok(None);
            }

            Request::BeginPart(it) => {
                self.retries.note_try();
                Reply::BeginPart(saver.begin_part(session, it).map_err(saving)?)
            }
            Request::DrainFabric(_) => Reply::DrainFabric(fabric.drain()?),
            Request::CloseFabric(_) => Reply::CloseFabric(fabric.close()?),
            Request::OpenFabric(it) => Reply::OpenFabric(fabric.open(session, &it)?),
            Request::JoinFabric(it) => Reply::JoinFabric(fabric.join(&it.names)?),
            Request::ResumeFabric(_) => Reply::ResumeFabric(fabric.resume(session)?),
            Request::Freeze(_) => Reply::Freeze(self.freeze().map_err(saving)?),
            Request::Settle(_) => Reply::Settle(saver.settle().map_err(saving)?),
            Request::ListClosing(_) => Reply::ListClosing(freeze::closing_connections()),
            Request::Count(_) => Reply::Count(()),
            Request::SaveImages(it) => {
                let outside = saver.save_images(session, &it.pairing, restorer.restored(), to);
                Reply::SaveImages(outside.map_err(saving)?)
            }
            Request::TakeShare(_) => Reply::TakeShare(
                shared_files::take(session, false).map(drop).map_err(|it| saving(it.into()))?,
            ),
            Request::SaveFiles(_) => Reply::SaveFiles(saver.save_files(session, to).map_err(saving)?),
            Request::FinishPart(_) => {
                self.retries = Retries::default();
                return saver.finish_part(to).map_err(saving);
            }
            Request::Upload(it) => Reply::Upload(saver.upload(it.length).map_err(saving)?),
            Request::Wake(_) => {
                saver.thaw(session);
                Reply::Wake(())
            }

            Request::Download(it) => {
                Reply::Download(restorer.download(session, &it.piece).map_err(restoring)?)
            }
            Request::Examine(it) => {
                Reply::Examine(restorer.examine(session, &it.source, listener).map_err(restoring)?)
            }
            Request::Unpack(it) => {
                Reply::Unpack(restorer.unpack(session, &it.source, to).map_err(restoring)?)
            }
            Request::FindPool(_) => Reply::FindPool(shared_files::is_common(session)),
            Request::FillPool(it) => {
                Reply::FillPool(restorer.fill_pool(session, &it.source, to).map_err(restoring)?)
            }
            Request::LinkPool(it) => {
                let pool = shared_files::pool(session, it.seq);
                let linked = shared_files::link_pool(session, &pool, it.has_messages);
                Reply::LinkPool(linked.map_err(|error| restoring(error.into()))?)
            }
            Request::Look(it) => {
                Reply::Look(it.paths.iter().map(|path| Sighting::of(path.as_ref())).collect())
            }
            Request::DownloadJournal(it) => Reply::DownloadJournal(undo::download(session, &it.pieces)?),
            Request::PlanUndo(it) => Reply::PlanUndo(undo.plan(session, &it, restorer.files_in_image())?),
            Request::Undo(_) => Reply::Undo(undo.carry_out(session, to)?),
            Request::Recheck(it) => Reply::Recheck(restorer.recheck(&it.directories).map_err(restoring)?),
            Request::Restore(it) => {
                session.claim()?;
                let restored =
                    restorer.restore(session, &it, self.enrolment.as_deref(), to).map_err(restoring)?;
                reaper.spare(restored.init());
                for &(rank, pid) in &restored.ranks {
                    reaper.add(pid, Rank(rank));
                    spawner.iter().for_each(|spawner| spawner.bind(Rank(rank), pid));
                }
                restorer.restored().inspect(|(restored, known)| fabric.adopt(known, restored.can_use_rdma));
                Reply::Restore(())
            }
            Request::KeepUndo(_) => {
                undo.keep();
                Reply::KeepUndo(())
            }
            Request::CutBack(it) => Reply::CutBack(undo::cut_back(session, it.lengths)?),

            Request::Benchmark(_)
            | Request::AddHosts(_)
            | Request::Hook(_)
            | Request::FlushOutput(_)
            | Request::Record(_)
            | Request::SyncFiles(_) => return Err(unexpected()),
        }))
    }

    /// The sampler has to trace the threads itself, so the shield is lowered for it.
    fn stacks(&mut self) -> Vec<(Rank, Result<Vec<proto::Thread>, String>)> {
        let _gate = pool::Gate::close();
        let is_shielded = self.waits.shield().is_up() && !self.is_tracing();
        let Some(Ok(frozen)) = is_shielded.then(|| self.stop_ranks()) else { return self.reaper.stacks() };
        self.waits.shield().set(false);
        frozen.resume();
        let stacks = self.reaper.stacks();
        self.waits.shield().set(true);
        self.reaper.ranks().for_each(|(_, pid)| self.waits.shield().cover(pid));
        stacks
    }

    fn freeze(&mut self) -> Result<(), freeze::Error> {
        // Before too, since a step's keeper may be tracing its ranks.
        self.script().as_ref().map_or(Ok(()), script::require_open_gate)?;
        let frozen = self.stop_ranks()?;
        self.saver.hold(frozen);
        self.reaper.watch.note_snapshot();
        self.script().as_ref().map_or(Ok(()), script::require_open_gate)
    }

    /// Where a script's steps meet on this host.
    fn script(&self) -> Option<pool::Directory> {
        let session = self.restorer.restored().map_or(self.session.directory(), |(_, known)| known);
        self.session.spec().job.is_script.then(|| pool::Directory::within(session))
    }

    fn stop_ranks(&mut self) -> Result<Frozen, freeze::Error> {
        self.reap();
        let ranks = Vec::from_iter(self.reaper.ranks().map(|(rank, pid)| (rank.0, pid)));
        let restored = self.restorer.restored().map(|(restored, _)| restored);
        Frozen::stop(&ranks, restored, self.enrolment.is_some(), &self.waits)
    }
}

/// Sends what the socket takes, and waits for the daemon, one of the `others` or `deadline`.
fn wait<'a>(
    channel: &mut Channel,
    others: impl Iterator<Item = BorrowedFd<'a>>,
    deadline: Instant,
) -> io::Result<()> {
    channel.flush()?;
    // Commands that have been read already are served first.
    let limit = if channel.has_message() {
        Duration::ZERO
    } else {
        deadline.saturating_duration_since(Instant::now())
    };
    let events = if channel.is_flushed() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
    let mut watched = Vec::from_iter(others.map(|other| PollFd::from_borrowed_fd(other, PollFlags::IN)));
    watched.push(PollFd::from_borrowed_fd(channel.as_fd(), events));
    match rustix::event::poll(&mut watched, Timespec::try_from(limit).ok().as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn number(pid: Pid) -> u32 {
    pid.as_raw_nonzero().get() as u32
}
