//! A snapshot stores only what has changed, and is whole whatever becomes of the snapshots before it.

mod saving;

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicI32, Ordering};

use rand::rngs::SmallRng;
use rand::{Rng, RngCore, SeedableRng};
use rankrun_snapshot::storage::{Lease, LockState, Memory, Object, Renewal, Upload};
use rankrun_snapshot::*;
use saving::{Saving, fresh, load_over};

const MIB: usize = 1 << 20;

fn noise(length: usize, seed: u64) -> Vec<u8> {
    let mut pattern = vec![0; 4099];
    SmallRng::seed_from_u64(seed).fill_bytes(&mut pattern);
    let mut data = pattern.repeat(length / pattern.len() + 1);
    data.truncate(length);
    data
}

fn save(lock: &Lock, data: &[u8], earlier: Option<&Snapshot>) -> Snapshot {
    Saving { earlier, ..Saving::of(data) }.commit(lock)
}

fn holds(snapshot: &Snapshot, data: &[u8]) -> bool {
    load_over(snapshot, vec![0; data.len()]) == data
}

/// In a directory, where parts are linked, and in a storage that has no links.
fn for_each_kind(check: fn(&Lock)) {
    let (_root, lock) = fresh();
    check(&lock);
    check(&Lock::take(&Catalog::new(Memory::default())).unwrap());
}

/// The length of all parts that the storage has, each counted once.
fn stored_bytes(lock: &Lock) -> u64 {
    let (storage, mut parts) = (lock.storage(), std::collections::BTreeMap::new());
    for snapshot in storage.list("").unwrap().iter().filter(|name| name.starts_with("snapshot-")) {
        for name in storage.list(snapshot).unwrap().iter().filter(|name| name.starts_with("part-")) {
            let origin = name.split_once(".from-").map_or(&snapshot[9..], |(_, origin)| origin);
            let length = storage.open(&format!("{snapshot}/{name}")).unwrap().unwrap().length();
            parts.insert(origin.parse::<u64>().unwrap(), length);
        }
    }
    parts.into_values().sum()
}

#[test]
fn a_change_to_one_page_in_a_hundred_costs_those_pages() {
    for_each_kind(|lock| {
        let mut data = noise(16 * MIB, 1);
        let (first, before) = (save(lock, &data, None), data.clone());
        data.iter_mut().step_by(100 * 4096).for_each(|byte| *byte ^= 1);
        let second = save(lock, &data, Some(&first));
        assert!(second.manifest.new_bytes() < data.len() as u64 / 50, "{:?}", second.manifest);
        assert!(holds(&second, &data) && holds(&first, &before));
    });
}

#[test]
fn any_history_of_changes_restores_after_pruning_and_takes_bounded_room() {
    for_each_kind(|lock| {
        let (mut random, mut data, mut last) = (SmallRng::seed_from_u64(7), noise(10 * MIB, 2), None);
        let mut shared = 0;
        for round in 0..30 {
            for _ in 0..random.random_range(0..4) {
                let (start, scale) = (random.random_range(0..data.len()), random.random_range(0..22));
                let end = data.len().min(start + random.random_range(1..=1 << scale));
                data[start..end].fill(random.random_range(0..3));
            }
            // The hole stands for memory that is unmapped, and mapped again later.
            let hole = random.random_range(0..data.len()) / 2 * usize::from(round % 5 == 4);
            let hole = hole..hole + hole / 3;
            data[hole.clone()].fill(0);
            let saving = Saving {
                extents: vec![0..hole.start as u64, hole.end as u64..data.len() as u64],
                compression: if round % 7 == 3 { Compression::Lz4 } else { Compression::None },
                arena: random.random_range(0..2 * data.len()),
                earlier: last.as_ref(),
                ..Saving::of(&data)
            };
            let snapshot = saving.commit(lock);
            lock.prune(1, &[]).unwrap();
            assert!(holds(&snapshot, &data), "round {round}");
            assert!(stored_bytes(lock) < 2 * data.len() as u64, "round {round}: {}", stored_bytes(lock));
            assert_eq!(Vec::from_iter(lock.list().unwrap().iter().map(|it| it.seq)), [snapshot.seq]);
            shared += snapshot.manifest.parts[0].shared;
            last = Some(snapshot);
        }
        assert!(shared > 10 * data.len() as u64);
    });
}

/// A storage whose user dies after so many more deletions.
#[derive(Debug)]
struct Dying(Memory, AtomicI32);

impl Storage for Dying {
    fn delete(&self, key: &str) -> Result<(), Error> {
        let is_alive = self.1.fetch_sub(1, Ordering::Relaxed) > 0;
        if is_alive { self.0.delete(key) } else { Err(Error::Discarded) }
    }
    fn name(&self, key: &str) -> PathBuf {
        self.0.name(key)
    }
    fn create(&self, key: &str) -> Result<Box<dyn Upload>, Error> {
        self.0.create(key)
    }
    fn put(&self, key: &str, bytes: &[u8]) -> Result<(), Error> {
        self.0.put(key, bytes)
    }
    fn open(&self, key: &str) -> Result<Option<Box<dyn Object>>, Error> {
        self.0.open(key)
    }
    fn has(&self, key: &str) -> bool {
        self.0.has(key)
    }
    fn list(&self, prefix: &str) -> Result<Vec<String>, Error> {
        self.0.list(prefix)
    }
    fn lock(&self) -> Result<Box<dyn Lease>, Error> {
        self.0.lock()
    }
    fn lock_state(&self) -> LockState {
        self.0.lock_state()
    }
    fn renew_lease(&self, number: u64) -> bool {
        self.0.renew_lease(number)
    }
    fn expire_lease(&self, renewal: Renewal) -> Result<(), Error> {
        self.0.expire_lease(renewal)
    }
}

