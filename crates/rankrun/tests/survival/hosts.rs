//! Jobs on several hosts that go on on others.

use testkit::{Job, Mpi, Process, Signal, Site, installed, peer};

use crate::recovery::stall_a_snapshot;
use crate::{Named, conclude, count, counter, stop, uninterrupted};

/// Each host of the test bed believes that it has the machine's cores to itself, so its ranks would spin.
pub const YIELD: &str = "-x OMPI_MCA_mpi_yield_when_idle=1";

fn hosts_of(site: &Site) -> Vec<String> {
    let ranks = site.named("ps JOB --json").run().json();
    ranks.as_array().unwrap().iter().map(|rank| rank["host"].as_str().unwrap().to_owned()).collect()
}

/// Stops `command` on two hosts, crashes those, and has it end on two others, and on one.
fn outlive(site: &Site, ranks: u32, command: &str) {
    let command = format!("-n {ranks} -H node[1-2] {command}");
    let expected = uninterrupted(site, &command);
    let mut job = site.rankrun(&format!("--checkpoint-dir snaps {command}")).start();
    job.await_output("step 100\n");
    let first = stop(job);
    site.testbed("crash node1");
    site.testbed("crash node2");
    for hosts in ["node[3-4]", "node3"] {
        let second = site.rankrun(&format!("restart snaps --force -H {hosts}")).run();
        assert_eq!(first.stdout() + second.assert_ok().stdout(), expected);
    }
    site.assert_nothing_left();
}

fn churn(mpi: Mpi) {
    let Some(site) = Site::cluster(4).map(Site::unprivileged) else { return };
    let Some(()) = site.build(mpi, "workloads/churn.c") else { return };
    outlive(&site, 4, &format!("{YIELD} ./churn 1000 2"));
}

#[test]
fn open_mpi_4_outlives_its_hosts() {
    churn(Mpi::OpenMpi4);
}

#[test]
fn open_mpi_5_outlives_its_hosts() {
    churn(Mpi::OpenMpi5);
}

#[test]
fn mpich_5_outlives_its_hosts() {
    churn(Mpi::Mpich5);
}

#[test]
fn pytorch_outlives_its_hosts() {
    let (Some(site), Some(python)) = (Site::cluster(4), peer("torch/bin/python")) else { return };
    site.copy("workloads/ddp.py");
    outlive(
        &site,
        2,
        &format!("-x TORCHINDUCTOR_CACHE_DIR=cache {} ddp.py --steps 400 --sleep 0.005", python.display()),
    );
}

#[test]
fn a_fence_that_some_hosts_have_joined_goes_on_elsewhere() {
    for algorithm in ["tree", "ring", "bruck"] {
        let Some(site) = Site::cluster(4) else { return };
        let Some(()) = site.build(Mpi::OpenMpi5, "workloads/hello.c") else { return };
        let options = format!("-v -H node[1-3] --fence {algorithm} --fanout 2 --checkpoint-dir snaps");
        let mut job = site.rankrun(&options).script("[ $RANK != 0 ] || read -r _; exec ./hello").start();
        job.await_message("waits in a fence");
        stop(job);
        conclude(site.rankrun("restart snaps -H node[2-4]").start())
            .assert_ok()
            .assert_stdout("ranks=3 sum=3\n");
    }
}

#[test]
fn parts_travel_where_the_directory_is_not_shared() {
    let Some(site) = Site::cluster(3).map(Site::unprivileged) else { return };
    let Some(()) = site.build(Mpi::OpenMpi4, "workloads/churn.c") else { return };
    let command = "-H head,node1,node2 ./churn 1000 12";
    let mut job = site.rankrun(&format!("--checkpoint-dir /tmp/snaps {command}")).start();
    job.await_output("step 100\n");
    let first = stop(job);
    site.rankrun("inspect /tmp/snaps --verify").run().assert_ok();
    site.rankrun("inspect /tmp/snaps").on("node1").run().assert_status(125);
    let second = site.shell("rankrun restart /tmp/snaps -H node2,node3 && rm -r /tmp/snaps").run();
    assert_eq!(first.stdout() + second.assert_ok().stdout(), uninterrupted(&site, command));
    site.assert_nothing_left();
}

#[test]
fn a_host_with_another_library_is_refused_by_name_before_anything_runs() {
    let Some(site) = Site::cluster(3) else { return };
    stop(counter(&site, "-H node[1-2] --stdin all"));
    site.prepare("node3", "mount --bind /bin/bash \"$(readlink -f /bin/sh)\"");
    site.rankrun("restart snaps -H node1,node3")
        .run()
        .assert_fails(125, &["cannot restart on node3", "dash"]);
    site.assert_nothing_left();
}

#[test]
fn a_move_loses_and_repeats_no_output_however_often_it_is_made() {
    let Some(site) = Site::cluster(4).map(Site::unprivileged) else { return };
    site.write_script(
        "chatter",
        r#"i=0; until [ -e enough ]; do i=$((i + 1)); echo $i; done; echo "last $i""#,
    );
    let options = "--label --checkpoint-dir snaps -H node[1-2] --spare node4";
    let mut job =
        site.shell(&format!("exec rankrun --name {} {options} ./chatter >out", site.job_name())).start();
    testkit::eventually("it runs", || site.path("out").metadata().is_ok_and(|file| file.len() > 0));
    for (options, hosts) in [
        ("--off node1 --onto node3", ["node3", "node2"]),
        ("--off node2", ["node3", "node4"]),
        ("--off node3", ["node4", "node4"]),
    ] {
        site.named(&format!("migrate JOB {options}")).run().assert_ok();
        assert_eq!(hosts_of(&site), hosts);
    }
    assert!(
        job.is_running()
            && site.processes().iter().all(|process| ["head", "node4"].contains(&&*process.host))
    );
    site.write("enough", "");
    job.finish().assert_ok();
    for label in ["[0] ", "[1] "] {
        let output = site.read("out");
        let lines: Vec<_> = output.lines().filter_map(|line| line.strip_prefix(label)).collect();
        let expected =
            (1..lines.len()).map(|number| number.to_string()).chain([format!("last {}", lines.len() - 1)]);
        assert!(expected.eq(lines.iter().copied()));
    }
    site.assert_nothing_left();
}

