//! Does the I/O that the coordinator waits for.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::rc::Rc;
use std::time::Instant;

use bytes::Bytes;
use coordinator::task::*;
use coordinator::{Input, READER_TIMEOUT};
use proto::{Bootstrap, Error, RequestId, Spec};
use wire::{DaemonId, Identity, JobKey};

use super::{Daemons, Driver};
use crate::console::{Console, Rollback, Streams};
use crate::root::Root;
use crate::saved::Marks;
use crate::stdin::{self, Stdin};
use crate::store_tasks::Store;

pub(super) enum Task {
    Local(LocalTask),
    Store(StoreTask),
}

/// Where stdin and the output stood, between the tasks that note it and those that use it.
pub(super) struct Marking {
    /// Stdin at the launcher's start.
    start: stdin::Mark,
    /// For the next snapshot.
    marks: Marks,
    /// Makes durable the output that those marks count as written.
    sync: Option<Box<dyn FnOnce() + Send>>,
    /// Whether ranks have printed anything since the last mark or rewind.
    has_output: bool,
}

impl Marking {
    pub fn new(stdin: &Stdin) -> Self {
        Self { start: stdin.mark(), marks: Marks::default(), sync: None, has_output: false }
    }

    pub fn note_output(&mut self) {
        self.has_output = true;
    }
}

/// The result of a task that nobody waits for any more.
fn given_up() -> Error {
    Error::launcher("the job is ending")
}

impl Driver {
    /// Returns whether there was a task to do.
    pub(super) async fn do_next_task(&mut self) -> bool {
        let Some((id, Some(task))) = self.tasks.front_mut().map(|(id, task)| (*id, task.take())) else {
            return false;
        };
        let input = match task {
            Task::Local(task) => Input::Done(id, self.do_local(id, task).await),
            Task::Store(task) => Input::Stored(id, self.do_in_store(id, task).await),
        };
        if self.is_wanted(id) {
            self.tasks.pop_front();
            self.tell(input);
        }
        true
    }

    async fn do_in_store(&mut self, id: RequestId, task: StoreTask) -> Result<StoreReply, Error> {
        if let StoreTask::Finish(_) = task {
            // A job whose output is lost has not finished: `--resume` has to run it again.
            self.frontend.console().release();
            self.await_reader(id, Console::is_busy).await?;
            if self.has_lost_output {
                return Ok(StoreReply::Finish(()));
            }
        }
        let marking = &mut self.marking;
        let commit = matches!(task, StoreTask::Commit(_))
            .then(|| (std::mem::take(&mut marking.marks), marking.sync.take()));
        self.with_store(id, |store| {
            if let Some((marks, sync)) = commit {
                sync.into_iter().for_each(|sync| sync());
                store.set_marks(marks);
            }
            store.perform(task)
        })
        .await
    }

    async fn do_local(&mut self, id: RequestId, task: LocalTask) -> Result<LocalReply, Error> {
        use {LocalReply as Reply, LocalTask as Task};
        Ok(match task {
            Task::Locate(Locate { mut spec }) => {
                Reply::Locate(crate::locate::locate(&mut spec).map(|()| spec)?)
            }
            Task::Regroup(regroup) => {
                let keeps_size = match regroup.snapshot {
                    Some(seq) => !self.with_store(id, move |store| store.is_resizable(seq)).await?,
                    None => regroup.spec.takes_images(),
                };
                Reply::Regroup(self.followers.as_mut().ok_or_else(given_up)?.regroup(regroup, keeps_size)?)
            }
            Task::StartDaemons(start) => Reply::StartDaemons(self.start_daemons(start)?),
            Task::StopDaemons(StopDaemons { timeout }) => {
                if let Some(daemons) = self.daemons.take() {
                    let _gate = pool::Gate::close();
                    daemons.root.dismiss(timeout).await;
                }
                Reply::StopDaemons(())
            }
            Task::ReadProgram(read) => {
                let spec = Spec::clone(&*self.spec()?);
                Reply::ReadProgram(self.offload(id, move || read_program(&spec, read)).await?)
            }
            Task::ReadHostfile(ReadHostfile { path }) => {
                Reply::ReadHostfile(self.offload(id, move || crate::batch::read_hostfile(&path)).await?)
            }
            Task::MarkInput(_) => {
                self.turn_while(id, None, |driver| driver.stdin.is_reading()).await?;
                self.marking.marks.input = self.stdin.mark();
                Reply::MarkInput(())
            }
            Task::MarkOutput(MarkOutput { is_stopping }) => {
                Reply::MarkOutput(self.mark_output(id, is_stopping).await?)
            }
            Task::RewindInput(rewind) => Reply::RewindInput(self.rewind_input(id, rewind).await?),
            Task::RewindOutput(RewindOutput { snapshot }) => {
                Reply::RewindOutput(self.rewind_output(id, snapshot).await?)
            }
        })
    }

    fn start_daemons(&mut self, StartDaemons { spec, epoch }: StartDaemons) -> Result<[u8; 32], Error> {
        let (identity, secret) =
            (Identity { daemon: DaemonId::ROOT, epoch, key: JobKey(crate::random()?) }, crate::random()?);
        self.gate = pool::Gate::close();
        let root =
            Root::start(&Bootstrap { identity: identity.clone(), parent: None, spec: Spec::clone(&spec) })?;
        self.frontend.console().begin(&spec);
        self.daemons = Some(Daemons { root, identity, spec });
        Ok(secret)
    }

