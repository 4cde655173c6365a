//! A command that is about to be started at a site.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::pty::{self, OpenptFlags};

use crate::{Job, Outcome, Site, words};

/// Its environment is a login's, with nothing of the test's own. Its stdin stays open and empty.
#[must_use]
pub struct Launch<'a> {
    site: &'a Site,
    words: Vec<OsString>,
    variables: Vec<OsString>,
    host: &'a str,
    user: Option<u32>,
    on_terminal: bool,
}

impl<'a> Launch<'a> {
    pub(crate) fn new(site: &'a Site, words: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        let (user, root) = (site.user, site.root());
        let launch = Self { site, words: vec![], variables: vec![], host: "head", user, on_terminal: false };
        let launch = launch
            .args(words)
            .env("PATH", format!("{}/bin:/usr/sbin:/usr/bin:/sbin:/bin", root.display()))
            .env("HOME", root.join("home"))
            // No test asks a real metadata address, be it by mistake.
            .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://127.0.0.1:1")
            .env("TEST_SITE", root);
        if site.is_cluster { launch } else { launch.env("TMPDIR", root.join("tmp")) }
    }

    pub fn args(mut self, words: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.words.extend(words.into_iter().map(|word| word.as_ref().to_owned()));
        self
    }

    /// Makes a shell script the ranks' program.
    pub fn script(self, script: &str) -> Self {
        self.args(["sh", "-c", script])
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push([name.as_ref(), value.as_ref()].join(OsStr::new("=")));
        self
    }

    pub fn envs(self, variables: impl IntoIterator<Item = (&'static str, impl AsRef<OsStr>)>) -> Self {
        variables.into_iter().fold(self, |launch, (name, value)| launch.env(name, value))
    }

    /// Runs it on this host of the cluster instead of `head`. There, [`Job::signal`] does not reach it.
    pub fn on(self, host: &'a str) -> Self {
        Self { host, ..self }
    }

    pub fn user(self, uid: u32) -> Self {
        Self { user: Some(uid), ..self }
    }

    /// Gives it a terminal of its own. All that shows there counts as stdout.
    pub fn on_terminal(self) -> Self {
        Self { on_terminal: true, ..self }.env("TERM", "xterm")
    }

    #[track_caller]
    pub fn run(self) -> Outcome {
        self.start().finish()
    }

    /// Every step on the way replaces the one before, so the child is the command itself.
    pub fn start(self) -> Job {
        let mut command = if self.site.is_cluster { self.site.bed() } else { Command::new("env") };
        command.current_dir(self.site.directory());
        if self.site.is_cluster {
            command.args(["on", self.host]);
        }
        if self.on_terminal {
            command.args(["setsid", "--ctty"]);
        }
        if let Some(uid) = self.user.map(|uid| uid.to_string()) {
            command.args(["setpriv", "--reuid", &uid, "--regid", &uid, "--clear-groups"]);
        }
        command.args(["env", "-i", "--default-signal"]).args(&self.variables).args(&self.words);
        let title = self.words.join(OsStr::new(" ")).display().to_string();

        if self.on_terminal {
            let (master, slave) = terminal();
            let share = |end: &OwnedFd| File::from(end.try_clone().unwrap());
            let child = command.stdin(share(&slave)).stdout(share(&slave)).stderr(slave).spawn().unwrap();
            return Job::new(title, child, share(&master), [Some(master), None]);
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut child = command.spawn().unwrap();
        let input = OwnedFd::from(child.stdin.take().unwrap()).into();
        let outputs = [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
        Job::new(title, child, input, outputs)
    }
}

fn terminal() -> (OwnedFd, OwnedFd) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags).unwrap();
    pty::unlockpt(&master).unwrap();
    sys::terminal::resize(&master, (40, 132)).unwrap();
    let slave = pty::ioctl_tiocgptpeer(&master, flags).unwrap();
    (master, slave)
}

impl Site {
    /// rankrun with `arguments`, which are split as a shell would, but not expanded.
    pub fn rankrun(&self, arguments: &str) -> Launch<'_> {
        Launch::new(self, [self.binary()]).args(words(arguments))
    }

    /// A bash script, which has rankrun on its PATH.
    pub fn shell(&self, script: &str) -> Launch<'_> {
        Launch::new(self, ["bash", "--norc", "-c", script])
    }
}
