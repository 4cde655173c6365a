//! Takes the hosts through taking the job's files back: plan, undo, and keep.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use journal::{Action, Conflict, Difference, Options, Share, Usage};
use plan::HostId;
use snapshot::Snapshot;
use wire::DaemonId;

use super::Haste;
use super::archive::Archive;
use super::attempt::Attempt;
use super::course::Course;
use super::steps::Halt;
use crate::checkpoint::{Answer, JournalAddress, OpenFiles, Setback, Step, Undo};
use crate::failure::{Failure, typed};

/// The most files that are named in a message.
const MAX_NAMED: usize = 16;
/// The most changed directories that every host is told to look at afresh.
const MAX_REFRESHED: usize = 4096;
/// How long the root of an earlier launcher gets to end its ranks, and finish its log.
const WRITER_TIMEOUT: Duration = Duration::from_secs(15);

/// A rollback that all hosts have planned.
#[derive(Default)]
pub(super) struct Rollback {
    /// Where it leads; 0 is the job's start.
    snapshot: u64,
    course: Course,
    pub differences: BTreeSet<Difference>,
    /// How many more the hosts have than they listed.
    pub unlisted: usize,
    pub conflicts: BTreeSet<Conflict>,
    open_files: BTreeMap<DaemonId, OpenFiles>,
    /// Whether any host has been asked.
    is_planned: bool,
    /// Whether the user has let it overwrite others' changes.
    overwrites: bool,
    /// Where they have kept what they displaced.
    cut_off: Vec<PathBuf>,
}

impl Rollback {
    fn destination(&self) -> String {
        if self.snapshot == 0 { "the start".into() } else { format!("snapshot {}", self.snapshot) }
    }

    /// The open files that would be cut back, for want of a journal.
    pub fn cuts(&self, exempt: &[PathBuf]) -> impl Iterator<Item = Difference> {
        let grown = self.open_files.values().flat_map(|files| &files.grown).filter(|_| self.course.cuts_back);
        let cuts = grown.map(|path| Difference { path: path.into(), action: Action::Revert });
        cuts.filter(|cut| !is_within(&cut.path, exempt))
    }

    /// Why it cannot be carried out, if others have changed the same files.
    pub fn refusal(&self, directory: &Path) -> Option<Failure> {
        let example = typed(&self.conflicts.first()?.path);
        let conflicts = self.conflicts.iter().map(|it| format!("{}: {}", it.path.display(), it.why));
        let command = match self.snapshot {
            0 => "the job's command with --resume".into(),
            _ => format!("`rankrun restart {} --seq {}`", typed(directory), self.snapshot),
        };
        let cut_off = directory.join("cut-off");
        let or_overwrite =
            format!(",\n  or --overwrite to take it back and keep what it holds in {}", cut_off.display());
        Some(Failure::launcher(format!(
            "cannot take the job's files back to {} without undoing what others did:{}\n  \
             help: run {command}, and add `--no-rollback {example}` to leave such a file as it is{}",
            self.destination(),
            list(conflicts, 0),
            if self.overwrites { "" } else { &or_overwrite },
        )))
    }

    /// Fails for a file that the ranks cannot do without, unless `may_be_mended` says so.
    fn require_usable(&self, may_be_mended: impl Fn(&Path) -> bool) -> Result<(), Halt> {
        let first_of = |(&daemon, files): (&DaemonId, &OpenFiles)| {
            let (_, setback) = files.unusable.iter().find(|(path, _)| !may_be_mended(path.as_ref()))?;
            Some((daemon, setback.clone()))
        };
        let setbacks = Vec::from_iter(self.open_files.iter().filter_map(first_of));
        if setbacks.is_empty() { Ok(()) } else { Err(Halt::Setbacks(setbacks)) }
    }
}

