//! The fields and variants that each format version can store, pinned in `schema-vN/RECORD`.
//!
//! A line is `PATH KIND`, and then `unsampled` if no sample of that version has a value there.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use rmpv::Value;
use snapshot::FORMAT_VERSION;

use crate::shape::Shape;

/// With this variable set, a record that has no file for the present version gets one.
const PIN: &str = "RANKRUN_PIN_SCHEMA";
const UNSAMPLED: &str = " unsampled";

pub fn path(version: u32, record: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("schema-v{version}/{record}"))
}

/// `values` are the samples' records, each with its version.
pub fn assert_kept(record: &str, shape: &Shape, values: &[(u32, Value)]) {
    for version in BTreeSet::from_iter(
        values.iter().map(|(version, _)| *version).chain(values.is_empty().then_some(FORMAT_VERSION)),
    ) {
        let mut held = BTreeSet::new();
        values.iter().filter(|it| it.0 == version).for_each(|(_, value)| shape.note_held(value, &mut held));
        let line =
            |(path, kind)| format!("{path} {kind}{}", if held.contains(path) { "" } else { UNSAMPLED });
        let (today, file) = (Vec::from_iter(shape.leaves().into_iter().map(line)), path(version, record));
        if version == FORMAT_VERSION && std::env::var_os(PIN).is_some() && !file.exists() {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(&file, today.join("\n") + "\n").unwrap();
        }
        let pinned = fs::read_to_string(&file)
            .unwrap_or_else(|error| panic!("{}: {error}\nhelp: run this test with {PIN}=1", file.display()));
        let lost = Vec::from_iter(pinned.lines().filter(|old| !today.iter().any(|new| reads(new, old))));
        assert!(
            lost.is_empty(),
            "`{record}` or its samples no longer match these lines of {}:\n{}\n\
             help: keep a stored name with #[serde(rename = \"...\")]",
            file.display(),
            lost.join("\n")
        );
        let gained =
            Vec::from_iter(today.iter().filter(|new| !pinned.lines().any(|old| old == *new)).map(|it| &**it));
        assert!(
            version < FORMAT_VERSION || today.iter().eq(pinned.lines()),
            "`{record}` has another order than in {}, or stores these too:\n{}\n\
             help: if the format is meant to change, see README.md in this crate",
            file.display(),
            gained.join("\n")
        );
    }
}

/// Whether the lines are the same, but for values that have become optional.
fn reads(new: &str, old: &str) -> bool {
    let mut old = old.chars().peekable();
    new.chars().all(|letter| old.next_if_eq(&letter).is_some() || letter == '?') && old.next().is_none()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Sample;

    #[test]
    fn a_value_may_become_optional_but_not_required_and_keeps_its_name_and_kind() {
        assert!(reads(".a?.b u8", ".a.b u8") && reads(".a? u8", ".a? u8"));
        assert!(![".a u8", ".b? u8", ".a? i8", ".a?"].iter().any(|new| reads(new, ".a? u8")));
    }

    /// Only the test of a record's type writes that record's file.
    #[test]
    fn every_record_of_every_sample_has_a_pinned_schema() {
        for sample in Sample::all() {
            for (record, _) in sample.records() {
                assert!(
                    path(sample.snapshot.manifest.version, &record).exists(),
                    "{record} of {}",
                    sample.name
                );
            }
        }
    }

    #[test]
    fn the_samples_of_format_1_hold_open_fences_of_every_protocol() {
        let pinned = fs::read_to_string(path(1, "daemon")).unwrap();
        let is_wanted = |line: &&str| line.contains(".open[].") || line.starts_with(".wire_up.outstanding.");
        let fences = Vec::from_iter(pinned.lines().filter(is_wanted));
        assert!(!fences.is_empty() && !fences.iter().any(|line| line.ends_with(UNSAMPLED)), "{fences:#?}");
    }

    #[test]
    fn the_samples_of_format_1_hold_every_kind_of_process_mapping_descriptor_file_and_chunk() {
        // A socket that is not connected has no peer.
        let is_possible = |line: &&str| !line.starts_with(".descriptions.tcp.unconnected[].alias.peer?");
        for record in ["manifest", "index", "processes", "addresses", "keeper", "saved-files", "messages"] {
            let pinned = fs::read_to_string(path(1, record)).unwrap();
            let lacking =
                Vec::from_iter(pinned.lines().filter(|line| line.ends_with(UNSAMPLED)).filter(is_possible));
            assert!(lacking.is_empty(), "{record}: {lacking:#?}");
        }
    }
}
