//! Ranks' call stacks as one tree, outermost call first, which forks where the ranks differ.
//!
//! Ranks that spin in MPI are never at quite the same place, so only a tree shows what they have in common.

use std::collections::BTreeMap;

use plan::RankSet;
use proto::control::StackGroup;

#[derive(Default)]
struct Node<'a> {
    runs: Vec<(u32, u32)>,
    /// In the order of their first appearance, so that a main thread comes before the others.
    callees: Vec<(&'a str, Node<'a>)>,
}

pub fn stacks(groups: &[StackGroup]) -> String {
    let (mut root, mut unread) = (Node::default(), BTreeMap::<&str, Vec<_>>::new());
    for (ranks, threads) in groups {
        let runs: Vec<_> = ranks.runs().map(|run| (run.start, run.end)).collect();
        match threads {
            Err(why) => unread.entry(why).or_default().extend(runs),
            Ok(threads) => {
                for thread in threads {
                    root.add([&thread.process].into_iter().chain(thread.frames.iter().rev()), &runs);
                }
            }
        }
    }
    let mut text = String::new();
    for (process, node) in &root.callees {
        text += &format!("{}: {process}\n", proto::text::ranks(&node.ranks()));
        node.draw("  ", &mut text);
    }
    text.extend(
        unread
            .into_iter()
            .map(|(why, runs)| format!("{}: no stack: {why}\n", proto::text::ranks(&runs.into()))),
    );
    text
}

impl<'a> Node<'a> {
    fn add(&mut self, path: impl Iterator<Item = &'a String>, runs: &[(u32, u32)]) {
        let mut node = self;
        for name in path {
            let at = node.callees.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
                node.callees.push((name, Node::default()));
                node.callees.len() - 1
            });
            node = &mut node.callees[at].1;
            node.runs.extend(runs);
        }
    }

    fn ranks(&self) -> RankSet {
        self.runs.clone().into()
    }

    fn draw(&self, indent: &str, text: &mut String) {
        let mut node = self;
        while let [(name, only)] = &node.callees[..]
            && only.ranks() == node.ranks()
        {
            *text += &format!("{indent}{name}\n");
            node = only;
        }
        // The odd ones first.
        let mut branches: Vec<_> =
            node.callees.iter().map(|(name, callee)| (callee.ranks(), name, callee)).collect();
        branches.sort_by_key(|(ranks, ..)| ranks.len());
        for (ranks, name, callee) in branches {
            *text += &format!("{indent}+ {}: {name}\n", proto::text::ranks(&ranks));
            callee.draw(&format!("{indent}    "), text);
        }
    }
}

#[cfg(test)]
mod tests {
    use proto::Thread;

    use super::*;

    #[test]
    fn the_odd_rank_comes_first_where_the_stacks_fork() {
        let group = |runs: &[(u32, u32)], frames: &str| {
            let thread =
                Thread { process: "solver".into(), frames: frames.split(' ').map(String::from).collect() };
            (RankSet::from(runs.to_vec()), Ok(vec![thread]))
        };
        let groups = [
            group(&[(0, 2)], "poll MPI_Barrier main"),
            group(&[(3, 4)], "MPI_Barrier main"),
            group(&[(2, 3)], "read load main"),
        ];
        let expected = "ranks 0-3: solver\n  main\n  + rank 2: load\n      read\n  + ranks 0-1,3: MPI_Barrier\n      + ranks 0-1: poll\n";
        assert_eq!(stacks(&groups), expected);
    }
}
