//! Finishes the system calls that a stop has interrupted, after their threads have been released.
//!
//! The kernel would start some timeouts over, and end a long blocking transfer early. Also, a thread that did not stop
//! in time stays traced until it does stop, and all threads do behind the [`Shield`].

mod remainder;
mod sleep;
mod transfer;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::time::Instant;

use rustix::process::Pid;
use sys::status::Status;
use sys::trace::{Stop, Tracee};

use self::sleep::{CpuClocks, Sleep};
use self::transfer::Transfer;
use crate::arch::Registers;
use crate::interrupted::is_interrupted;
use crate::interrupted::timeout::Timeout;
use crate::shield::Shield;
use crate::stopped::StoppedThread;

/// The threads that still need their tracer. Clones share them. Keep one for as long as the job runs, and call
/// [`serve`](Self::serve) at every `SIGCHLD` and at its [`deadline`](Self::deadline).
#[derive(Clone, Debug, Default)]
pub struct Waits {
    threads: Rc<RefCell<HashMap<Pid, Wait>>>,
    shield: Rc<Shield>,
}

#[derive(Debug)]
struct Wait {
    process: Pid,
    state: State,
    /// A stop that the caller's `wait` has taken.
    noted_stop: Option<Stop>,
}

#[derive(Debug)]
enum State {
    /// The thread is left alone. It is stopped again if the timeout runs out.
    Timed(Timeout),
    /// The thread has been asked to stop.
    Stopping(Option<Timeout>),
    Transferring(Box<Transfer>),
}

/// Stops threads, one after the other.
pub(crate) struct Stopper {
    waits: Waits,
    clocks: CpuClocks,
}

impl Waits {
    /// Decides whether threads stay traced, so that other users' signals do not reach them.
    pub fn shield(&self) -> &Shield {
        &self.shield
    }

    /// When a timeout next runs out.
    pub fn deadline(&self) -> Option<Instant> {
        self.threads.borrow().values().filter_map(Wait::deadline).min()
    }

    /// Takes the status of a stop that the caller got while it waited for any child.
    pub fn note_stop(&self, thread: Pid, wait_status: i32) {
        // After an error the thread has died.
        let tracee = Tracee::spawned(thread);
        let Ok(stop) = tracee.stop_of(wait_status >> 8) else { return };
        let mut threads = self.threads.borrow_mut();
        let timeout = match threads.get_mut(&thread) {
            Some(Wait { state: State::Timed(timeout), .. }) => Some(*timeout),
            Some(wait) => return wait.noted_stop = Some(stop),
            None => None,
        };
        // Only the shield has stopped it. If an untraced thread would not have been woken, the stop has to be hidden.
        let Ok(status) = Status::of(thread) else { return };
        match (stop, self.shield.sift(tracee, stop), status.process()) {
            (Stop::Spawned(_), ..) => drop(tracee.resume(0)),
            (_, Stop::Signal(signal @ 1..), _) if !status.ignores(signal) => drop(tracee.resume(signal)),
            (.., Some(process)) => {
                threads.insert(
                    thread,
                    Wait { process, state: State::Stopping(timeout), noted_stop: Some(stop) },
                );
            }
            (.., None) => {}
        }
    }

    /// Does what is due, without waiting. Not while the job is frozen.
    pub fn serve(&self) {
        let now = Instant::now();
        let is_busy = |wait: &Wait| {
            !matches!(wait.state, State::Timed(_)) || wait.deadline().is_some_and(|deadline| deadline <= now)
        };
        let busy = Vec::from_iter(self.threads.borrow_mut().extract_if(|_, wait| is_busy(wait)));
        for (thread, wait) in busy {
            // The thread has died, or a debugger has it.
            let _ = self.advance(Tracee::spawned(thread), wait);
        }
    }

    fn advance(&self, thread: Tracee, Wait { process, state, noted_stop }: Wait) -> io::Result<()> {
        let stop = || {
            let stop = noted_stop.map_or_else(|| thread.poll(), |stop| Ok(Some(stop)));
            stop.map(|stop| stop.map(|stop| self.shield.sift(thread, stop)))
        };
        let state = match state {
            State::Timed(timeout) if !timeout.may_be_awaited_by(thread.id()) => return Ok(()),
            State::Timed(timeout) => {
                if !self.shield.holds(thread.id()) {
                    Tracee::seize(thread.id())?;
                }
                thread.interrupt()?;
                State::Stopping(Some(timeout))
            }
            State::Stopping(timeout) => match stop()? {
                None => State::Stopping(timeout),
                Some(Stop::Exited) => return Ok(()),
                Some(Stop::Signal(signal)) => {
                    stop_again(thread, signal).map(|()| State::Stopping(timeout))?
                }
                Some(_) => {
                    let stopped = StoppedThread::examine(process, thread, timeout, || None);
                    let stopped = stopped.inspect_err(|_| drop(thread.detach()))?;
                    return stopped
                        .put_back()
                        .and_then(|()| self.release(process, thread, stopped.timeout()));
                }
            },
            State::Transferring(mut transfer) => match stop()?.map(|stop| transfer.advance(stop, false)) {
                Some(outcome) => match outcome? {
                    Some(signal) => return self.shield.let_go(thread, signal),
                    None => State::Transferring(transfer),
                },
                None if transfer.due().is_some_and(|due| due <= Instant::now()) => {
                    transfer.expire().map(|()| State::Transferring(transfer))?
                }
                None => State::Transferring(transfer),
            },
        };
        self.add(process, thread, state);
        Ok(())
    }

