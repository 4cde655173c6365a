//! A process of a job, as `/proc` shows it.

use std::fs;

use rustix::process::{Pid, Signal};

use crate::{Site, retry};

#[derive(Clone, Debug)]
pub struct Process {
    /// `localhost`, or a host of the cluster.
    pub host: String,
    /// As the test sees it.
    pub pid: i32,
    pub name: String,
    pub command: String,
}

impl Process {
    /// `None` if it has ended.
    pub fn read(host: &str, pid: i32) -> Option<Self> {
        let name = fs::read_to_string(format!("/proc/{pid}/comm")).ok()?.trim_end().to_owned();
        let command = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        let command = String::from_utf8_lossy(&command).trim_end_matches('\0').replace('\0', " ");
        Some(Self { host: host.to_owned(), pid, name, command })
    }

    /// Those that carry the site's mark in their environment, or run its copy of rankrun.
    pub(crate) fn descended_from(site: &Site) -> Vec<Self> {
        let mark = format!("TEST_SITE={}", site.root().display());
        let belongs = |process: &Self| {
            fs::read_link(format!("/proc/{}/exe", process.pid)).is_ok_and(|path| path == site.binary())
                || process.environment().contains(&mark)
        };
        let pids =
            fs::read_dir("/proc").unwrap().filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
        pids.filter_map(|pid| Self::read("localhost", pid)).filter(belongs).collect()
    }

    pub fn is_daemon(&self) -> bool {
        self.command.ends_with("--daemon") && !self.is_keeper()
    }

    pub fn is_keeper(&self) -> bool {
        self.name == "rank-keeper"
    }

    pub fn is_stopped(&self) -> bool {
        self.status("State").is_some_and(|state| state.starts_with('T'))
    }

    /// Its `NAME=VALUE` entries.
    pub fn environment(&self) -> Vec<String> {
        let entries = fs::read(format!("/proc/{}/environ", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(&entries).split_terminator('\0').map(String::from).collect()
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        self.environment().iter().find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.into()))
    }

    /// A field of `/proc/PID/status`.
    pub fn status(&self, field: &str) -> Option<String> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).ok()?;
        status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
    }

    /// It has stayed under 32 MiB. Code counts as 8 MiB, as in a release build; a debug build's is larger.
    #[track_caller]
    pub fn assert_small(&self) {
        let mib = |field| self.status(field).unwrap().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10;
        let data = mib("VmHWM").saturating_sub(mib("RssFile"));
        assert!(data + 8 < 32, "{self:?} took {data} MiB beside its code");
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_raw(self.pid).unwrap(), signal).unwrap();
    }
}

impl Site {
    /// Every process that this site's commands led to, and no other.
    pub fn processes(&self) -> Vec<Process> {
        if !self.is_cluster {
            return Process::descended_from(self);
        }
        let process = |line: &str| {
            let mut fields = line.split(' ');
            Process::read(fields.next()?, fields.next()?.parse().ok()?)
        };
        self.testbed("ps").lines().filter_map(process).collect()
    }

    /// The one process that passes `test`.
    #[track_caller]
    pub fn process(&self, test: impl Fn(&Process) -> bool) -> Process {
        let all = self.processes();
        let found: Vec<_> = all.iter().filter(|process| test(process)).collect();
        assert_eq!(found.len(), 1, "{found:#?} are the ones among {all:#?}");
        found[0].clone()
    }

    /// Processes and temporary files. Only a cluster's hosts have a `/dev/shm` of their own to look at.
    pub fn leftovers(&self) -> Vec<String> {
        let mut found: Vec<_> = self.processes().iter().map(|process| format!("{process:?}")).collect();
        if self.is_cluster {
            found.extend(self.testbed("files").lines().map(String::from));
        }
        let temporary = fs::read_dir(self.root().join("tmp")).unwrap();
        found.extend(temporary.map(|entry| entry.unwrap().path().display().to_string()));
        found
    }

    /// Waits until there are no leftovers.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        retry(|| match self.leftovers() {
            none if none.is_empty() => Ok(()),
            some => Err(format!("these are left: {some:#?}")),
        });
    }
}
