//! What the others hear of a lost rank or host.

use testkit::Site;

use crate::Puppets;

#[test]
fn handlers_hear_of_a_dead_rank_and_every_call_that_involves_it_names_it() {
    let Some(site) = Site::cluster(3) else { return };
    let mut job = Puppets::start(&site, 3, "-H node[1-3] --keep-going");
    job.order("0 handle kept; 0 handle removed; 0 unhandle removed; 2 send 0 1 last");
    assert_eq!(job.ask("1 flood 2 65408"), "16");
    job.tell("0 fence all leave -\n1 bulk 2 1\n2 exit 3");
    let words = "rank 2 on node3 exited with status 3";
    assert_eq!(job.hear("0 kept hears false "), words);
    assert_eq!([job.hear("0 fence: error: "), job.hear("1 bulk: error: ")], [words; 2]);

    assert_eq!(job.ask("0 recv 1 2 -"), "last from 2");
    for call in ["recv 1 2 -", "recv 1 any -", "send 2 1 x", "ping 2 -", "get 2 k -", "fence 0,2 leave -"] {
        assert_eq!(job.ask(&format!("0 {call}")), format!("error: {words}"));
    }
    job.order("1 broadcast 1 on");
    assert_eq!(job.ask("0 recv 1 any -"), "on from 1");
    job.tell("1 handle late");
    assert_eq!(job.hear("1 late hears false "), words);
    assert_eq!(job.finish().assert_status(3).count("removed hears"), 0);
}

#[test]
fn under_keep_going_the_others_hear_of_a_lost_host_and_go_on() {
    let Some(site) = Site::cluster(2) else { return };
    let mut job = Puppets::start(&site, 4, "-H node[1-2] --keep-going --host-timeout 5");
    job.order("0 handle it");
    job.tell("1 get 3 k -");
    site.testbed("crash node2");
    assert!(job.hear("0 it hears true ").starts_with("each of ranks 2-3 on node2 was lost with its host"));
    assert!(job.hear("1 get: ").starts_with("error: rank 3 on node2 was lost"));
    job.order("0 send 1 1 still");
    assert_eq!(job.ask("1 recv 1 0 -"), "still from 0");
    job.finish().assert_status(125).assert_says("node2");
    site.assert_nothing_left();
}

#[test]
fn without_keep_going_a_rank_that_outlasts_sigterm_hears_why() {
    let site = Site::local();
    site.build_example("puppet");
    let mut job =
        Puppets::of(site.rankrun("-n 2 --stdin all --grace 1h").script("trap '' TERM; exec ./puppet"), 2);
    job.tell("0 recv 1 1 -\n0 exit 9\n1 exit 3");
    assert!(job.hear("0 recv: ").ends_with("exited with status 3"));
    job.finish().assert_fails(3, &["rank 1"]);
}
