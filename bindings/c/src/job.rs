//! The job: finding it, its facts, and its ranks' values.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ops::Deref;

use client::{CheckpointMode, Job};

use self::rankrun_checkpoint_mode::*;
use crate::arguments::{User, fill, given, offer, period, rankrun_bytes, rankrun_interrupt, slice, text};
use crate::status::{Failure, call, free, rankrun_status};
use crate::stores::no_value;

/// A process's part in a job, as one of its ranks or as a tool.
pub struct rankrun_job(Attachment);

enum Attachment {
    Rank(&'static Job),
    Tool(Job),
}

impl Deref for rankrun_job {
    type Target = Job;

    #[inline]
    fn deref(&self) -> &Job {
        match &self.0 {
            Attachment::Rank(job) => job,
            Attachment::Tool(job) => job,
        }
    }
}

/// What a job's snapshots hold.
#[repr(C)]
pub enum rankrun_checkpoint_mode {
    /// The job has no --checkpoint-dir.
    RANKRUN_CHECKPOINT_NONE = 0,
    /// Memory images, taken from outside.
    RANKRUN_CHECKPOINT_IMAGE = 1,
    /// What the ranks write; see rankrun_job_on_save().
    RANKRUN_CHECKPOINT_APP = 2,
}

/// What is known of a job now.
#[repr(C)]
pub struct rankrun_facts {
    /// How many hosts it runs on.
    pub hosts: u32,
    /// How often it has been restarted, resumed, moved or recovered.
    pub restarts: u32,
    /// How it is saved.
    pub checkpoint_mode: rankrun_checkpoint_mode,
    /// Whether rankrun started it, so that it is not this program by itself.
    pub is_launched: bool,
}

/// The job that this process is a rank of. Outside rankrun, that is a job of one rank. All handles that this gives
/// stand for the same job, which goes on when they are freed.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_current(job: Option<&mut MaybeUninit<Box<rankrun_job>>>) -> rankrun_status {
    call(|| fill(job, "job", || Ok(Box::new(rankrun_job(Attachment::Rank(Job::current()?))))))
}

/// Attaches to a running job as a tool, by the URI of one of its ranks, and gives that `rank` unless it is null.
/// The tool runs as the job's user, on one of its hosts or its launcher's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_job_attach(
    uri: *const c_char,
    rank: Option<&mut MaybeUninit<u32>>,
    job: Option<&mut MaybeUninit<Box<rankrun_job>>>,
) -> rankrun_status {
    call(|| {
        fill(job, "job", || {
            // SAFETY: the contract.
            let (job, named) = Job::attach(unsafe { text(uri, "uri") }?)?;
            offer(rank, named);
            Ok(Box::new(rankrun_job(Attachment::Tool(job))))
        })
    })
}

/// Frees a handle. A tool leaves its job.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_free(job: Option<Box<rankrun_job>>) {
    free(job);
}

/// This process's rank, from 0. A tool has a number of 2^31 or more.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_rank(job: Option<&rankrun_job>) -> u32 {
    job.map_or(0, |job| job.rank())
}

/// How many ranks the job has.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_size(job: Option<&rankrun_job>) -> u32 {
    job.map_or(0, |job| job.size())
}

/// What else is known of the job.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_facts(
    job: Option<&rankrun_job>,
    facts: Option<&mut MaybeUninit<rankrun_facts>>,
) -> rankrun_status {
    call(|| {
        let job = given(job, "job")?;
        let checkpoint_mode = match job.checkpoint_mode() {
            None => RANKRUN_CHECKPOINT_NONE,
            Some(CheckpointMode::Image) => RANKRUN_CHECKPOINT_IMAGE,
            Some(CheckpointMode::App) => RANKRUN_CHECKPOINT_APP,
        };
        let (hosts, restarts) = (job.hosts().len() as u32, job.restarts());
        fill(facts, "facts", || {
            Ok(rankrun_facts { hosts, restarts, checkpoint_mode, is_launched: job.is_launched() })
        })
    })
}

/// The job's id, as `rankrun ps` shows it.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_id(
    job: Option<&rankrun_job>,
    id: Option<&mut MaybeUninit<rankrun_bytes>>,
) -> rankrun_status {
    call(|| fill(id, "id", || rankrun_bytes::copy_of(given(job, "job")?.id())))
}

