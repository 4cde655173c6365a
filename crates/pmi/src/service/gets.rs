//! The gets that the store cannot answer yet, and the fetches that they wait for. A rank has one fetch at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use plan::Rank;

use crate::client::Get;
use crate::error::{FetchError, Refusal};
use crate::output::{Outbox, Output};
use crate::saved;

#[derive(Debug, Default)]
pub(super) struct Gets(BTreeMap<Rank, Fetch>);

#[derive(Debug)]
struct Fetch {
    /// The gets that came before the fetch began. Its data answers them.
    early: Vec<Get>,
    /// The gets that came later. The data may have left its host before their keys were committed.
    late: Vec<Get>,
    timeout: Option<Duration>,
}

impl Gets {
    /// The ranks whose data is being fetched.
    pub fn ranks(&self) -> impl ExactSizeIterator<Item = Rank> {
        self.0.keys().copied()
    }

    pub fn is_fetching(&self, rank: Rank) -> bool {
        self.0.contains_key(&rank)
    }

    /// Has `get` wait for the data of `rank`, and fetches that unless a fetch is under way.
    pub fn add(&mut self, rank: Rank, get: Get, outbox: &mut Outbox) {
        match self.0.get_mut(&rank) {
            Some(fetch) => fetch.late.push(get),
            None => self.fetch(rank, vec![get], outbox),
        }
    }

    fn fetch(&mut self, rank: Rank, gets: Vec<Get>, outbox: &mut Outbox) {
        let timeout = gets.iter().filter_map(|get| get.timeout).min();
        self.0.insert(rank, Fetch { early: gets, late: Vec::new(), timeout });
        outbox.push(Output::Fetch { rank, timeout });
    }

    /// Takes out the gets for `rank` that are ready. The fetch stays under way, even if no get is left.
    pub fn take_if(&mut self, rank: Rank, is_ready: impl Fn(&Get) -> bool) -> Vec<Get> {
        let Some(Fetch { early, late, .. }) = self.0.get_mut(&rank) else { return Vec::new() };
        early.extract_if(.., |get| is_ready(get)).chain(late.extract_if(.., |get| is_ready(get))).collect()
    }

    /// Ends the fetch of `rank`. Returns the gets that end with it, and fetches again for the others.
    pub fn end_fetch(
        &mut self,
        rank: Rank,
        result: Result<(), FetchError>,
        outbox: &mut Outbox,
    ) -> Vec<(Get, Result<(), Refusal>)> {
        let Some(Fetch { early, late, timeout }) = self.0.remove(&rank) else { return Vec::new() };
        let (mut ended, mut again) = (Vec::new(), Vec::new());
        let gets = early.into_iter().map(|get| (get, true)).chain(late.into_iter().map(|get| (get, false)));
        for (mut get, is_early) in gets {
            if is_early && result == Err(FetchError::TimedOut) {
                get.timeout = get.timeout.map(|limit| limit.saturating_sub(timeout.unwrap_or(limit)));
            }
            match result {
                Ok(()) if is_early => ended.push((get, Ok(()))),
                Err(FetchError::Gone) => ended.push((get, Err(Refusal::NotFound))),
                Err(FetchError::TimedOut) if get.timeout == Some(Duration::ZERO) => {
                    ended.push((get, Err(Refusal::TimedOut)))
                }
                Ok(()) | Err(FetchError::TimedOut) => again.push(get),
            }
        }
        if !again.is_empty() {
            self.fetch(rank, again, outbox);
        }
        ended
    }

    pub fn save(&self) -> BTreeMap<Rank, saved::Fetch> {
        let fetches = self.0.iter().map(|(&rank, Fetch { early, late, timeout })| {
            (rank, saved::Fetch { early: early.clone(), late: late.clone(), timeout: *timeout })
        });
        fetches.collect()
    }

    pub fn restore(fetches: BTreeMap<Rank, saved::Fetch>) -> Self {
        let fetches = fetches
            .into_iter()
            .map(|(rank, saved::Fetch { early, late, timeout })| (rank, Fetch { early, late, timeout }));
        Self(fetches.collect())
    }
}
