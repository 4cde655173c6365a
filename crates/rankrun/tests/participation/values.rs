//! Facts, values and fences.

use testkit::Site;

use crate::Puppets;

#[test]
fn a_rank_knows_its_job_and_a_program_by_itself_is_a_job_of_one() {
    let Some(site) = Site::cluster(2).map(Site::unprivileged) else { return };
    let mut job = Puppets::start(&site, 3, "-H node[1-2]");
    assert_eq!(job.ask("2 facts"), r#"3 node2 ["node1", "node2"] 0 true"#);
    job.finish().assert_ok();

    let mut alone = Puppets::of(site.shell("./puppet"), 1);
    assert_eq!(alone.ask("0 facts"), r#"1 head ["head"] 0 false"#);
    alone.order("0 put k v; 0 fence all collect -; 0 bulk 0 5000000; 0 hooks a works; 0 pass 3; 0 ping 0 -");
    assert_eq!([alone.ask("0 get 0 k -"), alone.ask("0 drain 1")], ["v", "5000000"]);
    assert!(alone.ask("0 wish").contains("not enabled"));
    alone.finish().assert_ok();
    site.assert_nothing_left();
}

#[test]
fn a_value_is_no_older_than_the_last_fence_whether_or_not_that_collected() {
    let Some(site) = Site::cluster(3) else { return };
    let mut job = Puppets::start(&site, 4, "-H node[1-3]");
    for (value, ranks, manner) in
        [("a", "all", "collect"), ("b", "all", "leave"), ("c", "0,3", "collect"), ("d", "all", "leave")]
    {
        job.order(&format!("3 put key {value}"));
        job.tell(&format!("* fence {ranks} {manner} -"));
        assert_eq!([job.hear("0 fence: "), job.hear("3 fence: ")], ["ok"; 2]);
        assert_eq!([job.hear("1 fence: "), job.hear("2 fence: ")].map(|it| it == "ok"), [ranks == "all"; 2]);
        assert_eq!(job.ask("0 get 3 key -"), value);
    }
    job.finish().assert_ok();
}

#[test]
fn a_get_waits_for_its_value_or_its_timeout_or_its_ranks_end() {
    let Some(site) = Site::cluster(2) else { return };
    let mut job = Puppets::start(&site, 2, "-H node[1-2]");
    assert!(job.ask("0 get 1 late 10").contains(r#"for rank 1 to put "late""#));
    job.tell("0 get 1 late -\n0 await shared\n1 put late here\n1 set shared too");
    assert_eq!([job.hear("0 get: "), job.hear("0 await: ")], ["here", "too"]);
    assert!(job.ask(&format!("0 put {} v", "k".repeat(2000))).contains("1024 bytes"));
    assert!(job.ask("0 get 2 k -").contains("no rank 2"));

    job.tell("0 get 1 never -\n1 exit 0");
    assert_eq!(job.hear("0 get: "), "error: rank 1 on node2 has exited");
    assert_eq!(job.ask("0 get 1 late -"), "here");
    job.finish().assert_ok();
}

#[test]
fn a_fence_fails_for_a_rank_that_exits_without_joining_and_not_for_one_that_has_joined() {
    let Some(site) = Site::cluster(3) else { return };
    let mut job = Puppets::start(&site, 3, "-H node[1-3]");
    assert!(job.ask("2 fence all leave 0").contains("ranks 0-2 to join a fence"));
    job.tell("2 exit 0\n0 recv 1 2 -");
    assert!(job.hear("0 recv: ").contains("has exited"));
    job.tell("* fence all leave -");
    assert_eq!([job.hear("0 fence: "), job.hear("1 fence: ")], ["ok"; 2]);
    assert_eq!(job.ask("0 fence all leave -"), "error: rank 2 on node3 has exited");
    job.finish().assert_ok();
}

#[test]
fn a_second_process_of_a_rank_has_the_store_and_not_the_messages() {
    let site = Site::local();
    site.build_example("puppet");
    let second = "printf '0 get 0 k -\\n0 send 0 1 x\\n' | ./puppet";
    let script =
        format!("{{ echo '0 put k v'; until [ -e go ]; do sleep 0.01; done; {second} >second; }} | ./puppet");
    let mut job = site.rankrun("").script(&script).start();
    job.await_output("0 put: ok");
    site.write("go", "");
    job.finish().assert_ok();
    assert!(site.read("second").contains("0 get: v\n0 send: error: another process of this rank"));
}
