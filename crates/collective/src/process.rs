//! Tells the process that made a context from its forked children, without a system call.
//!
//! A child has its parent's links but not its threads, and only a copy of its place in each ring. Whatever it
//! read or wrote would garble its parent's messages.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::error::{Error, Result, require};

/// How many forks lie between this process and the one that first made a context. A restart changes nothing.
static FORKS: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy)]
pub struct Process(usize);

impl Process {
    pub fn current() -> Result<Self> {
        // No lock, which a fork could catch held. Counting a fork twice does no harm.
        static IS_COUNTING: AtomicBool = AtomicBool::new(false);
        extern "C" fn count() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        if !IS_COUNTING.load(Ordering::Acquire) {
            // SAFETY: the handler is safe in a signal handler, and so in the child of any program.
            match unsafe { libc::pthread_atfork(None, None, Some(count)) } {
                0 => IS_COUNTING.store(true, Ordering::Release),
                code => {
                    return Err(Error::cannot("watch for forks")(std::io::Error::from_raw_os_error(code)));
                }
            }
        }
        Ok(Self(FORKS.load(Ordering::Relaxed)))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn check(self) -> Result<()> {
        require!(
            self.is_current(),
            "a forked process cannot use its parent's context\n  help: make the call in the parent, or a new context here"
        );
        Ok(())
    }
}
