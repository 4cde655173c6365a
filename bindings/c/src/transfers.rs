//! Messages between two ranks of a context, over its own links.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::time::Duration;

use collective::{Delivery, Source, Transfer};

use crate::arguments::{RANKRUN_ANY_RANK, fill, given, offer, period, slice, slice_mut};
use crate::context::rankrun_context;
use crate::status::{call, free, rankrun_status};

/// A message that has been received, or sent.
#[repr(C)]
pub struct rankrun_delivery {
    /// The rank at the other end.
    pub rank: u32,
    /// Its bytes, which may be fewer than the receiver had room for.
    pub length: usize,
}

/// A send or receive that is under way. Its buffer is the library's until it has ended or is freed.
pub struct rankrun_transfer(Transfer<Lent>);

/// The caller's buffer. A reference would claim it for as long as the handle lives, and not only until the end.
struct Lent(*mut [u8]);

// SAFETY: these are plain bytes, which the contract gives to the library until the transfer ends.
unsafe impl Send for Lent {}
// SAFETY: the same.
unsafe impl Sync for Lent {}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: it was a slice, and is asked for only when the transfer starts.
        unsafe { &*self.0 }
    }
}

impl AsMut<[u8]> for Lent {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the same, and only a receive asks, whose slice was mutable.
        unsafe { &mut *self.0 }
    }
}

/// Sends to another rank, and returns once `data` may be reused. Messages of one sender and tag arrive in order. They
/// are independent of collectives, and a timeout leaves the context usable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_send(
    context: Option<&rankrun_context>,
    data: *const c_void,
    length: usize,
    to: u32,
    tag: u64,
) -> rankrun_status {
    call(|| {
        Ok(given(context, "context")?.0.send(
            // SAFETY: the contract.
            unsafe { slice(data.cast::<u8>(), length, "data") }?,
            to as usize,
            tag,
        )?)
    })
}

/// Waits for a message with this tag, from one rank or RANKRUN_ANY_RANK. `delivery` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_recv(
    context: Option<&rankrun_context>,
    data: *mut c_void,
    capacity: usize,
    from: u32,
    tag: u64,
    delivery: Option<&mut MaybeUninit<rankrun_delivery>>,
) -> rankrun_status {
    call(|| {
        // SAFETY: the contract.
        let data = unsafe { slice_mut(data.cast::<u8>(), capacity, "data") }?;
        offer(delivery, for_c(given(context, "context")?.0.recv(data, sender(from), tag)?));
        Ok(())
    })
}

/// Starts a send, which advances without the caller.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_start_send(
    context: Option<&rankrun_context>,
    data: *const c_void,
    length: usize,
    to: u32,
    tag: u64,
    transfer: Option<&mut MaybeUninit<Box<rankrun_transfer>>>,
) -> rankrun_status {
    call(|| {
        // SAFETY: the contract.
        let (context, data) =
            (given(context, "context")?, unsafe { slice(data.cast::<u8>(), length, "data") }?);
        let data = Lent(std::ptr::from_ref(data).cast_mut());
        fill(transfer, "transfer", || {
            Ok(Box::new(rankrun_transfer(context.0.start_send(data, to as usize, tag)?)))
        })
    })
}

/// Starts a receive, which advances without the caller.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_start_recv(
    context: Option<&rankrun_context>,
    data: *mut c_void,
    capacity: usize,
    from: u32,
    tag: u64,
    transfer: Option<&mut MaybeUninit<Box<rankrun_transfer>>>,
) -> rankrun_status {
    call(|| {
        // SAFETY: the contract.
        let (context, data) =
            (given(context, "context")?, Lent(unsafe { slice_mut(data.cast(), capacity, "data") }?));
        fill(transfer, "transfer", || {
            Ok(Box::new(rankrun_transfer(context.0.start_recv(data, sender(from), tag)?)))
        })
    })
}

/// Waits for a transfer. With a timeout of 0, it tests. After a timeout it is still under way. `delivery` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_transfer_wait(
    transfer: Option<&rankrun_transfer>,
    timeout: f64,
    delivery: Option<&mut MaybeUninit<rankrun_delivery>>,
) -> rankrun_status {
    call(|| {
        let timeout = period(timeout)?.unwrap_or(Duration::MAX);
        offer(delivery, for_c(given(transfer, "transfer")?.0.wait_for(timeout)?));
        Ok(())
    })
}

/// Stops a transfer that has not ended, also while another thread waits for it. No message is torn.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_transfer_cancel(transfer: Option<&rankrun_transfer>) -> rankrun_status {
    call(|| given(transfer, "transfer").map(|transfer| transfer.0.cancel()))
}

/// Cancels a transfer that has not ended, and frees it.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_transfer_free(transfer: Option<Box<rankrun_transfer>>) {
    free(transfer);
}

fn sender(from: u32) -> Source<'static> {
    if from == RANKRUN_ANY_RANK { Source::Any } else { Source::Rank(from as usize) }
}

fn for_c(delivery: Delivery) -> rankrun_delivery {
    rankrun_delivery { rank: delivery.rank as u32, length: delivery.bytes }
}
