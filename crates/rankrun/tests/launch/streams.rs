//! Stdin, stdout and stderr, through pipes and files.

use testkit::{Site, retry};

use crate::AWAIT_GO;

fn write_noise(site: &Site, bytes: u64) -> String {
    let outcome = site.shell(&format!("head -c {bytes} /dev/urandom | tee noise | cksum")).run();
    outcome.assert_ok().stdout().into_owned()
}

#[test]
fn stdout_and_stderr_stay_apart_and_rankrun_adds_nothing() {
    let outcome = Site::local().rankrun("-n 2").script("echo out; echo err >&2").run();
    assert_eq!((&*outcome.assert_ok().stdout(), &*outcome.stderr()), ("out\nout\n", "err\nerr\n"));
}

#[test]
fn fifty_megabytes_reach_a_remote_rank_0_from_a_pipe_or_a_file() {
    let Some(site) = Site::cluster(2) else { return };
    let sum = write_noise(&site, 50_000_000);
    let job = "rankrun -H node[1-2] sh -c '[ $RANK != 0 ] || cksum'";
    for script in [format!("cat noise | {job}"), format!("{job} <noise")] {
        site.shell(&script).run().assert_ok().assert_stdout(&sum);
    }
}

#[test]
fn binary_data_passes_through_a_rank_deep_in_the_tree_unchanged() {
    let Some(site) = Site::cluster(3) else { return };
    let sum = write_noise(&site, 20_000_001);
    let script = "rankrun -H node[1-3] --fanout 1 --stdin 2 cat <noise | cksum";
    site.shell(script).run().assert_ok().assert_stdout(&sum);
}

#[test]
fn a_gigabyte_passes_in_and_out() {
    let site = Site::local();
    let outcome = site.shell("head -c 1073741825 /dev/zero | rankrun cat | wc -c").run();
    outcome.assert_ok().assert_stdout("1073741825\n");
}

#[test]
fn stdin_goes_to_rank_0_unless_another_all_or_none_is_named() {
    let Some(site) = Site::cluster(2) else { return };
    let choices =
        [("", [6, 0, 0]), ("--stdin 2", [0, 0, 6]), ("--stdin all", [6; 3]), ("--stdin none", [0; 3])];
    for (option, bytes) in choices {
        let outcome =
            site.shell(&format!("echo hello | rankrun -n 3 -H node[1-2] --label {option} wc -c")).run();
        outcome.assert_ok().assert_lines((0..3).map(|rank| format!("[{rank}] {}", bytes[rank])));
    }
}

#[test]
fn stdin_for_all_is_whole_for_those_that_read_though_one_leaves() {
    let Some(site) = Site::cluster(2) else { return };
    let sum = write_noise(&site, 10_000_000);
    let outcome =
        site.shell("rankrun -n 4 -H node[1-2] --stdin all sh -c '[ $RANK = 1 ] || cksum' <noise").run();
    outcome.assert_ok().assert_stdout(&sum.repeat(3));
}

#[test]
fn with_stdin_none_the_input_is_left_for_the_next_command() {
    let script = "printf 'a\\nb\\n' | while read -r word; do rankrun --stdin none echo $word; done";
    Site::local().shell(script).run().assert_ok().assert_stdout("a\nb\n");
}

#[test]
fn endless_input_that_nobody_reads_holds_nothing_up() {
    Site::local().shell("yes | rankrun -n 2 head -1").run().assert_ok().assert_stdout("y\n");
}

#[test]
fn closed_or_useless_standard_streams_do_no_harm() {
    let site = Site::local();
    for redirection in ["<&-", "</", "0>/dev/null", ">&- </dev/null", "<&- >&- 2>&-"] {
        let script =
            format!("rankrun -n 2 sh -c 'cat; echo a; echo b >&2; touch $RANK' {redirection} && rm 0 1");
        site.shell(&script).run().assert_status(0);
    }
}

#[test]
fn output_that_cannot_be_written_fails_the_job() {
    let site = Site::local();
    site.shell("rankrun echo result >/dev/full").run().assert_fails(125, &["stdout", "no space"]);
}

