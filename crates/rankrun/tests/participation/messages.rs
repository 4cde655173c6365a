//! Messages between ranks and tools.

use testkit::{ORDINARY_USER, Signal, Site, eventually};

use crate::Puppets;

#[test]
fn messages_are_matched_by_tag_and_sender_and_keep_their_order() {
    let Some(site) = Site::cluster(3) else { return };
    let mut job = Puppets::start(&site, 4, "-H node[1-3]");
    job.order("2 send 3 1 a; 2 broadcast 1 b; 2 send 3 2 other; 2 send 3 1 c; 0 send 3 1 z");
    assert_eq!(job.ask("3 recv 1 0 -"), "z from 0");
    assert_eq!([(); 3].map(|()| job.ask("3 recv 1 any -")), ["a from 2", "b from 2", "c from 2"]);
    assert_eq!([job.ask("0 recv 1 any -"), job.ask("1 recv 1 2 -")], ["b from 2"; 2]);
    assert!(job.ask("2 recv 1 any 10").contains("for a message with tag 1 from any rank"));
    assert!(job.ask("2 send 4 1 x").contains("no rank 4 in a job of 4"));
    job.finish().assert_ok();
}

#[test]
fn receives_are_served_in_order_and_one_that_is_cancelled_gives_its_message_back() {
    let site = Site::local();
    let mut job = Puppets::start(&site, 2, "");
    job.order("1 post first 1; 1 post second 1; 1 listen rest 1");
    job.order("0 send 1 1 a; 0 send 1 1 b; 0 send 1 1 c; 0 send 1 1 d");
    assert_eq!([job.ask("1 next rest"), job.ask("1 next second")], ["c from 0", "b from 0"]);
    job.order("1 cancel first");
    assert_eq!(job.ask("1 next first"), "error: the receive was cancelled");
    assert_eq!([job.ask("1 next rest"), job.ask("1 next rest")], ["a from 0", "d from 0"]);
    job.finish().assert_ok();
}

#[test]
fn a_receiver_that_does_not_read_holds_up_its_sender_alone_and_loses_nothing() {
    let Some(site) = Site::cluster(2) else { return };
    let mut job = Puppets::start(&site, 3, "-H node[1-2]");
    assert_eq!(job.ask("0 flood 2 65408"), "16");
    job.order("0 send 1 1 free; 0 ping 2 -");
    job.tell("0 bulk 2 67108864\n2 drain 17");
    assert_eq!(
        [job.hear("0 bulk: "), job.hear("2 drain: ")],
        ["ok".into(), (16 * 65408 + (64 << 20)).to_string()]
    );
    assert!(job.ask("0 bulk 2 67108865").contains("limit of 64 MiB"));
    job.finish().assert_ok();
}

#[test]
fn messages_wait_for_a_rank_that_attaches_late_and_outlive_their_sender() {
    let site = Site::local();
    site.build_example("puppet");
    let late = "until [ -e sent ]; do sleep 0.01; done; printf '1 recv 1 0 -\\n1 recv 1 0 -\\n' | ./puppet";
    let script =
        format!("if [ $RANK = 0 ]; then echo '0 send 1 1 early' | ./puppet; touch sent; else {late}; fi");
    let outcome = site.rankrun("-n 2").script(&script).run();
    outcome.assert_ok().assert_prints("1 recv: early from 0\n").assert_prints("has exited\n");
}

#[test]
fn a_ping_times_out_while_its_rank_is_stopped() {
    let site = Site::local();
    let mut job = Puppets::start(&site, 2, "");
    let find = || site.process(|it| it.variable("RANKRUN_RANK").is_some_and(|rank| rank == "1"));
    find().signal(Signal::STOP);
    eventually("it is stopped", || find().is_stopped());
    assert!(job.ask("0 ping 1 50").contains("for rank 1 to answer a ping"));
    find().signal(Signal::CONT);
    job.order("0 ping 1 -");
    job.finish().assert_ok();
}

#[test]
fn a_tool_of_the_same_user_attaches_on_any_host_of_the_job_and_no_other_does() {
    let Some(site) = Site::cluster(3) else { return };
    let mut job = Puppets::start(&site, 2, "-H node[1-2]");
    let tool = format!("./puppet {}", job.ask("1 uri"));
    job.order("1 put k v");
    for host in ["head", "node1"] {
        let mut tool = Puppets::of(site.shell(&tool).on(host), 1);
        job.tell("1 echo 5");
        tool.order("tool ping 0 -; tool send 1 5 hello");
        assert_eq!([tool.ask("tool recv 5 1 -"), tool.ask("tool get 1 k -")], ["hello from 1", "v"]);
        tool.order("tool send 0 6 bye");
        tool.finish().assert_ok();
        let number = job.ask("0 recv 6 any -").replace("bye from ", "");
        assert!(job.ask(&format!("0 recv 6 {number} -")).contains("has left the job"));
    }
    for stranger in [site.shell(&tool).on("node3"), site.shell(&tool).user(ORDINARY_USER)] {
        assert!(stranger.run().assert_status(1).stderr().contains("of yours runs on this host"));
    }

    let mut tool = Puppets::of(site.shell(&tool), 1);
    tool.tell("tool recv 1 any -");
    job.finish().assert_ok();
    assert_eq!(tool.hear("tool recv: "), "error: the job has ended");
}

#[test]
fn a_receive_from_any_rank_fails_once_no_sender_is_left() {
    let Some(site) = Site::cluster(2) else { return };
    let mut job = Puppets::start(&site, 4, "-H node[1-2]");
    job.tell("1 exit 0\n3 exit 0");
    assert!(job.ask("0 recv 7 1 -").contains("has exited") && job.ask("0 recv 7 3 -").contains("has exited"));
    assert!(job.ask("0 recv 7 any 50").contains("waited"));
    job.tell("2 send 0 7 last\n2 exit 0");
    assert_eq!(job.ask("0 recv 7 any -"), "last from 2");
    let failure = "error: no sender is left for a message with tag 7: every rank but 0 has ended";
    assert_eq!(job.ask("0 recv 7 any -"), failure);
    job.tell("0 send 0 7 own\n0 recv 7 any -");
    assert_eq!(job.hear("0 recv: "), "own from 0");
    assert_eq!(job.ask("0 recv 7 any -"), failure);
    job.finish().assert_ok();
}

#[test]
fn a_tool_that_has_written_to_a_rank_counts_as_a_sender_until_it_leaves() {
    let site = Site::local();
    let mut job = Puppets::start(&site, 2, "");
    let mut tool = Puppets::of(site.shell(&format!("./puppet {}", job.ask("0 uri"))), 1);
    tool.order("tool send 0 7 hello");
    assert!(job.ask("0 recv 7 any -").starts_with("hello"));
    job.tell("1 exit 0");
    assert!(job.ask("0 recv 7 1 -").contains("has exited"));
    assert!(job.ask("0 recv 7 any 50").contains("waited"));
    tool.finish().assert_ok();
    assert!(job.ask("0 recv 7 any -").contains("no sender is left"));
    job.finish().assert_ok();
}
