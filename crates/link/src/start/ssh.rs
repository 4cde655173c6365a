//! The remote shell's command line, and what its failures mean.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use proto::text::quoted;
use proto::{Error, Kind, Spec};
use wire::DaemonId;

/// How long output is waited for after ssh has ended.
pub(super) const LAST_WORDS: Duration = Duration::from_millis(200);

/// A configuration that is meant for logging in by hand may ask for a terminal, name a command of its own, or hide
/// the words that tell a late host from a refusal.
const OPTIONS: [&str; 7] = ["-o", "BatchMode=yes", "-o", "RemoteCommand=none", "-o", "LogLevel=INFO", "-T"];

/// What ssh says when a host may just not be up yet, or its sshd is beyond `MaxStartups`.
const PASSING: [&str; 8] = [
    "Could not resolve hostname",
    "Connection refused",
    "No route to host",
    "Network is unreachable",
    "timed out",
    "Connection reset",
    "Connection closed",
    "Broken pipe",
];
/// What it says when it is turned away. If a jump host did that, it goes on to say that the connection closed.
/// Trying again would get this host banned there.
const REFUSALS: [&str; 3] = [UNKNOWN_KEY, DENIED, "Too many authentication failures"];
const UNKNOWN_KEY: &str = "Host key verification failed";
const DENIED: &str = "Permission denied (";
/// Why a host refuses everyone for now.
const BOOTING: &str = "System is booting up";

/// Runs `/bin/sh` on the host of `daemon`. Any login shell can read that much, and all the rest comes on
/// stdin, so no text of the user's is ever a command.
pub(super) fn command(spec: &Spec, daemon: DaemonId) -> Command {
    let Some(host) = spec.host_of(daemon).filter(|_| spec.is_remote(daemon)).map(|host| spec.machine(host))
    else {
        return Command::new("/bin/sh");
    };
    let (program, options) = spec
        .settings
        .ssh
        .as_deref()
        .and_then(<[_]>::split_first)
        .map_or(("ssh", &[][..]), |(program, options)| (program, options));
    let mut command = Command::new(program);
    command.args(options);
    // ssh keeps the first value of an option, so the user's own win. Other programs may know none of them.
    if Path::new(program).file_name().is_some_and(|name| name == "ssh") {
        command.args(OPTIONS);
    }
    command
        .arg(host.user.as_ref().map_or_else(|| host.name.clone(), |user| format!("{user}@{}", host.name)))
        .arg("/bin/sh");
    command
}

/// The text for that shell. It is one compound command, so the shell has read all of it before any runs.
pub(super) fn script(spec: &Spec) -> Vec<u8> {
    let (id, path) =
        spec.attempt.build.as_ref().map_or(("", Path::new("")), |build| (&build.id, &build.path));
    let (pbs_job, attach) =
        spec.attempt.pbs_job.as_ref().map_or(("", Path::new("")), |job| (&job.id, &job.attach));
    let settings = [
        ("build", id.as_bytes()),
        ("same_path", path.as_os_str().as_bytes()),
        ("own_node", spec.attempt.own_node.as_ref().map_or("", |node| &node.name).as_bytes()),
        ("pbs_job", pbs_job.as_bytes()),
        ("attach", attach.as_os_str().as_bytes()),
    ];
    let settings = settings.map(|(name, value)| {
        [name.as_bytes(), b"=", &shlex::bytes::try_quote(value).unwrap_or_default(), b"\n"].concat()
    });
    [&b"{\n"[..], &settings.concat(), include_bytes!("remote.sh"), b"}\n"].concat()
}

/// Explains a remote shell that ended before it reached `host`. The name is left out of its words, so that
/// hosts that fail alike share a message.
pub(super) fn failure(program: &str, status: &str, words: &[u8], host: &str) -> Error {
    let words = String::from_utf8_lossy(words);
    let help = if words.contains(UNKNOWN_KEY) {
        "log in to the host once by hand, to check and accept its key"
    } else if words.contains(DENIED) {
        "rankrun cannot ask for a password: set up a key, and add it to ssh-agent"
    } else if words.contains("Could not resolve hostname") {
        "check the spelling; if the name comes up late, allow for that with --start-timeout"
    } else {
        "check that `ssh HOST true` works; if the host comes up late, allow for that with --start-timeout"
    };
    let words = [":", " "].iter().fold(words.into_owned(), |words, end| {
        words.replace(&format!(" {host}{end}"), &format!(" {}{end}", Error::HOST))
    });
    let verb = if status.ends_with(": 0") { "ended without running its command" } else { "failed" };
    let error =
        Error::cannot_start_daemon(format!("{program} {verb} ({status}){}", quoted(words.as_bytes())));
    // Waiting may cure some failures.
    let says = |sign: &&str| words.contains(sign);
    let may_pass = says(&BOOTING) || PASSING.iter().any(says) && !REFUSALS.iter().any(says);
    error.help(help).of_kind(if may_pass { Kind::NotNow } else { Kind::Launcher })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_or_booting_host_is_tried_again_and_a_refusal_is_not() {
        for (words, is_tried_again) in [
            ("kex_exchange_identification: read: Connection reset by peer", true),
            ("Connection closed by 192.0.2.7 port 22", true),
            ("banner exchange: Connection to 192.0.2.7 port 22: Broken pipe", true),
            ("System is booting up.\nada@a: Permission denied (keyboard-interactive).", true),
            ("ada@jump: Permission denied (publickey).\nConnection closed by UNKNOWN port 65535", false),
            ("Host key verification failed.\nConnection closed by UNKNOWN port 65535", false),
        ] {
            let error = failure("ssh", "exit status: 255", words.as_bytes(), "a");
            assert_eq!(error.kind() == Kind::NotNow, is_tried_again, "{words}");
        }
    }
}
