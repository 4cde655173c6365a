//! How a host that has joined a job shows that it shares the leader's checkpoint directory.
//!
//! The root leaves random bytes there, and sends them to nobody. A follower that can read them could write the journal
//! and the snapshots itself, so nothing is lost by believing it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;

use bytes::Bytes;
use proto::{Bootstrap, Starter};
use wire::DaemonId;

const FILE: &str = "rankrun.token";

/// The job's token, as this host finds it. `None` in a job that needs none, and on a follower that cannot read it.
///
/// The root calls this before any other daemon is started.
pub(crate) fn establish(bootstrap: &Bootstrap) -> io::Result<Option<Bytes>> {
    let Bootstrap { spec, identity, .. } = bootstrap;
    let Some(directory) = spec.attempt.checkpoints.as_ref().filter(|_| spec.attempt.starter == Starter::Join)
    else {
        return Ok(None);
    };
    if identity.daemon != DaemonId::ROOT {
        return Ok(fs::read(directory.join(FILE)).ok().map(Bytes::from));
    }
    let mut token = [0; 32];
    getrandom::fill(&mut token)?;
    // In place, since NFS may go on finding the old file under a name that was renamed over.
    let mut file =
        File::options().write(true).create(true).truncate(false).mode(0o600).open(directory.join(FILE))?;
    file.write_all(&token)?;
    file.sync_all()?;
    Ok(Some(token.to_vec().into()))
}

/// Compares in constant time.
pub(crate) fn matches(token: &[u8], shown: &[u8]) -> bool {
    blake3::hash(token) == blake3::hash(shown)
}
