//! Records changes to directories: names that come, go and move.

use std::fs;
use std::path::Path;

use rustix::fs::FileType;
use sys::stat::Stat;

use super::changes::{Changes, Key, Name, Target, Tracked};
use super::contents::may_write;
use super::places::take_within;
use crate::entry::{Change, FileId, Removed};
use crate::error::Result;

/// What a rename does to something that has the new name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rename {
    /// It removes it.
    Replace,
    /// It fails.
    Refuse,
    /// It gives it the old name.
    Exchange,
}

impl Changes {
    /// A directory, a link, a FIFO or a socket is made at `path`.
    pub fn create(&mut self, path: &Path) -> Result<()> {
        match Stat::of_name(path) {
            Ok(None) => self.note_free(path).map(drop),
            _ => Ok(()),
        }
    }

    /// A file is about to get another name, which [`Self::create`] is told.
    pub fn link(&mut self, source: Target) -> Result<()> {
        let Some((key, _)) = self.find(source) else { return Ok(()) };
        match self.file(key) {
            Tracked { is_new: true, .. } => Ok(()),
            Tracked { path, volume, .. } => {
                let (volume, change) = (*volume, Change::Linked(path.clone()));
                self.push(volume, change, &[])
            }
        }
    }

    pub(super) fn create_file(&mut self, path: &Path) -> Result<Option<Key>> {
        // Another rank may be creating it at this moment, unless it has, and another host has taken the name away.
        let named = self.names.get(path.as_os_str()).and_then(|name| name.file);
        if let key @ Some(_) =
            named.filter(|&key| self.interval.is_alone && self.file(key).is_being_created())
        {
            return Ok(key);
        }
        let Some((id, volume)) = self.note_free(path)? else { return Ok(None) };
        let file =
            Tracked { path: path.to_owned(), volume, id: Some(id), is_new: true, ..Tracked::default() };
        Ok(Some(self.track(file)))
    }

    /// Gives the id of whatever gets the name, and its volume.
    fn note_free(&mut self, path: &Path) -> Result<Option<(FileId, u32)>> {
        let is_possible =
            path.parent().is_some_and(|parent| self.places.is_known(parent) || may_write(parent));
        let volume = (is_possible && !self.places.is_exempt(path)).then(|| self.volume_of(path)).flatten();
        let Some(volume) = volume else { return Ok(None) };
        self.new_names.push(path.to_owned());
        if let Some(Name { created: Some(id), file: None }) = self.names.get(path.as_os_str()) {
            return Ok(Some((*id, volume)));
        }
        let id = self.next_number();
        self.push(volume, Change::Created(id, path.to_owned()), &[])?;
        // Another host's entries could come between this one and a later use of the name.
        if self.interval.is_alone {
            self.names.entry(path.into()).or_default().created = Some(id);
        }
        Ok(Some((id, volume)))
    }

    /// The name `path` is removed, if it is that of a directory or not as the call says.
    pub fn remove(&mut self, path: &Path, is_directory: bool) -> Result<()> {
        match Stat::of_name(path) {
            Ok(Some(stat))
                if is_dir(&stat) == is_directory && may_go(path, &stat) && is_hollow(path, &stat) =>
            {
                self.note_removal(path, &stat)
            }
            _ => Ok(()),
        }
    }

    fn note_removal(&mut self, path: &Path, stat: &Stat) -> Result<()> {
        let Some(key) = self.find_as(Target::Name(path), stat) else { return Ok(()) };
        self.catch_up();
        let file = self.file(key);
        let (volume, is_its_name, is_in_use) = (file.volume, file.path == path, file.authorship.is_in_use());
        if file.is_new && is_its_name {
            self.untrack(key);
            return Ok(());
        }
        let removed = match stat.kind {
            _ if file.is_in_image => None,
            FileType::Directory => Some(Removed::Directory(stat.into())),
            FileType::Fifo => Some(Removed::Fifo(stat.into())),
            FileType::Symlink => fs::read_link(path).ok().map(Removed::Symlink),
            // One that is still open could change after it has lost its name. With other names, it stays tracked.
            FileType::RegularFile => match self.place_to_keep().filter(|_| !is_in_use || stat.links > 1) {
                Some((name, kept)) if fs::hard_link(path, &kept).is_ok() => {
                    if is_in_use {
                        self.declare(key, Target::Name(path))?;
                    }
                    Some(Removed::Linked(name))
                }
                _ => {
                    self.give_up(key, Target::Name(path), 0..u64::MAX)?;
                    self.file(key).id.map(|id| Removed::File(id, stat.into()))
                }
            },
            _ => None,
        };
        let is_linked = matches!(removed, Some(Removed::Linked(_)));
        if let Some(file) =
            (is_its_name && (stat.links == 1 || !is_in_use)).then(|| self.untrack(key)).flatten()
            && let Some(left) = self.left(file).filter(|_| is_linked)
        {
            self.push(volume, left.change, &[])?;
        }
        self.names.remove(path.as_os_str());
        if is_dir(stat) {
            self.follow(path, None);
        }
        let change = removed.map(|removed| Change::Removed(path.to_owned(), stat.into(), removed));
        change.map_or(Ok(()), |change| self.push(volume, change, &[]))
    }

