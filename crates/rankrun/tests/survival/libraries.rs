//! Real programs on one host end as if they had never been stopped.

use rand::SeedableRng;
use rand::rngs::SmallRng;
use testkit::{Mpi, Signal, Site, installed, peer};

use crate::{conclude, dawdle, stop, uninterrupted};

/// Stops `command` once it has printed `cue`, and restarts it with nothing of it left in between.
fn stop_and_restart(site: &Site, command: &str, cue: &str) {
    let mut job = site.rankrun(&format!("--checkpoint-dir snaps {command}")).start();
    job.await_output(cue);
    let first = stop(job);
    site.assert_nothing_left();
    let second = site.rankrun("restart snaps").run();
    assert_eq!(first.stdout() + second.assert_ok().stdout(), uninterrupted(site, command));
    site.assert_nothing_left();
}

fn churn(mpi: Mpi) {
    for site in [Site::local(), Site::local().unprivileged()] {
        let Some(()) = site.build(mpi, "workloads/churn.c") else { return };
        stop_and_restart(&site, "-n 3 ./churn 1000 4", "step 100\n");
    }
}

#[test]
fn open_mpi_4_resumes() {
    churn(Mpi::OpenMpi4);
}

#[test]
fn open_mpi_5_resumes() {
    churn(Mpi::OpenMpi5);
}

#[test]
fn mpich_4_resumes() {
    churn(Mpi::Mpich4);
}

/// Holds rank 1 before it looks at the file `$LOOK`, until there is a file `go`. The first `$FREE` looks pass.
const LATECOMER: &str = r#"
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

int stat(const char *path, struct stat *found) {
    if (strcmp(path, getenv("LOOK"))) return fstatat(AT_FDCWD, path, found, 0);
    static int looks;
    if (!strcmp(getenv("RANK"), "1") && looks++ >= atoi(getenv("FREE"))) {
        write(1, "held\n", 5);
        while (access("go", F_OK)) usleep(1000);
    }
    int result = fstatat(AT_FDCWD, path, found, 0);
    write(1, "looked\n", 7);
    return result;
}

/* What a program calls that was built for an older C library. */
int __xstat(int version, const char *path, struct stat *found) { return stat(path, found); }"#;

/// All that a job prints which is stopped while [`LATECOMER`] holds one rank, and the other has looked.
/// The ranks run the command `first` before that.
fn stop_between_looks(mpi: Mpi, variables: &str, first: &str, is_put_off: bool) -> Option<String> {
    let site = Site::local().unprivileged();
    site.build(mpi, "workloads/churn.c")?;
    site.write("late.c", LATECOMER);
    site.shell("cc -w -shared -fPIC -o late.so late.c").run().assert_ok();
    let script = format!("{first}\nLD_PRELOAD=./late.so exec ./churn 500");
    let mut job =
        site.rankrun(&format!("-v -n 2 --checkpoint-dir snaps {variables}")).script(&script).start();
    job.await_output("held");
    job.await_output("looked");
    job.signal(Signal::TERM);
    if is_put_off {
        job.await_message("in the middle of MPI_Init");
        site.write("go", "");
    }
    let first = job.finish();
    site.write("go", "");
    let second = site.rankrun("restart snaps").run();
    let outcomes = [first.assert_status(75), second.assert_status(0)];
    Some(outcomes.iter().flat_map(|outcome| [outcome.stdout(), outcome.stderr()]).collect())
}

/// UCX compares the ids of its namespaces with its neighbours', and MPICH 4 over TCP may hang as it ends.
#[test]
fn mpich_4_stays_off_tcp_when_it_is_stopped_between_two_ranks_looks_at_a_namespace() {
    for (namespace, is_put_off) in [("pid", false), ("ipc", true)] {
        let variables = format!("-x LOOK=/proc/self/ns/{namespace} -x FREE=0 -x UCX_LOG_LEVEL=info");
        let Some(output) = stop_between_looks(Mpi::Mpich4, &variables, "", is_put_off) else { return };
        assert!(output.contains("tag(sysv/") && !output.contains("tcp/"), "{namespace}: {output}");
    }
}

/// A rank looks once to publish the id, and again to compare it. Without CMA, version 4 may deadlock.
#[test]
fn open_mpi_keeps_cma_when_it_is_stopped_between_two_looks_at_its_user_namespace() {
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5] {
        for (free, first) in [(0, ""), (1, ""), (1, "./churn 1")] {
            let variables =
                format!("-x LOOK=/proc/self/ns/user -x FREE={free} -x OMPI_MCA_smsc_base_verbose=1");
            let Some(output) = stop_between_looks(mpi, &variables, first, free == 1) else { return };
            assert!(!output.contains("namespaces"), "{mpi:?}, {free}, {first}: {output}");
        }
    }
}

#[test]
fn mpich_5_resumes() {
    churn(Mpi::Mpich5);
}

#[test]
fn a_rank_may_be_a_script_around_the_program() {
    let site = Site::local().unprivileged();
    let Some(()) = site.build(Mpi::OpenMpi4, "workloads/churn.c") else { return };
    site.write_script("wrapper", r#"./churn 1000 | cat; [ $RANK != 0 ] || echo "status $?""#);
    stop_and_restart(&site, "-n 2 ./wrapper", "step 100\n");
}

#[test]
fn pytorch_reaches_the_uninterrupted_parameters() {
    let Some(python) = peer("torch/bin/python") else { return };
    let site = Site::local().unprivileged();
    site.copy("workloads/ddp.py");
    let command = format!(
        "-n 2 -x TORCHINDUCTOR_CACHE_DIR=cache {} ddp.py --steps 400 --sleep 0.005",
        python.display()
    );
    stop_and_restart(&site, &command, "step 100\n");
}

#[test]
fn a_plain_python_program_keeps_its_threads_and_its_state() {
    let Some(python) = installed("/usr/bin/python3") else { return };
    let site = Site::local().unprivileged();
    let program = "import random, threading\nrandom.seed(1)\nthread = threading.Thread(target=lambda: print(input(), random.random()))\n\
                   thread.start()\nprint('ready', flush=True)\nthread.join()";
    let mut job = site
        .rankrun("--checkpoint-dir snaps")
        .args([python.as_os_str(), "-c".as_ref(), program.as_ref()])
        .start();
    job.await_output("ready");
    stop(job);
    let mut job = site.rankrun("restart snaps").start();
    job.send("back\n");
    conclude(job).assert_ok().assert_stdout("back 0.13436424411240122\n");
}

#[test]
fn hpcc_succeeds_after_ten_stops_at_random_moments() {
    let (site, mut random) = (Site::local().unprivileged(), SmallRng::seed_from_u64(1));
    let Some(input) = installed("/usr/share/doc/hpcc/examples/_hpccinf.txt") else { return };
    site.write("hpccinf.txt", std::fs::read(input).unwrap());
    let resume = || site.rankrun("-v -n 4 --checkpoint-dir snaps --resume hpcc");
    for _ in 0..10 {
        let mut job = resume().start();
        job.await_message("ranks run");
        dawdle(&mut random, 150);
        stop(job);
    }
    resume().run().assert_status(0);
    assert_eq!(site.read("hpccoutf.txt").matches("\nSuccess=1\n").count(), 1);
}
