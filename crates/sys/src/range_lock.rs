//! Exclusive locks on ranges of a file. They belong to the open file, and last until its last descriptor is closed.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

fn control(file: &File, command: i32, kind: i32, range: Range<u64>) -> io::Result<libc::flock> {
    let (l_start, l_len) = (range.start as _, (range.end - range.start) as _);
    let mut lock = libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 };
    loop {
        // SAFETY: the kernel reads and writes `lock` alone.
        match crate::checked(unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) }) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome.map(|_| lock),
        }
    }
}

/// Waits until no other has any of `range`, which is not empty, and locks it.
pub fn lock(file: &File, range: Range<u64>) -> io::Result<()> {
    control(file, libc::F_OFD_SETLKW, libc::F_WRLCK, range).map(drop)
}

/// Gives up what this open file has of `range`.
pub fn unlock(file: &File, range: Range<u64>) -> io::Result<()> {
    control(file, libc::F_OFD_SETLK, libc::F_UNLCK, range).map(drop)
}

/// What one other has of `range`, if any does.
pub fn find(file: &File, range: Range<u64>) -> io::Result<Option<Range<u64>>> {
    let found = control(file, libc::F_OFD_GETLK, libc::F_WRLCK, range.clone())?;
    let end = if found.l_len == 0 { range.end } else { (found.l_start + found.l_len) as u64 };
    Ok((i32::from(found.l_type) != libc::F_UNLCK)
        .then(|| range.start.max(found.l_start as u64)..end.min(range.end)))
}

/// All that others have of `range`, in no order.
pub fn list(file: &File, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    let (mut unseen, mut locks) = (vec![range], Vec::new());
    while let Some(range) = unseen.pop() {
        let Some(lock) = find(file, range.clone())? else { continue };
        unseen.extend([range.start..lock.start, lock.end..range.end].into_iter().filter(|it| !it.is_empty()));
        locks.push(lock);
    }
    Ok(locks)
}
