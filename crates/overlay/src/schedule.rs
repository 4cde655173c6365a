//! Who sends what to whom, for each way of giving every member of a fence all members' pieces.
//!
//! With n members and pieces of S bytes:
//!
//! | Pattern | Steps | Messages in all | Bytes from the busiest member |
//! |---|---|---|---|
//! | tree of fanout k | 2 log_k n | 2 (n - 1) | k n S |
//! | ring | n - 1 | n (n - 1) | (n - 1) S |
//! | Bruck | log_2 n | n log_2 n | (n - 1) S |

use crate::Tree;

/// A way to exchange pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pattern {
    Tree { fanout: u32 },
    Ring,
    Bruck,
}

/// `count` pieces from `first` on, wrapping after the last, for the members `to`. A member takes its
/// steps in order, each as soon as it has those pieces.
#[derive(Debug)]
pub(crate) struct Step {
    pub to: Vec<u32>,
    pub first: u32,
    pub count: u32,
}

/// One member's part in a pattern.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Schedule {
    pub pattern: Pattern,
    pub me: u32,
    pub members: u32,
}

impl Schedule {
    pub fn step(&self, number: u32) -> Option<Step> {
        let Self { me, members, .. } = *self;
        match self.pattern {
            Pattern::Tree { fanout } => {
                let tree = Tree::new(members, fanout);
                let count = tree.subtree(me).len() as u32;
                let up = tree.parent(me).map(|parent| Step { to: vec![parent], first: me, count });
                // Children get their own pieces back, so that one buffer serves them all.
                let to: Vec<_> = tree.branches(me).map(|branch| branch.start).collect();
                let down = (!to.is_empty()).then_some(Step { to, first: 0, count: members });
                up.into_iter().chain(down).nth(number as usize)
            }
            Pattern::Ring => (number + 1 < members).then(|| Step {
                to: vec![(me + 1) % members],
                first: (me + members - number) % members,
                count: 1,
            }),
            Pattern::Bruck => {
                1u32.checked_shl(number).filter(|&distance| distance < members).map(|distance| Step {
                    to: vec![(me + members - distance) % members],
                    first: me,
                    count: distance.min(members - distance),
                })
            }
        }
    }

    /// How many pieces this member is sent, repeats included.
    pub fn expected(&self) -> u32 {
        match self.pattern {
            Pattern::Tree { fanout } if self.me != 0 => {
                Tree::new(self.members, fanout).subtree(self.me).len() as u32 - 1 + self.members
            }
            _ => self.members - 1,
        }
    }

    /// The members to which this one sends.
    pub fn partners(&self) -> Vec<u32> {
        let steps = if self.pattern == Pattern::Ring { 1 } else { usize::MAX };
        (0..).map_while(|number| self.step(number)).take(steps).flat_map(|step| step.to).collect()
    }
}
