//! The keeper's part in saving and restoring: it alone may trace the ranks, and may wait for the disk.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bytes::Bytes;
use freeze::{Door, Findings, Frozen, LocalFiles, Nameplate, Pairing, Restored, Waits};
use plan::Rank;
use serde::{Deserialize, Serialize};
use snapshot::storage::Directory;
use snapshot::{PartReader, PartSummary, PartWriter};
use wire::Problem;

use super::{Keeping, Notice, number, saved_files};
use crate::checkpoint::{Answer, Destination, MAX_OUTSIDE, OpenFiles, Setback, Step, explain};
use crate::command::Command;
use crate::failure::problem;

/// The records that a part has beside the engine's.
const DAEMON_RECORD: &str = "daemon";
const KEEPER_RECORD: &str = "keeper";
/// A part that is coming from the launcher.
const DOWNLOAD: &str = "download";
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
/// How long an earlier life of the job on this machine gets to clear up.
const CLAIM_PATIENCE: Duration = Duration::from_secs(15);

type Result<T> = std::result::Result<T, freeze::Error>;

/// The keeper's share of a snapshot. Part of the snapshot format.
#[derive(Serialize, Deserialize)]
struct Record {
    #[serde(with = "wire::path")]
    session: PathBuf,
    /// What the ranks want removed at the end.
    registered: Vec<String>,
    command: Command,
}

/// What lasts from one step to the next.
#[derive(Default)]
pub(super) struct Checkpoints {
    frozen: Option<Frozen>,
    pub waits: Waits,
    /// What the ranks have made in `/dev/shm` under this keeper.
    pub shared_memory: Vec<OsString>,
    /// Copies of the daemon's ends of the ranks' streams and sockets, by the daemon's labels.
    pub ends: Vec<(u64, OwnedFd)>,
    /// Holds a part on its way to or from a launcher whose directory is not shared.
    scratch: Option<PathBuf>,
    transfer: Option<File>,
    examined: Option<(PartReader, Door)>,
    /// The names under which the examined part puts files.
    pub in_image: Vec<PathBuf>,
    /// Those under which it does so because the files are gone.
    pub remade: Vec<PathBuf>,
    restored: Option<Restored>,
    is_held: bool,
    /// The session directory that restored ranks know.
    old_session: Option<PathBuf>,
    /// Kept until the job's files are removed, since its next life here will use the same names.
    pub claim: Option<UnixDatagram>,
}

impl Checkpoints {
    /// Whether the ranks are being traced, so that waiting for any child would take the engine's events.
    pub fn is_tracing(&self) -> bool {
        self.frozen.is_some() || self.is_held
    }

    /// When a rank's timeout has to be ended.
    pub fn deadline(&self) -> Option<Instant> {
        self.waits.deadline().filter(|_| !self.is_tracing())
    }

    /// Kills ranks that are frozen, which must not run beyond their snapshot.
    pub fn abandon(&mut self) {
        self.frozen.take().into_iter().for_each(Frozen::kill);
        self.restored = None;
    }
}

