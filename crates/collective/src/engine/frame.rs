//! The header that every message starts with. It is read in place, so all ranks need the same byte order.

use bytemuck::{Pod, Zeroable};

use crate::call::Call;

/// The most bytes in a message of [`Class::Fault`].
pub const MAX_FAULT_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// A user's own.
    Tagged,
    /// Part of a collective.
    Collective,
    /// "I am waiting for you in this call." It reveals a disagreement in which nobody sends first.
    Claim,
    /// The same, but "answer if you are in it too", from a rank that has timed out.
    Query,
    /// That answer.
    Present,
    /// "This call and all later ones have failed", with the error.
    Fault,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub context: u64,
    /// A user's tag, or else the number of the collective within its context.
    pub tag: u64,
    /// The class in the low 8 bits, and the payload's length above.
    class_and_length: u64,
    pub call: Call,
}

impl Header {
    pub const BYTES: usize = size_of::<Self>();

    pub fn new(class: Class, context: u64, tag: u64, call: Call) -> Self {
        Self { context, tag, class_and_length: class as u64, call }
    }

    pub fn with_length(self, length: usize) -> Self {
        Self { class_and_length: (length as u64) << 8 | self.class_and_length & 0xff, ..self }
    }

    pub fn length(&self) -> usize {
        (self.class_and_length >> 8) as usize
    }

    pub fn class(&self) -> Option<Class> {
        use Class::*;
        [Tagged, Collective, Claim, Query, Present, Fault]
            .get(usize::from(self.class_and_length as u8))
            .copied()
    }

    /// Whether a message with the one header is for a receive with the other.
    pub fn matches(&self, other: &Self) -> bool {
        (self.context, self.tag, self.class_and_length as u8)
            == (other.context, other.tag, other.class_and_length as u8)
    }
}
