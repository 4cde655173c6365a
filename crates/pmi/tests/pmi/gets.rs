//! Reading other ranks' values, with and without a fetch.

use std::time::Duration;

use plan::Rank;
use rankrun_pmi::{FetchError, Output};

use crate::cluster::{Cluster, NAMESPACE};
use crate::pmix_client::*;

#[test]
fn a_get_waits_for_the_commit_and_a_host_fetches_once() {
    let mut cluster = Cluster::new("a:2,b:2");
    let ranks = cluster.pmix_ranks();
    for &rank in &ranks[..3] {
        assert_eq!(cluster.call(rank, &get(3, "k")), []);
    }
    assert_eq!(cluster.servers[1].rank_data(Rank(3)), None);
    cluster.call(ranks[3], &commit(&[("k", "v")]));
    for &rank in &ranks[..3] {
        assert!(has(&cluster.read(rank), "k", "v"));
    }
    assert_eq!(cluster.fetches(), 2);
    assert!(cluster.log.contains(&Output::Committed(Rank(3))));
}

#[test]
fn values_reach_only_the_scope_that_they_were_put_for() {
    let mut cluster = Cluster::new("a:2,b");
    let ranks = cluster.pmix_ranks();
    cluster.call(ranks[0], &commit_in(&[1], &[("k", text_value("near"))]));
    cluster.call(ranks[0], &commit_in(&[2], &[("k", text_value("far"))]));
    let [near, far] = [1, 2].map(|reader| cluster.exchange(ranks[reader], &get(0, "k")));
    assert!(has(&near, "k", "near") && !holds(&near, "far"));
    assert!(has(&far, "k", "far") && !holds(&far, "near"));
}

#[test]
fn a_client_is_not_sent_again_what_it_has() {
    let mut cluster = Cluster::new("a,b");
    let ranks = cluster.pmix_ranks();
    cluster.call(ranks[0], &commit(&[("first", "1")]));
    assert!(has(&cluster.exchange(ranks[1], &get(0, "first")), "pmix.hname", "a"));
    cluster.call(ranks[0], &commit(&[("first", "1"), ("second", "2")]));
    let reply = cluster.exchange(ranks[1], &get(0, "second"));
    assert!(has(&reply, "second", "2") && !holds(&reply, "first") && !holds(&reply, "pmix.hname"));
}

#[test]
fn a_client_that_reads_ranks_in_order_is_sent_the_rest() {
    let mut cluster = Cluster::new("a:3,b:3");
    let ranks = cluster.pmix_ranks();
    for (index, &rank) in ranks.iter().enumerate() {
        cluster.call(rank, &commit(&[("k", &index.to_string())]));
    }
    cluster.fence_all(&ranks, true);
    assert!(!has(&cluster.exchange(ranks[0], &get(1, "k")), "k", "2"));
    let reply = cluster.exchange(ranks[0], &get(2, "k"));
    assert!(["2", "3", "4", "5"].iter().all(|value| has(&reply, "k", value)));
}

#[test]
fn gets_that_cannot_succeed_fail_at_once() {
    let mut cluster = Cluster::new("a:2,b");
    let rank = cluster.pmix_ranks()[0];
    let immediate = |rank| get_with(rank, "k", &[info("pmix.immediate", TRUE)]);
    for request in
        [immediate(1), immediate(2), get(0, "k"), get(3, "k"), get(WILDCARD, "k"), get(2, "pmix.locstr")]
    {
        assert_eq!(cluster.call(rank, &request), [NOT_FOUND]);
    }
    assert!(has(&cluster.exchange(rank, &get(2, "pmix.hname")), "pmix.hname", "b"));
    assert_eq!(cluster.fetches(), 0);
}

#[test]
fn gets_for_a_rank_that_is_gone_are_answered() {
    let mut cluster = Cluster::new("a:2,b");
    let rank = cluster.pmix_ranks()[0];
    assert_eq!(cluster.call(rank, &[get(1, "k"), get(2, "k")].concat()), []);
    cluster.servers[0].rank_exited(Rank(1));
    cluster.servers[0].fetched(Rank(2), Err(FetchError::Gone));
    assert_eq!(statuses(&cluster.read(rank)), [NOT_FOUND; 2]);
}

#[test]
fn a_timeout_fails_only_the_get_that_asked_for_it() {
    let mut cluster = Cluster::new("a:2,b");
    let ranks = cluster.pmix_ranks();
    cluster.call(ranks[0], &get_with(2, "k", &[info("pmix.timeout", &[0, 6, 0, 9, 0, 0, 0, 5])]));
    cluster.call(ranks[1], &get(2, "k"));
    cluster.servers[0].fetched(Rank(2), Err(FetchError::TimedOut));
    assert_eq!([0, 1].map(|rank| statuses(&cluster.read(ranks[rank]))), [vec![-24], vec![]]);
    let fetch = |timeout| Output::Fetch { rank: Rank(2), timeout };
    assert_eq!(cluster.log, [fetch(Some(Duration::from_secs(5))), fetch(None)]);
}

#[test]
fn an_answer_that_a_fence_overtook_does_not_satisfy_later_gets() {
    let mut cluster = Cluster::new("a:2,b");
    let ranks = cluster.pmix_ranks();
    cluster.hold_fetches = true;
    cluster.call(ranks[2], &commit(&[("k", "old")]));
    cluster.call(ranks[0], &get(2, "k"));
    let slow = cluster.servers[1].rank_data(Rank(2)).unwrap();
    cluster.call(ranks[2], &commit(&[("k", "new")]));
    cluster.fence_all(&ranks, false);
    cluster.call(ranks[1], &get(2, "k"));
    cluster.servers[0].fetched(Rank(2), Ok(slow));
    assert_eq!(cluster.read(ranks[1]), []);
    cluster.hold_fetches = false;
    assert!(has(&cluster.read(ranks[1]), "k", "new"));
}

#[test]
fn a_refresh_sees_a_change_without_any_fence() {
    let mut cluster = Cluster::new("a,b");
    let ranks = cluster.pmix_ranks();
    let by_command = request(33, &[item(string(NAMESPACE)), item(word(0))]);
    let by_directive = get_with(0, "k", &[info("pmix.get.refresh", TRUE)]);
    for (value, read) in [("1", get(0, "k")), ("2", by_command), ("3", by_directive)] {
        cluster.call(ranks[0], &commit(&[("k", value)]));
        assert!(has(&cluster.exchange(ranks[1], &read), "k", value));
    }
}
