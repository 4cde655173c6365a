//! Which host each rank gets.

use proptest::prelude::*;
use rankrun_plan::{
    Error, Host, HostId, HostList, HostSet, HostTable, MAX_RANKS, MapBy, Placement, ProgramRequest, Rank,
    RankSet, Request,
};

use crate::seeded;

fn request(hosts: &str, counts: &[Option<u32>], map_by: MapBy) -> Request {
    let programs = counts.iter().map(|&ranks| ProgramRequest { ranks, hosts: None }).collect();
    Request { hosts: HostList::parse(hosts).unwrap(), programs, ppn: None, map_by }
}

/// Each rank's host, one after another.
fn layout(request: &Request) -> Result<String, Error> {
    let placement = Placement::new(request)?;
    Ok((0..placement.size()).map(|rank| placement.host(placement.host_of(Rank(rank))).name).collect())
}

#[test]
fn ranks_fill_slots_in_order_and_spread_evenly_beyond_them() {
    for (hosts, ranks, expected) in [
        ("a:2,b:3", None, "aabbb"),
        ("a:2,b:3,c", Some(3), "aab"),
        ("a,b", Some(8), "aaaabbbb"),
        ("a,b:3,c", Some(9), "aaabbbbcc"),
    ] {
        for map_by in [MapBy::Slot, MapBy::Socket, MapBy::Numa] {
            assert_eq!(layout(&request(hosts, &[ranks], map_by)).unwrap(), expected);
        }
    }
}

#[test]
fn mapping_by_node_deals_in_turn_and_skips_full_hosts() {
    assert_eq!(layout(&request("a:3,b,c:2", &[None], MapBy::Node)).unwrap(), "abcaca");
    assert_eq!(layout(&request("a,b", &[Some(5)], MapBy::Node)).unwrap(), "ababa");
}

#[test]
fn ppn_replaces_the_slots_and_is_a_limit() {
    let with_ppn = |ranks| layout(&Request { ppn: Some(2), ..request("a:8,b", &[ranks], MapBy::Slot) });
    assert_eq!(with_ppn(None).unwrap(), "aabb");
    assert_eq!(
        with_ppn(Some(5)).unwrap_err().to_string(),
        "5 ranks do not fit: --ppn 2 leaves room for 4\n  help: use --ppn 3, more hosts or fewer ranks"
    );
}

#[test]
fn programs_share_the_slots_unless_they_have_hosts() {
    let mut request = request("a:2,b:3", &[Some(1), None, None, Some(2)], MapBy::Slot);
    request.programs[1].hosts = Some(HostList::parse("c,a").unwrap());
    assert_eq!(layout(&request).unwrap(), "acaabbb");
    let placement = Placement::new(&request).unwrap();
    assert_eq!([0, 1, 2, 3].map(|program| placement.program_ranks(program)), [0..1, 1..3, 3..5, 5..7]);
    assert_eq!(placement.ranks_on(HostId(0)).to_string(), "0,2-3");
}

