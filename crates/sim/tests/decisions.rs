//! The coordinator's decisions, one in each test. `faults::run` makes its own checks besides.

use std::time::Duration;

use proto::control::Response;
use proto::{CheckpointMode, Event, Kind};
use rankrun_sim::faults::{Fault, Record, Scenario, When, restart, run};

fn at(seconds: u64) -> When {
    When::Time(Duration::from_secs(seconds))
}

/// A job that may restart once, and has snapshots 1 and 2 by its fifth second.
fn saved_twice() -> Scenario {
    let job = Scenario { max_restarts: 1, ..Scenario::default() };
    job.with(at(2), Fault::Checkpoint).with(at(4), Fault::Checkpoint)
}

fn starts(record: &Record) -> Vec<(u64, &str)> {
    record.starts.iter().map(|(snapshot, machines)| (*snapshot, machines.as_str())).collect()
}

fn snapshots_started_from(record: &Record) -> Vec<u64> {
    record.starts.iter().map(|(snapshot, _)| *snapshot).collect()
}

fn count(record: &Record, step: &str) -> usize {
    record.steps.iter().filter(|it| it.name == step).count()
}

#[test]
fn a_recovery_falls_back_to_an_older_snapshot_whether_the_launcher_or_a_host_finds_the_damage() {
    for step in ["FindNewest", "Examine", "Restore"] {
        let record =
            run(&saved_twice().with(at(5), Fault::RankDies).with(When::Before(step, 0), Fault::PartDamaged));
        assert_eq!((record.status(), snapshots_started_from(&record)), (0, vec![0, 1]), "{step}");
        assert!(
            record.events.iter().any(|it| matches!(it, Event::SnapshotPassedOver { seq: 2, .. })),
            "{step}"
        );
    }
}

#[test]
fn a_job_that_fails_again_no_later_goes_further_back() {
    let job = Scenario { max_restarts: 2, ..saved_twice() };
    let record = run(&job.with(at(5), Fault::RankDies).with(at(6), Fault::RankDies));
    assert_eq!((record.status(), snapshots_started_from(&record)), (0, vec![0, 2, 1]));
}

#[test]
fn a_job_ends_with_its_ranks_status_once_its_restarts_are_used_up() {
    let record = run(&saved_twice().with(at(5), Fault::RankDies).with(at(9), Fault::RankDies));
    assert_eq!((record.status(), snapshots_started_from(&record)), (128 + libc::SIGSEGV as u8, vec![0, 2]));
}

#[test]
fn a_failed_move_goes_back_to_the_old_machines_and_uses_no_restart() {
    let job = Scenario { spares: 1, ..Scenario::default() }.with(at(2), Fault::Migrate);
    let record = run(&job.with(When::Before("Restore", 1), Fault::Fails(Kind::Launcher)));
    assert_eq!((record.status(), starts(&record)), (0, vec![(0, "node[1-2]"), (1, "node[1-2]")]));
    assert!(
        matches!(record.responses[0][..], [Response::Saved(_), Response::Failed(_)]),
        "{:?}",
        record.responses
    );
}

#[test]
fn a_move_to_machines_that_cannot_be_located_goes_back_too() {
    let job = Scenario { spares: 1, ..Scenario::default() }.with(at(2), Fault::Migrate);
    let record = run(&job.with(When::Before("Locate", 0), Fault::Fails(Kind::Launcher)));
    assert_eq!((record.status(), starts(&record)), (0, vec![(0, "node[1-2]"), (1, "node[1-2]")]));
}

#[test]
fn a_spare_takes_the_place_of_a_silent_host_and_without_one_the_others_do() {
    for (spares, machines) in [(1, "node1,spare1"), (0, "node1")] {
        let record = run(&Scenario { spares, ..saved_twice() }.with(at(5), Fault::HostSilent));
        assert_eq!((record.status(), starts(&record)), (0, vec![(0, "node[1-2]"), (2, machines)]));
    }
}

#[test]
fn a_spare_that_does_not_come_up_is_passed_over_and_uses_no_restart() {
    // The first attempt boots three daemons, and the spare's is the last of the second.
    let job = Scenario { spares: 2, ..saved_twice() }.with(at(5), Fault::HostSilent);
    let record = run(&job.with(When::Before("Boot", 5), Fault::HostSilent));
    assert_eq!((record.status(), starts(&record)), (0, vec![(0, "node[1-2]"), (2, "node1,spare2")]));
}

