//! A snapshot that is called good restarts, on another host and in another allocation, or else an earlier one does.

use testkit::{Job, Mpi, Signal, Site, eventually, installed, peer, require_root};

use crate::hosts::YIELD;
use crate::{COUNTER, Named, conclude, count, stop, uninterrupted};

const PYTHON: &str = "/usr/bin/python3";
const WAIT: &str = "print('ready', flush=True); sys.stdin.readline()";

fn ready(mut job: Job) -> Job {
    job.await_output("ready");
    job
}

#[test]
fn a_tmpdir_that_has_gone_is_not_missed() {
    let Some(()) = require_root() else { return };
    let site = Site::local().unprivileged();
    let scratch =
        site.shell("mkdir -m 755 scratch; install -d -o 65534 scratch/1 scratch/2; mkdir -m 777 job");
    scratch.user(0).run().assert_ok();
    let job = |number| {
        let script = "echo kept >$TMPDIR/file; exec 3<$TMPDIR/file; echo ready; read -r go; cat <&3";
        let job = site.rankrun("--checkpoint-dir snaps --resume --wdir job").script(script);
        job.env("TMPDIR", site.path(&format!("scratch/{number}"))).start()
    };
    stop(ready(job(1)));
    std::fs::remove_dir_all(site.path("scratch/1")).unwrap();
    conclude(job(2)).assert_ok().assert_stdout("kept\n");
}

#[test]
fn what_the_job_made_and_closed_in_a_tmpdir_that_has_gone_comes_back_each_time() {
    let site = Site::local();
    site.shell("mkdir job tmp; echo theirs >tmp/other").run().assert_ok();
    let script = "cd $TMPDIR; mkdir -p empty new/deep; echo one >new/deep/file; mv new renamed; echo two >draft; \
        mv draft top; ln -s top link; mkdir linked; echo 3 >linked/a; ln linked/a linked/b; mkdir many; (cd many; touch $(seq 300)); cd /; for _ in 1 2; do echo ready; read -r go; done; cd $TMPDIR; cat renamed/deep/file link; ls";
    let job = || {
        let job = site.rankrun("--checkpoint-dir snaps --resume --wdir job").script(script);
        job.env("TMPDIR", site.path("tmp")).start()
    };
    stop(ready(job()));
    std::fs::remove_dir_all(site.path("tmp")).unwrap();
    let mut second = job();
    second.send("go\n");
    stop(ready(second));
    // As on a host where the job ran earlier.
    site.shell("rm -r tmp; mkdir tmp; echo stale >tmp/top; touch -d yesterday tmp/top").run().assert_ok();
    let outcome = conclude(job());
    outcome.assert_ok();
    let stdout = outcome.stdout();
    let listed = Vec::from_iter(stdout.lines().filter(|name| !name.starts_with("rankrun.")));
    assert_eq!(listed, ["one", "two", "empty", "link", "renamed", "top"]);
}

#[test]
fn a_mapped_file_that_the_user_may_not_open_is_saved_and_an_open_one_is_refused() {
    let (Some(()), Some(_)) = (require_root(), installed(PYTHON)) else { return };
    let site = Site::local().unprivileged();
    site.shell("printf x >db").user(0).run().assert_ok();
    let map = "c = ctypes.CDLL(None); c.mmap.restype = ctypes.POINTER(ctypes.c_char); f = os.open('db', 0)\n\
               db = c.mmap(None, ctypes.c_size_t(1), 1, 1, f, ctypes.c_long(0))";
    let program = format!("import ctypes, os, sys; {map}; {WAIT}; os.close(f); {WAIT}; print(db[0])");
    let mut job = ready(site.rankrun(&format!("--checkpoint-dir snaps {PYTHON} -c")).args([program]).start());
    site.shell("chmod 600 db").user(0).run().assert_ok();
    site.rankrun("checkpoint ./snaps").run().assert_fails(125, &["work/db", "may not open"]);
    job.send("\n");
    job.await_lines("ready", 2);
    stop(job);
    conclude(site.rankrun("restart snaps").start()).assert_ok().assert_stdout("b'x'\n");
}

