//! The model of the file system's names. It starts as they are now, and reads them as they are asked for.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Component, Path, PathBuf};

use rustix::fs::FileType;
use sys::stat::{Identity, Stat};

use super::content::Content;
use crate::entry::{Inode, Removed};
use crate::error::{At, Result};

pub type NodeId = usize;
pub type ContentId = usize;
/// A directory, and a name in it.
pub type Slot = (NodeId, OsString);

pub const ROOT: NodeId = 0;

/// One name of an inode, wherever the model moves it.
pub struct Node {
    pub origin: Origin,
    pub inode: Inode,
    pub is_directory: bool,
    pub content: ContentId,
    /// `None` for a name that is known to be free.
    pub children: BTreeMap<OsString, Option<NodeId>>,
}

pub enum Origin {
    /// It has this path now, in this directory.
    Present(PathBuf, NodeId),
    /// It is in the file of the journal with this index.
    Kept(usize),
    Gone(Removed),
}

pub struct Tree {
    /// A present node comes after its present parent.
    pub nodes: Vec<Node>,
    pub contents: Vec<Content>,
    inodes: HashMap<Identity, ContentId>,
}

impl Tree {
    pub fn new() -> Result<Self> {
        let (mut tree, root) =
            (Self { nodes: Vec::new(), contents: Vec::new(), inodes: HashMap::new() }, Path::new("/"));
        let stat = Stat::of(root).at("examine", root)?;
        tree.add_existing(Origin::Present(root.into(), ROOT), root.into(), stat);
        Ok(tree)
    }

    /// Adds a node, in no directory yet, for the inode at `path`.
    pub fn add_existing(&mut self, origin: Origin, path: PathBuf, stat: Stat) -> NodeId {
        let content = *self.inodes.entry(stat.identity).or_insert_with(|| {
            self.contents.push(Content::of(path, stat));
            self.contents.len() - 1
        });
        self.add(origin, (&stat).into(), stat.kind == FileType::Directory, content)
    }

    pub fn add(&mut self, origin: Origin, inode: Inode, is_directory: bool, content: ContentId) -> NodeId {
        self.nodes.push(Node { origin, inode, is_directory, content, children: BTreeMap::new() });
        self.nodes.len() - 1
    }

    pub fn present_path(&self, node: NodeId) -> Option<&Path> {
        match &self.nodes[node].origin {
            Origin::Present(path, _) => Some(path),
            _ => None,
        }
    }

    /// The slot for `path` and what is in it. `None` if its directory is missing.
    pub fn find(&mut self, path: &Path) -> Result<Option<(Slot, Option<NodeId>)>> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(None) };
        let mut directory = ROOT;
        for component in parent.components().filter(|component| *component != Component::RootDir) {
            let Some(child) = self.child(directory, component.as_os_str())? else { return Ok(None) };
            directory = child;
        }
        Ok(Some(((directory, name.to_owned()), self.child(directory, name)?)))
    }

    pub fn child(&mut self, directory: NodeId, name: &OsStr) -> Result<Option<NodeId>> {
        if let Some(&known) = self.nodes[directory].children.get(name) {
            return Ok(known);
        }
        let Some(path) = self.present_path(directory).map(|parent| parent.join(name)) else {
            return Ok(None);
        };
        let mut stat = Stat::of_name(&path).at("examine", &path)?;
        if stat.is_some_and(|stat| matches!(stat.kind, FileType::RegularFile | FileType::Directory)) {
            stat = Some(Stat::fresh(&path).at("examine", &path)?);
        }
        let node = stat.map(|stat| self.add_existing(Origin::Present(path.clone(), directory), path, stat));
        self.put(&(directory, name.to_owned()), node);
        Ok(node)
    }

    pub fn put(&mut self, (directory, name): &Slot, node: Option<NodeId>) {
        self.nodes[*directory].children.insert(name.clone(), node);
    }

    /// Whether a directory has anything in it.
    pub fn is_inhabited(&self, directory: NodeId) -> Result<bool> {
        let children = &self.nodes[directory].children;
        if children.values().any(Option::is_some) {
            return Ok(true);
        }
        let Some(path) = self.present_path(directory) else { return Ok(false) };
        for entry in fs::read_dir(path).at("list", path)? {
            if !children.contains_key(&entry.at("list", path)?.file_name()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The nodes that have a name, with their paths and directories. Parents come first.
    pub fn named(&self) -> Vec<(NodeId, PathBuf, NodeId)> {
        let (mut named, mut next) = (vec![(ROOT, PathBuf::from("/"), ROOT)], 0);
        while let Some((directory, path, _)) = named.get(next).cloned() {
            let children = self.nodes[directory].children.iter();
            named.extend(children.filter_map(|(name, &child)| Some((child?, path.join(name), directory))));
            next += 1;
        }
        named
    }
}
