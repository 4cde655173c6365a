//! Handlers that hear of a lost rank or host.

use std::sync::{Arc, Mutex, PoisonError, mpsc};

use super::Job;
use crate::connection::Connection;
use crate::error::Result;
use crate::loss::{HandlerId, Loss};
use crate::state::State;
use crate::threads;

impl Job {
    /// Has `handler` called once for each loss, those before this call too. Handlers run one at a time, on a thread
    /// of the library's, and may use the job.
    ///
    /// Only a job that was started with `--keep-going` outlives a loss. In any other, SIGTERM follows at once.
    ///
    /// ```
    /// # let job = rankrun_client::Job::current()?;
    /// let handler = job.on_loss(|loss| eprintln!("{loss}"))?;
    /// assert!(job.remove_handler(handler));
    /// # Ok::<(), rankrun_client::Error>(())
    /// ```
    pub fn on_loss(&self, handler: impl FnMut(&Loss) + Send + 'static) -> Result<HandlerId> {
        self.connection.check_process()?;
        let id = self.connection.with(|state| {
            if !state.handlers().has_thread() && state.broken().is_none() {
                let (connection, (waker, wakes)) = (self.connection.clone(), mpsc::sync_channel(1));
                threads::spawn_service("rankrun-losses", move || {
                    wakes.iter().for_each(|()| run_handlers(&connection))
                })?;
                state.handlers().set_thread(waker);
            }
            Result::Ok(HandlerId(state.new_id()))
        })?;
        self.connection.with(|state| state.handlers().add(id, Arc::new(Mutex::new(handler))));
        Ok(id)
    }

    /// Removes a handler, and says whether it was there. A call of it that has begun runs to its end.
    pub fn remove_handler(&self, id: HandlerId) -> bool {
        let removed = self.connection.with(|state| state.handlers().remove(id));
        removed.is_some()
    }

    /// The losses so far, oldest first.
    pub fn losses(&self) -> Vec<Loss> {
        self.connection.with(|state| state.peers().losses().iter().map(Loss::of).collect())
    }
}

fn run_handlers(connection: &Connection) {
    while let Some((handler, loss)) = connection.with(State::next_handler_call) {
        // A panic has been shown already, and must not silence the other handlers.
        let _ = threads::catch(|| {
            handler.lock().unwrap_or_else(PoisonError::into_inner)(&loss);
            Ok(())
        });
    }
}
