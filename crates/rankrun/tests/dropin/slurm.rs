//! Inside real Slurm, on hosts where ssh cannot be used.

use testkit::{Launch, Mpi, Signal, Site, eventually, installed, require_root, retry};

use crate::digest;

fn slurm(nodes: u32) -> Option<Site> {
    slurm_with(nodes, "linuxproc")
}

fn slurm_with(nodes: u32, proctrack: &str) -> Option<Site> {
    installed("/usr/sbin/slurmctld")?;
    if proctrack == "cgroup" {
        installed("/sys/fs/cgroup/freezer/tasks")?;
    }
    let site = Site::cluster_with(nodes, &format!("--slurm={proctrack}"))?;
    std::fs::write(site.bed_file("ssh_config"), "ProxyCommand false\n").unwrap();
    Some(site)
}

/// Returns the job's number.
fn submit(site: &Site, line: &str) -> String {
    site.shell(&format!("sbatch --parsable {line}")).run().assert_ok().stdout().trim().to_owned()
}

fn await_text(site: &Site, file: &str, text: &str, count: usize) {
    retry(|| {
        let out = std::fs::read_to_string(site.path(file)).unwrap_or_default();
        (out.matches(text).count() >= count)
            .then_some(())
            .ok_or(format!("wanted {text:?} {count} times in:\n{out}"))
    });
}

#[test]
fn hosts_and_slots_come_from_the_allocation_and_daemons_start_through_one_srun() {
    let Some(site) = slurm(4) else { return };
    let Some(()) = site.build(Mpi::OpenMpi4, "workloads/hello.c") else { return };
    let show = "sh -c 'echo $RANK $SLURM_PROCID $(hostname)'";
    let expected = site
        .shell("salloc -Q -N3 -n7 srun sh -c 'echo $SLURM_PROCID $SLURM_PROCID $(hostname)'")
        .run()
        .lines();
    site.shell(&format!("salloc -Q -N3 -n7 rankrun {show}")).run().assert_ok().assert_lines(&expected);
    site.shell("salloc -Q -N4 rankrun --fanout 1 sh -c './hello; [ $RANK != 0 ] || squeue -hs -o %j'")
        .run()
        .assert_ok()
        .assert_lines(["rankrun", "ranks=4 sum=6"]);
    site.shell("sbatch -Q --wait -N3 -n6 -c2 -o out --wrap 'rankrun ./hello' && cat out")
        .run()
        .assert_ok()
        .assert_stdout("ranks=6 sum=15\n");
    site.shell("salloc -Q -N2 rankrun -H node2 sh -c 'exit 3'").run().assert_fails(3, &["rank 0 on node2"]);
    // One task of a step does not take the whole allocation for itself.
    site.shell("salloc -Q -N2 srun rankrun hostname").run().assert_ok().assert_lines(["node1", "node2"]);
    // Its only task does, as in `srun --pty bash`.
    site.shell("salloc -Q -N2 srun -N1 -n1 rankrun hostname")
        .run()
        .assert_ok()
        .assert_lines(["node1", "node2"]);
    site.assert_nothing_left();
}

#[test]
fn the_directory_of_a_job_that_slurm_has_suspended_is_not_taken_over() {
    let Some(site) = slurm(1) else { return };
    site.write_script("job", "echo ready; until [ -e enough ]; do sleep 0.1; done; echo finished");
    let job = submit(&site, "-o out --wrap 'rankrun --checkpoint-dir snaps ./job'");
    await_text(&site, "out", "ready", 1);
    // The bed's hosts share a kernel, whose flock would settle it.
    site.write("snaps/rankrun.lease/1", "another boot");
    site.shell(&format!("scontrol suspend {job}")).run().assert_ok();
    // This proctrack misses the root daemon, which would renew the lease. The default one freezes everything.
    let daemons = Vec::from_iter(site.processes().into_iter().filter(|process| process.is_daemon()));
    daemons.iter().for_each(|daemon| daemon.signal(Signal::STOP));
    let refusal = site.rankrun("--checkpoint-dir snaps --resume ./job").run();
    refusal.assert_fails(125, &["Slurm has suspended", &format!("scancel {job}")]);
    site.write("enough", "");
    daemons.iter().for_each(|daemon| daemon.signal(Signal::CONT));
    site.shell(&format!("scontrol resume {job}")).run().assert_ok();
    await_text(&site, "out", "finished", 1);
}

