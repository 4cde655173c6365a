//! The keeper: the ranks' parent. It spawns, reaps and signals them, and does whatever may wait for a disk.
//!
//! It has one thread and blocks freely. It ends the job by itself when its daemon dies or falls silent.

mod channel;
mod checkpoint;
mod handle;
mod leftovers;
mod saved_files;
mod spawn;
mod survey;
mod undoing;
mod watch;

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use overlay::{Change, Liveness, Timing};
use plan::{HostId, Rank};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Rlimit, Signal};
use serde::{Deserialize, Serialize};
use sys::seccomp::Enrolment;
use wire::{DaemonId, Ending, Go, Problem, Spec, Thread};

pub(crate) use handle::Keeper;
pub(crate) use saved_files::{RESTORED, SAVING};
pub(crate) use spawn::{Ends, PMI_FD};
pub(crate) use survey::Survey;

use channel::Channel;
use checkpoint::Checkpoints;
use leftovers::Leftovers;
use spawn::Spawner;
use undoing::Undoing;
use watch::Watch;

use crate::checkpoint::{Answer, Setback, Step};
use crate::dynamic::Growth;

/// How long killed processes may take to go before they are reported as left.
const KILL_PATIENCE: Duration = Duration::from_secs(10);
/// How many ranks are started before the daemon is woken for them, and before any is reaped.
const SPAWNS_PER_TURN: usize = 8;

/// From the daemon.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Renews the lease.
    Alive,
    /// The next piece of this program.
    Ship(usize, Bytes),
    /// Ranks are about to be spawned. The string names the interface that reaches the other hosts.
    Begin(Go, Option<String>),
    /// Spawn this rank, with these wire-up variables.
    Spawn(Rank, Vec<(String, String)>),
    Grow(Growth),
    /// Remove this path at the end.
    Remove(String),
    Signal(i32),
    Census,
    Stacks,
    Terminate,
    /// The labels of the daemon's descriptors that come with this, for a snapshot.
    Ends(Vec<u64>),
    /// What the ranks have made in `/dev/shm`, for a snapshot.
    SharedMemory(Vec<OsString>),
    /// With the daemon's state if the step is to save it, or the ranks whose files are to be packed.
    Checkpoint(Step, Bytes),
    /// Kill everything, remove the job's files, answer `Swept` and exit.
    Sweep,
}

/// To the daemon.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// Comes first, unasked.
    Surveyed(Result<Survey, Problem>),
    Shipped,
    Grown(Option<Problem>),
    /// This rank runs with this pid. Its [`Ends`] come with this.
    Spawned(Rank, u32),
    Failed(Problem),
    /// This rank has ended, and was or was not still well at the census.
    Exited {
        rank: Rank,
        ending: Ending,
        late: bool,
    },
    Counted,
    Stacks(Vec<(Rank, Result<Vec<Thread>, String>)>),
    /// The labels of restored descriptors, which come with this.
    Ends(Vec<u64>),
    /// The daemon's saved state, the session directory that the restored ranks know, and their pids. It follows all
    /// the descriptors.
    Restored(Bytes, #[serde(with = "wire::path")] PathBuf, Vec<(Rank, u32)>),
    Checkpoint(Result<Answer, Setback>),
    /// Restored ranks had asked for this path to be removed at the end.
    Registered(String),
    /// The keeper has made this path, and it is to be removed at the end.
    Created(#[serde(with = "wire::path")] PathBuf),
    Vacant,
    Swept(Vec<u32>),
}

struct Keeping<'a> {
    spec: Rc<Spec>,
    host: Option<HostId>,
    channel: &'a mut Channel,
    leftovers: Leftovers,
    spawner: Option<Spawner>,
    watch: Watch,
    checkpoints: Checkpoints,
    undoing: Undoing,
    /// Puts ranks under the supervisor, if their changes to files are recorded.
    enrolment: Option<Arc<Enrolment>>,
}

/// The keeper's life, from the fork on.
fn run(
    spec: &Spec,
    me: DaemonId,
    daemon: Pid,
    channel: &mut Channel,
    leftovers: Leftovers,
    file_limit: Rlimit,
    enrolment: Option<Enrolment>,
) -> ! {
    let (host, watch, checkpoints) = (spec.host_of(me), Watch::new(), Checkpoints::default());
    let (spec, undoing, enrolment) = (Rc::new(spec.clone()), Undoing::default(), enrolment.map(Arc::new));
    let mut keeping =
        Keeping { spec, host, channel, leftovers, spawner: None, watch, checkpoints, undoing, enrolment };
    let asked = keeping.serve(daemon, file_limit).is_ok();
    keeping.checkpoints.abandon();
    let left = sys::family::kill_descendants(&[], KILL_PATIENCE);
    keeping.leftovers.remove();
    // After those, since it may put a file back under a name that a failed restore has used.
    keeping.undoing.reverse();
    keeping.checkpoints.claim = None;
    if asked {
        keeping.tell(&Notice::Swept(left.into_iter().map(number).collect()));
        let _ = keeping.channel.flush_within(KILL_PATIENCE);
    }
    std::process::exit(0)
}

