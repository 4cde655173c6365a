//! The keeper's part in taking the job's files back: it plans and carries out this host's share.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use journal::{Journal, Plan, Rollback, Share};
use proto::Error;
use proto::request::{Access, Cut, JournalPiece, MAX_LISTED, PlanUndo, UndoPlan};
use proto::text::reason;
use snapshot::Workspace;

use super::session::Session;
use crate::checkpoints;
use crate::reply::ReplyTo;

const WHAT: &str = "cannot take the job's files back";

#[derive(Default)]
pub(super) enum Undo {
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

/// Where this host keeps what going back displaces: in the checkpoint directory if it `shares` that, or else at home.
fn cut_off(session: &Session, shares: bool) -> Result<PathBuf, Error> {
    if shares {
        return checkpoints::directory(session.spec()).map(snapshot::cut_off::within);
    }
    Ok(snapshot::cut_off::at_home())
}

/// Cuts files back to their `lengths`. Nothing is cut before its tail is safe.
pub(super) fn cut_back(session: &Session, lengths: Vec<(OsString, u64)>) -> Result<Vec<Cut>, Error> {
    let keep_in = cut_off(session, !session.has_scratch())?;
    let cut = |path: &Path, length| {
        // Another host may have the same disk, and have been quicker.
        if sys::stat::Stat::fresh(path)?.size <= length {
            return Ok(None);
        }
        let file = File::options().read(true).write(true).open(path)?;
        let (kept_as, bytes) = snapshot::cut_off::keep_tail(&file, length, path, &keep_in)?;
        file.set_len(length).map(|()| Some(Cut { file: path.into(), bytes, kept_as: kept_as.into() }))
    };
    let cuts = lengths.iter().map(|(path, length)| {
        cut(path.as_ref(), *length).map_err(Error::cannot(format!("cut {} back", path.display())))
    });
    cuts.filter_map(Result::transpose).collect()
}

/// Adds to this host's copy of the journal.
pub(super) fn download(session: &mut Session, pieces: &[JournalPiece]) -> Result<(), Error> {
    let journal = downloaded_journal(session)?;
    let stored = pieces.iter().try_for_each(|piece| store(piece, journal.path()));
    stored.map_err(|error| Error::failed(WHAT, reason(&error), "set TMPDIR to a directory with room"))
}

/// Makes this host's copy of the journal from the job's object store.
fn fetch(session: &mut Session, share: &Share) -> Result<(), Error> {
    let scratch = session.scratch().map_err(|error| Error::of_engine(WHAT, error))?;
    let journal = Journal::of(&Workspace::mirrored(&scratch, session.storage()?));
    share.intervals().try_for_each(|interval| journal.fetch_interval(interval)).map_err(failed)
}

fn downloaded_journal(session: &mut Session) -> Result<Journal, Error> {
    Ok(Journal::within(&session.scratch().map_err(|error| Error::of_engine(WHAT, error))?))
}

fn failed(error: journal::Error) -> Error {
    Error::of_journal(WHAT, error)
}

impl Undo {
    /// `in_image` are the files that the restore will make, and `remade` those of them that are gone now.
    pub fn plan(
        &mut self,
        session: &mut Session,
        PlanUndo { target, share, is_downloaded }: &PlanUndo,
        (in_image, remade): (&[PathBuf], &[PathBuf]),
    ) -> Result<Access<UndoPlan>, Error> {
        // The ranks of an earlier attempt must be gone, and their files with them.
        session.claim()?;
        let (spec, host) = (session.spec().clone(), session.host().map_or(0, |host| host.0));
        let (journal, file, cut_off) =
            match checkpoints::shared_journal(checkpoints::directory(&spec)?, &target.journal) {
                Some(journal) => {
                    let file = journal.rollback_file(target.newest, host);
                    (journal, file, cut_off(session, true)?)
                }
                None if !is_downloaded && spec.attempt.object_store.is_none() => return Ok(Access::Lacking),
                None => {
                    if !is_downloaded {
                        fetch(session, share)?;
                    }
                    let (cut_off, id) =
                        (cut_off(session, false)?, target.journal.as_ref().unwrap_or(&spec.job.id));
                    let file = cut_off.join(format!(".rollback-{id}-{}-{host}", target.newest));
                    (downloaded_journal(session)?, file, cut_off)
                }
            };

        match Rollback::unfinished(&journal, &file).map_err(failed)? {
            Some(rollback) if rollback.serves(share, &target.options) => {
                let described = describe(rollback.plan());
                *self = Self::Found(rollback.into());
                return Ok(described);
            }
            Some(rollback) if target.is_dry_run && rollback.has_touched_files() => {
                let why = "a restart with another --seq or --no-rollback was cut short while it did so";
                return Err(Error::failed(WHAT, why, "a real restart first reverses what that one did"));
            }
            Some(rollback) if !target.is_dry_run => rollback.take_back().map_err(failed)?,
            _ => {}
        }
        let mut plan = Plan::new(&journal, share, &target.options, in_image).map_err(failed)?;
        plan.excuse(remade);
        let host = Some(host).filter(|_| spec.job.placement.hosts().len() > 1);
        let (described, cut_off) = (describe(&plan), free_name_in(&cut_off, target.snapshot, host));
        *self = Self::Planned { plan: plan.into(), journal, file, cut_off };
        Ok(described)
    }

    /// Returns where it has kept what it displaced, if anything.
    pub fn carry_out(&mut self, session: &mut Session, reply_to: ReplyTo) -> Result<Option<OsString>, Error> {
        let mut rollback = match std::mem::take(self) {
            Self::Planned { plan, journal, file, cut_off }
                if !plan.is_empty() && plan.conflicts().is_empty() =>
            {
                Rollback::begin(*plan, &journal, &file, cut_off).map_err(failed)?.into()
            }
            Self::Found(rollback) => rollback,
            _ => return Ok(None),
        };
        let outcome = rollback.finish(&mut session.progress(reply_to));
        let kept_in = rollback.cut_off().map(Into::into);
        *self = Self::Begun(rollback);
        outcome.map(|()| kept_in).map_err(failed)
    }

    /// The restart can no longer fail.
    pub fn keep(&mut self) {
        if let Self::Begun(rollback) = std::mem::take(self) {
            rollback.detach_cut_off();
            *self = Self::Kept(rollback);
        }
    }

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
            // A file that stays does no harm, since it is named after an interval which is past.
            let _ = rollback.close();
        }
    }
}

fn free_name_in(cut_off: &Path, snapshot: u64, host: Option<u32>) -> PathBuf {
    let mut name = if snapshot == 0 { "after-start".into() } else { format!("after-snapshot-{snapshot}") };
    name.extend(host.map(|host| format!("-host-{host}")));
    let mut names = (1u64..).map(|number| cut_off.join(format!("{name}.{number}")));
    names.find(|path| !path.exists()).unwrap_or_default()
}

fn describe(plan: &Plan) -> Access<UndoPlan> {
    let mut differences = plan.differences();
    let unlisted = differences.len().saturating_sub(MAX_LISTED);
    differences.truncate(MAX_LISTED);
    let conflicts = plan.conflicts().iter().take(MAX_LISTED).cloned().collect();
    Access::Done(UndoPlan { differences, unlisted, conflicts })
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
