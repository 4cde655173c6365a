//! All that one restarted host knows of the job's network.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use crate::error::{Error, Result};
use crate::listener::RequestListener;
use crate::message::Key;
use crate::resolver::{Resolver, ResolverInfo};
use crate::virtual_addresses::{VirtualAddresses, ipv4_of};

/// One host's resolver, together with where all the other hosts' resolvers are.
pub struct JobNetwork {
    own: ResolverInfo,
    /// By host. This host is among them.
    resolvers: BTreeMap<u32, ResolverInfo>,
    shown_interfaces: Option<Vec<(String, Ipv4Addr)>>,
    key: Key,
    listener: RequestListener,
}

impl JobNetwork {
    /// `resolvers` are those of all the job's hosts. `secret` is the same on all, random, and new for each restart.
    pub fn new(resolver: Resolver, resolvers: &[ResolverInfo], secret: &[u8]) -> Self {
        let ((listener, own), key) = (resolver.into_parts(), Key::new(secret));
        let shown = own.virtual_addresses().interfaces_to_show(own.interfaces());
        Self {
            resolvers: [&own].into_iter().chain(resolvers).map(|info| (info.host(), info.clone())).collect(),
            shown_interfaces: Some(shown).filter(|shown| *shown != ipv4_of(own.interfaces())),
            listener: RequestListener::new(listener, own.host(), key),
            key,
            own,
        }
    }

    /// Whether other hosts connect to this one by IPv4.
    pub fn is_reached_by_ipv4(&self) -> bool {
        self.resolvers.len() > 1 && self.own.address().is_ipv4()
    }

    pub(crate) fn own_host(&self) -> u32 {
        self.own.host()
    }

    pub(crate) fn own_addresses(&self) -> &VirtualAddresses {
        self.own.virtual_addresses()
    }

    /// The IPv4 interfaces to show to ranks, unless those are the real ones.
    pub(crate) fn shown_interfaces(&self) -> Option<&[(String, Ipv4Addr)]> {
        self.shown_interfaces.as_deref()
    }

    pub(crate) fn key(&self) -> Key {
        self.key
    }

    pub(crate) fn listener(&self) -> &RequestListener {
        &self.listener
    }

    pub(crate) fn listener_mut(&mut self) -> &mut RequestListener {
        &mut self.listener
    }

    pub(crate) fn resolver_of(&self, host: u32) -> Result<SocketAddr> {
        self.resolvers.get(&host).map(ResolverInfo::address).ok_or(Error::UnknownHost(host))
    }

    /// The hosts that have `ip` as a virtual address. A host that was launched with it comes first.
    pub(crate) fn owners_of(&self, ip: IpAddr) -> Vec<u32> {
        if ip.is_loopback() {
            return vec![self.own_host()];
        }
        let mut owners =
            Vec::from_iter(self.resolvers.values().filter(|it| it.virtual_addresses().ever_had(ip)));
        owners.sort_by_key(|it| (!it.virtual_addresses().had_first(ip), it.host() != self.own_host()));
        owners.into_iter().map(ResolverInfo::host).collect()
    }

    /// Whether `ip` really belongs to a machine that the job is on.
    pub(crate) fn is_real_address(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.resolvers.values().any(|info| info.has_real_address(ip))
    }
}
