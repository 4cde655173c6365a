//! What the engine knows of each context: how far its collectives have come, and whether it is broken.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Class, Engine, Header, PeerId, Ticket};
use crate::call::Call;
use crate::error::Error;

#[derive(Default)]
pub struct Group {
    /// The other members, who are told of a failure.
    pub others: Arc<[PeerId]>,
    /// How many collectives this rank has begun.
    pub begun: u64,
    /// Whether the last of those is still under way.
    pub is_in_call: bool,
    /// The first collective that cannot succeed, and why. A slower rank still completes those before it.
    pub fault: Option<(u64, Error)>,
    /// The latest collective that each peer is known to be in, from messages that no receive has taken.
    pub claims: BTreeMap<PeerId, (u64, Call)>,
    /// Who has answered this rank's [`Class::Query`].
    pub present: BTreeSet<PeerId>,
    /// Lists that each call borrows, for its sends and its receives.
    pub tickets: [Vec<Ticket>; 2],
}

impl Group {
    /// The error that the collective with this number has to end with.
    pub fn fault_at(&self, number: u64) -> Option<&Error> {
        self.fault.as_ref().filter(|(first, _)| *first <= number).map(|(_, error)| error)
    }
}

impl Engine {
    /// A context exists at every member before any may use it, so messages for an unknown one are late ones.
    #[inline]
    pub fn group(&mut self, context: u64) -> &mut Group {
        self.groups.entry(context).or_default()
    }

    pub fn forget(&mut self, context: u64) {
        self.groups.remove(&context);
        self.purge(context);
    }

    /// Breaks a context from its collective `first` on, and tells the other members.
    ///
    /// Every member passes the news on. So it comes ahead of the end of that member's link, and nobody is
    /// blamed for having left in consequence.
    pub fn fail(&mut self, context: u64, first: u64, error: Error) {
        let Some(group) = self.groups.get_mut(&context).filter(|group| group.fault_at(first).is_none())
        else {
            return;
        };
        let (others, payload) = (group.others.clone(), rmp_serde::to_vec(&error).unwrap_or_default());
        group.fault = Some((first, error));
        for &id in others.iter() {
            self.notify(id, Header::new(Class::Fault, context, first, Call::default()), payload.clone());
        }
        self.has_changed = true;
    }

    /// Acts on a message that no receive has taken, and returns whether one still might.
    pub(super) fn note(&mut self, id: PeerId, header: &Header) -> bool {
        let Some(group) = self.groups.get_mut(&header.context) else { return false };
        match header.class() {
            Some(Class::Tagged) => return true,
            Some(Class::Present) => drop(group.present.insert(id)),
            _ => drop(group.claims.insert(id, (header.tag, header.call))),
        }
        let is_wanted = header.class() == Some(Class::Collective) && group.fault_at(header.tag).is_none();
        if header.class() == Some(Class::Query) && header.tag < group.begun {
            self.notify(id, Header::new(Class::Present, header.context, header.tag, header.call), Vec::new());
        }
        is_wanted
    }
}
