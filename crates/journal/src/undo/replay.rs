//! Undoes entries in the model, newest first, and notes where others' changes stand in the way.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use sys::stat::Stat;

use super::content::{Content, Notes, Source, Store};
use super::order::{self, Turn};
use super::tree::{ContentId, NodeId, Origin, Slot, Tree};
use super::{Conflict, Options};
use crate::Journal;
use crate::directory::LOG;
use crate::entry::{Attributes, Change, Data, Entry, FileId, Inode, Removed};
use crate::error::{At, Error, Result};
use crate::history::History;
use crate::recorder::{SHARED_MEMORY, take_within};

const TAKEN: &str = "another program has put it where the job had a file";
/// Programs share these, and replace whole entries in them. An entry that another has written stays, unremarked.
const CACHES: [&str; 2] = ["__pycache__", ".cache"];

pub struct Replay<'a> {
    pub tree: Tree,
    /// The files of the journal that are needed.
    pub stores: Vec<PathBuf>,
    pub conflicts: BTreeSet<Conflict>,
    options: &'a Options,
    journal: &'a Journal,
    /// What the job has made and where, newest first.
    made: Vec<(Slot, NodeId)>,
    /// Entries of caches that others have changed.
    spared: HashSet<ContentId>,
    /// Files that the job has changed, and that are gone though no entry says so. By their names at this point.
    missing: BTreeMap<OsString, ()>,
}

/// Lasts for one interval.
#[derive(Default)]
struct Gathered {
    directory: PathBuf,
    /// By host and id, until the first entry says which file that is. With the inode to make again, if any.
    unbound: HashMap<(u32, FileId), (Notes, Option<ContentId>)>,
    bound: HashMap<ContentId, Notes>,
    /// What was last taken out of each slot for having been created there.
    created: HashMap<Slot, NodeId>,
    /// The name that a file had before it got further ones.
    first_names: HashMap<ContentId, NodeId>,
    /// What has come to each name later, by the host that put it there.
    successors: HashMap<PathBuf, HashMap<u32, Vec<ContentId>>>,
    /// What has been moved or removed, and by which hosts.
    moved: HashMap<NodeId, BTreeSet<u32>>,
}

impl<'a> Replay<'a> {
    pub fn of(history: &'a History, options: &'a Options) -> Result<Self> {
        let (stores, conflicts, made, spared, missing) = Default::default();
        let mut replay = Self {
            tree: Tree::new()?,
            stores,
            conflicts,
            options,
            journal: &history.journal,
            made,
            spared,
            missing,
        };
        for (interval, entries) in &history.intervals {
            replay.undo_interval(*interval, entries)?;
        }
        replay.keep_others_files()?;
        for path in std::mem::take(&mut replay.missing).into_keys() {
            replay.conflict(path.into(), Conflict::REMOVED);
        }
        Ok(replay)
    }

