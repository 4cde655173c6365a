//! Captures of `subject.c`, in each of its situations.

#![cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rankrun_stacks::{Thread, capture, limits};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

const OPTIMIZED: &[&str] = &["-O2", "-fomit-frame-pointer"];
const READING: &[&str] = &["read", "inner", "outer", "main"];

struct Program(TempDir);

impl Program {
    fn build(flags: &[&str]) -> Self {
        let program = Self(tempfile::tempdir().unwrap());
        let mut gcc = Command::new("gcc");
        gcc.args(flags).args(["-w", "-pthread", "tests/subject.c", "-o"]).arg(program.path());
        assert!(gcc.status().expect("these tests need gcc").success());
        program
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("subject")
    }

    fn start(&self, situation: &str) -> Subject {
        Subject::start(Command::new(self.path()).args(situation.split(' ')))
    }
}

struct Subject(Child);

impl Subject {
    fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stdout.as_mut().unwrap()).lines().next();
        assert_eq!(line.unwrap().unwrap(), "ready");
        Self(child)
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }

    /// Waits until its threads and its descendants' are in these states, a letter each.
    fn settle(&self, expected: &str) -> &Self {
        let states = || -> String {
            let family = [vec![self.pid()], sys::family::descendants(self.pid())].concat();
            let tasks = family.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")).unwrap());
            let stats = tasks.map(|task| fs::read_to_string(task.unwrap().path().join("stat")).unwrap());
            stats.map(|stat| stat.rsplit_once(") ").unwrap().1[..1].to_owned()).collect()
        };
        let deadline = Instant::now() + Duration::from_secs(60);
        while states() != expected {
            assert!(Instant::now() < deadline, "its threads are {}, not {expected}", states());
            std::thread::yield_now();
        }
        self
    }

    fn threads(&self) -> Vec<Thread> {
        capture(&[self.pid()]).remove(0).unwrap()
    }

    /// Ends its input, and returns its exit status.
    fn finish(mut self) -> Option<i32> {
        self.0.wait().unwrap().code()
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[track_caller]
fn assert_calls(thread: &Thread, expected: &[&str]) {
    assert!(thread.frames.windows(expected.len()).any(|frames| frames == expected), "{thread:?}");
}

#[test]
fn a_stack_is_followed_to_its_end_however_the_program_was_built() {
    for flags in [OPTIMIZED, &["-O0"], &["-O2", "-no-pie"], &["-O2", "-static"]] {
        let threads = Program::build(flags).start("read").settle("S").threads();
        assert_eq!((threads.len(), threads[0].process.as_str()), (1, "subject"));
        assert_calls(&threads[0], READING);
        assert_eq!(threads[0].frames.last().unwrap(), "_start", "{flags:?}");
    }
}

#[test]
fn processes_in_the_same_place_have_equal_stacks_and_others_do_not() {
    let program = Program::build(OPTIMIZED);
    let subjects = ["read", "huge", "read"].map(|situation| program.start(situation));
    let stacks = capture(&subjects.each_ref().map(|subject| subject.settle("S").pid()));
    assert_eq!(stacks[0], stacks[2]);
    assert_calls(&stacks[0].as_ref().unwrap()[0], READING);
    assert_calls(&stacks[1].as_ref().unwrap()[0], &["outer", "huge", "main"]);
}

#[test]
fn a_stripped_program_is_shown_by_its_file_name() {
    let threads = Program::build(&["-O2", "-s"]).start("read").settle("S").threads();
    assert_calls(&threads[0], &["read", "subject", "libc.so.6"]);
}

#[test]
fn a_program_that_was_rebuilt_meanwhile_keeps_its_names() {
    let program = Program::build(OPTIMIZED);
    let subject = program.start("read");
    fs::rename(Program::build(&["-O0"]).path(), program.path()).unwrap();
    assert_calls(&subject.settle("S").threads()[0], READING);
}

#[test]
fn a_wrapper_comes_before_its_child_and_a_main_thread_before_the_others() {
    let program = Program::build(OPTIMIZED);
    let wrapper = Subject::start(Command::new("sh").args(["-c", "$0 threads; exit"]).arg(program.path()));
    let threads = wrapper.settle("SSS").threads();
    assert_eq!(Vec::from_iter(threads.iter().map(|thread| &thread.process)), ["sh", "subject", "subject"]);
    assert_calls(&threads[1], &["inner", "main"]);
    assert_calls(&threads[2], &["inner", "outer", "worker"]);
    assert_eq!(wrapper.finish(), Some(0));
}

#[test]
fn threads_that_outlive_the_main_one_are_shown() {
    let threads = Program::build(OPTIMIZED).start("headless").settle("ZS").threads();
    assert_eq!(threads.len(), 1);
    assert_calls(&threads[0], &["inner", "outer", "worker"]);
}

#[test]
fn a_stack_is_followed_through_a_signal_handler() {
    let threads = Program::build(OPTIMIZED).start("crash").settle("S").threads();
    assert_calls(&threads[0], &["handler", "<signal handler called>", "crash", "main"]);
}

#[test]
fn a_running_thread_is_followed_from_wherever_it_is() {
    let subject = Program::build(OPTIMIZED).start("spin");
    (0..100).for_each(|_| assert_calls(&subject.threads()[0], &["spin", "main"]));
}

#[test]
fn a_deep_stack_is_cut_and_says_so() {
    let frames = Program::build(OPTIMIZED).start("deep").settle("S").threads().remove(0).frames;
    assert_eq!(frames[limits::MAX_FRAMES - 1..], ["recurse", "..."]);
}

#[test]
fn calls_that_a_stop_would_fail_go_on() {
    let subject = Program::build(OPTIMIZED).start("fragile");
    (0..3).for_each(|_| assert_eq!(subject.settle("SSS").threads().len(), 3));
    subject.settle("SSS");
    assert_eq!(subject.finish(), Some(0));
}

#[test]
fn no_signal_is_lost_or_doubled() {
    let subject = Program::build(OPTIMIZED).start("signals");
    (0..200).for_each(|_| assert_eq!(subject.threads().len(), 2));
    assert_eq!(subject.finish(), Some(0));
}

#[test]
fn a_stopped_process_stays_stopped_until_it_is_continued() {
    let subject = Program::build(OPTIMIZED).start("threads");
    kill_process(subject.settle("SS").pid(), Signal::STOP).unwrap();
    assert_calls(&subject.settle("TT").threads()[1], &["inner", "outer", "worker"]);
    kill_process(subject.settle("TT").pid(), Signal::CONT).unwrap();
    assert_eq!(subject.finish(), Some(0));
}

#[test]
fn a_thread_in_uninterruptible_sleep_is_shown_and_wakes_as_usual() {
    let subject = Program::build(OPTIMIZED).start("stuck");
    let threads = subject.settle("DS").threads();
    assert_eq!(threads[0].frames[0], "syscall");
    #[cfg(target_arch = "x86_64")]
    assert_calls(&threads[0], &["syscall", "stuck", "main"]);
    assert_eq!(subject.finish(), Some(0));
}

#[test]
fn a_process_that_dies_meanwhile_keeps_its_status_for_its_parent() {
    let program = Program::build(OPTIMIZED);
    for threads in 0..50 {
        let subject = program.start(&format!("dying {}", threads * 4));
        let error = std::iter::repeat_with(|| capture(&[subject.pid()]).remove(0)).find_map(Result::err);
        assert_eq!(error.unwrap(), "it has exited");
        assert_eq!(subject.finish(), Some(42));
    }
}

#[test]
fn a_program_in_other_pid_and_mount_namespaces_is_found_there() {
    let unshare = || {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "--pid", "--kill-child"]);
        command
    };
    if !unshare().arg("true").status().is_ok_and(|status| status.success()) {
        assert!(std::env::var_os("CI").is_none(), "cannot make namespaces");
        return eprintln!("skipped: cannot make namespaces");
    }
    // Outside, the same path is another build.
    let (inside, outside) = (Program::build(OPTIMIZED), Program::build(&["-O0", "-s"]));
    let script = "mount --bind $0 $1 && exec $1 read";
    let subject = Subject::start(unshare().args(["sh", "-c", script]).args([inside.path(), outside.path()]));
    assert_calls(&subject.settle("SS").threads()[1], READING);
}
