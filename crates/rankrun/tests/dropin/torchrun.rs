//! `rankrun torchrun`, beside the real one.

use std::path::PathBuf;

use testkit::{Job, Signal, Site, peer};

const SHOW: &str = r#"
import os, sys
names = """RANK LOCAL_RANK GROUP_RANK ROLE_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE ROLE_WORLD_SIZE ROLE_NAME
OMP_NUM_THREADS TORCH_NCCL_ASYNC_ERROR_HANDLING TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS
TORCHELASTIC_SIGNALS_TO_HANDLE""".split() + os.environ.get("ALSO", "").split()
os.write(1, f"{[os.environ.get(name) for name in names]} {sys.argv[1:]} {sys.prefix}\n".encode())
os.write(2, b"to stderr\n")
"#;

/// Returns the real `torchrun`. `./torchrun` is rankrun, with the same interpreter.
pub fn prepare(site: &Site) -> Option<PathBuf> {
    site.write("show.py", SHOW);
    site.copy("workloads/ddp.py");
    site.write_script(
        "torchrun",
        &format!("PYTHON_EXEC={} exec rankrun torchrun \"$@\"", peer("torch/bin/python")?.display()),
    );
    peer("torch/bin/torchrun")
}

fn on_nodes(site: &Site, count: usize, line: impl Fn(usize) -> String) -> Vec<Job> {
    (0..count).map(|index| site.shell(&line(index)).on(["node1", "node2", "node3"][index]).start()).collect()
}

#[test]
fn one_nodes_workers_get_the_same_variables_arguments_and_logs() {
    let site = Site::local();
    let Some(real) = prepare(&site) else { return };
    let logs = "cd logs/*/attempt_0 && grep -r . . | sort; cd ../../..; rm -r logs";
    for line in [
        "--standalone --nproc_per 2 --max-restarts=3 --role trainer show.py '${local_rank}' '$$x' --help"
            .to_owned(),
        format!(
            "--standalone --nproc-per-node 3 --log_dir logs -r 0:1 --tee 1:3,2:1 --local-ranks-filter 0,1 -m show; {logs}"
        ),
    ] {
        let expected = site.shell(&format!("{} {line}", real.display())).run();
        site.shell(&format!("./torchrun {line}"))
            .run()
            .assert_ok()
            .assert_lines(expected.assert_status(0).lines());
    }
    site.shell("PET_NPROC_PER_NODE=2 PET_NO_PYTHON=1 ./torchrun echo '$local_rank'")
        .run()
        .assert_ok()
        .assert_lines([0, 1]);
}

#[test]
fn two_static_nodes_agree_with_the_real_one_and_train_alike() {
    let Some(site) = Site::cluster(2) else { return };
    let Some(real) = prepare(&site) else { return };
    site.write(
        "both.py",
        "import runpy, sys\nrunpy.run_path('show.py')\nrunpy.run_path('ddp.py', run_name='__main__')",
    );
    let run = |launcher: &str| {
        let line = |node| {
            let flags = format!(
                "--nnodes 2 --node-rank {node} --master-addr node1 --master-port 29555 --rdzv-id run7"
            );
            format!(
                "ALSO='MASTER_ADDR MASTER_PORT TORCHELASTIC_RUN_ID' {launcher} {flags} both.py --steps 100"
            )
        };
        Vec::from_iter(
            on_nodes(&site, 2, line).into_iter().map(|node| node.finish().assert_status(0).lines()),
        )
    };
    let ours = run("./torchrun");
    assert!(ours[0].iter().any(|line| line.starts_with("digest")));
    assert_eq!(ours, run(real.to_str().unwrap()));
}

#[test]
fn a_failure_on_one_node_reaches_all_with_its_status_and_traceback() {
    let Some(site) = Site::cluster(2) else { return };
    site.write("fail.py", "import os, signal\nif os.environ['RANK'] == '3':\n    raise KeyError('no such batch')\nsignal.pause()");
    let line = |_| {
        "rankrun torchrun --nnodes 2 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint node2 fail.py"
            .to_owned()
    };
    for node in on_nodes(&site, 2, line) {
        node.finish().assert_fails(1, &["rank 3 on node1", "Traceback", "KeyError: 'no such batch'"]);
    }
    site.assert_nothing_left();
}

#[test]
fn every_restart_has_an_empty_store() {
    let Some(site) = Site::cluster(2) else { return };
    let Some(_) = prepare(&site) else { return };
    let script = "import os, torch.distributed as dist\ndist.init_process_group('gloo')\nstore = dist.distributed_c10d._get_default_store()\n\
                  count = int(os.environ['TORCHELASTIC_RESTART_COUNT'])\nprint(count, store.check(['old']))\ndist.barrier()\n\
                  store.set('old', 'x')\ndist.barrier()\nos._exit(3 if count == 0 and dist.get_rank() == 1 else 0)";
    site.write("twice.py", script);
    let line = |node| {
        format!("./torchrun --nnodes 2 --node-rank {node} --master-addr node1 --max-restarts 1 twice.py")
    };
    for node in on_nodes(&site, 2, line) {
        node.finish().assert_status(0).assert_stdout("0 False\n1 False\n");
    }
}

#[test]
fn the_store_answers_a_client_without_a_process_group_as_the_real_one_does() {
    let site = Site::local();
    let Some(real) = prepare(&site) else { return };
    site.copy("programs/store_calls.py");
    let expected = site.shell(&format!("{} --standalone store_calls.py", real.display())).run();
    assert_eq!(expected.assert_status(0).lines().len(), 7);
    site.shell("./torchrun store_calls.py").run().assert_ok().assert_stdout(&expected.stdout());
}

