//! Handlers that hear of a lost rank or host.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use hub::protocol::{Ending, Fate};

use crate::line::{self, Line};
use crate::{Job, Result};

/// A rank that has failed, or the ranks of a host that is lost.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loss {
    /// The ranks.
    pub ranks: Vec<u32>,
    /// Where they ran.
    pub host: String,
    /// Whether it is the host that is lost.
    pub is_host: bool,
    /// All of that in words: `rank 3 on node2 was killed by SIGSEGV`.
    pub message: String,
}

/// Names a handler, for [`Job::remove_handler`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HandlerId(pub u64);

type Handler = Arc<Mutex<dyn FnMut(&Loss) + Send>>;

#[derive(Default)]
pub(crate) struct Handlers {
    /// Each with the number of losses that it has heard of.
    added: BTreeMap<HandlerId, (Handler, usize)>,
    /// Wakes the thread that runs them.
    bell: Option<mpsc::SyncSender<()>>,
}

impl Handlers {
    pub fn rouse(&self) {
        self.bell.iter().for_each(|bell| _ = bell.try_send(()));
    }

    pub fn stop(&mut self) {
        self.bell = None;
    }
}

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
        self.0.check_process()?;
        let mut state = self.0.lock();
        if state.handlers.bell.is_none() && state.broken.is_none() {
            let (line, (bell, rings)) = (self.0.clone(), mpsc::sync_channel(1));
            line::spawn("rankrun-losses", move || rings.iter().for_each(|()| run_handlers(&line)))?;
            state.handlers.bell = Some(bell);
        }
        let id = HandlerId(state.new_id());
        state.handlers.added.insert(id, (Arc::new(Mutex::new(handler)), 0));
        state.handlers.rouse();
        Ok(id)
    }

    /// Removes a handler, and says whether it was there. A call of it that has begun runs to its end.
    pub fn remove_handler(&self, id: HandlerId) -> bool {
        let removed = self.0.lock().handlers.added.remove(&id);
        removed.is_some()
    }

    /// The losses so far, oldest first.
    pub fn losses(&self) -> Vec<Loss> {
        self.0.lock().ends.losses.iter().map(Loss::of).collect()
    }
}

fn run_handlers(line: &Line) {
    let next = || {
        let state = &mut *line.lock();
        state.handlers.added.values_mut().find_map(|(handler, heard)| {
            let loss = Loss::of(state.ends.losses.get(*heard)?);
            *heard += 1;
            Some((handler.clone(), loss))
        })
    };
    while let Some((handler, loss)) = next() {
        // A panic has been shown already, and must not silence the other handlers.
        let _ = crate::attendance::guarded(|| {
            handler.lock().unwrap_or_else(PoisonError::into_inner)(&loss);
            Ok(())
        });
    }
}

impl Loss {
    fn of(ending: &Ending) -> Self {
        Self {
            ranks: ending.ranks.iter().map(|rank| rank.0).collect(),
            host: ending.host.clone(),
            is_host: ending.fate == Fate::HostLost,
            message: ending.to_string(),
        }
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
