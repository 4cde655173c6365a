//! The job's System V semaphores and message queues, and its POSIX message queues. A restarted job has an IPC namespace
//! of its own, in which they come back under their old ids and names.

pub mod adjustment;
pub mod posix_queue;
mod queue;
mod semaphores;

use std::mem::offset_of;

use libc::c_long;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use self::adjustment::Adjustment;
use self::queue::Queue;
use self::semaphores::Semaphores;
use crate::error::{During, Result};
use crate::remote::Remote;
use crate::stop::Stopped;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SystemV {
    semaphores: Vec<Semaphores>,
    queues: Vec<Queue>,
}

/// What both kinds have.
#[derive(Debug, Serialize, Deserialize)]
struct Object {
    id: i32,
    key: i32,
    mode: u16,
}

/// Tells the job's objects from the user's others.
pub struct Ownership<'a> {
    /// The job's processes, by the ids that they know.
    pub pids: &'a [i32],
    /// Whether the job has the namespace to itself.
    pub is_alone: bool,
}

impl SystemV {
    /// Asks through `remote`, which is any `process` of the job.
    pub fn capture(process: &Stopped, remote: &Remote, ownership: &Ownership) -> Result<Self> {
        Ok(Self {
            semaphores: Semaphores::capture(remote, ownership).during("save System V semaphores")?,
            queues: Queue::capture(process, remote, ownership).during("save a System V message queue")?,
        })
    }

    pub fn has_semaphores(&self) -> bool {
        !self.semaphores.is_empty()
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

impl Ownership<'_> {
    /// The kernel notes only who last used an object. A needless copy does no harm, so an object counts as the job's
    /// unless those users are all another's, and alive.
    fn covers(&self, last_users: &[i32]) -> bool {
        let is_stranger = |pid: i32| {
            !self.pids.contains(&pid) && Pid::from_raw(pid).is_some_and(|it| !sys::family::is_dead(it))
        };
        let mut users = last_users.iter().filter(|&&pid| pid != 0).peekable();
        self.is_alone || users.peek().is_none() || !users.all(|&pid| is_stranger(pid))
    }
}

/// This user's objects of one kind, each with the `length` bytes of its status, in order of id. `control` makes the
/// kind's control call with an index, a command and a buffer. The commands list the slots, and describe one.
fn list(
    remote: &Remote,
    length: usize,
    (count, describe): (u64, u64),
    control: impl Fn(u64, u64) -> (c_long, Vec<u64>),
) -> Result<Vec<(Object, Vec<u8>)>> {
    let call = |index, command| {
        let (number, mut arguments) = control(index, command);
        arguments.push(remote.scratch());
        remote.call(number, &arguments)
    };
    let mut objects = Vec::new();
    for index in 0..=call(0, count)? {
        // The slot may be empty, or another user's.
        let Ok(id) = call(index, describe) else { continue };
        let status = remote.fetch(length)?;
        if u32::from_ne_bytes(field(&status, offset_of!(libc::ipc_perm, cuid)))
            == rustix::process::geteuid().as_raw()
        {
            let mode = u16::from_ne_bytes(field(&status, offset_of!(libc::ipc_perm, mode))) & 0o777;
            objects
                .push((Object { id: id as i32, key: i32::from_ne_bytes(field(&status, 0)), mode }, status));
        }
    }
    objects.sort_by_key(|(object, _)| object.id);
    Ok(objects)
}

pub fn field<const N: usize>(structure: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| structure[offset + index])
}
