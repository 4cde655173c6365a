//! The receiving half of the engine: matches each message with a receive, or keeps it until there is one.

use std::io;

use super::backlog::Arrival;
use super::frame::MAX_FAULT_BYTES;
use super::operation::{Operation, Role};
use super::{Class, Engine, Header, Landing, PeerId, Span, Status, Ticket};
use crate::reduction::Panicked;
use crate::transport::{Link, garbled};

/// Unless they are merely copied, payloads are taken in multiples of this, so that no element is ever split.
const WIDEST_ELEMENT: usize = 8;
/// How many steps one peer gets before the others have their turn.
const STEPS: usize = 8;

/// Where the bytes that come next from a peer go.
#[derive(Default)]
pub(super) enum Inflow {
    /// They are a header.
    #[default]
    Between,
    Receive(Ticket),
    Early(Arrival),
    Fault(Header, Vec<u8>),
    Discard(usize),
}

impl Operation {
    /// Takes on a message's header, and returns whether the message fits.
    fn accept(&mut self, id: PeerId, header: Header) -> bool {
        let fits = match header.class() {
            Some(Class::Tagged) => header.length() <= self.capacity(),
            _ => header.length() == self.capacity() && header.call == self.header.call,
        };
        (self.peer, self.header) = (id, header);
        fits
    }

    fn land(&mut self, bytes: &[u8]) -> Result<(), Panicked> {
        let place = &mut self.span.bytes_mut()[self.progress..][..bytes.len()];
        self.progress += bytes.len();
        match &self.role {
            Role::Receive(Landing::Combine(reducer, side)) => reducer.combine(place, bytes, *side)?,
            _ => place.copy_from_slice(bytes),
        }
        Ok(())
    }

    fn admits(&self, id: PeerId) -> bool {
        matches!(&self.role, Role::ReceiveAny(peers) if peers.binary_search(&id).is_ok())
    }
}

/// The next whole elements of a payload of which `left` bytes are to come.
#[inline]
fn elements(link: &mut Link, left: usize) -> io::Result<&[u8]> {
    let bytes = link.peek(left.min(WIDEST_ELEMENT))?;
    Ok(&bytes[..if bytes.len() >= left { left } else { bytes.len() / WIDEST_ELEMENT * WIDEST_ELEMENT }])
}

impl Engine {
    /// Starts a receive from one peer.
    #[inline]
    pub fn receive(&mut self, id: PeerId, header: Header, span: Span, landing: Landing) -> Ticket {
        let ticket = self.operations.insert(Operation::new(header, id, span, Role::Receive(landing)));
        if let Some((_, index)) = self.find_early(id, &header) {
            self.take_early(id, index, ticket);
        } else if self.peers[id as usize].loss.is_some() {
            self.operations.finish(ticket, Status::Lost);
        } else {
            self.peers[id as usize].receives.push_back(ticket);
            self.mark_busy(id);
        }
        ticket
    }

    /// Starts a receive from any of `peers`, which are sorted and not empty.
    pub fn receive_any(&mut self, peers: Box<[PeerId]>, header: Header, span: Span) -> Ticket {
        let oldest = peers.iter().filter_map(|&id| Some((self.find_early(id, &header)?, id))).min();
        let ticket = self.operations.insert(Operation::new(header, peers[0], span, Role::ReceiveAny(peers)));
        match oldest {
            Some(((_, index), id)) => self.take_early(id, index, ticket),
            None => self.wildcards.push(ticket),
        }
        self.fail_hopeless_wildcards();
        self.has_changed = true;
        ticket
    }

    /// The serial number and index of a peer's first matching arrival. One that is still coming in is the last.
    #[inline]
    fn find_early(&self, id: PeerId, header: &Header) -> Option<(u64, usize)> {
        let peer = &self.peers[id as usize];
        let partial = if let Inflow::Early(arrival) = &peer.inflow { Some(arrival) } else { None };
        let mut arrivals = peer.early.iter().chain(partial).enumerate();
        arrivals
            .find(|(_, arrival)| arrival.header.matches(header))
            .map(|(index, arrival)| (arrival.serial, index))
    }

