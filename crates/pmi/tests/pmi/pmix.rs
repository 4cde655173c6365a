//! PMIx on one connection: the handshake, job data, the simple commands, refusals and limits.

use plan::Rank;
use rankrun_pmi::limits::{MAX_HANDSHAKE, MAX_MESSAGE, MAX_PENDING};
use rankrun_pmi::{Output, Stage};

use crate::cluster::{Cluster, NAMESPACE};
use crate::pmix_client::*;

#[test]
fn the_environment_names_the_rank_and_the_server() {
    let cluster = Cluster::new("a,b:2");
    let environment = cluster.servers[1].environment(Rank(2), "[::1]:99".parse().unwrap(), 5);
    let lines: Vec<_> = environment.iter().map(|(name, value)| format!("{name}={value}")).collect();
    for line in ["PMIX_SERVER_URI3=rankrun.0;tcp6://[::1]:99", "PMI_FD=5", "PMI_RANK=2", "MPI_LOCALRANKID=1"]
    {
        assert!(lines.iter().any(|set| set == line), "{line}");
    }
}

#[test]
fn a_rank_may_initialize_again_after_finalizing() {
    let mut cluster = Cluster::new("a");
    assert_eq!(cluster.servers[0].stage(Rank(0)), Stage::Unconnected);
    for _ in 0..2 {
        let rank = cluster.pmix_ranks()[0];
        assert_eq!(cluster.servers[0].stage(Rank(0)), Stage::Initialized);
        assert_eq!(cluster.call(rank, &request(5, &[])), [0]);
        cluster.servers[0].disconnected(rank.client);
        assert_eq!(cluster.servers[0].stage(Rank(0)), Stage::Finalized);
    }
}

#[test]
fn wrong_handshakes_get_an_error_and_are_closed() {
    let mut cluster = Cluster::new("a,b");
    for (namespace, rank, encoding, reason) in [
        ("other", 0, "v3", "another job"),
        (NAMESPACE, 1, "v3", "not on this host"),
        (NAMESPACE, WILDCARD, "v3", "not on this host"),
        (NAMESPACE, 0, "v41", "v3 encoding"),
    ] {
        let connection = cluster.connect_pmix(0);
        assert_eq!(
            cluster.exchange(connection, &handshake(namespace, rank, encoding)),
            NOT_SUPPORTED.to_be_bytes()
        );
        assert!(cluster.close_reason().contains(reason), "{}", cluster.close_reason());
    }
    assert_eq!(cluster.servers[0].stage(Rank(0)), Stage::Unconnected);
}

#[test]
fn job_data_describes_this_host_and_lists_the_others_only_while_they_are_few() {
    let job_data = |hosts| {
        let mut cluster = Cluster::new(hosts);
        cluster.servers[1].set_topology("<topology/>".into(), "/session/topology.xml".into());
        let rank = cluster.pmix_ranks()[1];
        cluster.exchange(rank, &request(0, &[]))
    };
    let data = job_data("a,b:2");
    assert!(has(&data, "pmix.hwlocxml2", "<topology/>") && has(&data, "pmix.hname", "b"));
    assert!(holds(&data, info("pmix.lpeers", &text_value("1,2"))));
    assert!(has(&data, "pmix.nlist", "a,b") && holds(&data, info("pmix.lpeers", &text_value("0"))));
    assert_eq!(job_data("a,b:2,c[1-520]").len(), job_data("a,b:2,c[1-600]").len());
}

#[test]
fn abort_and_cleanup_go_to_the_owner() {
    let mut cluster = Cluster::new("a");
    let rank = cluster.pmix_ranks()[0];
    let cleanup = |key, paths| request(18, &[list(&[]), list(&[info(key, &text_value(paths))])]);
    assert_eq!(cluster.call(rank, &cleanup("pmix.reg.cleanup", "/a,/b")), [0]);
    assert_eq!(cluster.call(rank, &cleanup("pmix.reg.cleanupdir", "/c")), [0]);
    assert_eq!(cluster.call(rank, &cleanup("pmix.reg.cleanup", "/d,relative")), [-27]);
    assert_eq!(
        cluster.call(rank, &request(1, &[item(word(7)), item(string("no\x1bgood\n")), list(&[])])),
        []
    );
    let path = |path: &str, directory| Output::Cleanup { path: path.into(), directory };
    let abort = Output::Abort { rank: Rank(0), code: 7, message: "no good".into() };
    assert_eq!(cluster.log, [path("/a", false), path("/b", false), path("/c", true), abort]);
}

