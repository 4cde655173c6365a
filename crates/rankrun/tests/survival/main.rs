//! Jobs that are saved, restarted, moved and recovered, through the real binary.

mod background;
mod chaos;
mod collectives;
mod commands;
mod damage;
mod directories;
mod fabric;
mod files;
mod hosts;
mod insides;
mod libraries;
mod logs;
mod object_stores;
mod recovery;
mod refusals;
mod restarts;
mod rollback;
mod scripts;
mod sharing;
mod soak;
mod streams;
mod testbed;

use std::time::Duration;

use rand::Rng;
use rand::rngs::SmallRng;
use testkit::{Job, Launch, Outcome, Process, Signal, Site};

/// A rank that numbers the lines of its stdin, so that a test decides how far it comes.
const COUNTER: &str =
    r#"n=0; echo ready; while read -r word; do n=$((n + 1)); echo "$n $word"; done; echo end"#;

/// A [`COUNTER`] that has 20 MB of memory besides, and adds each word to the file `words`.
const WRITER: &str = r#"ballast=$(seq 2600000); n=0; echo ready
while read -r word; do n=$((n + 1)); echo "$word" >>words; echo "$n $word"; done; echo "end ${#ballast}""#;
/// Its last line.
const WRITER_END: &str = "end 19688895\n";

/// Tests run side by side on this host, so each calls its job something else.
trait Named {
    fn job_name(&self) -> String;
    /// rankrun with `arguments`, in which `JOB` stands for that name.
    fn named(&self, arguments: &str) -> Launch<'_>;
}

impl Named for Site {
    fn job_name(&self) -> String {
        self.directory().parent().unwrap().file_name().unwrap().display().to_string()
    }

    fn named(&self, arguments: &str) -> Launch<'_> {
        self.rankrun(&arguments.replace("JOB", &self.job_name()))
    }
}

/// Starts one [`COUNTER`], called `JOB`, with its snapshots in `snaps`.
fn counter(site: &Site, options: &str) -> Job {
    let mut job = site.named(&format!("--name JOB --checkpoint-dir snaps {options}")).script(COUNTER).start();
    job.await_output("ready");
    job
}

/// Gives a [`COUNTER`] a line, which must be its `number`th.
#[track_caller]
fn count(job: &mut Job, number: u32) {
    job.send(&format!("word{number}\n"));
    job.await_output(&format!("{number} word{number}\n"));
}

/// Lets a job that reads stdin run to its end.
#[track_caller]
fn conclude(mut job: Job) -> Outcome {
    job.close_stdin();
    job.finish()
}

/// Saves and stops a job, as a scheduler would ask it to.
#[track_caller]
fn stop(job: Job) -> Outcome {
    job.signal(Signal::TERM);
    let outcome = job.finish();
    outcome.assert_status(75).assert_says("rankrun restart");
    outcome
}

/// The numbers of the complete snapshots in `snaps`.
fn snapshots(site: &Site) -> Vec<u64> {
    complete(site.rankrun("inspect snaps --json"))
}

/// The same of any `inspect --json`.
fn complete(inspect: Launch) -> Vec<u64> {
    let listed = inspect.run().json();
    let complete = listed.as_array().unwrap().iter().filter(|snapshot| snapshot["complete"] == true);
    complete.map(|snapshot| snapshot["seq"].as_u64().unwrap()).collect()
}

/// What a command prints when nothing interrupts it.
fn uninterrupted(site: &Site, command: &str) -> String {
    site.rankrun(command).run().assert_ok().stdout().into_owned()
}

/// Lets a job run on, to a moment that the seed chooses. Nothing depends on how far it has come by then.
fn dawdle(random: &mut SmallRng, most_millis: u64) {
    std::thread::sleep(Duration::from_micros(random.random_range(0..most_millis * 1000)));
}

/// Kills a process, unless it has just ended by itself.
fn kill(process: &Process) {
    let _ = sys::signal::send(rustix::process::Pid::from_raw(process.pid).unwrap(), libc::SIGKILL);
}

/// A number from the environment, for the long form of a test.
fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}
