//! The names of stores.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use url::Host;

use crate::{Directory, Error, Memory, Redis, RedisUrl, Serve, Store, Tcp, WaitLimit};

const KINDS: &str = "give file:///DIRECTORY, tcp://HOST:PORT, redis://HOST[:PORT], rankrun: or memory:";
const NOT_FROM_HERE: &str = "rankrun: cannot be opened this way\n  \
    help: call Job::store in Rust, rankrun_store_open in C, or rankrun.Store in Python";

/// The name of a store. An error in parsing one does not repeat the text, which may hold a password.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Url {
    /// `memory:`, a new [`Memory`].
    Memory,
    /// `file:///DIRECTORY`, or `file://./DIRECTORY`. The path is taken as it stands, without decoding.
    Directory(PathBuf),
    /// `tcp://HOST:PORT[?serve=yes|no|pytorch]`; see [`Tcp`].
    Tcp {
        /// A name or an address.
        host: String,
        /// The server's port.
        port: u16,
        /// Whether this process is the server.
        serve: Serve,
    },
    /// `redis://[USER:PASSWORD@]HOST[:PORT][/DATABASE][?prefix=NAME&expire=SECONDS]`. Keys expire after a day
    /// by default. `RANKRUN_REDIS_PASSWORD` can give the password.
    Redis(RedisUrl),
    /// `rankrun:`, the store in the daemons of this process's job. Opening it attaches to the job, which is
    /// for the crate above this one to do: C and Python take the URL, and Rust calls `client::Job::store`.
    Launcher,
}

impl Url {
    /// Opens the store, waiting for its server if it has one.
    pub fn open(&self, limit: WaitLimit) -> Result<Arc<dyn Store>, Error> {
        Ok(match self {
            Self::Memory => Arc::new(Memory::new()),
            Self::Directory(path) => Arc::new(Directory::open(path)?),
            Self::Tcp { host, port, serve } => Arc::new(Tcp::open(host, *port, *serve, limit)?),
            Self::Redis(url) => Arc::new(Redis::open(url, limit)?),
            Self::Launcher => return Err(Error::Invalid(NOT_FROM_HERE.into())),
        })
    }
}

impl FromStr for Url {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(text).map_err(|help| Error::Invalid(format!("that is not the URL of a store\n  help: {help}")))
    }
}

fn parse(text: &str) -> Result<Url, &'static str> {
    match text.split_once(':').ok_or(KINDS)? {
        ("memory", "" | "//") => Ok(Url::Memory),
        ("rankrun", "" | "//") => Ok(Url::Launcher),
        ("file", rest) => match rest.strip_prefix("//") {
            Some(path) if path.starts_with(['/', '.']) => Ok(Url::Directory(path.into())),
            _ => Err("give file:///DIRECTORY, with three slashes"),
        },
        ("tcp", _) => url::Url::parse(text)
            .ok()
            .as_ref()
            .and_then(tcp)
            .ok_or("give tcp://HOST:PORT[?serve=yes|no|pytorch]"),
        ("redis", _) => {
            let url = url::Url::parse(text)
                .map_err(|_| "check the port, and write / ? # in a password as %2F %3F %23")?;
            RedisUrl::new(url).map(Url::Redis)
        }
        _ => Err(KINDS),
    }
}

fn tcp(url: &url::Url) -> Option<Url> {
    let serve = match url.query() {
        None => Serve::IfFirst,
        Some("serve=yes") => Serve::Yes,
        Some("serve=no") => Serve::No,
        Some("serve=pytorch") => Serve::PyTorch,
        Some(_) => return None,
    };
    let host = match url.host()? {
        Host::Ipv6(address) => address.to_string(),
        other => other.to_string(),
    };
    let is_bare =
        matches!(url.path(), "" | "/") && !url.authority().contains('@') && url.fragment().is_none();
    is_bare.then_some(Url::Tcp { host, port: url.port().filter(|&port| port != 0)?, serve })
}
