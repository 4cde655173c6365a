//! MPI's tagged messages, and those of them that the layer holds because no receive had matched them at a snapshot.
//!
//! A held message is older than all that its sender has in the provider. So receives and peeks look here first.

use std::collections::BTreeMap;

use super::super::abi::{self, Context, Entry, Errno, ErrorEntry};
use super::super::buffer::Buffer;
use super::super::network::Pattern;
use super::super::packet::Stub;
use super::operations::{Posted, Receive, Work};
use super::transfers::Then;
use super::{Endpoint, MAX_HELD, Send};

/// The flags of a send that the provider gets as they are.
const SEND_FLAGS: u64 = abi::INJECT | abi::INJECT_COMPLETE | abi::TRANSMIT_COMPLETE | abi::DELIVERY_COMPLETE;
/// The most messages that are taken in from one peer at a go. A peer that has resumed first may send without end, and the
/// layer's thread has to get back to the keeper's commands.
const MAX_TAKEN: usize = 256;

/// How many bits the provider's tags have. The layer keeps the highest for bodies, and the next for stubs.
#[derive(Clone, Copy)]
pub struct Tags(pub u32);

impl Tags {
    fn stub(self) -> u64 {
        1 << (self.0 - 2)
    }

    /// The bits that are MPI's.
    pub fn mask(self) -> u64 {
        self.stub() - 1
    }

