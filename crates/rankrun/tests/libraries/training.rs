//! Training that saves itself: with torch.distributed.checkpoint, Hugging Face's Trainer and Lightning.

use testkit::Site;

use crate::with_python;

const SAVES_ITSELF: &str = "--checkpoint-dir snaps --checkpoint-mode app";

#[test]
fn a_distributed_checkpoint_loads_on_other_hosts_and_with_other_numbers_of_ranks() {
    let Some(site) = Site::cluster(2).map(Site::unprivileged) else { return };
    let Some(first) = with_python(&site, &format!("rankrun {SAVES_ITSELF} -H node1,node2 python sharded.py"))
    else {
        return;
    };
    first.run().assert_ok();
    for (life, (options, owners)) in
        (1..).zip([("-H node2,head", &[0, 1][..]), ("-n 3", &[0, 1, 0]), ("-n 1", &[0])])
    {
        let line = |(rank, owner)| format!("rank {rank} has [{life}.0] and the file of rank {owner}");
        let restart = site.shell(&format!("rm snaps/rankrun.finished; rankrun restart snaps {options}"));
        restart.run().assert_status(0).assert_lines(owners.iter().enumerate().map(line));
    }
    site.assert_nothing_left();
}

/// The job dies twice: after a snapshot between two epochs, and after one in the middle of an epoch.
fn ends_with_the_undisturbed_weights(framework: &str) {
    let Some(site) = Site::cluster(2).map(Site::unprivileged) else { return };
    let program = format!("-H node1,node2 python trainers.py {framework}");
    let run = |line: String| Some(with_python(&site, &line)?.run().assert_status(0).stdout().into_owned());
    let Some(undisturbed) = run(format!("rankrun {program}")) else { return };
    let disturbed = run(format!("rankrun {SAVES_ITSELF} --max-restarts 2 {program} steps=5,12"));
    assert!(undisturbed.starts_with("digest ") && undisturbed.ends_with("took 20 steps\n"), "{undisturbed}");
    assert_eq!(disturbed.unwrap().replace("took 7", "took 8"), undisturbed.replace("took 20", "took 8"));
}

#[test]
fn hugging_faces_trainer_is_killed_and_ends_with_the_undisturbed_weights() {
    ends_with_the_undisturbed_weights("transformers");
}

#[test]
fn lightning_is_killed_and_ends_with_the_undisturbed_weights() {
    ends_with_the_undisturbed_weights("lightning");
}
