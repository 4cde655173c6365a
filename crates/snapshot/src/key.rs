//! The names of a job's objects in its [`Storage`](crate::Storage).

/// Present once the job has run to its end.
pub(crate) const FINISHED: &str = "rankrun.finished";

/// The prefix of all objects of snapshot `seq`.
pub fn snapshot(seq: u64) -> String {
    format!("snapshot-{seq:06}")
}

/// Only our own spelling counts: pruning must never take a user's `snapshot-1` for ours.
pub(crate) fn seq_of(name: &str) -> Option<u64> {
    name.strip_prefix("snapshot-")?.parse().ok().filter(|&seq| snapshot(seq) == name)
}

pub(crate) fn manifest(seq: u64) -> String {
    snapshot(seq) + "/manifest"
}

/// Present if the job stopped at this snapshot, and has not run since.
pub(crate) fn final_mark(seq: u64) -> String {
    snapshot(seq) + "/final"
}

/// Present if the job has gone back to an earlier snapshot.
pub(crate) fn superseded_mark(seq: u64) -> String {
    snapshot(seq) + "/superseded"
}

/// Present if the snapshot has been pruned, but for parts that later ones have chunks in.
pub(crate) fn pruned_mark(seq: u64) -> String {
    snapshot(seq) + "/pruned"
}

/// The part that `host` writes.
pub fn part(seq: u64, host: u32) -> String {
    format!("{}/part-{host}", snapshot(seq))
}

/// A further name for the part that `host` wrote for snapshot `origin`, where snapshot `seq` has chunks.
pub(crate) fn linked_part(seq: u64, host: u32, origin: u64) -> String {
    format!("{}.from-{origin}", part(seq, host))
}

/// Present while the snapshot is being written. A host that finds it shares the launcher's storage.
pub fn token(seq: u64, token: u64) -> String {
    format!("{}/{token:016x}", snapshot(seq))
}
