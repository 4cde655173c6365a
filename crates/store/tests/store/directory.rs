//! Stores in a directory.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use rankrun_store::{Directory, Store, open};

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
