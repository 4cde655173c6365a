//! Brings a job back from a snapshot: verify, take the files back, rebuild the ranks, release them.
//!
//! Until every host has rebuilt its ranks, a failure makes each put the files as they were.

use std::collections::BTreeMap;

use freeze::Nameplate;
use snapshot::PartSummary;
use wire::DaemonId;

use super::archive::Origin;
use super::attempt::Attempt;
use super::rollback::Rollback;
use super::steps::Halt;
use super::{Haste, machines};
use crate::checkpoint::{Answer, OpenFiles, Setback, Step};
use crate::failure::Failure;

impl Attempt<'_> {
    /// Goes back to `origin`, or else takes the files back to the job's start. Returns whether the ranks run or may
    /// be started, or what is wrong with the snapshot.
    pub(super) async fn restore(&mut self, origin: Option<&Origin>) -> Result<bool, String> {
        let outcome = match origin {
            Some(origin) if self.spec.saves_itself => self.unpack(origin).await,
            Some(origin) => self.try_to_restore(origin).await,
            None => self.return_to_start().await,
        };
        outcome.map_or_else(|halt| self.give_up_restoring(halt, origin).map(|()| false), |()| Ok(true))
    }

    /// Gives the verdict its reason, unless that is one for which an earlier snapshot is worth trying.
    pub(super) fn give_up_restoring(&mut self, halt: Halt, origin: Option<&Origin>) -> Result<(), String> {
        match halt {
            Halt::Alarmed => {}
            Halt::Launcher(failure) | Halt::Busy(failure) => self.verdict.interrupt(failure),
            Halt::Setbacks(setbacks) => {
                for (daemon, setback) in setbacks {
                    self.lacks_file |= matches!(setback, Setback::Outdated(_));
                    match setback {
                        Setback::Damaged(why) if origin.is_some() => return Err(why),
                        Setback::Damaged(why) => {
                            let help =
                                "help: to start with the files as they are, run the job without --resume";
                            let message = format!("cannot go back to the start: {why}\n  {help}");
                            self.interrupt(Failure::launcher(message), Haste::Asked);
                        }
                        Setback::Outdated(problem) | Setback::Failed(problem)
                            if origin.is_some_and(|it| self.may_fall_back(daemon, it)) =>
                        {
                            return Err(Failure::of(&problem, &self.spec.host_name(daemon), "").message);
                        }
                        Setback::NotNow(problem)
                        | Setback::Stuck(problem)
                        | Setback::Outdated(problem)
                        | Setback::Failed(problem) => {
                            self.unfit.extend((!self.is_restoring).then_some(daemon));
                            self.verdict.problem(daemon, problem);
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// Whether a snapshot that `daemon` cannot restore is passed over. `restart` leaves that to the user. And a machine that
    /// is new to the job may be what is at fault, and is replaced first. A recovery that fails late is tried again,
    /// since another host's death may be the cause.
    fn may_fall_back(&self, daemon: DaemonId, origin: &Origin) -> bool {
        match self.launcher.is_recovering {
            true => !self.is_restoring && self.is_at_home(daemon, origin),
            false => {
                self.launcher.plan.survival.resume
                    && self.launcher.spares.is_empty()
                    && !self.launcher.wishes.is_moving
            }
        }
    }

    /// Whether `daemon` is on a machine that had a part in the snapshot.
    fn is_at_home(&self, daemon: DaemonId, origin: &Origin) -> bool {
        let (before, now) = (machines::present(&origin.record.plan.spec), self.spec.host_of(daemon));
        now.is_some_and(|host| {
            before.iter().any(|machine| machines::is_same(machine, &self.spec.machine(host)))
        })
    }

    /// Gives each host its ranks' files, from the parts of whichever hosts they ran on.
    async fn unpack(&mut self, Origin { snapshot, record }: &Origin) -> Result<(), Halt> {
        let mut needs = BTreeMap::<DaemonId, Vec<PartSummary>>::new();
        for part in &snapshot.manifest.parts {
            let ranks = record.plan.spec.placement.ranks_on(plan::HostId(part.host));
            for daemon in self.spec.daemons_of(&ranks).iter() {
                needs.entry(daemon).or_default().push(*part);
            }
        }
        self.launcher.console.explain(|| format!("unpacking snapshot {}", snapshot.seq));
        while let parts @ [_, ..] =
            &needs.iter_mut().filter_map(|(&daemon, parts)| Some((daemon, parts.pop()?))).collect::<Vec<_>>()
                [..]
        {
            self.take_with_parts(parts, &snapshot.path, Step::Unpack).await?;
        }
        if let Some(archive) = self.launcher.archive.clone() {
            let seq = snapshot.seq;
            self.offload(move || Ok(archive.0.go_on_from(seq)?)).await?;
        }
        record.exited.iter().for_each(|rank| self.roster.ended(rank, &wire::Ending::Status(0)));
        self.launcher.console.replay(&self.spec, &record.output);
        Ok(())
    }

    /// Has every host check its part and plan its share of the rollback. Changes no file.
    pub(super) async fn verify(
        &mut self,
        origin: &Origin,
        is_dry_run: bool,
    ) -> Result<(Vec<Nameplate>, Rollback), Halt> {
        let its_daemon = |part: &PartSummary| (self.spec.daemon_on(plan::HostId(part.host)), *part);
        let parts: Vec<_> = origin.snapshot.manifest.parts.iter().map(its_daemon).collect();
        let (mut nameplates, mut files) = (Vec::new(), BTreeMap::<DaemonId, OpenFiles>::new());
        for (daemon, answer) in self.take_with_parts(&parts, &origin.snapshot.path, Step::Examine).await? {
            let Answer::Examined(nameplate, its_files) = answer else { continue };
            nameplates.push(nameplate);
            files.insert(daemon, its_files);
        }
        Ok((nameplates, self.plan_rollback(Some(&origin.snapshot), files, is_dry_run).await?))
    }

    async fn try_to_restore(&mut self, origin: &Origin) -> Result<(), Halt> {
        let (nameplates, mut rollback) = self.verify(origin, false).await?;
        self.undo(&mut rollback).await?;
        self.launcher.console.explain(|| format!("restoring snapshot {}", origin.snapshot.seq));
        self.is_restoring = true;
        let secret = crate::random().map_err(Failure::cannot("make a key"))?;
        self.take_all(&Step::Restore { nameplates, secret }).await?;

        self.keep(rollback).await?;
        self.take_output_back(Some(&origin.record)).await?;
        origin.record.exited.iter().for_each(|rank| self.roster.ended(rank, &wire::Ending::Status(0)));
        self.give_all(&Step::Release);
        self.is_restoring = false;
        Ok(())
    }

    async fn return_to_start(&mut self) -> Result<(), Halt> {
        let mut rollback = self.plan_rollback(None, BTreeMap::new(), false).await?;
        self.undo(&mut rollback).await?;
        self.keep(rollback).await?;
        self.take_output_back(None).await
    }
}
