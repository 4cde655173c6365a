//! Finding a path between hosts.

use testkit::{Mpi, Site};

use crate::{AWAIT_GO, IDLE};

/// A container bridge, with the address that it has on every host.
pub const DECOY_BRIDGE: &str = "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0
    ip link add port0 up master docker0 type veth peer name port1; ip link set port1 up";
/// The host resolves its own name to loopback, as Debian does, and no other name at all.
pub const KNOW_ONLY_ITSELF: &str = r#"printf '127.0.0.1 localhost\n127.0.1.1 %s\n' "$(hostname)" >/run/hosts; mount --bind /run/hosts /etc/hosts"#;
/// A second network, `fast0`, over the same wire: 10.88.0.N.
const SECOND_NETWORK: &str = r"number=$(ip -4 -o address show eth0 | sed 's/.*10\.77\.0\.\([0-9]*\)\/.*/\1/')
    ip link add fast0 link eth0 up type macvlan mode bridge; ip address add 10.88.0.$number/24 dev fast0
    sysctl -qw net.ipv4.conf.all.arp_ignore=1";

/// Treats new connections from other hosts with `verdict`, unless one of nftables' `rules` accepts them.
pub fn firewall(rules: &str, verdict: &str) -> String {
    format!(
        "nft 'flush ruleset; table inet wall {{ chain input {{ type filter hook input priority 0;
            iif lo accept; ct state established accept; {rules}; meta l4proto tcp {verdict}; }}; }}'"
    )
}

fn hello(site: &Site, libraries: &[Mpi], options: &str) {
    for &mpi in libraries {
        let Some(()) = site.build(mpi, "workloads/hello.c") else { continue };
        eprintln!("with {mpi:?}");
        site.rankrun(&format!("-n 3 {options} ./hello")).run().assert_ok().assert_stdout("ranks=3 sum=3\n");
    }
}

#[test]
fn a_container_bridge_with_one_address_on_every_host_misleads_nobody() {
    let Some(site) = Site::cluster(3) else { return };
    site.prepare("head node1 node2 node3", DECOY_BRIDGE);
    hello(&site, &[Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mpich5, Mpi::Intel], "-H head,node[1-2] --fence ring");
    hello(&site, &[Mpi::OpenMpi4], "-H node[1-3] --no-tune");
}

#[test]
fn a_decoy_with_an_innocent_name_misleads_nobody() {
    let Some(site) = Site::cluster(3) else { return };
    site.prepare("head node1 node2 node3", &DECOY_BRIDGE.replace("docker0", "bmc0"));
    hello(&site, &[Mpi::OpenMpi4, Mpi::Mpich5], "-H node[1-3] --fence ring");
}

#[test]
fn the_users_own_choice_of_interface_is_left_alone() {
    let Some(site) = Site::cluster(2) else { return };
    site.prepare("head node1 node2", DECOY_BRIDGE);
    let show =
        || site.rankrun("-H node[1-2]").script("echo $GLOO_SOCKET_IFNAME,$OMPI_MCA_btl_tcp_if_include");
    show().run().assert_ok().assert_lines(["eth0,eth0"; 2]);
    let chosen = [("GLOO_SOCKET_IFNAME", "ib0"), ("OMPI_MCA_btl_tcp_if_exclude", "lo,docker0")];
    show().envs(chosen).run().assert_ok().assert_lines(["ib0,"; 2]);
}

#[test]
fn an_address_that_swallows_packets_is_passed_over() {
    let Some(site) = Site::cluster(2) else { return };
    site.prepare("head node1 node2", SECOND_NETWORK);
    site.prepare("head node1 node2", &firewall("tcp dport 22 accept; iifname fast0 accept", "drop"));
    let outcome = site.rankrun("-H node[1-2] printenv MASTER_ADDR").run();
    outcome.assert_ok().assert_lines(["10.88.0.1"; 2]);
}

#[test]
fn hosts_need_not_resolve_the_head_or_themselves() {
    let Some(site) = Site::cluster(2) else { return };
    site.prepare("node1 node2", KNOW_ONLY_ITSELF);
    site.prepare(
        "head",
        "sed 's/.* head$/127.0.1.1 head/' /etc/hosts >/run/hosts; mount --bind /run/hosts /etc/hosts",
    );
    hello(&site, &[Mpi::OpenMpi4, Mpi::Mpich5], "-H head,node[1-2]");
    let outcome = site.rankrun("-H head,node[1-2] --fanout 1 printenv MASTER_ADDR").run();
    outcome.assert_ok().assert_lines(["10.77.0.254"; 3]);
}

