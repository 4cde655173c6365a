//! The C library, the Python package and the PyTorch backend, as programs use them.
//!
//! The programs in `tests/libraries` hold most of the checks, since a Python process is slow to start.

mod c;
mod hooks;
mod manual;
mod python;
mod stores;
mod torch;
mod training;

use testkit::{Launch, Site, peer};

const STRICT_C: &str = "-std=gnu11 -Wall -Wextra -Wpedantic -Werror -pthread";

/// Builds `tests/libraries/NAME.c` against the shared library, as `./NAME`.
fn build(site: &Site, name: &str) -> Option<()> {
    site.build_plain(&format!("libraries/{name}.c"), &format!("{STRICT_C} {}", site.c_library_flags(&[])?));
    Some(())
}

/// A shell line that has the package, `python`, `torchrun` and the programs of `tests/libraries`.
fn with_python<'a>(site: &'a Site, line: &str) -> Option<Launch<'a>> {
    let programs = std::fs::read_dir(testkit::fixture("libraries")).unwrap();
    for name in programs.map(|entry| entry.unwrap().file_name().into_string().unwrap()) {
        if name.ends_with(".py") && !site.path(&name).exists() {
            site.copy(&format!("libraries/{name}"));
        }
    }
    let line = format!("PATH={}:$PATH; {line}", peer("torch/bin")?.display());
    let launch = site.shell(&line).envs(site.python_package()?).env("OMP_NUM_THREADS", "1");
    // Otherwise PyTorch leaves a directory in /tmp.
    Some(launch.env("TORCHINDUCTOR_CACHE_DIR", site.path("inductor")))
}
