//! Gives a caller a descriptor whose writes are trapped, by opening or duplicating the file in its stead.

use std::cell::OnceCell;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::LazyLock;

use journal::Open;
use parking_lot::Mutex;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{getpid, umask};
use sys::descriptor::{Descriptor, take_descriptor};
use sys::seccomp::Answer;
use sys::stat::Stat;
use sys::status::Status;

use crate::caller::Caller;
use crate::outcome::Outcome;
use crate::rules::WATCHED;

/// Held while this process has a caller's umask.
static UMASK: Mutex<()> = Mutex::new(());
/// Held from when a number is found free until it is taken.
static NUMBERS: Mutex<()> = Mutex::new(());

/// `is_plain` is false if the call asks for more than `flags` say.
pub fn open(
    caller: &Caller,
    directory: u64,
    path: u64,
    flags: u64,
    mode: u64,
    is_plain: bool,
) -> Option<Outcome> {
    let (path, flags) = (caller.path(path)?, OFlags::from_bits_retain(flags as u32));
    if flags.intersects(OFlags::PATH | OFlags::DIRECTORY)
        || path.as_os_str().as_encoded_bytes().ends_with(b"/")
    {
        return None;
    }
    let (path, found) = if flags.contains(OFlags::NOFOLLOW) || flags.contains(OFlags::CREATE | OFlags::EXCL) {
        caller.locate(directory, &path).and_then(|path| Some((path.clone(), Stat::of_name(&path).ok()?)))?
    } else {
        caller.follow(directory, &path)?
    };
    if !flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC) {
        return caller.recorder().record(|changes| changes.create(&path)).and(None);
    }
    let mask = OnceCell::new();
    let can_watch = || mask.get_or_init(|| umask_if_alike(caller).filter(|_| is_plain)).is_some();
    let open = caller.recorder().record(|changes| changes.open(&path, found, flags, can_watch))?;
    let mask = mask.into_inner().flatten().filter(|_| open == Open::Watched && caller.is_waiting())?;
    let file = match open_with(&path, flags, mode, mask) {
        Ok(file) => file,
        Err(error) => return Some(Outcome::Answer(Answer::Fail(error))),
    };
    let outcome = hand_over(caller, &file, 0, flags.contains(OFlags::CLOEXEC));
    if outcome.is_err() && flags.contains(OFlags::CREATE | OFlags::EXCL) {
        // The call may come again, and must not then find the file there.
        let _ = rustix::fs::unlink(&path);
    }
    Some(Outcome::Answer(outcome.unwrap_or_else(Answer::Fail)))
}

/// For a call that asks for any number from `least` on.
pub fn duplicate(caller: &Caller, original: Descriptor, least: u64, close_on_exec: bool) -> Option<Outcome> {
    let is_file = Stat::cached(&original.link()).ok()?.kind == FileType::RegularFile;
    if !is_file || !original.describe().ok()?.is_writable() {
        return None;
    }
    let take = || take_descriptor(Status::of(caller.thread()).ok()?.process()?, original.number as i32).ok();
    let given = take().filter(|_| caller.is_waiting());
    if let Some(Ok(answer)) = given.map(|file| hand_over(caller, &file, least as u32, close_on_exec)) {
        return Some(Outcome::Answer(answer));
    }
    caller.recorder().record(|changes| changes.hold(original, None, |offset, _| offset)).and(None)
}

/// The caller's umask, if this process may do just what the caller may.
fn umask_if_alike(caller: &Caller) -> Option<u32> {
    static OWN: LazyLock<Option<Status>> = LazyLock::new(|| Status::of(getpid()).ok());
    let (own, its) = (OWN.as_ref()?, Status::of(caller.thread()).ok()?);
    let is_alike = ["Uid", "Gid", "Groups", "CapEff"].iter().all(|key| own.words(key).eq(its.words(key)));
    its.umask().filter(|_| is_alike && !caller.is_confined())
}

fn open_with(path: &Path, flags: OFlags, mode: u64, mask: u32) -> Result<OwnedFd, Errno> {
    let open = || rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::from_raw_mode(mode as u32));
    if !flags.contains(OFlags::CREATE) {
        return open();
    }
    let _turn = UMASK.lock();
    let (own, file) = (umask(Mode::from_raw_mode(mask)), open());
    umask(own);
    file
}

/// Gives the caller a watched number if one can be had, and else the lowest, unless `least` forbids that. `file` must
/// be closed before the answer is sent, or a lock on it could outlive the caller's own `close`.
fn hand_over(caller: &Caller, file: &OwnedFd, least: u32, close_on_exec: bool) -> Result<Answer, Errno> {
    let give = |number| caller.give(file.as_fd(), number, close_on_exec).map(|it| Answer::Value(it.into()));
    let is_free = |number: &u32| !caller.descriptor((*number).into()).is_open();
    // A program that has closed a standard stream counts on getting its number.
    if !(least..3).any(|number| is_free(&number)) {
        let _turn = NUMBERS.lock();
        let number = (WATCHED.start.max(least)..WATCHED.end).find(is_free);
        if let Some(given @ Ok(_)) = number.map(|number| give(Some(number))) {
            return given;
        }
    }
    if least > 0 {
        return Err(Errno::MFILE);
    }
    let ours = Descriptor { thread: getpid(), number: file.as_raw_fd() as u32 };
    caller.recorder().record(|changes| changes.hold(ours, None, |offset, _| offset));
    give(None)
}
