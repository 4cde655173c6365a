//! A job's whole life under one launcher: attempt after attempt, for as long as it is moved or recovered.

use std::path::Path;
use std::time::Duration;

use plan::{Host, HostId};
use proto::control::Response;
use proto::text::typed;
use proto::{Error, Event, Kind, Spec, Starter};
use wire::Epoch;

use crate::attempt::Attempt;
use crate::control::{AfterCheckpoint, Control, Shutdown};
use crate::hang_guard::HangGuard;
use crate::interface::{Output, StreamOrder};
use crate::machines;
use crate::phases::restore::Restore;
use crate::phases::{self, End, FailedAttempt};
use crate::port::Port;
use crate::regroup::regroup;
use crate::task::{FindNewest, Finish, GoOnFrom, Locate, RestorePoint, RewindInput, SavedOutput, Summarize};

/// The least time that hosts get to come up in a recovery.
const MIN_START_TIMEOUT: Duration = Duration::from_secs(10);

/// Where a launcher takes a job up.
#[derive(Debug, Default)]
pub struct Entry {
    /// `None` for the job's start.
    pub point: Option<Box<RestorePoint>>,
    /// Whether the user named the snapshot, so that no other will do.
    pub is_pinned: bool,
    /// Whether the user wants it even if the job's files cannot be taken back to it exactly.
    pub is_forced: bool,
}

struct Recovery<'a> {
    control: &'a mut Control,
    port: Port,
    guard: HangGuard,
    /// The job as the next attempt runs it.
    spec: Spec,
    /// Where the next attempt begins. What the user said of it holds until ranks have run.
    entry: Entry,
    /// Whether ranks have run under this launcher.
    has_run: bool,
    /// Whether the next attempt follows a failure of ranks that ran.
    is_recovering: bool,
    /// The job on its old machines, while a move is under way.
    before_move: Option<Spec>,
    /// What was wrong with the newest of the snapshots that have been passed over since the ranks last ran.
    first_damage: Option<Error>,
    /// The snapshot from which the last attempt could not rebuild the ranks, with every host there.
    unrestored: Option<u64>,
}

/// Sees the job to its end.
pub(crate) async fn run(control: &mut Control, entry: Entry) -> Result<(), Error> {
    let (port, mut spec) = (control.port().clone(), control.plan().spec.clone());
    spec.attempt.generation = entry.point.as_ref().map_or(0, |point| point.spec.attempt.generation + 1);
    // A snapshot's spec has the count of the launcher that took it.
    spec.attempt.restarts = 0;
    let oldest = if entry.point.is_some() { port.perform(Summarize).await?.oldest } else { 0 };
    let (has_run, is_recovering, before_move, first_damage, unrestored) = Default::default();
    let guard = HangGuard::new(oldest);
    let mut recovery = Recovery {
        control,
        port,
        guard,
        spec,
        entry,
        has_run,
        is_recovering,
        before_move,
        first_damage,
        unrestored,
    };
    for epoch in (0..).map(Epoch) {
        match recovery.attempt(epoch).await? {
            End::Finished => break,
            End::Saved(point, AfterCheckpoint::Move(machines)) if recovery.control.may_go_on() => {
                if let Err(error) = recovery.begin_move(point, machines).await {
                    recovery.abandon_move(error)?;
                }
            }
            End::Saved(point, AfterCheckpoint::Resize) if recovery.control.may_go_on() => {
                recovery.entry.point = Some(point);
                recovery.resize(Error::launcher("a host has left the job")).await?;
            }
            End::Failed(failed) if recovery.control.take_resize() => recovery.resize(failed.error).await?,
            End::Saved(point, _) => return Err(recovery.stop_after_save(point.seq)),
            End::Damaged(damage) if !recovery.control.may_go_on() => return Err(damage),
            End::Damaged(damage) => recovery.fall_back(damage).await?,
            End::Failed(failed) => recovery.recover(failed).await?,
        }
    }
    if recovery.spec.is_savable()
        && let Err(error) = recovery.port.perform(Finish).await
    {
        recovery.port.emit(Event::Warning(error.during("the job has finished, but --resume will not know")));
    }
    Ok(())
}

/// The newest good snapshot below `before`. The user hears of the damaged ones above it.
pub(crate) async fn find_newest(
    port: &Port,
    before: Option<u64>,
) -> Result<Option<Box<RestorePoint>>, Error> {
    let newest = port.perform(FindNewest { before }).await?;
    newest.damaged.into_iter().for_each(|(seq, damage)| port.emit(Event::SnapshotPassedOver { seq, damage }));
    Ok(newest.point)
}

