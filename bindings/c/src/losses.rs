//! Handlers that hear of a lost rank or host.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use client::{HandlerId, Loss};

use crate::arguments::{User, given, offer};
use crate::job::rankrun_job;
use crate::status::{Failure, c_string, call, rankrun_status};

/// A rank that has failed, or the ranks of a host that is lost.
#[repr(C)]
pub struct rankrun_loss {
    /// The ranks.
    pub ranks: *const u32,
    /// How many they are.
    pub count: usize,
    /// Where they ran.
    pub host: *const c_char,
    /// All of this in words.
    pub message: *const c_char,
    /// Whether it is the host that is lost.
    pub is_host: bool,
}

/// Hears of a loss.
pub type rankrun_loss_handler = Option<extern "C" fn(loss: *const rankrun_loss, user: *mut c_void)>;

/// Has `handler` called once for each loss, those before this call too. Handlers run one at a time, on a thread of the
/// library's, and may use the job. Only a job with --keep-going outlives a loss. `id` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_on_loss(
    job: Option<&rankrun_job>,
    handler: rankrun_loss_handler,
    user: *mut c_void,
    id: Option<&mut MaybeUninit<u64>>,
) -> rankrun_status {
    call(|| {
        let (handler, user) = (given(handler, "handler")?, User::new(user));
        offer(id, given(job, "job")?.on_loss(move |loss| tell(handler, loss, user))?.0);
        Ok(())
    })
}

/// Removes a handler. A call of it that has begun runs to its end.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_remove_handler(job: Option<&rankrun_job>, id: u64) -> rankrun_status {
    let unknown = || Failure::new(rankrun_status::RANKRUN_NOT_FOUND, format!("no handler has the id {id}"));
    call(|| given(job, "job")?.remove_handler(HandlerId(id)).then_some(()).ok_or_else(unknown))
}

/// Calls `handler` here and now for each loss so far, oldest first.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_losses(
    job: Option<&rankrun_job>,
    handler: rankrun_loss_handler,
    user: *mut c_void,
) -> rankrun_status {
    call(|| {
        let handler = given(handler, "handler")?;
        given(job, "job")?.losses().iter().for_each(|loss| tell(handler, loss, User::new(user)));
        Ok(())
    })
}

fn tell(handler: extern "C" fn(*const rankrun_loss, *mut c_void), loss: &Loss, user: User) {
    let (host, message) = (c_string(&*loss.host), c_string(&*loss.message));
    let (ranks, count) = (loss.ranks.as_ptr(), loss.ranks.len());
    handler(
        &rankrun_loss { ranks, count, host: host.as_ptr(), message: message.as_ptr(), is_host: loss.is_host },
        user.get(),
    );
}
