//! A job's files go back with the job.

mod control;
mod hosts;
mod kinds;
mod others;
mod random;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use testkit::{Job, Outcome, Signal, Site, eventually, installed};

use crate::conclude;

/// One that an ordinary user can run.
const PYTHON: &str = "/usr/bin/python3";

/// Runs each line of its stdin as Python, so that a test decides what the job does when.
const OBEY: &str = r#"
import ctypes, fcntl, mmap, os, shutil, signal, socket, sqlite3, subprocess, sys
from pathlib import Path
def sh(script): subprocess.run(["bash", "-ec", script], check=True, stdin=subprocess.DEVNULL)
print("ready", flush=True)
while line := sys.stdin.readline():
    exec(line.split("\t")[1])
    print("done", line.split("\t")[0], flush=True)
"#;

/// Every name below `root`, with its mode, how many names it has there, its extended attributes and its contents.
fn tree(root: &Path) -> BTreeMap<String, String> {
    let (mut all, mut unvisited, mut names) = (Vec::new(), vec![root.to_owned()], BTreeMap::<_, u32>::new());
    while let Some(path) = unvisited.pop() {
        let metadata = path.symlink_metadata().unwrap();
        if metadata.is_dir() {
            unvisited.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        }
        *names.entry(metadata.ino()).or_default() += 1;
        all.push((path, metadata));
    }
    let mut found = BTreeMap::new();
    for (path, metadata) in all {
        let contents = if metadata.is_dir() {
            String::new()
        } else if metadata.is_file() {
            let (bytes, mut note) = (fs::read(&path).unwrap(), [0; 64]);
            let length = rustix::fs::getxattr(&path, "user.note", &mut note).unwrap_or(0);
            let bytes = if bytes.len() < 200 {
                bytes.escape_ascii().to_string()
            } else {
                blake3::hash(&bytes).to_string()
            };
            format!("{} {} {bytes}", names[&metadata.ino()], note[..length].escape_ascii())
        } else {
            format!("{:?}", fs::read_link(&path).ok())
        };
        let name = path.strip_prefix(root).unwrap().as_os_str().as_encoded_bytes().escape_ascii().to_string();
        found.insert(name, format!("{:o} {contents}", metadata.mode()));
    }
    found
}

/// Kills the launcher, and waits for all else to follow it.
fn crash(site: &Site, job: Job) {
    job.signal(Signal::KILL);
    job.finish();
    eventually("the job is gone", || site.processes().is_empty());
}

/// A job of an ordinary user's that does what it is told, in the directory `files`.
struct Puppet<'a> {
    site: &'a Site,
    job: Job,
    ranks: usize,
    lines: u32,
}

/// A site with these files in `files`.
fn site_with(files: &[(&str, &str)]) -> Option<Site> {
    furnish(Site::local().unprivileged(), files)
}

fn furnish(site: Site, files: &[(&str, &str)]) -> Option<Site> {
    installed(PYTHON)?;
    site.write("obey.py", OBEY);
    site.shell("mkdir files").run().assert_ok();
    files.iter().for_each(|(name, contents)| site.write(&format!("files/{name}"), contents));
    Some(site)
}

impl<'a> Puppet<'a> {
    fn start(site: &'a Site, options: &str) -> Self {
        Self::start_ranks(site, options, 1)
    }

    fn start_ranks(site: &'a Site, options: &str, ranks: usize) -> Self {
        let command =
            format!("--checkpoint-dir snaps --wdir files --stdin all {options} {PYTHON} -B ../obey.py");
        let mut job = site.rankrun(&command).start();
        job.await_lines("ready", ranks);
        Self { site, job, ranks, lines: 0 }
    }

    /// Has every rank run a line of Python.
    #[track_caller]
    fn run(mut self, code: &str) -> Self {
        self.lines += 1;
        self.job.send(&format!("{}.\t{code}\n", self.lines));
        self.job.await_lines(&format!("done {}.", self.lines), self.ranks);
        self
    }

    #[track_caller]
    fn save(self) -> Self {
        self.site.rankrun("checkpoint ./snaps").run().assert_ok();
        self
    }

    /// What another program does meanwhile.
    #[track_caller]
    fn meanwhile(self, script: &str) -> Self {
        other(self.site, script);
        self
    }

    fn crash(self) {
        crash(self.site, self.job);
    }
}

/// Runs a script in `files`, outside the job.
#[track_caller]
fn other(site: &Site, script: &str) {
    site.shell(&format!("set -e; cd files; {script}")).run().assert_ok();
}

/// Restarts a [`Puppet`], and lets it end at once.
fn restart(site: &Site, options: &str) -> Outcome {
    conclude(site.rankrun(&format!("restart snaps {options}")).start())
}

fn files(site: &Site) -> BTreeMap<String, String> {
    tree(&site.path("files"))
}

/// Whether something in `snaps/cut-off` holds `text`.
fn is_cut_off(site: &Site, text: &str) -> bool {
    tree(&site.path("snaps/cut-off")).values().any(|file| file.contains(text))
}
