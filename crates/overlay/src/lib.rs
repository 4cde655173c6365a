//! Daemon to daemon: routing, tagged messages, liveness, fences and on-demand fetch.
