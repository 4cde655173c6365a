//! A job's whole life under one launcher: attempt after attempt, for as long as it is moved or recovered.

use std::time::Duration;

use plan::Host;
use wire::{Epoch, Spec, Starter};

use super::archive::{Archive, Origin, passing_over};
use super::attempt::Attempt;
use super::input::Mark;
use super::wishes::Sequel;
use super::{Haste, Launcher, machines};
use crate::control::Reply;
use crate::failure::{Failure, period, status, typed};
use crate::relocation;

/// The least time that hosts get to come up in a recovery.
const MIN_START: Duration = Duration::from_secs(10);

/// How an attempt ended.
pub(super) enum End {
    Finished,
    /// The job was saved in this snapshot, to be stopped or moved.
    Retired(snapshot::Snapshot, Sequel),
    /// The snapshot that it began from is damaged, or no longer fits the job's files, in this way.
    Damaged(String),
    Failed(Mishap),
}

pub(super) struct Mishap {
    pub failure: Failure,
    /// How long the job had run over all its lives, if this attempt's ranks ran at all.
    pub age: Option<Duration>,
    /// The machines that are lost, or cannot take the job.
    pub unfit: Vec<Host>,
    pub has_lost_host: bool,
    pub lacks_file: bool,
}

pub(super) struct Career<'a> {
    launcher: &'a mut Launcher,
    spec: Spec,
    origin: Option<Origin>,
    /// Whether the user named the snapshot, so that no other will do.
    is_pinned: bool,
    /// Where stdin stood when the job first started.
    first_input: Mark,
    /// The job as it was, while a move is under way.
    retreat: Option<Spec>,
    has_run: bool,
    /// What was wrong with the newest of the snapshots that have been passed over since the ranks last ran.
    first_damage: Option<String>,
    /// The snapshot from which the last attempt could not rebuild the ranks, with every host there.
    unrestored: Option<u64>,
}

impl<'a> Career<'a> {
    /// Sees the launcher's job to its end. It goes on from `origin`, if there is one.
    pub async fn pursue(
        launcher: &'a mut Launcher,
        origin: Option<Origin>,
        is_pinned: bool,
    ) -> Result<(), Failure> {
        let (mut spec, first_input) = (launcher.plan.spec.clone(), launcher.input.mark());
        spec.lives = origin.as_ref().map_or(0, |origin| origin.record.plan.spec.lives + 1);
        if let (Some(archive), Some(_)) = (&launcher.archive, &origin) {
            launcher.headway.anchor = archive.oldest()?;
        }
        Self {
            launcher,
            spec,
            origin,
            is_pinned,
            first_input,
            retreat: None,
            has_run: false,
            first_damage: None,
            unrestored: None,
        }
        .attempt()
        .await
    }

    async fn attempt(mut self) -> Result<(), Failure> {
        let mut epoch = Epoch::default();
        loop {
            // A program that is started afresh reads its stdin afresh.
            let images = self.origin.as_ref().filter(|_| !self.spec.saves_itself);
            (self.spec.is_restored, self.spec.restarts) = (images.is_some(), self.launcher.restarts);
            let mark = images.map_or(&self.first_input, |origin| &origin.record.input);
            if let Some(warning) = self.launcher.input.rewind(mark, self.has_run).await? {
                self.launcher.console.say(warning);
            }
            let mut spec = self.spec.clone();
            if self.launcher.is_recovering {
                spec.settings.start_timeout.get_or_insert(spec.settings.host_timeout.max(MIN_START));
            }
            let end = Attempt::begin(self.launcher, spec, epoch)?.run(self.origin.as_ref()).await;
            self.spec.lives +=
                u32::from(matches!(end, End::Retired(..) | End::Failed(Mishap { age: Some(_), .. })));
            match end {
                End::Finished => {
                    let noted = self.launcher.archive.as_ref().map(|archive| archive.finish());
                    if let Some(Err(error)) = noted {
                        self.launcher
                            .console
                            .say(format!("the job has finished, but --resume will not know: {error}"));
                    }
                    return Ok(());
                }
                End::Retired(snapshot, Sequel::Move(machines)) if self.may_go_on() => {
                    let mut origin = Origin::of(snapshot)?;
                    // It is still on its way to the reader.
                    (origin.record.output, origin.record.streams) = (Vec::new(), None);
                    self.launcher
                        .spares
                        .retain(|spare| !machines.iter().any(|machine| machines::is_same(machine, spare)));
                    (self.retreat, self.launcher.is_recovering) = (Some(self.spec.clone()), false);
                    (self.origin, self.has_run) = (Some(origin), true);
                    relocation::move_to(&mut self.spec, machines)?;
                }
                End::Retired(snapshot, _) => return Err(self.stopped(snapshot.seq)),
                End::Damaged(why) => self.fall_back(&why)?,
                End::Failed(mishap) => self.recover(mishap)?,
            }
            epoch.0 += 1;
        }
    }

