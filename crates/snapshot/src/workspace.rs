//! Where the files are that grow while a job runs: the journal, and the copies of its output.
//!
//! They are in the checkpoint directory. An object store cannot append, so there they are in a local directory that is
//! *mirrored*: each file is a prefix, and each addition an object below it, a *segment*. A segment replaces all bytes
//! from its start on, so the same means cuts a file back, and merges small segments.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::{At, Error};
use crate::part::workers::in_parallel;
use crate::{SharedStorage, Storage};

const MAX_SEGMENT: u64 = 8 << 20;
/// So many segments at a file's end are merged, if they fit into one.
const MERGED: usize = 64;

/// A directory of files that are only appended to, cut back and removed. Each file has one writing process at a time.
#[derive(Clone, Debug)]
pub struct Workspace {
    path: PathBuf,
    mirror: Option<Arc<Mirror>>,
}

#[derive(Debug)]
struct Mirror {
    storage: SharedStorage,
    /// The segments of the files that this process has pushed, by key. `None` while they have to be listed.
    files: Mutex<BTreeMap<String, Arc<Mutex<Option<Segments>>>>>,
}

/// Those of one file. The live ones are in order.
#[derive(Debug, Default)]
struct Segments {
    live: Vec<Segment>,
    replaced: Vec<Segment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Segment {
    /// Orders a file's segments in time.
    number: u64,
    start: u64,
    end: u64,
}

impl Workspace {
    /// In a checkpoint directory, where there is nothing to push or fetch.
    pub fn at(path: &Path) -> Self {
        Self { path: path.into(), mirror: None }
    }

    /// In a local directory that stands for `storage`.
    pub fn mirrored(path: &Path, storage: SharedStorage) -> Self {
        Self { path: path.into(), mirror: Some(Arc::new(Mirror { storage, files: Mutex::default() })) }
    }

    /// The directory.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What the user calls the place where its files last.
    pub fn location(&self) -> PathBuf {
        self.mirror.as_ref().map_or(self.path.clone(), |mirror| mirror.storage.name(""))
    }

    /// Whether a file lasts only as far as it has been pushed.
    pub fn is_mirrored(&self) -> bool {
        self.mirror.is_some()
    }

    /// Makes the local file or directory at `path` from the storage, if that has it. A file that lacks a segment is empty.
    pub fn fetch(&self, path: &Path) -> Result<(), Error> {
        let Some((Mirror { storage, .. }, key)) = self.locate(path) else { return Ok(()) };
        let names = storage.list(&key)?;
        let segments = Segments::named(&names);
        if segments.live.is_empty() {
            let mut inner = names.iter().filter(|name| !matches!(name.as_str(), "." | ".."));
            return inner.try_for_each(|name| self.fetch(&path.join(name)));
        }
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path.parent().unwrap_or(path))
            .at("create", path)?;
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(path)
            .at("create", path)?;
        match segments.copy_to(&file, path, &**storage, &key) {
            Err(error) if error.is_damage() => file.set_len(0).at("write", path),
            outcome => outcome,
        }
    }

    /// Makes durable what the file at `path` has gained or lost at its end, or that it is gone.
    pub fn push(&self, path: &Path) -> Result<(), Error> {
        self.push_from(path, u64::MAX)
    }

    /// Likewise, for a file whose bytes may differ from `offset` on.
    pub fn push_from(&self, path: &Path, offset: u64) -> Result<(), Error> {
        let Some((Mirror { storage, files }, key)) = self.locate(path) else { return Ok(()) };
        let known = files.lock().entry(key.clone()).or_default().clone();
        let mut known = known.lock();
        // After a failure, the storage may have one segment more than is known.
        let mut segments =
            known.take().map_or_else(|| storage.list(&key).map(|it| Segments::named(&it)), Ok)?;
        match File::open(path) {
            Ok(file) => segments.extend((&file, path), offset, &**storage, &key)?,
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error).at("open", path),
            Err(_) if segments.live.is_empty() => {}
            Err(_) => segments = storage.delete(&key).map(|()| Segments::default())?,
        }
        *known = Some(segments);
        Ok(())
    }

    /// Removes from the storage the file or directory that was at `path`.
    pub fn forget(&self, path: &Path) -> Result<(), Error> {
        let Some((Mirror { storage, files }, key)) = self.locate(path) else { return Ok(()) };
        files.lock().retain(|file, _| !Path::new(file).starts_with(&key));
        storage.delete(&key)
    }

    fn locate(&self, path: &Path) -> Option<(&Mirror, String)> {
        Some((self.mirror.as_deref()?, path.strip_prefix(&self.path).ok()?.to_str()?.into()))
    }
}

impl Segment {
    fn parse(name: &str) -> Option<Self> {
        let [number, start, end] = name.split('-').map(|it| it.parse().ok()).collect::<Option<Vec<_>>>()?[..]
        else {
            return None;
        };
        (start <= end && end - start <= MAX_SEGMENT).then_some(Self { number, start, end })
    }

    fn key(&self, file: &str) -> String {
        format!("{file}/{:08}-{}-{}", self.number, self.start, self.end)
    }
}

