//! Random file operations from several processes, with snapshots and crashes at random moments.
//!
//! `RANKRUN_SEEDS` says how many runs each test makes, and `RANKRUN_SEED` where they begin.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use testkit::{Job, Site, eventually, installed};

use super::{PYTHON, crash, tree};
use crate::{Named, dawdle, kill, setting};

const STEPS: u64 = 60;

/// Lets the job take so many steps in all.
fn allow(site: &Site, steps: u64) {
    site.write("limit.new", steps.to_string());
    std::fs::rename(site.path("limit.new"), site.path("limit")).unwrap();
}

fn prepare(site: &Site, command: &str) {
    site.shell("rm -rf tree snaps").run().assert_ok();
    site.rankrun(&format!("{command} 0")).run().assert_ok();
}

/// Lets the job take another step, which shows that it runs.
fn await_life(site: &Site, job: &mut Job, limit: &mut u64) {
    *limit += 1;
    allow(site, *limit);
    job.await_output(&format!("step {}\n", *limit - 1));
}

fn ends_as_if_undisturbed(site: &Site, hosts: &str, seed: u64) {
    let command = format!("{hosts} {PYTHON} file_operations.py {seed}");
    prepare(site, &command);
    allow(site, STEPS);
    site.rankrun(&format!("{command} {STEPS}")).run().assert_ok();
    let expected = tree(&site.path("tree"));

    prepare(site, &command);
    allow(site, 0);
    let options = "--name JOB --checkpoint-dir snaps --keep 9 --max-restarts 20";
    let resume = || site.named(&format!("{options} --resume {command} {STEPS}")).start();
    let (mut random, mut job, mut limit) = (SmallRng::seed_from_u64(seed), resume(), 0);
    // The snapshots that the job's present course has passed.
    let (mut passed, mut taken) = (Vec::new(), 0);
    while limit < STEPS - 12 {
        await_life(site, &mut job, &mut limit);
        limit += random.random_range(0..10);
        allow(site, limit);
        dawdle(&mut random, 40);
        match random.random_range(0..8) {
            0..4 => {
                site.named("checkpoint JOB").run().assert_ok();
                taken += 1;
                passed.push(taken);
            }
            4 | 5 => {
                let ranks = site.processes().into_iter().filter(|it| it.variable("RANKRUN_RANK").is_some());
                let (ranks, losses) =
                    (Vec::from_iter(ranks), job.so_far().stderr().matches("going back").count());
                let Some(victim) = ranks.choose(&mut random) else { panic!("no rank of {}", job.finish()) };
                kill(victim);
                job.await_until("recovery", |so_far| so_far.stderr().matches("going back").count() > losses);
            }
            choice => {
                crash(site, job);
                job = if choice == 6 || passed.is_empty() {
                    resume()
                } else {
                    passed.truncate(random.random_range(1..=passed.len()));
                    site.rankrun(&format!("restart snaps --seq {}", passed[passed.len() - 1])).start()
                };
            }
        }
    }
    allow(site, STEPS);
    let outcome = job.finish();
    outcome.assert_status(0);
    let found = tree(&site.path("tree"));
    let differing =
        expected.keys().chain(found.keys()).filter(|path| expected.get(*path) != found.get(*path));
    assert_eq!(Vec::from_iter(differing), [] as [&String; 0], "with seed {seed}, after {outcome}");
    eventually("the job is gone", || site.processes().is_empty());
}

fn try_seeds(site: &Site, hosts: &str, count: u64) {
    let Some(_) = installed(PYTHON) else { return };
    site.copy("programs/file_operations.py");
    let first = setting("RANKRUN_SEED", 1);
    (first..first + setting("RANKRUN_SEEDS", count))
        .for_each(|seed| ends_as_if_undisturbed(site, hosts, seed));
}

#[test]
fn random_operations_on_one_host_end_with_the_files_of_an_undisturbed_run() {
    try_seeds(&Site::local().unprivileged(), "-n 3", 4);
}

#[test]
fn random_operations_on_two_hosts_end_with_the_files_of_an_undisturbed_run() {
    let Some(site) = Site::cluster(2).map(Site::unprivileged) else { return };
    try_seeds(&site, "-n 3 -H node1:2,node2", 2);
}
