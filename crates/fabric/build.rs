//! Compiles this crate once more, as the shared library that ranks load. Stable Cargo cannot make one package's
//! library an input of another, and `cargo install` keeps only the binary.

use std::env::var;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src\ncargo::rustc-check-cfg=cfg(loadable)");
    let library = Path::new(&var("OUT_DIR").unwrap()).join("layer.so");
    // Only glibc has dlmopen.
    if var("CARGO_CFG_TARGET_ENV").unwrap() != "gnu" {
        return std::fs::write(library, []).unwrap();
    }
    let status = Command::new(var("RUSTC").unwrap())
        .args(["src/lib.rs", "--crate-name=rankrun_fabric", "--crate-type=cdylib", "--edition=2024"])
        .args(["--cfg=loadable", "--cap-lints=allow", "--target", &var("TARGET").unwrap()])
        .args(["-Copt-level=3", "-Clto", "-Ccodegen-units=1", "-Cpanic=abort", "-Cstrip=symbols"])
        // libfabric closes its providers when it is unloaded, and the layer's thread lives on.
        .arg("-Clink-arg=-Wl,-z,nodelete")
        .args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .arg("-o")
        .arg(library)
        .status();
    assert!(status.unwrap().success(), "cannot compile the libfabric layer");
}
