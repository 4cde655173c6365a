//! Snapshots whose files all ranks share, and restarts with another number of ranks.

use std::collections::BTreeSet;

use testkit::{Signal, Site};

use crate::Puppets;

const SAVES_ITSELF: &str = "--checkpoint-dir snaps --checkpoint-mode app";

/// Has all ranks save themselves as `order` says, and ends the job. Gives the directories that they have shared.
fn save_and_end(mut job: Puppets, ranks: usize, order: &str) -> BTreeSet<String> {
    (0..ranks).for_each(|rank| job.order(&format!("{rank} {}", order.replace("RANK", &rank.to_string()))));
    job.order("0 wish");
    job.tell("* spin");
    (0..ranks).for_each(|rank| drop(job.hear(&format!("{rank} spin: "))));
    let shared = (0..ranks).flat_map(|rank| job.lines(&format!("{rank} shares in "))).collect();
    job.job.signal(Signal::INT);
    job.job.finish().assert_status(130);
    shared
}

fn assert_no_shared_directory(site: &Site) {
    site.shell("ls snaps | grep shared").run().assert_stdout("");
    site.assert_nothing_left();
}

#[test]
fn ranks_on_all_hosts_save_to_one_directory_and_any_number_of_ranks_finds_all_of_it() {
    let Some(site) = Site::cluster(3).map(Site::unprivileged) else { return };
    let mut job = Puppets::start(&site, 3, &format!("{SAVES_ITSELF} -H node[1-2]"));
    job.order("0 send 1 5 unread");
    assert_eq!(save_and_end(job, 3, "shares 20").len(), 1);
    // Both hosts have packed a share.
    site.shell("grep -la 'by [0-2]' snaps/*/part-* | wc -l").run().assert_stdout("2\n");
    assert_no_shared_directory(&site);

    let resumed = format!("--stdin all -n 1 {SAVES_ITSELF} --resume ./puppet");
    for (line, ranks) in [("restart snaps -H node3,node1", 3), ("restart snaps -n 4", 4), (&resumed, 1)] {
        let mut job = Puppets::of(site.rankrun(line), ranks);
        let mut each =
            |order| BTreeSet::from_iter((0..ranks).map(|rank| job.ask(&format!("{rank} {order}"))));
        assert_eq!(each("restored").len(), 1);
        assert_eq!([each("litter"), each("read heap/2-7")], [["60".into()].into(), ["by 2".into()].into()]);
        if ranks > 1 {
            assert_eq!(job.ask("1 recv 5 - 0") == "unread from 0", ranks == 3);
        }
        job.job.signal(Signal::INT);
        assert_eq!(job.job.finish().stderr().contains("was taken with -n 3"), ranks != 3);
        assert_no_shared_directory(&site);
    }
}

#[test]
fn hosts_that_do_not_see_the_checkpoint_directory_share_their_files_all_the_same() {
    let Some(site) = Site::cluster(3).map(Site::unprivileged) else { return };
    site.shell("mkdir snaps").run().assert_ok();
    site.prepare("node3", &format!("mount -t tmpfs tmpfs {}", site.path("snaps").display()));
    let job = Puppets::start(&site, 3, &format!("{SAVES_ITSELF} -H node[1-3]"));
    assert_eq!(save_and_end(job, 3, "shares 20").len(), 2);

    let mut job = Puppets::of(site.rankrun("restart snaps -n 2 -H node3,node2"), 2);
    assert_eq!(
        ["0 litter", "1 litter", "0 read heap/1-0", "1 read heap/2-0"].map(|it| job.ask(it)),
        ["60", "60", "by 1", "by 2"]
    );
    job.finish().assert_status(0);
    assert_no_shared_directory(&site);
}

#[test]
fn so_do_the_hosts_of_a_job_whose_snapshots_are_in_an_object_store() {
    let Some(site) = Site::cluster(2).map(Site::unprivileged) else { return };
    let Some(server) = site.s3_server() else { return };
    site.build_example("puppet");
    let line = "--stdin all -H node[1-2] --checkpoint-dir s3://bucket/job --checkpoint-mode app ./puppet";
    save_and_end(Puppets::of(server.rankrun(line), 2), 2, "shares 20");

    let mut job = Puppets::of(server.rankrun("restart s3://bucket/job -n 1"), 1);
    assert_eq!(["0 litter", "0 read heap/1-0"].map(|it| job.ask(it)), ["40", "by 1"]);
    job.finish().assert_status(0);
}

#[test]
fn ranks_that_saved_files_of_their_own_change_their_number_only_on_the_users_word() {
    let site = Site::local();
    save_and_end(Puppets::start(&site, 2, SAVES_ITSELF), 2, "saves RANK");
    let refusal = ["cannot change from 2 to 3", "files of its own", "snaps -n 3 --force"];
    site.rankrun(&format!("-n 3 {SAVES_ITSELF} --resume ./puppet")).run().assert_fails(125, &refusal);
    site.rankrun("restart snaps -n 3").run().assert_fails(125, &refusal);

    let mut job = Puppets::of(site.rankrun("restart snaps -n 3 --force"), 3);
    assert_eq!(
        ["0 saved", "1 saved", "2 saved", "2 read .ranks/1/data"].map(|it| job.ask(it)),
        ["0", "1", "0", "1"]
    );
    job.finish().assert_status(0);
    assert_no_shared_directory(&site);
}

#[test]
fn memory_images_keep_their_number_of_ranks() {
    let site = Site::local();
    let job = Puppets::start(&site, 2, "--checkpoint-dir snaps");
    job.job.signal(Signal::TERM);
    job.job.finish().assert_status(75);
    site.rankrun("restart snaps -n 1 --force")
        .run()
        .assert_fails(125, &["it has memory images", "keep the number at 2"]);
}

#[test]
fn a_joined_job_is_saved_before_it_grows_and_grows_only_if_its_ranks_share_their_files() {
    let Some(site) = Site::cluster(2) else { return };
    site.build_example("puppet");
    let line = format!(
        "torchrun --nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint node1 --rdzv-conf last_call_timeout=0 {SAVES_ITSELF} \
         --no-python ./puppet"
    );
    for (order, outcome) in [("shares 20", "size goes from 1 to 2"), ("saves 0", "keeps its size")] {
        let mut job = Puppets::of(site.rankrun(&line).on("node1"), 1);
        job.order(&format!("0 {order}"));
        job.tell("0 spin");
        let second = site.rankrun(&line).on("node2").start();
        job.job.await_message(outcome);
        assert!(site.path("snaps/snapshot-000001").exists());
        site.rankrun("kill snaps").on("node1").run().assert_ok();
        [job.job, second].into_iter().for_each(|job| _ = job.finish().assert_status(143));
        site.shell("rm -r snaps").run().assert_ok();
    }
}
