//! This host's network interfaces.

use std::io;
use std::net::IpAddr;

use getifaddrs::{Interface, InterfaceFilter, InterfaceFlags};

/// One address of an interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// The interface's name.
    pub interface: String,
    /// The address.
    pub ip: IpAddr,
    /// The length of its network's prefix.
    pub prefix: u8,
}

/// The addresses of the interfaces that are up, less IPv6's link-local ones, which mean nothing to
/// another host.
pub fn addresses() -> io::Result<Vec<Address>> {
    let usable = |interface: Interface| {
        let (ip, mask) = (interface.address.ip_addr()?, interface.address.netmask()?);
        let prefix = match mask {
            IpAddr::V4(mask) => mask.to_bits().count_ones(),
            IpAddr::V6(mask) => mask.to_bits().count_ones(),
        };
        let is_link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        (interface.flags.contains(InterfaceFlags::UP) && !is_link_local).then_some(Address {
            interface: interface.name,
            ip,
            prefix: prefix as u8,
        })
    };
    Ok(InterfaceFilter::new().v4().v6().get()?.filter_map(usable).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_listed_with_its_prefix() {
        let loopback = Address { interface: "lo".into(), ip: [127, 0, 0, 1].into(), prefix: 8 };
        assert!(addresses().unwrap().contains(&loopback));
    }
}
