//! The descriptions of an image, open again in the calling process.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::OFlags;

use super::description::Id;
use crate::error::{Error, Result};

pub struct Opened {
    descriptors: HashMap<Id, OwnedFd>,
    flags: BTreeMap<Id, u32>,
}

impl Opened {
    /// `flags` has the access mode and status flags that each description is to get.
    pub(super) fn new(flags: BTreeMap<Id, u32>) -> Self {
        Self { descriptors: HashMap::new(), flags }
    }

    pub(super) fn insert(&mut self, id: Id, descriptor: impl Into<OwnedFd>) -> Result<()> {
        self.descriptors.insert(id, descriptor.into());
        Ok(())
    }

    pub(super) fn get(&self, id: Id) -> Result<BorrowedFd<'_>> {
        let descriptor = self.descriptors.get(&id);
        descriptor.map(AsFd::as_fd).ok_or_else(|| Error::failed("the image lacks a description"))
    }

    /// The flags that a description had at the snapshot.
    pub(super) fn flags(&self, id: Id) -> OFlags {
        OFlags::from_bits_retain(self.flags.get(&id).copied().unwrap_or(0))
    }

    pub(super) fn set_status_flags(&self) -> rustix::io::Result<()> {
        let mut real = self.descriptors.iter().filter(|&(&id, _)| !self.flags(id).contains(OFlags::PATH));
        real.try_for_each(|(&id, descriptor)| rustix::fs::fcntl_setfl(descriptor, self.flags(id)))
    }
}
