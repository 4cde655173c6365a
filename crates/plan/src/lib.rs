//! Host lists, hostfiles and topology in; the placement of every rank out.

mod rank;

pub use rank::{HostId, MAX_HOSTS, MAX_RANKS, Rank, RankSet};
