//! Reads one host's share of the journal back.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::Journal;
use crate::entry::{Change, Entry};
use crate::error::{At, Result};
use crate::frame::Reader;

/// Begins the name of a file of entries that need no order, which a host writes beside the log by itself.
pub(crate) const LEFT_PREFIX: &str = "left-";

/// What the job did in some intervals.
pub struct History {
    pub(crate) journal: Journal,
    /// Newest first. Each entry has the offset of its data in the log, and the oldest comes first.
    pub(crate) intervals: Vec<(u64, Vec<(Entry, u64)>)>,
}

/// The entries that one host undoes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// By interval, the host that wrote them and its volume.
    volumes: BTreeMap<u64, BTreeSet<(u32, u32)>>,
}

impl History {
    /// Reads one host's share of the journal, but for the disks that this machine does not have.
    pub fn read(journal: &Journal, share: &Share) -> Result<Self> {
        let mut intervals = Vec::new();
        for (&interval, volumes) in share.volumes.iter().rev() {
            let (mut entries, mut volumes) = (Vec::new(), volumes.clone());
            let mut take = |entry: Entry, offset| {
                let key = (entry.host, entry.volume);
                match &entry.change {
                    _ if !volumes.contains(&key) => {}
                    Change::Volume(volume) if !volume.is_here() => drop(volumes.remove(&key)),
                    _ => entries.push((entry, offset)),
                }
            };
            for_each(journal.open(interval)?.1, &mut take)?;
            let directory = journal.path_of(interval);
            for file in fs::read_dir(&directory).at("list", &directory)? {
                let file = file.at("list", &directory)?;
                if file.file_name().as_encoded_bytes().starts_with(LEFT_PREFIX.as_bytes()) {
                    for_each(Reader::open(&file.path())?, &mut take)?;
                }
            }
            intervals.push((interval, entries));
        }
        Ok(Self { journal: journal.clone(), intervals })
    }
}

impl Share {
    pub(crate) fn add(&mut self, interval: u64, host: u32, volume: u32) {
        self.volumes.entry(interval).or_default().insert((host, volume));
    }

    /// The intervals that it has entries in.
    pub fn intervals(&self) -> impl Iterator<Item = u64> {
        self.volumes.keys().copied()
    }

    /// Takes on another's work.
    pub fn merge(&mut self, other: Self) {
        for (interval, volumes) in other.volumes {
            self.volumes.entry(interval).or_default().extend(volumes);
        }
    }

    /// The files of the journal that it may need, relative to the journal's directory.
    pub fn files(&self, journal: &Journal) -> Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for directory in self.volumes.keys().map(|&interval| journal.path_of(interval)) {
            let name = Path::new(directory.file_name().unwrap_or_default());
            for file in fs::read_dir(&directory).at("list", &directory)? {
                files.push(name.join(file.at("list", &directory)?.file_name()));
            }
        }
        Ok(files)
    }
}

pub(crate) fn for_each(mut reader: Reader, take: &mut dyn FnMut(Entry, u64)) -> Result<()> {
    while let Some((entry, offset)) = reader.next()? {
        take(entry, offset);
    }
    Ok(())
}
