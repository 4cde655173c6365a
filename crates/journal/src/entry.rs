//! What a journal holds. Part of the snapshot format.
//!
//! An entry is written before the call that it covers, which may then fail or never run. So it says how things were,
//! and undoing it looks at how they are.

use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use snapshot::path::{As, Raw};
use sys::stat::{Stat, Time};

use crate::frame;
use crate::volume::Volume;

/// Stands for a file in one host's entries of one interval, whatever names it gets or loses.
pub type FileId = u64;

/// Begins a log.
#[derive(Debug, Serialize, Deserialize)]
pub struct Header {
    /// The snapshot at which the interval began.
    pub snapshot: u64,
    /// The interval that led up to that. Those that were undone are in no later one's line.
    pub previous: Option<u64>,
    /// The checkpoint directory.
    #[serde(with = "As::<Raw>")]
    pub home: PathBuf,
    /// When it began, in seconds since the epoch.
    pub began: i64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    pub host: u32,
    /// The file system, as that host numbers them.
    pub volume: u32,
    pub change: Change,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Change {
    /// Comes before all others on a file system.
    Volume(Volume),
    /// Nothing had this name. The id stands for whatever the job leaves under it.
    Created(FileId, #[serde(with = "As::<Raw>")] PathBuf),
    /// This name is about to go. It led to this inode.
    Removed(#[serde(with = "As::<Raw>")] PathBuf, Inode, Removed),
    /// This inode is about to move from the one name to the other, which is free.
    Renamed(#[serde(with = "As::<Raw>")] PathBuf, #[serde(with = "As::<Raw>")] PathBuf, Inode),
    /// The same, but what has the second name gets the first.
    Exchanged(#[serde(with = "As::<Raw>")] PathBuf, #[serde(with = "As::<Raw>")] PathBuf, Inode),
    /// How a file that was there looked before the entries that use this id.
    Found(FileId, #[serde(with = "As::<Raw>")] PathBuf, Inode, Stamp),
    /// The same, for one that is open under a name that it has lost. The journal may hold a link to it.
    Unnamed(FileId, Inode, Stamp),
    /// What it held in this range.
    Bytes(FileId, Range<u64>, Data),
    /// Its length may be about to change.
    Resized(FileId),
    /// Its mode and owner, before they or its times changed.
    Attributes(FileId, Attributes),
    /// The value of one of its extended attributes.
    Xattr(FileId, ByteBuf, Option<ByteBuf>),
    /// How the job left it. A host that is lost never says.
    Left(FileId, Left),
    /// This file is about to get another name. Changes made under that one are undone under this.
    Linked(#[serde(with = "As::<Raw>")] PathBuf),
}

/// What it takes to bring a name back.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Removed {
    /// The same inode has this name in the interval's directory.
    Linked(String),
    /// Earlier entries with this id hold the contents.
    File(FileId, Attributes),
    Directory(Attributes),
    Fifo(Attributes),
    Symlink(#[serde(with = "As::<Raw>")] PathBuf),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Data {
    /// A hole.
    Zeros,
    /// The bytes follow the entry.
    Inline,
    /// They are the file of this name in the interval's directory.
    Kept(String),
}

/// Its number, and its time of birth where that is known. Both are the same on all hosts, but not in a copy.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Inode(u64, Option<Time>);

/// Changes with any write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    pub modified: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: u32,
    pub owner: (u32, u32),
}

/// What tells the job's changes to a file from those of others.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Left {
    /// After the job's last change.
    pub stamp: Stamp,
    /// If the job changed them.
    pub attributes: Option<Attributes>,
    /// Whether another program had it open for writing.
    pub is_shared: bool,
    /// Whether the job may have changed bytes that `extents` do not cover.
    pub is_opaque: bool,
    /// How much the job added at the end. `None` if it changed the length in any other way.
    pub appended: Option<u64>,
    pub extents: Vec<Extent>,
}

/// Bytes that the job wrote, with the CRC-32 of some of them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Extent {
    pub range: Range<u64>,
    pub check: Option<(Range<u64>, u32)>,
}

/// Entries on their way into a log.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    /// Whose log.
    pub interval: u64,
    /// Whether they must be durable before the change goes ahead, whatever that costs.
    pub is_urgent: bool,
    #[serde(with = "serde_bytes")]
    pub(crate) frames: Vec<u8>,
}

impl Batch {
    pub(crate) fn push(&mut self, entry: &Entry, data: &[u8]) {
        frame::encode(entry, data, &mut self.frames);
    }
}

impl Inode {
    pub fn number(self) -> u64 {
        self.0
    }

    pub fn is(self, other: Self) -> bool {
        self.0 == other.0 && self.1.zip(other.1).is_none_or(|(one, other)| one == other)
    }
}

impl From<&Stat> for Inode {
    fn from(stat: &Stat) -> Self {
        Self(stat.identity.inode, stat.identity.born)
    }
}

impl From<&Stat> for Stamp {
    fn from(stat: &Stat) -> Self {
        Self { size: stat.size, modified: stat.modified }
    }
}

impl From<&Stat> for Attributes {
    fn from(stat: &Stat) -> Self {
        Self { mode: stat.mode, owner: stat.owner }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_present_formats_entries_are_read_whole() {
        samples::assert_schema::<Header>("journal-header");
        samples::assert_schema::<Entry>("journal-entry");
    }
}
