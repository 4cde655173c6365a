//! The port at which the other hosts of a restarted job reach this one, and what they are told about it.

use std::net::{IpAddr, SocketAddr, TcpListener};

use serde::{Deserialize, Serialize};
use snapshot::PartReader;

use crate::error::Result;
use crate::socket::canonical;
use crate::virtual_addresses::{Interface, VirtualAddresses, local_interfaces};

/// The listener at which the job's other hosts reach one host, from before its restore until the job ends.
#[derive(Debug)]
pub struct Resolver {
    listener: TcpListener,
    info: ResolverInfo,
}

/// Says where a [`Resolver`] is, and which virtual addresses it answers for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResolverInfo {
    host: u32,
    address: SocketAddr,
    virtual_addresses: VirtualAddresses,
    /// The machine's interfaces as they are now.
    interfaces: Vec<Interface>,
}

impl Resolver {
    /// Makes `listener` the resolver of the host that is saved in `part`.
    ///
    /// The listener must be bound to an address that the other hosts reach; connections between ranks will use that
    /// IP address too. For a job on one host, any port of 127.0.0.1 will do. Prefer IPv4: a rank's IPv6 socket can be
    /// led to an IPv4 address, but not the other way round.
    pub fn new(part: &PartReader, listener: TcpListener) -> Result<Self> {
        let (host, addresses) = VirtualAddresses::read(part)?;
        Self::with_addresses(host, addresses, listener)
    }

    /// The same without a snapshot.
    pub fn with_addresses(
        host: u32,
        mut virtual_addresses: VirtualAddresses,
        listener: TcpListener,
    ) -> Result<Self> {
        // Other hosts connect as soon as they are ready, which may be before this host accepts.
        rustix::net::listen(&listener, i32::MAX).map_err(std::io::Error::from)?;
        listener.set_nonblocking(true)?;
        let (address, interfaces) = (listener.local_addr()?, local_interfaces()?);
        virtual_addresses.move_to(&interfaces);
        Ok(Self { info: ResolverInfo { host, address, virtual_addresses, interfaces }, listener })
    }

    /// What every host of the job must be told.
    pub fn info(&self) -> ResolverInfo {
        self.info.clone()
    }

    pub(crate) fn into_parts(self) -> (TcpListener, ResolverInfo) {
        (self.listener, self.info)
    }
}

impl ResolverInfo {
    /// The number that the host had in [`pair`](crate::pair).
    pub fn host(&self) -> u32 {
        self.host
    }

    /// Where the resolver listens.
    pub fn address(&self) -> SocketAddr {
        canonical(self.address)
    }

    pub(crate) fn virtual_addresses(&self) -> &VirtualAddresses {
        &self.virtual_addresses
    }

    pub(crate) fn interfaces(&self) -> &[Interface] {
        &self.interfaces
    }

    pub(crate) fn has_real_address(&self, ip: IpAddr) -> bool {
        self.interfaces.iter().any(|&(_, own)| own == ip)
    }
}
