//! What must hold of the hosts at each step, and of the job at its end. Each check panics if it fails.

use std::time::Duration;

use proto::request::Request;
use proto::{Error, Kind, Order};
use wire::DaemonId;

use super::cluster::Cluster;
use super::host::{State, Undoing};
use super::store::Store;

/// No modelled job has a reason to take longer.
const MAX_TIME: Duration = Duration::from_secs(3600);
/// How long a job may take to end once it is told to: its grace period, the hosts' time to confirm, and slow links.
const MAX_ENDING: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(super) struct Checks {
    max_restarts: u32,
    /// How often ranks have begun to run, and how often a snapshot has taken their place.
    starts: u32,
    moves: u32,
    /// When the job was first told to end without a snapshot.
    interrupted: Option<Duration>,
    has_lost_output: bool,
}

fn hosts(cluster: &Cluster) -> impl Iterator<Item = (DaemonId, &State)> {
    cluster.spec().hosts().into_iter().map(|daemon| (daemon, cluster.state(daemon)))
}

impl Checks {
    pub fn new(max_restarts: u32) -> Self {
        Self { max_restarts, ..Self::default() }
    }

    pub fn note_interruption(&mut self, now: Duration) {
        self.interrupted.get_or_insert(now);
    }

    pub fn note_lost_output(&mut self) {
        self.has_lost_output = true;
    }

    pub fn time(&self, now: Duration) {
        assert!(now < MAX_TIME, "the job does not end");
        assert!(
            self.interrupted.is_none_or(|then| now < then + MAX_ENDING),
            "the job outlasts its interruption"
        );
    }

    /// The coordinator gives `order`. If that lets the ranks run, returns their snapshot, where 0 is the start.
    pub fn order(&mut self, order: &Order, cluster: &Cluster) -> Option<u64> {
        match order {
            Order::Request(_, request) if matches!(**request, Request::SaveImages(_)) => {
                assert!(hosts(cluster).all(|(_, host)| host.is_frozen), "an image is taken while ranks run");
                assert!(
                    hosts(cluster).all(|(_, host)| host.is_fabric_closed),
                    "an image is taken of an open device"
                );
            }
            Order::Request(_, request) if !request.is_inquiry() => {
                assert!(
                    hosts(cluster).all(|(_, host)| host.is_up),
                    "{} before all hosts are up",
                    request.name()
                );
            }
            Order::KillSaved { .. } => self.moves += 1,
            Order::Go(_) | Order::Release => return Some(self.start(order, cluster)),
            _ => {}
        }
        None
    }

    fn start(&mut self, order: &Order, cluster: &Cluster) -> u64 {
        let spec = cluster.spec();
        self.starts += 1;
        assert!(
            self.starts <= 1 + self.moves + self.max_restarts,
            "the ranks start more often than the limit allows"
        );
        assert!(spec.attempt.restarts <= self.max_restarts, "the count of restarts is over the limit");

        let snapshot = hosts(cluster).find_map(|(_, host)| host.restored);
        let is_afresh = matches!(order, Order::Go(go) if go.resumed_without.is_none());
        for (daemon, host) in hosts(cluster) {
            let is_ready = host.is_up && (is_afresh || host.restored.is_some());
            assert!(is_ready, "ranks run before {daemon:?} is ready for that");
            assert_eq!(host.restored, snapshot, "ranks run from different snapshots");
            assert!(
                matches!(host.undoing, Undoing::Needless | Undoing::Kept),
                "ranks run before the undo is kept"
            );
            assert!(
                host.is_recording || spec.saves_itself(),
                "ranks run while their changes are not recorded"
            );
        }
        snapshot.unwrap_or(0)
    }

    /// The coordinator has ended, and `cluster` was its last.
    pub fn end(&self, error: Option<&Error>, cluster: Option<&Cluster>, store: &Store) {
        let has_finished = cluster.is_some_and(|cluster| hosts(cluster).all(|(_, host)| host.has_finished));
        assert!(
            has_finished || error.is_some() && !store.is_finished(),
            "the job counts as finished, and is not"
        );
        assert!(error.is_some() || !self.has_lost_output, "status 0, although output is lost");
        if error.is_some_and(|error| error.kind() == Kind::Saved) {
            assert!(store.has_good(), "status 75 without a good snapshot");
        }
    }
}

/// A daemon has had all the orders of a snapshot that failed.
pub(super) fn after_failed_snapshot(host: &State) {
    assert!(!host.is_frozen && !host.is_in_hooks, "a failed snapshot leaves ranks frozen, or in their hooks");
    assert!(host.part.is_none(), "a failed snapshot leaves a copy of the ranks' memory");
}

pub(super) fn commit(cluster: &Cluster) {
    let is_synced = cluster.spec().saves_itself() || hosts(cluster).all(|(_, host)| host.is_synced);
    assert!(is_synced, "a snapshot is committed before the job's files are durable");
}
