//! Strangers get nothing and stall nothing, and input beyond the limits is refused.
//!
//! The strangers run on a cluster's head, where the only sockets are the test's own.

use testkit::{Job, Launch, ORDINARY_USER, Site};

use crate::AWAIT_GO;

const LINK_PORT: &str = "7000";

/// A job of root's that has yet to wire up, and where it listens on the head.
struct Target {
    job: Job,
    pmix_port: String,
    namespace: String,
    control: String,
}

impl Target {
    fn start(site: &Site) -> Option<Self> {
        site.build_pmix("workloads/fence.c")?;
        let script =
            format!("echo $PMIX_NAMESPACE ${{PMIX_SERVER_URI3##*:}} $RANK up; {AWAIT_GO}; exec ./fence 64 3");
        let options = format!("-H head,node1 --ports {LINK_PORT}-{LINK_PORT}");
        let mut job = site.shell(&format!("ulimit -n 1024; exec rankrun {options} sh -c '{script}'")).start();
        job.await_lines("up", 2);
        let line = job.so_far().lines().into_iter().find(|line| line.ends_with(" 0 up")).unwrap();
        let [namespace, pmix_port] = [0, 1].map(|field| line.split(' ').nth(field).unwrap().to_owned());
        let control =
            site.shell(r"grep -om1 '@rankrun/.*' /proc/net/unix").run().stdout().trim()[1..].to_owned();
        Some(Self { job, pmix_port, namespace, control })
    }

    fn addresses(&self) -> [&str; 3] {
        [LINK_PORT, &self.pmix_port, &self.control]
    }

    fn assert_unharmed(self, site: &Site) {
        for process in site.processes().iter().filter(|process| process.name == "rankrun") {
            process.assert_small();
        }
        site.rankrun("ps sh").run().assert_ok().assert_prints("running");
        site.write("go", "");
        self.job.finish().assert_status(0).assert_prints("\n64 ");
    }
}

fn stranger<'a>(site: &'a Site, arguments: &str) -> Launch<'a> {
    site.copy("programs/stranger.py");
    site.shell(&format!("exec python3 stranger.py {arguments}"))
}

#[test]
fn junk_on_any_socket_harms_nothing() {
    let Some(site) = Site::cluster(1) else { return };
    let Some(target) = Target::start(&site) else { return };
    for address in target.addresses() {
        for user in [0, ORDINARY_USER] {
            stranger(&site, &format!("junk {address}")).user(user).run().assert_stdout("done\n");
        }
    }
    target.assert_unharmed(&site);
}

#[test]
fn more_idle_strangers_than_there_are_descriptors_stall_nothing() {
    let Some(site) = Site::cluster(1) else { return };
    let Some(target) = Target::start(&site) else { return };
    let _loiterers = target.addresses().map(|address| {
        let mut loiterer = stranger(&site, &format!("loiter {address} 1500")).user(ORDINARY_USER).start();
        loiterer.await_output("loitering");
        loiterer
    });
    target.assert_unharmed(&site);
}

#[test]
fn the_pmix_port_admits_the_jobs_user_and_no_one_who_claims_to_be() {
    let Some(site) = Site::cluster(1) else { return };
    let Some(target) = Target::start(&site) else { return };
    let introduce = |to: &Target| stranger(&site, &format!("pmix {} {} 0", to.pmix_port, to.namespace));
    introduce(&target).user(ORDINARY_USER).run().assert_stdout("refused\n");
    target.assert_unharmed(&site);

    std::fs::remove_file(site.path("go")).unwrap();
    introduce(&Target::start(&site).unwrap()).run().assert_stdout("admitted\n");
}

#[test]
fn the_control_socket_answers_only_the_jobs_user() {
    let Some(site) = Site::cluster(1) else { return };
    let Some(target) = Target::start(&site) else { return };
    let request: String = wire::encode(&"Ranks").iter().map(|byte| format!("{byte:02x}")).collect();
    let ask = |user| stranger(&site, &format!("ask {} {request}", target.control)).user(user).run();
    assert_ne!(ask(0).assert_ok().stdout(), "0\n");
    ask(ORDINARY_USER).assert_stdout("0\n");
    target.assert_unharmed(&site);
}

