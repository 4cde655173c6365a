//! What a server knows: the values, and who waits for which. Requests go in and replies come out.

use std::collections::{HashMap, HashSet};

use super::protocol::{self, MISSING, PRESENT, Request};

/// The most that a server holds.
pub(super) const MAX_BYTES: usize = 1 << 30;
/// What an entry counts for besides its bytes, which bounds the number of keys.
const OVERHEAD: usize = 128;

pub(super) type ClientId = u64;

/// The client broke the protocol or a limit. The protocol has no way to say so but to hang up.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Refused;

#[derive(Default)]
pub(super) struct Table {
    values: HashMap<Vec<u8>, Vec<u8>>,
    bytes: usize,
    waiters: HashMap<Vec<u8>, HashSet<ClientId>>,
    awaited: HashMap<ClientId, Vec<u8>>,
}

impl Table {
    /// Appends the reply to `out`, and returns the clients whose wait is over.
    pub fn handle(
        &mut self,
        client: ClientId,
        request: Request,
        out: &mut Vec<u8>,
    ) -> Result<HashSet<ClientId>, Refused> {
        match request {
            Request::Hello => {}
            Request::Ping(mark) => out.extend(mark),
            Request::Set(key, value) => return self.set(key, value),
            Request::Check(key) => out.push(if self.values.contains_key(key) { PRESENT } else { MISSING }),
            Request::Get(key) => protocol::put(out, self.values.get(key).ok_or(Refused)?),
            Request::Wait(key) if self.values.contains_key(key) => out.push(PRESENT),
            Request::Wait(key) => {
                self.forget(client);
                self.waiters.entry(key.to_vec()).or_default().insert(client);
                self.awaited.insert(client, key.to_vec());
            }
            Request::Cancel => {
                self.forget(client);
                out.push(MISSING);
            }
        }
        Ok(HashSet::new())
    }

    /// Ends the client's wait, if it has one.
    pub fn forget(&mut self, client: ClientId) {
        let Some(key) = self.awaited.remove(&client) else { return };
        if self.waiters.get_mut(&key).is_some_and(|all| all.remove(&client) && all.is_empty()) {
            self.waiters.remove(&key);
        }
    }

    pub fn has_waiters(&self) -> bool {
        !self.awaited.is_empty()
    }

    fn set(&mut self, key: &[u8], value: &[u8]) -> Result<HashSet<ClientId>, Refused> {
        let cost = |value: &[u8]| OVERHEAD + key.len() + value.len();
        let bytes = self.bytes + cost(value) - self.values.get(key).map_or(0, |old| cost(old));
        if bytes > MAX_BYTES {
            return Err(Refused);
        }
        self.bytes = bytes;
        self.values.insert(key.to_vec(), value.to_vec());
        let woken = self.waiters.remove(key).unwrap_or_default();
        woken.iter().for_each(|client| _ = self.awaited.remove(client));
        Ok(woken)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_wakes_those_who_still_wait_for_it() {
        let (mut table, mut out) = (Table::default(), Vec::new());
        for (client, request) in [(1, Request::Wait(b"k")), (2, Request::Wait(b"k")), (2, Request::Cancel)] {
            table.handle(client, request, &mut out).unwrap();
        }
        assert_eq!(table.handle(3, Request::Set(b"k", b"v"), &mut out), Ok([1].into()));
        assert_eq!((out, table.has_waiters()), (vec![MISSING], false));
    }

    #[test]
    fn a_full_table_takes_no_new_key_but_lets_a_value_be_replaced() {
        let mut table = Table { bytes: MAX_BYTES - OVERHEAD - 2, ..Table::default() };
        assert!(table.set(b"a", b"1").is_ok() && table.set(b"a", b"2").is_ok());
        assert_eq!(table.set(b"b", b""), Err(Refused));
    }
}
