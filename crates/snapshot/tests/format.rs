//! The format keeps what it is given, notices damage, and never loses the last good snapshot.

mod saving;

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankrun_snapshot::storage::Directory;
use rankrun_snapshot::*;
use saving::{Saving, fresh, load_over};

fn save_whole(lock: &Lock, data: &[u8], compression: Compression) -> Snapshot {
    Saving { compression, ..Saving::of(data) }.commit(lock)
}

fn sample_data() -> Vec<u8> {
    [b"rankrun ".repeat(512), vec![0; 8192], b"the end".to_vec()].concat()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn any_extents_come_back_as_they_were(
        runs in prop::collection::vec((0..20_000usize, 0..3u8, any::<bool>()), 0..12),
        compress: bool,
        omit: bool,
        arena in 0..200_000usize,
    ) {
        let background = if omit { 0 } else { 0xff };
        let (mut data, mut expected, mut extents) = (Vec::new(), Vec::new(), Vec::new());
        for (length, byte, saved) in runs {
            extents.extend(saved.then_some(data.len() as u64..(data.len() + length) as u64));
            data.resize(data.len() + length, byte);
            expected.resize(data.len(), if saved { byte } else { background });
        }
        let zeros = if omit { Zeros::Omit } else { Zeros::Keep };
        let compression = if compress { Compression::Lz4 } else { Compression::None };
        let (_root, lock) = fresh();
        let snapshot = Saving { extents, zeros, compression, arena, ..Saving::of(&data) }.commit(&lock);
        prop_assert!(load_over(&snapshot, vec![background; data.len()]) == expected);
    }
}

#[test]
fn blob_of_many_chunks_comes_back_without_storing_its_zeros() {
    let (_root, lock) = fresh();
    let data = [b"0123456".repeat(1 << 20), vec![0; 9 << 20], b"abc".repeat(1 << 20)].concat();
    let snapshot = save_whole(&lock, &data, Compression::None);
    assert!(snapshot.manifest.bytes < 11 << 20);
    assert!(load_over(&snapshot, vec![0; data.len()]) == data);
}

#[test]
fn flipped_bit_or_cut_anywhere_falls_back_to_the_snapshot_before() {
    let (_root, lock) = fresh();
    save_whole(&lock, b"older", Compression::None);
    let newer = save_whole(&lock, &sample_data(), Compression::Lz4);
    for path in ["part-0", "manifest"].map(|name| newer.path.join(name)) {
        let intact = fs::read(&path).unwrap();
        for at in (0..intact.len()).filter(|at| at % 97 == 0 || intact.len() - at < 64) {
            let mut flipped = intact.clone();
            flipped[at] ^= 1 << (at % 8);
            for damaged in [&flipped[..], &intact[..at]] {
                fs::write(&path, damaged).unwrap();
                let newest = lock.newest_good(None, Verify::Data).unwrap();
                assert_eq!(newest.good.unwrap().seq, 1, "{path:?} at {at}");
                assert!(matches!(newest.skipped[..], [(2, Error::Damaged { .. })]));
            }
        }
        fs::write(&path, intact).unwrap();
    }
    assert_eq!(lock.newest_good(None, Verify::Data).unwrap().good.unwrap().seq, 2);
    assert_eq!(lock.newest_good(Some(2), Verify::Data).unwrap().good.unwrap().seq, 1);
}

#[test]
fn part_of_another_snapshot_is_damage() {
    let (_root, lock) = fresh();
    let [first, second] = [b"one", b"two"].map(|data| save_whole(&lock, data, Compression::None));
    fs::copy(first.path.join("part-0"), second.path.join("part-0")).unwrap();
    assert!(second.verify(Verify::Metadata).unwrap_err().is_damage());
}

