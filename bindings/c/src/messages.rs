//! Messages between a job's ranks, through its daemons.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use client::{Message, Receiver, Sending};

use crate::arguments::{RANKRUN_ANY_RANK, fill, given, offer, period, rankrun_bytes, slice};
use crate::job::rankrun_job;
use crate::status::{Outcome, call, free, rankrun_status};

/// What one rank has sent another. A value that Rust or Python sent is MessagePack.
#[repr(C)]
pub struct rankrun_message {
    /// The sender's rank, or a tool's number.
    pub source: u32,
    /// Its tag.
    pub tag: u32,
    /// Its bytes, which are the receiver's to free.
    pub bytes: rankrun_bytes,
}

/// One of the buffers that make up a message.
#[repr(C)]
pub struct rankrun_part {
    /// Its start.
    pub data: *const c_void,
    /// Its bytes.
    pub length: usize,
}

/// A message that may still be waiting for its receiver to catch up.
pub struct rankrun_sending(Sending);

/// A posted receive.
pub struct rankrun_receiver(Receiver);

/// Sends up to 64 MiB to a rank, which may be this one. It waits only while the receiver has 1 MiB of this rank's
/// messages unread. Messages from one rank to another arrive in order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_job_send(
    job: Option<&rankrun_job>,
    to: u32,
    tag: u32,
    data: *const c_void,
    length: usize,
) -> rankrun_status {
    // SAFETY: the contract.
    call(|| Ok(given(job, "job")?.send(to, tag, unsafe { slice(data.cast(), length, "data") }?)?))
}

/// Sends `count` buffers as one message. If it fails, after `timeout` too, nothing was sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_job_send_parts(
    job: Option<&rankrun_job>,
    to: u32,
    tag: u32,
    parts: *const rankrun_part,
    count: usize,
    timeout: f64,
) -> rankrun_status {
    call(|| {
        // SAFETY: the contract.
        Ok(given(job, "job")?.send_parts(to, tag, &unsafe { slices(parts, count) }?, period(timeout)?)?)
    })
}

/// Sends a copy of `count` buffers without waiting for the receiver, unless 64 MiB of such messages wait already.
/// `sending` may be null. A message that has not left when the program exits is lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_job_start_send(
    job: Option<&rankrun_job>,
    to: u32,
    tag: u32,
    parts: *const rankrun_part,
    count: usize,
    sending: Option<&mut MaybeUninit<Box<rankrun_sending>>>,
) -> rankrun_status {
    call(|| {
        // SAFETY: the contract.
        let started = given(job, "job")?.start_send(to, tag, &unsafe { slices(parts, count) }?)?;
        offer(sending, Box::new(rankrun_sending(started)));
        Ok(())
    })
}

/// Waits until the message has left this process. With a timeout of 0, it tests. After a timeout it is still to be sent.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_sending_wait(sending: Option<&rankrun_sending>, timeout: f64) -> rankrun_status {
    call(|| Ok(given(sending, "sending")?.0.wait(period(timeout)?)?))
}

/// Frees the handle. The message is not taken back.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_sending_free(sending: Option<Box<rankrun_sending>>) {
    free(sending);
}

/// Sends to every other rank that lives. They receive it as any other message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_job_broadcast(
    job: Option<&rankrun_job>,
    tag: u32,
    data: *const c_void,
    length: usize,
) -> rankrun_status {
    // SAFETY: the contract.
    call(|| Ok(given(job, "job")?.broadcast(tag, unsafe { slice(data.cast(), length, "data") }?)?))
}

/// The oldest message with this tag, from one rank or RANKRUN_ANY_RANK. What a rank sent before it ended is still
/// received; after that the call gives RANKRUN_LOST. A receive from any rank does so once for each lost rank and tag,
/// and every time once no sender is left.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_recv(
    job: Option<&rankrun_job>,
    from: u32,
    tag: u32,
    timeout: f64,
    message: Option<&mut MaybeUninit<rankrun_message>>,
) -> rankrun_status {
    call(|| {
        fill(message, "message", || for_c(given(job, "job")?.recv(tag, sender(from), period(timeout)?)?))
    })
}

/// Posts a receive for one message. Receives are served in the order in which they were posted.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_start_recv(
    job: Option<&rankrun_job>,
    from: u32,
    tag: u32,
    receiver: Option<&mut MaybeUninit<Box<rankrun_receiver>>>,
) -> rankrun_status {
    call(|| {
        fill(receiver, "receiver", || {
            Ok(Box::new(rankrun_receiver(given(job, "job")?.start_recv(tag, sender(from))?)))
        })
    })
}

/// Posts a receive that persists: it claims every such message until it is cancelled.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_listen(
    job: Option<&rankrun_job>,
    from: u32,
    tag: u32,
    receiver: Option<&mut MaybeUninit<Box<rankrun_receiver>>>,
) -> rankrun_status {
    call(|| {
        fill(receiver, "receiver", || {
            Ok(Box::new(rankrun_receiver(given(job, "job")?.listen(tag, sender(from))?)))
        })
    })
}

/// Waits for the receive's next message. With a timeout of 0, it tests. After a failure it is still posted.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_receiver_wait(
    receiver: Option<&rankrun_receiver>,
    timeout: f64,
    message: Option<&mut MaybeUninit<rankrun_message>>,
) -> rankrun_status {
    call(|| fill(message, "message", || for_c(given(receiver, "receiver")?.0.wait(period(timeout)?)?)))
}

/// Ends the receive, also while another thread waits for it. A message that it had claimed is there for the next one.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_receiver_cancel(receiver: Option<&rankrun_receiver>) -> rankrun_status {
    call(|| given(receiver, "receiver").map(|receiver| receiver.0.cancel()))
}

/// Cancels the receive, and frees it.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_receiver_free(receiver: Option<Box<rankrun_receiver>>) {
    free(receiver);
}

/// Makes a round trip to a rank's library, which answers whatever its program is doing. `seconds` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_ping(
    job: Option<&rankrun_job>,
    rank: u32,
    timeout: f64,
    seconds: Option<&mut MaybeUninit<f64>>,
) -> rankrun_status {
    call(|| {
        offer(seconds, given(job, "job")?.ping(rank, period(timeout)?)?.as_secs_f64());
        Ok(())
    })
}

fn sender(from: u32) -> Option<u32> {
    (from != RANKRUN_ANY_RANK).then_some(from)
}

fn for_c(message: Message) -> Outcome<rankrun_message> {
    Ok(rankrun_message {
        source: message.source,
        tag: message.tag,
        bytes: rankrun_bytes::copy_of(message.data)?,
    })
}

/// # Safety
/// That of [`slice`], for `parts` and for each of them.
unsafe fn slices<'a>(parts: *const rankrun_part, count: usize) -> Outcome<Vec<&'a [u8]>> {
    // SAFETY: the caller's promise.
    unsafe {
        slice(parts, count, "parts")?
            .iter()
            .map(|part| slice(part.data.cast(), part.length, "parts"))
            .collect()
    }
}