    fn take_early(&mut self, id: PeerId, index: usize, ticket: Ticket) {
        let peer = &mut self.peers[id as usize];
        let arrival = peer.early.remove(index).unwrap_or_else(|| match std::mem::take(&mut peer.inflow) {
            Inflow::Early(arrival) => arrival,
            _ => unreachable!("`find_early` gave the index"),
        });
        self.backlog.dismiss(&arrival);
        let (operation, left) =
            (&mut self.operations[ticket], arrival.header.length() - arrival.payload.len());
        let status = match operation.accept(id, arrival.header).then(|| operation.land(&arrival.payload)) {
            None => Status::Misfit,
            Some(Err(Panicked)) => Status::Panicked,
            Some(Ok(())) if left == 0 => Status::Done,
            Some(Ok(())) => Status::Pending,
        };
        if left > 0 {
            peer.inflow =
                if status == Status::Pending { Inflow::Receive(ticket) } else { Inflow::Discard(left) };
            self.mark_busy(id);
        }
        self.operations.finish(ticket, status);
        self.has_changed = true;
    }

    /// Reads from a peer while something is expected of it, or with `greedily` regardless.
    #[inline]
    pub(super) fn pull(&mut self, id: PeerId, greedily: bool) -> bool {
        for step in 0..STEPS {
            let peer = &self.peers[id as usize];
            if peer.loss.is_some() || !(greedily || peer.is_expected()) {
                return step > 0;
            }
            let result = match peer.inflow {
                Inflow::Between => self.read_header(id),
                _ => self.read_payload(id),
            };
            match result {
                Ok(true) => {}
                Ok(false) => return step > 0,
                Err(error) => self.lose(id, error.to_string()),
            }
        }
        true
    }

    #[inline]
    fn read_header(&mut self, id: PeerId) -> io::Result<bool> {
        let peer = &mut self.peers[id as usize];
        let Some(link) = &mut peer.link else { return Ok(false) };
        let Some(bytes) = link.peek(Header::BYTES)?.get(..Header::BYTES) else { return Ok(false) };
        let header: Header = bytemuck::pod_read_unaligned(bytes);
        let inflow = self.route(id, header)?;
        let peer = &mut self.peers[id as usize];
        peer.is_held = inflow.is_none();
        let (Some(inflow), Some(link)) = (inflow, &mut peer.link) else { return Ok(false) };
        link.consume(Header::BYTES);
        peer.inflow = inflow;
        self.read_payload(id)?;
        if !matches!(self.peers[id as usize].inflow, Inflow::Between) {
            self.mark_busy(id);
        }
        Ok(true)
    }

    /// Decides where a message goes. `None` if it has to stay where it is.
    #[inline]
    fn route(&mut self, id: PeerId, header: Header) -> io::Result<Option<Inflow>> {
        let discard = Some(Inflow::Discard(header.length()));
        if let Some(ticket) = self.take_receive(id, &header) {
            if self.operations[ticket].accept(id, header) {
                return Ok(Some(Inflow::Receive(ticket)));
            }
            self.operations.finish(ticket, Status::Misfit);
            return Ok(discard);
        }
        Ok(match header.class().ok_or_else(garbled)? {
            Class::Fault if header.length() > MAX_FAULT_BYTES => return Err(garbled()),
            Class::Fault => Some(Inflow::Fault(header, Vec::new())),
            _ if !self.note(id, &header) => discard,
            _ => self.backlog.has_room(&header).then(|| Inflow::Early(self.backlog.admit(header))),
        })
    }

    /// A receive that names the peer goes before one from several.
    #[inline]
    fn take_receive(&mut self, id: PeerId, header: &Header) -> Option<Ticket> {
        let (operations, receives) = (&self.operations, &mut self.peers[id as usize].receives);
        if let Some(index) = receives.iter().position(|&ticket| operations[ticket].header.matches(header)) {
            return if index == 0 { receives.pop_front() } else { receives.remove(index) };
        }
        let is_for =
            |&ticket: &Ticket| operations[ticket].header.matches(header) && operations[ticket].admits(id);
        self.wildcards.iter().position(is_for).map(|index| self.wildcards.remove(index))
    }

