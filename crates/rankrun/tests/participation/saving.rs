//! Snapshots that the program writes, and messages that are in flight during either kind.

use std::collections::BTreeSet;

use testkit::{Signal, Site, eventually, fixture};

use crate::{Puppets, snapshots};

const SAVES_ITSELF: &str = "--checkpoint-dir snaps --checkpoint-mode app";

#[test]
fn all_ranks_save_at_the_same_safe_point_however_far_apart_they_are() {
    let Some(site) = Site::cluster(2).map(Site::unprivileged) else { return };
    let mut job = Puppets::start(&site, 3, &format!("{SAVES_ITSELF} -H node[1-2]"));
    assert_eq!(job.ask("0 saved"), "-");
    job.order("0 saves zero; 1 saves one; 2 saves two; 1 pass 50; 2 pass 7; 0 wish");
    job.tell("* spin");
    let passed = ["0", "1", "2"].map(|rank| job.hear(&format!("{rank} spin: ")).parse::<u32>().unwrap());
    assert_eq!([passed[1] + 50, passed[2] + 7], [passed[0]; 2]);
    site.rankrun("inspect snaps --verify").run().assert_ok();
    job.job.signal(Signal::INT);
    job.job.finish().assert_status(130);

    let mut job = Puppets::of(site.rankrun("restart snaps -H node2,head,node1"), 3);
    assert_eq!(["0", "1", "2"].map(|rank| job.ask(&format!("{rank} saved"))), ["zero", "one", "two"]);
    assert_eq!(job.ask("1 facts"), r#"3 head ["node2", "head", "node1"] 1 true"#);
    job.finish().assert_ok();
    site.assert_nothing_left();
}

#[test]
fn a_snapshot_names_the_ranks_that_never_get_there_or_cannot_save_and_the_job_runs_on() {
    let site = Site::local();
    let mut job = Puppets::start(&site, 4, &format!("{SAVES_ITSELF} --checkpoint-timeout 3s"));
    job.tell("0 spin\n2 spin");
    site.rankrun("checkpoint snaps").run().assert_fails(125, &["ranks 1,3 on", "did not reach safe point"]);

    job.order("1 saves nothing; 1 thread; 3 thread");
    site.rankrun("checkpoint snaps").run().assert_fails(125, &["rank 1 on", "on_save: the disk is full"]);
    assert!(snapshots(&site).is_empty());
    job.job.signal(Signal::INT);
    job.job.finish().assert_status(130);
    site.assert_nothing_left();
}

#[test]
fn a_rank_that_had_exited_stays_so_and_a_damaged_snapshot_is_passed_over() {
    let site = Site::local();
    let mut job = Puppets::start(&site, 2, SAVES_ITSELF);
    job.tell("0 exit 0");
    assert!(job.ask("1 recv 1 0 -").contains("has exited"));
    for data in ["older", "newer"] {
        job.order(&format!("1 saves {data}; 1 wish; 1 pass 1"));
    }
    job.job.signal(Signal::INT);
    job.job.finish().assert_status(130);
    let mut part = std::fs::read(site.path("snaps/snapshot-000002/part-0")).unwrap();
    let place = part.windows(5).position(|bytes| bytes == b"newer").unwrap();
    part[place] ^= 1;
    site.write("snaps/snapshot-000002/part-0", part);

    let mut job = Puppets::of(site.rankrun(&format!("--stdin all -n 2 {SAVES_ITSELF} --resume ./puppet")), 1);
    assert_eq!(job.ask("1 saved"), "older");
    assert!(job.ask("1 recv 1 0 -").contains("has exited"));
    let outcome = job.finish();
    assert!(
        outcome.assert_status(0).count("ready") == 1 && outcome.stderr().contains("passing over snapshot 2")
    );
}

#[test]
fn such_a_snapshot_needs_no_namespaces_and_no_tracing() {
    let site = Site::local();
    site.build_example("puppet");
    let confined = |command: &str| {
        let script = format!("echo 0 >/proc/sys/user/max_user_namespaces; exec rankrun {command}");
        site.shell(&format!("exec unshare --map-root-user sh -c '{script}'"))
    };
    let mut job = Puppets::of(confined(&format!("{SAVES_ITSELF} --grace 1h ./puppet")), 1);
    job.order("0 saves state; 0 hooks it works");
    job.tell("0 spin");
    job.job.signal(Signal::TERM);
    job.job.finish().assert_fails(75, &["snapshot 1"]);
    assert!(site.path("0 it stopped").exists());
    let mut job = Puppets::of(confined("restart snaps"), 1);
    assert_eq!(job.ask("0 saved"), "state");
    job.finish().assert_ok();
}

#[test]
fn the_stored_snapshot_of_format_1_restarts_with_its_files_and_its_messages() {
    let Some(site) = Site::cluster(1) else { return };
    site.build_example("puppet");
    // It is of two ranks of `/tmp/sample/puppet`. Never write it again.
    let stored = fixture("../crates/samples/snapshots/sample-v1-app");
    ["manifest", "part-0"].iter().for_each(|name| {
        site.write(&format!("snaps/snapshot-000001/{name}"), std::fs::read(stored.join(name)).unwrap())
    });
    site.shell("install -D puppet /tmp/sample/puppet").run().assert_ok();
    let mut job = Puppets::of(site.rankrun("restart snaps"), 2);
    assert_eq!([job.ask("0 saved"), job.ask("1 saved")], ["zero", "one"]);
    let got = ["recv 5 0 -", "drain 1", "recv 6 0 -"].map(|call| job.ask(&format!("1 {call}")));
    assert_eq!(got, ["unread from 0", "1048576", "unsent from 0"]);
    job.finish().assert_ok();
}

/// Snapshots by the clock, a move, a crash, and a restart on fewer hosts. No host shares the directory but `head`.
fn relay_survives_everything(mode: &str) {
    let Some(site) = Site::cluster(4).map(Site::unprivileged) else { return };
    site.build_example("relay");
    let name = site.directory().parent().unwrap().file_name().unwrap().display().to_string();
    let options = "--checkpoint-every 100ms --max-restarts 1 --host-timeout 8 -n 5 -H node[1-3]";
    let mut job = site
        .rankrun(&format!(
            "--name {name} --checkpoint-dir /tmp/snaps --checkpoint-mode {mode} {options} ./relay"
        ))
        .start();
    job.await_output("life 0 on node1,node2,node3\n");
    eventually("there have been some snapshots", || {
        site.rankrun("inspect /tmp/snaps --json").run().json()[0]["seq"].as_u64() > Some(2)
    });
    site.rankrun(&format!("migrate {name} --off node2 --onto node4")).run().assert_status(0);
    job.await_output("life 1 on node1,node4,node3\n");
    site.testbed("crash node3");
    job.await_output("life 2 on node1,node4\n");
    job.signal(Signal::TERM);
    job.finish().assert_status(75);

    let mut job = site.shell("rankrun restart /tmp/snaps -H node2 && rm -r /tmp/snaps").start();
    job.await_output("life 3 on node2\n");
    site.write("stop", "");
    assert_eq!(job.finish().assert_status(0).count("got every message once"), 5);
    site.assert_nothing_left();
}

#[test]
fn messages_in_flight_survive_memory_images_exactly_once() {
    relay_survives_everything("image");
}

#[test]
fn messages_in_flight_survive_the_programs_own_snapshots_exactly_once() {
    relay_survives_everything("app");
}

#[test]
fn a_tool_beside_the_launcher_gets_each_snapshot_that_it_asks_for() {
    let Some(site) = Site::cluster(1) else { return };
    let mut job = Puppets::start(&site, 1, &format!("{SAVES_ITSELF} -H node1"));
    job.order("0 thread");
    let mut tool = Puppets::of(site.shell(&format!("./puppet {}", job.ask("0 uri"))), 1);
    for seq in 1..=2 {
        tool.order("tool wish");
        eventually("the snapshot is taken", || snapshots(&site).contains(&seq));
    }
    tool.finish().assert_ok();
    job.finish().assert_ok();
}

#[test]
fn a_snapshot_has_its_own_files_whatever_the_one_before_wrote_and_one_that_fails_leaves_none() {
    let site = Site::local().unprivileged();
    let mut job = Puppets::start(&site, 1, SAVES_ITSELF);
    job.order("0 litters 0; 0 wish; 0 pass 1");
    assert!(!std::fs::exists(job.hear("0 littered ")).unwrap());

    job.tell("0 litters 3000\n0 wish\n0 pass 1\n0 litters 50\n0 wish\n0 pass 1\n0 uri");
    job.hear("0 uri: ");
    assert_eq!(snapshots(&site), [1, 2]);
    job.job.signal(Signal::INT);
    job.job.finish().assert_status(130);
    let mut job = Puppets::of(site.rankrun("restart snaps"), 1);
    assert_eq!(job.ask("0 litter"), "50");
    job.finish().assert_ok();
    site.assert_nothing_left();
}

#[test]
fn what_python_has_buffered_is_shown_at_a_stop_even_by_a_rank_with_nothing_to_save() {
    let site = Site::local();
    let Some(package) = site.python_package() else { return };
    let program = "import os, rankrun, time\njob = rankrun.Job.current()\nprint('buffered')\n\
        os.write(1, b'ready\\n')\nwhile True: job.safe_point(); time.sleep(0.001)";
    let launch = site.rankrun(&format!("{SAVES_ITSELF} python3 -Sc")).args([program]);
    let mut job = launch.envs(package).env("PYTHONUNBUFFERED", "").start();
    job.await_output("ready");
    job.signal(Signal::TERM);
    job.finish().assert_status(75).assert_prints("buffered");
}

#[test]
fn a_job_that_stops_goes_no_further_and_keeps_the_output_that_a_stalled_reader_has_not_taken() {
    let site = Site::local();
    site.build_example("puppet");
    site.write("orders", "0 chatter 2000\n0 wish\n0 pass 1\n0 spin\n0 touch beyond\n");
    let script =
        format!("{{ rankrun {SAVES_ITSELF} ./puppet <orders; echo >gate; }} | {{ read -r _ <gate; cat; }}");
    let job = site.shell(&format!("mkfifo gate; {script}")).start();
    eventually("all is printed", || site.path("snaps/snapshot-000001/manifest").exists());
    site.rankrun("checkpoint snaps --term").run().assert_status(0);
    let (first, second) = (job.finish(), site.shell("exec rankrun restart snaps </dev/null").run());
    let shown = format!("{}\n{}", first.stdout(), second.assert_ok().stdout());
    let lines: BTreeSet<_> =
        shown.lines().filter(|it| it.starts_with("line ") && it.ends_with('.')).collect();
    assert_eq!(lines.len(), 2000);
    assert!(!site.path("beyond").exists());
}
