//! A program's part in snapshots: hooks, safe points and critical sections.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hub::protocol::Request;

use super::Job;
use crate::connection::Connection;
use crate::error::{Error, HookError, Result};
use crate::hook_runner;
use crate::sequel::Sequel;
use crate::state::{Hooks, HooksId, Layer, Saver, Settings, SharedSaver, State};

/// How long the launcher may take to act on a request for a snapshot.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(600);

/// A critical section. No snapshot is taken until it is dropped.
#[must_use = "the section ends when this is dropped"]
pub struct Stall(Arc<Connection>);

impl Job {
    /// Puts a layer on top of the chain of hooks.
    ///
    /// Before a snapshot the layers are told from the top down, and afterwards from the bottom up. A layer can so
    /// close what cannot be saved, and open it again. If `before` fails, so does the snapshot: the layers above it
    /// get their `after`, and the job runs on. Hooks may send, receive and use MPI, since all ranks run theirs together.
    ///
    /// They run in [`Self::safe_point`], unless [`Self::run_hooks_on_thread`] was called.
    ///
    /// ```
    /// # use rankrun_client::{Job, Sequel};
    /// # let job = Job::current()?;
    /// let hooks = job.add_hooks(
    ///     || Ok(println!("closing the database")),
    ///     |sequel| match sequel {
    ///         Sequel::Continued | Sequel::Restarted(_) => Ok(println!("opening it again")),
    ///         Sequel::Stopping => Ok(()),
    ///     },
    /// )?;
    /// assert!(job.remove_hooks(hooks));
    /// # Ok::<(), rankrun_client::Error>(())
    /// ```
    pub fn add_hooks(
        &self,
        before: impl FnMut() -> std::result::Result<(), HookError> + Send + 'static,
        after: impl FnMut(&Sequel) -> std::result::Result<(), HookError> + Send + 'static,
    ) -> Result<HooksId> {
        let (id, layer) = (
            HooksId(self.connection.with(State::new_id)),
            Layer { before: Box::new(before), after: Box::new(after) },
        );
        self.configure(|settings| settings.layers.insert(id, Arc::new(Mutex::new(layer))))?;
        Ok(id)
    }

    /// Takes a layer out of the chain, and says whether it was there. If its `before` has run, its `after` still will.
    pub fn remove_hooks(&self, id: HooksId) -> bool {
        let removed = self.connection.with(|state| state.hooks(|hooks| hooks.remove_layer(id)));
        removed.is_some()
    }

    /// Says how this rank saves itself under `--checkpoint-mode app`: by writing files into the empty directory that
    /// `save` is given. It runs before any layer's hook, and replaces an earlier one. In other modes it never runs.
    ///
    /// ```
    /// # use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
    /// static STEP: AtomicU64 = AtomicU64::new(0);
    /// let job = rankrun_client::Job::current()?;
    /// if let Some(directory) = job.restored_from() {
    ///     STEP.store(std::fs::read_to_string(directory.join("step"))?.parse()?, Relaxed);
    /// }
    /// job.on_save(|directory| Ok(std::fs::write(directory.join("step"), STEP.load(Relaxed).to_string())?))?;
    /// while STEP.load(Relaxed) < 100 {
    ///     STEP.fetch_add(1, Relaxed);
    ///     job.safe_point()?;
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn on_save(
        &self,
        save: impl FnMut(&Path) -> std::result::Result<(), HookError> + Send + 'static,
    ) -> Result<()> {
        self.set_saver(Arc::new(Mutex::new(save)), false)
    }

    /// Like [`Self::on_save`], but all ranks write to one directory, and each finds all of it in
    /// [`Self::restored_from`]. The job may then be restarted with another number of ranks.
    ///
    /// ```
    /// # let job = rankrun_client::Job::current()?;
    /// let name = format!("shard-{}", job.rank());
    /// job.on_save_shared(move |directory| Ok(std::fs::write(directory.join(&name), "weights")?))?;
    /// # Ok::<(), rankrun_client::Error>(())
    /// ```
    pub fn on_save_shared(
        &self,
        save: impl FnMut(&Path) -> std::result::Result<(), HookError> + Send + 'static,
    ) -> Result<()> {
        self.set_saver(Arc::new(Mutex::new(save)), true)
    }

    fn set_saver(&self, saver: SharedSaver, is_shared: bool) -> Result<()> {
        let replace = |settings: &mut Settings| {
            settings.is_shared = is_shared;
            settings.saver.replace(saver)
        };
        self.configure(replace).map(drop)
    }

