//! Where a test runs: a scratch directory, a user, and this host or a cluster.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::{fixture, tool, words};

/// `nobody` on this host, and `ada` on a cluster.
pub const ORDINARY_USER: u32 = 65534;

/// Dropping it ends every process that was started there, and removes the cluster and the files.
pub struct Site {
    root: PathBuf,
    /// Who runs the commands, where that is not whoever runs the test.
    pub(crate) user: Option<u32>,
    pub(crate) is_cluster: bool,
    janitor: Child,
}

impl Site {
    /// This host.
    pub fn local() -> Self {
        // Not TMPDIR, which may be private or long.
        let root = tempfile::Builder::new().prefix("rankrun-test.").tempdir_in("/tmp").unwrap().keep();
        let mut janitor = Command::new("bash");
        janitor.args(["-c", include_str!("janitor.sh"), "janitor"]).arg(&root).arg(fixture("testbed"));
        let janitor = janitor.stdin(Stdio::piped()).process_group(0).spawn().unwrap();
        for directory in ["", "bin", "home", "tmp", "work"].map(|name| root.join(name)) {
            fs::create_dir_all(&directory).unwrap();
            fs::set_permissions(directory, Permissions::from_mode(0o755)).unwrap();
        }
        let site = Self { root, user: None, is_cluster: false, janitor };
        // The checkout may be closed to other users.
        if fs::hard_link(crate::built_binary(), site.binary()).is_err() {
            tool(Command::new("install").arg(crate::built_binary()).arg(site.binary()));
        }
        site
    }

    /// Runs commands as a user without privileges.
    pub fn unprivileged(mut self) -> Self {
        if rustix::process::geteuid().is_root() {
            self.user = Some(ORDINARY_USER);
            for name in ["home", "tmp", "work"] {
                chown(self.root.join(name), self.user, self.user).unwrap();
            }
        }
        self
    }

    /// Runs a shell script as root on each of `hosts`, to set them up.
    #[track_caller]
    pub fn prepare(&self, hosts: &str, script: &str) {
        for host in hosts.split(' ') {
            tool(self.bed().args(["on", host, "sh", "-ec", script]));
        }
    }

    /// Runs `tests/testbed` for this cluster: `crash node2`, `cut node2` and so on.
    #[track_caller]
    pub fn testbed(&self, arguments: &str) -> String {
        tool(self.bed().args(words(arguments)))
    }

    pub(crate) fn bed(&self) -> Command {
        let mut command = Command::new(fixture("testbed"));
        command.env("TESTBED_ROOT", &self.root).env("TESTBED", "bed").current_dir(&self.root);
        command
    }

    /// A file of the cluster's own, such as `hosts` or `passwd`.
    pub fn bed_file(&self, name: &str) -> PathBuf {
        self.root.join("testbed-bed").join(name)
    }

    pub fn binary(&self) -> PathBuf {
        self.root.join("bin/rankrun")
    }

    pub(crate) fn root(&self) -> &Path {
        &self.root
    }

    /// The commands' working directory, which all hosts share.
    pub fn directory(&self) -> PathBuf {
        self.root.join("work")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory().join(name)
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
        chown(self.path(name), self.user, self.user).unwrap();
    }

    /// Writes a shell script that can be run.
    pub fn write_script(&self, name: &str, script: &str) {
        // Another thread's fork may hold what this process writes open, and then it could not be run.
        self.write(".script", format!("#!/bin/sh\n{script}\n"));
        tool(Command::new("install").arg("-D").arg(self.path(".script")).arg(self.path(name)));
    }

    /// Copies a file of `tests/` into the working directory.
    pub fn copy(&self, source: &str) {
        tool(Command::new("install").arg(fixture(source)).arg(self.directory()));
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        // This closes its stdin first.
        let _ = self.janitor.wait();
    }
}