    async fn mark_output(&mut self, id: RequestId, is_stopping: bool) -> Result<bool, Error> {
        let spec = self.spec()?;
        // What a reader has yet to take of a job that stops is left to the next launcher.
        if is_stopping {
            // Only an image holds the lines that wait for another to end.
            if spec.saves_itself() {
                self.frontend.console().release();
            }
            self.await_reader(id, Console::is_busy).await?;
            self.frontend.console().hold_back();
            self.await_reader(id, Console::is_writing).await?;
        }
        let (console, marks) = (self.frontend.console(), &mut self.marking.marks);
        marks.unwritten = if is_stopping { console.unwritten() } else { Vec::new() };
        marks.streams = console.streams(&spec);
        self.marking.sync = Some(Box::new(console.sync(&spec, marks.streams.as_ref())));
        Ok(std::mem::take(&mut self.marking.has_output))
    }

    async fn await_reader(
        &mut self,
        id: RequestId,
        is_behind: fn(&mut Console) -> bool,
    ) -> Result<(), Error> {
        self.turn_while(id, Some(Instant::now() + READER_TIMEOUT), |driver| {
            is_behind(driver.frontend.console())
        })
        .await
    }

    async fn rewind_input(
        &mut self,
        id: RequestId,
        RewindInput { snapshot, has_passed }: RewindInput,
    ) -> Result<(), Error> {
        let mark = match snapshot {
            Some(seq) => self.marks_of(id, seq).await?.input,
            None => self.marking.start.clone(),
        };
        let warning = self.stdin.rewind(&mark, has_passed).await?;
        warning.into_iter().for_each(|warning| self.frontend.console().say(warning));
        Ok(())
    }

    async fn rewind_output(
        &mut self,
        id: RequestId,
        snapshot: Option<(u64, SavedOutput)>,
    ) -> Result<(), Error> {
        let Marks { unwritten, streams, .. } = match snapshot {
            Some((seq, SavedOutput::Unshown)) => self.marks_of(id, seq).await?,
            Some((seq, SavedOutput::Shown)) => {
                Marks { unwritten: Vec::new(), ..self.marks_of(id, seq).await? }
            }
            Some((_, SavedOutput::InFlight)) => Marks::default(),
            None => Marks { streams: Some(Streams::default()), ..Marks::default() },
        };
        let (spec, leave) = (self.spec()?, &self.plan.policy.no_rollback);
        if let Some(mut rollback) = self.frontend.console().rollback(&spec, streams.as_ref(), leave) {
            // Messages come between the two, so that none splits a line that the snapshot left unfinished.
            for work in [Rollback::cut, Rollback::refill] {
                self.turn_while(id, None, |driver| driver.frontend.console().is_busy_with_files()).await?;
                self.frontend.console().hold_back();
                let outcome = self.offload(id, move || Ok((work(&mut rollback), rollback).1)).await;
                let console = self.frontend.console();
                console.carry_on();
                rollback = outcome?;
                rollback.take_messages().into_iter().for_each(|message| console.say(message));
            }
            self.frontend.console().go_on(&spec, streams.as_ref(), rollback);
        }
        self.frontend.console().replay(&spec, &unwritten);
        self.marking.has_output = false;
        Ok(())
    }

    async fn marks_of(&mut self, id: RequestId, seq: u64) -> Result<Marks, Error> {
        self.with_store(id, move |store| Ok(store.record(seq)?.marks().clone())).await
    }

    fn spec(&self) -> Result<Rc<Spec>, Error> {
        self.daemons.as_ref().map(|daemons| daemons.spec.clone()).ok_or_else(given_up)
    }

    fn is_wanted(&self, id: RequestId) -> bool {
        self.tasks.front().is_some_and(|(first, _)| *first == id)
    }

    /// Keeps the job served while `is_waiting` says so, up to `deadline`.
    async fn turn_while(
        &mut self,
        id: RequestId,
        deadline: Option<Instant>,
        is_waiting: impl Fn(&mut Self) -> bool,
    ) -> Result<(), Error> {
        while self.is_wanted(id)
            && is_waiting(self)
            && deadline.is_none_or(|deadline| Instant::now() < deadline)
        {
            self.turn(deadline).await;
        }
        if self.is_wanted(id) { Ok(()) } else { Err(given_up()) }
    }

    async fn with_store<T: Send + 'static>(
        &mut self,
        id: RequestId,
        work: impl FnOnce(&mut Store) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let store =
            self.store.clone().ok_or_else(|| Error::launcher("the job has no checkpoint directory"))?;
        self.offload(id, move || work(&mut store.lock())).await
    }

    /// Does `work` on another thread. Between attempts, signals and commands stay in their queues meanwhile.
    async fn offload<T: Send + 'static>(
        &mut self,
        id: RequestId,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let mut thread = tokio::task::spawn_blocking(work);
        while self.is_wanted(id) {
            if self.is_suspending {
                self.turn(None).await;
                continue;
            }
            tokio::select! {
                biased;
                result = &mut thread => return result.map_err(Error::launcher)?,
                () = self.turn(None), if self.daemons.is_some() => {}
            }
        }
        Err(given_up())
    }
}

fn read_program(
    spec: &Spec,
    ReadProgram { index, offset, length }: ReadProgram,
) -> Result<(Bytes, u64), Error> {
    let program = &spec.job.programs[index];
    let path = environment::locate(program, &environment::inherited(spec, program), false);
    let path = path.map_err(|error| error.on(&spec.attempt.head))?;
    let read = || {
        let (mut file, mut piece) = (File::open(&path)?, Vec::new());
        file.seek(SeekFrom::Start(offset))?;
        (&file).take(length).read_to_end(&mut piece)?;
        std::io::Result::Ok((piece.into(), file.metadata()?.len()))
    };
    read().map_err(Error::cannot(format!("read {}", path.display())))
}