/// The name of one of the job's hosts, which count from 0.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_host(
    job: Option<&rankrun_job>,
    index: u32,
    name: Option<&mut MaybeUninit<rankrun_bytes>>,
) -> rankrun_status {
    call(|| {
        let hosts = given(job, "job")?.hosts();
        let beyond = || Failure::invalid(format!("there is no host {index} among {}", hosts.len()));
        fill(name, "name", || rankrun_bytes::copy_of(hosts.get(index as usize).ok_or_else(beyond)?))
    })
}

/// The name of the host that `rank` runs on now.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_host_of(
    job: Option<&rankrun_job>,
    rank: u32,
    name: Option<&mut MaybeUninit<rankrun_bytes>>,
) -> rankrun_status {
    call(|| fill(name, "name", || rankrun_bytes::copy_of(given(job, "job")?.host_of(rank)?)))
}

/// The contact URI of `rank`, for rankrun_job_attach(). It holds no secret.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_uri(
    job: Option<&rankrun_job>,
    rank: u32,
    uri: Option<&mut MaybeUninit<rankrun_bytes>>,
) -> rankrun_status {
    call(|| fill(uri, "uri", || rankrun_bytes::copy_of(given(job, "job")?.uri(rank)?)))
}

/// Lets `interrupt` end the job's waits with RANKRUN_INTERRUPTED. It replaces an earlier one; null removes that.
#[unsafe(no_mangle)]
pub extern "C" fn rankrun_job_set_interrupt(
    job: Option<&rankrun_job>,
    interrupt: rankrun_interrupt,
    user: *mut c_void,
) -> rankrun_status {
    let user = User::new(user);
    call(|| {
        given(job, "job")?.set_interrupt(move || interrupt.is_some_and(|ask| ask(user.get())));
        Ok(())
    })
}

/// Gives a key of this rank's a value. It stays until the job ends, also once this rank has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_job_put(
    job: Option<&rankrun_job>,
    key: *const c_char,
    value: *const c_void,
    length: usize,
) -> rankrun_status {
    call(|| {
        // SAFETY: the contract.
        let (key, value) = unsafe { (text(key, "key")?, slice(value.cast(), length, "value")?) };
        Ok(given(job, "job")?.put(key, value)?)
    })
}

/// Waits until the `count` ranks in `ranks`, or with null all ranks, have called this with the same ones. With
/// `collect`, their values are brought to every member's host at once; without, each get fetches its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_job_fence(
    job: Option<&rankrun_job>,
    ranks: *const u32,
    count: usize,
    collect: bool,
    timeout: f64,
) -> rankrun_status {
    call(|| {
        // SAFETY: the contract.
        let ranks = (!ranks.is_null()).then(|| unsafe { slice(ranks, count, "ranks") }).transpose()?;
        Ok(given(job, "job")?.fence(ranks, collect, period(timeout)?)?)
    })
}

/// The value of a key of `rank`, as soon as it has one. It is no older than the last fence with that rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_job_get(
    job: Option<&rankrun_job>,
    rank: u32,
    key: *const c_char,
    timeout: f64,
    value: Option<&mut MaybeUninit<rankrun_bytes>>,
) -> rankrun_status {
    call(|| {
        // SAFETY: the contract.
        let (job, key) = (given(job, "job")?, unsafe { text(key, "key") }?);
        fill(value, "value", || rankrun_bytes::copy_of(job.get(rank, key, period(timeout)?)?))
    })
}

/// The same, or RANKRUN_NOT_FOUND if it has no value yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankrun_job_try_get(
    job: Option<&rankrun_job>,
    rank: u32,
    key: *const c_char,
    value: Option<&mut MaybeUninit<rankrun_bytes>>,
) -> rankrun_status {
    call(|| {
        // SAFETY: the contract.
        let (job, key) = (given(job, "job")?, unsafe { text(key, "key") }?);
        fill(value, "value", || rankrun_bytes::copy_of(job.try_get(rank, key)?.ok_or_else(|| no_value(key))?))
    })
}
