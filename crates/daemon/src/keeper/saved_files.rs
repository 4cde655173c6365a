//! Puts the files that ranks have written for a snapshot into a part, and takes them out again.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use plan::{Rank, RankSet};
use proto::text::reason;
use serde::{Deserialize, Serialize};
use snapshot::{Blob, PartReader, PartWriter, Zeros};

/// Below the session directory, each of these has a directory for each rank, named by its number.
pub(crate) const SAVING: &str = "saving";
pub(crate) const RESTORED: &str = "restored";

const RECORD: &str = "saved-files";
/// The most files, directories and links that a host's ranks may save between them.
const MAX_ENTRIES: usize = 1 << 20;

type Result<T> = std::result::Result<T, freeze::Error>;

/// Parents come before their children. Part of the snapshot format.
#[derive(Serialize, Deserialize)]
struct Entry {
    rank: Rank,
    /// Starts with the rank's number.
    #[serde(with = "proto::path")]
    path: PathBuf,
    content: Content,
}

#[derive(Serialize, Deserialize)]
enum Content {
    Directory,
    File { length: u64, mode: u32 },
    Link(#[serde(with = "proto::path")] PathBuf),
}

fn blob(index: usize) -> String {
    format!("saved-file/{index}")
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{}: {}", path.display(), reason(&error)))
}

pub(super) fn pack(
    root: &Path,
    ranks: &RankSet,
    part: &mut PartWriter,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<()> {
    let entries = list(root, ranks)?;
    let blobs = entries.iter().enumerate().filter_map(|(index, entry)| {
        let Content::File { length, .. } = entry.content else { return None };
        let path = root.join(&entry.path);
        // Opened for each read, since there may be more files than descriptors.
        let source = move |offset, buffer: &mut [u8]| {
            File::open(&path).and_then(|file| file.read_exact_at(buffer, offset)).map_err(at(&path))
        };
        let extents = Vec::from_iter(std::iter::once(0..length));
        Some(Blob { name: blob(index), extents, zeros: Zeros::Omit, source: Box::new(source) })
    });
    part.put_blobs(&Vec::from_iter(blobs), progress)?;
    Ok(part.put(RECORD, &entries)?)
}

fn list(root: &Path, ranks: &RankSet) -> Result<Vec<Entry>> {
    let (mut entries, mut unvisited) =
        (Vec::new(), Vec::from_iter(ranks.iter().map(|rank| (rank, PathBuf::from(rank.to_string())))));
    while let Some((rank, path)) = unvisited.pop() {
        let (whole, holder) = (root.join(&path), format!("the files of rank {rank}"));
        let metadata = fs::symlink_metadata(&whole).map_err(at(&whole))?;
        let content = if entries.len() + unvisited.len() >= MAX_ENTRIES {
            let what = format!("with those of its neighbours they are more than {MAX_ENTRIES}");
            return Err(freeze::Error::Refused { holder, what, help: "write fewer and larger files" });
        } else if metadata.is_dir() {
            for child in fs::read_dir(&whole).map_err(at(&whole))? {
                unvisited.push((rank, path.join(child?.file_name())));
            }
            Content::Directory
        } else if metadata.is_symlink() {
            Content::Link(fs::read_link(&whole)?)
        } else if metadata.is_file() {
            Content::File { length: metadata.len(), mode: metadata.mode() & 0o777 }
        } else {
            let what = format!(
                "{} is a socket, a FIFO or a device",
                path.iter().skip(2).collect::<PathBuf>().display()
            );
            return Err(freeze::Error::Refused {
                holder,
                what,
                help: "write only files, directories and links in on_save",
            });
        };
        entries.push(Entry { rank, path, content });
    }
    Ok(entries)
}

/// Writes the files of those of `ranks` that `part` has below `root`.
pub(super) fn unpack(
    part: &PartReader,
    ranks: &RankSet,
    root: &Path,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<()> {
    let entries: Vec<Entry> = part.get(RECORD)?;
    let (mut done, total) = (0, part.blob_bytes(|_| true));
    for (index, Entry { path, content, .. }) in
        entries.iter().enumerate().filter(|(_, it)| ranks.contains(it.rank))
    {
        if !path.components().all(|component| matches!(component, Component::Normal(_))) {
            return Err(io::Error::other(format!(
                "the snapshot has a file outside its directory, {}",
                path.display()
            ))
            .into());
        }
        let path = root.join(path);
        match content {
            Content::Directory => {
                DirBuilder::new().recursive(true).mode(0o700).create(&path).map_err(at(&path))?
            }
            Content::Link(target) => symlink(target, &path).map_err(at(&path))?,
            &Content::File { length, mode } => {
                let file = File::create_new(&path).map_err(at(&path))?;
                file.set_len(length)
                    .and_then(|()| file.set_permissions(Permissions::from_mode(mode)))
                    .map_err(at(&path))?;
                let sink = |offset, bytes: &[u8]| file.write_all_at(bytes, offset).map_err(at(&path));
                part.read_blob(&blob(index), sink, &mut |bytes| {
                    done += bytes;
                    progress(done, total);
                })?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_stored_list_of_saved_files_is_read_whole() {
        samples::assert_compatible::<Vec<Entry>>(RECORD);
    }
}
