//! Fences among many daemons, with their messages delivered in seeded random order.

use bytes::Bytes;
use plan::RankSet;
use rand::prelude::*;
use rankrun_overlay::{FenceAlgorithm, FenceId, FenceOutput, Fences};
use wire::{Audience, DaemonId, Message};

struct Case {
    id: FenceId,
    members: Vec<DaemonId>,
    data: Vec<Bytes>,
}

/// Runs all `cases` at once, and checks every member's results. Returns how many messages that took.
fn run(hosts: u32, algorithm: FenceAlgorithm, cases: &[Case], random: &mut SmallRng) -> usize {
    let fanout = *[2, 5, 32].choose(random).unwrap();
    let mut daemons: Vec<_> = (0..hosts).map(|host| Fences::new(DaemonId(host), algorithm, fanout)).collect();
    let cases_of = |host| cases.iter().filter(move |case| case.members.contains(&DaemonId(host)));
    let mut to_join: Vec<_> = (0..hosts).map(cases_of).collect();
    let mut results = vec![Vec::new(); hosts as usize];
    // An event without a message has its daemon join its next fence.
    let mut events: Vec<(DaemonId, Option<Message>)> =
        cases.iter().flat_map(|case| &case.members).map(|&member| (member, None)).collect();
    let (mut messages, mut linked) = (0, vec![Vec::new(); hosts as usize]);
    while !events.is_empty() {
        let (daemon, message) = events.swap_remove(random.random_range(..events.len()));
        let host = daemon.0 as usize;
        if let Some(message) = message {
            messages += 1;
            daemons[host].handle(message).unwrap();
        } else {
            let case = to_join[host].next().unwrap();
            let mine = case.members.iter().position(|&member| member == daemon).unwrap();
            let members = case.members.iter().copied().collect();
            linked[host].extend(daemons[host].partners(&members));
            daemons[host].contribute(case.id.clone(), members, case.data[mine].clone()).unwrap();
        }
        while let Some(output) = daemons[host].poll() {
            match output {
                FenceOutput::Connect(partner) => linked[host].push(partner),
                FenceOutput::Send(Audience::Only(to), message) => {
                    assert!(to.iter().all(|to| linked[host].contains(to)), "{host} has no link to {to:?}");
                    events.extend(to.into_iter().map(|to| (to, Some(message.clone()))));
                }
                FenceOutput::Send(..) => panic!("a fence sent to daemons that it did not list"),
                FenceOutput::Done(id, data) => {
                    let each = data
                        .iter()
                        .flat_map(|(members, piece)| members.iter().map(|member| (member, piece.clone())));
                    results[host].push((id, Vec::from_iter(each)))
                }
            }
        }
    }
    for (host, mut results) in (0..hosts).zip(results) {
        // Stable, so it keeps the order in which the rounds of one set finished.
        results.sort_by_key(|(id, _)| id.ranks.clone());
        let mut expected: Vec<_> = cases_of(host)
            .map(|case| {
                (case.id.clone(), Vec::from_iter(case.members.iter().copied().zip(case.data.clone())))
            })
            .collect();
        expected.sort();
        assert!(results == expected, "host {host} of {hosts}, {algorithm:?}, fanout {fanout}");
    }
    messages
}

fn case(members: Vec<u32>, round: u64, mut size: impl FnMut(u32) -> usize) -> Case {
    Case {
        id: FenceId { ranks: members.iter().map(|&member| plan::Rank(member)).collect::<RankSet>(), round },
        data: members.iter().map(|&member| vec![member as u8 ^ round as u8; size(member)].into()).collect(),
        members: members.into_iter().map(DaemonId).collect(),
    }
}

fn every_host_count(algorithm: FenceAlgorithm) {
    for hosts in 1..=100 {
        let random = &mut SmallRng::seed_from_u64(hosts.into());
        let mut cases = vec![
            case((0..hosts).collect(), 0, |_| random.random_range(0..40)),
            case((0..hosts).collect(), 1, |_| 0),
        ];
        let mut alike = case((0..hosts).collect(), 2, |_| 0);
        alike.data.fill_with(|| if random.random_ratio(1, 5) { "odd" } else { "usual" }.into());
        cases.push(alike);
        let some: Vec<_> = (1..hosts).filter(|_| random.random()).collect();
        cases.push(case(some, 0, |member| if member % 16 == 3 { 70_000 } else { 8 }));
        run(hosts, algorithm, &cases, random);
    }
}

#[test]
fn tree_gives_every_host_the_same_result() {
    every_host_count(FenceAlgorithm::Tree);
}

#[test]
fn ring_gives_every_host_the_same_result() {
    every_host_count(FenceAlgorithm::Ring);
}

#[test]
fn bruck_gives_every_host_the_same_result() {
    every_host_count(FenceAlgorithm::Bruck);
}

#[test]
fn auto_gives_every_host_the_same_result() {
    every_host_count(FenceAlgorithm::Auto);
}

#[test]
fn auto_chooses_by_host_count_and_by_the_largest_contribution() {
    let random = &mut SmallRng::seed_from_u64(0);
    let mut messages = |hosts, largest| {
        let cases = [case((0..hosts).collect(), 0, |member| if member == 1 { largest } else { 8 })];
        run(hosts, FenceAlgorithm::Auto, &cases, random)
    };
    assert_eq!(messages(2, 8), 2, "Bruck");
    assert_eq!(messages(4, 1 << 18), 2 * 3, "tree");
    assert_eq!(messages(16, 8), 2 * 15, "tree");
    assert_eq!(messages(16, 1 << 20), 2 * 15 + 16 * 15, "tree, then ring");
}

#[test]
fn contributions_too_large_for_one_message_travel_in_several() {
    let cases = [case((0..9).collect(), 0, |_| 400_000)];
    assert!(run(9, FenceAlgorithm::Tree, &cases, &mut SmallRng::seed_from_u64(0)) > 2 * 8);
}
