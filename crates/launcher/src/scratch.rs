//! A checkpoint directory that `rankrun doctor` makes within the user's, and removes again.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use proto::Error;
use snapshot::{Blob, Compression, PartReader, PartWriter, SharedStorage, Zeros, key};

use crate::location::Location;

/// The storage is timed with parts of these sizes, until one takes long enough.
const SIZES: [u64; 3] = [16 << 20, 128 << 20, 512 << 20];
const LONG_ENOUGH: Duration = Duration::from_millis(500);
const BLOB: &str = "noise";
const PREFIX: &str = "rankrun.doctor-";
/// One that has not changed for so long is no longer in use.
const ABANDONED: Duration = Duration::from_secs(600);

/// Dropping it removes it.
#[derive(Debug)]
pub struct Scratch {
    path: PathBuf,
    /// The user's, and this one's name there.
    outer: (Location, String),
    storage: SharedStorage,
}

/// In bytes per second.
#[derive(Clone, Copy, Debug, Default)]
pub struct Speed {
    /// Until the part is durable.
    pub write: f64,
    /// With its checksums verified.
    pub read: f64,
}

impl Scratch {
    /// Makes `directory` too, as a job would. Removes what an earlier `doctor` left there when it was killed.
    pub fn within(directory: &Path) -> Result<Self, Error> {
        let is_left = |entry: &std::fs::DirEntry| {
            let age = entry.metadata().and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok());
            entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()) && age > Some(ABANDONED)
        };
        for entry in std::fs::read_dir(directory).into_iter().flatten().flatten().filter(is_left) {
            let _ = std::fs::remove_dir_all(entry.path());
        }
        let outer = (Location::create(directory)?, format!("{PREFIX}{}", hex::encode(crate::random::<4>()?)));
        let path = outer.0.storage().name(&outer.1);
        Ok(Self { storage: Location::create(&path)?.storage().clone(), outer, path })
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes and reads a part as a host would. Fails as soon as it `is_unwanted`.
    pub fn measure(&self, is_unwanted: impl Fn() -> bool + Sync) -> Result<Speed, Error> {
        let go_on = || if is_unwanted() { Err(std::io::Error::other("interrupted")) } else { Ok(()) };
        let mut speed = Speed::default();
        for bytes in SIZES {
            self.storage.put(&key::token(1, 0), &[])?;
            let began = Instant::now();
            let mut part = PartWriter::create(self.storage.clone(), 1, 0, Compression::None)?;
            // A file system may compress what is regular, or store equal blocks once.
            let noise = |offset: u64, into: &mut [u8]| {
                blake3::Hasher::new().update(&offset.to_le_bytes()).finalize_xof().fill(into);
                go_on()
            };
            let (name, extents) = (BLOB.into(), Vec::from_iter(Some(0..bytes)));
            part.put_blobs(
                &[Blob { name, extents, zeros: Zeros::Omit, source: Box::new(noise) }],
                &mut |_, _| {},
            )?;
            let (summary, writing) = (part.finish(&mut |_, _| {})?, began.elapsed());
            PartReader::open(&*self.storage, 1, &summary)?.read_blob(BLOB, |_, _| go_on(), &mut |_| {})?;
            let [write, read] =
                [writing, began.elapsed() - writing].map(|time| bytes as f64 / time.as_secs_f64());
            speed = Speed { write, read };
            self.storage.delete(&key::snapshot(1))?;
            if writing > LONG_ENOUGH {
                break;
            }
        }
        Ok(speed)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = self.outer.0.storage().delete(&self.outer.1);
    }
}
