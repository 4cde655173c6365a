//! The Tab key, pressed in real shells.

use testkit::{Site, installed};

/// Each is typed after `rankrun`, with what the line is then to be.
const LINES: [(&str, &str); 7] = [
    ("mig", "migrate"),
    ("-H a:2 --keep-g", "-H a:2 --keep-going"),
    ("-n 4 ./so", "-n 4 ./solver"),
    ("-n 4 dpkg-shlib", "-n 4 dpkg-shlibdeps"),
    ("-n 4 ./solver my", "-n 4 ./solver my input"),
    ("restart sn", "restart snaps"),
    ("kill tabbe", "kill tabbed"),
];

fn completes(shell: &str, set_up: &str) {
    let site = Site::local();
    let Some(_) = installed(shell.split(' ').next().unwrap()) else { return };
    site.write_script("solver", "");
    site.write("my input", "");
    site.write("snaps/lock", "");
    site.write("snack", "");
    // A line that is entered is shown, and not carried out.
    let spy = format!(
        r#"case $1 in --complete | completions) exec {} "$@" ;; esac; echo "<$*>""#,
        site.binary().display()
    );
    site.write_script("spy/rankrun", &spy);
    let mut job = site.rankrun("--name tabbed").script("echo up; cat").start();
    job.await_output("up");

    let mut terminal = site.shell(&format!("PATH=$PWD/spy:$PATH exec {shell}")).on_terminal().start();
    terminal.send(&format!("{set_up}; rankrun ready\n"));
    terminal.await_output("<ready>");
    for (typed, whole) in LINES {
        terminal.send(&format!("rankrun {typed}\t\n"));
        let shown = [format!("<{whole}>"), format!("<{whole}/>")];
        terminal.await_until(whole, |so_far| shown.iter().any(|line| so_far.stdout().contains(line)));
    }
}

#[test]
fn bash_completes_commands_options_programs_files_and_jobs() {
    completes("/usr/bin/bash --norc", "source <(rankrun completions bash)");
}

#[test]
fn so_does_zsh() {
    completes("/usr/bin/zsh -f", "autoload compinit; compinit -Du; source <(rankrun completions zsh)");
}

#[test]
fn so_does_fish() {
    completes("/usr/bin/fish --private", "rankrun completions fish | source");
}
