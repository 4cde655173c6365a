//! A process's place among the others: its pid, parent, group, session and controlling terminal.

use procfs::process::Process;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use sys::status::Status;

use crate::descriptor::{Id, Opened, terminal};
use crate::error::{During, Error, Result};
use crate::remote::Remote;
use crate::stopped::StoppedProcess;
use crate::tree::RestoredTree;

/// Ids are as the process itself knows them.
#[derive(Debug, Serialize, Deserialize)]
pub struct ProcessIds {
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

impl ProcessIds {
    pub fn capture(process: &StoppedProcess) -> Result<Self> {
        let status = Status::of(process.pid())?;
        let innermost =
            |key| status.number(key).ok_or_else(|| Error::failed("the kernel has no pid namespaces"));
        Ok(Self {
            pid: innermost("NSpid")?,
            rank: process.rank(),
            parent: process.parent(),
            group: innermost("NSpgid")?,
            session: innermost("NSsid")?,
            exit_signal: Process::new(process.pid().as_raw_pid())?
                .stat()?
                .exit_signal
                .unwrap_or(libc::SIGCHLD),
            terminal: None,
        })
    }

    /// Notes the controlling terminal, if its master is among `masters`.
    pub fn note_terminal(&mut self, process: &StoppedProcess, masters: &terminal::Masters) -> Result<()> {
        if self.session == self.pid {
            let stat = Process::new(process.pid().as_raw_pid())?.stat()?;
            let leader = Pid::from_raw(stat.tpgid.max(0)).and_then(|leader| Status::of(leader).ok());
            let foreground = leader.and_then(|leader| leader.number("NSpid")).unwrap_or(self.pid);
            self.terminal = masters.get(&(stat.tty_nr as u64)).map(|&master| (master, foreground));
        }
        Ok(())
    }

    /// Creates the process as a copy of `original`, which is its parent if it has one, and else the template.
    pub fn create(&self, original: &Remote, tree: &mut RestoredTree, opened: &Opened) -> Result<Remote> {
        let process = match self.parent {
            None => tree.spawn_sibling(original, self.pid),
            Some(_) => tree.spawn(original, self.pid, 0, self.exit_signal),
        }
        .during(format_args!("create process {}", self.pid))?;
        if self.session == self.pid {
            process.call(libc::SYS_setsid, &[])?;
            // Before it has children, which inherit the terminal.
            self.terminal
                .map_or(Ok(()), |(master, _)| terminal::make_controlling(&process, master, opened))?;
        } else if self.group == self.pid {
            process.call(libc::SYS_setpgid, &[0, 0])?;
        }
        Ok(process)
    }
}

/// Puts the processes into their groups, once all are there.
pub fn join_groups(members: &[&ProcessIds], created: &[Remote]) -> Result<()> {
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