#[test]
fn descriptors_up_to_near_the_limit_restart_and_more_are_refused_at_the_snapshot() {
    let Some(_) = installed(PYTHON) else { return };
    for (count, status) in [(900, 0), (980, 125)] {
        let site = Site::local();
        let files = format!("files = [open(f'f{{n}}', 'a') for n in range({count})]");
        site.write("many.py", format!("import sys; {files}; {WAIT}; [it.write(it.name) for it in files]"));
        let limited = |command| site.shell(&format!("ulimit -n 1024; exec rankrun {command}"));
        let job = ready(limited(format!("--checkpoint-dir snaps {PYTHON} many.py")).start());
        site.rankrun("checkpoint ./snaps --term").run().assert_status(status);
        if conclude(job).status() == Some(75) {
            conclude(limited("restart snaps".into()).start()).assert_ok();
        }
        assert_eq!([site.read("f0"), site.read("f899")], ["f0", "f899"]);
    }
}

#[test]
fn a_lower_limit_on_the_stack_is_refused_by_name() {
    let site = Site::local();
    site.write("counter", COUNTER);
    stop(ready(site.shell("ulimit -Ss 16384; exec rankrun --checkpoint-dir snaps sh counter").start()));
    site.shell("ulimit -s 8192; rankrun restart snaps")
        .run()
        .assert_fails(125, &["8192 KiB", "16384 KiB", "ulimit"]);
    conclude(site.shell("ulimit -Ss 8192; exec rankrun restart snaps").start()).assert_ok();
}

#[test]
fn an_edited_script_is_refused_by_name_until_the_user_insists() {
    let Some(_) = installed(PYTHON) else { return };
    let site = Site::local();
    let write = |rate| site.write("train.py", format!("import sys; rate = {rate}; {WAIT}; print(rate)"));
    let resume = format!("--checkpoint-dir snaps --resume {PYTHON} -u train.py");
    write(1);
    stop(ready(site.rankrun(&resume).start()));
    write(2);
    for command in [&*resume, "restart snaps"] {
        site.rankrun(command).run().assert_fails(125, &["train.py has been edited", "--force"]);
    }
    conclude(site.rankrun("restart snaps --force").start()).assert_ok().assert_stdout("1\n");
}

#[test]
fn an_edited_script_that_a_shell_has_open_is_refused_by_name() {
    let site = Site::local();
    site.write("inner.sh", "echo ready; read -r go\necho done\n");
    stop(ready(site.rankrun("--checkpoint-dir snaps sh -c 'bash inner.sh; true'").start()));
    site.write("inner.sh", "# A remark.\necho ready; read -r go\necho done\n");
    site.rankrun("restart snaps").run().assert_fails(125, &["inner.sh has been edited", "put back"]);
}

#[test]
fn a_job_whose_directory_was_moved_is_told_the_way_on() {
    let site = Site::local();
    site.write("a/job", "exec 3>>count; echo ready; read -r go; echo done >&3");
    stop(ready(site.shell("cd a; exec rankrun --checkpoint-dir snaps --resume sh job").start()));
    let refusal = site.shell("mv a b; cd b; rankrun --checkpoint-dir snaps --resume sh job").run();
    let advice = refusal.assert_fails(125, &["ln -s"]).stderr().split('`').nth(1).unwrap().to_owned();
    conclude(site.shell(&advice).start()).assert_ok();
    assert_eq!(site.read("b/count"), "done\n");
}

