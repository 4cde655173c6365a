//! Puts the files that ranks have written for a snapshot into a part, and takes them out again.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use plan::{Rank, RankSet};
use proto::request::SHARED_FILES;
use serde::{Deserialize, Serialize};
use snapshot::{Blob, PartReader, PartWriter, Zeros};

use super::shared_files::{FILES, MAX_ENTRIES, MESSAGES, RANKS, SHARED, at, make_directory};

const RECORD: &str = "saved-files";

type Result<T> = std::result::Result<T, freeze::Error>;

/// Parents come before their children. Part of the snapshot format.
#[derive(Serialize, Deserialize)]
struct Entry {
    rank: Rank,
    /// Starts with the rank's number, or with [`SHARED`], whatever the rank.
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

/// The `ranks` have their directories in `root`. `shared` is this host's share of what they have written together.
pub(super) fn pack(
    root: &Path,
    ranks: &RankSet,
    shared: Option<&Path>,
    part: &mut PartWriter,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<()> {
    let locate = |path: &Path| match (path.strip_prefix(SHARED), shared) {
        (Ok(rest), Some(shared)) => shared.join(rest),
        _ => root.join(path),
    };
    let own = ranks.iter().map(|rank| (rank, rank.to_string().into()));
    let entries = list(own.chain(shared.map(|_| (Rank(0), SHARED.into()))).collect(), locate)?;
    // torch.distributed.checkpoint reads the shards of all ranks, even if each has written to a directory of its own.
    if shared.is_some() || entries.iter().any(|entry| entry.path.extension().is_some_and(|it| it == "distcp"))
    {
        part.put(SHARED_FILES, &true)?;
    }
    let blobs = entries.iter().enumerate().filter_map(|(index, entry)| {
        let Content::File { length, .. } = entry.content else { return None };
        let path = locate(&entry.path);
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

fn list(mut unvisited: Vec<(Rank, PathBuf)>, locate: impl Fn(&Path) -> PathBuf) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    while let Some((rank, path)) = unvisited.pop() {
        let (whole, holder, hidden) = match path.starts_with(SHARED) {
            true => (locate(&path), "the files that the ranks share".into(), 1),
            false => (locate(&path), format!("the files of rank {rank}"), 2),
        };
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
                path.iter().skip(hidden).collect::<PathBuf>().display()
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
    unpack_to(part, progress, |entry| ranks.contains(entry.rank).then(|| root.join(&entry.path)))
}

/// Writes all that `part` has into the `pool`, which other hosts may be filling from other parts.
pub(super) fn unpack_all(part: &PartReader, pool: &Path, progress: &mut dyn FnMut(u64, u64)) -> Result<()> {
    unpack_to(part, progress, |Entry { rank, path, .. }| {
        let rank = rank.to_string();
        match path.strip_prefix(&rank) {
            Err(_) => Some(pool.join(path)),
            Ok(own) if own == Path::new(MESSAGES) => Some(pool.join(MESSAGES).join(rank)),
            // A rank without files gets no directory.
            Ok(own) => {
                let within = own.strip_prefix(FILES).ok().filter(|it| !it.as_os_str().is_empty())?;
                Some(pool.join(RANKS).join(rank).join(within))
            }
        }
    })
}

fn unpack_to(
    part: &PartReader,
    progress: &mut dyn FnMut(u64, u64),
    place: impl Fn(&Entry) -> Option<PathBuf>,
) -> Result<()> {
    let entries: Vec<Entry> = part.get(RECORD)?;
    let (mut done, total) = (0, part.blob_bytes(|_| true));
    for (index, entry @ Entry { path, content, .. }) in entries.iter().enumerate() {
        if !path.components().all(|component| matches!(component, Component::Normal(_))) {
            return Err(io::Error::other(format!(
                "the snapshot has a file outside its directory, {}",
                path.display()
            ))
            .into());
        }
        let Some(path) = place(entry) else { continue };
        path.parent().map_or(Ok(()), make_directory)?;
        // Hosts that shared no directory may have used one name twice. One of the files then stays, whole.
        let draft = path.with_file_name(format!(".{:016x}", getrandom::u64().map_err(io::Error::from)?));
        match content {
            Content::Directory => {
                make_directory(&path)?;
                continue;
            }
            Content::Link(target) => symlink(target, &draft).map_err(at(&path))?,
            &Content::File { length, mode } => {
                let file = File::create_new(&draft).map_err(at(&path))?;
                file.set_len(length)
                    .and_then(|()| file.set_permissions(Permissions::from_mode(mode)))
                    .map_err(at(&path))?;
                let sink = |offset, bytes: &[u8]| file.write_all_at(bytes, offset).map_err(at(&path));
                part.read_blob(&blob(index), sink, &mut |bytes| {
                    done += bytes;
                    progress(done, total);
                })?;
                sys::file::fill(file, &[]).map_err(at(&path))?;
            }
        }
        fs::rename(draft, &path).map_err(at(&path))?;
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

    /// No sample has any of this, so it is spelt out.
    #[test]
    fn files_that_ranks_share_are_stored_under_the_names_of_the_format() {
        let (files, storage) = (tempfile::tempdir().unwrap(), snapshot::storage::Memory::default());
        let shared = files.path().join("common");
        fs::create_dir(files.path().join("0")).and_then(|()| fs::create_dir(&shared)).unwrap();
        fs::write(shared.join("weights"), "1").unwrap();
        let storage: snapshot::SharedStorage = std::sync::Arc::new(storage);
        storage.put(&snapshot::key::token(1, 0), &[]).unwrap();
        let mut part = PartWriter::create(storage.clone(), 1, 0, snapshot::Compression::None).unwrap();
        pack(files.path(), &[Rank(0)].into_iter().collect(), Some(&shared), &mut part, &mut |_, _| {})
            .unwrap();
        let part = PartReader::open(&*storage, 1, &part.finish(&mut |_, _| {}).unwrap()).unwrap();

        assert!(part.get::<bool>("shared-files").unwrap());
        let paths = part.get::<Vec<Entry>>("saved-files").unwrap().into_iter().map(|entry| entry.path);
        let wanted = ["0", "shared", "shared/weights"].map(PathBuf::from);
        assert_eq!(std::collections::BTreeSet::from_iter(paths), wanted.into());
    }
}