#[test]
fn pruning_counts_only_good_snapshots_and_spares_everything_else() {
    let (_root, lock) = fresh();
    fs::create_dir(cut_off::within(lock.path())).unwrap();
    fs::create_dir(lock.path().join("snapshot-1")).unwrap();
    save_whole(&lock, b"1", Compression::None);
    save_whole(&lock, b"2", Compression::None);
    std::mem::forget(lock.begin().unwrap());
    fs::remove_file(save_whole(&lock, b"4", Compression::None).path.join("part-0")).unwrap();
    save_whole(&lock, b"5", Compression::None);
    let _in_progress = lock.begin().unwrap();

    assert_eq!(lock.prune(2, &[]).unwrap(), [3, 1]);
    let left: Vec<_> = lock.list().unwrap().iter().map(|entry| (entry.seq, entry.manifest.is_ok())).collect();
    assert_eq!(left, [(2, true), (4, true), (5, true), (6, false)]);
    assert!(cut_off::within(lock.path()).exists() && lock.path().join("snapshot-1").exists());
}

#[test]
fn abandoned_snapshot_leaves_nothing() {
    let (_root, lock) = fresh();
    let pending = lock.begin().unwrap();
    Saving::of(b"data").fill(&lock, &pending).finish(&mut |_, _| {}).unwrap();
    drop(pending);
    assert!(lock.list().unwrap().is_empty());
}

#[test]
fn second_job_is_refused_until_the_first_lets_go() {
    let (_root, lock) = fresh();
    let catalog = Catalog::open(lock.path()).unwrap();
    assert!(matches!(Lock::take(&catalog), Err(Error::Busy { .. })));
    lock.set_finished(true).unwrap();
    drop(lock);
    let lock = Lock::take(&catalog).unwrap();
    assert!(lock.is_finished());
    lock.set_finished(false).unwrap();
    assert!(!lock.is_finished());
}

#[test]
fn snapshots_are_private_and_shared_or_foreign_directories_are_refused() {
    let (_root, lock) = fresh();
    let snapshot = save_whole(&lock, b"secret", Compression::None);
    for path in [lock.path(), &snapshot.path, &snapshot.path.join("part-0"), &snapshot.path.join("manifest")]
    {
        assert_eq!(fs::metadata(path).unwrap().mode() & 0o077, 0, "{path:?}");
    }
    fs::set_permissions(lock.path(), fs::Permissions::from_mode(0o777)).unwrap();
    assert!(matches!(Directory::open(lock.path()), Err(Error::Exposed { .. })));

    // Only root can give a directory away, and for everyone else the root directory is foreign.
    let given_away = std::os::unix::fs::chown(lock.path(), Some(1), None).is_ok();
    let foreign = if given_away { lock.path() } else { Path::new("/") };
    assert!(matches!(Directory::open(foreign), Err(Error::Foreign { .. })));
}

#[test]
fn stored_sample_of_version_1_still_opens() {
    let (_root, lock) = fresh();
    // Copied, since the checkout may belong to another user than the one who runs the tests.
    let copy = lock.path().join("snapshot-000001");
    fs::create_dir(&copy).unwrap();
    fs::write(copy.join("manifest"), include_bytes!("sample-v1/manifest")).unwrap();
    fs::write(copy.join("part-0"), include_bytes!("sample-v1/part-0")).unwrap();

    let snapshot = lock.snapshot(1).unwrap();
    assert_eq!((snapshot.manifest.version, snapshot.manifest.ranks), (1, 4));
    assert_eq!(snapshot.manifest.launcher, b"launcher");
    assert_eq!(load_over(&snapshot, vec![0; sample_data().len()]), sample_data());
}

#[test]
fn going_back_supersedes_the_later_snapshots_and_none_stays_final() {
    let (_root, lock) = fresh();
    save_whole(&lock, b"1", Compression::None).mark_final().unwrap();
    assert!(lock.snapshot(1).unwrap().is_final());
    lock.go_on_from(1).unwrap();
    save_whole(&lock, b"2", Compression::None).mark_final().unwrap();
    assert!(!lock.snapshot(1).unwrap().is_final());
    lock.go_on_from(1).unwrap();
    assert_eq!(lock.newest_good(None, Verify::Metadata).unwrap().good.unwrap().seq, 1);

    save_whole(&lock, b"3", Compression::None);
    assert_eq!(lock.prune(2, &[]).unwrap(), [0; 0]);
    assert!(!lock.snapshot(2).unwrap().is_final(), "the job's files have changed since it stopped there");
}
