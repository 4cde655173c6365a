//! What a job tells about itself: `--events`, `--summary`, and the usage in `ps`.

use serde_json::{Value, json};
use testkit::{Signal, Site};

/// The whole lines of the file `events`.
pub fn read(site: &Site) -> Vec<Value> {
    let text = std::fs::read_to_string(site.path("events")).unwrap_or_default();
    text.split_inclusive('\n')
        .filter(|line| line.ends_with('\n'))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

pub fn names(events: &[Value]) -> Vec<&str> {
    events.iter().map(|event| event["event"].as_str().unwrap()).collect()
}

#[test]
fn a_jobs_life_is_in_its_events_as_it_happens_and_in_its_summary() {
    let Some(site) = Site::cluster(3) else { return };
    let options =
        "-H node[1-2] --spare node3 --host-timeout 6 --max-restarts 2 --stdin all --checkpoint-dir snaps";
    let mut job = site
        .rankrun(&format!("{options} --name life --events events --summary"))
        .script("echo up; while read -r _; do echo on; done")
        .start();
    job.await_lines("up", 2);
    site.rankrun("checkpoint life").run().assert_ok();
    assert_eq!(names(&read(&site)), ["started", "snapshot"]);
    site.process(|it| it.host == "node2" && it.command.contains("echo up")).signal(Signal::KILL);
    job.await_message("restart 1 of 2");
    job.send("\n");
    job.await_lines("on", 2);
    site.testbed("crash node2");
    job.await_message("restart 2 of 2");
    job.close_stdin();
    let outcome = job.finish();
    for part in ["summary", "paused for snapshots", "restarts     2, which took", "peak memory", "imbalance"]
    {
        outcome.assert_status(0).assert_says(part);
    }

    let events = read(&site);
    assert_eq!(
        names(&events),
        ["started", "snapshot", "rank_failed", "restarted", "host_lost", "restarted", "ended"]
    );
    let fields = [
        (0, "hosts"),
        (1, "seq"),
        (2, "rank"),
        (2, "status"),
        (4, "host"),
        (5, "hosts"),
        (5, "snapshot"),
        (6, "status"),
    ];
    let found = Value::from_iter(fields.map(|(index, field)| events[index][field].clone()));
    assert_eq!(found, json!(["node[1-2]", 1, 1, 137, "node2", "node[1,3]", 1, 0]));
    assert!(events.iter().map(|event| event["time"].as_str().unwrap()).is_sorted());
}

#[test]
fn the_events_are_complete_when_rankrun_itself_fails() {
    let site = Site::local();
    let cases =
        [("./missing", 127), ("--stdin 5 true", 2), ("sh -c 'exit 3'", 3), ("--timeout 100ms sleep 99", 124)];
    for (command, status) in cases
        .map(|(it, status)| (format!("--events events {it}"), status))
        .into_iter()
        .chain([("restart nothing --events events".into(), 125)])
    {
        let before = read(&site).len();
        site.rankrun(&command).run().assert_status(status);
        let events = read(&site).split_off(before);
        let (first, last) = (&events[0], &events[events.len() - 1]);
        assert!(
            first["event"] == "started"
                && last["event"] == "ended"
                && last["status"] == status
                && last["error"].is_string(),
            "{events:?}"
        );
    }
    site.rankrun("--events no/events echo ran").run().assert_fails(2, &["no/events"]).assert_stdout("");
}

#[test]
fn ps_shows_what_each_rank_and_its_children_use_with_the_odd_ones_first() {
    let site = Site::local();
    let name = site.directory().parent().unwrap().file_name().unwrap().display().to_string();
    let script =
        r#"[ $RANK != 2 ] || { sh -c 'x=$(seq 5000000); echo up; read -r _'; exit; }; echo up; read -r _"#;
    let mut job = site.rankrun(&format!("-n 3 --stdin all --summary --name {name}")).script(script).start();
    job.await_lines("up", 3);
    let ranks = site.rankrun(&format!("ps {name} --json")).run().json();
    let [small, large] =
        [0, 2].map(|rank| ["cpu_seconds", "memory_bytes"].map(|field| ranks[rank][field].as_f64().unwrap()));
    assert!(large[0] > small[0] && large[1] > small[1] + 30e6, "{ranks}");

    let mut watcher = site.rankrun(&format!("ps {name} --watch")).on_terminal().start();
    watcher.await_output("MEMORY\r\n2 ");
    job.send("\n");
    assert!(job.finish().assert_status(0).stderr().contains("MiB in rank 2"));
    watcher.finish().assert_status(0);
}

#[test]
fn a_reader_of_the_events_that_stalls_does_not_hold_up_the_job() {
    let site = Site::local();
    let script = "mkfifo full; exec 9<>full; head -c 65536 /dev/zero >&9; rankrun --events full echo done";
    site.shell(script).run().assert_ok().assert_stdout("done\n");
}
