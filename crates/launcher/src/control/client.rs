//! Finds a running job on this host, and asks things of its launcher.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use plan::HostList;
use proto::control::{ControlRequest, JobState, RankStatus, Response, Saved, StackGroup, StepStatus, Way};
use proto::text::reason;
use proto::{Activity, Error, Kind, Settings};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::Pid;
use serde::Serialize;
use sys::family::Stat;

use super::holder::Holder;
use super::{mailbox, prefix};
use crate::location::{Location, is_location};
use crate::stderr::{Progress, warn};

/// How long a launcher gets to say how it is.
const STATE_LIMIT: Duration = Duration::from_secs(2);

/// A job of this user's that was started on this host.
#[derive(Clone, Debug, Serialize)]
pub struct RunningJob {
    /// Tells it from all others.
    pub id: String,
    /// What people call it.
    pub name: String,
    /// How it is.
    pub state: JobState,
    /// How many ranks it has.
    pub ranks: u32,
    /// On how many hosts.
    pub hosts: u32,
    #[serde(skip)]
    socket: String,
    #[serde(skip)]
    launcher: Option<Pid>,
}

/// The running jobs, oldest launcher first as far as pids tell.
pub fn list() -> Result<Vec<RunningJob>, Error> {
    let table = std::fs::read("/proc/net/unix").map_err(Error::cannot("read /proc/net/unix"))?;
    let (table, mark) = (String::from_utf8_lossy(&table), format!(" @{}", prefix()));
    let described: std::collections::BTreeSet<_> =
        table.lines().filter_map(|line| Some(line.split_once(&mark)?.1)).collect();
    let mut jobs: Vec<_> = described.into_iter().filter_map(RunningJob::query).collect();
    jobs.sort_by_key(|job| job.launcher.map(Pid::as_raw_nonzero));
    Ok(jobs)
}

/// The one running job with this id, name or checkpoint directory.
pub fn find(wanted: &str) -> Result<RunningJob, Error> {
    let mut jobs = list()?;
    let by_id = jobs.iter().any(|job| job.id == wanted);
    if !by_id && !jobs.iter().any(|job| job.name == wanted) && is_location(wanted.as_ref()) {
        return find_by_directory(wanted.as_ref(), jobs);
    }
    jobs.retain(|job| wanted == if by_id { &job.id } else { &job.name });
    match jobs.len() {
        0 => Err(Error::usage(format!("no running job is called {wanted}"))
            .help("`rankrun ps` lists your jobs, on the host where they were started")),
        1 => Ok(jobs.remove(0)),
        count => {
            let ids: Vec<_> = jobs.iter().map(|job| &*job.id).collect();
            Err(Error::usage(format!("{count} jobs are called {wanted}"))
                .help(format!("give one of their ids: {}", ids.join(", "))))
        }
    }
}

fn find_by_directory(path: &Path, jobs: Vec<RunningJob>) -> Result<RunningJob, Error> {
    let holder = Holder::of(&*Location::open(path)?)
        .ok_or_else(|| mailbox::unused(path, "is running with the checkpoint directory"))?;
    jobs.into_iter().find(|job| job.id == holder.id).ok_or_else(|| {
        Error::usage(format!("{} is in use by {holder}", path.display()))
            .help(format!("type this on {}", holder.host))
    })
}

/// Never waits: anyone can make a socket of any name, and leave its queue full.
fn connect(name: &str) -> io::Result<(UnixStream, Option<Pid>)> {
    let socket = rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    let (_, launcher) = sys::peer::unix_user(&socket)
        .ok()
        .filter(|_| link::is_own_user(&socket))
        .ok_or(io::ErrorKind::PermissionDenied)?;
    let socket = UnixStream::from(socket);
    socket.set_nonblocking(false)?;
    Ok((socket, launcher))
}

fn send(socket: &mut UnixStream, request: &ControlRequest) -> io::Result<()> {
    socket.write_all(&wire::encode(request))?;
    socket.shutdown(std::net::Shutdown::Write)
}

/// `None` once the launcher has no more to say.
fn receive(socket: &mut UnixStream) -> io::Result<Option<Response>> {
    let (mut length, mut body) = ([0; 8], Vec::new());
    match socket.read_exact(&mut length) {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) =>
        {
            return Ok(None);
        }
        outcome => outcome?,
    }
    socket.take(u64::from_le_bytes(length)).read_to_end(&mut body)?;
    wire::decode(&body).map(Some).map_err(io::Error::other)
}

