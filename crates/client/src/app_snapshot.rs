//! A rank's directory in a snapshot that the program writes: its files, and the messages that were on their way.
//!
//! Part of the snapshot format.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::saved;

const MESSAGES: &str = "messages";

/// The directory that the program sees.
pub(crate) fn files_in(directory: &Path) -> PathBuf {
    directory.join("files")
}

/// The same after a restart. Where the ranks have one in common, each gets the same path.
pub(crate) fn restored_files_in(directory: &Path) -> PathBuf {
    fs::read_link(files_in(directory)).unwrap_or_else(|_| files_in(directory))
}

/// Makes the directory that all ranks write to. The daemon has put a link to it beside the rank's own.
pub(crate) fn make_shared(directory: &Path) -> io::Result<PathBuf> {
    let shared = fs::read_link(directory.with_file_name("shared"))?;
    DirBuilder::new().recursive(true).mode(0o700).create(&shared).map(|()| shared)
}

pub(crate) fn make_empty(files: &Path) -> io::Result<()> {
    match fs::remove_dir_all(files) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => fs::create_dir_all(files),
    }
}

/// Makes every directory below `files` writable, so that the daemon can remove what the program has copied there.
/// A snapshot does not save the modes of directories.
pub(crate) fn make_removable(files: &Path) {
    let mut unvisited = Vec::from_iter((!files.is_symlink()).then(|| files.to_owned()));
    while let Some(directory) = unvisited.pop() {
        let _ = fs::set_permissions(&directory, fs::Permissions::from_mode(0o700));
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        unvisited.extend(entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir())).map(|it| it.path()));
    }
}

pub(crate) fn write_messages(directory: &Path, messages: &saved::Messages) -> io::Result<()> {
    let mut file = BufWriter::new(File::create(directory.join(MESSAGES))?);
    rmp_serde::encode::write_named(&mut file, messages).map_err(io::Error::other)?;
    file.flush()
}

/// A job whose number of ranks has changed gets none.
pub(crate) fn read_messages(directory: &Path) -> io::Result<saved::Messages> {
    match fs::read(directory.join(MESSAGES)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && directory.is_dir() => Ok(Default::default()),
        bytes => rmp_serde::from_slice(&bytes?).map_err(io::Error::other),
    }
}
