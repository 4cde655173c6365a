//! What the real provider has been given and has not completed.

use super::super::abi::{Context, ErrorEntry};
use super::super::buffer::Buffer;
use super::super::completions::Notice;

/// One of MPI's receives or peeks.
#[derive(Clone, Copy)]
pub struct Receive {
    pub into: Buffer,
    pub address: u64,
    pub tag: u64,
    pub ignore: u64,
    pub notice: Notice,
}

/// What it takes to post a receive again.
pub struct Posted {
    pub receive: Receive,
    pub order: u64,
    pub is_cancelled: bool,
    /// Whether the provider does not have it, since its source is gone.
    pub is_parked: bool,
}

pub enum Work {
    /// A tagged send of MPI's.
    Send(Notice),
    /// A tagged receive of MPI's.
    Receive(Posted),
    /// With its answer, once that has come. After a claim it stays, since the provider knows the message by it.
    Peek(Option<ErrorEntry>),
    /// A receive into this slot of the ring.
    Packet(usize),
    /// Pieces of the transfers with these numbers.
    Outgoing(u64),
    Incoming(u64),
}

/// What a context points to. The provider may use the first part as it likes, as `FI_CONTEXT2` allows.
#[repr(C)]
struct Record {
    scratch: [usize; 8],
    index: usize,
}

#[derive(Default)]
pub struct Operations {
    all: Vec<(*mut Record, Option<Work>)>,
    free: Vec<usize>,
}

impl Operations {
    pub fn add(&mut self, work: Work) -> Context {
        let index = self.free.pop().unwrap_or_else(|| {
            self.all.push((Box::into_raw(Box::new(Record { scratch: [0; 8], index: self.all.len() })), None));
            self.all.len() - 1
        });
        self.all[index].1 = Some(work);
        self.all[index].0.expose_provenance()
    }

    fn index(context: Context) -> Option<usize> {
        // SAFETY: a context that is not null has come from `add`, and records last as long as the table.
        (context != 0).then(|| unsafe { (*std::ptr::with_exposed_provenance::<Record>(context)).index })
    }

    pub fn get(&mut self, context: Context) -> Option<&mut Work> {
        self.all[Self::index(context)?].1.as_mut()
    }

    pub fn remove(&mut self, context: Context) -> Option<Work> {
        let index = Self::index(context)?;
        self.all[index].1.take().inspect(|_| self.free.push(index))
    }

    pub fn iter(&mut self) -> impl Iterator<Item = (Context, &mut Work)> {
        self.all.iter_mut().filter_map(|(record, work)| Some((record.expose_provenance(), work.as_mut()?)))
    }

    pub fn has_sends(&self) -> bool {
        self.all.iter().any(|(_, work)| matches!(work, Some(Work::Send(_))))
    }

    pub fn remove_all(&mut self) -> impl Iterator<Item = Work> {
        self.free = Vec::from_iter(0..self.all.len());
        self.all.iter_mut().filter_map(|(_, work)| work.take())
    }
}

impl Drop for Operations {
    fn drop(&mut self) {
        // SAFETY: each record has come from a box, and the port that knew it is closed.
        self.all.iter().for_each(|(record, _)| drop(unsafe { Box::from_raw(*record) }));
    }
}
