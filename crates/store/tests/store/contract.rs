//! What holds for every store.

use std::sync::Arc;
use std::time::Duration;

use rankrun_store::{Error, MAX_KEY, MAX_VALUE, Memory, PersistentStore, Prefixed, Store};

use crate::{LONG, assert_says};

/// `a` and `b` are two users of one empty store.
pub fn check(a: &dyn Store, b: &dyn Store) {
    assert_eq!(b.get("missing").unwrap(), None);
    for timeout in [Duration::ZERO, Duration::from_millis(5)] {
        assert!(
            matches!(b.wait("missing", timeout), Err(Error::Timeout { key, .. }) if key.ends_with("missing"))
        );
    }

    let keys = ["", "k", "K", "k/", "../k", "/etc/passwd", "nul\0", "näme\r\n*", &"long".repeat(200)];
    keys.iter().for_each(|key| a.set(key, key.as_bytes()).unwrap());
    keys.iter().for_each(|key| assert_eq!(b.get(key).unwrap().unwrap(), key.as_bytes()));
    let largest = Vec::from_iter((0..MAX_VALUE).map(|index| (index % 251) as u8));
    for value in [&largest[..], b"", b"\0\xff"] {
        a.set("k", value).unwrap();
        assert!(b.wait("k", Duration::ZERO).unwrap() == value);
    }
    assert_says(a.set("k", &vec![0; MAX_VALUE + 1]), &["over the limit"]);
    assert_says(a.get(&"k".repeat(MAX_KEY + 1)), &["over the limit"]);

    // A thread that waits holds up no other, and a reader sees one value or the other.
    std::thread::scope(|threads| {
        let waiters = [a, b, b].map(|store| threads.spawn(|| store.wait("late", Duration::MAX).unwrap()));
        threads.spawn(|| (0..50).for_each(|round| a.set("torn", &[round; 50_000]).unwrap()));
        for _ in 0..50 {
            let value = b.wait("torn", LONG).unwrap();
            assert!(value == [value[0]; 50_000]);
        }
        b.set("late", b"now").unwrap();
        waiters.into_iter().for_each(|waiter| assert_eq!(waiter.join().unwrap(), b"now"));
    });
}

pub fn check_lasting(a: &dyn PersistentStore, b: &dyn PersistentStore) {
    let claim = a.claim("lead").unwrap().expect("the first claim holds");
    assert!(b.claim("lead").unwrap().is_none() && b.claim("other").unwrap().is_some());
    assert_eq!(b.get("lead").unwrap(), None);
    drop(claim);
    assert!(b.claim("lead").unwrap().is_some());

    a.set("gone", b"soon").unwrap();
    (0..2).for_each(|_| b.remove("gone").unwrap());
    assert_eq!(a.get("gone").unwrap(), None);
}

#[test]
fn memory_keeps_the_contract() {
    let store = rankrun_store::open("memory:").unwrap();
    check(&store, &store);
}

#[test]
fn a_prefix_keeps_the_contract_and_hides_the_other_keys() {
    let whole = Arc::new(Memory::new());
    whole.set("missing", b"outside").unwrap();
    check(&Prefixed::new(whole.clone(), "p"), &Prefixed::new(whole.clone(), "p"));
    assert_eq!(whole.get("p/late").unwrap().unwrap(), b"now");
}
