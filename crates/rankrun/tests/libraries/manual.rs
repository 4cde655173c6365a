//! The examples in `docs/libraries.md`.

use testkit::Site;

use crate::{STRICT_C, with_python};

fn examples(language: &str) -> Vec<&'static str> {
    let blocks = include_str!("../../../../docs/libraries.md").split("```");
    let found = Vec::from_iter(blocks.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')));
    assert!(!found.is_empty());
    found
}

#[test]
fn the_c_examples_build_and_run() {
    let site = Site::local();
    let Some(flags) = site.c_library_flags(&[]) else { return };
    for example in examples("c") {
        site.write("example.c", example);
        site.shell(&format!("cc example.c {STRICT_C} {flags} && ./a.out && rankrun -n 2 ./a.out"))
            .run()
            .assert_ok();
    }
}

#[test]
fn the_python_examples_run() {
    let site = Site::local();
    site.write("example.py", examples("python").concat());
    let Some(launch) = with_python(&site, "rankrun -n 2 python example.py") else { return };
    launch.run().assert_ok();
}
