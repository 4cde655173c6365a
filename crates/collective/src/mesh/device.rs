//! Where a rank listens, and in which order its addresses are tried.
//!
//! Two ranks are on one host if one can reach the other's abstract Unix socket. Names and boot ids would
//! mislead: containers share a kernel, and may share a name.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::addr::SocketAddrArg;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use sys::interface::Address;

use super::Nonce;
use super::rendezvous::RankInfo;
use crate::engine::PeerId;
use crate::error::{Error, Result, require};
use crate::limits::MAX_ADDRESSES;

pub const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub struct Listeners {
    /// The Unix socket, and then one for each of `addresses`.
    pub sockets: Vec<OwnedFd>,
    pub addresses: Vec<SocketAddr>,
    /// All this host's addresses.
    pub interfaces: Vec<Address>,
}

impl Listeners {
    pub fn open(name: &Nonce, device: Option<&str>) -> Result<Self> {
        let interfaces = sys::interface::addresses().map_err(Error::cannot("list the network interfaces"))?;
        let local = local_address(name).and_then(|address| listen(AddressFamily::UNIX, &address));
        let sockets = vec![local.map_err(Error::cannot("listen on a Unix socket"))?];
        let (mut listeners, mut refusal) = (Self { sockets, addresses: Vec::new(), interfaces }, None);
        for ip in choose(&listeners.interfaces, device)? {
            refusal = listeners.add(ip).err().or(refusal);
        }
        match (device, refusal) {
            (Some(device), Some(error)) if listeners.addresses.is_empty() => {
                Err(Error::cannot(&format!("listen on {device}"))(error))
            }
            // Ranks of one host need no network at all.
            _ => Ok(listeners),
        }
    }

    fn add(&mut self, ip: IpAddr) -> io::Result<()> {
        let socket = listen(family(ip), &SocketAddr::new(ip, 0))?;
        self.addresses.push(net::getsockname(&socket)?.try_into()?);
        self.sockets.push(socket);
        Ok(())
    }
}

/// The host's name is never looked up: it often leads to loopback.
fn choose(interfaces: &[Address], device: Option<&str>) -> Result<Vec<IpAddr>> {
    if let Some(preferred) = device.and_then(|device| device.strip_suffix('?')) {
        let is_here = |it: &Address| it.interface == preferred || preferred.parse() == Ok(it.ip);
        return choose(interfaces, interfaces.iter().any(is_here).then_some(preferred));
    }
    if let Some(ip) = device.and_then(|device| device.parse::<IpAddr>().ok()) {
        require!(
            !ip.is_unspecified(),
            "{ip} is no address that others can reach\n  help: name no device, to use all"
        );
        return Ok(vec![ip]);
    }
    let is_isolated = interfaces.iter().all(|address| address.ip.is_loopback());
    let is_chosen = |address: &&Address| match device {
        Some(device) => address.interface == device,
        None => is_isolated || !address.ip.is_loopback(),
    };
    let mut chosen: Vec<_> = interfaces.iter().filter(is_chosen).map(|address| address.ip).collect();
    if let Some(device) = device.filter(|_| chosen.is_empty()) {
        let known: Vec<_> = interfaces.iter().map(|it| format!("{} ({})", it.interface, it.ip)).collect();
        return Err(Error::Invalid(format!(
            "this host has no interface {device:.40} that is up and has an address\n  help: it has {}",
            known.join(", ")
        )));
    }
    chosen.sort_by_key(IpAddr::is_ipv6);
    chosen.truncate(MAX_ADDRESSES);
    Ok(chosen)
}

