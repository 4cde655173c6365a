//! What one host knows of the files that the job has touched in one interval.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rangemap::RangeSet;
use rustix::fs::inotify;
use rustix::process::Pid;
use rustix::time::{ClockId, clock_gettime};
use sys::descriptor::Descriptor;
use sys::stat::{Identity, Stat, Time};

use super::authorship::Authorship;
use super::places::Places;
use super::{Interval, Sink};
use crate::Batch;
use crate::entry::{Change, Entry, FileId};
use crate::error::{At, Error, Result};
use crate::history::LEFT_PREFIX;

/// The most names, files and directories that are remembered. Beyond that, some changes are recorded twice.
const MAX_REMEMBERED: usize = 1 << 20;
/// A batch is sent once it is this large.
const BATCH_BYTES: usize = 1 << 20;

/// The file that a call acts on.
#[derive(Clone, Copy, Debug)]
pub enum Target<'a> {
    /// By a path with no symbolic link before its last name.
    Name(&'a Path),
    /// By a descriptor of the caller's.
    Descriptor(Descriptor),
}

/// Each method takes a change that is about to happen. One that is bound to fail is not recorded.
pub struct Changes {
    pub(super) interval: Interval,
    pub(super) places: Places,
    pub(super) files: HashMap<Key, Tracked>,
    pub(super) names: BTreeMap<OsString, Name>,
    pub(super) identities: HashMap<Identity, Key>,
    pub(super) batch: Batch,
    /// For the recorder to take.
    pub(super) new_names: Vec<PathBuf>,
    sink: Arc<dyn Sink>,
    began: Time,
    last_number: u64,
    /// Whether all that was learnt is still known. If not, the job's closes would pass for others'.
    is_complete: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key(u64);

#[derive(Clone, Copy, Default)]
pub(super) struct Name {
    /// The entry which says that the name was free, if undoing that still covers whatever has it.
    pub created: Option<FileId>,
    pub file: Option<Key>,
}

#[derive(Default)]
pub(super) struct Tracked {
    pub path: PathBuf,
    /// Its name before the last rename, which may never have run.
    pub former: Option<PathBuf>,
    pub volume: u32,
    /// Unknown at first for a file that the job is creating.
    pub identity: Option<Identity>,
    /// From its first entry on.
    pub id: Option<FileId>,
    /// Whether the job made it in this interval, so that none of it has to be kept.
    pub is_new: bool,
    /// Whether the snapshot holds its contents.
    pub is_in_image: bool,
    /// Its length before the first change.
    pub old_length: u64,
    /// The old bytes that are in the journal.
    pub saved: RangeSet<u64>,
    pub is_resized: bool,
    pub has_attributes: bool,
    pub xattrs: Vec<Vec<u8>>,
    /// The last write at a descriptor's own offset.
    pub last_write: Option<(Pid, Range<u64>)>,
    pub authorship: Authorship,
}

impl Tracked {
    pub fn moves_to(&mut self, path: &Path) {
        let former = std::mem::replace(&mut self.path, path.to_owned());
        // An exchange goes by way of a name that is no real one.
        self.former = Some(former).filter(|former| former.is_absolute()).or(self.former.take());
    }

    pub fn is_being_created(&self) -> bool {
        self.is_new && self.identity.is_none() && self.authorship.is_in_use()
    }
}

impl Target<'_> {
    /// A path that leads to it.
    pub(super) fn reach(self) -> PathBuf {
        match self {
            Self::Name(path) => path.to_owned(),
            Self::Descriptor(descriptor) => descriptor.link(),
        }
    }

    fn stat(self, is_fresh: bool) -> Option<Stat> {
        match self {
            Self::Name(path) => Stat::of_name(path).ok()?,
            Self::Descriptor(descriptor) if is_fresh => Stat::fresh(&descriptor.link()).ok(),
            Self::Descriptor(descriptor) => Stat::cached(&descriptor.link()).ok(),
        }
    }

    /// What the kernel calls it, and whether that name leads to it.
    fn name(self, stat: &Stat) -> Option<(PathBuf, bool)> {
        let Self::Descriptor(descriptor) = self else { return Some((self.reach(), true)) };
        let path = fs::read_link(descriptor.link()).ok().filter(|path| path.is_absolute())?;
        let leads_to_it = || Stat::cached(&path).is_ok_and(|named| named.identity == stat.identity);
        let is_named = !path.as_os_str().as_bytes().ends_with(b" (deleted)") || leads_to_it();
        Some((path, is_named))
    }
}

