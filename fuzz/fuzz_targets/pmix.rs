//! PMIx: requests from three ranks on two hosts, and a connection that has yet to shake hands.

#![no_main]

use rankrun_fuzz::cluster::{Cluster, NAMESPACE};
use rankrun_fuzz::pmix_client::*;
use rankrun_fuzz::{check_bystander, pieces};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut cluster = Cluster::new("a:4,b");
    let ranks = cluster.pmix_ranks();
    let stranger = cluster.connect_pmix(0);
    for (choices, piece) in pieces(input) {
        let (&first, rest) = piece.split_first().unwrap_or((&0, &[]));
        let rank = u32::from(first % 6);
        // Valid framing around the piece takes it to the parser of each layer in turn.
        let bytes = match choices >> 2 & 15 {
            0 => {
                [&[u32::MAX, u32::MAX, piece.len() as u32, 0].map(u32::to_ne_bytes).concat(), piece].concat()
            }
            1 => handshake(NAMESPACE, rank % 3, "v3"),
            2..=5 => request(first, &[rest.to_vec()]),
            6 | 7 => commit_in(&[first % 4], &[("k", rest.to_vec())]),
            8 => get_with(rank, "k", &[info("pmix.timeout", rest)]),
            9 => get(rank, &String::from_utf8_lossy(rest)),
            10 => fence(&Vec::from_iter(rest.iter().map(|&rank| u32::from(rank % 6))), first % 2 == 0),
            11 => request(18, &[list(&[]), list(&[info("pmix.reg.cleanup", piece)])]),
            _ => piece.to_vec(),
        };
        cluster.exchange([ranks[0], ranks[1], ranks[4], stranger][usize::from(choices & 3)], &bytes);
    }
    cluster.read(ranks[3]);
    check_bystander(&mut cluster, ranks[3], 3);
});
