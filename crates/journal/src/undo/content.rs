//! The model of one inode: which bytes and attributes it is to have, and whether others' changes stand in the way.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rangemap::{RangeMap, RangeSet};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use sys::stat::Stat;

use crate::entry::{Attributes, Left, Stamp};

pub const CHANGED: &str = "another program has changed it too";
const SHORTENED: &str = "another program has cut off bytes that cannot be brought back";

/// Where the byte at some offset comes from: the same offset, plus `shift`, in `store`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub store: Store,
    pub shift: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Store {
    /// The file as it is now.
    Present,
    Zeros,
    /// The file of the journal with this index.
    Journal(usize),
}

pub struct Content {
    /// What the user knows it as.
    pub name: PathBuf,
    /// Where the inode is now, unless it has to be made again.
    pub present: Option<(PathBuf, Stat)>,
    pub stamp: Stamp,
    pub pieces: RangeMap<u64, Source>,
    /// What others have added at the end, by where it was. The last is the oldest.
    foreign: Vec<(Range<u64>, Source)>,
    pub attributes: Attributes,
    pub xattrs: BTreeMap<ByteBuf, Option<ByteBuf>>,
    /// Whether it keeps changes by others, and so its date.
    pub is_shared: bool,
}

/// What the entries of one interval say about one file. Each comes with its index in the log.
#[derive(Clone, Default)]
pub struct Notes {
    /// How many ids it has. Each has a `Left` unless its host was lost.
    pub ids: usize,
    /// Whether its first entry says that its name was free.
    pub is_created: bool,
    pub found: Option<(usize, Stamp)>,
    pub old_bytes: Vec<(usize, Range<u64>, Source)>,
    pub is_resized: bool,
    pub attributes: Vec<(usize, Attributes)>,
    pub xattrs: Vec<(usize, ByteBuf, Option<ByteBuf>)>,
    pub lefts: Vec<Left>,
}

impl Source {
    pub const UNCHANGED: Self = Self { store: Store::Present, shift: 0 };

    /// For `range`, if its bytes begin at `offset` in `store`.
    pub fn at(store: Store, offset: u64, range: &Range<u64>) -> Self {
        let shift = if store == Store::Zeros { 0 } else { offset.wrapping_sub(range.start) as i64 };
        Self { store, shift }
    }

    pub fn offset_of(self, offset: u64) -> u64 {
        offset.wrapping_add_signed(self.shift)
    }
}

impl Notes {
    /// Adds those under another id, whose first entry is older than any so far.
    pub fn absorb(&mut self, older: Self) {
        (self.ids, self.is_created) = (self.ids + 1, older.is_created);
        self.found = self.found.into_iter().chain(older.found).min_by_key(|(index, _)| *index);
        self.is_resized |= older.is_resized;
        self.old_bytes.extend(older.old_bytes);
        self.attributes.extend(older.attributes);
        self.xattrs.extend(older.xattrs);
        self.lefts.extend(older.lefts);
    }

    /// Whether the job may really have changed what the file holds, rather than only have been able to.
    pub fn has_changed_bytes(&self) -> bool {
        let is_idle = |left: &Left| left.appended == Some(0) && left.extents.is_empty();
        let is_unused =
            !self.lefts.is_empty() && self.lefts.len() >= self.ids && self.lefts.iter().all(is_idle);
        (self.is_resized || !self.old_bytes.is_empty()) && !is_unused
    }

    fn old_length(&self) -> u64 {
        self.found.filter(|_| !self.is_created).map_or(0, |(_, found)| found.size)
    }
}

impl Content {
    pub fn of(path: PathBuf, stat: Stat) -> Self {
        let whole = Some(0..stat.size).filter(|whole| !whole.is_empty());
        Self {
            pieces: whole.into_iter().map(|whole| (whole, Source::UNCHANGED)).collect(),
            stamp: (&stat).into(),
            present: Some((path.clone(), stat)),
            ..Self::blank(path, (&stat).into())
        }
    }

    pub fn blank(name: PathBuf, attributes: Attributes) -> Self {
        Self {
            name,
            present: None,
            stamp: Stamp { size: 0, modified: (0, 0) },
            pieces: RangeMap::new(),
            foreign: Vec::new(),
            attributes,
            xattrs: BTreeMap::new(),
            is_shared: false,
        }
    }

    /// Takes it from the end of an interval to the beginning. `stores` are the journal's files.
    /// An error leaves it as it was. With `overwrites`, changes by others that are in the way go too.
    pub fn undo(
        &mut self,
        mut notes: Notes,
        stores: &[PathBuf],
        overwrites: bool,
    ) -> Result<(), &'static str> {
        let foreign = match self.foreign_tail(&notes, stores) {
            Err(_) if self.lacks_bytes(&notes, notes.old_length()) => return Err(SHORTENED),
            Err(_) if overwrites => None,
            foreign => foreign?,
        };
        let (length, is_changed) = (notes.old_length(), notes.has_changed_bytes());
        // An inode that the job made is dropped whole.
        if foreign.is_some() || is_changed && notes.found.is_some() && !notes.is_created {
            if self.lacks_bytes(&notes, length) {
                return Err(SHORTENED);
            }
            self.restore_bytes(&mut notes, length, foreign);
        }
        let has_new_date = is_changed
            || !notes.attributes.is_empty()
            || notes.lefts.iter().any(|left| left.stamp == self.stamp);
        if let Some((_, found)) = notes.found.filter(|_| has_new_date) {
            self.stamp.modified = found.modified;
        }

