//! The keeper: the ranks' parent. It spawns, reaps and signals them, and does whatever may wait for a disk.
//!
//! It has one thread and blocks freely. It ends the job by itself when its daemon dies or falls silent.

mod channel;
mod handle;
mod leftovers;
mod spawn;
mod survey;
mod watch;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use bytes::Bytes;
use overlay::{Liveness, Timing};
use plan::{HostId, Rank};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Rlimit, Signal};
use serde::{Deserialize, Serialize};
use wire::{DaemonId, Ending, Go, Problem, Spec, Thread};

pub(crate) use handle::Keeper;
pub(crate) use spawn::{Ends, PMI_FD};
pub(crate) use survey::{Survey, locate};

use channel::Channel;
use leftovers::Leftovers;
use spawn::Spawner;
use watch::Watch;

/// How long killed processes may take to go before they are reported as left.
const KILL_PATIENCE: Duration = Duration::from_secs(10);

/// From the daemon.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Renews the lease.
    Alive,
    /// The next piece of this program. An empty one ends it.
    Ship(usize, Bytes),
    /// Ranks are about to be spawned. The string names the interface that reaches the other hosts.
    Begin(Go, Option<String>),
    /// Spawn this rank, with these wire-up variables.
    Spawn(Rank, Vec<(String, String)>),
    /// Remove this path at the end.
    Remove(String),
    Signal(i32),
    Census,
    Stacks,
    Terminate,
    /// Kill everything, remove the job's files, answer `Swept` and exit.
    Sweep,
}

/// To the daemon.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// Comes first, unasked.
    Surveyed(Result<Survey, Problem>),
    Shipped,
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
    Vacant,
    Swept(Vec<u32>),
}

/// The keeper's life, from the fork on.
fn run(
    spec: &Spec,
    me: DaemonId,
    daemon: Pid,
    socket: UnixStream,
    mut leftovers: Leftovers,
    file_limit: Rlimit,
) -> ! {
    let host = spec.host_of(me);
    let mut channel = Channel::new(socket);
    let asked = channel
        .as_mut()
        .is_ok_and(|channel| serve(spec, host, daemon, channel, &mut leftovers, file_limit).is_ok());
    let left = sys::family::kill_descendants(&[], KILL_PATIENCE);
    leftovers.remove();
    if let (true, Ok(channel)) = (asked, &mut channel) {
        channel.queue(&Notice::Swept(left.into_iter().map(number).collect()), Vec::new());
        let _ = channel.flush_within(KILL_PATIENCE);
    }
    std::process::exit(0)
}

/// Returns `Ok` when asked to sweep, and an error when the daemon is gone.
fn serve(
    spec: &Spec,
    host: Option<HostId>,
    daemon: Pid,
    channel: &mut Channel,
    leftovers: &mut Leftovers,
    file_limit: Rlimit,
) -> io::Result<()> {
    // `pkill -9 rankrun` must leave someone to clear up, and so must a signal to the daemon's group.
    rustix::thread::set_name(c"rank-keeper")?;
    rustix::process::setpgid(None, None)?;
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM].into_iter().for_each(sys::signal::ignore);
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let children = sys::signal::descriptor(&[libc::SIGCHLD])?;

    let (mut spawner, survey) = match survey::take(spec, host, leftovers.session(), file_limit) {
        Ok((spawner, survey)) => (Some(spawner), Ok(survey)),
        Err(problem) => (None, Err(problem)),
    };
    channel.queue(&Notice::Surveyed(survey), Vec::new());
    let mut watch = Watch::new();
    let timing = Timing::new(spec.settings.host_timeout);
    let (mut lease, mut heard, mut tick) = (Liveness::new(timing), false, Instant::now() + timing.interval);
    loop {
        channel.flush()?;
        // With nothing waited for, requests that have been read already are served first.
        wait(channel, &children, if channel.has_message() { Instant::now() } else { tick })?;
        if let Some((request, _)) = channel.receive()? {
            // The lease starts with the daemon's first word: until then it may be dialling its parent.
            if !std::mem::replace(&mut heard, true) {
                lease.watch((), timing.lease);
            }
            match request {
                Request::Sweep => return Ok(()),
                Request::Remove(path) => leftovers.add(path),
                request => obey(request, spawner.as_mut(), &mut watch, channel),
            }
        }
        while rustix::io::read(&children, &mut [0; 1024]).is_ok() {}
        watch.reap().into_iter().for_each(|notice| channel.queue(&notice, Vec::new()));
        if Instant::now() >= tick {
            tick = Instant::now() + timing.interval;
            if lease
                .tick(|()| std::mem::take(&mut heard))
                .iter()
                .any(|(_, change)| matches!(change, overlay::Change::Lost(_)))
            {
                // A frozen daemon would hold its sockets, and so its ssh, for ever.
                if rustix::process::getppid() == Some(daemon) {
                    rustix::process::kill_process(daemon, Signal::KILL)?;
                }
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
    }
}

fn obey(request: Request, spawner: Option<&mut Spawner<'_>>, watch: &mut Watch, channel: &mut Channel) {
    match (request, spawner) {
        (Request::Ship(program, piece), Some(spawner)) => {
            channel.queue(
                &spawner.receive(program, &piece).map_or_else(Notice::Failed, |()| Notice::Shipped),
                Vec::new(),
            );
        }
        (Request::Begin(go, interface), Some(spawner)) => spawner.begin(go, interface.as_deref()),
        (Request::Spawn(rank, wire_up), Some(spawner)) => match spawner.spawn(rank, wire_up) {
            Ok((pid, ends)) => {
                watch.add(pid, rank);
                channel.queue(&Notice::Spawned(rank, number(pid)), ends.into());
            }
            Err(problem) => channel.queue(&Notice::Failed(problem), Vec::new()),
        },
        (Request::Signal(signal), _) => watch.signal(signal),
        (Request::Census, _) => watch.report_census(),
        (Request::Stacks, _) => channel.queue(&Notice::Stacks(watch.stacks()), Vec::new()),
        (Request::Terminate, _) => watch.terminate(),
        _ => {}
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