    fn undo_interval(&mut self, interval: u64, entries: &[(Entry, u64)]) -> Result<()> {
        let mut gathered = Gathered { directory: self.journal.path_of(interval), ..Gathered::default() };
        let log = Store::Journal(self.stores.len());
        self.stores.push(gathered.directory.join(LOG));
        for Turn { index, name } in order::newest_first(entries) {
            let (Entry { host, change, .. }, offset) = &entries[index];
            self.note_successors(&mut gathered, *host, change)?;
            let mut note = |id: &FileId, add: &mut dyn FnMut(&mut Notes)| {
                add(&mut gathered.unbound.entry((*host, *id)).or_default().0)
            };
            match change {
                Change::Volume(_) => {}
                Change::Linked(path) => {
                    // Only the other name was new.
                    let Some(node) = self.node_at(path)? else { continue };
                    let content = self.tree.nodes[node].content;
                    gathered.first_names.insert(content, node);
                    gathered.bound.entry(content).and_modify(|notes| notes.is_created = false);
                }
                Change::Bytes(id, range, data) => {
                    let source = match data {
                        Data::Zeros => Source::at(Store::Zeros, 0, range),
                        Data::Inline => Source::at(log, *offset, range),
                        Data::Kept(name) => {
                            let (store, stat) = self.kept(&gathered.directory, name)?;
                            if stat.size != range.end - range.start {
                                return Err(Error::damaged(&self.stores[store]));
                            }
                            Source::at(Store::Journal(store), 0, range)
                        }
                    };
                    let bytes = Some((index, range.clone(), source)).filter(|_| !range.is_empty());
                    note(id, &mut |notes| notes.old_bytes.extend(bytes.clone()));
                }
                Change::Resized(id) => note(id, &mut |notes| notes.is_resized = true),
                Change::Attributes(id, old) => note(id, &mut |notes| notes.attributes.push((index, *old))),
                Change::Xattr(id, name, old) => {
                    note(id, &mut |notes| notes.xattrs.push((index, name.clone(), old.clone())))
                }
                Change::Left(id, left) => note(id, &mut |notes| notes.lefts.push(left.clone())),
                Change::Found(id, .., stamp) | Change::Unnamed(id, _, stamp) => {
                    let Some(path) = name else { continue };
                    let (notes, mut remade) = self.take_notes(&mut gathered, (*host, *id), path)?;
                    if remade.is_none() && notes.has_changed_bytes() && self.node_at(path)?.is_none() {
                        remade = self.miss(path)?;
                    }
                    let named = self.node_at(path)?.map(|node| self.tree.nodes[node].content);
                    for content in named.into_iter().chain(remade.filter(|&remade| Some(remade) != named)) {
                        // How the job left a file says nothing of the one that is made in its place.
                        let lefts = if Some(content) == remade { Vec::new() } else { notes.lefts.clone() };
                        let notes = Notes { found: Some((index, *stamp)), lefts, ..notes.clone() };
                        gathered.bound.entry(content).or_default().absorb(notes);
                    }
                }
                Change::Created(id, path) => {
                    self.follow_missing(path, None);
                    let (notes, _) = self.take_notes(&mut gathered, (*host, *id), path)?;
                    let Some((slot, node)) = self.find(path)? else { continue };
                    if let Some(node) = node {
                        gathered.created.insert(slot.clone(), node);
                        self.tree.put(&slot, None);
                        self.made.push((slot.clone(), node));
                    }
                    // Hosts that create one file at the same time have all found its name free.
                    if let Some(&node) = gathered.created.get(&slot) {
                        let content = self.tree.nodes[node].content;
                        let bound = gathered.bound.entry(content).or_default();
                        // The entry for a link's name may be older than the link.
                        let is_first = gathered.first_names.get(&content).is_none_or(|&first| first == node);
                        bound.absorb(Notes { is_created: is_first || bound.is_created, ..notes });
                    }
                }
                Change::Removed(path, inode, removed) => {
                    let content = self.bring_back(path, *inode, removed, &gathered.directory)?;
                    if let Removed::File(id, _) = removed {
                        gathered.unbound.entry((*host, *id)).or_default().1 = content;
                    }
                }
                Change::Renamed(from, to, inode) => {
                    self.follow_missing(to, Some(from));
                    self.move_back(from, to, *inode)?
                }
                Change::Exchanged(one, other, inode) => {
                    [one, other].into_iter().for_each(|path| self.follow_missing(path, None));
                    self.exchange_back(one, other, *inode)?
                }
            }
            let moved = match change {
                Change::Removed(path, ..) | Change::Renamed(path, ..) => [Some(path), None],
                Change::Exchanged(one, other, _) => [Some(one), Some(other)],
                _ => [None, None],
            };
            for path in moved.into_iter().flatten() {
                self.node_at(path)?.map(|node| gathered.moved.entry(node).or_default().insert(*host));
            }
        }
        for (id, notes) in
            gathered.bound.into_iter().filter(|(id, _)| !self.spared.contains(id)).collect::<Vec<_>>()
        {
            let content = &mut self.tree.contents[id];
            if let Err(why) = content.undo(notes, &self.stores, self.options.overwrites) {
                let path = content.name.clone();
                self.spared.insert(id);
                self.conflict(path, why);
            }
        }
        Ok(())
    }

