//! The crate's tests, through its public interface. They are one program so that they link once.

mod binding;
mod host_lists;
mod hostfiles;
mod machine;
mod placement;
mod rankfiles;
mod recordings;
mod topology;

use proptest::test_runner::{Config, RngSeed};
use rankrun_plan::HostList;

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Lets a test pass without its peer, except in CI.
fn skip(missing: &str) {
    assert!(std::env::var_os("CI").is_none(), "missing: {missing}; run tests/install-peers");
    eprintln!("skipped for want of {missing}; run tests/install-peers");
}

/// As in `a:2 ada@b:1`.
fn shown(list: &HostList) -> String {
    let hosts = list.hosts().iter().map(|host| {
        let user = host.user.as_ref().map_or(String::new(), |user| format!("{user}@"));
        format!("{user}{}:{}", host.name, host.slots)
    });
    hosts.collect::<Vec<_>>().join(" ")
}

/// Holds for whatever input: names are harmless, and errors are short, printable and helpful.
fn assert_safe(outcome: Result<HostList, rankrun_plan::Error>) {
    match outcome {
        Ok(list) => {
            for word in list.hosts().iter().flat_map(|host| host.user.iter().chain([&host.name])) {
                assert!(!word.is_empty() && !word.starts_with('-'), "{word}");
                assert!(word.chars().all(|c| c.is_ascii_alphanumeric() || "-._:".contains(c)), "{word}");
            }
        }
        Err(error) => {
            let text = error.to_string();
            assert!(text.len() < 1024 && !text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
            assert!(text.lines().nth(1).is_some_and(|line| line.starts_with("  help: ")), "{text}");
        }
    }
}
