//! Keeps snapshots of a script out of the moments at which a step could not go on after one.
//!
//! Those are its start and end, whose time limits a long pause would use up, and parts of `MPI_Init`. The step then has a
//! shared `flock` on its host's `gate`, and the script's keeper, which looks once all is frozen, has the snapshot tried
//! again. So that a sweep lets a try succeed, each one touches `hold`, and no step starts while that is recent.
//!
//! Images hold steps that an earlier release runs, so these two files are part of the snapshot format.

use std::fs::{self, File, TryLockError};
use std::time::Duration;

use crate::directory::Directory;

/// Longer than the pause between two tries at a snapshot.
const HOLD_TIME: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// No snapshot is taken while this lives.
#[derive(Debug)]
pub struct Gate {
    _locked: File,
}

impl Gate {
    /// `None` outside a script that is saved.
    pub fn close() -> Option<Self> {
        let (directory, _) = Directory::current().filter(|(_, pool)| pool.is_saved)?;
        directory.close_gate()
    }
}

impl Directory {
    fn close_gate(&self) -> Option<Gate> {
        let file = File::open(self.gate()).ok()?;
        file.lock_shared().ok().map(|()| Gate { _locked: file })
    }

    /// Whether no step on this host has a [`Gate`].
    pub fn is_gate_open(&self) -> bool {
        !File::open(self.gate()).is_ok_and(|gate| matches!(gate.try_lock(), Err(TryLockError::WouldBlock)))
    }

    /// Keeps further steps from starting for a while, or lets them start again.
    pub fn set_hold(&self, is_held: bool) {
        let _ = if is_held { fs::write(self.hold(), "-") } else { fs::remove_file(self.hold()) };
    }

    fn is_held(&self) -> bool {
        let age = fs::metadata(self.hold()).ok().and_then(|found| found.modified().ok()?.elapsed().ok());
        age.is_some_and(|age| age < HOLD_TIME)
    }

    /// Waits until a step may start.
    pub fn await_release(&self) {
        while self.is_held() {
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gate_is_open_once_no_step_has_it_and_the_files_keep_their_names() {
        let session = tempfile::tempdir().unwrap();
        let (directory, path) = (Directory::within(session.path()), |name| session.path().join(name));
        fs::create_dir(path("steps")).and_then(|()| fs::write(path("steps/gate"), "")).unwrap();
        let (first, second) = (directory.close_gate().unwrap(), directory.close_gate().unwrap());
        drop(first);
        assert!(!directory.is_gate_open());
        drop(second);
        assert!(directory.is_gate_open());

        directory.set_hold(true);
        File::open(path("steps/hold"))
            .unwrap()
            .set_modified(std::time::SystemTime::now() - HOLD_TIME)
            .unwrap();
        assert!(!directory.is_held());
    }
}