#[test]
fn slurm_sends_rankrun_to_nodes_that_lack_it() {
    let Some(site) = slurm(2) else { return };
    let script = "cp \"$(command -v rankrun)\" /tmp/rankrun && PATH=/usr/bin salloc -Q -N2 /tmp/rankrun hostname; rm /tmp/rankrun";
    site.shell(script).run().assert_ok().assert_lines(["node1", "node2"]);
    site.assert_nothing_left();
}

#[test]
fn the_allocations_of_pbs_lsf_and_grid_engine_are_read() {
    let site = Site::local();
    site.write("pbs", "a\na\nb\n");
    site.write("sge", "a 2 all.q@a UNDEFINED\nb 1 all.q@b UNDEFINED\n");
    for (name, value) in [("PBS_NODEFILE", "pbs"), ("LSB_MCPU_HOSTS", "a 2 b 1"), ("PE_HOSTFILE", "sge")] {
        let placed = site.rankrun("--dry-run --json true").env(name, value).run().json();
        assert_eq!(
            Vec::from_iter(
                placed["ranks"].as_array().unwrap().iter().map(|rank| rank["host"].as_str().unwrap())
            ),
            ["a", "a", "b"]
        );
    }
}

#[test]
fn the_example_script_takes_a_job_through_a_cancel_a_preemption_and_a_time_limit() {
    let Some(site) = slurm(4) else { return };
    let Some(()) = site.build(Mpi::OpenMpi5, "workloads/churn.c") else { return };
    let expected = digest(&site, "-n 4 ./churn 2500");
    site.copy("../examples/slurm-job.sh");
    site.write_script("solver", "./churn 2500 && until [ -e enough ]; do sleep 0.1; done");
    let submit = |options: &str, more: &str| {
        submit(&site, &format!("-n4 -o out {options} slurm-job.sh -v {more} ./solver"))
    };
    let seen = |text: &str, count: usize| await_text(&site, "out", text, count);

    // Slurm signals every process of the job.
    let job = submit("-w node[1-2]", "");
    seen("step 100\n", 1);
    site.shell(&format!("scancel {job}")).run().assert_ok();
    seen("saved the job", 1);

    // As at the start of a preemption, it signals all but the launcher.
    let job = submit("-w node[2-4]", "");
    seen("ranks run", 2);
    site.shell(&format!("scancel --signal TERM {job}")).run().assert_ok();
    seen("saved the job", 2);
    site.shell(&format!("scancel {job}")).run();

    let job = submit("-w node[3-4] --time 1", "--checkpoint-margin 56");
    seen("the allocation ends in", 1);
    site.write("enough", "");
    // Slurm would keep a job that is requeued waiting for two minutes. Its nodes refuse it within the same second.
    let hurry = format!(
        "since=$(squeue -h -t pending -j {job} -o %V | grep .) && (($(date +%s) > $(date -d $since +%s) + 2)) &&
        scontrol update job {job} TimeLimit=20 StartTime=now"
    );
    eventually("it is requeued", || site.shell(&hurry).run().status() == Some(0));
    eventually("it has finished", || site.path("snapshots/rankrun.finished").exists());

    let out = site.read("out");
    assert_eq!(
        (out.lines().filter(|line| *line == "started").count(), out.matches(&expected).count()),
        (1, 1),
        "{out}"
    );
    site.assert_nothing_left();
}

