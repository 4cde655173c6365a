//! What snapshots cost: the bytes that they share, and how often they are taken.

use testkit::{Job, Site};

use crate::{Named, WRITER, WRITER_END, conclude, count, snapshots, stop};

fn writer(site: &Site, options: &str) -> Job {
    let mut job = site.named(&format!("--name JOB {options}")).script(WRITER).start();
    job.await_output("ready");
    job
}

#[test]
fn memory_that_has_not_changed_is_stored_once_and_outlives_its_snapshot_and_a_copy() {
    let site = Site::local().unprivileged();
    let mut job = writer(&site, "--checkpoint-dir snaps --keep 1");
    site.named("checkpoint JOB").run().assert_ok();
    count(&mut job, 1);
    stop(job);
    let listed = site.rankrun("inspect snaps --verify --json").run().assert_ok().json();
    let [only] = &listed.as_array().unwrap()[..] else { panic!("{listed}") };
    assert!(only["new_bytes"].as_u64().unwrap() * 10 < only["bytes"].as_u64().unwrap(), "{listed}");
    assert!(only["pause_seconds"].as_f64().unwrap() > 0.0, "{listed}");
    site.rankrun("inspect snaps").run().assert_prints(" NEW ").assert_prints(" PAUSE ");

    site.shell("cp -r snaps copy && rm -r snaps").run().assert_ok();
    let mut job = site.rankrun("restart copy").start();
    count(&mut job, 2);
    stop(job);
    let listed = site.rankrun("inspect copy --json").run().json();
    assert!(listed[0]["new_bytes"].as_u64().unwrap() * 10 < listed[0]["bytes"].as_u64().unwrap(), "{listed}");
    conclude(site.rankrun("restart copy").start()).assert_ok().assert_stdout(WRITER_END);
}

#[test]
fn a_host_without_the_directory_is_sent_the_chunks_of_earlier_snapshots_too() {
    let Some(site) = Site::cluster(1) else { return };
    let job = writer(&site, "--checkpoint-dir /tmp/snaps --keep 1");
    site.named("checkpoint JOB").run().assert_ok();
    stop(job);
    site.shell("test -e /tmp/snaps/snapshot-000002/part-0.from-1").run().assert_ok();
    conclude(site.rankrun("restart /tmp/snaps -H node1").start()).assert_ok().assert_stdout(WRITER_END);
}

#[test]
fn a_share_of_the_time_gives_snapshots_and_holds_after_a_restart() {
    let site = Site::local();
    let job = crate::counter(&site, "--checkpoint-every 20%");
    testkit::eventually("there are two snapshots", || snapshots(&site).contains(&2));
    stop(job);
    let (last, job) = (snapshots(&site).pop().unwrap(), site.rankrun("restart snaps").start());
    testkit::eventually("there is another", || snapshots(&site).pop() > Some(last));
    conclude(job).assert_ok();

    for share in ["0%", "51%", "-2%", "%", "2%%", "nan%", "2,5%"] {
        let command = format!("--checkpoint-dir other --checkpoint-every={share} true");
        site.rankrun(&command).run().assert_fails(2, &["from 0.01% to 50%"]);
    }
}
