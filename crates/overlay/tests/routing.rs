//! Routers joined by modelled links, each of which keeps its order while they interleave at random.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rand::prelude::*;
use rankrun_overlay::{Output, Router, Ticket, Tree};
use wire::{Audience, Contact, DaemonId, Epoch, Frame, Message, Tag};

type Pair = (DaemonId, DaemonId);

#[derive(Default)]
struct Network {
    routers: Vec<Router>,
    in_flight: BTreeMap<Pair, VecDeque<Frame>>,
    /// Ends of direct links that are about to come up.
    connecting: Vec<Pair>,
    up: BTreeSet<Pair>,
    listening: BTreeSet<Pair>,
    delivered: BTreeMap<Pair, Vec<u32>>,
    completed: Vec<(DaemonId, Ticket)>,
    gaps: Vec<Pair>,
    hops: usize,
}

impl Network {
    fn new(size: u32, fanout: u32) -> Self {
        let router = |id| Router::new(Contact::new(DaemonId(id), []), Epoch(1), Tree::new(size, fanout));
        Self { routers: (0..size).map(router).collect(), ..Self::default() }
    }

    fn with<T>(&mut self, me: DaemonId, act: impl FnOnce(&mut Router) -> T) -> T {
        let result = act(&mut self.routers[me.0 as usize]);
        while let Some(output) = self.routers[me.0 as usize].poll() {
            match output {
                Output::Transmit(to, frame) => self.in_flight.entry((me, to)).or_default().push_back(frame),
                Output::Dial(contact) => {
                    self.connecting.extend([(me, contact.daemon()), (contact.daemon(), me)])
                }
                Output::Listen(peer) => drop(self.listening.insert((peer, me))),
                Output::Deliver(_, message) if message.tag == Tag::NONE => {}
                Output::Deliver(from, message) => {
                    self.delivered.entry((from, me)).or_default().push(wire::decode(&message.body).unwrap());
                }
                Output::Completed(ticket) => self.completed.push((me, ticket)),
                Output::Gap(from) => self.gaps.push((from, me)),
            }
        }
        result
    }

    /// Delivers one frame or brings up one end of a link. False when there is nothing to do.
    fn step(&mut self, random: &mut SmallRng) -> bool {
        let readable = |&(from, to): &Pair| {
            self.routers[to.0 as usize].is_neighbour(from)
                || self.listening.contains(&(from, to)) && self.up.contains(&(to, from))
        };
        let link = self
            .in_flight
            .iter()
            .filter(|(link, frames)| !frames.is_empty() && readable(link))
            .choose(random);
        let link = link.map(|(link, _)| *link);
        if !self.connecting.is_empty() && (link.is_none() || random.random_ratio(1, 8)) {
            let (me, peer) = self.connecting.swap_remove(random.random_range(..self.connecting.len()));
            assert!(self.up.insert((me, peer)), "two links between one pair");
            assert!(self.with(me, |router| router.link_up(peer)));
        } else if let Some((from, to)) = link {
            let frame = self.in_flight.get_mut(&(from, to)).unwrap().pop_front().unwrap();
            self.hops += 1;
            self.with(to, |router| router.handle(from, frame)).unwrap();
        } else {
            return false;
        }
        true
    }

    fn settle(&mut self) {
        let random = &mut SmallRng::seed_from_u64(0);
        while self.step(random) {}
    }

    fn send(&mut self, from: DaemonId, to: DaemonId, number: u32) {
        self.with(from, |router| router.send(to.into(), Message::new(Tag(99), &number))).unwrap();
    }
}

