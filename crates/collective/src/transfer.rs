//! Messages between two ranks, matched by tag.

use std::ptr::NonNull;
use std::time::Duration;

use crate::array::{Array, ArrayMut, Element};
use crate::call::Call;
use crate::context::Context;
use crate::engine::{
    Class, Engine, Guard, Header, Landing, PeerId, Span, Status, Step, Ticket, WaitPolicy, Waiter,
};
use crate::error::{Error, Result, require};
use crate::limits::MAX_TRANSFERS;

/// Whom a receive takes a message from. A rank converts to it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Source<'a> {
    /// This rank alone.
    Rank(usize),
    /// Whichever of these sends first.
    AnyOf(&'a [usize]),
    /// Whichever other rank sends first.
    Any,
}

impl From<usize> for Source<'_> {
    fn from(rank: usize) -> Self {
        Self::Rank(rank)
    }
}

/// A message that has been received, or sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivery {
    /// The rank at the other end.
    pub rank: usize,
    /// Its length, which may be less than the receiver's buffer's.
    pub bytes: usize,
}

/// A send or receive that the engine has been given.
struct Posted {
    /// `None` for a send that was done at once.
    ticket: Option<Ticket>,
    /// The one peer, or the first of several.
    peer: PeerId,
    /// For a receive from several, those.
    candidates: Vec<PeerId>,
    bytes: usize,
}

