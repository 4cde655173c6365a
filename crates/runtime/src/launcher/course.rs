//! Decides how the job's files can get back to a snapshot, from what its journal has.

use journal::{Journal, Usage};
use snapshot::Snapshot;

use crate::failure::typed;

#[derive(Debug, Default)]
pub(super) struct Course {
    /// What there is to undo, newest first.
    pub intervals: Vec<u64>,
    /// The interval that led up to the snapshot.
    pub previous: Option<u64>,
    /// Whether open files are cut back to their old lengths too, since the journal does not reach the snapshot.
    pub cuts_back: bool,
    /// What is wrong with the journal, if the user has asked to go on even so.
    pub forced_despite: Option<String>,
}

impl Course {
    /// The way to `snapshot`, or else to the job's start. `unrecorded` is an interval that is known to lack a change.
    /// Unless it `is_forced`, a snapshot that has lost its journal gives the reason why it cannot be used.
    pub fn to(
        journal: &Journal,
        snapshot: Option<&Snapshot>,
        unrecorded: Option<u64>,
        is_forced: bool,
    ) -> Result<Self, String> {
        let had_no_journal = snapshot.is_none_or(|snapshot| snapshot.manifest.version == 1);
        let why = match journal.since(snapshot.map_or(0, |snapshot| snapshot.seq)) {
            // What a file has gained while the job stood still is someone else's.
            chain if snapshot.is_some_and(Snapshot::is_final) => {
                return Ok(Self { previous: chain.ok().and_then(|chain| chain.previous), ..Self::default() });
            }
            Ok(chain) if unrecorded.is_some_and(|interval| chain.intervals.contains(&interval)) => {
                format!("{} is incomplete", journal.path().display())
            }
            Ok(chain) if chain.is_whole || had_no_journal => {
                let cuts_back = !chain.is_whole && snapshot.is_some();
                let (intervals, previous) = (chain.intervals, chain.previous);
                return Ok(Self { intervals, previous, cuts_back, forced_despite: None });
            }
            _ if journal.id().is_some() && !journal.has_changes() => return Ok(Self::default()),
            Ok(chain) if chain.intervals.is_empty() => format!("{} is missing", journal.path().display()),
            _ if snapshot.is_some_and(Snapshot::is_superseded) => {
                "they have been taken back to an earlier snapshot since".into()
            }
            Ok(_) => format!("{} does not lead to it", journal.path().display()),
            Err(error) => error.to_string(),
        };
        Self::without_journal(snapshot, why, is_forced)
    }

    /// The same, but the intervals are read through.
    pub fn verified(
        journal: &Journal,
        snapshot: Option<&Snapshot>,
        unrecorded: Option<u64>,
        is_forced: bool,
    ) -> Result<(Self, Usage), String> {
        let course = Self::to(journal, snapshot, unrecorded, is_forced)?;
        match Usage::read(journal, &course.intervals) {
            Ok(usage) => Ok((course, usage)),
            Err(error) => {
                Ok((Self::without_journal(snapshot, error.to_string(), is_forced)?, Usage::default()))
            }
        }
    }

    fn without_journal(snapshot: Option<&Snapshot>, why: String, is_forced: bool) -> Result<Self, String> {
        match snapshot {
            Some(_) if is_forced => {
                Ok(Self { cuts_back: true, forced_despite: Some(why), ..Self::default() })
            }
            Some(Snapshot { seq, path, .. }) => Err(format!(
                "the job's files cannot be taken back to snapshot {seq}: {why}\n  \
                 help: `rankrun restart {} --force` goes on from it even so, and only cuts open files back",
                typed(path),
            )),
            None => Err(why),
        }
    }
}
