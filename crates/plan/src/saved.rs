//! A placement as a snapshot stores it, and as daemons are sent it.
//!
//! The names of the fields are the format, and `crates/samples` pins them. The live types explain what the fields mean.
//! Each converts itself without `..`, so a new field does not compile until it is saved or left out on purpose.

use std::ops::Range;

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Placement {
    pub hosts: HostTable,
    pub program_ends: Vec<u32>,
    pub runs: Vec<[u32; 7]>,
    pub by_host: Vec<u32>,
}

pub(crate) type HostTable = Vec<Series>;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Series {
    pub first: Host,
    pub digits: Range<usize>,
    pub end: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Host {
    pub name: String,
    pub user: Option<String>,
    pub slots: u32,
}
