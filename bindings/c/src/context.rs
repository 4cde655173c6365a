//! Contexts: making them, their facts, and work in the background.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use collective::{Context, Interrupt, Options, Request};

use crate::arguments::{User, fill, given, period, rankrun_interrupt, text};
use crate::status::rankrun_status::{RANKRUN_INTERNAL, RANKRUN_TIMEOUT};
use crate::status::{Failure, Outcome, call, free, rankrun_status};
use crate::stores::rankrun_store;

/// A group of ranks, with its own order of collectives and its own tags. Collectives on one context are for one thread
/// at a time. Once one has failed, the context is broken on all ranks.
pub struct rankrun_context(pub(crate) Context);

/// Work that was started in the background.
pub struct rankrun_request {
    request: Request<()>,
    /// Filled before the request ends.
    outcome: Arc<Mutex<Outcome>>,
}

/// The settings of a context, and of those made from it. A field that is 0 or null has its default.
#[repr(C)]
pub struct rankrun_options {
    /// How long a wait may last while nothing arrives. Default: 30 seconds.
    pub timeout: f64,
    /// The interface or address at which other hosts reach this rank. Default: RANKRUN_DEVICE, or else all.
    pub device: *const c_char,
    /// The size of RANKRUN_BCUBE's groups. All ranks must agree. Default: 2.
    pub base: usize,
    /// Ranks of one host share memory only if this is equal.
    pub memory_domain: usize,
    /// The most bytes that are kept for receives that have not been posted. Default: 1 GiB.
    pub backlog: usize,
    /// Ends a wait early, with RANKRUN_INTERRUPTED.
    pub interrupt: rankrun_interrupt,
    /// For `interrupt`.
    pub user: *mut c_void,
    /// Whether two ranks connect only when they first talk. All ranks must agree.
    pub lazy: bool,
    /// Room for later settings. It must be 0.
    pub reserved: [usize; 6],
}

/// Collectives for the background, on the handle that is given. It returns the status of the one that failed, if any.
pub type rankrun_work = Option<extern "C" fn(context: &rankrun_context, user: *mut c_void) -> c_int>;

/// A context of all the job's ranks, under any launcher that sets RANK and its like. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_context_from_env(
    options: Option<&rankrun_options>,
    context: Option<&mut MaybeUninit<Box<rankrun_context>>>,
) -> rankrun_status {
    // SAFETY: the contract.
    call(|| fill(context, "context", || Ok(handle(Context::from_env_with(unsafe { settings(options) }?)?))))
}

/// Meets the other ranks at `store`, which is not needed afterwards, and connects to them. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_context_new(
    rank: u32,
    size: u32,
    store: Option<&rankrun_store>,
    options: Option<&rankrun_options>,
    context: Option<&mut MaybeUninit<Box<rankrun_context>>>,
) -> rankrun_status {
    call(|| {
        // SAFETY: the contract.
        let (store, options) = (given(store, "store")?, unsafe { settings(options) }?);
        fill(context, "context", || {
            Ok(handle(Context::new(rank as usize, size as usize, &store.0, options)?))
        })
    })
}

/// A new context of the same ranks. It is a collective.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_context_duplicate(
    context: Option<&rankrun_context>,
    duplicate: Option<&mut MaybeUninit<Box<rankrun_context>>>,
) -> rankrun_status {
    call(|| fill(duplicate, "duplicate", || Ok(handle(given(context, "context")?.0.duplicate()?))))
}

/// A new context of the ranks that give the same `color`, in the order of their `key` and then of their ranks. It is a
/// collective. A rank with a negative color gets null.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_context_split(
    context: Option<&rankrun_context>,
    color: i64,
    key: i64,
    part: Option<&mut MaybeUninit<Option<Box<rankrun_context>>>>,
) -> rankrun_status {
    call(|| {
        fill(part, "part", || {
            Ok(given(context, "context")?.0.split((color >= 0).then_some(color), key)?.map(handle))
        })
    })
}

/// Another handle to the same context, with another timeout.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_context_with_timeout(
    context: Option<&rankrun_context>,
    timeout: f64,
    other: Option<&mut MaybeUninit<Box<rankrun_context>>>,
) -> rankrun_status {
    call(|| {
        let timeout = period(timeout)?.unwrap_or(Duration::MAX);
        fill(other, "other", || Ok(handle(given(context, "context")?.0.with_timeout(timeout))))
    })
}

/// Frees a handle. The links close with the last context that shares them.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_context_free(context: Option<Box<rankrun_context>>) {
    free(context);
}

