//! A process's messages in both directions, and when a send or a receive fails because its peers have ended.

use std::collections::HashMap;

use bytes::Bytes;
use hub::protocol::{Ending, FIRST_TOOL};
use plan::Rank;

use super::inbox::{Inbox, MAX_POSTS, PostId};
use super::outbox::{Flow, Outbox, Outgoing, Receipt};
use super::peers::Peers;
use super::send_queue::SendQueue;
use crate::error::{Error, Result};
use crate::message::Message;
use crate::saved;

pub(super) struct Mailbox {
    me: Rank,
    size: u32,
    peers: Peers,
    inbox: Inbox,
    outbox: Outbox,
    /// How many messages that this rank has sent to itself have yet to arrive.
    own_messages: u64,
    /// By tag, how many lost ranks have each failed a receive from any rank.
    losses_reported: HashMap<u32, usize>,
}

impl Mailbox {
    pub fn new(me: Rank, size: u32, losses: Vec<Ending>) -> Self {
        Self {
            me,
            size,
            peers: Peers::new(me, size, losses),
            inbox: Inbox::default(),
            outbox: Outbox::new(me, size),
            own_messages: 0,
            losses_reported: HashMap::new(),
        }
    }

    pub fn peers(&self) -> &Peers {
        &self.peers
    }

    pub fn has_room(&self, to: Option<Rank>) -> bool {
        self.outbox.has_room(to)
    }

    pub fn send(&mut self, message: Outgoing, queue: &mut SendQueue) {
        self.own_messages += u64::from(message.to() == Some(self.me));
        self.outbox.push(message, &mut self.peers, queue);
    }

    /// Takes back a message for `to`, unless it has left.
    pub fn withdraw(&mut self, to: Option<Rank>, receipt: &Receipt, queue: &mut SendQueue) {
        self.outbox.withdraw(receipt);
        let is_own = to == Some(self.me) && receipt.get().is_none();
        self.own_messages = self.own_messages.saturating_sub(is_own.into());
        self.outbox.retry(&mut self.peers, queue);
    }

    pub fn set_flow(&mut self, flow: Flow, queue: &mut SendQueue) {
        self.outbox.set_flow(flow, &mut self.peers, queue);
    }

    pub fn post(
        &mut self,
        id: PostId,
        from: Option<Rank>,
        persists: bool,
        queue: &mut SendQueue,
    ) -> Result<()> {
        if !self.inbox.has_room() {
            return Err(Error::Invalid(format!("{MAX_POSTS} receives are posted already")));
        }
        from.into_iter().for_each(|from| self.peers.watch(from, queue));
        self.inbox.post(id, from, persists, queue);
        Ok(())
    }

    pub fn cancel(&mut self, id: PostId, queue: &mut SendQueue) {
        self.inbox.cancel(id, queue);
    }

    /// The outcome of a posted receive, or `None` if it has to wait.
    ///
    /// `is_stuck` is asked only in a job of one rank. It says whether the rank cannot send to itself any more.
    pub fn receive(
        &mut self,
        id: PostId,
        from: Option<Rank>,
        is_stuck: impl FnOnce() -> bool,
        queue: &mut SendQueue,
    ) -> Option<Result<Message>> {
        if let Some(message) = self.inbox.take(id, queue) {
            return Some(Ok(message));
        } else if !self.inbox.is_posted(id) {
            return Some(Err(Error::Cancelled));
        }
        let error = match from {
            Some(from) => self.peers.error_if_ended(from),
            None => self.next_loss(id.0).or_else(|| self.no_sender_left(id.0, is_stuck, queue)),
        };
        error.map(Err)
    }

    /// The error for the next lost rank that no receive with `tag` has failed for.
    fn next_loss(&mut self, tag: u32) -> Option<Error> {
        let reported = self.losses_reported.get(&tag).copied().unwrap_or(0);
        let mut lost =
            self.peers.losses().iter().flat_map(|loss| loss.ranks.iter().map(move |rank| (rank, loss)));
        let (rank, loss) = lost.nth(reported)?;
        self.losses_reported.insert(tag, reported + 1);
        Some(Error::dead(rank, loss))
    }

    fn no_sender_left(
        &mut self,
        tag: u32,
        is_stuck: impl FnOnce() -> bool,
        queue: &mut SendQueue,
    ) -> Option<Error> {
        let me = self.me;
        // A tool's receive fails when the job ends.
        if me.0 >= FIRST_TOOL || self.peers.watch_any_living(queue) || self.own_messages > 0 {
            return None;
        }
        let (rank, why) = match (0..self.size).rev().find(|&rank| rank != me.0) {
            Some(last) => (last, format!("every rank but {me} has ended")),
            None if is_stuck() => (me.0, "the job has one rank, which has no other thread".into()),
            None => return None,
        };
        Some(Error::Dead { rank, message: format!("no sender is left for a message with tag {tag}: {why}") })
    }

    pub fn arrive(&mut self, from: Rank, tag: u32, data: Bytes, queue: &mut SendQueue) {
        if self.peers.heard_from(from) {
            self.outbox.forget(from);
        }
        self.own_messages = self.own_messages.saturating_sub(u64::from(from == self.me));
        self.inbox.arrive(from, tag, data, true, queue);
    }

    pub fn credit(&mut self, receiver: Rank, cost: u64, queue: &mut SendQueue) {
        self.outbox.credit(receiver, cost);
        self.outbox.retry(&mut self.peers, queue);
    }

    /// Returns whether `ending` is a loss that was not known.
    pub fn ended(&mut self, ending: Ending, queue: &mut SendQueue) -> bool {
        let is_new_loss = self.peers.ended(ending);
        self.outbox.retry(&mut self.peers, queue);
        is_new_loss
    }

    pub fn lose_all_tools(&mut self, queue: &mut SendQueue) {
        self.peers.lose_all_tools();
        self.outbox.retry(&mut self.peers, queue);
    }

    /// The messages that are unread, or unsent and not for a tool.
    pub fn save(&self) -> saved::Messages {
        let unread = self.inbox.unread().into_iter().map(|Message { source, tag, data }| saved::Unread {
            source,
            tag,
            data,
        });
        let unsent = self.outbox.unsent().filter(|(to, ..)| to.is_none_or(|to| to.0 < FIRST_TOOL));
        saved::Messages { unread: unread.collect(), unsent: unsent.collect() }
    }

    pub fn restore(&mut self, saved::Messages { unread, unsent }: saved::Messages, queue: &mut SendQueue) {
        for saved::Unread { source, tag, data } in unread {
            if source >= FIRST_TOOL {
                self.peers.lose_tool(Rank(source));
            }
            self.inbox.arrive(Rank(source), tag, data, false, queue);
        }
        for (to, tag, data) in unsent {
            self.send(Outgoing::new(to, tag, &[&data], Receipt::default()), queue);
        }
    }
}
