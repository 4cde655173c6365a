//! The variables that rankrun sets, against the libraries that are touchiest about memory and transports.

use testkit::{Mpi, Site};

/// Has `hosts` seem to have an RDMA device with an active port. Jobs are given the libfabric layer, which finds none.
fn pretend_rdma(site: &Site, hosts: &str) {
    let script = "mkdir /run/net; cp -a /sys/class/net/. /run/net; mount -t tmpfs none /sys/class; \
                  cp -a /run/net /sys/class/net; port=/sys/class/infiniband/mlx5_0/ports/1; \
                  mkdir -p $port; echo 4: ACTIVE >$port/state";
    site.prepare(hosts, script);
}

/// Runs `program` on two ranks under each group of settings: tuning, steering, fault tolerance, and those for snapshots.
fn runs_under_every_setting(site: &Site, program: &str, layouts: &[&str]) {
    let run = |options: &str| {
        for layout in layouts {
            site.shell("rm -rf snaps").run().assert_ok();
            let outcome = site.rankrun(&format!("--timeout 60 {layout} {options} ./{program}")).run();
            outcome.assert_status(0).assert_prints("sum=18\n");
        }
    };
    ["", "--network eth0 --keep-going", "--checkpoint-dir snaps"].into_iter().for_each(run);
    pretend_rdma(site, "node1 node2");
    run("--checkpoint-dir snaps -x UCX_NET_DEVICES=mlx5_0:1");
}

const ONE_HOST: &str = "-H node1:2";
const TWO_HOSTS: &str = "-H node1,node2";
/// Its site file excludes every component that has windows across TCP.
const DEBIANS_OPEN_MPI: &[&str] = &[ONE_HOST, "-H node1,node2 -x OMPI_MCA_osc=sm,pt2pt"];
/// It can hang in `MPI_Finalize` over TCP, under any launcher.
const DEBIANS_MPICH: &[&str] = &[ONE_HOST];

fn cluster() -> Option<Site> {
    Site::cluster(2).map(Site::unprivileged)
}

fn one_sided(mpi: Mpi, layouts: &[&str]) {
    let Some(site) = cluster() else { return };
    let Some(()) = site.build(mpi, "programs/one_sided.c") else { return };
    runs_under_every_setting(&site, "one_sided", layouts);
}

#[test]
fn one_sided_open_mpi_4_runs() {
    one_sided(Mpi::OpenMpi4, DEBIANS_OPEN_MPI);
    one_sided(Mpi::Pmix3, &[ONE_HOST, TWO_HOSTS]);
}

#[test]
fn one_sided_open_mpi_5_runs() {
    one_sided(Mpi::OpenMpi5, &[ONE_HOST, TWO_HOSTS]);
}

#[test]
fn one_sided_mpich_4_runs() {
    one_sided(Mpi::Mpich4, DEBIANS_MPICH);
}

#[test]
fn one_sided_mpich_5_runs() {
    one_sided(Mpi::Mpich5, &[ONE_HOST, TWO_HOSTS]);
}

#[test]
fn one_sided_intel_mpi_runs() {
    one_sided(Mpi::Intel, &[ONE_HOST, TWO_HOSTS]);
}

#[test]
fn openshmem_and_one_sided_mpi_run_on_open_mpi_5_with_ucx() {
    for program in ["openshmem", "one_sided"] {
        let Some(site) = cluster() else { return };
        let Some(()) = site.build_openshmem(&format!("programs/{program}.c")) else { return };
        runs_under_every_setting(&site, program, &[ONE_HOST, TWO_HOSTS]);
    }
}

#[test]
fn coarrays_run_over_open_mpi_and_mpich() {
    for (library, layouts) in [("openmpi", DEBIANS_OPEN_MPI), ("mpich", DEBIANS_MPICH)] {
        let Some(site) = cluster() else { return };
        let Some(()) = site.build_coarrays(library, "programs/coarrays.f90") else { return };
        runs_under_every_setting(&site, "coarrays", layouts);
    }
}

#[test]
fn turning_rdma_off_replaces_only_a_list_of_devices_that_has_none_for_tcp_and_says_so() {
    let Some(site) = Site::cluster(1) else { return };
    pretend_rdma(&site, "node1");
    let run = |variables: &[(&'static str, &str)]| {
        let launch = site.rankrun("-H node1 --checkpoint-dir snaps printenv UCX_NET_DEVICES");
        launch.envs(variables.iter().copied()).run()
    };
    let rdma_only = ("UCX_NET_DEVICES", "mlx5_0:1");
    run(&[rdma_only])
        .assert_fails(0, &["RDMA is turned off", "UCX_NET_DEVICES=mlx5_0:1"])
        .assert_stdout("all\n");
    run(&[("UCX_NET_DEVICES", "mlx5_0:1,eth0")]).assert_stdout("mlx5_0:1,eth0\n");
    run(&[rdma_only, ("UCX_TLS", "rc")]).assert_fails(0, &["UCX_TLS stays"]).assert_stdout("mlx5_0:1\n");
}

#[test]
fn the_libfabric_layer_is_offered_only_where_all_hosts_can_use_it_and_the_user_is_told_why_not() {
    let Some(site) = Site::cluster(3) else { return };
    pretend_rdma(&site, "node1 node2");
    let run = |options: &str, provider: &str, why: &str| {
        site.shell("rm -rf snaps").run().assert_ok();
        let outcome = site.rankrun(&format!("--checkpoint-dir snaps {options} printenv FI_PROVIDER")).run();
        outcome.assert_fails(0, &["RDMA is turned off", why]).assert_lines([provider; 2]);
    };
    run("-H node1,node2", "rankrun,tcp", "no rank uses that so far");
    run("-H node1,node2 -x FI_PROVIDER=verbs", "rankrun,tcp", "no rank uses that so far");
    run("-H node1,node2 -x FI_PROVIDER=cxi", "cxi", "FI_PROVIDER stays");
    run("-H node1,node2 --fabric off", "tcp", "--fabric is off");
    run("-H node1:2", "tcp", "one host");
    for (variable, note) in
        [("UCX_TLS=rc", "UCX_TLS stays"), ("UCX_NET_DEVICES=mlx5_0:1", "UCX_NET_DEVICES=all")]
    {
        site.shell("rm -rf snaps").run().assert_ok();
        let outcome =
            site.rankrun(&format!("--checkpoint-dir snaps -H node1,node2 -x {variable} true")).run();
        assert!(outcome.assert_status(0).stderr().contains(note), "{outcome}");
    }
    let mixed =
        site.rankrun("--checkpoint-dir mixed -H node1,node3").script("echo ${FI_PROVIDER:-tcp}").run();
    mixed.assert_fails(0, &["RDMA is turned off", "cannot be used on node3"]).assert_lines(["tcp"; 2]);
}
