//! Outside rankrun, a hub on a thread makes the program a job of one rank.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use hub::protocol::JobInfo;
use hub::{Hub, Output};
use plan::RankSet;

use crate::error::{Error, Result};
use crate::threads;

/// The id of such a job.
pub(crate) const ID: &str = "alone";

/// Starts the hub, and returns the connection to it.
pub(crate) fn serve() -> Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair().map_err(Error::detached("make a socket"))?;
    threads::spawn_service("rankrun-hub", move || drop(run(theirs)))?;
    Ok(ours)
}

fn run(socket: UnixStream) -> io::Result<()> {
    let (host, ranks) = (rustix::system::uname().nodename().to_string_lossy().into_owned(), RankSet::all(1));
    let job = JobInfo {
        id: ID.into(),
        size: 1,
        hosts: vec![(host.clone(), ranks.clone())],
        restarts: 0,
        mode: None,
    };
    let mut hub = Hub::new(job, host, &ranks, 0..0);
    let client = hub.connect().ok_or(io::ErrorKind::ConnectionRefused)?;
    // Writing has a thread of its own. The library may be writing too, and reads nothing meanwhile.
    let (unsent, queue) = std::sync::mpsc::channel::<bytes::Bytes>();
    let mut writing = socket.try_clone()?;
    threads::spawn_service("rankrun-hub", move || {
        drop(queue.iter().try_for_each(|bytes| writing.write_all(&bytes)))
    })
    .map_err(io::Error::other)?;
    let mut piece = vec![0; 256 << 10];
    loop {
        match (&socket).read(&mut piece) {
            Ok(0) => return Ok(()),
            Ok(length) => hub.receive(client, &piece[..length]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
        while let Some(output) = hub.poll() {
            match output {
                Output::Send(_, bytes) => unsent.send(bytes).map_err(io::Error::other)?,
                Output::Fence(ranks, round, data) => hub.fence_done(&ranks, round, &[data]),
                Output::Close(_) => return Ok(()),
                Output::Mail(..) | Output::CheckpointRequested | Output::HookSummary(_) => {}
            }
        }
    }
}