    /// Lets a stopped thread go. The thread must have the registers that it is to run with.
    pub(crate) fn release(&self, process: Pid, thread: Tracee, timeout: Option<Timeout>) -> io::Result<()> {
        let mut registers = Registers::read(thread)?;
        if let Some(mut transfer) = Transfer::cut_short(process, thread, registers, timeout)
            && transfer.proceed()?
        {
            self.add(process, thread, State::Transferring(transfer.into()));
            return Ok(());
        } else if let Some(timeout) = timeout.filter(|_| is_interrupted(&registers)) {
            self.add(process, thread, State::Timed(timeout.resume(&mut registers)));
            registers.write(thread)?;
        }
        self.shield.let_go(thread, 0)
    }

    fn add(&self, process: Pid, thread: Tracee, state: State) {
        self.threads.borrow_mut().insert(thread.id(), Wait { process, state, noted_stop: None });
    }

    pub(crate) fn stopper(&self) -> Stopper {
        self.threads.borrow_mut().retain(|thread, _| !sys::family::is_dead(*thread));
        Stopper { waits: self.clone(), clocks: CpuClocks::default() }
    }
}

impl Wait {
    fn deadline(&self) -> Option<Instant> {
        match &self.state {
            State::Timed(timeout) => timeout.due(),
            State::Transferring(transfer) => transfer.due(),
            State::Stopping(_) => None,
        }
    }
}

impl Stopper {
    /// Whether the thread is traced already.
    pub fn holds(&self, thread: Pid) -> bool {
        self.waits.threads.borrow().get(&thread).is_some_and(|wait| !matches!(wait.state, State::Timed(_)))
            || self.waits.shield.holds(thread)
    }

    /// Stops a traced thread. If that times out, the thread is let go as soon as it does stop.
    pub fn stop(&mut self, process: Pid, thread: Tracee, deadline: Instant) -> io::Result<StoppedThread> {
        let known = self.waits.threads.borrow_mut().remove(&thread.id());
        let (state, mut noted_stop) = known.map_or((None, None), |wait| (Some(wait.state), wait.noted_stop));
        let (mut transfer, mut sleep) = (None, None);
        let timeout;
        match state {
            Some(State::Stopping(known)) => timeout = known,
            Some(State::Transferring(unfinished)) => {
                timeout = unfinished.timeout();
                transfer = Some(thread.interrupt().map(|()| unfinished)?);
            }
            state => {
                timeout = if let Some(State::Timed(known)) = state { Some(known) } else { None };
                sleep = Sleep::of(thread.id());
                thread.interrupt()?;
            }
        }
        loop {
            let Some(stop) =
                noted_stop.take().map_or_else(|| thread.wait_until(Some(deadline)), |it| Ok(Some(it)))?
            else {
                self.waits.add(
                    process,
                    thread,
                    transfer.map_or(State::Stopping(timeout), State::Transferring),
                );
                return Err(io::ErrorKind::TimedOut.into());
            };
            match (self.waits.shield.sift(thread, stop), &mut transfer) {
                (Stop::Exited, _) => return Err(io::Error::from_raw_os_error(libc::ESRCH)),
                (_, Some(unfinished)) => {
                    if let Some(signal) = unfinished.advance(stop, true)? {
                        transfer = stop_again(thread, signal).map(|()| None)?;
                    }
                }
                (Stop::Signal(signal), None) => stop_again(thread, signal)?,
                _ => {
                    return StoppedThread::examine(process, thread, timeout, || {
                        sleep?.length(&mut self.clocks)
                    });
                }
            }
        }
    }
}

/// Delivers a signal and asks again for a stop, since the stop for the signal has cancelled the earlier request.
fn stop_again(thread: Tracee, signal: i32) -> io::Result<()> {
    thread.interrupt().and_then(|()| thread.resume(signal))
}
