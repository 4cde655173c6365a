//! Refuses a checkpoint directory that was copied or moved along with the job's files.
//!
//! A snapshot knows files by their absolute paths, and so do the ranks' memories. Copying a job's directory therefore
//! gives a second checkpoint directory for the same files, with a journal that knows nothing of the first's later runs.

use std::path::Path;

use journal::Journal;
use proto::text::typed;
use proto::{Error, Spec};
use snapshot::storage::is_url;

use crate::checkpoint_dir::CheckpointDir;
use crate::saved::Record;

/// `record` is of the snapshot to go on from, unless the job goes back to its start.
pub(super) fn require_original(checkpoints: &CheckpointDir, record: Option<&Record>) -> Result<(), Error> {
    let (copy, journal, spec) = (checkpoints.path(), checkpoints.journal(), record.map(Record::spec));
    let directory = spec.as_ref().and_then(|spec| spec.job.programs.first()?.directory.canonicalize().ok());
    // Format 1 has no journal, and the path as the user gave it.
    let as_given = || Some(directory.as_ref()?.join(record?.named_directory()?));
    let original = journal.home().or_else(as_given).filter(|_| !is_url(copy));
    let original = original.and_then(|path| path.canonicalize().ok());
    let Some(original) = original
        .filter(|original| is_another(original, copy) && is_same_job(original, &journal, spec.as_ref()))
    else {
        return Ok(());
    };
    let has_come_along =
        |directory: &Path| original.strip_prefix(directory).is_ok_and(|within| copy.ends_with(within));
    let writes = journal.has_changes() || Journal::within(&original).has_changes();
    if spec.as_ref().is_some_and(Spec::saves_itself)
        || !writes && !directory.as_deref().is_some_and(has_come_along)
    {
        return Ok(());
    }
    let (copy, shown, typed) = (copy.display(), original.display(), typed(&original));
    Err(Error::launcher(format!(
        "{copy} is a copy of {shown}, and its job would change the files of that one, which it knows by their paths"
    )).help(format!(
        "run `rankrun restart {typed}`; to go on from the copy, first move {typed} away, and put the job's files where they were"
    )))
}

/// Refuses a job whose working directory has been moved, and its checkpoint directory with it.
pub(super) fn require_in_place(checkpoints: &CheckpointDir, spec: &Spec) -> Result<(), Error> {
    let home = checkpoints.journal().home().unwrap_or_default();
    let Some(gone) =
        spec.job.programs.iter().map(|it| &it.directory).find(|it| !it.exists() && !spec.saves_itself())
    else {
        return Ok(());
    };
    let has_moved = |(old, new): &(&Path, &Path)| {
        old.parent().is_some_and(Path::exists)
            && !old.exists()
            && gone.strip_prefix(old).is_ok_and(|rest| new.join(rest).is_dir())
    };
    home.ancestors().zip(checkpoints.path().ancestors()).find(has_moved).map_or(Ok(()), |(old, new)| {
        let help = format!(
            "run `ln -s {} {} && rankrun restart {}`",
            typed(new),
            typed(old),
            typed(checkpoints.path())
        );
        Err(Error::launcher(format!(
            "the job ran in {}, and knows its files by their paths there",
            gone.display()
        ))
        .help(help))
    })
}

fn is_another(one: &Path, other: &Path) -> bool {
    let identity = |path| sys::stat::Stat::of(path).ok().map(|stat| stat.identity);
    identity(one) != identity(other)
}

/// The original may have been moved away, and its place used again.
fn is_same_job(original: &Path, journal: &Journal, spec: Option<&Spec>) -> bool {
    if let id @ Some(_) = journal.id() {
        return Journal::within(original).id() == id;
    }
    let newest =
        snapshot::Catalog::open(original).and_then(|it| it.newest_good(None, snapshot::Verify::Metadata));
    let theirs = newest.ok().and_then(|newest| Record::read(&newest.good?).ok());
    theirs.zip(spec).is_some_and(|(theirs, ours)| theirs.spec().job.id == ours.job.id)
}
