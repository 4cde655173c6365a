//! Everything that a process may hold comes back, and is none the worse for having been saved.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::Ordering;

use procfs::Current;
use rankrun_freeze::Error;
use rustix::process::{Signal, kill_process};

use crate::cluster::become_root_over_own_mounts;
use crate::keeper::{IS_SHIELDED, Job, compile, has_no_children};

pub const PROGRAMS: [&str; 39] = [
    "clock",
    "controlling_terminal",
    "epoll",
    "eventfd",
    "family",
    "file_mappings",
    "files",
    "forked",
    "guards",
    "interrupted",
    "ipv6",
    "locks",
    "memfd",
    "odd_names",
    "pipes",
    "posix_queues",
    "private_memory",
    "registers",
    "robust_list",
    "rseq",
    "semaphores",
    "settings",
    "shared_memory",
    "signalfd",
    "signals",
    "sysv",
    "sysv_ids",
    "tcp",
    "terminal",
    "threads",
    "timerfd",
    "timers",
    "udp",
    "unix_sockets",
    "whole_transfers",
    "suspended",
    "parent",
    "remainders",
    "whole_batches",
];

/// Those that have signals, threads and children, which a tracer could get wrong.
pub const SHIELDED_PROGRAMS: [&str; 6] =
    ["family", "interrupted", "signals", "suspended", "threads", "whole_transfers"];

crate::cases![
    probe_passes_and_leaves_no_child,
    saving_does_not_fill_sparse_shared_memory,
    droppable_memory_is_not_saved,
    forked_pages_are_stored_once_after_a_restart_too,
    lazy_binding_gets_room_for_wider_registers,
    signal_handlers_return_to_any_instruction_of_the_vdso,
    threads_inside_the_vdso_get_the_right_time,
    timeouts_run_out_under_snapshots_that_come_more_often,
    timeouts_run_out_over_restarts_that_come_more_often,
    waits_that_job_control_has_interrupted_go_on_after_a_restart,
    semaphores_are_the_jobs_if_it_was_the_last_to_use_any,
    queue_that_the_job_has_made_and_closed_comes_back,
    job_runs_on_after_the_disk_has_filled,
    shell_script_is_restarted_ten_times,
    private_directory_comes_back_as_it_was,
    job_is_restarted_where_part_of_proc_is_covered,
    segments_keep_their_ids_where_proc_sys_is_read_only,
];

/// The program checks itself: once after running on from a snapshot, and once after two restarts.
pub fn survives(program: &str) {
    let job = Job::start(compile(program));
    job.save().unwrap();
    job.finish();

    let job = Job::start(compile(program));
    job.save().unwrap();
    job.restart().restart().finish();
}

pub fn survives_behind_the_shield(program: &str) {
    IS_SHIELDED.store(true, Ordering::Relaxed);
    survives(program);
}

pub fn shell(script: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script]);
    command
}

fn probe_passes_and_leaves_no_child() {
    rankrun_freeze::probe().unwrap();
    assert!(has_no_children());
}

fn restart_inside_the_vdso(how: &str, restarts: u32) {
    let mut command = compile("in_vdso");
    command.args([how, &restarts.to_string()]);
    let mut job = Job::start(command).restart();
    for _ in 1..restarts {
        job.proceed();
        job.expect("ready");
        job = job.restart();
    }
    job.finish();
}

fn signal_handlers_return_to_any_instruction_of_the_vdso() {
    restart_inside_the_vdso("handlers", 3);
}

fn threads_inside_the_vdso_get_the_right_time() {
    restart_inside_the_vdso("threads", 3);
}

fn shell_script_is_restarted_ten_times() {
    let mut job = Job::start(shell("echo ready; for n in $(seq 10); do (read go; echo $n); done; read go"));
    for round in 1..=10 {
        job = job.restart();
        job.proceed();
        job.expect(&round.to_string());
    }
    job.finish();
}

fn private_directory_comes_back_as_it_was() {
    let script = "mkdir -p session/deep; echo kept >session/deep/file; ln -s deep/file session/link
        echo ready; read go; cat session/link; read go";
    let mut job = Job::start(shell(script));
    job.private = vec![fs::canonicalize("session").unwrap()];
    let snapshot = job.save_and_kill();
    fs::remove_dir_all("session/deep").unwrap();
    fs::write("session/later", "").unwrap();
    let mut job = Job::restore(&snapshot).unwrap();
    job.proceed();
    job.expect("kept");
    assert!(!fs::exists("session/later").unwrap());
    job.finish();
}

