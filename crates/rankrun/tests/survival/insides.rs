//! Looking inside ranks, before and after a restart: Python's frames, and gdb.

use testkit::{Site, installed, peer};

use crate::{Named, conclude, stop};

const PROGRAM: &str = "import sys, threading
def idle(): threading.Event().wait()
def inner():
    print('ready', flush=True)
    sys.stdin.read()
threading.Thread(target=idle, daemon=True).start()
sorted([1], key=lambda _: inner())";

#[test]
fn stacks_show_the_frames_of_each_cpython_that_pytorch_supports() {
    let oldest_and_newest = ["python3.10", "python3.14"].map(|name| peer(&format!("{name}/bin/python")));
    for python in oldest_and_newest.into_iter().chain([installed("/usr/bin/python3")]).flatten() {
        let site = Site::local().unprivileged();
        site.write("program.py", PROGRAM);
        let look = || {
            let stacks = testkit::retry(|| {
                let stacks = site.named("stacks JOB").run().stdout().into_owned();
                if stacks.contains("inner (program.py:5)") { Ok(stacks) } else { Err(stacks) }
            });
            let places =
                ["<module> (program.py:7)", "<lambda> (program.py:7)", "inner (program.py:5)", "read\n"]
                    .map(|it| stacks.find(it));
            assert!(
                places[0].is_some() && places.is_sorted() && stacks.contains("idle (program.py:2)"),
                "{stacks}"
            );
            assert!(!stacks.contains("_PyEval"), "{stacks}");
        };
        let mut job = site
            .named("--name JOB --checkpoint-dir snaps")
            .args([python.as_os_str(), "program.py".as_ref()])
            .start();
        job.await_output("ready");
        look();
        stop(job);
        let job = site.rankrun("restart snaps").start();
        look();
        conclude(job).assert_ok();
    }
}

#[test]
fn gdb_has_the_symbols_of_a_rank_below_its_wrapper_on_any_host_and_after_a_restart() {
    let (Some(site), Some(_)) = (Site::cluster(2).map(Site::unprivileged), installed("/usr/bin/gdb")) else {
        return;
    };
    site.build_plain("workloads/ballast.c", "-g");
    let look = |rank| {
        testkit::retry(|| {
            let outcome = site.shell(&format!("echo bt | rankrun debug wrapped {rank}")).run();
            if outcome.stdout().contains(" in main (argc=") { Ok(()) } else { Err(outcome.to_string()) }
        })
    };
    let mut job = site
        .rankrun("-H head,node1 --name wrapped --checkpoint-dir snaps")
        .script("./ballast 1; true")
        .start();
    job.await_lines("ready", 2);
    (0..2).for_each(look);
    site.rankrun("debug wrapped 2").run().assert_fails(2, &["no rank 2"]);
    stop(job);
    let job = site.rankrun("restart snaps -H node2").start();
    look(1);
    site.write("go", "");
    job.finish().assert_ok().assert_lines(["resumed"; 2]);
}
