//! Collectives in which every rank has a share.

use super::{Shares, Team};
use crate::engine::Landing;
use crate::error::Result;
use crate::reduction::{Reducer, Side};
use crate::session::{self, Cells, Payload, Session};
use crate::tuning::{ALLGATHER_RING_FROM, ALLTOALL_AT_ONCE_UP_TO};

fn distances(team: Team<'_>) -> impl Iterator<Item = usize> {
    (0..team.size().next_power_of_two().ilog2()).map(|level| 1 << level)
}

fn others(team: Team<'_>) -> impl Iterator<Item = usize> {
    (1..team.size()).map(move |distance| team.ahead(distance))
}

/// By dissemination, in ⌈log₂ P⌉ steps.
pub fn barrier(session: &mut Session<'_>, team: Team<'_>) -> Result<()> {
    for distance in distances(team) {
        session.start_send(team.peers[team.ahead(distance)], Payload::EMPTY);
        session.receive(team.peers[team.behind(distance)], &[], Landing::Copy)?;
    }
    session.settle()
}

/// Each rank sends each share straight to its owner, in P − 1 steps. `mine` starts as this rank's own part.
pub fn reduce_scatter<'a>(
    session: &mut Session<'a>,
    team: Team<'_>,
    input: Payload<'a>,
    shares: &Shares,
    mine: Cells<'_>,
    reducer: &Reducer,
) -> Result<()> {
    // Parts come from ever lower ranks, and then from the highest downwards. If order matters and there are
    // several of the latter, they are combined apart.
    let is_apart = !reducer.commutes() && team.me + 2 < team.size();
    let mut higher = vec![0; if is_apart { mine.len() } else { 0 }];
    let higher = session::cells(&mut higher);
    for distance in 1..team.size() {
        let (to, from) = (team.ahead(distance), team.behind(distance));
        session.start_send(team.peers[to], input.part(shares.of(to)));
        let (into, landing) = match is_apart && from > team.me {
            true if from == team.size() - 1 => (higher, Landing::Copy),
            true => (higher, Landing::Combine(reducer.clone(), Side::Left)),
            false => (mine, Landing::Combine(reducer.clone(), Side::of(from, team.me))),
        };
        session.receive(team.peers[from], into, landing)?;
        session.settle()?;
    }
    if is_apart { session.combine(mine, higher, reducer) } else { Ok(()) }
}

/// Small shares double in number at each of ⌈log₂ P⌉ steps, as in Bruck's algorithm. Large ones go round a ring.
pub fn allgather<'a>(
    session: &mut Session<'a>,
    team: Team<'_>,
    data: Cells<'a>,
    shares: &Shares,
) -> Result<()> {
    let size = team.size();
    if data.len() / size >= ALLGATHER_RING_FROM {
        for step in 1..size {
            session.start_send(team.peers[team.ahead(1)], &data[shares.of(team.behind(step - 1))]);
            session.receive(
                team.peers[team.behind(1)],
                &data[shares.of(team.behind(step))],
                Landing::Copy,
            )?;
        }
        return session.settle();
    }
    for distance in distances(team) {
        // A run of shares that wraps round goes as two messages, which spares a rotation.
        let runs = |first: usize| {
            let end = first + distance.min(size - distance);
            let wrapped = (end > size).then(|| 0..end - size);
            std::iter::once(first..end.min(size)).chain(wrapped).map(|run| &data[shares.span(run)])
        };
        runs(team.me).for_each(|run| session.start_send(team.peers[team.behind(distance)], run));
        for run in runs(team.ahead(distance)) {
            session.receive(team.peers[team.ahead(distance)], run, Landing::Copy)?;
        }
    }
    session.settle()
}

/// Leaves the root's own share alone.
pub fn gather<'a>(
    session: &mut Session<'a>,
    team: Team<'_>,
    output: Cells<'a>,
    shares: &Shares,
) -> Result<()> {
    others(team).for_each(|from| session.start_receive(team.peers[from], &output[shares.of(from)]));
    session.settle()
}

/// Leaves the root's own share alone.
pub fn scatter<'a>(
    session: &mut Session<'a>,
    team: Team<'_>,
    input: &'a [u8],
    shares: &Shares,
) -> Result<()> {
    others(team).for_each(|to| session.start_send(team.peers[to], &input[shares.of(to)]));
    session.settle()
}

/// Leaves each rank's own share alone. Large shares take turns, so that no rank has all the others at it at once.
pub fn alltoall<'a>(
    session: &mut Session<'a>,
    team: Team<'_>,
    (input, sent): (&'a [u8], &Shares),
    (output, received): (Cells<'a>, &Shares),
) -> Result<()> {
    for distance in 1..team.size() {
        let (to, from) = (team.ahead(distance), team.behind(distance));
        session.start_send(team.peers[to], &input[sent.of(to)]);
        session.start_receive(team.peers[from], &output[received.of(from)]);
        if input.len() / team.size() > ALLTOALL_AT_ONCE_UP_TO {
            session.settle()?;
        }
    }
    session.settle()
}
