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
    let reply = HookReply { safe_points: Some(3), has_hooks: true, awaits_commit: false };
    vec![
        Request::Hello { version: 1, rank: Some(rank) },
        Request::Send { to: Some(rank), tag: 2 },
        Request::Taken(rank, 2),
        Request::Watch(rank),
        Request::Ask(2, Query::Put(key.clone())),
        Request::Ask(2, Query::Get { key, waits: true }),
        Request::Ask(2, Query::Forget(Query::Ping(rank).into())),
        Request::Fence { id: 2, ranks: ranks.clone(), collect: true },
        Request::CheckFence(ranks),
        Request::Pong,
        Request::HooksChanged,
        Request::Checkpoint,
        Request::HookReply(2, Ok(reply)),
        Request::HookReply(2, Err(HookFailure::Busy("b".into()))),
        Request::HookReply(2, Err(HookFailure::Disabled)),
        Request::HookReply(2, Err(HookFailure::Failed("f".into()))),
    ]
}

fn notices() -> Vec<Notice> {
    let (rank, ranks) = (Rank(1), RankSet::all(2));
    let hosts = vec![("h".into(), ranks.clone())];
    let job = |mode| JobInfo { id: "j".into(), size: 2, hosts: hosts.clone(), restarts: 3, mode: Some(mode) };
    let ending = |kind| Ending { ranks: ranks.clone(), host: "h".into(), kind, how: "w".into() };
    let welcome = Welcome {
        hears_progress: false,
        rank,
        job: job(Mode::App),
        is_primary: true,
        losses: vec![ending(EndingKind::Failed)],
        hook_request: Some((2, HookRequest::Count)),
        restored_from: Some("d".into()),
        takes_messages: false,
    };
    vec![
        Notice::Welcome(Ok(welcome.into())),
        Notice::Welcome(Err("e".into())),
        Notice::Message { from: rank, tag: 2 },
        Notice::Credit(rank, 2),
        Notice::Ended(ending(EndingKind::Finished)),
        Notice::Reply(2, Ok(())),
        Notice::Reply(2, Err(Refusal::NotFound)),
        Notice::Reply(2, Err(Refusal::Ended(rank, ending(EndingKind::HostLost)))),
        Notice::Reply(2, Err(Refusal::Invalid("i".into()))),
        Notice::Ping,
        Notice::Hook(2, HookRequest::Gather(3)),
        Notice::Hook(2, HookRequest::Prepare(Some("d".into()))),
        Notice::Hook(2, HookRequest::SaveMessages),
        Notice::Hook(2, HookRequest::Resume(Resumption::Continue)),
        Notice::Hook(2, HookRequest::Resume(Resumption::Stop)),
        Notice::Hook(2, HookRequest::Resume(Resumption::Restart(vec![("A".into(), "B".into())]))),
        Notice::Restored(job(Mode::Image)),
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
