//! Frames: the unit that rankrun's processes send each other.

use std::fmt;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::cipher::{Cipher, MAX_RECORD, Opened, SEAL_BYTES};

const MAGIC: [u8; 4] = *b"RRUN";
pub(crate) const VERSION: u16 = 1;
const HEADER_BYTES: usize = 40;

/// The most that a body and a payload may hold together: one 64 MiB value, and room to describe it.
pub const MAX_PAYLOAD: usize = 65 << 20;

/// A daemon's place in the tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DaemonId(pub u32);

impl DaemonId {
    /// The daemon beside the launcher.
    pub const ROOT: Self = Self(0);
}

/// A set of daemons.
pub type DaemonSet = plan::Set<DaemonId>;

impl plan::Numbered for DaemonId {
    fn numbered(number: u32) -> Self {
        Self(number)
    }

    fn number(self) -> u32 {
        self.0
    }
}

impl fmt::Display for DaemonId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One attempt at a job. Frames and handshakes of any other attempt are dead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epoch(pub u32);

/// Says what a message's body is, and so who handles it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tag(pub u16);

impl Tag {
    /// Nothing; a ping carries it.
    pub const NONE: Self = Self(0);
    /// A `Bootstrap`.
    pub const BOOTSTRAP: Self = Self(1);
    /// An `Order`.
    pub const ORDER: Self = Self(2);
    /// A `Report`.
    pub const REPORT: Self = Self(3);
    /// A `StartRequest`.
    pub const START: Self = Self(4);
    /// A step of a fence.
    pub const FENCE: Self = Self(5);
    /// A request for a rank's data, or its answer.
    pub const FETCH: Self = Self(6);
    /// Between the launchers of a job that was joined.
    pub const JOIN: Self = Self(7);
    /// Mail between the hubs that serve rankrun's library.
    pub const HUB: Self = Self(8);
    /// A step of one of that library's fences.
    pub const HUB_FENCE: Self = Self(9);
    /// In a benchmark, a message to be sent back.
    pub const BENCHMARK_PING: Self = Self(10);
    /// That message on its way back.
    pub const BENCHMARK_PONG: Self = Self(11);
    /// A step of a benchmark's fence.
    pub const BENCHMARK_FENCE: Self = Self(12);
    /// Entries for the journal of the job's files, or the answer to them.
    pub const JOURNAL: Self = Self(13);
}

/// Messages keep their order within a lane, and control overtakes bulk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lane {
    /// Heartbeats, orders and wire-up.
    #[default]
    Control,
    /// Streams and files. Whoever sends here waits for credit from the final reader.
    Bulk,
}

/// What one daemon tells another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// What the body is.
    pub tag: Tag,
    /// How it queues.
    pub lane: Lane,
    /// The encoded description.
    pub body: Bytes,
    /// Raw data, which is shared and not copied on its way through a daemon.
    pub payload: Bytes,
}

impl Message {
    /// A control message without a payload.
    pub fn new(tag: Tag, body: &impl Serialize) -> Self {
        Self { tag, body: crate::encode(body), ..Self::default() }
    }

    /// The same message, carrying `payload`.
    pub fn carrying(self, payload: Bytes) -> Self {
        Self { payload, ..self }
    }

    /// The same message, in the bulk lane.
    pub fn bulk(self) -> Self {
        Self { lane: Lane::Bulk, ..self }
    }
}

/// The daemons that a frame is for. The lists are sorted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Audience {
    /// These.
    Only(Vec<DaemonId>),
    /// All the others.
    AllBut(Vec<DaemonId>),
}

impl Audience {
    /// Every daemon.
    pub const ALL: Self = Self::AllBut(Vec::new());

    /// Whether `daemon` is among them.
    pub fn includes(&self, daemon: DaemonId) -> bool {
        match self {
            Self::Only(listed) => listed.binary_search(&daemon).is_ok(),
            Self::AllBut(listed) => listed.binary_search(&daemon).is_err(),
        }
    }
}

impl From<DaemonId> for Audience {
    fn from(daemon: DaemonId) -> Self {
        Self::Only(vec![daemon])
    }
}

impl FromIterator<DaemonId> for Audience {
    fn from_iter<I: IntoIterator<Item = DaemonId>>(daemons: I) -> Self {
        let mut listed: Vec<_> = daemons.into_iter().collect();
        listed.sort_unstable();
        listed.dedup();
        Self::Only(listed)
    }
}

/// What a frame asks of the overlay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Deliver the message.
    Message,
    /// Deliver it, and answer with a receipt for its sequence number.
    Registered,
    /// The message with this sequence number was delivered.
    Receipt,
    /// The sender lives.
    Heartbeat,
    /// The sender wants a direct link, and the receiver is the one to be dialled.
    Solicit,
    /// The body is the sender's contact URI, to be dialled.
    Invite,
    /// The sender's later frames come by the direct link.
    Switch,
    /// The direct link broke after the sender put this many frames on it.
    Fallback,
}

impl Kind {
    const ALL: [Self; 8] = [
        Self::Message,
        Self::Registered,
        Self::Receipt,
        Self::Heartbeat,
        Self::Solicit,
        Self::Invite,
        Self::Switch,
        Self::Fallback,
    ];
}

