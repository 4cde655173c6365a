//! Launching, as a user sees it: every test runs the real binary.

#[path = "../harness/mod.rs"]
mod harness;

mod libraries;
