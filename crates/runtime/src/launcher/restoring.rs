//! Brings a job back from a snapshot. No file is changed until every host has rebuilt its ranks.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use snapshot::PartSummary;
use wire::DaemonId;

use super::archive::Origin;
use super::attempt::Attempt;
use super::machines;
use super::steps::Halt;
use crate::checkpoint::{Answer, Setback, Step};
use crate::failure::Failure;

/// The most files that are named in a message.
const MAX_NAMED: usize = 16;

impl Attempt<'_> {
    /// Returns whether the ranks run, or have their files, or what is wrong with the snapshot.
    pub(super) async fn restore(&mut self, origin: &Origin) -> Result<bool, String> {
        let outcome = if self.spec.saves_itself {
            self.unpack(origin).await
        } else {
            self.try_to_restore(origin).await
        };
        match outcome {
            Ok(()) => return Ok(true),
            Err(Halt::Alarmed) => {}
            Err(Halt::Launcher(failure) | Halt::Busy(failure)) => self.verdict.interrupt(failure),
            Err(Halt::Setbacks(setbacks)) => {
                for (daemon, setback) in setbacks {
                    match setback {
                        Setback::Damaged(why) => return Err(why),
                        // On a machine that is new to the job, it may be the machine that lacks the file.
                        Setback::Outdated(problem)
                            if self.launcher.is_recovering && self.is_at_home(daemon, origin) =>
                        {
                            return Err(Failure::of(&problem, &self.spec.host_name(daemon), "").message);
                        }
                        Setback::NotNow(problem) | Setback::Outdated(problem) | Setback::Failed(problem) => {
                            self.unfit.extend((!self.is_restoring).then_some(daemon));
                            self.verdict.problem(daemon, problem);
                        }
                    }
                }
            }
        }
        Ok(false)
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

    async fn try_to_restore(&mut self, Origin { snapshot, record }: &Origin) -> Result<(), Halt> {
        let its_daemon = |part: &PartSummary| (self.spec.daemon_on(plan::HostId(part.host)), *part);
        let parts: Vec<_> = snapshot.manifest.parts.iter().map(its_daemon).collect();
        let answers = self.take_with_parts(&parts, &snapshot.path, Step::Examine).await?;

        let (mut nameplates, mut changed) = (Vec::new(), BTreeSet::new());
        for answer in answers.into_values() {
            let Answer::Examined { nameplate, changed_in_place } = answer else { continue };
            nameplates.push(nameplate);
            changed.extend(changed_in_place);
        }
        self.launcher.console.explain(|| format!("restoring snapshot {}", snapshot.seq));
        self.is_restoring = true;
        let secret = crate::random().map_err(Failure::cannot("make a key"))?;
        self.take_all(&Step::Restore { nameplates, secret }).await?;

        let changed = Vec::from_iter(changed);
        self.name(
            "these files may have been changed in place since the snapshot, which cannot be undone",
            changed,
        );
        if let Some(archive) = self.launcher.archive.clone() {
            let (seq, keep_in) = (snapshot.seq, archive.0.cut_tails());
            // What a file has gained while the job stood still is someone else's.
            if self.offload(move || Ok(archive.0.go_on_from(seq)?)).await? {
                self.cut_back(keep_in).await?;
            }
        }

        self.take_output_back(Some(record), &[]).await?;
        record.exited.iter().for_each(|rank| self.roster.ended(rank, &wire::Ending::Status(0)));
        self.give_all(&Step::Release);
        self.is_restoring = false;
        Ok(())
    }

    async fn cut_back(&mut self, keep_in: PathBuf) -> Result<(), Halt> {
        let mut cuts = Vec::new();
        for answer in self.take_all(&Step::CutBack(keep_in)).await?.answers.into_values() {
            let Answer::Cut(its_cuts) = answer else { continue };
            cuts.extend(its_cuts);
        }
        self.name("these files are cut back to their length at the snapshot", cuts);
        Ok(())
    }

    fn name(&mut self, heading: &str, mut files: Vec<String>) {
        if let more @ 1.. = files.len().saturating_sub(MAX_NAMED) {
            files.splice(MAX_NAMED.., [format!("and {more} more")]);
        }
        if !files.is_empty() {
            self.launcher.console.say(format!("{heading}:\n  {}", files.join("\n  ")));
        }
    }
}
