//! Seeded faults on eight hosts, at any moment: while a job runs, is frozen, is written or pruned, or recovers.
//!
//! `RANKRUN_FAULTS=100` gives the long form, and `RANKRUN_SEED` another one.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use testkit::{Mpi, Process, Site};

use crate::hosts::YIELD;
use crate::{dawdle, kill, setting, uninterrupted};

const JOB: &str = "-H node[1-5] ./churn 600 4 files";
const OPTIONS: &str = "-v --checkpoint-dir snaps --checkpoint-every 300ms --max-restarts 99 --spare node[6-8] --host-timeout 6 --fanout 3";
/// The newest snapshot has its interval of the journal, so the ranks run on, but it has no manifest yet.
const WRITING: &str = r#"s=(snaps/snapshot-*); j=(snaps/journal/0*); [[ $s && ! -e ${s[-1]}/manifest && ${j[-1]} -nt ${s[-1]} ]]"#;
/// There is one snapshot more than is kept.
const PRUNING: &str = "m=(snaps/snapshot-*/manifest); ((${#m[@]} > 2))";
/// Fewer than there are hosts, so that one is always left.
const FAULTS_PER_JOB: u64 = 6;

#[test]
fn every_job_ends_with_the_right_digest_and_files_and_leaves_nothing() {
    let Some(site) = Site::cluster(8).map(Site::unprivileged) else { return };
    let (mut random, mut faults) = (SmallRng::seed_from_u64(setting("RANKRUN_SEED", 1)), 0);
    let (wanted, mut libraries) =
        (setting("RANKRUN_FAULTS", 6), [Mpi::OpenMpi5, Mpi::OpenMpi4].into_iter().cycle());
    while faults < wanted {
        let Some(()) = site.build(libraries.next().unwrap(), "workloads/churn.c") else { return };
        take_files(&site);
        let digest = uninterrupted(&site, &format!("{YIELD} {JOB}")).lines().last().unwrap().to_owned();
        let files = take_files(&site);
        let mut job = site.rankrun(&format!("{OPTIONS} {YIELD} {JOB}")).start();
        job.await_message("ranks run");
        let mut history = Vec::new();
        while (history.len() as u64) < FAULTS_PER_JOB.min(wanted - faults) && job.is_running() {
            // Most faults wait for the recovery from the last. The others fall into it. One that comes as
            // the job ends needs none.
            let lives = job.so_far().stderr().matches("ranks run").count();
            if !history.is_empty() && random.random_ratio(2, 3) {
                job.await_until("another life", |so_far| {
                    so_far.stderr().matches("ranks run").count() > lives || so_far.count("digest") > 0
                });
            }
            dawdle(&mut random, 800);
            if let Some(moment) = *[None, Some(WRITING), Some(PRUNING)].choose(&mut random).unwrap() {
                await_moment(&site, moment);
            }
            history.extend(strike(&site, &mut random));
        }
        faults += history.len() as u64;

        let outcome = job.finish();
        assert!(
            outcome.status() == Some(0)
                && outcome.count(&digest) >= 1
                && outcome.count("digest") == outcome.count(&digest),
            "{history:?}: {outcome}"
        );
        assert_eq!(take_files(&site), files, "{history:?}: {outcome}");
        for (fault, host) in &history {
            match *fault {
                "crash" => site.testbed(&format!("boot {host}")),
                "cut" if !history.contains(&("crash", host.clone())) => site.testbed(&format!("heal {host}")),
                _ => continue,
            };
        }
        site.assert_nothing_left();
        site.rankrun("inspect snaps --verify").run().assert_ok();
        std::fs::remove_dir_all(site.path("snaps")).unwrap();
    }
}

/// The checksums of the files that the ranks share. Leaves their directory empty, for the next job.
pub fn take_files(site: &Site) -> String {
    let script = "mkdir -p files; cd files; touch log; sort -o log log; md5sum *; rm *";
    site.shell(script).run().assert_ok().stdout().into_owned()
}

/// Returns as soon as the directory shows the `moment`, or after a while: the job may have ended.
fn await_moment(site: &Site, moment: &str) {
    site.shell(&format!("shopt -s nullglob; until {moment} || ((SECONDS > 3)); do sleep 0.002; done")).run();
}

/// Harms a process of the job or its host, if there is any. Returns the fault and the host.
fn strike(site: &Site, random: &mut SmallRng) -> Option<(&'static str, String)> {
    let fault = *["crash", "cut", "blip", "rank", "rank", "daemon", "keeper"].choose(random)?;
    let is_target = |process: &&Process| match fault {
        "rank" => process.name == "churn",
        "daemon" => process.is_daemon(),
        _ => process.is_keeper() && process.host != "head",
    };
    let processes = site.processes();
    let victim = *Vec::from_iter(processes.iter().filter(is_target)).choose(random)?;
    match fault {
        "crash" | "cut" => drop(site.testbed(&format!("{fault} {}", victim.host))),
        // For less time than the host timeout, or for more.
        "blip" => {
            site.testbed(&format!("cut {}", victim.host));
            dawdle(random, 8000);
            site.testbed(&format!("heal {}", victim.host));
            // It may have been too short to notice, and the next fault waits for a recovery.
            site.processes().iter().filter(|process| process.name == "churn").take(1).for_each(kill);
        }
        _ => kill(victim),
    }
    Some((fault, victim.host.clone()))
}
