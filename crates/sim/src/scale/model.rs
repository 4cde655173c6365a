//! What a simulation is given, and what it finds.

use std::time::Duration;

use clap::Parser;
use humantime::parse_duration;
use serde::Serialize;

/// A cluster and a job. The costs of rankrun's own work are fitted to the real runs of `bench/run.py fidelity`.
#[derive(Clone, Debug, Parser)]
#[command(name = "rankrun-sim")]
pub struct Model {
    /// The hosts that have ranks. The launcher has one of its own
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..=i64::from(plan::MAX_HOSTS)))]
    pub hosts: u32,
    /// The ranks on each
    #[arg(long, default_value_t = 10)]
    pub ppn: u32,
    /// Give the hosts names that follow no pattern
    #[arg(long)]
    pub odd_names: bool,
    /// The most children of a daemon
    #[arg(long, default_value_t = proto::Settings::default().fanout, value_parser = clap::value_parser!(u32).range(1..))]
    pub fanout: u32,
    /// The bytes that each host adds to a fence. With 0 it collects nothing
    #[arg(long, default_value_t = 0)]
    pub collect: usize,
    /// How many fences the ranks go through
    #[arg(long, default_value_t = 2)]
    pub fences: u64,
    /// The silence after which a host is lost
    #[arg(long, default_value = "60s", value_parser = parse_duration)]
    pub host_timeout: Duration,

    /// From one host to another
    #[arg(long, default_value = "50us", value_parser = parse_duration)]
    pub latency: Duration,
    /// What a host can send, in Gb/s
    #[arg(long, default_value_t = 10.0)]
    pub gigabits: f64,
    /// From starting ssh until its command runs
    #[arg(long, default_value = "200ms", value_parser = parse_duration)]
    pub ssh: Duration,
    /// The part of a login that takes a CPU, on top of that
    #[arg(long, default_value = "0s", value_parser = parse_duration)]
    pub ssh_cost: Duration,
    /// The most logins at once from a host
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u32).range(1..))]
    pub logins: u32,
    /// The size of the binary, if every host has to be sent it
    #[arg(long, default_value_t = 0, value_name = "BYTES")]
    pub binary: usize,
    /// Have all hosts share this many CPUs, as those of a test bed do
    #[arg(long)]
    pub cores: Option<std::num::NonZeroUsize>,

    /// The CPU time to wake up for a frame, or to write one to a link that was idle
    #[arg(long, default_value = "20us", value_parser = parse_duration)]
    pub call_cost: Duration,
    /// The CPU time to handle a frame besides
    #[arg(long, default_value = "10us", value_parser = parse_duration)]
    pub frame_cost: Duration,
    /// The CPU time for each KiB that is sent or received
    #[arg(long, default_value = "1us", value_parser = parse_duration)]
    pub kibibyte_cost: Duration,
    /// The CPU time of a handshake, at each end
    #[arg(long, default_value = "200us", value_parser = parse_duration)]
    pub handshake_cost: Duration,
    /// The CPU time to start a daemon and its keeper, and to end them
    #[arg(long, default_value = "20ms", value_parser = parse_duration)]
    pub daemon_cost: Duration,
    /// The CPU time to start a rank
    #[arg(long, default_value = "700us", value_parser = parse_duration)]
    pub rank_cost: Duration,

    /// Crash this many hosts, each within three seconds of its start. The ranks then do not exit
    #[arg(long, default_value_t = 0)]
    pub crashes: u32,
    /// Break this many direct links, each as a frame is on it
    #[arg(long, default_value_t = 0)]
    pub broken_links: u32,
    /// Chooses the faults
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

/// Times are simulated seconds from the launcher's start, and absent where the job never got there.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Outcome {
    /// Every host is up.
    pub ready: Option<f64>,
    /// The launcher knows that every rank runs.
    pub launched: Option<f64>,
    /// For each fence, when its last host left it.
    pub fences: Vec<f64>,
    /// The launcher knows that all is cleared up.
    pub ended: Option<f64>,
    /// From the first fault until every host that lives has killed its ranks, or knows that it must.
    pub fault_known_after: Option<f64>,
    /// The hosts that live, and have neither finished nor heard of a fault, when nothing more happens.
    pub hung: u32,
    /// What a daemon is sent when it starts, in bytes.
    pub bootstrap_bytes: usize,
    /// The most that any daemon has had on its heap for the job's description and the overlay, in bytes.
    /// It is 0 unless [`Counting`](crate::Counting) is the allocator.
    pub peak_heap_bytes: usize,
    /// The frames that all links have carried.
    pub frames: u64,
    /// Those that came to the root.
    pub frames_at_root: u64,
    /// The most links that any daemon has had.
    pub most_links: usize,
}
