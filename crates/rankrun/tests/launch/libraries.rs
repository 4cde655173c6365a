//! Unmodified programs of every library, on one host and on several.

use crate::harness::{Mpi, Site, require_root};

/// What `churn 60` prints on four ranks under Open MPI's own launcher.
const CHURN: &str = "started\ndigest cc61bcc4ebf1f615\n";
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
