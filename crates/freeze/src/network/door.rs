//! How restarted hosts find each other: each has one door, and knows all the others' nameplates.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};

use serde::{Deserialize, Serialize};
use snapshot::{PartReader, PartWriter};

use super::canonical;
use super::homes::{Homes, Interface, interfaces_here, ipv4_of};
use super::knock::{Key, Porch};
use crate::error::{Error, Result};

const RECORD: &str = "addresses";

/// Where the job's other hosts reach one part, from before its restore until the job ends.
#[derive(Debug)]
pub struct Door {
    listener: TcpListener,
    nameplate: Nameplate,
}

/// Says which addresses are to be asked for at a [`Door`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nameplate {
    /// The number that the host had in [`pair`](crate::pair).
    pub host: u32,
    /// The door's address. Connections between ranks will use the same IP address, and so its network. If
    /// the listener is bound to the wildcard, the caller must put an address here that the others can reach.
    pub door: SocketAddr,
    homes: Homes,
    /// The machine's interfaces as they are now.
    present: Vec<Interface>,
}

/// All that one restored host knows of the job's network.
pub(crate) struct Neighbourhood {
    pub own: u32,
    pub nameplates: BTreeMap<u32, Nameplate>,
    pub homes: Homes,
    /// The IPv4 interfaces to show to ranks, unless they are the real ones.
    pub disguise: Option<Vec<(String, Ipv4Addr)>>,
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
        let present = interfaces_here()?;
        homes.move_to(&present);
        Ok(Self { nameplate: Nameplate { host, door: listener.local_addr()?, homes, present }, listener })
    }

    /// Writes what [`new`](Self::new) reads.
    pub(crate) fn describe(host: u32, homes: &Homes, part: &mut PartWriter) -> Result<()> {
        Ok(part.put(RECORD, &(host, homes))?)
    }

    pub(crate) fn among(self, nameplates: &[Nameplate], secret: &[u8]) -> Neighbourhood {
        let Self { listener, nameplate } = self;
        let (own, homes, key) = (nameplate.host, nameplate.homes.clone(), Key::new(secret));
        let disguise =
            Some(homes.disguise(&nameplate.present)).filter(|shown| *shown != ipv4_of(&nameplate.present));
        let nameplates =
            [&nameplate].into_iter().chain(nameplates).map(|one| (one.host, one.clone())).collect();
        Neighbourhood { own, nameplates, homes, disguise, key, porch: Porch::new(listener, own, key) }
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

    /// The hosts whose ranks may believe that `ip` is theirs, the likeliest first.
    pub fn claimants(&self, ip: IpAddr) -> Vec<u32> {
        if ip.is_loopback() {
            return vec![self.own];
        }
        let mut claiming: Vec<_> = self.nameplates.values().filter(|one| one.homes.ever_had(ip)).collect();
        claiming.sort_by_key(|one| (!one.homes.had_first(ip), one.host != self.own));
        claiming.into_iter().map(|one| one.host).collect()
    }

    /// Whether `ip` really belongs to a machine that the job is on.
    pub fn is_inhabited(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.nameplates.values().flat_map(|one| &one.present).any(|&(_, own)| own == ip)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_stored_record_of_addresses_is_read_whole() {
        samples::assert_compatible::<(u32, Homes)>(RECORD);
    }
}
