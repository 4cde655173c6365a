//! The shape of the tree, which every daemon works out for itself.

use std::ops::Range;

/// A tree over `0..size`, numbered in preorder, so that every subtree is a run of neighbouring hosts.
///
/// A node splits the rest of its run into at most `fanout` runs of nearly equal length.
/// Nodes that are added later make runs of their own below the root, so that no node's place changes.
#[derive(Clone, Debug)]
pub struct Tree {
    size: u32,
    /// The first node of each later addition.
    additions: Vec<u32>,
    fanout: u32,
}

impl Tree {
    /// A tree of `size` nodes, each with at most `fanout` children. Both are at least 1.
    pub fn new(size: u32, fanout: u32) -> Self {
        Self { size: size.max(1), additions: Vec::new(), fanout: fanout.max(1) }
    }

    /// The same tree, if it has grown to its size. `additions` has the size that it had each time before it grew.
    pub fn grown(self, additions: &[u32]) -> Self {
        Self { additions: additions.to_vec(), ..self }
    }

    /// How many nodes it has.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// `node` and all below it.
    pub fn subtree(&self, node: u32) -> Range<u32> {
        self.path_to(node).last().unwrap_or(node..node)
    }

    /// The node above `node`.
    pub fn parent(&self, node: u32) -> Option<u32> {
        self.path_to(node).map(|run| run.start).take_while(|&above| above != node).last()
    }

    /// The subtrees of `node`'s children. Each begins with the child itself.
    pub fn branches(&self, node: u32) -> impl Iterator<Item = Range<u32>> + use<> {
        self.split(self.subtree(node))
    }

    /// The subtrees that hold `node`, from the whole tree down to its own.
    fn path_to(&self, node: u32) -> impl Iterator<Item = Range<u32>> {
        std::iter::successors((node < self.size).then_some(0..self.size), move |run| {
            self.split(run.clone()).find(|branch| branch.contains(&node))
        })
    }

    fn split(&self, run: Range<u32>) -> impl Iterator<Item = Range<u32>> + use<> {
        let (additions, fanout) =
            (if run.start == 0 { self.additions.clone() } else { Vec::new() }, self.fanout);
        let starts = [run.start + 1].into_iter().chain(additions.clone());
        starts.zip(additions.into_iter().chain([run.end])).flat_map(move |(start, end)| {
            let below = u64::from(end.saturating_sub(start));
            let parts = below.min(fanout.into());
            let edge = move |part: u64| start + (below * part / parts) as u32;
            (0..parts).map(move |part| edge(part)..edge(part + 1))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn branches_cover_a_subtree_once_and_agree_with_parents() {
        for (size, fanout) in (1..70).flat_map(|size| [1, 2, 3, 32].map(|fanout| (size, fanout))) {
            let tree = Tree::new(size, fanout);
            assert_eq!((tree.parent(0), tree.subtree(0)), (None, 0..size));
            for node in 0..size {
                assert!(tree.branches(node).count() <= fanout as usize);
                assert!(tree.branches(node).flatten().eq(tree.subtree(node).skip(1)));
                assert!(tree.branches(node).all(|branch| tree.parent(branch.start) == Some(node)));
            }
        }
    }

    #[test]
    fn a_tree_that_grows_keeps_its_links() {
        for (first, more) in [(1, 1), (1, 9), (7, 1), (20, 30)] {
            let (before, size) = (Tree::new(first, 3), first + more + 2);
            let after = Tree::new(size, 3).grown(&[first, first + more]);
            assert!((0..first).all(|node| after.parent(node) == before.parent(node)));
            assert!((1..first).all(|node| after.subtree(node) == before.subtree(node)));
            assert!((0..size).all(|node| after.branches(node).flatten().eq(after.subtree(node).skip(1))));
        }
    }

    #[test]
    fn a_million_hosts_are_four_hops_from_the_root() {
        let tree = Tree::new(1 << 20, 32);
        assert_eq!(std::iter::successors(Some((1 << 20) - 1), |&node| tree.parent(node)).count(), 5);
    }
}
