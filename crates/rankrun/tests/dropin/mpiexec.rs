//! The same command lines under `mpirun`, Hydra, Intel's `mpiexec` and rankrun.

use std::path::Path;

use testkit::{Mpi, Site, installed, peer};

/// Prints where a rank is and what it was given.
const SHOW: &str =
    r#"echo "${OMPI_COMM_WORLD_RANK:-$PMI_RANK} $(hostname) ${PWD##*/} $A $B $OMPI_MCA_btl_tcp_links $*""#;

fn cluster() -> Option<Site> {
    let site = Site::cluster(3)?;
    site.write_script("show", SHOW);
    site.write("sub/file", "");
    site.shell("ln -s \"$(command -v rankrun)\" mpiexec").run().assert_ok();
    Some(site)
}

/// Each of `lines` must print the same under `real` as under a link to rankrun.
fn compare(site: &Site, real: &Path, variables: &str, lines: &[&str]) {
    let difference = |line: &&str| {
        let run = |launcher: &str| site.shell(&format!("{variables} {launcher} {line} </dev/null")).run();
        // Only a run that succeeds is a reference. Now and then Open MPI 5's mpirun hangs after its ranks have
        // ended, and Hydra dies of SIGPIPE, passing the end of stdin to a proxy that has gone.
        let attempt = |seconds: u32| run(&format!("timeout -k 2 {seconds} {}", real.display()));
        let mut early = [10, 30].into_iter().map(attempt);
        let theirs = early.find(|theirs| theirs.status() == Some(0)).unwrap_or_else(|| attempt(90));
        theirs.assert_ok();
        let ours = run("./mpiexec");
        let agree = theirs.lines() == ours.lines() && !ours.lines().is_empty() && ours.status() == Some(0);
        (!agree).then(|| format!("{theirs}\n{ours}\n"))
    };
    let differences: String = lines.iter().filter_map(difference).collect();
    assert!(differences.is_empty(), "{differences}");
}

const AS_ROOT: &str = "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1";

fn open_mpi_lines(site: &Site) -> Vec<&'static str> {
    site.write("slots", "node1 slots=2\nnode2 slots=1 # a comment\n");
    site.write("bare", "node2\nnode1\n");
    site.write("apps", "-np 1 --host node1 ./show one\n\n-np 2 --host node2:2 ./show two\n");
    vec![
        "./show",
        "--host node1,node2:2 ./show 'a b'",
        "--hostfile slots -x A=one -x B=two --mca btl_tcp_links 2 ./show",
        "-hostfile bare ./show",
        "--use-hwthread-cpus ./show",
        "-np 3 -machinefile bare ./show",
        "-np 3 --hostfile slots --map-by node ./show",
        "--hostfile bare -N 1 ./show",
        "--hostfile bare --map-by ppr:1:socket -wdir $PWD/sub $PWD/show",
        "-np 1 -H node1 ./show first : -np 2 -H node3:2 ./show second",
        "--hostfile bare --map-by ppr:1:node:PE=2 grep Cpus_allowed_list /proc/self/status",
        "-np 2 --bind-to core --map-by core grep Cpus_allowed_list /proc/self/status",
    ]
}

#[test]
fn open_mpi_4s_lines_do_the_same() {
    let (Some(site), Some(real)) = (cluster(), installed("/usr/bin/mpirun.openmpi")) else { return };
    compare(
        &site,
        &real,
        AS_ROOT,
        &[
            &open_mpi_lines(&site)[..],
            &["-np 5 -H node1,node2 --oversubscribe ./show", "--app apps", "-np 2 --tag-output echo hello"],
        ]
        .concat(),
    );
}

#[test]
fn open_mpi_5s_lines_do_the_same() {
    let (Some(site), Some(real)) = (cluster(), peer("openmpi5/bin/mpirun")) else { return };
    compare(&site, &real, AS_ROOT, &open_mpi_lines(&site));
}