#[test]
fn unsupported_requests_are_refused_and_the_connection_goes_on() {
    let mut cluster = Cluster::new("a");
    let rank = cluster.pmix_ranks()[0];
    for command in [16, 17, 19, 20, 21, 22, 25, 255] {
        assert_eq!(cluster.call(rank, &request(command, &[])), [NOT_SUPPORTED]);
    }
    let query = |key| request(15, &[list(&[[word(1), string(key), size(0)].concat()])]);
    assert_eq!(cluster.call(rank, &query("pmix.qry.ns")), [NOT_SUPPORTED]);
    assert_eq!(cluster.call(rank, &query("pmix.qry.psetnum")), [0]);
    assert_eq!(cluster.call(rank, &commit_in(&[1], &[("k", vec![1, 0])])), [NOT_SUPPORTED]);
    assert_eq!(cluster.call(rank, &request(13, &[list(&[]), list(&[])])), [0]);
    assert_eq!(cluster.call(rank, &request(14, &[])), []);
}

#[test]
fn values_of_compound_types_pass_unchanged_up_to_a_depth() {
    let mut cluster = Cluster::new("a:2");
    let ranks = cluster.pmix_ranks();
    let ints = [vec![0, 39, 0, 6], size(2), vec![0, 9], word(1), word(2)].concat();
    let nest = |value: Vec<u8>, _| [vec![0, 39, 0, 24], size(1), info("inner", &value)].concat();
    let value = (0..3).fold(ints.clone(), nest);
    assert_eq!(cluster.call(ranks[0], &commit_in(&[1], &[("k", value.clone()), ("next", TRUE.into())])), [0]);
    assert!(holds(
        &cluster.exchange(ranks[1], &get(0, "k")),
        [string("k"), value, item(string("next"))].concat()
    ));
    assert_eq!(cluster.call(ranks[0], &commit_in(&[1], &[("k", (0..100).fold(ints, nest))])), [-29]);
}

#[test]
fn an_oversized_message_is_refused_by_its_header_alone() {
    let mut cluster = Cluster::new("a:2");
    let stranger = cluster.connect_pmix(0);
    cluster.exchange(stranger, &[0, 0, MAX_HANDSHAKE as u32 + 1, 0].map(u32::to_ne_bytes).concat());
    assert!(cluster.close_reason().contains("limit of 4096 bytes"));
    let ranks = cluster.pmix_ranks();
    cluster.exchange(ranks[0], &[0, 101, MAX_MESSAGE as u32 + 1, 0].map(word).concat());
    assert!(cluster.close_reason().contains("limit of 67108864 bytes"));
    assert_eq!(cluster.call(ranks[0], &commit(&[])), []);
    assert_eq!(cluster.call(ranks[1], &commit(&[])), [0]);
}

#[test]
fn waiting_requests_and_connections_are_bounded() {
    let mut cluster = Cluster::new("a:2");
    let ranks = cluster.pmix_ranks();
    assert_eq!(cluster.call(ranks[0], &get(1, "k").repeat(MAX_PENDING as usize)), []);
    assert_eq!(cluster.call(ranks[0], &[get(1, "k"), fence(&[], false)].concat()), [-29, -29]);
    cluster.call(ranks[1], &commit(&[("k", "v")]));
    assert_eq!(cluster.call(ranks[0], &fence(&[0], false)), [0; MAX_PENDING as usize + 1]);

    let last = (0..100).map(|_| cluster.connect_pmix(0)).last().unwrap();
    assert_eq!(cluster.exchange(last, &handshake(NAMESPACE, 0, "v3")), []);
    assert_eq!(cluster.close_reason(), "too many connections");
}
