//! Matches the two ends of every TCP connection that leaves a host, at a snapshot.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::socket::Cookie;

/// A connection's real local and remote address. Unlike aliases, no two sockets have the same.
pub type Route = (SocketAddr, SocketAddr);

/// What one stopped host reports about its TCP sockets. Addresses are real ones.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HostConnections {
    /// The connections that leave the host.
    pub unpaired: Vec<UnpairedEnd>,
    /// Sockets that have been closed, and whose last bytes or FIN may still be on their way. They matter only if
    /// [`Pairing::has_outside`] without them.
    pub closing: Vec<Route>,
    /// Where the job listens.
    pub listening: Vec<SocketAddr>,
    /// The machine's IP addresses.
    pub addresses: Vec<IpAddr>,
}

/// A socket whose peer is not among the sockets of its own host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UnpairedEnd {
    /// Which socket it is.
    pub cookie: Cookie,
    /// Its real addresses.
    pub route: Route,
    /// Who has it, for messages.
    pub holder: String,
    /// The address that the holder knows the peer by, for messages.
    pub virtual_peer: SocketAddr,
    /// Whether the peer's FIN has arrived.
    pub peer_has_closed: bool,
    /// Bytes that the peer had no room for.
    pub undelivered: usize,
}

/// Tells one host where its connections lead.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pairing {
    host: u32,
    links: BTreeMap<Cookie, Link>,
    /// The sockets whose peers are no part of the job.
    outside: BTreeSet<Cookie>,
}

/// One end's view of a connection between two hosts. Part of the snapshot format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    /// The other host.
    pub host: u32,
    /// The same at both ends, and for no other connection of the snapshot.
    pub number: usize,
}

impl Pairing {
    /// The host that this is for.
    pub fn host(&self) -> u32 {
        self.host
    }

    /// Where a socket leads, if its peer is on another host of the job.
    pub fn link(&self, socket: Cookie) -> Option<Link> {
        self.links.get(&socket).copied()
    }

    /// Whether any socket's peer is no part of the job, or else is among the [`HostConnections::closing`] of a host.
    pub fn has_outside(&self) -> bool {
        !self.outside.is_empty()
    }

    /// Whether a socket's peer is no part of the job.
    pub fn leads_outside(&self, socket: Cookie) -> bool {
        self.outside.contains(&socket)
    }
}

/// Decides whether the stopped hosts make a consistent cut, and if so returns each host's [`Pairing`]. Does no I/O.
///
/// The keys are the caller's numbers for the hosts. The only error is [`Error::Unsettled`].
pub fn pair(hosts: &BTreeMap<u32, HostConnections>) -> Result<BTreeMap<u32, Pairing>> {
    let all: Vec<_> =
        hosts.iter().flat_map(|(&host, ends)| ends.unpaired.iter().map(move |end| (host, end))).collect();
    let by_route: HashMap<_, _> =
        all.iter().enumerate().map(|(index, (_, end))| (end.route, index)).collect();
    let closing: HashSet<_> = hosts.values().flat_map(|ends| &ends.closing).collect();
    let mut pairings: BTreeMap<_, _> = hosts
        .keys()
        .map(|&host| (host, Pairing { host, links: BTreeMap::new(), outside: BTreeSet::new() }))
        .collect();

    let mut unsettled = None;
    for (index, &(host, end)) in all.iter().enumerate() {
        let UnpairedEnd { route: (local, peer), holder, virtual_peer, .. } = end;
        let mut wait = |what: &str| {
            unsettled.get_or_insert_with(|| format!("a TCP connection of {holder} to {virtual_peer} {what}"));
        };
        match by_route.get(&(*peer, *local)) {
            Some(&far) => {
                if end.undelivered > 0 {
                    wait(&format!("holds {} bytes that the receiver has no room for", end.undelivered));
                }
                let link = Link { host: all[far].0, number: index.min(far) };
                pairings.entry(host).and_modify(|pairing| _ = pairing.links.insert(end.cookie, link));
            }
            _ if end.peer_has_closed => {}
            _ if closing.contains(&(*peer, *local)) => wait("is being closed"),
            _ if hosts.values().any(|ends| ends.listens_at(*peer)) => wait("has not been accepted yet"),
            None => drop(pairings.entry(host).and_modify(|pairing| _ = pairing.outside.insert(end.cookie))),
        }
    }
    unsettled.map_or(Ok(pairings), |why| Err(Error::Unsettled { why }))
}

impl HostConnections {
    fn listens_at(&self, address: SocketAddr) -> bool {
        let is_here = address.ip().is_loopback() || self.addresses.contains(&address.ip());
        let covers =
            |own: &SocketAddr| *own == address || own.ip().is_unspecified() && own.port() == address.port();
        is_here && self.listening.iter().any(covers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: &str = "10.0.0.1:1000";
    const B: &str = "10.0.0.2:2000";

    fn route(local: &str, peer: &str) -> Route {
        (local.parse().unwrap(), peer.parse().unwrap())
    }

    fn holding(route: Route, change: fn(&mut UnpairedEnd)) -> HostConnections {
        let (holder, virtual_peer) = ("rank 3".into(), route.1);
        let mut end =
            UnpairedEnd { cookie: 1, route, holder, virtual_peer, peer_has_closed: false, undelivered: 0 };
        change(&mut end);
        HostConnections { unpaired: vec![end], ..HostConnections::default() }
    }

    fn pair_two(first: HostConnections, second: HostConnections) -> Result<BTreeMap<u32, Pairing>> {
        pair(&BTreeMap::from([(4, first), (7, second)]))
    }

    #[test]
    fn both_ends_get_the_same_number_and_each_others_host() {
        let pairings = pair_two(holding(route(A, B), |_| {}), holding(route(B, A), |_| {})).unwrap();
        assert_eq!(pairings[&4].links[&1], Link { host: 7, number: 0 });
        assert_eq!(pairings[&7].links[&1], Link { host: 4, number: 0 });
    }

    #[test]
    fn connection_that_is_opening_closing_or_overfull_is_waited_for() {
        let (listening, addresses) =
            (vec!["0.0.0.0:2000".parse().unwrap()], vec!["10.0.0.2".parse().unwrap()]);
        for (second, why) in [
            (HostConnections { listening, addresses, ..HostConnections::default() }, "has not been accepted"),
            (HostConnections { closing: vec![route(B, A)], ..HostConnections::default() }, "is being closed"),
            (holding(route(B, A), |end| end.undelivered = 5), "holds 5 bytes"),
        ] {
            let error = pair_two(holding(route(A, B), |_| {}), second).unwrap_err();
            assert!(matches!(&error, Error::Unsettled { why: said } if said.contains(why)), "{error}");
        }
    }

    #[test]
    fn connection_to_the_outside_is_told_apart_unless_its_peer_has_closed() {
        assert_eq!(
            pair_two(holding(route(A, B), |_| {}), HostConnections::default()).unwrap()[&4].outside,
            [1].into()
        );
        let closed =
            pair_two(holding(route(A, B), |end| end.peer_has_closed = true), HostConnections::default());
        assert!(closed.unwrap()[&4].outside.is_empty());
    }
}