/// What is at `path`, unless that is known to be another file by now.
fn look(path: &Path, identity: Option<Identity>) -> Option<Stat> {
    Stat::of_name(path).ok()?.filter(|stat| identity.is_none_or(|it| it.inode == stat.identity.inode))
}

impl Changes {
    pub(super) fn new(interval: Interval, sink: Arc<dyn Sink>, closings: Option<Arc<OwnedFd>>) -> Self {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        Self {
            places: Places::new(&interval, closings),
            files: HashMap::new(),
            names: BTreeMap::new(),
            identities: HashMap::new(),
            batch: Batch { interval: interval.number, ..Batch::default() },
            began: (now.tv_sec, now.tv_nsec as u32),
            last_number: 0,
            new_names: Vec::new(),
            is_complete: true,
            interval,
            sink,
        }
    }

    pub(super) fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// A new name in the interval's directory and its path, if this host sees that.
    pub(super) fn place_to_keep(&mut self) -> Option<(String, PathBuf)> {
        let directory = self.interval.journal.as_ref()?.path_of(self.interval.number);
        let name = format!("{}-{}", { self.interval.host }, self.next_number());
        Some((name.clone(), directory.join(name)))
    }

    pub(super) fn push(&mut self, volume: u32, change: Change, data: &[u8]) -> Result<()> {
        self.batch.is_urgent |= self.places.is_remote(volume);
        self.batch.push(&Entry { host: self.interval.host, volume, change }, data);
        if self.batch.frames.len() >= BATCH_BYTES { self.flush() } else { Ok(()) }
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        let is_stored = self.batch.frames.is_empty() || self.sink.append(&self.batch);
        self.batch.frames.clear();
        self.batch.is_urgent = false;
        if is_stored { Ok(()) } else { Err(Error::Incomplete { path: PathBuf::new(), why: "incomplete" }) }
    }

    /// The volume of what has or gets the name `path`. `None` if its directory is gone.
    pub(super) fn volume_of(&mut self, path: &Path) -> Option<u32> {
        let (number, new) = self.places.enter(path.parent()?)?;
        if let Some(volume) = new {
            let change = Change::Volume(volume);
            self.batch.push(&Entry { host: self.interval.host, volume: number, change }, &[]);
        }
        Some(number)
    }

    /// Begins to track a file under its name, in the place of any other.
    pub(super) fn track(&mut self, file: Tracked) -> Key {
        let key = Key(self.next_number());
        let name = self.names.entry(file.path.clone().into()).or_default();
        if let Some(replaced) = name.file.replace(key) {
            self.untrack(replaced);
        }
        self.identities.extend(file.identity.map(|identity| (identity, key)));
        self.files.insert(key, file);
        key
    }

    pub(super) fn untrack(&mut self, key: Key) -> Option<Tracked> {
        let file = self.files.remove(&key)?;
        file.identity.map(|identity| self.identities.remove(&identity));
        self.names.get_mut(file.path.as_os_str()).map(|name| name.file.take_if(|named| *named == key));
        Some(file)
    }

    pub(super) fn file(&mut self, key: Key) -> &mut Tracked {
        self.files.entry(key).or_default()
    }

    /// As [`Target::name`]. A file without a name counts only if another host may have linked it into the journal.
    fn name_of(&self, target: Target, stat: &Stat) -> Option<(PathBuf, bool)> {
        target.name(stat).filter(|&(_, is_named)| is_named || stat.links > 0 && !self.interval.is_alone)
    }

    /// Finds or begins the record of a file, unless it is exempt or has no name.
    pub(super) fn find(&mut self, target: Target) -> Option<(Key, Stat)> {
        let stat = target.stat(false)?;
        Some((self.find_as(target, &stat)?, stat))
    }

