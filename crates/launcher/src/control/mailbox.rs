//! Asking for a snapshot or a signal through the job's checkpoint directory, from any host that shares it.
//!
//! The caller leaves `rankrun.requests/ID.ask`. The launcher renames it to `ID.taken`, and answers in `ID.answer`.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use proto::Error;
use proto::control::{ControlRequest, Response, Saved};
use snapshot::{Catalog, LockWatch};
use sys::stat::Stat;

/// How often the launcher looks. A shared file system tells nobody of a change.
pub(crate) const INTERVAL: Duration = Duration::from_millis(500);
/// How long a request may lie unseen. NFS caches a directory for up to a minute.
const PICKUP_LIMIT: Duration = Duration::from_secs(90);
/// The most requests that are taken at one look.
const MAX_REQUESTS: usize = 16;
const MAX_BYTES: u64 = 1 << 20;

/// A request that the launcher has taken.
pub(crate) struct Taken(PathBuf);

fn folder(directory: &Path) -> PathBuf {
    directory.join("rankrun.requests")
}

pub(super) fn read<T: serde::de::DeserializeOwned>(path: &Path) -> Option<T> {
    // NFS remembers that a name was missing, until it has looked at the directory again.
    Stat::fresh(path.parent()?).ok()?;
    path.symlink_metadata()
        .ok()
        .filter(|found| found.is_file() && found.uid() == rustix::process::geteuid().as_raw())?;
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(MAX_BYTES).read_to_end(&mut bytes).ok()?;
    wire::decode(&bytes).ok()
}

pub(super) fn post(path: &Path, value: &impl serde::Serialize) -> io::Result<()> {
    let draft = path.with_extension("draft");
    sys::file::fill(File::create(&draft)?, &wire::encode(value)).and_then(|()| fs::rename(draft, path))
}

/// Empties the mailbox of what was meant for an earlier launcher.
pub(crate) fn clear(directory: &Path) {
    let _ = fs::remove_dir_all(folder(directory));
}

/// Takes the requests that wait.
pub(crate) fn collect(directory: &Path) -> Vec<(ControlRequest, Taken)> {
    let _ = Stat::fresh(directory);
    let paths = fs::read_dir(folder(directory)).into_iter().flatten().flatten().map(|entry| entry.path());
    let take = |path: PathBuf| {
        let request = read(&path).filter(|request| {
            matches!(request, ControlRequest::Checkpoint { .. } | ControlRequest::Kill(_))
        })?;
        fs::rename(&path, path.with_extension("taken")).ok().map(|()| (request, Taken(path)))
    };
    paths
        .filter(|path| path.extension().is_some_and(|it| it == "ask"))
        .filter_map(take)
        .take(MAX_REQUESTS)
        .collect()
}

impl Taken {
    pub fn answer(self, reply: &Response) {
        let _ = post(&self.0.with_extension("answer"), reply);
    }
}

pub(super) fn unused(path: &Path, verb: &str) -> Error {
    let path = path.display();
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
    let directory = Catalog::open(path)?;
    let mut watch = LockWatch::new(&**directory.storage());
    let mut is_in_use = || watch.is_held(Instant::now()).unwrap_or(true);
    if !is_in_use() {
        return Err(unused(path, "is running with the checkpoint directory"));
    }
    let failed = || Error::cannot(format!("leave a request in {}", path.display()));
    let ask = folder(directory.path()).join(hex::encode(crate::random::<8>()?)).with_extension("ask");
    let _ = Stat::fresh(directory.path());
    DirBuilder::new().recursive(true).mode(0o700).create(folder(directory.path())).map_err(failed())?;
    post(&ask, request).map_err(failed())?;

    let (began, mut reply) = (Instant::now(), None);
    let outcome = loop {
        // In this order, so that an answer given just before the job ended is seen.
        let is_running = is_in_use();
        let _ = Stat::fresh(&folder(directory.path()));
        let (is_waiting, is_taken) = (ask.exists(), ask.with_extension("taken").exists());
        reply = reply.or_else(|| read(&ask.with_extension("answer")));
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
        std::thread::sleep(INTERVAL / 10);
    };
    ["ask", "taken", "answer"].into_iter().for_each(|kind| drop(fs::remove_file(ask.with_extension(kind))));
    outcome
}
