//! What `SEM_UNDO` has noted for one process and one semaphore.
//!
//! The kernel does not show this adjustment, but refuses with `ERANGE` to take it beyond 16 bits. So it is found by
//! bisection, with lists of operations whose last one always fails. Such a list has no effect.

use std::io;

use serde::{Deserialize, Serialize};

use crate::remote::Remote;

const UNDO: i16 = libc::SEM_UNDO as i16;
/// The largest value of a semaphore.
const MOST: i32 = i16::MAX as i32;

#[derive(Debug, Serialize, Deserialize)]
pub struct Adjustment {
    set: i32,
    index: u16,
    /// What the process's end adds to the semaphore.
    amount: i16,
}

impl Adjustment {
    /// The process's adjustment of a semaphore that has this `value`, unless the adjustment is zero.
    pub fn find(process: &Remote, set: i32, index: u16, value: u16) -> Option<Self> {
        let is_below = |bound: i32| {
            let total = bound + MOST + 1;
            let steps = [total, total - MOST, total - 2 * MOST].map(|rest| rest.clamp(0, MOST) as i16);
            let lowering = steps.into_iter().flat_map(|step| [(step, UNDO), (-step, 0)]);
            let operations = [(-(value as i16), 0)].into_iter().chain(lowering).chain([(1, 0), (0, 0)]);
            operate(process, set, index, operations).is_err_and(|it| it.raw_os_error() == Some(libc::ERANGE))
        };
        let (mut least, mut beyond) = match is_below(0) {
            true => (-MOST - 1, 0),
            // If the set has gone or may not be changed, no list fails with `ERANGE`.
            false if is_below(1) || !is_below(MOST + 1) => return None,
            false => (1, MOST + 1),
        };
        while beyond - least > 1 {
            let middle = least.midpoint(beyond);
            *if is_below(middle) { &mut beyond } else { &mut least } = middle;
        }
        Some(Self { set, index, amount: least as i16 })
    }

    /// Has a process note it again. The semaphore keeps its value.
    pub fn restore(&self, process: &Remote) -> io::Result<()> {
        let (size, [up, down]) =
            (self.amount.saturating_abs(), if self.amount < 0 { [UNDO, 0] } else { [0, UNDO] });
        let operate = |operations: [_; 2]| operate(process, self.set, self.index, operations);
        operate([(size, up), (-size, down)]).or_else(|_| operate([(-size, down), (size, up)]))
    }
}

/// Makes one `semop` of changes with their flags, without waiting.
fn operate(
    process: &Remote,
    set: i32,
    index: u16,
    operations: impl IntoIterator<Item = (i16, i16)>,
) -> io::Result<()> {
    let fields = |(change, flags)| [index as i16, change, flags | libc::IPC_NOWAIT as i16];
    let list = Vec::from_iter(operations.into_iter().flat_map(fields).flat_map(i16::to_ne_bytes));
    let count = list.len() / size_of::<libc::sembuf>();
    process.call(libc::SYS_semop, &[set as u64, process.stage_at(0, &list)?, count as u64]).map(drop)
}