#[test]
fn a_whole_script_outlasts_its_time_limit() {
    let Some(site) = slurm_with(4, "cgroup") else { return };
    let Some(()) = site.build(Mpi::OpenMpi4, "workloads/hello.c") else { return };
    site.write_script(
        "job.sh",
        r#"mpirun -np $SLURM_NTASKS ./hello >>results
        ./hello >>results
        rankrun sh -c 'until [ -e enough ]; do sleep 0.1; done; hostname' | sort >>results
        mpirun ./hello >>results"#,
    );
    let line = "--wrap 'rankrun --script --checkpoint-dir snaps --resume $MARGIN ./job.sh'";
    submit(
        &site,
        &format!(
            "-n4 --ntasks-per-node 2 -w node[1-2] -o out --time 1 --export 'ALL,MARGIN=--checkpoint-margin 54' {line}"
        ),
    );
    await_text(&site, "out", "saved the job", 1);
    site.write("enough", "");
    site.shell(&format!("sbatch -Q --wait -n4 -w node[3-4] -o out {line}")).run().assert_ok();
    let expected = "ranks=4 sum=6\nranks=1 sum=0\nnode1\nnode1\nnode2\nnode2\nranks=4 sum=6\n";
    assert_eq!(site.read("results"), expected, "{}", site.read("out"));
    site.assert_nothing_left();
}

#[test]
fn jobs_that_run_at_once_in_an_allocation_spread_over_its_nodes() {
    let Some(site) = slurm(2) else { return };
    // Each stays until all have begun.
    site.write_script(
        "rank",
        "hostname >$1.$RANK; until [ $(cat [a-c].? | wc -l) = 6 ]; do sleep 0.05; done",
    );
    let jobs = "for job in a b c; do rankrun -n 2 ./rank $job & done; wait; for job in a b c; do cat $job.? | xargs; done";
    site.write_script("jobs", jobs);
    let placed = site.shell("salloc -Q -N2 --ntasks-per-node 2 ./jobs").run();
    placed.assert_ok().assert_lines(["node1 node1", "node1 node1", "node2 node2"]);
    site.assert_nothing_left();
}

#[test]
fn a_signal_for_the_steps_takes_one_snapshot() {
    let Some(site) = slurm(3) else { return };
    let wrap = "rankrun --checkpoint-dir snaps --checkpoint-signal USR1 sh -c \"echo up; sleep 999\"";
    let job = submit(&site, &format!("-N3 -o out --wrap '{wrap}'"));
    await_text(&site, "out", "up\n", 3);
    site.shell(&format!("scancel --signal USR1 {job}")).run().assert_ok();
    eventually("there is a snapshot", || site.path("snaps/snapshot-000001/manifest").exists());
    site.shell("rankrun checkpoint snaps --term").run().assert_ok().assert_prints("snapshot 2 ");
}

#[test]
fn ranks_on_the_launchers_node_are_in_the_step_unless_they_belong_beside_it() {
    let Some(site) = slurm_with(2, "cgroup") else { return };
    site.write_script("step", "echo $(hostname) $(sed -n 's|.*:freezer:.*/step_||p' /proc/self/cgroup)");
    for (options, command, lines) in [
        ("-N2", "rankrun ./step", &["node1 0", "node2 0"][..]),
        ("-N2", "rankrun --checkpoint-dir snaps ./step", &["node1 0", "node2 0"]),
        ("-N1", "rankrun ./step", &["node1 0"]),
        ("-N2", "rankrun -H localhost,node1 ./step", &["node1 0", "node1 0"]),
        ("-N2", "srun -N1 -n1 rankrun ./step", &["node1 1", "node2 1"]),
        ("-N2", "srun rankrun ./step", &["node1 0", "node2 0"]),
        ("-N1", "rankrun rankrun ./step", &["node1 0"]),
        ("-N1", "rankrun --ssh ssh ./step", &["node1 batch"]),
        ("-N1", "APPTAINER_CONTAINER=image rankrun ./step", &["node1 batch"]),
    ] {
        let job = submit(&site, &format!("{options} -o out-%j --wrap '{command}'"));
        eventually("it has ended", || site.shell("squeue -h").run().stdout().is_empty());
        site.shell(&format!("cat out-{job}")).run().assert_lines(lines);
    }
    site.assert_nothing_left();
}

