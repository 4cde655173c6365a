//! Makes the links between ranks, and owns them for all the contexts that use them.

mod connector;
mod device;
mod handshake;
mod rendezvous;

use std::sync::Arc;

use parking_lot::Mutex;
use rustix::thread::CpuSet;
use store::Store;

use self::connector::Connector;
use self::device::Listeners;
use self::rendezvous::RankInfo;
use crate::engine::{Node, PeerId};
use crate::error::{Error, Result, require};
use crate::limits::MAX_RANKS;
use crate::options::Options;
use crate::process::Process;

/// Changes with anything that two ranks must have in common: messages, layouts, the sizes in `tuning`.
const VERSION: u32 = 1;

type Nonce = [u8; 32];

pub struct Mesh {
    pub node: Arc<Node>,
    pub options: Options,
    connector: Mutex<Option<connector::Running>>,
    pub process: Process,
}

impl Mesh {
    /// The id of the context in which ranks introduce themselves.
    pub const FIRST_CONTEXT: u64 = 0;

    /// Learns where the other ranks are, and starts to connect to them.
    pub fn meet(
        rank: usize,
        size: usize,
        store: &dyn Store,
        options: Options,
    ) -> Result<(Arc<Self>, Locality)> {
        require!((1..=MAX_RANKS).contains(&size), "a context has from 1 to {MAX_RANKS} ranks, not {size}");
        require!(rank < size, "there is no rank {rank} among {size} ranks, which count from 0");
        require!(options.base >= 2, "the base must be at least 2, not {}", options.base);
        let process = Process::current()?;
        let node = Node::new(size, options.backlog).map_err(Error::cannot("make an eventfd"))?;
        node.lock().group(Self::FIRST_CONTEXT);
        let (mut host, mut connector) = (0, None);
        if size > 1 {
            let mut name = Nonce::default();
            getrandom::fill(&mut name).map_err(Error::cannot("get random bytes"))?;
            let listeners = Listeners::open(&name, options.device.as_deref())?;
            let book = rendezvous::meet(
                store,
                rank,
                RankInfo::new(name, size, listeners.addresses.clone(), &options),
                &options,
            )?;
            host = device::first_neighbour(&book.infos, rank);
            if !options.lazy {
                node.lock().await_all(rank as PeerId);
            }
            let started = Connector::new(node.clone(), rank as PeerId, book, listeners).start();
            connector = Some(started.map_err(Error::cannot("start a thread"))?);
        }
        let mesh = Self { node, options, connector: Mutex::new(connector), process };
        Ok((Arc::new(mesh), Locality::new(host)))
    }

    /// A full mesh needs no open port, and no thread.
    pub fn stop_listening_unless_lazy(&self) {
        if !self.options.lazy {
            self.connector.lock().take();
        }
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.node.close();
        } else {
            std::mem::forget((self.node.clone(), self.connector.get_mut().take()));
        }
    }
}

/// Where a rank runs.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Locality {
    /// The first rank that it can share memory with.
    pub host: PeerId,
    /// A bit for each core that it may use.
    cores: [u32; 32],
}

impl Locality {
    fn new(host: PeerId) -> Self {
        // The call fails where there are more cores than bits.
        let allowed = rustix::thread::sched_getaffinity(None).ok();
        let is_allowed = |core| core < CpuSet::MAX_CPU && allowed.is_none_or(|allowed| allowed.is_set(core));
        let word = |index: usize| (0..32).map(|bit| u32::from(is_allowed(32 * index + bit)) << bit).sum();
        Self { host, cores: std::array::from_fn(word) }
    }

    /// Whether this rank's host has more ranks than they have cores between them.
    pub fn is_crowded(&self, all: &[Self]) -> bool {
        let neighbours = || all.iter().filter(|other| other.host == self.host);
        let word = |index: usize| neighbours().fold(0, |word, other| word | other.cores[index]);
        neighbours().count() > (0..self.cores.len()).map(|index| word(index).count_ones() as usize).sum()
    }
}
