//! Jobs whose MPI goes through the libfabric layer, over libfabric's `tcp`. `tests/rdma` has those over verbs.
//!
//! `RANKRUN_SOAK=200` gives each job that many snapshots, and `RANKRUN_SEED` other moments.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use testkit::{Mpi, Signal, Site};

use crate::hosts::YIELD;
use crate::{dawdle, setting, stop, uninterrupted};

const USES_LAYER: &str = "MPI uses tcp on eth0, through rankrun's libfabric layer";
const PLACES: [&str; 4] = ["node1,node2", "node3,node1", "node2,node3", "node3"];

fn cluster(mpi: Mpi, workload: &str) -> Option<(Site, String)> {
    let site = Site::cluster(3)?.unprivileged();
    let program = workload.split(' ').next()?;
    site.build(mpi, &format!("workloads/{program}.c"))?;
    Some((site, format!("{YIELD} ./{workload}")))
}

/// Saves `workload` at so many random `moments`. It runs on after `stays` of them, and moves at the next. Whenever it ends,
/// it is started anew.
fn roam(mpi: Mpi, ranks: u32, workload: &str, moments: u64, stays: u64) {
    let Some((site, job)) = cluster(mpi, workload) else { return };
    let expected = uninterrupted(&site, &format!("-n {ranks} {job}"));
    let (mut random, mut left) =
        (SmallRng::seed_from_u64(setting("RANKRUN_SEED", 1)), setting("RANKRUN_SOAK", moments));
    while left > 0 {
        let mut command = format!("-v --fabric tcp --checkpoint-dir snaps -n {ranks} -H {} {job}", PLACES[0]);
        let (mut output, mut messages, is_early) = (String::new(), String::new(), random.random_ratio(1, 3));
        loop {
            let mut life = site.rankrun(&command).start();
            life.await_message("ranks run");
            if left > 0 {
                if output.is_empty() && !is_early {
                    life.await_output("started");
                }
                for _ in 0..stays.min(left - 1) {
                    dawdle(&mut random, 10);
                    let snapshot = site.rankrun("checkpoint snaps").run();
                    if snapshot.status() != Some(0) {
                        // The job may be ending. Only snapshots that succeed count.
                        assert!(!snapshot.stderr().contains("libfabric"), "{snapshot}");
                        break;
                    }
                    left -= 1;
                }
                dawdle(&mut random, 60);
                if life.is_running() {
                    life.signal(Signal::TERM);
                }
            }
            let outcome = life.finish();
            (output, messages) = (output + &outcome.stdout(), messages + &outcome.stderr());
            match outcome.status() {
                Some(75) => left -= 1,
                // The signal has come when the launcher was about to exit.
                Some(0 | 143) => break,
                _ => panic!("{outcome}"),
            }
            command = format!("restart snaps -v -H {}", PLACES[random.random_range(0..PLACES.len())]);
        }
        assert_eq!(output, expected, "{messages}");
        assert!(messages.contains(USES_LAYER), "{messages}");
        site.assert_nothing_left();
        std::fs::remove_dir_all(site.path("snaps")).unwrap();
    }
}

#[test]
fn messages_of_open_mpi_5_survive_moves_at_random_moments() {
    roam(Mpi::OpenMpi5, 2, "churn 600 1", 100, 3);
}

#[test]
fn messages_of_mpich_5_survive_moves_at_random_moments() {
    roam(Mpi::Mpich5, 2, "churn 600 1", 100, 3);
}

#[test]
fn one_sided_open_mpi_5_survives_moves_at_random_moments() {
    roam(Mpi::OpenMpi5, 2, "windows 200", 100, 3);
}

#[test]
fn one_sided_mpich_5_survives_moves_at_random_moments() {
    roam(Mpi::Mpich5, 2, "windows 200", 100, 3);
}

#[test]
fn wildcards_probes_claims_and_cancels_survive_moves_at_random_moments() {
    roam(Mpi::OpenMpi5, 3, "matching 100", 8, 0);
    roam(Mpi::Mpich5, 3, "matching 30", 4, 0);
}

