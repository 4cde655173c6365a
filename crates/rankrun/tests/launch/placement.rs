//! Which host runs each rank.

use testkit::Site;

/// The hosts of ranks 0, 1, and so on.
#[track_caller]
fn planned(site: &Site, arguments: &str) -> String {
    let plan = site.rankrun(&format!("--dry-run --json {arguments}")).run().json();
    let ranks = plan["ranks"].as_array().unwrap();
    assert!(ranks.iter().enumerate().all(|(index, rank)| rank["rank"] == index), "{plan}");
    Vec::from_iter(ranks.iter().map(|rank| rank["host"].as_str().unwrap())).join(" ")
}

#[test]
fn ranks_fill_slots_in_order_and_the_rest_are_spread_evenly() {
    let site = Site::local();
    for (arguments, hosts) in [
        ("-H a:2,b true", "a a b"),
        ("-H a,b,a true", "a a b"),
        ("-n 8 -H a,b true", "a a a a b b b b"),
        ("-n 3 -H a:2,b:2,c:2 true", "a a b"),
        ("-H n[08-10] --ppn 2 true", "n08 n08 n09 n09 n10 n10"),
        ("-H a:2,b:2 --map-by node true", "a b a b"),
        ("-H ada@big,[2001:db8::7]:2 true", "big 2001:db8::7 2001:db8::7"),
        ("-H a:2,b:2 -n 1 true : -n 2 true", "a a b"),
        ("-H a -n 1 true : -H b:2 true", "a b b"),
    ] {
        assert_eq!(planned(&site, arguments), hosts, "{arguments}");
    }
}

#[test]
fn without_hosts_there_is_one_slot_here() {
    Site::local().rankrun("printenv RANKRUN_SIZE").run().assert_ok().assert_stdout("1\n");
}

#[test]
fn a_dry_run_starts_nothing() {
    let site = Site::local();
    site.write_script("spy", "touch started");
    let outcome = site.rankrun("--dry-run -H localhost,a.invalid --ssh ./spy --output logs ./spy").run();
    outcome.assert_ok().assert_prints("a.invalid");
    assert!(!site.path("started").exists() && !site.path("logs").exists());
}

#[test]
fn ranks_run_where_the_dry_run_says() {
    let Some(site) = Site::cluster(3) else { return };
    let options = "-n 7 -H node3:2,head,node1:3 --map-by node";
    let hosts = planned(&site, &format!("{options} true"));
    let outcome = site.rankrun(&format!("{options} --label hostname")).run();
    outcome
        .assert_ok()
        .assert_lines(hosts.split(' ').enumerate().map(|(rank, host)| format!("[{rank}] {host}")));
}

#[test]
fn hosts_that_get_no_rank_are_not_contacted() {
    let Some(site) = Site::cluster(1) else { return };
    site.rankrun("-n 1 -H node1,nowhere hostname").run().assert_ok().assert_stdout("node1\n");
}

#[test]
fn this_host_needs_no_ssh_by_any_of_its_names() {
    let Some(site) = Site::cluster(1) else { return };
    for name in ["localhost", "127.0.0.1", "head", "HEAD", "10.77.0.254"] {
        site.rankrun(&format!("-H {name} --ssh false hostname")).run().assert_ok().assert_stdout("head\n");
    }
}

#[test]
fn a_host_may_be_listed_under_two_names() {
    let Some(site) = Site::cluster(1) else { return };
    let Some(()) = site.build(testkit::Mpi::OpenMpi4, "workloads/hello.c") else { return };
    site.rankrun("-H localhost,head,node1,10.77.0.1 ./hello")
        .run()
        .assert_ok()
        .assert_stdout("ranks=4 sum=6\n");
}

#[test]
fn a_hostfile_means_the_same_in_every_dialect_and_however_it_was_saved() {
    let site = Site::local();
    let utf16: Vec<_> = "\u{feff}a:2\r\nb\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files: [&[u8]; 9] = [
        b"a slots=2\nb slots=1 max_slots=4\n",
        b"a:2\nb:1\n",
        b"a\na\nb\n",
        b"a 2 b 1\n",
        b"a 2 all.q@a UNDEFINED\nb 1 all.q@b UNDEFINED\n",
        b"\xef\xbb\xbf# the new rack\r\n\r\n  a\tslots = 2  # big\r\nb",
        b"a:2\rb\r",
        b"a\xc2\xa0slots=2 \nb \n\n\n",
        &utf16,
    ];
    for file in files {
        site.write("hosts", file);
        assert_eq!(planned(&site, "--hostfile hosts true"), "a a b", "{}", file.escape_ascii());
    }
    site.shell("rankrun --dry-run --hostfile <(echo piped:2) true").run().assert_ok().assert_prints("piped");
}

#[test]
fn a_bad_hostfile_is_refused_with_file_line_and_cause() {
    let site = Site::local();
    for (line, cause) in [("b slots=two", "two"), ("b slot=2", "slot"), ("b:0", "0"), ("b[1-", "b[1-")] {
        site.write("rack", format!("a\n\n{line}\n"));
        site.rankrun("--hostfile rack true").run().assert_fails(2, &["rack:3", cause]);
    }
    site.write("rack", "# none yet\n");
    site.rankrun("--hostfile rack true").run().assert_fails(2, &["rack"]);
}
