//! Gets tagged messages from one daemon to others, in order, by the tree or by a direct link.
//!
//! Order survives the change of route because the sender's last frame by the tree is a `Switch`, and the
//! receiver does not read the direct link before it comes. A broken link is not dialled again. Both ends
//! go back to the tree and compare counts, so that a frame lost with it is noticed.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use wire::{Audience, Contact, DaemonId, Epoch, Frame, Kind, Lane, MAX_PAYLOAD, Message};

use crate::{Error, Tree};

/// The most direct links that a daemon takes part in. Further peers are reached by the tree.
const MAX_DIRECT_LINKS: usize = 256;

/// Names a message whose delivery will be confirmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

/// What the router needs done, or has to tell.
#[derive(Debug)]
pub enum Output {
    /// Put the frame on the link to this daemon.
    Transmit(DaemonId, Frame),
    /// Try to make a direct link, and call [`Router::link_up`] if that works.
    Dial(Contact),
    /// Start reading the direct link to this daemon, now or once it is up.
    Listen(DaemonId),
    /// A message from this daemon has arrived.
    Deliver(DaemonId, Message),
    /// A message has been delivered to all its audience.
    Completed(Ticket),
    /// Messages from this daemon went down with its direct link.
    Gap(DaemonId),
}

/// A direct link, wanted, working or broken.
#[derive(Debug, Default)]
struct Direct {
    up: bool,
    offered: bool,
    sent: u64,
    received: u64,
}

/// One daemon's part of the overlay.
#[derive(Debug)]
pub struct Router {
    contact: Contact,
    epoch: Epoch,
    size: u32,
    parent: Option<DaemonId>,
    branches: Vec<Range<u32>>,
    direct: BTreeMap<DaemonId, Direct>,
    receipts_due: BTreeMap<Ticket, usize>,
    tickets: u64,
    outputs: VecDeque<Output>,
}

impl Router {
    /// The router of the daemon that `contact` leads to.
    pub fn new(contact: Contact, epoch: Epoch, tree: Tree) -> Self {
        Self {
            epoch,
            size: tree.size(),
            parent: tree.parent(contact.daemon().0).map(DaemonId),
            branches: tree.branches(contact.daemon().0).collect(),
            contact,
            direct: BTreeMap::new(),
            receipts_due: BTreeMap::new(),
            tickets: 0,
            outputs: VecDeque::new(),
        }
    }

    /// Takes the `tree` that the present one has [grown](Tree::grown) into. A daemon that was alone gets its `contact`
    /// only now.
    pub fn grow(&mut self, contact: Contact, tree: &Tree) {
        (self.size, self.branches) = (tree.size(), tree.branches(self.me().0).collect());
        self.contact = contact;
    }

    /// Where this daemon can be dialled.
    pub fn contact(&self) -> &Contact {
        &self.contact
    }

    /// The daemon above this one.
    pub fn parent(&self) -> Option<DaemonId> {
        self.parent
    }

    /// The daemons just below this one.
    pub fn children(&self) -> impl Iterator<Item = DaemonId> {
        self.branches.iter().map(|branch| DaemonId(branch.start))
    }

    /// Whether the tree links this daemon to `peer`.
    pub fn is_neighbour(&self, peer: DaemonId) -> bool {
        self.parent == Some(peer) || self.children().any(|child| child == peer)
    }

    /// Whether a message for `peer` goes there in one hop.
    pub fn is_linked_to(&self, peer: DaemonId) -> bool {
        self.is_neighbour(peer) || self.direct.get(&peer).is_some_and(|direct| direct.up)
    }

    /// Sends a message, without waiting. The audience may include this daemon.
    pub fn send(&mut self, audience: Audience, message: Message) -> Result<(), Error> {
        check_size(&message)?;
        self.originate(Frame::new(self.epoch, self.me(), audience, message));
        Ok(())
    }

    /// Like [`Self::send`], and gives [`Output::Completed`] once every receiver has it.
    pub fn send_registered(&mut self, audience: Audience, message: Message) -> Result<Ticket, Error> {
        check_size(&message)?;
        Ok(self.register(audience, message))
    }

    /// Sends nothing to `peer`, and gives [`Output::Completed`] when it has answered.
    pub fn ping(&mut self, peer: DaemonId) -> Ticket {
        self.register(peer.into(), Message::default())
    }

