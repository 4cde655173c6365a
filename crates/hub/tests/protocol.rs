//! Pins what clients and hubs say to each other. A restored rank has the library of the release that saved it.

use std::collections::BTreeSet;

use plan::{Rank, RankSet};
use rankrun_hub::frame;
use rankrun_hub::protocol::*;
use serde::Serialize;

/// One line for each head, as version 1 of the protocol encodes it. Lines are only ever added.
const VERSION_1: &str = include_str!("protocol-v1.txt");

fn requests() -> Vec<Request> {
    let (rank, ranks) = (Rank(1), RankSet::all(2));
    let key = Key { owner: Some(rank), name: "k".into() };
    let heeded = Heeded { safe_points: Some(3), has_hooks: true, awaits_commit: false };
    vec![
        Request::Hello { version: 1, rank: Some(rank) },
        Request::Send { to: Some(rank), tag: 2 },
        Request::Taken(rank, 2),
        Request::Watch(rank),
        Request::Ask(2, Query::Put(key.clone())),
        Request::Ask(2, Query::Get { key, waits: true }),
        Request::Ask(2, Query::Forget(Query::Ping(rank).into())),
        Request::Fence { id: 2, ranks: ranks.clone(), collect: true },
        Request::Inquire(ranks),
        Request::Pong,
        Request::Engage,
        Request::Wish,
        Request::Heed(2, Ok(heeded)),
        Request::Heed(2, Err(Hindrance::Busy("b".into()))),
        Request::Heed(2, Err(Hindrance::Disabled)),
        Request::Heed(2, Err(Hindrance::Failed("f".into()))),
    ]
}

fn notices() -> Vec<Notice> {
    let (rank, ranks) = (Rank(1), RankSet::all(2));
    let hosts = vec![("h".into(), ranks.clone())];
    let facts = |mode| Facts { id: "j".into(), size: 2, hosts: hosts.clone(), restarts: 3, mode: Some(mode) };
    let ending = |fate| Ending { ranks: ranks.clone(), host: "h".into(), fate, how: "w".into() };
    let welcome = Welcome {
        rank,
        facts: facts(Mode::App),
        is_principal: true,
        losses: vec![ending(Fate::Failed)],
        cue: Some((2, Cue::Count)),
        restored_from: Some("d".into()),
        takes_messages: false,
    };
    vec![
        Notice::Welcome(Ok(welcome.into())),
        Notice::Welcome(Err("e".into())),
        Notice::Message { from: rank, tag: 2 },
        Notice::Credit(rank, 2),
        Notice::Ended(ending(Fate::Finished)),
        Notice::Reply(2, Ok(())),
        Notice::Reply(2, Err(Refusal::NotFound)),
        Notice::Reply(2, Err(Refusal::Ended(rank, ending(Fate::HostLost)))),
        Notice::Reply(2, Err(Refusal::Invalid("i".into()))),
        Notice::Ping,
        Notice::Cue(2, Cue::Gather(3)),
        Notice::Cue(2, Cue::Prepare(Some("d".into()))),
        Notice::Cue(2, Cue::Stow),
        Notice::Cue(2, Cue::Resume(Sequel::Continue)),
        Notice::Cue(2, Cue::Resume(Sequel::Stop)),
        Notice::Cue(2, Cue::Resume(Sequel::Restart(vec![("A".into(), "B".into())]))),
        Notice::Restored(facts(Mode::Image)),
    ]
}

fn line(head: &impl Serialize) -> String {
    rmpv::decode::read_value(&mut &frame::start(head, 0)[8..]).unwrap().to_string()
}

#[test]
fn every_request_and_notice_of_version_1_is_encoded_as_it_was() {
    let today = BTreeSet::from_iter(requests().iter().map(line).chain(notices().iter().map(line)));
    assert_eq!(Vec::from_iter(VERSION_1.lines().filter(|old| !today.contains(*old))), [""; 0]);
}

#[test]
fn a_frame_is_two_lengths_a_head_and_a_payload() {
    assert_eq!(frame::whole(&Request::Pong, &[b"ab"]), b"\x05\0\0\0\x02\0\0\0\xa4Pongab");
}
