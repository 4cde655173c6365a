//! Which of this host's addresses and ports a job uses.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};

use ipnet::IpNet;
use proto::text::reason;
use proto::{Error, Network};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use sys::interface::Address;
use wire::{Contact, DaemonId};

/// The names of interfaces that lead to a host's own containers and guests, and nowhere else.
const BRIDGES: [&str; 8] = ["docker", "br-", "virbr", "cni", "podman", "lxcbr", "lxdbr", "vmnet"];
/// Below the ports that the kernel hands out, so no connection takes one before PyTorch binds it.
const MASTER_PORTS: RangeInclusive<u16> = 20000..=28999;

/// This host's addresses, best first.
pub struct Interfaces {
    all: Vec<Address>,
    /// The one address to use, where `--network` says.
    chosen: Option<IpAddr>,
}

impl Interfaces {
    /// Lists them. With a `network`, only the address on it is used.
    pub fn find(network: Option<&Network>) -> Result<Self, Error> {
        let unlisted = |error| Error::failed("cannot list the network interfaces", reason(&error), "");
        Self::among(sys::interface::addresses().map_err(unlisted)?, network)
    }

    fn among(mut all: Vec<Address>, network: Option<&Network>) -> Result<Self, Error> {
        all.sort_by_key(|address| (address.ip.is_loopback(), is_bridge(address), address.ip.is_ipv6()));
        let Some(network) = network else { return Ok(Self { all, chosen: None }) };
        let chosen = all.iter().find(|address| match network {
            Network::Subnet(subnet) => subnet.contains(&address.ip),
            Network::Interface(name) => address.interface == *name,
        });
        let Some(chosen) = chosen.map(|address| address.ip) else {
            let found: Vec<_> =
                all.iter().map(|it| format!("{} {}/{}", it.interface, it.ip, it.prefix)).collect();
            let why = format!("no interface matches\nit has {}", found.join(", "));
            return Err(Error::failed(
                format!("cannot use --network {network}"),
                why,
                "name a network that every host is on",
            ));
        };
        Ok(Self { all, chosen: Some(chosen) })
    }

    /// The address to give out where no link shows a better one.
    pub fn default_address(&self) -> IpAddr {
        self.chosen.unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    /// The addresses that another host might reach.
    pub fn outward(&self) -> Vec<IpAddr> {
        self.all.iter().map(|address| address.ip).filter(|ip| !ip.is_loopback()).collect()
    }

    /// Whether an interface leads to this host's own containers or guests.
    pub fn has_bridge(&self) -> bool {
        self.all.iter().any(is_bridge)
    }

    /// Whether `ip` leads to this host.
    pub fn has(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.name_of(ip).is_some()
    }

    /// The name of the interface that has `ip`, if this host has it.
    pub fn name_of(&self, ip: IpAddr) -> Option<&str> {
        self.all.iter().find(|address| address.ip == ip).map(|address| &*address.interface)
    }

    /// The same, but for an address that a process has kept through a move, the interface that is likeliest to stand in.
    pub fn carrier_of(&self, ip: IpAddr) -> Option<&str> {
        self.name_of(ip).or_else(|| self.name_of(self.chosen.or(self.outward().first().copied())?))
    }

    /// Listens on the chosen address, or else on all.
    pub fn listen(&self, ports: Option<&RangeInclusive<u16>>) -> Result<TcpListener, Error> {
        Self::listen_on(self.chosen, ports)
    }

    /// Listens on `ip`, or else on all addresses.
    pub fn listen_on(ip: Option<IpAddr>, ports: Option<&RangeInclusive<u16>>) -> Result<TcpListener, Error> {
        let bind = |port| match ip {
            Some(ip) => listen_at((ip, port).into()),
            None => listen_at((Ipv6Addr::UNSPECIFIED, port).into())
                .or_else(|_| listen_at((Ipv4Addr::UNSPECIFIED, port).into())),
        };
        first_free(ports.cloned().unwrap_or(0..=0), bind).map_err(|error| match ports {
            Some(ports) => {
                let what = format!("cannot listen on any of ports {}-{}", ports.start(), ports.end());
                Error::failed(what, reason(&error), "give --ports a wider range")
            }
            None => Error::failed("cannot listen for other daemons", reason(&error), ""),
        })
    }

    /// The contact of a daemon that listens on `port`. `proven` is an address that is known to work.
    pub fn contact(&self, daemon: DaemonId, port: u16, proven: Option<IpAddr>) -> Contact {
        let mut ips = self.chosen.map_or_else(|| self.outward(), |chosen| vec![chosen]);
        ips.sort_by_key(|&ip| Some(ip) != proven);
        if ips.is_empty() {
            ips.push(self.default_address());
        }
        Contact::new(daemon, ips.into_iter().map(|ip| SocketAddr::new(ip, port)))
    }

    /// The addresses of `contact` in the order in which to try them. `hint` is where its ssh came from.
    pub fn order(&self, contact: &Contact, hint: Option<IpAddr>) -> Vec<SocketAddr> {
        let near = |ip| {
            self.all.iter().any(|it| IpNet::new(it.ip, it.prefix).is_ok_and(|subnet| subnet.contains(&ip)))
        };
        let mut addresses = contact.addresses().to_vec();
        addresses.sort_by_key(|address| (Some(address.ip()) != hint, !near(address.ip())));
        // An address that this host has too leads back here, which is right only if all of them do.
        let foreign = |address: &SocketAddr| self.name_of(address.ip()).is_none();
        if addresses.iter().any(foreign) {
            addresses.retain(foreign);
        }
        addresses
    }
}

fn is_bridge(address: &Address) -> bool {
    BRIDGES.iter().any(|prefix| address.interface.starts_with(prefix))
}

/// Listens without blocking, on IPv4 too where `address` is IPv6.
pub fn listen_at(address: SocketAddr) -> io::Result<TcpListener> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket = rustix::net::socket_with(
        family,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    sockopt::set_socket_reuseaddr(&socket, true)?;
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, libc::SOMAXCONN)?;
    Ok(socket.into())
}

