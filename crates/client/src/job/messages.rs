//! Messages between ranks, by tag.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use hub::protocol::Query;
use plan::Rank;
use serde::Serialize;

use super::{Job, values};
use crate::connection::{Connection, SLICE};
use crate::error::{Error, Result};
use crate::message::{Message, check_length};
use crate::state::{Outgoing, PostId, Receipt};
use crate::threads;

/// A message that may still be waiting for its receiver to catch up. Dropping this does not take it back, but a
/// message that has not left when the program exits is lost.
pub struct Sending {
    connection: Arc<Connection>,
    to: Option<Rank>,
    receipt: Receipt,
}

/// A posted receive. Dropping it cancels it.
pub struct Receiver {
    connection: Arc<Connection>,
    id: PostId,
    from: Option<Rank>,
    /// The flag of [`Job`], for a receive from any rank in a job of one rank.
    expects_tools: Option<Arc<AtomicBool>>,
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
    ///
    /// In a job of one rank, only a receive without a timeout fails so, and only if the process has no other thread and
    /// has not taken a [URI](Self::uri) for a tool.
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
        let (rank, began) = (self.connection.with(|state| state.peers().check(rank))?, Instant::now());
        values::query(&self.connection, Query::Ping(rank), &[], timeout.into(), || {
            format!("rank {rank} to answer a ping")
        })?;
        Ok(began.elapsed())
    }

    fn dispatch(
        &self,
        to: Option<u32>,
        tag: u32,
        parts: &[&[u8]],
        timeout: Option<Duration>,
    ) -> Result<Sending> {
        self.connection.check_primary()?;
        check_length(parts.iter().map(|part| part.len()).sum())?;
        let to = to.map(|to| self.connection.with(|state| state.peers().check(to))).transpose()?;
        let sending = Sending { connection: self.connection.clone(), to, receipt: Receipt::default() };
        let mut message = Some(Outgoing::new(to, tag, parts, sending.receipt.clone()));
        self.connection.wait(
            timeout,
            || sending.awaited(),
            |state| {
                let message = message.take_if(|_| state.can_send(to))?;
                state.send(message);
                Some(sending.receipt.get().cloned().unwrap_or(Ok(())))
            },
        )?;
        Ok(sending)
    }

    fn post(&self, tag: u32, from: Option<u32>, persists: bool) -> Result<Receiver> {
        self.connection.check_primary()?;
        let expects_tools = (from.is_none() && self.size() == 1).then(|| self.expects_tools.clone());
        self.connection.change(|state| {
            let from = from.map(|from| state.peers().check(from)).transpose()?;
            let id = state.post(tag, from, persists)?;
            Ok(Receiver { connection: self.connection.clone(), id, from, expects_tools })
        })
    }
}

impl Sending {
    /// Whether the message has left this process.
    pub fn test(&self) -> Result<bool> {
        unless_timeout(self.wait(Duration::ZERO)).map(|done| done.is_some())
    }

    /// Waits until it has. After a timeout it is still to be sent.
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        self.connection.check_process()?;
        self.connection.wait(timeout.into(), || self.awaited(), |_| self.receipt.get().cloned())
    }

    /// Like `wait`, but takes the message back if that fails.
    fn complete(self, timeout: Option<Duration>) -> Result<()> {
        self.connection.wait(timeout, || self.awaited(), |_| self.receipt.get().cloned()).or_else(|error| {
            self.connection.change(|state| {
                state.withdraw(self.to, &self.receipt);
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
        self.connection.check_process()?;
        let tag = self.id.0;
        let what = || {
            format!(
                "a message with tag {tag} from {}",
                self.from.map_or("any rank".into(), |it| format!("rank {it}"))
            )
        };
        let (timeout, mut began) = (timeout.into(), None);
        // With a timeout, this thread may go on to send. Counting threads is slow, so a short wait is spared it.
        let mut is_stuck = || {
            timeout.is_none()
                && self.expects_tools.as_ref().is_some_and(|expects| !expects.load(Ordering::Relaxed))
                && began.get_or_insert_with(Instant::now).elapsed() >= SLICE
                && threads::is_programs_only_thread()
        };
        self.connection.wait(timeout, what, |state| state.receive(self.id, self.from, &mut is_stuck))
    }

    /// Ends the receive, from any thread. A message that it had claimed is there for the next one.
    pub fn cancel(&self) {
        if self.connection.check_process().is_ok() {
            self.connection.change(|state| state.cancel(self.id));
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
