//! One living process, put together from the modules for its parts.

mod credentials;
pub mod ids;
mod settings;
pub mod signals;
mod thread;
mod timers;
pub mod zombie;

use serde::{Deserialize, Serialize};
use sys::memory::Address;
use sys::status::Status;

use self::settings::Settings;
use self::signals::{Handlers, Queue};
pub use self::thread::Thread;
use self::timers::Timers;
use crate::error::{During, Result};
use crate::interrupted::timeout::Timeout;
use crate::remote::{Remote, THREAD_FLAGS};
use crate::stopped::StoppedProcess;
use crate::tree::RestoredTree;

/// What the kernel knows of a process, apart from its memory and descriptors.
#[derive(Debug, Serialize, Deserialize)]
pub struct Execution {
    /// The leader comes first.
    pub threads: Vec<Thread>,
    handlers: Handlers,
    timers: Timers,
    queued: Queue,
    pub settings: Settings,
}

impl Execution {
    pub fn capture(process: &StoppedProcess, leader: &Remote) -> Result<Self> {
        let status = Status::of(process.pid())?;
        // Timers come before signals: a timer that fires in between is then seen twice, rather than never.
        let timers = Timers::capture(process, leader)?;
        let threads =
            process.threads().iter().map(|thread| Thread::capture(thread, &leader.alike(thread.tracee())?));
        Ok(Self {
            threads: threads.collect::<Result<_>>()?,
            handlers: Handlers::capture(leader, &status)?,
            timers,
            queued: Queue::of_process(leader.tracee())?,
            settings: Settings::capture(process, status.umask().unwrap_or(0o022), leader)?,
        })
    }

    /// Creates the threads beside the leader, and returns them all.
    pub fn create_threads(&self, leader: &Remote, tree: &mut RestoredTree) -> Result<Vec<Remote>> {
        let others = self.threads.iter().skip(1).map(|thread| tree.spawn(leader, thread.id, THREAD_FLAGS, 0));
        std::iter::once(Ok(*leader)).chain(others).collect::<Result<_>>().during("create its threads")
    }

    /// Lets all `threads` use an RDMA device that one of them opens. Returns false if that cannot be done here.
    pub fn share_credentials(&self, threads: &mut [Remote], tree: &mut RestoredTree) -> Result<bool> {
        credentials::share(&self.threads, threads, tree).during("give its threads one set of credentials")
    }

    /// The last step of a restore: afterwards the process is itself again, and only waits to be let go. Returns
    /// each thread's timeout. `redirect` tells at which instruction a thread goes on.
    pub fn restore(
        &self,
        pid: i32,
        leader: &Remote,
        threads: &[Remote],
        redirect: &dyn Fn(Address) -> Address,
    ) -> Result<Vec<Option<Timeout>>> {
        self.settings.restore(leader)?;
        self.handlers.restore(leader)?;
        self.queued.restore(leader, pid, None)?;
        self.timers.restore(leader)?;
        let mut restored = Vec::new();
        for (thread, remote) in self.threads.iter().zip(threads) {
            let mut registers =
                thread.restore(pid, remote).during(format_args!("restore thread {}", thread.id))?;
            registers.jump(redirect(registers.instruction()));
            restored.push((thread, remote, registers));
        }
        leader.unmap_scratch()?;
        restored.into_iter().map(|(thread, remote, registers)| thread.hand_over(remote, registers)).collect()
    }
}
