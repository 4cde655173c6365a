//! Starting a daemon on another host: the parent's side of the conversation in `remote.sh`.
//!
//! `ssh` starts one daemon, and [`slurm`] all of a job's at once. Another scheduler is a module beside them.

mod binary;
pub mod slurm;
mod ssh;

use std::io;
use std::process::Stdio;

use proto::text::{quoted, reason};
use proto::{Bootstrap, Error, Spec};
use rustix::process::{Pid, Signal};
use sys::process::Setup;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use wire::{DaemonId, Frame, Message, Tag};

pub use binary::{Binary, SELF, build_id};

/// The argument that makes rankrun a daemon.
pub const DAEMON_FLAG: &str = "--daemon";
/// The argument that makes rankrun print [`build_id`].
pub const BUILD_ID_FLAG: &str = "--build-id";

/// Starts the lines that the script and the daemon print. All others are a login's banner.
const MARK: &str = "@rankrun ";
/// How much is kept of a line from the other host, and of all that ssh says.
const MAX_WORDS: usize = 16 << 10;

/// What a new daemon says on its stdout, before it has a link.
pub enum Announcement<'a> {
    /// It wants its bootstrap.
    Ready,
    /// This daemon gives up.
    Failed(DaemonId, &'a Error),
}

impl Announcement<'_> {
    /// The error in a line, if it announces one.
    pub fn failure(line: &str) -> Option<(DaemonId, Error)> {
        wire::decode(&hex::decode(line.trim_start_matches(MARK).strip_prefix("failed ")?).ok()?).ok()
    }

    /// As it is printed.
    pub fn line(&self) -> String {
        match self {
            Self::Ready => format!("\n{MARK}ready\n"),
            Self::Failed(daemon, error) => {
                format!("{MARK}failed {}\n", hex::encode(wire::encode(&(daemon, error))))
            }
        }
    }
}

/// A bootstrap as the daemon reads it.
pub fn bootstrap_frame(bootstrap: &Bootstrap) -> Frame {
    let message = Message::new(Tag::BOOTSTRAP, bootstrap);
    Frame::new(bootstrap.identity.epoch, DaemonId::ROOT, bootstrap.identity.daemon.into(), message)
}

/// A remote shell that is starting a daemon, or carrying one. Dropping it kills the shell.
pub struct Shell {
    child: Child,
    input: Option<ChildStdin>,
    output: BufReader<ChildStdout>,
    words: tokio::task::JoinHandle<Vec<u8>>,
    /// The start of a line that is still being read.
    unfinished: Vec<u8>,
    /// The first line from the host that is not yet answered.
    line: Option<String>,
}

impl Shell {
    /// Starts `command`, for which `help` is the remedy if it is missing.
    fn spawn(mut command: std::process::Command, help: &str) -> Result<Self, Error> {
        // Without a terminal, a program that wants a password fails instead of waiting.
        Setup { new_session: true, die_with_parent: true, ..Setup::default() }.apply(&mut command);
        let program = command.get_program().display().to_string();
        let spawned = Command::from(command)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        let mut child = spawned.map_err(|error| {
            Error::cannot_start_daemon(format!("cannot run {program}: {}", reason(&error))).help(help)
        })?;
        let (input, Some(output), Some(errors)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three were piped");
        };
        let words = tokio::task::spawn_local(last_words(errors));
        Ok(Self { child, input, output: BufReader::new(output), words, unfinished: Vec::new(), line: None })
    }

    /// If this fails, the shell has ended, and its words say why.
    async fn write(&mut self, bytes: &[u8]) {
        if let Some(input) = &mut self.input {
            let _ = input.write_all(bytes).await;
        }
    }

    fn hang_up(&mut self) {
        self.input = None;
    }

    /// Logs in to the host of `daemon`. Returns once the script there has spoken.
    pub async fn open(spec: &Spec, daemon: DaemonId) -> Result<Self, Error> {
        let command = ssh::command(spec, daemon);
        let program = command.get_program().display().to_string();
        let mut shell = Self::spawn(command, "install an ssh client, or name one with --ssh")?;
        shell.write(&ssh::script(spec)).await;
        shell.line = shell.next_line().await;
        match shell.line {
            Some(_) => Ok(shell),
            None => {
                let (status, words) = shell.wait().await;
                Err(ssh::failure(&program, &status, &words, &spec.host_name(daemon)))
            }
        }
    }

    /// Gets a daemon running at the far end, sending rankrun there if need be.
    pub async fn start(&mut self, bootstrap: Bootstrap, binary: &Binary) -> Result<(), Error> {
        while let Some(line) = self.line.take() {
            match line.split_once(' ').unwrap_or((&line, "")) {
                ("ready", _) => {
                    self.write(&bootstrap_frame(&bootstrap).to_vec()).await;
                    return Ok(());
                }
                ("lacking", machine) => {
                    Binary::check_machine(machine)?;
                    let description =
                        binary.describe().map_err(|error| Error::cannot_start_daemon(reason(&error)))?;
                    self.write(description.as_bytes()).await;
                }
                ("send", _) => {
                    let host = bootstrap.spec.host_name(bootstrap.identity.daemon);
                    tracing::info!("{host} lacks this build of rankrun: sending it");
                    if let Some(input) = &mut self.input {
                        let _ = Binary::send(input).await;
                    }
                }
                (word, _) => {
                    let (_, words) = self.wait().await;
                    return Err(binary::failure(word, &words));
                }
            }
            self.line = self.next_line().await;
        }
        Err(self.ended().await)
    }

    /// Waits for the daemon to end, and says why it did.
    pub async fn ended(&mut self) -> Error {
        let line = self.next_line().await;
        let (status, words) = self.wait().await;
        line.as_deref().and_then(Announcement::failure).map(|(_, error)| error).unwrap_or_else(|| {
            Error::cannot_start_daemon(format!("it ended early ({status}){}", quoted(&words)))
        })
    }

    fn pid(&self) -> Option<Pid> {
        Pid::from_raw(self.child.id()? as i32)
    }

    /// The next marked line, without its mark. `None` when there will be no more.
    async fn next_line(&mut self) -> Option<String> {
        loop {
            let mut limited = (&mut self.output).take(MAX_WORDS as u64);
            // A master connection that ssh leaves in the background may hold the pipe open after it.
            tokio::select! {
                biased;
                read = limited.read_until(b'\n', &mut self.unfinished) => read.ok().filter(|&length| length > 0)?,
                _ = async { (self.child.wait().await, tokio::time::sleep(ssh::LAST_WORDS).await) } => return None,
            };
            if let Some(marked) = std::mem::take(&mut self.unfinished).strip_prefix(MARK.as_bytes()) {
                return Some(String::from_utf8_lossy(marked).trim_end().to_owned());
            }
        }
    }

    async fn wait(&mut self) -> (String, Vec<u8>) {
        let status = self.child.wait().await.map_or_else(|error| reason(&error), |status| status.to_string());
        let words = tokio::time::timeout(ssh::LAST_WORDS, &mut self.words).await;
        (status, words.ok().and_then(Result::ok).unwrap_or_default())
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        self.words.abort();
        if let Some(pid) = self.pid() {
            let _ = rustix::process::kill_process_group(pid, Signal::KILL);
        }
    }
}

async fn last_words(mut errors: impl AsyncRead + Unpin) -> Vec<u8> {
    let mut words = Vec::new();
    while let io::Result::Ok(1..) = errors.read_buf(&mut words).await {
        words.drain(..words.len().saturating_sub(MAX_WORDS));
    }
    words
}
