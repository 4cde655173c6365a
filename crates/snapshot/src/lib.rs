//! The snapshot format: write, commit, verify, list, prune.
//!
//! A [`Catalog`] is one job's numbered snapshots in a [`Storage`]. Each host writes one part of a snapshot with a
//! [`PartWriter`]. The holder of the catalog's [`Lock`] then commits a [`Manifest`] that names the parts, and only
//! from then on does the snapshot count. `docs/snapshot-format.md` has the bytes.

#![forbid(unsafe_code)]

mod catalog;
pub mod cut_off;
mod error;
pub mod key;
mod lock;
mod lock_watch;
mod manifest;
mod part;
pub mod path;
mod seal;
pub mod storage;
mod workspace;

pub use catalog::{Catalog, Listed, Newest, Snapshot, Verify};
pub use error::{Error, is_held_open};
pub use lock::{Lock, Pending};
pub use lock_watch::{LEASE_TIME, LockWatch, RENEWAL_INTERVAL};
pub use manifest::Manifest;
pub use part::{Blob, BlobSource, Compression, PartReader, PartSummary, PartWriter, Staged, Zeros};
pub use seal::{Digest, FORMAT_VERSION};
pub use storage::{SharedStorage, Storage};
pub use workspace::Workspace;
