//! `--hang-timeout`: hangs are found and blamed on the right rank, and healthy jobs are left alone.

use testkit::{Mpi, Signal, Site, installed, peer};

/// How, the rank that causes it, and what the first line then says.
const HANGS: [(&str, &str); 5] = [
    ("skip 2", "rank 2 on HOST is in MPI_Barrier, called by main"),
    ("leave 1", "rank 1 on HOST is in "),
    ("receive 1", "ranks 1-2 on HOST are in MPI_Recv, called by exchange"),
    ("lock 1", "rank 1 on HOST is in pthread_mutex_lock, called by take_twice"),
    ("stop 2", "rank 2 on HOST is stopped by a signal in "),
];

#[track_caller]
fn assert_blames(site: &Site, command: &str, blame: &str) {
    let outcome = site.rankrun(&format!("-n 3 --grace 0 {command}")).run();
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let said = outcome.assert_fails(124, &["the job has made no progress", "meanwhile rank"]).stderr();
    let first = said.lines().find(|line| line.contains("no progress")).unwrap();
    assert!(first.contains(&blame.replace("HOST", &host)) && !first.contains("; "), "{outcome}");
}

fn finds_hangs(mpi: Mpi) {
    let site = Site::local().unprivileged();
    let Some(()) = site.build(mpi, "programs/hang.c") else { return };
    HANGS
        .iter()
        .for_each(|(how, blame)| assert_blames(&site, &format!("--hang-timeout 2 ./hang {how}"), blame));
    for how in ["serial", "compute", "barriers", "threads"] {
        site.rankrun(&format!("-n 2 --hang-timeout 1 ./hang {how} 1"))
            .run()
            .assert_ok()
            .assert_prints("done");
    }
    site.assert_nothing_left();
}

#[test]
fn hangs_under_open_mpi_are_blamed_on_their_rank() {
    finds_hangs(Mpi::OpenMpi5);
}

#[test]
fn hangs_under_mpich_are_blamed_on_their_rank() {
    finds_hangs(Mpi::Mpich5);
}

#[test]
fn slow_steps_that_use_no_cpu_are_no_hang() {
    let site = Site::local();
    let Some(()) = site.build(Mpi::OpenMpi5, "programs/hang.c") else { return };
    site.rankrun("-n 2 --hang-timeout 6 ./hang steps 1").run().assert_ok().assert_prints("done");
}

#[test]
fn hangs_under_gloo_are_blamed_on_their_rank() {
    let Some(python) = peer("torch/bin/python") else { return };
    let site = Site::local().unprivileged();
    site.copy("programs/hang.py");
    for (how, blame) in [
        ("skip 2", "rank 2 on HOST is in barrier (distributed_c10d.py:"),
        ("receive 1", "ranks 1-2 on HOST are in recv (distributed_c10d.py:"),
        ("lock 1", "take_twice (hang.py:"),
        ("stop 2", "rank 2 on HOST is stopped by a signal in "),
        ("loader 1", "rank 1 on HOST is in a DataLoader whose worker is in "),
    ] {
        assert_blames(&site, &format!("--hang-timeout 3 {} hang.py {how}", python.display()), blame);
    }
}

#[test]
fn a_hang_across_hosts_names_the_host_and_is_an_event() {
    let Some(site) = Site::cluster(3) else { return };
    let Some(()) = site.build(Mpi::OpenMpi4, "programs/hang.c") else { return };
    let outcome = site.rankrun("-H node[1-3] --hang-timeout 2 --events events ./hang lock 1").run();
    outcome.assert_fails(
        124,
        &["rank 1 on node2 is in", "meanwhile ranks 0,2 on node[1,3] are in MPI_Allreduce"],
    );
    let events = crate::events::read(&site);
    assert_eq!(crate::events::names(&events), ["started", "hung", "ended"]);
    assert_eq!((&events[1]["ranks"], &events[2]["status"]), (&serde_json::json!([1]), &124.into()));
}

