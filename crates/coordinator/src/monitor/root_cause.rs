//! Decides why a job failed, and says it in one message.
//!
//! One failure sets off others, and they may be reported in any order. A lost host comes before any rank,
//! since ranks die of it. Among ranks, [`RootCause::culprit`] tells cause from consequence.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use plan::Rank;
use proto::text::quoted;
use proto::{Ending, Error, Exit, Spec};
use wire::DaemonId;

/// The most failed ranks that are compared. The first is among them, in all likelihood.
const MAX_SUSPECTS: usize = 4096;
/// The most different errors that one message lists.
const MAX_ERRORS: usize = 8;

/// What libraries say, in lower case, when the fault is a peer's.
const CONSEQUENCES: [&str; 10] = [
    "connection reset",
    "connectionreset",
    "connection closed",
    "closed by peer",
    "broken pipe",
    "brokenpipe",
    "connection refused",
    "peer has gone",
    "socket closed",
    "endpoint timeout",
];

struct Suspect {
    exit: Exit,
    is_consequence: bool,
}

#[derive(Default)]
pub(crate) struct RootCause {
    /// Why the job was stopped, if that came before anything failed.
    interruption: Option<Error>,
    errors: BTreeMap<Error, BTreeSet<DaemonId>>,
    /// Ranks that failed, or exited 0 without finalizing, in the order in which they were reported.
    suspects: Vec<Suspect>,
    /// The daemons that were still well after a rank had failed.
    cleared: BTreeSet<DaemonId>,
    has_failed: bool,
    /// Whether only an abort ends the job.
    keeps_going: bool,
    /// Once rankrun itself ends ranks, how they end means nothing.
    closed: bool,
}

impl RootCause {
    pub fn new(keeps_going: bool) -> Self {
        Self { keeps_going, ..Self::default() }
    }

    /// Whether the other ranks are to be told of this end, and go on.
    pub fn tolerates(&self, exit: &Exit) -> bool {
        self.keeps_going
            && !self.has_failed
            && !matches!(exit.ending, Ending::Abort(..))
            && (exit.ending != Ending::Status(0) || exit.unfinalized)
    }

    /// Whether the job has to be ended.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    pub fn is_interrupted(&self) -> bool {
        self.interruption.is_some()
    }

    pub fn interrupt(&mut self, error: Error) {
        if !std::mem::replace(&mut self.has_failed, true) {
            self.interruption = Some(error);
        }
    }

    pub fn host_failed(&mut self, daemon: DaemonId, error: Error) {
        if !self.cleared.contains(&daemon) {
            self.has_failed = true;
            self.errors.entry(error).or_default().insert(daemon);
        }
    }

    /// Notes the loss of a host that the job goes on without.
    pub fn host_tolerated(&mut self, daemon: DaemonId, error: Error) {
        self.errors.entry(error).or_default().insert(daemon);
    }

    /// The end of the rank that is to blame, if that is what has failed.
    pub fn blamed(&self) -> Option<&Exit> {
        self.culprit().filter(|_| self.errors.is_empty()).map(|culprit| &culprit.exit)
    }

    /// Notes that `daemon` was still well after the first failure, so that nothing which it reports later is the cause.
    pub fn clear(&mut self, daemon: DaemonId) {
        self.cleared.insert(daemon);
    }

    pub fn exited(&mut self, exit: Exit) {
        let failed = exit.ending != Ending::Status(0);
        if self.closed || !failed && !exit.unfinalized {
            return;
        }
        self.has_failed |= failed && !self.tolerates(&exit);
        // Those that merely skipped finalizing leave room for those that fail.
        let room = if failed { MAX_SUSPECTS } else { MAX_SUSPECTS / 2 };
        if self.suspects.len() < room && self.suspects.iter().all(|known| known.exit.rank != exit.rank) {
            let is_consequence = failed && looks_like_a_consequence(&exit.ending, &exit.last_words);
            self.suspects.push(Suspect { exit, is_consequence });
        }
    }

    /// Notes that others wait for `rank`, which has exited.
    pub fn missed(&mut self, rank: Rank, in_mpi: bool) {
        if !self.closed
            && !std::mem::replace(&mut self.has_failed, true)
            && self.suspects.iter().all(|known| known.exit.rank != rank)
        {
            let exit = Exit {
                rank,
                ending: Ending::Status(0),
                late: false,
                unfinalized: in_mpi,
                last_words: Bytes::new(),
            };
            self.suspects.insert(0, Suspect { exit, is_consequence: false });
        }
    }

    /// Whether all that has failed so far seems to follow from something that has not been reported yet.
    pub fn is_doubtful(&self) -> bool {
        self.interruption.is_none()
            && self.errors.is_empty()
            && self.culprit().is_some_and(|it| it.is_consequence)
    }

    pub fn close(&mut self) {
        self.closed = true;
    }

    /// The rank whose failure is least likely to follow from another's. An abort is reported while its rank
    /// lives, so an exit that is not late cannot follow from it. Among ranks that died together, the
    /// followers tend to have a status that says nothing, and to have the same one.
    fn culprit(&self) -> Option<&Suspect> {
        let mut counts = BTreeMap::<u8, usize>::new();
        self.suspects
            .iter()
            .for_each(|suspect| *counts.entry(suspect.exit.ending.kind().status()).or_default() += 1);
        self.suspects.iter().min_by_key(|Suspect { exit, is_consequence }| {
            let is_generic = matches!(exit.ending, Ending::Status(1) | Ending::Signal(libc::SIGABRT));
            (
                *is_consequence,
                exit.late,
                matches!(exit.ending, Ending::Abort(..)),
                exit.ending == Ending::Status(0),
                is_generic,
                counts[&exit.ending.kind().status()],
            )
        })
    }

    pub fn outcome(self, spec: &Spec) -> Result<(), Error> {
        if let Some(error) = self.interruption {
            return Err(error);
        }
        let met = self.errors.iter().flat_map(|(error, daemons)| daemons.iter().map(move |&it| (it, error)));
        let mut errors = spec.locate_errors(met).into_iter();
        if let Some(first) = errors.next() {
            let all = errors.by_ref().take(MAX_ERRORS - 1).fold(first, Error::and);
            return Err(match errors.len() {
                0 => all,
                more => all.and(Error::launcher(format!(
                    "and {more} more problems; `rankrun doctor` lists them by host"
                ))),
            });
        }
        self.culprit()
            .filter(|culprit| self.has_failed || culprit.exit.ending != Ending::Status(0))
            .map_or(Ok(()), |culprit| Err(blame(&culprit.exit, spec)))
    }
}

