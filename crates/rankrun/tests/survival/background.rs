//! What happens while a snapshot is written in the background. A gate before an S3 server holds the write.

use std::fs;
use std::path::{Path, PathBuf};

use testkit::{Job, S3Server, Site};

use crate::{Named, WRITER, WRITER_END, complete, conclude, count, kill};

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

/// Makes a host believe that it has so many MiB to spare.
fn set_free_memory(site: &Site, host: &str, mebibytes: u32) {
    let write = format!(
        "printf 'MemTotal: 99999999 kB\\nMemAvailable: %8d kB\\n' {} 1<>/run/meminfo",
        mebibytes << 10
    );
    site.prepare(
        host,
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

/// A control group whose processes have so many MiB between them.
struct MemoryLimit(PathBuf);

impl MemoryLimit {
    fn new(site: &Site, mebibytes: u64) -> Self {
        let (mount, file) = match Path::new("/sys/fs/cgroup/memory").exists() {
            true => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            false => ("/sys/fs/cgroup", "memory.max"),
        };
        let group = Self(Path::new(mount).join(site.job_name()));
        fs::create_dir(&group.0).unwrap();
        fs::write(group.0.join(file), (mebibytes << 20).to_string()).unwrap();
        group
    }
}

impl Drop for MemoryLimit {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

#[test]
fn a_rank_that_takes_all_memory_at_once_gets_the_copys_and_the_snapshot_is_taken_again() {
    let Some(site) = Site::cluster(1) else { return };
    let Some(server) = site.s3_server() else { return };
    let group = MemoryLimit::new(&site, 800);
    // The bed's hosts see no control groups.
    set_free_memory(&site, "head", 500);
    site.write(
        "greedy.py",
        "import mmap, sys
ballast = b'x' * (250 << 20)
print('ready', flush=True)
sys.stdin.readline()
mmap.mmap(-1, 400 << 20, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
print('alive', flush=True)
sys.stdin.read()",
    );
    let line = "echo waiting; read -r; exec rankrun -v --checkpoint-dir s3://bucket/job python3 greedy.py";
    let mut job = site.shell(line).envs(server.variables()).start();
    job.await_output("waiting");
    fs::write(group.0.join("cgroup.procs"), job.process().pid.to_string()).unwrap();
    job.send("\n");
    job.await_output("ready");
    let request = begin_snapshot(&server);
    job.send("\n");
    job.await_output("alive");
    server.rule("hold", "");
    job.await_message("running out of memory");
    request.finish().assert_prints("snapshot 1 is durable");
    conclude(job).assert_status(0);
    server.rankrun("inspect s3://bucket/job --verify").run().assert_ok();
}

#[test]
fn without_memory_to_spare_the_job_waits_for_the_write() {
    let Some(site) = Site::cluster(1) else { return };
    let Some(server) = site.s3_server() else { return };
    set_free_memory(&site, "node1", 100);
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
