//! What a new user meets first: the packages and the manual.
//!
//! `tests/clean-root` does the same with release builds, on a system that has nothing else.

#[path = "../harness/mod.rs"]
mod harness;

mod manual;
mod packages;

use std::path::PathBuf;

fn repository() -> PathBuf {
    harness::fixture("..").canonicalize().unwrap()
}
