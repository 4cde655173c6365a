//! Lists System V semaphore sets and message queues, and tells the job's from the user's others.

use std::mem::offset_of;

use libc::c_long;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use sys::family::is_dead;

use crate::error::Result;
use crate::remote::Remote;

/// What a semaphore set and a message queue both have.
#[derive(Debug, Serialize, Deserialize)]
pub struct Object {
    pub id: i32,
    pub key: i32,
    pub mode: u16,
}

/// Tells the job's objects from the user's others.
pub struct Ownership<'a> {
    /// The job's processes, by the ids that they know.
    pub pids: &'a [i32],
    /// Whether the job has the namespace to itself.
    pub is_alone: bool,
}

impl Ownership<'_> {
    /// Whether a process that has used an object is the job's.
    pub fn includes(&self, pid: i32) -> bool {
        self.is_alone || self.pids.contains(&pid)
    }

    /// The kernel notes only who last used an object. A needless copy does no harm, so an object counts as the job's
    /// unless all its last users are alive and outside the job.
    pub fn covers(&self, last_users: impl IntoIterator<Item = i32>) -> bool {
        let is_stranger =
            |pid: i32| !self.pids.contains(&pid) && Pid::from_raw(pid).is_some_and(|it| !is_dead(it));
        let mut users = last_users.into_iter().filter(|&pid| pid != 0).peekable();
        self.is_alone || users.peek().is_none() || !users.all(is_stranger)
    }
}

/// This user's objects of one kind, each with the `length` bytes of its status, in order of id. `control` makes the
/// kind's control call with an index, a command and a buffer. The commands list the slots, and describe one.
pub fn list(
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

/// The bytes of a field of a kernel structure.
pub fn field<const N: usize>(structure: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| structure[offset + index])
}
