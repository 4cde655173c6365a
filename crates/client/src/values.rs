//! The job's store: values that ranks put, and fences after which all can count on them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hub::frame;
use hub::protocol::{Fate, Key, Query, Refusal, Request};
use plan::{Rank, RankSet};

use crate::line::Line;
use crate::messages::check_length;
use crate::{Error, Job, Result};

/// After this long, a fence has the hosts asked whether a member has exited.
const SLOW_FENCE: Duration = Duration::from_millis(500);

impl Job {
    /// Gives a key of this rank's a value. It stays until the job ends, also once this rank has.
    ///
    /// ```
    /// # let job = rankrun_client::Job::current()?;
    /// job.put("port", b"4000")?;
    /// job.fence(None, true, None)?;
    /// for rank in 0..job.size() {
    ///     assert_eq!(job.get(rank, "port", None)?, "4000");
    /// }
    /// assert_eq!(job.try_get(0, "colour")?, None);
    /// # Ok::<(), rankrun_client::Error>(())
    /// ```
    pub fn put(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.put(Key { owner: Some(self.0.rank), name: key.into() }, value)
    }

    /// The value of a key of `rank`, as soon as it has one. It is no older than the last fence with that rank.
    pub fn get(&self, rank: u32, key: &str, timeout: impl Into<Option<Duration>>) -> Result<Bytes> {
        let query = Query::Get { key: self.key(rank, key)?, waits: true };
        let value = self.0.query(query, &[], timeout.into(), || format!("rank {rank} to put {key:?}"))?;
        Ok(value.unwrap_or_default())
    }

    /// The same, or `None` if it has no value yet.
    pub fn try_get(&self, rank: u32, key: &str) -> Result<Option<Bytes>> {
        self.0.query(Query::Get { key: self.key(rank, key)?, waits: false }, &[], None, String::new)
    }

    /// Waits until all of `ranks`, or with `None` all of the job's, have called this with the same ranks.
    ///
    /// With `collect`, their values are brought to every member's host at once. Without, each get fetches its own.
    /// A rank whose call has timed out still counts as having joined.
    pub fn fence(
        &self,
        ranks: Option<&[u32]>,
        collect: bool,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<()> {
        let ranks =
            ranks.map_or(RankSet::all(self.size()), |ranks| ranks.iter().copied().map(Rank).collect());
        let (timeout, what) = (timeout.into(), || format!("ranks {ranks} to join a fence"));
        let call = self.0.call(|id| Request::Fence { id, ranks: ranks.clone(), collect }, &[])?;
        let first = timeout.map_or(SLOW_FENCE, |timeout| timeout.min(SLOW_FENCE));
        match call.reply(Some(first), None, what) {
            Err(Error::Timeout { .. }) => {
                self.0.change(|state| state.request(&Request::Inquire(ranks.clone())))
            }
            outcome => return outcome.map(drop),
        }
        match (call.reply(timeout.map(|timeout| timeout - first), None, what), timeout) {
            (Err(Error::Timeout { what, .. }), Some(timeout)) => Err(Error::Timeout { what, timeout }),
            (outcome, _) => outcome.map(drop),
        }
    }

    /// The job's keys that belong to no rank, as a place to meet. They are empty whenever the program starts.
    ///
    /// ```
    /// # let job = rankrun_client::Job::current()?;
    /// job.store().set("leader", b"0")?;
    /// assert_eq!(job.store().get("leader")?.unwrap(), b"0");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn store(&self) -> Arc<dyn store::Store> {
        Arc::new(SharedKeys(self.0.clone()))
    }

    fn key(&self, rank: u32, name: &str) -> Result<Key> {
        Ok(Key { owner: Some(self.0.lock().peer(rank)?), name: name.into() })
    }
}

/// A request whose reply is waited for.
struct Call<'a> {
    line: &'a Arc<Line>,
    id: u64,
}