#[test]
fn a_step_has_its_own_credentials_and_the_launchers_node_keeps_the_scripts_gpus() {
    let Some(site) = slurm(2) else { return };
    // As Slurm's plugins do, in the step alone.
    site.write_script("prolog", "echo export CUDA_VISIBLE_DEVICES=0,1; echo export SLINGSHOT_VNIS=9");
    site.write_script("show", "echo $(hostname) $CUDA_VISIBLE_DEVICES $SLINGSHOT_VNIS");
    let script = "SLURM_TASK_PROLOG=$PWD/prolog CUDA_VISIBLE_DEVICES=1 SLINGSHOT_VNIS=4 rankrun ./show";
    site.shell(&format!("sbatch -Q --wait -N2 -o out --wrap '{script}' && cat out"))
        .run()
        .assert_ok()
        .assert_lines(["node1 1 9", "node2 0,1 9"]);
}

/// Ends one job in each of Slurm's ways, and has it carry on each time.
fn is_saved_however_slurm_ends_it(proctrack: &str) {
    let Some(site) = slurm_with(3, proctrack).map(Site::unprivileged) else { return };
    site.copy("../examples/slurm-job.sh");
    site.write_script("solver", "echo started; until [ -e enough ]; do sleep 0.2; done; echo done $RANK");
    let endings = [
        ("node[1-2]", "scancel JOB"),
        ("node[2-3]", "sbatch -Q --wait -p urgent -N3 --exclusive -o /dev/null --wrap true"),
        ("node3", "scancel --signal TERM JOB"),
        // The limit comes without warning, as when an administrator shortens it.
        ("node[1-2]", "scontrol update job JOB EndTime=now"),
    ];
    for (round, (nodes, ending)) in (1..).zip(endings) {
        let job =
            submit(&site, &format!("--no-requeue -n2 -w {nodes} -t 60 -o out slurm-job.sh -v ./solver"));
        await_text(&site, "out", "ranks run", round);
        await_text(&site, "out", "started\n", 2);
        site.shell(&ending.replace("JOB", &job)).run().assert_ok();
        await_text(&site, "out", "saved the job", round);
        eventually("it has ended", || site.shell("squeue -h").run().stdout().is_empty());
    }
    site.write("enough", "");
    site.shell("sbatch -Q --wait -n2 -o out slurm-job.sh ./solver").run().assert_ok();
    site.shell("grep -E '^(started|done)' out")
        .run()
        .assert_lines(["started", "started", "done 0", "done 1"]);
    site.assert_nothing_left();
}

#[test]
fn a_job_is_saved_however_slurm_ends_it_with_proctrack_cgroup() {
    is_saved_however_slurm_ends_it("cgroup");
}

#[test]
fn a_job_is_saved_however_slurm_ends_it_with_proctrack_pgid() {
    is_saved_however_slurm_ends_it("pgid");
}

#[test]
fn a_job_is_saved_however_slurm_ends_it_with_proctrack_linuxproc() {
    is_saved_however_slurm_ends_it("linuxproc");
}

#[test]
fn a_signal_for_the_steps_reaches_each_rank_once_under_every_proctrack() {
    for proctrack in ["cgroup", "pgid", "linuxproc"] {
        let Some(site) = slurm_with(2, proctrack) else { continue };
        site.build_plain("programs/warned.c", "");
        for (nodes, options) in [(2, ""), (1, ""), (2, "--checkpoint-dir snaps")] {
            let job = submit(&site, &format!("-N{nodes} -o out-%j --wrap 'rankrun {options} ./warned'"));
            let out = format!("out-{job}");
            await_text(&site, &out, "ready\n", nodes);
            for (signal, word) in
                [("USR1", "User defined signal 1"), ("INT", "Interrupt"), ("USR2", "User defined signal 2")]
            {
                site.shell(&format!("scancel --signal {signal} {job}")).run().assert_ok();
                await_text(&site, &out, word, nodes);
            }
            eventually("it has ended", || site.shell("squeue -h").run().stdout().is_empty());
            assert_eq!(site.read(&out).lines().count(), 4 * nodes, "{proctrack}: {}", site.read(&out));
        }
        site.assert_nothing_left();
    }
}

