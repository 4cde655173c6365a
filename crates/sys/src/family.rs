//! A process's children and their descendants: finding them, watching them end, and ending them.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions};

/// What `/proc/PID/stat` says about a process.
#[derive(Clone, Copy, Debug)]
pub struct Stat {
    state: char,
    parent: i32,
    group: i32,
    flags: u32,
}

impl Stat {
    /// Reads it, unless the process is gone.
    pub fn of(pid: Pid) -> Option<Self> {
        let text = fs::read(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
        // The name before this parenthesis may hold any byte.
        let rest = &text[text.iter().rposition(|&byte| byte == b')')? + 1..];
        let mut fields = std::str::from_utf8(rest).ok()?.split_ascii_whitespace();
        Some(Self {
            state: fields.next()?.chars().next()?,
            parent: fields.next()?.parse().ok()?,
            group: fields.next()?.parse().ok()?,
            flags: fields.nth(3)?.parse().ok()?,
        })
    }

    /// Whether the process has begun to exit. This is true before any of its sockets closes.
    pub fn is_exiting(&self) -> bool {
        self.flags & libc::PF_EXITING as u32 != 0
    }

    /// Whether a signal has stopped the process.
    pub fn is_stopped(&self) -> bool {
        self.state == 'T'
    }

    /// The leader of its process group.
    pub fn group(&self) -> Option<Pid> {
        Pid::from_raw(self.group)
    }
}

/// The children of `parent`, those not yet reaped included.
pub fn children(parent: Pid) -> Vec<Pid> {
    let pid = |text: &str| Pid::from_raw(text.parse().ok()?);
    let entries = |path: String| fs::read_dir(path).into_iter().flatten().flatten();
    if fs::exists("/proc/thread-self/children").unwrap_or(false) {
        entries(format!("/proc/{}/task", parent.as_raw_nonzero()))
            .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok())
            .flat_map(|list| list.split_ascii_whitespace().filter_map(pid).collect::<Vec<_>>())
            .collect()
    } else {
        entries("/proc".into())
            .filter_map(|entry| pid(entry.file_name().to_str()?))
            .filter(|&pid| Stat::of(pid).is_some_and(|stat| stat.parent == parent.as_raw_nonzero().get()))
            .collect()
    }
}

/// Every process below `ancestor`, parents before their children.
pub fn descendants(ancestor: Pid) -> Vec<Pid> {
    let mut found = children(ancestor);
    let mut next = 0;
    while let Some(&pid) = found.get(next) {
        found.extend(children(pid));
        next += 1;
    }
    found
}

/// Kills and reaps everything below this process but the `spared` children and theirs. Returns those
/// that are still there when `patience` runs out, such as one that waits for a dead file server.
///
/// The caller must be a subreaper: each generation then becomes its children in turn, and the pid of an
/// unreaped child cannot pass to a stranger.
pub fn kill_descendants(spared: &[Pid], patience: Duration) -> Vec<Pid> {
    let deadline = Instant::now() + patience;
    let mut pause = Duration::from_micros(100);
    loop {
        let mut left = children(rustix::process::getpid());
        left.retain(|pid| !spared.contains(pid));
        if left.is_empty() || Instant::now() > deadline {
            return left;
        }
        for &pid in &left {
            let _ = rustix::process::kill_process_group(pid, Signal::KILL);
            let _ = rustix::process::kill_process(pid, Signal::KILL);
        }
        let reaped =
            |&&pid: &&Pid| !matches!(rustix::process::waitpid(Some(pid), WaitOptions::NOHANG), Ok(None));
        if left.iter().filter(reaped).count() == 0 {
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(10));
        }
    }
}
