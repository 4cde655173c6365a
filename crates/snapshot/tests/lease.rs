//! A directory's lock, as a host sees it whose `flock` tells nothing true about the holder's.

use std::fs::{self, File};
use std::time::{Duration, Instant, SystemTime};

use rankrun_snapshot::storage::Directory;
use rankrun_snapshot::{Catalog, Error, LEASE_TIME, Lock, LockWatch};
use tempfile::TempDir;

struct Scene {
    root: TempDir,
    catalog: Catalog,
    holder: Lock,
}

/// The holder is on another host, and its `flock` is seen here or not.
fn held_elsewhere(shares_flock: bool) -> Scene {
    let root = tempfile::tempdir().unwrap();
    let catalog = Catalog::new(Directory::open(root.path()).unwrap());
    let holder = Lock::take(&catalog).unwrap();
    fs::write(root.path().join("rankrun.lease/1"), "another boot").unwrap();
    if !shares_flock {
        fs::remove_file(root.path().join("lock")).unwrap();
    }
    Scene { root, catalog, holder }
}

fn seconds() -> impl Iterator<Item = Instant> {
    let start = Instant::now();
    (0..).map(move |second| start + Duration::from_secs(second))
}

#[test]
fn a_holder_that_renews_its_lease_keeps_others_out_with_or_without_flock() {
    for shares_flock in [true, false] {
        let Scene { root, catalog, holder } = held_elsewhere(shares_flock);
        let (mut watch, lease) = (LockWatch::new(&**catalog.storage()), root.path().join("rankrun.lease/1"));
        // Its clock may be anywhere.
        File::open(lease).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let mut times = seconds();
        assert_eq!(watch.is_held(times.next().unwrap()), None);
        holder.renew().unwrap();
        assert_eq!(watch.is_held(times.next().unwrap()), Some(true));
        watch.end_expired_lease().unwrap();
        assert!(matches!(Lock::take(&catalog), Err(Error::Busy { .. })));

        drop(holder);
        assert_eq!(watch.is_held(times.next().unwrap()), Some(false));
        Lock::take(&catalog).unwrap();
    }
}

#[test]
fn a_silent_holder_loses_the_lock_though_its_flock_stays_and_finds_that_out_even_much_later() {
    for shares_flock in [true, false] {
        let Scene { root: _root, catalog, holder } = held_elsewhere(shares_flock);
        let mut watch = LockWatch::new(&**catalog.storage());
        let waited = seconds().position(|now| watch.is_held(now) == Some(false));
        assert_eq!(waited, Some(LEASE_TIME.as_secs() as usize));
        watch.end_expired_lease().unwrap();
        let successor = Lock::take(&catalog).unwrap();
        assert!(matches!(Lock::take(&catalog), Err(Error::Busy { .. })));
        assert!(matches!(holder.renew(), Err(Error::LockLost { .. })));
        drop(successor);
        assert!(matches!(holder.renew(), Err(Error::LockLost { .. })));
    }
}

#[test]
fn the_time_for_which_the_storage_hangs_does_not_count_against_the_holder() {
    let scene = held_elsewhere(true);
    let (mut watch, start) = (LockWatch::new(&**scene.catalog.storage()), Instant::now());
    assert_eq!([start, start + LEASE_TIME * 10].map(|now| watch.is_held(now)), [None, None]);
}

#[test]
fn a_holder_that_was_killed_on_this_host_is_not_waited_for() {
    let root = tempfile::tempdir().unwrap();
    let catalog = Catalog::new(Directory::open(root.path()).unwrap());
    drop(Lock::take(&catalog).unwrap());
    let leases = root.path().join("rankrun.lease");
    fs::rename(leases.join("1.ended"), leases.join("1")).unwrap();
    let _lock = Lock::take(&catalog).unwrap();
    assert_eq!(Vec::from_iter(fs::read_dir(leases).unwrap().map(|it| it.unwrap().file_name())), ["2"]);
}

#[test]
fn the_end_of_a_job_whose_directory_was_removed_leaves_the_next_jobs_lease_alone() {
    let root = tempfile::tempdir().unwrap();
    let take = || Lock::take(&Catalog::new(Directory::create(&root.path().join("snaps")).unwrap())).unwrap();
    let first = take();
    fs::remove_dir_all(first.path()).unwrap();
    let second = take();
    drop(first);
    second.renew().unwrap();
}

#[test]
fn removing_the_lock_file_does_not_take_the_directory_from_its_holder() {
    let root = tempfile::tempdir().unwrap();
    let catalog = Catalog::new(Directory::open(root.path()).unwrap());
    let holder = Lock::take(&catalog).unwrap();
    fs::remove_file(root.path().join("lock")).unwrap();
    assert!(matches!(Lock::take(&catalog), Err(Error::Busy { .. })));
    holder.renew().unwrap();
}
