//! What cannot be saved or restarted is refused by name, and the job is none the worse.

use testkit::Site;

use crate::{COUNTER, Named, conclude, count, counter};

#[test]
fn a_periodic_snapshot_that_is_refused_is_reported_once() {
    let site = Site::local();
    let script = format!("exec 3</proc/self/ns/net; {COUNTER}");
    let mut job =
        site.named("--name JOB --checkpoint-dir snaps --checkpoint-every 10ms").script(&script).start();
    job.await_message("no snapshot was taken");
    for number in 1..4 {
        site.named("checkpoint JOB").run().assert_status(125).assert_says("rank 0");
        count(&mut job, number);
    }
    conclude(job).assert_fails(0, &["no snapshot was taken", "rank 0"]);
}

#[test]
fn a_host_without_user_namespaces_says_so_at_the_start_and_in_doctor() {
    let Some(()) = testkit::require_root() else { return };
    let site = Site::local();
    crate::stop(counter(&site, ""));
    let confined = |command: &str| {
        let inside = "echo 0 >/proc/sys/user/max_user_namespaces; exec setpriv --bounding-set -all --inh-caps -all rankrun";
        site.shell(&format!("unshare --map-root-user sh -c '{inside} {command}'")).run()
    };
    confined("--checkpoint-dir other echo ran")
        .assert_fails(0, &["snapshots cannot be restarted", "help:"])
        .assert_stdout("ran\n");
    confined("doctor").assert_prints("snapshots cannot be restarted");
    confined("restart snaps").assert_fails(125, &["cannot restart", "help:"]);
}
