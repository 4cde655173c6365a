//! What a keeper and the layer in its ranks agree on: the files of one directory, and the commands.
//!
//! Each process listens on a socket there. The keeper connects for one command and reads the reply to its end, so no
//! connection is in a snapshot.
//!
//! A snapshot holds the layer that its job started with. So all of this is part of the snapshot format, and
//! `tests/format.rs` pins it.

/// The layer's name as a provider.
pub const NAME: &str = "rankrun";
/// Tells ranks where the directory is.
pub const VARIABLE: &str = "RANKRUN_FABRIC_DIR";

/// Lines of `NAME=VALUE`: the variables that choose the real provider.
pub(crate) const SETTINGS: &str = "settings";
/// The names that all the job's endpoints got when they were last opened again, one after the other.
pub(crate) const NAMES: &str = "names";
/// While this exists, a process that is new to the layer waits: the keeper may have looked for sockets already.
pub(crate) const PAUSED: &str = "paused";
/// A [`Status`] a line, for each endpoint that was closed since then. Its messages are in its peers' counts too.
pub(crate) const RETIRED: &str = "retired";
/// A reply that describes the network on which MPI has last opened an endpoint, or says why there is none.
pub(crate) const NETWORK: &str = "network";
/// The ending of the sockets' names.
pub(crate) const SOCKET: &str = "socket";

/// Keeps MPI out, and takes in all that is sent until the next command. The reply is a [`Status`].
pub(crate) const DRAIN: u8 = b'd';
/// Gives up the device. No message may be in flight in the whole job.
pub(crate) const CLOSE: u8 = b'c';
/// Takes a device. The reply has the endpoints' names.
pub(crate) const OPEN: u8 = b'o';
/// Learns the peers' names, posts the receives again, and connects to the old peers. It goes on as after [`DRAIN`].
pub(crate) const JOIN: u8 = b'j';
/// Lets MPI in.
pub(crate) const RESUME: u8 = b'r';

pub(crate) type Reply = Result<Vec<u8>, String>;

pub(crate) fn encode(reply: &Reply) -> Vec<u8> {
    match reply {
        Ok(bytes) => [b"+", &bytes[..]].concat(),
        Err(why) => [b"-", why.as_bytes()].concat(),
    }
}

/// How far some endpoints are from rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// How many are open.
    pub endpoints: u64,
    /// How many have transfers under way.
    pub busy: u64,
    /// The messages that they have given to the real provider.
    pub sent: u64,
    /// The messages that they have taken from it.
    pub received: u64,
}

impl Status {
    pub(crate) fn line(&self) -> String {
        format!("{} {} {} {}\n", self.endpoints, self.busy, self.sent, self.received)
    }
}

impl std::iter::Sum for Status {
    fn sum<I: Iterator<Item = Self>>(each: I) -> Self {
        each.fold(Self::default(), |sum, one| Self {
            endpoints: sum.endpoints + one.endpoints,
            busy: sum.busy + one.busy,
            sent: sum.sent + one.sent,
            received: sum.received + one.received,
        })
    }
}