#[test]
fn the_callers_pipes_are_not_left_non_blocking() {
    let flags = "$(grep -h flags /proc/$$/fdinfo/[012])";
    let script = format!(r#"before={flags}; rankrun echo; [[ $before == "{flags}" ]]"#);
    Site::local().shell(&script).run().assert_ok();
}

#[test]
fn ranks_can_open_their_streams_by_name() {
    let site = Site::local().unprivileged();
    let outcome =
        site.shell("echo in | rankrun sh -c 'cat /dev/stdin >/dev/stdout; echo err >/dev/stderr'").run();
    assert_eq!((&*outcome.assert_ok().stdout(), &*outcome.stderr()), ("in\n", "err\n"));
}

/// Each rank prints `count` lines that repeat its number `length` times, in blocks that end in mid-line.
fn assert_lines_are_whole(site: &Site, options: &str, ranks: usize, count: usize, length: usize) {
    let script = format!(
        "head -c {} /dev/zero | tr '\\0' $RANK | fold -w {length} >$RANK; echo >>$RANK
        until [ $(ls | wc -l) = {ranks} ]; do sleep 0.01; done; dd if=$RANK bs=4093 status=none",
        count * length
    );
    let outcome = site.rankrun(&format!("-n {ranks} {options}")).script(&script).run();
    let label = |rank| if options.contains("--label") { format!("[{rank}] ") } else { String::new() };
    let whole: Vec<_> = (0..ranks).map(|rank| label(rank) + &rank.to_string().repeat(length)).collect();
    let stdout = outcome.assert_ok().stdout();
    let torn = stdout.lines().filter(|line| !whole.iter().any(|it| it == line)).count();
    assert_eq!((torn, stdout.lines().count()), (0, ranks * count), "torn lines, and all");
}

#[test]
fn no_line_is_torn_when_four_hosts_print_at_once() {
    for options in ["-H node[1-4]", "-H node[1-4] --fanout 2 --label"] {
        let Some(site) = Site::cluster(4) else { return };
        assert_lines_are_whole(&site, options, 4, 20_000, 200);
    }
}

#[test]
fn lines_far_longer_than_a_pipe_are_not_torn() {
    let Some(site) = Site::cluster(2) else { return };
    assert_lines_are_whole(&site, "-H node[1-2] --label", 6, 20, 300_000);
}

#[test]
fn stdout_and_stderr_do_not_tear_each_other_in_one_pipe() {
    let script = "rankrun -n 4 sh -c 'yes $(printf %0200d $RANK) | head -20000 >&$((RANK % 2 + 1))' 2>&1 | sort | uniq -c";
    let lines = (0..4).map(|rank| format!("  20000 {rank:0200}"));
    Site::local().shell(script).run().assert_ok().assert_lines(lines);
}

#[test]
fn labels_stand_only_at_the_start_of_a_line() {
    let site = Site::local();
    let script = format!("printf 'one\\n\\ntw'; {AWAIT_GO}; printf 'o\\n'; echo err >&2");
    let mut job = site.rankrun("--label").script(&script).start();
    job.await_output("tw");
    site.write("go", "");
    let outcome = job.finish();
    assert_eq!(outcome.assert_stdout("[0] one\n[0] \n[0] two\n").stderr(), "[0] err\n");
}

#[test]
fn labelled_ranks_that_end_in_mid_line_do_not_share_one() {
    let outcome = Site::local().rankrun("-n 3 --label printf end").run();
    outcome.assert_ok().assert_lines(["[0] end", "[1] end", "[2] end"]);
}

#[test]
fn a_prompt_and_a_progress_bar_show_before_their_line_ends() {
    let Some(site) = Site::cluster(1) else { return };
    let script =
        r#"printf 'name? '; read name; printf '10%%\r'; read _; printf '99%%\r'; read _; echo "hi $name""#;
    let mut job = site.rankrun("-H node1").script(script).start();
    for shown in ["name? ", "10%\r", "99%\r"] {
        job.await_output(shown);
        job.send("ada\n");
    }
    job.finish().assert_ok().assert_stdout("name? 10%\r99%\rhi ada\n");
}

#[test]
fn a_rank_that_stops_in_mid_line_does_not_hold_up_the_others() {
    let site = Site::local();
    let mut job = site
        .rankrun(&format!("-n 1 sh -c 'printf name?; read _' : -n 1 sh -c '{AWAIT_GO}; seq 99999'"))
        .start();
    job.await_output("name?");
    site.write("go", "");
    job.await_output("\n99999\n");
    job.send("\n");
    job.finish().assert_ok();
}

#[test]
fn output_goes_to_a_file_for_each_rank_and_stream() {
    let Some(site) = Site::cluster(2) else { return };
    site.write("logs/new/rank-0.stdout", "a longer text, from an earlier job");
    let outcome =
        site.rankrun("-H node[1-2] --output logs/new").script("printf out$RANK; echo err$RANK >&2").run();
    assert_eq!(outcome.assert_ok().assert_stdout("").stderr(), "");
    for rank in 0..2 {
        assert_eq!(site.read(&format!("logs/new/rank-{rank}.stdout")), format!("out{rank}"));
        assert_eq!(site.read(&format!("logs/new/rank-{rank}.stderr")), format!("err{rank}\n"));
    }
    site.rankrun("-H node1 --output a/b")
        .script("echo no mesh >&2; exit 3")
        .run()
        .assert_fails(3, &["no mesh"]);
}

#[test]
fn an_output_directory_that_cannot_be_made_is_refused_before_any_rank_runs() {
    let site = Site::local();
    let outcome = site.rankrun("--output /dev/null/logs touch ran").run();
    assert!(outcome.assert_says("/dev/null/logs").status() != Some(0) && !site.path("ran").exists());
}

#[test]
fn floods_in_both_directions_stall_in_bounded_memory() {
    let Some(site) = Site::cluster(3) else { return };
    let job = "rankrun -H head:8,node[1-3]:8 --fanout 2 --stdin all sh -c 'yes >&2 & exec cat /dev/zero'";
    let _unread = site.shell(&format!("exec {job} </dev/zero")).start();
    // Back-pressure has reached the ranks once none of them gets to write any more.
    let written = || -> Vec<String> {
        let writers = site.processes().into_iter().filter(|it| ["cat", "yes"].contains(&&*it.name));
        writers.filter_map(|it| std::fs::read_to_string(format!("/proc/{}/io", it.pid)).ok()).collect()
    };
    let (mut before, mut unchanged) = (Vec::new(), 0);
    retry(|| {
        let now = written();
        unchanged = if now.len() == 64 && now == before { unchanged + 1 } else { 0 };
        before = now;
        if unchanged == 5 { Ok(()) } else { Err("the ranks still write".into()) }
    });
    let ours: Vec<_> = site.processes().into_iter().filter(|it| it.name.starts_with("rank")).collect();
    assert_eq!(ours.len(), 9, "{ours:#?}");
    for process in ours {
        process.assert_small();
    }
}

#[test]
fn a_prompt_shows_even_after_a_long_menu() {
    let site = Site::local();
    site.write("menu", "a choice\n".repeat(1000) + "which? ");
    site.rankrun("-n 2 --stdin all")
        .script("[ $RANK = 1 ] || cat menu; read _")
        .start()
        .await_output("which? ");
}