        // A mode that another has set since stays.
        let as_left = Vec::from_iter(notes.lefts.iter().filter_map(|left| left.attributes));
        let oldest = notes.attributes.iter().min_by_key(|(index, _)| index);
        if let Some(&(_, old)) = oldest.filter(|_| as_left.is_empty() || as_left.contains(&self.attributes)) {
            self.attributes = old;
        }
        notes.xattrs.sort_by_key(|(index, ..)| std::cmp::Reverse(*index));
        self.xattrs.extend(notes.xattrs.into_iter().map(|(_, name, value)| (name, value)));
        Ok(())
    }

    /// Whether some of its first `length` bytes are neither in it nor in the journal.
    fn lacks_bytes(&self, notes: &Notes, length: u64) -> bool {
        let kept = RangeSet::from_iter(notes.old_bytes.iter().map(|(_, range, _)| range.clone()));
        self.stamp.size < length && kept.gaps(&(self.stamp.size..length)).next().is_some()
    }

    fn restore_bytes(&mut self, notes: &mut Notes, length: u64, foreign: Option<Vec<Range<u64>>>) {
        for range in foreign.iter().flatten().rev() {
            let pieces = self.pieces.overlapping(range).map(|(piece, source)| (clip(piece, range), *source));
            self.foreign.extend(Vec::from_iter(pieces).into_iter().rev());
        }
        notes.old_bytes.sort_by_key(|(index, ..)| std::cmp::Reverse(*index));
        for (_, range, source) in &notes.old_bytes {
            self.pieces
                .extend(Some((clip(range, &(0..length)), *source)).filter(|(range, _)| !range.is_empty()));
        }
        self.is_shared |= foreign.is_some();
        if notes.is_resized || foreign.is_some() || self.stamp.size < length {
            self.cut(length);
        }
        self.is_shared |= self.stamp.size != length;
    }

    pub fn cut(&mut self, length: u64) {
        self.pieces.remove(length..u64::MAX);
        self.stamp.size = length;
    }

    pub fn has_foreign_tail(&self) -> bool {
        !self.foreign.is_empty()
    }

    /// Puts what others have added after all else.
    pub fn append_foreign_tail(&mut self) {
        while let Some((was, source)) = self.foreign.pop() {
            let range = self.stamp.size..self.stamp.size + (was.end - was.start);
            self.stamp.size = range.end;
            self.pieces.insert(range.clone(), Source::at(source.store, source.offset_of(was.start), &range));
        }
    }

    /// `None` if the job alone seems to have changed it. Else what others have added beyond its old end.
    fn foreign_tail(
        &self,
        notes: &Notes,
        stores: &[PathBuf],
    ) -> Result<Option<Vec<Range<u64>>>, &'static str> {
        let (lefts, length, size) = (&notes.lefts, notes.old_length(), self.stamp.size);
        let has_bytes = notes.is_created || notes.is_resized || !notes.old_bytes.is_empty();
        if lefts.len() < notes.ids || !has_bytes {
            return Ok(None);
        }
        let (appended, is_opaque) = (
            lefts.iter().map(|left| left.appended).sum::<Option<u64>>(),
            lefts.iter().any(|left| left.is_opaque),
        );
        let surplus = appended.map(|appended| size.saturating_sub(length + appended));
        let has_stamp = lefts.iter().any(|left| left.stamp == self.stamp);
        let is_shared = matches!(&lefts[..], [only] if only.is_shared && !is_opaque);
        if has_stamp && !is_shared && surplus.is_none_or(|surplus| surplus == 0) {
            return Ok(None);
        } else if is_opaque {
            return Err(CHANGED);
        }

        let (mut own, mut contested) = (RangeSet::new(), RangeSet::new());
        for extent in lefts.iter().flat_map(|left| &left.extents) {
            contested
                .extend(Vec::from_iter(own.overlapping(&extent.range).map(|it| clip(it, &extent.range))));
            own.insert(extent.range.clone());
        }
        if own.is_empty() && notes.old_bytes.is_empty() && size < length {
            return Ok(None);
        }
        for extent in lefts.iter().flat_map(|left| &left.extents) {
            let is_intact = match &extent.check {
                // Which host wrote last is not known.
                Some((range, _)) if contested.overlaps(range) => has_stamp,
                Some((range, sum)) => self.read(range, stores).is_some_and(|it| crc32fast::hash(&it) == *sum),
                None => extent.range.end <= size && (has_stamp || extent.range.start >= length),
            };
            if !is_intact {
                return Err(CHANGED);
            }
        }
        let tail = Vec::from_iter(own.gaps(&(length..size.max(length))));
        // More than that would be the job's own, at places that appends which came at once have confused.
        let is_explained =
            tail.iter().map(|range| range.end - range.start).sum::<u64>() <= surplus.unwrap_or(0);
        if is_explained { Ok(Some(tail)) } else { Err(CHANGED) }
    }

    fn read(&self, range: &Range<u64>, stores: &[PathBuf]) -> Option<Vec<u8>> {
        let mut bytes =
            (range.end <= self.stamp.size).then(|| vec![0; (range.end - range.start) as usize])?;
        for (piece, source) in self.pieces.overlapping(range) {
            let path = match source.store {
                Store::Present => &self.present.as_ref()?.0,
                Store::Journal(index) => &stores[index],
                Store::Zeros => continue,
            };
            let piece = clip(piece, range);
            let into = &mut bytes[(piece.start - range.start) as usize..(piece.end - range.start) as usize];
            File::open(path).and_then(|file| file.read_exact_at(into, source.offset_of(piece.start))).ok()?;
        }
        Some(bytes)
    }
}

pub fn clip(range: &Range<u64>, to: &Range<u64>) -> Range<u64> {
    range.start.max(to.start)..range.end.min(to.end)
}