#[test]
fn messages_arrive_once_and_in_order_while_direct_links_come_up() {
    for size in 1..=40 {
        let random = &mut SmallRng::seed_from_u64(size.into());
        let mut network = Network::new(size, random.random_range(1..5));
        let (mut expected, mut tickets) = (BTreeMap::<Pair, Vec<u32>>::new(), Vec::new());
        // A few daemons, far apart, so that the same pairs talk again and again.
        let talkers = (0..size).map(DaemonId).choose_multiple(random, 5);
        for number in 0..200 {
            let (from, peer) = (*talkers.choose(random).unwrap(), *talkers.choose(random).unwrap());
            let audience = match random.random_range(0..6) {
                0 => Audience::ALL,
                1 => Audience::AllBut(vec![peer]),
                2 => (0..size).map(DaemonId).filter(|_| random.random()).collect(),
                _ => peer.into(),
            };
            for to in (0..size).map(DaemonId).filter(|&to| audience.includes(to)) {
                expected.entry((from, to)).or_default().push(number);
            }
            if random.random_ratio(1, 6) {
                network.with(from, |router| router.connect(peer));
            }
            let message = Message::new(Tag(99), &number);
            tickets.push((
                from,
                network.with(from, |router| router.send_registered(audience, message)).unwrap(),
            ));
            for _ in 0..random.random_range(0..size * 2) {
                network.step(random);
            }
        }
        network.settle();
        assert_eq!(network.delivered, expected, "{size} daemons");
        tickets.sort();
        network.completed.sort();
        assert_eq!(network.completed, tickets);
    }
}

const A: DaemonId = DaemonId(2);
const B: DaemonId = DaemonId(6);

fn linked() -> Network {
    let mut network = Network::new(7, 2);
    network.with(A, |router| router.connect(B));
    network.with(B, |router| router.connect(A));
    network.settle();
    network
}

#[test]
fn a_ping_completes_when_answered_and_takes_the_direct_link() {
    for (mut network, hops) in [(Network::new(7, 2), 8), (linked(), 2)] {
        network.hops = 0;
        let ticket = network.with(A, |router| router.ping(B));
        assert_eq!(network.completed, []);
        network.settle();
        assert_eq!((network.completed, network.hops), (vec![(A, ticket)], hops));
    }
}

#[test]
fn a_broken_direct_link_gives_way_to_the_tree_and_a_loss_is_noticed() {
    for lose in [false, true] {
        let mut network = linked();
        network.send(A, B, 1);
        if lose {
            network.in_flight.clear();
        }
        network.settle();
        network.with(B, |router| router.link_down(A));
        network.settle();
        network.up.clear();
        network.send(A, B, 2);
        network.settle();
        assert_eq!(network.gaps, if lose { vec![(A, B)] } else { vec![] });
        assert_eq!(network.delivered[&(A, B)], if lose { vec![2] } else { vec![1, 2] });
    }
}

#[test]
fn frames_of_another_attempt_are_dropped_and_oversized_ones_refused() {
    let mut network = Network::new(2, 2);
    let stale = Frame::new(Epoch(0), DaemonId(1), Audience::ALL, Message::new(Tag(99), &1));
    network.with(DaemonId::ROOT, |router| router.handle(DaemonId(1), stale)).unwrap();
    assert!(network.delivered.is_empty());
    let huge = Message::default().carrying(vec![0; wire::MAX_PAYLOAD + 1].into());
    assert!(network.with(DaemonId::ROOT, |router| router.send(Audience::ALL, huge)).is_err());
}

#[test]
fn a_frame_is_taken_only_from_the_link_that_its_sender_is_behind() {
    // 0 has the children 1 and 4, and these have 2, 3 and 5, 6. A and B, which are 2 and 6, have a direct link.
    let behind: [(u32, u32, &[u32]); 6] = [
        (0, 1, &[1, 2, 3]),
        (0, 4, &[4, 5, 6]),
        (1, 2, &[2]),
        (1, 0, &[0, 4, 5, 6]),
        (2, 6, &[6]),
        (0, 6, &[]),
    ];
    for (me, link, senders) in behind {
        for sender in 0..7 {
            let mut network = linked();
            let order = Frame::new(Epoch(1), DaemonId(sender), Audience::ALL, Message::new(Tag::ORDER, &1));
            network.with(DaemonId(me), |router| router.handle(DaemonId(link), order)).unwrap();
            network.settle();
            assert_eq!(
                !network.delivered.is_empty(),
                senders.contains(&sender),
                "{sender} by {link} to {me}"
            );
        }
    }
}
