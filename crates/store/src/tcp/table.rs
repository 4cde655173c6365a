//! What a server knows: the values, and who waits for which. Requests go in and replies come out.

use std::collections::{BTreeSet, HashMap, VecDeque};

use super::protocol::{self, MISSING, PRESENT, Request, TorchRequest};

/// The most that a server holds, and that one request or reply has.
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
    /// None is empty.
    queues: HashMap<Vec<u8>, VecDeque<Vec<u8>>>,
    bytes: usize,
    waiters: HashMap<Vec<u8>, BTreeSet<ClientId>>,
    /// The keys that each client still waits for.
    awaited: HashMap<ClientId, BTreeSet<Vec<u8>>>,
    /// The clients whose wait the present request has ended.
    woken: Vec<ClientId>,
}

fn cost(key: &[u8], value: &[u8]) -> usize {
    OVERHEAD + key.len() + value.len()
}

impl Table {
    /// Appends the reply to `out`, and returns the clients whose wait is over.
    pub fn handle(
        &mut self,
        client: ClientId,
        request: Request,
        out: &mut Vec<u8>,
    ) -> Result<Vec<ClientId>, Refused> {
        match request {
            Request::Hello => {}
            Request::Ping(mark) => out.extend(mark),
            Request::Set(key, value) => self.set(key, value)?,
            Request::Check(keys) => {
                out.push(if keys.iter().all(|key| self.has(key)) { PRESENT } else { MISSING })
            }
            Request::Get(key) => protocol::put(out, self.values.get(key).ok_or(Refused)?),
            Request::Wait(mut keys) => {
                keys.retain(|key| !self.has(key));
                self.wait(client, &keys, out);
            }
            Request::Cancel => {
                self.forget(client);
                out.push(MISSING);
            }
            Request::Torch(request) => self.handle_torch(client, request, out)?,
        }
        Ok(std::mem::take(&mut self.woken))
    }

    fn handle_torch(
        &mut self,
        client: ClientId,
        request: TorchRequest,
        out: &mut Vec<u8>,
    ) -> Result<(), Refused> {
        match request {
            TorchRequest::Swap { key, expected, value } => {
                if self.values.get(key).map_or(&[][..], Vec::as_slice) == expected {
                    self.set(key, value)?;
                }
                protocol::put(out, self.values.get(key).map_or(expected, Vec::as_slice));
            }
            TorchRequest::Add(key, number) => {
                out.extend(self.add(key, number)?.to_ne_bytes());
                self.wake(key, usize::MAX);
            }
            TorchRequest::Append(key, more) => {
                self.charge(if self.values.contains_key(key) { more.len() } else { cost(key, more) }, 0)?;
                self.values.entry(key.to_vec()).or_default().extend(more);
                self.wake(key, usize::MAX);
            }
            TorchRequest::Delete(key) => {
                let value = self.values.remove(key);
                self.bytes -= value.as_ref().map_or(0, |value| cost(key, value));
                protocol::put_number(out, value.iter().len());
            }
            TorchRequest::GetMany(keys) => {
                for key in keys {
                    let value = self.values.get(key).filter(|_| out.len() < MAX_BYTES);
                    protocol::put(out, value.ok_or(Refused)?);
                }
            }
            TorchRequest::SetMany(pairs) => {
                pairs.into_iter().try_for_each(|(key, value)| self.set(key, value))?
            }
            TorchRequest::Barrier(key, size) if self.add(key, 1)? < size => self.wait(client, &[key], out),
            TorchRequest::Barrier(key, _) => {
                self.wake(key, usize::MAX);
                out.push(PRESENT);
            }
            TorchRequest::Push(key, value) => {
                self.charge(cost(key, value), 0)?;
                self.queues.entry(key.to_vec()).or_default().push_back(value.to_vec());
                self.wake(key, 1);
            }
            TorchRequest::Pop(key) => {
                let length = self.queues.get(key).map_or(0, VecDeque::len);
                protocol::put_number(out, length);
                if let Some(value) = self.queues.get_mut(key).and_then(VecDeque::pop_front) {
                    self.bytes -= cost(key, &value);
                    protocol::put(out, &value);
                }
                if length == 1 {
                    self.queues.remove(key);
                }
            }
            TorchRequest::Length(key) => {
                protocol::put_number(out, self.queues.get(key).map_or(0, VecDeque::len))
            }
            TorchRequest::Count => protocol::put_number(out, self.values.len()),
            TorchRequest::List => {
                protocol::put_number(out, self.values.len());
                self.values.keys().for_each(|key| protocol::put(out, key));
            }
        }
        Ok(())
    }

    /// Ends the client's wait, if it has one.
    pub fn forget(&mut self, client: ClientId) {
        for key in self.awaited.remove(&client).unwrap_or_default() {
            if self.waiters.get_mut(&key).is_some_and(|all| all.remove(&client) && all.is_empty()) {
                self.waiters.remove(&key);
            }
        }
    }

    pub fn has_waiters(&self) -> bool {
        !self.awaited.is_empty()
    }

    fn has(&self, key: &[u8]) -> bool {
        self.values.contains_key(key) || self.queues.contains_key(key)
    }

    fn wait(&mut self, client: ClientId, keys: &[&[u8]], out: &mut Vec<u8>) {
        self.forget(client);
        for key in keys {
            self.waiters.entry(key.to_vec()).or_default().insert(client);
            self.awaited.entry(client).or_default().insert(key.to_vec());
        }
        out.extend(keys.is_empty().then_some(PRESENT));
    }

    /// Tells up to so many of those who wait for `key`.
    fn wake(&mut self, key: &[u8], most: usize) {
        let Some(waiters) = self.waiters.get_mut(key) else { return };
        for client in std::iter::from_fn(|| waiters.pop_first()).take(most) {
            if self.awaited.get_mut(&client).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
                self.awaited.remove(&client);
                self.woken.push(client);
            }
        }
        if waiters.is_empty() {
            self.waiters.remove(key);
        }
    }

    fn charge(&mut self, more: usize, less: usize) -> Result<(), Refused> {
        self.bytes = Some(self.bytes + more - less).filter(|&bytes| bytes <= MAX_BYTES).ok_or(Refused)?;
        Ok(())
    }

    fn store(&mut self, key: &[u8], value: &[u8]) -> Result<(), Refused> {
        self.charge(cost(key, value), self.values.get(key).map_or(0, |old| cost(key, old)))?;
        self.values.insert(key.to_vec(), value.to_vec());
        Ok(())
    }

    fn set(&mut self, key: &[u8], value: &[u8]) -> Result<(), Refused> {
        self.store(key, value).map(|()| self.wake(key, usize::MAX))
    }

    fn add(&mut self, key: &[u8], number: i64) -> Result<i64, Refused> {
        let old = self
            .values
            .get(key)
            .map_or(Some(0), |text| str::from_utf8(text).ok()?.trim().parse::<i64>().ok());
        let sum = old.ok_or(Refused)?.wrapping_add(number);
        self.store(key, sum.to_string().as_bytes()).map(|()| sum)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_wakes_those_who_still_wait_for_it() {
        let (mut table, mut out) = (Table::default(), Vec::new());
        for (client, request) in
            [(1, Request::Wait(vec![b"k"])), (2, Request::Wait(vec![b"k"])), (2, Request::Cancel)]
        {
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
