//! The files that a job would leave on a host. Daemon and keeper each hold the list, for whichever lives longer.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use proto::text::reason;
use proto::{Error, Spec};
use rustix::fs::StatVfsMountFlags;

const SHARED_MEMORY: &str = "/dev/shm";
/// How MPI libraries and their transports name the segments that they leave there when killed.
const SEGMENT_PREFIXES: [&str; 13] = [
    "vader_segment.",
    "sm_segment.",
    "osc_sm.",
    "osc_rdma.",
    "open_mpi.",
    "mpich_",
    "mpich-",
    "ucx_shm_",
    "psm_shm.",
    "psm2_shm.",
    "psm3_shm.",
    "Intel_MPI_",
    "nccl-",
];
/// The most paths that a host's ranks may register. Later ones are left to them.
const MAX_REGISTERED: usize = 1 << 16;
/// Libraries make sockets below the session directory, and a socket's path holds 107 bytes.
const MAX_PARENT_BYTES: usize = 48;
/// What a session directory adds to a path.
const NAME_BYTES: usize = 21;

#[derive(Clone, Debug)]
pub(crate) struct CleanupList {
    session: PathBuf,
    /// Where large files go.
    scratch_parent: PathBuf,
    /// What rankrun has made for the job besides.
    own: Vec<PathBuf>,
    registered: BTreeSet<PathBuf>,
    began: SystemTime,
}

impl CleanupList {
    /// Makes the job's private directory on this host.
    pub fn begin(spec: &Spec) -> Result<Self, Error> {
        let (mut places, nested) =
            (Vec::from_iter(tmpdir(spec)), if spec.job.is_script { NAME_BYTES } else { 0 });
        places.retain(|place| {
            place.is_absolute()
                && place.as_os_str().len() + nested <= MAX_PARENT_BYTES
                && place.to_str().is_some()
        });
        let roomy = places.first().filter(|place| place.is_dir()).cloned();
        // Images know the directory by its path, and the next allocation's TMPDIR may be another.
        places.retain(|place| !spec.takes_images() || can_be_made_again(place));
        places.extend(["/tmp", SHARED_MEMORY, "/var/tmp"].map(PathBuf::from));
        // A script's snapshot holds what its steps have there.
        places.splice(..0, pool::Directory::current().map(|(directory, _)| directory.session().to_owned()));
        if spec.settings.ship || spec.job.is_script {
            places.sort_by_key(|place| {
                rustix::fs::statvfs(place).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC))
            });
        }
        let mut why = String::from("none can be written");
        for place in places {
            match make_private(&place) {
                // File times come from a coarser clock than this one.
                Ok(session) => {
                    return Ok(Self {
                        scratch_parent: roomy.unwrap_or(place),
                        session,
                        own: Vec::new(),
                        registered: BTreeSet::new(),
                        began: SystemTime::now() - Duration::from_millis(20),
                    });
                }
                Err(error) => why += &format!("\n{}: {}", place.display(), reason(&error)),
            }
        }
        Err(Error::failed("cannot make a temporary directory", why, "set TMPDIR to a directory with room"))
    }

    pub fn session(&self) -> &Path {
        &self.session
    }

    /// Adds a path that a rank wants removed.
    pub fn add(&mut self, path: String) {
        if self.registered.len() < MAX_REGISTERED && path.starts_with('/') {
            self.registered.insert(path.into());
        }
    }

    /// The paths that ranks want removed.
    pub fn registered(&self) -> &BTreeSet<PathBuf> {
        &self.registered
    }

    /// Makes another private directory, for large files.
    pub fn make_scratch(&self) -> io::Result<PathBuf> {
        make_private(&self.scratch_parent)
            .or_else(|_| make_private(self.session.parent().unwrap_or(&self.session)))
    }

    /// Adds a path that rankrun has made.
    pub fn own(&mut self, path: PathBuf) {
        self.own.push(path);
    }

    pub fn owns(&self, path: &Path) -> bool {
        self.own.iter().any(|own| own == path)
    }

    /// Removes them all. The job's processes must be gone.
    pub fn remove(&self) {
        let _ = fs::remove_dir_all(&self.session);
        let me = rustix::process::geteuid().as_raw();
        // What was there before the job began is not the job's, whatever a rank says.
        let ours = |path: &Path| {
            path.symlink_metadata().is_ok_and(|found| {
                found.uid() == me && found.created().or(found.modified()).is_ok_and(|time| time >= self.began)
            })
        };
        for path in self.registered.iter().rev().filter(|path| ours(path)).chain(&self.own) {
            let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
        }
        // A segment of a job that lives is mapped, so one that nothing holds belongs to no one.
        for entry in fs::read_dir(SHARED_MEMORY).into_iter().flatten().flatten() {
            let known = SEGMENT_PREFIXES
                .iter()
                .any(|prefix| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
            if known && ours(&entry.path()) && sys::file::is_unused(&entry.path()) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

fn tmpdir(spec: &Spec) -> Option<PathBuf> {
    std::env::var_os("TMPDIR").map(PathBuf::from).or_else(|| callers_tmpdir(spec))
}

/// In a job that is restored, that of its first launcher.
fn callers_tmpdir(spec: &Spec) -> Option<PathBuf> {
    spec.job.environment.iter().find(|(name, _)| name == "TMPDIR").map(|(_, value)| value.into())
}

/// Where programs put files that only this host has.
pub(crate) fn temporary_directories(spec: &Spec) -> Vec<PathBuf> {
    let all =
        tmpdir(spec).into_iter().chain(callers_tmpdir(spec)).chain(["/tmp", "/var/tmp"].map(PathBuf::from));
    // A restore may yet make one that has gone.
    all.map(|directory| directory.canonicalize().unwrap_or(directory))
        .filter(|directory| directory.is_absolute())
        .collect()
}

/// Whether this user could make a directory, and those of the user's own above it.
fn can_be_made_again(directory: &Path) -> bool {
    let is_own =
        |path: &&Path| path.metadata().is_ok_and(|found| found.uid() == rustix::process::geteuid().as_raw());
    let anothers = directory.ancestors().find(|path| !is_own(path));
    anothers.is_none_or(|anothers| rustix::fs::access(anothers, rustix::fs::Access::WRITE_OK).is_ok())
}

fn make_private(parent: &Path) -> io::Result<PathBuf> {
    let path = parent.join(format!("rankrun.{:012x}", getrandom::u64()? >> 16));
    DirBuilder::new().mode(0o700).create(&path).map(|()| path)
}
