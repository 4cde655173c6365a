//! PMI-1 and PMI-2 conversations.

use plan::{HostId, MapBy, Rank};
use proptest::prelude::*;
use rankrun_pmi::{JobReply, JobRequest, Output, Program, Refusal, Spawned, Stage};

use crate::cluster::{Cluster, Connection};
use crate::seeded;

pub fn framed(message: &str) -> String {
    format!("{:>6}{message}", message.len())
}

impl Cluster {
    pub fn init_pmi(&mut self, rank: u32, version: u32) -> Connection {
        let connection = self.connect_pmi(rank);
        let reply = self.line(connection, &format!("cmd=init pmi_version={version} pmi_subversion=0"));
        assert!(reply.starts_with(&format!("cmd=response_to_init rc=0 pmi_version={version} ")), "{reply}");
        connection
    }

    pub fn line(&mut self, connection: Connection, line: &str) -> String {
        String::from_utf8(self.exchange(connection, format!("{line}\n").as_bytes())).unwrap()
    }

    /// A PMI-2 exchange, without the lengths.
    pub fn message(&mut self, connection: Connection, message: &str) -> String {
        self.servers[connection.host].receive(connection.client, framed(message).as_bytes());
        self.next_message(connection)
    }

    pub fn next_message(&mut self, connection: Connection) -> String {
        let reply = String::from_utf8(self.read(connection)).unwrap();
        let (length, body) = reply.split_at_checked(6).unwrap_or(("0", &reply));
        assert_eq!(length.trim().parse(), Ok(body.len()));
        body.to_owned()
    }
}

fn mapping(cluster: &mut Cluster) -> Option<String> {
    let rank = cluster.init_pmi(0, 1);
    let reply = cluster.line(rank, "cmd=get kvsname=job@1 key=PMI_process_mapping");
    reply.trim().strip_prefix("cmd=get_result rc=0 value=").map(str::to_owned)
}

#[test]
fn pmi1_tells_a_rank_about_its_job_and_can_start_over() {
    let mut cluster = Cluster::new("a:2");
    cluster.servers[0].set_topology(String::new(), "/session/t.xml".into());
    let rank = cluster.init_pmi(1, 1);
    for (request, reply) in [
        ("get_maxes", "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024"),
        ("get_appnum", "appnum rc=0 appnum=0"),
        ("get_my_kvsname", "my_kvsname rc=0 kvsname=job@1"),
        ("get_universe_size", "universe_size rc=0 size=2"),
        ("get kvsname=job@1 key=PMI_hwloc_xmlfile", "get_result rc=0 value=/session/t.xml"),
        ("get kvsname=job@1 key=none", "get_result rc=-1 msg=key_not_found"),
        ("put kvsname=other key=k value=v", "put_result rc=-1 msg=invalid_request"),
        ("dance", "error rc=-1 msg=not_supported_by_rankrun"),
        ("finalize", "finalize_ack rc=0"),
    ] {
        assert_eq!(cluster.line(rank, &format!("cmd={request}")), format!("cmd={reply}\n"));
    }
    assert_eq!(cluster.servers[0].stage(Rank(1)), Stage::Finalized);
    cluster.line(rank, "cmd=init pmi_version=1 pmi_subversion=1");
    assert_eq!(cluster.servers[0].stage(Rank(1)), Stage::Initialized);
}

