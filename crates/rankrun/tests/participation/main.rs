//! Programs that take part in their job through the client library, under the real binary.

mod examples;
mod hooks;
mod losses;
mod messages;
mod saving;
mod sharing;
mod values;

use testkit::{Job, Launch, Outcome, Site};

/// A job of `tests/programs/puppet.rs`.
struct Puppets {
    job: Job,
    /// How many lines of stdout have been dealt with.
    seen: usize,
}

impl Puppets {
    fn start(site: &Site, ranks: usize, options: &str) -> Self {
        site.build_example("puppet");
        Self::of(site.rankrun(&format!("--stdin all -n {ranks} {options} ./puppet")), ranks)
    }

    fn of(launch: Launch<'_>, ranks: usize) -> Self {
        let mut job = launch.start();
        job.await_lines(" ready", ranks);
        Self { job, seen: 0 }
    }

    /// Gives orders, and does not wait.
    fn tell(&mut self, lines: &str) {
        self.seen = self.job.so_far().stdout().lines().count();
        self.job.send(&format!("{lines}\n"));
    }

    /// The rest of the first line since the last order that starts so.
    #[track_caller]
    fn hear(&mut self, start: &str) -> String {
        let seen = self.seen;
        let find = |so_far: &Outcome| {
            let stdout = so_far.stdout();
            stdout
                .split_inclusive('\n')
                .skip(seen)
                .find_map(|line| Some(line.strip_prefix(start)?.strip_suffix('\n')?.to_owned()))
        };
        self.job.await_until(&format!("a line that starts with {start:?}"), |so_far| find(so_far).is_some());
        find(self.job.so_far()).unwrap()
    }

    /// Gives one rank an order, and returns its outcome.
    #[track_caller]
    fn ask(&mut self, line: &str) -> String {
        self.tell(line);
        self.hear(&format!("{}: ", line.split(' ').take(2).collect::<Vec<_>>().join(" ")))
    }

    /// Gives orders one by one, each of which has to succeed.
    #[track_caller]
    fn order(&mut self, lines: &str) {
        for line in lines.split("; ") {
            assert_eq!(self.ask(line), "ok", "for {line}");
        }
    }

    /// The lines since the last order that start so.
    fn lines(&self, start: &str) -> Vec<String> {
        let stdout = self.job.so_far().stdout();
        stdout.lines().skip(self.seen).filter_map(|line| line.strip_prefix(start)).map(String::from).collect()
    }

    fn finish(mut self) -> Outcome {
        self.job.close_stdin();
        self.job.finish()
    }
}

/// The numbers of the complete snapshots in `snaps`.
fn snapshots(site: &Site) -> Vec<u64> {
    let listed = site.rankrun("inspect snaps --json").run().json();
    let complete = listed.as_array().unwrap().iter().filter(|snapshot| snapshot["complete"] == true);
    complete.map(|snapshot| snapshot["seq"].as_u64().unwrap()).collect()
}
