//! A rank fails: the status is its own, and one message says so.

use testkit::{Mpi, Site};

use crate::AWAIT_GO;

const LIBRARIES: [Mpi; 4] = [Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mpich5, Mpi::Intel];

/// A rank in which rank 2 runs `script`, and the others idle.
fn rank_2(script: &str) -> String {
    format!("[ $RANKRUN_RANK = 2 ] || exec sleep 999; {script}")
}

/// Runs `quit` with each library, over shared memory and TCP at once.
fn quit(how: &str, status: i32, parts: &[&str]) {
    quit_with("", how, status, parts);
}

fn quit_with(options: &str, how: &str, status: i32, parts: &[&str]) {
    let Some(site) = Site::cluster(2) else { return };
    for mpi in LIBRARIES {
        let Some(()) = site.build(mpi, "programs/quit.c") else { continue };
        eprintln!("with {mpi:?}");
        site.rankrun(&format!("-H node1,node2:2 {options} ./quit {how}")).run().assert_fails(status, parts);
        site.assert_nothing_left();
    }
}

#[test]
fn a_rank_that_fails_ends_the_job_with_its_status_and_last_words() {
    let Some(site) = Site::cluster(4) else { return };
    let outcome = site.rankrun("-H node[1-4]").script(&rank_2("echo no mesh >&2; exit 3")).run();
    outcome.assert_fails(3, &["rank 2", "node3", "status 3", "no mesh"]).assert_stdout("");
    site.assert_nothing_left();
}

#[test]
fn a_rank_that_dies_of_a_signal_gives_128_plus_its_number() {
    let Some(site) = Site::cluster(2) else { return };
    for (signal, status) in [("KILL", 137), ("SEGV", 139), ("TERM", 143)] {
        let outcome = site.rankrun("-n 4 -H node[1-2]").script(&rank_2(&format!("kill -{signal} $$"))).run();
        outcome.assert_fails(status, &["rank 2", "node2", &format!("SIG{signal}")]);
    }
    site.assert_nothing_left();
}

#[test]
fn a_status_that_rankrun_also_uses_is_passed_on() {
    let site = Site::local();
    for status in [1, 2, 75, 124, 125, 127, 255] {
        let outcome = site.rankrun("-n 3").script(&rank_2(&format!("exit {status}"))).run();
        outcome.assert_fails(status, &["rank 2"]);
    }
}

#[test]
fn ranks_that_all_fail_alike_get_one_message() {
    let site = Site::local();
    site.rankrun("-n 16").script("echo bad input >&2; exit 4").run().assert_fails(4, &["bad input"]);
}

#[test]
fn ranks_that_finish_early_do_not_end_the_others() {
    let site = Site::local();
    let script = format!("[ $RANKRUN_RANK != 2 ] || {AWAIT_GO}; echo done");
    let mut job = site.rankrun("-n 3").script(&script).start();
    job.await_lines("done", 2);
    site.write("go", "");
    job.finish().assert_ok().assert_lines(["done"; 3]);
}

#[test]
fn the_status_is_never_that_of_a_rank_that_was_told_to_end() {
    let site = Site::local();
    let script = format!(
        "sleep 999 & trap 'exit 9' TERM; echo up; if [ $RANKRUN_RANK = 2 ]; then {AWAIT_GO}; exit 1; fi; wait"
    );
    let mut job = site.rankrun("-n 4").script(&script).start();
    job.await_lines("up", 4);
    site.write("go", "");
    job.finish().assert_fails(1, &["rank 2"]);
}

#[test]
fn ranks_that_die_silently_of_a_broken_connection_are_not_blamed() {
    let site = Site::local();
    // The others see the pipe close while rank 2 is still on its way out.
    let script = "if [ $RANKRUN_RANK = 2 ]; then exec 3>0 4>1 5>3; exit 3; fi; read _ <$RANKRUN_RANK; exit 1";
    site.shell("mkfifo 0 1 3").run().assert_ok();
    for _ in 0..10 {
        site.rankrun("-n 4").script(script).run().assert_fails(3, &["rank 2"]);
    }
}

#[test]
fn an_mpi_rank_that_exits_3_gives_status_3_whatever_the_others_die_of() {
    quit("exit 2 3", 3, &["rank 2", "node2", "the mesh is tangled"]);
}

#[test]
fn an_mpi_rank_that_is_killed_is_named_whatever_the_others_die_of() {
    quit("raise 0 9", 137, &["rank 0", "node1", "SIGKILL"]);
}

#[test]
fn mpi_abort_ends_the_job_with_its_code() {
    quit("abort 1 42", 42, &["rank 1", "node2"]);
}

#[test]
fn a_rank_that_exits_0_before_mpi_init_ends_the_job() {
    quit("early 2 0", 1, &["rank 2", "MPI_Init"]);
}

#[test]
fn a_rank_that_exits_0_without_mpi_finalize_ends_the_job() {
    quit_with("--grace 1", "exit 2 0", 1, &["rank 2", "MPI_Finalize"]);
}

#[test]
fn mpich_4_ends_in_each_of_these_ways_on_one_host() {
    let site = Site::local();
    let Some(()) = site.build(Mpi::Mpich4, "programs/quit.c") else { return };
    for (how, status) in [("exit 1 3", 3), ("abort 1 42", 42), ("early 1 0", 1), ("exit 1 0", 1)] {
        site.rankrun(&format!("-n 2 ./quit {how}")).run().assert_fails(status, &["rank 1"]);
    }
    site.assert_nothing_left();
}

#[test]
fn a_wrapper_that_hides_its_programs_death_does_not_hang_the_job() {
    let site = Site::local();
    for mpi in [Mpi::OpenMpi5, Mpi::Mpich5] {
        let Some(()) = site.build(mpi, "programs/quit.c") else { continue };
        site.rankrun("-n 2").script("./quit raise 1 9; true").run().assert_fails(1, &["rank 1"]);
    }
    site.assert_nothing_left();
}

#[test]
fn all_that_a_rank_printed_arrives_before_the_error() {
    let Some(site) = Site::cluster(2) else { return };
    let script = rank_2("seq 100000; printf unfinished; kill -KILL $$");
    let outcome = site.shell(&format!("rankrun -n 3 -H node[1-2] sh -c '{script}' 2>&1")).run();
    let printed: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
    let expected = printed + "unfinished\nrankrun: rank 2";
    assert!(outcome.assert_status(137).stdout().starts_with(&expected), "{outcome}");
}

#[test]
fn a_sigkill_that_the_kernel_counts_as_its_own_is_put_down_to_memory() {
    let Some(site) = Site::cluster(1) else { return };
    // The counter is a stand-in: a real shortage would endanger whatever else runs on this machine.
    site.prepare("node1", "echo oom_kill 5 >/run/vmstat; mount --bind /run/vmstat /proc/vmstat");
    let killed = |first: &str| site.rankrun("-H node1").script(&format!("{first}; kill -KILL $$")).run();
    killed("echo oom_kill 6 >/run/vmstat").assert_fails(137, &["rank 0", "out of memory"]);
    assert!(!killed("true").assert_fails(137, &["SIGKILL"]).stderr().contains("memory"));
}

#[test]
fn a_wrapper_that_outlives_its_program_does_not_hang_the_job() {
    let site = Site::local();
    let Some(()) = site.build(Mpi::OpenMpi4, "programs/quit.c") else { return };
    let outcome = site.rankrun("-n 2").script("./quit raise 1 9; sleep 999").run();
    assert!(outcome.assert_says("rank 1").status() != Some(0), "{outcome}");
}
