//! The C library.

use testkit::Site;

use crate::{STRICT_C, build};

#[test]
fn stores_collectives_transfers_and_their_failures_work_from_c_across_hosts() {
    let Some(site) = Site::cluster(2).map(Site::unprivileged) else { return };
    let Some(()) = build(&site, "context") else { return };
    site.rankrun("-H node1:2,node2 ./context").run().assert_ok().assert_lines(["context ok"; 3]);
    site.assert_nothing_left();
}

#[test]
fn a_program_links_the_static_library_and_runs_without_the_shared_one() {
    let site = Site::local();
    let Some(flags) = site.c_library_flags(&["--static"]) else { return };
    std::fs::remove_file(site.libraries().unwrap().join("lib/librankrun.so")).unwrap();
    site.build_plain("libraries/context.c", &format!("{STRICT_C} {flags}"));
    site.shell("! ldd context | grep librankrun && rankrun -n 2 ./context")
        .run()
        .assert_ok()
        .assert_lines(["context ok"; 2]);
}

#[test]
fn the_header_is_c99_and_cxx_and_declares_all_that_the_library_exports() {
    let site = Site::local();
    let Some(prefix) = site.libraries() else { return };
    let script = r#"set -e -o pipefail
        cc -std=c99 -Wall -Wextra -Wpedantic -Werror -fsyntax-only $PREFIX/include/rankrun.h
        c++ -xc++ -std=c++11 -Wall -Wextra -Wpedantic -Werror -fsyntax-only $PREFIX/include/rankrun.h
        nm -D --defined-only --just-symbols $PREFIX/lib/librankrun.so | sort >exported
        cc -E $PREFIX/include/rankrun.h | grep -oP 'rankrun_\w+(?=\()' | sort | diff - exported
        grep -x rankrun_allreduce exported"#;
    site.shell(script).env("PREFIX", prefix).run().assert_ok();
}

#[test]
fn facts_values_messages_and_losses_work_from_c() {
    let site = Site::local();
    let Some(()) = build(&site, "job") else { return };
    site.rankrun("-n 3 --keep-going ./job").run().assert_status(3).assert_lines(["job ok"; 2]);
}

#[test]
fn ranks_in_c_save_to_one_directory_and_more_of_them_find_it_all() {
    let site = Site::local();
    let Some(()) = build(&site, "shared") else { return };
    let mut job = site.rankrun("-n 2 --checkpoint-dir snaps --checkpoint-mode app ./shared").start();
    job.await_lines("up", 2);
    site.rankrun("checkpoint snaps --term").run().assert_ok();
    job.finish().assert_status(75);
    site.rankrun("restart snaps -n 3").run().assert_status(0).assert_lines(["found both"; 3]);
}
