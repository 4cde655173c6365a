//! The Rust programs of the `examples` package.

use std::process::Command;
use std::sync::OnceLock;

use crate::{Site, tool};

impl Site {
    /// Puts one into the working directory: `task_farm` becomes `./task_farm`.
    pub fn build_example(&self, name: &str) {
        // `cargo test` has built them already, unless it was told to run one test binary.
        static BUILT: OnceLock<String> = OnceLock::new();
        let binary = crate::built_binary();
        let profile = if cfg!(debug_assertions) { "--profile=test" } else { "--release" };
        BUILT.get_or_init(|| {
            tool(Command::new(env!("CARGO")).args(["build", "--workspace", "--examples", profile]))
        });
        tool(Command::new("install").arg(binary.with_file_name("examples").join(name)).arg(self.directory()));
    }
}
