//! Whether a file is still in use.

use std::fs::File;
use std::os::fd::AsRawFd;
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
