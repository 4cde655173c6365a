//! A program's say in snapshots: hooks, safe points and critical sections.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null;

use client::{HookError, HooksId, Sequel, Stall};

use self::rankrun_sequel::*;
use crate::arguments::{User, fill, given, offer, rankrun_bytes};
use crate::job::rankrun_job;
use crate::status::rankrun_status::RANKRUN_NOT_FOUND;
use crate::status::{Failure, c_string, call, free, rankrun_status};

/// What has become of the job after a snapshot.
#[repr(C)]
pub enum rankrun_sequel {
    /// No hooks were run at this safe point.
    RANKRUN_NO_SNAPSHOT = 0,
    /// It goes on. That is so after a snapshot that failed, too.
    RANKRUN_CONTINUED = 1,
    /// It is saved, and this process is killed once its hooks return.
    RANKRUN_STOPPING = 2,
    /// It was restored from memory images.
    RANKRUN_RESTARTED = 3,
}

/// Where a restored rank finds itself.
#[repr(C)]
pub struct rankrun_restart {
    /// The host's name.
    pub host: *const c_char,
    /// What a new rank would get here, as NAME=VALUE, and then null. The process's own variables are as they were saved.
    pub environment: *const *const c_char,
}

/// Runs before a snapshot. Like every hook it returns null, or else why it failed, in words that the library copies.
pub type rankrun_before_hook = Option<extern "C" fn(user: *mut c_void) -> *const c_char>;

/// Runs after a snapshot. `restart` is null unless `sequel` is RANKRUN_RESTARTED.
pub type rankrun_after_hook = Option<
    extern "C" fn(
        sequel: rankrun_sequel,
        restart: *const rankrun_restart,
        user: *mut c_void,
    ) -> *const c_char,
>;

/// Writes this rank's state into `directory`, which is empty.
pub type rankrun_save_hook =
    Option<extern "C" fn(directory: *const c_char, user: *mut c_void) -> *const c_char>;

/// A critical section.
pub struct rankrun_stall {
    _section: Stall,
}

/// Puts a layer on top of the chain of hooks. Before a snapshot the layers are told from the top down, and afterwards
/// from the bottom up. If `before` fails, so does the snapshot, and the job runs on. Hooks may send, receive and use
/// MPI. `before`, `after` and `id` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_job_add_hooks(
    job: Option<&rankrun_job>,
    before: rankrun_before_hook,
    after: rankrun_after_hook,
    user: *mut c_void,
    id: Option<&mut MaybeUninit<u64>>,
) -> rankrun_status {
    let user = User::new(user);
    // SAFETY: the contract, for what a hook returns.
    let before = move || unsafe { verdict(before.map_or(null(), |hook| hook(user.get()))) };
    // SAFETY: the same.
    let after = move |sequel: &Sequel| unsafe { tell(after, sequel, user) };
    call(|| {
        offer(id, given(job, "job")?.add_hooks(before, after)?.0);
        Ok(())
    })
}

/// Takes a layer out of the chain. If its `before` has run, its `after` still will.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_remove_hooks(job: Option<&rankrun_job>, id: u64) -> rankrun_status {
    let unknown = || Failure::new(RANKRUN_NOT_FOUND, format!("no hooks have the id {id}"));
    call(|| given(job, "job")?.remove_hooks(HooksId(id)).then_some(()).ok_or_else(unknown))
}

/// Says how this rank saves itself under --checkpoint-mode app. `save` runs before any layer's hook, and replaces an
/// earlier one. A job that stops does not flush stdio, so `save` is the place for that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_job_on_save(
    job: Option<&rankrun_job>,
    save: rankrun_save_hook,
    user: *mut c_void,
) -> rankrun_status {
    // SAFETY: the contract, for what a hook returns.
    call(|| Ok(given(job, "job")?.on_save(unsafe { saver(save, User::new(user)) }?)?))
}

/// The same, but all ranks write to one directory, and each finds all of it after a restart. The job may then be
/// restarted with another number of ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_job_on_save_shared(
    job: Option<&rankrun_job>,
    save: rankrun_save_hook,
    user: *mut c_void,
) -> rankrun_status {
    // SAFETY: the contract, for what a hook returns.
    call(|| Ok(given(job, "job")?.on_save_shared(unsafe { saver(save, User::new(user)) }?)?))
}

