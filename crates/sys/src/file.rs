//! What the standard library does not say of a file: whether it is in use, and whether it closed well.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Whether `path` is a regular file that no process has open or mapped. False where that cannot be told.
///
/// The kernel grants a write lease only on such a file. Whoever opens it during the call makes the
/// kernel send SIGIO, so this process ignores that signal from here on.
pub fn is_unused(path: &Path) -> bool {
    crate::signal::ignore(libc::SIGIO);
    let Ok(file) = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
    else {
        return false;
    };
    // SAFETY: the call takes no pointer. Closing the file ends the lease.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) == 0 }
}

/// Writes the whole of a file, and closes it. NFS sends the bytes only then, and only then finds a quota exceeded.
pub fn fill(mut file: File, contents: &[u8]) -> io::Result<()> {
    file.write_all(contents)?;
    // SAFETY: the descriptor is owned here, and Linux frees it even if the call fails.
    crate::checked(unsafe { libc::close(file.into_raw_fd()) }).map(drop)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_is_unused_once_its_last_holder_closes_it() {
        let (file, path) = tempfile::NamedTempFile::new_in("/dev/shm").unwrap().into_parts();
        assert!(!super::is_unused(&path));
        drop(file);
        assert!(super::is_unused(&path));
    }
}
