//! The job's System V semaphores and message queues, and its POSIX message queues. A restarted job has an IPC namespace
//! of its own, in which they come back under their old ids and names.

pub mod adjustment;
pub mod objects;
pub mod posix_queue;
mod queue;
mod semaphores;

use serde::{Deserialize, Serialize};

use self::adjustment::Adjustment;
use self::objects::Ownership;
use self::queue::Queue;
use self::semaphores::Semaphores;
use crate::error::{During, Result};
use crate::remote::Remote;
use crate::stopped::StoppedProcess;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SystemV {
    semaphores: Vec<Semaphores>,
    queues: Vec<Queue>,
}

impl SystemV {
    /// Asks through `remote`, which is any `process` of the job.
    pub fn capture(process: &StoppedProcess, remote: &Remote, ownership: &Ownership) -> Result<Self> {
        Ok(Self {
            semaphores: Semaphores::capture(remote, ownership).during("save System V semaphores")?,
            queues: Queue::capture(process, remote, ownership).during("save a System V message queue")?,
        })
    }

    /// What `SEM_UNDO` has noted for a process.
    pub fn adjustments_of(&self, process: &Remote) -> Vec<Adjustment> {
        self.semaphores.iter().flat_map(|set| set.adjustments_of(process)).collect()
    }

    /// Creates them in the calling process's new IPC namespace.
    pub fn create(&self) -> Result<()> {
        self.semaphores.iter().try_for_each(Semaphores::create).during("create System V semaphores")?;
        self.queues.iter().try_for_each(Queue::create).during("create a System V message queue")
    }
}
