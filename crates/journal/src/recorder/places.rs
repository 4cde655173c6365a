//! The directories in which the job changes files: which are recorded, and on what file system each is.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::inotify;
use sys::stat::Stat;

use super::Interval;
use crate::volume::Volume;

pub const SHARED_MEMORY: &str = "/dev/shm";
/// The most directories that are watched for files being closed. A user's watches are few, and others need some.
const MAX_WATCHED: usize = 1024;

pub struct Places {
    exempt: Vec<PathBuf>,
    /// The device that holds the journal.
    home: Option<u64>,
    /// The index of each is its number in entries. With its device, and a directory on it.
    volumes: Vec<(Volume, u64, Option<File>)>,
    /// With their volumes and their watches.
    directories: BTreeMap<OsString, (u32, Option<i32>)>,
    watched: HashMap<i32, PathBuf>,
    pub closings: Option<Arc<OwnedFd>>,
}

impl Places {
    pub fn new(interval: &Interval, closings: Option<Arc<OwnedFd>>) -> Self {
        let journal = interval.journal.as_ref().and_then(|journal| Stat::cached(journal.path()).ok());
        Self {
            exempt: interval.exempt.clone(),
            home: journal.map(|journal| journal.identity.device),
            volumes: Vec::new(),
            directories: BTreeMap::new(),
            watched: HashMap::new(),
            closings,
        }
    }

    pub fn is_exempt(&self, path: &Path) -> bool {
        is_no_jobs(path) || self.exempt.iter().any(|root| path.starts_with(root))
    }

    pub fn is_known(&self, directory: &Path) -> bool {
        self.directories.contains_key(directory.as_os_str())
    }

    /// The number of a directory's volume, and the volume itself if it is new. `None` if the directory is gone.
    pub fn enter(&mut self, directory: &Path) -> Option<(u32, Option<Volume>)> {
        if let Some(&(volume, _)) = self.directories.get(directory.as_os_str()) {
            return Some((volume, None));
        }
        let device = Stat::cached(directory).ok()?.identity.device;
        let is_its =
            |(volume, own, _): &(Volume, _, _)| *own == device && directory.starts_with(&volume.root);
        let (index, new) = match self.volumes.iter().position(is_its) {
            Some(index) => (index, None),
            None => {
                let volume = Volume::around(directory, device, self.home == Some(device)).ok()?;
                let handle = File::open(&volume.root).or_else(|_| File::open(directory));
                self.volumes.push((volume.clone(), device, handle.ok()));
                (self.volumes.len() - 1, Some(volume))
            }
        };
        let flags = inotify::WatchFlags::CLOSE_WRITE | inotify::WatchFlags::EXCL_UNLINK;
        let closings = self.closings.as_ref().filter(|_| self.watched.len() < MAX_WATCHED);
        let watch = closings.and_then(|closings| inotify::add_watch(closings, directory, flags).ok());
        self.watched.extend(watch.map(|watch| (watch, directory.to_owned())));
        self.directories.insert(directory.into(), (index as u32, watch));
        Some((index as u32, new))
    }

    /// Has a network file system forget that names in `directory` were free, since another host may have taken them.
    /// Returns false if there is no need.
    pub fn refresh(&self, directory: &Path) -> bool {
        let volume = self.directories.get(directory.as_os_str());
        volume.is_none_or(|&(volume, _)| self.is_remote(volume)) && Stat::fresh(directory).is_ok()
    }

    /// Whether a change to a volume leaves this host at once.
    pub fn is_remote(&self, volume: u32) -> bool {
        self.volumes[volume as usize].0.disk.is_none()
    }

    pub fn watched_as(&self, watch: i32) -> Option<&Path> {
        self.watched.get(&watch).map(PathBuf::as_path)
    }

    /// Follows a directory, and those within it, to a new name or to none.
    pub fn follow(&mut self, from: &Path, to: Option<&Path>) {
        let own = self.directories.remove(from.as_os_str()).map(|own| (PathBuf::new(), own));
        for (rest, (volume, watch)) in own.into_iter().chain(take_within(&mut self.directories, from)) {
            let Some(to) = to else {
                self.unwatch(watch);
                continue;
            };
            let path: PathBuf = to.join(rest).components().collect();
            self.watched.extend(watch.map(|watch| (watch, path.clone())));
            self.directories.insert(path.into(), (volume, watch));
        }
    }

    pub fn len(&self) -> usize {
        self.directories.len()
    }

    pub fn forget_directories(&mut self) {
        self.directories.clear();
        Vec::from_iter(self.watched.keys().copied()).into_iter().for_each(|watch| self.unwatch(Some(watch)));
    }

    fn unwatch(&mut self, watch: Option<i32>) {
        if let Some((closings, watch)) = self.closings.as_ref().zip(watch) {
            self.watched.remove(&watch);
            let _ = inotify::remove_watch(closings, watch);
        }
    }

    /// A directory on each volume.
    pub fn into_roots(mut self) -> impl Iterator<Item = (PathBuf, File)> {
        self.forget_directories();
        self.volumes.into_iter().filter_map(|(volume, _, handle)| Some((volume.root, handle?)))
    }
}

/// Whether a path is the kernel's, or one that every Open MPI process of a host makes and removes when it starts.
fn is_no_jobs(path: &Path) -> bool {
    let is_kernels = ["/proc", "/sys", "/dev"].iter().any(|root| path.starts_with(root));
    is_kernels && !path.starts_with(SHARED_MEMORY)
        || path.as_os_str().as_encoded_bytes().starts_with(b"/dev/shm/open_mpi.")
}

/// Removes the entries below `directory`, and returns them by their paths from there.
pub fn take_within<T>(map: &mut BTreeMap<OsString, T>, directory: &Path) -> Vec<(PathBuf, T)> {
    let bound = |last| OsString::from_iter([directory.as_os_str(), OsStr::new(last)]);
    // '0' follows '/'.
    let paths = Vec::from_iter(map.range(bound("/")..bound("0")).map(|(path, _)| path.clone()));
    let take =
        |path: OsString| Some((Path::new(&path).strip_prefix(directory).ok()?.into(), map.remove(&path)?));
    paths.into_iter().filter_map(take).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_memory_is_recorded_but_for_open_mpis_probe() {
        let paths = ["/dev/null", "/dev/shm/open_mpi.0000", "/dev/shm/table", "/device"];
        assert_eq!(paths.map(|path| is_no_jobs(path.as_ref())), [true, true, false, false]);
    }
}