/// Tries every port once, from a random one on, so that jobs that start together do not queue for the same.
fn first_free<T>(ports: RangeInclusive<u16>, mut take: impl FnMut(u16) -> io::Result<T>) -> io::Result<T> {
    let (count, mut outcome) = (ports.len(), Err(io::ErrorKind::AddrInUse.into()));
    let skipped = getrandom::u32()? as usize % count.max(1);
    for port in ports.cycle().skip(skipped).take(count) {
        outcome = take(port);
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

/// A port that is free for rank 0 to bind, and that no other rankrun job will offer while this is held.
pub struct MasterPort {
    /// Its number.
    pub port: u16,
    _claim: UnixDatagram,
}

impl MasterPort {
    /// One of `preferred` if any is free, since a firewall may let nothing else through.
    pub fn claim(preferred: Option<&RangeInclusive<u16>>) -> io::Result<Self> {
        let claim = |port| {
            let claim = UnixDatagram::bind_addr(&net::SocketAddr::from_abstract_name(format!(
                "rankrun-port/{port}"
            ))?)?;
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?;
            Ok(Self { port, _claim: claim })
        };
        match preferred.map(|ports| first_free(ports.clone(), claim)) {
            Some(Ok(claimed)) => Ok(claimed),
            _ => first_free(MASTER_PORTS, claim),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(network: Option<Network>) -> Result<Interfaces, Error> {
        let address = |(interface, ip): (&str, &str)| Address {
            interface: interface.into(),
            ip: ip.parse().unwrap(),
            prefix: 24,
        };
        let all = [("lo", "127.0.0.1"), ("docker0", "172.17.0.1"), ("eth0", "10.0.0.2"), ("ib0", "10.9.0.2")];
        Interfaces::among(all.map(address).into(), network.as_ref())
    }

    #[test]
    fn the_address_that_ssh_used_comes_first_and_a_shared_one_is_dropped() {
        let contact = "rankrun://0@172.17.0.1:9,192.0.2.1:9,10.0.0.1:9,10.9.0.1:9".parse().unwrap();
        let order = host(None).unwrap().order(&contact, Some("10.9.0.1".parse().unwrap()));
        assert_eq!(
            Contact::new(DaemonId(0), order).to_string(),
            "rankrun://0@10.9.0.1:9,10.0.0.1:9,192.0.2.1:9"
        );
    }

    #[test]
    fn a_chosen_network_is_the_only_one_offered() {
        for network in [Network::Interface("ib0".into()), Network::Subnet("10.9.0.0/16".parse().unwrap())] {
            assert_eq!(
                host(Some(network)).unwrap().contact(DaemonId(1), 9, None).to_string(),
                "rankrun://1@10.9.0.2:9"
            );
        }
        assert!(
            host(Some(Network::Interface("eth7".into())))
                .is_err_and(|error| error.cause().contains("eth0 10.0.0.2/24"))
        );
    }
}