    /// What this rank wrote in [`Self::on_save`], if the job was started from such a snapshot. It is a copy,
    /// which lasts until the job ends or moves. Where it has other ranks' files too, it is only for reading.
    pub fn restored_from(&self) -> Option<&Path> {
        self.connection.restored_from()
    }

    /// Lets a snapshot happen here. Says what came of it, if hooks were run. With none wanted it costs a few
    /// nanoseconds.
    ///
    /// All ranks stop at the same safe point, counted by calls, so the program has to be right even if each were a
    /// barrier. Under `--checkpoint-mode app`, no message of MPI's or of a collective may be in flight here.
    ///
    /// It fails only if a hook does after the snapshot. It does not return in a job that stops.
    #[inline]
    pub fn safe_point(&self) -> Result<Option<Sequel>> {
        self.pass(None)
    }

    /// A safe point at which `save` takes the place of [`Self::on_save`], and so may borrow the program's state.
    ///
    /// ```
    /// # let job = rankrun_client::Job::current()?;
    /// for step in 0..100 {
    ///     job.safe_point_saving(|directory| Ok(std::fs::write(directory.join("step"), step.to_string())?))?;
    /// }
    /// # Ok::<(), rankrun_client::Error>(())
    /// ```
    #[inline]
    pub fn safe_point_saving(
        &self,
        mut save: impl FnMut(&Path) -> std::result::Result<(), HookError>,
    ) -> Result<Option<Sequel>> {
        self.pass(Some(&mut save))
    }

    #[inline]
    fn pass(&self, saver: Option<&mut Saver<'_>>) -> Result<Option<Sequel>> {
        match self.safe_points.reach() {
            None => Ok(None),
            Some(number) => hook_runner::at_safe_point(&self.connection, number, saver),
        }
    }

    /// Has this rank's hooks run on a thread of the library's, at any moment outside a critical section. It then
    /// needs no safe points. Add the hooks first.
    pub fn run_hooks_on_thread(&self) -> Result<()> {
        self.configure(|settings| settings.is_on_thread = true)
    }

    /// Begins a critical section, once any snapshot that has got as far as its hooks is over. Sections may nest and
    /// overlap. A snapshot waits for their end, up to `--checkpoint-timeout`.
    ///
    /// ```
    /// # let job = rankrun_client::Job::current()?;
    /// let section = job.stall()?;
    /// // Nothing that is opened and closed here is ever in a snapshot.
    /// drop(section);
    /// # Ok::<(), rankrun_client::Error>(())
    /// ```
    pub fn stall(&self) -> Result<Stall> {
        self.connection.check_primary()?;
        hook_runner::begin_stall(&self.connection);
        Ok(Stall(self.connection.clone()))
    }

    /// Turns snapshots of the whole job off, or on again. While any rank has them off, a request fails at once.
    pub fn allow_snapshots(&self, are_allowed: bool) -> Result<()> {
        self.configure(|settings| settings.is_disabled = !are_allowed)
    }

    /// Asks for a snapshot, after which the job goes on. A rank gets control back once that has begun. If it is saved
    /// at safe points, that is at its next one, unless others are past it, and it stays there until the snapshot is durable.
    ///
    /// It fails in a job without `--checkpoint-dir`. rankrun says on stderr if the snapshot fails.
    pub fn request_snapshot(&self) -> Result<()> {
        if self.checkpoint_mode().is_none() {
            return Err(Error::Invalid(
                "checkpoints are not enabled\n  help: start the job with --checkpoint-dir DIR".into(),
            ));
        } else if self.rank() >= self.size() || !self.connection.is_primary() {
            return self
                .connection
                .check_process()
                .map(|()| self.connection.change(|state| state.request(&Request::Checkpoint)));
        }
        self.connection.check_process()?;
        let epoch = self.connection.change(|state| state.hooks(Hooks::request_snapshot));
        let has_begun =
            |state: &mut State| state.hooks(|hooks| Some(hooks.epoch()) != epoch).then_some(Ok(()));
        self.connection.wait(Some(REQUEST_TIMEOUT), || "the snapshot to begin".into(), has_begun)
    }

    /// The outcome of `change` is dropped with the state unlocked, since it may hold the program's closures.
    fn configure<T>(&self, change: impl FnOnce(&mut Settings) -> T) -> Result<T> {
        self.connection.check_primary()?;
        Ok(self.connection.change(|state| state.hooks(|hooks| hooks.configure(change))))
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        if self.0.check_process().is_ok() {
            self.0.change(|state| state.hooks(Hooks::end_stall));
        }
    }
}
