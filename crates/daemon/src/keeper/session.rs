//! What the keeper's parts share: the job, the way to the daemon, and what the job has on this machine.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use plan::HostId;
use proto::{Error, Spec};
use snapshot::SharedStorage;

use super::channel::Channel;
use super::cleanup::CleanupList;
use super::messages::Notice;
use crate::reply::ReplyTo;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
/// How long an earlier attempt of the job on this machine gets to clear up.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) struct Session {
    spec: Rc<Spec>,
    host: Option<HostId>,
    channel: Channel,
    cleanup: CleanupList,
    /// Holds what is on its way to or from a launcher whose directory this host does not share.
    scratch: Option<PathBuf>,
    /// Kept until the job's files are removed, since its next attempt here will use the same names.
    claim: Option<UnixDatagram>,
    last_progress: Instant,
    storage: Option<SharedStorage>,
}

impl Session {
    pub fn new(spec: Rc<Spec>, host: Option<HostId>, channel: Channel, cleanup: CleanupList) -> Self {
        Self {
            spec,
            host,
            channel,
            cleanup,
            scratch: None,
            claim: None,
            last_progress: Instant::now(),
            storage: None,
        }
    }

    pub fn spec(&self) -> &Rc<Spec> {
        &self.spec
    }

    /// Fails in a root without ranks, which gets no request that needs a host.
    pub fn host(&self) -> io::Result<HostId> {
        self.host.ok_or_else(out_of_turn)
    }

    /// Where parts are written and read, if this host shares that.
    pub fn storage(&mut self) -> Result<SharedStorage, Error> {
        let storage = self.storage.take().map_or_else(|| crate::checkpoints::storage(&self.spec), Ok)?;
        Ok(self.storage.insert(storage).clone())
    }

    /// The job's private directory on this host.
    pub fn directory(&self) -> &Path {
        self.cleanup.session()
    }

    pub fn cleanup(&mut self) -> &mut CleanupList {
        &mut self.cleanup
    }

    pub fn channel(&mut self) -> &mut Channel {
        &mut self.channel
    }

    pub fn tell(&mut self, notice: &Notice) {
        self.channel.queue(notice, Vec::new());
    }

    /// Passes the progress of a request on to the daemon, now and then.
    pub fn progress(&mut self, reply_to: ReplyTo) -> impl FnMut(u64, u64) {
        let Self { channel, last_progress: last, .. } = self;
        move |done, total| {
            if last.elapsed() >= PROGRESS_INTERVAL && channel.flush().is_ok() && channel.is_flushed() {
                *last = Instant::now();
                channel.queue(&Notice::Progress(reply_to, done, total), Vec::new());
                let _ = channel.flush();
            }
        }
    }

    /// Has `path`, which the keeper has made, removed at the end, by the daemon if the keeper dies.
    pub fn own(&mut self, path: PathBuf) {
        self.tell(&Notice::Created(path.clone().into()));
        self.cleanup.own(path);
    }

    /// A private directory with room for large files.
    pub fn scratch(&mut self) -> io::Result<PathBuf> {
        if let Some(scratch) = &self.scratch {
            return Ok(scratch.clone());
        }
        let scratch = self.cleanup.make_scratch()?;
        self.own(scratch.clone());
        Ok(self.scratch.insert(scratch).clone())
    }

    /// Whether this host has had to be sent anything of the checkpoint directory's.
    pub fn has_scratch(&self) -> bool {
        self.scratch.is_some()
    }

    /// Marks this machine as the one where this host of the job runs, once no earlier attempt does.
    pub fn claim(&mut self) -> Result<(), Error> {
        let Some(host) = self.host.filter(|_| self.spec.is_savable() && self.claim.is_none()) else {
            return Ok(());
        };
        let name =
            format!("rankrun-host/{}/{}/{}", rustix::process::geteuid().as_raw(), self.spec.job.id, host.0);
        let deadline = Instant::now() + CLAIM_TIMEOUT;
        while self.claim.is_none() {
            match SocketAddr::from_abstract_name(&name).and_then(|address| UnixDatagram::bind_addr(&address))
            {
                Ok(claim) => self.claim = Some(claim),
                Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(5)),
                Err(_) => {
                    return Err(Error::failed(
                        "cannot restart",
                        "the job is still running there",
                        "end it first",
                    ));
                }
            }
        }
        Ok(())
    }

    pub fn release_claim(&mut self) {
        self.claim = None;
    }
}

pub(super) fn out_of_turn() -> io::Error {
    io::Error::other("a request came out of turn")
}
