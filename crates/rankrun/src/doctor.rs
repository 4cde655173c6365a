//! `rankrun doctor`: examines hosts, and with a checkpoint directory, moves a tiny job between two of them.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use plan::HostList;
use proto::text::{quoted, typed};
use proto::{Error, Fabric, Settings};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::options::{Hosts, Links};
use crate::render::{self, print};

/// It remembers a word over the restart, in memory and in a file that it has deleted, and appends to its output before
/// and after the snapshot. It then exits with the status that it is given.
const JOB: &str = r#"word=$$; file=$(mktemp); echo $word >"$file"; exec 3<"$file" 4>>"$1"; rm "$file"
printf before >&4; echo ready; read -r status; printf after >&4; read -r kept <&3
[ "$kept" = "$word" ] || { echo "a deleted file has lost its contents" >&2; exit 1; }
[ ! -f "$1" ] || [ "$(cat "$1")" = beforeafter ] || { echo "$1 was not taken back to the snapshot" >&2; exit 1; }
exit "${status:-1}""#;
/// The status of its first run, which leaves it unfinished.
const FAILED: u8 = 3;

pub fn run(hosts: Hosts, links: Links, checkpoint_dir: Option<&Path>) -> Result<(), Error> {
    let (hosts, settings) = (hosts.read()?, links.amend(Settings::default()));
    let hosts = hosts.map_or_else(launcher::allocation, |hosts| Ok(Some(hosts)))?;
    let examination = launcher::examine(hosts.clone(), settings.clone())?;
    print(render::examination(&examination))?;
    examination.failure.map_or(Ok(()), Err)?;
    let Some(directory) = checkpoint_dir else {
        return print(
            "\nWith --checkpoint-dir DIR, doctor also saves and restarts a tiny job there.\n".into(),
        );
    };

    // Ctrl-C takes effect once the scratch directory is gone. It reaches a job that runs meanwhile by itself.
    let held =
        sys::signal::descriptor(&[libc::SIGINT, libc::SIGTERM]).map_err(Error::cannot("hold signals"))?;
    let outcome = try_directory(directory, hosts, &settings, &held);
    sys::signal::unblock_all();
    outcome
}

fn try_directory(
    directory: &Path,
    hosts: Option<HostList>,
    settings: &Settings,
    signals: &OwnedFd,
) -> Result<(), Error> {
    let is_interrupted =
        || poll(&mut [PollFd::new(signals, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
    let scratch = launcher::Scratch::within(directory)?;
    let speed = scratch.measure(is_interrupted)?;
    let (shown, [write, read]) = (directory.display(), [speed.write, speed.read].map(|it| it / 1e6));
    print(format!(
        "\nFrom this host, snapshots in {shown} are written at {write:.0} MB/s, and read at {read:.0} MB/s.\n"
    ))?;

    let logins = |hosts: HostList| hosts.hosts().iter().cloned().map(launcher::login).collect();
    let names = hosts.map_or(vec![launcher::this_host()], logins);
    let (first, last) = (&names[0], &names[names.len() - 1]);
    let (trial, output) =
        (Trial { directory: scratch.path(), options: link_options(settings) }, scratch.path().join("output"));
    let is_shared = trial.directory.is_dir() && trial.is_seen_from(first) && trial.is_seen_from(last);
    if is_interrupted() {
        return Ok(());
    }
    trial
        .save(first, if is_shared { &output } else { Path::new("/dev/null") })
        .map_err(|error| error.during(format!("a job on {first} cannot be saved")))?;
    trial.restart(last).map_err(|error| {
        error.during(format!("a job that was saved on {first} does not restart on {last}"))
    })?;
    let file = match is_shared {
        true => "Its file there was taken back to the snapshot.",
        false => "No file was tried, since that needs a directory which both hosts see.",
    };
    print(format!("A job was saved on {first}, and ran to its end on {last}. {file}\n"))
}

/// The tiny job's checkpoint directory, and the options of its commands.
struct Trial<'a> {
    directory: &'a Path,
    options: Vec<String>,
}

impl Trial<'_> {
    fn run_on(&self, host: &str) -> Command {
        let mut command = rankrun();
        command.args(["run", "-n", "1", "--name", "doctor", "--wdir", "/", "-H", host]).args(&self.options);
        command
    }

    fn is_seen_from(&self, host: &str) -> bool {
        let look = start(self.run_on(host).args(["--", "test", "-d"]).arg(self.directory));
        look.and_then(|look| finish(look, 0)).is_ok()
    }

    /// The job runs on after its snapshot, so that the restart has something to take back.
    fn save(&self, host: &str, output: &Path) -> Result<(), Error> {
        let mut command = self.run_on(host);
        command.arg("--checkpoint-dir").arg(self.directory).args(["--", "sh", "-c", JOB, "sh"]).arg(output);
        let mut job = start(&mut command)?;
        let mut lines = job.stdout.as_mut().map(BufReader::new).into_iter().flat_map(BufRead::lines);
        let saved = match lines.any(|line| line.is_ok_and(|line| line == "ready")) {
            true => start(rankrun().arg("checkpoint").arg(self.directory)).and_then(|it| finish(it, 0)),
            false => Ok(()),
        };
        conclude(job, FAILED).and(saved)
    }

    fn restart(&self, host: &str) -> Result<(), Error> {
        conclude(
            start(rankrun().arg("restart").arg(self.directory).args(["-H", host]).args(&self.options))?,
            0,
        )
    }
}

/// The options that give these settings.
fn link_options(settings: &Settings) -> Vec<String> {
    let Settings { ssh, network, fabric, ports, start_timeout, host_timeout, fence, fanout, .. } = settings;
    let fabric = match fabric {
        Fabric::Auto => "auto",
        Fabric::Off => "off",
        Fabric::Provider(name) => name,
    };
    let options = [
        ssh.as_ref().map(|words| format!("--ssh={}", Vec::from_iter(words.iter().map(typed)).join(" "))),
        network.as_ref().map(|network| format!("--network={network}")),
        ports.as_ref().map(|ports| format!("--ports={}-{}", ports.start(), ports.end())),
        start_timeout.map(|timeout| format!("--start-timeout={}ms", timeout.as_millis())),
        Some(format!("--host-timeout={}ms", host_timeout.as_millis())),
        Some(format!("--fabric={fabric}")),
        Some(format!("--fence={}", fence.name())),
        Some(format!("--fanout={fanout}")),
    ];
    options.into_iter().flatten().collect()
}

fn rankrun() -> Command {
    let mut command = Command::new(link::start::SELF);
    command.env_remove("RANKRUN_LOG").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn start(command: &mut Command) -> Result<Child, Error> {
    sys::process::Setup { die_with_parent: true, ..Default::default() }.apply(command);
    command.spawn().map_err(Error::cannot("start rankrun"))
}

/// Tells the job to go on, and to exit with `status`.
fn conclude(mut job: Child, status: u8) -> Result<(), Error> {
    // If it has ended already, it says why.
    let _ = job.stdin.take().map(|mut stdin| writeln!(stdin, "{status}"));
    finish(job, status)
}

fn finish(job: Child, status: u8) -> Result<(), Error> {
    let output = job.wait_with_output().map_err(Error::cannot("wait for rankrun"))?;
    if output.status.code() == Some(status.into()) {
        return Ok(());
    }
    Err(Error::launcher(format!("it ended with {}{}", output.status, quoted(&output.stderr))))
}
