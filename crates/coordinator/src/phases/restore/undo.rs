//! Takes the job's files back: the hosts plan their shares, undo them, and are then told to keep the result.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use journal::{Action, Conflict, Difference, Options, Share, Usage};
use plan::HostId;
use proto::request::{CutBack, KeepUndo, Look, OpenFiles, PlanUndo, Recheck, Undo, UndoPlan, UndoTarget};
use proto::text::{list, point, typed};
use proto::{CheckpointPolicy, Error, Event, Plan, Starter};
use tracing::info;
use wire::DaemonId;

use super::cuts::{self, Cuts};
use crate::attempt::{Attempt, PhaseError};
use crate::barrier::{ask_each, ask_hosts};
use crate::hang_guard::HangGuard;
use crate::phases::{recording, relay};
use crate::task::{GoOnFrom, JournalView, ReadJournal, RestartJournal, Route};

/// The most changed directories that every host is told to look at afresh.
const MAX_REFRESHED: usize = 4096;

/// A rollback that all hosts have planned.
#[derive(Default)]
pub(crate) struct Rollback {
    /// Where it leads; 0 is the job's start.
    snapshot: u64,
    route: Route,
    differences: BTreeSet<Difference>,
    /// How many more differences the hosts have than they listed.
    unlisted: usize,
    conflicts: BTreeSet<Conflict>,
    open_files: BTreeMap<DaemonId, OpenFiles>,
    /// Where the hosts have kept what they displaced.
    kept_in: Vec<PathBuf>,
}

impl Rollback {
    /// Has each host work out its share of going back to `snapshot`, or else to the job's start.
    pub async fn plan(
        attempt: &mut Attempt<'_>,
        snapshot: Option<u64>,
        open_files: BTreeMap<DaemonId, OpenFiles>,
        is_forced: bool,
        is_dry_run: bool,
    ) -> Result<Self, PhaseError> {
        let (plan, unrecorded) = (attempt.plan(), attempt.control().queue().unrecorded());
        let JournalView { id, newest, route, usage } =
            *attempt.perform(ReadJournal { snapshot, unrecorded, is_forced }).await?;
        let mut rollback = Self { snapshot: snapshot.unwrap_or(0), route, open_files, ..Self::default() };
        if newest == 0 && snapshot.is_none() {
            return Ok(rollback);
        }

        let options = Options { exempt: plan.policy.no_rollback.clone(), overwrites: plan.policy.overwrites };
        let target = UndoTarget { journal: id, newest, snapshot: rollback.snapshot, options, is_dry_run };
        let shares = share_out(attempt, &usage).await?;
        for (_, UndoPlan { differences, unlisted, conflicts }) in
            plan_shares(attempt, &target, shares).await?
        {
            rollback.unlisted += unlisted;
            rollback.differences.extend(differences);
            rollback.conflicts.extend(conflicts);
        }
        rollback.require_mendable(&plan.policy).map(|()| rollback)
    }

    /// Fails for a file that the ranks cannot do without, and that undoing will not mend.
    fn require_mendable(&self, policy: &CheckpointPolicy) -> Result<(), PhaseError> {
        let changed = BTreeSet::from_iter(self.differences.iter().map(|it| it.path.as_path()));
        let is_linked = |path: &Path| self.open_files.values().any(|it| it.linked.contains(path.as_os_str()));
        let is_changed = |path: &Path| {
            self.unlisted > 0
                || path.ancestors().any(|it| changed.contains(it))
                || !changed.is_empty() && is_linked(path)
        };
        // Nothing brings a removed file back, and an earlier snapshot may not need it.
        let is_removed = |path: &Path| {
            self.conflicts.contains(&Conflict { path: path.into(), why: Conflict::REMOVED.into() })
        };
        let is_contested = |path: &Path| !self.conflicts.is_empty() && !is_removed(path);
        self.require_usable(|path| is_contested(path) || is_changed(path) || is_exempt(path, policy))
    }

