//! Rebuilds a job from its image, as children of the caller.

pub(crate) mod cradle;

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::process::Pid;
use snapshot::PartReader;

use self::cradle::{Brood, Cradle};
use crate::bulk::Loader;
use crate::descriptor::RaisedLimit;
use crate::error::{During, Result};
use crate::files::kept::{Cut, KeptFiles};
use crate::files::stored::Recreated;
use crate::host::View;
use crate::image::{Image, State};
use crate::memory::MappedFiles;
use crate::process::family;

/// A job that has been rebuilt. Dropping it before [`release`](Self::release) kills the ranks and removes
/// what was created; afterwards it does nothing. Keep it, for the next [`Frozen::stop`](crate::Frozen::stop).
#[derive(Debug)]
pub struct Restored {
    /// Each rank with its pid as the caller sees it, which is also its process group.
    pub ranks: Vec<(u32, Pid)>,
    /// The caller's new ends, under the labels that it gave at the capture. They are for it to take.
    pub ours: Vec<(u64, OwnedFd)>,
    /// Files and whole directories for the caller to remove when the job has ended.
    pub created: Vec<PathBuf>,
    init: Pid,
    brood: Brood,
    /// The outputs to cut back and where to keep their tails, until that is done.
    uncut: Option<(KeptFiles, PathBuf)>,
}

/// Rebuilds the job in `part`, stopped, verifying its data as it is loaded. None of the user's files is
/// changed until [`Restored::release`]. `progress` is told how many bytes are done, and of how many.
pub fn restore(
    part: &PartReader,
    keep_cut_tails_in: &Path,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<Restored> {
    let image = Image::read(part)?;
    image.check()?;
    let _limit = RaisedLimit::new();
    let mut created = Vec::new();
    match rebuild(&image, &mut Loader::new(part, progress), &mut created) {
        Ok(mut restored) => {
            restored.created = created;
            restored.uncut = Some((image.kept, keep_cut_tails_in.to_owned()));
            Ok(restored)
        }
        Err(error) => {
            remove(&created);
            Err(error)
        }
    }
}

impl Restored {
    /// Cuts the job's outputs back to their length at the snapshot, then lets the ranks run.
    pub fn release(&mut self) -> Result<Vec<Cut>> {
        let cuts = self.uncut.as_ref().map_or(Ok(Vec::new()), |(files, keep_in)| files.cut_back(keep_in))?;
        self.uncut = None;
        self.brood.let_go();
        Ok(cuts)
    }

    /// The one child of the caller that is no part of the job: the init of the ranks' pid namespace. It never
    /// exits by itself, so it must not be waited for; killing it kills whatever is left of the job.
    pub fn init(&self) -> Pid {
        self.init
    }
}

impl Drop for Restored {
    fn drop(&mut self) {
        if self.uncut.is_some() {
            remove(&self.created);
        }
    }
}

fn rebuild(image: &Image, loader: &mut Loader, created: &mut Vec<PathBuf>) -> Result<Restored> {
    // Everything that the processes will hold or map is opened here first, for them to inherit.
    image.private.restore(created)?;
    let stored = Recreated::new(&image.stored, loader, created)?;
    let opened =
        image.descriptions.open(image.living().map(|living| &living.descriptors), &stored, created)?;
    let mut mapped = MappedFiles::new(&stored);
    image.living().try_for_each(|living| living.memory.open_files(&mut mapped))?;

    let occupied = image.living().flat_map(|living| living.memory.occupied()).collect();
    let mut cradle =
        Cradle::new(image.host.view.as_ref().unwrap_or(&View::present()), &image.segments, occupied)?;
    image.segments.fill(&cradle.founder, loader)?;
    let members: Vec<_> = image.processes.iter().map(|process| &process.kinship).collect();
    let shells = family::create(&members, &mut cradle)?;

    let (mut ranks, mut filled) = (Vec::new(), Vec::new());
    for (process, mut leader) in image.processes.iter().zip(shells) {
        let kinship = &process.kinship;
        let action = match kinship.rank {
            Some(rank) => format!("restore process {} of rank {rank}", kinship.pid),
            None => format!("restore process {}", kinship.pid),
        };
        match &process.state {
            State::Zombie { wait_status } => {
                family::die(&leader, *wait_status, &mut cradle).during(action)?
            }
            State::Living(living) => {
                living
                    .memory
                    .restore(kinship.pid, &mut leader, &cradle.parked, &mapped, loader)
                    .during(&action)?;
                let threads = living.execution.create_threads(&leader, &mut cradle).during(&action)?;
                ranks.extend(
                    kinship.rank.filter(|_| kinship.parent.is_none()).map(|rank| (rank, leader.pid())),
                );
                filled.push((living, kinship.pid, leader, threads, action));
            }
        }
    }
    image.segments.mark_removed(&cradle.founder)?;

    // Every pid exists by now, which descriptors into /proc need, and no timer runs while memory loads.
    for (living, pid, leader, threads, action) in filled {
        living.descriptors.install(pid, &leader, &image.descriptions, &opened).during(&action)?;
        living.execution.restore(pid, &leader, &threads).during(&action)?;
    }
    stored.protect()?;
    let ours = image.descriptions.ours(&opened)?;
    let (init, brood) = cradle.finish()?;
    Ok(Restored { ranks, ours, created: Vec::new(), init, brood, uncut: None })
}

fn remove(paths: &[PathBuf]) {
    for path in paths {
        let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
    }
}
