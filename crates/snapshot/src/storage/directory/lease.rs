//! The lock of a checkpoint directory: a `flock`, and a lease for where that cannot be trusted.
//!
//! On one host the `flock` decides, at once. Between hosts it may be missing (Lustre's `noflock` and `localflock`, NFS's
//! `nolock`), or outlive a host that has crashed. So a holder also makes the next numbered file in `rankrun.lease`, and
//! renews that file's date. Dates are only compared with earlier ones of the same file, so hosts' clocks may differ.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW};

use super::for_writing;
use crate::error::{At, Error};
use crate::storage::{Lease, LockState, Renewal};

const LOCK: &str = "lock";
const LEASES: &str = "rankrun.lease";

/// Shown by the extension of a lease's file. The newest file always stays, so that no number is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Running,
    /// Its holder has given it up.
    Ended,
    /// Its holder is taken for dead, and may have left its `flock` behind.
    Expired,
}

const STAGES: [(Stage, &str); 3] =
    [(Stage::Running, ""), (Stage::Ended, "ended"), (Stage::Expired, "expired")];

#[derive(Debug)]
struct Held {
    directory: PathBuf,
    number: u64,
    file: File,
    _flock: Flock,
}

#[derive(Debug)]
enum Flock {
    Taken(File),
    Busy(File),
    Unsupported,
}

impl Flock {
    fn try_in(directory: &Path) -> Result<Self, Error> {
        let path = directory.join(LOCK);
        let file = for_writing().create(true).truncate(false).open(&path).at("create", &path)?;
        Ok(match file.try_lock() {
            Ok(()) => Self::Taken(file),
            Err(TryLockError::WouldBlock) => Self::Busy(file),
            Err(TryLockError::Error(_)) => Self::Unsupported,
        })
    }

    /// What the holder writes into its `lease`: this boot of this kernel, the mount, and the inodes of both files.
    fn scope(&self, lease: &File) -> Option<[String; 4]> {
        let (Self::Taken(lock) | Self::Busy(lock)) = self else { return None };
        let (lock, lease) = (lock.metadata().ok()?, lease.metadata().ok()?);
        Some([sys::boot::id().ok()?, lock.dev().to_string(), lock.ino().to_string(), lease.ino().to_string()])
    }

    /// Whether this `flock` tells the truth about a `lease` that holds the text `holder`. It does on the holder's kernel and
    /// mount, unless a user has removed the holder's lock file. A copy of a lease has no holder.
    fn decides(&self, lease: &File, holder: &str) -> bool {
        match (self.scope(lease), &holder.split(' ').collect::<Vec<_>>()[..]) {
            (Some([boot, mount, lock, lease]), &[its_boot, its_mount, its_lock, its_lease]) => {
                boot == its_boot && mount == its_mount && (lock == its_lock || lease != its_lease)
            }
            _ => false,
        }
    }
}

/// Opening the directory makes NFS look at it afresh.
fn leases(directory: &Path) -> io::Result<Vec<(u64, Stage)>> {
    let parse = |name: PathBuf| {
        let (stage, _) = STAGES.into_iter().find(|(_, it)| name.extension().unwrap_or_default() == *it)?;
        Some((name.file_stem()?.to_str()?.parse().ok()?, stage))
    };
    super::refresh(directory);
    match fs::read_dir(directory.join(LEASES)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.filter_map(|entry| entry.map(|entry| parse(entry.path())).transpose()).collect(),
    }
}

fn path_of(directory: &Path, number: u64, stage: Stage) -> PathBuf {
    directory.join(LEASES).join(number.to_string()).with_extension(STAGES[stage as usize].1)
}

