//! Decides why a job failed, and says it in one message.
//!
//! One failure sets off others, and they may be reported in any order. A lost host comes before any rank,
//! since ranks die of it. Among ranks, [`Verdict::culprit`] tells cause from consequence.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use plan::Rank;
use wire::{DaemonId, Ending, Exit, Problem, Spec};

use crate::failure::{self, Failure, quoted, status};

/// The most failed ranks that are compared. The first is among them, in all likelihood.
const MAX_SUSPECTS: usize = 4096;
/// The most different problems that one message lists.
const MAX_PROBLEMS: usize = 8;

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
    last_words: Bytes,
    is_consequence: bool,
}

#[derive(Default)]
pub(super) struct Verdict {
    /// Why the job was stopped, if that came before anything failed.
    interruption: Option<Failure>,
    problems: BTreeMap<Problem, BTreeSet<DaemonId>>,
    /// Ranks that failed, or exited 0 without finalizing, in the order in which they were reported.
    suspects: Vec<Suspect>,
    /// The daemons that were still well after a rank had failed.
    cleared: BTreeSet<DaemonId>,
    alarmed: bool,
    /// Whether only an abort ends the job.
    keeps_going: bool,
    /// Once rankrun itself ends ranks, how they end means nothing.
    closed: bool,
}

impl Verdict {
    pub fn new(keeps_going: bool) -> Self {
        Self { keeps_going, ..Self::default() }
    }

    /// Whether the other ranks are to be told of this end, and go on.
    pub fn tolerates(&self, exit: &Exit) -> bool {
        self.keeps_going
            && !self.alarmed
            && !matches!(exit.ending, Ending::Abort(..))
            && (exit.ending != Ending::Status(0) || exit.unfinalized)
    }

    /// Whether the job has to be ended.
    pub fn is_alarmed(&self) -> bool {
        self.alarmed
    }

    pub fn is_interrupted(&self) -> bool {
        self.interruption.is_some()
    }

    pub fn interrupt(&mut self, failure: Failure) {
        if !std::mem::replace(&mut self.alarmed, true) {
            self.interruption = Some(failure);
        }
    }

    pub fn problem(&mut self, daemon: DaemonId, problem: Problem) {
        if !self.cleared.contains(&daemon) {
            self.alarmed = true;
            self.problems.entry(problem).or_default().insert(daemon);
        }
    }

    /// Notes a problem that the job goes on in spite of.
    pub fn bear(&mut self, daemon: DaemonId, problem: Problem) {
        self.problems.entry(problem).or_default().insert(daemon);
    }

    /// The end of the rank that is to blame, if that is what has failed.
    pub fn cause(&self) -> Option<&Exit> {
        self.culprit().filter(|_| self.problems.is_empty()).map(|culprit| &culprit.exit)
    }

    pub fn clear(&mut self, daemon: DaemonId) {
        self.cleared.insert(daemon);
    }

    pub fn exited(&mut self, exit: Exit, last_words: Bytes) {
        let failed = exit.ending != Ending::Status(0);
        if self.closed || !failed && !exit.unfinalized {
            return;
        }
        self.alarmed |= failed && !self.tolerates(&exit);
        // Those that merely skipped finalizing leave room for those that fail.
        let room = if failed { MAX_SUSPECTS } else { MAX_SUSPECTS / 2 };
        if self.suspects.len() < room && self.suspects.iter().all(|known| known.exit.rank != exit.rank) {
            let is_consequence = failed && looks_like_a_consequence(&exit.ending, &last_words);
            self.suspects.push(Suspect { exit, last_words, is_consequence });
        }
    }

    /// Notes that others wait for `rank`, which has exited.
    pub fn deserted(&mut self, rank: Rank, in_mpi: bool) {
        if !self.closed
            && !std::mem::replace(&mut self.alarmed, true)
            && self.suspects.iter().all(|known| known.exit.rank != rank)
        {
            let exit = Exit { rank, ending: Ending::Status(0), late: false, unfinalized: in_mpi };
            self.suspects.insert(0, Suspect { exit, last_words: Bytes::new(), is_consequence: false });
        }
    }

