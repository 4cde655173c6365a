//! Servers that are saved and loaded in mid-conversation.

use rankrun_pmi::Server;

use crate::cluster::Cluster;
use crate::pmi::framed;
use crate::pmix_client::*;

#[test]
fn pmix_goes_on_from_inside_a_message_a_fence_and_a_fetch() {
    let mut cluster = Cluster::new("a:2,b");
    let ranks = cluster.pmix_ranks();
    cluster.call(ranks[0], &commit(&[("k", "zero")]));
    assert_eq!(cluster.call(ranks[0], &fence(&[], true)), []);
    assert_eq!(cluster.call(ranks[2], &[fence(&[], true), get(1, "k")].concat()), []);
    let rest = [commit(&[("k", "one")]), fence(&[], true)].concat();
    assert_eq!(cluster.call(ranks[1], &rest[..30]), []);
    // This reply is still queued when the server is saved.
    cluster.servers[0].receive(ranks[0].client, &get(0, "k"));

    cluster.save_and_load();

    assert!(has(&cluster.read(ranks[0]), "k", "zero"));
    assert_eq!(cluster.call(ranks[1], &rest[30..]), [0, 0]);
    assert_eq!(statuses(&cluster.read(ranks[0])), [0]);
    let replies = cluster.read(ranks[2]);
    assert!(statuses(&replies) == [0, 0] && has(&replies, "k", "one"));
    assert!(has(&cluster.exchange(ranks[2], &get(0, "k")), "k", "zero"));
    cluster.fence_all(&ranks, false);
}

#[test]
fn pmi_goes_on_from_inside_a_message_and_a_barrier() {
    let mut cluster = Cluster::new("a:2,b:2");
    let ranks = [(0, 1), (1, 1), (2, 2), (3, 2)].map(|(rank, version)| cluster.init_pmi(rank, version));
    cluster.line(ranks[0], "cmd=put kvsname=job@1 key=k value=v\ncmd=barrier_in");
    cluster.message(ranks[2], "cmd=kvs-fence;thrid=5;");
    let fence = framed("cmd=kvs-fence;");
    assert_eq!(cluster.exchange(ranks[1], b"cmd=barr"), []);
    assert_eq!(cluster.exchange(ranks[3], &fence.as_bytes()[..3]), []);

    cluster.save_and_load();

    assert_eq!(cluster.exchange(ranks[3], &fence.as_bytes()[3..]), []);
    assert_eq!(cluster.line(ranks[1], "ier_in"), "cmd=barrier_out rc=0\n");
    assert_eq!(cluster.read(ranks[0]), b"cmd=barrier_out rc=0\n");
    assert_eq!(cluster.next_message(ranks[2]), "cmd=kvs-fence-response;thrid=5;rc=0;");
    assert!(cluster.message(ranks[2], "cmd=kvs-get;key=k;").ends_with("value=v;"));
}

#[test]
fn every_stored_server_is_saved_again_as_it_was() {
    let decode = |mut bytes: &[u8]| rmpv::decode::read_value(&mut bytes).unwrap();
    let records = samples::Sample::all().into_iter().flat_map(|sample| sample.records());
    let daemons = Vec::from_iter(records.filter(|(name, _)| name == "daemon"));
    assert!(!daemons.is_empty());
    for (_, daemon) in daemons {
        let mut stored = Vec::new();
        rmpv::encode::write_value(&mut stored, &decode(&daemon)["wire_up"]["server"]).unwrap();
        let again = rmp_serde::to_vec_named(&Server::restore(rmp_serde::from_slice(&stored).unwrap()).save())
            .unwrap();
        assert_eq!(decode(&again), decode(&stored));
    }
}
