//! Inside real Slurm, on hosts where ssh cannot be used.

use testkit::{Launch, Mpi, Site, eventually, installed};

use crate::digest;

fn slurm(nodes: u32) -> Option<Site> {
    installed("/usr/sbin/slurmctld")?;
    let site = Site::cluster_with(nodes, "--slurm")?;
    std::fs::write(site.bed_file("ssh_config"), "ProxyCommand false\n").unwrap();
    Some(site)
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
        let line = format!("sbatch --parsable -n4 -o out {options} slurm-job.sh -v {more} ./solver");
        site.shell(&line).run().assert_ok().stdout().trim().to_owned()
    };
    let seen = |text: &str, count: usize| {
        eventually(&format!("{text:?} came {count} times"), || {
            std::fs::read_to_string(site.path("out")).is_ok_and(|out| out.matches(text).count() >= count)
        });
    };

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
fn a_signal_for_the_steps_takes_one_snapshot() {
    let Some(site) = slurm(3) else { return };
    let wrap = "rankrun --checkpoint-dir snaps --checkpoint-signal USR1 sh -c \"echo up; sleep 999\"";
    let job = site
        .shell(&format!("sbatch --parsable -N3 -o out --wrap '{wrap}'"))
        .run()
        .assert_ok()
        .lines()
        .remove(0);
    eventually("the ranks run", || {
        std::fs::read_to_string(site.path("out")).is_ok_and(|out| out == "up\n".repeat(3))
    });
    site.shell(&format!("scancel --signal USR1 {job}")).run().assert_ok();
    eventually("there is a snapshot", || site.path("snaps/snapshot-000001/manifest").exists());
    site.shell("rankrun checkpoint snaps --term").run().assert_ok().assert_prints("snapshot 2 ");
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
    site.write_script("srun", "echo $3 $SLURM_CPUS_PER_GPU $SRUN_OUTPUT $SLURM_EXTERNAL_LAUNCHER >asked");
    let asked = |each: &str| {
        with_mock_slurm(&site, "n1-ib,n2-ib,m[1-2]", "true")
            .envs([("SLURM_CPUS_PER_GPU", "4"), ("SRUN_OUTPUT", "log"), ("SLURM_TRES_PER_TASK", each)])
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
