//! How a failure, or a panic, reaches the caller: as a status, with its words kept for the thread.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use self::rankrun_status::*;

/// What came of a call. Unless it is RANKRUN_OK, rankrun_last_error() says why.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum rankrun_status {
    /// All went well.
    RANKRUN_OK = 0,
    /// An argument makes no sense, or passes a limit.
    RANKRUN_INVALID = 1,
    /// The time ran out.
    RANKRUN_TIMEOUT = 2,
    /// A rank has ended, or cannot be reached.
    RANKRUN_LOST = 3,
    /// Ranks made different calls.
    RANKRUN_MISMATCH = 4,
    /// A rank aborted the context.
    RANKRUN_ABORTED = 5,
    /// The send or receive was cancelled.
    RANKRUN_CANCELLED = 6,
    /// The program's interrupt hook ended the wait.
    RANKRUN_INTERRUPTED = 7,
    /// The key has no value, or nothing has that id.
    RANKRUN_NOT_FOUND = 8,
    /// A hook failed after a snapshot, or a request's work did by itself.
    RANKRUN_HOOK_FAILED = 9,
    /// A store, the job's daemon or the operating system failed.
    RANKRUN_SYSTEM = 10,
    /// The library has a bug. Do not use the handle again.
    RANKRUN_INTERNAL = 11,
}

#[derive(Clone)]
pub(crate) struct Failure {
    status: rankrun_status,
    message: CString,
    rank: i64,
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

thread_local! {
    static LAST: RefCell<Option<Failure>> = const { RefCell::new(None) };
}

impl Failure {
    pub fn new(status: rankrun_status, message: impl ToString) -> Self {
        Self { status, message: c_string(message.to_string()), rank: -1 }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(RANKRUN_INVALID, message)
    }

    /// The failure behind the status that the program's `work` returns.
    pub fn of_work(work: impl FnOnce() -> c_int) -> Outcome {
        LAST.take();
        match (work(), LAST.take()) {
            (0, _) => Ok(()),
            (_, Some(failure)) => Err(failure),
            (status, None) => Err(Self::new(RANKRUN_HOOK_FAILED, format!("the work returned {status}"))),
        }
    }

    #[cold]
    fn report(self) -> rankrun_status {
        let status = self.status;
        // This fails only while the thread exits.
        let _ = LAST.try_with(|last| last.replace(Some(self)));
        status
    }
}

/// `text` without any zeros, at which C would take it to end.
pub(crate) fn c_string(text: impl Into<Vec<u8>>) -> CString {
    let mut bytes = text.into();
    bytes.retain(|&byte| byte != 0);
    CString::new(bytes).unwrap_or_default()
}

/// Runs the body of an exported function.
#[inline]
pub(crate) fn call(body: impl FnOnce() -> Outcome) -> rankrun_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => RANKRUN_OK,
        Ok(Err(failure)) => failure.report(),
        Err(panic) => {
            let words =
                panic.downcast_ref::<String>().map(|it| &**it).or(panic.downcast_ref::<&str>().copied());
            Failure::new(RANKRUN_INTERNAL, format!("a bug in rankrun: {}", words.unwrap_or("a panic")))
                .report()
        }
    }
}

/// Runs the body of a function that frees a handle.
pub(crate) fn free<T>(handle: T) {
    call(|| {
        drop(handle);
        Ok(())
    });
}

/// Why this thread's last failed call failed, in words for the user. Valid until its next failure.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_last_error() -> *const c_char {
    let message = LAST.try_with(|last| last.borrow().as_ref().map(|failure| failure.message.as_ptr()));
    message.ok().flatten().unwrap_or(c"".as_ptr())
}

/// The first rank that this thread's last failure is about, or -1.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_last_error_rank() -> i64 {
    LAST.try_with(|last| last.borrow().as_ref().map(|failure| failure.rank)).ok().flatten().unwrap_or(-1)
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

impl From<store::Error> for Failure {
    fn from(error: store::Error) -> Self {
        let status = match error {
            _ if error.is_timeout() => RANKRUN_TIMEOUT,
            store::Error::Invalid(_) => RANKRUN_INVALID,
            store::Error::Interrupted => RANKRUN_INTERRUPTED,
            _ => RANKRUN_SYSTEM,
        };
        Self::new(status, error)
    }
}

impl From<collective::Error> for Failure {
    fn from(error: collective::Error) -> Self {
        use collective::Error;
        let status = match error {
            Error::Invalid(_) => RANKRUN_INVALID,
            Error::Timeout { .. } => RANKRUN_TIMEOUT,
            Error::Lost { .. } => RANKRUN_LOST,
            Error::Disagreement { .. } | Error::TooLong { .. } => RANKRUN_MISMATCH,
            Error::Aborted { .. } => RANKRUN_ABORTED,
            Error::Cancelled => RANKRUN_CANCELLED,
            Error::Interrupted => RANKRUN_INTERRUPTED,
            _ => RANKRUN_SYSTEM,
        };
        Self { rank: error.ranks().first().map_or(-1, |&rank| rank as i64), ..Self::new(status, error) }
    }
}

impl From<client::Error> for Failure {
    fn from(error: client::Error) -> Self {
        use client::Error;
        let (status, rank) = match error {
            Error::Invalid(_) => (RANKRUN_INVALID, -1),
            Error::Timeout { .. } => (RANKRUN_TIMEOUT, -1),
            Error::Dead { rank, .. } => (RANKRUN_LOST, rank.into()),
            Error::Cancelled => (RANKRUN_CANCELLED, -1),
            Error::Interrupted => (RANKRUN_INTERRUPTED, -1),
            Error::Hook(_) => (RANKRUN_HOOK_FAILED, -1),
            _ => (RANKRUN_SYSTEM, -1),
        };
        Self { rank, ..Self::new(status, error) }
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_a_status_with_its_words() {
        assert_eq!(call(|| panic!("lost\0count")), RANKRUN_INTERNAL);
        // SAFETY: the text stands until the next failure.
        assert_eq!(unsafe { CStr::from_ptr(rankrun_last_error()) }, c"a bug in rankrun: lostcount");
    }
}
