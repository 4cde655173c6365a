//! How commands such as `rankrun ps` reach a running job's launcher.
//!
//! A launcher listens on an abstract Unix socket whose name describes its job. So there is no file to leave behind, and
//! a job whose launcher is stopped can still be listed. Each end checks the other's user. From another host, a command
//! uses the [`mailbox`] in the job's checkpoint directory.

mod client;
mod holder;
pub mod mailbox;
mod server;

use proto::Error;
use proto::control::{Response, Saved};

pub use self::client::{RunningJob, find, list};
pub(crate) use self::holder::Holder;
pub(crate) use self::server::{Call, Server};

/// What the names of this user's sockets start with.
fn prefix() -> String {
    format!("rankrun/{}/", rustix::process::geteuid().as_raw())
}

/// The snapshot in the last response to a request for one.
fn saved(response: Response) -> Result<Saved, Error> {
    match response {
        Response::Saved(saved) => Ok(saved),
        Response::Refused(error) | Response::Failed(error) => Err(error.of_kind(proto::Kind::Launcher)),
        _ => Err(Error::launcher("the job ended before it could be saved")),
    }
}
