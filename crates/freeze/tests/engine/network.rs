//! TCP connections that are made after a restart, and those between hosts.

use std::io::{Read, Write};
use std::net::TcpStream;

use rankrun_freeze::Error;
use rustix::process::{Signal, kill_process};

use crate::cluster::{barrier, move_in_together, on_two_hosts, readdress};
use crate::keeper::{Job, compile, kill_frozen};

crate::cases![
    connections_are_made_right_whenever_signals_and_snapshots_fall,
    ranks_keep_their_addresses_when_moved_swapped_and_put_on_one_machine,
    two_hosts_run_on_after_a_snapshot,
    data_flows_while_the_translator_is_stopped,
    strangers_at_a_resolver_get_nothing_and_stall_nothing,
];

const FIRST: [&str; 2] = ["10.9.0.1", "10.9.0.2"];

fn with_neighbours(case: fn(u32)) {
    compile("neighbour");
    on_two_hosts(case);
}

/// Starts two ranks, and waits until each has filled a connection to the other.
fn start(host: u32, rounds: u32) -> Job {
    let (own, peer) = (FIRST[host as usize], FIRST[1 - host as usize]);
    readdress(own);
    let mut command = compile("neighbour");
    command.args([own, peer, &rounds.to_string()]);
    let mut job = Job::start(command);
    step(&mut job);
    job
}

fn step(job: &mut Job) {
    barrier();
    job.proceed();
    job.expect("ready");
    barrier();
}

fn moved(job: Job, how: impl FnOnce()) -> Job {
    let snapshot = job.save_and_kill();
    how();
    Job::restore(&snapshot).unwrap()
}

fn ranks_keep_their_addresses_when_moved_swapped_and_put_on_one_machine() {
    with_neighbours(|host| {
        let mut job = start(host, 4);
        for addresses in [["10.8.0.5", "10.8.0.6"], [FIRST[1], FIRST[0]], FIRST] {
            job = moved(job, || readdress(addresses[host as usize]));
            step(&mut job);
        }
        job = moved(job, move_in_together);
        step(&mut job);
        job.restart().finish();
    });
}

fn two_hosts_run_on_after_a_snapshot() {
    with_neighbours(|host| {
        let mut job = start(host, 1);
        job.save().unwrap();
        step(&mut job);
        job.finish();
    });
}

fn data_flows_while_the_translator_is_stopped() {
    with_neighbours(|host| {
        let mut job = moved(start(host, 1), || readdress(["10.8.0.5", "10.8.0.6"][host as usize]));
        step(&mut job);
        kill_process(job.restored.as_ref().unwrap().init(), Signal::STOP).unwrap();
        barrier();
        job.finish();
    });
}

fn strangers_at_a_resolver_get_nothing_and_stall_nothing() {
    with_neighbours(|host| {
        let mut job = moved(start(host, 1), || readdress(["10.8.0.5", "10.8.0.6"][host as usize]));
        let visit = || TcpStream::connect(job.resolver.unwrap()).unwrap();
        let (silent, mut loud) = (Vec::from_iter((0..300).map(|_| visit())), visit());
        loud.write_all(&[0; 256]).unwrap();
        assert_eq!(loud.read(&mut [0]).unwrap(), 0);
        step(&mut job);
        assert_eq!((&silent[0]).read(&mut [0]).unwrap(), 0);
        job.finish();
    });
}

fn connections_are_made_right_whenever_signals_and_snapshots_fall() {
    let (mut job, mut restarts) = (Job::spawn(compile("dialling")), 0);
    while restarts < 5 {
        step(&mut job);
        let frozen = job.stop().unwrap();
        match job.capture(&frozen) {
            Err(Error::NotNow { .. }) => frozen.resume(),
            snapshot => {
                kill_frozen(frozen);
                (job, restarts) = (Job::restore(&snapshot.unwrap()).unwrap(), restarts + 1);
            }
        }
    }
    step(&mut job);
}
