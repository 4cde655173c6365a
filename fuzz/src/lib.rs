//! What must hold for any input, where several targets check the same.

// The PMI server's own tests have an in-memory cluster and a PMIx client.
#[path = "../../crates/pmi/tests/pmi/cluster.rs"]
pub mod cluster;
#[path = "../../crates/pmi/tests/pmi/pmix_client.rs"]
pub mod pmix_client;

use std::collections::BTreeSet;

use cluster::{Cluster, Connection};
use plan::HostList;
use pmix_client::{commit, fence, get, has};

/// Names are harmless to ssh and survive folding, and errors are short, printable and helpful.
pub fn check_hosts(outcome: Result<HostList, plan::Error>) {
    match outcome {
        Ok(list) => {
            for word in list.hosts().iter().flat_map(|host| host.user.iter().chain([&host.name])) {
                assert!(!word.is_empty() && !word.starts_with('-'), "{word}");
                assert!(word.chars().all(|c| c.is_ascii_alphanumeric() || "-._:".contains(c)), "{word}");
            }
            // A few bytes can name a million hosts, and folding those would take all the fuzzer's time.
            if list.hosts().len() > 1000 {
                return;
            }
            let folded = plan::compress_hosts(names(&list));
            let again = HostList::parse(&folded).unwrap_or_else(|error| panic!("{folded}: {error}"));
            assert_eq!(names(&again), names(&list), "{folded}");
        }
        Err(error) => {
            let text = error.to_string();
            assert!(text.len() < 1024 && !text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
            assert!(text.lines().nth(1).is_some_and(|line| line.starts_with("  help: ")), "{text}");
        }
    }
}

fn names(list: &HostList) -> BTreeSet<&str> {
    list.hosts().iter().map(|host| host.name.as_str()).collect()
}

/// Whatever its clients said, the server can be saved, and still serves `rank`, which took no part.
pub fn check_bystander(cluster: &mut Cluster, bystander: Connection, rank: u32) {
    cluster.save_and_load();
    assert_eq!(cluster.call(bystander, &[commit(&[("mine", "1")]), fence(&[rank], true)].concat()), [0, 0]);
    assert!(has(&cluster.exchange(bystander, &get(rank, "mine")), "mine", "1"));
}

/// Cuts `input` into pieces that each follow a byte of choices and a byte of length.
pub fn pieces(mut input: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let (&[choices, length], rest) = input.split_first_chunk()?;
        let piece;
        (piece, input) = rest.split_at(rest.len().min(length.into()));
        Some((choices, piece))
    })
}
