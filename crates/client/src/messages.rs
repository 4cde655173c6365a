//! Messages between ranks, by tag.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hub::frame;
use hub::limits::MAX_PAYLOAD;
use hub::protocol::{Query, Request};
use plan::Rank;
use serde::{Deserialize, Serialize};

use crate::inbox::{MAX_POSTS, PostId};
use crate::line::Line;
use crate::outbox::{Parcel, Receipt};
use crate::{Error, Job, Result};

/// What one rank has sent another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    /// The sender's rank. A tool has a number of 2<sup>31</sup> or more, which a reply can be sent to.
    pub source: u32,
    /// Its tag.
    pub tag: u32,
    /// Its bytes.
    pub data: Bytes,
}

impl Message {
    /// The value that [`Job::send_value`] sent.
    pub fn value<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        rmp_serde::from_slice(&self.data).map_err(|why| {
            let (source, wanted) = (self.source, std::any::type_name::<T>());
            Error::Invalid(format!("the message from rank {source} does not hold a {wanted}: {why}"))
        })
    }
}

/// A message that may still be waiting for its receiver to catch up. Dropping this does not take it back, but a
/// message that has not left when the program exits is lost.
pub struct Sending {
    line: Arc<Line>,
    to: Option<Rank>,
    receipt: Receipt,
}

/// A posted receive. Dropping it cancels it.
pub struct Receiver {
    line: Arc<Line>,
    id: PostId,
    from: Option<Rank>,
}

impl Job {
    /// Sends up to [`MAX_PAYLOAD`](crate::MAX_PAYLOAD) bytes to a rank, which may be this one.
    ///
    /// It returns once the message has left this process, and waits only while the receiver has 1 MiB of this rank's
    /// messages unread. Messages from one rank to another arrive in order, broadcasts among them.
    pub fn send(&self, to: u32, tag: u32, data: &[u8]) -> Result<()> {
        self.send_parts(to, tag, &[data], None)
    }

    /// Sends several buffers as one message. If it fails, after `timeout` too, nothing was sent.
    ///
    /// ```
    /// # let job = rankrun_client::Job::current()?;
    /// job.send_parts(job.rank(), 1, &[b"head", b"body"], std::time::Duration::from_secs(5))?;
    /// assert_eq!(job.recv(1, job.rank(), None)?.data, "headbody");
    /// # Ok::<(), rankrun_client::Error>(())
    /// ```
    pub fn send_parts(
        &self,
        to: u32,
        tag: u32,
        parts: &[&[u8]],
        timeout: impl Into<Option<Duration>>,
    ) -> Result<()> {
        let timeout = timeout.into();
        self.dispatch(Some(to), tag, parts, timeout)?.complete(timeout)
    }

    /// Sends a value as MessagePack, for [`Message::value`].
    ///
    /// ```
    /// # let job = rankrun_client::Job::current()?;
    /// job.send_value(job.rank(), 2, &("step", 17))?;
    /// assert_eq!(job.recv(2, None, None)?.value::<(&str, u32)>()?, ("step", 17));
    /// # Ok::<(), rankrun_client::Error>(())
    /// ```
    pub fn send_value(&self, to: u32, tag: u32, value: &(impl Serialize + ?Sized)) -> Result<()> {
        let data = rmp_serde::to_vec_named(value)
            .map_err(|why| Error::Invalid(format!("cannot encode the value: {why}")))?;
        self.send(to, tag, &data)
    }

    /// Sends a copy of `parts` without waiting for the receiver, unless 64 MiB of such messages wait already.
    ///
    /// ```
    /// # let job = rankrun_client::Job::current()?;
    /// let receiver = job.start_recv(3, job.rank())?;
    /// let sending = job.start_send(job.rank(), 3, &[b"later"])?;
    /// assert_eq!(receiver.wait(None)?.data, "later");
    /// assert!(sending.test()?);
    /// # Ok::<(), rankrun_client::Error>(())
    /// ```
    pub fn start_send(&self, to: u32, tag: u32, parts: &[&[u8]]) -> Result<Sending> {
        self.dispatch(Some(to), tag, parts, None)
    }

    /// Sends to every other rank that lives, and waits for the slowest as [`Self::send`] does. They receive it as any
    /// other message.
    pub fn broadcast(&self, tag: u32, data: &[u8]) -> Result<()> {
        self.dispatch(None, tag, &[data], None)?.complete(None)
    }