fn blame(Exit { rank, ending, unfinalized, last_words, .. }: &Exit, spec: &Spec) -> Error {
    let (more, help) = match ending {
        Ending::Status(0) if *unfinalized => (
            " while others needed it: it did not call MPI_Finalize",
            "every rank must call MPI_Finalize before it exits",
        ),
        Ending::Status(0) => {
            (" while others waited for it to join them", "if any rank calls MPI_Init, every rank must")
        }
        Ending::OutOfMemory => ("", "give the job more memory, or put fewer ranks on a host"),
        _ => ("", ""),
    };
    let host = spec.host_name(spec.daemon_of(*rank));
    let what = match (spec.job.is_script, rank) {
        // Its last words are those of its steps, and have just been shown.
        (true, Rank(0)) => format!("the script {ending}"),
        (true, _) => format!("the script's agent on {host} {ending}{}", quoted(last_words)),
        (false, _) => format!("rank {rank} on {host} {ending}{more}{}", quoted(last_words)),
    };
    Error::new(ending.kind(), what).help(help)
}

fn looks_like_a_consequence(ending: &Ending, last_words: &[u8]) -> bool {
    let mut words = String::from_utf8_lossy(last_words).to_lowercase();
    if let Ending::Abort(_, more) = ending {
        words += &more.to_lowercase();
    }
    *ending == Ending::Signal(libc::SIGPIPE) || CONSEQUENCES.iter().any(|sign| words.contains(sign))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blamed(exits: &[(Ending, bool, &'static str)]) -> Option<u32> {
        let mut cause = RootCause::default();
        for (rank, (ending, late, words)) in (0..).map(Rank).zip(exits.iter().cloned()) {
            cause.exited(Exit { rank, ending, late, unfinalized: true, last_words: words.into() });
        }
        cause.culprit().filter(|_| cause.has_failed()).map(|culprit| culprit.exit.rank.0)
    }

    #[test]
    fn the_cause_is_blamed_even_when_it_is_reported_last() {
        use Ending::{Signal, Status};
        assert_eq!(blamed(&[(Status(9), true, ""), (Status(1), false, "")]), Some(1));
        assert_eq!(blamed(&[(Status(1), false, ""), (Status(3), false, "")]), Some(1));
        assert_eq!(blamed(&[(Ending::Abort(14, String::new()), false, ""), (Status(0), false, "")]), Some(1));
        assert_eq!(
            blamed(&[(Status(7), false, ""), (Status(7), false, ""), (Status(3), false, "")]),
            Some(2)
        );
        assert_eq!(blamed(&[(Signal(libc::SIGPIPE), false, ""), (Status(1), true, "")]), Some(1));
        assert_eq!(blamed(&[(Status(1), false, "Connection reset by peer"), (Status(0), true, "")]), Some(1));
    }

    #[test]
    fn skipping_finalize_alone_is_no_failure_and_hides_none() {
        assert_eq!(blamed(&[(Ending::Status(0), false, ""), (Ending::Status(0), false, "")]), None);
        assert_eq!(
            blamed(&[(Ending::Status(0), false, ""), (Ending::Status(1), false, "bad input")]),
            Some(1)
        );
    }
}
