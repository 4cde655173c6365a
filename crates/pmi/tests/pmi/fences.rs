//! Fences across hosts, and what they carry.

use bytes::Bytes;
use plan::{Rank, RankSet};
use proptest::prelude::*;
use rankrun_pmi::Output;

use crate::cluster::Cluster;
use crate::pmix_client::*;
use crate::seeded;

/// All that the hosts have put into fences since the last call.
fn carried(cluster: &mut Cluster) -> Vec<u8> {
    let data = |output| if let Output::Fence { data, .. } = output { data } else { Bytes::new() };
    cluster.log.drain(..).flat_map(data).collect()
}

#[test]
fn a_collecting_fence_carries_only_what_is_new_and_spares_fetches() {
    let mut cluster = Cluster::new("a,b");
    let ranks = cluster.pmix_ranks();
    cluster.call(ranks[0], &commit(&[("first", "1")]));
    cluster.fence_all(&ranks, true);
    assert!(holds(&carried(&mut cluster), "first"));

    cluster.call(ranks[0], &commit(&[("first", "1"), ("second", "2")]));
    cluster.fence_all(&ranks, true);
    let second = carried(&mut cluster);
    assert!(holds(&second, "second") && !holds(&second, "first"));

    cluster.fence_all(&ranks, false);
    cluster.fence_all(&ranks, true);
    let reply = cluster.exchange(ranks[1], &get(0, "second"));
    assert!(has(&reply, "first", "1") && has(&reply, "second", "2"));
    assert_eq!((cluster.fetches(), carried(&mut cluster)), (0, Vec::new()));
}

#[test]
fn a_fence_without_data_still_ends_the_life_of_stale_copies() {
    let mut cluster = Cluster::new("a,b");
    let ranks = cluster.pmix_ranks();
    cluster.call(ranks[0], &commit(&[("k", "old")]));
    cluster.fence_all(&ranks, true);
    cluster.log.clear();
    cluster.call(ranks[0], &commit(&[("k", "new")]));
    cluster.fence_all(&ranks, false);
    assert!(carried(&mut cluster).len() < 32);
    assert!(has(&cluster.exchange(ranks[1], &get(0, "k")), "k", "new"));
}

#[test]
fn fences_over_different_sets_and_rounds_run_side_by_side() {
    let mut cluster = Cluster::new("a:2,b");
    let ranks = cluster.pmix_ranks();
    let (all, pair) = (RankSet::all(3), RankSet::from_iter([Rank(0), Rank(2)]));
    assert_eq!(
        cluster
            .call(ranks[0], &[fence(&[], false), fence(&[2, 1, 0], false), fence(&[0, 2], false)].concat()),
        []
    );
    assert_eq!(cluster.servers[0].waiting(), [(pair.clone(), 0), (all.clone(), 0), (all.clone(), 1)]);
    let missing = |cluster: &Cluster, round| cluster.servers[0].missing(&all, round).to_string();
    assert_eq!([0, 1, 2].map(|round| missing(&cluster, round)), ["1", "1", "0-1"]);
    assert_eq!(cluster.servers[1].missing(&pair, 0).to_string(), "2");

    assert_eq!(cluster.call(ranks[2], &[fence(&[2, 0], false), fence(&[WILDCARD], false)].concat()), [0]);
    assert_eq!(cluster.call(ranks[1], &fence(&[WILDCARD], false)), [0]);
    assert_eq!(statuses(&cluster.read(ranks[0])), [0, 0]);
    assert_eq!((cluster.servers[0].waiting(), missing(&cluster, 0)), (vec![(all.clone(), 1)], String::new()));
}

#[test]
fn a_fence_must_include_its_caller_and_only_ranks_of_the_job() {
    let mut cluster = Cluster::new("a:2");
    let rank = cluster.pmix_ranks()[0];
    assert_eq!(cluster.call(rank, &[fence(&[1], false), fence(&[0, 2], false)].concat()), [-27, -27]);
    assert_eq!(cluster.servers[0].waiting(), []);
}

#[test]
fn a_damaged_contribution_ends_the_job_instead_of_the_fence() {
    let mut cluster = Cluster::new("a,b");
    let rank = cluster.pmix_ranks()[0];
    cluster.call(rank, &fence(&[], true));
    cluster.servers[0].fence_done(&RankSet::all(2), 0, vec![(plan::HostSet::all(2), Bytes::from("junk"))]);
    assert_eq!(cluster.read(rank), []);
    assert!(matches!(cluster.log.last(), Some(Output::Abort { code: 125, .. })));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..seeded() })]

    #[test]
    fn after_any_history_members_of_a_fence_read_each_others_latest_values(
        steps in prop::collection::vec((0..4usize, 0..2usize, prop::sample::subsequence(vec![0, 1, 2, 3], 2..=4), any::<bool>()), 1..10),
    ) {
        let mut cluster = Cluster::new("a:2,b,c");
        let ranks = cluster.pmix_ranks();
        let mut latest = [[None, None], [None, None], [None, None], [None, None]];
        for (step, (writer, key, members, collect)) in steps.into_iter().enumerate() {
            let value: &String = latest[writer][key].insert(step.to_string());
            cluster.call(ranks[writer], &commit(&[(&key.to_string(), value)]));
            for &member in &members {
                cluster.servers[ranks[member as usize].host].receive(ranks[member as usize].client, &fence(&members, collect));
            }
            // Only one member reads, so that the others' copies fall behind.
            let reader = ranks[members[step % members.len()] as usize];
            for &member in &members {
                prop_assert_eq!(statuses(&cluster.read(ranks[member as usize])), [0]);
            }
            for (owner, key) in members.iter().flat_map(|&owner| [(owner, 0), (owner, 1)]) {
                if let Some(value) = &latest[owner as usize][key] {
                    let key = key.to_string();
                    prop_assert!(has(&cluster.exchange(reader, &get(owner, &key)), &key, value));
                }
            }
        }
    }
}
