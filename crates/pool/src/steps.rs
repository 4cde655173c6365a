//! What `rankrun ps` shows of a script's steps: a file of JSON for each, locked by its launcher.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use proto::control::StepStatus;

use crate::directory::Directory;

/// The most steps that are shown, and the most bytes for each.
const MAX_STEPS: usize = 1 << 16;
const MAX_BYTES: u64 = 4096;

/// A step is listed while this lives.
#[derive(Debug)]
pub struct Listing {
    path: PathBuf,
    file: File,
}

impl Listing {
    /// Begins that of this process.
    pub fn new(directory: &Directory) -> io::Result<Self> {
        let path = directory.steps().join(std::process::id().to_string());
        let file = File::create(&path)?;
        file.lock().map(|()| Self { path, file })
    }

    /// A full disk costs the step only its line.
    pub fn show(&self, status: &StepStatus) {
        let _ = self.file.write_all_at(&serde_json::to_vec(status).unwrap_or_default(), 0);
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Directory {
    /// The steps that run or wait, oldest first as far as pids tell.
    pub fn list_steps(&self) -> Vec<StepStatus> {
        let read = |entry: fs::DirEntry| {
            let file = File::open(entry.path()).ok().filter(|file| file.try_lock_shared().is_err())?;
            // The end of a longer status may follow it.
            let mut values =
                serde_json::Deserializer::from_reader(io::BufReader::new(file.take(MAX_BYTES))).into_iter();
            Some((entry.file_name().to_str()?.parse::<u32>().ok()?, values.next()?.ok()?))
        };
        let entries = fs::read_dir(self.steps()).into_iter().flatten().flatten();
        std::collections::BTreeMap::from_iter(entries.filter_map(read).take(MAX_STEPS))
            .into_values()
            .collect()
    }
}