    /// A host that creates a file learns only later which inode that is. So it may have taken another host's file of
    /// that name for its own, and changed it unknown to that host: such a file has an id that lacks a `Left`.
    fn note_successors(&mut self, gathered: &mut Gathered, host: u32, change: &Change) -> Result<()> {
        let names = match change {
            Change::Created(_, path) | Change::Renamed(_, path, _) => [Some(path), None],
            Change::Exchanged(one, other, _) => [Some(one), Some(other)],
            _ => [None, None],
        };
        for name in names.into_iter().flatten() {
            let Some(node) = self.node_at(name)? else { continue };
            let successors = gathered.successors.entry(name.clone()).or_default();
            if let Change::Created(..) = change {
                for content in successors.extract_if(|other, _| *other != host).flat_map(|(_, theirs)| theirs)
                {
                    gathered.bound.entry(content).or_default().ids += 1;
                }
            }
            successors.entry(host).or_default().push(self.tree.nodes[node].content);
        }
        Ok(())
    }

    /// The notes under a host's id, whose first entry names `path`.
    fn take_notes(
        &mut self,
        gathered: &mut Gathered,
        (host, id): (u32, FileId),
        path: &Path,
    ) -> Result<(Notes, Option<ContentId>)> {
        let (mut notes, remade) = gathered.unbound.remove(&(host, id)).unwrap_or_default();
        // A host does not hear of the others' renames, so it may have described another file as the one that it left.
        for name in path.ancestors() {
            let movers = self.tree.find(name)?.and_then(|(_, node)| gathered.moved.get(&node?));
            if movers.is_some_and(|movers| movers.iter().any(|&mover| mover != host)) {
                notes.lefts.clear();
            }
        }
        Ok((notes, remade))
    }

    /// Notes that a changed file is gone. Returns the inode to make in its place, if the user has asked for that.
    fn miss(&mut self, path: &Path) -> Result<Option<ContentId>> {
        // What is left in shared memory is removed when a job ends.
        if self.is_exempt(path) || path.starts_with(SHARED_MEMORY) {
            return Ok(None);
        } else if self.options.overwrites && self.find(path)?.is_some() {
            let owner = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
            let removed = Removed::File(0, Attributes { mode: 0o600, owner });
            return self.bring_back(path, Inode::default(), &removed, Path::new(""));
        }
        self.missing.insert(path.into(), ());
        Ok(None)
    }

    /// Gives the missing files at and below `path` their earlier names, or forgets them.
    fn follow_missing(&mut self, path: &Path, earlier: Option<&Path>) {
        let own = self.missing.remove(path.as_os_str()).map(|()| (PathBuf::new(), ()));
        for (rest, ()) in own.into_iter().chain(take_within(&mut self.missing, path)) {
            self.missing
                .extend(earlier.map(|it| (it.join(rest).components().collect::<PathBuf>().into(), ())));
        }
    }

    fn is_exempt(&self, path: &Path) -> bool {
        self.options.exempt.iter().any(|root| path.starts_with(root))
    }

    fn node_at(&mut self, path: &Path) -> Result<Option<NodeId>> {
        Ok(self.find(path)?.and_then(|(_, node)| node))
    }

    /// As [`Tree::find`], but `None` for what is exempt too.
    fn find(&mut self, path: &Path) -> Result<Option<(Slot, Option<NodeId>)>> {
        if self.is_exempt(path) {
            return Ok(None);
        }
        let found = self.tree.find(path)?;
        Ok(found.filter(|(_, node)| {
            !node.and_then(|node| self.tree.present_path(node)).is_some_and(|it| self.is_exempt(it))
        }))
    }

    fn kept(&mut self, directory: &Path, name: &str) -> Result<(usize, Stat)> {
        let path = directory.join(name);
        let stat = Stat::of_name(&path).at("examine", &path)?;
        let stat = stat.ok_or_else(|| Error::Incomplete { path: path.clone(), why: "missing" })?;
        self.stores.push(path);
        Ok((self.stores.len() - 1, stat))
    }

