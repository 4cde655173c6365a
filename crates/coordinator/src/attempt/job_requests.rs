//! Answers what ranks ask of the whole job: keeps their published names, relays their events, and queues their spawns.

use std::collections::VecDeque;
use std::time::Instant;

use bytes::Bytes;
use plan::Rank;
use pmi::{App, JobReply, JobRequest, Names, Refusal};
use proto::{JobUpdate, Order};
use wire::{Audience, DaemonId};

use crate::port::Port;

/// A daemon, and its number for a request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Asker(pub DaemonId, pub u64);

impl Asker {
    pub fn answer(self, port: &Port, answer: JobReply) {
        port.order(self.0.into(), Order::Update(JobUpdate::Answer(self.1, answer)));
    }
}

/// A world that `parent` wants started.
pub(crate) struct Spawn {
    pub asker: Asker,
    pub parent: Rank,
    pub apps: Vec<App>,
    pub keys: Vec<(Bytes, Bytes)>,
}

#[derive(Default)]
pub(super) struct JobRequests {
    names: Names<Asker>,
    /// Each server limits how many its ranks may ask for.
    spawns: VecDeque<Spawn>,
    is_dynamic: bool,
}

impl JobRequests {
    /// Whether ranks have spawned others or used names. None of that goes into a snapshot.
    pub fn is_dynamic(&self) -> bool {
        self.is_dynamic
    }

    pub fn take_spawn(&mut self) -> Option<Spawn> {
        self.spawns.pop_front()
    }

    /// Serves a request of `rank`, in a job of `size` ranks.
    pub fn serve(&mut self, port: &Port, asker: Asker, (rank, size): (Rank, u32), request: JobRequest) {
        self.is_dynamic |= !matches!(request, JobRequest::Raise(_));
        let answer = match request {
            _ if rank.0 >= size => JobReply::Refused(Refusal::Invalid),
            JobRequest::Spawn { apps, keys } => {
                return self.spawns.push_back(Spawn { asker, parent: rank, apps, keys });
            }
            JobRequest::Publish { names, once } => self.names.publish(rank, names, once),
            JobRequest::Unpublish(names) => self.names.unpublish(rank, &names),
            JobRequest::Lookup { names, awaited: 0, .. } => self.names.read(&names),
            JobRequest::Lookup { names, awaited, timeout } => {
                self.names.wait(asker, names, awaited, timeout.and_then(|it| port.now().checked_add(it)));
                return self.answer_lookups(port);
            }
            JobRequest::Raise(event) => {
                port.order(Audience::ALL, Order::Update(JobUpdate::Raise(event)));
                JobReply::Done
            }
        };
        asker.answer(port, answer);
        self.answer_lookups(port);
    }

    /// When [`Self::answer_lookups`] is due.
    pub fn deadline(&self) -> Option<Instant> {
        self.names.deadline()
    }

    pub fn answer_lookups(&mut self, port: &Port) {
        while let Some((asker, answer)) = self.names.poll(port.now()) {
            asker.answer(port, answer);
        }
    }
}
