//! What servers tell each other, in fences and in answer to fetches.
//!
//! Part of the snapshot format: a daemon saves its encoded contributions to open fences, and sends them again after
//! a restart.

use bytes::Bytes;
use plan::Rank;
use serde::{Deserialize, Serialize};

/// One value that a rank has committed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// The clock of the rank's host when the value last changed.
    pub tick: u64,
    pub key: Bytes,
    /// As the client packed it.
    pub value: Bytes,
}

/// The changes on one host. With no ranks, it says only that copies from before `clock` may be out of date.
///
/// It does not name its host, so that equal updates of several hosts have the same bytes and travel once.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Update {
    pub clock: u64,
    /// For each rank, whatever the receiver may lack of its values.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ranks: Vec<(Rank, Vec<Entry>)>,
    /// New keys and values of PMI's job-wide keyspace.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pairs: Vec<(Bytes, Bytes)>,
}

impl Update {
    /// Roughly its size when encoded.
    pub fn weight(&self) -> usize {
        let entries = self.ranks.iter().flat_map(|(_, entries)| entries);
        entries.map(|entry| entry.key.len() + entry.value.len() + 40).sum::<usize>() + 64
    }

    pub fn encode(&self) -> Bytes {
        let mut bytes = Vec::with_capacity(self.weight());
        rmp_serde::encode::write_named(&mut bytes, self).expect("plain data can be written to memory");
        bytes.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_is_encoded_as_in_format_1() {
        let entry = Entry { tick: 2, key: "k".into(), value: "v".into() };
        let update =
            Update { clock: 3, ranks: vec![(Rank(1), vec![entry])], pairs: vec![("a".into(), "b".into())] };
        assert_eq!(
            rmpv::decode::read_value(&mut &update.encode()[..]).unwrap().to_string(),
            r#"{"clock": 3, "ranks": [[1, [{"tick": 2, "key": [107], "value": [118]}]]], "pairs": [[[97], [98]]]}"#
        );
    }
}
