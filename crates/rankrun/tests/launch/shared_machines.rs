//! Binding, limits, and other jobs on the same host.

use testkit::{Mpi, Site, require};

const SHOW_CPUS: &str = "sed -n 's/Cpus_allowed_list:.//p' /proc/self/status";

fn two_cpus() -> Option<[usize; 2]> {
    let allowed = sys::process::allowed_cpus().unwrap();
    require("two CPUs", allowed.len() >= 2)
        .map(|()| [allowed[0], allowed[allowed.len() - 1]].map(|cpu| cpu as usize))
}

#[test]
fn nothing_is_bound_unless_the_user_asks() {
    let site = Site::local();
    let all = site.shell(SHOW_CPUS).run().lines().remove(0);
    site.rankrun(&format!("-n 2 {SHOW_CPUS}")).run().assert_ok().assert_lines([&all; 2]);
    site.rankrun("sh -c 'echo $OMP_NUM_THREADS'").run().assert_ok().assert_stdout("\n");
}

#[test]
fn counting_and_binding_stay_inside_the_cpus_that_taskset_allows() {
    let Some([_, last]) = two_cpus() else { return };
    let site = Site::local();
    let confined =
        |options: &str| site.shell(&format!("taskset -c {last} rankrun {options} {SHOW_CPUS}")).run();
    for options in
        ["", "--bind-to core", "--bind-to socket", "--bind-to numa", "--map-by socket", "--cpus-per-rank 1"]
    {
        confined(options).assert_ok().assert_lines([last]);
    }
    for options in ["-n 2 --bind-to core", "--cpus-per-rank 2"] {
        assert!(confined(options).assert_says("core").assert_stdout("").status() != Some(0));
    }
}

#[test]
fn ranks_that_are_bound_to_cores_get_one_each() {
    let site = Site::local();
    let cores = site.shell("lscpu --parse=core | grep -v '#' | sort -u | head -2").run().lines().len();
    let Some(_) = require("two cores", cores == 2).and(two_cpus()) else { return };
    let outcome = site.rankrun(&format!("-n 2 --bind-to core {SHOW_CPUS}")).run();
    assert!(matches!(&outcome.assert_ok().lines()[..], [first, second] if first != second), "{outcome}");
    let Some(()) = site.build(Mpi::OpenMpi4, "workloads/hello.c") else { return };
    site.rankrun("-n 2 --bind-to core ./hello").run().assert_ok().assert_stdout("ranks=2 sum=1\n");
}

#[test]
fn ranks_are_told_to_yield_only_when_they_outnumber_the_cores() {
    let Some([first, _]) = two_cpus() else { return };
    let site = Site::local();
    let show = |ranks| site.shell(&format!("taskset -c {first} rankrun -n {ranks} env")).run();
    assert_eq!([1, 2].map(|ranks| show(ranks).assert_ok().count("mpi_oversubscribe=1")), [0, 2]);
}

#[test]
fn gpus_are_shared_out_among_a_hosts_ranks() {
    let site = Site::local();
    let show = |options: &str| {
        let job = site.rankrun(&format!("{options} --label printenv CUDA_VISIBLE_DEVICES"));
        job.env("CUDA_VISIBLE_DEVICES", "4,5,7,GPU-8f").run()
    };
    show("-n 2 --gpus-per-rank 2").assert_ok().assert_lines(["[0] 4,5", "[1] 7,GPU-8f"]);
    assert!(show("-n 3 --gpus-per-rank 2").assert_says("GPU").assert_stdout("").status() != Some(0));
}

#[test]
fn fifty_jobs_that_start_at_once_all_run_each_with_a_port_of_its_own() {
    let site = Site::local();
    let Some(()) = site.build_pmix("workloads/fence.c") else { return };
    let script = "./fence 8 1 >/dev/null || exit; [ $RANK = 0 ] || exit 0; echo $MASTER_PORT; read _";
    let mut jobs: Vec<_> = (0..50).map(|_| site.rankrun("-n 2").script(script).start()).collect();
    jobs.iter_mut().for_each(|job| job.await_output("\n"));
    let ports: std::collections::BTreeSet<_> = jobs.iter().map(|job| job.so_far().out.clone()).collect();
    assert_eq!(ports.len(), 50);
    for mut job in jobs {
        job.send("\n");
        job.finish().assert_ok();
    }
    site.assert_nothing_left();
}

#[test]
fn a_tmpdir_that_is_long_read_only_or_missing_stops_no_job() {
    let site = Site::local().unprivileged();
    let long = site.path(&"t".repeat(200));
    site.shell(&format!("mkdir {}; mkdir -m 500 closed", long.display())).run().assert_ok();
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mpich5] {
        let Some(()) = site.build(mpi, "workloads/hello.c") else { continue };
        for directory in [&long, &site.path("closed"), &site.path("missing")] {
            site.rankrun("-n 2 ./hello")
                .env("TMPDIR", directory)
                .run()
                .assert_ok()
                .assert_stdout("ranks=2 sum=1\n");
        }
    }
    assert_eq!(std::fs::read_dir(long).unwrap().count(), 0);
}

#[test]
fn a_thousand_ranks_run_under_a_soft_limit_of_1024_files_and_keep_it() {
    let site = Site::local().unprivileged();
    let mut job =
        site.shell("ulimit -Sn 1024; exec rankrun -n 1000 --stdin all sh -c 'ulimit -Sn; read _'").start();
    job.await_lines("1024", 1000);
    job.send("\n");
    job.finish().assert_ok().assert_lines(["1024"; 1000]);
}

#[test]
fn a_thousand_ranks_write_to_files_or_a_terminal_under_that_limit_too() {
    let site = Site::local().unprivileged();
    site.shell("ulimit -Sn 1024; rankrun -n 1000 --output logs sh -c 'echo a; echo b >&2'").run().assert_ok();
    assert_eq!(site.read("logs/rank-999.stderr"), "b\n");
    site.shell("ulimit -Sn 1024; rankrun -n 1000 echo a")
        .on_terminal()
        .run()
        .assert_ok()
        .assert_lines(["a"; 1000]);
}

#[test]
fn a_hard_limit_that_is_too_low_is_named() {
    let site = Site::local().unprivileged();
    site.shell("ulimit -n 100; rankrun -n 200 true").run().assert_fails(125, &["100", "ulimit"]);
    site.assert_nothing_left();
}