#[test]
fn a_link_shows_nothing_to_a_listener_and_gives_nothing_for_a_replay() {
    let Some(site) = Site::cluster(1) else { return };
    let mut recorder = stranger(&site, &format!("record {LINK_PORT}")).start();
    recorder.await_output("recording");
    let Some(target) = Target::start(&site) else { return };
    recorder.await_until("records", |so_far| so_far.lines().len() > 4);
    let conversation: String = recorder.so_far().stdout().lines().skip(1).collect();
    let printed: String = target.namespace.bytes().map(|byte| format!("{byte:02x}")).collect();
    assert!(!conversation.contains(&printed));

    // The answer to a greeting is a fresh public key, which is of no use without the caller's private one.
    let replay = |hex: &str| stranger(&site, &format!("ask {LINK_PORT} {hex}")).run();
    let answered: usize = replay(&conversation).assert_ok().stdout().trim().parse().unwrap();
    assert!(answered <= wire::ANSWER_BYTES);
    replay(&conversation[..2 * wire::GREETING_BYTES]).assert_lines([wire::ANSWER_BYTES]);
    replay(&"5a".repeat(wire::GREETING_BYTES)).assert_stdout("0\n");
    target.assert_unharmed(&site);
}

#[test]
fn no_secret_is_on_a_command_line_and_a_jobs_directory_is_private() {
    let Some(site) = Site::cluster(1) else { return };
    let mut job = site.rankrun("-H node1").env("TOKEN", "hunter2").script(crate::IDLE).start();
    job.await_output("up");
    let rank = site.process(|process| process.host == "node1" && process.variable("RANK").is_some());
    // Libraries must be told this one, which is made from the job's public id.
    let fabric_key = rank.variable("FI_OPX_UUID").unwrap();
    let is_long_hex = |word: &str| word.len() >= 32 && word != fabric_key;
    for text in site.processes().into_iter().map(|process| process.command).chain(rank.environment()) {
        assert!(!text.split(|c: char| !c.is_ascii_hexdigit()).any(is_long_hex), "{text}");
    }
    assert!(site.processes().iter().all(|process| !process.command.contains("hunter2")));
    let files = site.testbed("files");
    let directory = files.lines().find_map(|line| line.strip_prefix("node1 ")).unwrap();
    assert_eq!(site.testbed(&format!("on node1 stat -c %a {directory}")), "700\n");
}

#[test]
fn junk_from_a_rank_on_its_pmi_socket_closes_only_that() {
    let site = Site::local();
    let script = "head -c 100M /dev/zero >&$PMI_FD 2>/dev/null; cat <&$PMI_FD >/dev/null 2>&1; echo closed";
    site.rankrun("-n 2 bash -c").args([script]).run().assert_status(0).assert_lines(["closed"; 2]);
}

#[test]
fn a_host_name_is_never_an_ssh_option_or_shell_text() {
    let site = Site::local();
    site.write_script("spy", "touch called");
    for name in
        ["-oProxyCommand=x", "-l@a", "ada@-F", "a$(id)", "`id`", "a&b", "a|b", "a'b", "$USER@a", "a\u{1b}[2J"]
    {
        site.write("hosts", format!("{name}\n"));
        for option in [format!("--hosts={name}"), "--hostfile=hosts".into()] {
            let outcome = site.rankrun("--ssh ./spy").args([&option, "true"]).run();
            assert!(!outcome.assert_fails(2, &[]).err.contains(&0x1b), "{outcome}");
        }
    }
    assert!(!site.path("called").exists());
}

#[test]
fn what_a_rank_or_ssh_printed_cannot_steer_the_terminal_through_a_message() {
    let site = Site::local();
    site.write_script("hostile", r"printf '\033[2Jgone\n' >&2; exit 3");
    for arguments in ["--output logs ./hostile", "-H a.invalid --ssh ./hostile true"] {
        let outcome = site.rankrun(arguments).run();
        assert!(!outcome.assert_says("gone").err.contains(&0x1b), "{outcome}");
    }
}

#[test]
fn input_beyond_the_limits_is_refused_in_little_memory_and_time() {
    let site = Site::local();
    for arguments in [
        "-H 'n[1-1048577]'",
        "-H 'a[1-99999]b[1-99999]c[1-99999]d[1-99999]'",
        "-H 'n[0-18446744073709551615]'",
        "-H 'n[1-1000000]:16777216'",
        "-H 'n[1-1000]' --ppn 16777216",
        "-n 16777216 true : -n 1",
        "--hostfile /dev/zero",
        "--hostfile <(yes node)",
        "--hostfile <(yes 'n[1-1000000]' | head -100000)",
    ] {
        let script = format!("ulimit -v 500000 -t 20; rankrun --dry-run {arguments} true");
        site.shell(&script).run().assert_fails(2, &[]);
    }
}

#[test]
fn a_value_beyond_the_limit_fails_its_rank_and_hangs_nothing() {
    let site = Site::local();
    let Some(()) = site.build_pmix("workloads/fence.c") else { return };
    let outcome = site.rankrun(&format!("./fence {} 1", 65 << 20)).run();
    assert!(outcome.assert_says("rank 0").assert_stdout("").status() != Some(0), "{outcome}");
}
