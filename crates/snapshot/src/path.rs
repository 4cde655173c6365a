//! For `#[serde(with = "As::<Raw>")]`: a path as its bytes, since serde's own form refuses one that is not UTF-8.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use serde::{Deserializer, Serializer};
pub use serde_with::{As, Same};
use serde_with::{DeserializeAs, SerializeAs};

/// The stored form of a path.
pub struct Raw;

impl SerializeAs<PathBuf> for Raw {
    fn serialize_as<S: Serializer>(path: &PathBuf, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(path.as_os_str().as_bytes())
    }
}

impl<'a> DeserializeAs<'a, PathBuf> for Raw {
    fn deserialize_as<D: Deserializer<'a>>(deserializer: D) -> Result<PathBuf, D::Error> {
        serde_bytes::deserialize(deserializer).map(|bytes| OsString::from_vec(bytes).into())
    }
}
