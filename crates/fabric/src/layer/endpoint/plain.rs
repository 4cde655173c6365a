//! MPI's untagged messages. The layer matches them itself, so no buffer of MPI's is ever posted for them.

use std::collections::VecDeque;

use super::super::abi::{self, Context, Entry, Errno};
use super::super::buffer::Buffer;
use super::super::completions::Notice;
use super::super::packet::{Header, INLINE, Kind};
use super::transfers::Then;
use super::{Endpoint, Send};

/// Of the messages in a buffer that takes many.
const ALIGNMENT: usize = 16;

struct Posted {
    /// What is left of the buffer.
    into: Buffer,
    source: Option<usize>,
    takes_many: bool,
    notice: Notice,
}

struct Arrived {
    peer: usize,
    envelope: Entry,
    bytes: Vec<u8>,
    /// The number of its body, while that is on its way. Later messages wait for it.
    awaited: Option<u64>,
}

#[derive(Default)]
pub struct Plain {
    posted: VecDeque<Posted>,
    arrived: VecDeque<Arrived>,
    /// In `arrived`.
    pub bytes: usize,
    /// A buffer that takes many messages is released when less than this is left.
    least_room: usize,
}

impl Endpoint {
    pub fn set_least_room(&mut self, bytes: usize) {
        self.plain.least_room = bytes;
    }

    /// `copy` is kept until the send is done, for a message that lies in it.
    pub fn send_plain(&mut self, send: Send, copy: Vec<u8>) -> Result<(), Errno> {
        let peer = self.destination(send.address)?;
        if send.flags & abi::INJECT != 0 && send.bytes.len() > INLINE {
            return Err(abi::EMSGSIZE);
        }
        let (key, detail) = (send.data.is_some().into(), send.data.unwrap_or(0));
        let header = Header { kind: Kind::Message, key, detail, ..Header::default() };
        self.send_packet(peer, header, send.bytes, Then::Sent { notice: send.notice, _copy: copy });
        Ok(())
    }

    pub fn receive_plain(
        &mut self,
        into: Buffer,
        address: u64,
        flags: u64,
        notice: Notice,
    ) -> Result<(), Errno> {
        let (source, takes_many) = (self.source(address)?, flags & abi::MULTI_RECV != 0);
        self.plain.posted.push_back(Posted { into, source, takes_many, notice });
        self.match_plain();
        Ok(())
    }

    pub(super) fn cancel_plain(&mut self, context: Context) -> bool {
        let index = self.plain.posted.iter().position(|posted| posted.notice.context == context);
        let posted = index.and_then(|index| self.plain.posted.remove(index));
        posted.map(|posted| self.completions.end(posted.notice, abi::ECANCELED)).is_some()
    }

    pub(super) fn take_plain(&mut self, peer: usize, header: Header, payload: &[u8]) {
        let (length, flags) = (header.length as usize, if header.key == 1 { abi::REMOTE_CQ_DATA } else { 0 });
        let envelope = Entry { length, flags, data: header.detail, ..Entry::default() };
        if length > INLINE {
            let (mut bytes, number) = (vec![0; length], self.next_serial());
            let into = Buffer::of(&mut bytes);
            self.keep_plain(Arrived { peer, envelope, bytes, awaited: Some(number) });
            self.receive_body(peer, (header.body, into), Vec::new(), Then::Plain(number));
        } else if !self.plain.arrived.is_empty() || !self.deliver_plain(peer, envelope, payload) {
            self.keep_plain(Arrived { peer, envelope, bytes: payload.into(), awaited: None });
            self.match_plain();
        }
    }

    fn keep_plain(&mut self, message: Arrived) {
        self.plain.bytes += message.envelope.length;
        self.plain.arrived.push_back(message);
    }

    pub(super) fn end_plain_body(&mut self, number: u64, error: Errno) {
        if let Some(message) = self.plain.arrived.iter_mut().find(|it| it.awaited == Some(number)) {
            message.awaited = None;
            if error != 0 {
                // Its receive fails, as truncated.
                message.bytes.clear();
            }
        }
        self.match_plain();
    }

    fn match_plain(&mut self) {
        let (mut arrived, mut index) = (std::mem::take(&mut self.plain.arrived), 0);
        while let Some(message) =
            arrived.get(index).filter(|it| it.awaited.is_none() && !self.plain.posted.is_empty())
        {
            if self.deliver_plain(message.peer, message.envelope, &message.bytes) {
                self.plain.bytes -= message.envelope.length;
                arrived.remove(index);
            } else {
                index += 1;
            }
        }
        self.plain.arrived = arrived;
    }

    fn deliver_plain(&mut self, peer: usize, envelope: Entry, bytes: &[u8]) -> bool {
        let Plain { posted: all, least_room, .. } = &mut self.plain;
        let Some(index) = all.iter().position(|it| it.source.is_none_or(|source| source == peer)) else {
            return false;
        };
        let Posted { into, takes_many, mut notice, .. } = all[index];
        let taken = into.fill(bytes);
        all[index].into = into.part(taken.next_multiple_of(ALIGNMENT), usize::MAX);
        if !takes_many || all[index].into.len() < (*least_room).max(1) {
            notice.kind |= if takes_many { abi::MULTI_RECV } else { 0 };
            all.remove(index);
        }
        self.completions.received(
            notice,
            Entry { buffer: into.base().expose_provenance(), ..envelope },
            taken,
        );
        true
    }
}
