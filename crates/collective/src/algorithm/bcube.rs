//! The allreduce that scatters within small groups, recurses on each rank's share, and gathers again.

use super::{Shares, Team, exchange};
use crate::error::Result;
use crate::reduction::Reducer;
use crate::session::{Cells, Session};

/// Groups are neighbours first, which keeps operands in order and the largest transfers within hosts.
pub fn allreduce<'a>(
    session: &mut Session<'a>,
    team: Team<'_>,
    base: usize,
    data: Cells<'a>,
    reducer: &Reducer,
) -> Result<()> {
    if team.size() == 1 {
        return Ok(());
    }
    let size = group_size(team.size(), base);
    let (index, place) = (team.me / size, team.me % size);
    let group = Team { peers: &team.peers[index * size..][..size], me: place, ..team };
    let counterparts: Vec<_> = team.peers.iter().copied().skip(place).step_by(size).collect();
    let shares = Shares::even(data.len(), reducer.width, size);
    let mine = &data[shares.of(place)];
    exchange::reduce_scatter(session, group, data.into(), &shares, mine, reducer)?;
    allreduce(session, Team { peers: &counterparts, me: index, ..team }, base, mine, reducer)?;
    exchange::allgather(session, group, data, &shares)
}

/// The largest divisor up to `base`, or else the smallest beyond it.
fn group_size(ranks: usize, base: usize) -> usize {
    let base = base.min(ranks);
    (2..=base).rev().chain(base..ranks).find(|&size| ranks.is_multiple_of(size)).unwrap_or(ranks)
}
