//! The order in which an interval's entries are undone.
//!
//! A host does not hear of the others' renames and removals. So it may first change a file that it has open under a
//! name that the file has lost, or under none. Such an entry is moved to just before the one that took the name.

use std::collections::HashMap;
use std::path::Path;

use crate::entry::{Change, Entry, Inode, Removed};

/// An entry, and for one that says how a file was found, the name which that has when the entry is undone.
pub struct Turn<'a> {
    pub index: usize,
    pub name: Option<&'a Path>,
}

pub fn newest_first(entries: &[(Entry, u64)]) -> impl Iterator<Item = Turn<'_>> {
    let mut lost = HashMap::<u64, Vec<(usize, &Path, Inode)>>::new();
    let mut turns = Vec::with_capacity(entries.len());
    for (index, (entry, _)) in entries.iter().enumerate() {
        let (name, inode) = match &entry.change {
            Change::Found(_, path, inode, _) => (Some(path.as_path()), Some(inode)),
            Change::Unnamed(_, inode, _) => (None, Some(inode)),
            // Only a link keeps the number from being used again.
            Change::Removed(path, inode, Removed::Linked(_))
            | Change::Renamed(path, _, inode)
            | Change::Exchanged(path, _, inode) => {
                lost.entry(inode.number()).or_default().push((index, path, *inode));
                (None, None)
            }
            _ => (None, None),
        };
        let loss = inode.and_then(|inode| {
            let losses = lost.get(&inode.number())?.iter();
            losses
                .copied()
                .rfind(|(_, path, other)| other.is(*inode) && name.is_none_or(|name| name == *path))
        });
        turns.push(match loss {
            Some((loss, name, _)) => ((loss, false), Turn { index, name: Some(name) }),
            None => ((index, true), Turn { index, name }),
        });
    }
    turns.sort_by_key(|(place, _)| *place);
    turns.into_iter().rev().map(|(_, turn)| turn)
}