/// The newest lease's number, and what it and the `flock` say together. What cannot be read counts as held.
fn judge(directory: &Path, flock: &Flock) -> (u64, LockState) {
    let by_flock = if matches!(flock, Flock::Busy(_)) { LockState::Held } else { LockState::Free };
    let running = |number| {
        let file = File::open(path_of(directory, number, Stage::Running))?;
        let (holder, found) = (io::read_to_string(io::Read::take(&file, 256))?, file.metadata()?);
        let mark = i128::from(found.mtime()) << 32 | i128::from(found.mtime_nsec());
        io::Result::Ok(if flock.decides(&file, &holder) {
            by_flock
        } else {
            LockState::HeldElsewhere(Renewal { lease: number, mark })
        })
    };
    match leases(directory).map(|leases| leases.into_iter().max().unwrap_or((0, Stage::Ended))) {
        Ok((number, Stage::Running)) => (number, running(number).unwrap_or(LockState::Held)),
        Ok((number, Stage::Ended)) => (number, by_flock),
        Ok((number, Stage::Expired)) => (number, LockState::Free),
        Err(_) => (0, LockState::Held),
    }
}

pub(super) fn state(directory: &Path) -> LockState {
    super::refresh(directory);
    // Asking makes no file.
    let flock = directory.join(LOCK).exists().then(|| Flock::try_in(directory).ok()).flatten();
    judge(directory, &flock.unwrap_or(Flock::Unsupported)).1
}

pub(super) fn take(directory: &Path) -> Result<Box<dyn Lease>, Error> {
    let (mut flock, busy) = (Flock::try_in(directory)?, || Error::Busy { path: directory.to_owned() });
    let folder = directory.join(LEASES);
    DirBuilder::new().recursive(true).mode(0o700).create(&folder).at("create", &folder)?;
    leases(directory).at("list", &folder)?;
    let (newest, LockState::Free) = judge(directory, &flock) else { return Err(busy()) };
    let number = newest.saturating_add(1);
    let path = path_of(directory, number, Stage::Running);
    let mut file = match for_writing().create_new(true).open(&path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Err(busy()),
        file => file.at("create", &path)?,
    };
    // While this process was held up, others may have come and gone, and freed this number.
    let others = leases(directory).at("list", &folder)?;
    if others.iter().any(|&other| other > (number, Stage::Running)) {
        return Err(busy());
    }
    if matches!(flock, Flock::Busy(_)) {
        // The dead holder's `flock` stays with the old file.
        fs::remove_file(directory.join(LOCK)).at("remove", &directory.join(LOCK))?;
        flock = Flock::try_in(directory)?;
    }
    if let (Flock::Taken(_), Some(scope)) = (&flock, flock.scope(&file)) {
        // On a full disk, the next holder only has to wait for the lease to expire.
        let _ = file.write_all(scope.join(" ").as_bytes());
    }
    for (earlier, stage) in others.into_iter().filter(|&(other, _)| other < number) {
        let _ = fs::remove_file(path_of(directory, earlier, stage));
    }
    Ok(Box::new(Held { directory: directory.to_owned(), number, file, _flock: flock }))
}

/// A lease that has gone with its directory has not passed to anyone else.
pub(super) fn renew(directory: &Path, number: u64) -> bool {
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    let now = Timestamps { last_access: now, last_modification: now };
    let _ = rustix::fs::utimensat(CWD, path_of(directory, number, Stage::Running), &now, AtFlags::empty());
    leases(directory).into_iter().flatten().all(|other| other <= (number, Stage::Running))
}

pub(super) fn expire(directory: &Path, renewal: Renewal) -> Result<(), Error> {
    let [running, expired] =
        [Stage::Running, Stage::Expired].map(|stage| path_of(directory, renewal.lease, stage));
    match (state(directory) == LockState::HeldElsewhere(renewal)).then(|| fs::rename(&running, expired)) {
        Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => Err(error).at("rename", &running),
        _ => Ok(()),
    }
}

impl Lease for Held {
    fn number(&self) -> u64 {
        self.number
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let [running, ended] =
            [Stage::Running, Stage::Ended].map(|it| path_of(&self.directory, self.number, it));
        // The directory may have been removed, and made again by another job.
        let inode = |found: io::Result<fs::Metadata>| found.ok().map(|found| found.ino());
        if inode(fs::metadata(&running)) == inode(self.file.metadata()) {
            let _ = fs::rename(running, ended);
        }
    }
}
