//! How rankrun's processes reach each other: starting a daemon on another host, and sealed links between them.
//!
//! Launcher and daemon also share their [event loop](wait) and their [log] from here.

mod call;
mod link;
pub mod log;
mod network;
pub mod start;
pub mod wait;

use std::os::fd::AsFd;

pub use call::{Connection, Unreached, answer_calls, dial};
pub use link::{Arrival, Inbox, Link};
pub use network::{Interfaces, MasterPort, listen_at};

/// Whether the process at the other end of a Unix socket is this user's.
pub fn is_own_user(socket: impl AsFd) -> bool {
    sys::peer::unix_user(socket).is_ok_and(|(user, _)| user == rustix::process::geteuid().as_raw())
}