impl Line {
    fn call(self: &Arc<Self>, request: impl FnOnce(u64) -> Request, payload: &[u8]) -> Result<Call<'_>> {
        self.check_process()?;
        check_length(payload.len())?;
        self.change(|state| {
            let id = state.new_id();
            state.replies.insert(id, None);
            state.unwritten.push_back(frame::whole(&request(id), &[payload]));
            Ok(Call { line: self, id })
        })
    }

    /// The reply's payload, or `None` for a key without a value.
    pub(crate) fn query(
        self: &Arc<Self>,
        query: Query,
        payload: &[u8],
        timeout: Option<Duration>,
        what: impl FnOnce() -> String,
    ) -> Result<Option<Bytes>> {
        let home = match &query {
            Query::Ping(rank) => Some(*rank),
            Query::Put(key) | Query::Get { key, .. } => key.owner,
            Query::Forget(_) => None,
        };
        let call = self.call(|id| Request::Ask(id, query.clone()), payload)?;
        call.reply(timeout, Some(home), what).inspect_err(|error| {
            if matches!(error, Error::Timeout { .. } | Error::Interrupted) {
                self.change(|state| state.request(&Request::Ask(call.id, Query::Forget(query.into()))));
            }
        })
    }

    fn put(self: &Arc<Self>, key: Key, value: &[u8]) -> Result<()> {
        self.query(Query::Put(key), value, None, String::new).map(drop)
    }
}

impl Call<'_> {
    /// `home` is the rank whose host is to reply, or `Some(None)` if that may be any.
    fn reply(
        &self,
        timeout: Option<Duration>,
        home: Option<Option<Rank>>,
        what: impl FnOnce() -> String,
    ) -> Result<Option<Bytes>> {
        let known = self.line.lock().ends.losses.len();
        self.line.wait(timeout, what, |state| match state.replies.get_mut(&self.id)?.take() {
            Some(Ok(payload)) => Some(Ok(Some(payload))),
            Some(Err(Refusal::NotFound)) => Some(Ok(None)),
            Some(Err(refusal)) => Some(Err(Error::refused(refusal))),
            // The hub refuses by itself what is for a host that was lost before.
            None => state.ends.losses[known..].iter().filter(|loss| loss.fate == Fate::HostLost).find_map(
                |loss| {
                    let rank = home?
                        .map_or(loss.ranks.iter().next(), |rank| loss.ranks.contains(rank).then_some(rank))?;
                    Some(Err(Error::dead(rank, loss)))
                },
            ),
        })
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.line.lock().replies.remove(&self.id);
    }
}

struct SharedKeys(Arc<Line>);

impl SharedKeys {
    fn read(
        &self,
        name: &str,
        timeout: Option<Duration>,
    ) -> std::result::Result<Option<Vec<u8>>, store::Error> {
        let query = Query::Get { key: Key { owner: None, name: name.into() }, waits: timeout.is_some() };
        match self.0.query(query, &[], timeout, String::new) {
            Ok(value) => Ok(value.map(Vec::from)),
            Err(Error::Timeout { .. }) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

impl store::Store for SharedKeys {
    fn set(&self, key: &str, value: &[u8]) -> std::result::Result<(), store::Error> {
        Ok(self.0.put(Key { owner: None, name: key.into() }, value)?)
    }

    fn get(&self, key: &str) -> std::result::Result<Option<Vec<u8>>, store::Error> {
        self.read(key, None)
    }

    fn wait(&self, key: &str, timeout: Duration) -> std::result::Result<Vec<u8>, store::Error> {
        match self.read(key, Some(timeout))? {
            Some(value) => Ok(value),
            // A value that is there is given however short the timeout, and however slow the way to it.
            None => self.get(key)?.ok_or_else(|| store::Error::timeout(key, timeout)),
        }
    }
}

impl From<Error> for store::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid(why) => Self::Invalid(why),
            Error::Interrupted => Self::Interrupted,
            error => Self::other(error),
        }
    }
}