    /// What has the name `from` gets the name `to`.
    pub fn rename(&mut self, from: &Path, to: &Path, how: Rename) -> Result<()> {
        let (Ok(Some(source)), Ok(target)) = (Stat::of_name(from), Stat::of_name(to)) else { return Ok(()) };
        let is_within_reach = to.parent().is_some_and(|parent| {
            may_write(parent) && Stat::cached(parent).is_ok_and(|it| is_same_volume(&it, from))
        });
        let is_allowed = match (&target, how) {
            (None, how) => how != Rename::Exchange,
            (Some(target), _) if target.identity == source.identity || !may_go(to, target) => false,
            (Some(target), Rename::Replace) => is_dir(target) == is_dir(&source) && is_hollow(to, target),
            (Some(_), how) => how == Rename::Exchange,
        };
        let is_nested = to.starts_with(from) || from.starts_with(to);
        if !is_within_reach || !is_allowed || !may_go(from, &source) || is_nested {
            return Ok(());
        }
        self.catch_up();
        if how == Rename::Exchange {
            return self.exchange(from, to, &source);
        }
        target.map_or(Ok(()), |target| self.note_removal(to, &target))?;
        match (self.places.is_exempt(from), self.places.is_exempt(to)) {
            (true, true) => return Ok(()),
            (true, false) if !is_dir(&source) => return self.note_free(to).map(drop),
            (false, true) if !is_dir(&source) => return self.note_removal(from, &source),
            _ => {}
        }

        let key = self.find_as(Target::Name(from), &source);
        let key = key.filter(|&key| self.file(key).path == from);
        if let Some(key) = key.filter(|&key| self.interval.is_alone && self.file(key).is_new) {
            // Neither name was there before, so a file that is saved again and again takes two entries in all.
            self.file(key).id = self.note_free(to)?.map(|(id, _)| id);
        } else {
            let Some(volume) = self.volume_of(to) else { return Ok(()) };
            self.push(volume, Change::Renamed(from.to_owned(), to.to_owned(), (&source).into()), &[])?;
            self.names.remove(from.as_os_str());
            self.names.remove(to.as_os_str());
            self.new_names.push(to.to_owned());
        }
        if let Some(mut file) = key.and_then(|key| self.untrack(key)) {
            self.volume_of(to);
            file.moves_to(to);
            self.track(file);
        }
        if is_dir(&source) {
            self.follow(from, Some(to));
        }
        Ok(())
    }

    fn exchange(&mut self, one: &Path, other: &Path, stat: &Stat) -> Result<()> {
        let is_exempt = self.places.is_exempt(one) && self.places.is_exempt(other);
        let Some(volume) = self.volume_of(one).filter(|_| !is_exempt) else { return Ok(()) };
        self.volume_of(other);
        // All real paths are absolute.
        let aside = Path::new("aside");
        for (from, to) in [(one, aside), (other, one), (aside, other)] {
            if let Some(key) = self.names.remove(from.as_os_str()).and_then(|name| name.file) {
                self.file(key).moves_to(to);
                self.names.insert(to.into(), Name { created: None, file: Some(key) });
            }
            self.follow(from, Some(to));
        }
        self.push(volume, Change::Exchanged(one.to_owned(), other.to_owned(), stat.into()), &[])
    }

    /// Follows all that is within a directory to its new name, or to none.
    fn follow(&mut self, from: &Path, to: Option<&Path>) {
        self.places.follow(from, to);
        for (rest, name) in take_within(&mut self.names, from) {
            let Some(path) = to.map(|to| to.join(rest)) else {
                name.file.and_then(|key| self.untrack(key));
                continue;
            };
            name.file.into_iter().for_each(|key| self.file(key).moves_to(&path));
            self.names.insert(path.into(), name);
        }
    }
}

fn is_dir(stat: &Stat) -> bool {
    stat.kind == FileType::Directory
}

/// Whether it is anything but a directory with something in it.
fn is_hollow(path: &Path, stat: &Stat) -> bool {
    !is_dir(stat) || fs::read_dir(path).map_or(true, |mut entries| entries.next().is_none())
}

/// Directories are compared, since an overlay shows its files with the devices of its layers.
fn is_same_volume(directory: &Stat, path: &Path) -> bool {
    let other = path.parent().and_then(|parent| Stat::cached(parent).ok());
    other.is_some_and(|other| other.identity.device == directory.identity.device)
}

/// Whether this user may take the name away.
fn may_go(path: &Path, stat: &Stat) -> bool {
    const STICKY: u32 = 0o1000;
    let (me, Some(parent)) = (rustix::process::geteuid().as_raw(), path.parent()) else { return false };
    let is_guarded =
        || Stat::cached(parent).is_ok_and(|parent| parent.mode & STICKY != 0 && parent.owner.0 != me);
    may_write(parent) && (me == 0 || stat.owner.0 == me || !is_guarded())
}
