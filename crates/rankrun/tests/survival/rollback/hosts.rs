//! Files that several hosts change, hosts that are lost, and hosts that do not see the checkpoint directory.

use testkit::{Signal, Site};

use super::{PYTHON, Puppet, crash, files, furnish, restart};
use crate::{Named, conclude};

fn cluster(nodes: u32, files: &[(&str, &str)]) -> Option<Site> {
    furnish(Site::cluster(nodes)?.unprivileged(), files)
}

const RANK: &str = "rank = int(os.environ['RANKRUN_RANK'])";

#[test]
fn the_oldest_bytes_win_when_hosts_overwrite_each_other_and_one_is_lost() {
    let Some(site) = cluster(3, &[("grid", "0123456789"), ("log", "")]) else { return };
    let job = Puppet::start_ranks(&site, "-H node1,node2 --host-timeout 4", 2).run(RANK);
    let job =
        job.run("f = os.open('grid', os.O_RDWR); log = open('log', 'ab', 0); log.write(b'early\\n')").save();
    let saved = files(&site);
    let job = job.run("rank == 1 and os.pwrite(f, b'BBBB', 2)").run("rank == 0 and os.pwrite(f, b'AAAA', 4)");
    let job =
        job.run("rank == 1 and os.pwrite(f, b'bbbbbb', 6)").run("log.write(b'late\\n'); os.mkdir(f'{rank}')");
    site.testbed("crash node2");
    crash(&site, job.job);
    restart(&site, "-H node1,node3").assert_status(0);
    assert_eq!(files(&site), saved);
}

#[test]
fn each_host_takes_back_its_own_disk_and_never_anothers_file_of_that_name() {
    let Some(site) = cluster(2, &[]) else { return };
    let job = Puppet::start_ranks(&site, "-H node1,node2 --host-timeout 4", 2).run(RANK);
    let job = job.run("Path('/tmp/own').write_text('old' * (2 - rank))").save();
    job.run("open('/tmp/own', 'a').write('new')").crash();
    let mut job = site.rankrun("restart snaps").start();
    job.send("9.\tprint(rank, Path('/tmp/own').read_text()); open('/tmp/own', 'a').write('new')\n");
    job.await_lines("done 9.", 2);
    assert_eq!(
        [job.so_far().count("0 oldold"), job.so_far().count("1 old"), job.so_far().count("new")],
        [1, 1, 0]
    );

    site.testbed("crash node2");
    crash(&site, job);
    restart(&site, "-H node1").assert_status(0);
    site.shell("cat /tmp/own").on("node1").run().assert_stdout("oldold");
}

#[test]
fn without_a_journal_a_common_file_and_each_hosts_own_are_cut_back_to_their_lengths() {
    let Some(site) = cluster(2, &[("log", "")]) else { return };
    let job = Puppet::start_ranks(&site, "-H node1,node2", 2).run(RANK);
    let job = job.run("logs = [open(name, 'ab', 0) for name in ('log', '/tmp/own')]");
    let job = job.run("[log.write(b'old' * (rank + 1)) for log in logs]").save();
    job.run("[log.write(b'new') for log in logs]").crash();
    std::fs::remove_dir_all(site.path("snaps/journal")).unwrap();
    let mut job = site.rankrun("restart snaps --force").start();
    job.send("9.\tprint(rank, Path('/tmp/own').read_text(), Path('log').read_text())\n");
    job.await_lines("done 9.", 2);
    conclude(job).assert_status(0).assert_prints("0 old oldoldold\n").assert_prints("1 oldold oldoldold\n");
}

#[test]
fn hosts_that_do_not_see_the_checkpoint_directory_record_and_undo_through_the_launcher() {
    let Some(site) = cluster(2, &[("gone", "gone"), ("log", "")]) else { return };
    site.shell("head -c 9M /dev/urandom >files/big").run().assert_ok();
    let options = "--name JOB --checkpoint-dir /tmp/snaps --wdir files --stdin all -H node1,node2";
    let mut job = site.named(&format!("{options} {PYTHON} -B ../obey.py")).start();
    job.await_lines("ready", 2);
    site.named("checkpoint JOB").run().assert_ok();
    let saved = files(&site);
    let job = Puppet { site: &site, job, ranks: 2, lines: 0 }.run(RANK);
    let job = job.run("sh('rm gone' if rank else 'echo new >big'); open('log', 'a').write('line')").job;
    job.signal(Signal::INT);
    job.finish();
    let outcome = conclude(site.rankrun("restart /tmp/snaps").start());
    outcome.assert_status(0).assert_says("rankrun-cut-off");
    assert_eq!(files(&site), saved);
}

#[test]
fn a_job_whose_journal_has_no_room_runs_on_and_says_so() {
    let Some(site) = cluster(1, &[]) else { return };
    site.shell("mkdir snaps; head -c 48M /dev/urandom >files/big").run().assert_ok();
    let snaps = site.path("snaps");
    site.prepare("head", &format!("mount -t tmpfs -o size=40m,mode=700,uid=65534 tmpfs {}", snaps.display()));
    let job = Puppet::start(&site, "--keep 1").save();
    let mut job = job.run("open('big', 'w').write('new')");
    job.job.await_message("No space left on device");
    testkit::eventually("there is a new snapshot", || crate::snapshots(&site) == [2]);
    job.run("open('big', 'a').write(' and more')").crash();
    restart(&site, "").assert_status(0);
    assert_eq!(site.read("files/big"), "new");
}
