//! What cannot be saved or restarted is refused by name, and the job is none the worse.

use std::net::TcpListener;

use crate::harness::Site;
use crate::{COUNTER, Named, conclude, count, counter, snapshots};

#[test]
fn a_connection_to_the_outside_is_refused_by_rank_until_it_is_closed() {
    let (site, outside) = (Site::local(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = outside.local_addr().unwrap();
    let script = format!(
        r#"[ $RANK = 0 ] && exit; exec 3<>/dev/tcp/127.0.0.1/{}; echo open; read -r; exec 3>&-; {COUNTER}"#,
        address.port()
    );
    let mut job =
        site.named("-n 2 --stdin 1 --name JOB --checkpoint-dir snaps bash -c").args([script]).start();
    let _connection = outside.accept().unwrap();
    job.await_output("open");
    site.named("checkpoint JOB --term").run().assert_fails(125, &["rank 1", &address.to_string(), "help:"]);
    assert_eq!(snapshots(&site), [0; 0]);

    job.send("\n");
    count(&mut job, 1);
    site.named("checkpoint JOB").run().assert_ok();
    conclude(job).assert_ok();
}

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
    let Some(()) = crate::harness::require_root() else { return };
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
