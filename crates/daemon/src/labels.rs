//! Names the daemon's ends of the ranks' streams and sockets, so that a restore can hand back their replacements.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;

/// What a descriptor is for. It is the top byte of the descriptor's label, and so part of the snapshot format.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Output = 0,
    Input = 1,
    Client = 2,
    Listener = 3,
    Library = 4,
}

/// The descriptors of a restored job, by their labels.
pub(crate) type Labelled = BTreeMap<u64, OwnedFd>;

impl Role {
    pub fn label(self, id: u64) -> u64 {
        (self as u64) << 56 | id
    }

    pub fn take(self, id: u64, ends: &mut Labelled) -> io::Result<OwnedFd> {
        ends.remove(&self.label(id)).ok_or_else(|| io::Error::other("a socket is missing from the snapshot"))
    }
}
