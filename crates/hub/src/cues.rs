//! Passes the steps of a snapshot on to the programs that take part in it, and tallies their answers.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;

use plan::{Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::protocol::{Cue, FIRST_TOOL, Facts, Heeded, Hindrance, Mode, Notice, Sequel};
use crate::{Hub, Output};

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Cues {
    serial: u64,
    /// The last one, while a snapshot is under way.
    current: Option<Cue>,
    /// The ranks that take part in that snapshot.
    cast: BTreeSet<Rank>,
    /// Those whose answer is due, and what the others have said, until it has been given out.
    due: Option<(BTreeSet<Rank>, Tally)>,
    /// A rank that has taken a new say which the snapshot does not allow for.
    latecomer: Option<Rank>,
}

/// What came of a cue on one host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    /// Whether any rank there takes part.
    pub has_cast: bool,
    /// The most safe points that one of them has reached.
    pub safe_points: u64,
    /// Whether one of them has hooks that are to hear what follows.
    pub has_hooks: bool,
    /// Whether one of them waits until the snapshot is durable.
    pub awaits_commit: bool,
    /// The first that could not do as asked.
    pub hindrance: Option<(Rank, Hindrance)>,
    /// Those that had not answered when their time was up.
    pub missing: RankSet,
}

impl Tally {
    /// That of two hosts together. A hindrance that lasts counts for more than one that passes.
    pub fn merge(self, other: Self) -> Self {
        let hindrances = self.hindrance.into_iter().chain(other.hindrance);
        Self {
            has_cast: self.has_cast || other.has_cast,
            safe_points: self.safe_points.max(other.safe_points),
            has_hooks: self.has_hooks || other.has_hooks,
            awaits_commit: self.awaits_commit || other.awaits_commit,
            hindrance: hindrances.min_by_key(|(_, hindrance)| matches!(hindrance, Hindrance::Busy(_))),
            missing: RankSet::of_runs(self.missing.runs().chain(other.missing.runs())),
        }
    }
}

impl Cues {
    /// Whether `rank` takes part in a snapshot whose hooks are still to come.
    fn is_on_the_way(&self, rank: Rank) -> bool {
        self.cast.contains(&rank) && matches!(self.current, Some(Cue::Count | Cue::Gather(_)))
    }

    /// Where all ranks take part, one that attaches late must not pass the safe point that the others are at.
    pub fn for_newcomer(&self, rank: Rank, facts: &Facts) -> Option<(u64, Cue)> {
        let cue = self.current.clone().filter(|_| facts.mode == Some(Mode::App) && self.is_on_the_way(rank));
        cue.map(|cue| (self.serial, cue))
    }
}

impl Hub {
    /// Gives a cue to the ranks that take part. Each gets its own directory below that of [`Cue::Prepare`].
    ///
    /// With `is_awaited`, one [`Output::Tally`] follows: when all have answered, one is hindered, or [`Self::hurry`] says.
    pub fn cue(&mut self, cue: Cue, is_awaited: bool) {
        let cues = &mut self.cues;
        if cue == Cue::Count {
            let all = self.facts.mode == Some(Mode::App);
            let cast = self
                .residents
                .range(..Rank(FIRST_TOOL))
                .filter(|(_, it)| it.ending.is_none() && (all || it.is_engaged));
            (cues.cast, cues.latecomer) = (cast.map(|(&rank, _)| rank).collect(), None);
        }
        let late = cues.latecomer.filter(|_| matches!(cue, Cue::Gather(_)));
        let hindrance = late.map(|rank| (rank, Hindrance::Busy("is setting up its hooks".into())));
        let tally = Tally { has_cast: !cues.cast.is_empty(), hindrance, ..Tally::default() };
        cues.due = is_awaited.then(|| (cues.cast.clone(), tally));
        cues.serial += 1;
        let (serial, cast) = (cues.serial, cues.cast.clone());
        cues.current = (!matches!(cue, Cue::Resume(_))).then(|| cue.clone());
        cues.cast.retain(|_| cues.current.is_some());
        for rank in cast {
            let cue = match &cue {
                Cue::Prepare(Some(parent)) => {
                    Cue::Prepare(Some(Path::new(parent).join(rank.to_string()).into()))
                }
                cue => cue.clone(),
            };
            if self.residents.get(&rank).is_some_and(|resident| resident.principal.is_some()) {
                self.tell_rank(rank, &Notice::Cue(serial, cue));
            } else if !matches!(cue, Cue::Gather(_)) {
                self.excuse(rank, false);
            }
        }
        self.give_tally(false);
    }

