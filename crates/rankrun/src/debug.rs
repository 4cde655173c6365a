//! `rankrun debug`: becomes gdb on a rank's process, or the ssh or srun that runs gdb on its host.

use std::io::{self, IsTerminal};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use launcher::control::RunningJob;
use proto::control::Way;
use proto::text::{reason, typed};
use proto::{Error, Kind};

pub fn attach(job: &RunningJob, rank: u32) -> Result<(), Error> {
    let (way, status) = (job.way_to(rank)?, job.ranks()?.into_iter().nth(rank as usize));
    let Some((host, pid)) = status.and_then(|it| Some((it.host, it.usage?.program?))) else {
        let error = Error::launcher(format!("rank {rank} is not running, or its host does not answer"));
        return Err(error.help(format!("`rankrun ps {}` shows the ranks", job.id)));
    };
    // A restored rank has a mount namespace of its own with the same files, which gdb would try to enter.
    let gdb = ["gdb", "-q", "-iex", "set sysroot /", "-p", &pid.to_string()].map(String::from);
    let (line, has_terminal) = (gdb.clone().map(typed).join(" "), io::stdin().is_terminal());
    let words = match way {
        Way::Here => gdb.to_vec(),
        Way::Shell(shell, login) => {
            let mut words = shell.unwrap_or(vec!["ssh".into()]);
            if words.first().is_some_and(|it| Path::new(it).ends_with("ssh")) {
                words.extend(
                    ["-o", "RemoteCommand=none", if has_terminal { "-t" } else { "-T" }].map(String::from),
                );
            }
            words.into_iter().chain([login, line]).collect()
        }
        Way::Slurm(node, id) => {
            let options = [
                "srun",
                "--overlap",
                "--nodes=1",
                "--ntasks=1",
                "--mpi=none",
                if has_terminal { "--pty" } else { "--unbuffered" },
            ];
            options
                .map(String::from)
                .into_iter()
                .chain([format!("--jobid={id}"), format!("--nodelist={node}")])
                .chain(gdb)
                .collect()
        }
        Way::Unknown => {
            let error =
                Error::launcher(format!("rank {rank} runs on {host}, which has joined the job by itself"));
            return Err(error.help(format!("run `{line}` there")));
        }
    };
    let error = Command::new(&words[0]).args(&words[1..]).exec();
    Err(Error::new(Kind::NotFound, format!("cannot run {}", words[0]))
        .because(reason(&error))
        .help("install it"))
}
