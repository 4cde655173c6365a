//! The programs in `examples/`.

use testkit::{Mpi, Signal, Site, eventually, installed, peer};

#[test]
fn the_task_farm_outlives_a_dead_worker_and_a_lost_host() {
    let Some(site) = Site::cluster(3) else { return };
    site.build_example("task_farm");
    let script = "[ $RANK != 0 ] || read -r _; exec ./task_farm 300";
    let mut job = site.rankrun("-n 4 -H node[1-3] --keep-going --host-timeout 5").script(script).start();
    let worker = |rank: &str| {
        site.processes().into_iter().find(|it| it.variable("RANKRUN_RANK").as_deref() == Some(rank))
    };
    // A worker that is stopped holds a task, so the farm cannot end before it is lost.
    for rank in ["2", "3"] {
        eventually("the worker runs", || worker(rank).inspect(|it| it.signal(Signal::STOP)).is_some());
    }
    job.send("\n");
    job.await_output("100 tasks done");
    worker("2").unwrap().signal(Signal::KILL);
    site.testbed("crash node3");
    let outcome = job.finish();
    outcome.assert_status(125).assert_prints("216816 primes below 3000000\n");
    assert!(outcome.stderr().contains("\nrank 2 on node2 was killed by SIGKILL"), "{outcome}");
    site.assert_nothing_left();
    site.shell("./task_farm 10").run().assert_ok().assert_stdout("9592 primes below 100000\n");
}

#[test]
fn a_connection_to_redis_is_named_without_hooks_and_outlives_a_crash_with_them() {
    let Some((site, redis)) = Site::cluster(3).zip(installed("/usr/bin/redis-server")) else { return };
    site.build_example("redis_primes");
    let mut server = site.shell(&format!("exec {} --protected-mode no --save ''", redis.display())).start();
    server.await_output("Ready to accept connections");
    let options = "-H node[1-2] --checkpoint-dir snaps --max-restarts 1 --spare node3 --host-timeout 8";

    let mut job = site.rankrun(&format!("{options} ./redis_primes redis://head 1000000 --no-hooks")).start();
    job.await_output("step 10\n");
    site.rankrun("checkpoint snaps").run().assert_ok();
    job.signal(Signal::INT);
    let outcome = job.finish();
    assert!(outcome.assert_status(130).stderr().contains(":6379 leaves the job"), "{outcome}");
    site.shell("rm -r snaps").run().assert_ok();

    let mut job = site.rankrun(&format!("{options} ./redis_primes redis://head 100")).start();
    job.await_output("step 10\n");
    site.rankrun("checkpoint snaps").run().assert_ok();
    site.testbed("crash node2");
    job.finish()
        .assert_status(0)
        .assert_says("snapshot 1 on node[1,3]")
        .assert_prints("148933 primes below 2000000\n");
}

/// Saves a job on two hosts after it has printed `progress`, crashes one of them, and gives the last line.
fn last_line_after_a_crash(site: &Site, mode: &str, command: &str, progress: &str) -> String {
    let options = "-H node[1-2] --checkpoint-dir snaps --max-restarts 1 --host-timeout 8";
    let mut job = site.rankrun(&format!("{options} --checkpoint-mode {mode} {command}")).start();
    job.await_output(progress);
    site.rankrun("checkpoint snaps").run().assert_ok();
    site.testbed("crash node2");
    let outcome = job.finish();
    outcome.assert_status(0).assert_says("snapshot 1 on node1");
    assert_eq!(outcome.stderr().contains("on from step"), mode == "app", "{outcome}");
    outcome.stdout().lines().last().unwrap().to_owned()
}

fn heat_ends_as_if_nothing_had_happened(mode: &str) {
    let Some(site) = Site::cluster(2).map(Site::unprivileged) else { return };
    let Some(flags) = site.c_library_flags(&[]) else { return };
    let Some(()) = site.build_with(Mpi::OpenMpi5, "../examples/heat.c", &format!("-O0 {flags}")) else {
        return;
    };
    let command = "-x OMPI_MCA_mpi_yield_when_idle=1 -n 2 ./heat 10000";
    let last = last_line_after_a_crash(&site, mode, command, "step 1000\n");
    site.rankrun(command).run().assert_ok().assert_prints(&format!("step 10000\n{last}\n"));
}

#[test]
fn the_heat_solver_saves_itself_and_outlives_a_crash() {
    heat_ends_as_if_nothing_had_happened("app");
}

#[test]
fn the_heat_solver_is_saved_from_outside_with_mpi_in_its_hooks() {
    heat_ends_as_if_nothing_had_happened("image");
}

#[test]
fn the_training_loop_saves_itself_and_outlives_a_crash() {
    let Some((site, python)) = Site::cluster(2).zip(peer("torch/bin/python")) else { return };
    let Some([(name, package)]) = site.python_package() else { return };
    site.copy("../examples/train.py");
    let command = format!("-n 2 -x {name}={} {} train.py 2000", package.display(), python.display());
    let last = last_line_after_a_crash(&site, "app", &command, "step 100\n");
    site.rankrun(&command).run().assert_ok().assert_prints(&format!("step 2000\n{last}\n"));
}
