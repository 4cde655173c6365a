//! Nothing outlives a job, whichever of its processes dies and however.

use testkit::{Job, Mpi, Process, Signal, Site};

use crate::IDLE;

/// Leaves a child, a child in a session of its own, and an orphan that ignores SIGTERM.
const BROOD: &str = "sleep 999 & setsid sleep 999 & (trap '' TERM HUP; setsid sleep 999 >/dev/null 2>&1 &)";

/// An MPI job with shared memory and children, on the launcher's host and another.
fn brooding(mpi: Mpi) -> Option<(Site, Job)> {
    let site = Site::cluster(1)?.unprivileged();
    site.build(mpi, "programs/quit.c")?;
    let mut job = site.rankrun("-H head:2,node1:2").script(&format!("{BROOD}; ./quit hang 3")).start();
    job.await_lines("up", 4);
    assert!(site.testbed("files").contains("node1 /"), "the job has no files to leave");
    Some((site, job))
}

fn kill(site: &Site, host: &str, victim: fn(&Process) -> bool) {
    site.process(|process| process.host == host && victim(process)).signal(Signal::KILL);
}

#[test]
fn a_ranks_children_neither_survive_nor_hold_the_job_open() {
    let Some(site) = Site::cluster(2).map(Site::unprivileged) else { return };
    site.rankrun("-H head,node[1-2]").script(BROOD).run().assert_status(0);
    let left = site.processes();
    assert!(left.iter().all(|process| process.name != "sleep"), "rankrun returned before {left:#?} ended");
    site.assert_nothing_left();
}

#[test]
fn the_user_hears_of_a_killed_child_that_was_meant_to_outlive_its_rank() {
    let site = Site::local();
    site.write_script("upload", "echo >ready; while :; do sleep 999; done");
    let script = "mkfifo ready; setsid ./upload </dev/null >/dev/null 2>&1 & read a <ready";
    site.rankrun("").script(script).run().assert_status(0).assert_says("killed upload (pid ");
    site.rankrun("").script("sleep 999 >/dev/null 2>&1 &").run().assert_ok();
    site.assert_nothing_left();
}

#[test]
fn a_child_that_floods_or_keeps_forking_does_not_hold_the_job_open() {
    let site = Site::local();
    site.write_script("hop", "[ -e \"$0\" ] && setsid -f \"$0\"");
    site.shell("rankrun -n 2 sh -c 'setsid yes & ./hop' >/dev/null").run().assert_status(0);
    site.assert_nothing_left();
}

#[test]
fn nothing_is_left_after_the_launcher_is_killed() {
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mpich5, Mpi::Intel] {
        let Some((site, job)) = brooding(mpi) else { continue };
        job.signal(Signal::KILL);
        job.finish();
        site.assert_nothing_left();
    }
}

#[test]
fn nothing_is_left_after_the_launchers_whole_group_is_killed() {
    let Some((site, job)) = brooding(Mpi::OpenMpi4) else { return };
    site.shell(&format!("kill -KILL -- -{}", job.process().pid)).run().assert_ok();
    job.finish();
    site.assert_nothing_left();
}

#[test]
fn nothing_is_left_after_a_daemon_or_a_keeper_is_killed() {
    for victim in [Process::is_daemon, Process::is_keeper] {
        for host in ["node1", "head"] {
            let Some((site, job)) = brooding(Mpi::OpenMpi4) else { return };
            kill(&site, host, victim);
            job.finish().assert_fails(125, &[host]);
            site.assert_nothing_left();
        }
    }
}

#[test]
fn nothing_is_left_after_everything_called_rankrun_is_killed() {
    let Some((site, job)) = brooding(Mpi::OpenMpi4) else { return };
    let named: Vec<_> = site.processes().into_iter().filter(|process| process.name == "rankrun").collect();
    assert_eq!(named.len(), 3, "{named:#?}");
    // Stopped first, so that none has the time to act on another's death.
    for signal in [Signal::STOP, Signal::KILL] {
        named.iter().for_each(|process| process.signal(signal));
    }
    job.finish();
    site.assert_nothing_left();
}

#[test]
fn a_daemon_that_is_told_to_end_takes_the_job_with_it() {
    let Some((site, job)) = brooding(Mpi::OpenMpi4) else { return };
    site.process(|process| process.host == "node1" && process.is_daemon()).signal(Signal::TERM);
    job.finish().assert_fails(143, &["SIGTERM", "node1"]);
    site.assert_nothing_left();
}

#[test]
fn nothing_is_left_after_the_terminal_closes() {
    let Some(site) = Site::cluster(2) else { return };
    let mut job = site.rankrun("-H head,node[1-2]").script(&format!("{BROOD}; {IDLE}")).on_terminal().start();
    job.await_lines("up", 3);
    job.hang_up();
    job.finish().assert_status(129);
    site.assert_nothing_left();
}

#[test]
fn nothing_is_left_after_the_launcher_is_killed_at_any_step_of_the_start() {
    let Some(site) = Site::cluster(3) else { return };
    let start = || site.rankrun("-v --fanout 2 -H head,node[1-3]").script(IDLE).start();
    let mut whole = start();
    whole.await_lines("up", 4);
    let steps = whole.so_far().messages().len();
    drop(whole);
    for step in 1..steps {
        let mut job = start();
        job.await_until("further step", |so_far| so_far.messages().len() >= step || so_far.count("up") == 4);
        job.signal(Signal::KILL);
    }
    site.assert_nothing_left();
}

#[test]
fn a_job_that_ends_leaves_another_jobs_shared_memory_alone() {
    let Some(site) = Site::cluster(1) else { return };
    let Some(()) = site.build(Mpi::OpenMpi4, "programs/quit.c") else { return };
    let mut first = site.rankrun("-n 2").script(IDLE).start();
    first.await_lines("up", 2);
    let mut second = site.rankrun("-n 2 ./quit hang 1").start();
    second.await_lines("up", 2);
    site.prepare("head", "touch /dev/shm/mine");
    let segments = || site.testbed("on head ls /dev/shm");
    let before = segments();
    assert!(before.contains("segment"), "{before}");
    first.signal(Signal::TERM);
    first.finish().assert_status(143);
    assert_eq!(segments(), before);
}

#[test]
fn a_keeper_that_is_stopped_does_not_hang_the_job() {
    let site = Site::local();
    let mut job = site.rankrun("--grace 200ms").script(IDLE).start();
    job.await_output("up");
    site.process(Process::is_keeper).signal(Signal::STOP);
    job.signal(Signal::TERM);
    job.finish().assert_status(143);
    site.assert_nothing_left();
}

#[test]
fn a_child_that_cannot_be_killed_does_not_hang_the_job() {
    let Some(site) = Site::cluster(1).map(Site::unprivileged) else { return };
    // As after `sudo monitor &`. Only this host sees its /run.
    site.prepare("node1", "install -m 4755 /usr/bin/setpriv /run/sudo");
    let script = "/run/sudo --reuid 0 sh -c 'touch /run/up; exec sleep 999' & until [ -e /run/up ]; do sleep 0.05; done";
    site.rankrun("-H node1").script(script).run().assert_status(0);
}
