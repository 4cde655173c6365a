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
/// The extension of a lease that has ended. The newest file always stays, so that no number is used twice.
const ENDED: &str = "ended";

#[derive(Debug)]
struct Held {
    number: u64,
    path: PathBuf,
    _flock: Flock,
}

#[derive(Debug)]
enum Flock {
    /// With the name of all who see it: this boot of this kernel, and this mount.
    Taken {
        scope: String,
        _file: File,
    },
    Busy,
    Unsupported,
}

impl Flock {
    fn try_in(directory: &Path) -> Result<Self, Error> {
        let path = directory.join(LOCK);
        let file = for_writing().create(true).truncate(false).open(&path).at("create", &path)?;
        Ok(match file.try_lock() {
            Ok(()) => scope_of(&file).map_or(Self::Unsupported, |scope| Self::Taken { scope, _file: file }),
            Err(TryLockError::WouldBlock) => Self::Busy,
            Err(TryLockError::Error(_)) => Self::Unsupported,
        })
    }
}

fn scope_of(file: &File) -> io::Result<String> {
    Ok(format!(
        "{} {}",
        fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim(),
        file.metadata()?.dev()
    ))
}

/// The numbers of the leases, with whether each has ended. Opening the directory makes NFS look at it afresh.
fn leases(directory: &Path) -> Vec<(u64, bool)> {
    let parse = |entry: fs::DirEntry| {
        let name = entry.path();
        Some((name.file_stem()?.to_str()?.parse().ok()?, name.extension().is_some()))
    };
    super::refresh(directory);
    fs::read_dir(directory.join(LEASES)).into_iter().flatten().flatten().filter_map(parse).collect()
}

fn path_of(directory: &Path, number: u64) -> PathBuf {
    directory.join(LEASES).join(number.to_string())
}

/// The newest lease's number, and what it and the `flock` say together.
fn judge(directory: &Path, flock: &Flock) -> (u64, LockState) {
    let by_flock = if matches!(flock, Flock::Busy) { LockState::Held } else { LockState::Free };
    let (number, has_ended) = leases(directory).into_iter().max().unwrap_or((0, true));
    let Some(file) = (!has_ended).then(|| File::open(path_of(directory, number)).ok()).flatten() else {
        return (number, by_flock);
    };
    let holder = io::read_to_string(io::Read::take(&file, 256)).unwrap_or_default();
    let is_in_scope = match flock {
        Flock::Taken { scope, .. } => *scope == holder,
        Flock::Busy => scope_of(&file).is_ok_and(|scope| scope == holder),
        Flock::Unsupported => false,
    };
    let date =
        file.metadata().map_or(0, |found| i128::from(found.mtime()) << 32 | i128::from(found.mtime_nsec()));
    (
        number,
        if is_in_scope { by_flock } else { LockState::HeldElsewhere(Renewal { lease: number, mark: date }) },
    )
}

pub(super) fn state(directory: &Path) -> LockState {
    super::refresh(directory);
    // Asking makes no file.
    let flock = directory.join(LOCK).exists().then(|| Flock::try_in(directory).ok()).flatten();
    judge(directory, &flock.unwrap_or(Flock::Unsupported)).1
}

pub(super) fn take(directory: &Path) -> Result<Box<dyn Lease>, Error> {
    let (flock, busy) = (Flock::try_in(directory)?, || Error::Busy { path: directory.to_owned() });
    let (newest, LockState::Free) = judge(directory, &flock) else { return Err(busy()) };
    let (number, folder) = (newest.saturating_add(1), directory.join(LEASES));
    DirBuilder::new().recursive(true).mode(0o700).create(&folder).at("create", &folder)?;
    let path = path_of(directory, number);
    let mut file = match for_writing().create_new(true).open(&path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Err(busy()),
        file => file.at("create", &path)?,
    };
    if let Flock::Taken { scope, .. } = &flock {
        // On a full disk, the next holder only has to wait for the lease to expire.
        let _ = file.write_all(scope.as_bytes());
    }
    let (held, others) = (Held { number, path, _flock: flock }, leases(directory));
    // While this process was held up, others may have come and gone, and freed this number.
    if others.iter().any(|&other| other > (number, false)) {
        return Err(busy());
    }
    for (earlier, has_ended) in others.into_iter().filter(|&(other, _)| other < number) {
        let _ =
            fs::remove_file(path_of(directory, earlier).with_extension(if has_ended { ENDED } else { "" }));
    }
    Ok(Box::new(held))
}

/// A lease that has gone with its directory has not passed to anyone else.
pub(super) fn renew(directory: &Path, number: u64) -> bool {
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    let now = Timestamps { last_access: now, last_modification: now };
    let _ = rustix::fs::utimensat(CWD, path_of(directory, number), &now, AtFlags::empty());
    leases(directory).into_iter().all(|other| other <= (number, false))
}

pub(super) fn expire(directory: &Path, renewal: Renewal) -> Result<(), Error> {
    let (flock, path) = (Flock::try_in(directory)?, path_of(directory, renewal.lease));
    let is_unchanged = judge(directory, &flock).1 == LockState::HeldElsewhere(renewal);
    // Of several who try, one succeeds. A dead host's `flock` stays with the old file.
    if is_unchanged && fs::rename(&path, path.with_extension(ENDED)).is_ok() && matches!(flock, Flock::Busy) {
        fs::remove_file(directory.join(LOCK)).at("remove", &directory.join(LOCK))?;
    }
    Ok(())
}

impl Lease for Held {
    fn number(&self) -> u64 {
        self.number
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let _ = fs::rename(&self.path, self.path.with_extension(ENDED));
    }
}
