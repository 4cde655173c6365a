//! Hubs on several hosts, driven with seeded orders of delivery, and saved and loaded on the way.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use plan::{Rank, RankSet};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rankrun_hub::protocol::*;
use rankrun_hub::*;

const HOSTS: u32 = 3;
const SIZE: u32 = 6;

/// Rank `r` is on host `r % HOSTS`.
struct Cluster {
    hubs: Vec<Hub>,
    clients: BTreeMap<u32, (ClientId, frame::Reader)>,
    /// By sender and receiver.
    links: BTreeMap<(u32, u32), VecDeque<(Mail, Bytes)>>,
    fences: BTreeMap<(RankSet, u64), Vec<Bytes>>,
    random: SmallRng,
}

fn hub(host: u32) -> Hub {
    let job = JobInfo { id: "job".into(), size: SIZE, hosts: Vec::new(), restarts: 0, mode: Some(Mode::App) };
    let ranks = (0..SIZE).filter(|rank| rank % HOSTS == host).map(Rank).collect();
    Hub::new(job, format!("host{host}"), &ranks, FIRST_TOOL..FIRST_TOOL + 8)
}

fn hosts_of(ranks: &RankSet) -> Vec<u32> {
    (0..HOSTS).filter(|&host| ranks.iter().any(|rank| rank.0 % HOSTS == host)).collect()
}

impl Cluster {
    fn new(seed: u64) -> Self {
        let (clients, links, fences) = Default::default();
        let mut cluster = Self {
            hubs: (0..HOSTS).map(hub).collect(),
            clients,
            links,
            fences,
            random: SmallRng::seed_from_u64(seed),
        };
        for rank in 0..SIZE {
            let client = cluster.hub_of(rank).connect().unwrap();
            cluster.clients.insert(rank, (client, frame::Reader::default()));
            cluster.request(rank, &Request::Hello { version: VERSION, rank: Some(Rank(rank)) }, b"");
            assert!(matches!(cluster.notices(rank)[..], [(Notice::Welcome(Ok(_)), _)]));
        }
        cluster
    }

    fn hub_of(&mut self, rank: u32) -> &mut Hub {
        &mut self.hubs[(rank % HOSTS) as usize]
    }

    /// The frame is cut in two, and its hub may be saved and loaded in between.
    fn request(&mut self, rank: u32, request: &Request, payload: &[u8]) {
        let (frame, client) = (frame::whole(request, &[payload]), self.clients[&rank].0);
        let (first, second) = frame.split_at(self.random.random_range(0..frame.len()));
        let is_saved = self.random.random_ratio(1, 8);
        let hub = self.hub_of(rank);
        hub.receive(client, first);
        if is_saved {
            *hub =
                Hub::restore(rmp_serde::from_slice(&rmp_serde::to_vec_named(&hub.save()).unwrap()).unwrap());
        }
        hub.receive(client, second);
        self.drain();
    }

    fn drain(&mut self) {
        while let Some((host, output)) = (0..HOSTS).find_map(|host| Some((host, self.hub_of(host).poll()?))) {
            match output {
                Output::Send(id, bytes) => {
                    let mut clients = self.clients.iter_mut();
                    clients
                        .find(|(rank, client)| *rank % HOSTS == host && client.0 == id)
                        .unwrap()
                        .1
                        .1
                        .push(&bytes);
                }
                Output::Mail(addressees, mail, payload) => {
                    let ranks = match addressees {
                        Addressees::HubOf(rank) => [rank].into_iter().collect(),
                        Addressees::HubsOf(ranks) => ranks,
                        Addressees::All => RankSet::all(SIZE),
                    };
                    for to in hosts_of(&ranks).into_iter().filter(|&to| to != host) {
                        self.links.entry((host, to)).or_default().push_back((mail.clone(), payload.clone()));
                    }
                }
                Output::Fence(ranks, round, data) => {
                    let given = self.fences.entry((ranks.clone(), round)).or_default();
                    given.push(data);
                    for host in hosts_of(&ranks).into_iter().filter(|_| given.len() == hosts_of(&ranks).len())
                    {
                        self.hubs[host as usize].fence_done(&ranks, round, given);
                    }
                }
                other => panic!("{other:?}"),
            }
        }
    }

