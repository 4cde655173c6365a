//! The IP addresses that a host's ranks may take for their own.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};
use snapshot::{PartReader, PartWriter};

use crate::error::{Error, Result};
use crate::socket::loopback_like;

const RECORD: &str = "addresses";
/// Beyond this many later addresses, the oldest are forgotten.
const MAX_LATER: usize = 1024;

/// An interface's name, and one of its addresses.
pub type Interface = (String, IpAddr);

/// The IP addresses that a host's ranks may take for their own. Part of the snapshot format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VirtualAddresses {
    /// The interfaces of the machine that the ranks were launched on.
    first: Vec<Interface>,
    /// The addresses of the machines that the ranks have been restarted on, oldest first. A rank that looks at the
    /// interfaces only after a restart may learn these, and they must then stay good as well.
    later: Vec<IpAddr>,
}

impl VirtualAddresses {
    /// The addresses of ranks that were launched on this machine.
    pub fn of_this_machine() -> Result<Self> {
        Ok(Self { first: local_interfaces()?, later: Vec::new() })
    }

    /// Writes them into a part of a snapshot, with the number that their host had in [`pair`](crate::pair).
    pub fn write(&self, host: u32, part: &mut PartWriter) -> Result<()> {
        Ok(part.put(RECORD, &(host, self))?)
    }

    /// Reverses [`write`](Self::write).
    pub(crate) fn read(part: &PartReader) -> Result<(u32, Self)> {
        Ok(part.get(RECORD)?)
    }

    /// Adds the addresses of the machine that the ranks are restarted on.
    pub(crate) fn move_to(&mut self, present: &[Interface]) {
        for (_, ip) in present {
            if !self.ever_had(*ip) {
                self.later.push(*ip);
            }
        }
        self.later.drain(..self.later.len().saturating_sub(MAX_LATER));
    }

    pub(crate) fn had_first(&self, ip: IpAddr) -> bool {
        self.first.iter().any(|&(_, own)| own == ip)
    }

    pub(crate) fn ever_had(&self, ip: IpAddr) -> bool {
        self.had_first(ip) || self.later.contains(&ip)
    }

    /// The address that the first machine would most likely have sent from, to reach `peer`.
    pub(crate) fn source_for(&self, peer: SocketAddr) -> IpAddr {
        let distance = |own: IpAddr| match (own, peer.ip()) {
            (IpAddr::V4(ours), IpAddr::V4(theirs)) => {
                Some((u128::from(ours.to_bits() ^ theirs.to_bits()), own))
            }
            (IpAddr::V6(ours), IpAddr::V6(theirs)) => Some((ours.to_bits() ^ theirs.to_bits(), own)),
            _ => None,
        };
        let outward = self.first.iter().map(|&(_, own)| own).filter(|own| !own.is_loopback());
        let nearest = outward
            .filter_map(distance)
            .min()
            .or_else(|| self.later.iter().copied().filter_map(distance).min());
        nearest.filter(|_| !peer.ip().is_loopback()).map_or(loopback_like(peer), |(_, own)| own)
    }

    /// The `present` IPv4 interfaces, each with the address that its counterpart had on the first machine:
    /// the one of the same name, or else the next of those that are left over.
    pub(crate) fn interfaces_to_show(&self, present: &[Interface]) -> Vec<(String, Ipv4Addr)> {
        let (mut spare, mut shown) = (ipv4_of(&self.first), ipv4_of(present));
        let mut unmatched = Vec::new();
        for (name, ip) in &mut shown {
            match spare.iter().position(|(old_name, _)| old_name == name) {
                Some(index) => *ip = spare.remove(index).1,
                None => unmatched.push(ip),
            }
        }
        unmatched.into_iter().zip(spare).for_each(|(ip, (_, old))| *ip = old);
        shown
    }
}

pub fn local_interfaces() -> Result<Vec<Interface>> {
    let addresses = sys::interface::addresses().map_err(Error::Interfaces)?;
    Ok(addresses.into_iter().map(|address| (address.interface, address.ip)).collect())
}

pub fn ipv4_of(interfaces: &[Interface]) -> Vec<(String, Ipv4Addr)> {
    let as_ipv4 = |(name, ip): &Interface| match ip {
        IpAddr::V4(ip) => Some((name.clone(), *ip)),
        IpAddr::V6(_) => None,
    };
    interfaces.iter().filter_map(as_ipv4).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interfaces(list: &[(&str, &str)]) -> Vec<Interface> {
        list.iter().map(|(name, ip)| (name.to_string(), ip.parse().unwrap())).collect()
    }

    #[test]
    fn every_stored_record_of_addresses_is_read_whole() {
        samples::assert_compatible::<(u32, VirtualAddresses)>(RECORD);
    }

    #[test]
    fn interfaces_show_the_first_addresses_by_name_and_then_in_order() {
        let addresses = VirtualAddresses {
            first: interfaces(&[("eth0", "10.0.0.1"), ("ib0", "10.1.0.1")]),
            later: Vec::new(),
        };
        let present = interfaces(&[("ib0", "10.1.0.9"), ("ens3", "10.0.0.9"), ("extra", "10.2.0.9")]);
        let shown = interfaces(&[("ib0", "10.1.0.1"), ("ens3", "10.0.0.1"), ("extra", "10.2.0.9")]);
        assert_eq!(addresses.interfaces_to_show(&present), ipv4_of(&shown));
    }
}
