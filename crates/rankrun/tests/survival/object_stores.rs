//! Snapshots in a real S3 server.

use testkit::{Mpi, S3_KEY, S3_SECRET, S3Server, Site, eventually, peer};

use crate::background::{begin_snapshot, snapshots, writer};
use crate::chaos::take_files;
use crate::hosts::YIELD;
use crate::{WRITER, WRITER_END, conclude, count, stop, uninterrupted};

fn assert_has_no_secret(site: &Site) {
    site.shell(&format!("grep -r {S3_SECRET} s3/data/bucket")).user(0).run().assert_status(1);
}

fn assert_has_no_unfinished_upload(site: &Site) {
    site.shell("find s3/data/.minio.sys/multipart -type f").user(0).run().assert_stdout("");
}

#[test]
fn an_mpi_job_outlives_its_hosts_and_its_launcher_with_its_files_and_its_log() {
    let Some(site) = Site::cluster(4).map(Site::unprivileged) else { return };
    let (Some(server), Some(())) = (site.s3_server(), site.build(Mpi::OpenMpi5, "workloads/churn.c")) else {
        return;
    };
    take_files(&site);
    let expected = uninterrupted(&site, &format!("{YIELD} -H node[1-2] ./churn 600 12 files"));
    let files = take_files(&site);

    let script = format!(
        "rankrun {YIELD} -H $HOSTS --checkpoint-dir s3://bucket/job --resume ./churn 600 12 files >>log"
    );
    let launch = |hosts| site.shell(&script).envs(server.variables()).env("HOSTS", hosts);
    // The job comes to a halt at a change to its files that follows the first snapshot.
    server.rule("hold", "PUT .*/journal/000002/log/00000009-");
    let _first = launch("node[1-2] --checkpoint-every 500ms").on("node1").start();
    server.await_held();
    eventually("the snapshot is durable", || snapshots(&server) == [1]);
    site.testbed("crash node1");
    site.testbed("crash node2");
    server.rule("hold", "");

    launch("node[3-4]").on("node3").run().assert_status(0).assert_says("taken back to snapshot 1");
    assert_eq!((site.read("log"), take_files(&site)), (expected, files));
    let requests = site.read("s3/requests");
    assert!(requests.contains("10.77.0.2 PUT /bucket/job/snapshot-000001/part-1"), "{requests}");
    assert!(requests.contains("10.77.0.4 GET /bucket/job/snapshot-000001/part-1"), "{requests}");
    assert_has_no_secret(&site);
}

#[test]
fn pytorch_outlives_its_hosts() {
    let (Some(site), Some(python)) = (Site::cluster(4), peer("torch/bin/python")) else { return };
    let Some(server) = site.s3_server() else { return };
    site.copy("workloads/ddp.py");
    let command = format!(
        "-H node[1-2] -x TORCHINDUCTOR_CACHE_DIR=cache {} ddp.py --steps 300 --sleep 0.005",
        python.display()
    );
    let expected = uninterrupted(&site, &command);
    let mut job = server.rankrun(&format!("--checkpoint-dir s3://bucket/job {command}")).start();
    job.await_output("step 100\n");
    let first = stop(job);
    site.testbed("crash node1");
    site.testbed("crash node2");
    let second = server.rankrun("restart s3://bucket/job -H node[3-4]").run();
    assert_eq!(first.stdout() + second.assert_ok().stdout(), expected);
}

