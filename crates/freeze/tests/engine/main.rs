//! Saves and restores the small programs in `tests/programs`.
//!
//! Each case runs in a process of its own, which has one thread and is a subreaper as the engine requires.
//! Under root, each runs a second time as an ordinary user.

mod changes;
mod cluster;
mod keeper;
mod network;
mod ours;
mod refusals;
mod resources;

use std::os::unix::fs::chown;
use std::path::Path;
use std::{env, fs, panic, process};

use libtest_mimic::{Arguments, Failed, Trial};
use rustix::process::{DumpableBehavior, Gid, Uid, WaitOptions};

const NOBODY: u32 = 65534;
/// A case that hangs is ended after so many seconds.
const CASE_TIMEOUT: u32 = 20;

type Case = (&'static str, fn());

/// Lists functions under their own names.
#[macro_export]
macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        pub const CASES: &[$crate::Case] = &[$((stringify!($case), $case)),*];
    };
}

fn main() {
    let users = if rustix::process::geteuid().is_root() { &[None, Some(NOBODY)][..] } else { &[None] };
    let mut trials = Vec::new();
    for &user in users.iter().filter(|_| cfg!(target_arch = "x86_64")) {
        let suffix = user.map_or("", |_| "::without_root");
        for program in resources::PROGRAMS {
            let run = move || isolated(user, || resources::survives(program));
            trials.push(Trial::test(format!("restart_keeps_{program}{suffix}"), run));
        }
        for program in resources::SHIELDED_PROGRAMS {
            let run = move || isolated(user, || resources::survives_behind_the_shield(program));
            trials.push(Trial::test(format!("shield_keeps_{program}{suffix}"), run));
        }
        for &(name, case) in [resources::CASES, ours::CASES, refusals::CASES, changes::CASES, network::CASES]
            .into_iter()
            .flatten()
        {
            trials.push(Trial::test(format!("{name}{suffix}"), move || isolated(user, case)));
        }
    }
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials).exit()
}

/// Runs a case in a new process and an empty directory, with the programs' sources in `../programs`.
fn isolated(user: Option<u32>, case: impl FnOnce()) -> Result<(), Failed> {
    let scratch = tempfile::tempdir()?;
    let (programs, work) = (scratch.path().join("programs"), scratch.path().join("work"));
    [&programs, &work].into_iter().try_for_each(fs::create_dir)?;
    for source in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs"))?.flatten() {
        fs::copy(source.path(), programs.join(source.file_name()))?;
    }
    [scratch.path(), &work].into_iter().try_for_each(|path| chown(path, user, user))?;

    let Some(child) = sys::process::fork()? else {
        let passed = panic::catch_unwind(panic::AssertUnwindSafe(|| {
            env::set_current_dir(work).unwrap();
            // A killed program's System V segments then go with the case. Only root can do this.
            // SAFETY: this flag changes none of the process's descriptors.
            let _ = unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWIPC) };
            user.into_iter().for_each(become_user);
            rustix::process::set_child_subreaper(Some(rustix::process::getpid())).unwrap();
            sys::process::seal_inherited_descriptors().unwrap();
            // SAFETY: this call takes only a number.
            unsafe { libc::alarm(CASE_TIMEOUT) };
            case();
        }));
        keeper::kill_all();
        process::exit(passed.is_err().into())
    };
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let status = rustix::process::waitpid(Some(child), WaitOptions::empty())?.map(|(_, status)| status);
    keeper::kill_all();
    if status.is_some_and(|status| status.exit_status() == Some(0)) {
        Ok(())
    } else {
        Err(format!("{status:?}").into())
    }
}

fn become_user(id: u32) {
    rustix::thread::set_thread_groups(&[]).unwrap();
    rustix::thread::set_thread_gid(Gid::from_raw(id)).unwrap();
    rustix::thread::set_thread_uid(Uid::from_raw(id)).unwrap();
    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
}
