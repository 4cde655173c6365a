//! Names the shared library's ABI. The Makefile makes the link of that name.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,librankrun.so.0");
}
