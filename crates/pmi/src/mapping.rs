//! `PMI_process_mapping`, from which MPICH and its relatives learn which ranks share a host.
//!
//! It is a list of blocks `(first host, hosts, ranks on each)`, which repeats until all ranks are placed.

use plan::{Placement, Rank};

/// The longest value that PMI clients can read, with its NUL.
pub(crate) const MAX_VALUE: usize = 1024;

/// `None` if it would be too long; clients then compare host names among themselves.
pub(crate) fn process_mapping(placement: &Placement) -> Option<String> {
    let size = placement.size();
    let host = |rank| placement.host_of(Rank(rank)).0;
    // Ranks dealt in turn need only their first round written down.
    let round = (1..size).find(|&rank| host(rank) == 0 && host(rank - 1) != 0);
    let described = round.filter(|&round| (round..size).all(|rank| host(rank) == host(rank - round)));
    let mut hosts = (0..described.unwrap_or(size)).map(host).peekable();

    let mut blocks: Vec<(u32, u32, usize)> = Vec::new();
    while let Some(host) = hosts.next() {
        let ranks = 1 + std::iter::from_fn(|| hosts.next_if_eq(&host)).count();
        match blocks.last_mut() {
            Some((first, count, each)) if *first + *count == host && *each == ranks => *count += 1,
            _ => blocks.push((host, 1, ranks)),
        }
        if blocks.len() > MAX_VALUE {
            return None;
        }
    }
    let blocks: String =
        blocks.iter().map(|(first, count, each)| format!(",({first},{count},{each})")).collect();
    Some(format!("(vector{blocks})")).filter(|mapping| mapping.len() < MAX_VALUE)
}
