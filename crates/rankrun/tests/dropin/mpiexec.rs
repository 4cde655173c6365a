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
        "--rankfile f",
        "-nolocal",
        "--map-by l3cache",
        "--bind-to hwthread",
        "--use-hwthread-cpus --bind-to core",
        "-genvnone",
        "--rank-by node",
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