impl RunningJob {
    fn query(description: &str) -> Option<Self> {
        let [id, ranks, hosts, name] = description.splitn(4, '/').collect::<Vec<_>>()[..] else {
            return None;
        };
        let address = prefix() + description;
        let (mut socket, launcher) = connect(&address).ok()?;
        let (ranks, hosts) = (ranks.parse().ok()?, hosts.parse().ok()?);
        let (state, hosts) = if launcher.and_then(Stat::of).is_some_and(|stat| stat.is_stopped()) {
            (JobState::Stopped, hosts)
        } else {
            socket.set_read_timeout(Some(STATE_LIMIT)).ok()?;
            match send(&mut socket, &ControlRequest::State).and_then(|()| receive(&mut socket)) {
                Ok(Some(Response::State(state, hosts))) => (state, hosts),
                Ok(_) => return None,
                Err(_) => (JobState::Starting, hosts),
            }
        };
        Some(Self { id: id.into(), name: name.into(), state, ranks, hosts, socket: address, launcher })
    }

    /// Every rank, in order.
    pub fn ranks(&self) -> Result<Vec<RankStatus>, Error> {
        match self.ask(&ControlRequest::Ranks)? {
            Some(Response::Ranks(ranks)) => Ok(ranks),
            _ => Err(self.failure("it has ended")),
        }
    }

    /// The steps that run or wait, if it is a script.
    pub fn steps(&self) -> Result<Option<Vec<StepStatus>>, Error> {
        Ok(if let Some(Response::Steps(steps)) = self.ask(&ControlRequest::Steps)? {
            Some(steps)
        } else {
            None
        })
    }

    /// Every running rank's threads.
    pub fn stacks(&self) -> Result<Vec<StackGroup>, Error> {
        match self.ask(&ControlRequest::Stacks)? {
            Some(Response::Stacks(groups)) => Ok(groups),
            _ => Err(self.failure("it has ended")),
        }
    }

    /// SIGTERM, SIGINT and SIGKILL end the job, and return when it has ended. Any other signal goes to the ranks.
    pub fn kill(mut self, signal: i32) -> Result<(), Error> {
        if self.state == JobState::Stopped
            && matches!(signal, libc::SIGTERM | libc::SIGINT | libc::SIGKILL | libc::SIGCONT)
        {
            self.launcher
                .map_or(Ok(()), |launcher| sys::signal::send(launcher, libc::SIGCONT))
                .map_err(|error| self.failure(&reason(&error)))?;
            self.state = JobState::Running;
        }
        self.ask(&ControlRequest::Kill(signal)).map(drop)
    }

    /// Returns once a snapshot is durable, and with `stop`, once the job has ended too.
    pub fn checkpoint(&self, stop: bool) -> Result<Saved, Error> {
        super::saved(self.ask(&ControlRequest::Checkpoint { stop })?.unwrap_or(Response::Done))
    }

    /// How the machine of `rank` is reached.
    pub fn way_to(&self, rank: u32) -> Result<Way, Error> {
        match self.ask(&ControlRequest::Way(rank))? {
            Some(Response::Way(way)) => Ok(way),
            _ => Err(self.failure("it has ended")),
        }
    }

    /// How its hosts are reached.
    pub fn settings(&self) -> Result<Settings, Error> {
        match self.ask(&ControlRequest::Settings)? {
            Some(Response::Settings(settings)) => Ok(*settings),
            _ => Err(self.failure("it has ended")),
        }
    }

    /// Moves the ranks that are on the machines `off` to others, and returns once they run there.
    pub fn migrate(&self, off: HostList, onto: Option<HostList>) -> Result<(), Error> {
        match self.ask(&ControlRequest::Migrate { off, onto })? {
            Some(Response::Done) => Ok(()),
            Some(Response::Failed(why)) => Err(why.of_kind(Kind::Launcher)),
            _ => Err(self.failure("it has ended")),
        }
    }

    /// Waits for the launcher's last reply, and shows the progress before it.
    fn ask(&self, request: &ControlRequest) -> Result<Option<Response>, Error> {
        if self.state == JobState::Stopped {
            let help = format!("resume it with `fg`, or `rankrun kill {} --signal CONT`", self.id);
            return Err(self.failure("it is stopped").help(help));
        }
        let ask = || {
            let (mut socket, _) = connect(&self.socket)?;
            send(&mut socket, request)?;
            let (mut last, mut progress) = (None, Progress::new(Activity::Saving));
            while let Some(reply) = receive(&mut socket)? {
                match reply {
                    Response::Queued => warn("a snapshot is already in progress; this one will follow it"),
                    Response::Progress(done, total) => progress.show(done, total),
                    // What follows is about a move that this snapshot served too.
                    _ if matches!(
                        (request, &last),
                        (ControlRequest::Checkpoint { .. }, Some(Response::Saved(_)))
                    ) => {}
                    reply => last = Some(reply),
                }
            }
            Ok(last)
        };
        match ask().map_err(|error| self.failure(&reason(&error)))? {
            Some(Response::Refused(why)) => Err(why.during(self.refusal())),
            reply => Ok(reply),
        }
    }

    fn failure(&self, why: &str) -> Error {
        Error::launcher(self.refusal()).because(why)
    }

    fn refusal(&self) -> String {
        format!("job {} cannot do that", self.name)
    }
}
