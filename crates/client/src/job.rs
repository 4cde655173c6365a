//! Finding the job, and what is known of it. The child modules have the job's other methods.

mod hooks;
mod losses;
mod messages;
mod values;

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use hub::protocol::{Mode, VARIABLE, socket_prefix};
use plan::Rank;

pub use self::hooks::Stall;
pub use self::messages::{Receiver, Sending};
use crate::connection::Connection;
use crate::error::{Error, Result};
use crate::state::SafePoints;
use crate::{hook_runner, standalone};

const SCHEME: &str = "rankrun://";

/// A process's part in a job, as one of its ranks or as a tool.
pub struct Job {
    connection: Arc<Connection>,
    safe_points: Arc<SafePoints>,
    /// Whether the program has taken a URI, and so may be waiting for a tool that has yet to attach.
    expects_tools: Arc<AtomicBool>,
}

/// What a job's snapshots hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CheckpointMode {
    /// Memory images, taken from outside.
    Image,
    /// What the ranks write in [`Job::on_save`].
    App,
}

impl Job {
    /// The job that this process is a rank of. The first call attaches to it, and starts the library's thread.
    ///
    /// Up to 8 processes of a rank may attach. The first gets its messages and its say in snapshots; the others have
    /// the facts, the store and the losses.
    pub fn current() -> Result<&'static Self> {
        static CURRENT: OnceLock<Job> = OnceLock::new();
        static ATTACHING: Mutex<()> = Mutex::new(());
        if let Some(job) = CURRENT.get() {
            return Ok(job);
        }
        let _turn = ATTACHING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(job) = CURRENT.get() {
            return Ok(job);
        }
        let job = match std::env::var(VARIABLE) {
            Ok(name) => {
                let rank = std::env::var("RANKRUN_RANK").ok().and_then(|rank| rank.parse().ok());
                let rank = rank.ok_or_else(|| {
                    Error::Invalid(format!("{VARIABLE} is set, but RANKRUN_RANK is not a rank"))
                })?;
                let socket = connect(&name).map_err(|error| {
                    Error::Detached(format!(
                        "cannot reach the job's daemon: {error}\n  help: a rank in a container needs its host's network; to run as a job of one rank, unset {VARIABLE}"
                    ))
                })?;
                Self::open(socket, Some(Rank(rank)))?
            }
            Err(_) => Self::open(standalone::serve()?, Some(Rank(0)))?,
        };
        Ok(CURRENT.get_or_init(|| job))
    }

    /// Attaches to a running job as a tool, by the [URI](Self::uri) of one of its ranks. Gives that rank too.
    ///
    /// The tool must run as the job's user, on one of its hosts or its launcher's. It can send, receive, ping, get,
    /// hear of losses and ask for a snapshot. It is no part of one, and has to attach again after a restart.
    pub fn attach(uri: &str) -> Result<(Self, u32)> {
        let parse = || match uri.strip_prefix(SCHEME)?.split('/').collect::<Vec<_>>()[..] {
            [host, job, rank] if !job.is_empty() => Some((host, job, rank.parse().ok()?)),
            _ => None,
        };
        let (host, id, rank) = parse()
            .ok_or_else(|| Error::Invalid(format!("{uri:?} is not of the form {SCHEME}HOST/JOB/RANK")))?;
        let prefix = socket_prefix(rustix::process::geteuid().as_raw(), id);
        let table = std::fs::read("/proc/net/unix").map_err(Error::detached("read /proc/net/unix"))?;
        let (table, mark) = (String::from_utf8_lossy(&table), format!(" @{prefix}"));
        let mut hubs = table.lines().filter_map(|line| Some(line.split_once(&mark)?.1));
        let socket = hubs.find_map(|hub| connect(&format!("{prefix}{hub}")).ok()).ok_or_else(|| {
            Error::Detached(format!("no job {id:?} of yours runs on this host\n  help: run the tool on {host:?}, or where the job was started"))
        })?;
        let job = Self::open(socket, None)?;
        let rank = job.connection.with(|state| state.peers().check(rank))?.0;
        Ok((job, rank))
    }

    fn open(socket: UnixStream, rank: Option<Rank>) -> Result<Self> {
        let connection = Connection::open(socket, rank, hook_runner::on_thread)?;
        let safe_points = connection.with(|state| state.hooks(|hooks| hooks.safe_points()));
        Ok(Self { connection, safe_points, expects_tools: Arc::default() })
    }

    /// This process's rank, from 0. A tool has a number of 2<sup>31</sup> or more.
    pub fn rank(&self) -> u32 {
        self.connection.rank().0
    }

    /// How many ranks the job has.
    pub fn size(&self) -> u32 {
        self.connection.size()
    }

    /// Whether rankrun started the job, so that it is not this program by itself.
    pub fn is_launched(&self) -> bool {
        self.id() != standalone::ID
    }

    /// The job's id, as `rankrun ps` shows it.
    pub fn id(&self) -> String {
        self.connection.with(|state| state.job().id.clone())
    }

    /// The hosts that the job runs on now.
    pub fn hosts(&self) -> Vec<String> {
        self.connection.with(|state| state.job().hosts.iter().map(|(name, _)| name.clone()).collect())
    }

    /// The host that a rank runs on now.
    ///
    /// ```
    /// # let job = rankrun_client::Job::current()?;
    /// assert!(job.hosts().contains(&job.host_of(job.rank())?));
    /// # Ok::<(), rankrun_client::Error>(())
    /// ```
    pub fn host_of(&self, rank: u32) -> Result<String> {
        let host = self.connection.with(|state| state.job().host_of(Rank(rank)).map(str::to_owned));
        host.ok_or_else(|| Error::Invalid(format!("there is no rank {rank} in a job of {}", self.size())))
    }

    /// How often the job has been restarted, resumed, moved or recovered.
    pub fn restarts(&self) -> u32 {
        self.connection.with(|state| state.job().restarts)
    }

    /// How the job is saved; `None` without `--checkpoint-dir`.
    pub fn checkpoint_mode(&self) -> Option<CheckpointMode> {
        self.connection
            .with(|state| state.job().mode)
            .map(|mode| if mode == Mode::App { CheckpointMode::App } else { CheckpointMode::Image })
    }

    /// The contact URI of a rank, for [`Self::attach`]: `rankrun://HOST/JOB/RANK`. It holds no secret.
    pub fn uri(&self, rank: u32) -> Result<String> {
        self.expects_tools.store(self.is_launched(), Ordering::Relaxed);
        Ok(format!("{SCHEME}{}/{}/{rank}", self.host_of(rank)?, self.id()))
    }

    /// Has `check` asked every 50 ms of a wait, on the thread that waits. If it says true, the call fails with
    /// [`Error::Interrupted`].
    pub fn set_interrupt(&self, check: impl Fn() -> bool + Send + Sync + 'static) {
        self.connection.set_interrupt(Arc::new(check));
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.connection.close();
    }
}

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Job")
            .field("id", &self.id())
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish()
    }
}

/// Anyone can make a socket of any name, so the listener's user is checked.
fn connect(name: &str) -> io::Result<UnixStream> {
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    if sys::peer::unix_user(&socket)?.0 == rustix::process::geteuid().as_raw() {
        Ok(socket)
    } else {
        Err(io::ErrorKind::PermissionDenied.into())
    }
}
