//! Reading a rank's values: at once where the store can answer, and otherwise after a fetch.

use std::time::Duration;

use bytes::Bytes;
use plan::Rank;
use serde::{Deserialize, Serialize};

use crate::output::Output;
use crate::server::{Caller, Refusal, Server};

/// Why a rank's data could not be fetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FetchError {
    /// The rank ended without committing.
    Gone,
    /// The time given in [`Output::Fetch`] ran out.
    TimedOut,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Get {
    pub caller: Caller,
    /// `None` asks for all of the rank's values.
    pub key: Option<Bytes>,
    pub timeout: Option<Duration>,
    pub mode: Mode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Mode {
    Wait,
    /// A key that this host has never seen is not looked for elsewhere.
    Immediate,
    /// The rank's host is asked even if our copy seems current.
    Refresh,
    /// The same, by the separate command that libpmix 5 has for it, whose reply has another form.
    RefreshCommand,
}

/// The gets that wait on the one fetch of a rank's data.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Wanted {
    /// Those that came before the fetch began, so that its answer is theirs.
    early: Vec<Get>,
    /// Those that came after. The answer may have left before what they ask for was committed.
    late: Vec<Get>,
    timeout: Option<Duration>,
}

impl Server {
    /// Answers `get` now or later. `rank` is one of the job's.
    pub(crate) fn get(&mut self, rank: Rank, get: Get) {
        if self.is_settled(rank, &get) {
            return self.answer_get(rank, &get);
        }
        if let Err(refusal) = self.hold(&get.caller) {
            return self.answer_pmix(&get.caller, Err(refusal));
        }
        match self.wanted.get_mut(&rank) {
            Some(wanted) => wanted.late.push(get),
            None => self.fetch(rank, vec![get]),
        }
    }

    /// Whether waiting could not improve the answer.
    fn is_settled(&self, rank: Rank, get: &Get) -> bool {
        let table = self.store.table(rank);
        if let Some(local) = self.local.get(&rank) {
            return table.is_some() || local.exited || get.mode == Mode::Immediate || rank == get.caller.rank;
        }
        let has_key = table.is_some_and(|table| get.key.as_ref().is_none_or(|key| table.get(key).is_some()));
        match get.mode {
            Mode::Wait | Mode::Immediate if has_key => self.is_current(rank),
            Mode::Immediate => true,
            // The command has no timeout, and would hang on a rank that never commits.
            Mode::RefreshCommand => table.is_none(),
            Mode::Wait | Mode::Refresh => false,
        }
    }

    pub(crate) fn is_current(&self, rank: Rank) -> bool {
        self.store.is_current(rank, self.job.placement.host_of(rank))
    }

    fn fetch(&mut self, rank: Rank, gets: Vec<Get>) {
        let timeout = gets.iter().filter_map(|get| get.timeout).min();
        self.wanted.insert(rank, Wanted { early: gets, late: Vec::new(), timeout });
        self.outbox.push(Output::Fetch { rank, timeout });
    }

    /// Answers the gets for `rank` that need wait no longer. The fetch stays out until it is answered.
    pub(crate) fn retry_gets(&mut self, rank: Rank) {
        let Some(mut wanted) = self.wanted.remove(&rank) else { return };
        for gets in [&mut wanted.early, &mut wanted.late] {
            gets.retain(|get| {
                let settled = self.is_settled(rank, get);
                if settled {
                    self.release(&get.caller);
                    self.answer_get(rank, get);
                }
                !settled
            });
        }
        self.wanted.insert(rank, wanted);
    }

    /// Answers an [`Output::Fetch`].
    pub fn fetched(&mut self, rank: Rank, result: Result<Bytes, FetchError>) {
        if !self.wanted.contains_key(&rank) {
            return;
        }
        let result = result.and_then(|data| self.absorb(&data).ok_or(FetchError::Gone));
        self.retry_gets(rank);
        let Some(Wanted { early, late, timeout }) = self.wanted.remove(&rank) else { return };
        let mut again = Vec::new();
        let gets = early.into_iter().map(|get| (get, true)).chain(late.into_iter().map(|get| (get, false)));
        for (mut get, is_early) in gets {
            if is_early && result == Err(FetchError::TimedOut) {
                get.timeout = get.timeout.map(|limit| limit.saturating_sub(timeout.unwrap_or(limit)));
            }
            let refusal = match result {
                Ok(_) if is_early => None,
                Err(FetchError::Gone) => Some(Refusal::NotFound),
                Err(FetchError::TimedOut) if get.timeout == Some(Duration::ZERO) => Some(Refusal::TimedOut),
                Ok(_) | Err(FetchError::TimedOut) => {
                    again.push(get);
                    continue;
                }
            };
            self.release(&get.caller);
            match refusal {
                Some(refusal) => self.answer_pmix(&get.caller, Err(refusal)),
                None => self.answer_get(rank, &get),
            }
        }
        if !again.is_empty() {
            self.fetch(rank, again);
        }
    }
}