    /// Lets the ranks that took part in the snapshot go on, now that they are restored.
    pub fn release(&mut self, environment: impl Fn(Rank) -> Vec<(OsString, OsString)>) {
        let Cues { serial, cast, .. } = std::mem::take(&mut self.cues);
        self.cues.serial = serial + 1;
        for rank in cast {
            self.tell_rank(rank, &Notice::Cue(serial + 1, Cue::Resume(Sequel::Restart(environment(rank)))));
        }
    }

    /// Gives the tally that is due, if any is, without waiting further.
    pub fn hurry(&mut self) {
        self.give_tally(true);
    }

    /// The ranks that take part in the snapshot that is under way.
    pub fn cast(&self) -> RankSet {
        self.cues.cast.iter().copied().collect()
    }

    /// A rank that has added a hook or begun a critical section too late for the snapshot that is under way.
    pub fn latecomer(&self) -> Option<Rank> {
        self.cues.latecomer
    }

    /// A snapshot that `rank` is on its way to serves its wish.
    pub(crate) fn wish(&mut self, rank: Rank) {
        if !self.cues.is_on_the_way(rank) {
            self.outputs.push_back(Output::Wish);
        }
    }

    pub(crate) fn engage(&mut self, rank: Rank) {
        self.residents.entry(rank).and_modify(|resident| resident.is_engaged = true);
        if rank.0 < FIRST_TOOL && !self.cues.is_on_the_way(rank) {
            self.cues.latecomer = Some(rank);
        }
    }

    pub(crate) fn heed(&mut self, rank: Rank, serial: u64, outcome: Result<Heeded, Hindrance>) {
        let Some((due, tally)) = self.cues.due.as_mut().filter(|_| serial == self.cues.serial) else {
            return;
        };
        due.remove(&rank);
        match outcome {
            Ok(heeded) => {
                tally.safe_points = tally.safe_points.max(heeded.safe_points.unwrap_or(0));
                tally.has_hooks |= heeded.has_hooks;
                tally.awaits_commit |= heeded.awaits_commit;
            }
            Err(hindrance) => tally.hindrance = Some((rank, hindrance)),
        }
        self.give_tally(false);
    }

    /// Notes that no process takes part for `rank`. Unless the rank has ended, one may yet attach.
    pub(crate) fn excuse(&mut self, rank: Rank, has_ended: bool) {
        let is_saving = matches!(self.cues.current, Some(Cue::Prepare(_) | Cue::Stow));
        let is_expected = self.facts.mode == Some(Mode::App) && !has_ended;
        if is_saving && self.cues.cast.contains(&rank) {
            let hindrance = Hindrance::Failed("has ended in the middle of the snapshot".into());
            self.heed(rank, self.cues.serial, Err(hindrance));
        } else if !is_expected && self.cues.cast.remove(&rank)
            || !matches!(self.cues.current, Some(Cue::Gather(_)))
        {
            self.heed(rank, self.cues.serial, Ok(Heeded::default()));
        }
    }

    fn give_tally(&mut self, is_overdue: bool) {
        let is_ready = |(due, tally): &mut (BTreeSet<Rank>, Tally)| {
            is_overdue || due.is_empty() || tally.hindrance.is_some()
        };
        if let Some((due, tally)) = self.cues.due.take_if(is_ready) {
            self.outputs.push_back(Output::Tally(Tally { missing: due.into_iter().collect(), ..tally }));
        }
    }
}