#[test]
fn pmi1_and_pmi2_ranks_on_two_hosts_share_one_store() {
    let mut cluster = Cluster::new("a,b");
    let (one, two) = (cluster.init_pmi(0, 1), cluster.init_pmi(1, 2));
    assert!(cluster.message(two, "cmd=fullinit;pmirank=1;").contains(";rank=1;size=2;appnum=0;"));
    cluster.line(one, "cmd=put kvsname=job@1 key=one value=a;b key=c");
    cluster.line(one, "cmd=put kvsname=job@1 key=both value=1");
    assert_eq!(cluster.message(two, "cmd=kvs-put;key=two;value=x;;y=;"), "cmd=kvs-put-response;rc=0;");
    cluster.message(two, "cmd=kvs-put;key=both;value=2;");
    assert_eq!(cluster.line(one, "cmd=barrier_in"), "");
    assert_eq!(cluster.message(two, "cmd=kvs-fence;thrid=7;"), "cmd=kvs-fence-response;thrid=7;rc=0;");
    assert_eq!(cluster.read(one), b"cmd=barrier_out rc=0\n");

    assert_eq!(cluster.line(one, "cmd=get kvsname=job@1 key=two"), "cmd=get_result rc=0 value=x;y=\n");
    assert!(cluster.message(two, "cmd=kvs-get;jobid=;key=one;").ends_with("found=TRUE;value=a;;b key=c;"));
    assert!(cluster.message(two, "cmd=kvs-get;key=none;").ends_with("rc=0;found=FALSE;"));
    assert!(cluster.line(one, "cmd=get kvsname=job@1 key=both").ends_with("value=2\n"));
    assert!(cluster.message(two, "cmd=kvs-get;key=both;").ends_with("value=2;"));
}

#[test]
fn a_spawns_arguments_may_count_from_0_or_from_1() {
    let mut cluster = Cluster::new("a");
    let rank = cluster.init_pmi(0, 1);
    for first in [0, 1] {
        cluster.line(rank, &format!("mcmd=spawn\nexecname=x\narg{first}=y\narg{}=z\nendcmd", first + 1));
        let Some(Output::JobRequest { request: JobRequest::Spawn { apps, .. }, .. }) = cluster.log.pop()
        else {
            panic!()
        };
        assert_eq!(apps[0].words, ["x", "y", "z"]);
    }
}

#[test]
fn pmi2_tells_a_spawned_rank_whose_child_it_is() {
    let mut cluster = Cluster::new("a");
    cluster.placement.append([(HostId(0), 1)]).unwrap();
    let program = Program { argv: vec!["child".into()], wdir: "/".into() };
    let world = Spawned { first_program: 1, parent: Rank(0), keys: Vec::new() };
    cluster.servers[0].grow(cluster.placement.clone(), vec![program], world, false);
    for rank in [0, 1] {
        let connection = cluster.init_pmi(rank, 2);
        assert_eq!(cluster.message(connection, "cmd=fullinit;").contains(";spawner-jobid=job@1;"), rank == 1);
    }
}

#[test]
fn a_spawn_is_asked_for_once_after_its_last_part() {
    let mut cluster = Cluster::new("a");
    let (one, two) = (cluster.init_pmi(0, 1), cluster.init_pmi(0, 2));
    let part =
        |number| format!("mcmd=spawn\nexecname=x\ntotspawns=2\nspawnssofar={number}\narg1=cmd=abort\nendcmd");
    assert_eq!(cluster.line(one, &part(1)), "");
    assert_eq!(cluster.line(one, &part(2)), "");
    let Some(Output::JobRequest { ticket, request: JobRequest::Spawn { apps, .. }, .. }) = cluster.log.pop()
    else {
        panic!("nothing was asked")
    };
    assert_eq!(Vec::from_iter(apps.into_iter().map(|app| app.words)), [["x", "cmd=abort"]; 2]);
    cluster.servers[0].answered(ticket, JobReply::Refused(Refusal::Invalid));
    assert_eq!(
        cluster.line(one, "cmd=get_appnum"),
        "cmd=spawn_result rc=-1 msg=invalid_request\ncmd=appnum rc=0 appnum=0\n"
    );
    assert_eq!(
        cluster.message(two, "cmd=spawn;"),
        "cmd=spawn-response;rc=-1;errmsg=not_supported_by_rankrun;"
    );
    assert_eq!(cluster.log, []);
}

