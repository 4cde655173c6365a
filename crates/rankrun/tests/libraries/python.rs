//! The Python package, without PyTorch.

use testkit::{Site, peer};

use crate::with_python;

#[test]
fn buffers_collectives_threads_failures_and_interrupts_work_from_python() {
    let site = Site::local().unprivileged();
    let Some(launch) = with_python(&site, "rankrun -n 3 python context.py") else { return };
    launch.run().assert_ok().assert_lines(["context ok"; 3]);
    site.assert_nothing_left();
}

#[test]
fn facts_values_messages_and_losses_work_from_python() {
    let site = Site::local();
    let Some(launch) = with_python(&site, "rankrun -n 3 --keep-going python job.py") else { return };
    launch.run().assert_status(3).assert_lines(["job ok"; 2]);
}

#[test]
fn every_public_name_has_a_docstring_whose_examples_run_without_a_launcher() {
    let site = Site::local();
    let Some(launch) = with_python(&site, "python docstrings.py") else { return };
    launch.run().assert_ok();
}

#[test]
fn the_stubs_are_true_to_the_native_module() {
    let site = Site::local();
    let (Some(stubtest), Some(package)) = (peer("tools/bin/stubtest"), site.python_package()) else { return };
    let line = format!("{} rankrun._native", stubtest.display());
    site.shell(&line).envs(package).run().assert_ok().assert_prints("Success");
}

#[test]
fn the_packages_command_is_the_binary_itself() {
    let site = Site::local();
    let Some(command) = site.libraries().map(|prefix| prefix.join("python/bin/rankrun")) else { return };
    assert!(std::fs::read(&command).unwrap().starts_with(b"\x7fELF"));
    site.shell(&format!("{} -n 2 printenv RANK", command.display())).run().assert_ok().assert_lines(0..2);
}