    /// Fails for a file that the ranks cannot do without, unless it `is_excused`.
    fn require_usable(&self, is_excused: impl Fn(&Path) -> bool) -> Result<(), PhaseError> {
        let first_of = |(&daemon, files): (&DaemonId, &OpenFiles)| {
            let (_, error) = files.unusable.iter().find(|(path, _)| !is_excused(path.as_ref()))?;
            Some((daemon, error.clone()))
        };
        let errors = Vec::from_iter(self.open_files.iter().filter_map(first_of));
        if errors.is_empty() { Ok(()) } else { Err(PhaseError::Hosts(errors)) }
    }

    /// All that it would change, and how many more changes are not listed.
    pub fn changes(&self, policy: &CheckpointPolicy) -> (Vec<Difference>, usize) {
        let cuts = self.cuts(policy).into_values().flatten();
        let cuts = cuts.map(|(path, _)| Difference { path: path.into(), action: Action::Revert });
        (self.differences.iter().cloned().chain(cuts).collect(), self.unlisted)
    }

    fn cuts(&self, policy: &CheckpointPolicy) -> Cuts {
        let hosts = self.open_files.iter().filter(|_| self.route.cuts_back);
        let outputs = hosts.flat_map(|(&daemon, files)| files.outputs.iter().map(move |file| (daemon, file)));
        cuts::share_out(outputs.filter(|(_, file)| !is_exempt(file.path.as_ref(), policy)))
    }

    pub fn conflicts(&self) -> Vec<Conflict> {
        self.conflicts.iter().cloned().collect()
    }

    /// Why it cannot be carried out, if others have changed the same files.
    pub fn refusal(&self, plan: &Plan) -> Option<Error> {
        let (example, directory) =
            (typed(&self.conflicts.first()?.path), plan.spec.attempt.checkpoints.as_ref()?);
        let conflicts = list(self.conflicts.iter().map(|it| format!("{}: {}", it.path.display(), it.why)), 0);
        let command = match self.snapshot {
            seq @ 1.. if plan.spec.attempt.starter != Starter::Join => {
                format!("`rankrun restart {} --seq {seq}`", typed(directory))
            }
            _ => "the job's command with --resume".into(),
        };
        let mut help =
            format!("run {command}, and add `--no-rollback {example}` to leave such a file as it is");
        if !plan.policy.overwrites {
            let cut_off = snapshot::cut_off::within(directory);
            help +=
                &format!(",\nor --overwrite to take it back and keep what it holds in {}", cut_off.display());
        }
        let what = format!(
            "cannot take the job's files back to {} without undoing what others did",
            point(self.snapshot)
        );
        Some(Error::launcher(format!("{what}:{conflicts}")).help(help))
    }

    /// Takes the files back. The hosts reverse that when they end, unless [`Self::keep`] follows.
    pub async fn undo(&mut self, attempt: &mut Attempt<'_>) -> Result<(), PhaseError> {
        let plan = attempt.plan();
        if let Some(refusal) = self.refusal(&plan) {
            // Another try would end the same way.
            attempt.interrupt(refusal);
            return Err(PhaseError::Ending);
        } else if self.differences.is_empty() {
            return Ok(());
        }
        info!("taking files back to {}", point(self.snapshot));
        let undone = ask_hosts(attempt, Undo).await?.each;
        self.kept_in = undone.into_iter().filter_map(|(_, kept_in)| kept_in.map(Into::into)).collect();
        let directories = BTreeSet::from_iter(self.differences.iter().filter_map(|it| it.path.parent()));
        let directories = directories.into_iter().take(MAX_REFRESHED).map(Into::into).collect();
        self.open_files.extend(ask_hosts(attempt, Recheck { directories }).await?.each);
        self.require_usable(|path| is_exempt(path, &plan.policy))
    }