#[test]
fn resume_passes_over_a_snapshot_that_lacks_a_file_and_restart_names_the_earlier_one() {
    let site = Site::local();
    site.write("input", "");
    let script = "echo ready; read -r go && exec 3<input && echo opened; read -r go; echo end";
    let resume = || site.rankrun("--checkpoint-dir snaps --resume").script(script).start();
    let mut job = ready(resume());
    site.rankrun("checkpoint ./snaps").run().assert_ok();
    job.send("\n");
    job.await_output("opened");
    stop(job);
    std::fs::remove_file(site.path("input")).unwrap();

    let refusal = site.rankrun("restart snaps").run();
    assert!(
        !refusal.assert_fails(125, &["work/input", "--seq 1 --dry-run"]).stderr().contains("-H"),
        "{refusal}"
    );
    site.rankrun("restart snaps --seq 1 --dry-run").run().assert_ok();
    let outcome = conclude(resume());
    assert!(outcome.assert_status(0).stderr().contains("passing over snapshot 2"), "{outcome}");
    outcome.assert_says("going on from snapshot 1").assert_stdout("end\n");
}

#[test]
fn the_only_snapshot_is_said_to_have_no_alternative() {
    let site = Site::local();
    site.write("input", "");
    stop(ready(
        site.rankrun("--checkpoint-dir snaps").script("exec 3<input; echo ready; read -r go").start(),
    ));
    site.shell("rm input; rankrun restart snaps").run().assert_fails(125, &["no earlier snapshot"]);
    let verify = "truncate -s 100 snaps/snapshot-*/part-*; rankrun inspect snaps --verify";
    site.shell(verify).run().assert_fails(125, &["no snapshot here is usable"]);
}

#[test]
fn a_job_that_hung_before_its_newest_snapshots_goes_back_to_before_the_hang() {
    let Some(_) = installed(PYTHON) else { return };
    let site = Site::local();
    let program = "import os, signal, time\nprint('ready', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.01)\n\
                   if not os.path.exists('hung'): open('hung', 'w'); print('hang', flush=True); signal.alarm(2); time.sleep(999)\n\
                   print('end')";
    site.write("hang.py", program);
    let options = "--checkpoint-dir snaps --checkpoint-every 200ms --max-restarts 2 --no-rollback hung";
    let job = ready(site.rankrun(&format!("{options} {PYTHON} hang.py")).start());
    site.rankrun("checkpoint ./snaps").run().assert_status(0);
    site.write("go", "");
    job.finish().assert_status(0).assert_says("no later than last time").assert_prints("end");
}

#[test]
fn a_rank_that_cannot_be_stopped_fails_the_snapshot_and_the_job_still_ends_when_told() {
    let site = Site::local();
    site.write(
        "stuck.c",
        "#include <unistd.h>\nint main() { if (!vfork()) write(1, \"ready\\n\", 6), pause(); }",
    );
    site.shell("cc -w -o stuck stuck.c").run().assert_ok();
    for (signal, status) in [(Signal::INT, 130), (Signal::TERM, 143)] {
        let job =
            ready(site.rankrun("--checkpoint-dir snaps --checkpoint-timeout 1s --grace 1s ./stuck").start());
        site.rankrun("checkpoint ./snaps").run().assert_fails(125, &["rank 0", "cannot be stopped"]);
        job.signal(signal);
        job.finish().assert_status(status);
        site.assert_nothing_left();
    }
}

#[test]
fn a_sleep_that_is_longer_than_each_run_comes_to_its_end() {
    let site = Site::local();
    let run = || site.rankrun("--checkpoint-dir snaps --resume --timeout 700ms sleep 2").run().status();
    assert!((0..20).map(|_| run()).any(|status| status == Some(0)));
}

