//! Keeps what a restart cuts off the end of a file, so that going back never destroys anything.

use std::fs::{DirBuilder, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// Where the job with this checkpoint directory keeps such things. Pruning never touches it.
pub fn within(checkpoints: &Path) -> PathBuf {
    if crate::storage::is_url(checkpoints) { at_home() } else { checkpoints.join("cut-off") }
}

/// Where a host keeps them that has no checkpoint directory among its files.
pub fn at_home() -> PathBuf {
    std::env::home_dir().unwrap_or_else(std::env::temp_dir).join("rankrun-cut-off")
}

/// Copies `file` from offset `from` on to a new, durable file in `cut_off` that is named after `path`. Returns the
/// copy's path and length. Moves the offset of `file`.
pub fn keep_tail(mut file: &File, from: u64, path: &Path, cut_off: &Path) -> io::Result<(PathBuf, u64)> {
    DirBuilder::new().recursive(true).mode(0o700).create(cut_off)?;
    let name: String = path.file_name().unwrap_or_default().to_string_lossy().chars().take(50).collect();
    let mut number = 1u64;
    let (mut tail, kept_as) = loop {
        let candidate = cut_off.join(format!("{name}.from-{from}.{number}"));
        match File::options().write(true).create_new(true).mode(0o600).open(&candidate) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => number += 1,
            created => break (created?, candidate),
        }
    };
    file.seek(SeekFrom::Start(from))?;
    let bytes = io::copy(&mut file, &mut tail)?;
    tail.sync_all()?;
    File::open(cut_off)?.sync_all().map(|()| (kept_as, bytes))
}
