//! The job's store: values that ranks put, and fences after which all can count on them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hub::protocol::{Ending, EndingKind, Key, Query, Refusal, Request};
use plan::{Rank, RankSet};

use super::Job;
use crate::connection::Connection;
use crate::error::{Error, Result};
use crate::message::check_length;

/// After this long in a fence, a rank has its hub ask the other hosts whether a member has exited.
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
        put(&self.connection, Key { owner: Some(self.connection.rank()), name: key.into() }, value)
    }

    /// The value of a key of `rank`, as soon as it has one. It is no older than the last fence with that rank.
    pub fn get(&self, rank: u32, key: &str, timeout: impl Into<Option<Duration>>) -> Result<Bytes> {
        let get = Query::Get { key: self.key(rank, key)?, waits: true };
        let value =
            query(&self.connection, get, &[], timeout.into(), || format!("rank {rank} to put {key:?}"))?;
        Ok(value.unwrap_or_default())
    }

    /// The same, or `None` if it has no value yet.
    pub fn try_get(&self, rank: u32, key: &str) -> Result<Option<Bytes>> {
        query(
            &self.connection,
            Query::Get { key: self.key(rank, key)?, waits: false },
            &[],
            None,
            String::new,
        )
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
        let call =
            Call::begin(&self.connection, |id| Request::Fence { id, ranks: ranks.clone(), collect }, &[])?;
        let first = timeout.map_or(SLOW_FENCE, |timeout| timeout.min(SLOW_FENCE));
        match call.reply(Some(first), |_| None, what) {
            Err(Error::Timeout { .. }) => {
                self.connection.change(|state| state.request(&Request::CheckFence(ranks.clone())))
            }
            outcome => return outcome.map(drop),
        }
        match (call.reply(timeout.map(|timeout| timeout - first), |_| None, what), timeout) {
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
        Arc::new(SharedKeys(self.connection.clone()))
    }

    fn key(&self, rank: u32, name: &str) -> Result<Key> {
        Ok(Key { owner: Some(self.connection.with(|state| state.peers().check(rank))?), name: name.into() })
    }
}

/// The reply's payload, or `None` for a key without a value. `what` is for the message after a timeout.
pub(super) fn query(
    connection: &Arc<Connection>,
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
    // A key with no owner may live on any host.
    let needed = |loss: &Ending| {
        home.map_or(loss.ranks.iter().next(), |rank| loss.ranks.contains(rank).then_some(rank))
    };
    let call = Call::begin(connection, |id| Request::Ask(id, query.clone()), payload)?;
    call.reply(timeout, needed, what).inspect_err(|error| {
        if matches!(error, Error::Timeout { .. } | Error::Interrupted) {
            connection.change(|state| state.request(&Request::Ask(call.id, Query::Forget(query.into()))));
        }
    })
}

fn put(connection: &Arc<Connection>, key: Key, value: &[u8]) -> Result<()> {
    query(connection, Query::Put(key), value, None, String::new).map(drop)
}

/// A request whose reply is waited for.
struct Call<'a> {
    connection: &'a Arc<Connection>,
    id: u64,
}

impl<'a> Call<'a> {
    fn begin(
        connection: &'a Arc<Connection>,
        with_id: impl FnOnce(u64) -> Request,
        payload: &[u8],
    ) -> Result<Self> {
        connection.check_process()?;
        check_length(payload.len())?;
        Ok(Self { connection, id: connection.change(|state| state.begin_call(with_id, payload)) })
    }

    /// Waits for the reply. If a host is lost meanwhile, `needed` names a rank there if the reply was to come from it.
    fn reply(
        &self,
        timeout: Option<Duration>,
        needed: impl Fn(&Ending) -> Option<Rank>,
        what: impl FnOnce() -> String,
    ) -> Result<Option<Bytes>> {
        // The hub itself refuses a request for a host that was lost before.
        let known = self.connection.with(|state| state.peers().losses().len());
        self.connection.wait(timeout, what, |state| match state.take_reply(self.id) {
            Some(Ok(payload)) => Some(Ok(Some(payload))),
            Some(Err(Refusal::NotFound)) => Some(Ok(None)),
            Some(Err(refusal)) => Some(Err(Error::refused(refusal))),
            None => {
                let mut lost_hosts =
                    state.peers().losses()[known..].iter().filter(|loss| loss.kind == EndingKind::HostLost);
                lost_hosts.find_map(|loss| Some(Err(Error::dead(needed(loss)?, loss))))
            }
        })
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.connection.with(|state| state.end_call(self.id));
    }
}

struct SharedKeys(Arc<Connection>);

impl SharedKeys {
    fn read(
        &self,
        name: &str,
        timeout: Option<Duration>,
    ) -> std::result::Result<Option<Vec<u8>>, store::Error> {
        let get = Query::Get { key: Key { owner: None, name: name.into() }, waits: timeout.is_some() };
        match query(&self.0, get, &[], timeout, String::new) {
            Ok(value) => Ok(value.map(Vec::from)),
            Err(Error::Timeout { .. }) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

impl store::Store for SharedKeys {
    fn set(&self, key: &str, value: &[u8]) -> std::result::Result<(), store::Error> {
        Ok(put(&self.0, Key { owner: None, name: key.into() }, value)?)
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
