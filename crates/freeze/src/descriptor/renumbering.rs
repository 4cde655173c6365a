//! Gives descriptors new numbers, in an order in which none is overwritten while it is still needed.

use std::collections::BTreeMap;
use std::os::fd::RawFd;

/// The duplications, each from one number to another, that give each key of `wanted` what its value has now. They use
/// at most one number besides. A duplication from a number to itself stands for a descriptor that is in its place.
pub fn order(wanted: &BTreeMap<RawFd, RawFd>) -> Vec<(RawFd, RawFd)> {
    let (placed, mut pending): (BTreeMap<_, _>, _) =
        wanted.iter().map(|(&to, &from)| (to, from)).partition(|(to, from)| to == from);
    let (mut steps, mut readers) = (Vec::from_iter(placed), BTreeMap::<RawFd, usize>::new());
    wanted.values().for_each(|&from| *readers.entry(from).or_default() += 1);
    let spare =
        (0..).find(|number| !wanted.contains_key(number) && !readers.contains_key(number)).unwrap_or(0);

    let mut free = Vec::from_iter(pending.keys().copied().filter(|to| !readers.contains_key(to)));
    while let Some(to) = free.pop() {
        let Some(from) = pending.remove(&to) else { continue };
        steps.push((from, to));
        readers.entry(from).and_modify(|count| *count -= 1);
        free.extend((readers[&from] == 0).then_some(from));
    }
    // Only cycles are left.
    while let Some((first, mut from)) = pending.pop_first() {
        steps.extend([(first, spare), (from, first)]);
        while let Some(next) = pending.remove(&from) {
            steps.push((if next == first { spare } else { next }, from));
            from = next;
        }
    }
    steps
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_mapping_among_five_numbers_is_reached() {
        for code in 0..6i32.pow(5) {
            let all = (0..5).map(|to| (to, code / 6i32.pow(to as u32) % 6));
            let wanted = BTreeMap::from_iter(all.filter(|&(_, from)| from < 5));
            let mut table = Vec::from_iter(0..6);
            order(&wanted).into_iter().for_each(|(from, to)| table[to as usize] = table[from as usize]);
            assert!(wanted.iter().all(|(&to, &from)| table[to as usize] == from), "{wanted:?}");
        }
    }
}
