//! How restarted hosts find each other: each has one door, and knows all the others' nameplates.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, TcpListener};

use serde::{Deserialize, Serialize};
use snapshot::{PartReader, PartWriter};

use super::knock::{Key, Porch};
use super::{canonical, loopback_like};
use crate::error::{During, Error, Result};

const RECORD: &str = "addresses";
/// Beyond this many, a new home takes the place of the one before it.
const MAX_HOMES: usize = 64;

/// Where the job's other hosts reach one part, from before its restore until the job ends.
#[derive(Debug)]
pub struct Door {
    listener: TcpListener,
    nameplate: Nameplate,
    homes: Homes,
    present: usize,
}

/// Says which addresses are to be asked for at a [`Door`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nameplate {
    /// The number that the host had in [`pair`](crate::pair).
    pub host: u32,
    /// The door's address. Connections between ranks will use the same IP address, and so its network. If
    /// the listener is bound to the wildcard, the caller must put an address here that the others can reach.
    pub door: SocketAddr,
    /// Every address that its ranks may have told others.
    known_as: Vec<IpAddr>,
    /// Those that the machine has now.
    present: Vec<IpAddr>,
}

/// The addresses of each machine that a host's ranks have run on, oldest first. A rank that first looks at
/// its interfaces after a restart learns that machine's, and they must stay good as well.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Homes(Vec<Vec<IpAddr>>);

/// All that one restored host knows of the job's network.
pub(crate) struct Neighbourhood {
    pub own: u32,
    pub nameplates: BTreeMap<u32, Nameplate>,
    pub homes: Homes,
    /// Which of the homes this machine is.
    pub present: usize,
    pub key: Key,
    pub porch: Porch,
}

impl Door {
    /// Makes `listener` the door of `part`. For a job on one host, any port of 127.0.0.1 will do. Prefer
    /// IPv4: a rank's IPv6 socket can be led to an IPv4 address, but not the other way round.
    pub fn new(part: &PartReader, listener: TcpListener) -> Result<Self> {
        let (host, homes) = part.get(RECORD)?;
        Self::with_homes(host, homes, listener)
    }

    /// What every host of the job must be told.
    pub fn nameplate(&self) -> Nameplate {
        self.nameplate.clone()
    }

    pub(crate) fn with_homes(host: u32, mut homes: Homes, listener: TcpListener) -> Result<Self> {
        // Neighbours knock as soon as they are ready, which may be before we are.
        rustix::net::listen(&listener, i32::MAX)?;
        listener.set_nonblocking(true)?;
        let here = addresses_here()?;
        let present = homes.0.iter().position(|home| *home == here).unwrap_or_else(|| {
            homes.0.truncate(MAX_HOMES - 1);
            homes.0.push(here.clone());
            homes.0.len() - 1
        });
        let nameplate =
            Nameplate { host, door: listener.local_addr()?, known_as: homes.0.concat(), present: here };
        Ok(Self { listener, nameplate, homes, present })
    }

    pub(crate) fn among(self, nameplates: &[Nameplate], secret: &[u8]) -> Neighbourhood {
        let Self { listener, nameplate, homes, present } = self;
        let (own, key) = (nameplate.host, Key::new(secret));
        let nameplates =
            [&nameplate].into_iter().chain(nameplates).map(|one| (one.host, one.clone())).collect();
        Neighbourhood { own, nameplates, homes, present, key, porch: Porch::new(listener, own, key) }
    }
}

impl Homes {
    /// Those of ranks that have never moved.
    pub fn first() -> Result<Self> {
        Ok(Self(vec![addresses_here()?]))
    }

    pub fn write(&self, host: u32, part: &mut PartWriter) -> Result<()> {
        Ok(part.put(RECORD, &(host, self))?)
    }

    pub fn had(&self, home: usize, ip: IpAddr) -> bool {
        self.0.get(home).is_some_and(|addresses| addresses.contains(&ip))
    }

    pub fn ever_had(&self, ip: IpAddr) -> bool {
        self.0.iter().flatten().any(|&own| own == ip)
    }

    /// The address that the first machine would most likely have sent from, to reach `peer`.
    pub fn source_for(&self, peer: SocketAddr) -> IpAddr {
        let difference = |own: &IpAddr| match (own, peer.ip()) {
            (IpAddr::V4(own), IpAddr::V4(peer)) => {
                Some((u128::from(own.to_bits() ^ peer.to_bits()), (*own).into()))
            }
            (IpAddr::V6(own), IpAddr::V6(peer)) => Some((own.to_bits() ^ peer.to_bits(), (*own).into())),
            _ => None,
        };
        let nearest = self.0.iter().find_map(|home| home.iter().filter_map(difference).min());
        nearest.filter(|_| !peer.ip().is_loopback()).map_or(loopback_like(peer), |(_, own)| own)
    }
}

impl Neighbourhood {
    pub fn door_of(&self, host: u32) -> Result<SocketAddr> {
        let missing = || Error::failed(format_args!("the door of host {host} is not known"));
        self.nameplates.get(&host).map(|nameplate| canonical(nameplate.door)).ok_or_else(missing)
    }

    pub fn is_reached_by_ipv4(&self) -> bool {
        self.nameplates.len() > 1 && self.door_of(self.own).is_ok_and(|door| door.is_ipv4())
    }

    /// The hosts whose ranks may believe that `ip` is theirs, this one first.
    pub fn claimants(&self, ip: IpAddr) -> Vec<u32> {
        if ip.is_loopback() {
            return vec![self.own];
        }
        let claiming = self.nameplates.values().filter(|nameplate| nameplate.known_as.contains(&ip));
        let mut hosts: Vec<_> = claiming.map(|nameplate| nameplate.host).collect();
        hosts.sort_by_key(|&host| host != self.own);
        hosts
    }

    /// Whether `ip` really belongs to a machine that the job is on.
    pub fn is_inhabited(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.nameplates.values().any(|nameplate| nameplate.present.contains(&ip))
    }
}

pub(crate) fn addresses_here() -> Result<Vec<IpAddr>> {
    let addresses = sys::interface::addresses().during("list the network interfaces")?;
    Ok(addresses.into_iter().map(|address| address.ip).filter(|ip| !ip.is_loopback()).collect())
}
