//! `--join`: every host starts its own rankrun.

use testkit::{Job, Mpi, Signal, Site, eventually, installed};

const NODES: [&str; 4] = ["node1", "node2", "node3", "node4"];

fn join<'a>(site: &'a Site, hosts: &[&'a str], line: &str) -> Vec<Job> {
    hosts.iter().map(|host| site.shell(line).on(host).start()).collect()
}

#[test]
fn hosts_meet_at_a_port_or_in_a_directory_and_each_shows_its_own_output() {
    let Some(site) = Site::cluster(4).map(Site::unprivileged) else { return };
    let Some(()) = site.build(Mpi::OpenMpi5, "workloads/hello.c") else { return };
    // The second time, the directory has been used before.
    for place in ["tcp://node1:7000", "file://$PWD/meet", "file://$PWD/meet"] {
        let line = format!(
            "rankrun --join {place} --nodes 4 --node-rank $(($(hostname | tr -d a-z) - 1)) --ppn 2 --fanout 2 sh -c 'echo $RANK; ./hello'"
        );
        for (node, job) in (0..).zip(join(&site, &NODES, &line)) {
            let lines = [(2 * node).to_string(), (2 * node + 1).to_string()];
            job.finish()
                .assert_ok()
                .assert_lines(lines.into_iter().chain((node == 0).then(|| "ranks=8 sum=28".into())));
        }
    }
    site.assert_nothing_left();
}

#[test]
fn without_node_ranks_one_of_them_leads_even_on_one_machine() {
    let site = Site::local();
    let Some(()) = site.build(Mpi::OpenMpi4, "workloads/hello.c") else { return };
    let jobs = join(&site, &["head"; 3], "rankrun --join file://$PWD/meet --nodes 3 -n 5 ./hello");
    assert_eq!(
        jobs.into_iter().map(|job| job.finish().assert_ok().stdout().into_owned()).collect::<String>(),
        "ranks=5 sum=10\n"
    );
}

#[test]
fn a_leader_that_has_lost_its_claim_stops_gathering_and_says_why() {
    let site = Site::local();
    let leader = site.shell("rankrun --join file://$PWD/meet --nodes 2 true").start();
    let claim = || {
        let files = std::fs::read_dir(site.path("meet")).into_iter().flatten().flatten();
        files.map(|file| file.path()).find(|path| path.extension().is_some_and(|number| number == "1"))
    };
    // The claim, and then the address.
    eventually("it leads", || claim().is_some_and(|path| path.with_extension("").exists()));
    std::fs::write(claim().unwrap().with_extension("2"), "").unwrap();
    leader.finish().assert_fails(125, &["has stalled"]);
}

#[test]
fn hosts_meet_through_a_redis_that_starts_late_and_its_password_is_never_shown() {
    let Some(site) = Site::cluster(2) else { return };
    let Some(redis) = installed("/usr/bin/redis-server") else { return };
    let line =
        "RANKRUN_REDIS_PASSWORD=sesame rankrun --join 'redis://head?prefix=job' --nodes 2 sh -c 'echo $RANK'";
    let early = join(&site, &NODES[..2], line);
    let _redis = site.shell(&format!("exec {} --save '' --requirepass sesame", redis.display())).start();
    let check = |jobs: Vec<Job>| {
        let mut ranks = Vec::from_iter(jobs.into_iter().flat_map(|job| job.finish().assert_ok().lines()));
        ranks.sort();
        assert_eq!(ranks, ["0", "1"]);
    };
    check(early);
    check(join(&site, &NODES[..2], line));
    for (url, status) in
        [("redis://:wrong@head", 125), ("redis://:wrong@head:x", 2), ("rediss://:wrong@head", 2)]
    {
        let refusal = site.rankrun(&format!("--join {url} --nodes 2 true")).run();
        assert!(!refusal.assert_status(status).stderr().contains("wrong"), "{refusal}");
    }
}

#[test]
fn each_host_runs_its_own_program_with_its_own_variables_whatever_the_leader_says() {
    let Some(site) = Site::cluster(2) else { return };
    let options = "--join tcp://node1:7000 --nodes 2 --stdin all";
    let mut leader =
        site.rankrun(&format!("{options} -x WORD=leaders")).script("head -n 1").on("node1").start();
    leader.send("touch planted\n");
    let follower = site.rankrun(options).script("echo \"own$WORD\"; sh").on("node2").run();
    follower.assert_ok().assert_stdout("own\n");
    leader.finish().assert_ok().assert_stdout("touch planted\n");
    assert!(!site.path("planted").exists());
}

