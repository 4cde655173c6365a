//! Changing a job's snapshots, which one launcher at a time may do: begin, commit, go back, prune.

use std::ops::Deref;
use std::time::SystemTime;

use crate::error::{At, Error};
use crate::storage::{Lease, Storage};
use crate::{Catalog, FORMAT_VERSION, Manifest, PartSummary, Snapshot, Verify, key};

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
        let pending = Pending { catalog: self.catalog.clone(), seq, token, is_committed: false };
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
    /// Returns the numbers removed.
    pub fn prune(&self, keep: usize, spared: &[u64]) -> Result<Vec<u64>, Error> {
        let (mut kept, mut removed) = (0, Vec::new());
        for seq in self.numbers()?.into_iter().rev() {
            if kept < keep.max(1) {
                match self.snapshot(seq).and_then(|it| it.verify(Verify::Metadata).map(|()| it)) {
                    Err(Error::Incomplete { .. }) if kept > 0 => {}
                    verified => {
                        kept += usize::from(verified.is_ok_and(|snapshot| !snapshot.is_superseded()));
                        continue;
                    }
                }
            }
            if !spared.contains(&seq) {
                remove(self.storage(), seq)?;
                removed.push(seq);
            }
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

    /// Completes the snapshot, atomically and durably. Every part must have been finished.
    pub fn commit(
        mut self,
        ranks: u32,
        parts: Vec<PartSummary>,
        launcher: Vec<u8>,
    ) -> Result<Snapshot, Error> {
        let (bytes, created) = (parts.iter().map(|part| part.bytes).sum(), SystemTime::now());
        let manifest = Manifest { version: FORMAT_VERSION, created, ranks, bytes, parts, launcher };
        manifest.write(self.catalog.storage(), self.seq)?;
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
            let _ = remove(self.catalog.storage(), self.seq);
        }
    }
}

/// The manifest goes first, so that a half-removed snapshot reads as incomplete and not as damaged.
fn remove(storage: &dyn Storage, seq: u64) -> Result<(), Error> {
    storage.delete(&key::manifest(seq))?;
    match storage.delete(&key::snapshot(seq)) {
        Err(Error::Io { source, .. }) if crate::is_held_open(&source) => Ok(()),
        outcome => outcome,
    }
}
