//! The stored snapshot of a real job, whose records every release must read. Never write it again.
//!
//! It is of one rank, `bash rank`, that had put keys through PMI-1 and the library, and was waiting with a file and
//! a pipe open.

use snapshot::{Catalog, PartReader, Snapshot};

pub fn open() -> (Snapshot, PartReader) {
    // A copy, since only a snapshot of the user's own is opened.
    let directory = tempfile::tempdir().unwrap();
    let copy = directory.path().join("snapshot-000001");
    std::fs::create_dir(&copy).unwrap();
    for name in ["manifest", "part-0"] {
        let stored = std::fs::read(format!("{}/tests/sample-v1/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        std::fs::write(copy.join(name), stored).unwrap();
    }
    let snapshot = Catalog::open(directory.path()).unwrap().snapshot(1).unwrap();
    let part = snapshot.part(&snapshot.manifest.parts[0]).unwrap();
    (snapshot, part)
}
