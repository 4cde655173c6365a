//! The keeper's part in a restart: it checks this host's part, and rebuilds the ranks from it or unpacks their files.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use freeze::{Findings, Restored, Waits};
use netvirt::{Resolver, ResolverInfo};
use plan::Rank;
use proto::request::{Access, Examined, OpenFiles, OutputFile, Restore, SHARED_FILES, Source};
use proto::{CommandLine, Error, Kind};
use snapshot::PartReader;
use snapshot::storage::Directory;
use sys::seccomp::Enrolment;

use super::messages::Notice;
use super::record::{self, Record};
use super::session::{Session, out_of_turn};
use super::{saved_files, shared_files};
use crate::reply::ReplyTo;

pub(super) const WHAT: &str = "cannot restart";
/// In the scratch directory, a part that is coming from the launcher.
const DOWNLOAD: &str = "download";

type Result<T> = std::result::Result<T, freeze::Error>;

/// What lasts from one step of a restart to the next, and what the restored ranks need from then on.
#[derive(Default)]
pub(super) struct Restorer {
    download: Option<File>,
    examined: Option<(PartReader, Resolver)>,
    /// The names under which the examined part puts files.
    in_image: Vec<PathBuf>,
    /// The names under which it does so because the files are gone.
    remade: Vec<PathBuf>,
    /// Stale temporary files, which go just before the restore.
    superseded: Vec<PathBuf>,
    /// With the session directory that the ranks know.
    restored: Option<(Restored, PathBuf)>,
    /// Whether they are rebuilt, and not yet released.
    is_holding: bool,
}

impl Restorer {
    pub fn is_holding(&self) -> bool {
        self.is_holding
    }

    pub fn restored(&self) -> Option<(&Restored, &Path)> {
        self.restored.as_ref().map(|(restored, session)| (restored, session.as_path()))
    }

    /// The files that the restore will make, and those of them that it makes only because they are gone.
    pub fn files_in_image(&self) -> (&[PathBuf], &[PathBuf]) {
        (&self.in_image, &self.remade)
    }

    pub fn download(&mut self, session: &mut Session, piece: &[u8]) -> Result<()> {
        let file = match self.download.take() {
            Some(file) => file,
            None => File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(session.scratch()?.join(DOWNLOAD))?,
        };
        Ok(self.download.insert(file).write_all(piece)?)
    }

    fn open(&mut self, session: &mut Session, source: &Source) -> Result<Option<PartReader>> {
        if !source.is_downloaded {
            // The launcher has opened the part, so a failure is not the part's.
            let storage = session.storage().ok();
            return Ok(storage.and_then(|it| PartReader::open(&*it, source.seq, &source.summary).ok()));
        }
        let (scratch, _) = (session.scratch()?, self.download.take());
        let part = PartReader::open_bundle(&Directory::at(&scratch), DOWNLOAD, source.seq, &source.summary)?;
        std::fs::remove_file(scratch.join(DOWNLOAD))?;
        Ok(Some(part))
    }

    pub fn unpack(
        &mut self,
        session: &mut Session,
        source: &Source,
        reply_to: ReplyTo,
    ) -> Result<Access<bool>> {
        let Some(part) = self.open(session, source)? else { return Ok(Access::Lacking) };
        if part.bytes(SHARED_FILES).is_ok() {
            return Ok(Access::Done(false));
        }
        let ranks = session.spec().job.placement.ranks_on(session.host()?);
        let root = session.directory().join(shared_files::RESTORED);
        saved_files::unpack(&part, &ranks, &root, &mut session.progress(reply_to))
            .map(|()| Access::Done(true))
    }

    pub fn fill_pool(
        &mut self,
        session: &mut Session,
        source: &Source,
        reply_to: ReplyTo,
    ) -> Result<Access<()>> {
        let Some(part) = self.open(session, source)? else { return Ok(Access::Lacking) };
        let pool = shared_files::pool(session, source.seq);
        saved_files::unpack_all(&part, &pool, &mut session.progress(reply_to)).map(Access::Done)
    }

