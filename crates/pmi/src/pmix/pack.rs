//! Writes PMIx's `v3` encoding, as [`unpack`](super::unpack) describes it.

use bytes::{BufMut, Bytes};
use plan::Rank;

use super::code::{self, kind};
use crate::error::Refusal;
use crate::exchange::Entry;
use crate::world::World;

/// The values that the server itself makes.
pub enum Value<'a> {
    Bool(bool),
    U16(u16),
    U32(u32),
    Size(u64),
    Rank(u32),
    Process(&'a str, u32),
    Text(&'a str),
    /// Text that had to be worked out.
    Name(String),
    Bytes(&'a [u8]),
    Infos(&'a [(&'a str, Value<'a>)]),
}

#[derive(Default)]
pub struct Packer(Vec<u8>);

impl Packer {
    pub fn with_status(outcome: Result<(), Refusal>) -> Self {
        let mut packer = Self::default();
        packer.item().0.put_i32(code::status(outcome));
        packer
    }

    /// The start of a successful reply.
    pub fn reply() -> Self {
        Self::with_status(Ok(()))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn finish(self) -> Bytes {
        self.0.into()
    }

    /// Begins an item that has one field.
    pub fn item(&mut self) -> &mut Self {
        self.word(1)
    }

    pub fn word(&mut self, word: u32) -> &mut Self {
        self.0.put_u32(word);
        self
    }

    fn kind(&mut self, kind: u16) -> &mut Self {
        self.0.put_u16(kind);
        self
    }

    pub fn size(&mut self, size: u64) -> &mut Self {
        self.kind(kind::UINT64).0.put_u64(size);
        self
    }

    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn string(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        self.word(text.as_ref().len() as u32 + 1).raw(text.as_ref()).raw(&[0])
    }

    fn value(&mut self, value: &Value<'_>) -> &mut Self {
        match *value {
            Value::Bool(flag) => self.kind(kind::BOOL).raw(&[flag.into()]),
            Value::U16(number) => self.kind(kind::UINT16).raw(&number.to_be_bytes()),
            Value::U32(number) => self.kind(kind::UINT32).word(number),
            Value::Size(size) => self.kind(kind::SIZE).size(size),
            Value::Rank(rank) => self.kind(kind::RANK).word(rank),
            Value::Process(namespace, rank) => self.kind(kind::PROC).string(namespace).word(rank),
            Value::Text(text) => self.kind(kind::STRING).string(text),
            Value::Name(ref text) => self.kind(kind::STRING).string(text),
            Value::Bytes(bytes) => self.kind(kind::BYTES).size(bytes.len() as u64).raw(bytes),
            Value::Infos(infos) => {
                self.kind(kind::ARRAY).kind(kind::INFO).size(infos.len() as u64).info_fields(infos)
            }
        }
    }

    fn info_fields(&mut self, infos: &[(&str, Value<'_>)]) -> &mut Self {
        infos.iter().fold(self, |packer, (key, value)| packer.string(key).word(0).value(value))
    }

    /// Begins a list of so many fields.
    pub fn list(&mut self, count: usize) -> &mut Self {
        self.item().size(count as u64);
        if count > 0 { self.word(count as u32) } else { self }
    }

    /// A list of directives or results.
    pub fn infos(&mut self, infos: &[(&str, Value<'_>)]) {
        self.list(infos.len()).info_fields(infos);
    }

    /// An item for each key and value.
    pub fn pairs(&mut self, pairs: &[(&str, Value<'_>)]) {
        for (key, value) in pairs {
            self.item().string(key).value(value);
        }
    }

    /// The same for a value that a client packed.
    pub fn entry(&mut self, entry: &Entry) {
        self.item().string(&entry.key).raw(&entry.value);
    }

    /// An item of bytes that names a rank and then holds what `fill` packs: one part of a reply to a get.
    pub fn rank_blob(&mut self, world: &World, rank: Rank, fill: impl FnOnce(&mut Self)) {
        let start = self.item().size(0).len();
        fill(self.item().string(&world.namespace).word(world.own(rank)));
        let length = (self.len() - start) as u64;
        self.0[start - size_of::<u64>()..start].copy_from_slice(&length.to_be_bytes());
    }
}