/// # Messages
///
/// Messages are bytes, and those of one sender and tag arrive in order. They are independent of collectives, and
/// a timeout or an interrupt leaves the context usable. A rank cannot send to itself.
///
/// ```
/// use rankrun_collective::{Context, Options, Source};
///
/// let store = store::Memory::default();
/// std::thread::scope(|threads| {
///     threads.spawn(|| Context::new(1, 2, &store, Options::default())?.send(b"hello", 0, 7));
///     let mut buffer = [0u8; 64];
///     let delivery = Context::new(0, 2, &store, Options::default())?.recv(&mut buffer, Source::Any, 7)?;
///     assert_eq!((delivery.rank, &buffer[..delivery.bytes]), (1, &b"hello"[..]));
///     Ok::<(), rankrun_collective::Error>(())
/// })?;
/// # Ok::<(), rankrun_collective::Error>(())
/// ```
impl Context {
    /// Returns once `data` may be reused, which may be before it has been received.
    ///
    /// A send that times out or is interrupted after it has begun is still completed, from a copy.
    pub fn send<'a>(&self, data: impl Into<Array<'a>>, to: usize, tag: u64) -> Result<()> {
        // SAFETY: the bytes are borrowed until `complete` has released the operation.
        let span = unsafe { Span::new(data.into().bytes.into()) };
        let mut engine = self.engine()?;
        let posted = self.post_send(&mut engine, span, to, tag)?;
        self.complete(&mut engine, &posted).map(drop)
    }

    /// Waits for a message with this tag. After a timeout or an interrupt, the message can still be received.
    pub fn recv<'a>(
        &self,
        into: impl Into<ArrayMut<'a>>,
        from: impl Into<Source<'a>>,
        tag: u64,
    ) -> Result<Delivery> {
        // SAFETY: the bytes are borrowed, mutably, until `complete` has released the operation.
        let (span, from) = (unsafe { Span::new(into.into().bytes.into()) }, from.into());
        let mut engine = self.engine()?;
        let posted = self.post_receive(&mut engine, span, from, tag)?;
        self.complete(&mut engine, &posted)
    }

    /// Starts a send, which advances without the caller. [`Transfer::into_buffer`] gives the buffer back.
    pub fn start_send<T: Element, B: AsRef<[T]> + Send + 'static>(
        &self,
        data: B,
        to: usize,
        tag: u64,
    ) -> Result<Transfer<B>> {
        self.lend(
            data,
            |data| Array::from((*data).as_ref()).bytes.into(),
            |engine, span| self.post_send(engine, span, to, tag),
        )
    }

    /// Starts a receive, which advances without the caller. [`Transfer::into_buffer`] gives the buffer back.
    pub fn start_recv<'a, T: Element, B: AsMut<[T]> + Send + 'static>(
        &self,
        into: B,
        from: impl Into<Source<'a>>,
        tag: u64,
    ) -> Result<Transfer<B>> {
        let from = from.into();
        self.lend(
            into,
            |into| ArrayMut::from(into.as_mut()).bytes.into(),
            |engine, span| self.post_receive(engine, span, from, tag),
        )
    }

    fn lend<B>(
        &self,
        buffer: B,
        bytes: impl FnOnce(&mut B) -> NonNull<[u8]>,
        post: impl FnOnce(&mut Engine, Span) -> Result<Posted>,
    ) -> Result<Transfer<B>> {
        // Unlike a box, a vector may be moved while there are pointers into it.
        let mut buffer = vec![buffer];
        // SAFETY: the transfer keeps the buffer in place and untouched until it has released the operation.
        let span = unsafe { Span::new(bytes(&mut buffer[0])) };
        let mut engine = self.engine()?;
        let posted = post(&mut engine, span)?;
        posted.ticket.inspect(|&ticket| engine.operations.leave_unattended(ticket));
        self.node().wake_others(&mut engine);
        Ok(Transfer { claim: Claim { context: self.clone(), posted }, buffer })
    }

    #[inline]
    fn engine(&self) -> Result<Guard<'_>> {
        self.process().check()?;
        Ok(self.node().lock())
    }

    fn other(&self, rank: usize) -> Result<PeerId> {
        self.check_rank(rank)?;
        require!(rank != self.rank(), "rank {rank} cannot exchange messages with itself");
        Ok(self.topology().peers[rank])
    }

    fn header(&self, engine: &Engine, tag: u64) -> Result<Header> {
        require!(
            engine.operations.len() < MAX_TRANSFERS,
            "{MAX_TRANSFERS} transfers are under way\n  help: wait for some, and drop them, before starting more"
        );
        Ok(Header::new(Class::Tagged, self.id(), tag, Call::default()))
    }

    fn fault(&self, engine: &mut Engine) -> Option<Error> {
        engine.group(self.id()).fault_at(u64::MAX).cloned()
    }

    fn post_send(&self, engine: &mut Engine, span: Span, to: usize, tag: u64) -> Result<Posted> {
        let (peer, header) = (self.other(to)?, self.header(engine, tag)?);
        self.fault(engine).map_or(Ok(()), Err)?;
        Ok(Posted {
            ticket: engine.send(peer, header, span),
            peer,
            candidates: Vec::new(),
            bytes: span.len(),
        })
    }

    fn post_receive(&self, engine: &mut Engine, span: Span, from: Source<'_>, tag: u64) -> Result<Posted> {
        let header = self.header(engine, tag)?;
        let mut candidates = match from {
            Source::Rank(rank) => {
                let peer = self.other(rank)?;
                let ticket = Some(engine.receive(peer, header, span, Landing::Copy));
                return Ok(Posted { ticket, peer, candidates: Vec::new(), bytes: 0 });
            }
            Source::AnyOf(ranks) => ranks.iter().map(|&rank| self.other(rank)).collect::<Result<_>>()?,
            Source::Any => engine.group(self.id()).others.to_vec(),
        };
        require!(!candidates.is_empty(), "there is no rank to receive from");
        candidates.sort_unstable();
        let ticket = Some(engine.receive_any(candidates[..].into(), header, span));
        Ok(Posted { ticket, peer: candidates[0], candidates, bytes: 0 })
    }

    fn complete(&self, engine: &mut Guard<'_>, posted: &Posted) -> Result<Delivery> {
        let result = self.await_outcome(engine, posted, self.timeout());
        posted.ticket.inspect(|&ticket| engine.release(ticket));
        self.node().wake_others(engine);
        result
    }

    fn await_outcome(&self, engine: &mut Guard<'_>, posted: &Posted, timeout: Duration) -> Result<Delivery> {
        let mut waiter =
            Waiter::new(self.node(), WaitPolicy { timeout, is_greedy: true, ..self.wait_policy() });
        let result = loop {
            if let Some(outcome) = self.outcome(engine, posted) {
                break outcome;
            }
            let progress = posted.ticket.map_or(0, |ticket| engine.operations[ticket].progress);
            match waiter.step(engine, progress) {
                Ok(Step::Busy | Step::Slice) => {}
                Ok(Step::Expired) => {
                    break self
                        .outcome(engine, posted)
                        .unwrap_or_else(|| Err(self.blame(engine, posted, timeout)));
                }
                Err(error) => break Err(error),
            }
        };
        waiter.end(engine);
        result
    }

    fn blame(&self, engine: &Engine, posted: &Posted, timeout: Duration) -> Error {
        let silent = if posted.candidates.is_empty() { &[posted.peer][..] } else { &posted.candidates };
        Error::timeout(
            silent.iter().map(|&peer| self.topology().rank_of(peer)),
            timeout,
            engine.advice(silent),
        )
    }

    /// `None` while it is pending.
    fn outcome(&self, engine: &mut Engine, posted: &Posted) -> Option<Result<Delivery>> {
        let Some(ticket) = posted.ticket else {
            return Some(Ok(Delivery { rank: self.topology().rank_of(posted.peer), bytes: posted.bytes }));
        };
        let operation = &engine.operations[ticket];
        let (peer, length) = (operation.peer, operation.header.length());
        Some(match operation.status {
            Status::Pending => Err(self.fault(engine)?),
            Status::Done => Ok(Delivery { rank: self.topology().rank_of(peer), bytes: length }),
            Status::Misfit => Err(Error::TooLong {
                rank: self.topology().rank_of(peer),
                length,
                capacity: operation.capacity(),
            }),
            Status::Cancelled | Status::Panicked => Err(Error::Cancelled),
            Status::Lost => {
                // The peer may have left because of something else, and have said so.
                engine.sweep();
                Err(self
                    .fault(engine)
                    .unwrap_or(Error::Lost { rank: self.topology().rank_of(peer), cause: engine.loss(peer) }))
            }
        })
    }
}

