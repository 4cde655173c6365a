//! Runs the small programs in `tests/programs` under the supervisor, with nothing being recorded.

#![cfg(target_arch = "x86_64")]

use std::ffi::CString;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::thread;

use journal::{Batch, Recorder, Sink};
use sys::seccomp::{Answer, Call, Rule};

/// A recorder that is in no interval sends nothing.
struct Unused;

impl Sink for Unused {
    fn append(&self, _: &Batch) -> bool {
        unreachable!()
    }

    fn sync(&self) {}

    fn abandon(&self, _: u64, _: String) {}
}

/// Builds a program and requires it to succeed. With `relayed` calls, it runs as in a restarted job, whose init lets
/// those calls go ahead.
fn run(name: &str, arguments: &[&str], relayed: &[libc::c_long]) {
    let directory = tempfile::tempdir().unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs").join(name).with_extension("c");
    let program = directory.path().join(name);
    let built =
        Command::new("cc").args(["-Wall", "-Werror", "-pthread", "-o"]).args([&program, &source]).status();
    assert!(built.unwrap().success());

    let (enrolment, enrolments) = rankrun_supervisor::enrolment().unwrap();
    rankrun_supervisor::serve(enrolments, &Arc::new(Recorder::new(Arc::new(Unused), Default::default())))
        .unwrap();
    let (inits_end, supervisors_end) = UnixDatagram::pair().unwrap();
    let (traps, trap) = std::sync::mpsc::channel::<sys::seccomp::Trap>();
    thread::spawn(move || {
        let (Ok(trap), mut bytes) = (trap.recv(), [0; _]) else { return };
        while inits_end.recv(&mut bytes).is_ok() {
            trap.answer(&Call::from_bytes(bytes), Answer::Proceed);
        }
    });
    // A filter is its thread's own, and is inherited by what that thread starts.
    let filtered = || {
        let rules = Vec::from_iter(relayed.iter().map(|&call| Rule::trap(call, &[])));
        match relayed {
            [] => enrolment.enrol_alone().unwrap(),
            _ => traps.send(enrolment.enrol_with(&rules, supervisors_end.as_fd()).unwrap()).unwrap(),
        }
        Command::new(&program).args(arguments).current_dir(&directory).output().unwrap()
    };
    let output = thread::scope(|scope| scope.spawn(filtered).join().unwrap());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn signals_make_no_trapped_call_fail_unless_it_blocks() {
    run("signalled", &[], &[libc::SYS_getsockname, libc::SYS_accept]);
}

#[test]
fn only_queues_that_the_job_has_made_and_left_count_as_its_own() {
    let [made, gone, others] =
        ["made", "gone", "others"].map(|name| format!("{name}-{}", std::process::id()));
    sys::ipc::PosixQueue::create(&CString::new(&*others).unwrap(), [1, 8]).unwrap();
    run(
        "queues",
        &[&format!("+{made}"), &format!("+{gone}"), &format!("-{gone}"), &format!("+{others}")],
        &[],
    );
    let created = rankrun_supervisor::created_queues();
    run("queues", &[&format!("-{made}"), &format!("-{others}")], &[]);
    assert_eq!(created, [Path::new("/dev/mqueue").join(made)]);
}