#[test]
fn pruning_that_dies_at_any_step_damages_nothing_and_the_next_finishes_it() {
    for steps in 0.. {
        let (storage, mut data, mut last) = (Memory::default(), noise(8 * MIB, 8), None);
        let lock = Lock::take(&Catalog::new(storage.clone())).unwrap();
        for round in 1..=4 {
            data[4 * MIB..].fill(round / 2 + 1);
            last = Some(save(&lock, &data, last.as_ref()));
        }
        drop(lock);
        let outcome = Lock::take(&Catalog::new(Dying(storage.clone(), steps.into()))).unwrap().prune(1, &[]);

        let lock = Lock::take(&Catalog::new(storage)).unwrap();
        for listed in lock.list().unwrap().iter().filter(|listed| listed.manifest.is_ok()) {
            lock.snapshot(listed.seq).unwrap().verify(Verify::Data).unwrap();
        }
        lock.prune(1, &[]).unwrap();
        assert!(
            holds(&lock.snapshot(4).unwrap(), &data) && stored_bytes(&lock) < 13 * MIB as u64,
            "step {steps}"
        );
        if outcome.is_ok() {
            return assert!(steps > 3);
        }
    }
}

#[test]
fn a_damaged_chunk_is_found_in_all_that_share_it_and_the_next_snapshot_writes_it_anew() {
    let ((_root, lock), data) = (fresh(), noise(12 * MIB, 3));
    let first = save(&lock, &data, None);
    let second = save(&lock, &data, Some(&first));
    let file = fs::File::options().write(true).open(first.path.join("part-0")).unwrap();
    file.write_all_at(b"rot", 5 * MIB as u64).unwrap();
    assert!(second.verify(Verify::Data).unwrap_err().is_damage());

    let third = save(&lock, &data, Some(&second));
    assert_eq!(third.manifest.new_bytes() / MIB as u64, 4);
    assert!(holds(&third, &data));
}

#[test]
fn a_copy_of_the_directory_or_of_one_snapshot_is_whole() {
    let ((root, lock), mut data) = (fresh(), noise(8 * MIB, 4));
    let first = save(&lock, &data, None);
    data[77] ^= 1;
    let second = save(&lock, &data, Some(&first));
    lock.prune(1, &[]).unwrap();
    let script =
        "cp -r snaps plain && cp -a snaps linked && mkdir -m 700 one && cp -r snaps/snapshot-000002 one";
    assert!(Command::new("sh").args(["-c", script]).current_dir(&root).status().unwrap().success());
    fs::remove_dir_all(&second.path).unwrap();

    for name in ["plain", "linked", "one"] {
        let copy = Lock::take(&Catalog::open(&root.path().join(name)).unwrap()).unwrap();
        let third = save(&copy, &data, Some(&copy.snapshot(2).unwrap()));
        copy.prune(1, &[]).unwrap();
        assert!(holds(&third, &data) && third.manifest.new_bytes() < MIB as u64, "{name}");
    }
}

#[test]
fn a_bundle_has_all_that_a_host_without_the_storage_needs() {
    let ((_root, lock), mut data) = (fresh(), noise(8 * MIB, 5));
    let first = save(&lock, &data, None);
    data[5 * MIB..].fill(9);
    let second = save(&lock, &data, Some(&first));
    let (summary, elsewhere) = (second.manifest.parts[0], Memory::default());
    let part = second.part(&summary).unwrap();
    let pieces = (0..).map(|index| part.read_bundle(index * 999_999, 999_999).unwrap());
    elsewhere.put("bundle", &pieces.take_while(|it| !it.is_empty()).collect::<Vec<_>>().concat()).unwrap();
    assert!(summary.shared > 0);
    PartReader::open_bundle(&elsewhere, "bundle", 2, &summary).unwrap().verify().unwrap();
}

#[test]
fn a_copy_keeps_the_bytes_of_its_moment_and_a_part_whose_copy_is_discarded_fails() {
    let ((_root, lock), mut data) = (fresh(), noise(9 * MIB, 6));
    let (before, pending) = (data.clone(), lock.begin().unwrap());
    let part = Saving { arena: 6 * MIB, ..Saving::of(&data) }.fill(&lock, &pending);
    assert_eq!(part.staged().count(), 1);
    part.staged().lend();
    data.fill(1);
    let summary = part.finish(&mut |_, _| {}).unwrap();
    assert!(holds(&pending.commit(1, vec![summary], Vec::new()).unwrap(), &before));

    let pending = lock.begin().unwrap();
    let part = Saving { arena: 9 * MIB, ..Saving::of(&data) }.fill(&lock, &pending);
    part.staged().discard();
    assert!(matches!(part.finish(&mut |_, _| {}), Err(Error::Discarded)));
}
