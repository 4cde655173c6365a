//! Every parser, given input that is cut anywhere, damaged, or noise.

use proptest::prelude::*;
use proptest::sample::Index;

use crate::cluster::{Cluster, Connection, NAMESPACE};
use crate::pmi::framed;
use crate::pmix_client::*;
use crate::seeded;

/// A valid conversation of rank 0 in each protocol, and how many of its bytes open the connection.
fn conversation(protocol: u32) -> (Vec<u8>, usize) {
    let (opening, rest) = match protocol {
        0 => {
            let nested = [vec![0, 39, 0, 24], size(1), info("inner", &text_value("x"))].concat();
            let requests = [
                commit_in(&[1, 2], &[("k", nested)]),
                get_with(0, "k", &[info("pmix.timeout", &[0, 6, 0, 9, 0, 0, 0, 5])]),
                request(15, &[list(&[[word(1), string("pmix.qry.psetnum"), size(0)].concat()])]),
                request(18, &[list(&[]), list(&[info("pmix.reg.cleanup", &text_value("/a"))])]),
                fence(&[0], true),
            ];
            (handshake(NAMESPACE, 0, "v3"), requests.concat())
        }
        1 => {
            let lines = "cmd=put kvsname=job@1 key=k value=v\ncmd=get kvsname=job@1 key=k\n\
                         mcmd=spawn\ntotspawns=1\nspawnssofar=1\nendcmd\ncmd=barrier_in\ncmd=abort exitcode=3\n";
            (b"cmd=init pmi_version=1\n".into(), lines.into())
        }
        _ => {
            let messages = ["cmd=kvs-put;key=k;value=;;;", "cmd=kvs-get;thrid=1;key=k;", "cmd=finalize;"];
            (b"cmd=init pmi_version=2\n".into(), messages.map(framed).concat().into())
        }
    };
    ([&opening[..], &rest].concat(), opening.len())
}

fn connect(protocol: u32) -> (Cluster, Connection) {
    let mut cluster = Cluster::new("a:2");
    let connection = if protocol == 0 { cluster.connect_pmix(0) } else { cluster.connect_pmi(0) };
    (cluster, connection)
}

/// Gives `input` to rank 0's connection, and checks that rank 1 is none the worse.
fn assert_harmless(protocol: u32, input: &[u8]) {
    let (mut cluster, connection) = connect(protocol);
    let bystander = cluster.pmix_ranks()[1];
    cluster.exchange(connection, input);
    cluster.save_and_load();
    assert_eq!(cluster.call(bystander, &[commit(&[("mine", "1")]), fence(&[1], true)].concat()), [0, 0]);
    assert!(has(&cluster.exchange(bystander, &get(1, "mine")), "mine", "1"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..seeded() })]

    #[test]
    fn neither_cuts_nor_saving_at_them_change_the_replies(protocol in 0..3u32, cuts: [Index; 3]) {
        let (input, _) = conversation(protocol);
        let (mut whole, connection) = connect(protocol);
        let expected = whole.exchange(connection, &input);
        prop_assert_eq!(whole.close_reason(), "none was closed");

        let mut cuts = cuts.map(|cut| cut.index(input.len()));
        cuts.sort_unstable();
        let (mut cluster, connection) = connect(protocol);
        let (mut replies, mut start) = (Vec::new(), 0);
        for end in cuts.into_iter().chain([input.len()]) {
            replies.extend(cluster.exchange(connection, &input[start..end]));
            cluster.save_and_load();
            start = end;
        }
        prop_assert_eq!((replies, cluster.log), (expected, whole.log));
    }

    #[test]
    fn a_damaged_conversation_harms_no_other_rank(protocol in 0..3u32, damage: [(Index, u8); 2]) {
        let (mut input, _) = conversation(protocol);
        for (index, byte) in damage {
            *index.get_mut(&mut input) = byte;
        }
        assert_harmless(protocol, &input);
    }

    #[test]
    fn noise_harms_no_other_rank(protocol in 0..3u32, opened: bool, noise: Vec<u8>) {
        let (input, opening) = conversation(protocol);
        assert_harmless(protocol, &[&input[..if opened { opening } else { 0 }], &noise].concat());
    }

    #[test]
    fn noise_in_a_well_framed_pmix_value_harms_no_other_rank(
        noise in prop::collection::vec(prop_oneof![Just(0), 0..48u8, any::<u8>()], 0..40),
    ) {
        assert_harmless(0, &[handshake(NAMESPACE, 0, "v3"), commit_in(&[1], &[("k", noise)])].concat());
    }

    #[test]
    fn noise_from_another_host_never_leaves_a_get_unanswered(damage: (Index, u8)) {
        let mut cluster = Cluster::new("a,b");
        let ranks = cluster.pmix_ranks();
        cluster.hold_fetches = true;
        cluster.call(ranks[1], &commit(&[("k", "v")]));
        cluster.call(ranks[0], &get(1, "k"));
        let mut data = cluster.servers[1].rank_data(plan::Rank(1)).unwrap().to_vec();
        *damage.0.get_mut(&mut data) = damage.1;
        cluster.servers[0].fetched(plan::Rank(1), Ok(data.into()));
        prop_assert_eq!(statuses(&cluster.read(ranks[0])).len(), 1);
    }
}
