//! Passes a word from rank 0 to the other ranks, through a store that may hold the keys of earlier runs.
//!
//! Each rank leaves a nonce at the *door*, and believes only the answer to that nonce. The word leads to a
//! *room*, a store that is new, where the rank says that it has arrived. Rank 0 cannot tell an old nonce from a
//! new one, so it answers whichever it finds until then.

use std::collections::BTreeMap;

use crate::nonce::nonce;
use crate::patience::{LONGEST_PAUSE, Vigil};
use crate::{Error, Store};

/// How many of the missing ranks an error lists.
const MAX_LISTED: usize = 16;

pub(super) struct RollCall<'a> {
    pub rank: u32,
    pub vigil: Vigil<'a>,
    size: u32,
    prefix: String,
}

impl<'a> RollCall<'a> {
    pub fn new(job: &str, rank: u32, size: u32, vigil: Vigil<'a>) -> Self {
        Self { rank, vigil, size, prefix: format!("rankrun/door/{job}") }
    }

    /// Rank 0 gives `word` to every rank, and returns when all are in the room.
    pub fn summon(&self, door: &impl Store, word: &str, room: &impl Store) -> Result<(), Error> {
        let mut missing: BTreeMap<u32, Option<Vec<u8>>> = (1..self.size).map(|rank| (rank, None)).collect();
        let all_came = self.vigil.poll(|| {
            for (rank, answered) in std::mem::take(&mut missing) {
                // In this order: a rank that has arrived may have left the nonce of its next meeting.
                let nonce = door.get(&format!("{}/nonce/{rank}", self.prefix))?;
                if room.get(&format!("arrived/{rank}"))?.is_some() {
                    continue;
                }
                if let Some(new) = nonce.as_ref().filter(|_| nonce != answered) {
                    door.set(&self.answer_to(&String::from_utf8_lossy(new)), word.as_bytes())?;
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

    /// Another rank gets the word.
    pub fn ask(&self, door: &impl Store) -> Result<String, Error> {
        let nonce = nonce()?;
        door.set(&format!("{}/nonce/{}", self.prefix, self.rank), nonce.as_bytes())?;
        let word = self.wait(door, &self.answer_to(&nonce))?.ok_or_else(|| self.absent("rank 0"))?;
        Ok(String::from_utf8_lossy(&word).into_owned())
    }

    pub fn arrive(&self, room: &impl Store) -> Result<(), Error> {
        room.set(&format!("arrived/{}", self.rank), &[])
    }

    /// Rank 0 lets those go on who [wait for it](Self::await_dismissal).
    pub fn dismiss(&self, room: &impl Store) -> Result<(), Error> {
        room.set("dismissed", &[])
    }

    pub fn await_dismissal(&self, room: &impl Store) -> Result<(), Error> {
        self.wait(room, "dismissed")?.map(drop).ok_or_else(|| self.absent("some ranks, which rank 0 names,"))
    }

    fn answer_to(&self, nonce: &str) -> String {
        format!("{}/answer/{nonce}", self.prefix)
    }

    fn wait(&self, store: &impl Store, key: &str) -> Result<Option<Vec<u8>>, Error> {
        self.vigil.poll(|| match store.wait(key, 4 * LONGEST_PAUSE) {
            Err(Error::Timeout { .. }) => Ok(None),
            value => value.map(Some),
        })
    }

    fn absent(&self, who: &str) -> Error {
        Error::Absent(format!(
            "{who} did not come to meet within {:.1?}\n  help: check that all {} ranks have started, or allow more time",
            self.vigil.timeout(),
            self.size
        ))
    }
}
