//! Every kind of store against one contract, and what is each kind's own.

mod contract;
mod directory;
mod meeting;
mod redis;
mod tcp;
mod urls;

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

/// How long anything may take before it counts as a hang.
const LONG: Duration = Duration::from_secs(120);

/// A TCP store makes a secret in the home directory, which must not be the user's. Only before `main` is there no
/// other thread that may be reading the environment.
#[used]
#[unsafe(link_section = ".init_array")]
static USE_SCRATCH_HOME: extern "C" fn() = {
    extern "C" fn set_home() {
        // SAFETY: the process has one thread.
        unsafe { std::env::set_var("HOME", env!("CARGO_TARGET_TMPDIR")) };
    }
    set_home
};

/// A port of loopback that a server can listen on, and that the kernel gives to nobody else meanwhile.
struct Port {
    number: u16,
    _holder: OwnedFd,
}

impl Port {
    fn reserve() -> Self {
        let holder =
            net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
        net::sockopt::set_socket_reuseaddr(&holder, true).unwrap();
        net::bind(&holder, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
        let number = SocketAddr::try_from(net::getsockname(&holder).unwrap()).unwrap().port();
        Self { number, _holder: holder }
    }
}

#[track_caller]
fn assert_says<T>(outcome: Result<T, rankrun_store::Error>, parts: &[&str]) -> String {
    let message = outcome.err().expect("an error").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}\nlacks one of {parts:?}");
    message
}