impl Recovery<'_> {
    async fn attempt(&mut self, epoch: Epoch) -> Result<End, Error> {
        let point = self.entry.point.as_deref();
        // A program that is started afresh reads its stdin afresh.
        let images = point.filter(|_| self.spec.takes_images()).map(|point| point.seq);
        self.port.perform(RewindInput { snapshot: images, has_passed: self.has_run }).await?;
        let mut spec = self.spec.clone();
        spec.attempt.is_restored = images.is_some();
        if self.is_recovering {
            spec.settings.start_timeout.get_or_insert(spec.settings.host_timeout.max(MIN_START_TIMEOUT));
        }

        let restore = Restore::new(point, self.entry.is_forced, self.is_recovering);
        let end =
            phases::run(Attempt::begin(self.control, spec, epoch).await?, restore, &mut self.guard).await;
        if matches!(end, End::Saved(..) | End::Failed(FailedAttempt { age: Some(_), .. })) {
            self.spec.attempt.generation += 1;
            (self.has_run, self.entry.is_pinned, self.entry.is_forced) = (true, false, false);
            (self.before_move, self.first_damage) = (None, None);
        }
        Ok(end)
    }

    fn directory(&self) -> &Path {
        self.spec.attempt.checkpoints.as_deref().unwrap_or(Path::new(""))
    }

    /// Has the driver work out how to reach the machines that `spec` now has.
    async fn locate(&mut self) -> Result<(), Error> {
        self.spec = *self.port.perform(Locate { spec: self.spec.clone().into() }).await?;
        Ok(())
    }

    async fn begin_move(&mut self, point: Box<RestorePoint>, machines: Vec<Host>) -> Result<(), Error> {
        self.control.spares_mut().retain(|spare| !machines::is_among(&machines, spare));
        self.port.emit(Event::Moving { snapshot: point.seq, machines: machines::list(&machines) });
        (self.before_move, self.is_recovering, self.entry.point) =
            (Some(self.spec.clone()), false, Some(point));
        machines::move_to(&mut self.spec, machines)?;
        self.locate().await
    }

    /// Goes on with the hosts that have joined, at no cost of a restart. `why` is what has ended the last attempt.
    async fn resize(&mut self, why: Error) -> Result<(), Error> {
        if !self.control.may_go_on() {
            return Err(self.control.interruption().cloned().unwrap_or(why));
        }
        self.is_recovering = false;
        self.regroup(&[], &why).await?.into_iter().for_each(|resized| self.port.emit(resized));
        Ok(())
    }

    /// Puts a job whose hosts join it on those that it has without the `unfit`. Returns the event, if they are more or fewer.
    async fn regroup(&mut self, unfit: &[Host], why: &Error) -> Result<Option<Event>, Error> {
        let (old, present) = (self.spec.job.placement.clone(), self.spec.machines());
        let lost = (0..).map(HostId).zip(&present).filter(|(_, machine)| machines::is_among(unfit, machine));
        let lost = lost.map(|(host, _)| self.spec.daemon_on(host)).collect();
        self.spec =
            regroup(self.control, &self.spec, lost, self.entry.point.as_ref().map(|point| point.seq), why)
                .await?;
        let (new, hosts) = (&self.spec.job.placement, machines::list(&self.spec.machines()));
        let is_resized = (new.size(), new.hosts().len()) != (old.size(), old.hosts().len());
        Ok(is_resized.then(|| Event::Resized { ranks: new.size(), had: old.size(), hosts }))
    }

    /// Puts the job back on the machines that it was to leave. Returns `error` if no move is under way.
    fn abandon_move(&mut self, error: Error) -> Result<(), Error> {
        let Some(spec) = self.before_move.take() else { return Err(error) };
        self.port.emit(Event::MoveFailed(error.clone()));
        let response = Response::Failed(error.during("the move failed, and the job goes on where it was"));
        self.control.queue_mut().finish(&response, self.port.now());
        self.spec = spec;
        Ok(())
    }

    fn stop_after_save(&mut self, seq: u64) -> Error {
        self.control.shut_down(Shutdown::Graceful);
        self.port.send(Output::Streams(StreamOrder::DropHeldOutput));
        let (kind, why) = if self.control.has_timed_out() {
            (Kind::Timeout, ", as --timeout says")
        } else {
            (Kind::Saved, "")
        };
        let next = match self.control.plan().spec.attempt.starter {
            Starter::Join => "the same command with --resume on each host".into(),
            _ => format!("`rankrun restart {}`", typed(self.directory())),
        };
        Error::new(kind, format!("saved the job as snapshot {seq} and stopped it{why}; {next} goes on"))
    }

    /// Chooses the snapshot before the one that has `damage`.
    async fn fall_back(&mut self, damage: Error) -> Result<(), Error> {
        let Some(seq) = self.entry.point.as_ref().map(|point| point.seq).filter(|_| !self.entry.is_pinned)
        else {
            return Err(self.advise_on_earlier(damage).await);
        };
        let newest = self.port.perform(FindNewest { before: Some(seq) }).await?;
        let first = self.first_damage.get_or_insert_with(|| damage.clone()).clone();
        if newest.point.is_none() && first == damage && !damage.helps().is_empty() {
            return Err(damage);
        }
        for (seq, damage) in [(seq, damage)].into_iter().chain(newest.damaged) {
            self.port.emit(Event::SnapshotPassedOver { seq, damage });
        }
        let earlier =
            newest.point.ok_or_else(|| Error::no_good_snapshot(self.directory(), first.helps().first()))?;
        self.port.emit(Event::FallingBack { seq: earlier.seq });
        self.entry.point = Some(earlier);
        Ok(())
    }

    /// Prepares the attempt that follows a failure, or returns the failure if none may.
    async fn recover(&mut self, failed: FailedAttempt) -> Result<(), Error> {
        let FailedAttempt { error, age, unfit, has_lost_host, is_hung, lacks_file } = failed;
        if is_hung && self.spec.takes_images() {
            self.leave_hang_behind().await?;
        }
        if !self.control.may_go_on() || error.status() == 0 {
            return Err(error);
        } else if self.before_move.is_some() {
            return self.abandon_move(error);
        }

        // Passing over a machine that does not come up uses up machines, and not restarts.
        let is_joined = self.spec.attempt.starter == Starter::Join;
        let is_substitution =
            age.is_none() && !unfit.is_empty() && (is_joined || error.status() == Kind::Launcher.status());
        let is_allowed = self.may_restart(&unfit, is_substitution);
        let machines = match machines::evacuate(&self.spec, &unfit, self.control.spares_mut()) {
            Some(machines) if is_allowed => machines,
            others if has_lost_host && !unfit.is_empty() => {
                return Err(self.advise_on_hosts(error, others).await);
            }
            _ if !self.has_run && lacks_file => return Err(self.advise_on_earlier(error).await),
            _ => return Err(error),
        };
        self.spec.attempt.restarts += u32::from(!is_substitution);
        let unused = self.spec.attempt.unused.iter().filter(|host| !machines::is_among(&unfit, host));
        self.spec.attempt.unused = unused.collect();
        self.is_recovering = self.has_run;

        let is_repeat = match age {
            _ if !self.spec.is_savable() => false,
            Some(age) => self.choose_after_run(&error, age).await?,
            None => self.choose_after_failed_start(unfit.is_empty()).await.map(|()| false)?,
        };
        let point = self.entry.point.as_deref();
        let (snapshot, kept) = point.map_or((0, Duration::ZERO), |point| (point.seq, point.age));
        let (mut names, mut resized) = (machines::list(&machines), None);
        if is_joined {
            resized = self.regroup(&unfit, &error).await?;
            names = machines::list(&self.spec.machines());
        } else {
            match point {
                Some(_) => machines::move_to(&mut self.spec, machines)?,
                None => machines::place_anew(&mut self.spec, &machines)?,
            }
            self.locate().await?;
        }
        self.port.emit(Event::Recovering(proto::Recovery {
            failure: error,
            is_repeat,
            snapshot,
            machines: names,
            lost: age.map(|age| age.saturating_sub(kept)),
            restart: (!is_substitution)
                .then(|| (self.spec.attempt.restarts, self.control.plan().policy.max_restarts)),
        }));
        resized.into_iter().for_each(|resized| self.port.emit(resized));
        Ok(())
    }

    /// Marks the snapshots that may hold the hang as superseded, so that neither a recovery nor a restart picks them.
    async fn leave_hang_behind(&mut self) -> Result<(), Error> {
        let before = self.find_quietly(self.guard.next_anchor() + 1).await?.map(|point| point.seq);
        if before.is_some() || self.port.perform(Summarize).await?.reaches_start {
            self.port.perform(GoOnFrom { seq: before.unwrap_or(0) }).await?;
            self.entry.point.take_if(|point| Some(point.seq) > before);
        }
        Ok(())
    }

    fn may_restart(&self, unfit: &[Host], is_substitution: bool) -> bool {
        let max_restarts = self.control.plan().policy.max_restarts;
        let is_joined = self.spec.attempt.starter == Starter::Join;
        match (is_substitution, self.has_run) {
            // The others have joined the first host.
            _ if is_joined && machines::is_among(unfit, &self.spec.machine(HostId(0))) => false,
            (true, has_run) if is_joined => has_run,
            (true, true) => max_restarts > 0,
            (true, false) => max_restarts > 0 && self.control.spares().len() >= unfit.len(),
            (false, has_run) => has_run && self.spec.attempt.restarts < max_restarts,
        }
    }

    /// Chooses where to go back to after ranks have failed at this `age`: to the newest snapshot, or further back if
    /// they failed as they did last time. Returns whether it is further.
    async fn choose_after_run(&mut self, error: &Error, age: Duration) -> Result<bool, Error> {
        self.unrestored = None;
        let last = self.entry.point.take();
        let ran = age.saturating_sub(last.as_ref().map_or(Duration::ZERO, |point| point.age));
        let is_repeat = self.guard.is_repeat(error, age, ran) && self.spec.takes_images();
        let newest = find_newest(&self.port, None).await?;

        let mut is_further = false;
        if let Some(last) = last.as_ref().filter(|_| is_repeat) {
            let anchor = self.guard.anchor();
            self.entry.point = self.find_quietly(last.seq.min(anchor + 1)).await?;
            let starts_anew = self.entry.point.is_none()
                && anchor == 0
                && self.port.perform(Summarize).await?.reaches_start;
            if self.entry.point.is_none() && !starts_anew {
                self.entry.point = self.find_quietly(last.seq).await?;
            }
            is_further = starts_anew || self.entry.point.is_some();
        }
        match newest {
            Some(newest) if is_further => self.guard.leave_behind(newest.seq, newest.age),
            None if is_further => {}
            newest => self.entry.point = newest.or(last),
        }
        self.entry.point.iter_mut().for_each(|point| point.output = SavedOutput::Shown);
        Ok(is_further)
    }

    /// Chooses the snapshot before one that has failed to restore twice running, each time with every host there.
    async fn choose_after_failed_start(&mut self, had_all_hosts: bool) -> Result<(), Error> {
        let unrestored = self.entry.point.as_ref().filter(|_| had_all_hosts).map(|point| point.seq);
        if let Some(seq) =
            std::mem::replace(&mut self.unrestored, unrestored).filter(|&seq| Some(seq) == unrestored)
        {
            self.entry.point = self.find_quietly(seq).await?.or(self.entry.point.take());
        }
        Ok(())
    }

    async fn find_quietly(&self, before: u64) -> Result<Option<Box<RestorePoint>>, Error> {
        Ok(self.port.perform(FindNewest { before: Some(before) }).await?.point)
    }

    /// Adds to the failure of some machines how the job could go on without them, on the `others` if there are any.
    async fn advise_on_hosts(&self, error: Error, others: Option<Vec<Host>>) -> Error {
        let may_restart = self.spec.is_savable() && self.spec.attempt.starter != Starter::Join;
        if !may_restart || !self.port.perform(Summarize).await.is_ok_and(|summary| summary.has_snapshots) {
            return error;
        }
        let hosts = others.map(|others| typed(machines::list(&others))).filter(|list| list.len() <= 400);
        let (directory, hosts) = (typed(self.directory()), hosts.unwrap_or("LIST".into()));
        error.help(format!(
            "`rankrun restart {directory} -H {hosts}` goes on from the newest snapshot; --max-restarts does that by itself"
        ))
    }

    /// Adds to the failure of a restart whether another snapshot is worth a try.
    async fn advise_on_earlier(&self, error: Error) -> Error {
        let Some(point) = &self.entry.point else { return error };
        let earlier = self.find_quietly(point.seq).await.ok().flatten();
        error.with_earlier_snapshot(self.directory(), earlier.map(|point| point.seq))
    }
}
