//! Jobs that change while they run: spawning, names, sessions, and ranks that die while the others go on.

use testkit::{Mpi, Site, peer};

const SPAWNERS: [Mpi; 3] = [Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mpich5];

#[test]
fn several_programs_are_spawned_across_hosts_and_joined_to_their_parents() {
    let Some(site) = Site::cluster(3) else { return };
    for mpi in SPAWNERS {
        let Some(()) = site.build(mpi, "programs/spawn.c") else { return };
        let parents = (0..3).map(|rank| format!("parent {rank}/3 program 0 total 25 on node{}", rank + 1));
        let seconds = (1..4).map(|rank| format!("se cond {rank}/4 program 1 total 25 on node3"));
        let outcome = site
            .rankrun("-n 3 -H node1,node2:2,node3 --map-by node ./spawn children node3")
            .env("UCX_LOG_LEVEL", "error")
            .run();
        outcome
            .assert_ok()
            .assert_lines(parents.chain(seconds).chain(["first 0/4 program 0 total 25 on node2".into()]));
        site.assert_nothing_left();
    }
}

#[test]
fn a_program_that_cannot_be_spawned_is_an_error_to_the_caller_and_a_message_to_the_user() {
    let site = Site::local();
    for mpi in SPAWNERS {
        let Some(()) = site.build(mpi, "programs/spawn.c") else { return };
        let outcome = site.rankrun("./spawn missing").run();
        assert!(
            outcome.assert_prints("refused").messages()[0].contains("cannot start ./nothing"),
            "{outcome}"
        );
    }
}

#[test]
fn ranks_find_each_other_by_a_published_name() {
    let Some(site) = Site::cluster(2) else { return };
    for mpi in SPAWNERS {
        let Some(()) = site.build(mpi, "programs/spawn.c") else { return };
        // With all its transports, UCX's address does not fit MPICH's port names, under Hydra either.
        site.rankrun("-H node[1-2] -x UCX_TLS=tcp,self -x UCX_LOG_LEVEL=error ./spawn names")
            .run()
            .assert_ok()
            .assert_stdout("42, then gone\n");
    }
}

#[test]
fn sessions_make_communicators_from_process_sets() {
    let (Some(site), Some(pmix6)) = (Site::cluster(2), peer("pmix6/lib/libpmix.so")) else { return };
    for (mpi, preload) in [(Mpi::OpenMpi5, "".as_ref()), (Mpi::OpenMpi5, &*pmix6), (Mpi::Mpich5, "".as_ref())]
    {
        let Some(()) = site.build(mpi, "programs/spawn.c") else { return };
        let line = format!("-n 3 -H node[1-2] -x LD_PRELOAD={} ./spawn session", preload.display());
        site.rankrun(&line).run().assert_ok().assert_lines(["total 9"; 3]);
    }
}

#[test]
fn with_keep_going_a_survivor_hears_of_a_dead_rank_and_the_status_is_that_ranks() {
    let Some(site) = Site::cluster(2) else { return };
    let Some(()) = site.build(Mpi::OpenMpi5, "programs/spawn.c") else { return };
    let outcome = site.rankrun("-n 3 -H node[1-2] --keep-going ./spawn survive").run();
    assert!(
        outcome.assert_status(137).assert_stdout("rank 1 is dead\n").messages()[0]
            .contains("the others go on")
    );

    let mut job = site.rankrun("-H node[1-2] --keep-going").script("[ $RANK = 0 ] || exit 3; cat").start();
    job.await_message("the others go on");
    job.send("alive\n");
    job.close_stdin();
    job.finish().assert_status(3).assert_stdout("alive\n");
}

const POOL: &str = r#"
import sys
from mpi4py.futures import MPIPoolExecutor
if __name__ == "__main__":
    with MPIPoolExecutor() as pool:
        print(pool.num_workers, list(pool.map(abs, range(-3, 0))), flush=True)
        sys.stdin.read()
"#;

#[test]
fn mpi4pys_futures_work_and_a_job_that_has_spawned_is_not_saved() {
    let site = Site::local();
    site.write("pool.py", POOL);
    for python in ["openmpi5/bin/python", "mpich5/bin/python"].into_iter().filter_map(peer) {
        for line in ["-n 1 -usize 3 PYTHON pool.py", "-n 3 PYTHON -m mpi4py.futures pool.py"] {
            let line = line.replace("PYTHON", python.to_str().unwrap());
            let mut job = site.rankrun(&format!("mpiexec --checkpoint-dir snaps {line}")).start();
            job.await_output("\n");
            if line.contains("usize") {
                site.rankrun("checkpoint snaps").run().assert_fails(125, &["spawned"]);
            }
            job.close_stdin();
            job.finish().assert_ok().assert_stdout("2 [3, 2, 1]\n");
        }
    }
}
