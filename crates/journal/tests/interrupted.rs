//! A process may be killed after its call was recorded, and before the call has run.
//!
//! This plays the supervisor and the job in one, on real files. Nobody else changes them, so going back has no conflict.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write as _;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rankrun_journal::{
    Batch, Changes, Error, Interval, Journal, Log, Open, Options, Plan, Recorder, Rename, Rollback, Sink,
    Target, Usage, Write,
};
use rustix::fs::{CWD, Mode, OFlags, RenameFlags};
use rustix::time::{ClockId, clock_gettime};
use sys::descriptor::Descriptor;
use sys::stat::Stat;

const NAMES: [&str; 6] = ["a", "b", "c", "d", "d/a", "d/b"];
/// The others are free at the start, and `d` is a directory.
const OLD_FILES: [&str; 2] = ["a", "d/a"];

type Name = &'static str;

#[derive(Clone, Debug)]
enum Call {
    Open(Name, OFlags),
    /// To the file that was opened last, at this offset or else its own.
    Write(Option<u64>),
    Close,
    Truncate(Name, u64),
    Rename(Name, Name),
    Exchange(Name, Name),
    Link(Name, Name),
    Remove(Name),
    MakeDirectory(Name),
}

fn call() -> impl Strategy<Value = Call> {
    let name = || prop::sample::select(&NAMES[..]);
    let access = prop::sample::select(vec![OFlags::WRONLY, OFlags::RDWR]);
    let more = prop::sample::select(vec![OFlags::empty(), OFlags::TRUNC, OFlags::APPEND]);
    prop_oneof![
        4 => (name(), access, more).prop_map(|(name, access, more)| Call::Open(name, access | more)),
        4 => prop::option::of(0..12u64).prop_map(Call::Write),
        2 => Just(Call::Close),
        1 => (name(), 0..12u64).prop_map(|(name, length)| Call::Truncate(name, length)),
        3 => (name(), name()).prop_map(|(from, to)| Call::Rename(from, to)),
        1 => (name(), name()).prop_map(|(one, other)| Call::Exchange(one, other)),
        1 => (name(), name()).prop_map(|(from, to)| Call::Link(from, to)),
        1 => name().prop_map(Call::Remove),
        1 => name().prop_map(Call::MakeDirectory),
    ]
}

struct ToLog(Arc<Log>);

impl Sink for ToLog {
    fn append(&self, batch: &Batch) -> bool {
        self.0.append(&[batch]).is_ok()
    }

    fn sync(&self) {}

    fn abandon(&self, _: u64, why: String) {
        panic!("{why}")
    }
}

/// A host with one process.
struct Host {
    root: PathBuf,
    recorder: Recorder,
    /// With whether each is watched.
    open: Vec<(File, bool)>,
}

impl Host {
    fn record<T>(&self, note: impl FnOnce(&mut Changes) -> Result<T, Error>) -> T {
        self.recorder.record(note).unwrap()
    }

    /// Records `call`, and makes it if it `runs`. It may fail.
    fn make(&mut self, call: &Call, runs: bool, data: &[u8]) {
        let path = |name: Name| self.root.join(name);
        match *call {
            Call::Open(name, flags) => {
                let (path, flags) = (path(name), flags | OFlags::CREATE);
                let Ok(found) = Stat::of_name(&path) else { return };
                let open = self.record(|changes| changes.open(&path, found, flags, || true));
                let file = runs.then(|| rustix::fs::open(&path, flags, Mode::RWXU).ok()).flatten();
                self.open.extend(file.map(|file| (file.into(), open == Open::Watched)));
            }
            Call::Write(offset) => {
                let Some((file, is_watched)) = self.open.last() else { return };
                if *is_watched || offset.is_some() {
                    let descriptor =
                        Descriptor { thread: rustix::process::getpid(), number: file.as_raw_fd() as u32 };
                    let (length, tail) = (data.len() as u64, &|_| Some(data.to_vec()));
                    let write = Write { descriptor, offset, appends: false, length, tail };
                    self.record(|changes| changes.write(&write));
                }
                match offset {
                    _ if !runs => {}
                    Some(offset) => file.write_all_at(data, offset).unwrap(),
                    None => (&*file).write_all(data).unwrap(),
                }
            }
            Call::Close => drop(self.open.pop()),
            Call::Truncate(name, length) => {
                self.record(|changes| changes.truncate(Target::Name(&path(name)), length));
                runs.then(|| truncate(&path(name), length));
            }
            Call::Rename(from, to) => {
                self.record(|changes| changes.rename(&path(from), &path(to), Rename::Replace));
                runs.then(|| fs::rename(path(from), path(to)));
            }
            Call::Exchange(one, other) => {
                self.record(|changes| changes.rename(&path(one), &path(other), Rename::Exchange));
                runs.then(|| {
                    rustix::fs::renameat_with(CWD, path(one), CWD, path(other), RenameFlags::EXCHANGE)
                });
            }
            Call::Link(from, to) => {
                self.record(|changes| changes.link(Target::Name(&path(from))));
                self.record(|changes| changes.create(&path(to)));
                runs.then(|| fs::hard_link(path(from), path(to)));
            }
            Call::Remove(name) => {
                let (path, is_directory) = (path(name), path(name).is_dir());
                self.record(|changes| changes.remove(&path, is_directory));
                runs.then(|| if is_directory { fs::remove_dir(path) } else { fs::remove_file(path) });
            }
            Call::MakeDirectory(name) => {
                self.record(|changes| changes.create(&path(name)));
                runs.then(|| fs::create_dir(path(name)));
            }
        }
    }
}