#[test]
fn a_connection_to_the_outside_is_named_once_and_forbids_no_snapshot() {
    let (site, outside) = (Site::local(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let address = outside.local_addr().unwrap();
    site.write("client", format!("exec 3<>/dev/tcp/127.0.0.1/{}; {COUNTER}", address.port()));
    let mut job = ready(site.named("--name JOB --checkpoint-dir snaps bash client").start());
    let _connection = outside.accept().unwrap();
    for number in 1..3 {
        site.named("checkpoint JOB").run().assert_ok();
        count(&mut job, number);
    }
    conclude(job).assert_fails(0, &["rank 0", &address.to_string(), "resets"]);
    conclude(site.rankrun("restart snaps --force").start()).assert_ok();
}

/// Starts `command` on one host, and finishes it on another.
#[track_caller]
fn finishes_elsewhere(site: &Site, command: &str, expected: &str) {
    stop(ready(site.rankrun(&format!("--checkpoint-dir snaps -H node1 {command}")).start()));
    conclude(site.rankrun("restart snaps -H node2").start()).assert_status(0).assert_stdout(expected);
}

#[test]
fn a_default_jvm_finishes_on_another_host_and_again_there() {
    let (Some(java), Some(site)) = (installed("/usr/bin/java"), Site::cluster(2).map(Site::unprivileged))
    else {
        return;
    };
    let body = r#"System.out.println("ready"); System.in.read(); System.out.println("end");"#;
    site.write(
        "Main.java",
        format!("class Main {{ public static void main(String[] a) throws Exception {{ {body} }} }}"),
    );
    finishes_elsewhere(&site, &format!("{} Main.java", java.display()), "end\n");
    conclude(site.rankrun("restart snaps --force -H node2").start()).assert_status(0).assert_stdout("end\n");
}

#[test]
fn node_finishes_on_another_host() {
    let (Some(node), Some(site)) = (installed("/usr/bin/node"), Site::cluster(2).map(Site::unprivileged))
    else {
        return;
    };
    site.write(
        "main.js",
        "console.log('ready'); process.stdin.on('end', () => console.log('end')).resume();",
    );
    finishes_elsewhere(&site, &format!("{} main.js", node.display()), "end\n");
}

#[test]
fn a_data_loader_that_shares_batches_by_name_finishes_on_another_host() {
    let (Some(python), Some(site)) = (peer("torch/bin/python"), Site::cluster(2).map(Site::unprivileged))
    else {
        return;
    };
    let program = format!(
        "import sys, torch; torch.multiprocessing.set_sharing_strategy('file_system')\n\
         batches = iter(torch.utils.data.DataLoader(torch.arange(100), batch_size=5, num_workers=2))\n\
         total = next(batches).sum(); batches._data_queue._reader.poll(None); {WAIT}\n\
         print(int(total + sum(batch.sum() for batch in batches)))"
    );
    site.write("load.py", program);
    finishes_elsewhere(&site, &format!("{} load.py", python.display()), "4950\n");
}

#[test]
fn open_mpi_5_ranks_first_talk_to_each_other_after_a_move() {
    let Some(site) = Site::cluster(4).map(Site::unprivileged) else { return };
    let Some(()) = site.build(Mpi::OpenMpi5, "workloads/churn.c") else { return };
    let command = format!("{YIELD} -H node1:2,node2:2 ./churn 600");
    let digest = uninterrupted(&site, &command).lines().last().unwrap().to_owned();
    let mut job = site.rankrun(&format!("--checkpoint-dir snaps {command}")).start();
    job.await_output("started");
    stop(job);
    site.rankrun("restart snaps -H node3,node4").run().assert_ok().assert_prints(&digest);
}

#[test]
fn doctor_moves_a_job_between_two_hosts_and_leaves_the_directory_as_it_was() {
    let Some(site) = Site::cluster(2).map(Site::unprivileged) else { return };
    let outcome =
        site.rankrun("doctor -H node[1-2] --checkpoint-dir snaps --ssh 'ssh -o LogLevel=ERROR'").run();
    outcome.assert_ok().assert_prints("MB/s").assert_prints("saved on node1, and ran to its end on node2");
    outcome.assert_prints("Its file there was taken back");
    assert_eq!(std::fs::read_dir(site.path("snaps")).unwrap().count(), 0);

    let options = "--fabric tcp --fence ring --fanout 1";
    let outcome = site.rankrun(&format!("doctor -H node[1-2] --checkpoint-dir /tmp/snaps {options}")).run();
    outcome.assert_ok().assert_prints("ran to its end on node2").assert_prints("No file was tried");
    site.shell("rmdir /tmp/snaps").run().assert_ok();
    site.assert_nothing_left();
}

#[test]
fn ctrl_c_ends_the_storage_test_of_doctor_and_leaves_nothing() {
    let site = Site::local();
    std::fs::create_dir(site.path("snaps")).unwrap();
    let entries = || std::fs::read_dir(site.path("snaps")).unwrap().count();
    let doctor = site.rankrun("doctor --checkpoint-dir snaps").start();
    eventually("the storage test has begun", || entries() > 0);
    doctor.signal(Signal::INT);
    let outcome = doctor.finish();
    assert!(outcome.status() != Some(0) && !outcome.stdout().contains("ran to its end"), "{outcome}");
    assert_eq!(entries(), 0);
}

#[test]
fn a_job_whose_directory_another_has_taken_over_ends_and_is_not_recovered() {
    let site = Site::local();
    let job = site.rankrun("--checkpoint-dir snaps --max-restarts 3").script("echo ready; read -r go");
    let mut job = ready(job.start());
    site.write("snaps/rankrun.lease/2", "another host");
    job.await_exit();
    let outcome = job.finish();
    outcome.assert_fails(125, &["has taken", "over"]);
    assert_eq!(outcome.stdout().matches("ready").count(), 1);
}

#[test]
fn without_flock_a_directory_has_one_job_which_can_be_stopped_and_restarted() {
    let site = Site::local();
    site.build_plain("programs/no_flock.c", "-shared -fPIC");
    let rankrun = |arguments: &str| site.rankrun(arguments).env("LD_PRELOAD", site.path("no_flock"));
    let mut job = ready(rankrun("--checkpoint-dir snaps").script(COUNTER).start());
    assert_eq!(site.read("snaps/rankrun.lease/1"), "", "the holder has named a lock");
    job.send("one\n");
    job.await_output("1 one");
    rankrun("--checkpoint-dir snaps --resume")
        .script(COUNTER)
        .run()
        .assert_fails(125, &["in use by another job"]);
    rankrun("checkpoint snaps --term").run().assert_ok();
    job.finish().assert_status(75);
    let mut job = rankrun("restart snaps").start();
    job.send("two\n");
    conclude(job).assert_ok().assert_stdout("2 two\nend\n");
}

#[test]
fn a_job_that_wakes_after_another_has_taken_its_directory_over_makes_no_file() {
    let site = Site::local();
    let script = "echo ready; until [ -e go ]; do sleep 0.1; done; : >late; sleep 600";
    let mut job = ready(site.rankrun("--checkpoint-dir snaps").script(script).start());
    let daemon = site.process(|process| process.is_daemon());
    daemon.signal(Signal::STOP);
    site.write("snaps/rankrun.lease/2", "another host");
    site.write("go", "");
    // This is the suspension itself, and as short as a daemon takes for one.
    std::thread::sleep(std::time::Duration::from_secs(10));
    daemon.signal(Signal::CONT);
    job.await_exit();
    job.finish().assert_fails(125, &["has taken", "over"]);
    assert!(!site.path("late").exists());
}

#[test]
fn a_job_whose_output_was_lost_does_not_count_as_finished() {
    let site = Site::local();
    let first = site.shell("rankrun --checkpoint-dir snaps echo result >/dev/full").run();
    assert!(matches!(first.status(), Some(75 | 125)), "{first}");
    let second = site.rankrun("--checkpoint-dir snaps --resume echo result").run();
    second.assert_ok();
    assert!(!second.stderr().contains("to its end"), "{second}");
}