    fn may_go_on(&self) -> bool {
        self.launcher.haste == Haste::None && !self.launcher.wishes.is_stopping()
    }

    fn stopped(&mut self, seq: u64) -> Failure {
        self.launcher.haste = self.launcher.haste.max(Haste::Asked);
        self.launcher.console.drop_held();
        let directory =
            self.launcher.archive.as_ref().map(|archive| typed(archive.path())).unwrap_or_default();
        let (status, why) = if self.launcher.has_timed_out() {
            (status::TIMEOUT, ", as --timeout says")
        } else {
            (status::SAVED, "")
        };
        Failure::new(
            status,
            format!(
                "saved the job as snapshot {seq} and stopped it{why}; `rankrun restart {directory}` goes on"
            ),
        )
    }

    /// Adds to a failure of some machines how the job could go on without them, on the `others` if there are any.
    fn with_way_on(&self, mut failure: Failure, others: Option<Vec<Host>>) -> Failure {
        if let Some(archive) = self.launcher.archive.as_ref().filter(|_| self.spec.starter != Starter::Join)
            && archive.has_snapshots() == Ok(true)
        {
            let hosts = others.map(|others| typed(machines::list(&others))).filter(|list| list.len() <= 400);
            failure.message += &format!(
                "\n  help: `rankrun restart {} -H {}` goes on from the newest snapshot; --max-restarts does that by itself",
                typed(archive.path()),
                hosts.as_deref().unwrap_or("LIST")
            );
        }
        failure
    }

    /// Adds to the failure of a restart whether another snapshot is worth a try.
    fn with_earlier(&self, mut failure: Failure) -> Failure {
        if let (Some(archive), Some(origin)) = (&self.launcher.archive, &self.origin) {
            failure.message += &archive.advise_on_earlier(origin.snapshot.seq);
        }
        failure
    }

    /// Where to go after the same failure as last time, if there is anywhere: to a snapshot, or else the start.
    fn further_back(&self, archive: &Archive) -> Result<Option<Option<Origin>>, Failure> {
        let (Some(last), anchor) = (&self.origin, self.launcher.headway.anchor) else { return Ok(None) };
        let can_start = || anchor == 0 && archive.journal().since(0).is_ok_and(|chain| chain.is_whole);
        let earlier = archive.newest(Some(last.snapshot.seq.min(anchor + 1)), drop)?;
        Ok(match earlier {
            None if can_start() => Some(None),
            None => archive.newest(Some(last.snapshot.seq), drop)?.map(Some),
            earlier => Some(earlier),
        })
    }

    fn fall_back(&mut self, damage: &str) -> Result<(), Failure> {
        let (Some(archive), Some(origin), false) =
            (self.launcher.archive.clone(), &self.origin, self.is_pinned && !self.has_run)
        else {
            return Err(self.with_earlier(Failure::launcher(damage)));
        };
        let first = self.first_damage.get_or_insert_with(|| damage.to_owned()).clone();
        if first == damage
            && damage.contains("help:")
            && archive.newest(Some(origin.snapshot.seq), drop)?.is_none()
        {
            return Err(Failure::launcher(damage));
        }
        self.launcher.console.say(passing_over(origin.snapshot.seq, damage));
        let earlier =
            archive.newest(Some(origin.snapshot.seq), |warning| self.launcher.console.say(warning))?;
        let none_left = || {
            let Some(help) = first.lines().find(|line| line.trim_start().starts_with("help:")) else {
                return archive.no_good_snapshot();
            };
            Failure::launcher(format!("{} has no good snapshot\n{help}", archive.path().display()))
        };
        let earlier = self.origin.insert(earlier.ok_or_else(none_left)?);
        self.launcher.console.say(format!("going on from snapshot {}", earlier.snapshot.seq));
        Ok(())
    }

