//! One collective call's use of the engine: its sends, receives and waits, and the blame if they fail.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use crate::call::Call;
use crate::engine::{
    Class, Guard, Header, Landing, Node, PeerId, Span, Status, Step, Ticket, WaitPolicy, Waiter,
};
use crate::error::{Error, Result, require};
use crate::reduction::{Panicked, Reducer, Side};
use crate::topology::Topology;

/// How long the others have to show that they are in the call too, once it has timed out.
const BLAME_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a failing rank tries to tell the others before it returns its error. Its process may exit after that.
const FAILURE_FLUSH: Duration = Duration::from_millis(100);

/// Bytes that are received into while other parts of them are being sent.
pub type Cells<'a> = &'a [Cell<u8>];

pub fn cells(bytes: &mut [u8]) -> Cells<'_> {
    Cell::from_mut(bytes).as_slice_of_cells()
}

/// Bytes to send, from either kind of slice.
#[derive(Clone, Copy)]
pub struct Payload<'a>(NonNull<[u8]>, PhantomData<Cells<'a>>);

impl<'a> From<&'a [u8]> for Payload<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self(bytes.into(), PhantomData)
    }
}

impl<'a> From<Cells<'a>> for Payload<'a> {
    fn from(cells: Cells<'a>) -> Self {
        Self(NonNull::slice_from_raw_parts(NonNull::from(cells).cast(), cells.len()), PhantomData)
    }
}

impl Payload<'_> {
    pub const EMPTY: Self = Self(NonNull::slice_from_raw_parts(NonNull::dangling(), 0), PhantomData);

    pub fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.0.len());
        // SAFETY: the range lies within the slice.
        let start = unsafe { self.0.cast::<u8>().add(range.start) };
        Self(NonNull::slice_from_raw_parts(start, range.len()), PhantomData)
    }
}

/// Holds the engine's lock, except while it waits. Dropping it withdraws whatever it has started.
///
/// That is what makes it safe: the engine uses a buffer either until a blocking method returns, or, if the
/// buffer lives for `'a`, until the session ends.
pub struct Session<'a> {
    node: &'a Arc<Node>,
    topology: &'a Topology,
    wait_policy: WaitPolicy<'a>,
    engine: Guard<'a>,
    header: Header,
    sends: Vec<Ticket>,
    receives: Vec<Ticket>,
    /// Keeps `'a` from being shortened to fit a buffer.
    lifetime: PhantomData<Cell<&'a ()>>,
}

impl<'a> Session<'a> {
    /// Begins the next collective of the context with the id `context`.
    #[inline]
    pub fn begin(
        node: &'a Arc<Node>,
        context: u64,
        topology: &'a Topology,
        wait_policy: WaitPolicy<'a>,
        call: Call,
    ) -> Result<Self> {
        let mut engine = node.lock();
        let group = engine.group(context);
        require!(
            !group.is_in_call,
            "another thread is in a collective on this context\n  help: give each thread its own, with `duplicate`"
        );
        if let Some(error) = group.fault_at(group.begun) {
            return Err(error.clone());
        }
        let header = Header::new(Class::Collective, context, group.begun, call);
        (group.begun, group.is_in_call) = (group.begun + 1, true);
        let [sends, receives] = std::mem::take(&mut group.tickets);
        Ok(Self { node, topology, wait_policy, engine, header, sends, receives, lifetime: PhantomData })
    }

    /// Makes a context known, before any other member can have left this call and used it. Returns its id.
    pub fn register_context(&mut self) -> u64 {
        let id = crate::call::digest([self.header.context, self.header.tag]);
        self.engine.group(id);
        id
    }

    #[inline]
    fn post_send(&mut self, to: PeerId, payload: Payload<'_>) -> Option<Ticket> {
        // SAFETY: see `Session`. This thread touches the bytes only while it holds the lock.
        self.engine.send(to, self.header, unsafe { Span::new(payload.0) })
    }

