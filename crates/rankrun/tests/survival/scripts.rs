//! Job scripts that are saved with their steps.
//!
//! `RANKRUN_SOAK=200` gives the script that many moves, and `RANKRUN_SEED` other moments.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use testkit::{Mpi, Signal, Site, eventually, installed};

use crate::{conclude, dawdle, setting, stop};

const PLACES: [&str; 4] = ["node1:2,node2:2", "node3,node1", "node2,node3", "node3"];

/// Two MPI programs, a pipeline, steps in the background that have to wait for slots, and time between steps.
const SCRIPT: &str = r#"set -euo pipefail
export OMPI_MCA_mpi_yield_when_idle=1
mkdir out
echo prepared >>out/log
mpirun -np 2 --map-by node ./churn 300 1 | tr a-z A-Z >out/churn
echo churned >>out/log
sleep 0.2
for n in 1 2 3 4 5 6; do
    rankrun -n 2 sh -c 'sleep 0.1; echo "$RANK of $WORLD_SIZE" >>"out/sweep.$0.$RANK"' $n </dev/null &
done
mpiexec -n 2 -ppn 1 ./windows 100 >out/windows
wait
seq 3000 | rankrun -n 1 -H node2 sort -rn | md5sum >>out/log
grep -r . out | sort
"#;

#[test]
fn a_script_that_is_moved_at_random_moments_ends_with_the_undisturbed_files() {
    let Some(site) = Site::cluster(3).map(Site::unprivileged) else { return };
    let Some(()) = site.build(Mpi::OpenMpi4, "workloads/churn.c") else { return };
    let Some(()) = site.build(Mpi::Mpich5, "workloads/windows.c") else { return };
    site.write("job.sh", SCRIPT);
    let job = format!("--script -H {} bash job.sh", PLACES[0]);
    let expected = site.rankrun(&job).run().assert_ok().stdout().into_owned();
    let (mut random, mut left) =
        (SmallRng::seed_from_u64(setting("RANKRUN_SEED", 1)), setting("RANKRUN_SOAK", 10));
    while left > 0 {
        site.shell("rm -rf out snaps").run().assert_ok();
        let (mut command, mut output) = (format!("-v --checkpoint-dir snaps {job}"), String::new());
        loop {
            let mut life = site.rankrun(&command).start();
            life.await_message("ranks run");
            if left > 0 {
                dawdle(&mut random, 700);
                if life.is_running() {
                    life.signal(Signal::TERM);
                }
            }
            let outcome = life.finish();
            output += &outcome.stdout();
            match outcome.status() {
                Some(75) => left -= 1,
                // The signal has come when the launcher was about to exit.
                Some(0 | 143) => break assert_eq!(output, expected, "{outcome}"),
                _ => panic!("{outcome}"),
            }
            command = format!("restart snaps -v -H {}", PLACES[random.random_range(0..PLACES.len())]);
        }
        site.assert_nothing_left();
    }
}

#[test]
fn after_a_crash_running_and_waiting_steps_go_on_and_finished_ones_stay_so_though_rankrun_was_replaced() {
    let Some(site) = Site::cluster(3).map(Site::unprivileged) else { return };
    site.write(
        "job.sh",
        r#"./own -n 1 echo finished | tee -a log
        exec 3<&0
        ./own sh -c '[ $RANK = 0 ] || exit 0; echo running; while read -r word; do echo $word | tee -a log; done' <&3 |
            (read -r line; echo "$line"; ./own -n 1 -H node2 sh -c 'echo "waited on $(hostname)"' </dev/null >waited & cat; wait)
        cat waited >>log"#,
    );
    site.shell("cp \"$(command -v rankrun)\" own").run().assert_ok();
    let mut job = site.rankrun("--script --checkpoint-dir snaps -H node1,node2 bash job.sh").start();
    job.await_output("running");
    eventually("a step waits", || site.rankrun("ps bash").run().stdout().contains("waiting"));
    site.rankrun("checkpoint bash").run().assert_ok();
    job.send("lost\n");
    job.await_output("lost");
    eventually("the file has it", || site.read("log").contains("lost"));
    site.testbed("crash node2");
    job.signal(Signal::KILL);
    job.finish();
    eventually("the job has gone", || site.leftovers().is_empty());
    site.shell("rm own").run().assert_ok();

    let mut job = site.rankrun("--resume --script --checkpoint-dir snaps -H node3 bash job.sh").start();
    job.send("one\n");
    job.await_output("one");
    assert_eq!(site.rankrun("ps bash").run().count("waiting"), 1);
    stop(job);
    conclude(site.rankrun("restart snaps -H node1,node3").start()).assert_status(0);
    assert_eq!(site.read("log"), "finished\none\nwaited on node2\n");
}

#[test]
fn a_step_that_starts_after_a_move_finds_rank_0_though_the_hosts_have_swapped() {
    let Some(site) = Site::cluster(2).map(Site::unprivileged) else { return };
    site.write(
        "meet.py",
        "import os, socket, time
master = os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT'])
if os.environ['RANK'] == '0':
    socket.create_server(('', master[1])).accept()
else:
    while socket.socket().connect_ex(master):
        time.sleep(0.01)
print(os.environ['GLOO_SOCKET_IFNAME'])",
    );
    let line = "--script --checkpoint-dir snaps -H node1,node2";
    let mut job = site.rankrun(line).script("echo ready; cat; rankrun python3 meet.py").start();
    job.await_output("ready");
    stop(job);
    conclude(site.rankrun("restart snaps -H node2,node1").start()).assert_stdout("eth0\neth0\n");
}

#[test]
fn without_script_a_launcher_is_saved_with_its_ranks_or_is_refused_by_name() {
    let Some(site) = Site::cluster(2).map(Site::unprivileged) else { return };
    let Some(_) = installed("/usr/bin/mpirun.openmpi").and(installed("/usr/bin/mpiexec.mpich")) else {
        return;
    };
    let mut job =
        site.rankrun("--checkpoint-dir snaps mpirun.openmpi -np 1").script("echo ready; cat").start();
    job.await_output("ready");
    stop(job);
    let mut job = site.rankrun("restart snaps -H node1").start();
    job.send("back\n");
    conclude(job).assert_status(0).assert_stdout("back\n");

    for (name, launcher) in [("mpiexec", "mpiexec.mpich -hosts node2"), ("rankrun", "rankrun -H node2")] {
        let mut job =
            site.rankrun(&format!("--checkpoint-dir {name} {launcher}")).script("echo ready; cat").start();
        job.await_output("ready");
        let refusal = site.rankrun(&format!("checkpoint ./{name}")).run();
        refusal.assert_fails(125, &["cannot save rank 0", "rankrun --script"]);
        conclude(job).assert_status(0);
    }
}
