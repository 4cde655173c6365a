//! `rankrun doctor`: examines hosts, and with a checkpoint directory, moves a tiny job between two of them.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use plan::{Host, HostList};
use proto::text::{quoted, typed};
use proto::{Error, Kind, Settings};

use crate::options::{Hosts, Links};
use crate::render::{self, print};

/// It remembers a word over the restart, in memory and in a file that it has deleted.
const JOB: &str = r#"word=$$; file=$(mktemp); echo $word >"$file"; exec 3<"$file"; rm "$file"; echo ready
read -r go; read -r kept <&3; [ "$kept" = "$word" ] && echo resumed"#;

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
    let _held =
        sys::signal::descriptor(&[libc::SIGINT, libc::SIGTERM]).map_err(Error::cannot("hold signals"))?;
    let outcome = try_directory(directory, hosts, &settings);
    sys::signal::unblock_all();
    outcome
}

fn try_directory(directory: &Path, hosts: Option<HostList>, settings: &Settings) -> Result<(), Error> {
    let scratch = launcher::Scratch::within(directory)?;
    let speed = scratch.measure()?;
    let (shown, [write, read]) = (directory.display(), [speed.write, speed.read].map(|it| it / 1e6));
    print(format!(
        "\nFrom this host, snapshots in {shown} are written at {write:.0} MB/s, and read at {read:.0} MB/s.\n"
    ))?;

    let login =
        |Host { user, name, .. }: &Host| user.as_ref().map_or(name.clone(), |user| format!("{user}@{name}"));
    let names = hosts.map_or(vec![launcher::this_host()], |hosts| hosts.hosts().iter().map(login).collect());
    let (first, last) = (&names[0], &names[names.len() - 1]);
    save(scratch.path(), first, settings)
        .map_err(|error| error.during(format!("a job on {first} cannot be saved")))?;
    restart(scratch.path(), last).map_err(|error| {
        error.during(format!("a job that was saved on {first} does not restart on {last}"))
    })?;
    print(format!("A job was saved on {first}, and ran to its end on {last}.\n"))
}

fn save(directory: &Path, host: &str, settings: &Settings) -> Result<(), Error> {
    let mut command = rankrun();
    command
        .args(["run", "-n", "1", "--name", "doctor", "--wdir", "/", "-H", host])
        .args(link_options(settings));
    let mut job = start(command.arg("--checkpoint-dir").arg(directory).args(["--", "sh", "-c", JOB]))?;
    let stdin = job.stdin.take();
    let mut lines = job.stdout.as_mut().map(BufReader::new).into_iter().flat_map(BufRead::lines);
    if lines.any(|line| line.is_ok_and(|line| line == "ready")) {
        let launcher = rustix::process::Pid::from_child(&job);
        sys::signal::send(launcher, libc::SIGTERM).map_err(Error::cannot("stop the job"))?;
    }
    let outcome = finish(job, Kind::Saved.status(), "");
    drop(stdin);
    outcome
}

fn restart(directory: &Path, host: &str) -> Result<(), Error> {
    let mut job = start(rankrun().arg("restart").arg(directory).args(["-H", host]))?;
    // If it has ended already, it says why.
    let _ = job.stdin.take().map(|mut stdin| stdin.write_all(b"go\n"));
    finish(job, 0, "resumed\n")
}

/// The options of `run` that give these settings. The snapshot passes them on to the restart.
fn link_options(settings: &Settings) -> Vec<String> {
    let Settings { ssh, network, ports, start_timeout, host_timeout, .. } = settings;
    let options = [
        ssh.as_ref().map(|words| format!("--ssh={}", Vec::from_iter(words.iter().map(typed)).join(" "))),
        network.as_ref().map(|network| format!("--network={network}")),
        ports.as_ref().map(|ports| format!("--ports={}-{}", ports.start(), ports.end())),
        start_timeout.map(|timeout| format!("--start-timeout={}ms", timeout.as_millis())),
        Some(format!("--host-timeout={}ms", host_timeout.as_millis())),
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

fn finish(job: Child, status: u8, stdout: &str) -> Result<(), Error> {
    let output = job.wait_with_output().map_err(Error::cannot("wait for rankrun"))?;
    if output.status.code() == Some(status.into()) && output.stdout.ends_with(stdout.as_bytes()) {
        return Ok(());
    }
    Err(Error::launcher(format!("it ended with {}{}", output.status, quoted(&output.stderr))))
}