    /// The oldest message with this tag, from one rank or, with `None`, from any.
    ///
    /// What a rank sent before it ended is still received; after that the call fails with [`Error::Dead`]. A receive
    /// from any rank that finds no message fails so once for each rank that is lost, and for each tag. It fails
    /// every time once no sender is left: all other ranks have ended, and so has every tool that has written to this one.
    pub fn recv(
        &self,
        tag: u32,
        from: impl Into<Option<u32>>,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Message> {
        self.start_recv(tag, from)?.wait(timeout)
    }

    /// Posts a receive for one message. Receives are served in the order in which they were posted.
    pub fn start_recv(&self, tag: u32, from: impl Into<Option<u32>>) -> Result<Receiver> {
        self.post(tag, from.into(), false)
    }

    /// Posts a receive that persists: it claims every such message until it is cancelled.
    ///
    /// ```
    /// # let job = rankrun_client::Job::current()?;
    /// let receiver = job.listen(4, None)?;
    /// job.send(job.rank(), 4, b"one")?;
    /// job.send(job.rank(), 4, b"two")?;
    /// assert_eq!([receiver.wait(None)?.data, receiver.wait(None)?.data], ["one", "two"]);
    /// assert_eq!(receiver.test()?, None);
    /// # Ok::<(), rankrun_client::Error>(())
    /// ```
    pub fn listen(&self, tag: u32, from: impl Into<Option<u32>>) -> Result<Receiver> {
        self.post(tag, from.into(), true)
    }

    /// The time of a round trip to a rank. Its library answers whatever its program is doing, once it has attached.
    pub fn ping(&self, rank: u32, timeout: impl Into<Option<Duration>>) -> Result<Duration> {
        let (rank, began) = (self.0.lock().peer(rank)?, std::time::Instant::now());
        self.0.query(Query::Ping(rank), &[], timeout.into(), || format!("rank {rank} to answer a ping"))?;
        Ok(began.elapsed())
    }

    fn dispatch(
        &self,
        to: Option<u32>,
        tag: u32,
        parts: &[&[u8]],
        timeout: Option<Duration>,
    ) -> Result<Sending> {
        self.0.check_principal()?;
        let length = check_length(parts.iter().map(|part| part.len()).sum())?;
        let to = to.map(|to| self.0.lock().peer(to)).transpose()?;
        let sending = Sending { line: self.0.clone(), to, receipt: Receipt::default() };
        let frame = frame::whole(&Request::Send { to, tag }, parts);
        let mut parcel = Some(Parcel { to, tag, frame, length, receipt: sending.receipt.clone() });
        self.0.wait(
            timeout,
            || sending.awaited(),
            |state| {
                let parcel = parcel.take_if(|_| state.broken.is_none() && state.outbox.has_room(to))?;
                state.own_messages += u64::from(to == Some(self.0.rank));
                state.outbox.push(parcel, &mut state.ends, &mut state.unwritten);
                Some(sending.receipt.get().cloned().unwrap_or(Ok(())))
            },
        )?;
        Ok(sending)
    }

    fn post(&self, tag: u32, from: Option<u32>, persists: bool) -> Result<Receiver> {
        self.0.check_principal()?;
        self.0.change(|state| {
            let (from, id) = (from.map(|from| state.peer(from)).transpose()?, (tag, state.new_id()));
            if !state.inbox.has_room() {
                return Err(Error::Invalid(format!("{MAX_POSTS} receives are posted already")));
            }
            from.into_iter().for_each(|from| state.ends.watch(from, &mut state.unwritten));
            state.inbox.post(id, from, persists, &mut state.unwritten);
            Ok(Receiver { line: self.0.clone(), id, from })
        })
    }
}

pub(crate) fn check_length(length: usize) -> Result<usize> {
    let limit = MAX_PAYLOAD >> 20;
    let why = || {
        Error::Invalid(format!(
            "{length} bytes are over the limit of {limit} MiB\n  help: cut them into pieces"
        ))
    };
    if length > MAX_PAYLOAD { Err(why()) } else { Ok(length) }
}

impl Sending {
    /// Whether the message has left this process.
    pub fn test(&self) -> Result<bool> {
        unless_timeout(self.wait(Duration::ZERO)).map(|done| done.is_some())
    }

    /// Waits until it has. After a timeout it is still to be sent.
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        self.line.check_process()?;
        self.line.wait(timeout.into(), || self.awaited(), |_| self.receipt.get().cloned())
    }

    /// Like `wait`, but takes the message back if that fails.
    fn complete(self, timeout: Option<Duration>) -> Result<()> {
        self.line.wait(timeout, || self.awaited(), |_| self.receipt.get().cloned()).or_else(|error| {
            self.line.change(|state| {
                state.outbox.withdraw(&self.receipt);
                let is_own = self.to == Some(self.line.rank) && self.receipt.get().is_none();
                state.own_messages = state.own_messages.saturating_sub(is_own.into());
                state.pump();
                self.receipt.get().cloned().unwrap_or(Err(error))
            })
        })
    }

    fn awaited(&self) -> String {
        self.to.map_or("the other ranks to read their messages".into(), |to| {
            format!("rank {to} to read its messages")
        })
    }
}

impl Receiver {
    /// Its next message, if that has come.
    pub fn test(&self) -> Result<Option<Message>> {
        unless_timeout(self.wait(Duration::ZERO))
    }

    /// Waits for its next message, as [`Job::recv`] does. After an error it is still posted. A receive for one
    /// message is over, as if cancelled, once it has given that.
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Message> {
        self.line.check_process()?;
        let tag = self.id.0;
        let what = || {
            format!(
                "a message with tag {tag} from {}",
                self.from.map_or("any rank".into(), |it| format!("rank {it}"))
            )
        };
        self.line.wait(timeout.into(), what, |state| {
            if let Some(message) = state.inbox.take(self.id, &mut state.unwritten) {
                return Some(Ok(message));
            } else if !state.inbox.is_posted(self.id) {
                return Some(Err(Error::Cancelled));
            } else if let Some(from) = self.from {
                return state.ends.of(from).map(Err);
            }
            let told = state.inbox.losses_told.get(&tag).copied().unwrap_or(0);
            let losses = state.ends.losses.iter();
            let untold = losses.flat_map(|loss| loss.ranks.iter().map(move |it| (it, loss))).nth(told);
            let Some((rank, loss)) = untold else {
                return state.no_sender_left(self.line.rank, tag).map(Err);
            };
            state.inbox.losses_told.insert(tag, told + 1);
            Some(Err(Error::dead(rank, loss)))
        })
    }

    /// Ends the receive, from any thread. A message that it had claimed is there for the next one.
    pub fn cancel(&self) {
        if self.line.check_process().is_ok() {
            self.line.change(|state| state.inbox.cancel(self.id, &mut state.unwritten));
        }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.cancel();
    }
}

fn unless_timeout<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::Timeout { .. }) => Ok(None),
        outcome => outcome.map(Some),
    }
}
