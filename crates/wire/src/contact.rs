//! Contact URIs: where a daemon can be dialled.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{DaemonId, Error};

/// A daemon and its addresses, best first: `rankrun://3@10.0.0.7:4000,[2001:db8::7]:4000`.
///
/// It holds addresses and no names, so it needs no resolver. It holds no secret either.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Contact {
    daemon: DaemonId,
    addresses: Vec<SocketAddr>,
}

impl Contact {
    /// The most addresses that a contact holds.
    pub const MAX_ADDRESSES: usize = 32;

    /// Keeps the first [`Self::MAX_ADDRESSES`] of `addresses`.
    pub fn new(daemon: DaemonId, addresses: impl IntoIterator<Item = SocketAddr>) -> Self {
        Self { daemon, addresses: addresses.into_iter().take(Self::MAX_ADDRESSES).collect() }
    }

    /// Who is to answer.
    pub fn daemon(&self) -> DaemonId {
        self.daemon
    }

    /// Where to try.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }
}

impl fmt::Display for Contact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses: Vec<_> = self.addresses.iter().map(SocketAddr::to_string).collect();
        write!(f, "rankrun://{}@{}", self.daemon, addresses.join(","))
    }
}

impl FromStr for Contact {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (daemon, addresses) = text.strip_prefix("rankrun://")?.split_once('@')?;
            let addresses = addresses.split_terminator(',').take(Self::MAX_ADDRESSES + 1);
            let addresses: Vec<_> = addresses.map(|address| address.parse().ok()).collect::<Option<_>>()?;
            let daemon = DaemonId(daemon.parse().ok()?);
            (addresses.len() <= Self::MAX_ADDRESSES).then_some(Self { daemon, addresses })
        };
        parse().ok_or(Error::Malformed("contact URI"))
    }
}

impl TryFrom<String> for Contact {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Contact> for String {
    fn from(contact: Contact) -> Self {
        contact.to_string()
    }
}