/// Releases an operation when it is dropped.
struct Claim {
    context: Context,
    posted: Posted,
}

impl Claim {
    fn with_engine<T>(&self, action: impl FnOnce(&mut Guard<'_>) -> T) -> Result<T> {
        let mut engine = self.context.engine()?;
        let result = action(&mut engine);
        self.context.node().wake_others(&mut engine);
        Ok(result)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = self.posted.ticket.map(|ticket| self.with_engine(|engine| engine.release(ticket)));
    }
}

/// A send or receive that is under way, and the buffer that it uses. Dropping it cancels it.
#[must_use = "dropping a transfer cancels it"]
pub struct Transfer<B> {
    // The order of the fields matters: the engine must let go of the buffer before that is freed.
    claim: Claim,
    buffer: Vec<B>,
}

impl<B> Transfer<B> {
    /// Whether it has ended, well or not.
    pub fn test(&self) -> bool {
        self.claim
            .with_engine(|engine| {
                engine.advance();
                self.claim.context.outcome(engine, &self.claim.posted).is_some()
            })
            .unwrap_or(true)
    }

    /// Waits for its result. After [`Error::Timeout`] or [`Error::Interrupted`] it is still under way.
    pub fn wait(&self) -> Result<Delivery> {
        self.wait_for(self.claim.context.timeout())
    }

    /// The same, with another timeout than the context's.
    pub fn wait_for(&self, timeout: Duration) -> Result<Delivery> {
        self.claim
            .with_engine(|engine| self.claim.context.await_outcome(engine, &self.claim.posted, timeout))?
    }

    /// Stops it, from any thread, unless it has ended. Waits then fail with [`Error::Cancelled`].
    ///
    /// No message is torn: one that has begun to leave is completed from a copy, and one that has begun to arrive
    /// is kept for the next receive.
    pub fn cancel(&self) {
        let _ = self.claim.posted.ticket.map(|ticket| self.claim.with_engine(|engine| engine.cancel(ticket)));
    }

    /// Gives the buffer back, to be read or used again. A transfer that has not ended is cancelled.
    pub fn into_buffer(self) -> B {
        let Self { claim, mut buffer } = self;
        drop(claim);
        buffer.swap_remove(0)
    }
}