/// Slurm has that setting from 23.11 on, so this test signals in its place: as root, and each process.
#[test]
fn a_job_is_saved_where_slurm_signals_every_process() {
    // Not `nobody`, as which root appears to a restarted rank.
    const USER: u32 = 4711;
    let Some(()) = require_root() else { return };
    let site = Site::local();
    site.write("cgroup.conf", "SignalChildrenProcesses=yes\n");
    site.write_script("squeue", "echo 7 NONE");
    // Its own SIGTERM has to arrive, in a user namespace too.
    let solver = "echo started; until [ -e enough ]; do sleep 0.1 || echo hit; echo step >&2; done
        sleep 999 & kill $!; wait $!; unshare -U --map-user=7 --map-group=7 sh -c 'sleep 999 & kill $!; wait $!'; echo done $?";
    site.write_script("solver", solver);
    site.shell(&format!("chown -R {USER} . ../home ../tmp")).run().assert_ok();
    let start = || {
        let line = "-n 2 --name job --ssh ssh --checkpoint-dir snaps --resume ./solver";
        with_mock_slurm(&site, "localhost", line)
            .env("SLURM_CONF", site.path("slurm.conf"))
            .user(USER)
            .start()
    };
    let mut printed = String::new();
    for round in 0..3 {
        let mut job = start();
        job.await_until("both ranks run", |so_far| so_far.stderr().matches("step").count() > 8);
        if round == 1 {
            site.rankrun("checkpoint job").user(USER).run().assert_ok();
            let stacks = site.rankrun("stacks job").user(USER).run();
            assert!(!stacks.assert_ok().stdout().contains("not allowed"), "{}", stacks.stdout());
        }
        // The ranks get it first, so that nothing but the shield can save them.
        let (ours, theirs): (Vec<_>, Vec<_>) =
            site.processes().into_iter().partition(|it| it.name == "rankrun");
        let pids = theirs.iter().chain(&ours).filter(|it| !it.is_daemon()).map(|it| it.pid.to_string());
        site.shell(&format!("kill -TERM {}", Vec::from_iter(pids).join(" "))).run();
        printed += &job.finish().assert_status(75).assert_says("saved the job").stdout();
    }
    site.write("enough", "");
    printed += &start().finish().assert_ok().stdout();
    assert_eq!(printed, "started\nstarted\ndone 143\ndone 143\n");
    site.assert_nothing_left();
}

#[test]
fn each_task_of_an_array_has_its_own_snapshots_and_requeues_only_itself() {
    let Some(site) = slurm(2) else { return };
    site.copy("../examples/slurm-job.sh");
    site.write_script("solver", "echo up $SLURM_ARRAY_TASK_ID; exec sleep 999");
    let array = submit(&site, "--array 4-5 -o out slurm-job.sh ./solver");
    await_text(&site, "out", "up ", 2);
    // The last task is the one that has the array's own number.
    site.shell("rankrun checkpoint snapshots-5 --term").run().assert_ok();
    let tasks = || site.shell("squeue -h -r -o '%K %T'").run().lines();
    eventually("it is requeued", || tasks().contains(&"5 PENDING".into()));
    assert_eq!(tasks(), ["4 RUNNING", "5 PENDING"]);
    site.shell(&format!("scancel {array}")).run().assert_ok();
}

#[test]
fn a_task_of_an_array_does_not_take_anothers_work_for_its_own() {
    let site = Site::local();
    let task = |index| {
        site.rankrun("--checkpoint-dir snaps --resume echo ran").env("SLURM_ARRAY_TASK_ID", index).run()
    };
    task("4").assert_ok().assert_stdout("ran\n");
    task("5").assert_fails(125, &["is for task 4 of a Slurm array, and this is task 5"]);
    task("4").assert_fails(0, &["already run to its end"]);

    site.shell("rm -r snaps; rankrun --checkpoint-dir snaps --resume echo ran").run().assert_ok();
    task("4").assert_fails(125, &["is for a job outside any Slurm array, and this is task 4"]);
}

