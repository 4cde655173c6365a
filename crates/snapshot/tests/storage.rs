//! What the snapshot code expects of every kind of storage.

use rankrun_snapshot::storage::{Directory, LockState, Memory};
use rankrun_snapshot::{Error, Storage};

fn for_each_kind(check: fn(&dyn Storage)) {
    let root = tempfile::tempdir().unwrap();
    check(&Directory::create(&root.path().join("snaps")).unwrap());
    check(&Memory::default());
}

fn read(storage: &dyn Storage, key: &str) -> Option<Vec<u8>> {
    let object = storage.open(key).unwrap()?;
    let mut bytes = vec![0; object.length() as usize];
    object.read_at(0, &mut bytes).unwrap();
    assert!(object.read_at(1, &mut bytes.clone()).is_err() || bytes.is_empty());
    Some(bytes)
}

#[test]
fn an_upload_has_its_chunks_where_it_said_and_no_more() {
    for_each_kind(|storage| {
        storage.put("a/token", &[]).unwrap();
        let upload = storage.create("a/part").unwrap();
        upload.reserve(1 << 20);
        assert_eq!([&b"one"[..], b"two"].map(|chunk| upload.append(chunk).unwrap()), [0, 3]);
        assert_eq!(upload.finish().unwrap(), 6);
        assert_eq!(read(storage, "a/part").unwrap(), b"onetwo");
        assert!(storage.create("a/part").is_err());
    });
}

#[test]
fn deleting_a_prefix_removes_its_objects_and_no_others() {
    for_each_kind(|storage| {
        ["a/x", "a/y", "ab/x"].into_iter().for_each(|key| storage.put(key, key.as_bytes()).unwrap());
        let opened = storage.open("a/x").unwrap().unwrap();
        assert!(storage.has("a"));
        (0..2).for_each(|_| storage.delete("a").unwrap());
        assert_eq!((storage.has("a"), storage.list("").unwrap()), (false, vec!["ab".into()]));
        assert_eq!((read(storage, "a/y"), read(storage, "ab/x")), (None, Some(b"ab/x".into())));
        opened.read_at(0, &mut [0; 3]).unwrap();
    });
}

#[test]
fn the_lock_has_one_holder_at_a_time() {
    for_each_kind(|storage| {
        let lease = storage.lock().unwrap();
        assert!(matches!(storage.lock(), Err(Error::Busy { .. })));
        let number = lease.number();
        assert!(storage.lock_state() == LockState::Held && storage.renew_lease(number));
        drop(lease);
        assert!(storage.lock_state() == LockState::Free && !storage.renew_lease(number));
        assert_ne!(storage.lock().unwrap().number(), number);
    });
}