#[test]
fn a_request_that_the_store_does_not_know_is_answered_with_the_way_round_it() {
    let site = Site::local();
    let script = r#"exec 3<>/dev/tcp/$MASTER_ADDR/$MASTER_PORT; printf x >&3; cat <&3; echo $TORCHELASTIC_USE_AGENT_STORE"#;
    let run = || site.rankrun("torchrun --no-python bash -c").args([script]);
    run().run().assert_says("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1").assert_stdout("True\n");
    run().env("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1").run().assert_stdout("False\n");
}

#[test]
fn ranks_count_within_their_role_and_is_host_says_who_leads() {
    let Some(site) = Site::cluster(3) else { return };
    // As with a service's address, node1 does not know the endpoint for its own.
    let line = |node: usize| {
        let (role, endpoint) =
            [("trainer", "elsewhere.invalid"), ("reader", "node1"), ("trainer", "node1")][node];
        format!(
            "rankrun torchrun --nnodes 3 --nproc-per-node 2 --role {role} --rdzv-backend c10d --rdzv-endpoint {endpoint} \
             --rdzv-conf is_host={} --no-python sh -c 'echo $RANK $ROLE_RANK $ROLE_WORLD_SIZE'",
            node == 0
        )
    };
    let expected = [["0 0 4", "1 1 4"], ["2 0 2", "3 1 2"], ["4 2 4", "5 3 4"]];
    for (node, lines) in on_nodes(&site, 3, line).into_iter().zip(expected) {
        node.finish().assert_ok().assert_lines(lines);
    }
}

#[test]
fn the_workers_share_stdin() {
    let site = Site::local();
    for reader in [0, 1, 2] {
        let workers = format!("--nproc-per-node 3 --no-python sh -c '[ $RANK != {reader} ] || wc -l'");
        site.shell(&format!("seq 1000000 | rankrun torchrun {workers}"))
            .run()
            .assert_ok()
            .assert_stdout("1000000\n");
    }
}

#[test]
fn an_error_is_recorded_without_a_log_directory_and_a_job_that_has_none_leaves_nothing() {
    let site = Site::local();
    let Some(_) = prepare(&site) else { return };
    site.write(
        "fail.py",
        "from torch.distributed.elastic.multiprocessing.errors import record\nrecord(lambda: {}['no such batch'])()",
    );
    let run = |line| site.shell(&format!("mkdir -p temp; TMPDIR=$PWD/temp ./torchrun {line}")).run();
    run("show.py >/dev/null 2>&1; ls temp").assert_ok().assert_stdout("");
    run("fail.py; cat temp/torchelastic_*/*/attempt_0/0/error.json")
        .assert_prints("KeyError: 'no such batch'");
}

#[test]
fn the_workers_get_the_signal_that_the_launcher_got() {
    let site = Site::local();
    let script = "import signal\nwanted = {1, 2, 3, 15}\nsignal.pthread_sigmask(signal.SIG_BLOCK, wanted)\n\
                  print('up')\nprint(int(signal.sigwait(wanted)))";
    site.write("handle.py", script);
    for signal in [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM] {
        let mut job = site.rankrun("torchrun handle.py").start();
        job.await_output("up");
        job.signal(signal);
        job.finish()
            .assert_status(128 + signal.as_raw())
            .assert_stdout(&format!("up\n{}\n", signal.as_raw()));
    }
}

#[test]
fn filters_copy_the_same_lines_and_events_can_be_printed() {
    let site = Site::local();
    let Some(real) = prepare(&site) else { return };
    let line = "--standalone --nproc-per-node 2 --log-dir logs -t 3 --duplicate-stdout-filters 'loss,a,,b' --event-log-handler console \
                --no-python sh -c 'echo loss $RANK; echo a; echo a,b; echo loss >&2' >/dev/null; \
                cd logs/*/attempt_0; grep . filtered* | sort; cd ../../..; rm -r logs";
    let expected = site.shell(&format!("{} {line}", real.display())).run();
    assert_eq!(expected.lines().len(), 4);
    let ours = site.shell(&format!("./torchrun {line}")).run();
    assert!(ours.assert_lines(expected.lines()).stderr().contains(r#""event":"ended""#));
}

#[test]
fn training_is_saved_on_sigterm_and_resumed_by_the_same_line() {
    let site = Site::local();
    let Some(_) = prepare(&site) else { return };
    let script = "--nproc-per-node 2 ddp.py --steps 400 --sleep 0.005";
    let line = format!("exec ./torchrun --checkpoint-dir snaps --resume {script}");
    let mut job = site.shell(&line).start();
    job.await_output("step 100");
    job.signal(Signal::TERM);
    let (first, second) = (job.finish(), site.shell(&line).run());
    let whole = site.shell(&format!("./torchrun {script}")).run();
    assert_eq!(first.assert_status(75).stdout() + second.assert_ok().stdout(), whole.assert_ok().stdout());
}

#[test]
fn the_interpreter_is_the_one_beside_the_command() {
    let site = Site::local();
    site.write_script("environment/bin/python3", "echo beside \"$@\"");
    let script =
        r#"ln -s "$(command -v rankrun)" environment/bin/torchrun; environment/bin/torchrun train.py"#;
    site.shell(script).run().assert_ok().assert_stdout("beside -u train.py\n");
    let unbound = site.rankrun("torchrun --numa-binding node train.py").env("CUDA_VISIBLE_DEVICES", "");
    unbound.run().assert_fails(2, &["local rank 0 has no GPU", "--numa-binding"]);
}