#[test]
fn open_mpi_4_and_intel_mpi_go_on_after_a_snapshot_and_after_a_move() {
    for mpi in [Mpi::OpenMpi4, Mpi::Intel] {
        let Some((site, job)) = cluster(mpi, "churn 2000 1") else { return };
        let expected = uninterrupted(&site, &format!("-n 2 {job}"));
        let mut first =
            site.rankrun(&format!("--fabric tcp --checkpoint-dir snaps -H node1,node2 {job}")).start();
        first.await_output("started");
        site.rankrun("checkpoint snaps").run().assert_ok();
        let first = stop(first);
        let second = site.rankrun("restart snaps -H node3,node1").run();
        assert!(first.messages()[0].contains(USES_LAYER), "{first}");
        assert_eq!(first.stdout() + second.assert_fails(0, &[USES_LAYER]).stdout(), expected);
    }
}

#[test]
fn a_provider_that_is_missing_is_named_at_the_start_and_the_job_is_saved_over_tcp() {
    for mpi in [Mpi::OpenMpi5, Mpi::Mpich5] {
        let Some((site, job)) = cluster(mpi, "churn 1000 1") else { return };
        let expected = uninterrupted(&site, &format!("-n 2 {job}"));
        let mut first =
            site.rankrun(&format!("--fabric verbs --checkpoint-dir snaps -H node1,node2 {job}")).start();
        first.await_output("started");
        let first = stop(first);
        assert!(
            first.messages()[0].contains("RDMA is turned off: libfabric finds no device for verbs"),
            "{first}"
        );
        assert_eq!(
            first.stdout() + site.rankrun("restart snaps -H node3,node1").run().assert_ok().stdout(),
            expected
        );
    }
}

#[test]
fn a_restart_that_cannot_have_its_provider_says_so_and_goes_on_over_tcp() {
    let Some((site, job)) = cluster(Mpi::Mpich5, "churn 1000 1") else { return };
    let expected = uninterrupted(&site, &format!("-n 2 {job}"));
    let mut first =
        site.rankrun(&format!("--fabric tcp --checkpoint-dir snaps -H node1,node2 {job}")).start();
    first.await_output("started");
    let (first, second) = (stop(first), site.rankrun("restart snaps --fabric verbs").run());
    assert!(
        second.assert_status(0).assert_says(USES_LAYER).messages()[0].contains("cannot use verbs"),
        "{second}"
    );
    assert_eq!(first.stdout() + second.stdout(), expected);
}

#[test]
fn a_rank_that_is_stopped_puts_a_snapshot_off_and_the_job_goes_on() {
    let Some((site, job)) = cluster(Mpi::Mpich5, "churn 1000 1") else { return };
    let expected = uninterrupted(&site, &format!("-n 2 {job}"));
    let options = "--fabric tcp --checkpoint-dir snaps --checkpoint-timeout 1s -H node1,node2";
    let mut running = site.rankrun(&format!("{options} {job}")).start();
    running.await_output("started");
    let rank = site.processes().into_iter().find(|process| process.name == "churn").unwrap();
    rank.signal(Signal::STOP);
    site.rankrun("checkpoint snaps").run().assert_fails(125, &["libfabric layer does not answer"]);
    rank.signal(Signal::CONT);
    running.finish().assert_status(0).assert_stdout(&expected);
}

#[test]
#[ignore = "needs 13 GiB of memory"]
fn a_job_goes_on_after_a_snapshot_that_has_filled_a_rank_with_unreceived_messages() {
    let Some(site) = Site::cluster(2) else { return };
    let Some(()) = site.build(Mpi::OpenMpi5, "programs/unreceived.c") else { return };
    let mut job = site.rankrun("--fabric tcp --checkpoint-dir snaps -H node1,node2 ./unreceived").start();
    job.await_output("sent");
    site.rankrun("checkpoint snaps").run().assert_ok();
    site.write("go", "");
    job.finish().assert_status(0).assert_stdout("sent\nreceived 42\n");
}
