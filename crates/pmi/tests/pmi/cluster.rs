//! A job's servers, joined as daemons would join them, but in memory.

use std::collections::BTreeMap;

use bytes::Bytes;
use plan::{HostId, HostList, MapBy, Placement, ProgramRequest, Rank, RankSet, Request};
use rankrun_pmi::{ClientId, Job, Output, Program, Server};

pub const NAMESPACE: &str = "job@1";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Connection {
    pub host: usize,
    pub client: ClientId,
}

pub struct Cluster {
    pub placement: Placement,
    pub servers: Vec<Server>,
    /// Every output but those that send bytes.
    pub log: Vec<Output>,
    /// While this is set, fetches stay unanswered.
    pub hold_fetches: bool,
    received: BTreeMap<Connection, Vec<u8>>,
    fences: BTreeMap<(RankSet, u64), BTreeMap<usize, Bytes>>,
    fetches: Vec<(usize, Rank)>,
}

impl Cluster {
    pub fn new(hosts: &str) -> Self {
        Self::mapped(hosts, MapBy::Slot)
    }

    pub fn mapped(hosts: &str, map_by: MapBy) -> Self {
        let (hosts, programs) = (HostList::parse(hosts).unwrap(), vec![ProgramRequest::default()]);
        let placement = Placement::new(&Request { hosts, programs, ppn: None, map_by }).unwrap();
        let server = |host| {
            Server::new(Job {
                spawned: Vec::new(),
                universe: placement.size(),
                namespace: NAMESPACE.into(),
                placement: placement.clone(),
                host: HostId(host),
                programs: vec![Program { argv: vec!["solver".into()], wdir: "/".into() }],
                session_dir: "/session".into(),
                oversubscribed: false,
                bindings: Vec::new(),
            })
        };
        Self {
            servers: (0..placement.hosts().len()).map(server).collect(),
            placement,
            log: Vec::new(),
            hold_fetches: false,
            received: BTreeMap::new(),
            fences: BTreeMap::new(),
            fetches: Vec::new(),
        }
    }

    pub fn host_of(&self, rank: u32) -> usize {
        self.placement.host_of(Rank(rank)).0 as usize
    }

    pub fn connect_pmi(&mut self, rank: u32) -> Connection {
        let host = self.host_of(rank);
        Connection { host, client: self.servers[host].connect_pmi(Rank(rank)) }
    }

    pub fn connect_pmix(&mut self, host: usize) -> Connection {
        Connection { host, client: self.servers[host].connect_pmix() }
    }

    /// Sends `bytes`, and returns all that has come back since the last read.
    pub fn exchange(&mut self, connection: Connection, bytes: &[u8]) -> Vec<u8> {
        self.servers[connection.host].receive(connection.client, bytes);
        self.read(connection)
    }

    pub fn read(&mut self, connection: Connection) -> Vec<u8> {
        while self.step() {}
        self.received.remove(&connection).unwrap_or_default()
    }

    /// Why the last connection to be closed was.
    pub fn close_reason(&self) -> &str {
        let reason = self.log.iter().rev().find_map(|output| match output {
            Output::Close { reason, .. } => Some(reason.as_str()),
            _ => None,
        });
        reason.unwrap_or("none was closed")
    }

    pub fn fetches(&self) -> usize {
        self.log.iter().filter(|output| matches!(output, Output::Fetch { .. })).count()
    }

    /// Replaces every server by one that was loaded from its saved state.
    pub fn save_and_load(&mut self) {
        for server in &mut self.servers {
            let stored = rmp_serde::to_vec_named(&server.save()).unwrap();
            *server = Server::restore(rmp_serde::from_slice(&stored).unwrap());
        }
    }

    fn step(&mut self) -> bool {
        let mut busy = false;
        for host in 0..self.servers.len() {
            while let Some(output) = self.servers[host].poll() {
                busy = true;
                self.carry_out(host, output);
            }
        }
        for (host, rank) in std::mem::take(&mut self.fetches) {
            match self.servers[self.host_of(rank.0)].rank_data(rank).filter(|_| !self.hold_fetches) {
                Some(data) => {
                    busy = true;
                    self.servers[host].fetched(rank, Ok(data));
                }
                None => self.fetches.push((host, rank)),
            }
        }
        busy
    }

    fn carry_out(&mut self, host: usize, output: Output) {
        match &output {
            Output::Send { client, bytes } => {
                return self.received.entry(Connection { host, client: *client }).or_default().extend(bytes);
            }
            Output::Fence { ranks, round, data } => {
                let gathered = self.fences.entry((ranks.clone(), *round)).or_default();
                assert!(gathered.insert(host, data.clone()).is_none(), "a host entered a round twice");
                if gathered.len() as u32 == self.placement.hosts_of(ranks).len() {
                    for &host in gathered.keys() {
                        self.servers[host].fence_done(
                            ranks,
                            *round,
                            gathered
                                .iter()
                                .map(|(&host, data)| {
                                    ([plan::HostId(host as u32)].into_iter().collect(), data.clone())
                                })
                                .collect(),
                        );
                    }
                }
            }
            Output::Fetch { rank, .. } => self.fetches.push((host, *rank)),
            _ => {}
        }
        self.log.push(output);
    }
}