    /// Tells a neighbour that this daemon lives.
    pub fn heartbeat(&mut self, neighbour: DaemonId) {
        self.outputs.push_back(Output::Transmit(neighbour, self.signal(Kind::Heartbeat, neighbour, 0)));
    }

    /// Asks for a direct link to `peer`. Messages go by the tree until it is up, or if it cannot be made.
    pub fn connect(&mut self, peer: DaemonId) {
        let known = self.direct.contains_key(&peer);
        if known || peer == self.me() || self.is_neighbour(peer) || self.direct.len() >= MAX_DIRECT_LINKS {
            return;
        }
        // Only the later daemon dials, so two that ask at once make one link.
        if peer > self.me() {
            self.invite(peer);
        } else {
            self.direct.insert(peer, Direct::default());
            self.spread(self.signal(Kind::Solicit, peer, 0), None);
        }
    }

    /// Takes a new direct link into use. Returns false if none was asked for, and it is to be closed.
    pub fn link_up(&mut self, peer: DaemonId) -> bool {
        let Some(direct) = self.direct.get_mut(&peer).filter(|direct| !direct.up && direct.sent == 0) else {
            return false;
        };
        direct.up = true;
        self.spread(self.signal(Kind::Switch, peer, 0), None);
        true
    }

    /// Goes back to the tree for a peer whose direct link has broken.
    pub fn link_down(&mut self, peer: DaemonId) {
        if let Some(direct) = self.direct.get_mut(&peer).filter(|direct| direct.up) {
            direct.up = false;
            let sent = direct.sent;
            self.spread(self.signal(Kind::Fallback, peer, sent), None);
        }
    }

    /// Takes a frame that came on the link to `link`. One whose sender is not behind that link is dropped, so only
    /// the daemons above this one can speak for the root, and none can do so to the root itself.
    pub fn handle(&mut self, link: DaemonId, frame: Frame) -> Result<(), Error> {
        if frame.epoch != self.epoch {
            return Ok(());
        }
        if frame.sender.0 >= self.size {
            return Err(Error::Protocol("a frame from outside the job"));
        }
        if !self.is_behind(frame.sender, link) {
            return Ok(());
        }
        if let Some(direct) = self.direct.get_mut(&link) {
            direct.received += 1;
        } else {
            self.spread(frame.clone(), Some(link));
        }
        if frame.audience.includes(self.me()) { self.receive(frame) } else { Ok(()) }
    }