fn hydra_lines(site: &Site) -> Vec<&'static str> {
    site.write("counts", "node1:2\nnode2:1\n");
    site.write("bare", "node2\nnode1\n");
    site.write("config", "-n 1 -env B one ./show\n# a comment\n-n 2 ./show two\n");
    vec![
        "-hosts node1,node2 -ppn 2 -n 6 ./show",
        "-f bare -n 3 ./show",
        "-hosts node1,node2 -n 5 ./show",
        "-machinefile counts -n 7 -genv A all ./show",
        "-genv A all -ppn 1 -hosts node1,node2 -n 1 -env B first ./show : -n 2 -wdir $PWD/sub $PWD/show",
        "-l -n 2 echo hello",
        "-prepend-pattern '%r> ' -n 2 echo hello",
        "-configfile config",
    ]
}

#[test]
fn hydras_lines_do_the_same() {
    let (Some(site), Some(real)) = (cluster(), peer("mpich5/bin/mpiexec")) else { return };
    let more = ["-f counts ./show", "-n 2 -bind-to core grep Cpus_allowed_list /proc/self/status"];
    compare(&site, &real, "RANKRUN_MPIEXEC=hydra", &[&hydra_lines(&site)[..], &more].concat());
    compare(&site, &real, "HYDRA_HOST_FILE=counts", &["-n 4 ./show"]);
}

#[test]
fn intels_lines_do_the_same() {
    let (Some(site), Some(root)) = (cluster(), peer("intelmpi")) else { return };
    let variables = format!("I_MPI_ROOT={0} PATH={0}/bin:$PATH", root.display());
    compare(&site, &root.join("bin/mpiexec.hydra"), &variables, &hydra_lines(&site));
}

#[test]
fn the_library_that_a_program_links_tells_whose_defaults_it_expects() {
    let site = Site::local();
    for (mpi, hosts) in [(Mpi::OpenMpi4, "a a b b"), (Mpi::Mpich4, "a b a b"), (Mpi::Mpich5, "a b a b")] {
        let Some(()) = site.build(mpi, "workloads/hello.c") else { return };
        let placed = site.rankrun("mpiexec --dry-run --json -n 4 -host a,b ./hello").run().json();
        assert_eq!(
            Vec::from_iter(
                placed["ranks"].as_array().unwrap().iter().map(|rank| rank["host"].as_str().unwrap())
            )
            .join(" "),
            hosts
        );
    }
}

#[test]
fn a_flag_that_would_change_the_result_is_refused_by_name() {
    let site = Site::local();
    for flag in [
        "--map-by dist",
        "--bind-to gpu",
        "--rank-by random",
        "-membind interleave:0",
        "--output xml",
        "--mca rmaps mindist",
        "-soft 1:4",
    ] {
        site.rankrun(&format!("mpiexec -n 1 {flag} true"))
            .run()
            .assert_fails(2, &[flag.split(' ').next().unwrap()]);
    }
    site.rankrun("mpiexec -n").run().assert_fails(2, &["-n needs a value"]);
    site.rankrun("mpiexec -timeout 1 -n 1 sleep 999").run().assert_status(124);
}

#[test]
fn a_job_of_mpiexecs_can_be_saved_and_resumed() {
    let site = Site::local();
    let start =
        || site.rankrun("mpiexec -n 1 --checkpoint-dir snaps --resume").script("echo ready; cat").start();
    let mut job = start();
    job.await_output("ready");
    job.signal(testkit::Signal::TERM);
    job.finish().assert_status(75);
    let mut job = start();
    job.send("back\n");
    job.close_stdin();
    job.finish().assert_ok().assert_stdout("back\n");
}

#[test]
fn cmake_runs_its_tests_with_it() {
    let (site, Some(_)) = (Site::local(), installed("/usr/bin/ctest")) else { return };
    site.copy("workloads/hello.c");
    site.write(
        "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.20)\nproject(hello C)\nfind_package(MPI REQUIRED)\nenable_testing()\n\
         add_executable(hello hello.c)\ntarget_link_libraries(hello MPI::MPI_C)\n\
         add_test(NAME hello COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 3 ${MPIEXEC_PREFLAGS} $<TARGET_FILE:hello>)\n",
    );
    let script = r#"ln -s "$(command -v rankrun)" mpiexec && cmake -B build -DMPIEXEC_EXECUTABLE="$PWD/mpiexec" && cmake --build build && ctest -V --test-dir build"#;
    site.shell(script).run().assert_ok().assert_prints("work/mpiexec").assert_prints("ranks=3 sum=3");
}