    pub(super) fn of_body(self, number: u64) -> u64 {
        self.stub() << 1 | number & self.mask()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Content {
    /// MPI has claimed it, and the provider still has it, under this context.
    Claimed(Context),
    Arriving,
    Whole,
    Lost(Errno),
}

struct Held {
    /// `None` for one that is spoken for from the start.
    peer: Option<usize>,
    /// Its tag has the stub's bit until the true length is known.
    envelope: Entry,
    content: Content,
    bytes: Vec<u8>,
    /// The context with which MPI has claimed it.
    claim: Option<Context>,
    /// The receive that has matched it before it was whole.
    taker: Option<Receive>,
}

/// By their order of arrival.
#[derive(Default)]
pub struct HeldMessages {
    all: BTreeMap<u64, Held>,
    bytes: usize,
}

impl Endpoint {
    pub fn send_tagged(&mut self, send: Send, tag: u64, has_completion: bool) -> Result<(), Errno> {
        let Send { address, bytes, data, flags, notice } = send;
        let peer = self.peers.at(address)?;
        self.greet(peer);
        if tag > self.tags.mask() {
            return Err(abi::EINVAL);
        } else if !self.peers.all[peer].outbox.is_empty() {
            return Err(abi::EAGAIN);
        }
        let (to, port) = (self.peers.all[peer].address.ok_or(abi::EHOSTUNREACH)?, self.port()?);
        let then = Then::Report(notice, ErrorEntry::default());
        if bytes.len() > port.limits.message {
            let (sender, body) = (port.name, self.next_serial());
            let stub = Stub { sender, length: bytes.len() as u64, body }.encode();
            self.send_with_body(peer, (stub, Some(tag | self.tags.stub()), data), (body, bytes), then);
        } else if flags & abi::INJECT != 0 && bytes.len() > port.limits.inject {
            // MPI goes by the limit of the network that it started on.
            self.send_with_body(peer, (bytes.bytes().into(), Some(tag), data), (0, Buffer::EMPTY), then);
        } else if has_completion {
            self.start(Work::Send(notice), |port, it| {
                port.send(to, bytes, (Some(tag), data), flags & SEND_FLAGS, it)
            })?;
            self.sent += 1;
        } else {
            port.inject(to, bytes, Some(tag), data)?;
            self.sent += 1;
            self.completions.end(notice, 0);
        }
        Ok(())
    }

    pub fn receive_tagged(&mut self, receive: Receive, flags: u64) -> Result<(), Errno> {
        if flags & (abi::DISCARD | abi::MULTI_RECV) != 0 {
            Err(abi::ENOSYS)
        } else if flags & abi::PEEK != 0 {
            self.peek(receive, flags & abi::CLAIM != 0)
        } else if flags & abi::CLAIM != 0 {
            let claimed = self.held.all.iter().find(|(_, held)| held.claim == Some(receive.notice.context));
            self.take_held(*claimed.ok_or(abi::ENOMSG)?.0, receive)
        } else if let Some(number) = self.find_held(&receive)? {
            self.take_held(number, receive)
        } else {
            self.post(receive)
        }
    }

    /// `None` if the source is gone.
    fn pattern(&self, receive: &Receive) -> Result<Option<Pattern>, Errno> {
        let source =
            self.source(receive.address)?.map_or(Some(abi::ANY_ADDRESS), |peer| self.peers.all[peer].address);
        let (tag, ignore) =
            (receive.tag & self.tags.mask(), receive.ignore & self.tags.mask() | self.tags.stub());
        Ok(source.map(|source| Pattern { source, tag, ignore }))
    }

    #[inline]
    pub(super) fn post(&mut self, receive: Receive) -> Result<(), Errno> {
        let Some(pattern) = self.pattern(&receive)? else {
            self.park(receive);
            return Ok(());
        };
        let work = Work::Receive(Posted {
            receive,
            order: self.next_serial(),
            is_cancelled: false,
            is_parked: false,
        });
        self.start(work, |port, it| port.receive(receive.into, pattern, 0, it)).map(drop)
    }

    pub(super) fn park(&mut self, receive: Receive) {
        let order = self.next_serial();
        self.operations.add(Work::Receive(Posted { receive, order, is_cancelled: false, is_parked: true }));
    }

    pub(super) fn end_receive(&mut self, receive: Receive, mut result: ErrorEntry) {
        let is_stub = result.error == 0 && result.entry.tag & self.tags.stub() != 0;
        result.entry.tag &= self.tags.mask();
        let Some(stub) = is_stub.then(|| Stub::decode(receive.into.bytes())).flatten() else {
            return self.completions.report(receive.notice, result);
        };
        result.entry.length = stub.length as usize;
        if result.entry.length <= receive.into.len() {
            let (peer, into) = (
                self.peers.named(&stub.sender, self.port.as_ref()),
                receive.into.part(0, result.entry.length),
            );
            self.receive_body(peer, (stub.body, into), Vec::new(), Then::Report(receive.notice, result));
        } else {
            let number = self.hold(None, result.entry, Content::Arriving);
            self.held.all.entry(number).and_modify(|held| held.taker = Some(receive));
            self.fetch_body(number, stub);
        }
    }

    pub(super) fn cancel_tagged(&mut self, context: Context) -> bool {
        let found = self.operations.iter().find_map(|(operation, work)| match work {
            Work::Receive(posted) if posted.receive.notice.context == context => Some((operation, posted)),
            _ => None,
        });
        let Some((operation, posted)) = found else { return false };
        posted.is_cancelled = true;
        if posted.is_parked {
            self.completions.end(posted.receive.notice, abi::ECANCELED);
            self.operations.remove(operation);
        } else if let Some(port) = &self.port {
            port.cancel(operation);
        }
        true
    }

    fn peek(&mut self, receive: Receive, claims: bool) -> Result<(), Errno> {
        let mut number = self.find_held(&receive)?;
        if let (None, Some(pattern)) = (number, self.pattern(&receive)?) {
            match self.ask_provider(pattern, if claims { abi::CLAIM } else { 0 })? {
                Some((envelope, context)) if claims => {
                    number = Some(self.hold(None, envelope, Content::Claimed(context)))
                }
                Some((envelope, _)) if envelope.tag & self.tags.stub() == 0 => {
                    self.completions.received(receive.notice, envelope, envelope.length);
                    return Ok(());
                }
                // Only a stub's bytes tell the length, and it may not overtake what has come before it.
                Some(_) => self.hold_unexpected(),
                None => {}
            }
        }
        if let Some(number) = number {
            self.await_length(number)?;
        }
        match number.and_then(|number| self.held.all.get_mut(&number)) {
            Some(held) => {
                held.claim = claims.then_some(receive.notice.context);
                self.completions.received(receive.notice, held.envelope, held.envelope.length);
            }
            None => self.completions.end(receive.notice, abi::ENOMSG),
        }
        Ok(())
    }

    /// A stub is short, so it has come whole when a peek has found it. This does not wait for its sender.
    fn await_length(&mut self, number: u64) -> Result<(), Errno> {
        while self.held.all.get(&number).is_some_and(|held| held.envelope.tag & self.tags.stub() != 0) {
            self.fetch_claimed(number)
                .or_else(|error| if error == abi::EAGAIN { Ok(()) } else { Err(error) })?;
            self.progress();
        }
        Ok(())
    }

    /// Peeks, and waits for the answer, which needs no peer. Gives the context too, which lasts only after a claim.
    fn ask_provider(&mut self, pattern: Pattern, flags: u64) -> Result<Option<(Entry, Context)>, Errno> {
        let context = self.start(Work::Peek(None), |port, it| {
            port.receive(Buffer::EMPTY, pattern, abi::PEEK | flags, it)
        })?;
        let answer = loop {
            self.progress();
            if let Some(Work::Peek(Some(answer))) = self.operations.get(context) {
                break *answer;
            }
        };
        if flags & abi::CLAIM == 0 || answer.error != 0 {
            self.operations.remove(context);
        }
        match answer.error {
            0 => Ok(Some((answer.entry, context))),
            abi::ENOMSG => Ok(None),
            error => Err(error),
        }
    }

    fn find_held(&self, receive: &Receive) -> Result<Option<u64>, Errno> {
        if self.held.all.is_empty() {
            return Ok(None);
        }
        let (source, compared) = (self.source(receive.address)?, self.tags.mask() & !receive.ignore);
        let is_free = |held: &Held| held.claim.is_none() && held.taker.is_none();
        let matches = |held: &Held| {
            (source.is_none() || source == held.peer) && (held.envelope.tag ^ receive.tag) & compared == 0
        };
        Ok(self.held.all.iter().find(|(_, held)| is_free(held) && matches(held)).map(|(number, _)| *number))
    }

    fn take_held(&mut self, number: u64, receive: Receive) -> Result<(), Errno> {
        let held = self.held.all.get_mut(&number).ok_or(abi::ENOMSG)?;
        match held.content {
            Content::Claimed(context) => {
                let work = Work::Receive(Posted { receive, order: 0, is_cancelled: false, is_parked: false });
                let envelope = held.envelope;
                self.receive_claimed(context, envelope, receive.into, work)?;
                self.held.all.remove(&number);
            }
            _ => {
                (held.claim, held.taker) = (None, Some(receive));
                self.deliver_held(number);
            }
        }
        Ok(())
    }

    fn receive_claimed(
        &mut self,
        context: Context,
        envelope: Entry,
        into: Buffer,
        work: Work,
    ) -> Result<(), Errno> {
        let pattern = Pattern { source: abi::ANY_ADDRESS, tag: envelope.tag, ignore: 0 };
        self.port()?.receive(into, pattern, abi::CLAIM, context)?;
        *self.operations.get(context).ok_or(abi::EINVAL)? = work;
        Ok(())
    }

    fn deliver_held(&mut self, number: u64) {
        let Some(Held { taker: Some(receive), content, envelope, bytes, .. }) = self.held.all.get(&number)
        else {
            return;
        };
        match *content {
            Content::Whole => self.completions.received(receive.notice, *envelope, receive.into.fill(bytes)),
            Content::Lost(error) => self.completions.end(receive.notice, error),
            Content::Claimed(_) | Content::Arriving => return,
        }
        self.held.bytes -= bytes.len();
        self.held.all.remove(&number);
    }

    fn hold(&mut self, peer: Option<usize>, envelope: Entry, content: Content) -> u64 {
        let number = self.next_serial();
        self.held
            .all
            .insert(number, Held { peer, envelope, content, bytes: Vec::new(), claim: None, taker: None });
        number
    }

    /// Gives a held message its memory, which the provider is to fill.
    fn expect(&mut self, number: u64, mut bytes: Vec<u8>) -> Buffer {
        let Some(held) = self.held.all.get_mut(&number) else { return Buffer::EMPTY };
        let into = Buffer::of(&mut bytes);
        self.held.bytes = self.held.bytes + bytes.len() - held.bytes.len();
        (held.envelope.length, held.bytes, held.content) = (bytes.len(), bytes, Content::Arriving);
        into
    }

    /// Starts to take in the messages that wait in the provider for a receive.
    ///
    /// A peek does not tell the source, so each sender is asked for in turn. A receive for that sender and that very tag
    /// then gets the message that the peek has seen. A claim would not do: rxm 1.17 mishandles one of a message that
    /// has come in segments.
    pub(super) fn hold_unexpected(&mut self) {
        for peer in 0..self.peers.all.len() {
            let Some(source) = self.peers.all[peer].address.filter(|_| self.peers.all[peer].has_greeted)
            else {
                continue;
            };
            let any = Pattern { source, tag: 0, ignore: self.tags.mask() | self.tags.stub() };
            for _ in 0..MAX_TAKEN {
                let has_room = self.held.bytes < MAX_HELD;
                let Some(Ok(Some((envelope, _)))) = has_room.then(|| self.ask_provider(any, 0)) else {
                    break;
                };
                let number = self.hold(Some(peer), envelope, Content::Arriving);
                let (mut bytes, transfer) =
                    (vec![0; envelope.length], self.begin_transfer(1, Vec::new(), Then::Held(number)));
                let (into, exact) =
                    (Buffer::of(&mut bytes), Pattern { source, tag: envelope.tag, ignore: 0 });
                if self.start(Work::Incoming(transfer), |port, it| port.receive(into, exact, 0, it)).is_err()
                {
                    self.held.all.remove(&number);
                    return self.drop_transfer(transfer);
                }
                self.expect(number, bytes);
            }
        }
    }

    /// Starts to take in the messages that MPI has claimed and not yet received.
    pub(super) fn hold_claimed(&mut self) {
        let claimed = self.held.all.iter().filter(|(_, held)| matches!(held.content, Content::Claimed(_)));
        // What the provider cannot take now is tried again.
        Vec::from_iter(claimed.map(|(number, _)| *number))
            .into_iter()
            .for_each(|number| _ = self.fetch_claimed(number));
    }

    fn fetch_claimed(&mut self, number: u64) -> Result<(), Errno> {
        let Some(&Held { content: Content::Claimed(context), envelope, .. }) = self.held.all.get(&number)
        else {
            return Ok(());
        };
        let (mut bytes, transfer) =
            (vec![0; envelope.length], self.begin_transfer(1, Vec::new(), Then::Held(number)));
        self.receive_claimed(context, envelope, Buffer::of(&mut bytes), Work::Incoming(transfer))
            .inspect_err(|_| self.drop_transfer(transfer))?;
        self.expect(number, bytes);
        Ok(())
    }

    fn fetch_body(&mut self, number: u64, stub: Stub) {
        let (peer, into) = (
            self.peers.named(&stub.sender, self.port.as_ref()),
            self.expect(number, vec![0; stub.length as usize]),
        );
        self.receive_body(peer, (stub.body, into), Vec::new(), Then::Held(number));
    }

    pub(super) fn end_fetch(&mut self, number: u64, error: Errno) {
        let Some(held) = self.held.all.get_mut(&number) else { return };
        let is_stub = error == 0 && held.envelope.tag & self.tags.stub() != 0;
        held.envelope.tag &= self.tags.mask();
        if let Some(stub) = is_stub.then(|| Stub::decode(&held.bytes)).flatten() {
            return self.fetch_body(number, stub);
        }
        held.content = if error == 0 { Content::Whole } else { Content::Lost(error) };
        self.deliver_held(number);
    }
}
