//! Whom a `tcp://` store lets in.

use testkit::{ORDINARY_USER, Site};

#[test]
fn a_tcp_store_is_for_those_with_its_users_secret() {
    let Some(site) = Site::cluster(2) else { return };
    site.build_example("store_user");
    site.shell("mkdir second; install -d -o 65534 theirs").run().assert_ok();
    let client = || site.shell("./store_user tcp://node1:7000 </dev/null").on("node2");
    let refused = |launch: testkit::Launch<'_>| {
        let outcome = launch.run();
        assert!(outcome.assert_status(1).stderr().contains("share no home"), "{outcome}");
    };

    let mut server = site.shell("./store_user tcp://node1:7000").on("node1").start();
    server.await_output("visit 1\n");
    refused(client().user(ORDINARY_USER).env("HOME", site.path("theirs")));
    refused(client().env("HOME", site.path("second")));
    client().run().assert_ok().assert_stdout("visit 2\n");
    server.close_stdin();
    server.finish().assert_ok();

    // A rank does not see RANKRUN_SECRET, and gets in all the same.
    let mut server =
        site.rankrun("-H node1 ./store_user tcp://node1:7000").env("RANKRUN_SECRET", "sesame").start();
    server.await_output("visit 1\n");
    refused(client());
    client().env("RANKRUN_SECRET", "sesame").run().assert_ok().assert_stdout("visit 2\n");
    server.close_stdin();
    server.finish().assert_ok();
}

#[test]
fn pytorchs_open_store_on_another_host_is_used_only_when_the_url_says_so() {
    let Some((site, python)) = Site::cluster(2).zip(testkit::peer("torch/bin/python")) else { return };
    site.build_example("store_user");
    let script =
        "import torch.distributed as d; s = d.TCPStore('node1', 7000, is_master=True); print('up'); input()";
    let mut server = site.shell(&format!("{} -uc \"{script}\"", python.display())).on("node1").start();
    server.await_output("up");
    let visit = |host, query: &str| {
        site.shell(&format!("./store_user 'tcp://node1:7000{query}' </dev/null")).on(host).run()
    };
    assert!(visit("node2", "").assert_status(1).stderr().contains("add ?serve=pytorch"));
    visit("node2", "?serve=pytorch").assert_ok().assert_stdout("visit 1\n");
    visit("node1", "").assert_ok().assert_stdout("visit 2\n");
}