/// A message with its addressing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// What to do with it.
    pub kind: Kind,
    /// The attempt that it belongs to.
    pub epoch: Epoch,
    /// Where it started.
    pub sender: DaemonId,
    /// A number whose meaning depends on the kind.
    pub sequence: u64,
    /// Where it ends.
    pub audience: Audience,
    /// What it carries.
    pub message: Message,
}

impl Frame {
    /// A frame that only carries `message`.
    pub fn new(epoch: Epoch, sender: DaemonId, audience: Audience, message: Message) -> Self {
        Self { kind: Kind::Message, epoch, sender, sequence: 0, audience, message }
    }

    /// Appends all that comes before the payload, which the caller sends from where it lies.
    pub fn encode_head(&self, out: &mut Vec<u8>) {
        let (excluding, listed) = match &self.audience {
            Audience::Only(listed) => (false, listed),
            Audience::AllBut(listed) => (true, listed),
        };
        out.put_slice(&MAGIC);
        out.put_u16_le(VERSION);
        out.put_u8(self.kind as u8);
        out.put_u8(u8::from(self.message.lane == Lane::Bulk) | u8::from(excluding) << 1);
        out.put_u32_le(self.epoch.0);
        out.put_u32_le(self.sender.0);
        out.put_u64_le(self.sequence);
        out.put_u16_le(self.message.tag.0);
        out.put_u16_le(0);
        for length in [listed.len(), self.message.body.len(), self.message.payload.len()] {
            out.put_u32_le(u32::try_from(length).unwrap_or(u32::MAX));
        }
        listed.iter().for_each(|daemon| out.put_u32_le(daemon.0));
        out.put_slice(&self.message.body);
    }

    /// The whole frame in one buffer.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.encode_head(&mut out);
        out.put_slice(&self.message.payload);
        out
    }
}

/// Cuts a stream of bytes into frames.
#[derive(Debug, Default)]
pub struct Decoder {
    buffer: BytesMut,
    /// How many bytes at the buffer's end are the start of a record, which cannot be opened yet.
    sealed: usize,
    /// The length of the next frame, once its header has come.
    expected: usize,
}

impl Decoder {
    /// Where newly received bytes are to be appended.
    pub fn buffer(&mut self) -> &mut BytesMut {
        &mut self.buffer
    }

    /// Makes room in the buffer for the rest of a frame that has begun, and for about `ahead` bytes after it. So a
    /// large frame is received where it stays.
    pub fn make_room(&mut self, ahead: usize) {
        let missing = self.expected.saturating_sub(self.buffer.len() - self.sealed);
        let missing = (missing + missing.div_ceil(MAX_RECORD) * SEAL_BYTES).saturating_sub(self.sealed);
        if missing == 0 || self.buffer.capacity() - self.buffer.len() < missing {
            self.buffer.reserve(missing + ahead);
        }
    }

    /// For a stream of records: opens the last `count` bytes that were appended, as far as their records are whole.
    pub fn open(&mut self, count: usize, cipher: &mut Cipher) -> Result<(), Error> {
        self.sealed += count;
        let start = self.buffer.len() - self.sealed;
        let Opened { sealed, plain } = cipher.open(&mut self.buffer[start..])?;
        if sealed > 0 {
            self.sealed -= sealed;
            self.buffer.copy_within(start + sealed.., start + plain);
            self.buffer.truncate(start + plain + self.sealed);
        }
        Ok(())
    }

    /// The next frame, once all of it is there. A bad header is refused as soon as it is.
    pub fn next_frame(&mut self) -> Result<Option<Frame>, Error> {
        let plain = &self.buffer[..self.buffer.len() - self.sealed];
        let Some(mut header) = plain.get(..HEADER_BYTES) else { return Ok(None) };
        if header.get_u32().to_be_bytes() != MAGIC {
            return Err(Error::Malformed("frame"));
        }
        let version = header.get_u16_le();
        if version != VERSION {
            return Err(Error::Version(version));
        }
        let kind = *Kind::ALL.get(usize::from(header.get_u8())).ok_or(Error::Malformed("frame kind"))?;
        let flags = header.get_u8();
        let (epoch, sender) = (Epoch(header.get_u32_le()), DaemonId(header.get_u32_le()));
        let (sequence, tag, _) = (header.get_u64_le(), Tag(header.get_u16_le()), header.get_u16_le());
        let [listed, body, payload] = [(); 3].map(|()| u64::from(header.get_u32_le()));
        if listed > u64::from(plan::MAX_HOSTS) + 1 || body + payload > MAX_PAYLOAD as u64 {
            return Err(Error::Oversized(listed * 4 + body + payload));
        }
        self.expected = HEADER_BYTES + (listed * 4 + body + payload) as usize;
        if plain.len() < self.expected {
            return Ok(None);
        }

        let mut rest = self.buffer.split_to(std::mem::take(&mut self.expected)).freeze();
        rest.advance(HEADER_BYTES);
        let listed: Vec<_> = (0..listed).map(|_| DaemonId(rest.get_u32_le())).collect();
        if !listed.is_sorted_by(|a, b| a < b) {
            return Err(Error::Malformed("audience"));
        }
        let audience = if flags & 2 == 0 { Audience::Only(listed) } else { Audience::AllBut(listed) };
        let lane = if flags & 1 == 0 { Lane::Control } else { Lane::Bulk };
        let message = Message { tag, lane, body: rest.split_to(body as usize), payload: rest };
        Ok(Some(Frame { kind, epoch, sender, sequence, audience, message }))
    }
}