    pub(super) fn find_as(&mut self, target: Target, stat: &Stat) -> Option<Key> {
        if let Some(&key) = self.identities.get(&stat.identity) {
            return Some(key);
        }
        let (path, _) = self.name_of(target, stat).filter(|(path, _)| !self.places.is_exempt(path))?;
        let named = self.names.get(path.as_os_str()).and_then(|name| name.file);
        // Another host may have moved an older file to the name at which this one saw a file being created.
        let is_young = stat.identity.born.unwrap_or(stat.modified) >= self.began;
        if let Some(key) = named.filter(|&key| is_young && self.file(key).identity.is_none()) {
            self.file(key).identity = Some(stat.identity);
            self.identities.insert(stat.identity, key);
            return Some(key);
        }
        let volume = self.volume_of(&path)?;
        Some(self.track(Tracked { path, volume, identity: Some(stat.identity), ..Tracked::default() }))
    }

    /// Gives a file its first entry, unless it has one. Returns its id, unless it has gone meanwhile.
    pub(super) fn declare(&mut self, key: Key, target: Target) -> Result<Option<FileId>> {
        if let id @ Some(_) = self.file(key).id {
            return Ok(id);
        }
        let Some(stat) = target.stat(true) else { return Ok(None) };
        let Some((path, is_named)) = self.name_of(target, &stat) else { return Ok(None) };
        let id = self.next_number();
        let file = self.file(key);
        (file.id, file.old_length) = (Some(id), stat.size);
        let (volume, inode, stamp) = (file.volume, (&stat).into(), (&stat).into());
        let change =
            if is_named { Change::Found(id, path, inode, stamp) } else { Change::Unnamed(id, inode, stamp) };
        self.push(volume, change, &[]).map(|()| Some(id))
    }

    /// Returns whether there may be more.
    pub(super) fn note_some_closings(&mut self) -> bool {
        let Some(closings) = self.places.closings.clone() else { return false };
        let mut buffer = [MaybeUninit::uninit(); 512];
        let mut events = inotify::Reader::new(&closings, &mut buffer);
        while let Ok(event) = events.next() {
            if let Some((directory, name)) = self.places.watched_as(event.wd()).zip(event.file_name()) {
                let path = directory.join(OsStr::from_bytes(name.to_bytes()));
                let key = self.names.get(path.as_os_str()).and_then(|name| name.file);
                if let Some(Tracked { identity, authorship, .. }) = key.map(|key| self.file(key)) {
                    authorship.closed(&path, || look(&path, *identity));
                }
            }
            if events.is_buffer_empty() {
                return true;
            }
        }
        false
    }

    /// Takes in the closes so far, which must not be mistaken for those of later opens or names.
    pub(super) fn catch_up(&mut self) {
        while self.note_some_closings() {}
    }

    /// The entry that says how the job has left a file.
    pub(super) fn left(&self, file: Tracked) -> Option<Entry> {
        let Tracked { path, former, volume, identity, id, has_attributes, mut authorship, .. } = file;
        if !self.interval.is_alone {
            authorship.doubt_closes();
        }
        // If it is still where it was, what is known of it may be taken for that of the file it was to replace.
        let id =
            id.filter(|_| self.is_complete && former.is_none_or(|former| look(&former, identity).is_none()))?;
        let left = authorship.leave(&path, has_attributes, || look(&path, identity))?;
        Some(Entry { host: self.interval.host, volume, change: Change::Left(id, left) })
    }

    pub(super) fn limit(&mut self) {
        if self.names.len().max(self.files.len()).max(self.places.len()) >= MAX_REMEMBERED {
            (self.names, self.files, self.identities) = Default::default();
            self.places.forget_directories();
            self.is_complete = false;
        }
    }

    /// Says how the job has left its files. If that fails, all changes to them count as the job's.
    pub(super) fn finish(&mut self) {
        self.catch_up();
        // The link to the log may be gone by now, as when the launcher was killed.
        let own = self.interval.journal.as_ref().map(|journal| journal.path_of(self.interval.number));
        let mut say = || {
            for file in std::mem::take(&mut self.files).into_values() {
                match (self.left(file), &own) {
                    (Some(entry), Some(_)) => self.batch.push(&entry, &[]),
                    (Some(entry), None) => self.push(entry.volume, entry.change, &[])?,
                    (None, _) => {}
                }
            }
            let Some(own) = own.as_ref().filter(|_| !self.batch.frames.is_empty()) else {
                return self.flush();
            };
            let path = own.join(format!("{LEFT_PREFIX}{}", self.interval.host));
            fs::write(&path, &self.batch.frames).at("write", &path)
        };
        let _ = say();
    }
}