impl Segments {
    fn named(names: &[String]) -> Self {
        let (mut all, mut segments) =
            (Vec::from_iter(names.iter().filter_map(|it| Segment::parse(it))), Self::default());
        all.sort();
        all.into_iter().for_each(|segment| segments.add(segment));
        segments
    }

    fn add(&mut self, segment: Segment) {
        let kept = self.live.partition_point(|earlier| earlier.start < segment.start);
        self.replaced.extend(self.live.drain(kept..));
        self.live.push(segment);
    }

    /// Stores `file` from `offset` on, or from the end of what is stored.
    fn extend(
        &mut self,
        (file, path): (&File, &Path),
        offset: u64,
        storage: &dyn Storage,
        key: &str,
    ) -> Result<(), Error> {
        let (length, stored) =
            (file.metadata().at("read", path)?.len(), self.live.last().map(|last| last.end));
        let mut start = stored.unwrap_or(0).min(length).min(offset);
        if stored == Some(length) && start == length {
            return Ok(());
        }
        let small = &self.live[self.live.partition_point(|it| it.start + MAX_SEGMENT < length)..];
        if small.len() >= MERGED {
            start = start.min(small[0].start);
        }
        loop {
            let number = self.live.last().map_or(0, |last| last.number + 1);
            let segment = Segment { number, start, end: length.min(start + MAX_SEGMENT) };
            let mut bytes = vec![0; (segment.end - start) as usize];
            file.read_exact_at(&mut bytes, start).at("read", path)?;
            storage.put(&segment.key(key), &bytes)?;
            self.add(segment);
            start = segment.end;
            if start == length {
                break;
            }
        }
        // What stays does no harm, and goes with its file.
        let delete = |segment: &Segment, _: &mut _| storage.delete(&segment.key(key));
        let _ = in_parallel(&std::mem::take(&mut self.replaced), storage.transfers(), delete, |_, ()| {});
        Ok(())
    }

    fn copy_to(&self, file: &File, path: &Path, storage: &dyn Storage, key: &str) -> Result<(), Error> {
        let lacking = || Error::damaged(&storage.name(key), "a segment is missing");
        let ends =
            self.live.iter().skip(1).map(|next| next.start).chain(self.live.last().map(|last| last.end));
        let tasks = Vec::from_iter(self.live.iter().zip(ends));
        if self.live[0].start > 0 {
            return Err(lacking());
        }
        let copy = |&(segment, end): &(&Segment, u64), _: &mut _| {
            let length = end - segment.start;
            let bytes = storage.get(&segment.key(key), length)?.filter(|bytes| bytes.len() as u64 == length);
            file.write_all_at(&bytes.ok_or_else(lacking)?, segment.start).at("write", path)
        };
        in_parallel(&tasks, storage.transfers(), copy, |_, ()| {})
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::storage::Memory;

    fn fetched(storage: &SharedStorage) -> Option<Vec<u8>> {
        let directory = tempfile::tempdir().unwrap();
        Workspace::mirrored(directory.path(), storage.clone()).fetch(&directory.path().join("a")).unwrap();
        fs::read(directory.path().join("a/log")).ok()
    }

    #[test]
    fn a_file_is_fetched_as_it_was_last_pushed_from_few_segments() {
        let (directory, storage) =
            (tempfile::tempdir().unwrap(), Arc::new(Memory::default()) as SharedStorage);
        let (path, mut random) = (directory.path().join("a/log"), SmallRng::seed_from_u64(1));
        let (mut workspace, mut bytes) = (Workspace::mirrored(directory.path(), storage.clone()), Vec::new());
        fs::create_dir(directory.path().join("a")).unwrap();
        for round in 0..600 {
            match random.random_range(0..100) {
                0 => bytes.truncate(random.random_range(0..=bytes.len())),
                1 => workspace = Workspace::mirrored(directory.path(), storage.clone()),
                _ => bytes.resize(bytes.len() + random.random_range(0..99), round as u8),
            }
            fs::write(&path, &bytes).unwrap();
            workspace.push(&path).unwrap();
            assert!(storage.list("a/log").unwrap().len() <= MERGED);
            assert!(round % 7 != 0 || fetched(&storage).unwrap() == bytes, "round {round}");
        }
        fs::remove_file(&path).unwrap();
        workspace.push(&path).unwrap();
        assert_eq!(fetched(&storage), None);
    }

    #[test]
    fn a_long_file_takes_several_segments_and_is_empty_without_one() {
        let (directory, storage) =
            (tempfile::tempdir().unwrap(), Arc::new(Memory::default()) as SharedStorage);
        let (path, bytes) = (directory.path().join("a/log"), b"odd".repeat(MAX_SEGMENT as usize - 1));
        fs::create_dir(directory.path().join("a")).and_then(|()| fs::write(&path, &bytes)).unwrap();
        Workspace::mirrored(directory.path(), storage.clone()).push(&path).unwrap();
        assert!(fetched(&storage) == Some(bytes));
        storage.delete(&format!("a/log/{}", storage.list("a/log").unwrap()[1])).unwrap();
        assert_eq!(fetched(&storage).unwrap(), b"");
    }
}
