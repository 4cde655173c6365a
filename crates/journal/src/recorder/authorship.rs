//! Gathers what tells the job's changes to one file from those of other programs.
//!
//! No unprivileged process learns who wrote to a file. But the job's watched writes are seen, its opens are counted, and
//! the kernel tells of every close. When in doubt a change counts as the job's: a rollback keeps what it displaces,
//! whereas a change of the job's that stayed would spoil its results.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rangemap::RangeMap;
use rustix::process::Pid;
use sys::descriptor::Descriptor;
use sys::stat::Stat;

use crate::entry::{Attributes, Extent, Left, Stamp};

/// How much of the end of a write is checksummed.
pub const CHECKED_BYTES: u64 = 16 << 10;
/// A file with more separate extents than this counts as changed throughout.
const MAX_EXTENTS: usize = 1 << 16;
/// The most unwatched descriptors that are followed for one file.
const MAX_HOLDERS: usize = 64;

type Check = Option<(Range<u64>, u32)>;

#[derive(Default)]
pub struct Authorship {
    /// The job's opens for writing, less anybody's closes.
    writers: u32,
    is_shared: bool,
    is_mapped: bool,
    is_opaque: bool,
    /// Whether the job has changed the length other than by adding at the end.
    is_reshaped: bool,
    /// How the file looked when the job had closed it, unless the job has touched it since.
    settled: Option<Stamp>,
    extents: RangeMap<u64, Check>,
    appended: u64,
    /// The newest write: whose, where, and how the file looked before.
    newest: Option<(Pid, Range<u64>, Stamp)>,
    /// Descriptors whose writes are not seen, and where those began to add to the end.
    unwatched: Option<(Vec<Descriptor>, u64)>,
    has_unknown_holder: bool,
}

impl Authorship {
    pub fn opened(&mut self) {
        self.writers += 1;
        self.touched();
    }

    pub fn touched(&mut self) {
        self.settled = None;
    }

    /// The job may change any byte, unseen.
    pub fn obscure(&mut self) {
        (self.is_opaque, self.extents) = (true, RangeMap::new());
        self.touched();
    }

    pub fn mapped(&mut self) {
        self.is_mapped = true;
        self.obscure();
    }

    pub fn is_opaque(&self) -> bool {
        self.is_opaque
    }

    pub fn is_in_use(&self) -> bool {
        self.writers > 0 || self.is_mapped || self.unwatched.is_some()
    }

    /// The job writes `range` of a file that has `size` bytes. `tail` gives the last of those bytes.
    pub fn wrote(&mut self, mut range: Range<u64>, size: u64, tail: impl FnOnce() -> Option<Vec<u8>>) {
        self.touched();
        if self.is_opaque || range.is_empty() {
            return;
        }
        let check = tail().map(|tail| (range.end - tail.len() as u64..range.end, crc32fast::hash(&tail)));
        if range.start == size {
            self.appended += range.end - range.start;
            let before = size.checked_sub(1).and_then(|last| self.extents.get_key_value(&last));
            range.start = before.map_or(size, |(before, _)| before.start);
        } else if range.end > size {
            (self.is_reshaped, range.start) = (true, range.start.min(size));
        }
        self.extents.insert(range, check);
        if self.extents.len() > MAX_EXTENTS {
            self.obscure();
        }
    }

    /// Follows [`Self::wrote`]. A write whose thread is killed never runs, and must not then be taken for overwritten.
    /// A file that looks as it did `before` shows that. Once two threads' writes are under way, nothing does.
    pub fn await_write(&mut self, thread: Pid, range: Range<u64>, before: Stamp) {
        let earlier = self.newest.replace((thread, range.clone(), before));
        if let Some((_, theirs, _)) = earlier.filter(|earlier| earlier.0 != thread && earlier.2 == before) {
            [theirs, range].into_iter().for_each(|range| self.forget_check(range));
        }
    }

    fn forget_check(&mut self, range: Range<u64>) {
        if !self.is_opaque && !range.is_empty() {
            self.extents.insert(range, None);
        }
    }

