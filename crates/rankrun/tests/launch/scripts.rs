//! `--script`: the steps of a job script share its hosts.

use testkit::{Job, Mpi, Signal, Site, eventually};

fn start(site: &Site, hosts: &str, script: &str) -> Job {
    site.write("job.sh", script);
    site.rankrun(&format!("--script -H {hosts} bash job.sh")).start()
}

/// Each step's name, state and hosts.
fn steps(site: &Site) -> Vec<String> {
    let listed = site.rankrun("ps bash --json").run().json();
    let line =
        |it: &serde_json::Value| format!("{} {} {}", it["name"], it["state"], it["hosts"]).replace('"', "");
    listed.as_array().unwrap().iter().map(line).collect()
}

#[test]
fn each_step_has_its_own_streams_status_and_wire_up_and_none_logs_in() {
    let Some(site) = Site::cluster(3).map(Site::unprivileged) else { return };
    let Some(()) = site.build(Mpi::OpenMpi4, "workloads/hello.c") else { return };
    let mut job = start(
        &site,
        "node1:2,node2:2,node3:2",
        r#"echo "on $(hostname) as ${RANK-nobody}"; read -r
        mpirun ./hello; mpiexec -n 2 -hosts node3,node2 ./hello
        ./hello
        echo word | rankrun -n 1 -H node2 sh -c 'cat; hostname >&2' 2>errors | tr a-z A-Z; cat errors
        rankrun -n 5 sh -c '[ $RANK != 4 ] || exit 7; sleep 999' 2>errors; echo "$? $(cat errors)"
        rankrun -H node9 true 2>&1 | head -1
        ulimit -s 4321; rankrun -H node3 bash -c 'ulimit -s'
        main() { PATH=/usr/bin:$PATH; mpirun --version | cut -d' ' -f1,2; }; main
        torchrun --no-python --nproc-per-node 2 sh -c 'echo worker $LOCAL_WORLD_SIZE'
        exit 3"#,
    );
    job.await_output("nobody");
    std::fs::write(site.bed_file("ssh_config"), "ProxyCommand false\n").unwrap();
    job.send("\n");
    job.finish().assert_fails(3, &["the script exited with status 3"]).assert_stdout(
        "on node1 as nobody\nranks=6 sum=15\nranks=2 sum=1\nranks=1 sum=0\nWORD\nnode2
7 rankrun: rank 4 on node3 exited with status 7
rankrun: node9 is not one of the script's hosts, which are node[1-3]
4321\nmpiexec (rankrun)\nworker 2\nworker 2\n",
    );
    site.assert_nothing_left();
}

#[test]
fn steps_side_by_side_get_free_slots_and_wait_for_them() {
    let Some(site) = Site::cluster(2) else { return };
    let mut job = start(
        &site,
        "node1:2,node2:2",
        r#"step() { rankrun --name "$1" -n "$2" sh -c "echo $1 \$(hostname); exec sleep 999" </dev/null & }
        step a 1; a=$!; read -r; step b 2; read -r; step c 2; read -r; kill $a; wait $a; echo "a gave $?"; read -r"#,
    );
    for line in ["a node1", "b node2"] {
        job.await_output(line);
        job.send("\n");
    }
    eventually("c waits", || steps(&site) == ["a running node1", "b running node2", "c waiting null"]);
    job.send("\n");
    job.await_lines("c node1", 2);
    job.await_output("a gave 143");
    assert_eq!(steps(&site), ["b running node2", "c running node1"]);
    job.send("\n");
    job.finish().assert_status(0);
    site.assert_nothing_left();
}

#[test]
fn a_sweep_never_has_more_steps_on_a_host_than_that_has_slots() {
    let Some(site) = Site::cluster(2) else { return };
    let sweep = r#"seq 40 | xargs -P 8 -I@ rankrun -n 1 sh -c 'mkdir "$(hostname)" && echo @ && rmdir "$(hostname)"'"#;
    start(&site, "node1,node2", sweep).finish().assert_ok().assert_lines(1..=40);
    site.assert_nothing_left();
}

#[test]
fn steps_on_one_host_are_bound_to_different_cores() {
    let site = Site::local();
    let step = "rankrun -n 1 --bind-to core sh -c 'grep Cpus_allowed_list /proc/self/status; cat' ";
    let cpus = site
        .rankrun("--script")
        .script(&format!("{step} </dev/null | wc -l; lscpu -p=core | grep ^[0-9] | sort -u | wc -l"))
        .run();
    if cpus.assert_ok().lines() == ["1", "1"] {
        return;
    }
    // The second starts once the first runs, and ends it.
    let script =
        format!("mkfifo end; {step} <end | (exec 3>end; read -r line; echo \"$line\"; {step} </dev/null)");
    let lines = site.rankrun("--script").script(&script).run().assert_ok().lines();
    assert!(lines.len() == 2 && lines[0] != lines[1], "{lines:?}");
    site.assert_nothing_left();
}

#[test]
fn a_steps_ranks_have_the_scripts_variables_as_they_are_now_and_no_way_to_its_directory() {
    let Some(site) = Site::cluster(2) else { return };
    site.write_script("sbatch", "env | grep -c 'RANKRUN\\|/steps'");
    site.write("profile", "export PROFILE=read");
    site.write(
        "job.sh",
        r#"unset GONE; echo $PROFILE; sbatch
        CUDA_VISIBLE_DEVICES=3 rankrun sh -c 'echo "${GONE-unset} $CUDA_VISIBLE_DEVICES $BASH_ENV $(env | grep -c /steps)"'"#,
    );
    let variables = "PATH=$PWD:$PATH GONE=1 CUDA_VISIBLE_DEVICES=0,1,2,3 BASH_ENV=./profile";
    let outcome = site.shell(&format!("{variables} rankrun --script -H node1,node2 bash job.sh")).run();
    outcome.assert_ok().assert_stdout("read\n0\nunset 3 ./profile 0\nunset 3 ./profile 0\n");
}

#[test]
fn a_warning_is_for_the_shell_alone_and_at_the_end_ranks_get_one_signal_and_traps_can_run_steps() {
    let Some(site) = Site::cluster(2) else { return };
    site.write_script(
        "rank",
        "trap 'echo term; exit' TERM; echo ready; while :; do sleep 0.05; done 2>/dev/null",
    );
    // timeout leaves the script's process group.
    for wrapper in ["", "timeout 1h"] {
        let traps = "trap 'echo warned' USR1; trap 'wait; rankrun hostname; exit' TERM";
        let script = format!("{traps}; {wrapper} rankrun ./rank & while :; do wait; done");
        let mut job = start(&site, "node1,node2 --grace 1h", &script);
        job.await_lines("ready", 2);
        job.signal(Signal::USR1);
        job.await_output("warned");
        job.signal(Signal::TERM);
        job.finish().assert_lines(["ready", "ready", "warned", "term", "term", "node1", "node2"]);
        site.assert_nothing_left();
    }
}

#[test]
fn the_script_may_be_a_launcher_and_options_that_only_a_step_can_have_are_refused() {
    let site = Site::local();
    site.rankrun("--script -n 2 true").run().assert_fails(2, &["--script", "--np"]);
    site.rankrun("--script mpirun --version").run().assert_prints("(rankrun)");
    site.rankrun("--script true : true").run().assert_fails(2, &["one program"]);
    let nested = site.rankrun("--script --checkpoint-dir outer rankrun --checkpoint-dir inner true").run();
    assert!(nested.assert_status(2).messages()[0].contains("is saved with its script"), "{nested}");
}
