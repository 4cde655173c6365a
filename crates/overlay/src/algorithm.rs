//! The user's choice of how fences travel.

use serde::{Deserialize, Serialize};

/// How the hosts of a fence exchange their contributions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FenceAlgorithm {
    /// By host count and size.
    Auto,
    /// In to a root, then out again.
    Tree,
    /// From neighbour to neighbour.
    Ring,
    /// Over doubling distances.
    Bruck,
}

impl FenceAlgorithm {
    /// Every one.
    pub const ALL: [Self; 4] = [Self::Auto, Self::Tree, Self::Ring, Self::Bruck];

    /// What `--fence` calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Tree => "tree",
            Self::Ring => "ring",
            Self::Bruck => "bruck",
        }
    }
}