/// The directory with what this rank saved, or RANKRUN_NOT_FOUND if the job was not started from such a snapshot.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_restored_from(
    job: Option<&rankrun_job>,
    directory: Option<&mut MaybeUninit<rankrun_bytes>>,
) -> rankrun_status {
    call(|| {
        let afresh =
            || Failure::new(RANKRUN_NOT_FOUND, "the job was not started from a snapshot that it wrote");
        let path = given(job, "job")?.restored_from().ok_or_else(afresh)?;
        fill(directory, "directory", || rankrun_bytes::copy_of(path.as_os_str().as_bytes()))
    })
}

/// Lets a snapshot happen here, and runs the hooks if one does. With none wanted it costs a few nanoseconds. All ranks
/// stop at the same safe point, counted by calls. Under --checkpoint-mode app, no message of MPI's or of a context may
/// be in flight here. It does not return in a job that stops. `sequel` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_safe_point(
    job: Option<&rankrun_job>,
    sequel: Option<&mut MaybeUninit<rankrun_sequel>>,
) -> rankrun_status {
    call(|| {
        offer(sequel, given(job, "job")?.safe_point()?.as_ref().map_or(RANKRUN_NO_SNAPSHOT, kind_of));
        Ok(())
    })
}

/// Has this rank's hooks run on a thread of the library's, at any moment outside a critical section. It then needs no
/// safe points. Add the hooks first.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_run_hooks_on_thread(job: Option<&rankrun_job>) -> rankrun_status {
    call(|| Ok(given(job, "job")?.run_hooks_on_thread()?))
}

/// Begins a critical section, during which no snapshot is taken. Sections may nest and overlap.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_stall(
    job: Option<&rankrun_job>,
    stall: Option<&mut MaybeUninit<Box<rankrun_stall>>>,
) -> rankrun_status {
    call(|| fill(stall, "stall", || Ok(Box::new(rankrun_stall { _section: given(job, "job")?.stall()? }))))
}

/// Ends a critical section.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_stall_free(stall: Option<Box<rankrun_stall>>) {
    free(stall);
}

/// Turns snapshots of the whole job off, or on again. While any rank has them off, a request fails at once.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_allow_snapshots(
    job: Option<&rankrun_job>,
    are_allowed: bool,
) -> rankrun_status {
    call(|| Ok(given(job, "job")?.allow_snapshots(are_allowed)?))
}

/// Asks for a snapshot, after which the job goes on. It is taken at this rank's next safe point, unless others are
/// past that one.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_request_snapshot(job: Option<&rankrun_job>) -> rankrun_status {
    call(|| Ok(given(job, "job")?.request_snapshot()?))
}

/// # Safety
/// The hook keeps the contract.
unsafe fn saver(
    save: rankrun_save_hook,
    user: User,
) -> Result<impl FnMut(&Path) -> Result<(), HookError> + Send + 'static, Failure> {
    let save = given(save, "save")?;
    Ok(move |directory: &Path| {
        let directory = c_string(directory.as_os_str().as_bytes());
        // SAFETY: the caller's promise.
        unsafe { verdict(save(directory.as_ptr(), user.get())) }
    })
}

fn kind_of(sequel: &Sequel) -> rankrun_sequel {
    match sequel {
        Sequel::Continued => RANKRUN_CONTINUED,
        Sequel::Stopping => RANKRUN_STOPPING,
        Sequel::Restarted(_) => RANKRUN_RESTARTED,
    }
}

/// # Safety
/// The hook keeps the contract.
unsafe fn tell(hook: rankrun_after_hook, sequel: &Sequel, user: User) -> Result<(), HookError> {
    let Some(hook) = hook else { return Ok(()) };
    let Sequel::Restarted(restart) = sequel else {
        // SAFETY: the caller's promise.
        return unsafe { verdict(hook(kind_of(sequel), null(), user.get())) };
    };
    let variables =
        restart.environment.iter().map(|(name, value)| [name.as_bytes(), value.as_bytes()].join(&b'='));
    let (host, variables) = (c_string(&*restart.host), Vec::from_iter(variables.map(c_string)));
    let environment = Vec::from_iter(variables.iter().map(|variable| variable.as_ptr()).chain([null()]));
    let restart = rankrun_restart { host: host.as_ptr(), environment: environment.as_ptr() };
    // SAFETY: the caller's promise. The words may point into `restart`, which still stands.
    unsafe { verdict(hook(RANKRUN_RESTARTED, &restart, user.get())) }
}

/// # Safety
/// `words` is null, or a C string.
unsafe fn verdict(words: *const c_char) -> Result<(), HookError> {
    if words.is_null() {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    Err(unsafe { std::ffi::CStr::from_ptr(words) }.to_string_lossy().into())
}
