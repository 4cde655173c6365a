//! The directories that a job's ranks have in common, where they save themselves and where they find what they saved.
//!
//! Those are in the checkpoint directory. A host that does not see that has its own in their stead, and gets a copy of
//! every file at a restart.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, Permissions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::session::Session;

/// Below the session directory, each of these has a directory for each rank, named by its number.
pub(crate) const SAVING: &str = "saving";
pub(crate) const RESTORED: &str = "restored";
/// In a rank's directory, what the program sees, and what the library has saved.
pub(super) const FILES: &str = "files";
pub(super) const MESSAGES: &str = "messages";
/// What stands for the common directory beside the ranks' own: in `SAVING`, in a part and in a pool.
pub(super) const SHARED: &str = "shared";
/// In a pool, the ranks' own files, by rank. Each rank has a link of this name to them.
pub(super) const RANKS: &str = ".ranks";
/// The most files, directories and links that a host's ranks may save between them, or that a pool may have.
pub(super) const MAX_ENTRIES: usize = 1 << 20;

pub(super) fn at(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{}: {}", path.display(), proto::text::reason(&error)))
}

pub(super) fn make_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(at(path))
}

/// Whether this host has the same directories as all others that say so.
pub(super) fn is_common(session: &Session) -> bool {
    session.spec().shared_directory().is_some_and(|directory| directory.is_dir())
}

/// Where this attempt's directories are. It may not exist yet.
fn place(session: &mut Session) -> PathBuf {
    let Some(common) = session.spec().shared_directory().filter(|_| is_common(session)) else {
        return session.directory().join(SHARED);
    };
    let place = common.join(session.spec().attempt.generation.to_string());
    if !session.cleanup().owns(&place) {
        session.own(place.clone());
    }
    place
}

/// Tells the ranks, by a link, where they may write together for the snapshot with this `token`.
pub(super) fn offer(session: &mut Session, token: u64) -> io::Result<()> {
    withdraw(session);
    let (target, saving) =
        (place(session).join(format!("saving-{token:x}")), session.directory().join(SAVING));
    make_directory(&saving)?;
    symlink(target.join(FILES), saving.join(SHARED)).map_err(at(&saving))
}

/// Removes what was written there. Every host must have packed its share, or given up.
pub(super) fn withdraw(session: &Session) {
    let link = session.directory().join(SAVING).join(SHARED);
    let _ = fs::read_link(&link).map(|files| files.parent().map(fs::remove_dir_all));
    let _ = fs::remove_file(link);
}

/// Moves files that the ranks have written together to where this host packs them from, and says where, if they have
/// written any. Takes this host's even share, or else `all` that is left.
///
/// A file can be moved only once, and is seen at least by the host that has written it. So it gets into exactly one
/// part, whichever hosts share the directory, and whatever NFS has cached.
pub(super) fn take(session: &Session, all: bool) -> io::Result<Option<PathBuf>> {
    let files = fs::read_link(session.directory().join(SAVING).join(SHARED))?;
    if !files.is_dir() {
        return Ok(None);
    }
    let (host, hosts) = (session.host()?.0, session.spec().job.placement.hosts().len() as u64);
    let is_due = |path| BuildHasherDefault::<DefaultHasher>::new().hash_one(path) % hosts == u64::from(host);
    let taken = files.with_file_name(format!("host-{host}"));
    make_directory(&taken)?;
    for (path, is_directory) in &walk(&files, MAX_ENTRIES)? {
        let (from, to) = (files.join(path), taken.join(path));
        if *is_directory {
            // The program may have left it read-only.
            let _ = fs::set_permissions(from, Permissions::from_mode(0o700));
            make_directory(&to)?;
        } else if (all || is_due(path))
            && let Err(error) = fs::rename(&from, to)
            && !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle)
        {
            return Err(at(&from)(error));
        }
    }
    Ok(Some(taken))
}

/// Where all files of snapshot `seq` are unpacked, for every rank to read.
pub(super) fn pool(session: &mut Session, seq: u64) -> PathBuf {
    place(session).join(format!("restored-{seq}"))
}

/// Gives each of this host's ranks all the files in the `pool`. Under a name that several ranks have used, a rank finds
/// its own file, or else that of the lowest rank.
pub(super) fn link_pool(session: &Session, pool: &Path, has_messages: bool) -> io::Result<()> {
    let (restored, shared, owners) =
        (session.directory().join(RESTORED), pool.join(SHARED), pool.join(RANKS));
    let _ = fs::remove_dir_all(&restored);
    make_directory(&shared)?;
    let trees = if owners.exists() { list_pool(&shared, &owners)? } else { Vec::new() };
    for rank in session.spec().job.placement.ranks_on(session.host()?).iter() {
        let (name, directory) = (rank.to_string(), restored.join(rank.to_string()));
        make_directory(&directory)?;
        if has_messages {
            symlink(pool.join(MESSAGES).join(&name), directory.join(MESSAGES))?;
        }
        if trees.is_empty() {
            // The library follows this link, so that all ranks have one path.
            symlink(&shared, directory.join(FILES))?;
        } else {
            let own = trees.iter().filter(|(root, _)| *root == owners.join(&name));
            merge(&directory.join(FILES), own.chain(&trees))?;
            // A file of the program's may have the name.
            let _ = symlink(&owners, directory.join(FILES).join(RANKS));
        }
    }
    Ok(())
}

/// A directory, and what [`walk`] has found in it.
type Tree = (PathBuf, Vec<(PathBuf, bool)>);

fn list_pool(shared: &Path, owners: &Path) -> io::Result<Vec<Tree>> {
    let names = fs::read_dir(owners).map_err(at(owners))?.map(|entry| Ok(entry?.path()));
    let mut roots = names.collect::<io::Result<Vec<_>>>()?;
    roots.sort_by_key(|root| (root.as_os_str().len(), root.clone()));
    let mut room = MAX_ENTRIES;
    let tree =
        |root: PathBuf| walk(&root, room).inspect(|found| room -= found.len()).map(|found| (root, found));
    [shared.to_owned()].into_iter().chain(roots).map(tree).collect()
}

/// Makes `view` show all the `trees` through links. The first to have a name keeps it.
fn merge<'a>(view: &Path, trees: impl Iterator<Item = &'a Tree>) -> io::Result<()> {
    make_directory(view)?;
    let mut is_directory = HashMap::from([(Path::new(""), true)]);
    for (root, entries) in trees {
        for (path, kind) in entries {
            let has_place = path.parent().is_some_and(|parent| is_directory.get(parent) == Some(&true));
            if has_place && !is_directory.contains_key(&**path) {
                is_directory.insert(path, *kind);
                let name = view.join(path);
                if *kind {
                    make_directory(&name)
                } else {
                    symlink(root.join(path), &name).map_err(at(&name))
                }?;
            }
        }
    }
    Ok(())
}

/// The paths below `root`, each after its parent, and whether it is a directory. Other hosts may be taking files away.
fn walk(root: &Path, limit: usize) -> io::Result<Vec<(PathBuf, bool)>> {
    let (mut found, mut unvisited) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(directory) = unvisited.pop() {
        for entry in fs::read_dir(root.join(&directory)).map_err(at(&root.join(&directory)))? {
            let entry = entry?;
            let is_directory = entry.file_type().is_ok_and(|kind| kind.is_dir());
            let path = directory.join(entry.file_name());
            unvisited.extend(is_directory.then(|| path.clone()));
            found.push((path, is_directory));
            if found.len() > limit {
                return Err(io::Error::other(format!("the ranks share more than {MAX_ENTRIES} files")));
            }
        }
    }
    Ok(found)
}
