//! What the snapshot code expects of every kind of storage.

use rankrun_snapshot::storage::{Directory, LockState, Memory};
use rankrun_snapshot::{Error, Storage};

fn for_each_kind(check: fn(&dyn Storage)) {
    let root = tempfile::tempdir().unwrap();
    check(&Directory::create(&root.path().join("snaps")).unwrap());
    check(&Memory::default());
    let site = testkit::Site::local();
    let Some(server) = site.s3_server() else { return };
    let variables =
        Vec::from_iter(server.variables().into_iter().map(|(name, value)| (name.into(), value.into())));
    check(&s3::Bucket::open("s3://bucket/a b+c%/é".as_ref(), &variables).unwrap());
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
        assert!(storage.create("a/part").and_then(|again| again.finish()).is_err());

        let (upload, large) = (storage.create("a/large").unwrap(), b"seven b".repeat(1 << 20));
        assert_eq!([(); 3].map(|()| upload.append(&large).unwrap() >> 20), [0, 7, 14]);
        upload.finish().unwrap();
        assert!(read(storage, "a/large").unwrap() == large.repeat(3));
        assert_eq!(read(storage, "a/token").unwrap(), b"");
    });
}

#[test]
fn more_objects_than_a_page_has_are_listed_and_deleted() {
    for_each_kind(|storage| {
        let put =
            |first| (first..1003).step_by(4).for_each(|it| storage.put(&format!("a/{it}"), &[]).unwrap());
        std::thread::scope(|scope| (0..4).for_each(|first| _ = scope.spawn(move || put(first))));
        assert_eq!(storage.list("a").unwrap().len(), 1003);
        storage.delete("a").unwrap();
        assert!(!storage.has("a") && storage.list("a").unwrap().is_empty());
    });
}

#[test]
fn deleting_a_prefix_removes_its_objects_and_no_others() {
    for_each_kind(|storage| {
        ["a/x", "a/y", "ab/x"].into_iter().for_each(|key| storage.put(key, key.as_bytes()).unwrap());
        assert!(storage.has("a"));
        (0..2).for_each(|_| storage.delete("a").unwrap());
        assert_eq!((storage.has("a"), storage.list("").unwrap()), (false, vec!["ab".into()]));
        assert_eq!((read(storage, "a/y"), read(storage, "ab/x")), (None, Some(b"ab/x".into())));
    });
}

#[test]
fn the_lock_has_one_holder_at_a_time() {
    for_each_kind(|storage| {
        let lease = storage.lock().unwrap();
        assert!(matches!(storage.lock(), Err(Error::Busy { .. })));
        let number = lease.number();
        assert!(storage.lock_state() != LockState::Free && storage.renew_lease(number));
        drop(lease);
        assert!(storage.lock_state() == LockState::Free);
        testkit::eventually("its holder learns that it has ended", || !storage.renew_lease(number));
        assert_ne!(storage.lock().unwrap().number(), number);
    });
}
