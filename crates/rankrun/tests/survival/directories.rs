//! Naming a checkpoint directory: one that cannot be had, and one that stands for its job.

use testkit::Site;

use crate::{COUNTER, Named, conclude, count, counter};

#[test]
fn a_url_is_refused_before_anything_is_created() {
    let site = Site::local();
    for url in ["nosuch://x", "gs://bucket/prefix", "file:///tmp/x"] {
        for line in [
            "--checkpoint-dir URL touch ran",
            "mpiexec --checkpoint-dir URL touch ran",
            "torchrun --checkpoint-dir URL --no-python touch ran",
            "restart URL",
            "inspect URL",
            "checkpoint URL",
        ] {
            site.rankrun(&line.replace("URL", url))
                .run()
                .assert_fails(2, &[url.split_once("//").unwrap().0, "path of a directory"]);
        }
    }
    assert_eq!(site.directory().read_dir().unwrap().count(), 0);
}

#[test]
fn the_help_for_a_directory_that_all_users_share_names_a_subdirectory_that_works() {
    let Some(site) = Site::cluster(1) else { return };
    for user in [0, testkit::ORDINARY_USER] {
        let run =
            |directory: &str| site.rankrun(&format!("--checkpoint-dir {directory} true")).user(user).run();
        let message = run("/tmp").assert_fails(125, &["subdirectory"]).messages().remove(0);
        assert!(!message.contains("chmod"), "{message}");
        run(message.split_whitespace().last().unwrap()).assert_ok();
    }
}

#[test]
fn a_job_is_known_by_its_directory() {
    let site = Site::local();
    let job = counter(&site, "");
    site.rankrun("ps ./snaps").run().assert_ok().assert_prints("running");
    site.rankrun("kill ./snaps").run().assert_ok();
    job.finish().assert_fails(143, &["rankrun kill"]);
    site.rankrun("kill ./snaps").run().assert_fails(125, &["no job is running", "snaps"]);
}

#[test]
fn another_host_is_told_which_job_has_the_directory_and_can_signal_and_end_it() {
    let Some(site) = Site::cluster(2) else { return };
    let script = "trap 'echo signalled' USR1; echo ready; while :; do sleep 0.05; done";
    let mut job = site.rankrun("--name solver --checkpoint-dir snaps").script(script).on("node1").start();
    job.await_output("ready");
    let elsewhere = |line: &str| site.rankrun(line).on("node2").run();
    elsewhere("checkpoint snaps").assert_ok();
    elsewhere("restart snaps").assert_fails(125, &["job solver", "on node1", "`rankrun kill /"]);
    elsewhere("stacks snaps").assert_fails(2, &["job solver", "type this on node1"]);
    elsewhere("kill snaps --signal USR1").assert_ok();
    job.await_output("signalled");
    elsewhere("kill snaps").assert_ok();
    job.finish().assert_fails(143, &["rankrun kill"]);
}

#[test]
fn app_mode_says_that_the_program_must_use_the_library() {
    let site = Site::local();
    let line = "--name JOB --checkpoint-dir snaps --checkpoint-mode app --checkpoint-timeout 1";
    let mut job = site.named(line).script(COUNTER).start();
    job.await_output("ready");
    site.named("checkpoint JOB").run().assert_fails(125, &["must use rankrun's library"]);
    count(&mut job, 1);
    conclude(job).assert_status(0);
}
