//! Requests of one rank to its hub: whatever they are, the hub can be saved, and still welcomes another rank.

#![no_main]

use hub::protocol::{FIRST_TOOL, JobInfo, Request, VERSION};
use hub::{Hub, Output, frame};
use plan::{Rank, RankSet};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let job = JobInfo { id: "job".into(), size: 4, hosts: Vec::new(), restarts: 0, mode: None };
    let mut hub = Hub::new(job, "host".into(), &RankSet::all(2), FIRST_TOOL..FIRST_TOOL + 4);
    let hello = |rank| frame::start(&Request::Hello { version: VERSION, rank: Some(Rank(rank)) }, 0);
    let (first, second) = (hub.connect().unwrap(), hub.connect().unwrap());
    hub.receive(first, &hello(0));
    // The lengths are right, so that the heads are reached.
    for head in input.split(|&byte| byte == 0xc1) {
        hub.receive(first, &[&(head.len() as u32).to_le_bytes(), &[0; 4], head].concat());
    }
    let mut hub =
        Hub::restore(rmp_serde::from_slice(&rmp_serde::to_vec_named(&hub.save()).unwrap()).unwrap());
    hub.receive(second, &hello(1));
    assert!(std::iter::from_fn(|| hub.poll()).any(|it| matches!(it, Output::Send(to, _) if to == second)));
});
