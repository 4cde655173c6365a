//! Keeps snapshots of a script out of the moments at which a step could not go on after one.
//!
//! Those are its start and end, whose time limits a long pause would use up, and parts of `MPI_Init`. The step then has a
//! shared `flock` on its host's `gate`, and the script's keeper, which looks once all is frozen, has the snapshot tried
//! again. So that a sweep lets a later try succeed, the keeper then locks `hold`, and no step starts until it lets go.
//!
//! Images hold steps that an earlier release runs, so these two files are part of the snapshot format.

use std::fs::{File, TryLockError};

use crate::directory::Directory;

/// No step starts while this lives.
#[derive(Debug)]
pub struct Hold {
    _locked: File,
}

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

    /// `None` if a step is just passing.
    pub fn hold_steps(&self) -> Option<Hold> {
        let file = File::open(self.hold()).ok()?;
        file.try_lock().ok().map(|()| Hold { _locked: file })
    }

    /// Waits until there is no [`Hold`].
    pub fn await_release(&self) {
        let _ = File::open(self.hold()).and_then(|hold| hold.lock_shared());
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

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

        fs::write(path("steps/hold"), "").unwrap();
        let _hold = directory.hold_steps().unwrap();
        assert!(File::open(path("steps/hold")).unwrap().try_lock_shared().is_err());
    }
}
