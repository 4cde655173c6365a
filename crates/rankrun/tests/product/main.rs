//! What a new user meets first: the packages, the manual and the Tab key.
//!
//! `tests/clean-root` does the same with release builds, on a system that has nothing else.

#[path = "../harness/mod.rs"]
mod harness;

mod completions;
mod manual;
mod packages;

use std::path::PathBuf;

fn repository() -> PathBuf {
    harness::fixture("..").canonicalize().unwrap()
}
