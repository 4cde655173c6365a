//! Unmodified programs of every library, on one host and on several.

use testkit::{Mpi, Site, installed, peer, require_root};

/// What `churn 60` prints on four ranks under Open MPI's own launcher.
const CHURN: &str = "started\ndigest 34f1e4ceeb7b9e35\n";
const FOUR_HOSTS: &str = "-H node[1-4]";

fn runs_the_workloads(site: &Site, mpi: Mpi, options: &[String]) {
    let Some(()) = site.build(mpi, "workloads/hello.c") else { return };
    site.build(mpi, "workloads/churn.c");
    for options in options {
        site.rankrun(&format!("{options} ./hello")).run().assert_ok().assert_stdout("ranks=4 sum=6\n");
        site.rankrun(&format!("{options} ./churn 60")).run().assert_ok().assert_stdout(CHURN);
    }
    site.assert_nothing_left();
}

fn runs_on_one_host(mpi: Mpi) {
    runs_the_workloads(&Site::local().unprivileged(), mpi, &["-n 4".into()]);
    let Some(()) = require_root() else { return };
    runs_the_workloads(&Site::local(), mpi, &["-n 4".into()]);
}

fn runs_on_four_hosts(mpi: Mpi) {
    let Some(site) = Site::cluster(4).map(Site::unprivileged) else { return };
    let options = ["tree", "ring", "bruck"].map(|fence| format!("{FOUR_HOSTS} --fence {fence}"));
    runs_the_workloads(&site, mpi, &options);
}

#[test]
fn open_mpi_4_runs_on_one_host_as_a_user_and_as_root() {
    runs_on_one_host(Mpi::OpenMpi4);
}

#[test]
fn open_mpi_5_runs_on_one_host_as_a_user_and_as_root() {
    runs_on_one_host(Mpi::OpenMpi5);
}

#[test]
fn mpich_4_runs_on_one_host_as_a_user_and_as_root() {
    runs_on_one_host(Mpi::Mpich4);
}

#[test]
fn mpich_5_runs_on_one_host_as_a_user_and_as_root() {
    runs_on_one_host(Mpi::Mpich5);
}

#[test]
fn intel_mpi_runs_on_one_host_as_a_user_and_as_root() {
    runs_on_one_host(Mpi::Intel);
}

#[test]
fn open_mpi_4_runs_on_four_hosts_with_each_fence() {
    runs_on_four_hosts(Mpi::OpenMpi4);
}

#[test]
fn open_mpi_5_runs_on_four_hosts_with_each_fence() {
    runs_on_four_hosts(Mpi::OpenMpi5);
}

#[test]
fn mpich_5_runs_on_four_hosts_with_each_fence() {
    runs_on_four_hosts(Mpi::Mpich5);
}

#[test]
fn intel_mpi_runs_on_four_hosts_with_each_fence() {
    runs_on_four_hosts(Mpi::Intel);
}

#[test]
fn mvapich_runs_on_one_host_and_on_two() {
    let Some(site) = Site::cluster(2).map(Site::unprivileged) else { return };
    runs_the_workloads(&site, Mpi::Mvapich, &["-n 4".into(), "-n 4 -H node[1-2]".into()]);
}

/// Intel's is the one MPICH among the peers that can load libpmix.
#[test]
fn an_mpich_that_speaks_pmix_runs_on_two_hosts() {
    let library = installed(format!("/usr/lib/{}-linux-gnu/libpmix.so.2", std::env::consts::ARCH));
    let Some((site, library)) = Site::cluster(2).zip(library) else { return };
    let options = format!("-n 4 -H node[1-2] -x I_MPI_PMI=pmix -x I_MPI_PMI_LIBRARY={}", library.display());
    runs_the_workloads(&site, Mpi::Intel, &[options]);
}

#[test]
fn a_pmix_3_client_runs_on_two_hosts() {
    let Some(site) = Site::cluster(2) else { return };
    runs_the_workloads(&site, Mpi::Pmix3, &["-n 4 -H node[1-2]".into()]);
}

