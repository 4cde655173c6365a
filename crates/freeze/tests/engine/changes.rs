//! What has happened to the job's files, or to the snapshot, by the time of a restart.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rankrun_freeze::{Error, check};
use snapshot::Snapshot;

use crate::keeper::{Job, compile, has_no_children, part_of};
use crate::resources::shell;

crate::cases![
    log_that_has_grown_is_listed_with_its_old_length,
    file_changed_in_place_is_named,
    shortened_or_missing_output_is_refused,
    rebuilt_program_is_refused_but_a_copy_of_it_is_not,
    flipped_bit_is_found_before_anything_runs,
    files_hidden_by_nfs_and_the_name_service_cache_may_be_gone,
];

/// Saves a job that has logged one line, and then lets it log another and end.
fn logging() -> Snapshot {
    let job = Job::start(shell("exec 3>>log; echo before >&3; echo ready; read go; echo after >&3"));
    let snapshot = job.save().unwrap();
    job.finish();
    snapshot
}

#[track_caller]
fn is_unfit(snapshot: &Snapshot, why: &str) {
    let error = Job::restore(snapshot).err().unwrap();
    assert!(
        matches!(error, Error::Unfit { .. } | Error::Outdated { .. }) && error.to_string().contains(why),
        "{error}"
    );
    assert!(has_no_children());
}

fn log_that_has_grown_is_listed_with_its_old_length() {
    let findings = check(&part_of(&logging())).unwrap();
    assert_eq!(
        (findings.outputs, findings.changed_in_place),
        (vec![(fs::canonicalize("log").unwrap(), 7)], vec![])
    );
}

fn file_changed_in_place_is_named() {
    let snapshot = logging();
    fs::write("log", "BEFORE\nafter\n").unwrap();
    assert_eq!(
        check(&part_of(&snapshot)).unwrap().changed_in_place,
        [(fs::canonicalize("log").unwrap(), false)]
    );
}

fn shortened_or_missing_output_is_refused() {
    let snapshot = logging();
    fs::write("log", "bef").unwrap();
    is_unfit(&snapshot, "log has 3 bytes, but had 7");
    fs::remove_file("log").unwrap();
    is_unfit(&snapshot, "log cannot be found");
}

fn rebuilt_program_is_refused_but_a_copy_of_it_is_not() {
    let snapshot = Job::start(compile("eventfd")).save_and_kill();
    let program = fs::read("eventfd").unwrap();
    fs::write("eventfd", [&program[..], b"more"].concat()).unwrap();
    is_unfit(&snapshot, "eventfd has changed since the snapshot");
    fs::write("eventfd", program).unwrap();
    Job::restore(&snapshot).unwrap().finish();
}

fn flipped_bit_is_found_before_anything_runs() {
    let snapshot = logging();
    let part = File::options().read(true).write(true).open(snapshot.path.join("part-0")).unwrap();
    let mut byte = [0];
    part.read_exact_at(&mut byte, 5000).unwrap();
    part.write_all_at(&[byte[0] ^ 1], 5000).unwrap();
    assert!(matches!(Job::restore(&snapshot), Err(Error::Damaged(_))));
    assert!(has_no_children());
    assert_eq!(fs::read_to_string("log").unwrap(), "before\nafter\n");
}

fn files_hidden_by_nfs_and_the_name_service_cache_may_be_gone() {
    let snapshot = Job::start(compile("vanishing_names")).save_and_kill();
    fs::remove_dir_all("gone").unwrap();
    Job::restore(&snapshot).unwrap().restart().finish();
}
