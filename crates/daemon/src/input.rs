//! Writes the launcher's stdin to the ranks that read it.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bytes::Bytes;
use plan::Rank;
use proto::Report;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::labels::{Labelled, Role};
use crate::poller::Poller;

#[derive(Default)]
struct Reader {
    /// `None` until the rank runs.
    pipe: Option<OwnedFd>,
    /// Shared with the other readers. An empty piece is the end.
    unwritten: VecDeque<Bytes>,
}

/// Part of the snapshot format.
#[derive(Serialize, Deserialize)]
pub(crate) struct Saved {
    /// What the slowest reader has yet to be given.
    pieces: VecDeque<Bytes>,
    /// Each reader, and how many bytes of that it still lacks.
    readers: Vec<(Rank, u64)>,
}

pub(crate) struct Inputs {
    poller: Poller,
    readers: BTreeMap<Rank, Reader>,
    received: u64,
    /// What the launcher was last told.
    reported: Option<u64>,
    changed: bool,
}

impl Inputs {
    pub fn new(readers: impl Iterator<Item = Rank>) -> io::Result<Self> {
        let readers = readers.map(|rank| (rank, Reader::default())).collect();
        Ok(Self { poller: Poller::new()?, readers, received: 0, reported: Some(0), changed: false })
    }

    pub fn add(&mut self, rank: Rank, pipe: OwnedFd) -> io::Result<()> {
        self.poller.add(&pipe, rank.0.into(), EventFlags::OUT)?;
        self.readers.entry(rank).or_default().pipe = Some(pipe);
        Ok(())
    }

    pub fn ends(&self) -> impl Iterator<Item = (u64, BorrowedFd<'_>)> {
        self.readers.iter().filter_map(|(rank, reader)| {
            Some((Role::Input.label(rank.0.into()), reader.pipe.as_ref()?.as_fd()))
        })
    }

    pub fn save(&self) -> Saved {
        let slowest = self.readers.values().max_by_key(|reader| (reader.backlog(), reader.unwritten.len()));
        let readers = self.readers.iter().map(|(&rank, reader)| (rank, reader.backlog())).collect();
        Saved { pieces: slowest.map(|reader| reader.unwritten.clone()).unwrap_or_default(), readers }
    }

    pub fn load(&mut self, saved: Saved, ends: &mut Labelled) -> io::Result<()> {
        (self.readers, self.changed) = (BTreeMap::new(), true);
        for (rank, backlog) in saved.readers {
            let mut reader = Reader { pipe: None, unwritten: saved.pieces.clone() };
            reader.skip(reader.backlog().saturating_sub(backlog) as usize);
            self.readers.insert(rank, reader);
            ends.remove(&Role::Input.label(rank.0.into())).map_or(Ok(()), |pipe| self.add(rank, pipe))?;
            self.poller.mark(rank.0.into());
        }
        Ok(())
    }

    /// Takes the next piece, or the empty one that ends them.
    pub fn push(&mut self, piece: &Bytes) {
        self.received += piece.len() as u64;
        self.changed = true;
        for (rank, reader) in &mut self.readers {
            reader.unwritten.push_back(piece.clone());
            self.poller.mark(rank.0.into());
        }
    }

    /// Stops feeding a rank that has ended, so that a child of its own cannot hold up the others.
    pub fn remove(&mut self, rank: Rank) {
        self.changed |= self.readers.remove(&rank).is_some();
    }

    /// Waits until [`Self::work`] has some.
    pub async fn ready(&mut self) {
        self.poller.ready().await;
    }

    pub fn work(&mut self) {
        while let Some(rank) = self.poller.next_turn().map(|token| Rank(token as u32)) {
            self.changed = true;
            if self.readers.get_mut(&rank).is_some_and(|reader| !reader.write()) {
                self.readers.remove(&rank);
            }
        }
    }

    /// News for the launcher, if there is any.
    pub fn poll(&mut self) -> Option<Report> {
        if !std::mem::take(&mut self.changed) {
            return None;
        }

        let taken = self
            .readers
            .values()
            .map(Reader::backlog)
            .max()
            .map(|backlog| self.received.saturating_sub(backlog));
        (std::mem::replace(&mut self.reported, taken) != taken).then_some(Report::InputTaken(taken))
    }
}

impl Reader {
    fn backlog(&self) -> u64 {
        self.unwritten.iter().map(|piece| piece.len() as u64).sum()
    }

    fn skip(&mut self, count: usize) {
        crate::connection::advance(&mut self.unwritten, count);
    }

    /// Writes what the pipe takes. Returns whether it is to stay open.
    fn write(&mut self) -> bool {
        while let (Some(pipe), Some(piece)) = (&self.pipe, self.unwritten.front()) {
            match rustix::io::write(pipe, piece) {
                _ if piece.is_empty() => return false,
                Ok(length) => self.skip(length),
                Err(Errno::INTR) => {}
                Err(error) => return error == Errno::AGAIN,
            }
        }
        true
    }
}
