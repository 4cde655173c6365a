//! The cut across hosts: matches the two ends of every TCP connection that leaves a host.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::aliases::Cookie;
use crate::error::{Error, Result};

/// A connection's real local and remote address. Unlike aliases, no two sockets have the same.
pub(crate) type Route = (SocketAddr, SocketAddr);

/// What one stopped host says of its connections to elsewhere. From
/// [`Frozen::settle`](crate::Frozen::settle).
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ends {
    pub(crate) loose: Vec<LooseEnd>,
    /// Sockets that have been closed, and whose last bytes or FIN may still be on their way.
    pub(crate) closing: Vec<Route>,
    pub(crate) listening: Vec<SocketAddr>,
    pub(crate) addresses: Vec<IpAddr>,
}

/// A socket whose peer is not among those of its own host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LooseEnd {
    pub cookie: Cookie,
    pub route: Route,
    pub holder: String,
    pub believed_peer: SocketAddr,
    pub peer_has_closed: bool,
    /// Bytes that the peer had no room for.
    pub undelivered: usize,
}

/// Tells one host where its connections lead. From [`pair`], for [`Frozen::capture`](crate::Frozen::capture).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pairing {
    pub(crate) host: u32,
    pub(crate) links: BTreeMap<Cookie, Link>,
    /// Those that leave the job.
    pub(crate) outside: BTreeSet<Cookie>,
}

/// One end's view of a connection between two hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Link {
    /// The other host.
    pub host: u32,
    /// The same at both ends, and for no other connection of the snapshot.
    pub number: usize,
}

/// Decides whether the stopped hosts make a consistent cut, and if so returns each one's [`Pairing`].
///
/// The keys are the caller's numbers for the hosts; each part's [`Nameplate`](crate::Nameplate) will carry
/// its own. With [`Error::NotNow`], resume all hosts and try again. Does no I/O.
pub fn pair(hosts: &BTreeMap<u32, Ends>) -> Result<BTreeMap<u32, Pairing>> {
    let all: Vec<_> =
        hosts.iter().flat_map(|(&host, ends)| ends.loose.iter().map(move |end| (host, end))).collect();
    let by_route: HashMap<_, _> =
        all.iter().enumerate().map(|(index, (_, end))| (end.route, index)).collect();
    let closing: HashSet<_> = hosts.values().flat_map(|ends| &ends.closing).collect();
    let mut pairings: BTreeMap<_, _> = hosts
        .keys()
        .map(|&host| (host, Pairing { host, links: BTreeMap::new(), outside: BTreeSet::new() }))
        .collect();

    let mut unsettled = None;
    for (index, &(host, end)) in all.iter().enumerate() {
        let LooseEnd { route: (local, peer), holder, believed_peer, .. } = end;
        let mut wait = |what: &str| {
            unsettled
                .get_or_insert_with(|| format!("a TCP connection of {holder} to {believed_peer} {what}"));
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
    unsettled.map_or(Ok(pairings), |why| Err(Error::not_now(why)))
}

impl Ends {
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

    fn holding(route: Route, change: fn(&mut LooseEnd)) -> Ends {
        let (holder, believed_peer) = ("rank 3".into(), route.1);
        let mut end =
            LooseEnd { cookie: 1, route, holder, believed_peer, peer_has_closed: false, undelivered: 0 };
        change(&mut end);
        Ends { loose: vec![end], ..Ends::default() }
    }

    fn verdict(first: Ends, second: Ends) -> Result<BTreeMap<u32, Pairing>> {
        pair(&BTreeMap::from([(4, first), (7, second)]))
    }

    #[test]
    fn both_ends_get_the_same_number_and_each_others_host() {
        let pairings = verdict(holding(route(A, B), |_| {}), holding(route(B, A), |_| {})).unwrap();
        assert_eq!(pairings[&4].links[&1], Link { host: 7, number: 0 });
        assert_eq!(pairings[&7].links[&1], Link { host: 4, number: 0 });
    }

    #[test]
    fn connection_that_is_opening_closing_or_overfull_is_waited_for() {
        let (listening, addresses) =
            (vec!["0.0.0.0:2000".parse().unwrap()], vec!["10.0.0.2".parse().unwrap()]);
        for (second, why) in [
            (Ends { listening, addresses, ..Ends::default() }, "has not been accepted"),
            (Ends { closing: vec![route(B, A)], ..Ends::default() }, "is being closed"),
            (holding(route(B, A), |end| end.undelivered = 5), "holds 5 bytes"),
        ] {
            let error = verdict(holding(route(A, B), |_| {}), second).unwrap_err();
            assert!(matches!(&error, Error::NotNow { why: said } if said.contains(why)), "{error}");
        }
    }

    #[test]
    fn connection_to_the_outside_is_told_apart_unless_its_peer_has_closed() {
        assert_eq!(verdict(holding(route(A, B), |_| {}), Ends::default()).unwrap()[&4].outside, [1].into());
        let closed = verdict(holding(route(A, B), |end| end.peer_has_closed = true), Ends::default());
        assert!(closed.unwrap()[&4].outside.is_empty());
    }
}
