//! The lock of a prefix: one small object, which is only ever replaced on the condition that it has not changed.
//!
//! It has the lease's number, whether that is running, and a random mark, which is new with each renewal.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use snapshot::storage::{Lease, LockState, Renewal};
use snapshot::{Error, RENEWAL_INTERVAL};

use crate::client::Client;
use crate::failure::Failure;

const KEY: &str = "rankrun.lease";

#[derive(Debug)]
pub(crate) struct Leases {
    client: Arc<Client>,
    /// The lease that this process has last renewed, and when it set out to.
    renewed: Mutex<Option<(u64, Instant)>>,
}

/// The object as it was read.
#[derive(Default)]
struct Seen {
    number: u64,
    is_running: bool,
    mark: u64,
    /// `None` if there is no object.
    etag: Option<String>,
}

#[derive(Debug)]
struct Held(Leases, u64);

impl Leases {
    pub fn new(client: Arc<Client>) -> Self {
        Self { client, renewed: Mutex::default() }
    }

    pub fn take(&self) -> Result<Box<dyn Lease>, Error> {
        let (failed, began) = (|failure| self.client.failed("lock", "")(failure), Instant::now());
        let seen = self.read().map_err(failed)?;
        let number = seen.number.saturating_add(1);
        if seen.is_running || !self.replace(&seen, number, true).map_err(failed)? {
            return Err(Error::Busy { path: self.client.name("") });
        }
        let held = Held(Self::new(self.client.clone()), number);
        // A server that ignores the conditions would let two jobs in.
        for stale in [None, Some("\"0\"".into())] {
            if self.replace(&Seen { etag: stale, ..Seen::default() }, number, true).map_err(failed)? {
                return Err(failed(Failure::Unexpected(
                    "ignores If-Match or If-None-Match, on which the lock rests",
                )));
            }
        }
        *self.renewed.lock() = Some((number, began));
        Ok(Box::new(held))
    }

    /// What cannot be read counts as held.
    pub fn state(&self) -> LockState {
        self.read().map_or(LockState::Held, |seen| seen.state())
    }

    /// While the server is out of reach, nothing shows that the lease has passed to another.
    pub fn renew(&self, number: u64) -> bool {
        let began = Instant::now();
        if self.renewed.lock().is_some_and(|(it, then)| it == number && began - then < RENEWAL_INTERVAL / 2) {
            return true;
        }
        let is_held = self.change(number, true);
        *self.renewed.lock() = matches!(is_held, Ok(true)).then_some((number, began));
        is_held.unwrap_or(true)
    }

    pub fn expire(&self, renewal: Renewal) -> Result<(), Error> {
        let expire = |seen: Seen| match seen.state() == LockState::HeldElsewhere(renewal) {
            true => self.replace(&seen, seen.number, false).map(drop),
            false => Ok(()),
        };
        self.read().and_then(expire).map_err(self.client.failed("lock", ""))
    }

    /// Renews or ends the lease with this `number`, and returns whether that was running. A lease that has gone with its
    /// prefix has not passed to anyone else.
    fn change(&self, number: u64, is_running: bool) -> Result<bool, Failure> {
        // The launcher and its root daemon both renew it, so one may have to look again.
        for _ in 0..8 {
            let seen = self.read()?;
            if seen.etag.is_none() || (seen.number, seen.is_running) != (number, true) {
                return Ok(seen.etag.is_none());
            } else if self.replace(&seen, number, is_running)? {
                break;
            }
        }
        Ok(true)
    }

    fn read(&self) -> Result<Seen, Failure> {
        let Some(answer) = self.client.get(KEY, &[])? else { return Ok(Seen::default()) };
        let parse = |text: &str| match text.split_whitespace().collect::<Vec<_>>()[..] {
            [number, stage, mark] => Some((number.parse().ok()?, stage == "running", mark.parse().ok()?)),
            _ => None,
        };
        // What is damaged counts as running, and so is taken over in time.
        let (number, is_running, mark) = answer.parse(|text| parse(text).ok_or(())).unwrap_or((0, true, 0));
        Ok(Seen { number, is_running, mark, etag: Some(answer.etag()?) })
    }

    /// Returns whether the object was still as it had been `seen`.
    fn replace(&self, seen: &Seen, number: u64, is_running: bool) -> Result<bool, Failure> {
        let mark = getrandom::u64().map_err(|error| Failure::Settings(error.to_string()))?;
        let text = format!("{number} {} {mark}\n", if is_running { "running" } else { "ended" });
        let condition = seen.etag.as_deref().map_or(("if-none-match", "*"), |etag| ("if-match", etag));
        match self.client.put(KEY, text.as_bytes(), Some(condition)) {
            // It may be an earlier try of this very request that has changed it.
            Err(failure) if failure.has_status(412) || failure.is("NoSuchKey") => {
                Ok(self.read()?.mark == mark)
            }
            outcome => outcome.map(|_| true),
        }
    }
}

impl Seen {
    fn state(&self) -> LockState {
        let renewal = Renewal { lease: self.number, mark: self.mark.into() };
        if self.is_running { LockState::HeldElsewhere(renewal) } else { LockState::Free }
    }
}

impl Lease for Held {
    fn number(&self) -> u64 {
        self.1
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // Otherwise it expires.
        let _ = self.0.change(self.1, false);
    }
}