#[test]
fn aborts_carry_their_code_and_words() {
    let mut cluster = Cluster::new("a:2");
    let (one, two) = (cluster.init_pmi(0, 1), cluster.init_pmi(1, 2));
    assert_eq!(cluster.line(one, "cmd=abort exitcode=7 message=no good"), "");
    assert_eq!(cluster.message(two, "cmd=abort;isworld=TRUE;msg=worse;"), "");
    let abort = |rank, code, message: &str| Output::Abort { rank: Rank(rank), code, message: message.into() };
    assert_eq!(cluster.log, [abort(0, 7, "no good"), abort(1, 1, "worse")]);
}

#[test]
fn a_node_attribute_is_waited_for_until_nobody_can_set_it() {
    let mut cluster = Cluster::new("a:2,b");
    let ranks = [0, 1, 2].map(|rank| cluster.init_pmi(rank, 2));
    assert_eq!(cluster.message(ranks[1], "cmd=info-getnodeattr;key=k;wait=TRUE;"), "");
    cluster.message(ranks[0], "cmd=info-putnodeattr;key=k;value=v;");
    assert_eq!(cluster.next_message(ranks[1]), "cmd=info-getnodeattr-response;rc=0;found=TRUE;value=v;");
    assert!(cluster.message(ranks[2], "cmd=info-getnodeattr;key=k;wait=FALSE;").ends_with("found=FALSE;"));

    assert_eq!(cluster.message(ranks[1], "cmd=info-getnodeattr;key=never;wait=TRUE;"), "");
    cluster.servers[0].rank_exited(Rank(0));
    assert!(cluster.next_message(ranks[1]).ends_with("found=FALSE;"));
}

#[test]
fn malformed_and_oversized_input_closes_the_connection() {
    let mut cluster = Cluster::new("a");
    for (version, input, reason) in [
        (None, "cmd=barrier_in\n", "before init"),
        (None, &"x".repeat(4096), "limit of 4096"),
        (Some(1), &"x".repeat(65536), "limit of 65536"),
        (Some(1), "hello\n", "no cmd"),
        (Some(2), "999999", "limit of 65536"),
        (Some(2), "cmd=in", "not a number"),
        (Some(2), "5     cmd=x", "has no ;"),
    ] {
        let rank = match version {
            Some(version) => cluster.init_pmi(0, version),
            None => cluster.connect_pmi(0),
        };
        assert_eq!(cluster.exchange(rank, input.as_bytes()), []);
        assert!(cluster.close_reason().contains(reason), "{}", cluster.close_reason());
    }
}

#[test]
fn the_process_mapping_is_short_or_absent() {
    assert_eq!(mapping(&mut Cluster::new("n[1-3]:4,m:2")).unwrap(), "(vector,(0,3,4),(3,1,2))");
    assert_eq!(mapping(&mut Cluster::mapped("n[1-3]:500", MapBy::Node)).unwrap(), "(vector,(0,3,1))");
    let ragged: Vec<_> = (0..150).map(|host| format!("n{host}:{}", host % 2 + 1)).collect();
    assert_eq!(mapping(&mut Cluster::new(&ragged.join(","))), None);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_process_mapping_puts_every_rank_on_its_host(hosts in "[a-e]:[1-4](,[a-e]:[1-4]){0,5}", by_node: bool) {
        let mut cluster = Cluster::mapped(&hosts, if by_node { MapBy::Node } else { MapBy::Slot });
        let mapping = mapping(&mut cluster).unwrap();
        let numbers: Vec<usize> = mapping.split(['(', ',', ')']).filter_map(|word| word.parse().ok()).collect();
        let blocks = numbers.as_chunks().0.iter().cycle();
        let hosts = blocks.flat_map(|&[first, count, each]| (first..first + count).flat_map(move |host| vec![host; each]));
        for (rank, host) in (0..cluster.placement.size()).zip(hosts) {
            prop_assert_eq!(host, cluster.host_of(rank), "{}", mapping);
        }
    }
}
