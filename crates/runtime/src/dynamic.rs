//! What the launcher tells daemons of a job that changes while it runs.

use plan::{Placement, Rank};
use serde::{Deserialize, Serialize};
use wire::{Program, Spec};

/// The payload of [`wire::Order::Rule`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Ruling {
    /// To the question with this ticket.
    Answer(u64, pmi::Answer),
    Raise(pmi::Event),
    /// This rank has died, and the others go on.
    Died(Rank),
    /// Tell the programs that link rankrun's library.
    Lost(hub::protocol::Ending),
    /// Take note of a world, and report [`wire::Report::Grown`].
    Grow(Growth),
    /// Start the ranks from this one on.
    Populate(Rank),
}

/// A world that is spawned.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Growth {
    pub world: pmi::Spawned,
    /// Of the whole job, with that world last.
    pub placement: Placement,
    pub programs: Vec<Program>,
}

impl Growth {
    pub fn apply(&self, spec: &mut Spec) {
        spec.placement = self.placement.clone();
        spec.programs.extend(self.programs.iter().cloned());
    }
}