#[test]
fn if_a_move_fails_the_job_goes_on_where_it_was() {
    let Some(site) = Site::cluster(2) else { return };
    let mut job = counter(&site, "-H node1 --start-timeout 5");
    site.prepare("node2", "mount --bind /bin/bash \"$(readlink -f /bin/sh)\"");
    let refusals: [(&str, &[&str]); 4] = [
        ("--off node2", &["no ranks on node2"]),
        ("--off node1", &["no host", "--onto"]),
        ("--off node1 --onto nowhere", &["stays where it is", "nowhere"]),
        ("--off node1 --onto node2", &["goes on where it was", "cannot restart on node2"]),
    ];
    for (number, (options, words)) in (1..).zip(refusals) {
        site.named(&format!("migrate JOB {options}")).run().assert_fails(125, words);
        count(&mut job, number);
        assert_eq!(hosts_of(&site), ["node1"]);
    }
    conclude(job).assert_status(0).assert_stdout("ready\n1 word1\n2 word2\n3 word3\n4 word4\nend\n");
}

#[test]
fn hpcc_succeeds_after_a_move() {
    let (Some(site), Some(input)) =
        (Site::cluster(3), installed("/usr/share/doc/hpcc/examples/_hpccinf.txt"))
    else {
        return;
    };
    site.write("hpccinf.txt", std::fs::read(input).unwrap());
    let job = site
        .named(&format!("--name JOB -n 4 -H node[1-2] --spare node3 --checkpoint-dir snaps {YIELD} hpcc"))
        .start();
    testkit::eventually("it has begun", || site.path("hpccoutf.txt").exists());
    site.named("migrate JOB --off node2").run().assert_ok();
    job.finish().assert_ok();
    assert_eq!(site.read("hpccoutf.txt").matches("\nSuccess=1\n").count(), 1);
}

/// Rank 1 connects to rank 0, at the address that it was given at the start, and relays its stdin.
const CALLER: &str = r#"
import os, socket, sys
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    listener = socket.create_server(address)
    print("ready", flush=True)
    for line in listener.accept()[0].makefile():
        print(line, end="", flush=True)
else:
    first = input()
    with socket.create_connection(address) as connection:
        connection.sendall(f"{first}\n".encode())
        for line in sys.stdin:
            connection.sendall(line.encode())
"#;

#[test]
fn a_restarted_jobs_data_passes_through_no_relay_and_no_trapped_call() {
    let Some(site) = Site::cluster(4) else { return };
    let mut job =
        site.rankrun("--stdin 1 -H node[1-2] --checkpoint-dir snaps python3 -c").args([CALLER]).start();
    job.await_output("ready");
    stop(job);
    let mut job = site.rankrun("restart snaps -H node[3-4]").start();
    let relay = |job: &mut Job, word: &str| {
        job.send(&format!("{word}\n"));
        job.await_output(word);
    };
    relay(&mut job, "connected");

    // The connection's two ends belong to the ranks, and it works while whatever answers trapped calls is stopped.
    for (host, peer) in [("node3", "10.77.0.4"), ("node4", "10.77.0.3")] {
        site.shell(&format!("ss -Htnp dst {peer}")).on(host).run().assert_prints("((\"python3\"");
    }
    let is_init = |pid: &rustix::process::Pid| {
        Process::read("", pid.as_raw_pid())
            .and_then(|process| process.status("NSpid"))
            .is_some_and(|pids| pids.ends_with("\t1"))
    };
    let keepers = site.processes().into_iter().filter(Process::is_keeper);
    let children =
        keepers.flat_map(|keeper| sys::family::children(rustix::process::Pid::from_raw(keeper.pid).unwrap()));
    let supervisors: Vec<_> = children.filter(is_init).collect();
    assert_eq!(supervisors.len(), 2);
    supervisors.iter().for_each(|&pid| sys::signal::send(pid, libc::SIGSTOP).unwrap());
    relay(&mut job, "direct");
    // Python asks a socket for its addresses as it collects it.
    supervisors.iter().for_each(|&pid| sys::signal::send(pid, libc::SIGCONT).unwrap());
    conclude(job).assert_ok();
}

#[test]
fn a_move_and_a_checkpoint_can_share_a_snapshot_and_ctrl_c_ends_the_wait_for_them() {
    let Some(site) = Site::cluster(2) else { return };
    let mut job = counter(&site, "-H node2");
    let (keeper, first) = stall_a_snapshot(&site, || site.named("checkpoint JOB").start());
    let [mover, second] = ["migrate JOB --off node2 --onto node1", "checkpoint JOB"].map(|command| {
        let mut caller = site.named(command).start();
        caller.await_message("will follow");
        caller
    });
    mover.signal(Signal::INT);
    mover.finish().assert_status(130);
    keeper.signal(Signal::CONT);
    first.finish().assert_ok().assert_prints("snapshot 1 ");
    second.finish().assert_status(0).assert_prints("snapshot 2 ");
    count(&mut job, 1);
    assert_eq!(site.named("ps JOB --json").run().json()[0]["host"], "node1");
    conclude(job).assert_status(0);
}
