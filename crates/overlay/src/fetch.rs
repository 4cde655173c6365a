//! Fetches one rank's data from its daemon, on demand.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use bytes::Bytes;
use plan::Rank;
use serde::{Deserialize, Serialize};
use wire::{DaemonId, Message, Tag};

use crate::Error;

#[derive(Serialize, Deserialize)]
enum Body {
    Request(Rank),
    Data(Rank),
    Gone(Rank),
}

/// What the fetches need done, or have to tell.
#[derive(Debug, PartialEq)]
pub enum FetchOutput {
    /// Send this.
    Send(DaemonId, Message),
    /// A daemon wants this local rank's data. Call [`Fetches::provide`], now or once there is any.
    Wanted(Rank),
    /// Here is the rank's data.
    Fetched(Rank, Bytes),
    /// The rank ended without committing any.
    Gone(Rank),
    /// None came in time.
    TimedOut(Rank),
}

/// One daemon's fetches, as the asker and as the owner.
#[derive(Debug, Default)]
pub struct Fetches {
    deadlines: BTreeMap<Rank, Instant>,
    askers: BTreeMap<Rank, BTreeSet<DaemonId>>,
    outputs: VecDeque<FetchOutput>,
}

impl Fetches {
    /// Asks `owner`, which may be this daemon, for the data of `rank`. Requests that overlap share one message.
    pub fn request(&mut self, rank: Rank, owner: DaemonId, deadline: Instant) {
        if self.deadlines.insert(rank, deadline).is_none() {
            self.outputs.push_back(FetchOutput::Send(owner, Message::new(Tag::FETCH, &Body::Request(rank))));
        }
    }

    /// Answers all who wait for a local rank: with its data, or with `None` if there will never be any.
    pub fn provide(&mut self, rank: Rank, data: impl FnOnce() -> Option<Bytes>) {
        let Some(askers) = self.askers.remove(&rank) else { return };
        let answer = match data() {
            Some(data) => Message::new(Tag::FETCH, &Body::Data(rank)).carrying(data),
            None => Message::new(Tag::FETCH, &Body::Gone(rank)),
        };
        self.outputs.extend(askers.into_iter().map(|asker| FetchOutput::Send(asker, answer.clone())));
    }

    /// Takes a message with [`Tag::FETCH`].
    pub fn handle(&mut self, from: DaemonId, message: Message) -> Result<(), Error> {
        let (rank, answer) = match wire::decode(&message.body)? {
            Body::Request(rank) => {
                self.askers.entry(rank).or_default().insert(from);
                self.outputs.push_back(FetchOutput::Wanted(rank));
                return Ok(());
            }
            Body::Data(rank) => (rank, FetchOutput::Fetched(rank, message.payload)),
            Body::Gone(rank) => (rank, FetchOutput::Gone(rank)),
        };
        self.outputs.extend(self.deadlines.remove(&rank).map(|_| answer));
        Ok(())
    }

    /// When [`Self::expire`] next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadlines.values().min().copied()
    }

    /// Gives up the requests whose time has run out.
    pub fn expire(&mut self, now: Instant) {
        self.deadlines.retain(|&rank, deadline| {
            self.outputs.extend((*deadline <= now).then_some(FetchOutput::TimedOut(rank)));
            *deadline > now
        });
    }

    /// The next thing to do.
    pub fn poll(&mut self) -> Option<FetchOutput> {
        self.outputs.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const RANK: Rank = Rank(5);

    fn pass(from: &mut Fetches, to: &mut Fetches) {
        let Some(FetchOutput::Send(_, message)) = from.poll() else { panic!("nothing was sent") };
        assert_eq!(from.poll(), None);
        to.handle(DaemonId(1), message).unwrap();
    }

    fn asked(deadline: Instant) -> (Fetches, Fetches) {
        let (mut asker, mut owner) = (Fetches::default(), Fetches::default());
        asker.request(RANK, DaemonId(2), deadline);
        asker.request(RANK, DaemonId(2), deadline);
        pass(&mut asker, &mut owner);
        assert_eq!((owner.poll(), owner.poll()), (Some(FetchOutput::Wanted(RANK)), None));
        (asker, owner)
    }

    #[test]
    fn a_fetch_waits_for_the_rank_to_commit_or_end() {
        let data = Bytes::from("address");
        for (provided, outcome) in
            [(Some(data.clone()), FetchOutput::Fetched(RANK, data)), (None, FetchOutput::Gone(RANK))]
        {
            let (mut asker, mut owner) = asked(Instant::now());
            owner.provide(RANK, || provided);
            pass(&mut owner, &mut asker);
            assert_eq!((asker.poll(), asker.deadline()), (Some(outcome), None));
        }
    }

    #[test]
    fn a_fetch_times_out_and_its_late_answer_is_dropped() {
        let deadline = Instant::now() + Duration::from_secs(1);
        let (mut asker, mut owner) = asked(deadline);
        asker.expire(deadline - Duration::from_millis(1));
        assert_eq!((asker.poll(), asker.deadline()), (None, Some(deadline)));
        asker.expire(deadline);
        assert_eq!(asker.poll(), Some(FetchOutput::TimedOut(RANK)));
        owner.provide(RANK, || Some(Bytes::new()));
        pass(&mut owner, &mut asker);
        assert_eq!(asker.poll(), None);
    }
}
