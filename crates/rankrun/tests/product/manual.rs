//! The README and the pages of `docs/`: their commands run, and their links lead somewhere.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use testkit::{Job, Mpi, Site, peer};

use crate::repository;

/// A line that starts so builds rankrun. `tests/clean-root` runs those, and `bench/run.py` is its own test.
const BUILDERS: [&str; 7] = ["cargo ", "pip ", "make ", "sudo ", "tests/", "bench/", "packaging/"];

fn pages() -> Vec<PathBuf> {
    let files = ["", "docs"].into_iter().flat_map(|folder| fs::read_dir(repository().join(folder)).unwrap());
    files.map(|entry| entry.unwrap().path()).filter(|path| path.extension() == Some("md".as_ref())).collect()
}

/// The lines of each of a page's `sh` blocks, less their comments.
fn scripts(page: &Path) -> Vec<Vec<String>> {
    let text = fs::read_to_string(page).unwrap();
    let commands = |block: &str| {
        let lines = block.lines().map(|line| line.split(" #").next().unwrap().trim().to_owned());
        Vec::from_iter(lines.filter(|line| !BUILDERS.iter().any(|word| line.starts_with(word))))
    };
    let blocks = text.split("```").filter_map(|block| block.strip_prefix("sh\n"));
    blocks.map(commands).filter(|lines| !lines.is_empty()).collect()
}

/// Types a script line by line, and gives all that it printed. A job in the background runs until it is stopped.
fn follow(site: &Site, script: &[String], path: &Path) -> String {
    let (mut background, mut printed) = (Vec::<Job>::new(), String::new());
    for line in script.iter().filter(|line| !line.starts_with("sleep ")) {
        let shell = |line: &str| {
            let line = format!("PATH={}:{}:$PATH; {line}", site.path("bin").display(), path.display());
            site.shell(&line).env("OMP_NUM_THREADS", "1")
        };
        if let Some(line) = line.strip_suffix('&') {
            let mut job = shell(line).env("STEPS", "99999999").start();
            job.await_output("\n");
            background.push(job);
        } else {
            printed += &shell(line).run().assert_ok().stdout();
        }
    }
    let before = background.into_iter().map(|job| job.finish().stdout().into_owned());
    before.chain([printed]).collect()
}

#[test]
fn every_command_runs() {
    let (Some(site), Some(python)) = (Site::cluster(5), peer("torch/bin")) else { return };
    for source in ["workloads/churn.c", "workloads/hello.c"] {
        let Some(()) = site.build(Mpi::OpenMpi4, source) else { return };
    }
    for name in ["solver", "master", "worker"] {
        site.write_script(name, r#"exec ./churn "${STEPS:-2}""#);
    }
    site.write("train.py", "import os\nprint(os.environ['MASTER_ADDR'])");
    site.write("hosts", "node1 slots=2\nnode2 slots=2\n");
    site.write("input.dat", "");
    // The README's demonstration must not end before it is saved.
    site.write_script("bin/sleep", "until [ -e snaps/snapshot-*1/manifest ]; do /bin/sleep 0.05; done");

    let mut printed = String::new();
    for script in pages().iter().flat_map(|page| scripts(page)) {
        printed += &follow(&site, &script, &python);
        site.shell("rm -rf snaps").run().assert_ok();
    }
    let counted = String::from_iter((1..=10).map(|number| format!("{number}\n")));
    assert!(printed.contains(&counted), "the demonstration did not count on: {printed}");
}

/// The anchors of a page's headings, as forges make them.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |line: &str| {
        let words = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
    };
    fs::read_to_string(page).unwrap().lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    for page in pages() {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let file = if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            let is_there =
                file.exists() && (anchor.is_empty() || anchors(&file).contains(&anchor.to_owned()));
            assert!(is_there, "{} links to {link}", page.display());
        }
    }
}

#[test]
fn the_reference_and_the_help_list_the_same_statuses() {
    let help = Site::local().rankrun("run --help").run().assert_ok().stdout().into_owned();
    let lines = help.split_once("The exit status is").unwrap().1.lines().skip(1);
    let in_help = BTreeSet::from_iter(lines.map(|line| line.trim().split("  ").next().unwrap()));

    let reference = fs::read_to_string(repository().join("docs/reference.md")).unwrap();
    let section = reference.split("\n## ").find(|section| section.starts_with("Exit status")).unwrap();
    let cells = section.lines().filter_map(|row| row.split('|').nth(1).map(str::trim));
    assert_eq!(in_help, cells.filter(|cell| cell.starts_with(char::is_numeric)).collect());
}

#[test]
fn the_readmes_first_command_is_enough_for_cargo_to_choose_the_binary() {
    // Cargo chooses before it builds, and a missing compiler stops it there.
    let mut cargo = Command::new(env!("CARGO"));
    let output =
        cargo.args(["run", "--release"]).env("RUSTC", "/no/compiler").current_dir(repository()).output();
    let words = String::from_utf8(output.unwrap().stderr).unwrap();
    assert!(words.contains("/no/compiler") && !words.contains("which binary"), "{words}");
}