    /// Delivers up to so much mail, from links that the seed picks.
    fn deliver(&mut self, count: usize) {
        for _ in 0..count {
            self.links.retain(|_, link| !link.is_empty());
            let pick = self.random.random_range(0..self.links.len().max(1));
            let Some((&(_, to), link)) = self.links.iter_mut().nth(pick) else { return };
            let (mail, payload) = link.pop_front().unwrap();
            self.hub_of(to).receive_mail(mail, payload);
            self.drain();
        }
    }

    fn notices(&mut self, rank: u32) -> Vec<(Notice, Bytes)> {
        std::iter::from_fn(|| self.clients.get_mut(&rank).unwrap().1.next_frame().unwrap()).collect()
    }

    fn reply(&mut self, rank: u32) -> Result<Bytes, Refusal> {
        self.deliver(usize::MAX);
        match &self.notices(rank)[..] {
            [(Notice::Reply(_, outcome), payload)] => outcome.clone().map(|()| payload.clone()),
            other => panic!("{other:?}"),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Default::default() })]

    #[test]
    fn messages_arrive_once_and_in_order_and_before_their_senders_end(
        seed: u64,
        sends in prop::collection::vec((0..SIZE, prop::option::of(0..SIZE), 0..3usize), 0..60),
    ) {
        let mut cluster = Cluster::new(seed);
        for (tag, &(from, to, deliveries)) in (0..).zip(&sends) {
            cluster.request(from, &Request::Send { to: to.map(Rank), tag }, &vec![tag as u8; tag as usize * 100]);
            cluster.deliver(deliveries);
        }
        let ranks = [Rank(0)].into_iter().collect();
        cluster.hub_of(0).lose(Ending { ranks, host: "host0".into(), kind: EndingKind::Failed, how: "died".into() });
        cluster.drain();
        cluster.deliver(usize::MAX);
        for rank in 1..SIZE {
            let notices = cluster.notices(rank);
            for sender in 0..SIZE {
                let sent = (0..).zip(&sends).filter(|(_, (from, to, _))| *from == sender && to.map_or(rank != sender, |to| to == rank));
                let got = notices.iter().take_while(|(notice, _)| sender != 0 || !matches!(notice, Notice::Ended(_))).filter_map(|it| match it {
                    (Notice::Message { from, tag }, data) if from.0 == sender && data.len() == *tag as usize * 100 => Some(*tag),
                    _ => None,
                });
                prop_assert_eq!(Vec::from_iter(got), Vec::from_iter(sent.map(|(tag, _)| tag)));
            }
        }
    }

    #[test]
    fn a_get_is_never_older_than_the_last_fence_with_its_owner(
        seed: u64,
        rounds in prop::collection::vec((prop::collection::vec((0..SIZE, 0..2u8), 0..4), prop::collection::btree_set(0..SIZE, 1..=6), any::<bool>()), 1..12),
    ) {
        let (mut cluster, mut latest) = (Cluster::new(seed), BTreeMap::new());
        let key = |rank, name: u8| Key { owner: Some(Rank(rank)), name: name.to_string() };
        for (round, (puts, members, collect)) in (0u8..).zip(rounds) {
            for (rank, name) in puts {
                cluster.request(rank, &Request::Ask(0, Query::Put(key(rank, name))), &[round]);
                prop_assert!(cluster.reply(rank).is_ok());
                latest.insert((rank, name), Bytes::from(vec![round]));
            }
            let ranks: RankSet = members.iter().copied().map(Rank).collect();
            members.iter().for_each(|&rank| cluster.request(rank, &Request::Fence { id: 0, ranks: ranks.clone(), collect }, b""));
            members.iter().for_each(|&rank| assert!(cluster.reply(rank).is_ok()));
            for (&reader, &owner, name) in members.iter().flat_map(|a| members.iter().flat_map(move |b| [(a, b, 0), (a, b, 1)])) {
                cluster.request(reader, &Request::Ask(0, Query::Get { key: key(owner, name), waits: false }), b"");
                prop_assert_eq!(cluster.reply(reader), latest.get(&(owner, name)).cloned().ok_or(Refusal::NotFound));
            }
        }
    }

    #[test]
    fn a_damaged_request_costs_at_most_its_connection(place: prop::sample::Index, damage in 1..=255u8, which in 0..4usize) {
        let key = Key { owner: Some(Rank(0)), name: "k".into() };
        let requests = [
            Request::Send { to: Some(Rank(3)), tag: 1 },
            Request::Fence { id: 1, ranks: RankSet::all(SIZE), collect: true },
            Request::Ask(1, Query::Get { key, waits: true }),
            Request::Taken(Rank(3), 5),
        ];
        let (mut hub, mut frame) = (hub(0), frame::whole(&requests[which], &[b"payload"]));
        *place.get_mut(&mut frame) ^= damage;
        let hello = |rank| frame::start(&Request::Hello { version: VERSION, rank: Some(Rank(rank)) }, 0);
        let (first, second) = (hub.connect().unwrap(), hub.connect().unwrap());
        hub.receive(first, &[hello(0), frame].concat());
        hub.receive(second, &hello(3));
        let outputs = Vec::from_iter(std::iter::from_fn(|| hub.poll()));
        prop_assert!(outputs.iter().any(|output| matches!(output, Output::Send(to, _) if *to == second)));
        prop_assert!(!outputs.iter().any(|output| matches!(output, Output::Close(to) if *to == second)));
    }
}

