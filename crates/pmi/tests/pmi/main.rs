//! Whole conversations with the server, through its public interface. They are one program so that they link once.

mod any_input;
mod cluster;
mod fences;
mod gets;
mod pmi;
mod pmix;
mod pmix_client;
mod saving;

use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