#[test]
fn a_host_with_another_secret_or_other_terms_is_turned_away_and_no_rank_sees_the_secret() {
    let Some(site) = Site::cluster(2) else { return };
    site.write("secret", "sesame\n");
    let line = |options: &str| {
        site.rankrun(&format!("--join tcp://node1:7000 {options}")).script("echo \"[$RANKRUN_SECRET]\"")
    };
    let leader = line("--nodes 2 --secret-file secret").on("node1").start();
    line("--nodes 2").on("node2").run().assert_fails(125, &["same secret"]);
    line("--nodes 3 --secret-file secret").on("node2").run().assert_fails(125, &["--nodes"]);
    line("--nodes 2").env("RANKRUN_SECRET", "sesame").on("node2").run().assert_ok().assert_stdout("[]\n");
    leader.finish().assert_ok();
}

#[test]
fn hosts_that_do_not_come_are_missed_within_the_start_timeout() {
    let Some(site) = Site::cluster(2) else { return };
    let line = "--join tcp://node1:7000 --nodes 3 --start-timeout 1 true";
    site.rankrun(line).on("node1").run().assert_fails(125, &["only 1 of 3", "node1"]);
    site.rankrun(line).on("node2").run().assert_fails(125, &["no job to join", "connection refused"]);
}

#[test]
fn whichever_rankrun_is_killed_the_others_end_and_nothing_is_left() {
    let Some(site) = Site::cluster(3) else { return };
    for (victim, &node) in NODES[..2].iter().enumerate() {
        let mut jobs = join(
            &site,
            &NODES[..3],
            "exec rankrun --join tcp://node1:7000 --nodes 3 sh -c 'echo up; sleep 999'",
        );
        jobs.iter_mut().for_each(|job| job.await_output("up"));
        site.process(|process| process.host == node && process.name == "rankrun" && !process.is_daemon())
            .signal(Signal::KILL);
        jobs.remove(victim);
        jobs.into_iter().for_each(|job| _ = job.finish().assert_fails(125, &["lost"]));
        site.assert_nothing_left();
    }
}

#[test]
fn no_part_of_a_snapshot_travels_between_hosts_that_have_joined() {
    let Some(site) = Site::cluster(2) else { return };
    let mut jobs = join(
        &site,
        &NODES[..2],
        "rankrun --name job --join tcp://node1:7000 --nodes 2 --checkpoint-dir /tmp/snaps sh -c 'echo up; sleep 999'",
    );
    jobs.iter_mut().for_each(|job| job.await_output("up"));
    site.rankrun("checkpoint job")
        .on("node1")
        .run()
        .assert_fails(125, &["node2", "file system that they share"]);
    site.rankrun("kill job").on("node2").run().assert_ok();
    jobs.into_iter().for_each(|job| _ = job.finish().assert_status(130));
}

#[test]
fn a_follower_resumes_only_its_own_command_line() {
    let Some(site) = Site::cluster(2) else { return };
    let line = |script: &str| {
        format!(
            "exec rankrun --join tcp://node1:7000 --nodes 2 --checkpoint-dir snaps --resume sh -c '{script}'"
        )
    };
    let saved = line("echo up; sleep 999");
    let mut jobs = join(&site, &NODES[..2], &saved);
    jobs.iter_mut().for_each(|job| job.await_output("up"));
    site.process(|it| it.host == "node2" && it.name == "rankrun" && !it.is_daemon()).signal(Signal::TERM);
    jobs.into_iter().for_each(|job| _ = job.finish().assert_status(75));
    let jobs = [site.shell(&saved).on("node1").start(), site.shell(&line("echo new")).on("node2").start()];
    jobs.into_iter().for_each(|job| _ = job.finish().assert_fails(125, &["node2", "another command line"]));
}

#[test]
fn a_followers_timeout_saves_the_job_too() {
    let Some(site) = Site::cluster(2) else { return };
    let line = |limit| {
        format!(
            "exec rankrun --join tcp://node1:7000 --nodes 2 --checkpoint-dir snaps --timeout {limit} sleep 999"
        )
    };
    let jobs = [site.shell(&line("1h")).on("node1").start(), site.shell(&line("8s")).on("node2").start()];
    jobs.into_iter().for_each(|job| _ = job.finish().assert_fails(124, &["snapshot 1"]));
}

#[test]
fn a_recovery_takes_back_the_files_of_the_leader_and_of_a_follower() {
    let Some(site) = Site::cluster(2) else { return };
    let script = "echo up; until [ -e go ]; do sleep 0.05; done; echo once >>log$RANK; \
                  until [ -s log0 ] && [ -s log1 ]; do sleep 0.05; done; [ $RANK = 0 ] || [ -e failed ] || { touch failed; exit 1; }";
    let line =
        "--join tcp://node1:7000 --nodes 2 --checkpoint-dir snaps --max-restarts 1 --no-rollback failed";
    let mut jobs = ["node1", "node2"].map(|host| site.rankrun(line).script(script).on(host).start());
    jobs.iter_mut().for_each(|job| job.await_output("up"));
    site.rankrun("checkpoint snaps").run().assert_ok();
    site.write("go", "");
    jobs.into_iter().for_each(|job| _ = job.finish().assert_status(0));
    assert!(site.path("failed").exists());
    assert_eq!([site.read("log0"), site.read("log1")], ["once\n"; 2]);
}
