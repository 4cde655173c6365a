//! Snapshots that are damaged, or cannot be written.

use std::fs;

use testkit::{Signal, Site};

use crate::{Named, conclude, count, counter, snapshots, stop};

#[test]
fn damage_is_found_before_a_rank_runs_and_the_snapshot_before_is_used() {
    let site = Site::local();
    let mut job = counter(&site, "");
    site.named("checkpoint JOB").run().assert_ok();
    count(&mut job, 1);
    stop(job);

    let flip = |bytes: &mut Vec<u8>| {
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
    };
    let shorten = |bytes: &mut Vec<u8>| bytes.truncate(bytes.len() - 1);
    for (file, harm) in ["part-0", "manifest"]
        .into_iter()
        .flat_map(|file| [flip, shorten].map(|harm: fn(&mut Vec<u8>)| (file, harm)))
    {
        let path = site.path("snaps/snapshot-000002").join(file);
        let (good, mut bad) = (fs::read(&path).unwrap(), fs::read(&path).unwrap());
        harm(&mut bad);
        fs::write(&path, bad).unwrap();

        site.rankrun("inspect snaps --verify").run().assert_fails(125, &[file, "damaged"]);
        site.rankrun("restart snaps --force --seq 2")
            .run()
            .assert_fails(125, &[file, "damaged"])
            .assert_stdout("");
        let mut job = site.rankrun("restart snaps --force").start();
        count(&mut job, 1);
        assert!(conclude(job).assert_status(0).messages()[0].contains("passing over snapshot 2"));
        fs::write(&path, good).unwrap();
    }
    site.assert_nothing_left();
}

#[test]
fn after_a_full_disk_the_job_runs_on_and_the_last_snapshot_stands() {
    let Some(site) = Site::cluster(1) else { return };
    site.prepare(
        "head",
        &format!("mount -t tmpfs -o size=16m,mode=700,X-mount.mkdir tmpfs {}", site.path("snaps").display()),
    );
    let mut job = counter(&site, "--keep 1");
    site.named("checkpoint JOB").run().assert_ok();
    site.shell("cat /dev/zero >snaps/filler; truncate -s -64K snaps/filler").run();
    for option in ["", "--term"] {
        site.named(&format!("checkpoint JOB {option}"))
            .run()
            .assert_fails(125, &["No space left", "make room", "for two with --keep 1"]);
    }
    count(&mut job, 1);
    assert_eq!(snapshots(&site), [1]);

    job.signal(Signal::TERM);
    assert!(job.finish().assert_status(143).messages()[0].contains("no snapshot was taken"));
    let mut job = site.rankrun("restart snaps").start();
    count(&mut job, 1);
}

#[test]
fn another_users_snapshot_is_refused() {
    let Some(()) = testkit::require_root() else { return };
    let site = Site::local().unprivileged();
    stop(counter(&site, ""));
    site.rankrun("restart snaps").user(0).run().assert_fails(125, &["another user"]);
}
