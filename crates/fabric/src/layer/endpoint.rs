//! One of MPI's endpoints, which outlives the ports that serve it.
//!
//! Tagged messages go to the real provider as they are, and are matched there. All else travels in packets, which the
//! layer itself receives. So there is little to bring to rest, and the provider needs few capabilities.

mod one_sided;
mod operations;
mod packets;
mod peers;
mod plain;
mod rest;
mod tagged;
mod transfers;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

pub use self::one_sided::Target;
pub use self::operations::Receive;
use self::operations::{Operations, Work};
use self::packets::Ring;
pub use self::peers::Names;
use self::peers::Peers;
use self::plain::Plain;
use self::tagged::HeldMessages;
pub use self::tagged::Tags;
use self::transfers::Transfers;
use super::abi::{self, Context, Entry, Errno, ErrorEntry};
use super::buffer::Buffer;
use super::completions::{Completions, Notice};
use super::name::Table;
use super::network::Port;
use super::regions::Regions;

/// An endpoint takes in no more tagged messages that MPI has not asked for when it holds this many bytes of them. The
/// same goes for untagged ones.
const MAX_HELD: usize = 4 << 30;
/// How many completions are taken from the provider at once.
const BATCH: usize = 16;

/// One of MPI's sends.
#[derive(Clone, Copy)]
pub struct Send {
    pub address: u64,
    pub bytes: Buffer,
    pub data: Option<u64>,
    pub flags: u64,
    pub notice: Notice,
}

pub struct Endpoint {
    pub id: u64,
    pub is_tagged: bool,
    pub completions: Completions,
    pub table: Option<Rc<RefCell<Table>>>,
    /// The flags of the calls that take none.
    pub transmit_flags: u64,
    pub receive_flags: u64,
    /// Whether receives may name a source.
    is_directed: bool,
    tags: Tags,
    regions: Rc<RefCell<Regions>>,

    /// Comes before all that owns buffers, so that it is closed first. MPI never finds it missing once it is enabled.
    port: Option<Port>,
    is_draining: bool,
    /// The messages that this port has been given, and has delivered.
    sent: u64,
    received: u64,
    entries: Vec<Entry>,

    peers: Peers,
    operations: Operations,
    ring: Ring,
    transfers: Transfers,
    held: HeldMessages,
    plain: Plain,
    /// One-sided operations that wait for their answers, with the places for what they read.
    requests: HashMap<u64, (Notice, Buffer)>,
    /// Numbers whatever needs telling apart or ordering.
    serial: u64,
}

impl Endpoint {
    pub fn new(
        id: u64,
        info: &abi::Info,
        tags: Tags,
        regions: Rc<RefCell<Regions>>,
        names: Rc<Names>,
    ) -> Self {
        Self {
            id,
            is_tagged: info.caps & abi::TAGGED != 0,
            completions: Completions::default(),
            table: None,
            transmit_flags: info.tx.as_ref().map_or(0, |tx| tx.op_flags),
            receive_flags: info.rx.as_ref().map_or(0, |rx| rx.op_flags),
            is_directed: info.caps & abi::DIRECTED_RECV != 0,
            tags,
            regions,
            port: None,
            is_draining: false,
            sent: 0,
            received: 0,
            entries: vec![Entry::default(); BATCH],
            peers: Peers::new(names),
            operations: Operations::default(),
            ring: Ring::default(),
            transfers: Transfers::default(),
            held: HeldMessages::default(),
            plain: Plain::default(),
            requests: HashMap::new(),
            serial: 0,
        }
    }

    pub fn port(&self) -> Result<&Port, Errno> {
        self.port.as_ref().ok_or(abi::EOPBADSTATE)
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Gives the provider an operation that it will complete.
    fn start(
        &mut self,
        work: Work,
        call: impl FnOnce(&Port, Context) -> Result<(), Errno>,
    ) -> Result<Context, Errno> {
        let port = self.port.as_ref().ok_or(abi::EOPBADSTATE)?;
        let context = self.operations.add(work);
        call(port, context).map(|()| context).inspect_err(|_| _ = self.operations.remove(context))
    }

    #[inline]
    pub fn progress(&mut self) {
        let Some(port) = &self.port else { return };
        match port.poll(&mut self.entries).map(<[Entry]>::len) {
            Ok(count) => {
                for index in 0..count {
                    let result = ErrorEntry { entry: self.entries[index], ..ErrorEntry::default() };
                    if !self.complete_message(result) {
                        self.complete(result);
                    }
                }
            }
            Err(failure) => self.complete(failure),
        }
        if self.ring.needs_work() {
            self.read_packets();
        }
        if !self.transfers.is_empty() {
            self.retry_transfers();
        }
    }

    /// The short way for most successes: those of MPI's own sends and receives. Says whether it was one.
    #[inline]
    fn complete_message(&mut self, result: ErrorEntry) -> bool {
        match self.operations.get(result.entry.context) {
            Some(Work::Send(notice)) => self.completions.end(*notice, 0),
            Some(Work::Receive(posted)) if result.entry.tag <= self.tags.mask() => {
                self.received += 1;
                self.completions.report(posted.receive.notice, result);
            }
            _ => return false,
        }
        self.operations.remove(result.entry.context);
        true
    }

    #[inline(never)]
    fn complete(&mut self, result: ErrorEntry) {
        let context = result.entry.context;
        let has_arrived = u64::from(matches!(result.error, 0 | abi::ETRUNC));
        match self.operations.get(context) {
            // A provider may report the failure of an inject, which has no context.
            None => return,
            Some(Work::Peek(answer)) => return *answer = Some(result),
            // A peer that has closed its port may take the receives from it along. They are posted again.
            Some(Work::Receive(posted))
                if self.is_draining && result.error == abi::ECANCELED && !posted.is_cancelled =>
            {
                return posted.is_parked = true;
            }
            Some(Work::Receive(_) | Work::Packet(_) | Work::Incoming(_)) => self.received += has_arrived,
            Some(Work::Send(_) | Work::Outgoing(_)) => {}
        }
        match self.operations.remove(context) {
            Some(Work::Send(notice)) => self.completions.end(notice, result.error),
            Some(Work::Receive(posted)) => self.end_receive(posted.receive, result),
            Some(Work::Packet(slot)) => self.ring.fill(slot, result),
            Some(Work::Outgoing(transfer) | Work::Incoming(transfer)) => {
                self.end_piece(transfer, result.error)
            }
            Some(Work::Peek(_)) | None => {}
        }
    }

    pub fn cancel(&mut self, context: Context) -> Result<(), Errno> {
        if self.cancel_plain(context) || self.cancel_tagged(context) { Ok(()) } else { Err(abi::ENOENT) }
    }
}
