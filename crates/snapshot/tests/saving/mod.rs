//! Saves one blob as a snapshot, and loads it.

use std::ops::Range;
use std::sync::Mutex;

use rankrun_snapshot::storage::Directory;
use rankrun_snapshot::*;
use sys::arena::Arena;

pub struct Saving<'a> {
    pub data: &'a [u8],
    pub extents: Vec<Range<u64>>,
    pub zeros: Zeros,
    pub compression: Compression,
    /// How many bytes may be copied, and written later.
    pub arena: usize,
    pub earlier: Option<&'a Snapshot>,
}

impl<'a> Saving<'a> {
    pub fn of(data: &'a [u8]) -> Self {
        let extents = Vec::from_iter(Some(0..data.len() as u64));
        Self { data, extents, zeros: Zeros::Omit, compression: Compression::None, arena: 0, earlier: None }
    }

    pub fn fill(self, lock: &Lock, pending: &Pending) -> PartWriter {
        let mut part =
            PartWriter::create(lock.storage().clone(), pending.seq(), 0, self.compression).unwrap();
        part.put("greeting", &"hello").unwrap();
        if let Some(Ok(earlier)) = self.earlier.map(|earlier| earlier.part(&earlier.manifest.parts[0])) {
            part.share_with(earlier);
        }
        *part.arena() = Arena::new(self.arena, 1, |_, _| true).unwrap_or_default();
        let source = Box::new(|offset: u64, buffer: &mut [u8]| {
            buffer.copy_from_slice(&self.data[offset as usize..][..buffer.len()]);
            Ok(())
        });
        let blob = Blob { name: "data".into(), extents: self.extents, zeros: self.zeros, source };
        part.put_blobs(&[blob], &mut |_, _| {}).unwrap();
        part
    }

    pub fn commit(self, lock: &Lock) -> Snapshot {
        let pending = lock.begin().unwrap();
        let summary = self.fill(lock, &pending).finish(&mut |_, _| {}).unwrap();
        pending.commit(4, vec![summary], b"launcher".to_vec()).unwrap()
    }
}

pub fn load_over(snapshot: &Snapshot, background: Vec<u8>) -> Vec<u8> {
    let part = snapshot.part(&snapshot.manifest.parts[0]).unwrap();
    assert_eq!(part.get::<String>("greeting").unwrap(), "hello");
    let loaded = Mutex::new(background);
    let sink = |offset: u64, bytes: &[u8]| {
        loaded.lock().unwrap()[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    };
    let mut delivered = 0;
    part.read_blob("data", sink, &mut |bytes| delivered += bytes).unwrap();
    assert_eq!(delivered, part.blob_bytes(|_| true));
    loaded.into_inner().unwrap()
}

pub fn fresh() -> (tempfile::TempDir, Lock) {
    let root = tempfile::tempdir().unwrap();
    let lock = Lock::take(&Catalog::new(Directory::create(&root.path().join("snaps")).unwrap())).unwrap();
    (root, lock)
}
