//! Answers what ranks ask of the whole job: keeps their published names, relays their events, and queues their spawns.

use std::collections::VecDeque;
use std::time::Instant;

use bytes::Bytes;
use plan::Rank;
use pmi::{Answer, App, Names, Question, Refusal};
use wire::{Audience, DaemonId, Message, Order, Tag};

use super::attempt::Attempt;
use crate::dynamic::Ruling;

/// A daemon, and its number for a question.
type Asker = (DaemonId, u64);
pub(super) type Spawn = (Asker, Rank, Vec<App>, Vec<(Bytes, Bytes)>);

#[derive(Default)]
pub(super) struct Questions {
    pub names: Names<Asker>,
    /// Each server limits how many its ranks may ask.
    pub spawns: VecDeque<Spawn>,
    /// Whether the job has asked anything. None of this goes into a snapshot.
    pub were_asked: bool,
}

impl Attempt<'_> {
    pub(super) fn consider(&mut self, daemon: DaemonId, payload: &[u8]) {
        let Ok((ticket, rank, question)) = wire::decode::<(u64, Rank, Question)>(payload) else { return };
        let (asker, questions) = ((daemon, ticket), &mut self.questions);
        questions.were_asked |= !matches!(question, Question::Raise(_));
        let answer = match question {
            _ if rank.0 >= self.spec.placement.size() => Answer::Refused(Refusal::Invalid),
            Question::Spawn { apps, keys } => return questions.spawns.push_back((asker, rank, apps, keys)),
            Question::Publish { names, once } => questions.names.publish(rank, names, once),
            Question::Unpublish(names) => questions.names.unpublish(rank, &names),
            Question::Lookup { names, awaited: 0, .. } => questions.names.read(&names),
            Question::Lookup { names, awaited, timeout } => {
                questions.names.wait(
                    asker,
                    names,
                    awaited,
                    timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
                );
                return self.answer_lookups();
            }
            Question::Raise(event) => {
                self.rule(Audience::ALL, &Ruling::Raise(event));
                Answer::Done
            }
        };
        self.rule(daemon.into(), &Ruling::Answer(ticket, answer));
        self.answer_lookups();
    }

    pub(super) fn answer_lookups(&mut self) {
        while let Some(((daemon, ticket), answer)) = self.questions.names.poll(Instant::now()) {
            self.rule(daemon.into(), &Ruling::Answer(ticket, answer));
        }
    }

    pub(super) fn rule(&self, audience: Audience, ruling: &Ruling) {
        self.root.send(audience, Message::new(Tag::ORDER, &Order::Rule).carrying(wire::encode(ruling)));
    }
}
