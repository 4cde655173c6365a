//! The snapshot format on disk: write, commit, verify, list, prune.
