//! This host's network interfaces.

use std::ffi::CStr;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::checked;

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
    let mut list = std::ptr::null_mut();
    // SAFETY: the call stores a list that it allocated.
    checked(unsafe { libc::getifaddrs(&mut list) })?;
    let mut found = Vec::new();
    let mut next = list;
    // SAFETY: every node, with its name and addresses, is valid until `freeifaddrs`, the last step.
    unsafe {
        while let Some(node) = next.as_ref() {
            next = node.ifa_next;
            let (Some(ip), Some(mask)) = (ip_of(node.ifa_addr), ip_of(node.ifa_netmask)) else { continue };
            if node.ifa_flags & libc::IFF_UP as u32 == 0
                || matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
            {
                continue;
            }
            let prefix = match mask {
                IpAddr::V4(mask) => mask.to_bits().count_ones(),
                IpAddr::V6(mask) => mask.to_bits().count_ones(),
            };
            let interface = CStr::from_ptr(node.ifa_name).to_string_lossy().into_owned();
            found.push(Address { interface, ip, prefix: prefix as u8 });
        }
        libc::freeifaddrs(list);
    }
    Ok(found)
}

/// # Safety
/// `address` is null, or points to a socket address as long as its family requires.
unsafe fn ip_of(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller's promise.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some(Ipv4Addr::from_bits(u32::from_be(address.sin_addr.s_addr)).into())
            }
            libc::AF_INET6 => Some(
                Ipv6Addr::from(address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr)
                    .into(),
            ),
            _ => None,
        }
    }
}