    /// Makes the rollback final, says what it did, and begins to record again.
    pub async fn keep(self, attempt: &mut Attempt<'_>, guard: &mut HangGuard) -> Result<(), PhaseError> {
        let (plan, port) = (attempt.plan(), attempt.port().clone());
        let cuts = self.cuts(&plan.policy);
        let Self { snapshot, route, differences, unlisted, open_files, kept_in, .. } = self;
        if !differences.is_empty() {
            ask_hosts(attempt, KeepUndo).await?;
            let files = differences.into_iter().map(|difference| difference.path).collect();
            port.emit(Event::FilesUndone { snapshot, files, unlisted, kept_in });
        }
        route.forced_despite.into_iter().for_each(|why| port.emit(Event::FilesNotUndone { snapshot, why }));
        // With a journal, what differs in an output is another's doing, and meant to stay.
        let changed = open_files.into_values().flat_map(|files| files.changed_in_place);
        let changed =
            changed.filter(|(_, is_input)| *is_input || route.cuts_back).map(|(path, _)| PathBuf::from(path));
        let changed = BTreeSet::from_iter(changed.filter(|path| !is_exempt(path, &plan.policy)));
        if !changed.is_empty() {
            port.emit(Event::FilesChanged(changed.into_iter().collect()));
        }

        attempt.perform(GoOnFrom { seq: snapshot }).await?;
        guard.return_to(snapshot);
        let requests =
            Vec::from_iter(cuts.into_iter().map(|(daemon, lengths)| (daemon, CutBack { lengths })));
        let cuts =
            Vec::from_iter(ask_each(attempt, requests).await?.each.into_iter().flat_map(|(_, cuts)| cuts));
        if !cuts.is_empty() {
            port.emit(Event::FilesCutBack(cuts));
        }
        let interval = attempt.perform(RestartJournal { snapshot, previous: route.previous }).await?;
        recording::record(attempt, guard, interval).await
    }
}

fn is_exempt(path: &Path, policy: &CheckpointPolicy) -> bool {
    policy.no_rollback.iter().any(|root| path.starts_with(root))
}

/// Every host gets a share, be it empty, since it may have an earlier rollback to reverse.
async fn share_out(
    attempt: &mut Attempt<'_>,
    usage: &Usage,
) -> Result<BTreeMap<DaemonId, Share>, PhaseError> {
    let (spec, mut sightings) = (attempt.spec(), BTreeMap::new());
    let paths = Vec::from_iter(usage.probes().into_iter().map(Into::into));
    if !paths.is_empty() {
        let seen = ask_hosts(attempt, Look { paths }).await?.each;
        sightings.extend(seen.into_iter().filter_map(|(daemon, seen)| Some((spec.host_of(daemon)?.0, seen))));
    }
    let mut shares = BTreeMap::from_iter(spec.hosts().into_iter().map(|daemon| (daemon, Share::default())));
    for (host, share) in usage.share_out(&sightings) {
        // A job that goes back to its start may do so on fewer hosts.
        let host = if host < spec.job.placement.hosts().len() { host } else { 0 };
        shares.entry(spec.daemon_on(HostId(host))).or_default().merge(share);
    }
    Ok(shares)
}

/// A host that does not share the journal is sent what it needs of it.
async fn plan_shares(
    attempt: &mut Attempt<'_>,
    target: &UndoTarget,
    mut shares: BTreeMap<DaemonId, Share>,
) -> Result<Vec<(DaemonId, UndoPlan)>, PhaseError> {
    let requests = |shares: &BTreeMap<DaemonId, Share>, is_downloaded| {
        let request =
            |share: &Share| PlanUndo { target: target.clone(), share: share.clone(), is_downloaded };
        Vec::from_iter(shares.iter().map(|(&daemon, share)| (daemon, request(share))))
    };
    let (mut plans, lacking) = relay::split(ask_each(attempt, requests(&shares, false)).await?.each);
    shares.retain(|daemon, _| lacking.binary_search(daemon).is_ok());
    for (&daemon, share) in &shares {
        relay::download_journal(attempt, daemon, share.clone()).await?;
    }
    plans.extend(relay::require_access(ask_each(attempt, requests(&shares, true)).await?.each)?);
    Ok(plans)
}
