//! Turns what C passes into what Rust takes, and back.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;

use crate::status::rankrun_status::RANKRUN_SYSTEM;
use crate::status::{Failure, Outcome};

/// A timeout that never comes. Timeouts are in seconds, and any negative one means this.
pub const RANKRUN_FOREVER: f64 = -1.0;

/// In place of a sender's rank: whichever sends first.
pub const RANKRUN_ANY_RANK: u32 = 0xFFFF_FFFF;

/// Bytes that the library has allocated. Give `data` to free(). A zero follows them, so text is a C string.
#[repr(C)]
pub struct rankrun_bytes {
    /// Never null.
    pub data: *mut c_char,
    /// Without the zero.
    pub length: usize,
}

/// A function that says whether to end a wait. It is asked about every 50 ms, on the thread that waits.
pub type rankrun_interrupt = Option<extern "C" fn(user: *mut c_void) -> bool>;

impl rankrun_bytes {
    pub(crate) fn copy_of(bytes: impl AsRef<[u8]>) -> Outcome<Self> {
        let (bytes, length) = (bytes.as_ref(), bytes.as_ref().len());
        // SAFETY: the block is checked, and has room for the bytes and the zero.
        unsafe {
            let data = libc::malloc(length + 1).cast::<u8>();
            if data.is_null() {
                return Err(Failure::new(RANKRUN_SYSTEM, format!("out of memory for {length} bytes")));
            }
            data.copy_from_nonoverlapping(bytes.as_ptr(), length);
            data.add(length).write(0);
            Ok(Self { data: data.cast(), length })
        }
    }
}

/// The `user` argument of a callback.
#[derive(Clone, Copy)]
pub(crate) struct User(*mut c_void);

// SAFETY: the pointer is only handed back, and the header says on which threads.
unsafe impl Send for User {}
// SAFETY: the same.
unsafe impl Sync for User {}

impl User {
    pub fn new(pointer: *mut c_void) -> Self {
        Self(pointer)
    }

    /// A closure that named the field would capture the bare pointer.
    pub fn get(self) -> *mut c_void {
        self.0
    }
}

#[inline]
pub(crate) fn given<T>(argument: Option<T>, name: &str) -> Outcome<T> {
    argument.ok_or_else(|| Failure::invalid(format!("the argument `{name}` is null")))
}

/// Stores a result that the caller must take. The place is checked before anything is done.
pub(crate) fn fill<T>(
    place: Option<&mut MaybeUninit<T>>,
    name: &str,
    make: impl FnOnce() -> Outcome<T>,
) -> Outcome {
    given(place, name)?.write(make()?);
    Ok(())
}

/// Stores a result that the caller may do without.
#[inline]
pub(crate) fn offer<T>(place: Option<&mut MaybeUninit<T>>, value: T) {
    if let Some(place) = place {
        place.write(value);
    }
}

pub(crate) fn period(seconds: f64) -> Outcome<Option<Duration>> {
    if seconds.is_nan() {
        return Err(Failure::invalid("the timeout is not a number"));
    }
    Ok(Duration::try_from_secs_f64(seconds).ok())
}

/// # Safety
/// `pointer` is null, or a C string that lasts for `'a`.
pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Outcome<&'a str> {
    // SAFETY: the caller's promise.
    let text = given((!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }), name)?;
    text.to_str().map_err(|_| Failure::invalid(format!("the argument `{name}` is not UTF-8")))
}

/// # Safety
/// `pointer` is null, or has `count` elements that nobody changes during `'a`.
#[inline]
pub(crate) unsafe fn slice<'a, T>(pointer: *const T, count: usize, name: &str) -> Outcome<&'a [T]> {
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(checked(pointer.cast_mut(), count, name)?, count) })
}

/// # Safety
/// `pointer` is null, or has `count` elements that nobody else touches during `'a`.
#[inline]
pub(crate) unsafe fn slice_mut<'a, T>(pointer: *mut T, count: usize, name: &str) -> Outcome<&'a mut [T]> {
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts_mut(checked(pointer, count, name)?, count) })
}

/// C may pass null for no elements, which a slice may not have.
#[inline]
fn checked<T>(pointer: *mut T, count: usize, name: &str) -> Outcome<*mut T> {
    match count {
        0 => Ok(std::ptr::dangling_mut()),
        _ if count > isize::MAX as usize / size_of::<T>() => {
            Err(Failure::invalid(format!("the count for `{name}` is larger than memory")))
        }
        _ => given((!pointer.is_null()).then_some(pointer), name),
    }
}
