//! Chooses an allreduce, and puts the two-level one together from the others.

use super::{Shares, Team, bcube, doubling, exchange, ring, tree};
use crate::algorithm_kind::Algorithm;
use crate::error::Result;
use crate::reduction::Reducer;
use crate::session::{Cells, Session};
use crate::topology::Topology;
use crate::tuning::{DOUBLING_UP_TO, HALVING_UP_TO, LANES_FROM, PAIR_DOUBLING_UP_TO, UNEVEN_HALVING_UP_TO};

#[inline]
pub fn allreduce<'a>(
    session: &mut Session<'a>,
    topology: &Topology,
    (algorithm, base): (Algorithm, usize),
    data: Cells<'a>,
    reducer: &Reducer,
) -> Result<()> {
    let team = topology.everyone();
    let has_two_levels = 1 < topology.host_count && topology.host_count < team.size();
    match algorithm {
        Algorithm::Auto | Algorithm::TwoLevel
            if has_two_levels && (reducer.commutes() || topology.is_blocked) =>
        {
            two_level(session, topology, data, reducer)
        }
        Algorithm::Bcube => bcube::allreduce(session, team, base, data, reducer),
        _ => flat(session, team, algorithm, data, reducer),
    }
}

#[inline]
fn flat<'a>(
    session: &mut Session<'a>,
    team: Team<'_>,
    algorithm: Algorithm,
    data: Cells<'a>,
    reducer: &Reducer,
) -> Result<()> {
    let algorithm = match algorithm {
        Algorithm::Auto | Algorithm::TwoLevel => choose(team.size(), data.len()),
        chosen => chosen,
    };
    match algorithm {
        _ if team.size() == 1 => Ok(()),
        Algorithm::RecursiveDoubling => doubling::recursive(session, team, data, reducer),
        Algorithm::Ring if reducer.commutes() => ring::allreduce(session, team, data, reducer),
        _ => doubling::halving(session, team, data, reducer),
    }
}

#[inline]
fn choose(ranks: usize, bytes: usize) -> Algorithm {
    if bytes <= if ranks == 2 { PAIR_DOUBLING_UP_TO } else { DOUBLING_UP_TO } {
        Algorithm::RecursiveDoubling
    } else if bytes <= if ranks.is_power_of_two() { HALVING_UP_TO } else { UNEVEN_HALVING_UP_TO } {
        Algorithm::HalvingDoubling
    } else {
        Algorithm::Ring
    }
}

/// With equally many ranks on each host, each takes a share across. Otherwise the host's first takes it all.
fn two_level<'a>(
    session: &mut Session<'a>,
    topology: &Topology,
    data: Cells<'a>,
    reducer: &Reducer,
) -> Result<()> {
    let local = topology.local();
    if topology.is_even && data.len() >= LANES_FROM {
        let shares = Shares::even(data.len(), reducer.width, local.size());
        let mine = &data[shares.of(local.me)];
        exchange::reduce_scatter(session, local, data.into(), &shares, mine, reducer)?;
        flat(session, topology.lane(), Algorithm::Auto, mine, reducer)?;
        return exchange::allgather(session, local, data, &shares);
    }
    tree::reduce(session, local, 0, data, reducer)?;
    if local.me == 0 {
        flat(session, topology.lane(), Algorithm::Auto, data, reducer)?;
    }
    tree::broadcast(session, local, 0, data)
}
