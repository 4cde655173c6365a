//! Decides how the job's files can get back to a snapshot, from what its journal has.

use coordinator::task::Route;
use journal::{Journal, Usage};
use proto::text::typed;
use proto::{Error, Kind};
use snapshot::Snapshot;

/// The way to `snapshot`, or else to the job's start. `unrecorded` is an interval that is known to lack a change.
/// Unless it `is_forced`, a snapshot that has lost its journal gives the reason why it cannot be used.
pub(crate) fn to(
    journal: &Journal,
    snapshot: Option<&Snapshot>,
    unrecorded: Option<u64>,
    is_forced: bool,
) -> Result<Route, Error> {
    let had_no_journal = snapshot.is_none_or(|snapshot| snapshot.manifest.version == 1);
    let why = match journal.since(snapshot.map_or(0, |snapshot| snapshot.seq)) {
        // What a file has gained while the job stood still is someone else's.
        chain if snapshot.is_some_and(Snapshot::is_final) => {
            return Ok(Route { previous: chain.ok().and_then(|chain| chain.previous), ..Route::default() });
        }
        Ok(chain) if unrecorded.is_some_and(|interval| chain.intervals.contains(&interval)) => {
            format!("{} is incomplete", journal.path().display())
        }
        Ok(chain) if chain.is_whole || had_no_journal => {
            let cuts_back = !chain.is_whole && snapshot.is_some();
            let (intervals, previous) = (chain.intervals, chain.previous);
            return Ok(Route { intervals, previous, cuts_back, forced_despite: None });
        }
        _ if journal.id().is_some() && !journal.has_changes() => return Ok(Route::default()),
        Ok(chain) if chain.intervals.is_empty() => format!("{} is missing", journal.path().display()),
        _ if snapshot.is_some_and(Snapshot::is_superseded) => {
            "they have been taken back to an earlier snapshot since".into()
        }
        Ok(_) => format!("{} does not lead to it", journal.path().display()),
        Err(error) => error.to_string(),
    };
    without_journal(snapshot, why, is_forced)
}

/// The same, but the intervals are read through.
pub(crate) fn verified(
    journal: &Journal,
    snapshot: Option<&Snapshot>,
    unrecorded: Option<u64>,
    is_forced: bool,
) -> Result<(Route, Usage), Error> {
    let route = to(journal, snapshot, unrecorded, is_forced)?;
    match Usage::read(journal, &route.intervals) {
        Ok(usage) => Ok((route, usage)),
        Err(error) => Ok((without_journal(snapshot, error.to_string(), is_forced)?, Usage::default())),
    }
}

fn without_journal(snapshot: Option<&Snapshot>, why: String, is_forced: bool) -> Result<Route, Error> {
    match snapshot {
        Some(_) if is_forced => Ok(Route { cuts_back: true, forced_despite: Some(why), ..Route::default() }),
        Some(Snapshot { seq, path, .. }) => {
            let help = format!(
                "`rankrun restart {} --force` goes on from it even so, and only cuts open files back",
                typed(path)
            );
            Err(Error::new(Kind::Damaged, format!("the job's files cannot be taken back to snapshot {seq}"))
                .because(why)
                .help(help))
        }
        None => Err(Error::new(Kind::Damaged, why)),
    }
}
