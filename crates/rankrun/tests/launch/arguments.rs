//! The command line: what belongs to the program, and what is refused.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use testkit::Site;

#[test]
fn awkward_arguments_arrive_unchanged() {
    let Some(site) = Site::cluster(2) else { return };
    let long = vec![b'x'; 100_000];
    let words: [&[u8]; 11] =
        [b"", b"a b", b"'\"", b"$HOME `id`", b"one\ntwo\n", b"\xff\xfe", b"*", b"\\", b"::", b"--", &long];
    site.write_script("my dir/it's $odd", r#"printf '<%s>' "$@""#);
    let job = site.rankrun("-H node1 --wdir 'my dir'").args(["./it's $odd"]);
    let outcome = job.args(words.map(OsStr::from_bytes)).run();
    let expected = words.map(|word| [b"<", word, b">"].concat()).concat();
    assert!(outcome.assert_ok().out == expected, "{outcome}");
}

#[test]
fn the_program_gets_options_that_rankrun_also_has() {
    let site = Site::local();
    site.write_script("show", r#"printf '%s\n' "$*""#);
    for options in ["-n 3", "--help", "-np 2 -h", "--version", "-- -x", "--daemon", "--label -v"] {
        for start in ["./show", "run -np 1 ./show", "-n 1 -- ./show"] {
            site.rankrun(&format!("{start} {options}"))
                .run()
                .assert_ok()
                .assert_stdout(&format!("{options}\n"));
        }
    }
}

#[test]
fn a_colon_separates_programs_unless_two_dashes_came_first() {
    let site = Site::local();
    site.rankrun("--label -n 1 echo a : -np 2 echo b")
        .run()
        .assert_ok()
        .assert_lines(["[0] a", "[1] b", "[2] b"]);
    site.rankrun("-- echo a : b").run().assert_ok().assert_stdout("a : b\n");
}

#[test]
fn a_program_that_is_named_like_a_command_runs_after_run_or_an_option() {
    let site = Site::local();
    for start in ["run", "-n 1", "--"] {
        site.rankrun(&format!("{start} ps --version")).run().assert_ok().assert_prints("procps");
    }
}

#[test]
fn times_are_read_in_every_form() {
    let site = Site::local();
    for time in ["500ms", "90s", "10m", "2h", "1:30:00", "45", "0"] {
        site.rankrun(&format!("--grace {time} true")).run().assert_ok();
    }
}

#[test]
fn enormous_times_are_refused_or_never_run_out() {
    let site = Site::local();
    for option in ["--timeout", "--grace", "--host-timeout", "--start-timeout"] {
        for time in ["18446744073709551615", "9223372036854775807s", "99999999999h", "876000h", "1e30"] {
            let outcome = site.rankrun(&format!("{option} {time} false")).run();
            assert!(matches!(outcome.status(), Some(1 | 2)) && outcome.messages().len() == 1, "{outcome}");
        }
    }
}

#[test]
fn wrong_usage_gets_status_2_and_one_message_that_names_the_fault() {
    let site = Site::local();
    for (arguments, named) in [
        ("-n 2", "PROGRAM"),
        ("-n 0 true", "0"),
        ("-n -1 true", "-1"),
        ("-n many true", "many"),
        ("-n 16777217 true", "16777216"),
        ("--no-such-flag true", "--no-such-flag"),
        ("-hostfile missing true", "hostfile"),
        ("-hx true", "-hx"),
        ("--timeout soon true", "soon"),
        ("--timeout 0 true", "--timeout"),
        ("--map-by rack true", "rack"),
        ("--fence star true", "star"),
        ("--ports 9-1 true", "9-1"),
        ("--ports 1-70000 true", "70000"),
        ("--network 10.0.0.0/33 true", "10.0.0.0/33"),
        ("--ssh '' true", "--ssh"),
        ("-n 2 --stdin 2 true", "--stdin"),
        ("-x =1 true", "-x"),
        ("-H '' true", "host"),
        ("-H 'node[3-1]' true", "node[3-1]"),
        ("-H node:0 true", "node"),
        ("--hostfile missing true", "missing"),
        ("-H a --hostfile b true", "--hostfile"),
        ("-n 3 --ppn 1 -H a,b true", "--ppn"),
        ("true :", "PROGRAM"),
        ("-n 1 true : --label true", "--label"),
        ("kill", "JOB"),
        ("kill job --signal NOPE", "NOPE"),
    ] {
        let outcome = site.rankrun(arguments).run();
        outcome.assert_fails(2, &[]).assert_stdout("");
        assert!(outcome.stderr().starts_with("rankrun:") && outcome.stderr().contains(named), "{outcome}");
    }
}

#[test]
fn help_and_version_go_to_stdout() {
    let site = Site::local();
    site.rankrun("--version").run().assert_ok().assert_prints(env!("CARGO_PKG_VERSION"));
    site.rankrun("--help").run().assert_ok().assert_prints("doctor");
    site.rankrun("run --help").run().assert_ok().assert_prints("--hostfile");
    site.rankrun("").run().assert_status(2).assert_stdout("");
}

#[test]
fn a_program_that_is_missing_gives_127_and_one_that_cannot_run_126() {
    let site = Site::local().unprivileged();
    site.write("plain", "echo hello");
    site.write("directory/file", "");
    site.shell("printf '#!/no/such/python\\n' >script; head -c 99 /bin/true >broken; chmod +x script broken")
        .run();
    for (program, status) in
        [("nowhere", 127), ("./nowhere", 127), ("./plain", 126), ("./directory", 126), ("./broken", 126)]
    {
        site.rankrun(&format!("-n 8 {program}")).run().assert_fails(status, &[program]);
    }
    site.rankrun("-n 8 ./script").run().assert_fails(127, &["./script", "/no/such/python"]);
    site.shell("printf '#!/bin/sh\\r\\n' >script").run();
    site.rankrun("./script").run().assert_fails(127, &["./script", "Windows line ends"]);
    site.assert_nothing_left();
}

#[test]
fn no_rank_runs_if_one_of_several_programs_is_missing() {
    let site = Site::local();
    site.rankrun("-n 1 touch ran : -n 1 ./nowhere").run().assert_fails(127, &["./nowhere"]);
    assert!(!site.path("ran").exists());
}

#[test]
fn a_program_in_the_working_directory_runs_by_its_bare_name() {
    let site = Site::local();
    site.write_script("solver", "echo solved");
    site.rankrun("solver").run().assert_ok().assert_stdout("solved\n");
}

#[test]
fn another_launchers_habit_or_a_slip_is_answered_with_what_to_type() {
    let site = Site::local();
    site.write("hosts.txt", "node1\n");
    for (arguments, status, advice) in [
        ("-ppn 2 true", 2, "write --ppn"),
        ("--host a true", 2, "use -H"),
        ("--ntasks-per-node=2 true", 2, "use --ppn"),
        ("--nproc_per_node 2 true", 2, "use --ppn"),
        ("-t 30 true", 2, "use --timeout 30m\n"),
        ("--time=1-00:00:00 true", 2, "use --timeout 1d\n"),
        ("--time 1:30 true", 2, "use --timeout 90s\n"),
        ("-t 2-12 true", 2, "use --timeout 60h\n"),
        ("--export A=1,B=2 true", 2, "use -x A=1 -x B=2\n"),
        ("'--export=ALL,A=x y,HOME' true", 2, "use -x A='x y' -x HOME\n"),
        ("--export ALL true", 2, "leave it out"),
        ("--gres gpu:1 true", 2, "use --gpus-per-rank"),
        ("-N 2 true", 2, "use -H"),
        ("--mca btl self true", 2, "`rankrun mpiexec`"),
        ("--rdzv_id 1 true", 2, "`rankrun torchrun`"),
        ("-H hosts.txt true", 2, "--hostfile"),
        ("kill -9 job", 2, "`rankrun kill --help`"),
        ("bench fence 3", 2, "`rankrun bench fence --help`"),
        ("chekpoint job", 127, "`rankrun checkpoint`"),
        ("resume snaps", 127, "`rankrun restart`"),
    ] {
        site.rankrun(arguments).run().assert_fails(status, &[advice]);
    }
    site.write_script("resume", "echo mine");
    site.rankrun("resume").run().assert_ok().assert_stdout("mine\n");
    site.rankrun("-np=2 -xA=1 echo up").run().assert_ok().assert_stdout("up\nup\n");
}

#[test]
fn every_help_fits_a_terminal_of_80_columns() {
    let site = Site::local();
    for command in ["", "run", "restart", "kill", "doctor", "bench fence", "mpiexec", "torchrun"] {
        let help = site.rankrun(&format!("help {command}")).env("COLUMNS", "80").run();
        let text = help.assert_ok().stdout();
        assert!(text.lines().count() > 9 && text.lines().all(|line| line.len() <= 80), "{help}");
    }
}