#[test]
fn a_rank_that_attaches_in_the_middle_of_a_snapshot_is_told_where_to_stop() {
    let mut hub = hub(0);
    hub.request_hooks(HookRequest::Count, true);
    assert!(matches!(
        hub.poll(),
        Some(Output::HookSummary(HookSummary { has_participants: true, safe_points: 0, .. }))
    ));
    hub.request_hooks(HookRequest::Gather(1), true);
    assert!(hub.poll().is_none());

    let (client, mut reader) = (hub.connect().unwrap(), frame::Reader::default());
    hub.receive(client, &frame::start(&Request::Hello { version: VERSION, rank: Some(Rank(3)) }, 0));
    let Some(Output::Send(_, bytes)) = hub.poll() else { panic!("no welcome") };
    reader.push(&bytes);
    let Ok(Some((Notice::Welcome(Ok(welcome)), _))) = reader.next_frame() else { panic!("no welcome") };
    let (serial, request) = welcome.hook_request.unwrap();
    assert_eq!(request, HookRequest::Gather(1));

    hub.receive(client, &frame::start(&Request::HookReply(serial, Ok(HookReply::default())), 0));
    hub.time_out_hooks();
    assert!(
        matches!(hub.poll(), Some(Output::HookSummary(HookSummary { missing, .. })) if missing.to_string() == "0")
    );
}

#[test]
fn every_stored_hub_is_saved_again_as_it_was() {
    let decode = |mut bytes: &[u8]| rmpv::decode::read_value(&mut bytes).unwrap();
    let records = samples::Sample::all().into_iter().flat_map(|sample| sample.records());
    let daemons = Vec::from_iter(records.filter(|(name, _)| name == "daemon"));
    assert!(!daemons.is_empty());
    for (_, daemon) in daemons {
        let mut stored = Vec::new();
        rmpv::encode::write_value(&mut stored, &decode(&daemon)["library"]["hub"]).unwrap();
        let again =
            rmp_serde::to_vec_named(&Hub::restore(rmp_serde::from_slice(&stored).unwrap()).save()).unwrap();
        assert_eq!(decode(&again), decode(&stored));
    }
}
