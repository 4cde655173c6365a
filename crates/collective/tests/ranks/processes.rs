//! Ranks that are real processes: this test binary again, told its part in a variable.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rankrun_collective::{Context, Error, Interrupt, Op, Options};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

use crate::{PAIRS, TIMEOUT, assert_sums, options};

const PART: &str = "RANKRUN_TEST_PART";

/// What a rank asks in each slice of a wait.
static INTERRUPT: OnceLock<fn() -> bool> = OnceLock::new();

/// A rank, which reports on its stderr and is killed when this is dropped.
struct Rank {
    child: Child,
    lines: Lines<BufReader<ChildStderr>>,
}

impl Rank {
    fn line(&mut self) -> String {
        self.lines.next().expect("the rank has ended").unwrap()
    }

    fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    fn await_stop(&self) {
        rustix::process::waitid(WaitId::Pid(Pid::from_child(&self.child)), WaitIdOptions::STOPPED).unwrap();
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

/// Runs the calling test again in each of `size` processes, where this calls `rank` and never returns. In the
/// first process it returns once each has said "ready".
fn processes(size: usize, rank: impl Fn(Context)) -> Vec<Rank> {
    if let Ok(part) = std::env::var(PART) {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        let (index, url) = part.split_once(' ').unwrap();
        let index = index.parse().unwrap();
        let interrupt = Some(Interrupt::new(|| INTERRUPT.get().is_some_and(|is_wanted| is_wanted())));
        let context = Context::new(
            index,
            size,
            &*store::open(url).unwrap(),
            Options { interrupt, ..options(PAIRS(index)) },
        );
        rank(context.unwrap());
        std::process::exit(0);
    }
    let directory = tempfile::tempdir().unwrap();
    let start = |index| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
        command.env(PART, format!("{index} file://{}", directory.path().display()));
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        Rank { lines: BufReader::new(child.stderr.take().unwrap()).lines(), child }
    };
    let mut ranks: Vec<_> = (0..size).map(start).collect();
    ranks.iter_mut().for_each(|rank| assert_eq!(rank.line(), "ready"));
    ranks
}

fn await_end_of_stdin() {
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

#[test]
fn a_rank_that_is_killed_at_work_is_named_by_all_the_others() {
    for victim in [0, 3, 4] {
        let mut ranks = processes(5, |context| {
            eprintln!("ready");
            for count in [1, 100_000].into_iter().cycle() {
                let mut data = vec![1u32; count];
                match context.allreduce(&mut data, Op::Sum) {
                    Ok(()) => assert!(data.iter().all(|&sum| sum == 5)),
                    Err(error) => return eprintln!("{error}"),
                }
            }
        });
        drop(ranks.remove(victim));
        for line in ranks.iter_mut().map(Rank::line) {
            assert!(line.starts_with(&format!("rank {victim} is lost")), "{line}");
        }
    }
}

#[test]
fn a_rank_that_is_stopped_is_named_by_all_the_others() {
    let mut ranks = processes(4, |context| {
        eprintln!("ready");
        await_end_of_stdin();
        let error = context.with_timeout(Duration::from_millis(500)).barrier().unwrap_err();
        // On a busy machine, a rank that runs may be named too.
        let is_right = matches!(error, Error::Timeout { .. }) && error.ranks().contains(&2);
        eprintln!("{is_right}: {error}");
    });
    let victim = ranks.remove(2);
    victim.signal(Signal::STOP);
    victim.await_stop();
    ranks.iter_mut().for_each(|rank| drop(rank.child.stdin.take()));
    for line in ranks.iter_mut().map(Rank::line) {
        assert!(line.starts_with("true: timed out after 500ms waiting for"), "{line}");
    }
}

#[test]
fn time_spent_stopped_does_not_count_towards_a_timeout() {
    /// More than four slices can count for, however late each is.
    const TIMEOUT: Duration = Duration::from_secs(1);
    static SLICES: AtomicUsize = AtomicUsize::new(0);
    let mut ranks = processes(2, |context| {
        eprintln!("ready");
        if context.rank() == 0 {
            let stop_and_later_give_up = || {
                let slice = SLICES.fetch_add(1, Ordering::SeqCst) + 1;
                if slice == 1 {
                    rustix::process::kill_process(rustix::process::getpid(), Signal::STOP).unwrap();
                }
                slice == 4
            };
            INTERRUPT.set(stop_and_later_give_up).unwrap();
            eprintln!("{:?}", context.with_timeout(TIMEOUT).barrier());
        } else {
            await_end_of_stdin();
        }
    });
    ranks[0].await_stop();
    // The passing of this time is the subject.
    std::thread::sleep(TIMEOUT);
    ranks[0].signal(Signal::CONT);
    assert_eq!(ranks[0].line(), "Err(Interrupted)");
}

/// Descriptors, threads, and mappings of the library's.
fn holdings() -> [usize; 3] {
    let entries = |path| std::fs::read_dir(path).unwrap().count();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!maps.contains("/dev/shm"));
    [entries("/proc/self/fd"), entries("/proc/self/task"), maps.matches("memfd:rankrun-collective").count()]
}

/// A thread that has ended may still be listed for a moment.
fn assert_holdings_return_to(wanted: [usize; 3]) {
    let began = std::time::Instant::now();
    while holdings().iter().zip(wanted).any(|(&held, wanted)| held > wanted) {
        assert!(began.elapsed() < TIMEOUT, "{:?} are held, not {wanted:?}", holdings());
        std::thread::yield_now();
    }
}

#[test]
fn contexts_come_and_go_any_number_of_times_and_leave_nothing() {
    let at_start = holdings();
    let mut ranks = processes(3, |world| {
        let before = holdings();
        assert_eq!(before[2], usize::from(world.rank() < 2), "only ranks 0 and 1 share memory");
        for round in 0..300 {
            let context = world.duplicate().unwrap().split(Some((world.rank() + round) as i64 % 2), 0);
            let context = context.unwrap().unwrap();
            assert_sums(&context);
            if round % 100 == 0 {
                context.start(Context::barrier).unwrap().wait().unwrap();
            }
        }
        // The thread for queued messages may have started meanwhile.
        assert_holdings_return_to([before[0], before[1] + 1, before[2]]);
        drop(world);
        assert_holdings_return_to(at_start);
        eprintln!("ready");
    });
    assert!(ranks.iter_mut().all(|rank| rank.child.wait().unwrap().success()));
}