    fn recover(
        &mut self,
        Mishap { failure, age, unfit, has_lost_host, lacks_file }: Mishap,
    ) -> Result<(), Failure> {
        self.has_run |= age.is_some();
        self.first_damage.take_if(|_| age.is_some());
        let retreat = self.retreat.take().filter(|_| age.is_none());
        let what = failure.message.lines().next().unwrap_or_default().trim_end_matches(':');
        if !self.may_go_on() || failure.status == 0 {
            return Err(failure);
        } else if let Some(spec) = retreat {
            self.launcher.console.say(format!("the move failed, so the job goes on where it was: {failure}"));
            self.launcher.wishes.finish(&Reply::Failed(format!(
                "the move failed, and the job goes on where it was: {failure}"
            )));
            self.spec = spec;
            return Ok(());
        }

        // Passing over a machine that does not come up uses up machines, and not restarts.
        let max_restarts = self.launcher.plan.survival.max_restarts;
        let is_substitution = age.is_none() && !unfit.is_empty() && failure.status == status::LAUNCHER;
        let is_allowed = match (is_substitution, self.has_run) {
            _ if self.spec.starter == Starter::Join && !unfit.is_empty() => false,
            (true, true) => max_restarts > 0,
            (true, false) => max_restarts > 0 && self.launcher.spares.len() >= unfit.len(),
            (false, has_run) => has_run && self.launcher.restarts < max_restarts,
        };
        let machines = match machines::evacuate(&self.spec, &unfit, &mut self.launcher.spares) {
            Some(machines) if is_allowed => machines,
            others if has_lost_host && !unfit.is_empty() => return Err(self.with_way_on(failure, others)),
            _ if !self.has_run && lacks_file => {
                return Err(self.with_earlier(failure));
            }
            _ => return Err(failure),
        };
        self.launcher.restarts += u32::from(!is_substitution);
        self.launcher.is_recovering = self.has_run;

        let mut again = "";
        if let (Some(archive), Some(age)) = (self.launcher.archive.clone(), age) {
            let ran =
                age.saturating_sub(self.origin.as_ref().map_or(Duration::ZERO, |origin| origin.record.age));
            let is_repeat = self.launcher.headway.is_repeat(&failure, age, ran) && self.spec.takes_images();
            if let Some(earlier) = if is_repeat { self.further_back(&archive)? } else { None } {
                if let Some(newest) = archive.newest(None, drop)? {
                    self.launcher.headway.furthest.get_or_insert((newest.snapshot.seq, newest.record.age));
                }
                (self.origin, again) = (earlier, ", and no later than last time");
            } else {
                let newest = archive.newest(None, |warning| self.launcher.console.say(warning))?;
                self.origin = newest.or(self.origin.take());
            }
        }
        let unrestored =
            self.origin.as_ref().filter(|_| age.is_none() && unfit.is_empty()).map(|it| it.snapshot.seq);
        if let Some(archive) = &self.launcher.archive
            && std::mem::replace(&mut self.unrestored, unrestored)
                .is_some_and(|before| Some(before) == unrestored)
        {
            self.origin = archive.newest(unrestored, drop)?.or(self.origin.take());
        }
        let names = machines::list(&machines);
        let (point, kept) = match &mut self.origin {
            Some(origin) => {
                // This launcher has shown that already.
                origin.record.output.retain(|_| age.is_none());
                relocation::move_to(&mut self.spec, machines)?;
                (format!("snapshot {}", origin.snapshot.seq), origin.record.age)
            }
            None => {
                relocation::place_anew(&mut self.spec, &machines)?;
                ("the start".to_owned(), Duration::ZERO)
            }
        };
        let lost =
            age.map(|age| format!(", {} of work lost", period(age.saturating_sub(kept)))).unwrap_or_default();
        let count = if is_substitution {
            String::new()
        } else {
            format!(" (restart {} of {max_restarts})", self.launcher.restarts)
        };
        self.launcher
            .console
            .say(format!("{what}{again}; going back to {point} on {names:.400}{lost}{count}"));
        Ok(())
    }
}
