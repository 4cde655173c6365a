//! One process's descriptor table.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use serde::{Deserialize, Serialize};

use super::description::Id;
use super::lock::Lock;
use super::opened::Opened;
use super::{Descriptions, renumbering};
use crate::error::{During, Result};
use crate::remote::Remote;

/// One process's descriptors, by number.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Table(BTreeMap<RawFd, Slot>);

#[derive(Debug, Serialize, Deserialize)]
struct Slot {
    description: Id,
    close_on_exec: bool,
    locks: Vec<Lock>,
}

impl Table {
    pub(super) fn insert(&mut self, number: RawFd, description: Id, close_on_exec: bool, locks: Vec<Lock>) {
        self.0.insert(number, Slot { description, close_on_exec, locks });
    }

    /// Gives a process that has inherited `opened` these descriptors, and no others. `idle` is called while it waits
    /// for a lock.
    pub fn install(
        &self,
        pid: i32,
        process: &Remote,
        all: &Descriptions,
        opened: &Opened,
        idle: &mut dyn FnMut(),
    ) -> Result<()> {
        let mut wanted = BTreeMap::new();
        for (&number, slot) in self.0.iter().filter(|(_, slot)| !all.is_local(slot.description)) {
            wanted.insert(number, opened.get(slot.description)?.as_raw_fd());
        }
        let close_all_but = |kept: BTreeSet<RawFd>| {
            let mut first = 0;
            for kept in kept.into_iter().map(|number| number as u64).chain([u32::MAX.into()]) {
                if first < kept {
                    process.call(libc::SYS_close_range, &[first, kept - 1, 0])?;
                }
                first = kept + 1;
            }
            io::Result::Ok(())
        };
        for (from, to) in renumbering::order(&wanted) {
            match self.0.get(&to) {
                Some(slot) if from == to => slot.set_flag(process, to)?,
                Some(slot) => slot.place(process, from as u64, to)?,
                None => drop(process.call(libc::SYS_dup3, &[from as u64, to as u64, 0])?),
            }
        }
        close_all_but(wanted.into_keys().collect())?;
        for (&number, slot) in &self.0 {
            let flags = opened.flags(slot.description);
            if let Some(file) = all.process_files.get(&slot.description) {
                slot.adopt(process, file.open(process, flags)?, number)?;
            } else if let Some(queue) =
                all.queue_ends.get(&slot.description).and_then(|&at| all.queues.get(at))
            {
                slot.adopt(process, queue.open(process, flags).during("open a message queue")?, number)?;
            }
        }
        // Only now: closing any descriptor of a file drops the POSIX locks that the process has on it.
        for (&number, slot) in &self.0 {
            slot.locks.iter().try_for_each(|lock| lock.restore(process, number, idle))?;
        }
        all.epolls.iter().try_for_each(|epoll| epoll.fill(pid, process))
    }
}

impl Slot {
    fn place(&self, process: &Remote, from: u64, number: RawFd) -> Result<()> {
        let flags = if self.close_on_exec { libc::O_CLOEXEC } else { 0 };
        let placed = process.call(libc::SYS_dup3, &[from, number as u64, flags as u64]);
        placed.map(drop).during(format_args!("give it descriptor {number}"))
    }

    /// Like `place`, for a descriptor that has just been opened, and may have that number already.
    fn adopt(&self, process: &Remote, new: u64, number: RawFd) -> Result<()> {
        if new == number as u64 {
            return self.set_flag(process, number);
        }
        self.place(process, new, number)?;
        Ok(process.call(libc::SYS_close, &[new]).map(drop)?)
    }

    fn set_flag(&self, process: &Remote, number: RawFd) -> Result<()> {
        Ok(process
            .call(libc::SYS_fcntl, &[number as u64, libc::F_SETFD as u64, self.close_on_exec.into()])
            .map(drop)?)
    }
}