impl Keeping<'_> {
    /// Marks this machine as the one where this host of the job runs, once no earlier life of it does.
    pub(super) fn claim(&mut self) -> std::result::Result<(), Problem> {
        let Some(host) = self.host.filter(|_| self.spec.is_savable && self.checkpoints.claim.is_none())
        else {
            return Ok(());
        };
        let name =
            format!("rankrun-host/{}/{}/{}", rustix::process::geteuid().as_raw(), self.spec.id, host.0);
        let deadline = Instant::now() + CLAIM_PATIENCE;
        loop {
            match SocketAddr::from_abstract_name(&name).and_then(|address| UnixDatagram::bind_addr(&address))
            {
                Ok(claim) => break self.checkpoints.claim = Some(claim),
                Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(5)),
                Err(_) => {
                    return Err(problem("cannot restart", "the job is still running there", "end it first"));
                }
            }
        }
        Ok(())
    }

    /// `record` is the daemon's word on what is to be saved. `door` is a listener, for examining.
    pub(super) fn take_step(&mut self, step: Step, record: Bytes, door: Option<OwnedFd>) {
        let (saving, restoring) = ("cannot save the job", "cannot restart");
        let (what, outcome) = match step {
            Step::Freeze => (saving, self.freeze()),
            Step::Settle => {
                (saving, self.frozen().and_then(|frozen| frozen.settle(&self.ends())).map(Answer::Settled))
            }
            Step::Count => (saving, Ok(Answer::Done)),
            Step::Save(to, pairing) => {
                (saving, self.write_part(to, |this, part| this.capture(part, &pairing, record)))
            }
            Step::Pack(to) => {
                (saving, self.write_part(to, |this, part| this.pack(part, &record).map(|()| Vec::new())))
            }
            Step::Upload(length) => (saving, self.upload(length)),
            Step::Thaw | Step::Wake => {
                self.checkpoints.ends.clear();
                self.checkpoints.frozen.take().into_iter().for_each(Frozen::resume);
                let _ = fs::remove_dir_all(self.leftovers.session().join(saved_files::SAVING));
                (saving, Ok(if matches!(step, Step::Wake) { Answer::Woken } else { Answer::Thawed }))
            }
            Step::Retire
            | Step::EmptyPipes
            | Step::Cue(_)
            | Step::Hurry
            | Step::Record(_)
            | Step::SyncFiles => {
                return;
            }
            Step::Look(_) | Step::PlanUndo(_) | Step::DownloadJournal(_) | Step::Undo | Step::KeepUndo => {
                let answer = self.take_undo_step(step);
                return self.tell(&Notice::Checkpoint(answer));
            }
            Step::Recheck(directories) => (restoring, self.recheck(&directories)),
            Step::Unpack(snapshot, summary) => (restoring, self.unpack(snapshot, &summary)),
            Step::Examine(snapshot, summary) => (restoring, self.examine(snapshot, &summary, door)),
            Step::Download(piece) => (restoring, self.download(&piece)),
            Step::Restore { nameplates, secret } => match self.claim() {
                Ok(()) => (restoring, self.restore(&nameplates, &secret)),
                Err(problem) => return self.tell(&Notice::Checkpoint(Err(Setback::Failed(problem)))),
            },
            Step::CutBack(keep_in, exempt) => (restoring, self.cut_back(&keep_in, &exempt)),
            Step::Release => {
                self.checkpoints.restored.iter_mut().for_each(|it| it.release(&self.checkpoints.waits));
                self.checkpoints.is_held = false;
                self.undoing.close();
                (restoring, Ok(Answer::Released))
            }
        };
        self.tell(&Notice::Checkpoint(outcome.map_err(|error| Setback::of(what, error))));
    }

    fn freeze(&mut self) -> Result<Answer> {
        self.reap();
        self.checkpoints.transfer = None;
        let ranks: Vec<_> = self.watch.ranks().map(|(rank, pid)| (rank.0, pid)).collect();
        let Checkpoints { frozen, restored, waits, .. } = &mut self.checkpoints;
        *frozen = Some(Frozen::stop(&ranks, restored.as_ref(), self.enrolment.is_some(), waits)?);
        Ok(Answer::Frozen)
    }

    fn frozen(&self) -> Result<&Frozen> {
        self.checkpoints.frozen.as_ref().ok_or_else(out_of_turn)
    }

    fn ends(&self) -> Vec<(u64, std::os::fd::BorrowedFd<'_>)> {
        self.checkpoints.ends.iter().map(|(label, end)| (*label, end.as_fd())).collect()
    }

    fn capture(&mut self, part: &mut PartWriter, pairing: &Pairing, record: Bytes) -> Result<Vec<String>> {
        let session =
            self.checkpoints.old_session.clone().unwrap_or_else(|| self.leftovers.session().to_owned());
        part.put_bytes(DAEMON_RECORD, record.into());
        let registered = self.leftovers.registered().iter().map(|path| path.display().to_string()).collect();
        part.put(
            KEEPER_RECORD,
            &Record { session: session.clone(), registered, command: Command::of(&self.spec) },
        )?;
        let ends: Vec<_> = self.checkpoints.ends.iter().map(|(label, end)| (*label, end.as_fd())).collect();
        let frozen = self.checkpoints.frozen.as_ref().ok_or_else(out_of_turn)?;
        let inherited =
            self.checkpoints.restored.iter().flat_map(|restored| restored.shared_memory.iter().cloned());
        let files = LocalFiles {
            private: vec![session],
            temporary: super::leftovers::temporary_directories(&self.spec),
            shared_memory: inherited.chain(self.checkpoints.shared_memory.iter().map(Into::into)).collect(),
        };
        frozen.capture(&ends, &files, pairing, part, &mut reporter(self.channel))
    }

    fn pack(&mut self, part: &mut PartWriter, ranks: &[u8]) -> Result<()> {
        let (root, ranks) = (
            self.leftovers.session().join(saved_files::SAVING),
            wire::decode(ranks).map_err(io::Error::other)?,
        );
        saved_files::pack(&root, &ranks, part, &mut reporter(self.channel))
    }

    fn unpack(&mut self, snapshot: Option<PathBuf>, summary: &PartSummary) -> Result<Answer> {
        let Some(part) = self.open_part(snapshot, summary)? else { return Ok(Answer::Lacking) };
        let ranks = self.spec.placement.ranks_on(self.host.ok_or_else(out_of_turn)?);
        let root = self.leftovers.session().join(saved_files::RESTORED);
        saved_files::unpack(&part, &ranks, &root, &mut reporter(self.channel)).map(|()| Answer::Done)
    }

    fn write_part(
        &mut self,
        to: Destination,
        fill: impl FnOnce(&mut Self, &mut PartWriter) -> Result<Vec<String>>,
    ) -> Result<Answer> {
        let (is_kept, host) = (!to.snapshot.join(to.token).exists(), self.host.ok_or_else(out_of_turn)?.0);
        let directory = if is_kept { self.scratch()? } else { to.snapshot };
        let write = |this: &mut Self| {
            let mut part = PartWriter::create(
                &Directory::at(&directory),
                &format!("part-{host}"),
                host,
                to.compression,
            )?;
            let mut outside = fill(this, &mut part)?;
            outside.truncate(MAX_OUTSIDE);
            Ok(Answer::Saved { summary: part.finish()?, is_kept, outside })
        };
        let outcome = write(self);
        if is_kept {
            // From here on it lasts only as long as it is open.
            let path = directory.join(format!("part-{host}"));
            self.checkpoints.transfer = File::open(&path).ok().filter(|_| outcome.is_ok());
            let _ = fs::remove_file(path);
        }
        outcome
    }

    fn upload(&mut self, length: u64) -> Result<Answer> {
        let mut piece = Vec::new();
        self.checkpoints.transfer.as_ref().ok_or_else(out_of_turn)?.take(length).read_to_end(&mut piece)?;
        self.checkpoints.transfer.take_if(|_| (piece.len() as u64) < length);
        Ok(Answer::Piece(piece.into()))
    }

    fn download(&mut self, piece: &[u8]) -> Result<Answer> {
        let file = match self.checkpoints.transfer.take() {
            Some(file) => file,
            None => {
                let path = self.scratch()?.join(DOWNLOAD);
                File::options().write(true).create_new(true).mode(0o600).open(path)?
            }
        };
        self.checkpoints.transfer.insert(file).write_all(piece)?;
        Ok(Answer::Done)
    }

    pub(super) fn scratch(&mut self) -> Result<PathBuf> {
        if let Some(scratch) = &self.checkpoints.scratch {
            return Ok(scratch.clone());
        }
        let scratch = self.leftovers.make_scratch()?;
        self.own(scratch.clone());
        Ok(self.checkpoints.scratch.insert(scratch).clone())
    }

    fn own(&mut self, path: PathBuf) {
        self.tell(&Notice::Created(path.clone()));
        self.leftovers.own(path);
    }

    /// The part in `snapshot` if this host can read it there, or else the one that was downloaded.
    fn open_part(&mut self, snapshot: Option<PathBuf>, summary: &PartSummary) -> Result<Option<PartReader>> {
        if let Some(snapshot) = snapshot {
            // The launcher has opened it, so a failure is not the part's.
            return Ok(PartReader::open(
                &Directory::at(&snapshot),
                &format!("part-{}", summary.host),
                summary,
            )
            .ok());
        }
        let (scratch, _) = (self.scratch()?, self.checkpoints.transfer.take());
        let part = PartReader::open(&Directory::at(&scratch), DOWNLOAD, summary)?;
        fs::remove_file(scratch.join(DOWNLOAD))?;
        Ok(Some(part))
    }

    fn examine(
        &mut self,
        snapshot: Option<PathBuf>,
        summary: &PartSummary,
        door: Option<OwnedFd>,
    ) -> Result<Answer> {
        let Some(part) = self.open_part(snapshot, summary)? else { return Ok(Answer::Lacking) };
        // A host that has joined the job runs only what its own command line says.
        if let Some(contrast) = part.get::<Record>(KEEPER_RECORD)?.command.contrast(&Command::of(&self.spec))
        {
            let why = format!("its part of the snapshot is for another command line\n  {contrast}");
            return Err(freeze::Error::Unfit { why, help: "give the saved one" });
        }
        let mut findings = freeze::check(&part)?;
        self.checkpoints.in_image = std::mem::take(&mut findings.in_image);
        self.checkpoints.remade = std::mem::take(&mut findings.remade);
        let door = Door::new(&part, TcpListener::from(door.ok_or_else(out_of_turn)?))?;
        let nameplate = door.nameplate();
        self.checkpoints.examined = Some((part, door));
        Ok(Answer::Examined(nameplate, open_files(findings)))
    }

    fn recheck(&self, directories: &[OsString]) -> Result<Answer> {
        // Another host may have changed them, and NFS goes by the names that it knows until it is asked.
        directories.iter().for_each(|directory| drop(sys::stat::Stat::fresh(directory.as_ref())));
        let findings = self.checkpoints.examined.as_ref().map(|(part, _)| freeze::check(part)).transpose()?;
        Ok(Answer::Rechecked(open_files(findings.unwrap_or_default())))
    }

    fn restore(&mut self, nameplates: &[Nameplate], secret: &[u8]) -> Result<Answer> {
        let (part, door) = self.checkpoints.examined.take().ok_or_else(out_of_turn)?;
        let Record { session, registered, .. } = part.get(KEEPER_RECORD)?;
        // Known before they exist, in case this process is killed while it makes them.
        for path in registered.into_iter().chain([session.display().to_string()]) {
            self.tell(&Notice::Registered(path.clone()));
            self.leftovers.add(path);
        }
        let record = Bytes::copy_from_slice(part.bytes(DAEMON_RECORD)?);
        let (files, mut progress) = (self.enrolment.as_deref(), reporter(self.channel));
        let mut restored = freeze::restore(&part, door, nameplates, secret, files, &mut progress)?;
        drop(progress);
        restored.created.iter().for_each(|path| self.own(path.clone()));
        self.watch.spare(restored.init());
        for &(rank, pid) in &restored.ranks {
            self.watch.add(pid, Rank(rank));
            self.spawner.iter().for_each(|spawner| spawner.bind(Rank(rank), pid));
        }
        self.channel.queue_labelled(std::mem::take(&mut restored.ours), Notice::Ends);
        self.tell(&Notice::Restored(
            record,
            session.clone(),
            restored.ranks.iter().map(|&(rank, pid)| (Rank(rank), number(pid))).collect(),
        ));
        let checkpoints = &mut self.checkpoints;
        (checkpoints.restored, checkpoints.is_held, checkpoints.old_session) =
            (Some(restored), true, Some(session));
        Ok(Answer::Done)
    }

    fn cut_back(&mut self, keep_in: &Path, exempt: &[PathBuf]) -> Result<Answer> {
        let is_shared = self.checkpoints.scratch.is_none();
        let at_home = super::undoing::cut_off_at_home().filter(|_| !is_shared);
        let restored = self.checkpoints.restored.as_mut().ok_or_else(out_of_turn)?;
        let cuts = restored.cut_back(at_home.as_deref().unwrap_or(keep_in), exempt)?;
        let describe = |cut: &freeze::Cut| {
            format!(
                "{}, whose last {} bytes are kept as {}",
                cut.file.display(),
                cut.bytes,
                cut.kept_as.display()
            )
        };
        Ok(Answer::Cut(cuts.iter().map(describe).collect()))
    }
}

