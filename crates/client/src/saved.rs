//! A rank's messages as a snapshot stores them. The names of the fields are the format, and `crates/samples` pins them.

use bytes::Bytes;
use plan::Rank;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Messages {
    /// Oldest first.
    pub unread: Vec<Unread>,
    /// Each with its receiver, unless that is every rank, and its tag.
    pub unsent: Vec<(Option<Rank>, u32, Bytes)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Unread {
    pub source: u32,
    pub tag: u32,
    pub data: Bytes,
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_stored_file_of_messages_is_read_whole() {
        samples::assert_compatible::<super::Messages>("messages");
    }
}