    /// Whether all that has failed so far seems to follow from something that has not been reported yet.
    pub fn is_doubtful(&self) -> bool {
        self.interruption.is_none()
            && self.problems.is_empty()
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
            .for_each(|suspect| *counts.entry(status_of(&suspect.exit.ending)).or_default() += 1);
        self.suspects.iter().min_by_key(|Suspect { exit, is_consequence, .. }| {
            let is_generic = matches!(exit.ending, Ending::Status(1) | Ending::Signal(libc::SIGABRT));
            (
                *is_consequence,
                exit.late,
                matches!(exit.ending, Ending::Abort(..)),
                exit.ending == Ending::Status(0),
                is_generic,
                counts[&status_of(&exit.ending)],
            )
        })
    }

    pub fn outcome(self, spec: &Spec) -> Result<(), Failure> {
        if let Some(failure) = self.interruption {
            return Err(failure);
        }
        let mut failures = self.problems.iter().map(|(problem, daemons)| Failure::at(spec, daemons, problem));
        if let Some(mut first) = failures.next() {
            failures
                .by_ref()
                .take(MAX_PROBLEMS - 1)
                .for_each(|next| first.message += &format!("\nrankrun: {next}"));
            if let more @ 1.. = failures.len() {
                first.message +=
                    &format!("\nrankrun: and {more} more problems; `rankrun doctor` lists them by host");
            }
            return Err(first);
        }
        self.culprit()
            .filter(|culprit| self.alarmed || culprit.exit.ending != Ending::Status(0))
            .map_or(Ok(()), |culprit| Err(culprit.accuse(spec)))
    }
}

impl Suspect {
    fn accuse(&self, spec: &Spec) -> Failure {
        let Exit { rank, ending, unfinalized, .. } = &self.exit;
        let (what, help) = match ending {
            Ending::Status(0) if *unfinalized => (
                "exited with status 0 while others needed it: it did not call MPI_Finalize".to_owned(),
                "every rank must call MPI_Finalize before it exits",
            ),
            Ending::Status(0) => (
                "exited with status 0 while others waited for it to join them".to_owned(),
                "if any rank calls MPI_Init, every rank must",
            ),
            Ending::OutOfMemory => {
                (describe(ending), "give the job more memory, or put fewer ranks on a host")
            }
            _ => (describe(ending), ""),
        };
        let host = spec.host_name(spec.daemon_of(*rank));
        let details = format!("{what}{}", quoted(&self.last_words));
        Failure::new(
            status_of(ending),
            failure::explained(&format!("rank {rank} on {host} "), &details, help),
        )
    }
}

/// What a rank did, to follow its name.
pub(super) fn describe(ending: &Ending) -> String {
    match ending {
        Ending::Status(status) => format!("exited with status {status}"),
        Ending::Signal(signal) => format!("was killed by {}", sys::signal::name(*signal)),
        Ending::OutOfMemory => "was killed by the kernel, which ran out of memory".to_owned(),
        Ending::Abort(code, words) if words.is_empty() || words == "N/A" => {
            format!("aborted the job with code {code}")
        }
        Ending::Abort(code, words) => format!("aborted the job with code {code}: {words}"),
    }
}

fn status_of(ending: &Ending) -> u8 {
    match *ending {
        Ending::Status(0) => status::DESERTED,
        Ending::Status(status) => status,
        Ending::Signal(signal) => status::of_signal(signal),
        Ending::OutOfMemory => status::of_signal(libc::SIGKILL),
        // A status has eight bits, and a failure must not turn into success for that.
        Ending::Abort(code, _) => (code as u8).max(u8::from(code != 0)),
    }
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
        let mut verdict = Verdict::default();
        for (rank, (ending, late, words)) in (0..).map(Rank).zip(exits.iter().cloned()) {
            verdict.exited(Exit { rank, ending, late, unfinalized: true }, words.into());
        }
        verdict.culprit().filter(|_| verdict.is_alarmed()).map(|culprit| culprit.exit.rank.0)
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

    #[test]
    fn an_abort_code_that_is_a_multiple_of_256_still_fails() {
        assert_eq!(
            [0, 7, 256, -1].map(|code| status_of(&Ending::Abort(code, String::new()))),
            [0, 7, 1, 255]
        );
    }
}