#[test]
fn hosts_with_only_ipv6_run_a_job() {
    let Some(site) = Site::cluster_with(3, "--ipv6") else { return };
    let Some(()) = site.build_pmix("workloads/fence.c") else { return };
    for options in ["-H node[1-3] --fanout 2", "-H [fd77::1]:2,fd77::2 --network fd77::/64"] {
        site.rankrun(&format!("{options} --fence ring ./fence 64 3")).run().assert_ok().assert_prints("64 ");
    }
    site.rankrun("-H node[1-2] printenv MASTER_ADDR").run().assert_ok().assert_lines(["fd77::1"; 2]);
}

#[test]
fn a_host_without_ipv6_or_without_any_network_runs_a_job() {
    let Some(site) = Site::cluster(1) else { return };
    site.prepare("head node1", "sysctl -qw net.ipv6.conf.all.disable_ipv6=1");
    hello(&site, &[Mpi::OpenMpi4], "-H head,node1");
    site.prepare("head", "ip link set eth0 down");
    hello(&site, &[Mpi::OpenMpi4, Mpi::Mpich5], "");
}

#[test]
fn a_firewall_that_leaves_a_range_of_ports_is_passed_with_ports() {
    let Some(site) = Site::cluster(3) else { return };
    let Some(()) = site.build_pmix("workloads/fence.c") else { return };
    site.prepare("head node1 node2 node3", &firewall("tcp dport { 22, 7000-7003 } accept", "drop"));
    let options = "-H head,node[1-3] --fanout 2 --ports 7000-7003";
    site.rankrun(&format!("{options} --fence ring ./fence 64 3")).run().assert_ok().assert_prints("64 ");
}

#[test]
fn a_port_range_that_is_taken_is_refused() {
    let Some(site) = Site::cluster(1) else { return };
    let mut first = site.rankrun("-H node1 --ports 7000-7000").script(IDLE).start();
    first.await_output("up");
    site.rankrun("-H node1 --ports 7000-7000 true").run().assert_fails(125, &["7000", "--ports"]);
}

#[test]
fn hosts_that_reach_only_the_head_still_fence() {
    let Some(site) = Site::cluster(4) else { return };
    let Some(()) = site.build_pmix("workloads/fence.c") else { return };
    site.prepare("node1 node2 node3 node4", &firewall("ip saddr 10.77.0.254 accept", "drop"));
    for fence in ["ring", "bruck"] {
        site.rankrun(&format!("-H node[1-4] --fence {fence} ./fence 64 3"))
            .run()
            .assert_ok()
            .assert_prints("64 ");
    }
}

#[test]
fn network_is_obeyed_by_daemons_and_ranks() {
    let Some(site) = Site::cluster(2) else { return };
    site.prepare("head node1 node2", SECOND_NETWORK);
    for network in ["fast0", "10.88.0.0/16"] {
        let script = format!("echo up $MASTER_ADDR $GLOO_SOCKET_IFNAME; {AWAIT_GO}");
        let mut job = site.rankrun(&format!("-H node[1-2] --network {network}")).script(&script).start();
        job.await_lines("up", 2);
        job.so_far().assert_lines(["up 10.88.0.1 fast0"; 2]);
        let sockets = site.testbed("on node2 ss -Htn state established not sport 22");
        assert!(sockets.contains("10.88.0.254") && !sockets.contains("10.77."), "{sockets}");
    }
    site.prepare("head node1 node2", &firewall("tcp dport 22 accept; iifname fast0 accept", "drop"));
    hello(&site, &[Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mpich5], "-H head,node[1-2] --network fast0");
}

#[test]
fn a_network_that_some_hosts_lack_is_refused_with_what_they_have() {
    let Some(site) = Site::cluster(2) else { return };
    site.prepare("head node1", SECOND_NETWORK);
    site.rankrun("-H node[1-2] --network fast0 true")
        .run()
        .assert_fails(125, &["fast0", "node2", "10.77.0.2"]);
}

#[test]
fn where_no_path_works_each_address_is_listed_with_what_happened() {
    let Some(site) = Site::cluster(2) else { return };
    site.prepare("head node1 node2", SECOND_NETWORK);
    site.prepare("head", &firewall("ip daddr 10.88.0.254 meta l4proto tcp drop", "reject with tcp reset"));
    let outcome = site.rankrun("-H node[1-2] --start-timeout 8s true").run();
    outcome
        .assert_fails(125, &["node[1-2]", "10.77.0.254", "refused", "10.88.0.254", "no answer", "--ports"]);
    site.assert_nothing_left();
}
