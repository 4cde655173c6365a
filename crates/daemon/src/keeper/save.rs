//! The keeper's part in a snapshot: it freezes the ranks, and writes this host's part.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bytes::Bytes;
use freeze::{Frozen, LocalFiles, Restored};
use netvirt::{HostConnections, Pairing};
use plan::RankSet;
use proto::CommandLine;
use proto::request::{Destination, MAX_OUTSIDE, Part};
use snapshot::storage::{Directory, Object};
use snapshot::{PartWriter, Storage, key};

use super::record::{self, Record};
use super::session::{Session, out_of_turn};
use super::{cleanup, saved_files};
use crate::reply::ReplyTo;

/// In the scratch directory, a part that is on its way to the launcher.
const UPLOAD: &str = "upload";

type Result<T> = std::result::Result<T, freeze::Error>;

/// What lasts from one step of a snapshot to the next.
#[derive(Default)]
pub(super) struct Saver {
    frozen: Option<Frozen>,
    /// Copies of the daemon's ends of the ranks' streams and sockets, by the daemon's labels.
    ends: Vec<(u64, OwnedFd)>,
    daemon_record: Bytes,
    local_files: Vec<OsString>,
    /// The ranks that have written files for the snapshot.
    savers: RankSet,
    /// A part that the launcher has to fetch, and how much of it has been sent.
    kept: Option<(Box<dyn Object>, u64)>,
}

impl Saver {
    pub fn is_frozen(&self) -> bool {
        self.frozen.is_some()
    }

    pub fn add_descriptors(&mut self, ends: impl Iterator<Item = (u64, OwnedFd)>) {
        self.ends.extend(ends);
    }

    pub fn set_daemon_state(&mut self, record: Bytes, local_files: Vec<OsString>) {
        (self.daemon_record, self.local_files) = (record, local_files);
    }

    pub fn set_savers(&mut self, savers: RankSet) {
        self.savers = savers;
    }

    pub fn hold(&mut self, frozen: Frozen) {
        (self.frozen, self.kept) = (Some(frozen), None);
    }

    pub fn thaw(&mut self, session: &Session) {
        self.ends.clear();
        self.frozen.take().into_iter().for_each(Frozen::resume);
        let _ = std::fs::remove_dir_all(session.directory().join(saved_files::SAVING));
    }

    /// Kills ranks that are frozen, which must not run beyond their snapshot.
    pub fn kill(&mut self) {
        self.frozen.take().into_iter().for_each(Frozen::kill);
    }

    fn ends(&self) -> Vec<(u64, BorrowedFd<'_>)> {
        self.ends.iter().map(|(label, end)| (*label, end.as_fd())).collect()
    }

    pub fn settle(&self) -> Result<HostConnections> {
        self.frozen.as_ref().ok_or_else(out_of_turn)?.settle(&self.ends())
    }

    /// `restored` has the ranks if they came from images, with the session directory that they know.
    pub fn save_images(
        &mut self,
        session: &mut Session,
        (to, pairing): (Destination, &Pairing),
        restored: Option<(&Restored, &std::path::Path)>,
        reply_to: ReplyTo,
    ) -> Result<Part> {
        let directory = restored.map_or(session.directory(), |(_, directory)| directory).to_owned();
        let registered =
            session.cleanup().registered().iter().map(|path| path.display().to_string()).collect();
        let record =
            Record { session: directory.clone(), registered, command: CommandLine::of(&session.spec().job) };
        let inherited = restored.into_iter().flat_map(|(restored, _)| restored.made.iter().cloned());
        let files = LocalFiles {
            private: vec![directory],
            temporary: cleanup::temporary_directories(session.spec()),
            made: inherited.chain(self.local_files.iter().map(Into::into)).collect(),
        };
        self.write_part(session, to, |this, session, part| {
            part.put_bytes(record::DAEMON, std::mem::take(&mut this.daemon_record).into());
            part.put(record::KEEPER, &record)?;
            let frozen = this.frozen.as_ref().ok_or_else(out_of_turn)?;
            frozen.capture(&this.ends(), &files, pairing, part, &mut session.progress(reply_to))
        })
    }

    pub fn save_files(&mut self, session: &mut Session, to: Destination, reply_to: ReplyTo) -> Result<Part> {
        let root = session.directory().join(saved_files::SAVING);
        self.write_part(session, to, |this, session, part| {
            saved_files::pack(&root, &this.savers, part, &mut session.progress(reply_to)).map(|()| Vec::new())
        })
    }

    /// `fill` returns the connections that leave the job.
    fn write_part(
        &mut self,
        session: &mut Session,
        to: Destination,
        fill: impl FnOnce(&mut Self, &mut Session, &mut PartWriter) -> Result<Vec<String>>,
    ) -> Result<Part> {
        let (host, shared) = (session.host()?.0, crate::checkpoints::storage(session.spec()).ok());
        let (storage, key, is_kept) =
            match shared.filter(|storage| storage.has(&key::token(to.seq, to.token))) {
                Some(storage) => (storage, key::part(to.seq, host), false),
                None => (Directory::at(&session.scratch()?), UPLOAD.into(), true),
            };
        let write = || {
            let mut part = PartWriter::create(&storage, &key, host, to.compression)?;
            let mut outside = fill(self, session, &mut part)?;
            outside.truncate(MAX_OUTSIDE);
            Ok(Part { summary: part.finish()?, is_kept, outside })
        };
        let outcome = write();
        if is_kept {
            // From here on it lasts only as long as it is open.
            self.kept = storage.open(&key).ok().flatten().filter(|_| outcome.is_ok()).map(|part| (part, 0));
            let _ = storage.delete(&key);
        }
        outcome
    }

    pub fn upload(&mut self, length: u64) -> Result<Bytes> {
        let (part, sent) = self.kept.as_mut().ok_or_else(out_of_turn)?;
        let mut piece = vec![0; length.min(part.length() - *sent) as usize];
        part.read_at(*sent, &mut piece)?;
        *sent += piece.len() as u64;
        self.kept.take_if(|_| (piece.len() as u64) < length);
        Ok(piece.into())
    }
}
