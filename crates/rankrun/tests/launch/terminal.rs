//! rankrun on a terminal, and under a shell's job control.

use testkit::{Job, Signal, Site, eventually};

use crate::AWAIT_GO;

fn interactive_shell(site: &Site) -> Job {
    let mut shell = site.shell("PS1='ready> ' exec bash --norc --noediting -i").on_terminal().start();
    shell.await_output("ready> ");
    shell
}

#[test]
fn on_a_terminal_programs_buffer_by_line() {
    let Some(site) = Site::cluster(1) else { return };
    // sed writes through stdio, which holds back what goes to a pipe.
    let script = "{ echo raw; sleep 999; } | sed s/raw/cooked/";
    site.rankrun("-H head,node1").script(script).on_terminal().start().await_lines("cooked", 2);
}

#[test]
fn ranks_see_a_terminal_of_the_users_size_only_where_the_user_has_one() {
    let site = Site::local();
    let script = "rankrun sh -c 'stty size <&1'; rankrun sh -c '[ -t 1 ] || echo piped' | cat";
    site.shell(script).on_terminal().run().assert_ok().assert_stdout("40 132\r\npiped\r\n");
}

#[test]
fn what_is_typed_reaches_rank_0_and_ctrl_d_ends_it() {
    let site = Site::local();
    let mut job = site.rankrun("-n 2 tr a-z A-Z").on_terminal().start();
    job.send("quiet\n");
    job.await_output("QUIET");
    job.send("\x04");
    job.finish().assert_ok();
}

#[test]
fn one_ctrl_c_is_one_sigterm_for_each_rank() {
    let Some(site) = Site::cluster(1) else { return };
    let script = format!("trap 'echo int' INT; trap 'echo term' TERM; echo up; {AWAIT_GO}; echo done");
    let mut job = site.rankrun("-H head,node1 --grace 1h").script(&script).on_terminal().start();
    job.await_lines("up", 2);
    job.send("\x03");
    job.await_lines("term", 2);
    site.write("go", "");
    let outcome = job.finish();
    assert_eq!(["int", "term", "done"].map(|word| outcome.assert_status(130).count(word)), [0, 2, 2]);
}

#[test]
fn a_job_in_the_background_is_not_stopped_and_reads_again_in_the_foreground() {
    let site = Site::local();
    let mut shell = interactive_shell(&site);
    site.write_script("rank", &format!("echo up; {AWAIT_GO}; echo still running; head -1 | tr a-z A-Z"));
    shell.send("rankrun ./rank &\n");
    shell.await_output("up");
    // This line lies unread for as long as the shell is busy.
    shell.send(&format!("{AWAIT_GO}\necho for the $((1 + 1))nd reader\n"));
    site.rankrun("ps rank").run().assert_ok();
    site.write("go", "");
    shell.await_output("for the 2nd reader");
    shell.await_output("still running");
    assert!(site.processes().iter().all(|process| !process.is_stopped()));
    shell.send("fg; exit\nlast words\n");
    shell.finish().assert_status(0).assert_prints("LAST WORDS");
}

#[test]
fn ctrl_z_bg_and_fg_reach_the_ranks() {
    let site = Site::local();
    let mut shell = interactive_shell(&site);
    let ranks = |stopped| {
        site.processes().iter().filter(|it| it.name == "sleep" && it.is_stopped() == stopped).count()
    };
    shell.send("rankrun -n 2 sleep 999\n");
    eventually("the ranks run", || ranks(false) == 2);
    for (round, resume) in [(1, "fg\n"), (2, "bg\n")] {
        shell.send("\x1a");
        shell.await_lines("Stopped", round);
        eventually("the ranks are stopped", || ranks(true) == 2);
        shell.send(resume);
        eventually("the ranks run again", || ranks(false) == 2);
    }
    shell.send("kill %1; wait -f %1; exit\n");
    shell.finish().assert_status(143);
    site.assert_nothing_left();
}

#[test]
fn a_slow_start_shows_progress_on_a_terminal_and_nowhere_else() {
    let site = Site::local();
    site.write_script("silent-ssh", "exec sleep 999");
    let start = || site.rankrun("-H a.invalid,b.invalid --ssh ./silent-ssh true");
    let piped = start().start();
    start().on_terminal().start().await_output("0/2");
    piped.signal(Signal::KILL);
    assert_eq!(piped.finish().stderr(), "");
}

#[test]
fn ctrl_c_also_ends_the_script_that_ran_rankrun() {
    let site = Site::local();
    let mut job = site.shell("rankrun sh -c 'echo up; sleep 999'; echo the next job").on_terminal().start();
    job.await_output("up");
    job.send("\x03");
    assert_eq!(job.finish().assert_status(130).count("the next job"), 0);
}