fn family(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

fn local_address(name: &Nonce) -> io::Result<SocketAddrUnix> {
    let name = format!("rankrun-collective/{:.32}", blake3::hash(name).to_hex().as_str());
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

fn listen(family: AddressFamily, address: &impl SocketAddrArg) -> io::Result<OwnedFd> {
    let socket = net::socket_with(family, SocketType::STREAM, SOCKET_FLAGS, None)?;
    net::bind(&socket, address)?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

/// A way to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Local(Nonce),
    Network(SocketAddr),
}

impl Route {
    /// The Unix socket; then addresses on a network of this host's; then others. Last come those that this host
    /// has itself, as every host has its container bridge's.
    pub fn all(mine: &RankInfo, theirs: &RankInfo, interfaces: &[Address]) -> VecDeque<Self> {
        let mut addresses = theirs.addresses.clone();
        addresses.truncate(MAX_ADDRESSES);
        addresses.sort_by_key(|address| {
            let is_own = interfaces.iter().any(|own| own.ip == address.ip());
            (is_own, !interfaces.iter().any(|own| is_on_network(address.ip(), own)))
        });
        let local = (mine.memory_domain == theirs.memory_domain).then_some(Self::Local(theirs.name));
        local.into_iter().chain(addresses.into_iter().map(Self::Network)).collect()
    }

    /// Begins to connect. A failure may also show later, when the socket is read.
    pub fn dial(&self) -> io::Result<OwnedFd> {
        fn connect(family: AddressFamily, address: &impl SocketAddrArg) -> io::Result<OwnedFd> {
            let socket = net::socket_with(family, SocketType::STREAM, SOCKET_FLAGS, None)?;
            match rustix::io::retry_on_intr(|| net::connect(&socket, address)) {
                Ok(()) | Err(Errno::INPROGRESS | Errno::ALREADY | Errno::ISCONN) => Ok(socket),
                Err(error) => Err(error.into()),
            }
        }

        match self {
            Self::Local(name) => connect(AddressFamily::UNIX, &local_address(name)?),
            Self::Network(address) => connect(family(address.ip()), address),
        }
    }
}

fn is_on_network(ip: IpAddr, own: &Address) -> bool {
    let common_bits = match (ip, own.ip) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return false,
    };
    common_bits >= own.prefix.into()
}

/// The first rank that `rank` can share memory with, which may be itself.
pub fn first_neighbour(infos: &[RankInfo], rank: usize) -> PeerId {
    let is_near = |info: &RankInfo| {
        info.memory_domain == infos[rank].memory_domain
            && Route::Local(info.name)
                .dial()
                .map_or_else(|error| error.kind() == io::ErrorKind::WouldBlock, |_| true)
    };
    infos[..rank].iter().position(is_near).unwrap_or(rank) as PeerId
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Options;

    fn interfaces() -> Vec<Address> {
        let all = [
            ("lo", "127.0.0.1", 8),
            ("eth0", "fd00::1", 64),
            ("docker0", "172.17.0.1", 16),
            ("eth0", "10.0.0.1", 24),
        ];
        all.map(|(name, ip, prefix)| Address { interface: name.into(), ip: ip.parse().unwrap(), prefix })
            .into()
    }

    #[test]
    fn a_device_is_an_interface_or_an_address_and_by_default_all_but_loopback() {
        let chosen = |device| format!("{:?}", choose(&interfaces(), device).unwrap());
        assert_eq!(chosen(None), "[172.17.0.1, 10.0.0.1, fd00::1]");
        assert_eq!(chosen(Some("eth0")), "[10.0.0.1, fd00::1]");
        assert_eq!(chosen(Some("127.0.0.1")), "[127.0.0.1]");
        assert_eq!(choose(&interfaces()[..1], None).unwrap().len(), 1);
        assert!(choose(&interfaces(), Some("ib0")).unwrap_err().to_string().contains("eth0 (10.0.0.1)"));
    }

    #[test]
    fn a_device_with_a_question_mark_gives_way_to_all_on_a_host_that_lacks_it() {
        let chosen = |device| choose(&interfaces(), device).unwrap();
        assert_eq!(chosen(Some("eth0?")), chosen(Some("eth0")));
        assert_eq!(chosen(Some("10.0.0.1?")), chosen(Some("10.0.0.1")));
        assert_eq!([chosen(Some("ib0?")), chosen(Some("10.9.9.9?"))], [chosen(None), chosen(None)]);
    }

    #[test]
    fn a_shared_network_is_tried_first_and_a_bridge_that_both_hosts_have_last() {
        let addresses = ["172.17.0.1:1", "192.168.9.9:1", "10.0.0.2:1"].map(|text| text.parse().unwrap());
        let info = RankInfo::new([7; 32], 2, addresses.into(), &Options::default());
        let [bridge, far, near] = addresses.map(Route::Network);
        assert_eq!(Route::all(&info, &info, &interfaces()), [Route::Local([7; 32]), near, far, bridge]);
    }
}
