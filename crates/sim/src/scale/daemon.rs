//! A simulated daemon: the real router, fences and liveness, joined as the real daemon joins them.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;

use bytes::Bytes;
use overlay::{Change, FenceId, FenceOutput, Fences, Liveness, Output, Router, Timing, Tree};
use plan::RankSet;
use proto::request::{Reply, Request};
use proto::{Channel, Error, JobUpdate, Loss, Order, Report, Spec, Stream, Traffic};
use wire::{Audience, Contact, DaemonId, Decoder, Epoch, Frame, Message, Tag};

use super::model::Model;
use crate::job;

/// What a fence that collects nothing carries for a host: the same few bytes as for its neighbours.
const BARE_CONTRIBUTION: &[u8] = b"\x81\xa5clock\x14";

/// What happens to a daemon.
pub(super) enum Input {
    /// A link to this daemon is up.
    Linked(DaemonId),
    Closed(DaemonId),
    Frame(DaemonId, Vec<u8>),
    /// For the root, from the launcher.
    Order(Audience, Message),
    /// For the root: the launcher has closed its link.
    Stop,
    RanksRun,
    /// Its ranks are to join their next fence, or else to exit.
    RanksGoOn,
    Tick,
}

/// What it does about that.
pub(super) enum Deed {
    Transmit(DaemonId, Vec<u8>),
    Dial(DaemonId),
    LogIn(DaemonId),
    /// For the launcher, from this daemon.
    Report(DaemonId, Vec<u8>),
    Spawn,
    LeftFence(u64),
    /// It has heard that a host is lost, or that its ranks must end.
    Alerted,
    /// Its ranks are gone, for a fault or because they are done.
    Swept,
    /// It has lost its parent, and closes these links as it exits.
    Exit(Vec<DaemonId>),
}

#[derive(Default)]
struct Link {
    is_up: bool,
    is_read: bool,
    /// What has come before it is.
    unread: VecDeque<Vec<u8>>,
    was_heard: bool,
}

pub(super) struct Daemon {
    me: DaemonId,
    router: Router,
    fences: Fences,
    liveness: Liveness<DaemonId>,
    timing: Timing,
    links: BTreeMap<DaemonId, Link>,
    round: u64,
}

impl Daemon {
    pub fn new(me: DaemonId, spec: &Spec) -> Self {
        let (settings, timing) = (&spec.settings, Timing::new(spec.settings.host_timeout));
        let contact = Contact::new(me, [SocketAddr::from((job::address(me), 40_000))]);
        Self {
            router: Router::new(contact, Epoch::default(), Tree::new(spec.daemons(), settings.fanout)),
            fences: Fences::new(me, settings.fence, settings.fanout),
            liveness: Liveness::new(timing),
            links: BTreeMap::new(),
            round: 0,
            me,
            timing,
        }
    }

    pub fn links(&self) -> usize {
        self.links.len()
    }

    pub fn take(&mut self, input: Input, spec: &Spec, model: &Model) -> Vec<Deed> {
        let mut deeds = Vec::new();
        match input {
            Input::Linked(peer) => self.linked(peer, &mut deeds),
            Input::Closed(peer) => self.lose(peer, Loss::Link("its connection closed".into()), &mut deeds),
            Input::Frame(peer, bytes) => {
                self.links.entry(peer).or_default().unread.push_back(bytes);
                self.read(peer);
            }
            Input::Order(audience, message) => self.send(audience, message),
            Input::Stop => deeds.push(Deed::Exit(self.links.keys().copied().collect())),
            Input::RanksRun => {
                self.report(&Report::Started(
                    spec.ranks_of(self.me).iter().map(|rank| (rank, 4_000_000)).collect(),
                ));
                self.go_on(spec, model);
            }
            Input::RanksGoOn => self.go_on(spec, model),
            Input::Tick => self.tick(&mut deeds),
        }
        self.drain(spec, &mut deeds);
        deeds
    }

    /// The root's parent is the launcher, which goes by the root's own number here.
    fn linked(&mut self, peer: DaemonId, deeds: &mut Vec<Deed>) {
        let is_parent = self.router.parent().unwrap_or(DaemonId::ROOT) == peer;
        if self.router.is_neighbour(peer) {
            self.liveness.watch(peer, if is_parent { self.timing.lease } else { self.timing.silence_limit });
            self.links.entry(peer).or_default().is_read = true;
        }
        if peer != self.me && (self.router.is_neighbour(peer) || self.router.link_up(peer)) {
            self.links.entry(peer).or_default().is_up = true;
            self.read(peer);
        }
        if is_parent {
            deeds.extend(self.router.children().map(Deed::LogIn));
            self.report(&job::ready(self.me));
        }
    }

    fn read(&mut self, peer: DaemonId) {
        let Some(link) = self.links.get_mut(&peer).filter(|link| link.is_up && link.is_read) else { return };
        for bytes in std::mem::take(&mut link.unread) {
            let mut decoder = Decoder::default();
            decoder.buffer().extend_from_slice(&bytes);
            let frame: Frame = decoder.next_frame().ok().flatten().expect("a frame reads back");
            self.router.handle(peer, frame).expect("daemons keep to the protocol");
            link.was_heard = true;
        }
    }

