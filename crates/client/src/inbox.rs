//! Matches the messages that have come with the receives that want them, and returns credit to their senders.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use bytes::Bytes;
use hub::frame;
use hub::limits::{WINDOW, cost};
use hub::protocol::Request;
use plan::Rank;

use crate::Message;

/// The most receives that may be posted at once.
pub(crate) const MAX_POSTS: usize = 1 << 16;

/// A receive's tag, and its place among the others.
pub(crate) type PostId = (u32, u64);
type Unwritten = VecDeque<Vec<u8>>;

#[derive(Default)]
pub(crate) struct Inbox {
    arrivals: u64,
    /// The messages that no receive has claimed, by tag and age.
    unclaimed: BTreeMap<(u32, u64), Letter>,
    /// The same, by tag, sender and age.
    by_sender: BTreeSet<(u32, u32, u64)>,
    posts: BTreeMap<PostId, Post>,
    /// Credit that is too little yet to be worth a message.
    untold: HashMap<Rank, u64>,
    /// How many of the job's losses have failed a receive from any rank, by tag.
    pub losses_told: HashMap<u32, usize>,
}

struct Letter {
    age: u64,
    message: Message,
    /// What its sender has yet to get back.
    cost: u64,
}

struct Post {
    from: Option<Rank>,
    persists: bool,
    claimed: VecDeque<Letter>,
}

impl Post {
    fn wants(&self, source: u32) -> bool {
        (self.persists || self.claimed.is_empty()) && self.from.is_none_or(|from| from.0 == source)
    }
}

impl Inbox {
    /// `is_paid` is false for a message from a snapshot, which its sender has forgotten.
    pub fn arrive(&mut self, from: Rank, tag: u32, data: Bytes, is_paid: bool, unwritten: &mut Unwritten) {
        self.arrivals += 1;
        let cost = if is_paid { cost(data.len()) } else { 0 };
        self.place(
            Letter { age: self.arrivals, cost, message: Message { source: from.0, tag, data } },
            unwritten,
        );
    }

    fn place(&mut self, mut letter: Letter, unwritten: &mut Unwritten) {
        let Message { source, tag, .. } = letter.message;
        match self.posts.range_mut((tag, 0)..=(tag, u64::MAX)).find(|(_, post)| post.wants(source)) {
            Some((_, post)) => {
                // A single receive bounds itself, so its sender need not wait until the program looks.
                if !post.persists {
                    repay(&mut self.untold, &mut letter, unwritten);
                }
                post.claimed.insert(post.claimed.partition_point(|other| other.age < letter.age), letter);
            }
            None => {
                self.by_sender.insert((tag, source, letter.age));
                self.unclaimed.insert((tag, letter.age), letter);
            }
        }
    }

    pub fn has_room(&self) -> bool {
        self.posts.len() < MAX_POSTS
    }

    pub fn post(&mut self, id: PostId, from: Option<Rank>, persists: bool, unwritten: &mut Unwritten) {
        self.posts.insert(id, Post { from, persists, claimed: VecDeque::new() });
        while let Some(letter) = self.oldest(id.0, from) {
            self.place(letter, unwritten);
            if !persists {
                break;
            }
        }
    }

    fn oldest(&mut self, tag: u32, from: Option<Rank>) -> Option<Letter> {
        let age = match from {
            Some(Rank(from)) => self.by_sender.range((tag, from, 0)..=(tag, from, u64::MAX)).next()?.2,
            None => self.unclaimed.range((tag, 0)..=(tag, u64::MAX)).next()?.0.1,
        };
        let letter = self.unclaimed.remove(&(tag, age))?;
        self.by_sender.remove(&(tag, letter.message.source, age));
        Some(letter)
    }

    pub fn is_posted(&self, id: PostId) -> bool {
        self.posts.contains_key(&id)
    }

    /// The next message for a receive. That ends one which does not persist.
    pub fn take(&mut self, id: PostId, unwritten: &mut Unwritten) -> Option<Message> {
        let post = self.posts.get_mut(&id)?;
        let mut letter = post.claimed.pop_front()?;
        if !post.persists {
            self.posts.remove(&id);
        }
        repay(&mut self.untold, &mut letter, unwritten);
        Some(letter.message)
    }

    /// Ends a receive. What it had claimed is there for others.
    pub fn cancel(&mut self, id: PostId, unwritten: &mut Unwritten) {
        self.posts
            .remove(&id)
            .into_iter()
            .flat_map(|post| post.claimed)
            .for_each(|it| self.place(it, unwritten));
    }

    /// Every message that the program has not been given, oldest first.
    pub fn unread(&self) -> Vec<Message> {
        let mut letters: Vec<_> =
            self.posts.values().flat_map(|post| &post.claimed).chain(self.unclaimed.values()).collect();
        letters.sort_by_key(|letter| letter.age);
        letters.into_iter().map(|letter| letter.message.clone()).collect()
    }
}

fn repay(untold: &mut HashMap<Rank, u64>, letter: &mut Letter, unwritten: &mut Unwritten) {
    let sender = Rank(letter.message.source);
    let owed = untold.entry(sender).or_default();
    *owed += std::mem::take(&mut letter.cost);
    if *owed >= WINDOW / 4 {
        unwritten.push_back(frame::start(&Request::Taken(sender, std::mem::take(owed)), 0));
    }
}
