//! Tells the other ranks where rank 0 has made a *fresh* store, through a *shared* one that may hold the keys of
//! earlier runs.
//!
//! 1. Each rank puts a nonce in the shared store.
//! 2. Rank 0 puts the fresh store's address under a key that has that nonce, so no rank reads an earlier run's.
//! 3. The rank says in the fresh store that it has arrived.
//!
//! Rank 0 cannot tell an old nonce from a new one, so it answers each that it finds until the rank has arrived.

use std::collections::BTreeMap;

use crate::deadline::{Deadline, LONGEST_PAUSE};
use crate::nonce::nonce;
use crate::{Error, Store};

/// How many of the missing ranks an error lists.
const MAX_LISTED: usize = 16;

pub(super) struct Rendezvous<'a> {
    pub rank: u32,
    pub deadline: Deadline<'a>,
    size: u32,
    prefix: String,
}

impl<'a> Rendezvous<'a> {
    pub fn new(job: &str, rank: u32, size: u32, deadline: Deadline<'a>) -> Self {
        Self { rank, deadline, size, prefix: format!("rankrun/door/{job}") }
    }

    /// Rank 0 gives `address` to every rank, and returns when all have arrived in `fresh`.
    pub fn announce(&self, shared: &impl Store, address: &str, fresh: &impl Store) -> Result<(), Error> {
        let mut missing: BTreeMap<u32, Option<Vec<u8>>> = (1..self.size).map(|rank| (rank, None)).collect();
        let all_came = self.deadline.poll(|| {
            for (rank, answered) in std::mem::take(&mut missing) {
                // In this order: a rank that has arrived may have left the nonce of its next meeting.
                let nonce = shared.get(&format!("{}/nonce/{rank}", self.prefix))?;
                if fresh.get(&format!("arrived/{rank}"))?.is_some() {
                    continue;
                }
                if let Some(new) = nonce.as_ref().filter(|_| nonce != answered) {
                    shared.set(&self.answer_to(&String::from_utf8_lossy(new)), address.as_bytes())?;
                }
                missing.insert(rank, nonce);
            }
            Ok(missing.is_empty().then_some(()))
        })?;
        all_came.ok_or_else(|| {
            let listed: Vec<_> = missing.keys().take(MAX_LISTED).map(u32::to_string).collect();
            self.absent(&match missing.len() {
                1 => format!("rank {}", listed[0]),
                2..=MAX_LISTED => format!("ranks {}", listed.join(", ")),
                many => format!("ranks {} and {} more", listed.join(", "), many - MAX_LISTED),
            })
        })
    }

    /// Another rank gets the address.
    pub fn ask(&self, shared: &impl Store) -> Result<String, Error> {
        let nonce = nonce()?;
        shared.set(&format!("{}/nonce/{}", self.prefix, self.rank), nonce.as_bytes())?;
        let address = self.wait(shared, &self.answer_to(&nonce))?.ok_or_else(|| self.absent("rank 0"))?;
        Ok(String::from_utf8_lossy(&address).into_owned())
    }

    pub fn arrive(&self, fresh: &impl Store) -> Result<(), Error> {
        fresh.set(&format!("arrived/{}", self.rank), &[])
    }

    /// Rank 0 releases the ranks that [wait for it](Self::wait_for_release).
    pub fn release(&self, fresh: &impl Store) -> Result<(), Error> {
        fresh.set("dismissed", &[])
    }

    pub fn wait_for_release(&self, fresh: &impl Store) -> Result<(), Error> {
        self.wait(fresh, "dismissed")?.map(drop).ok_or_else(|| self.absent("some ranks, which rank 0 names,"))
    }

    fn answer_to(&self, nonce: &str) -> String {
        format!("{}/answer/{nonce}", self.prefix)
    }

    fn wait(&self, store: &impl Store, key: &str) -> Result<Option<Vec<u8>>, Error> {
        self.deadline.poll(|| match store.wait(key, 4 * LONGEST_PAUSE) {
            Err(Error::Timeout { .. }) => Ok(None),
            value => value.map(Some),
        })
    }

    fn absent(&self, who: &str) -> Error {
        Error::Absent(format!(
            "{who} did not come to meet within {:.1?}\n  help: check that all {} ranks have started, or allow more time",
            self.deadline.timeout(),
            self.size
        ))
    }
}
