//! The Debian package and the wheel, made of the builds under test and used outside the checkout.

use std::path::Path;
use std::process::Command;

use testkit::{Mpi, Site, installed, require_root, tool};

const DPKG: &str = "dpkg --root=$PWD/root --force-depends --force-script-chrootless --log=/dev/null";

/// Stops an MPI job with the rankrun in `directory`, and resumes it.
fn assert_resumes(site: &Site, directory: &Path) -> Option<()> {
    site.build(Mpi::OpenMpi4, "workloads/churn.c")?;
    let rankrun = |arguments: &str| site.shell(&format!("exec {}/rankrun {arguments}", directory.display()));
    let mut job = rankrun("--checkpoint-dir snaps -n 2 ./churn 99999999").start();
    job.await_output("started");
    rankrun("checkpoint ./snaps --term").run().assert_ok();
    job.finish().assert_status(75);
    let mut job = rankrun("restart snaps").start();
    job.await_output("step");
    assert_eq!(job.so_far().count("started"), 0);
    Some(())
}

#[test]
fn the_debian_package_installs_works_and_goes() {
    let site = Site::local();
    let (Some(()), Some(_), Some(_)) =
        (require_root(), installed("/usr/bin/dpkg-shlibdeps"), site.libraries())
    else {
        return;
    };
    let built = Path::new(env!("CARGO_BIN_EXE_rankrun")).parent().unwrap();
    let mut build = Command::new(crate::repository().join("packaging/build-deb"));
    tool(build.arg(site.directory()).env("BUILT", built).env("DPKG_DEB_COMPRESSOR_TYPE", "none"));
    site.write("root/etc/apparmor.d/abi/4.0", "");
    site.shell(&format!("{DPKG} --install rankrun_*.deb")).run().assert_ok();

    site.shell("ls root/usr/bin").run().assert_stdout("rankrun\n");
    site.shell("readlink root/etc/apparmor.d/rankrun").run().assert_stdout("/usr/share/rankrun/apparmor\n");
    site.shell("zcat root/usr/share/man/man1/rankrun-run.1.gz").run().assert_prints(r"\-\-checkpoint\-dir");
    site.shell("zcat root/usr/share/man/man1/rankrun-torchrun.1.gz").run().assert_prints(r"\-\-nnodes");
    assert!(site.read("root/usr/share/doc/rankrun/notices").contains("-- LICENSE-BoringSSL"));
    site.write("size.c", "#include <rankrun.h>\nint main(void) { return RANKRUN_OK; }");
    site.shell("cc size.c -Iroot/usr/include -L root/usr/lib/*-linux-* -lrankrun").run().assert_ok();
    assert_resumes(&site, &site.path("root/usr/bin"));

    site.shell(&format!("{DPKG} --purge rankrun")).run().assert_ok();
    site.shell("find root -name '*rankrun*'").run().assert_ok().assert_stdout("");
}

#[test]
fn the_wheel_has_the_command_and_no_other() {
    let site = Site::local();
    let Some(scripts) = site.libraries().map(|prefix| prefix.join("python/bin")) else { return };
    site.shell(&format!("ls {}", scripts.display())).run().assert_stdout("rankrun\n");
    site.shell(&format!("cat {}/../share/doc/rankrun/notices", scripts.display()))
        .run()
        .assert_prints("== pyo3 v");
    assert_resumes(&site, &scripts);
}

#[test]
fn the_binary_needs_only_libc() {
    let dynamic = tool(Command::new("readelf").args(["--dynamic", env!("CARGO_BIN_EXE_rankrun")]));
    let needed = Vec::from_iter(dynamic.lines().filter(|line| line.contains("(NEEDED)")));
    assert!(!needed.is_empty());
    for line in needed {
        assert!(["[libc.so", "[libm.so", "[ld-linux"].iter().any(|part| line.contains(part)), "{line}");
    }
}
