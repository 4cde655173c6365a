//! What a new user meets first: the packages, the manual and the Tab key.
//!
//! `tests/clean-root` does the same with release builds, on a system that has nothing else.

mod completions;
mod manual;
mod packages;

use std::path::PathBuf;

fn repository() -> PathBuf {
    testkit::fixture("..").canonicalize().unwrap()
}
