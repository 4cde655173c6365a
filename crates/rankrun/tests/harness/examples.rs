//! The Rust programs of the `examples` package.

use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use super::{Site, tool};

impl Site {
    /// Puts one into the working directory: `task_farm` becomes `./task_farm`.
    pub fn build_example(&self, name: &str) {
        // `cargo test` has built them already, unless it was told to run one test binary.
        static BUILT: OnceLock<String> = OnceLock::new();
        let binary = Path::new(env!("CARGO_BIN_EXE_rankrun"));
        let profile = if cfg!(debug_assertions) { "--profile=test" } else { "--release" };
        BUILT.get_or_init(|| {
            tool(Command::new(env!("CARGO")).args(["build", "--workspace", "--examples", profile]))
        });
        tool(Command::new("install").arg(binary.with_file_name("examples").join(name)).arg(self.directory()));
    }
}
