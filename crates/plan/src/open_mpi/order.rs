//! The order of one program's processes within a host.

use super::Mapping;
use crate::cpuset::CpuSet;

/// Which of a host's `objects` the `index`th process is mapped to, as long as none is full.
pub(super) fn object_of(mapping: Mapping, index: usize, objects: usize) -> usize {
    let each = if let Mapping::Per(ranks, _) = mapping { ranks as usize } else { 1 };
    index / each % objects
}

/// Goes round `objects`, each of which takes the first process left that is mapped near it. Returns the processes of
/// each round, by their indices in `places`.
pub(super) fn rounds(objects: &[CpuSet], places: &[&CpuSet]) -> Vec<Vec<usize>> {
    let (mut is_taken, mut cursors) = (vec![false; places.len()], vec![0; objects.len()]);
    let round = || {
        let mut taken = Vec::new();
        for (object, cursor) in objects.iter().zip(&mut cursors) {
            let next =
                (*cursor..places.len()).find(|&index| !is_taken[index] && object.overlaps(places[index]));
            *cursor = next.unwrap_or(places.len());
            taken.extend(next.inspect(|&index| is_taken[index] = true));
        }
        Some(taken).filter(|taken| !taken.is_empty())
    };
    std::iter::from_fn(round).collect()
}
