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
fn prepare(site: &Site) -> Option<PathBuf> {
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
fn an_elastic_job_starts_with_the_nodes_that_came_and_says_that_it_will_not_grow() {
    let Some(site) = Site::cluster(3) else { return };
    let line = "rankrun torchrun --nnodes 2:4 --rdzv-backend c10d --rdzv-endpoint node1:7000 --rdzv-conf last_call_timeout=0 \
                --no-python sh -c 'echo $WORLD_SIZE; until [ -e enough ]; do sleep 0.05; done'";
    let mut nodes = on_nodes(&site, 2, |_| line.to_owned());
    nodes[1].await_output("2\n");
    site.shell(line).on("node3").run().assert_fails(125, &["will not grow"]);
    site.write("enough", "");
    nodes.remove(0).finish().assert_fails(0, &["2 of up to 4", "will not grow"]);
    nodes.remove(0).finish().assert_ok();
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
    site.rankrun("torchrun --numa-binding node train.py")
        .run()
        .assert_fails(2, &["--numa-binding", "not supported"]);
}
