//! The steps that lead from the files as they are to the model's. Part of the snapshot format.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};
use snapshot::path::{As, Raw};

use super::content::{Content, Source};
use super::replay::Replay;
use super::steps::{Clear, Place, Repair};
use super::tree::{NodeId, Origin, ROOT, Tree};
use super::{Action, Conflict, Difference, Options};
use crate::entry::Removed;
use crate::error::Result;
use crate::history::History;
use crate::{Journal, Share};

/// One host's part in a rollback.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    /// What it was made for.
    pub(super) purpose: (Share, Options),
    /// Files of the journal, by their paths within it.
    #[serde(with = "As::<Vec<Raw>>")]
    pub(super) stores: Vec<PathBuf>,
    /// What is in a directory comes before it.
    pub(super) clear: Vec<Clear>,
    /// A directory comes before what is in it.
    pub(super) place: Vec<Place>,
    /// What is in a directory comes before it.
    pub(super) repair: Vec<Repair>,
    #[serde(skip)]
    conflicts: Vec<Conflict>,
}

impl Plan {
    /// Reads the journal and the files, and changes nothing. `in_image` are names under which the snapshot itself is
    /// about to put files, and which are therefore cleared.
    pub fn new(journal: &Journal, share: &Share, options: &Options, in_image: &[PathBuf]) -> Result<Self> {
        let history = History::read(journal, share)?;
        let Replay { mut tree, stores, conflicts, .. } = Replay::of(&history, options)?;
        for path in in_image {
            if let Some((slot, Some(node))) = tree.find(path)? {
                tree.put(&slot, tree.nodes[node].is_directory.then_some(node));
            }
        }
        tree.contents.iter_mut().for_each(Content::append_foreign_tail);
        let within = |store: PathBuf| store.strip_prefix(journal.path()).unwrap_or(&store).to_owned();
        let mut plan = Self {
            purpose: (share.clone(), options.clone()),
            stores: stores.into_iter().map(within).collect(),
            conflicts: conflicts.into_iter().collect(),
            ..Self::default()
        };
        plan.lead_to(&tree);
        Ok(plan)
    }

    fn lead_to(&mut self, tree: &Tree) {
        let named = tree.named();
        let mut slots = vec![None; tree.nodes.len()];
        named.iter().for_each(|(node, path, directory)| slots[*node] = Some((*directory, path.file_name())));
        let stays = |node: NodeId| match &tree.nodes[node].origin {
            Origin::Present(path, directory) => slots[node] == Some((*directory, path.file_name())),
            _ => false,
        };
        // For each present node, the nearest directory above it whose path holds throughout.
        let mut anchors = vec![ROOT; tree.nodes.len()];
        let mut parked = BTreeMap::new();
        for (id, node) in tree.nodes.iter().enumerate().skip(1) {
            let Origin::Present(path, directory) = &node.origin else { continue };
            anchors[id] =
                if stays(id) && anchors[*directory] == *directory { id } else { anchors[*directory] };
            let Some((_, stat)) = tree.contents[node.content].present.as_ref().filter(|_| !stays(id)) else {
                continue;
            };
            let path = path.clone();
            self.clear.push(match slots[id] {
                Some(_) => {
                    let name = format!(".rankrun-{}-{id}", std::process::id());
                    let at = tree.present_path(anchors[id]).unwrap_or(Path::new("/")).join(name);
                    parked.insert(id, at.clone());
                    Clear::Park { path, at }
                }
                None if node.is_directory => Clear::Directory { path, mode: stat.mode },
                None => Clear::File { path, stamp: stat.into(), has_data: stat.kind != FileType::Socket },
            });
        }
        self.clear.reverse();

        let mut repaired = HashSet::new();
        for (id, path, _) in &named {
            let (node, path) = (&tree.nodes[*id], path.clone());
            let is_link = matches!(node.origin, Origin::Gone(Removed::Symlink(_)));
            if repaired.insert(node.content) && !is_link {
                self.repair.extend(repair_of(&tree.contents[node.content], &path));
            }
            self.place.extend(match &node.origin {
                Origin::Present(..) => parked.remove(id).map(|at| Place::Unpark { at, path }),
                Origin::Kept(store) => Some(Place::Link { store: *store, path }),
                Origin::Gone(removed) => Some(Place::Make { removed: removed.clone(), path }),
            });
        }
        self.repair.reverse();
    }

    /// Drops the conflicts of files that the snapshot itself brings back.
    pub fn excuse(&mut self, paths: &[PathBuf]) {
        self.conflicts.retain(|conflict| !paths.contains(&conflict.path));
    }

    /// While there are any, the plan must not be carried out.
    pub fn conflicts(&self) -> &[Conflict] {
        &self.conflicts
    }

    /// Whether it would change nothing.
    pub fn is_empty(&self) -> bool {
        self.clear.is_empty() && self.place.is_empty() && self.repair.is_empty()
    }

    /// What it would change, in the order of the paths.
    pub fn differences(&self) -> Vec<Difference> {
        let cleared = BTreeSet::from_iter(self.clear.iter().map(Clear::path));
        let mut actions =
            BTreeMap::from_iter(self.repair.iter().map(|it| (it.path.as_path(), Action::Revert)));
        actions.extend(cleared.iter().map(|&path| (path, Action::Remove)));
        for path in self.place.iter().map(Place::path) {
            actions.insert(path, if cleared.contains(path) { Action::Revert } else { Action::Restore });
        }
        actions.into_iter().map(|(path, action)| Difference { path: path.to_owned(), action }).collect()
    }
}

fn repair_of(content: &Content, path: &Path) -> Option<Repair> {
    let writes = content.pieces.iter().filter(|(_, source)| **source != Source::UNCHANGED);
    let repair = Repair {
        path: path.to_owned(),
        writes: writes.map(|(range, source)| (range.clone(), *source)).collect(),
        length: content.stamp.size,
        modified: Some(content.stamp.modified).filter(|&time| !content.is_shared && time != (0, 0)),
        attributes: content.attributes,
        xattrs: content.xattrs.clone().into_iter().collect(),
        was: content.present.as_ref().map(|(path, stat)| super::steps::Was::of(path, stat, &content.xattrs)),
    };
    repair.is_needed().then_some(repair)
}
