//! Says which of many descriptors has work, in turns, so that a busy one starves no other.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// The most events taken from the kernel at once.
const BATCH: usize = 256;

/// Edge-triggered: whoever stops short of `EAGAIN` must [`Self::mark`] the descriptor for another turn.
pub(crate) struct Poller {
    epoll: AsyncFd<OwnedFd>,
    events: Vec<Event>,
    turns: VecDeque<u64>,
    marked: HashSet<u64>,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let epoll = link::wait::watch(epoll::create(CreateFlags::CLOEXEC)?, Interest::READABLE)?;
        Ok(Self { epoll, events: Vec::with_capacity(BATCH), turns: VecDeque::new(), marked: HashSet::new() })
    }

    /// Makes `fd` non-blocking, and watches it for `events` until it is closed.
    pub fn add(&mut self, fd: impl AsFd, token: u64, events: EventFlags) -> io::Result<()> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(token), events | EventFlags::ET)?)
    }

    /// Watches `fd`, which has been added, for other `events`.
    pub fn change(&mut self, fd: impl AsFd, token: u64, events: EventFlags) -> io::Result<()> {
        Ok(epoll::modify(&self.epoll, fd, EventData::new_u64(token), events | EventFlags::ET)?)
    }

    /// Gives `token` a turn, after those that wait for one.
    pub fn mark(&mut self, token: u64) {
        if self.marked.insert(token) {
            self.turns.push_back(token);
        }
    }

    /// Waits until [`Self::next_turn`] has something, and lets other tasks run first in any case.
    pub async fn ready(&mut self) {
        if !self.turns.is_empty() {
            tokio::task::yield_now().await;
            self.collect();
        }
        while self.turns.is_empty() {
            match self.epoll.readable().await {
                Ok(mut readiness) => readiness.clear_ready(),
                Err(_) => std::future::pending().await,
            }
            self.collect();
        }
    }

    /// Takes all the events that the kernel has, without waiting.
    pub fn collect(&mut self) {
        let at_once = Timespec { tv_sec: 0, tv_nsec: 0 };
        loop {
            let count =
                epoll::wait(&self.epoll, spare_capacity(&mut self.events), Some(&at_once)).unwrap_or(0);
            let tokens = self.events.drain(..).map(|event| event.data.u64());
            self.turns.extend(tokens.filter(|&token| self.marked.insert(token)));
            if count < BATCH {
                return;
            }
        }
    }

    /// How many descriptors wait for a turn.
    pub fn waiting(&self) -> usize {
        self.turns.len()
    }

    pub fn next_turn(&mut self) -> Option<u64> {
        self.turns.pop_front().inspect(|token| _ = self.marked.remove(token))
    }
}
