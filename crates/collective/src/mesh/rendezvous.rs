//! How ranks learn each other's addresses, and a secret, from a store that may hold a dead run's keys.
//!
//! 1. Rank 0 posts a *call*, with a fresh nonce.
//! 2. Every other rank *answers* each call that it sees, with that nonce and its *info*, which has a nonce of its own.
//! 3. Rank 0 takes only answers to its own call, and replaces the call with the *address book* of all infos.
//! 4. A rank takes only an address book that has its own info.
//!
//! So nothing is believed that was written before its reader began, and the keys stay the same few.

use std::net::SocketAddr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use store::Store;

use super::{Nonce, VERSION};
use crate::error::{Error, Result};
use crate::limits::MAX_BLAMED;
use crate::options::Options;
use crate::stopwatch::Stopwatch;
use crate::tuning::SLICE;

const NOTICE_KEY: &str = "collective/notice";
const ABSENCE_HELP: &str =
    "check that every rank has started, with its own rank, the same size and the same store";
const SHORTEST_PAUSE: Duration = Duration::from_micros(20);

fn answer_key(rank: usize) -> String {
    format!("collective/answer/{rank}")
}

/// What the others need to know of a rank.
#[derive(Clone, Serialize, Deserialize)]
pub struct RankInfo {
    /// Fresh for each meeting. It also names the rank's Unix socket.
    pub name: Nonce,
    pub addresses: Vec<SocketAddr>,
    pub memory_domain: usize,
    common: Common,
}

/// What all ranks must have in common.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Common {
    version: u32,
    is_big_endian: bool,
    size: usize,
    base: usize,
    lazy: bool,
}

impl RankInfo {
    pub fn new(name: Nonce, size: usize, addresses: Vec<SocketAddr>, options: &Options) -> Self {
        let (base, lazy, is_big_endian) = (options.base, options.lazy, cfg!(target_endian = "big"));
        let common = Common { version: VERSION, is_big_endian, size, base, lazy };
        Self { name, addresses, memory_domain: options.memory_domain, common }
    }
}

impl Common {
    fn describe(&self) -> String {
        let Self { version, is_big_endian, size, base, lazy } = self;
        let (mesh, order) =
            (if *lazy { "lazy" } else { "full" }, if *is_big_endian { ", big-endian" } else { "" });
        format!("wants a {mesh} mesh of {size} ranks with base {base} (protocol {version}{order})")
    }
}

#[derive(Serialize, Deserialize)]
pub struct AddressBook {
    pub secret: Nonce,
    pub infos: Vec<RankInfo>,
}

#[derive(Serialize, Deserialize)]
enum Notice {
    Call(Nonce),
    #[serde(rename = "Roster")]
    AddressBook(AddressBook),
    /// For the ranks with these names: rank 0 has given up.
    Failure(Vec<Nonce>, Error),
}

#[derive(Serialize, Deserialize)]
struct Answer {
    call: Nonce,
    info: RankInfo,
}

pub fn meet(store: &dyn Store, rank: usize, info: RankInfo, options: &Options) -> Result<AddressBook> {
    let rendezvous = Rendezvous { store, options, watch: Stopwatch::start(), next_slice: SLICE };
    if rank == 0 { rendezvous.lead(info) } else { rendezvous.follow(rank, info) }
}

struct Rendezvous<'a> {
    store: &'a dyn Store,
    options: &'a Options,
    watch: Stopwatch,
    next_slice: Duration,
}

impl Rendezvous<'_> {
    fn lead(mut self, info: RankInfo) -> Result<AddressBook> {
        let (call, common) = (info.name, info.common.clone());
        self.post(NOTICE_KEY, &Notice::Call(call))?;
        let (mut infos, mut has_time) = (vec![info], true);
        while has_time && infos.len() < common.size {
            match self.answer(infos.len(), &call)? {
                Some(info) => infos.push(info),
                None => has_time = self.pause()?,
            }
        }
        let (mut answered, mut absent) = (infos.into_iter().enumerate().collect::<Vec<_>>(), Vec::new());
        for rank in answered.len()..common.size {
            match self.answer(rank, &call)? {
                Some(info) => answered.push((rank, info)),
                None => absent.push(rank),
            }
        }
        let error = match answered.iter().find(|(_, info)| info.common != common) {
            Some((rank, info)) => {
                Error::disagreement((0, common.describe()), (*rank, info.common.describe()))
            }
            None if !absent.is_empty() => Error::timeout(absent, self.options.timeout, ABSENCE_HELP),
            None => {
                let mut secret = Nonce::default();
                getrandom::fill(&mut secret).map_err(Error::cannot("get random bytes"))?;
                let infos: Vec<_> = answered.into_iter().map(|(_, info)| info).collect();
                self.post(NOTICE_KEY, &Notice::AddressBook(AddressBook { secret, infos: infos.clone() }))?;
                return Ok(AddressBook { secret, infos });
            }
        };
        self.post(
            NOTICE_KEY,
            &Notice::Failure(answered.iter().map(|(_, info)| info.name).collect(), error.clone()),
        )?;
        Err(error)
    }

    fn follow(mut self, rank: usize, info: RankInfo) -> Result<AddressBook> {
        let mut answered = None;
        loop {
            match self.read(NOTICE_KEY)? {
                Some(Notice::Call(call)) if answered != Some(call) => {
                    self.post(&answer_key(rank), &Answer { call, info: info.clone() })?;
                    answered = Some(call);
                }
                Some(Notice::AddressBook(book))
                    if book.infos.len() == info.common.size && book.infos[rank].name == info.name =>
                {
                    return Ok(book);
                }
                Some(Notice::Failure(names, error)) if names.contains(&info.name) => return Err(error),
                _ => {}
            }
            if !self.pause()? {
                return Err(Error::timeout(
                    self.absent(answered, info.common.size),
                    self.options.timeout,
                    ABSENCE_HELP,
                ));
            }
        }
    }

    /// Who has not answered the call; or rank 0, if there was none, or nobody else is to blame.
    fn absent(&self, call: Option<Nonce>, size: usize) -> Vec<usize> {
        let is_absent = |rank: &usize| call.is_some_and(|call| matches!(self.answer(*rank, &call), Ok(None)));
        let absent: Vec<_> = (1..size).filter(is_absent).take(MAX_BLAMED).collect();
        if absent.is_empty() { vec![0] } else { absent }
    }

    fn answer(&self, rank: usize, call: &Nonce) -> Result<Option<RankInfo>> {
        Ok(self
            .read::<Answer>(&answer_key(rank))?
            .filter(|answer| answer.call == *call)
            .map(|answer| answer.info))
    }

    /// A value that makes no sense is as stale as any other.
    fn read<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        Ok(self.store.get(key)?.and_then(|bytes| rmp_serde::from_slice(&bytes).ok()))
    }

    fn post(&self, key: &str, value: &impl Serialize) -> Result<()> {
        Ok(self.store.set(key, &rmp_serde::to_vec(value).map_err(Error::cannot("encode an address"))?)?)
    }

    /// Stores cannot wait for a key to change, so this sleeps for a fraction of the time waited so far. Returns
    /// whether there is time left.
    fn pause(&mut self) -> Result<bool> {
        let waited = self.watch.read();
        if waited >= self.next_slice {
            self.next_slice = waited + SLICE;
            if self.options.interrupt.as_ref().is_some_and(|interrupt| interrupt.is_wanted()) {
                return Err(Error::Interrupted);
            }
        }
        std::thread::sleep((waited / 8).clamp(SHORTEST_PAUSE, SLICE));
        Ok(waited < self.options.timeout)
    }
}
