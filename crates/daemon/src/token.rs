//! How a host that has joined a job shows that it shares the leader's checkpoint directory.
//!
//! The root leaves random bytes there, and sends them to nobody. A follower that can read them could write the journal
//! and the snapshots itself, so nothing is lost by believing it.

use bytes::Bytes;
use proto::{Bootstrap, Error, Starter};
use wire::DaemonId;

const KEY: &str = "rankrun.token";

/// The job's token, as this host finds it. `None` in a job that needs none, and on a follower that cannot read it.
///
/// The root calls this before any other daemon is started.
pub(crate) fn establish(Bootstrap { spec, identity, .. }: &Bootstrap) -> Result<Option<Bytes>, Error> {
    if spec.attempt.checkpoints.is_none() || spec.attempt.starter != Starter::Join {
        return Ok(None);
    }
    let (storage, mut token) = (crate::checkpoints::storage(spec)?, [0; 32]);
    if identity.daemon != DaemonId::ROOT {
        return Ok(storage.get(KEY, token.len() as u64).ok().flatten().map(Bytes::from));
    }
    getrandom::fill(&mut token).map_err(Error::cannot("get random bytes"))?;
    storage.put(KEY, &token)?;
    Ok(Some(token.to_vec().into()))
}

/// Compares in constant time.
pub(crate) fn matches(token: &[u8], shown: &[u8]) -> bool {
    blake3::hash(token) == blake3::hash(shown)
}