/// By name, since a descriptor's close would be another program's.
fn truncate(path: &Path, length: u64) {
    let path = std::ffi::CString::new(path.as_os_str().as_encoded_bytes()).unwrap();
    // SAFETY: the path is a C string.
    unsafe { libc::truncate(path.as_ptr(), length as i64) };
}

/// Each name below `root`, with its mode and contents.
fn tree(root: &Path) -> BTreeMap<PathBuf, (u32, Option<Vec<u8>>)> {
    let mut found = BTreeMap::new();
    for path in fs::read_dir(root).into_iter().flatten().map(|entry| entry.unwrap().path()) {
        found.extend(tree(&path));
        found.insert(path.clone(), (path.metadata().unwrap().mode(), fs::read(path).ok()));
    }
    found
}

/// The hosts make `calls`, each by its number. Then they are killed in turn, each in one of the `last` calls.
fn goes_back(calls: &[(usize, Call)], last: &[Call]) {
    let directory = tempfile::tempdir().unwrap();
    let top = directory.path().canonicalize().unwrap();
    let (root, journal) = (top.join("files"), Journal::within(&top));
    fs::create_dir_all(root.join("d")).unwrap();
    OLD_FILES.iter().for_each(|name| fs::write(root.join(name), format!("old {name}")).unwrap());
    // A file counts as older than an interval by the kernel's coarse clock.
    let made = clock_gettime(ClockId::Realtime);
    while clock_gettime(ClockId::RealtimeCoarse) <= made {
        std::thread::sleep(Duration::from_millis(1));
    }
    let (before, number) = (tree(&root), journal.begin(0, None).unwrap());
    let sink = Arc::new(ToLog(Log::open(&journal, number).unwrap()));
    let mut hosts = Vec::from_iter((0..last.len() as u32).map(|host| {
        let recorder = Recorder::new(sink.clone(), Default::default());
        let (journal, is_alone) = (Some(journal.clone()), last.len() == 1);
        recorder.turn(Some(Interval { number, journal, host, is_alone, exempt: Vec::new() }));
        Host { root: root.clone(), recorder, open: Vec::new() }
    }));

    for (index, (host, call)) in calls.iter().enumerate() {
        hosts[host % last.len()].make(call, true, format!("<{index}>").as_bytes());
        hosts.iter().for_each(|host| host.recorder.note_closings());
    }
    for (host, call) in hosts.iter_mut().zip(last) {
        host.make(call, false, b"last");
        host.open.clear();
        host.recorder.turn(None);
    }

    let shares = Usage::read(&journal, &[number]).unwrap().share_out(&BTreeMap::new());
    for share in shares.values() {
        let plan = Plan::new(&journal, share, &Options::default(), &[]).unwrap();
        assert_eq!(plan.conflicts(), []);
        let mut rollback = Rollback::begin(plan, &journal, &top.join("plan"), top.join("cut-off")).unwrap();
        rollback.finish(&mut |_, _| {}).unwrap();
    }
    assert_eq!(tree(&root), before);
}

/// `PROPTEST_RNG_SEED` gives another run, of `PROPTEST_CASES`.
fn config() -> Config {
    let given = Config::default();
    let cases = if given.rng_seed == RngSeed::Random { 128 } else { given.cases };
    let rng_seed = if given.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { given.rng_seed };
    Config { cases, rng_seed, failure_persistence: None, ..given }
}

#[test]
fn a_file_that_was_about_to_be_replaced_has_no_conflict() {
    goes_back(&[(0, Call::Open("b", OFlags::WRONLY)), (0, Call::Close)], &[Call::Rename("b", "a")]);
}

#[test]
fn a_write_that_never_ran_is_no_conflict_in_a_file_that_another_host_has_open() {
    let calls =
        [(0, "a"), (1, "a"), (1, "b"), (1, "a")].map(|(host, name)| (host, Call::Open(name, OFlags::RDWR)));
    goes_back(&calls, &[Call::Close, Call::Write(Some(0))]);
}

#[test]
fn writes_to_a_file_that_another_host_has_removed_are_undone() {
    let calls = [(0, Call::Open("a", OFlags::RDWR)), (1, Call::Remove("a")), (0, Call::Write(None))];
    goes_back(&calls, &[Call::Close, Call::Close]);
}

#[test]
fn a_file_is_not_taken_for_new_because_it_got_a_name_that_was_noted_as_free() {
    let calls = [Call::Link("b", "c"), Call::Truncate("a", 0), Call::Link("a", "c")].map(|call| (0, call));
    goes_back(&calls, &[Call::Close]);
    goes_back(&calls, &[Call::Close, Call::Close]);
}

#[test]
fn a_name_that_another_host_has_freed_is_created_anew() {
    let create = (0, Call::Open("b", OFlags::WRONLY));
    goes_back(&[create.clone(), (1, Call::Rename("b", "a")), create], &[Call::Close, Call::Close]);
}

#[test]
fn what_a_host_adds_to_the_file_that_has_replaced_its_own_is_the_jobs() {
    let open = |name| Call::Open(name, OFlags::WRONLY | OFlags::APPEND);
    let calls =
        [(1, open("c")), (0, open("b")), (1, Call::Rename("c", "b")), (0, open("b")), (0, Call::Write(None))];
    goes_back(&calls, &[Call::Close, Call::Close]);
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn one_host_goes_back_whichever_call_never_ran(
        calls in prop::collection::vec((Just(0), call()), 0..16),
        last in call(),
    ) {
        goes_back(&calls, &[last]);
    }

    #[test]
    fn two_hosts_go_back_whichever_calls_never_ran(
        calls in prop::collection::vec((0..2usize, call()), 0..16),
        last in [call(), call()],
    ) {
        goes_back(&calls, &last);
    }
}
