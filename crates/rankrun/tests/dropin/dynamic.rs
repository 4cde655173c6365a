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

/// What `spawn many` prints for a world on these nodes, with a parent on node1.
fn world(word: &str, nodes: &str, universe: u32) -> Vec<String> {
    let size = nodes.len() + 1;
    let child = |(rank, node)| format!("{word} {rank} on node{node}, with {size} of {universe}");
    nodes.chars().enumerate().map(child).chain([format!("parent 0 on node1, with {size} of 6")]).collect()
}

fn cluster_with_hostfiles(option: &str) -> Option<Site> {
    let site = Site::cluster_with(4, option)?;
    site.write("hosts", "node1 slots=2\nnode2 slots=2\nnode3 slots=2\n");
    site.write("third", "node3 slots=2\n");
    site.write("new", "node4 slots=2\n");
    Some(site)
}

#[test]
fn spawned_ranks_fill_the_hosts_that_had_no_rank_or_those_that_a_key_names() {
    let Some(site) = cluster_with_hostfiles("") else { return };
    for mpi in SPAWNERS {
        let Some(()) = site.build(mpi, "programs/spawn.c") else { return };
        let adding = if mpi == Mpi::Mpich5 { "1 hostfile new" } else { "1 add-hostfile new" };
        for (head, arguments, nodes, universe) in [
            ("node1", "5", "12233", 6),
            ("node3", "2 host node3", "33", 6),
            ("head", "1 hostfile third", "3", 6),
            ("node1", adding, "4", 8),
        ] {
            let launch = site.rankrun(&format!("-n 1 --hostfile hosts ./spawn many {arguments}")).on(head);
            launch
                .env("UCX_LOG_LEVEL", "error")
                .run()
                .assert_ok()
                .assert_lines(world("child", nodes, universe));
        }
        site.assert_nothing_left();
    }
}

#[test]
fn hosts_are_added_again_and_again_through_ssh_slurm_and_a_scripts_agents() {
    let Some(site) = cluster_with_hostfiles("--slurm") else { return };
    let Some(()) = site.build(Mpi::OpenMpi5, "programs/spawn.c") else { return };
    for command in [
        "rankrun -n 1 --fanout 1 --hostfile hosts",
        "salloc -Q -w node[1-3] --ntasks-per-node 2 rankrun mpiexec -n 1",
        r#"rankrun --script --hostfile hosts sh -c 'mpirun -n 1 "$@"' sh"#,
    ] {
        let outcome = site.shell(&format!("AGAIN=1 {command} ./spawn many 2")).on("node1").run();
        outcome.assert_ok().assert_lines([world("child", "12", 6), world("later", "23", 6)].concat());
    }
}

#[test]
fn a_host_that_is_down_fails_only_the_job_that_spawns_there() {
    let Some(site) = cluster_with_hostfiles("") else { return };
    let Some(()) = site.build(Mpi::OpenMpi5, "programs/spawn.c") else { return };
    site.testbed("crash node3");
    let spawn = |words: &str| {
        site.rankrun(&format!("-n 1 --hostfile hosts --start-timeout 3s ./spawn many {words}")).run()
    };
    spawn("2").assert_ok().assert_lines(world("child", "12", 6));
    spawn("5").assert_fails(125, &["node3"]);
    let outcome = spawn("1 host node4");
    assert!(outcome.messages()[0].contains("node4 is not one of the job's hosts"), "{outcome}");
    site.assert_nothing_left();
}

#[test]
fn with_no_list_of_hosts_the_universe_has_a_slot_for_each_core() {
    let site = Site::local();
    let cores =
        site.rankrun("mpiexec --dry-run --json -x A= true").run().json()["ranks"].as_array().unwrap().len();
    for launcher in ["-n 1", "mpiexec -c 1", "mpiexec -genvall"] {
        site.rankrun(launcher).script("echo $OMPI_UNIVERSE_SIZE").run().assert_stdout(&format!("{cores}\n"));
    }
}

#[test]
fn mpi4pys_futures_fill_the_cluster() {
    let Some(site) = cluster_with_hostfiles("") else { return };
    site.write("pool.py", POOL_OF_HOSTS);
    for python in ["openmpi5/bin/python", "mpich5/bin/python"].into_iter().filter_map(peer) {
        let launch = site.rankrun(&format!("mpiexec -np 1 -hostfile hosts {} pool.py", python.display()));
        launch
            .env("UCX_LOG_LEVEL", "error")
            .run()
            .assert_ok()
            .assert_lines(["node1", "node2", "node2", "node3", "node3"]);
    }
}

const POOL_OF_HOSTS: &str = r#"
import os
from mpi4py.futures import MPIPoolExecutor
def greet():
    os.write(1, f"{os.uname().nodename}\n".encode())
if __name__ == "__main__":
    MPIPoolExecutor(initializer=greet).bootup().shutdown()
"#;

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
