//! The keeper's part in taking the job's files back: it plans and carries out this host's share.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use journal::{Journal, Plan, Rollback, Sighting};

use super::Keeping;
use super::checkpoint::reporter;
use crate::checkpoint::{Answer, JournalPiece, MAX_LISTED, Setback, Step, Undo};
use crate::failure::{problem, reason};

const WHAT: &str = "cannot take the job's files back";

#[derive(Default)]
pub(super) enum Undoing {
    #[default]
    Idle,
    Planned {
        plan: Box<Plan>,
        journal: Journal,
        /// For the rollback's progress.
        file: PathBuf,
        cut_off: PathBuf,
    },
    /// An earlier keeper has begun it.
    Found(Box<Rollback>),
    Begun(Box<Rollback>),
    Kept(Box<Rollback>),
}

impl Undoing {
    /// Puts the files as they were, if the restart has failed.
    pub fn reverse(&mut self) {
        if let Self::Begun(rollback) = std::mem::take(self) {
            // Whatever is left undone, the next restart finds and goes on with.
            let _ = rollback.take_back();
        }
    }

    /// The ranks are about to run.
    pub fn close(&mut self) {
        if let Self::Kept(rollback) = std::mem::take(self) {
            // Its name is that of an interval which is past.
            let _ = rollback.close();
        }
    }
}

/// Where a host that does not share the checkpoint directory keeps what it displaces.
pub(super) fn cut_off_at_home() -> Option<PathBuf> {
    std::env::home_dir().map(|home| home.join("rankrun-cut-off"))
}

impl Keeping<'_> {
    pub(super) fn take_undo_step(&mut self, step: Step) -> Result<Answer, Setback> {
        match step {
            Step::Look(paths) => {
                Ok(Answer::Seen(paths.iter().map(|path| Sighting::of(path.as_ref())).collect()))
            }
            Step::PlanUndo(undo) => self.plan_undo(undo),
            Step::DownloadJournal(pieces) => {
                let journal = self.downloaded_journal()?;
                let stored = pieces.iter().try_for_each(|piece| store(piece, journal.path()));
                let help = "set TMPDIR to a directory with room";
                stored
                    .map(|()| Answer::Done)
                    .map_err(|error| Setback::Failed(problem(WHAT, reason(&error), help)))
            }
            Step::Undo => self.undo().map_err(|error| Setback::of_journal(WHAT, error)),
            _ => {
                self.undoing = match std::mem::take(&mut self.undoing) {
                    Undoing::Begun(rollback) => {
                        rollback.detach_cut_off();
                        Undoing::Kept(rollback)
                    }
                    _ => Undoing::Idle,
                };
                Ok(Answer::Done)
            }
        }
    }

    fn downloaded_journal(&mut self) -> Result<Journal, Setback> {
        Ok(Journal::within(&self.scratch().map_err(|error| Setback::of(WHAT, error))?))
    }

    fn plan_undo(&mut self, undo: Undo) -> Result<Answer, Setback> {
        // The ranks of an earlier life must be gone, and their leftovers with them.
        self.claim().map_err(Setback::Failed)?;
        let host = self.host.map_or(0, |host| host.0);
        let (journal, file, cut_off) = match undo.journal.open() {
            Some(journal) => {
                let file = journal.rollback_file(undo.newest, host);
                (journal, file, undo.journal.directory.join("cut-off"))
            }
            None if !undo.is_downloaded => return Ok(Answer::Lacking),
            None => {
                let why = "this host has no home directory in which to keep what that displaces";
                let cut_off =
                    cut_off_at_home().ok_or_else(|| Setback::Failed(problem(WHAT, why, "set HOME")))?;
                let id = undo.journal.id.as_ref().unwrap_or(&self.spec.id);
                let file = cut_off.join(format!(".rollback-{id}-{}-{host}", undo.newest));
                (self.downloaded_journal()?, file, cut_off)
            }
        };

        let failed = |error| Setback::of_journal(WHAT, error);
        match Rollback::unfinished(&journal, &file).map_err(failed)? {
            Some(rollback) if rollback.serves(&undo.share, &undo.options) => {
                let answer = describe(rollback.plan());
                self.undoing = Undoing::Found(rollback.into());
                return Ok(answer);
            }
            Some(rollback) if undo.is_dry_run && rollback.has_touched_files() => {
                let why = "a restart with another --seq or --no-rollback was cut short while it did so";
                return Err(Setback::Failed(problem(
                    WHAT,
                    why,
                    "a real restart first reverses what that one did",
                )));
            }
            Some(rollback) if !undo.is_dry_run => rollback.take_back().map_err(failed)?,
            _ => {}
        }
        let mut plan =
            Plan::new(&journal, &undo.share, &undo.options, &self.checkpoints.in_image).map_err(failed)?;
        plan.excuse(&self.checkpoints.remade);
        let (answer, cut_off) = (describe(&plan), self.free_name_in(&cut_off, undo.snapshot));
        self.undoing = Undoing::Planned { plan: plan.into(), journal, file, cut_off };
        Ok(answer)
    }

    fn free_name_in(&self, cut_off: &Path, snapshot: u64) -> PathBuf {
        let mut name =
            if snapshot == 0 { "after-start".into() } else { format!("after-snapshot-{snapshot}") };
        if let Some(host) = self.host.filter(|_| self.spec.placement.hosts().len() > 1) {
            name += &format!("-host-{}", host.0);
        }
        let mut names = (1u64..).map(|number| cut_off.join(format!("{name}.{number}")));
        names.find(|path| !path.exists()).unwrap_or_default()
    }

    fn undo(&mut self) -> Result<Answer, journal::Error> {
        let mut rollback = match std::mem::take(&mut self.undoing) {
            Undoing::Planned { plan, journal, file, cut_off }
                if !plan.is_empty() && plan.conflicts().is_empty() =>
            {
                Rollback::begin(*plan, &journal, &file, cut_off)?.into()
            }
            Undoing::Found(rollback) => rollback,
            _ => return Ok(Answer::Undone(None)),
        };
        let outcome = rollback.finish(&mut reporter(self.channel));
        let answer = Answer::Undone(rollback.cut_off().map(Into::into));
        self.undoing = Undoing::Begun(rollback);
        outcome.map(|()| answer)
    }
}

fn describe(plan: &Plan) -> Answer {
    let mut differences = plan.differences();
    let count = differences.len();
    differences.truncate(MAX_LISTED);
    Answer::Planned {
        differences,
        count,
        conflicts: plan.conflicts().iter().take(MAX_LISTED).cloned().collect(),
    }
}

fn store(piece: &JournalPiece, journal: &Path) -> io::Result<()> {
    let path = journal.join(&piece.path);
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(journal))?;
    // An earlier piece may have left it read-only.
    let _ = fs::set_permissions(&path, Permissions::from_mode(0o600));
    let mut file = File::options().create(true).append(true).open(path)?;
    file.write_all(&piece.bytes)?;
    file.set_modified(piece.modified)?;
    file.set_permissions(Permissions::from_mode(piece.mode))
}
