//! Where the reply to one of the launcher's requests goes.

use proto::request::{Reply, Request};
use proto::{Error, Report, RequestId, Traffic};
use serde::{Deserialize, Serialize};
use wire::{Lane, Message, Tag};

/// It travels with a request to whichever part of the host serves that.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ReplyTo {
    id: RequestId,
    lane: Lane,
}

impl ReplyTo {
    pub fn of(id: RequestId, request: &Request) -> Self {
        Self { id, lane: request.lane() }
    }

    pub fn reply(self, reply: Result<Reply, Error>, traffic: Traffic) -> Message {
        self.message(&Report::Reply(self.id, reply.map(Box::new), traffic))
    }

    pub fn progress(self, done: u64, total: u64) -> Message {
        self.message(&Report::Progress(self.id, done, total))
    }

    fn message(self, report: &Report) -> Message {
        Message { lane: self.lane, ..Message::new(Tag::REPORT, report) }
    }
}
