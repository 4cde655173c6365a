//! Asking for a snapshot or a signal through the job's checkpoint directory, from any host that shares it.
//!
//! The caller leaves `rankrun.requests/ID.ask`. The launcher replaces it with `ID.taken`, and answers in `ID.answer`.

use std::path::Path;
use std::time::{Duration, Instant};

use proto::Error;
use proto::control::{ControlRequest, Response, Saved};
use snapshot::storage::is_url;
use snapshot::{Catalog, LockWatch};

use crate::location::Location;

const FOLDER: &str = "rankrun.requests";
/// How long a request may lie unseen. NFS caches a directory for up to a minute.
const PICKUP_LIMIT: Duration = Duration::from_secs(90);
/// The most requests that are taken at one look.
const MAX_REQUESTS: usize = 16;
const MAX_BYTES: u64 = 1 << 20;

/// A request that the launcher has taken, by its id.
pub(crate) struct Taken(Catalog, String);

/// How often the launcher looks. A shared file system tells nobody of a change, and an object store charges for each look.
pub(crate) fn interval(directory: &Catalog) -> Duration {
    Duration::from_millis(if is_url(directory.path()) { 2000 } else { 500 })
}

fn key(id: &str, kind: &str) -> String {
    format!("{FOLDER}/{id}.{kind}")
}

pub(super) fn read<T: serde::de::DeserializeOwned>(directory: &Catalog, key: &str) -> Option<T> {
    wire::decode(&directory.storage().get(key, MAX_BYTES).ok()??).ok()
}

pub(super) fn post(
    directory: &Catalog,
    key: &str,
    value: &impl serde::Serialize,
) -> Result<(), snapshot::Error> {
    directory.storage().put(key, &wire::encode(value))
}

/// Empties the mailbox of what was meant for an earlier launcher.
pub(crate) fn clear(directory: &Catalog) {
    let _ = directory.storage().delete(FOLDER);
}

/// Takes the requests that wait.
pub(crate) fn collect(directory: &Catalog) -> Vec<(ControlRequest, Taken)> {
    let (storage, names) = (directory.storage(), directory.storage().list(FOLDER).unwrap_or_default());
    let take = |id: &str| {
        let request = read(directory, &key(id, "ask")).filter(|request| {
            matches!(request, ControlRequest::Checkpoint { .. } | ControlRequest::Kill(_))
        })?;
        storage.put(&key(id, "taken"), &[]).and_then(|()| storage.delete(&key(id, "ask"))).ok()?;
        Some((request, Taken(directory.clone(), id.into())))
    };
    names.iter().filter_map(|name| take(name.strip_suffix(".ask")?)).take(MAX_REQUESTS).collect()
}

impl Taken {
    pub fn answer(self, reply: &Response) {
        let _ = post(&self.0, &key(&self.1, "answer"), reply);
    }
}

pub(super) fn unused(path: &Path, verb: &str) -> Error {
    let path = proto::text::typed(path);
    Error::launcher(format!("no job {verb} {path}"))
        .help(format!("`rankrun inspect {path}` lists the snapshots that it has"))
}

/// Has the job that writes to the checkpoint directory at `path` saved, and with `stop`, stopped.
pub fn checkpoint(path: &Path, stop: bool) -> Result<Saved, Error> {
    let reply =
        ask(path, &ControlRequest::Checkpoint { stop }, |reply| stop && matches!(reply, Response::Saved(_)))?;
    super::saved(reply.ok_or_else(|| unused(path, "is running any more with the checkpoint directory"))?)
}

/// Like [`RunningJob::kill`](super::RunningJob::kill), for the job that writes to the checkpoint directory at `path`.
pub fn kill(path: &Path, signal: i32) -> Result<(), Error> {
    match ask(path, &ControlRequest::Kill(signal), |_| false)? {
        Some(Response::Refused(why)) => Err(why.during("the job cannot do that")),
        _ => Ok(()),
    }
}

/// Returns the answer, or `None` if the job has ended without one. After an answer that `is_last`, it waits for that end.
fn ask(
    path: &Path,
    request: &ControlRequest,
    is_last: impl Fn(&Response) -> bool,
) -> Result<Option<Response>, Error> {
    let directory = Location::open(path)?;
    let mut watch = LockWatch::new(&**directory.storage());
    let mut is_in_use = || watch.is_held(Instant::now()).unwrap_or(true);
    if !is_in_use() {
        return Err(unused(path, "is running with the checkpoint directory"));
    }
    let (id, storage) = (hex::encode(crate::random::<8>()?), directory.storage());
    let [ask, taken, answer] = ["ask", "taken", "answer"].map(|kind| key(&id, kind));
    let left = post(&directory, &ask, request);
    left.map_err(|error| Error::from(error).during(format!("cannot leave a request in {}", path.display())))?;

    let (began, mut reply) = (Instant::now(), None);
    let outcome = loop {
        // In this order, so that an answer given just before the job ended is seen.
        let is_running = is_in_use();
        let [is_waiting, is_taken] = [&ask, &taken].map(|key| !matches!(storage.open(key), Ok(None)));
        reply = reply.or_else(|| read(&directory, &answer));
        if !is_running && is_waiting {
            break Err(unused(path, "is running with the checkpoint directory"));
        // A new launcher empties the mailbox.
        } else if !is_running
            || !is_waiting && !is_taken
            || reply.as_ref().is_some_and(|reply| !is_last(reply))
        {
            break Ok(reply);
        } else if began.elapsed() > PICKUP_LIMIT && is_waiting {
            break Err(unused(path, "has taken the request in"));
        }
        std::thread::sleep(interval(&directory) / 10);
    };
    [ask, taken, answer].iter().for_each(|key| drop(storage.delete(key)));
    outcome
}
