//! The allreduces for a power of two of ranks. Any others first pair off with a neighbour, who acts for both.

use super::{Team, bcube};
use crate::engine::{Landing, PeerId};
use crate::error::Result;
use crate::reduction::{Reducer, Side};
use crate::session::{Cells, Session};

/// The largest power of two of a team's ranks.
struct Core<'t> {
    team: Team<'t>,
    /// The first so many of them each stand for two.
    pairs: usize,
    size: usize,
    me: usize,
}

impl Core<'_> {
    #[inline]
    fn peer(&self, index: usize) -> PeerId {
        self.team.peers[index + index.min(self.pairs)]
    }
}

#[inline]
fn folded<'a>(
    session: &mut Session<'a>,
    team: Team<'_>,
    data: Cells<'a>,
    reducer: &Reducer,
    allreduce: impl FnOnce(&mut Session<'a>, Core<'_>) -> Result<()>,
) -> Result<()> {
    let size = 1 << team.size().ilog2();
    let pairs = team.size() - size;
    if team.me >= 2 * pairs {
        return allreduce(session, Core { team, pairs, size, me: team.me - pairs });
    }
    let neighbour = team.peers[team.me ^ 1];
    if team.me % 2 == 1 {
        session.send(neighbour, data)?;
        return session.receive(neighbour, data, Landing::Copy);
    }
    session.receive(neighbour, data, Landing::Combine(reducer.clone(), Side::Right))?;
    allreduce(session, Core { team, pairs, size, me: team.me / 2 })?;
    session.send(neighbour, data)
}

/// At each step, partners swap all they have and both combine it.
#[inline]
pub fn recursive<'a>(
    session: &mut Session<'a>,
    team: Team<'_>,
    data: Cells<'a>,
    reducer: &Reducer,
) -> Result<()> {
    folded(session, team, data, reducer, |session, core| {
        for partner in (0..core.size.ilog2()).map(|bit| core.me ^ (1 << bit)) {
            let (peer, side) = (core.peer(partner), Side::of(partner, core.me));
            // A piece must have left before it is changed. Sending runs one ahead, to hide the latency.
            let mut sent = None;
            for piece in team.pieces(data.len()).map(|range| Some(&data[range])).chain([None]) {
                if let Some(piece) = piece {
                    session.send(peer, piece)?;
                }
                if let Some(earlier) = std::mem::replace(&mut sent, piece) {
                    session.receive(peer, earlier, Landing::Combine(reducer.clone(), side))?;
                }
            }
        }
        Ok(())
    })
}

/// At each step partners swap halves and combine one each; then they swap the results back.
pub fn halving<'a>(
    session: &mut Session<'a>,
    team: Team<'_>,
    data: Cells<'a>,
    reducer: &Reducer,
) -> Result<()> {
    folded(session, team, data, reducer, |session, core| {
        let peers: Vec<_> = (0..core.size).map(|index| core.peer(index)).collect();
        bcube::allreduce(session, Team { peers: &peers, me: core.me, ..team }, 2, data, reducer)
    })
}
