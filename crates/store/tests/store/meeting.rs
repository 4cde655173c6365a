//! Ranks that meet by their launcher's variables. Here they are threads.

use std::net::TcpListener;
use std::time::Duration;

use rankrun_store::{Error, Meeting, Serve, Tcp, WaitLimit, from_env_with};

use crate::{LONG, Port, assert_says};

fn meet(variables: &str, timeout: Duration) -> Result<Meeting, Error> {
    from_env_with(WaitLimit::of(timeout), |name| {
        variables.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).map(String::from)
    })
}

/// Four ranks meet three times, each at its own pace, and never read what an earlier meeting left.
fn check(variables: &str) {
    std::thread::scope(|threads| {
        for rank in 0..4 {
            threads.spawn(move || {
                for round in 0..3 {
                    let meeting = meet(&format!("RANK={rank} WORLD_SIZE=4 {variables}"), LONG).unwrap();
                    assert_eq!((meeting.rank, meeting.size), (rank, 4));
                    assert_eq!(meeting.store.get(&rank.to_string()).unwrap(), None);
                    meeting.store.set(&rank.to_string(), &[round]).unwrap();
                    (0..4).for_each(|peer| {
                        assert_eq!(meeting.store.wait(&peer.to_string(), LONG).unwrap(), [round])
                    });
                }
            });
        }
    });
}

fn master(port: u16) -> String {
    format!("MASTER_ADDR=127.0.0.1 MASTER_PORT={port}")
}

#[test]
fn ranks_meet_at_the_masters_port_and_leave_it_free() {
    let port = Port::reserve();
    check(&master(port.number));
    let variables = |rank| format!("PMI_RANK={rank} PMI_SIZE=2 {}", master(port.number));
    std::thread::scope(|threads| {
        let first = threads.spawn(|| meet(&variables(0), LONG).unwrap());
        let second = meet(&variables(1), LONG).unwrap();
        TcpListener::bind(("127.0.0.1", port.number)).unwrap();
        drop((second, first.join().unwrap()));
    });
}

#[test]
fn ranks_meet_through_a_store_that_has_the_port_already() {
    let other = Tcp::open("127.0.0.1", 0, Serve::Yes, WaitLimit::default()).unwrap();
    check(&master(other.port()));
    check(&format!("{} TORCHELASTIC_USE_AGENT_STORE=True", master(other.port())));
}

#[test]
fn ranks_meet_in_a_directory_that_earlier_runs_have_used() {
    let scratch = tempfile::tempdir().unwrap();
    let store = format!("RANKRUN_STORE=file://{}", scratch.path().display());
    let alone = |rank| meet(&format!("RANK={rank} WORLD_SIZE=4 {store}"), Duration::ZERO);
    assert_says(alone(2), &["rank 0 did not come"]);
    assert_says(alone(0), &["ranks 1, 2, 3 did not come"]);
    check(&store);
    check(&store);
}

#[test]
fn a_process_without_a_launcher_is_a_job_of_one_rank() {
    for variables in ["", "SLURM_PROCID=0 SLURM_NTASKS=8"] {
        let meeting = meet(variables, LONG).unwrap();
        assert_eq!((meeting.rank, meeting.size), (0, 1));
    }
}

#[test]
fn variables_that_are_wrong_or_missing_are_named() {
    assert_says(meet("RANK=2 WORLD_SIZE=2", LONG), &["RANK=2 and WORLD_SIZE=2"]);
    assert_says(meet("RANK=1", LONG), &["WORLD_SIZE"]);
    assert_says(
        meet("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", LONG),
        &["MASTER_ADDR", "RANKRUN_STORE"],
    );
    assert_says(meet("RANKRUN_STORE=nowhere", LONG), &["RANKRUN_STORE: that is not"]);
}