#[test]
fn the_tasks_that_follow_a_cancelled_one_do_their_own_work() {
    let Some(site) = slurm(2) else { return };
    site.copy("../examples/slurm-job.sh");
    let solver = "task=$SLURM_ARRAY_TASK_ID; echo up $task; [ $task != 0 ] || sleep 999; echo result $task";
    site.write_script("solver", solver);
    let array = submit(&site, "--array 0-2%1 -o out.%a slurm-job.sh ./solver");
    await_text(&site, "out.0", "up 0", 1);
    site.shell(&format!("scancel {array}_0")).run().assert_ok();
    for task in 1..=2 {
        await_text(&site, &format!("out.{task}"), "result", 1);
        assert_eq!(site.read(&format!("out.{task}")), format!("up {task}\nresult {task}\n"));
    }
    site.rankrun("inspect snapshots-0").run().assert_ok().assert_prints("complete");
}

#[test]
fn under_pbs_each_daemon_attaches_its_session_to_the_job() {
    let Some(site) = Site::cluster(2) else { return };
    site.write("nodes", "node1\nnode2\n");
    // A host that PBS turns away is used all the same.
    site.write_script(
        "pbs/pbs_attach",
        "echo $1 $2 $3 $(ps -o sid= -p $4) >$(dirname $0)/$(hostname); [ $(hostname) = node1 ]",
    );
    let run = |launcher, options| {
        let check = "echo -j $PBS_JOBID -p $(ps -o sid= -p $$) | cmp -s - pbs/$(hostname) && hostname; true";
        let job = site.shell(&format!("PATH=pbs:$PATH rankrun {options} sh -c '{check}'")).on(launcher);
        job.envs([("PBS_NODEFILE", "nodes"), ("PBS_JOBID", "12[3].server")]).run()
    };
    run("head", "").assert_ok().assert_lines(["node1", "node2"]);
    run("node1", "").assert_ok().assert_lines(["node1", "node2"]);
    // There PBS would end them before they are saved.
    run("node1", "--checkpoint-dir snaps").assert_ok().assert_lines(["node2"]);
}

/// Runs rankrun in job 7 of a Slurm whose commands are scripts in the site's directory.
fn with_mock_slurm<'a>(site: &'a Site, nodes: &str, line: &str) -> Launch<'a> {
    site.shell(&format!("PATH=$PWD:$PATH exec rankrun {line}"))
        .env("SLURM_JOB_ID", "7")
        .env("SLURM_JOB_NODELIST", nodes)
}

#[test]
fn srun_gets_a_node_list_that_every_slurm_reads_and_none_of_the_users_step_settings() {
    let site = Site::local();
    site.write_script("srun", "echo $3 $SLURM_CPUS_PER_GPU $SRUN_OUTPUT $SLURM_GPU_BIND $SLURM_TRES_BIND $SLURM_MEM_BIND $SLURM_EXTERNAL_LAUNCHER >asked");
    let asked = |each: &str| {
        with_mock_slurm(&site, "n1-ib,n2-ib,m[1-2]", "true")
            .envs([("SLURM_CPUS_PER_GPU", "4"), ("SRUN_OUTPUT", "log"), ("SLURM_TRES_PER_TASK", each)])
            .envs([
                ("SLURM_GPU_BIND", "single:1"),
                ("SLURM_TRES_BIND", "gpu:single:1"),
                ("SLURM_MEM_BIND", "local"),
            ])
            .run()
            .assert_fails(125, &["srun ended early"]);
        site.read("asked")
    };
    assert_eq!(asked("cpu=2"), "--nodelist=n1-ib,n2-ib,m[1-2]\n");
    assert_eq!(asked("cpu=2,gres/gpu=1"), "--nodelist=n1-ib,n2-ib,m[1-2] 1\n");
}

#[test]
fn a_job_of_an_array_is_saved_at_its_own_limit_though_slurm_has_stopped_answering() {
    let site = Site::local();
    let squeue = r#"[ ! "$SQUEUE_STATES" ] && mkdir asked && printf '70 NONE\n7 %s\n' $(($(date +%s) + 2))"#;
    site.write_script("squeue", squeue);
    with_mock_slurm(&site, "localhost", "--checkpoint-dir snaps sleep 999")
        .env("SQUEUE_STATES", "PENDING")
        .run()
        .assert_status(75)
        .assert_says("saved the job");
}
