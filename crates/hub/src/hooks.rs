//! Passes the steps of a snapshot on to the ranks that take part in it, and sums up their answers.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;

use plan::{Rank, RankSet};

use crate::endpoints::Endpoints;
use crate::output::{HookSummary, Outbox, Output};
use crate::protocol::{FIRST_TOOL, HookFailure, HookReply, HookRequest, Notice, Resumption};
use crate::saved;

#[derive(Clone, Debug, Default)]
pub(crate) struct Hooks {
    /// The number of the last request.
    serial: u64,
    /// The last request, while a snapshot is under way.
    current: Option<HookRequest>,
    /// The ranks that take part in that snapshot.
    participants: BTreeSet<Rank>,
    /// While the owner waits for a summary: the ranks whose answer is due, and what the others have answered.
    due: Option<(BTreeSet<Rank>, HookSummary)>,
    /// A rank that has changed its hooks too late for the snapshot that is under way.
    late_rank: Option<Rank>,
}

impl Hooks {
    pub fn participants(&self) -> RankSet {
        self.participants.iter().copied().collect()
    }

    pub fn late_rank(&self) -> Option<Rank> {
        self.late_rank
    }

    /// Whether `rank` takes part in a snapshot whose hooks have not run yet.
    pub fn is_gathering(&self, rank: Rank) -> bool {
        self.participants.contains(&rank)
            && matches!(self.current, Some(HookRequest::Count | HookRequest::Gather(_)))
    }

    /// The request for a rank that attaches now. It keeps the rank from passing the safe point that the others are at.
    pub fn pending_for(&self, rank: Rank) -> Option<(u64, HookRequest)> {
        self.current.clone().filter(|_| self.is_gathering(rank)).map(|request| (self.serial, request))
    }

    /// Sends `request` to the participants. `all_take_part` is true in a job that saves itself.
    pub fn request(
        &mut self,
        request: HookRequest,
        is_awaited: bool,
        all_take_part: bool,
        endpoints: &Endpoints,
        outbox: &mut Outbox,
    ) {
        if request == HookRequest::Count {
            (self.participants, self.late_rank) = (endpoints.participants(all_take_part), None);
        }
        let late = self.late_rank.filter(|_| matches!(request, HookRequest::Gather(_)));
        let summary = HookSummary {
            has_participants: !self.participants.is_empty(),
            failure: late.map(|rank| (rank, HookFailure::Busy("is setting up its hooks".into()))),
            ..HookSummary::default()
        };
        let participants = self.participants.clone();
        self.due = is_awaited.then(|| (participants.clone(), summary));
        self.serial += 1;
        self.current = (!matches!(request, HookRequest::Resume(_))).then(|| request.clone());
        if self.current.is_none() {
            self.participants.clear();
        }
        for rank in participants {
            let request = match &request {
                HookRequest::Prepare(Some(parent)) => {
                    HookRequest::Prepare(Some(Path::new(parent).join(rank.to_string()).into()))
                }
                request => request.clone(),
            };
            if endpoints.primary(rank).is_some() {
                endpoints.notify(rank, &Notice::Hook(self.serial, request), outbox);
            } else if !matches!(request, HookRequest::Gather(_)) {
                self.rank_absent(rank, all_take_part, outbox);
            }
        }
        self.summarize_if_complete(outbox);
    }

    pub fn resume_restored(
        &mut self,
        environment: impl Fn(Rank) -> Vec<(OsString, OsString)>,
        endpoints: &Endpoints,
        outbox: &mut Outbox,
    ) {
        let fresh = Self { serial: self.serial + 1, ..Self::default() };
        for rank in std::mem::replace(self, fresh).participants {
            let request = HookRequest::Resume(Resumption::Restart(environment(rank)));
            endpoints.notify(rank, &Notice::Hook(self.serial, request), outbox);
        }
    }

    pub fn hooks_changed(&mut self, rank: Rank) {
        if rank.0 < FIRST_TOOL && !self.is_gathering(rank) {
            self.late_rank = Some(rank);
        }
    }

    /// Takes the answer of `rank` to the request with the number `serial`.
    pub fn reply(
        &mut self,
        rank: Rank,
        serial: u64,
        outcome: Result<HookReply, HookFailure>,
        outbox: &mut Outbox,
    ) {
        let Some((due, summary)) = self.due.as_mut().filter(|_| serial == self.serial) else { return };
        due.remove(&rank);
        match outcome {
            Ok(reply) => {
                summary.safe_points = summary.safe_points.max(reply.safe_points.unwrap_or(0));
                summary.has_hooks |= reply.has_hooks;
                summary.awaits_commit |= reply.awaits_commit;
            }
            Err(failure) => summary.failure = Some((rank, failure)),
        }
        self.summarize_if_complete(outbox);
    }

    /// Answers for `rank`, which has no process attached. With `is_expected`, a process is yet to attach, and has to
    /// reach the safe point itself.
    pub fn rank_absent(&mut self, rank: Rank, is_expected: bool, outbox: &mut Outbox) {
        let is_saving = matches!(self.current, Some(HookRequest::Prepare(_) | HookRequest::SaveMessages));
        if is_saving && self.participants.contains(&rank) {
            let failure = HookFailure::Failed("has ended in the middle of the snapshot".into());
            return self.reply(rank, self.serial, Err(failure), outbox);
        }
        let has_left = !is_expected && self.participants.remove(&rank);
        if has_left || !matches!(self.current, Some(HookRequest::Gather(_))) {
            self.reply(rank, self.serial, Ok(HookReply::default()), outbox);
        }
    }

    /// Puts out the summary that the owner waits for, if any, with the ranks that have not answered as missing.
    pub fn summarize(&mut self, outbox: &mut Outbox) {
        if let Some((due, summary)) = self.due.take() {
            outbox.push(Output::HookSummary(HookSummary { missing: due.into_iter().collect(), ..summary }));
        }
    }

    fn summarize_if_complete(&mut self, outbox: &mut Outbox) {
        if self.due.as_ref().is_some_and(|(due, summary)| due.is_empty() || summary.failure.is_some()) {
            self.summarize(outbox);
        }
    }

    pub fn save(&self) -> saved::Hooks {
        let Self { serial, current, participants, due, late_rank } = self.clone();
        saved::Hooks { serial, current, participants, due, late_rank }
    }

    pub fn restore(saved::Hooks { serial, current, participants, due, late_rank }: saved::Hooks) -> Self {
        Self { serial, current, participants, due, late_rank }
    }
}
