//! Stores.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::Duration;

use store::{Prefixed, Store, Url, WaitLimit};

use crate::arguments::{fill, given, offer, period, rankrun_bytes, slice, text};
use crate::status::{Failure, call, free, rankrun_status};

/// A place where processes leave small values for each other. Keys are UTF-8 of up to 1 KiB; values have up to 4 MiB.
pub struct rankrun_store(pub(crate) Arc<dyn Store>);

/// Opens file:///DIRECTORY, tcp://HOST:PORT, redis://HOST, memory: or rankrun:, and waits up to `timeout` for its
/// server.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_store_open(
    url: *const c_char,
    timeout: f64,
    store: Option<&mut MaybeUninit<Box<rankrun_store>>>,
) -> rankrun_status {
    call(|| {
        // SAFETY: the contract.
        let url = unsafe { text(url, "url") }?.parse()?;
        let wait_limit = WaitLimit::of(period(timeout)?.unwrap_or(Duration::MAX));
        fill(store, "store", || {
            Ok(Box::new(rankrun_store(match url {
                Url::Launcher => client::Job::current()?.store(),
                url => url.open(wait_limit)?,
            })))
        })
    })
}

/// Meets the job's other ranks, under any launcher that sets RANK and its like. Every rank calls this. The store
/// starts empty. `rank` and `size` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_store_from_env(
    timeout: f64,
    rank: Option<&mut MaybeUninit<u32>>,
    size: Option<&mut MaybeUninit<u32>>,
    store: Option<&mut MaybeUninit<Box<rankrun_store>>>,
) -> rankrun_status {
    call(|| {
        fill(store, "store", || {
            let wait_limit = WaitLimit::of(period(timeout)?.unwrap_or(Duration::MAX));
            let meeting = store::from_env_with(wait_limit, |name| std::env::var(name).ok())?;
            offer(rank, meeting.rank);
            offer(size, meeting.size);
            Ok(Box::new(rankrun_store(meeting.store)))
        })
    })
}

/// The keys of `store` that begin with `prefix` and a slash, as a store of their own. Either may be freed first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_store_prefixed(
    store: Option<&rankrun_store>,
    prefix: *const c_char,
    part: Option<&mut MaybeUninit<Box<rankrun_store>>>,
) -> rankrun_status {
    call(|| {
        // SAFETY: the contract.
        let prefixed = Prefixed::new(given(store, "store")?.0.clone(), unsafe { text(prefix, "prefix") }?);
        fill(part, "part", || Ok(Box::new(rankrun_store(Arc::new(prefixed)))))
    })
}

/// Gives `key` a value, in place of any that it had.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_store_set(
    store: Option<&rankrun_store>,
    key: *const c_char,
    value: *const c_void,
    length: usize,
) -> rankrun_status {
    call(|| {
        // SAFETY: the contract.
        let (key, value) = unsafe { (text(key, "key")?, slice(value.cast(), length, "value")?) };
        Ok(given(store, "store")?.0.set(key, value)?)
    })
}

/// The value of `key`, or RANKRUN_NOT_FOUND.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_store_get(
    store: Option<&rankrun_store>,
    key: *const c_char,
    value: Option<&mut MaybeUninit<rankrun_bytes>>,
) -> rankrun_status {
    call(|| {
        // SAFETY: the contract.
        let (store, key) = (given(store, "store")?, unsafe { text(key, "key") }?);
        fill(value, "value", || rankrun_bytes::copy_of(store.0.get(key)?.ok_or_else(|| no_value(key))?))
    })
}

/// The value of `key`, as soon as it has one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_store_wait(
    store: Option<&rankrun_store>,
    key: *const c_char,
    timeout: f64,
    value: Option<&mut MaybeUninit<rankrun_bytes>>,
) -> rankrun_status {
    call(|| {
        // SAFETY: the contract.
        let (store, key) = (given(store, "store")?, unsafe { text(key, "key") }?);
        let timeout = period(timeout)?.unwrap_or(Duration::MAX);
        fill(value, "value", || rankrun_bytes::copy_of(store.0.wait(key, timeout)?))
    })
}

/// Frees a store. The process that serves a TCP store waits here, up to ten seconds, while others use it.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_store_free(store: Option<Box<rankrun_store>>) {
    free(store);
}

pub(crate) fn no_value(key: &str) -> Failure {
    Failure::new(rankrun_status::RANKRUN_NOT_FOUND, format!("{key:?} has no value"))
}
