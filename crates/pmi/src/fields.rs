//! What PMI-1 and PMI-2 share: a descriptor, on which a client can change between them, and replies made of fields.

use bytes::Bytes;

use crate::error::Refusal;

/// A message that has been served.
pub(crate) struct Served {
    pub length: usize,
    /// Whether the client's next message is in the other version.
    pub changes_version: bool,
}

/// The fields of a successful reply, in PMI-1 or PMI-2.
pub(crate) type Fields = Vec<(&'static str, Bytes)>;

pub(crate) fn field(name: &'static str, value: impl ToString) -> (&'static str, Bytes) {
    (name, value.to_string().into())
}

impl Refusal {
    /// With no spaces, which would end a PMI-1 field.
    pub(crate) fn pmi_message(self) -> &'static str {
        match self {
            Self::NotFound => "key_not_found",
            Self::TimedOut => "timed_out",
            Self::Unsupported => "not_supported_by_rankrun",
            Self::Invalid => "invalid_request",
            Self::Duplicate => "name_is_taken",
            Self::Dead => "a_rank_has_died",
            Self::Exhausted => "limit_exceeded",
        }
    }
}
