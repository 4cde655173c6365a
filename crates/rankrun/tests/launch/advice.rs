//! What a `help:` line says can be done, by someone who has only the installed command.

use std::path::Path;

use testkit::{Outcome, Signal, Site, fixture, installed};

/// The lines of the product's source under `path`, without comments and tests.
fn source_lines(path: &Path) -> Vec<String> {
    if path.is_dir() {
        return path.read_dir().unwrap().flat_map(|entry| source_lines(&entry.unwrap().path())).collect();
    }
    let text = std::fs::read_to_string(path).unwrap_or_default();
    let lines = text.lines().take_while(|line| *line != "mod tests {").map(str::trim);
    lines.filter(|line| !line.starts_with("//")).map(Into::into).collect()
}

fn product_lines() -> Vec<String> {
    let crates = fixture("../crates").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let shipped =
        crates.filter(|path| !["samples", "sim", "testkit"].iter().any(|name| path.ends_with(name)));
    shipped.flat_map(|path| source_lines(&path.join("src"))).collect()
}

fn helps(outcome: &Outcome) -> Vec<String> {
    outcome.stderr().lines().filter_map(|line| line.strip_prefix("  help: ")).map(Into::into).collect()
}

#[test]
fn no_message_points_to_a_file_that_only_the_repository_has() {
    for line in product_lines() {
        assert!(!line.contains("docs/") && !line.contains("packaging/"), "{line}");
    }
}

#[test]
fn every_command_that_a_message_quotes_has_the_options_that_it_is_given() {
    let (site, lines) = (Site::local(), product_lines());
    let quoted = lines.iter().flat_map(|line| line.split("`rankrun ").skip(1));
    let mut checked = 0;
    for quote in quoted.filter_map(|rest| Some(rest.split_once('`')?.0)) {
        let command = quote.split(' ').next().filter(|word| word.starts_with(char::is_alphabetic));
        for option in quote.split(' ').filter(|word| word.starts_with('-') && *word != "--help") {
            site.rankrun(&format!("{} --help", command.unwrap_or("run")))
                .run()
                .assert_ok()
                .assert_prints(option);
            checked += 1;
        }
    }
    assert!(checked >= 10, "only {checked} options were found");
}

#[test]
fn each_value_that_is_offered_for_a_variable_of_intel_mpi_is_taken() {
    let site = Site::local();
    for name in ["PROCESSOR_LIST", "DOMAIN", "ORDER", "PROCESSOR_EXCLUDE_LIST", "CELL"] {
        let name = format!("I_MPI_PIN_{name}");
        let with = |value: &str| site.rankrun("mpiexec -n 1 --dry-run true").env(&name, value).run();
        let help = helps(with("?").assert_fails(2, &[&name])).remove(0);
        let offered = help.strip_prefix("set it to ").unwrap().split(';').next().unwrap();
        for value in offered.replace(" or ", " ").replace(", ", " ").split(' ') {
            if !["a", "number", "of", "CPUs", "masks", "such", "as"].contains(&value) {
                // This machine may lack the CPUs that it names.
                assert!(!with(value).stderr().contains("cannot be"), "{name}={value}");
            }
        }
    }
}

const JOINED: &str = "exec rankrun --join file://$PWD/meet --nodes 1 --checkpoint-dir snaps --resume";
const PYTHON: &str = "/usr/bin/python3";

#[test]
fn a_joined_job_that_is_sent_to_the_restart_command_is_told_how_that_finds_hosts() {
    let (site, Some(_)) = (Site::local(), installed(PYTHON)) else { return };
    let line = format!("{JOINED} {PYTHON} -u job.py");
    let wait = "import os, time\nprint('ready')\nwhile not os.path.exists('go'): time.sleep(0.05)";
    site.write("job.py", format!("{wait}\nprint('old')"));
    let mut job = site.shell(&line).start();
    job.await_output("ready\n");
    job.signal(Signal::TERM);
    job.finish().assert_status(75);

    site.write("job.py", format!("{wait}\nprint('new')"));
    site.write("go", "");
    let advice = helps(site.shell(&line).run().assert_fails(125, &["has been edited", "hosts cannot join"]));
    let words = Vec::from_iter(advice.iter().map(|help| help.rsplit('`').nth(1).unwrap()));
    site.shell(&words.join(" ")).run().assert_ok().assert_stdout("old\n");
}

#[test]
fn a_joined_job_settles_a_conflict_over_a_file_with_its_own_command() {
    let site = Site::local();
    site.write("job", "echo ready; read -r go; echo ours >state; echo written; read -r go; cat state");
    let mut job = site.shell(&format!("{JOINED} sh job")).start();
    job.await_output("ready");
    site.rankrun("checkpoint snaps").run().assert_ok();
    job.send("\n");
    job.await_output("written");
    job.signal(Signal::INT);
    job.finish().assert_status(130);

    site.shell("echo theirs >new; mv new state").run().assert_ok();
    let resume = |options: &str| site.shell(&format!("{JOINED} {options} sh job </dev/null")).run();
    let advice = helps(resume("").assert_fails(125, &["the job's command with --resume"]));
    resume(advice[0].split('`').nth(1).unwrap()).assert_ok().assert_prints("ours");
}
