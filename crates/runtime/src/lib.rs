//! The launcher and the daemon: real sockets, processes and time.