#[test]
fn hosts_that_join_need_no_disk_in_common() {
    let Some(site) = Site::cluster(4).map(Site::unprivileged) else { return };
    let Some(server) = site.s3_server() else { return };
    site.write("program", r#"echo a >>file$RANK; echo up; until [ -e go ]; do sleep 0.1; done; echo b >>file$RANK; echo done; until [ -e end ]; do sleep 0.1; done"#);
    let join = |hosts: [&'static str; 2]| {
        let options =
            format!("--join tcp://{}:7000 --nodes 2 --checkpoint-dir s3://bucket/job --resume", hosts[0]);
        hosts.map(|host| {
            server
                .rankrun(&format!("{options} sh program"))
                .env("RANKRUN_SECRET", "known to both")
                .on(host)
                .start()
        })
    };
    let mut jobs = join(["node1", "node2"]);
    jobs.iter_mut().for_each(|job| job.await_output("up"));
    server.rankrun("checkpoint s3://bucket/job").run().assert_ok();
    site.write("go", "");
    jobs.iter_mut().for_each(|job| job.await_output("done"));
    server.rankrun("kill s3://bucket/job").run().assert_ok();
    jobs.into_iter().for_each(|job| _ = job.finish());

    site.write("end", "");
    join(["node3", "node4"])
        .into_iter()
        .for_each(|job| _ = job.finish().assert_status(0).assert_prints("done"));
    assert_eq!([site.read("file0"), site.read("file1")], ["a\nb\n"; 2]);
}

#[test]
fn a_server_that_is_killed_in_mid_write_costs_at_most_that_snapshot() {
    let Some(site) = Site::cluster(1) else { return };
    let Some(mut server) = site.s3_server() else { return };
    let mut job = writer(&server, "-H node1");
    server.rule("hold", "partNumber=2");
    let request = server.rankrun("checkpoint s3://bucket/job").start();
    server.await_held();
    server.kill();
    server.rule("hold", "");
    server.start();
    request.finish().assert_prints("snapshot 1 is durable");

    let request = begin_snapshot(&server);
    server.kill();
    server.rule("hold", "");
    job.send("word1\n");
    job.await_message("the change waits");
    assert!(!site.path("words").exists());
    request
        .finish()
        .assert_fails(125, &["no answer from http://head", "s3://bucket/job/snapshot-000002/part-0"]);
    server.start();
    job.await_output("1 word1");
    assert_eq!(snapshots(&server), [1]);
    server.rankrun("kill s3://bucket/job").run().assert_ok();
    assert!(!job.finish().stderr().contains("X-Amz"));

    server.rankrun("inspect s3://bucket/job --verify").run().assert_ok();
    let mut job = server.rankrun("restart s3://bucket/job").start();
    count(&mut job, 1);
    conclude(job).assert_status(0).assert_prints(WRITER_END);
    assert_eq!(site.read("words"), "word1\n");
    assert_has_no_unfinished_upload(&site);
}

#[test]
fn requests_that_are_throttled_or_lose_their_answers_are_repeated() {
    let Some(site) = Site::cluster(1) else { return };
    let Some(server) = site.s3_server() else { return };
    server.rule("busy", "part-|manifest|lease|delete");
    server.rule("lose", "(PUT|POST|DELETE) (?!.*uploads)");
    let mut job = writer(&server, "-H node1 --keep 1");
    for number in 1..=2 {
        count(&mut job, number);
        server.rankrun("checkpoint s3://bucket/job").run().assert_ok();
    }
    server.rankrun("checkpoint s3://bucket/job --term").on("node1").run().assert_prints("snapshot 3 ");
    job.finish().assert_status(75).assert_says("rankrun restart s3://bucket/job");
    let listed = server.rankrun("inspect s3://bucket/job/ --verify --json").run().assert_ok().json();
    assert!(listed[0]["seq"] == 3 && listed[0]["new_bytes"].as_u64() < Some(2 << 20), "{listed}");
    conclude(server.rankrun("restart s3://bucket/job/snapshot-000003").start())
        .assert_ok()
        .assert_stdout(WRITER_END);
    assert_has_no_unfinished_upload(&site);
    drop(server);
    site.assert_nothing_left();
}

#[test]
fn a_prefix_has_one_job_and_a_server_that_cannot_promise_that_is_refused() {
    let Some(site) = Site::cluster(1) else { return };
    let Some(server) = site.s3_server() else { return };
    let job = writer(&server, "--name first");
    server
        .rankrun("--checkpoint-dir s3://bucket//job/ true")
        .on("node1")
        .run()
        .assert_fails(125, &["in use", "first"]);
    server.rankrun("--checkpoint-dir s3://bucket/job2 true").run().assert_ok();
    crate::kill(&job.process());
    eventually("its mirror is gone", || !site.testbed("files").contains("rankrun"));

    server.rule("naive", "lease");
    server.rankrun("--checkpoint-dir s3://bucket/job3 true").run().assert_fails(125, &["ignores If-Match"]);
}

/// Saves and restarts a job on a host that has nothing of the launcher's home.
#[track_caller]
fn assert_works(site: &Site, server: &S3Server, variables: &[(&'static str, &str)]) {
    let doctor = site.rankrun("doctor -H node1 --checkpoint-dir s3://bucket/job").envs(server.whereabouts());
    doctor.envs(variables.iter().copied()).run().assert_ok().assert_prints("ran to its end on node1");
    assert!(!server.request("GET", "bucket").contains("<Key>"));
}

#[test]
fn credentials_come_from_profiles_processes_roles_and_the_instance() {
    let Some(site) = Site::cluster(1) else { return };
    let Some(server) = site.s3_server() else { return };
    let keys = format!("aws_access_key_id = {S3_KEY}\r\naws_secret_access_key = {S3_SECRET}\r\n");
    site.write("../home/.aws/credentials", format!("[keys]\r\n{keys}"));
    assert_works(&site, &server, &[("AWS_PROFILE", "keys")]);

    let json = format!(
        r#""AccessKeyId": "{S3_KEY}", "SecretAccessKey": "{S3_SECRET}", "Expiration": "2999-01-01T00:00:00Z""#
    );
    site.write_script("process", &format!("echo '{{\"Version\": 1, {json}}}'"));
    site.write(
        "config",
        format!("[profile process]\ncredential_process = {}\n", site.path("process").display()),
    );
    let config = site.path("config").display().to_string();
    assert_works(&site, &server, &[("AWS_CONFIG_FILE", &config), ("AWS_PROFILE", "process")]);

    // The server's own temporary credentials, which need their token.
    site.write("s3/sts", server.assume_role().replace("AssumeRoleRes", "AssumeRoleWithWebIdentityRes"));
    site.write("identity", "of a pod");
    let (identity, role) =
        (site.path("identity").display().to_string(), "arn:aws:iam::123456789012:role/any");
    assert_works(&site, &server, &[("AWS_WEB_IDENTITY_TOKEN_FILE", &identity), ("AWS_ROLE_ARN", role)]);

    site.write("s3/sts", server.assume_role());
    site.write(
        "config",
        format!("[profile role]\nrole_arn = {role}\nsource_profile = keys\n[profile keys]\n{keys}"),
    );
    assert_works(&site, &server, &[("AWS_CONFIG_FILE", &config), ("AWS_PROFILE", "role")]);
    assert!(site.read("s3/requests").contains("10.77.0.1 GET /?Action=AssumeRole&"));

    site.write("s3/role", format!(r#"{{"Code": "Success", "Token": "", {json}}}"#));
    assert_works(&site, &server, &[]);
    assert!(
        site.read("s3/requests").contains("10.77.0.1 GET /latest/meta-data/iam/security-credentials/role")
    );
    // The instance's role must not stand in for a profile that is misspelt.
    let misspelt =
        site.rankrun("inspect s3://bucket/job").envs(server.whereabouts()).env("AWS_PROFILE", "kyes");
    misspelt.run().assert_fails(125, &["kyes"]);
}

#[test]
fn ranks_get_credentials_only_where_no_image_would_hold_them_or_when_told() {
    let Some(site) = Site::cluster(1) else { return };
    let Some(server) = site.s3_server() else { return };
    let seen = |options: &str| {
        let job = server.rankrun(&format!("-H node1 --checkpoint-dir s3://bucket/{options}"));
        job.script("echo $AWS_SECRET_ACCESS_KEY").run().assert_ok().stdout().trim().to_owned()
    };
    assert_eq!(
        [seen("a"), seen("b --checkpoint-mode app"), seen("c -x AWS_SECRET_ACCESS_KEY")],
        ["", S3_SECRET, S3_SECRET]
    );
    let mut job = server.rankrun("--checkpoint-dir s3://bucket/d").script(WRITER).start();
    job.await_output("ready");
    stop(job);
    assert_has_no_secret(&site);
}

#[test]
fn a_wrong_setting_is_named_before_a_rank_runs() {
    let Some(site) = Site::cluster(1) else { return };
    let Some(server) = site.s3_server() else { return };
    let cases: [(_, &[_], &[_]); 7] = [
        ("nobucket", &[], &["NoSuchBucket", "make the bucket"]),
        (
            "bucket",
            &[("AWS_SECRET_ACCESS_KEY", "wrong-secret")],
            &["SignatureDoesNotMatch", "check the credentials"],
        ),
        ("bucket", &[("AWS_ACCESS_KEY_ID", "")], &["no credentials", "AWS_PROFILE"]),
        (
            "bucket",
            &[("AWS_ENDPOINT_URL", "http://head:9")],
            &["no answer from http://head:9", "AWS_ENDPOINT_URL"],
        ),
        ("bucket", &[("AWS_ENDPOINT_URL", "head")], &["endpoint is no URL"]),
        ("bucket", &[("AWS_CA_BUNDLE", "missing.pem")], &["missing.pem"]),
        (
            "bucket",
            &[("AWS_ENDPOINT_URL_S3", "http://localhost")],
            &["node1", "no answer from http://localhost"],
        ),
    ];
    for (bucket, variables, parts) in cases {
        let job = server.rankrun(&format!("-H node1 --checkpoint-dir s3://{bucket}/job echo ran"));
        let outcome = job.envs(variables.iter().copied()).run();
        let said = outcome.assert_fails(125, parts).assert_stdout("").stderr();
        assert!(![S3_SECRET, "wrong-secret", "X-Amz"].iter().any(|secret| said.contains(secret)), "{said}");
    }
    server.rankrun("inspect s3://bucket/a/../b").run().assert_fails(2, &["without the components"]);
}

#[test]
fn a_server_with_tls_is_trusted_only_by_its_authority() {
    let Some(site) = Site::cluster(1) else { return };
    site.shell(
        "mkdir -p s3/.minio/certs; cd s3/.minio/certs; openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout private.key \
         -out public.crt -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ).run().assert_status(0);
    let Some(server) = site.s3_server() else { return };
    let job = || server.rankrun("doctor --checkpoint-dir s3://bucket/job");
    job().run().assert_fails(125, &["certificate", "AWS_CA_BUNDLE"]);
    job().env("AWS_CA_BUNDLE", site.path("s3/.minio/certs/public.crt")).run().assert_ok();
}