#[test]
fn a_pmix_6_client_runs_on_two_hosts() {
    let Some((site, library)) = Site::cluster(2).zip(peer("pmix6/lib/libpmix.so.2")) else { return };
    let preload = format!("-n 4 -H node[1-2] -x LD_PRELOAD={}", library.display());
    runs_the_workloads(&site, Mpi::OpenMpi5, std::slice::from_ref(&preload));
    let Some(()) = site.build_pmix("workloads/fence.c") else { return };
    site.rankrun(&format!("{preload} ./fence 4096 5")).run().assert_ok().assert_prints("4096 ");
}

#[test]
fn open_mpi_runs_with_its_collecting_fence_turned_off() {
    let Some(site) = Site::cluster(4) else { return };
    let off = "-x OMPI_MCA_pmix_base_async_modex=1 -x OMPI_MCA_pmix_base_collect_data=0";
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5] {
        runs_the_workloads(&site, mpi, &[format!("{FOUR_HOSTS} {off}")]);
    }
}

#[test]
fn every_library_runs_untuned() {
    let site = Site::local();
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mpich4, Mpi::Mpich5, Mpi::Intel] {
        let Some(()) = site.build(mpi, "workloads/hello.c") else { continue };
        site.rankrun("-n 2 --no-tune ./hello").run().assert_ok().assert_stdout("ranks=2 sum=1\n");
    }
}

#[test]
fn ranks_may_be_dealt_unevenly_and_in_turn() {
    let Some(site) = Site::cluster(2) else { return };
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mpich5] {
        let Some(()) = site.build(mpi, "workloads/churn.c") else { continue };
        site.rankrun("-H node2:2,head,node1 --map-by node ./churn 60").run().assert_ok().assert_stdout(CHURN);
    }
}

#[test]
fn mpi4py_runs_over_each_library() {
    let Some(site) = Site::cluster(2) else { return };
    let program = "from mpi4py.MPI import COMM_WORLD as c; print(c.allgather(c.rank))";
    for library in ["openmpi5", "mpich5", "intelmpi"] {
        let Some(python) = peer(&format!("{library}/bin/python")) else { continue };
        let outcome = site.rankrun("-n 3 -H node[1-2]").args([python]).args(["-c", program]).run();
        outcome.assert_ok().assert_lines(["[0, 1, 2]"; 3]);
    }
}

#[test]
fn hpcc_succeeds_on_four_ranks_over_two_hosts() {
    let input = installed("/usr/share/doc/hpcc/examples/_hpccinf.txt");
    let Some((site, input)) = Site::cluster(2).zip(input) else { return };
    // A smaller matrix than the example's.
    site.write("hpccinf.txt", std::fs::read_to_string(input).unwrap().replacen("\n1000 ", "\n400 ", 1));
    // Each host counts all of this machine's cores as its own.
    site.rankrun("-n 4 -H node[1-2] -x OMPI_MCA_mpi_yield_when_idle=1 hpcc").run().assert_ok();
    assert!(site.read("hpccoutf.txt").lines().any(|line| line == "Success=1"));
}

fn trains(site: &Site, options: &str) {
    let Some(python) = peer("torch/bin/python") else { return };
    site.copy("workloads/ddp.py");
    let outcome = site.rankrun(options).args([python]).args(["ddp.py", "--steps", "100"]).run();
    let stdout = outcome.assert_ok().assert_prints("step 100\n").stdout();
    let loss: f64 = stdout.lines().find_map(|line| line.strip_prefix("loss ")).unwrap().parse().unwrap();
    assert!(loss < 0.2, "{outcome}");
}

#[test]
fn pytorch_trains_on_one_host() {
    trains(&Site::local(), "-n 2");
}

#[test]
fn pytorch_trains_on_hosts_that_have_a_decoy_bridge_and_call_themselves_loopback() {
    let Some(site) = Site::cluster(2) else { return };
    site.prepare("head node1 node2", crate::addresses::DECOY_BRIDGE);
    site.prepare("node1 node2", crate::addresses::KNOW_ONLY_ITSELF);
    trains(&site, "-H node[1-2]");
}
