//! The one value that the server reads: the id of a rank's user namespace, which a restart changes.
//!
//! In `MPI_Init`, Open MPI publishes that id, joins a fence, and compares its neighbours' ids with its own, which it
//! reads again. Where they differ it gives up CMA, and version 4's substitute deadlocks on large messages. So restored ranks
//! are sent the id that they all have now.

use std::borrow::Cow;
use std::cell::Cell;

use super::code::kind;
use super::unpack::Unpacker;
use crate::exchange::Entry;

/// How the keys of versions 4 and 5 begin, and where the id stands in the structure that each names.
const OFFSETS: [(&[u8], usize); 2] = [(b"btl.vader.", 0), (b"smsc.cma.", 8)];

/// The inode numbers of namespaces. A pid stands in that place with XPMEM, and in versions that have no id.
const IDS: std::ops::RangeInclusive<u64> = 0xefff_fff0..=0xffff_ffff;

#[derive(Debug, Default)]
pub(crate) struct UserNamespace {
    /// Known only after a restart.
    id: Option<u64>,
    was_sent: Cell<bool>,
}

impl UserNamespace {
    pub fn set_id(&mut self, id: u64) {
        self.id = Some(id);
    }

    /// Whether a client has been sent an id since the last call.
    pub fn take_was_sent(&mut self) -> bool {
        self.was_sent.take()
    }

    /// `entry` as a client is to have it.
    pub(super) fn for_sending<'a>(&self, entry: &'a Entry) -> Cow<'a, Entry> {
        let Some(offset) = id_offset(entry) else { return Cow::Borrowed(entry) };
        self.was_sent.set(true);
        let Some(id) = self.id else { return Cow::Borrowed(entry) };
        let mut value = entry.value.to_vec();
        value[offset..][..size_of::<u64>()].copy_from_slice(&id.to_ne_bytes());
        Cow::Owned(Entry { value: value.into(), ..entry.clone() })
    }
}

/// Where an id stands in the packed value, if it has one.
fn id_offset(entry: &Entry) -> Option<usize> {
    let (_, offset) = OFFSETS.iter().find(|(start, _)| entry.key.starts_with(start))?;
    let structure = Unpacker(entry.value.strip_prefix(&kind::BYTES.to_be_bytes())?).bytes().ok()?;
    let id = u64::from_ne_bytes(*structure.get(*offset..)?.first_chunk()?);
    IDS.contains(&id).then_some(entry.value.len() - structure.len() + offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(key: &'static str, words: &[u64]) -> Entry {
        let mut value = [kind::BYTES, kind::UINT64].map(u16::to_be_bytes).concat();
        value.extend((size_of_val(words) as u64).to_be_bytes());
        value.extend(words.iter().flat_map(|word| word.to_ne_bytes()));
        Entry { tick: 1, key: key.into(), value: value.into() }
    }

    #[test]
    fn the_id_is_replaced_and_nothing_else_is() {
        let (old, new) = (0xefff_fffd, 0xf000_0321);
        for (key, published, sent) in [
            ("btl.vader.4.1", &[old, old][..], &[new, old][..]),
            ("smsc.cma.5.0", &[old, old], &[old, new]),
            ("btl.vader.3.1", &[4711, old], &[4711, old]),
            ("smsc.cma.5.0", &[old], &[old]),
            ("btl.tcp.4.1", &[old, old], &[old, old]),
        ] {
            let namespace = UserNamespace { id: Some(new), ..UserNamespace::default() };
            assert_eq!(namespace.for_sending(&entry(key, published)).value, entry(key, sent).value, "{key}");
            assert_eq!(namespace.was_sent.get(), published != sent, "{key}");
        }
    }
}
