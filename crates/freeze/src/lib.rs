//! Captures and rebuilds one host's processes.
