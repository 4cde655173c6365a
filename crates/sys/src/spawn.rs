//! Starts a program without copying this process's page tables, which is most of what `fork` costs.
//!
//! `Command` does that only where nothing has to be set up in the child.

use std::ffi::{CString, OsStr, c_char, c_int, c_void};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::process::{Pid, WaitOptions};

use crate::process::Setup;

/// Enough for the child's calls. `execvpe` also needs a pointer for each argument, to run a script without `#!`.
const STACK_BYTES: usize = 64 << 10;

/// A program that is to lead a process group of its own.
pub struct Program<'a> {
    /// The file, with a slash in its name.
    pub path: &'a Path,
    /// Its name and arguments.
    pub arguments: Vec<&'a OsStr>,
    /// Its whole environment.
    pub variables: Vec<(&'a OsStr, &'a OsStr)>,
    /// Where it runs.
    pub directory: &'a Path,
    /// Its stdin, stdout and stderr. None may have one of those numbers here.
    pub streams: [BorrowedFd<'a>; 3],
    /// The rest.
    pub setup: Setup,
}

impl Program<'_> {
    /// Returns once the program runs, or has failed to.
    pub fn spawn(self) -> io::Result<Pid> {
        let text = |word: &OsStr| CString::new(word.as_bytes());
        let assignment = |&(name, value): &(&OsStr, &OsStr)| {
            CString::new([name.as_bytes(), b"=", value.as_bytes()].concat())
        };
        let (path, directory) = (text(self.path.as_ref())?, text(self.directory.as_ref())?);
        let arguments = self.arguments.iter().copied().map(text).collect::<Result<Vec<_>, _>>()?;
        let variables = self.variables.iter().map(assignment).collect::<Result<Vec<_>, _>>()?;
        let (argv, envp, mut set_up) = (pointers(&arguments), pointers(&variables), self.setup.in_child());

        let mut failure = None;
        let mut child = || {
            let mut run = || {
                rustix::process::setpgid(None, None)?;
                rustix::process::chdir(&*directory)?;
                rustix::stdio::dup2_stdin(self.streams[0])?;
                rustix::stdio::dup2_stdout(self.streams[1])?;
                rustix::stdio::dup2_stderr(self.streams[2])?;
                set_up()?;
                // SAFETY: all three are C strings, or lists of them that end in null, and outlive the call.
                unsafe { libc::execvpe(path.as_ptr(), argv.as_ptr(), envp.as_ptr()) };
                Err::<(), _>(io::Error::last_os_error())
            };
            failure = run().err();
        };
        // SAFETY: `child` makes system calls only, on what was made ready above.
        let pid = unsafe { run_in_child(&mut child, STACK_BYTES + size_of_val(&argv[..])) }?;
        failure.map_or(Ok(pid), |error| {
            let _ = rustix::process::waitpid(Some(pid), WaitOptions::empty());
            Err(error)
        })
    }
}

fn pointers(texts: &[CString]) -> Vec<*const c_char> {
    texts.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect()
}

/// Runs `work` in a child that borrows this process's memory, and waits until that has called `exec` or returned.
///
/// # Safety
///
/// `work` may make system calls only: it must not allocate, lock or panic.
unsafe fn run_in_child(mut work: &mut dyn FnMut(), stack_bytes: usize) -> io::Result<Pid> {
    extern "C" fn start(work: *mut c_void) -> c_int {
        // SAFETY: it points to `work` in the frame of the parent, which is suspended meanwhile.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() };
        127
    }
    let mut stack = Box::<[u128]>::new_uninit_slice(stack_bytes / size_of::<u128>());
    let (top, flags) = (stack.as_mut_ptr_range().end, libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD);
    let pid = crate::signal::with_all_blocked(|| {
        // SAFETY: the child has a stack of its own, and this thread does not run until the child has left the shared
        // memory. No handler of ours can run in the child: signals are blocked until it has reset them all.
        crate::checked(unsafe { libc::clone(start, top.cast(), flags, (&raw mut work).cast()) })
    })?;
    Pid::from_raw(pid).ok_or_else(|| io::ErrorKind::Other.into())
}