    pub fn examine(
        &mut self,
        session: &mut Session,
        source: &Source,
        listener: Option<OwnedFd>,
    ) -> Result<Access<Examined>> {
        let Some(part) = self.open(session, source)? else { return Ok(Access::Lacking) };
        // A host that has joined the job runs only what its own command line says.
        let saved = part.get::<Record>(record::KEEPER)?.command;
        if let Some(contrast) = saved.contrast(&CommandLine::of(&session.spec().job)) {
            let why = format!("its part of the snapshot is for another command line\n{contrast}");
            return Err(freeze::Error::Unfit { why, help: "give the saved one" });
        }
        let mut findings = freeze::check(&part)?;
        // Where several hosts share this machine, an older file of that name may be another's.
        let (machines, own) = (session.spec().machines(), session.spec().machine(session.host()?));
        if machines.iter().filter(|machine| machine.name.eq_ignore_ascii_case(&own.name)).count() == 1
            && session.spec().attempt.aliases.is_empty()
        {
            self.superseded = std::mem::take(&mut findings.superseded);
            findings.remade.extend(self.superseded.iter().cloned());
        }
        (self.in_image, self.remade) =
            (std::mem::take(&mut findings.in_image), std::mem::take(&mut findings.remade));
        let resolver = Resolver::new(&part, TcpListener::from(listener.ok_or_else(out_of_turn)?))?;
        let info = wire::encode(&resolver.info());
        self.examined = Some((part, resolver));
        Ok(Access::Done(Examined { resolver: info, files: open_files(findings) }))
    }

    pub fn recheck(&self, directories: &[OsString]) -> Result<OpenFiles> {
        // Another host may have changed them, and NFS goes by the names that it knows until it is asked.
        directories.iter().for_each(|directory| drop(sys::stat::Stat::fresh(directory.as_ref())));
        let findings = self.examined.as_ref().map(|(part, _)| freeze::check(part)).transpose()?;
        Ok(open_files(findings.unwrap_or_default()))
    }

    /// Rebuilds the ranks, stopped, and hands their streams and sockets to the daemon.
    pub fn restore(
        &mut self,
        session: &mut Session,
        Restore { resolvers, secret }: &Restore,
        enrolment: Option<&Enrolment>,
        reply_to: ReplyTo,
    ) -> Result<&Restored> {
        let (part, resolver) = self.examined.take().ok_or_else(out_of_turn)?;
        self.superseded.drain(..).for_each(|path| drop(std::fs::remove_file(path)));
        let resolvers =
            resolvers.iter().map(|resolver| wire::decode::<ResolverInfo>(resolver).map_err(io::Error::other));
        let resolvers = resolvers.collect::<io::Result<Vec<_>>>()?;
        let Record { session: directory, registered, .. } = part.get(record::KEEPER)?;
        // Known before they exist, in case this process is killed while it makes them.
        for path in registered.into_iter().chain([directory.display().to_string()]) {
            session.tell(&Notice::Registered(path.clone()));
            session.cleanup().add(path);
        }
        let daemon_record = Bytes::copy_from_slice(part.bytes(record::DAEMON)?);
        let mut restored =
            freeze::restore(&part, resolver, &resolvers, secret, enrolment, &mut session.progress(reply_to))?;
        restored.created.iter().for_each(|path| session.own(path.clone()));
        session.channel().queue_labelled(std::mem::take(&mut restored.ours), Notice::Descriptors);
        let pids = restored.ranks.iter().map(|&(rank, pid)| (Rank(rank), super::number(pid))).collect();
        session.tell(&Notice::Restored(daemon_record, directory.clone().into(), pids));
        self.is_holding = true;
        Ok(&self.restored.insert((restored, directory)).0)
    }

    pub fn release(&mut self, waits: &Waits) {
        self.restored.iter_mut().for_each(|(restored, _)| restored.release(waits));
        self.is_holding = false;
    }
}

fn open_files(Findings { unusable, changed_in_place, outputs, .. }: Findings) -> OpenFiles {
    let is_linked = |path: &&PathBuf| sys::stat::Stat::of(path).is_ok_and(|stat| stat.links > 1);
    let outdated = |error| Error::of_engine(WHAT, error).of_kind(Kind::Outdated);
    OpenFiles {
        linked: unusable.iter().map(|(path, _)| path).filter(is_linked).map(Into::into).collect(),
        unusable: unusable.into_iter().map(|(path, error)| (path.into(), outdated(error))).collect(),
        changed_in_place: changed_in_place
            .into_iter()
            .map(|(path, is_input)| (path.into(), is_input))
            .collect(),
        outputs: outputs.into_iter().filter_map(|(path, length)| output_file(path, length).ok()).collect(),
    }
}

fn output_file(path: PathBuf, saved_length: u64) -> io::Result<OutputFile> {
    let (now, is_on_disk) = (sys::stat::Stat::fresh(&path)?, journal::is_on_disk(&path)?);
    Ok(OutputFile {
        path: path.into(),
        saved_length,
        length: now.size,
        inode: now.identity.inode,
        is_on_disk,
    })
}