fn open_files(Findings { unusable, changed_in_place, grown, .. }: Findings) -> OpenFiles {
    let is_linked = |path: &&PathBuf| sys::stat::Stat::of(path).is_ok_and(|stat| stat.links > 1);
    OpenFiles {
        linked: unusable.iter().map(|(path, _)| path).filter(is_linked).map(Into::into).collect(),
        unusable: unusable
            .into_iter()
            .map(|(path, error)| (path.into(), Setback::Outdated(explain("cannot restart", error))))
            .collect(),
        changed_in_place: changed_in_place
            .into_iter()
            .map(|(path, is_input)| (path.into(), is_input))
            .collect(),
        grown: grown.into_iter().map(|(path, _)| path.into()).collect(),
    }
}

/// Passes the engine's progress on to the daemon, now and then.
pub(super) fn reporter(channel: &mut super::Channel) -> impl FnMut(u64, u64) {
    let mut last = Instant::now();
    move |done, total| {
        if last.elapsed() >= PROGRESS_INTERVAL && channel.flush().is_ok() && channel.is_flushed() {
            last = Instant::now();
            channel.queue(&Notice::Checkpoint(Ok(Answer::Progress(done, total))), Vec::new());
            let _ = channel.flush();
        }
    }
}

fn out_of_turn() -> freeze::Error {
    io::Error::other("a step came out of turn").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_keepers_and_the_engines_records_of_format_1_are_read() {
        let (_, part) = crate::sample::open();
        let record: Record = part.get(KEEPER_RECORD).unwrap();
        assert!(record.session.starts_with("/tmp") && record.command.to_string().ends_with("bash rank"));
        // They are understood as far as to find that this is another machine, or lacks the job's file.
        let verdict = freeze::check(&part).map(|findings| findings.unusable.len());
        assert!(matches!(verdict, Err(freeze::Error::Unfit { .. }) | Ok(1..)), "{verdict:?}");
    }

    #[test]
    fn every_stored_record_of_a_keeper_is_read_whole() {
        samples::assert_compatible::<Record>(KEEPER_RECORD);
    }
}