impl Attempt<'_> {
    /// Has each host work out its share of going back to `snapshot`, or else to the job's start.
    pub(super) async fn plan_rollback(
        &mut self,
        snapshot: Option<&Snapshot>,
        open_files: BTreeMap<DaemonId, OpenFiles>,
        is_dry_run: bool,
    ) -> Result<Rollback, Halt> {
        let mut rollback =
            Rollback { snapshot: snapshot.map_or(0, |it| it.seq), open_files, ..Rollback::default() };
        let Some(archive) = self.launcher.archive.clone() else { return Ok(rollback) };
        let (journal, unrecorded, is_forced) =
            (archive.journal(), self.launcher.unrecorded, self.launcher.is_forced);
        let (snapshot, directory) = (snapshot.cloned(), archive.path().to_owned());
        let read = move || {
            journal.await_writer(WRITER_TIMEOUT);
            let (course, usage) = Course::verified(&journal, snapshot.as_ref(), unrecorded, is_forced)?;
            let newest = journal.newest().map_err(|error| error.to_string())?;
            Ok((course, usage, newest.unwrap_or(0), JournalAddress::of(&directory)))
        };
        let inexact = |why| Halt::Setbacks(vec![(DaemonId::ROOT, Setback::Damaged(why))]);
        let (course, usage, newest, journal) = self.offload(move || Ok(read())).await?.map_err(inexact)?;
        rollback.course = course;
        if newest == 0 && rollback.snapshot == 0 {
            return Ok(rollback);
        }

        let shares_of = self.share_out(&usage).await?;
        let policy = &self.launcher.plan.survival;
        let options = Options { exempt: policy.no_rollback.clone(), overwrites: policy.overwrites };
        let (snapshot, share) = (rollback.snapshot, Share::default());
        let undo = Undo { journal, is_downloaded: false, newest, snapshot, share, options, is_dry_run };
        for answer in self.plan_shares(&archive, &undo, shares_of).await? {
            let Answer::Planned { differences, count, conflicts } = answer else { continue };
            rollback.unlisted += count - differences.len();
            rollback.differences.extend(differences);
            rollback.conflicts.extend(conflicts);
        }
        (rollback.is_planned, rollback.overwrites) = (true, undo.options.overwrites);

        let changed = BTreeSet::from_iter(rollback.differences.iter().map(|it| it.path.as_path()));
        let is_exempt = |path: &Path| is_within(path, &undo.options.exempt);
        let is_linked =
            |path: &Path| rollback.open_files.values().any(|it| it.linked.contains(path.as_os_str()));
        let is_changed = |path: &Path| {
            rollback.unlisted > 0
                || path.ancestors().any(|it| changed.contains(it))
                || !changed.is_empty() && is_linked(path)
        };
        // Nothing brings a removed file back, and an earlier snapshot may not need it.
        let is_removed = |path: &Path| {
            rollback.conflicts.contains(&Conflict { path: path.into(), why: Conflict::REMOVED.into() })
        };
        let is_contested = |path: &Path| !rollback.conflicts.is_empty() && !is_removed(path);
        rollback.require_usable(|path| is_contested(path) || is_changed(path) || is_exempt(path))?;
        Ok(rollback)
    }

    /// Every host gets a share, be it empty, since it may have an earlier rollback to reverse.
    async fn share_out(&mut self, usage: &Usage) -> Result<BTreeMap<DaemonId, Share>, Halt> {
        let mut sightings = BTreeMap::new();
        if let probes @ [_, ..] = &usage.probes()[..] {
            for (daemon, answer) in
                self.take_all(&Step::Look(probes.iter().map(Into::into).collect())).await?.answers
            {
                let (Answer::Seen(seen), Some(host)) = (answer, self.spec.host_of(daemon)) else { continue };
                sightings.insert(host.0, seen);
            }
        }
        let mut shares =
            BTreeMap::from_iter(self.hosts().into_iter().map(|daemon| (daemon, Share::default())));
        for (host, share) in usage.share_out(&sightings) {
            // A job that goes back to its start may do so on fewer hosts.
            let host = if host < self.spec.placement.hosts().len() { host } else { 0 };
            shares.entry(self.spec.daemon_on(HostId(host))).or_default().merge(share);
        }
        Ok(shares)
    }

    /// A host that does not share the journal is sent what it needs of it.
    async fn plan_shares(
        &mut self,
        archive: &Archive,
        undo: &Undo,
        mut shares: BTreeMap<DaemonId, Share>,
    ) -> Result<Vec<Answer>, Halt> {
        let steps = |shares: &BTreeMap<DaemonId, Share>, is_downloaded| {
            let step =
                |share: &Share| Step::PlanUndo(Undo { share: share.clone(), is_downloaded, ..undo.clone() });
            Vec::from_iter(shares.iter().map(|(&daemon, share)| (daemon, step(share))))
        };
        let mut answers = self.take_each(steps(&shares, false)).await?.answers;
        shares.retain(|daemon, _| matches!(answers.get(daemon), Some(Answer::Lacking)));
        for (&daemon, share) in &shares {
            let (share, journal) = (share.clone(), archive.journal());
            let files = self.offload(move || share.files(&journal).map_err(Failure::launcher)).await?;
            self.download_journal(daemon, &archive.journal(), files).await?;
        }
        answers.extend(self.take_each(steps(&shares, true)).await?.answers);
        Ok(answers.into_values().collect())
    }

    /// Takes the files back. The hosts reverse that when they end, unless [`Self::keep`] follows.
    pub(super) async fn undo(&mut self, rollback: &mut Rollback) -> Result<(), Halt> {
        if let Some(refusal) = self.launcher.archive.as_ref().and_then(|it| rollback.refusal(it.path())) {
            // Another try would end the same way.
            self.interrupt(refusal, Haste::Asked);
            return Err(Halt::Alarmed);
        } else if rollback.differences.is_empty() {
            return Ok(());
        }
        self.launcher.console.explain(|| format!("taking files back to {}", rollback.destination()));
        for answer in self.take_all(&Step::Undo).await?.answers.into_values() {
            let Answer::Undone(Some(cut_off)) = answer else { continue };
            rollback.cut_off.push(cut_off.into());
        }
        let directories = BTreeSet::from_iter(rollback.differences.iter().filter_map(|it| it.path.parent()));
        let step = Step::Recheck(directories.into_iter().take(MAX_REFRESHED).map(Into::into).collect());
        for (daemon, answer) in self.take_all(&step).await?.answers {
            let Answer::Rechecked(files) = answer else { continue };
            rollback.open_files.insert(daemon, files);
        }
        let exempt = &self.launcher.plan.survival.no_rollback;
        rollback.require_usable(|path| is_within(path, exempt))
    }

    /// Makes the rollback final, says what it did, and begins to record again.
    pub(super) async fn keep(&mut self, rollback: Rollback) -> Result<(), Halt> {
        let Some(archive) = self.launcher.archive.clone() else { return Ok(()) };
        if rollback.is_planned && !rollback.differences.is_empty() {
            self.take_all(&Step::KeepUndo).await?;
            self.say_what_was_undone(&rollback);
        }
        if let Some(why) = &rollback.course.forced_despite {
            let files = format!("the job's files are not taken back to {}", rollback.destination());
            self.launcher.console.say(format!("{files}, so its results may be wrong: {why}"));
        }
        self.name_changed_files(&rollback);
        let (snapshot, previous, lock) = (rollback.snapshot, rollback.course.previous, archive.0.clone());
        self.offload(move || Ok(lock.go_on_from(snapshot)?)).await?;
        self.launcher.headway.return_to(snapshot);
        if rollback.course.cuts_back {
            self.cut_back(snapshot::cut_off::within(archive.path())).await?;
        }
        self.begin_interval(move |journal| {
            let interval = journal.begin(snapshot, previous)?;
            // The next snapshot tries again.
            let _ = journal.prune(0);
            Ok(interval)
        })
        .await?;
        // The user allowed it for that snapshot.
        self.launcher.is_forced = false;
        Ok(())
    }

    fn say_what_was_undone(&mut self, rollback: &Rollback) {
        let files =
            list(rollback.differences.iter().map(|it| it.path.display().to_string()), rollback.unlisted);
        let kept = match &rollback.cut_off[..] {
            [] => String::new(),
            [only] => format!(", and what they held is kept in {}", only.display()),
            [first, ..] => format!(", and what they held is kept in {} and its like", first.display()),
        };
        self.launcher
            .console
            .say(format!("these files are taken back to {}{kept}:{files}", rollback.destination()));
    }

    fn name_changed_files(&mut self, rollback: &Rollback) {
        let changed = rollback.open_files.values().flat_map(|files| &files.changed_in_place);
        let exempt = &self.launcher.plan.survival.no_rollback;
        // With a journal, what differs in an output is another's doing, and meant to stay.
        let is_news = |(path, is_input): &&(_, bool)| {
            (*is_input || rollback.course.cuts_back) && !is_within(Path::new(path), exempt)
        };
        let changed =
            BTreeSet::from_iter(changed.filter(is_news).map(|(path, _)| path.display().to_string()));
        if !changed.is_empty() {
            let heading =
                "these files may have been changed in place since the snapshot, which cannot be undone";
            self.launcher.console.say(format!("{heading}:{}", list(changed.into_iter(), 0)));
        }
    }

    async fn cut_back(&mut self, keep_in: PathBuf) -> Result<(), Halt> {
        let (mut cuts, exempt) = (Vec::new(), self.launcher.plan.survival.no_rollback.clone());
        for answer in self.take_all(&Step::CutBack(keep_in, exempt)).await?.answers.into_values() {
            let Answer::Cut(its_cuts) = answer else { continue };
            cuts.extend(its_cuts);
        }
        if !cuts.is_empty() {
            let heading = "these files are cut back to their length at the snapshot";
            self.launcher.console.say(format!("{heading}:{}", list(cuts.into_iter(), 0)));
        }
        Ok(())
    }
}

fn is_within(path: &Path, roots: &[PathBuf]) -> bool {
    roots.iter().any(|root| path.starts_with(root))
}

/// The first few of `items`, each on a line of its own. There are `more` beyond them.
fn list(items: impl ExactSizeIterator<Item = String>, more: usize) -> String {
    let more = Some(more + items.len().saturating_sub(MAX_NAMED)).filter(|&more| more > 0);
    let lines = items.take(MAX_NAMED).chain(more.map(|more| format!("and {more} more")));
    lines.map(|line| format!("\n  {}", line.replace('\n', "\\n"))).collect()
}
