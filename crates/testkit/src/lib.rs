//! Drives the real binary, on this host or on a cluster of namespaces.
//!
//! ```ignore
//! let Some(site) = Site::cluster(2) else { return };
//! let mut job = site.rankrun("-H node[1-2]").script("echo up; sleep 999").start();
//! job.await_lines("up", 2);
//! site.testbed("crash node2");
//! job.finish().assert_status(125).assert_says("node2");
//! site.assert_nothing_left();
//! ```
//!
//! What needs root or a peer returns an `Option`. Where that is `None`, the test has been reported as
//! skipped; with `CI` set it fails instead.

#![allow(missing_docs, reason = "an assertion's name says what it asserts")]

mod examples;
mod job;
mod launch;
mod libraries;
mod outcome;
mod peers;
mod process;
mod s3;
mod site;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

pub use job::Job;
pub use launch::Launch;
pub use outcome::Outcome;
pub use peers::{Mpi, installed, peer};
pub use process::Process;
pub use rustix::process::Signal;
pub use s3::{S3_KEY, S3_SECRET, S3Server};
pub use site::{ORDINARY_USER, Site};

/// How long anything may take before it counts as a hang. `RANKRUN_TEST_TIMEOUT` gives it in seconds.
pub fn timeout() -> Duration {
    Duration::from_secs(std::env::var("RANKRUN_TEST_TIMEOUT").map_or(120, |text| text.parse().unwrap()))
}

/// The `rankrun` that Cargo has built for this test, which is in `deps` beside it.
fn built_binary() -> PathBuf {
    std::env::current_exe().unwrap().parent().unwrap().with_file_name("rankrun")
}

/// Tries `attempt` until it succeeds. If it never does, its last error fails the test.
#[track_caller]
pub fn retry<T>(mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + timeout();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(why) => assert!(Instant::now() < deadline, "after {:?}: {why}", timeout()),
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Waits until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    retry(|| if condition() { Ok(()) } else { Err(format!("it is still not so that {what}")) });
}

/// `Some` if the test can go on. Otherwise says that it lacks `what`.
pub fn require(what: &str, present: bool) -> Option<()> {
    if !present {
        assert!(std::env::var_os("CI").is_none(), "this test needs {what}; see tests/install-peers");
        // `eprintln!` would be captured, and shown only for a test that fails.
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        let _ = writeln!(std::io::stderr(), "skipped {test}: it needs {what}");
    }
    present.then_some(())
}

pub fn require_root() -> Option<()> {
    require("root", rustix::process::geteuid().is_root())
}

/// A path below the repository's `tests/`.
pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests").join(path)
}

/// The stdout of a tool that has to succeed.
#[track_caller]
pub fn tool(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

#[track_caller]
fn words(line: &str) -> Vec<String> {
    shlex::split(line).expect("quotes are balanced")
}
