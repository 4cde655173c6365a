//! Snapshots at seeded random moments, from a job's first instruction to its exit.
//!
//! `RANKRUN_SOAK=200` gives the long form, and `RANKRUN_SEED` another one.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use testkit::{Mpi, Signal, Site};

use crate::{dawdle, kill, setting, uninterrupted};

const JOB: &str = "-n 3 ./churn 200 2";

#[test]
fn no_moment_gives_a_wrong_digest_or_a_hang() {
    let mut random = SmallRng::seed_from_u64(setting("RANKRUN_SEED", 1));
    let each = setting("RANKRUN_SOAK", 24).div_ceil(4);
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mpich4, Mpi::Mpich5] {
        let site = Site::local().unprivileged();
        let Some(()) = site.build(mpi, "workloads/churn.c") else { return };
        let digest = uninterrupted(&site, JOB).lines().last().unwrap().to_owned();
        let mut taken = 0;
        while taken < each {
            let (output, snapshots) = harass(&site, &mut random);
            assert!(
                output.lines().filter(|line| line.starts_with("digest")).all(|line| line == digest),
                "{mpi:?}: {output}"
            );
            assert!(output.contains(&digest), "{mpi:?}: {output}");
            site.assert_nothing_left();
            std::fs::remove_dir_all(site.path("snaps")).unwrap();
            taken += snapshots;
        }
    }
}

/// Sees one job to its end. Returns the output of all its lives, and how many snapshots it was stopped in.
fn harass(site: &Site, random: &mut SmallRng) -> (String, u64) {
    let (mut output, mut snapshots) = (String::new(), 0);
    loop {
        let mut job = site.rankrun(&format!("-v --checkpoint-dir snaps --resume {JOB}")).start();
        job.await_until("a start", |so_far| {
            ["ranks run", "to its end"].iter().any(|text| so_far.stderr().contains(text))
        });
        let longest = [5, 50, 400][random.random_range(0..3)];
        dawdle(random, longest);
        let is_killed = random.random_ratio(1, 5);
        if job.is_running() {
            job.signal(Signal::TERM);
        }
        if is_killed {
            dawdle(random, 100);
            // Not the keeper, or nothing would be left to clear up.
            site.processes().iter().filter(|process| process.name == "rankrun").for_each(kill);
        }
        let outcome = job.finish();
        output += &outcome.stdout();
        match outcome.status() {
            Some(0) => return (output, snapshots),
            Some(75) => snapshots += 1,
            // The signal came too late for a snapshot: the launcher was about to exit.
            Some(143) if output.contains("digest") => {}
            _ => assert!(is_killed, "{outcome}"),
        }
    }
}