    #[inline]
    fn read_payload(&mut self, id: PeerId) -> io::Result<bool> {
        let peer = &mut self.peers[id as usize];
        let Some(link) = &mut peer.link else { return Ok(false) };
        let gather = |link: &mut Link, header: &Header, payload: &mut Vec<u8>| {
            let bytes = elements(link, header.length() - payload.len())?;
            let length = bytes.len();
            payload.extend_from_slice(bytes);
            link.consume(length);
            io::Result::Ok((length, header.length() - payload.len()))
        };
        let (taken, left) = match &mut peer.inflow {
            Inflow::Between | Inflow::Discard(0) => (0, 0),
            Inflow::Early(Arrival { header, .. }) | Inflow::Fault(header, _) if header.length() == 0 => {
                (0, 0)
            }
            Inflow::Early(Arrival { header, payload, .. }) | Inflow::Fault(header, payload) => {
                gather(link, header, payload)?
            }
            Inflow::Discard(left) => {
                let taken = link.peek(1)?.len().min(*left);
                link.consume(taken);
                *left -= taken;
                (taken, *left)
            }
            &mut Inflow::Receive(ticket) => {
                let operation = &mut self.operations[ticket];
                let (start, end) = (operation.progress, operation.header.length());
                if start == end {
                    // An empty message. To look at the link now would be to look at the next.
                } else if matches!(operation.role, Role::Receive(Landing::Combine(..))) {
                    let landed = operation.land(elements(link, end - start)?);
                    link.consume(operation.progress - start);
                    if landed.is_err() {
                        peer.inflow = Inflow::Discard(end - operation.progress);
                        self.operations.finish(ticket, Status::Panicked);
                        return Ok(true);
                    }
                } else {
                    operation.progress += link.read(&mut operation.span.bytes_mut()[start..end])?;
                }
                (operation.progress - start, end - operation.progress)
            }
        };
        if left == 0 {
            self.complete(id)?;
        }
        Ok(taken > 0 || left == 0)
    }

    #[inline]
    fn complete(&mut self, id: PeerId) -> io::Result<()> {
        let peer = &mut self.peers[id as usize];
        match std::mem::take(&mut peer.inflow) {
            Inflow::Between | Inflow::Discard(_) => {}
            Inflow::Receive(ticket) => self.operations.finish(ticket, Status::Done),
            Inflow::Early(arrival) => peer.early.push_back(arrival),
            Inflow::Fault(header, payload) => {
                self.fail(
                    header.context,
                    header.tag,
                    rmp_serde::from_slice(&payload).map_err(|_| garbled())?,
                );
            }
        }
        Ok(())
    }

    /// A user's message that is half here goes on, whole, to the next receive for it or to the backlog.
    pub(super) fn withdraw_receive(&mut self, ticket: Ticket) {
        let operation = &self.operations[ticket];
        let (id, header) = (operation.peer, operation.header);
        let peer = &mut self.peers[id as usize];
        self.wildcards.retain(|&posted| posted != ticket);
        if let Some(index) = peer.receives.iter().position(|&posted| posted == ticket) {
            peer.receives.remove(index);
        }
        if !matches!(peer.inflow, Inflow::Receive(current) if current == ticket) {
            return;
        }
        peer.inflow = Inflow::Discard(header.length() - operation.progress);
        if header.class() == Some(Class::Tagged) {
            let mut arrival = self.backlog.admit(header);
            arrival.payload.extend_from_slice(&operation.span.bytes()[..operation.progress]);
            peer.inflow = Inflow::Early(arrival);
            if let Some(next) = self.take_receive(id, &header) {
                self.take_early(id, self.peers[id as usize].early.len(), next);
            }
        }
    }

    pub(super) fn fail_receives(&mut self, id: PeerId) {
        let peer = &mut self.peers[id as usize];
        match std::mem::take(&mut peer.inflow) {
            Inflow::Receive(ticket) => peer.receives.push_back(ticket),
            Inflow::Early(arrival) => self.backlog.dismiss(&arrival),
            _ => {}
        }
        peer.receives.drain(..).for_each(|ticket| self.operations.finish(ticket, Status::Lost));
        self.fail_hopeless_wildcards();
    }

    /// A peer may end when its work is done, so a receive from several fails only with the last of them.
    fn fail_hopeless_wildcards(&mut self) {
        self.wildcards.retain(|&ticket| {
            let Role::ReceiveAny(peers) = &self.operations[ticket].role else { return true };
            let has_hope = peers.iter().any(|&id| self.peers[id as usize].loss.is_none());
            if !has_hope {
                self.operations.finish(ticket, Status::Lost);
            }
            has_hope
        });
    }

    /// Drops what has arrived for a context.
    pub(super) fn purge(&mut self, context: u64) {
        if self.backlog.is_empty() {
            return;
        }
        for peer in &mut self.peers {
            if let Inflow::Early(arrival) = &peer.inflow
                && arrival.header.context == context
            {
                self.backlog.dismiss(arrival);
                peer.inflow = Inflow::Discard(arrival.header.length() - arrival.payload.len());
            }
            peer.early.retain(|arrival| {
                arrival.header.context != context || {
                    self.backlog.dismiss(arrival);
                    false
                }
            });
        }
        self.has_changed = true;
    }
}