#[test]
fn a_wrong_reply_fails_the_snapshot_and_the_job_runs_on() {
    let job = Scenario::default().with(at(2), Fault::Checkpoint);
    let record = run(&job.with(When::Before("Settle", 0), Fault::WrongReply));
    let [Response::Failed(error)] = &record.responses[0][..] else { panic!("{:?}", record.responses) };
    assert!(error.to_string().starts_with("got a wrong reply on node1"), "{error}");
    assert_eq!((record.status(), count(&record, "Commit")), (0, 0));
}

#[test]
fn a_stale_reply_is_not_taken_for_the_present_request() {
    let job = Scenario::default().with(at(2), Fault::Checkpoint);
    let record = run(&job.with(When::Before("Settle", 0), Fault::StaleReply));
    assert!(matches!(record.responses[0][..], [Response::Saved(_)]), "{:?}", record.responses);
}

#[test]
fn a_snapshot_is_tried_again_after_not_now_and_not_after_a_lasting_failure() {
    for (kind, tries, commits) in
        [(Kind::NotNow, 2, 1), (Kind::Stuck, 2, 1), (Kind::LowMemory, 2, 1), (Kind::Launcher, 1, 0)]
    {
        let job = Scenario::default().with(at(2), Fault::Checkpoint);
        let record = run(&job.with(When::Before("SaveImages", 1), Fault::Fails(kind)));
        assert_eq!((count(&record, "Begin"), count(&record, "Commit")), (tries, commits), "{kind:?}");
    }
}

#[test]
fn sigterm_saves_and_stops_a_job_which_a_restart_then_finishes() {
    for mode in [CheckpointMode::Image, CheckpointMode::App] {
        let job = Scenario { mode, ..Scenario::default() };
        let stopped = run(&job.clone().with(at(2), Fault::Signal(libc::SIGTERM)));
        let resumed = restart(&job, &stopped);
        assert_eq!((stopped.status(), resumed.status(), snapshots_started_from(&resumed)), (75, 0, vec![1]));
    }
}

#[test]
fn a_new_launcher_has_all_its_restarts() {
    let stopped = run(&saved_twice().with(at(5), Fault::RankDies).with(at(6), Fault::CheckpointAndStop));
    let job = Scenario { max_restarts: 1, ..Scenario::default() };
    let resumed = restart(&job.with(at(1), Fault::RankDies), &stopped);
    assert_eq!((resumed.status(), snapshots_started_from(&resumed)), (0, vec![3, 3]));
}

#[test]
fn a_job_that_is_stopped_while_damage_is_found_tries_no_older_snapshot() {
    for signal in [libc::SIGINT, libc::SIGTERM] {
        let (job, when) = (saved_twice().with(at(5), Fault::RankDies), When::Before("ReadJournal", 1));
        let record = run(&job.with(when, Fault::Signal(signal)).with(when, Fault::Fails(Kind::Damaged)));
        assert_eq!((record.status(), count(&record, "StartDaemons")), (125, 2));
    }
}

#[test]
fn a_job_that_has_finished_is_not_run_again_because_its_daemons_are_hard_to_stop() {
    let record = run(&saved_twice().with(When::Before("StopDaemons", 0), Fault::Fails(Kind::Launcher)));
    assert_eq!((record.status(), record.starts.len()), (0, 1));
}

#[test]
fn a_signal_or_a_failed_write_while_the_daemons_end_still_counts() {
    for (fault, status) in
        [(Fault::Signal(libc::SIGINT), 130), (Fault::Kill(libc::SIGTERM), 143), (Fault::OutputFails, 125)]
    {
        assert_eq!(run(&Scenario::default().with(When::Before("StopDaemons", 0), fault)).status(), status);
    }
}

#[test]
fn lost_output_fails_a_job_that_ends_before_it_can_be_saved() {
    let job = Scenario::default().with(When::Before("Begin", 0), Fault::RanksFinish);
    let job = Scenario { hosts: 1, ..job.with(at(2), Fault::OutputFails) };
    let record = run(&job);
    assert_eq!(record.status(), 125);
}

#[test]
fn a_part_of_several_pieces_is_relayed_both_ways() {
    let job = Scenario { shares_storage: false, padding: 5 << 20, max_restarts: 1, ..Scenario::default() };
    let record = run(&job.with(at(2), Fault::Checkpoint).with(at(3), Fault::RankDies));
    assert_eq!((record.status(), count(&record, "Upload"), count(&record, "Download")), (0, 2, 2));
}
