//! The threads that answer one filter's calls.
//!
//! A signal can interrupt a call until it has been received, and a call that is repeated costs time. So one
//! thread is always ready to receive, however long the others take.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use journal::Recorder;
use rustix::event::{PollFd, PollFlags, Timespec};
use sys::seccomp::{Answer, Call, Relayed, Trap};
use sys::signal::spawn_with_signals_blocked;

use crate::caller::Caller;
use crate::calls;
use crate::outcome::Outcome;
use crate::relay::Relay;
use crate::rules::CONFINING;

/// The most threads for one filter. Further calls wait their turn.
const MAX_THREADS: usize = 64;

pub struct Listener {
    trap: Arc<Trap>,
    relay: Option<Arc<Relay>>,
    recorder: Arc<Recorder>,
    /// Whether any process under the filter has made one of the [`CONFINING`] calls.
    is_confined: AtomicBool,
    threads: AtomicUsize,
    idle: AtomicUsize,
}

impl Listener {
    pub fn start((trap, relayed): (Trap, Option<Relayed>), recorder: &Arc<Recorder>) -> io::Result<()> {
        if !trap.is_supported() {
            recorder.abandon_for_good("the kernel is older than Linux 5.14".into());
        }
        trap.share_cpu();
        let trap = Arc::new(trap);
        let relay = relayed.map(|relayed| Relay::start(trap.clone(), relayed)).transpose()?;
        let (is_confined, threads, idle) = Default::default();
        Arc::new(Self { trap, relay, recorder: recorder.clone(), is_confined, threads, idle }).add_thread()
    }

    fn add_thread(self: &Arc<Self>) -> io::Result<()> {
        if self.threads.fetch_add(1, Ordering::Relaxed) >= MAX_THREADS {
            return Ok(());
        }
        let listener = self.clone();
        self.idle.fetch_add(1, Ordering::Relaxed);
        let thread = spawn_with_signals_blocked("supervisor", move || listener.run());
        thread.map(drop).inspect_err(|_| _ = self.idle.fetch_sub(1, Ordering::Relaxed))
    }

    fn run(self: Arc<Self>) {
        loop {
            let Ok(call) = self.trap.receive() else {
                let mut trap = [PollFd::new(&self.trap, PollFlags::IN)];
                let _ = rustix::event::poll(&mut trap, Some(&Timespec::default()));
                match trap[0].revents().contains(PollFlags::HUP) {
                    true => return,
                    false => continue,
                }
            };
            if self.idle.fetch_sub(1, Ordering::Relaxed) == 1 {
                // If no thread can be started, the present ones take the calls in turn.
                let _ = self.add_thread();
            }
            let outcome = self.handle(call);
            // Before the answer, since the next call may come before this thread runs again.
            self.idle.fetch_add(1, Ordering::Relaxed);
            match (outcome, &self.relay) {
                (Outcome::Answer(answer), _) => self.trap.answer(&call, answer),
                (Outcome::Relay, Some(relay)) => relay.pass_on(call),
                (Outcome::Relay, None) => self.trap.answer(&call, Answer::Proceed),
            }
        }
    }

    fn handle(&self, call: Call) -> Outcome {
        if CONFINING.contains(&call.number) {
            self.is_confined.store(true, Ordering::Relaxed);
        } else if let Some(thread) = call.thread {
            let is_confined = self.is_confined.load(Ordering::Relaxed);
            return calls::handle(&Caller::new(
                &self.trap,
                &self.recorder,
                self.relay.as_deref(),
                call,
                thread,
                is_confined,
            ));
        }
        Outcome::Answer(Answer::Proceed)
    }
}