impl Keeping<'_> {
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
        let survey = self.survey(file_limit);
        self.tell(&Notice::Surveyed(survey));

        let timing = Timing::new(self.spec.settings.host_timeout);
        let (mut lease, mut heard, mut tick) =
            (Liveness::new(timing), false, Instant::now() + timing.interval);
        loop {
            self.channel.flush()?;
            // With nothing waited for, requests that have been read already are served first.
            let due = self.checkpoints.deadline().map_or(tick, |deadline| deadline.min(tick));
            wait(self.channel, &children, if self.channel.has_message() { Instant::now() } else { due })?;
            for _ in 0..SPAWNS_PER_TURN {
                let Some((request, descriptors)) = self.channel.receive()? else { break };
                // The lease starts with the daemon's first word: until then it may be dialling its parent.
                if !std::mem::replace(&mut heard, true) {
                    lease.watch((), timing.lease);
                }
                let is_spawn = match request {
                    Request::Sweep => return Ok(()),
                    _ => matches!(request, Request::Spawn(..)),
                };
                self.obey(request, descriptors);
                if !is_spawn {
                    break;
                }
            }
            while sys::signal::receive(&children).is_ok() {}
            self.reap();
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

    fn survey(&mut self, file_limit: Rlimit) -> Result<Survey, Problem> {
        let (mut spawner, survey) =
            survey::take(&self.spec, self.host, self.leftovers.session(), file_limit)?;
        spawner.supervisor = self.enrolment.clone();
        self.spawner = Some(spawner);
        if !self.spec.is_restored {
            self.claim()?;
        }
        Ok(survey)
    }

    fn tell(&mut self, notice: &Notice) {
        self.channel.queue(notice, Vec::new());
    }

    fn reap(&mut self) {
        if !self.checkpoints.is_tracing() {
            self.watch.reap(&self.checkpoints.waits).iter().for_each(|notice| self.tell(notice));
            self.checkpoints.waits.serve();
        }
    }

    fn obey(&mut self, request: Request, mut descriptors: Vec<OwnedFd>) {
        match (request, &mut self.spawner) {
            (Request::Ship(program, piece), Some(spawner)) => {
                let notice =
                    spawner.receive(program, &piece).map_or_else(Notice::Failed, |()| Notice::Shipped);
                self.tell(&notice);
            }
            (Request::Begin(go, interface), Some(spawner)) => {
                let is_alias = self.host.is_some_and(|host| self.spec.aliases.contains(&host));
                spawner.begin(go, interface, is_alias.then(|| self.leftovers.session().into()));
                self.undoing.close();
            }
            (Request::Spawn(rank, wire_up), Some(spawner)) => match spawner.spawn(rank, wire_up) {
                Ok((pid, ends)) => {
                    self.watch.add(pid, rank);
                    self.channel.queue(&Notice::Spawned(rank, number(pid)), ends.into());
                }
                Err(problem) => self.tell(&Notice::Failed(problem)),
            },
            (Request::Grow(growth), Some(spawner)) => {
                growth.apply(Rc::make_mut(&mut spawner.spec));
                let problem = self
                    .host
                    .and_then(|host| survey::take_more(spawner, host, growth.world.first_program).err());
                self.tell(&Notice::Grown(problem));
            }
            (Request::Remove(path), _) => self.leftovers.add(path),
            (Request::Signal(signal), _) => self.watch.signal(signal),
            (Request::Census, _) => self.watch.report_census(),
            (Request::Stacks, _) => self.tell(&Notice::Stacks(self.watch.stacks())),
            (Request::Terminate, _) => self.watch.terminate(),
            (Request::Ends(labels), _) => self.checkpoints.ends.extend(labels.into_iter().zip(descriptors)),
            (Request::SharedMemory(names), _) => self.checkpoints.shared_memory = names,
            (Request::Checkpoint(step, record), _) => self.take_step(step, record, descriptors.pop()),
            _ => {}
        }
    }
}

fn wait(channel: &Channel, children: &OwnedFd, deadline: Instant) -> io::Result<()> {
    let events = if channel.is_flushed() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
    let mut watched =
        [PollFd::from_borrowed_fd(channel.as_fd(), events), PollFd::new(children, PollFlags::IN)];
    let limit = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
    match rustix::event::poll(&mut watched, limit.as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn number(pid: Pid) -> u32 {
    pid.as_raw_nonzero().get() as u32
}
