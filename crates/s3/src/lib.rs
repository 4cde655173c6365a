//! A prefix of an S3 bucket as a [`Storage`](snapshot::Storage).
//!
//! The endpoint, the region and the credentials are found as AWS's own tools find them. The server must honour
//! `If-Match` and `If-None-Match` on writes, since the lock rests on them. `docs/object-stores.md` is the manual.

#![forbid(unsafe_code)]

mod bucket;
mod client;
mod failure;
mod lease;
mod listing;
mod location;
mod object;
mod settings;
mod upload;

pub use bucket::Bucket;
pub use location::Location;
