//! The snapshot format on disk: write, commit, verify, list, prune.
//!
//! A checkpoint [`Directory`] holds numbered snapshots. Each host writes one part of a snapshot with a
//! [`PartWriter`]; the holder of the directory's [`Lock`] then commits a [`Manifest`] that names the
//! parts, and only from then on does the snapshot count. `docs/snapshot-format.md` has the bytes.

#![forbid(unsafe_code)]

mod directory;
mod error;
mod lineage;
mod lock;
mod manifest;
mod part;
pub mod path;
mod seal;

pub use directory::{Directory, Listed, Newest, Scrutiny, Snapshot};
pub use error::Error;
pub use lock::{Lock, Pending};
pub use manifest::Manifest;
pub use part::{Compression, PartReader, PartSummary, PartWriter, Zeros, path_of as part_path};
pub use seal::{Digest, FORMAT_VERSION};
