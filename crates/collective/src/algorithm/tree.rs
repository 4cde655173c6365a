//! Collectives with a root, along a binomial tree and in pipelined pieces.

use std::cell::Cell;

use super::Team;
use crate::engine::{Landing, PeerId};
use crate::error::Result;
use crate::reduction::{Reducer, Side};
use crate::session::{self, Cells, Session};
use crate::tuning::CHAIN_FROM_PIECES;

/// A rank's neighbours. Every subtree is a run of consecutive ranks, whichever is the root.
struct Place {
    parent: Option<PeerId>,
    /// The smallest subtree first.
    children: Vec<(PeerId, Side)>,
}

impl Place {
    fn in_tree(team: Team<'_>, root: usize) -> Self {
        let mut children = Vec::new();
        for level in 0..team.size().next_power_of_two().ilog2() {
            // An aligned run is led by the root if it holds that, and otherwise by its first rank.
            let leader = |member: usize, level: u32| {
                if member >> level == root >> level { root } else { member >> level << level }
            };
            let other = leader(team.me ^ (1 << level), level);
            if leader(team.me, level + 1) != team.me {
                return Self { parent: Some(team.peers[other]), children };
            }
            children.extend(team.peers.get(other).map(|&peer| (peer, Side::of(other, team.me))));
        }
        Self { parent: None, children }
    }

    fn in_chain(team: Team<'_>, root: usize) -> Self {
        let next = (team.ahead(1) != root).then(|| (team.peers[team.ahead(1)], Side::Right));
        Self { parent: (team.me != root).then(|| team.peers[team.behind(1)]), children: Vec::from_iter(next) }
    }
}

/// Changes `data` only at the root.
pub fn reduce(
    session: &mut Session<'_>,
    team: Team<'_>,
    root: usize,
    data: Cells<'_>,
    reducer: &Reducer,
) -> Result<()> {
    let Place { parent, children } = Place::in_tree(team, root);
    let mut scratch = Vec::new();
    for range in team.pieces(data.len()) {
        let mut piece = &data[range];
        if parent.is_some() && !children.is_empty() {
            scratch.clear();
            scratch.extend(piece.iter().map(Cell::get));
            piece = session::cells(&mut scratch);
        }
        for &(child, side) in &children {
            session.receive(child, piece, Landing::Combine(reducer.clone(), side))?;
        }
        if let Some(parent) = parent {
            session.send(parent, piece)?;
        }
    }
    Ok(())
}

/// A tree's root sends everything log₂ P times, so a long array goes down a chain instead.
pub fn broadcast(session: &mut Session<'_>, team: Team<'_>, root: usize, data: Cells<'_>) -> Result<()> {
    let is_long = data.len() >= CHAIN_FROM_PIECES * team.size() * team.piece;
    let Place { parent, children } =
        if is_long { Place::in_chain(team, root) } else { Place::in_tree(team, root) };
    for piece in team.pieces(data.len()).map(|range| &data[range]) {
        if let Some(parent) = parent {
            session.receive(parent, piece, Landing::Copy)?;
        }
        for &(child, _) in children.iter().rev() {
            session.send(child, piece)?;
        }
    }
    Ok(())
}
