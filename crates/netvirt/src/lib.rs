//! Keeps a job's TCP addresses true wherever it runs.
//!
//! Ranks keep their first addresses for life. These are their *virtual* addresses. After a restart their sockets have
//! other, *real* ones, so each socket has an [`Alias`]. On each host a [`Translator`] answers the few system calls that
//! show or take an address. It asks the other hosts' [`Resolver`]s where their listeners really are. The sockets are
//! still the kernel's own, connected rank to rank, and no call that moves data is trapped.
//!
//! At a snapshot, [`pair`] matches the two ends of each connection between hosts. At a restart, [`reconnect()`] makes
//! those connections again. `docs/checkpoint-engine.md` has the method and the limits.

#![forbid(unsafe_code)]

mod aliases;
mod error;
mod listener;
mod message;
mod network;
mod pairing;
mod reconnect;
mod resolver;
pub mod socket;
mod translator;
mod virtual_addresses;

pub use aliases::{Alias, Aliases};
pub use error::Error;
pub use network::JobNetwork;
pub use pairing::{HostConnections, Link, Pairing, Route, UnpairedEnd, pair};
pub use reconnect::reconnect;
pub use resolver::{Resolver, ResolverInfo};
pub use translator::{Translations, Translator};
pub use virtual_addresses::VirtualAddresses;
