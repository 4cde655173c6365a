//! Every fault at every step of a job's life, and then seeded mixes of faults. `faults::run` makes the checks.
//!
//! `SEEDS=17..18 cargo test -p rankrun-sim --test faults seeded` repeats one seed, and a wider range searches on.

use std::collections::BTreeSet;
use std::time::Duration;

use proto::{CheckpointMode, Kind};
use rankrun_sim::faults::{Fault, Record, Scenario, StepKind, When, run};

/// When the first snapshot is asked for, and when a rank crashes.
const SAVE: Duration = Duration::from_secs(2);
const CRASH: Duration = Duration::from_secs(4);
/// The kinds of failure that saving tells apart, and those that restoring does.
const OF_SAVING: [Kind; 3] = [Kind::NotNow, Kind::Stuck, Kind::LowMemory];
const OF_RESTORING: [Kind; 2] = [Kind::Damaged, Kind::Outdated];

/// Images with hooks on shared storage, and then both modes with one host that shares it and one that does not.
fn jobs() -> [Scenario; 3] {
    let job = Scenario { spares: 1, max_restarts: 2, ..Scenario::default() };
    [
        Scenario { has_hooks: true, ..job.clone() },
        Scenario { shares_storage: false, is_at_home: true, ..job.clone() },
        Scenario { shares_storage: false, is_at_home: true, mode: CheckpointMode::App, ..job },
    ]
}

/// Runs `scenario` once for each fault at each step from the time `from`. Without a fault, it gets to `last_start`.
fn inject_at_every_step(scenario: &Scenario, last_start: (u64, &str), from: Duration, kinds: &[Kind]) {
    let plain = run(scenario);
    assert_eq!((plain.status(), plain.starts.last()), (0, Some(&(last_start.0, last_start.1.into()))));

    let failures = Vec::from_iter(kinds.iter().map(|&kind| Fault::Fails(kind)).chain(Fault::IN_REPLIES));
    let mut statuses = BTreeSet::new();
    for (index, step) in plain.steps.iter().enumerate().filter(|(_, step)| step.time >= from) {
        let in_replies = failures.iter().filter(|_| !matches!(step.kind, StepKind::Order(_)));
        let in_hooks = Fault::IN_HOOKS.iter().filter(|_| step.name == "Hook");
        for &fault in Fault::AT_ANY_TIME.iter().chain(in_replies).chain(in_hooks) {
            let record = run(&scenario.clone().with(When::Step(index), fault));
            statuses.insert(record.status());
            check_fault(fault, &record, &plain, scenario, index);
        }
        statuses.insert(run(&Scenario { timeout: Some(step.time), ..scenario.clone() }).status());
    }
    // The faults have taken effect.
    assert!(statuses.is_superset(&[0, 75, 124, 125, 130, 131, 143].into()), "{statuses:?}");
}

/// What must come of this fault in particular, in a job with a restart to spare.
fn check_fault(fault: Fault, record: &Record, plain: &Record, scenario: &Scenario, step: usize) {
    let context = || format!("{fault:?} before step {step} of {scenario:?}");
    match fault {
        Fault::StaleReply => assert_eq!((&record.steps, record.status()), (&plain.steps, 0), "{}", context()),
        Fault::HostPaused | Fault::RanksFinish | Fault::Checkpoint | Fault::Stacks | Fault::HookBusy => {
            assert_eq!(record.error, None, "{}", context());
        }
        Fault::HostLost | Fault::HostSilent | Fault::RankDies if !record.starts.is_empty() => {
            assert_eq!(record.error, None, "{}", context());
        }
        _ => {}
    }
}

#[test]
fn a_start_and_a_snapshot_survive_every_fault_at_every_step() {
    for job in jobs() {
        let job = job.with(When::Time(SAVE), Fault::Checkpoint);
        inject_at_every_step(&job, (0, "node[1-2]"), Duration::ZERO, &OF_SAVING);
    }
}

#[test]
fn a_recovery_survives_every_fault_at_every_step() {
    for job in jobs() {
        let job = job.with(When::Time(SAVE), Fault::Checkpoint).with(When::Time(CRASH), Fault::RankDies);
        inject_at_every_step(&job, (1, "node[1-2]"), CRASH, &OF_RESTORING);
    }
}

#[test]
fn a_move_survives_every_fault_at_every_step() {
    for job in jobs() {
        let job = job.with(When::Time(SAVE), Fault::Migrate);
        inject_at_every_step(&job, (1, "node1,spare1"), SAVE, &OF_RESTORING);
    }
}

#[test]
fn seeded_mixes_of_faults_and_delays_break_no_promise() {
    let seeds = std::env::var("SEEDS").unwrap_or("0..500".into());
    let (first, end) = seeds.split_once("..").expect("SEEDS is a range, such as 17..18");
    (first.parse().unwrap()..end.parse().unwrap()).for_each(|seed| _ = run(&Scenario::random(seed)));
}

#[test]
fn a_seed_gives_the_same_steps_every_time() {
    for seed in 0..10 {
        let [first, second] = [(); 2].map(|()| run(&Scenario::random(seed)));
        assert_eq!((first.steps, first.error), (second.steps, second.error), "seed {seed}");
    }
}
