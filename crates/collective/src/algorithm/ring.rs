//! The allreduce in which shares go round a ring twice: first to be combined, then to be copied.

use super::{Shares, Team, pieces};
use crate::engine::Landing;
use crate::error::Result;
use crate::reduction::{Reducer, Side};
use crate::session::{Cells, Session};
use crate::tuning::RING_WINDOW;

/// A large array goes in segments, each of which finishes while it is still in the cache. Within a segment, a
/// piece is passed on as soon as it has arrived.
pub fn allreduce<'a>(
    session: &mut Session<'a>,
    team: Team<'_>,
    data: Cells<'a>,
    reducer: &Reducer,
) -> Result<()> {
    let size = team.size();
    let (left, right) = (team.peers[team.behind(1)], team.peers[team.ahead(1)]);
    for segment in pieces(data.len(), size * RING_WINDOW * team.piece).map(|range| &data[range]) {
        let shares = Shares::even(segment.len(), reducer.width, size);
        let pieces_of = |distance: usize| {
            let share = &segment[shares.of(team.behind(distance % size))];
            team.pieces(share.len()).map(move |range| &share[range])
        };
        pieces_of(0).for_each(|piece| session.start_send(right, piece));
        let steps = 2 * (size - 1);
        for step in 1..=steps {
            // A share is overwritten only by a result that its earlier send has gone into.
            let landing =
                if step < size { Landing::Combine(reducer.clone(), Side::Left) } else { Landing::Copy };
            for piece in pieces_of(step) {
                session.receive(left, piece, landing.clone())?;
                if step < steps {
                    session.start_send(right, piece);
                }
            }
        }
        session.settle()?;
    }
    Ok(())
}
