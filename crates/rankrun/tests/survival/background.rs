//! What happens while a snapshot is written in the background. A gate before an S3 server holds the write.

use testkit::{Job, S3Server, Site};

use crate::{WRITER, WRITER_END, complete, conclude, count, kill};

const PARTS: &str = "PUT .*/part-";

pub fn writer(server: &S3Server, options: &str) -> Job {
    let mut job =
        server.rankrun(&format!("--checkpoint-dir s3://bucket/job {options}")).script(WRITER).start();
    job.await_output("ready");
    job
}

pub fn snapshots(server: &S3Server) -> Vec<u64> {
    complete(server.rankrun("inspect s3://bucket/job --json"))
}

/// Asks for a snapshot, and returns once its write is held.
pub fn begin_snapshot(server: &S3Server) -> Job {
    server.rule("hold", PARTS);
    let request = server.rankrun("checkpoint s3://bucket/job").start();
    server.await_held();
    request
}

/// Makes node1 believe that it has so many MiB to spare. A real shortage would endanger whatever else runs here.
fn set_free_memory(site: &Site, mebibytes: u32) {
    let write = format!(
        "printf 'MemTotal: 99999999 kB\\nMemAvailable: %8d kB\\n' {} 1<>/run/meminfo",
        mebibytes << 10
    );
    site.prepare(
        "node1",
        &format!("{write}; mountpoint -q /proc/meminfo || mount --bind /run/meminfo /proc/meminfo"),
    );
}

fn state(site: &Site) -> String {
    let jobs = site.rankrun("ps --json").run().json();
    jobs[0]["state"].as_str().unwrap().into()
}

#[test]
fn the_job_runs_on_and_a_crash_meanwhile_goes_back_to_the_snapshot_before_with_its_files() {
    let Some(site) = Site::cluster(1).map(Site::unprivileged) else { return };
    let Some(server) = site.s3_server() else { return };
    let mut job = writer(&server, "-H node1 --max-restarts 1");
    count(&mut job, 1);
    let request = begin_snapshot(&server);
    count(&mut job, 2);
    assert_eq!(snapshots(&server), [0; 0]);
    server.rule("hold", "");
    request.finish().assert_prints("snapshot 1 is durable");

    let request = begin_snapshot(&server);
    count(&mut job, 3);
    kill(&site.process(|process| process.host == "node1" && process.command.starts_with("sh -c ballast")));
    request.finish().assert_status(125);
    job.await_message("going back to snapshot 1");
    job.await_lines("3 word3", 2);
    server.rule("hold", "");
    assert_eq!(conclude(job).assert_status(0).assert_prints(WRITER_END).count("1 word1"), 1);
    assert_eq!((site.read("words"), snapshots(&server)), ("word1\nword2\nword3\n".into(), vec![1]));
}

#[test]
fn the_copy_is_given_up_when_memory_runs_short_and_the_snapshot_is_taken_with_a_longer_pause() {
    let Some(site) = Site::cluster(1) else { return };
    let Some(server) = site.s3_server() else { return };
    set_free_memory(&site, 1000);
    // More than the transfers have under way.
    let program = WRITER.replace(
        "n=0;",
        "a=1$ballast b=2$ballast c=3$ballast d=4$ballast e=5$ballast f=6$ballast g=7$ballast n=0;",
    );
    let mut job = server.rankrun("-v -H node1 --checkpoint-dir s3://bucket/job").script(&program).start();
    job.await_output("ready");
    let request = begin_snapshot(&server);
    assert_eq!(state(&site), "running");
    set_free_memory(&site, 10);
    job.await_message("the copy is given up");
    server.rule("hold", "");
    job.await_message("running out of memory");
    request.finish().assert_prints("snapshot 1 is durable");
    conclude(job).assert_status(0).assert_prints(WRITER_END);
    server.rankrun("inspect s3://bucket/job --verify").run().assert_ok();
}

#[test]
fn without_memory_to_spare_the_job_waits_for_the_write() {
    let Some(site) = Site::cluster(1) else { return };
    let Some(server) = site.s3_server() else { return };
    set_free_memory(&site, 100);
    let job = writer(&server, "-H node1");
    let request = begin_snapshot(&server);
    assert_eq!(state(&site), "saving");
    server.rule("hold", "");
    request.finish().assert_prints("snapshot 1 is durable");
    conclude(job).assert_ok().assert_prints(WRITER_END);
}

#[test]
fn a_job_that_ends_does_not_wait_for_a_snapshot_that_nobody_has_asked_for() {
    let Some(site) = Site::cluster(1) else { return };
    let Some(server) = site.s3_server() else { return };
    server.rule("hold", PARTS);
    let job = writer(&server, "-H node1 --checkpoint-every 1s");
    server.await_held();
    conclude(job).assert_ok();
    assert_eq!(server.rankrun("inspect s3://bucket/job --json").run().stdout(), "[]\n");
}

#[test]
fn a_terminal_shows_the_bytes_and_the_rate_of_a_long_save() {
    let Some(site) = Site::cluster(1) else { return };
    let Some(server) = site.s3_server() else { return };
    let job = writer(&server, "");
    server.rule("hold", PARTS);
    let mut request = server.rankrun("checkpoint s3://bucket/job").on_terminal().start();
    request.await_output("B/s");
    server.rule("hold", "");
    request.finish().assert_prints("rankrun: saving [").assert_prints("snapshot 1 is durable");
    conclude(job).assert_ok();
}
