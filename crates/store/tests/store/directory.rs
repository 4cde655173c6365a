//! Stores in a directory.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::sync::Barrier;
use std::time::{Duration, SystemTime};

use rankrun_store::{Directory, PersistentStore, Store, open};

use crate::{assert_says, contract};

#[test]
fn a_directory_keeps_the_contract_in_private_files_of_its_own() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("new/what? 100%");
    let url = format!("file://{}", path.display());
    contract::check(&open(&url).unwrap(), &open(&url).unwrap());
    assert_eq!(fs::read_dir(scratch.path().join("new")).unwrap().count(), 1);
    for entry in fs::read_dir(&path).unwrap().map(Result::unwrap) {
        assert_eq!((entry.file_name().len(), entry.metadata().unwrap().mode()), (40, 0o100600));
    }
    contract::check_lasting(&Directory::open(&path).unwrap(), &Directory::open(&path).unwrap());
}

#[test]
fn a_link_in_the_place_of_a_value_is_not_followed() {
    let scratch = tempfile::tempdir().unwrap();
    let store = Directory::open(scratch.path()).unwrap();
    store.set("k", b"v").unwrap();
    let file = fs::read_dir(scratch.path()).unwrap().next().unwrap().unwrap().path();
    let other = scratch.path().join("other");
    fs::rename(&file, &other).unwrap();
    symlink(&other, &file).unwrap();
    assert_says(store.get("k"), &["cannot read"]);
    store.set("k", b"new").unwrap();
    assert_eq!(fs::read(other).unwrap(), b"v");
}

#[test]
fn a_directory_that_cannot_be_made_or_is_gone_is_named() {
    assert_says(open("file:///dev/null/store"), &["/dev/null/store", "help:"]);
    let store = Directory::open(tempfile::tempdir().unwrap().path()).unwrap();
    assert_says(store.wait("k", crate::LONG), &["cannot read", "No such file"]);
}

fn only_file(directory: &Path) -> File {
    let [entry] = &Vec::from_iter(fs::read_dir(directory).unwrap())[..] else { panic!("not one file") };
    File::open(entry.as_ref().unwrap().path()).unwrap()
}

#[test]
fn a_claim_whose_flock_nobody_sees_stands_until_it_is_old_and_then_passes_to_one_rival() {
    let scratch = tempfile::tempdir().unwrap();
    let store = Directory::open(scratch.path()).unwrap();
    drop(store.claim("lead").unwrap());
    for _ in 0..20 {
        // As a holder on another host leaves the file.
        only_file(scratch.path()).set_modified(SystemTime::now()).unwrap();
        assert!(store.claim("lead").unwrap().is_none());

        // That host has crashed, and NFS keeps its lock.
        let file = only_file(scratch.path());
        file.set_modified(SystemTime::now() - Duration::from_secs(11)).unwrap();
        file.lock().unwrap();
        let start = Barrier::new(8);
        let claims = std::thread::scope(|threads| {
            let rival = || {
                start.wait();
                store.claim("lead").unwrap()
            };
            [(); 8].map(|()| threads.spawn(rival)).map(|rival| rival.join().unwrap())
        });
        assert_eq!(claims.iter().flatten().count(), 1);
    }
}

#[test]
fn a_holder_renews_its_claim() {
    let scratch = tempfile::tempdir().unwrap();
    let store = Directory::open(scratch.path()).unwrap();
    let (_claim, file) = (store.claim("lead").unwrap(), only_file(scratch.path()));
    file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let start = std::time::Instant::now();
    while file.metadata().unwrap().modified().unwrap() == SystemTime::UNIX_EPOCH {
        assert!(start.elapsed() < crate::LONG);
        std::thread::sleep(Duration::from_millis(20));
    }
    assert!(store.claim("lead").unwrap().is_none());
}