    /// Returns the inode if it has to be made again.
    fn bring_back(
        &mut self,
        path: &Path,
        inode: Inode,
        removed: &Removed,
        kept_in: &Path,
    ) -> Result<Option<ContentId>> {
        let Some((slot, occupant)) = self.find(path)? else { return Ok(None) };
        let is_directory = matches!(removed, Removed::Directory(_));
        if let Some(occupant) = occupant {
            let node = &self.tree.nodes[occupant];
            if node.inode.is(inode) || node.is_directory && is_directory || !self.evict(occupant, path) {
                return Ok(None);
            }
        }
        let attributes = match removed {
            Removed::Linked(name) => {
                let (store, stat) = self.kept(kept_in, name)?;
                let node = self.tree.add_existing(Origin::Kept(store), self.stores[store].clone(), stat);
                self.tree.contents[self.tree.nodes[node].content].name = path.to_owned();
                self.tree.nodes[node].inode = inode;
                self.tree.put(&slot, Some(node));
                return Ok(None);
            }
            Removed::File(_, attributes) | Removed::Directory(attributes) | Removed::Fifo(attributes) => {
                *attributes
            }
            Removed::Symlink(_) => Attributes { mode: 0, owner: (0, 0) },
        };
        let content = self.tree.contents.len();
        self.tree.contents.push(Content::blank(path.to_owned(), attributes));
        let node = self.tree.add(Origin::Gone(removed.clone()), inode, is_directory, content);
        self.tree.put(&slot, Some(node));
        Ok(Some(content))
    }

    fn move_back(&mut self, from: &Path, to: &Path, inode: Inode) -> Result<()> {
        let (Some((old, occupant)), Some((new, Some(node)))) = (self.find(from)?, self.find(to)?) else {
            return Ok(());
        };
        let has_failed = occupant.is_some_and(|occupant| self.tree.nodes[occupant].inode.is(inode));
        if !has_failed && occupant.is_none_or(|occupant| self.evict(occupant, from)) {
            self.tree.put(&new, None);
            self.tree.put(&old, Some(node));
        }
        Ok(())
    }

    fn exchange_back(&mut self, one: &Path, other: &Path, inode: Inode) -> Result<()> {
        if let (Some((first, in_first)), Some((second, in_second))) = (self.find(one)?, self.find(other)?)
            && !in_first.is_some_and(|node| self.tree.nodes[node].inode.is(inode))
        {
            self.tree.put(&first, in_second);
            self.tree.put(&second, in_first);
        }
        Ok(())
    }

    /// Whether a node that is not the job's may lose its name, `path`. If not, that is a conflict.
    fn evict(&mut self, node: NodeId, path: &Path) -> bool {
        let is_allowed = self.options.overwrites && !self.tree.nodes[node].is_directory;
        if !is_allowed {
            self.conflict(self.tree.present_path(node).unwrap_or(path).to_owned(), TAKEN);
        }
        is_allowed
    }

    fn conflict(&mut self, path: PathBuf, why: &str) {
        if !path.iter().any(|name| CACHES.iter().any(|cache| name == *cache)) {
            self.conflicts.insert(Conflict { path, why: why.into() });
        }
    }

    /// What the job has made stays if it holds something of another's.
    fn keep_others_files(&mut self) -> Result<()> {
        let mut made = std::mem::take(&mut self.made);
        // What is in a directory comes before it.
        made.sort_by_key(|(_, node)| std::cmp::Reverse(*node));
        for (slot, id) in made {
            let (is_directory, content) = (self.tree.nodes[id].is_directory, self.tree.nodes[id].content);
            let has_one_name =
                self.tree.contents[content].present.as_ref().is_none_or(|(_, it)| it.links == 1);
            let has_foreign_tail = has_one_name && self.tree.contents[content].has_foreign_tail();
            if !(has_foreign_tail
                || self.spared.contains(&content)
                || is_directory && self.tree.is_inhabited(id)?)
            {
                continue;
            }
            match self.tree.child(slot.0, &slot.1)? {
                None => self.tree.put(&slot, Some(id)),
                Some(_) if self.spared.contains(&content) || !is_directory && self.options.overwrites => {}
                Some(_) => {
                    let why =
                        "it holds something of another program's, and is where the job had another file";
                    self.conflict(self.tree.present_path(id).unwrap_or(Path::new("")).to_owned(), why)
                }
            }
            if has_foreign_tail {
                self.tree.contents[content].cut(0);
            }
        }
        Ok(())
    }
}
