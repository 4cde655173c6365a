//! The example manifest: a real API server judges it, and its command runs on test hosts.

use serde_json::Value;
use testkit::{Mpi, Signal, Site, peer, retry};

use crate::digest;

const SERVERS: &str = r#"
openssl genrsa -out key.pem 2048 2>/dev/null
echo secret,admin,1,system:masters >tokens
etcd --data-dir /tmp/etcd --unsafe-no-fsync 2>etcd.log &
exec kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address 10.77.0.254 \
    --cert-dir /tmp/certificates --token-auth-file tokens --service-cluster-ip-range 10.96.0.0/24 \
    --service-account-key-file key.pem --service-account-signing-key-file key.pem --service-account-issuer test 2>server.log
"#;
const APPLY: &str = "kubectl --server https://127.0.0.1:6443 --token secret --insecure-skip-tls-verify \
                     apply --dry-run=server --validate=strict --output json --filename kubernetes-job.yaml";

/// The manifest's Job, as the server has accepted it.
fn accepted_job(site: &Site) -> Option<Value> {
    let path = format!("{}:/usr/bin", peer("kubernetes/bin")?.display());
    site.copy("../examples/kubernetes-job.yaml");
    let _servers = site.shell(SERVERS).env("PATH", &path).start();
    let accepted = retry(|| {
        let outcome = site.shell(APPLY).env("PATH", &path).run();
        if outcome.status() == Some(0) { Ok(outcome.json()) } else { Err(outcome.to_string()) }
    });
    site.process(|process| process.name == "etcd").signal(Signal::KILL);
    Some(accepted["items"][1].clone())
}

#[test]
fn the_manifest_is_valid_and_its_pods_resume_after_an_eviction() {
    let Some(site) = Site::cluster(5) else { return };
    let Some(()) = site.build(Mpi::OpenMpi4, "workloads/churn.c") else { return };
    let Some(job) = accepted_job(&site) else { return };
    let container = &job["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(
        Vec::from_iter(container["env"].as_array().unwrap().iter().map(|variable| &variable["name"])),
        ["INDEX", "RANKRUN_SECRET"]
    );
    assert_eq!(job["spec"]["podFailurePolicy"]["rules"][1]["onExitCodes"]["values"][0], 75);
    site.write_script("solver", "exec ./churn 1000");

    let hosts_file = std::fs::read_to_string(site.bed_file("hosts")).unwrap();
    let pods = |nodes: [&'static str; 4]| {
        let address = format!("10.77.0.{}", &nodes[0][4..]);
        std::fs::write(site.bed_file("hosts"), format!("{hosts_file}{address} solver-0.solver\n")).unwrap();
        let pod = |(index, node): (u32, &'static str)| {
            let words = container["command"].as_array().unwrap().iter().skip(1);
            let words = words.map(|word| word.as_str().unwrap().replace("$(INDEX)", &index.to_string()));
            site.rankrun("").args(words).env("RANKRUN_SECRET", "sesame").on(node).start()
        };
        Vec::from_iter((0..).zip(nodes).map(pod))
    };
    let mut first = pods(["node1", "node2", "node3", "node4"]);
    first[0].await_output("step 100\n");
    site.process(|process| process.host == "node3" && process.name == "rankrun" && !process.is_daemon())
        .signal(Signal::TERM);
    first.into_iter().for_each(|pod| _ = pod.finish().assert_status(75));

    let second =
        Vec::from_iter(pods(["node2", "node5", "node1", "node4"]).into_iter().map(|pod| pod.finish()));
    second.iter().for_each(|pod| _ = pod.assert_ok());
    assert_eq!(second[0].assert_prints(&digest(&site, "-n 4 ./solver")).count("started"), 0);
}
