//! Reads the launcher's stdin, no further ahead than the slowest rank that takes it.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use tokio::task::{JoinHandle, spawn_blocking};
use wire::DaemonId;

use crate::flow::INPUT_WINDOW;

const READ_BYTES: usize = 256 << 10;
/// How often a launcher in the background looks whether the terminal is its own again.
const BACKGROUND_PAUSE: Duration = Duration::from_millis(200);

/// Stdin is shared with other programs, so it is left blocking, and a thread waits for it. Waiting and reading
/// are separate steps, so that nothing is taken from it until it can be sent.
enum State {
    Idle,
    Waiting(JoinHandle<()>),
    /// Gives `None` if there was nothing after all.
    Reading(JoinHandle<Option<Bytes>>),
    Ended,
}

pub(super) struct Input {
    state: State,
    sent: u64,
    /// The daemons that still have a reader, and how much each has passed on.
    taken: BTreeMap<DaemonId, u64>,
}

impl Input {
    pub fn new(is_wanted: bool) -> Self {
        Self { state: if is_wanted { State::Idle } else { State::Ended }, sent: 0, taken: BTreeMap::new() }
    }

    pub fn begin(&mut self, readers: impl Iterator<Item = DaemonId>) {
        self.taken = readers.map(|daemon| (daemon, 0)).collect();
        self.sent = 0;
    }

    pub fn readers(&self) -> impl Iterator<Item = DaemonId> {
        self.taken.keys().copied()
    }

    pub fn taken(&mut self, daemon: DaemonId, taken: Option<u64>) {
        match taken {
            Some(taken) => self.taken.insert(daemon, taken),
            None => self.taken.remove(&daemon),
        };
    }

    /// The next piece for [`Self::readers`]. An empty one is the last.
    pub async fn next(&mut self) -> Bytes {
        loop {
            match &mut self.state {
                State::Idle
                    if self.taken.values().min().is_some_and(|taken| self.sent < taken + INPUT_WINDOW) =>
                {
                    self.state = State::Waiting(spawn_blocking(wait));
                }
                State::Idle | State::Ended => std::future::pending().await,
                State::Waiting(task) => {
                    let _ = task.await;
                    self.state = State::Reading(spawn_blocking(read));
                }
                State::Reading(task) => {
                    let piece = task.await.unwrap_or(Some(Bytes::new()));
                    self.state =
                        if piece.as_ref().is_some_and(Bytes::is_empty) { State::Ended } else { State::Idle };
                    if let Some(piece) = piece {
                        self.sent += piece.len() as u64;
                        return piece;
                    }
                }
            }
        }
    }
}

fn wait() {
    let stdin = io::stdin();
    loop {
        let _ = rustix::event::poll(&mut [PollFd::new(&stdin, PollFlags::IN)], None);
        if !is_in_background() {
            return;
        }
        std::thread::sleep(BACKGROUND_PAUSE);
    }
}

fn is_in_background() -> bool {
    rustix::termios::tcgetpgrp(io::stdin()).is_ok_and(|owner| owner != rustix::process::getpgrp())
}

fn read() -> Option<Bytes> {
    let mut piece = Vec::with_capacity(READ_BYTES);
    match rustix::io::read(io::stdin(), spare_capacity(&mut piece)) {
        Err(Errno::AGAIN | Errno::INTR) => None,
        Err(Errno::IO) if is_in_background() => None,
        _ => {
            piece.shrink_to_fit();
            Some(piece.into())
        }
    }
}
