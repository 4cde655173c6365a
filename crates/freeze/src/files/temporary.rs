//! Files in a host's directories for temporary files, which another host or allocation will lack.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::Pid;

/// A larger file is not copied into the image.
const MAX_COPIED: u64 = 32 << 20;

/// Whether the image should hold a copy of a file that `process` uses. A file in the process's working
/// directory is the user's to provide, even if that directory is a temporary one.
pub fn wants_copy(process: Pid, path: &Path, directories: &[PathBuf]) -> bool {
    let Some(temporary) = directories.iter().find(|directory| path.starts_with(directory)) else {
        return false;
    };
    let is_at_work = fs::read_link(format!("/proc/{process}/cwd"))
        .is_ok_and(|own| path.starts_with(&own) && !temporary.starts_with(&own));
    !is_at_work && fs::metadata(path).is_ok_and(|found| found.is_file() && found.len() <= MAX_COPIED)
}
