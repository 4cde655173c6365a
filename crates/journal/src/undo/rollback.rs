//! Carries a plan out so that it can be taken back, or finished by another process if this one is killed.
//!
//! The plan is written to a file first, and each stage is noted there once its effects are durable.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use snapshot::path::{As, Raw};

use super::steps::{Clear, Place, Stores};
use super::{Options, Plan};
use crate::error::{At, Error, Result};
use crate::frame::{self, Reader};
use crate::{Journal, Share, directory};

/// What has been done. The steps that lead to the next stage may be done in part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Stage {
    Planned,
    /// All that will be displaced is in the cut-off directory.
    Kept,
    /// The names are free.
    Cleared,
    Done,
}

#[derive(Debug, Serialize, Deserialize)]
struct Record {
    plan: Plan,
    #[serde(with = "As::<Raw>")]
    cut_off: PathBuf,
}

/// A rollback that has begun.
#[derive(Debug)]
pub struct Rollback {
    record: Record,
    stage: Stage,
    journal: Journal,
    file: PathBuf,
}

impl Rollback {
    /// Writes `plan` to `file`. What it displaces will go into `cut_off`, a directory that does not exist yet.
    pub fn begin(plan: Plan, journal: &Journal, file: &Path, cut_off: PathBuf) -> Result<Self> {
        let (record, mut bytes) = (Record { plan, cut_off }, Vec::new());
        frame::encode(&record, &[], &mut bytes);
        let write = || {
            let directory = file.parent().ok_or(io::ErrorKind::InvalidInput)?;
            DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
            let mut open = File::options().write(true).create(true).truncate(true).mode(0o600).open(file)?;
            open.write_all(&bytes).and_then(|()| open.sync_all())?;
            File::open(directory)?.sync_all()
        };
        write().at("write", file)?;
        Ok(Self { record, stage: Stage::Planned, journal: journal.clone(), file: file.to_owned() })
    }

    /// The one that an earlier process has left in `file`, if any.
    pub fn unfinished(journal: &Journal, file: &Path) -> Result<Option<Self>> {
        if !file.exists() {
            return Ok(None);
        }
        let (mut reader, mut stage) = (Reader::open(file)?, Stage::Planned);
        let Some((record, _)) = reader.next()? else { return Ok(None) };
        while let Some((reached, _)) = reader.next()? {
            stage = reached;
        }
        Ok(Some(Self { record, stage, journal: journal.clone(), file: file.to_owned() }))
    }

    /// Whether it has touched files, and does what a new plan for this would have.
    pub fn serves(&self, share: &Share, options: &Options) -> bool {
        let (its_share, its_options) = &self.record.plan.purpose;
        self.has_touched_files() && its_share == share && its_options.exempt == options.exempt
    }

    /// Whether the files may differ from what they were before it.
    pub fn has_touched_files(&self) -> bool {
        self.stage >= Stage::Kept
    }

    /// What it does.
    pub fn plan(&self) -> &Plan {
        &self.record.plan
    }

    /// Where what it has displaced is, if there is any.
    pub fn cut_off(&self) -> Option<&Path> {
        Some(self.record.cut_off.as_path()).filter(|path| path.exists())
    }

    /// Does what is left to do. `progress` is told how many steps are done, and of how many.
    pub fn finish(&mut self, progress: &mut dyn FnMut(u64, u64)) -> Result<()> {
        let Plan { clear, place, repair, .. } = &self.record.plan;
        let (stores, mut done) = (stores(&self.record, &self.journal), 0);
        let total = 2 * clear.len() + place.len() + 2 * repair.len();
        let mut step = |action, path: &Path, outcome: io::Result<()>| {
            done += 1;
            progress(done, total as u64);
            outcome.at(action, path)
        };
        if self.stage == Stage::Planned {
            clear.iter().try_for_each(|it| step("keep a copy of", it.path(), it.keep(&stores)))?;
            repair.iter().try_for_each(|it| step("keep a copy of", &it.path, it.keep(&stores)))?;
            self.stage = self.note(Stage::Kept)?;
        }
        if self.stage == Stage::Kept {
            clear.iter().try_for_each(|it| step("remove", it.path(), it.take()))?;
            self.stage = self.note(Stage::Cleared)?;
        }
        if self.stage == Stage::Cleared {
            place.iter().try_for_each(|it| step("put back", it.path(), it.take(&stores)))?;
            repair.iter().try_for_each(|it| step("restore", &it.path, it.take(&stores)))?;
            self.stage = self.note(Stage::Done)?;
        }
        Ok(())
    }

    /// Leaves the files as they were before it began.
    pub fn take_back(self) -> Result<()> {
        let (Plan { clear, place, repair, .. }, stores) =
            (&self.record.plan, stores(&self.record, &self.journal));
        if self.stage >= Stage::Cleared {
            self.note(Stage::Cleared)?;
            repair.iter().rev().try_for_each(|it| it.take_back(&stores).at("restore", &it.path))?;
            place.iter().rev().try_for_each(|it| it.take_back().at("remove", it.path()))?;
            self.note(Stage::Kept)?;
        }
        if self.stage >= Stage::Kept {
            clear.iter().rev().try_for_each(|it| it.take_back(&stores).at("put back", it.path()))?;
            self.note(Stage::Planned)?;
        }
        directory::remove(&self.record.cut_off)?;
        // It goes only if no other rollback has used it.
        self.record.cut_off.parent().map(fs::remove_dir);
        self.close()
    }

    /// Call this once it will not be taken back: what it has kept then shares no inode with the job's files.
    pub fn detach_cut_off(&self) {
        let stores = stores(&self.record, &self.journal);
        // Without room for a copy the link stays, which loses nothing.
        self.record.plan.clear.iter().for_each(|it| drop(it.detach(&stores)));
    }

    /// Forgets it. The intervals that it has undone must have been given up.
    pub fn close(self) -> Result<()> {
        match fs::remove_file(&self.file) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error).at("remove", &self.file),
            _ => Ok(()),
        }
    }

    fn note(&self, stage: Stage) -> std::result::Result<Stage, Error> {
        let Plan { clear, place, repair, .. } = &self.record.plan;
        let paths = clear.iter().map(Clear::path).chain(place.iter().map(Place::path));
        let paths = paths.chain(repair.iter().map(|repair| &*repair.path)).chain([&*self.record.cut_off]);
        let mut volumes = BTreeMap::new();
        for directory in BTreeSet::from_iter(paths.filter_map(Path::parent)) {
            if let Ok((found, open)) = File::open(directory).and_then(|open| Ok((open.metadata()?, open))) {
                volumes.entry(found.dev()).or_insert((directory, open));
            }
        }
        volumes.values().try_for_each(|(path, open)| rustix::fs::syncfs(open).at("sync", path))?;
        let mut bytes = Vec::new();
        frame::encode(&stage, &[], &mut bytes);
        let mut file = File::options().append(true).open(&self.file).at("open", &self.file)?;
        file.write_all(&bytes).and_then(|()| file.sync_data()).at("write", &self.file).map(|()| stage)
    }
}

fn stores<'a>(record: &'a Record, journal: &Journal) -> Stores<'a> {
    let journal = record.plan.stores.iter().map(|store| journal.path().join(store)).collect();
    Stores { journal, cut_off: &record.cut_off }
}