    fn lose(&mut self, peer: DaemonId, loss: Loss, deeds: &mut Vec<Deed>) {
        self.links.remove(&peer);
        self.liveness.forget(peer);
        if self.router.parent() == Some(peer) {
            deeds.push(Deed::Exit(self.links.keys().copied().collect()));
        } else if self.router.is_neighbour(peer) {
            self.report(&Report::Lost(peer, loss));
        } else {
            self.router.link_down(peer);
        }
    }

    fn tick(&mut self, deeds: &mut Vec<Deed>) {
        let heard = |peer| self.links.get_mut(&peer).is_some_and(|link| std::mem::take(&mut link.was_heard));
        for (peer, change) in self.liveness.tick(heard) {
            if let Change::Lost(silence) = change {
                self.lose(peer, Loss::Silence(silence), deeds);
            }
        }
        Vec::from_iter(self.router.children().chain(self.router.parent()))
            .into_iter()
            .for_each(|it| self.router.heartbeat(it));
    }

    fn go_on(&mut self, spec: &Spec, model: &Model) {
        let (ranks, all) = (spec.ranks_of(self.me), RankSet::all(spec.job.placement.size()));
        if self.round < model.fences {
            let data = match model.collect {
                0 => Bytes::from_static(BARE_CONTRIBUTION),
                bytes => self.me.0.to_le_bytes().into_iter().cycle().take(bytes).collect(),
            };
            let members = spec.daemons_of(&all);
            self.fences
                .contribute(FenceId { ranks: all, round: self.round }, members, data)
                .expect("it is a member");
            self.round += 1;
        } else if model.crashes == 0 {
            let streams =
                ranks.iter().flat_map(|rank| [Stream(rank, Channel::Stdout), Stream(rank, Channel::Stderr)]);
            self.report(&Report::Closed(streams.collect()));
            self.report(&Report::Finished(ranks));
        }
    }

    fn drain(&mut self, spec: &Spec, deeds: &mut Vec<Deed>) {
        loop {
            match self.router.poll() {
                Some(Output::Transmit(peer, frame))
                    if self.links.get(&peer).is_some_and(|link| link.is_up) =>
                {
                    deeds.push(Deed::Transmit(peer, frame.to_vec()));
                }
                Some(Output::Transmit(..) | Output::Completed(_)) => {}
                Some(Output::Dial(contact)) => deeds.push(Deed::Dial(contact.daemon())),
                Some(Output::Listen(peer)) => {
                    self.links.entry(peer).or_default().is_read = true;
                    self.read(peer);
                }
                Some(Output::Deliver(from, message)) => match message.tag {
                    Tag::REPORT => deeds.push(Deed::Report(from, message.body.to_vec())),
                    Tag::ORDER => {
                        self.obey(wire::decode(&message.body).expect("an order reads back"), spec, deeds)
                    }
                    _ => self.fences.handle(message).expect("daemons keep to the protocol"),
                },
                Some(Output::Gap(_)) => {
                    self.report(&Report::Failed(Error::failed("lost messages", "a link broke", "")));
                }
                None => match self.fences.poll() {
                    Some(FenceOutput::Connect(partner)) => self.router.connect(partner),
                    Some(FenceOutput::Send(audience, message)) => self.send(audience, message),
                    Some(FenceOutput::Done(id, _)) => deeds.push(Deed::LeftFence(id.round)),
                    None => return,
                },
            }
        }
    }

    fn obey(&mut self, order: Order, spec: &Spec, deeds: &mut Vec<Deed>) {
        match order {
            Order::Go(_) if self.me == DaemonId::ROOT => {}
            Order::Go(_) => {
                let members = spec.daemons_of(&RankSet::all(spec.job.placement.size()));
                self.fences.partners(&members).into_iter().for_each(|partner| self.router.connect(partner));
                deeds.push(Deed::Spawn);
            }
            Order::Update(JobUpdate::Lost(_)) => deeds.push(Deed::Alerted),
            Order::Request(id, request) => {
                let reply = match *request {
                    Request::Census(_) => Reply::Census(()),
                    Request::FindProgress(find) => Reply::FindProgress(find.witness),
                    Request::Terminate(_) => {
                        deeds.push(Deed::Alerted);
                        Reply::Terminate(())
                    }
                    other => unreachable!("a job without snapshots needs no {}", other.name()),
                };
                self.report(&Report::Reply(id, Ok(reply.into()), Traffic::default()));
            }
            Order::Finish | Order::Kill => {
                self.report(&Report::Drained);
                deeds.push(Deed::Swept);
            }
            _ => {}
        }
    }

    fn report(&mut self, report: &Report) {
        self.send(DaemonId::ROOT.into(), Message::new(Tag::REPORT, report));
    }

    fn send(&mut self, audience: Audience, message: Message) {
        self.router.send(audience, message).expect("it is within the limit");
    }
}
