//! Who is in a context, and which of them share a host.

use std::collections::BTreeMap;

use crate::engine::PeerId;
use crate::tuning::{MEMORY_PIECE, NETWORK_PIECE};

pub struct Topology {
    /// The members, by rank.
    pub peers: Vec<PeerId>,
    pub rank: usize,
    /// For each member, the first peer that it can share memory with.
    pub hosts: Vec<PeerId>,
    /// The members on this rank's host, and this rank's place among them.
    local: (Vec<PeerId>, usize),
    /// From each host, the member at that same place, and this rank's place among those.
    lane: (Vec<PeerId>, usize),
    pub host_count: usize,
    /// Whether all hosts have equally many members.
    pub is_even: bool,
    /// Whether each host's ranks are consecutive.
    pub is_blocked: bool,
}

/// The ranks that run an algorithm: a context, or a part of one.
#[derive(Clone, Copy)]
pub struct Team<'t> {
    pub peers: &'t [PeerId],
    /// This rank's index in `peers`.
    pub me: usize,
    /// The unit of pipelining, in bytes.
    pub piece: usize,
}

impl Team<'_> {
    #[inline]
    pub fn size(&self) -> usize {
        self.peers.len()
    }
}

impl Topology {
    pub fn new(peers: Vec<PeerId>, hosts: Vec<PeerId>, rank: usize) -> Self {
        let (mut by_host, mut index_of) = (Vec::<Vec<PeerId>>::new(), BTreeMap::new());
        for (&peer, host) in peers.iter().zip(&hosts) {
            let index = *index_of.entry(host).or_insert(by_host.len());
            by_host.resize(index_of.len(), Vec::new());
            by_host[index].push(peer);
        }
        let with_place = |members: Vec<PeerId>| {
            let place = members.iter().position(|&peer| peer == peers[rank]).unwrap_or(0);
            (members, place)
        };
        let local = with_place(by_host[index_of[&hosts[rank]]].clone());
        Self {
            lane: with_place(by_host.iter().filter_map(|members| members.get(local.1).copied()).collect()),
            host_count: by_host.len(),
            is_even: by_host.iter().all(|members| members.len() == local.0.len()),
            is_blocked: by_host.concat() == peers,
            local,
            peers,
            rank,
            hosts,
        }
    }

    /// The rank of a member.
    pub fn rank_of(&self, peer: PeerId) -> usize {
        let peers = &self.peers;
        match peers.get(peer as usize) {
            Some(&same) if same == peer => peer as usize,
            _ => peers.iter().position(|&member| member == peer).unwrap_or(peers.len()),
        }
    }

    #[inline]
    pub fn everyone(&self) -> Team<'_> {
        let piece = if self.host_count == 1 { MEMORY_PIECE } else { NETWORK_PIECE };
        Team { peers: &self.peers, me: self.rank, piece }
    }

    pub fn local(&self) -> Team<'_> {
        Team { peers: &self.local.0, me: self.local.1, piece: MEMORY_PIECE }
    }

    pub fn lane(&self) -> Team<'_> {
        Team { peers: &self.lane.0, me: self.lane.1, piece: NETWORK_PIECE }
    }
}