#[test]
fn the_parameters_that_are_for_the_launcher_are_obeyed() {
    let site = Site::local();
    let show = "sh -c 'echo $A$B'";
    site.rankrun(&format!("mpiexec -n 1 --timeout 0 --mca mca_base_env_list 'A=1;B=2' {show}"))
        .run()
        .assert_ok()
        .assert_stdout("12\n");
    site.write_script("spy", r#"echo "$*" >asked; exit 1"#);
    site.rankrun("mpiexec -n 1 -H far --mca plm_rsh_args '-p 12345' --mca plm_rsh_agent './spy : rsh' true")
        .run()
        .assert_status(125);
    assert!(site.read("asked").starts_with("-p 12345 "));
    site.write(
        "apps",
        "\u{feff}-n 1 echo a\r# b\r-n 1 echo c\r"
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>(),
    );
    site.rankrun("mpiexec --app apps").run().assert_ok().assert_lines(["a", "c"]);
}

/// Prints a rank's host, as a letter, and its CPUs.
const PLACE: &str =
    r#"echo "$RANKRUN_RANK $(hostname | tr 123 abc | cut -c5-)$(taskset -cp $$ | sed 's/.*: //')""#;

#[test]
fn ranks_get_the_hosts_and_cpus_that_their_launcher_gives_them() {
    let Some(site) = Site::cluster(3) else { return };
    let cpus = site.shell("taskset -c 0,1 lscpu -p=core | grep -v '#' | head -2").run().stdout().into_owned();
    let Some(()) = testkit::require("CPUs 0 and 1 to be two cores", cpus == "0\n1\n") else { return };
    site.write_script("x", PLACE);
    // Other hosts' daemons get the same two cores, however many this machine has.
    site.write_script("shell", r#"exec ssh "$1" "taskset -cp 0,1 \$\$ >/dev/null; $2""#);
    site.write("all", "node1 slots=2\nnode2 slots=2\nnode3 slots=2\n");
    site.write("bare", "node2\nnode1\nnode3\n");
    site.write("A", "node1\n");
    site.write("B", "node2\n");
    site.write("user", "node1:2 binding=user:1,1\n");
    site.write("ranks", "rank 0=node2 slot=1\n");
    let (four, five, hydra, intel) = ("openmpi4", "openmpi5", "hydra", "intel");
    for (imitated, line, expected) in [
        (four, "-np 2", "a0 a1"),
        (five, "-N 1 -H a,b", "a0 b0"),
        (five, "-np 4 -H a:2,b:2", "a0 a1 b0 b1"),
        (four, "-np 4 -H a:2,b:2", "a0,1 a0,1 b0,1 b0,1"),
        (five, "-np 4 -H a:4,b:4", "a0 a1 b0 b1"),
        (intel, "-n 2", "a0 a1"),
        (intel, "-n 2 -genv I_MPI_PIN_PROCESSOR_LIST 1,0", "a1 a0"),
        ("hydra HYDRA_BINDING=core", "-n 2", "a0 a1"),
        (hydra, "-n 2 -f user", "a1 a1"),
        (hydra, "-n 2 -map-by core", "a0,1 a0,1"),
        (hydra, "-n 3 -hosts a,b,a", "a0,1 b0,1 a0,1"),
        (four, "-np 1 --hostfile A ./x : -np 1 --hostfile B", "a0 b0"),
        (four, "-np 1 -H b,a", "a0"),
        (five, "-np 1 -H b,a", "b0"),
        (four, "--mca rmaps_rank_file_path ranks", "b1"),
        (four, "--mca rmaps_base_no_schedule_local 1 -np 1 --hostfile all", "b0"),
        (four, "--mca rmaps_ppr_n_pernode 1 -H a:2,b:2", "a0 b0"),
        (four, "--mca rmaps_base_bynode 1 -np 2 --hostfile all", "a0 b0"),
        (four, "--mca orte_set_default_slots 1 -np 2 --hostfile bare", "a0 b0"),
        (four, "--mca orte_default_dash_host node2", "b0"),
        (four, "--mca hwloc_base_cpu_list 1 -np 1", "a1"),
        (four, "--mca hwloc_base_bind_to_core 1 -np 4 -H a:2,b:2", "a0 a1 b0 b1"),
        (four, "--mca orte_fork_agent 'taskset -c 1' -np 1", "a1"),
        ("", "--prtemca hwloc_default_cpu_list 1 -np 1", "a1"),
        ("", "--map-by rankfile:file=ranks", "b1"),
        (five, "-np 3 --map-by seq --hostfile bare --bind-to core", "b0 a0 c0"),
        (five, "-H a:2,b:2 --map-by ppr:2:node --rank-by node --bind-to core", "a0 b0 a1 b1"),
        (four, "-np 2 -H a:2,b:2 --map-by socket:SPAN", "a0,1 b0,1"),
        (five, "-np 2 -H a,b:2 --nolocal", "b0 b1"),
        (five, "-np 2 --use-hwthread-cpus --bind-to hwthread", "a0 a1"),
        (five, "-np 1 --cpu-list 1", "a1"),
        ("", "-n 2 -bind-to user:1,1", "a1 a1"),
        (four, "-np 3 --oversubscribe --bind-to core:overload-allowed", "a0 a1 a0"),
        (five, "-np 3 --oversubscribe --bind-to core:overload-allowed", "a0 a0 a1"),
        (hydra, "-n 3 -bind-to core -membind firsttouch -usize SYSTEM", "a0 a1 a0"),
        (hydra, "-hosts b,c -launcher fork -bind-to rr", "a0 a1"),
        ("", "-n 2 --cpu-bind list:1:0", "a1 a0"),
        ("", "-n 1 --depth 2 --cpu-bind depth", "a0,1"),
        (intel, "-n 2 -genv I_MPI_PIN off -gtool 'taskset -c 1:0'", "a1 a0,1"),
    ] {
        let named = |word: &str| match word.split([',', ':']).all(|part| part.len() == 1) {
            true => word.replace('a', "node1").replace('b', "node2").replace('c', "node3"),
            false => word.into(),
        };
        let line = Vec::from_iter(line.split(' ').map(named)).join(" ");
        let command =
            format!("RANKRUN_MPIEXEC={imitated} taskset -c 0,1 rankrun mpiexec --ssh $PWD/shell {line} ./x");
        let places = expected.split(' ').enumerate().map(|(rank, place)| format!("{rank} {place}"));
        site.shell(&command).on("node1").run().assert_ok().assert_lines(places);
    }
    site.rankrun("--rankfile ranks --ssh ./shell ./x").run().assert_ok().assert_stdout("0 b1\n");
}

#[test]
fn the_version_of_open_mpi_is_that_of_the_library_that_the_program_links() {
    let site = Site::local();
    for (mpi, first) in [(Mpi::OpenMpi4, "localhost"), (Mpi::OpenMpi5, "far")] {
        let Some(()) = site.build(mpi, "workloads/hello.c") else { return };
        let placed = site.rankrun("mpiexec --dry-run --json -n 1 -host far,localhost ./hello").run().json();
        assert_eq!(placed["ranks"][0]["host"], first);
    }
}

#[test]
fn open_mpi_keeps_to_the_allocation_and_to_the_slots_if_it_is_told_to() {
    let site = Site::local();
    let in_job = |line: &str| {
        let allocation = [("SLURM_JOB_NODELIST", "a,b"), ("SLURM_TASKS_PER_NODE", "2(x2)")];
        site.rankrun(&format!("mpiexec --dry-run --json {line} true")).envs(allocation).run()
    };
    in_job("-np 1 -H c").assert_fails(2, &["c is not one of the allocation's hosts"]);
    in_job("-np 5 --mca rmaps_base_no_oversubscribe 1").assert_fails(2, &["5 ranks do not fit into 4 slots"]);
    assert_eq!(in_job("-np 1 -H b.example.org").json()["ranks"][0]["host"], "b.example.org");
}

#[test]
fn a_parameter_for_the_launcher_is_obeyed_in_a_file_too_or_gets_a_warning() {
    let site = Site::local();
    let cpus = |line: &str| {
        site.rankrun(&format!("mpiexec --dry-run --json -c 1 {line} true")).run().json()["ranks"][0]["cpus"]
            .clone()
    };
    assert!(cpus("").is_string());
    site.shell("mkdir ~/.openmpi; echo 'hwloc_base_binding_policy = none' >~/.openmpi/mca-params.conf")
        .run()
        .assert_ok();
    assert!(cpus("").is_null() && cpus("--bind-to core").is_string());
    let outcome = site.rankrun("mpiexec -n 1 --mca plm_rsh_no_tree_spawn 1 --mca btl self true").run();
    assert!(
        matches!(&outcome.assert_status(0).messages()[..], [only] if only.contains("plm_rsh_no_tree_spawn")),
        "{outcome}"
    );
    site.rankrun("mpiexec -c 1 true")
        .env("OMPI_MCA_rmaps_dist_device", "mlx5_0")
        .run()
        .assert_says("rmaps_dist_device");
    site.rankrun("mpiexec -n 1 --report-bindings --bind-to core true").run().assert_says("rank 0: CPUs ");
}

#[test]
fn output_is_merged_stamped_or_written_to_files_in_each_launchers_form() {
    let site = Site::local();
    let run = |imitated: &str, flags: &str| {
        let launch = site.rankrun(&format!("mpiexec -n 1 {flags}")).env("RANKRUN_MPIEXEC", imitated);
        launch.script("echo out; echo err >&2").run()
    };
    run("openmpi5", "--merge-stderr-to-stdout").assert_ok().assert_stdout("out\nerr\n");
    run("openmpi4", "--mca orte_tag_output 1").assert_stdout("[1,0]<stdout>:out\n");
    let stamped = run("openmpi5", "--timestamp-output").stdout().into_owned();
    let time = stamped.strip_prefix('[').and_then(|rest| rest.strip_suffix("]<stdout>: out\n")).unwrap();
    site.shell(&format!("(($(date +%s) - $(date -d '{time}' +%s) < 600))")).run().assert_ok();

    run("openmpi4", "--output-filename 100%r").assert_stdout("out\n");
    run("openmpi5", "--output-filename logs/100%r").assert_stdout("");
    assert_eq!(run("hydra", "-outfile-pattern out.%r").assert_stdout("").stderr(), "err\n");
    let files = ["100%r/1/rank.0/stderr", "logs/100%r.1.0.out", "out.0"];
    assert_eq!(files.map(|name| site.read(name)), ["err\n", "out\n", "out\n"]);
    run("hydra", "-outfile all --checkpoint-dir snaps").assert_fails(2, &["several streams share"]);
}

#[test]
fn hydra_sends_only_the_variables_that_are_listed() {
    let Some(site) = Site::cluster(1) else { return };
    for (flag, expected) in [("-genvlist A,PATH", "1\n"), ("-genvnone", "\n"), ("-genvall", "12\n")] {
        let launch = site.rankrun(&format!("mpiexec -hosts node1 {flag}")).envs([("A", "1"), ("B", "2")]);
        launch.script("echo $A$B").run().assert_ok().assert_stdout(expected);
    }
}

#[test]
fn a_restarted_job_is_bound_and_labelled_as_it_was() {
    let site = Site::local();
    let show = "taskset -cp $$ | sed 's/.*: //' >&2";
    let launch = site.rankrun(
        "mpiexec -n 1 --checkpoint-dir snaps --cpu-list 0 --merge-stderr-to-stdout --output-filename out",
    );
    let mut job =
        launch.env("RANKRUN_MPIEXEC", "openmpi4").script(&format!("{show}; read a; {show}")).start();
    job.await_output("\n");
    job.signal(testkit::Signal::TERM);
    let before = job.finish().assert_status(75).stdout().into_owned();
    let mut job = site.rankrun("restart snaps").start();
    job.close_stdin();
    job.finish().assert_ok().assert_stdout(&before);
    assert_eq!(site.read("out/1/rank.0/stdout"), before.repeat(2));
}
