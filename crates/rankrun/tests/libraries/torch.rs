//! The backend for `torch.distributed`, under rankrun and under the stock torchrun.

use testkit::Site;

use crate::{build, with_python};

/// A cluster's host gives torchrun ports that no other test can take.
fn host() -> Option<Site> {
    Site::cluster(1).map(Site::unprivileged)
}

#[test]
fn every_method_matches_a_reference_and_errors_reach_callers_and_ddp() {
    let Some(site) = Site::cluster(2).map(Site::unprivileged) else { return };
    let Some(launch) = with_python(&site, "rankrun -H node1:2,node2 python torch_methods.py") else { return };
    launch.run().assert_ok().assert_lines(["methods ok"; 3]);
    site.assert_nothing_left();
}

#[test]
fn ddp_and_fsdp_train_on_two_and_three_ranks_under_rankrun_and_torchrun() {
    let Some(site) = host() else { return };
    for (ranks, launcher) in [(3, "rankrun -n 3 python"), (2, "torchrun --nproc-per-node 2")] {
        let line = format!("rm -rf saved; {launcher} torch_training.py saved");
        let Some(launch) = with_python(&site, &line) else { return };
        assert_eq!(launch.run().assert_ok().stdout().matches("training ok").count(), ranks);
    }
}

#[test]
fn ddp_on_two_ranks_reaches_gloos_digest() {
    let Some(site) = host() else { return };
    site.copy("workloads/ddp.py");
    let line = |backend| format!("rankrun -n 2 python ddp.py --steps 100 --backend {backend}");
    let (Some(gloo), Some(ours)) = (with_python(&site, &line("gloo")), with_python(&site, &line("rankrun")))
    else {
        return;
    };
    ours.run().assert_ok().assert_prints("digest").assert_stdout(&gloo.run().assert_ok().stdout());
}

#[test]
fn contexts_are_made_beside_pytorchs_group_also_after_torchrun_has_restarted_the_ranks() {
    let Some(site) = host() else { return };
    for line in [
        "rankrun -n 2 python torch_neighbours.py",
        "torchrun --nproc-per-node 2 --max-restarts 1 torch_neighbours.py fail",
    ] {
        let Some(launch) = with_python(&site, line) else { return };
        assert_eq!(launch.run().assert_ok().stdout().matches("neighbours ok").count(), 2);
    }
}

#[test]
fn a_c_program_meets_at_the_store_of_torchruns_agent() {
    let Some(site) = host() else { return };
    let Some(()) = build(&site, "context") else { return };
    let Some(launch) = with_python(&site, "torchrun --nproc-per-node 3 --no-python ./context") else {
        return;
    };
    launch.run().assert_ok().assert_lines(["context ok"; 3]);
}