#[test]
fn impossible_counts_are_refused_with_their_cause() {
    for (counts, cause) in [
        (&[][..], "0 programs"),
        (&[Some(0)], "-n 0"),
        (&[None, None], "several programs"),
        (&[Some(2), None], "no slot is left"),
        (&[Some(MAX_RANKS + 1)], "limit is 16777216"),
        (&[Some(u32::MAX), Some(2)], "limit is 16777216"),
    ] {
        let error = layout(&request("a:2", counts, MapBy::Slot)).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_largest_job_takes_a_few_bytes() {
    for map_by in [MapBy::Slot, MapBy::Node] {
        let placement = Placement::new(&request("n[1-1024]-ib0", &[Some(MAX_RANKS)], map_by)).unwrap();
        let bytes = rmp_serde::to_vec_named(&placement).unwrap();
        assert!(bytes.len() < 200, "{}", bytes.len());
        assert_eq!(rmp_serde::from_slice::<Placement>(&bytes).unwrap(), placement);
        assert_eq!(placement.local_rank(Rank(MAX_RANKS - 1)), MAX_RANKS / 1024 - 1);
        assert_eq!(placement.hosts_of(&RankSet::all(MAX_RANKS)).len(), 1024);
    }
}

#[test]
fn a_regular_order_that_is_listed_rank_by_rank_takes_a_few_bytes_too() {
    let hosts = HostList::parse("n[1-100]").unwrap();
    for host_of in [|rank: usize| rank / 100, |rank: usize| rank % 100] {
        let order = Vec::from_iter((0..10_000).map(host_of));
        let placement = Placement::listed(hosts.hosts(), &order, &[10_000]).unwrap();
        assert!(rmp_serde::to_vec_named(&placement).unwrap().len() < 200);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_table_gives_back_the_hosts_that_it_was_made_of(names in prop::collection::vec("r[12]?n(0?[89]|1[01]|9{19})x?", 0..12)) {
        let hosts = Vec::from_iter(names.into_iter().map(|name| Host { slots: name.len() as u32 / 5, name, user: None }));
        let table = HostTable::from_iter(hosts.clone());
        prop_assert_eq!(table.slots(), hosts.iter().map(|host| u64::from(host.slots)).sum::<u64>());
        prop_assert_eq!(Vec::from_iter(table.iter()), hosts);
    }

    #[test]
    fn any_order_of_hosts_is_kept(order in prop::collection::vec(0..4usize, 2..24), repeats in 1..4usize) {
        let (hosts, order) = (HostList::parse("n[0-3]").unwrap(), order.repeat(repeats));
        let placement = Placement::listed(hosts.hosts(), &order, &[1, order.len() as u32 - 1]).unwrap();
        for (rank, &index) in (0..).map(Rank).zip(&order) {
            let host = placement.host_of(rank);
            prop_assert_eq!(&placement.host(host), &hosts.hosts()[index]);
            prop_assert_eq!(placement.ranks_on(host).position(rank), Some(placement.local_rank(rank)));
        }
        prop_assert_eq!(placement.hosts_of(&RankSet::all(placement.size())).len(), placement.hosts().len());
    }

    #[test]
    fn all_look_ups_agree_and_several_programs_place_like_one(
        hosts in "[a-e]:[1-4](,[a-e]:[1-4]){0,5}|n\\[1-[2-9]\\]:[1-3](,n[1-9])?",
        counts in prop::collection::vec(1..12u32, 1..4),
        by_node: bool,
        spans in prop::collection::vec((0..36u32, 0..12u32), 0..3),
    ) {
        let map_by = if by_node { MapBy::Node } else { MapBy::Slot };
        let several = request(&hosts, &counts.iter().copied().map(Some).collect::<Vec<_>>(), map_by);
        prop_assert_eq!(layout(&several), layout(&request(&hosts, &[Some(counts.iter().sum())], map_by)));

        let placement = Placement::new(&several).unwrap();
        let first_met = several.hosts.hosts().iter().filter(|host| placement.hosts().iter().any(|it| it.name == host.name));
        prop_assert!(placement.hosts().iter().eq(first_met.cloned()));
        let mut seen = 0;
        for host in (0..placement.hosts().len()).map(HostId) {
            prop_assert!(!placement.ranks_on(host).is_empty());
            for (local, rank) in (0..).zip(placement.ranks_on(host).iter()) {
                prop_assert_eq!((placement.host_of(rank), placement.local_rank(rank)), (host, local));
                prop_assert!(placement.program_ranks(placement.program_of(rank)).contains(&rank.0));
                seen += 1;
            }
        }
        prop_assert_eq!(seen, placement.size());

        let set = RankSet::from(spans.iter().map(|&(start, length)| (start, start + length)).collect::<Vec<_>>());
        let hosts = (0..placement.hosts().len()).map(HostId);
        let expected: HostSet = hosts.filter(|&host| placement.ranks_on(host).iter().any(|r| set.contains(r))).collect();
        prop_assert_eq!(placement.hosts_of(&set), expected);
    }
}
