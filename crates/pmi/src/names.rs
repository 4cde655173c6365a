//! The names that a job's ranks have published. One place keeps them for the whole job.

use std::collections::BTreeMap;
use std::time::Instant;

use bytes::Bytes;
use plan::Rank;

use crate::error::Refusal;
use crate::job_request::JobReply;
use crate::limits::{MAX_NAME_BYTES, MAX_NAMES};

#[derive(Debug)]
struct Published {
    owner: Rank,
    value: Bytes,
    once: bool,
}

/// The names, and the look-ups that wait for some. `A` says whom an answer is for.
#[derive(Debug)]
pub struct Names<A> {
    published: BTreeMap<Bytes, Published>,
    bytes: usize,
    /// Each server limits how many its ranks have.
    waiting: Vec<(A, Vec<Bytes>, usize, Option<Instant>)>,
}

impl<A> Default for Names<A> {
    fn default() -> Self {
        Self { published: BTreeMap::new(), bytes: 0, waiting: Vec::new() }
    }
}

impl<A> Names<A> {
    /// Publishes all of `names` or none. [`Self::poll`] may then have answers.
    pub fn publish(&mut self, owner: Rank, names: Vec<(Bytes, Bytes)>, once: bool) -> JobReply {
        let bytes: usize = names.iter().map(|(name, value)| name.len() + value.len()).sum();
        if self.published.len() + names.len() > MAX_NAMES || self.bytes + bytes > MAX_NAME_BYTES {
            return JobReply::Refused(Refusal::Exhausted);
        } else if names.iter().any(|(name, _)| self.published.contains_key(name)) {
            return JobReply::Refused(Refusal::Duplicate);
        }
        for (name, value) in BTreeMap::from_iter(names) {
            self.bytes += name.len() + value.len();
            self.published.insert(name, Published { owner, value, once });
        }
        JobReply::Done
    }

    /// Withdraws those of `names` that are `owner`'s, or all of its own if there are none.
    pub fn unpublish(&mut self, owner: Rank, names: &[Bytes]) -> JobReply {
        let is_meant = |(name, published): &(&Bytes, &Published)| {
            published.owner == owner && (names.is_empty() || names.contains(name))
        };
        let meant: Vec<_> = self.published.iter().filter(is_meant).map(|(name, _)| name.clone()).collect();
        meant.iter().for_each(|name| self.remove(name));
        if meant.len() < names.len() { JobReply::Refused(Refusal::NotFound) } else { JobReply::Done }
    }

    /// Reads whichever of `names` are there.
    pub fn read(&mut self, names: &[Bytes]) -> JobReply {
        let mut found = Vec::new();
        for name in names {
            let Some(Published { owner, value, once }) = self.published.get(name) else { continue };
            found.push((name.clone(), *owner, value.clone()));
            if *once {
                self.remove(name);
            }
        }
        if found.is_empty() { JobReply::Refused(Refusal::NotFound) } else { JobReply::Found(found) }
    }

    /// Has [`Self::poll`] answer `asker` once `count` of `names` are there, or at `deadline`.
    pub fn wait(&mut self, asker: A, names: Vec<Bytes>, count: usize, deadline: Option<Instant>) {
        self.waiting.push((asker, names, count, deadline));
    }

    /// When [`Self::poll`] will have an answer even if nothing is published.
    pub fn deadline(&self) -> Option<Instant> {
        self.waiting.iter().filter_map(|(.., deadline)| *deadline).min()
    }

    /// The next look-up that need wait no longer.
    pub fn poll(&mut self, now: Instant) -> Option<(A, JobReply)> {
        let are_there = |(_, names, count, _): &(A, Vec<Bytes>, usize, _)| {
            names.iter().filter(|&name| self.published.contains_key(name)).count() >= *count
        };
        let at = self
            .waiting
            .iter()
            .position(|wait| are_there(wait) || wait.3.is_some_and(|deadline| deadline <= now))?;
        let is_found = are_there(&self.waiting[at]);
        let (asker, names, ..) = self.waiting.remove(at);
        Some((asker, if is_found { self.read(&names) } else { JobReply::Refused(Refusal::TimedOut) }))
    }

    fn remove(&mut self, name: &Bytes) {
        self.bytes -= self.published.remove(name).map_or(0, |published| name.len() + published.value.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PORT: Bytes = Bytes::from_static(b"port");

    #[test]
    fn a_name_for_one_reading_goes_to_the_first_who_waits_and_the_next_times_out() {
        let (mut names, now) = (Names::default(), Instant::now());
        let deadline = now + std::time::Duration::from_secs(1);
        "ab".chars().for_each(|asker| names.wait(asker, vec![PORT], 1, Some(deadline)));
        assert_eq!(names.poll(now), None);
        assert_eq!(names.publish(Rank(3), vec![(PORT, "7".into())], true), JobReply::Done);
        assert_eq!(
            (names.poll(now), names.poll(now)),
            (Some(('a', JobReply::Found(vec![(PORT, Rank(3), "7".into())]))), None)
        );
        assert_eq!(
            (names.poll(deadline), names.bytes),
            (Some(('b', JobReply::Refused(Refusal::TimedOut))), 0)
        );
    }

    #[test]
    fn a_wait_for_some_names_ends_when_so_many_are_there() {
        let mut names = Names::default();
        [1, 2].into_iter().for_each(|count| names.wait(count, vec!["other".into(), PORT], count, None));
        names.publish(Rank(0), vec![(PORT, "7".into())], false);
        assert_eq!([(); 2].map(|()| names.poll(Instant::now()).map(|(asker, _)| asker)), [Some(1), None]);
    }

    #[test]
    fn a_name_has_one_owner_who_alone_can_withdraw_it() {
        let mut names = Names::<()>::default();
        assert_eq!(names.publish(Rank(0), vec![(PORT, "1".into())], false), JobReply::Done);
        assert_eq!(
            names.publish(Rank(1), vec![(PORT, "2".into())], false),
            JobReply::Refused(Refusal::Duplicate)
        );
        assert_eq!(
            [1, 0].map(|rank| names.unpublish(Rank(rank), &[PORT])),
            [JobReply::Refused(Refusal::NotFound), JobReply::Done]
        );
        assert_eq!(names.read(&[PORT]), JobReply::Refused(Refusal::NotFound));
    }
}