#[test]
fn a_hung_job_goes_back_to_before_the_snapshots_that_hold_the_hang() {
    let site = Site::local();
    let Some(()) = site.build(Mpi::OpenMpi5, "programs/hang.c") else { return };
    // The job is silent, so the watchdog has to look twice between two snapshots to know that the first is good.
    let options =
        "-n 2 --hang-timeout 3 --events events --checkpoint-dir snaps --checkpoint-every 2s --keep 1";
    for restarts in [1, 0] {
        site.shell("rm -rf snaps events end").run().assert_ok();
        let job = site
            .rankrun(&format!("{options} --no-rollback . --max-restarts {restarts} ./hang later 1"))
            .start();
        let count =
            |name| crate::events::names(&crate::events::read(&site)).iter().filter(|it| **it == name).count();
        testkit::eventually("there are snapshots", || count("snapshot") >= 5);
        site.write("stall", "");
        testkit::eventually("it hangs", || count("hung") == 1);
        site.write("end", "");
        let outcome = job.finish();
        if restarts == 1 {
            outcome
                .assert_status(0)
                .assert_says("take_twice; going back to snapshot")
                .assert_stdout("started\ndone\n");
            assert_eq!(count("hung"), 1);
        } else {
            outcome.assert_status(124);
            site.rankrun("restart snaps").run().assert_ok().assert_stdout("done\n");
        }
    }
}

/// Each of these jobs stands still while this one does, and for longer than its own timeout.
fn outlast(site: &Site) {
    site.rankrun("--hang-timeout 3 sleep 999").run().assert_fails(124, &["no progress for 3s", "nanosleep"]);
}

#[test]
fn a_job_that_is_stopped_or_waits_for_its_user_is_not_hung() {
    let site = Site::local();
    let start = |script: &str| {
        let mut job =
            site.rankrun("-n 2 --hang-timeout 1 --stdin all").script(&format!("echo up; {script}")).start();
        job.await_lines("up", 2);
        job
    };
    let (mut reader, stopped, idler) =
        (start("read -r _"), start("kill -STOP $$; echo on"), start("until [ -e end ]; do sleep 0.3; done"));
    let unread = site.shell("set -o pipefail; rankrun --hang-timeout 1 seq 3000000 | (until [ -e end ]; do sleep 0.1; done; wc -l)").start();
    outlast(&site);
    site.write("end", "");
    site.processes().iter().filter(|process| process.is_stopped()).for_each(|it| it.signal(Signal::CONT));
    reader.send("\n");
    [reader, stopped, idler, unread].into_iter().for_each(|job| _ = job.finish().assert_ok());
}

#[test]
fn a_program_reports_its_progress_through_safe_points() {
    let site = Site::local();
    let (Some(python), Some(package)) = (installed("/usr/bin/python3"), site.python_package()) else {
        return;
    };
    // Only a thread wakes, so nothing else shows that it lives.
    let program = "import os, rankrun, sys, threading, time\njob = rankrun.Job.current()\n\
        def work():\n  while not os.path.exists('end'): time.sleep(0.3); sys.argv[1] == 'yes' and job.safe_point()\n\
        thread = threading.Thread(target=work); thread.start(); thread.join()";
    let start = |reports| {
        site.rankrun("--hang-timeout 2")
            .args([python.to_str().unwrap(), "-c", program, reports])
            .envs(package.clone())
            .start()
    };
    let reporting = start("yes");
    start("no").finish().assert_status(124);
    outlast(&site);
    site.write("end", "");
    reporting.finish().assert_ok();
}

#[test]
fn real_applications_raise_no_alarm() {
    let site = Site::local().unprivileged();
    let (Some(input), Some(python)) =
        (installed("/usr/share/doc/hpcc/examples/_hpccinf.txt"), peer("torch/bin/python"))
    else {
        return;
    };
    site.write("hpccinf.txt", std::fs::read(input).unwrap());
    site.rankrun("-n 4 --hang-timeout 1 hpcc").run().assert_ok();
    site.copy("workloads/ddp.py");
    let training =
        format!("-x TORCHINDUCTOR_CACHE_DIR=cache {} ddp.py --steps 300 --sleep 0.01", python.display());
    site.rankrun(&format!("-n 2 --hang-timeout 1 {training}")).run().assert_ok();
}
