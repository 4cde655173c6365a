//! Launching, as a user sees it: every test runs the real binary.

mod addresses;
mod advice;
mod arguments;
mod bench;
mod endings;
mod environment;
mod events;
mod guards;
mod hangs;
mod inspection;
mod libraries;
mod placement;
mod remote_start;
mod scripts;
mod settings;
mod shared_machines;
mod streams;
mod terminal;
mod wire_up;

/// A rank that says `up`, and then outlasts any test.
const IDLE: &str = "echo up; exec sleep 999";
/// Waits, in a rank's script, until the test writes the file `go`.
const AWAIT_GO: &str = "until [ -e go ]; do sleep 0.05; done";
/// Long enough for a busy machine to keep up its heartbeats.
const HOST_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(4);

fn short_host_timeout() -> String {
    format!("--host-timeout {}", HOST_TIMEOUT.as_secs())
}

/// For tests that show that something is not taken for a lost host.
fn outlast_the_host_timeout() {
    std::thread::sleep(HOST_TIMEOUT * 3 / 2);
}
