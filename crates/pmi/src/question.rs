//! What no one host can settle: spawning, names that ranks publish, and events. The launcher answers these.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use plan::Rank;
use serde::{Deserialize, Serialize};

use crate::output::Output;
use crate::server::{Caller, Refusal, ReplyTo, Server};

/// A rank's request to the whole job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Question {
    /// Start a world.
    Spawn {
        /// Its programs.
        apps: Vec<App>,
        /// The PMI keys that it starts with.
        keys: Vec<(Bytes, Bytes)>,
    },
    /// Make values known under names.
    Publish {
        /// Each name, with its value as the client packed it.
        names: Vec<(Bytes, Bytes)>,
        /// Whether they go when they have been read.
        once: bool,
    },
    /// Read names.
    Lookup {
        /// Which.
        names: Vec<Bytes>,
        /// How many of them to wait for.
        awaited: usize,
        /// For how long, if not for ever.
        timeout: Option<Duration>,
    },
    /// Withdraw these names of the asker's, or all of them if there are none.
    Unpublish(Vec<Bytes>),
    /// Pass an event to [`Server::raise`] on every host.
    Raise(Event),
}

/// One program of a world that is to be spawned.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct App {
    /// The program and its arguments.
    pub words: Vec<Bytes>,
    /// `NAME=VALUE` for each variable.
    pub variables: Vec<Bytes>,
    /// Its working directory; empty for its parent's.
    pub directory: Bytes,
    /// A list of hosts; empty for any.
    pub hosts: Bytes,
    /// How many ranks run it.
    pub ranks: u32,
}

/// A PMIx event that a rank raises for others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub(crate) source: Rank,
    pub(crate) status: i32,
    pub(crate) range: u8,
    /// As the client packed them.
    pub(crate) details: Bytes,
}

/// The outcome of a [`Question`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// It was done.
    Done,
    /// It was not.
    Refused(Refusal),
    /// The world with this first rank has started.
    Spawned(Rank),
    /// The names that were found, each with its publisher and value.
    Found(Vec<(Bytes, Rank, Bytes)>),
}

/// Who waits for an answer, by ticket, and under PMI-1, what the reply is called.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Questions {
    open: BTreeMap<u64, (Caller, String)>,
    tickets: u64,
}

impl Server {
    /// `reply` names the PMI-1 reply.
    pub(crate) fn ask(&mut self, caller: Caller, question: Question, reply: &str) {
        if let Err(refusal) = self.hold(&caller) {
            return self.relay(&caller, reply, Answer::Refused(refusal));
        }
        self.questions.tickets += 1;
        let (ticket, rank) = (self.questions.tickets, caller.rank);
        self.questions.open.insert(ticket, (caller, reply.to_owned()));
        self.outbox.push(Output::Ask { ticket, rank, question });
    }

    /// Answers an [`Output::Ask`].
    pub fn answered(&mut self, ticket: u64, answer: Answer) {
        if let Some((caller, reply)) = self.questions.open.remove(&ticket) {
            self.release(&caller);
            self.relay(&caller, &reply, answer);
        }
    }

    fn relay(&mut self, caller: &Caller, reply: &str, answer: Answer) {
        if !matches!(caller.reply_to, ReplyTo::Pmi1) {
            return self.relay_pmix(caller, answer);
        }
        let outcome = match answer {
            Answer::Refused(refusal) => Err(refusal),
            // A PMIx client can publish a value that no line can carry.
            Answer::Found(found) if found.iter().any(|(.., value)| value.contains(&b'\n')) => {
                Err(Refusal::Invalid)
            }
            Answer::Found(found) => Ok(found.into_iter().map(|(.., value)| ("port", value)).collect()),
            Answer::Done | Answer::Spawned(_) => Ok(Vec::new()),
        };
        self.answer_pmi1(caller.client, reply, outcome);
    }
}