/// Mounts something over part of `/proc`, as a container's runtime does.
fn cover_proc(script: &str) {
    become_root_over_own_mounts();
    assert!(shell(script).status().unwrap().success());
    // Only a mount that was inherited from a more privileged namespace is binding.
    become_root_over_own_mounts();
}

fn job_is_restarted_where_part_of_proc_is_covered() {
    cover_proc("echo mask >mask && mount --bind mask /proc/sys/kernel/random/boot_id");
    rankrun_freeze::probe().unwrap();
    Job::start(compile("covered_proc")).restart().restart().restart().finish();
    Job::start(compile("parent")).restart().finish();
}

fn segments_keep_their_ids_where_proc_sys_is_read_only() {
    cover_proc("mount --rbind /proc/sys /proc/sys && mount -o remount,bind,ro /proc/sys");
    assert!(fs::File::options().write(true).open("/proc/sys/kernel/shm_next_id").is_err());
    survives("sysv");
    survives("sysv_ids");
}

fn saving_does_not_fill_sparse_shared_memory() {
    let job = Job::start(compile("sparse"));
    job.save().unwrap();
    let status = procfs::process::Process::new(job.rank.as_raw_pid()).unwrap().status().unwrap();
    // With swap, a page that is not in memory has to be read.
    assert!(status.rssshmem < Some(1024) || procfs::Meminfo::current().unwrap().swap_total > 0, "{status:?}");
    job.restart().finish();
}

fn forked_pages_are_stored_once_after_a_restart_too() {
    let job = Job::start(compile("forked")).restart();
    let bytes = job.save().unwrap().manifest.bytes;
    assert!((32 << 20..48 << 20).contains(&bytes), "{bytes}");
    job.finish();
}

fn timeouts_run_out_under_snapshots_that_come_more_often() {
    let mut job = Job::start(compile("timeouts"));
    while !job.has_spoken_within(80) {
        job.stop().unwrap().resume();
    }
    job.expect("ready");
    job.finish();
}

fn timeouts_run_out_over_restarts_that_come_more_often() {
    let mut job = Job::start(compile("timeouts"));
    while !job.has_spoken_within(80) {
        job = job.restart();
    }
    job.expect("ready");
    job.finish();
}

fn lazy_binding_gets_room_for_wider_registers() {
    let mut program = compile("lazy_binding");
    program.arg("pretend");
    Job::start(program).restart().finish();
}

fn droppable_memory_is_not_saved() {
    let mut job = Job::start(compile("droppable")).restart();
    job.proceed();
    job.expect("ready");
    job.restart().finish();
}

fn job_runs_on_after_the_disk_has_filled() {
    become_root_over_own_mounts();
    let mount = "mkdir snapshots-0 && mount -t tmpfs -o size=32k,mode=700 small snapshots-0";
    assert!(shell(mount).status().unwrap().success());
    let job = Job::start(compile("threads"));
    let error = job.save().unwrap_err();
    assert!(matches!(&error, Error::Storage(cause) if cause.help().contains("make room there")), "{error}");
    job.finish();
}

fn waits_that_job_control_has_interrupted_go_on_after_a_restart() {
    let mut program = compile("remainders");
    program.arg("stop");
    let mut job = Job::spawn(program);
    job.await_stop();
    kill_process(job.rank, Signal::CONT).unwrap();
    job.expect("ready");
    job.restart().finish();
}

fn semaphores_are_the_jobs_if_it_was_the_last_to_use_any() {
    let mut job = Job::spawn(compile("shared_semaphores"));
    let set = job.line().parse().unwrap();
    job.expect("ready");
    // SAFETY: this command takes only numbers.
    assert_eq!(unsafe { libc::semctl(set, 0, libc::SETVAL, 3) }, 0);
    let job = job.restart();
    // SAFETY: as above.
    unsafe { libc::semctl(set, 0, libc::IPC_RMID) };
    job.finish();
}

fn queue_that_the_job_has_made_and_closed_comes_back() {
    let name = format!("closed-{}", std::process::id());
    let mut program = compile("closed_queue");
    program.arg(format!("/{name}"));
    let mut job = Job::start(program);
    job.made = [&name, "unlinked"].map(|name| Path::new("/dev/mqueue").join(name)).into();
    let snapshot = job.save().unwrap();
    job.finish();
    Job::restore(&snapshot).unwrap().restart().finish();
}
