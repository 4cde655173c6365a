//! Takes a snapshot: run the hooks, freeze every host, let all traffic come to rest, write, commit.
//! A program that saves itself is not frozen.
//!
//! Whatever goes wrong, the job is thawed and runs on, and the snapshots before this one stand.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use snapshot::{Compression, Pending, Snapshot};
use wire::{DaemonId, Spec};

use super::archive::{Archive, Record};
use super::attempt::Attempt;
use super::console::Console;
use super::steps::Halt;
use super::wishes::{Sequel, Wish};
use super::{Haste, READER_PATIENCE};
use crate::checkpoint::{Answer, Destination, MAX_OUTSIDE, Setback, Step, Traffic};
use crate::control::{JobState, Reply, Saved};
use crate::failure::{Failure, period};

/// How long a snapshot waits for a moment at which the job can be saved.
const STALL_LIMIT: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

impl Attempt<'_> {
    /// Takes a snapshot, and answers those who wished for it. Returns it if the job stays frozen, to be killed.
    pub(super) async fn grant(&mut self, Wish { sequel, otherwise, .. }: Wish) -> Option<(Snapshot, Sequel)> {
        let archive = self.launcher.archive.clone()?;
        let snapshot = match self.save(&archive, &sequel).await {
            Ok(snapshot) => snapshot,
            Err(failure) => {
                let callers = self.launcher.wishes.finish(&Reply::Failed(failure.message.clone()));
                self.launcher.curfew.try_again();
                let (has_failed, has_ended) = (self.verdict.is_alarmed(), self.roster.have_all_ended());
                if callers.is_empty() && !has_failed && !has_ended && self.launcher.wishes.is_news(&failure) {
                    self.launcher.console.say(format!("no snapshot was taken: {failure}"));
                }
                // A job that has failed keeps its own verdict, but must not be recovered.
                if let Some(failure) = otherwise.filter(|_| has_failed || !has_ended) {
                    self.interrupt(failure, Haste::Asked);
                }
                return None;
            }
        };
        let saved = Reply::Saved(Saved {
            seq: snapshot.seq,
            path: snapshot.path.clone(),
            bytes: snapshot.manifest.bytes,
        });
        match sequel {
            Sequel::Continue => {
                self.launcher.wishes.finish(&saved);
                return None;
            }
            Sequel::Stop => {
                self.launcher.wishes.serve_all();
                self.launcher.wishes.finish(&saved).into_iter().for_each(|call| self.launcher.desk.hold(call))
            }
            Sequel::Move(_) => self.launcher.wishes.show(&saved),
        }
        Some((snapshot, sequel))
    }

    async fn save(&mut self, archive: &Archive, sequel: &Sequel) -> Result<Snapshot, Failure> {
        let retire = !matches!(sequel, Sequel::Continue);
        let (began, mut pause) = (Instant::now(), FIRST_PAUSE);
        while !self.verdict.is_alarmed() && !self.roster.have_all_ended() {
            let outcome = self.try_to_save(archive, sequel).await;
            // A rank that was killed meanwhile, or a host that was lost, does not spoil a snapshot that is whole.
            if !retire || outcome.is_err() {
                self.thaw();
                self.dismiss_cast();
            }
            let (failure, limit) = match outcome {
                Ok((snapshot, has_hooks)) => {
                    if retire {
                        self.retire(has_hooks, sequel).await;
                    }
                    return Ok(snapshot);
                }
                Err(Halt::Alarmed) => break,
                Err(Halt::Launcher(failure)) => return Err(failure),
                Err(Halt::Busy(failure)) => (failure, self.patience_with_ranks()),
                Err(Halt::Setbacks(setbacks)) => {
                    let limit = |setback: &Setback| match setback {
                        Setback::NotNow(_) => STALL_LIMIT,
                        // A stop that has been asked for meanwhile gets a try of its own.
                        Setback::Stuck(_) if !self.launcher.wishes.is_stopping() => {
                            self.launcher.plan.survival.patience.unwrap_or(STALL_LIMIT)
                        }
                        _ => Duration::ZERO,
                    };
                    let (daemon, setback) =
                        setbacks.iter().min_by_key(|(_, it)| limit(it)).unwrap_or(&setbacks[0]);
                    let failure = match setback {
                        Setback::NotNow(problem)
                        | Setback::Stuck(problem)
                        | Setback::Outdated(problem)
                        | Setback::Failed(problem) => Failure::of(problem, &self.spec.host_name(*daemon), ""),
                        Setback::Damaged(why) => Failure::launcher(why),
                    };
                    (failure, limit(setback))
                }
            };
            if began.elapsed() >= limit {
                return Err(failure);
            }
            self.launcher.console.explain(|| format!("trying again in {}: {failure}", period(pause)));
            let resumption = Instant::now() + pause;
            while Instant::now() < resumption {
                self.step(Some(resumption)).await;
            }
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
        Err(Failure::launcher("the job ended before it could be saved"))
    }

    fn thaw(&mut self) {
        if self.state == JobState::Saving {
            self.give_all(&Step::Thaw);
            self.launcher.console.carry_on();
            self.state = JobState::Running;
        }
    }

    async fn retire(&mut self, has_hooks: bool, sequel: &Sequel) {
        // Ranks that are not frozen would run on from when their daemon hangs up until they are killed.
        if has_hooks || self.spec.saves_itself {
            self.bid_farewell().await;
        }
        // Of a program that saves itself and moves, the last output is still to come.
        if !self.spec.saves_itself || matches!(sequel, Sequel::Stop) {
            self.give_all(&Step::Retire);
        }
    }

    /// Makes the snapshot's directory, with a file in it by which a host sees that it shares that. Gives its name too.
    async fn begin_snapshot(&mut self, archive: &Archive) -> Result<(Pending, String), Halt> {
        self.require_static()?;
        let lock = archive.0.clone();
        self.offload(move || {
            let pending = lock.begin()?;
            let token = format!("{:016x}", pending.token());
            Ok((pending, token))
        })
        .await
    }

    /// Gives the snapshot, and whether hooks wait to hear what follows it.
    async fn try_to_save(&mut self, archive: &Archive, sequel: &Sequel) -> Result<(Snapshot, bool), Halt> {
        let begun = self.begin_snapshot(archive).await;
        if let Err(Halt::Launcher(_)) = begun {
            // A program that has asked for the snapshot waits until it hears of it.
            let _ = self.count_safe_points().await;
        }
        let (pending, token) = begun?;
        let (policy, asked) = (self.launcher.plan.survival.clone(), Instant::now());
        let compression = if policy.compress { Compression::Lz4 } else { Compression::None };
        let to = Destination { snapshot: archive.0.path_of(pending.seq()), token, compression };

        // Stdin still flows meanwhile, since a rank may need it to get to its safe point.
        let (tally, traffic) = self.rehearse().await?;
        self.state = JobState::Saving;
        while self.launcher.input.is_reading() {
            self.step(None).await;
        }
        let (began, age, input) = (Instant::now(), self.age(), self.launcher.input.mark());
        let goes_on = matches!(sequel, Sequel::Continue);
        let (written, exited, output) = if self.spec.saves_itself {
            let counted = self.take_all(&Step::Count).await?.traffic;
            self.await_quiet(traffic, counted).await?;
            self.stow_messages().await?;
            self.require_static()?;
            let exited = self.roster.exited();
            if goes_on && !tally.awaits_commit {
                self.dismiss_cast();
            }
            let written = self.take_all(&Step::Pack(to)).await?;
            if matches!(sequel, Sequel::Stop) {
                self.take_all(&Step::EmptyPipes).await?;
                (written, exited, self.unwritten_output(true).await)
            } else {
                (written, exited, Vec::new())
            }
        } else {
            let steps = self
                .cut()
                .await?
                .into_iter()
                .map(|(daemon, pairing)| (daemon, Step::Save(to.clone(), pairing)));
            let written = self.take_each(steps).await?;
            self.require_static()?;
            // Only now has every host sent its unwritten data to the file server.
            self.continue_journal(pending.seq()).await?;
            // A stop that was asked for meanwhile takes the place of a move.
            let stops = matches!(sequel, Sequel::Stop) || !goes_on && self.launcher.wishes.is_stopping();
            (written, self.roster.exited(), self.unwritten_output(stops).await)
        };
        let mut plan = self.launcher.plan.clone();
        plan.spec = Spec { settings: plan.spec.settings, ..self.spec.clone() };
        let streams = self.launcher.console.streams(&self.spec);
        let sync_output = self.launcher.console.sync(&self.spec, streams.as_ref());
        let record = wire::encode(&Record { plan, exited, input, output, streams, age });
        if goes_on {
            self.thaw();
            if !tally.awaits_commit {
                self.dismiss_cast();
            }
            self.launcher.console.explain(|| format!("the job was frozen for {}", period(began.elapsed())));
        }

        let (mut parts, mut kept) = (Vec::new(), Vec::new());
        for (daemon, answer) in written.answers {
            let Answer::Saved { summary, is_kept, outside } = answer else { continue };
            outside.into_iter().for_each(|connection| self.name_outside(connection));
            parts.push(summary);
            kept.extend(is_kept.then_some((daemon, summary)));
        }
        parts.sort_by_key(|part| part.host);
        self.upload(&kept, &archive.0.path_of(pending.seq())).await?;
        if self.spec.takes_images() {
            self.take_all(&Step::SyncFiles).await?;
        }
        let (archive, ranks) = (archive.clone(), self.spec.placement.size());
        // For their last hooks, the ranks run beyond it.
        let is_final = !goes_on && !tally.has_hooks;
        // A job that recovers by itself must be able to get back to before a hang.
        let may_hang = self.spec.takes_images() && policy.every.is_some() && policy.max_restarts > 0;
        let spared = if may_hang { self.launcher.headway.spared(age) } else { Vec::new() };
        let commit = move || {
            sync_output();
            let snapshot = pending.commit(ranks, parts, record.into())?;
            if is_final {
                // Without the mark a restart only has more to check.
                let _ = snapshot.mark_final();
            }
            Ok((snapshot, archive.prune(policy.keep, &spared).err()))
        };
        let (snapshot, unpruned) = self.offload(commit).await?;
        self.launcher.headway.commit(snapshot.seq);
        self.launcher.curfew.note_snapshot(asked.elapsed());
        unpruned.into_iter().for_each(|error| self.launcher.console.say(error));
        self.launcher
            .console
            .explain(|| format!("snapshot {} is durable, after {}", snapshot.seq, period(asked.elapsed())));
        Ok((snapshot, tally.has_hooks))
    }

    fn name_outside(&mut self, connection: String) {
        if self.launcher.outside.len() < MAX_OUTSIDE && self.launcher.outside.insert(connection.clone()) {
            self.launcher.console.say(format!(
                "the connection of {connection} leaves the job; it stays open now, and a restart resets it"
            ));
        }
    }

    fn require_static(&self) -> Result<(), Failure> {
        let what = match (self.questions.were_asked, self.roster.has_failures()) {
            (true, _) => "its ranks have spawned others, or used published names",
            (_, true) => "one of its ranks has died",
            _ => return Ok(()),
        };
        Err(Failure::launcher(format!(
            "cannot save the job: {what}\n  help: let the program write restart files of its own"
        )))
    }

    /// Freezes the job, and waits until nothing is in flight between its hosts.
    async fn cut(&mut self) -> Result<BTreeMap<DaemonId, freeze::Pairing>, Halt> {
        let earlier = self.take_all(&Step::Freeze).await?.traffic;
        let settled = self.take_all(&Step::Settle).await?;
        self.await_quiet(earlier, settled.traffic).await?;
        let ends = settled.answers.into_iter().filter_map(|(daemon, answer)| match answer {
            Answer::Settled(ends) => Some((self.spec.host_of(daemon)?.0, ends)),
            _ => None,
        });
        match freeze::pair(&ends.collect()) {
            Ok(pairings) => Ok(pairings
                .into_iter()
                .map(|(host, pairing)| (self.spec.daemon_on(plan::HostId(host)), pairing))
                .collect()),
            Err(error @ freeze::Error::NotNow { .. }) => {
                Err(Halt::Setbacks(vec![(DaemonId::ROOT, Setback::of("cannot save the job", error))]))
            }
            Err(error) => Err(Failure::launcher(error).into()),
        }
    }

    /// Once all that was sent by the end of one round had come by the end of the round before, no message is between
    /// hosts, and no fence is done on one host and not on another. Each open one can be begun again after a restart.
    async fn await_quiet(&mut self, mut earlier: Traffic, mut later: Traffic) -> Result<(), Halt> {
        let deadline = Instant::now() + self.patience_with_ranks();
        while earlier.received != later.sent {
            if Instant::now() > deadline {
                let why =
                    "its ranks do not stop sending\n  help: keep their other threads quiet from on_save on";
                return Err(Failure::launcher(format!("cannot save the job: {why}")).into());
            }
            earlier = std::mem::replace(&mut later, self.take_all(&Step::Count).await?.traffic);
        }
        Ok(())
    }

    /// The output that a reader has yet to take. For a job that stops, that is left to its next life.
    async fn unwritten_output(&mut self, is_stopping: bool) -> Vec<(wire::Stream, bytes::Bytes)> {
        if is_stopping {
            // An image also holds the lines that wait for another to end.
            if self.spec.saves_itself {
                self.launcher.console.release();
            }
            self.await_reader(Console::is_busy).await;
            self.launcher.console.hold_back();
            self.await_reader(Console::is_writing).await;
        }
        self.launcher.console.unwritten()
    }

    async fn await_reader(&mut self, is_behind: fn(&mut Console) -> bool) {
        let deadline = Instant::now() + READER_PATIENCE;
        while is_behind(&mut self.launcher.console) && Instant::now() < deadline {
            self.step(Some(deadline)).await;
        }
    }
}