/// This rank, from 0.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_context_rank(context: Option<&rankrun_context>) -> u32 {
    context.map_or(0, |context| context.0.rank() as u32)
}

/// The number of ranks.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_context_size(context: Option<&rankrun_context>) -> u32 {
    context.map_or(0, |context| context.0.size() as u32)
}

/// The number of hosts: of sets of ranks that share memory.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_context_hosts(context: Option<&rankrun_context>) -> u32 {
    context.map_or(0, |context| context.0.hosts() as u32)
}

/// Whether `rank` is on this rank's host.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_context_is_local(context: Option<&rankrun_context>, rank: u32) -> bool {
    context.is_some_and(|context| context.0.is_local(rank as usize))
}

/// Breaks the context, from any thread. Its waits and later calls give RANKRUN_ABORTED on every rank.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_context_abort(context: Option<&rankrun_context>) -> rankrun_status {
    call(|| given(context, "context").map(|context| context.0.abort()))
}

/// Runs `work` on a thread of the library's. Its collectives take their place in the context's order now: after all
/// that was started earlier, and before any later collective. Its buffers must last until it has ended.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_context_start(
    context: Option<&rankrun_context>,
    work: rankrun_work,
    user: *mut c_void,
    request: Option<&mut MaybeUninit<Box<rankrun_request>>>,
) -> rankrun_status {
    call(|| {
        let (context, work, user) = (given(context, "context")?, given(work, "work")?, User::new(user));
        let work =
            move |context: &Context| Failure::of_work(|| work(&rankrun_context(context.clone()), user.get()));
        fill(request, "request", || start(context, work))
    })
}

/// Waits until the work has ended, and gives its status. With a timeout of 0, it tests. If `has_ended`, which may be
/// null, comes back false, the status is the wait's own and the work goes on.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_request_wait(
    request: Option<&rankrun_request>,
    timeout: f64,
    has_ended: Option<&mut MaybeUninit<bool>>,
) -> rankrun_status {
    let mut unwanted = MaybeUninit::uninit();
    let has_ended = has_ended.unwrap_or(&mut unwanted).write(false);
    call(|| {
        let request = given(request, "request")?;
        *has_ended = request.request.wait_for(period(timeout)?.unwrap_or(Duration::MAX))?;
        if !*has_ended {
            return Err(Failure::new(
                RANKRUN_TIMEOUT,
                format!("the request has not ended within {timeout} seconds"),
            ));
        }
        request.outcome.lock().unwrap_or_else(PoisonError::into_inner).clone()
    })
}

/// Frees the handle. The work goes on.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_request_free(request: Option<Box<rankrun_request>>) {
    free(request);
}

pub(crate) fn start(
    context: &rankrun_context,
    work: impl FnOnce(&Context) -> Outcome + Send + 'static,
) -> Outcome<Box<rankrun_request>> {
    let outcome =
        Arc::new(Mutex::new(Err(Failure::new(RANKRUN_INTERNAL, "a bug in rankrun: the request panicked"))));
    let slot = outcome.clone();
    let request = context.0.start(move |context| {
        *slot.lock().unwrap_or_else(PoisonError::into_inner) = work(context);
        Ok(())
    })?;
    Ok(Box::new(rankrun_request { request, outcome }))
}

fn handle(context: Context) -> Box<rankrun_context> {
    Box::new(rankrun_context(context))
}

/// # Safety
/// The device is null, or a C string.
unsafe fn settings(options: Option<&rankrun_options>) -> Outcome<Options> {
    let mut settings = Options::default();
    let Some(options) = options else { return Ok(settings) };
    if options.reserved != [0; _] {
        return Err(Failure::invalid(
            "the options' `reserved` is not 0\n  help: start from `rankrun_options options = {0}`",
        ));
    }
    if options.timeout != 0.0 {
        settings.timeout = period(options.timeout)?.unwrap_or(Duration::MAX);
    }
    if !options.device.is_null() {
        // SAFETY: the caller's promise.
        settings.device = Some(unsafe { text(options.device, "device") }?.to_owned());
    }
    let (or, user) = (|given, default| if given == 0 { default } else { given }, User::new(options.user));
    Ok(Options {
        base: or(options.base, settings.base),
        backlog: or(options.backlog, settings.backlog),
        memory_domain: options.memory_domain,
        lazy: options.lazy,
        interrupt: options.interrupt.map(|ask| Interrupt::new(move || ask(user.get()))),
        ..settings
    })
}