    #[inline]
    fn post_receive(&mut self, from: PeerId, into: Cells<'_>, landing: Landing) -> Ticket {
        // SAFETY: as in `post_send`, and cells may be written.
        self.engine.receive(from, self.header, unsafe { Span::new(Payload::from(into).0) }, landing)
    }

    #[inline]
    pub fn start_send(&mut self, to: PeerId, payload: impl Into<Payload<'a>>) {
        if let Some(ticket) = self.post_send(to, payload.into()) {
            self.sends.push(ticket);
        }
    }

    pub fn start_receive(&mut self, from: PeerId, into: Cells<'a>) {
        let ticket = self.post_receive(from, into, Landing::Copy);
        self.receives.push(ticket);
    }

    #[inline]
    pub fn send<'b>(&mut self, to: PeerId, payload: impl Into<Payload<'b>>) -> Result<()> {
        self.post_send(to, payload.into()).map_or(Ok(()), |ticket| self.conclude(ticket))
    }

    #[inline]
    pub fn receive(&mut self, from: PeerId, into: Cells<'_>, landing: Landing) -> Result<()> {
        let ticket = self.post_receive(from, into, landing);
        self.conclude(ticket)
    }

    /// Combines `right` into `left`.
    pub fn combine(&mut self, left: Cells<'_>, right: Cells<'_>, reducer: &Reducer) -> Result<()> {
        let [mut result, right] = [left, right].map(|cells| cells.iter().map(Cell::get).collect::<Vec<_>>());
        reducer.combine(&mut result, &right, Side::Right).map_err(|panicked| self.fail(panicked.into()))?;
        left.iter().zip(result).for_each(|(cell, byte)| cell.set(byte));
        Ok(())
    }

    /// Waits for everything that has been started.
    #[inline]
    pub fn settle(&mut self) -> Result<()> {
        while let Some(ticket) = self.receives.pop().or_else(|| self.sends.pop()) {
            self.conclude(ticket)?;
        }
        Ok(())
    }

    #[inline]
    fn conclude(&mut self, ticket: Ticket) -> Result<()> {
        let result = self.wait(ticket);
        self.engine.release(ticket);
        result.map_err(|error| self.fail(error))
    }

    #[inline]
    fn wait(&mut self, ticket: Ticket) -> Result<()> {
        let mut waiter = Waiter::new(self.node, self.wait_policy);
        let mut has_claimed = false;
        let result = loop {
            let operation = &self.engine.operations[ticket];
            let (status, peer, progress) = (operation.status, operation.peer, operation.progress);
            match status {
                Status::Done => break Ok(()),
                Status::Pending => {}
                _ => break Err(self.explain(ticket)),
            }
            if let Some(fault) = self.fault() {
                break Err(fault);
            }
            let step = match waiter.step(&mut self.engine, progress) {
                Ok(Step::Busy) => continue,
                Ok(step) => step,
                Err(error) => break Err(error),
            };
            let operation = &self.engine.operations[ticket];
            let (is_pending, has_begun) = (operation.status == Status::Pending, operation.progress > 0);
            if let Some(mismatch) = self.mismatch() {
                break Err(mismatch);
            } else if is_pending && step == Step::Expired {
                break Err(self.blame_timeout(peer));
            } else if is_pending && !has_begun && !std::mem::replace(&mut has_claimed, true) {
                // Not to a peer that is sending: it may have closed already, and would then drop the rest.
                self.tell(peer, Class::Claim);
            }
        };
        waiter.end(&mut self.engine);
        result
    }

    fn tell(&mut self, peer: PeerId, class: Class) {
        let Header { context, tag, call, .. } = self.header;
        self.engine.notify(peer, Header::new(class, context, tag, call), Vec::new());
    }

    #[inline]
    fn fault(&mut self) -> Option<Error> {
        self.engine.group(self.header.context).fault_at(self.header.tag).cloned()
    }

    /// A peer that is known to be in this collective with another call.
    fn mismatch(&mut self) -> Option<Error> {
        let Header { context, tag, call, .. } = self.header;
        let mut claims = self.engine.group(context).claims.iter();
        let (&peer, &(_, theirs)) = claims.find(|(_, claim)| claim.0 == tag && claim.1 != call)?;
        Some(self.disagreement(call.to_string(), peer, theirs.to_string()))
    }

    fn disagreement(&self, mine: String, peer: PeerId, theirs: String) -> Error {
        Error::disagreement((self.topology.rank, mine), (self.topology.rank_of(peer), theirs))
    }

    #[cold]
    fn explain(&mut self, ticket: Ticket) -> Error {
        let operation = &self.engine.operations[ticket];
        let (peer, theirs) = (operation.peer, operation.header);
        match operation.status {
            Status::Misfit if theirs.call != self.header.call => {
                self.disagreement(self.header.call.to_string(), peer, theirs.call.to_string())
            }
            Status::Misfit => {
                let mine = format!("expected {} bytes", operation.capacity());
                self.disagreement(mine, peer, format!("sent {} bytes", theirs.length()))
            }
            Status::Panicked => Panicked.into(),
            _ => {
                // The peer may have left because of something else, and have said so.
                self.engine.sweep();
                let lost = Error::Lost { rank: self.topology.rank_of(peer), cause: self.engine.loss(peer) };
                self.fault().or_else(|| self.mismatch()).unwrap_or(lost)
            }
        }
    }

    /// Finds who is to blame for a timeout. The awaited peer may itself be waiting for another.
    #[cold]
    fn blame_timeout(&mut self, awaited: PeerId) -> Error {
        let (id, wait_policy) = (self.header.context, self.wait_policy);
        let others = self.engine.group(id).others.clone();
        others.iter().for_each(|&peer| self.tell(peer, Class::Query));
        let mut waiter =
            Waiter::new(self.node, WaitPolicy { timeout: BLAME_TIMEOUT, is_greedy: true, ..wait_policy });
        let mut silent = others.to_vec();
        // Once all the rest have answered, only the awaited peer is left to blame.
        while silent.iter().any(|&peer| peer != awaited) && self.fault().is_none() {
            if !matches!(waiter.step(&mut self.engine, 0), Ok(Step::Busy | Step::Slice)) {
                break;
            }
            let present = &self.engine.group(id).present;
            silent.retain(|peer| !present.contains(peer));
        }
        waiter.end(&mut self.engine);
        if silent.is_empty() {
            silent.push(awaited);
        }
        let ranks = silent.iter().map(|&peer| self.topology.rank_of(peer));
        let timeout = Error::timeout(ranks, wait_policy.timeout, self.engine.advice(&silent));
        self.fault().or_else(|| self.mismatch()).unwrap_or(timeout)
    }

    /// Breaks the context on every rank.
    #[cold]
    fn fail(&mut self, error: Error) -> Error {
        let is_local = matches!(error, Error::Interrupted | Error::Invalid(_));
        let shared = if is_local { Error::Aborted { rank: self.topology.rank } } else { error.clone() };
        self.withdraw();
        self.engine.fail(self.header.context, self.header.tag, shared);
        self.node.flush(&mut self.engine, FAILURE_FLUSH);
        // Another rank's news may have come first, and is what later calls will return.
        self.fault().filter(|_| !is_local).unwrap_or(error)
    }

    #[inline]
    fn withdraw(&mut self) {
        while let Some(ticket) = self.receives.pop().or_else(|| self.sends.pop()) {
            self.engine.release(ticket);
        }
    }
}

impl Drop for Session<'_> {
    #[inline]
    fn drop(&mut self) {
        self.withdraw();
        let group = self.engine.group(self.header.context);
        group.is_in_call = false;
        group.tickets = [std::mem::take(&mut self.sends), std::mem::take(&mut self.receives)];
        self.node.wake_others(&mut self.engine);
    }
}
