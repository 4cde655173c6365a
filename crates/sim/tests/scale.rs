//! What must not grow with a job, and what must hold whichever fault the seed picks.

use clap::Parser;
use rankrun_sim::{Counting, Model, Outcome, simulate};

#[global_allocator]
static HEAP: Counting = Counting;

fn run(options: &str) -> Outcome {
    simulate(&Model::parse_from(["sim"].into_iter().chain(options.split(' ')))).unwrap()
}

#[test]
fn a_daemon_is_sent_and_keeps_no_more_in_a_job_ten_times_as_large() {
    let (small, large) = (run("--hosts 200 --fanout 4"), run("--hosts 2000 --fanout 4"));
    assert!(small.ended.is_some() && large.ended.is_some() && large.fences.len() == 2, "{large:?}");
    assert!(large.bootstrap_bytes < small.bootstrap_bytes + 16, "{small:?} {large:?}");
    assert!(large.peak_heap_bytes < small.peak_heap_bytes * 3 / 2, "{small:?} {large:?}");
    assert!(large.most_links <= 2 * (4 + 1), "{large:?}");
}

#[test]
fn the_root_hears_a_few_frames_for_each_host_however_many_ranks_and_fences_there_are() {
    let outcome = run("--hosts 500 --ppn 128 --fences 20");
    assert!(outcome.ended.is_some() && outcome.frames_at_root < 7 * 500, "{outcome:?}");
}

#[test]
fn every_host_learns_of_crashes_within_the_timeout() {
    for seed in 0..20 {
        let outcome = run(&format!(
            "--hosts 60 --fanout {} --crashes {} --host-timeout 5s --seed {seed}",
            2 + seed % 7,
            1 + seed % 3
        ));
        assert!(
            outcome.hung == 0
                && outcome
                    .fault_known_after
                    .is_some_and(|seconds| seconds < 5.0 + 3.0 * f64::from(seed % 3 > 0)),
            "{seed}: {outcome:?}"
        );
    }
}

#[test]
fn a_direct_link_that_breaks_ends_the_job_and_never_hangs_it() {
    let outcomes = Vec::from_iter(
        (0..40)
            .map(|seed| run(&format!("--hosts 40 --fanout 3 --collect 100 --broken-links 2 --seed {seed}"))),
    );
    assert!(
        outcomes.iter().all(|it| it.hung == 0 && it.ended.is_some() != it.fault_known_after.is_some()),
        "{outcomes:#?}"
    );
    assert!(outcomes.iter().any(|it| it.fault_known_after.is_some()));
}

#[test]
fn a_seed_gives_the_same_run_every_time() {
    let options = "--hosts 100 --crashes 2 --broken-links 1 --host-timeout 5s --seed 7";
    assert_eq!(run(options), run(options));
}
