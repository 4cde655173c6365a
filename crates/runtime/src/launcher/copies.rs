//! Refuses a checkpoint directory that was copied or moved along with the job's files.
//!
//! A snapshot knows files by their absolute paths, and so do the ranks' memories. Copying a job's directory therefore
//! gives a second checkpoint directory for the same files, with a journal that knows nothing of the first's later runs.

use std::path::Path;

use journal::Journal;

use super::archive::{Archive, Origin};
use crate::failure::{Failure, typed};

/// `origin` is the snapshot to go on from, unless the job goes back to its start.
pub(super) fn require_original(archive: &Archive, origin: Option<&Origin>) -> Result<(), Failure> {
    let (copy, journal) = (archive.path(), archive.journal());
    let plan = origin.map(|origin| &origin.record.plan);
    let directory =
        plan.and_then(|plan| plan.spec.programs.first()).and_then(|it| it.directory.canonicalize().ok());
    // Format 1 has no journal, and the path as the user gave it.
    let as_given = || Some(directory.as_ref()?.join(plan?.survival.directory.as_ref()?));
    let original = journal.home().or_else(as_given).and_then(|path| path.canonicalize().ok());
    let Some(original) =
        original.filter(|original| is_another(original, copy) && is_same_job(original, archive, origin))
    else {
        return Ok(());
    };
    let has_come_along =
        |directory: &Path| original.strip_prefix(directory).is_ok_and(|within| copy.ends_with(within));
    let writes = journal.has_changes() || Journal::within(&original).has_changes();
    if plan.is_some_and(|plan| plan.spec.saves_itself)
        || !writes && !directory.as_deref().is_some_and(has_come_along)
    {
        return Ok(());
    }
    Err(Failure::launcher(format!(
        "{} is a copy of {}, and its job would change the files of that one, which it knows by their paths\n  \
         help: run `rankrun restart {2}`; to go on from the copy, first move {2} away, and put the job's files where they were",
        copy.display(),
        original.display(),
        typed(&original),
    )))
}

/// Refuses a job whose working directory has been moved, and its checkpoint directory with it.
pub(super) fn require_in_place(archive: &Archive, origin: &Origin) -> Result<(), Failure> {
    let (spec, home) = (&origin.record.plan.spec, archive.journal().home().unwrap_or_default());
    let Some(gone) =
        spec.programs.iter().map(|it| &it.directory).find(|it| !it.exists() && !spec.saves_itself)
    else {
        return Ok(());
    };
    let has_moved = |(old, new): &(&Path, &Path)| {
        old.parent().is_some_and(Path::exists)
            && !old.exists()
            && gone.strip_prefix(old).is_ok_and(|rest| new.join(rest).is_dir())
    };
    home.ancestors().zip(archive.path().ancestors()).find(has_moved).map_or(Ok(()), |(old, new)| {
        Err(Failure::launcher(format!(
            "the job ran in {}, and knows its files by their paths there\n  help: run `ln -s {} {} && rankrun restart {}`",
            gone.display(),
            typed(new),
            typed(old),
            typed(archive.path()),
        )))
    })
}

fn is_another(one: &Path, other: &Path) -> bool {
    let identity = |path| sys::stat::Stat::of(path).ok().map(|stat| stat.identity);
    identity(one) != identity(other)
}

/// The original may have been moved away, and its place used again.
fn is_same_job(original: &Path, archive: &Archive, origin: Option<&Origin>) -> bool {
    if let id @ Some(_) = archive.journal().id() {
        return Journal::within(original).id() == id;
    }
    let newest =
        snapshot::Catalog::open(original).and_then(|it| it.newest_good(None, snapshot::Verify::Metadata));
    let theirs = newest.ok().and_then(|newest| Origin::of(newest.good?).ok());
    theirs.zip(origin).is_some_and(|(theirs, ours)| theirs.record.plan.spec.id == ours.record.plan.spec.id)
}
