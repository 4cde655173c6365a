//! The objects that MPI holds: what libfabric's inline functions read, and behind that the layer's part.

use std::ffi::c_int;

use super::super::abi::{self, Errno};
use super::super::endpoint::Endpoint;
use super::super::process::{self, Process};

/// One of libfabric's kinds of object, with what the layer keeps for it.
pub trait Object {
    type Body;
}

#[repr(C)]
struct Handle<T: Object> {
    head: T,
    body: T::Body,
}

pub fn open<T: Object>(out: &mut *mut T, head: T, body: T::Body) {
    *out = Box::into_raw(Box::new(Handle { head, body })).cast();
}

pub fn body<'a, T: Object>(object: *mut T) -> &'a T::Body {
    // SAFETY: libfabric calls a table's functions only with the open object that has that table, which `open` has made.
    unsafe { &(*object.cast::<Handle<T>>()).body }
}

pub fn class(object: *mut abi::Fid) -> usize {
    // SAFETY: MPI passes an open object.
    unsafe { (*object).class }
}

pub fn close<T: Object>(object: *mut abi::Fid) -> T::Body {
    // SAFETY: as for `body`, and MPI uses the object no more.
    unsafe { Box::from_raw(object.cast::<Handle<T>>()) }.body
}

/// Makes a call under the lock. Bodies share counted values, so they too are only touched under it.
#[inline]
pub fn locked(call: impl FnOnce(&mut Process) -> Result<usize, Errno>) -> isize {
    match process::enter().as_mut().map_or(Err(abi::EOPBADSTATE), call) {
        Ok(count) => count as isize,
        Err(error) => -error as isize,
    }
}

pub fn status(call: impl FnOnce(&mut Process) -> Result<(), Errno>) -> c_int {
    locked(|process| call(process).map(|()| 0)) as c_int
}

impl Object for abi::Ep {
    /// Its index in the process.
    type Body = usize;
}

pub fn endpoint(process: &mut Process, ep: *mut abi::Ep) -> Result<&mut Endpoint, Errno> {
    process.endpoints[*body(ep)].as_mut().ok_or(abi::EOPBADSTATE)
}

/// Makes progress if the caller has to try again. Open MPI tries again from within its own polling, and so cannot poll.
#[inline]
pub fn on(ep: *mut abi::Ep, call: impl FnOnce(&mut Endpoint) -> Result<(), Errno>) -> isize {
    locked(|process| {
        let endpoint = endpoint(process, ep)?;
        let outcome = call(endpoint);
        if outcome == Err(abi::EAGAIN) {
            endpoint.progress();
        }
        outcome.map(|()| 0)
    })
}