    /// The next thing to do.
    pub fn poll(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    fn me(&self) -> DaemonId {
        self.contact.daemon()
    }

    /// Whether frames of `sender` come by the link to `link`.
    fn is_behind(&self, sender: DaemonId, link: DaemonId) -> bool {
        if self.parent == Some(link) {
            return !self.subtree().contains(&sender.0);
        }
        match self.branches.binary_search_by_key(&link.0, |branch| branch.start) {
            Ok(child) => self.branches[child].contains(&sender.0),
            Err(_) => sender == link && self.direct.contains_key(&link),
        }
    }

    /// This daemon and all below it.
    fn subtree(&self) -> Range<u32> {
        self.me().0..self.branches.last().map_or(self.me().0 + 1, |branch| branch.end)
    }

    fn signal(&self, kind: Kind, to: DaemonId, sequence: u64) -> Frame {
        Frame { kind, sequence, ..Frame::new(self.epoch, self.me(), to.into(), Message::default()) }
    }

    fn invite(&mut self, peer: DaemonId) {
        if !std::mem::replace(&mut self.direct.entry(peer).or_default().offered, true) {
            let mut frame = self.signal(Kind::Invite, peer, 0);
            frame.message.body = wire::encode(&self.contact);
            self.spread(frame, None);
        }
    }

    fn register(&mut self, audience: Audience, message: Message) -> Ticket {
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        let within = |listed: &[DaemonId]| listed.partition_point(|daemon| daemon.0 < self.size);
        let receivers = match &audience {
            Audience::Only(listed) => within(listed),
            Audience::AllBut(listed) => self.size as usize - within(listed),
        };
        // The sender's own receipt completes a message that has no receiver, too.
        self.receipts_due.insert(ticket, receivers + usize::from(!audience.includes(self.me())));
        let frame = Frame::new(self.epoch, self.me(), audience, message);
        self.originate(Frame { kind: Kind::Registered, sequence: ticket.0, ..frame });
        self.count_receipt(ticket);
        ticket
    }

    fn originate(&mut self, mut frame: Frame) {
        if frame.audience.includes(self.me()) {
            self.outputs.push_back(Output::Deliver(self.me(), frame.message.clone()));
        }
        for (&peer, direct) in &mut self.direct {
            if direct.up && frame.message.lane == Lane::Control && frame.audience.includes(peer) {
                direct.sent += 1;
                self.outputs
                    .push_back(Output::Transmit(peer, Frame { audience: peer.into(), ..frame.clone() }));
                match &mut frame.audience {
                    Audience::Only(listed) => listed.retain(|&daemon| daemon != peer),
                    Audience::AllBut(listed) => {
                        listed.insert(listed.partition_point(|&other| other < peer), peer)
                    }
                }
            }
        }
        self.spread(frame, None);
    }

    /// Passes a frame along the tree, to every side that has some of its audience but the one it came from.
    fn spread(&mut self, frame: Frame, from: Option<DaemonId>) {
        let mine = self.subtree();
        let within = |listed: &[DaemonId], run: &Range<u32>| {
            listed.partition_point(|it| it.0 < run.start)..listed.partition_point(|it| it.0 < run.end)
        };
        let (listed, is_only) = match &frame.audience {
            Audience::Only(listed) => (&listed[..], true),
            Audience::AllBut(listed) => (&listed[..], false),
        };
        let here = within(listed, &mine);
        // Most frames are reports on their way up, and no branch has to be looked at for those.
        let branches = if is_only && listed[here.clone()].iter().all(|&it| it == self.me()) {
            &[]
        } else {
            &self.branches[..]
        };
        let below =
            branches.iter().map(|branch| (DaemonId(branch.start), [&listed[within(listed, branch)], &[]]));
        let above = self.parent.map(|parent| (parent, [&listed[..here.start], &listed[here.end..]]));
        for (next, [some, more]) in below.chain(above).filter(|(next, _)| Some(*next) != from) {
            let audience = match [some, more].concat() {
                beyond if !is_only => Audience::AllBut(beyond),
                beyond if !beyond.is_empty() => Audience::Only(beyond),
                _ => continue,
            };
            self.outputs.push_back(Output::Transmit(
                next,
                Frame { audience, message: frame.message.clone(), ..frame },
            ));
        }
    }

    fn receive(&mut self, frame: Frame) -> Result<(), Error> {
        let peer = frame.sender;
        let may_link = !self.is_neighbour(peer)
            && (self.direct.contains_key(&peer) || self.direct.len() < MAX_DIRECT_LINKS);
        match frame.kind {
            Kind::Message => self.outputs.push_back(Output::Deliver(peer, frame.message)),
            Kind::Registered => {
                self.outputs.push_back(Output::Deliver(peer, frame.message));
                self.originate(self.signal(Kind::Receipt, peer, frame.sequence));
            }
            Kind::Receipt => self.count_receipt(Ticket(frame.sequence)),
            Kind::Solicit if may_link => self.invite(peer),
            Kind::Invite if may_link && peer < self.me() => {
                self.direct.entry(peer).or_default();
                self.outputs.push_back(Output::Dial(wire::decode(&frame.message.body)?));
            }
            Kind::Switch => self.outputs.push_back(Output::Listen(peer)),
            Kind::Fallback => {
                if self.direct.get(&peer).map_or(0, |direct| direct.received) != frame.sequence {
                    self.outputs.push_back(Output::Gap(peer));
                }
                self.link_down(peer);
            }
            Kind::Heartbeat | Kind::Solicit | Kind::Invite => {}
        }
        Ok(())
    }

    fn count_receipt(&mut self, ticket: Ticket) {
        let Some(due) = self.receipts_due.get_mut(&ticket) else { return };
        *due -= 1;
        if *due == 0 {
            self.receipts_due.remove(&ticket);
            self.outputs.push_back(Output::Completed(ticket));
        }
    }
}

fn check_size(message: &Message) -> Result<(), Error> {
    let size = message.body.len() + message.payload.len();
    if size > MAX_PAYLOAD { Err(Error::Oversized(size)) } else { Ok(()) }
}
