//! Finds the stored samples, and takes every record out of them.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rmpv::Value;
use snapshot::{Catalog, PartReader, Snapshot};
use tempfile::TempDir;

use crate::parse;

/// What follows the body of a sealed record. Its first eight bytes are the body's length.
const TRAILER: usize = 52;

/// A snapshot of a real job.
pub struct Sample {
    /// The name of its directory.
    pub name: String,
    /// A copy, since only a snapshot of the user's own is opened.
    pub snapshot: Snapshot,
    _copy: TempDir,
}

impl Sample {
    /// Those of every format.
    pub fn all() -> Vec<Self> {
        let entries = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/snapshots")).unwrap();
        let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().display().to_string()));
        names.sort();
        names.iter().filter(|name| name.starts_with("sample-v")).map(|name| Self::open(name)).collect()
    }

    /// The one in this directory of `snapshots`.
    pub fn open(name: &str) -> Self {
        let copy = tempfile::tempdir().unwrap();
        let path = copy.path().join("snapshot-000001");
        fs::create_dir(&path).unwrap();
        let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("snapshots").join(name);
        for file in fs::read_dir(stored).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), path.join(file.file_name())).unwrap();
        }
        let snapshot = Catalog::open(copy.path()).unwrap().snapshot(1).unwrap();
        Self { name: name.into(), snapshot, _copy: copy }
    }

    /// Each host's part, and the encoded index of that part.
    pub fn parts(&self) -> impl Iterator<Item = (PartReader, Vec<u8>)> {
        let path = |host| self.snapshot.path.join(format!("part-{host}"));
        self.snapshot
            .manifest
            .parts
            .iter()
            .map(move |summary| (self.snapshot.part(summary).unwrap(), body(&path(summary.host))))
    }

    /// All the MessagePack in it, by name. The names come from the files, so that no record is overlooked.
    pub fn records(&self) -> Vec<(String, Vec<u8>)> {
        let mut records = vec![
            ("manifest".into(), body(&self.snapshot.path.join("manifest"))),
            ("launcher".into(), self.snapshot.manifest.launcher.clone()),
        ];
        for (part, index) in self.parts() {
            for (name, _) in parse(&index)["records"].as_map().unwrap() {
                let name = name.as_str().unwrap();
                records.push((name.into(), part.bytes(name).unwrap().into()));
            }
            records.extend(messages(&part).into_iter().map(|bytes| ("messages".into(), bytes)));
            records.push(("index".into(), index));
        }
        records
    }
}

fn body(sealed: &Path) -> Vec<u8> {
    let bytes = fs::read(sealed).unwrap();
    let (front, trailer) = bytes.split_at(bytes.len() - TRAILER);
    front[front.len() - u64::from_le_bytes(*trailer.first_chunk().unwrap()) as usize..].into()
}

/// The library's file of each rank, in the part of a program that saves itself.
fn messages(part: &PartReader) -> Vec<Vec<u8>> {
    let Ok(Value::Array(entries)) = part.bytes("saved-files").map(parse) else { return Vec::new() };
    let is_wanted = |entry: &Value| {
        let path = entry["path"]["Unix"].as_array().unwrap().iter().map(|byte| byte.as_u64().unwrap() as u8);
        path.eq(format!("{}/messages", entry["rank"]).bytes())
    };
    let read = |(number, entry): (usize, &Value)| {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(entry["content"]["File"]["length"].as_u64().unwrap()).unwrap();
        let sink = |offset, bytes: &[u8]| file.as_file().write_all_at(bytes, offset);
        part.read_blob(&format!("saved-file/{number}"), sink, &mut |_| {}).unwrap();
        fs::read(file).unwrap()
    };
    entries.iter().enumerate().filter(|(_, entry)| is_wanted(entry)).map(read).collect()
}
