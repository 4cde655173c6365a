//! Changing a job's snapshots, which one launcher at a time may do: begin, commit, go back, prune.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::path::Path;
use std::time::SystemTime;

use crate::error::{At, Error};
use crate::storage::{Lease, Storage, Upload};
use crate::{Catalog, FORMAT_VERSION, Manifest, PartSummary, Snapshot, key};

/// The right to change a [`Catalog`].
#[derive(Debug)]
pub struct Lock {
    catalog: Catalog,
    lease: Box<dyn Lease>,
}

/// A snapshot whose parts are being written. Dropping it abandons it, and removes what was written.
#[derive(Debug)]
pub struct Pending {
    catalog: Catalog,
    seq: u64,
    token: u64,
    /// The parts that hosts are sending, by host.
    uploads: BTreeMap<u32, Box<dyn Upload>>,
    is_committed: bool,
}

impl Lock {
    /// Claims `catalog` for one job, or fails with [`Error::Busy`].
    pub fn take(catalog: &Catalog) -> Result<Self, Error> {
        Ok(Self { lease: catalog.storage().lock()?, catalog: catalog.clone() })
    }

    /// For [`Storage::renew_lease`], which someone must call every [`RENEWAL_INTERVAL`](crate::RENEWAL_INTERVAL).
    pub fn lease_number(&self) -> u64 {
        self.lease.number()
    }

    /// Renews the lease, or fails if another job has taken the lock over.
    pub fn renew(&self) -> Result<(), Error> {
        let is_held = self.storage().renew_lease(self.lease.number());
        is_held.then_some(()).ok_or_else(|| Error::LockLost { path: self.path().to_owned() })
    }

    /// Starts the next snapshot.
    pub fn begin(&self) -> Result<Pending, Error> {
        let seq = self.numbers()?.last().map_or(1, |last| last.saturating_add(1));
        let token = getrandom::u64().at("make a token for", self.path())?;
        let pending = Pending {
            catalog: self.catalog.clone(),
            seq,
            token,
            uploads: BTreeMap::new(),
            is_committed: false,
        };
        self.storage().put(&key::token(seq, token), &[]).map(|()| pending)
    }

    /// Makes snapshot `seq` the job's newest, and the job unfinished. The later ones no longer fit its files.
    pub fn go_on_from(&self, seq: u64) -> Result<(), Error> {
        for later in self.numbers()?.into_iter().filter(|&later| later >= seq) {
            self.storage().delete(&key::final_mark(later))?;
            self.set_mark(&key::superseded_mark(later), later > seq)?;
        }
        self.set_finished(false)
    }

    /// Removes every snapshot older than the newest `keep` good ones, and unfinished ones that a good one
    /// has overtaken. A superseded snapshot does not count as good. At least one is kept, and so are the `spared`.
    /// A part stays for as long as another snapshot is read from it. Returns the numbers removed.
    pub fn prune(&self, keep: usize, spared: &[u64]) -> Result<Vec<u64>, Error> {
        let (mut kept, mut needed, mut removed) = (0, BTreeSet::new(), Vec::new());
        // Newest first, since a snapshot needs only earlier ones.
        for seq in self.numbers()?.into_iter().rev() {
            if kept < keep.max(1) || spared.contains(&seq) {
                match self.snapshot(seq).and_then(|it| Ok((it.keys()?, it.is_superseded()))) {
                    Ok((keys, is_superseded)) => {
                        needed.extend(keys);
                        kept += usize::from(!is_superseded);
                        continue;
                    }
                    Err(Error::Incomplete { .. } | Error::Missing { .. }) if kept > 0 => {}
                    // It may be good, and what it needs is not known.
                    Err(error @ (Error::Io { .. } | Error::Store { .. } | Error::TooNew { .. })) => {
                        return Err(error);
                    }
                    Err(_) => continue,
                }
            }
            remove(&**self.storage(), seq, &needed)?;
            removed.push(seq);
        }
        Ok(removed)
    }

    /// Records whether the job ran to its end.
    pub fn set_finished(&self, finished: bool) -> Result<(), Error> {
        self.set_mark(key::FINISHED, finished)
    }

    fn set_mark(&self, key: &str, is_set: bool) -> Result<(), Error> {
        if is_set { self.storage().put(key, &[]) } else { self.storage().delete(key) }
    }
}

impl Deref for Lock {
    type Target = Catalog;

    fn deref(&self) -> &Catalog {
        &self.catalog
    }
}

impl Pending {
    /// The number that the snapshot will have.
    pub fn seq(&self) -> u64 {
        self.seq
    }

    /// The number that names its [`key::token`].
    pub fn token(&self) -> u64 {
        self.token
    }

    /// Adds the next `bytes` to a part that its host sends instead of writing it. The last bytes finish it.
    pub fn append(&mut self, part: &PartSummary, bytes: &[u8]) -> Result<(), Error> {
        let create = || {
            let upload = self.catalog.storage().create(&key::part(self.seq, part.host));
            upload.inspect(|upload| upload.reserve(part.bytes))
        };
        let upload = self.uploads.remove(&part.host).map_or_else(create, Ok)?;
        if upload.append(bytes)? + (bytes.len() as u64) < part.bytes {
            self.uploads.insert(part.host, upload);
            return Ok(());
        }
        upload.finish().map(drop)
    }

    /// Completes the snapshot, atomically and durably. Every part must have been finished.
    pub fn commit(
        mut self,
        ranks: u32,
        parts: Vec<PartSummary>,
        launcher: Vec<u8>,
    ) -> Result<Snapshot, Error> {
        let (bytes, created) = (parts.iter().map(|part| part.bytes + part.shared).sum(), SystemTime::now());
        let manifest = Manifest { version: FORMAT_VERSION, created, ranks, bytes, parts, launcher };
        manifest.write(&**self.catalog.storage(), self.seq)?;
        self.is_committed = true;
        // A token that stays does no harm, and goes with its snapshot.
        let _ = self.catalog.storage().delete(&key::token(self.seq, self.token));
        Ok(self.catalog.with_manifest(self.seq, manifest))
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if !self.is_committed {
            // What cannot be removed now has no manifest, so a later prune takes it.
            self.uploads.clear();
            let _ = remove(&**self.catalog.storage(), self.seq, &BTreeSet::new());
        }
    }
}

/// The manifest goes first, so that a half-removed snapshot reads as incomplete and not as damaged.
fn remove(storage: &dyn Storage, seq: u64, needed: &BTreeSet<String>) -> Result<(), Error> {
    let (prefix, mark) = (key::snapshot(seq), key::pruned_mark(seq));
    storage.delete(&key::manifest(seq))?;
    let outcome = if needed.iter().any(|key| Path::new(key).starts_with(&prefix)) {
        storage.put(&mark, &[])?;
        let keys = storage.list(&prefix)?.into_iter().map(|name| format!("{prefix}/{name}"));
        keys.filter(|key| *key != mark && !needed.contains(key)).try_for_each(|key| storage.delete(&key))
    } else {
        storage.delete(&prefix)
    };
    match outcome {
        Err(Error::Io { source, .. }) if crate::is_held_open(&source) => Ok(()),
        outcome => outcome,
    }
}
