//! Holds the types that a snapshot stores against the snapshots that releases have written.
//!
//! Those types are private, so the module that owns a record calls [`assert_compatible`] from a test of its own.
//! `README.md` in this crate lists the samples, and says how to add those of a new format.

mod loss;
mod schema;
mod shape;
mod stored;

use std::ops::RangeInclusive;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use stored::Sample;

/// Checks that `T` reads the record of this name in every sample and loses nothing of it, and that `T` still has
/// every field and variant that a release could write there. `T` may have gained others since an earlier
/// format, but must match the schema of the present one exactly.
///
/// Besides a part's records, the names are `manifest`, `launcher`, `index` and `messages`.
pub fn assert_compatible<T: DeserializeOwned + Serialize>(name: &str) {
    assert_compatible_in::<T>(1..=snapshot::FORMAT_VERSION, name);
}

/// Like [`assert_compatible`], for a record whose type is another in other format `versions`.
pub fn assert_compatible_in<T: DeserializeOwned + Serialize>(versions: RangeInclusive<u32>, name: &str) {
    let mut values = Vec::new();
    for sample in Sample::all().iter().filter(|sample| versions.contains(&sample.snapshot.manifest.version)) {
        for (_, bytes) in sample.records().iter().filter(|(found, _)| found == name) {
            if let Err(loss) = loss::check::<T>(bytes) {
                panic!("`{name}` of {}: {loss}", sample.name);
            }
            values.push((sample.snapshot.manifest.version, parse(bytes)));
        }
    }
    assert!(!values.is_empty(), "no sample has a record `{name}`");
    schema::assert_kept(name, &shape::Shape::of::<T>(), &values);
}

/// Checks that `T` stores what the present format says, in the same order. It is for records that no sample has.
pub fn assert_schema<T: DeserializeOwned>(name: &str) {
    schema::assert_kept(name, &shape::Shape::of::<T>(), &[]);
}

fn parse(mut bytes: &[u8]) -> rmpv::Value {
    let value = rmpv::decode::read_value(&mut bytes).unwrap();
    assert!(bytes.is_empty(), "{} bytes follow the value", bytes.len());
    value
}
