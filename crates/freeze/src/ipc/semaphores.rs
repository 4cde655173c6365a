//! A set of System V semaphores.

use std::mem::offset_of;

use serde::{Deserialize, Serialize};

use super::adjustment::Adjustment;
use super::objects::{Object, Ownership, field, list};
use crate::error::Result;
use crate::remote::Remote;

#[derive(Debug, Serialize, Deserialize)]
pub struct Semaphores {
    set: Object,
    values: Vec<u16>,
    /// Whether it has had a `semop`, by which programs tell that its creator has set it up.
    #[serde(default)]
    is_used: bool,
}

impl Semaphores {
    pub fn capture(remote: &Remote, ownership: &Ownership) -> Result<Vec<Self>> {
        const SEM_STAT: u64 = 18;
        const SEM_INFO: u64 = 19;
        let control = |index, command| (libc::SYS_semctl, vec![index, 0, command]);
        let mut sets = Vec::new();
        for (set, status) in list(remote, size_of::<libc::semid_ds>(), (SEM_INFO, SEM_STAT), control)? {
            let ask = |index: usize, command: i32| {
                remote
                    .call(libc::SYS_semctl, &[set.id as u64, index as u64, command as u64, remote.scratch()])
            };
            let count = usize::from_ne_bytes(field(&status, offset_of!(libc::semid_ds, sem_nsems)));
            // These calls fail if another program has removed its own set meanwhile.
            let last_users =
                (0..count).map_while(|index| ask(index, libc::GETPID).ok()).map(|pid| pid as i32);
            if ownership.covers(last_users) && ask(0, libc::GETALL).is_ok() {
                let values =
                    remote.fetch(2 * count)?.as_chunks().0.iter().copied().map(u16::from_ne_bytes).collect();
                let is_used = field::<8>(&status, offset_of!(libc::semid_ds, sem_otime)) != [0; 8];
                sets.push(Self { set, values, is_used });
            }
        }
        Ok(sets)
    }

    pub fn create(&self) -> Result<()> {
        Ok(sys::ipc::create_semaphores(self.set.id, self.set.key, self.set.mode, &self.values, self.is_used)?)
    }

    /// What a process will give back to this set when it ends.
    pub fn adjustments_of(&self, process: &Remote) -> Vec<Adjustment> {
        let values = (0..).zip(&self.values).filter(|_| self.is_used);
        values.filter_map(|(index, &value)| Adjustment::find(process, self.set.id, index, value)).collect()
    }
}
