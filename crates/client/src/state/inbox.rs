//! Matches the messages that have come with the receives that want them, and returns credit to their senders.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use bytes::Bytes;
use hub::limits::{WINDOW, cost};
use hub::protocol::Request;
use plan::Rank;

use super::send_queue::SendQueue;
use crate::message::Message;

/// The most receives that may be posted at once.
pub(super) const MAX_POSTS: usize = 1 << 16;

/// A receive's tag, and a number that orders it among the other receives.
pub(crate) type PostId = (u32, u64);

#[derive(Default)]
pub(super) struct Inbox {
    arrivals: u64,
    /// The messages that no receive has claimed, by tag and age.
    unclaimed: BTreeMap<(u32, u64), Arrival>,
    /// The same, by tag, sender and age.
    by_sender: BTreeSet<(u32, u32, u64)>,
    posts: BTreeMap<PostId, Post>,
    /// Credit that is too little yet to be worth a message.
    unreturned: HashMap<Rank, u64>,
}

struct Arrival {
    age: u64,
    message: Message,
    /// The credit that its sender has yet to get back.
    cost: u64,
}

struct Post {
    from: Option<Rank>,
    persists: bool,
    claimed: VecDeque<Arrival>,
}

impl Post {
    fn wants(&self, source: u32) -> bool {
        (self.persists || self.claimed.is_empty()) && self.from.is_none_or(|from| from.0 == source)
    }
}

impl Inbox {
    /// `owes_credit` is false for a message from a snapshot, which its restarted sender does not count.
    pub fn arrive(&mut self, from: Rank, tag: u32, data: Bytes, owes_credit: bool, queue: &mut SendQueue) {
        self.arrivals += 1;
        let cost = if owes_credit { cost(data.len()) } else { 0 };
        self.assign(
            Arrival { age: self.arrivals, cost, message: Message { source: from.0, tag, data } },
            queue,
        );
    }

    fn assign(&mut self, mut arrival: Arrival, queue: &mut SendQueue) {
        let Message { source, tag, .. } = arrival.message;
        match self.posts.range_mut((tag, 0)..=(tag, u64::MAX)).find(|(_, post)| post.wants(source)) {
            Some((_, post)) => {
                // This receive holds one message at most, so the credit can return before the program takes it.
                if !post.persists {
                    repay(&mut self.unreturned, &mut arrival, queue);
                }
                post.claimed.insert(post.claimed.partition_point(|other| other.age < arrival.age), arrival);
            }
            None => {
                self.by_sender.insert((tag, source, arrival.age));
                self.unclaimed.insert((tag, arrival.age), arrival);
            }
        }
    }

    pub fn has_room(&self) -> bool {
        self.posts.len() < MAX_POSTS
    }

    pub fn post(&mut self, id: PostId, from: Option<Rank>, persists: bool, queue: &mut SendQueue) {
        self.posts.insert(id, Post { from, persists, claimed: VecDeque::new() });
        while let Some(arrival) = self.oldest(id.0, from) {
            self.assign(arrival, queue);
            if !persists {
                break;
            }
        }
    }

    fn oldest(&mut self, tag: u32, from: Option<Rank>) -> Option<Arrival> {
        let age = match from {
            Some(Rank(from)) => self.by_sender.range((tag, from, 0)..=(tag, from, u64::MAX)).next()?.2,
            None => self.unclaimed.range((tag, 0)..=(tag, u64::MAX)).next()?.0.1,
        };
        let arrival = self.unclaimed.remove(&(tag, age))?;
        self.by_sender.remove(&(tag, arrival.message.source, age));
        Some(arrival)
    }

    pub fn is_posted(&self, id: PostId) -> bool {
        self.posts.contains_key(&id)
    }

    /// The next message for a receive. A receive that does not persist ends with it.
    pub fn take(&mut self, id: PostId, queue: &mut SendQueue) -> Option<Message> {
        let post = self.posts.get_mut(&id)?;
        let mut arrival = post.claimed.pop_front()?;
        if !post.persists {
            self.posts.remove(&id);
        }
        repay(&mut self.unreturned, &mut arrival, queue);
        Some(arrival.message)
    }

    /// Ends a receive. The messages that it had claimed go to other receives.
    pub fn cancel(&mut self, id: PostId, queue: &mut SendQueue) {
        self.posts
            .remove(&id)
            .into_iter()
            .flat_map(|post| post.claimed)
            .for_each(|it| self.assign(it, queue));
    }

    /// Every message that the program has not been given, oldest first.
    pub fn unread(&self) -> Vec<Message> {
        let mut arrivals: Vec<_> =
            self.posts.values().flat_map(|post| &post.claimed).chain(self.unclaimed.values()).collect();
        arrivals.sort_by_key(|arrival| arrival.age);
        arrivals.into_iter().map(|arrival| arrival.message.clone()).collect()
    }
}

fn repay(unreturned: &mut HashMap<Rank, u64>, arrival: &mut Arrival, queue: &mut SendQueue) {
    let sender = Rank(arrival.message.source);
    let owed = unreturned.entry(sender).or_default();
    *owed += std::mem::take(&mut arrival.cost);
    if *owed >= WINDOW / 4 {
        queue.request(&Request::Taken(sender, std::mem::take(owed)));
    }
}
