//! The keeper's part in a snapshot: it freezes the ranks, and fills this host's part.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bytes::Bytes;
use freeze::{Frozen, LocalFiles, Restored};
use netvirt::{HostConnections, Pairing};
use plan::RankSet;
use proto::request::{BeginPart, MAX_OUTSIDE, Part, Reply};
use proto::{CommandLine, Error};
use snapshot::storage::Object;

use super::messages::Notice;
use super::part::{Finished, PendingPart, WriterThread};
use super::record::{self, Record};
use super::session::{Session, out_of_turn};
use super::{cleanup, saved_files, shared_files};
use crate::reply::ReplyTo;

pub(super) const WHAT: &str = "cannot save the job";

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
    part: Option<PendingPart>,
    /// What may still be writing a part that was given up.
    abandoned: Option<WriterThread>,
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
        self.frozen = Some(frozen);
    }

    pub fn thaw(&mut self, session: &Session) {
        self.ends.clear();
        self.frozen.take().into_iter().for_each(Frozen::resume);
        shared_files::withdraw(session);
        let _ = std::fs::remove_dir_all(session.directory().join(shared_files::SAVING));
    }

    /// Kills ranks that are frozen, which must not run beyond their snapshot.
    pub fn kill(&mut self) {
        self.frozen.take().into_iter().for_each(Frozen::kill);
    }

    pub fn part(&self) -> Option<&PendingPart> {
        self.part.as_ref()
    }

    pub fn begin_part(&mut self, session: &mut Session, request: BeginPart) -> Result<()> {
        self.drop_part();
        // The new part may get the old one's number, and so its names.
        let _ = self.abandoned.take().map(WriterThread::join);
        if session.spec().saves_itself() {
            shared_files::offer(session, request.to.token)?;
        }
        PendingPart::begin(session, request).map(|part| self.part = Some(part))
    }

    pub fn drop_part(&mut self) {
        self.abandoned = self.part.take().and_then(PendingPart::abandon).or(self.abandoned.take());
        self.kept = None;
    }

    pub fn settle(&self) -> Result<HostConnections> {
        self.frozen.as_ref().ok_or_else(out_of_turn)?.settle(&borrow(&self.ends))
    }

    /// `restored` has the ranks if they came from images, with the session directory that they know.
    pub fn save_images(
        &mut self,
        session: &mut Session,
        pairing: &Pairing,
        restored: Option<(&Restored, &std::path::Path)>,
        reply_to: ReplyTo,
    ) -> Result<Vec<String>> {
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
        let (frozen, ends) = (self.frozen.as_ref().ok_or_else(out_of_turn)?, borrow(&self.ends));
        let mut outside = self.part.as_mut().ok_or_else(out_of_turn)?.fill(|part| {
            part.put_bytes(record::DAEMON, std::mem::take(&mut self.daemon_record).into());
            part.put(record::KEEPER, &record)?;
            frozen.capture(&ends, &files, pairing, part, &mut session.progress(reply_to))
        })?;
        outside.truncate(MAX_OUTSIDE);
        Ok(outside)
    }

    pub fn save_files(&mut self, session: &mut Session, reply_to: ReplyTo) -> Result<()> {
        let root = session.directory().join(shared_files::SAVING);
        let shared = shared_files::take(session, true)?;
        self.part.as_mut().ok_or_else(out_of_turn)?.fill(|part| {
            saved_files::pack(&root, &self.savers, shared.as_deref(), part, &mut session.progress(reply_to))
        })
    }

    /// Returns the reply, unless [`Self::poll`] will give it.
    pub fn finish_part(&mut self, reply_to: ReplyTo) -> Result<Option<Reply>> {
        let finished = self.part.as_mut().ok_or_else(out_of_turn)?.finish(reply_to)?;
        Ok(finished.map(|finished| Reply::FinishPart(self.conclude(finished))))
    }

    /// Looks after the part, if there is one and the ranks run.
    pub fn poll(&mut self, session: &mut Session) {
        let part = self.part.as_mut().filter(|_| self.frozen.is_none());
        if let Some((reply_to, finished)) = part.and_then(|part| part.poll(session)) {
            let reply = finished.map(|finished| Reply::FinishPart(self.conclude(finished)).into());
            session.tell(&Notice::Reply(reply_to, reply.map_err(|error| Error::of_engine(WHAT, error))));
        }
    }

    fn conclude(&mut self, (part, kept): Finished) -> Part {
        (self.part, self.kept) = (None, kept.map(|kept| (kept, 0)));
        part
    }

    pub fn upload(&mut self, length: u64) -> Result<Bytes> {
        let (part, sent) = self.kept.as_mut().ok_or_else(out_of_turn)?;
        let mut piece = vec![0; length.min(part.length() - *sent) as usize];
        part.read_at(*sent, &mut piece)?;
        *sent += piece.len() as u64;
        self.kept.take_if(|(part, sent)| *sent == part.length());
        Ok(piece.into())
    }
}

fn borrow(ends: &[(u64, OwnedFd)]) -> Vec<(u64, BorrowedFd<'_>)> {
    ends.iter().map(|(label, end)| (*label, end.as_fd())).collect()
}
