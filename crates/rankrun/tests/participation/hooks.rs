//! Hooks, safe points and critical sections around snapshots of memory images.

use testkit::{Signal, Site};

use crate::{Puppets, snapshots};

const SAVABLE: &str = "--checkpoint-dir snaps";

#[test]
fn layers_are_told_from_the_top_down_and_then_from_the_bottom_up_what_became_of_the_job() {
    let Some(site) = Site::cluster(2).map(Site::unprivileged) else { return };
    let mut job = Puppets::start(&site, 2, &format!("{SAVABLE} --grace 1h -H node1"));
    job.order("0 hooks low works; 0 hooks gone works; 0 hooks high works; 0 unhook gone");
    job.tell("0 spin");
    site.rankrun("checkpoint snaps").run().assert_ok();
    job.hear("0 spin: ");
    assert_eq!(
        job.lines("0 ")[..4],
        ["high before", "low before", "low after Continued", "high after Continued"]
    );

    job.tell("0 spin");
    job.job.signal(Signal::TERM);
    job.job.finish().assert_fails(75, &["snapshot 2"]);
    assert!(site.path("0 low stopped").exists() && site.path("0 high stopped").exists());

    let mut job = Puppets::of(site.rankrun("restart snaps -H node2"), 0);
    job.hear("0 spin: ");
    let restarted = ["low", "high"].map(|layer| format!(r#"{layer} after Restarted on node2 Some("node2")"#));
    assert_eq!(job.lines("0 ")[..2], restarted);
    assert_eq!(job.ask("1 facts"), r#"2 node2 ["node2"] 1 true"#);
    // The hooks that ran at the stop are beyond the snapshot.
    job.finish().assert_fails(0, &["taken back to snapshot 2", "0 low stopped"]);
    site.assert_nothing_left();
}

#[test]
fn a_hook_that_fails_or_hangs_fails_that_snapshot_by_rank_and_the_job_runs_on() {
    let site = Site::local();
    let mut job = Puppets::start(&site, 2, &format!("{SAVABLE} --checkpoint-timeout 3s"));
    job.order("1 hooks low works; 1 hooks bad fails; 1 hooks high works; 1 thread");
    site.rankrun("checkpoint snaps").run().assert_fails(125, &["rank 1", "the device is busy"]);
    job.hear("1 high after");
    assert_eq!(job.lines("1 ")[1..], ["high before", "bad before", "high after Continued"]);

    job.order("1 unhook bad; 1 hooks slow hangs");
    site.rankrun("checkpoint snaps")
        .run()
        .assert_fails(125, &["rank 1", "did not return from the hooks within 3"]);
    job.order("1 ping 0 -");
    assert!(snapshots(&site).is_empty());
    site.write("go", "");
    site.rankrun("checkpoint snaps").run().assert_ok();
    job.finish().assert_ok();
}

#[test]
fn a_snapshot_waits_for_the_end_of_a_critical_section() {
    let site = Site::local();
    let mut job = Puppets::start(&site, 2, &format!("-v {SAVABLE}"));
    job.order("1 stall; 1 stall");
    let mut request = site.rankrun("checkpoint snaps").start();
    job.job.await_message("make for safe point");
    job.order("1 unstall; 0 ping 1 -");
    assert!(request.is_running() && snapshots(&site).is_empty());
    job.order("1 unstall");
    request.finish().assert_ok();
    job.finish().assert_status(0);
}

#[test]
fn a_program_turns_snapshots_off_and_on_and_asks_for_one_at_its_next_safe_point() {
    let site = Site::local();
    let mut job = Puppets::start(&site, 2, SAVABLE);
    job.order("0 hooks it works; 1 hooks it works; 1 allow no");
    site.rankrun("checkpoint snaps").run().assert_fails(125, &["rank 1", "has turned snapshots off"]);
    job.order("1 allow yes");
    for seq in 1..=3 {
        job.tell("* wish\n* spin");
        assert_eq!([job.hear("0 spin: "), job.hear("1 spin: ")], ["1"; 2]);
        assert_eq!(snapshots(&site).last(), Some(&seq));
    }
    job.finish().assert_ok();
    assert_eq!(snapshots(&site), [2, 3]);
}

#[test]
fn a_tool_is_no_part_of_a_snapshot_and_a_rank_may_first_attach_after_a_restart() {
    let site = Site::local();
    site.build_example("puppet");
    let script = "[ $RANK = 0 ] || read -r _; exec ./puppet";
    let mut job = Puppets::of(site.rankrun(&format!("-n 2 --stdin all {SAVABLE}")).script(script), 0);
    job.hear("0 ready");
    job.job.signal(Signal::TERM);
    job.job.finish().assert_status(75);

    let mut job = Puppets::of(site.rankrun("restart snaps"), 0);
    let mut tool = Puppets::of(site.shell(&format!("./puppet {}", job.ask("0 uri"))), 1);
    tool.order("tool send 1 1 hello; tool wish");
    let number = job.ask("1 recv 1 any -").replace("hello from ", "");
    job.tell(&format!("1 recv 1 {number} -"));
    site.rankrun("checkpoint snaps --term").run().assert_status(0);
    job.job.finish().assert_status(75);
    assert_eq!(tool.ask("tool ping 0 -"), "error: the job has ended");
    let mut job = Puppets::of(site.rankrun("restart snaps"), 0);
    job.job.send("\n");
    job.job.close_stdin();
    job.job.finish().assert_ok();
}

#[test]
fn hooks_that_are_added_while_a_snapshot_waits_run_at_a_safe_point() {
    let site = Site::local();
    let mut job = Puppets::start(&site, 1, &format!("-v {SAVABLE}"));
    job.order("0 stall");
    let request = site.rankrun("checkpoint snaps").start();
    job.job.await_message("make for safe point");
    job.order("0 hooks it works; 0 unstall");
    job.job.await_message("trying again");
    job.tell("0 spin");
    request.finish().assert_ok();
    job.hear("0 spin: ");
    assert_eq!(job.finish().assert_status(0).count("it before"), 1);
}

#[test]
fn a_program_may_change_its_say_on_the_way_to_the_safe_point() {
    let site = Site::local();
    let mut job = Puppets::start(&site, 1, SAVABLE);
    job.order("0 hooks it works; 0 fidget");
    assert_eq!(snapshots(&site), [1]);
    job.finish().assert_ok();
}

#[test]
fn a_program_that_asks_for_a_snapshot_which_cannot_begin_goes_on() {
    let site = Site::local();
    let mut job = Puppets::start(&site, 2, &format!("{SAVABLE} --keep-going"));
    job.tell("1 exit 3");
    job.job.await_message("the others go on");
    job.order("0 wish; 0 pass 2; 0 wish");
    job.job.await_message("one of its ranks has died");
    job.finish().assert_status(3);
}

#[test]
fn no_hook_runs_without_those_that_another_rank_has_added_meanwhile() {
    let site = Site::local();
    let mut job = Puppets::start(&site, 2, &format!("-v {SAVABLE}"));
    job.order("0 hooks it works");
    let request = site.rankrun("checkpoint snaps").start();
    job.job.await_message("make for safe point");
    job.order("1 hooks it works");
    job.tell("* spin");
    request.finish().assert_ok();
    assert_eq!(job.hear("0 spin: "), job.hear("1 spin: "));
    assert_eq!(job.finish().assert_status(0).count("it before"), 2);
}