    /// The job adds zeros.
    pub fn lengthened(&mut self, added: Range<u64>) {
        self.is_reshaped |= !added.is_empty();
        self.wrote(added.clone(), added.start, || None);
    }

    /// The job can add to the end unseen, through `holder` or a descriptor that is not known.
    pub fn held(&mut self, holder: Option<Descriptor>, size: u64) {
        self.touched();
        let (holders, _) = self.unwatched.get_or_insert((Vec::new(), size));
        match holder.filter(|_| holders.len() < MAX_HOLDERS) {
            Some(holder) if holders.contains(&holder) => {}
            Some(holder) => holders.push(holder),
            None => self.has_unknown_holder = true,
        }
    }

    /// Somebody has closed the file at `path`, having had it open for writing. `look` gives its present attributes.
    pub fn closed(&mut self, path: &Path, look: impl FnOnce() -> Option<Stat>) {
        self.is_shared |= self.writers == 0;
        self.writers = self.writers.saturating_sub(1);
        if self.unwatched.is_none() && (self.is_in_use() || self.settled.is_some()) {
            return;
        }
        let Some(stat) = look() else { return };
        if let Some((mut holders, start)) = self.unwatched.take() {
            let (count, mut end) = (holders.len(), start);
            holders.retain(|holder| {
                let is_same = Stat::cached(&holder.link()).is_ok_and(|held| held.identity == stat.identity);
                is_same && holder.describe().map(|held| end = end.max(held.offset)).is_ok()
            });
            // If all of the job's descriptors are still there, the close was another's, and so is what lies beyond them.
            let is_anothers = holders.len() == count && count > 0 && !self.has_unknown_holder;
            let size = end.max(stat.size);
            self.claim(start..if is_anothers { end } else { size }, path);
            self.unwatched = (!holders.is_empty() || self.writers > 0).then_some((holders, size));
        }
        if !self.is_in_use() {
            self.settled = Some((&stat).into());
        }
    }

    fn claim(&mut self, added: Range<u64>, path: &Path) {
        let length = CHECKED_BYTES.min(added.end - added.start);
        let tail = || {
            let mut tail = vec![0; length as usize];
            File::open(path).and_then(|file| file.read_exact_at(&mut tail, added.end - length)).ok()?;
            Some(tail)
        };
        self.wrote(added.clone(), added.start, tail);
    }

    /// The job's other hosts may be on this machine too, so a close that was not this host's may be the job's.
    pub fn doubt_closes(&mut self) {
        if self.is_shared {
            self.touched();
        }
    }

    /// `look` gives the file's present attributes. Those are needed unless it is settled and they are unchanged.
    pub fn leave(
        mut self,
        path: &Path,
        has_attributes: bool,
        look: impl FnOnce() -> Option<Stat>,
    ) -> Option<Left> {
        let (stamp, attributes) = match self.settled.filter(|_| !has_attributes) {
            Some(stamp) => (stamp, None),
            None => {
                let stat = look()?;
                (self.settled.unwrap_or((&stat).into()), has_attributes.then(|| Attributes::from(&stat)))
            }
        };
        if let Some((_, start)) = self.unwatched.take() {
            self.claim(start..stamp.size.max(start), path);
        }
        // A write may have failed, or fallen short.
        if let Some((_, range, _)) = self.newest.take().filter(|newest| newest.2 == stamp) {
            self.forget_check(range);
        }
        let beyond = stamp.size..u64::MAX;
        let unwritten =
            self.extents.overlapping(&beyond).map(|(range, _)| range.end - range.start.max(stamp.size));
        self.appended = self.appended.saturating_sub(unwritten.sum());
        self.extents.remove(beyond);
        let extent = |(range, check): (Range<u64>, Check)| Extent {
            // A later write may have covered the bytes that were checked.
            check: check.filter(|(checked, _)| range.start <= checked.start && checked.end <= range.end),
            range,
        };
        Some(Left {
            stamp,
            attributes,
            is_shared: self.is_shared,
            is_opaque: self.is_opaque,
            appended: (!self.is_reshaped && !self.is_opaque).then_some(self.appended),
            extents: self.extents.into_iter().map(extent).collect(),
        })
    }
}
