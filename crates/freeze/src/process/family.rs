//! The tree of processes: pids, parents, groups, sessions, and children that died but were not yet reaped.

use procfs::process::Process;
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use serde::{Deserialize, Serialize};
use sys::status::Status;
use sys::trace::Stop;

use crate::descriptor::{Descriptions, Id, Opened, terminal};
use crate::error::{During, Error, Result};
use crate::remote::Remote;
use crate::restore::cradle::Cradle;
use crate::stop::Stopped;

/// A process's place in the job. Ids are as the process itself knows them.
#[derive(Debug, Serialize, Deserialize)]
pub struct Kinship {
    pub pid: i32,
    /// The rank that it is, or descends from.
    pub rank: Option<u32>,
    /// The index of an earlier process of the image. Ranks and orphans have none.
    pub parent: Option<usize>,
    group: i32,
    session: i32,
    exit_signal: i32,
    /// For a session's leader: the master of its controlling terminal, and the group in the foreground.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    terminal: Option<(Id, i32)>,
}

impl Kinship {
    pub fn capture(process: &Stopped) -> Result<Self> {
        let status = Status::of(process.pid)?;
        let innermost =
            |key| status.number(key).ok_or_else(|| Error::failed("the kernel has no pid namespaces"));
        Ok(Self {
            pid: innermost("NSpid")?,
            rank: process.rank,
            parent: process.parent,
            group: innermost("NSpgid")?,
            session: innermost("NSsid")?,
            exit_signal: Process::new(process.pid.as_raw_pid())?.stat()?.exit_signal.unwrap_or(libc::SIGCHLD),
            terminal: None,
        })
    }

    /// Notes the controlling terminal, if that is among `descriptions`.
    pub fn note_terminal(&mut self, process: &Stopped, descriptions: &Descriptions) -> Result<()> {
        if self.session == self.pid {
            let stat = Process::new(process.pid.as_raw_pid())?.stat()?;
            let leader = Pid::from_raw(stat.tpgid.max(0)).and_then(|leader| Status::of(leader).ok());
            let foreground = leader.and_then(|leader| leader.number("NSpid")).unwrap_or(self.pid);
            self.terminal = descriptions.master_of(stat.tty_nr as u64).map(|master| (master, foreground));
        }
        Ok(())
    }

    /// Creates the process as a copy of its parent, or else an empty one.
    pub fn create(&self, parent: Option<&Remote>, cradle: &mut Cradle, opened: &Opened) -> Result<Remote> {
        let process = match parent {
            None => cradle.spawn_sibling(self.pid),
            Some(parent) => cradle.spawn(parent, self.pid, 0, self.exit_signal),
        }
        .during(format_args!("create process {}", self.pid))?;
        if self.session == self.pid {
            process.call(libc::SYS_setsid, &[])?;
            // Before it has children, which inherit the terminal.
            self.terminal.map_or(Ok(()), |(master, _)| terminal::control(&process, master, opened))?;
        } else if self.group == self.pid {
            process.call(libc::SYS_setpgid, &[0, 0])?;
        }
        Ok(process)
    }
}

/// Puts the processes into their groups, once all are there.
pub fn join_groups(members: &[&Kinship], created: &[Remote]) -> Result<()> {
    for (member, process) in members.iter().zip(created).filter(|(member, _)| member.group != member.pid) {
        // A group whose leader is gone cannot be joined. The process then stays in its parent's, unless that
        // is the caller's, where it would get signals that were never meant for it.
        let joined = member.group != 0 && process.call(libc::SYS_setpgid, &[0, member.group as u64]).is_ok();
        if !joined && member.parent.is_none() {
            process.call(libc::SYS_setpgid, &[0, 0])?;
        }
    }
    for (member, process) in members.iter().zip(created) {
        member.terminal.map_or(Ok(()), |(_, group)| terminal::set_foreground(process, group))?;
    }
    Ok(())
}

/// The status that the parent of a dead process will get from `wait`.
pub fn wait_status(zombie: &Stopped) -> Result<i32> {
    Ok(Process::new(zombie.pid.as_raw_pid())?.stat()?.exit_code.unwrap_or(0))
}

/// Makes a new process die with this status, and leaves it for its parent to reap.
pub fn die(process: &Remote, status: i32, cradle: &mut Cradle) -> Result<()> {
    process.prepare(libc::SYS_exit_group, &[libc::WEXITSTATUS(status) as u64])?;
    process.tracee.set_signal_mask(0)?;
    if libc::WIFSIGNALED(status) {
        prlimit(Some(process.pid()), Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
        kill_process(process.pid(), Signal::from_named_raw(libc::WTERMSIG(status)).unwrap_or(Signal::KILL))?;
    }
    let mut signal = 0;
    while process.tracee.resume(signal).is_ok() {
        match process.tracee.wait()? {
            Stop::Signal(arriving) => signal = arriving,
            _ => break,
        }
    }
    cradle.bury(process.tracee)
}
