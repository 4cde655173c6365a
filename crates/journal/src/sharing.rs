//! Finds out which hosts have changed the same file system, so that one of them undoes it all.
//!
//! No other host would do for a disk, and hosts that took turns on a shared one would trip over their caches. Its type
//! does not settle whether it is shared: a file server, or a container's host, has it as a disk. So the hosts also look
//! at some files that the job has changed. Those that find the same inode with the same time of change share it.
//! That time must be the job's, since machines that were cloned from one image agree on all older ones.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sys::stat::{Stat, Time};

use crate::entry::Change;
use crate::error::Result;
use crate::history::for_each;
use crate::volume::Volume;
use crate::{Journal, Share};

/// The most files that are looked at for one mount point.
const MAX_PROBES: usize = 16;
/// How many seconds a host's clock may be behind the launcher's.
const MAX_CLOCK_SKEW: i64 = 120;

/// A host, and where it has mounted a file system.
type Mount = (u32, PathBuf);

/// The file systems that each host has changed in some intervals.
#[derive(Debug, Default)]
pub struct Usage {
    /// With the interval, the host, and that host's number for it.
    volumes: Vec<(u64, u32, u32, Volume)>,
    /// By mount point, the shortest of the paths that were changed there, each with a host that did.
    changed: BTreeMap<PathBuf, BTreeMap<(usize, PathBuf), u32>>,
    /// When the oldest began.
    began: i64,
}

/// What a host finds at a path, or else at the nearest directory above it that is still there.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sighting {
    device: u64,
    inode: u64,
    changed: Time,
}

impl Sighting {
    /// Looks.
    pub fn of(path: &Path) -> Option<Self> {
        let stat = path.ancestors().find_map(|path| Stat::fresh(path).ok())?;
        Some(Self { device: stat.identity.device, inode: stat.identity.inode, changed: stat.changed })
    }
}

impl Usage {
    /// Reads the logs of `intervals`, newest first, which also verifies them.
    pub fn read(journal: &Journal, intervals: &[u64]) -> Result<Self> {
        let mut usage = Self::default();
        for &interval in intervals {
            let (mut roots, (header, reader)) = (HashMap::new(), journal.open(interval)?);
            usage.began = header.began;
            for_each(reader, &mut |entry, _| {
                let path = match &entry.change {
                    Change::Volume(volume) => {
                        roots.insert((entry.host, entry.volume), volume.root.clone());
                        return usage.volumes.push((interval, entry.host, entry.volume, volume.clone()));
                    }
                    Change::Found(_, path, ..) => Some(path.as_path()),
                    Change::Created(_, path) | Change::Removed(path, ..) | Change::Renamed(path, ..) => {
                        path.parent()
                    }
                    _ => None,
                };
                let Some((root, path)) = roots.get(&(entry.host, entry.volume)).zip(path) else { return };
                let changed = usage.changed.entry(root.clone()).or_default();
                changed.insert((path.as_os_str().len(), path.to_owned()), entry.host);
                if changed.len() > MAX_PROBES {
                    changed.pop_last();
                }
            })?;
        }
        Ok(usage)
    }

    /// The paths that every host should look at. There are none if nothing is in doubt.
    pub fn probes(&self) -> Vec<&Path> {
        let hosts = BTreeSet::from_iter(self.volumes.iter().map(|(_, host, ..)| host));
        if hosts.len() < 2 || self.volumes.iter().all(|(.., volume)| volume.disk.is_none()) {
            return Vec::new();
        }
        let changed = self.changed.values().flat_map(BTreeMap::keys).map(|(_, path)| path);
        self.changed.keys().chain(changed).map(PathBuf::as_path).collect()
    }

    /// Gives each file system to one host. `sightings` are by host, for the [`probes`](Self::probes).
    pub fn share_out(&self, sightings: &BTreeMap<u32, Vec<Option<Sighting>>>) -> BTreeMap<u32, Share> {
        let (mut groups, mut first_users) = (Groups::default(), HashMap::new());
        for (_, host, _, volume) in &self.volumes {
            let (mount, device) =
                ((*host, volume.root.clone()), volume.disk.as_ref().map(|disk| &disk.device));
            groups.join(first_users.entry((&volume.root, device)).or_insert(mount.clone()), &mount);
        }
        let probes = HashMap::<_, _>::from_iter(self.probes().into_iter().zip(0..));
        let sight = |host: u32, path: &Path| *sightings.get(&host)?.get::<usize>(*probes.get(path)?)?;
        // With whether each is a disk.
        let mounts =
            self.volumes.iter().map(|(_, host, _, it)| ((*host, it.root.clone()), it.disk.is_some()));
        let mounts = BTreeMap::from_iter(mounts);
        for (root, changed) in &self.changed {
            for ((_, path), &author) in changed {
                let is_recent = |there: &Sighting| there.changed.0 >= self.began - MAX_CLOCK_SKEW;
                let Some(there) = sight(author, path).filter(is_recent) else { continue };
                let authors = (author, root.clone());
                for (mount, &is_disk) in &mounts {
                    let Some((here, top)) = sight(mount.0, path).zip(sight(mount.0, &mount.1)) else {
                        continue;
                    };
                    // Only containers of one machine can both have it as a disk.
                    let is_possible = here.device == there.device || !(is_disk && mounts[&authors]);
                    let is_same = (here.inode, here.changed) == (there.inode, there.changed);
                    if is_possible && is_same && here.device == top.device {
                        groups.join(&authors, mount);
                    }
                }
            }
        }

        // A host that has it as a disk may have changed more of it than the others can reach.
        let (mut executors, mut shares) = (HashMap::new(), BTreeMap::<u32, Share>::new());
        let group_of = |host: &u32, volume: &Volume| groups.leader(&(*host, volume.root.clone())).clone();
        for (_, host, _, volume) in &self.volumes {
            let candidate = (volume.disk.is_none(), *host);
            executors
                .entry(group_of(host, volume))
                .and_modify(|best| *best = candidate.min(*best))
                .or_insert(candidate);
        }
        for (interval, host, id, volume) in &self.volumes {
            shares.entry(executors[&group_of(host, volume)].1).or_default().add(*interval, *host, *id);
        }
        shares
    }
}

/// Disjoint sets. Each mount leads to a lesser one of its group, unless it is the least.
#[derive(Default)]
struct Groups(HashMap<Mount, Mount>);

impl Groups {
    fn leader<'a>(&'a self, mut mount: &'a Mount) -> &'a Mount {
        while let Some(lesser) = self.0.get(mount) {
            mount = lesser;
        }
        mount
    }

    fn join(&mut self, one: &Mount, other: &Mount) {
        let (one, other) = (self.leader(one).clone(), self.leader(other).clone());
        if one != other {
            self.0.insert(one.clone().max(other.clone()), one.min(other));
        }
    }
}
