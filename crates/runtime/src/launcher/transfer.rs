//! Moves the parts of a snapshot, and the journal, to and from the hosts that do not share their directory.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use journal::Journal;
use snapshot::PartSummary;
use wire::DaemonId;

use super::attempt::Attempt;
use super::steps::Halt;
use crate::checkpoint::{Answer, JournalPiece, Step, unshared_directory};
use crate::failure::Failure;

/// How much of their parts all hosts together have on the way, and the least and most for one.
const TRANSFER_BYTES: (u64, u64, u64) = (16 << 20, 64 << 10, 4 << 20);
/// What a piece of the journal takes besides its bytes, at most.
const PIECE_COST: u64 = 256;
/// The most parts that are moved at once, each with an open file.
const MAX_TRANSFERS: usize = 256;

impl Attempt<'_> {
    /// A follower's own daemon would refuse the steps, but a follower need not run that daemon.
    fn refuse_followers(&self, mut daemons: impl Iterator<Item = DaemonId>) -> Result<(), Failure> {
        daemons.find(|&daemon| self.spec.is_guest(daemon)).map_or(Ok(()), |daemon| {
            Err(Failure::of(&unshared_directory(), &self.spec.host_name(daemon), ""))
        })
    }

    /// Fetches the parts that `daemons` have kept, and makes them durable in `snapshot`.
    pub(super) async fn upload(
        &mut self,
        daemons: &[(DaemonId, PartSummary)],
        snapshot: &Path,
    ) -> Result<(), Halt> {
        self.refuse_followers(daemons.iter().map(|it| it.0))?;
        let failed = move |path: &Path| Failure::cannot(format!("write a part in {}", path.display()));
        for daemons in daemons.chunks(MAX_TRANSFERS) {
            let create = |path: &Path| File::options().write(true).create_new(true).mode(0o600).open(path);
            let (mut files, length) =
                (self.open_parts(daemons, snapshot, create).await?, piece_length(daemons));
            while !files.is_empty() {
                let round = self
                    .take_each(files.keys().map(|&daemon| (daemon, Step::Upload(length))).collect::<Vec<_>>())
                    .await?;
                let store = move || {
                    for (daemon, answer) in round.answers {
                        let (Answer::Piece(piece), Some(file)) = (answer, files.get_mut(&daemon)) else {
                            continue;
                        };
                        file.write_all(&piece)?;
                        if (piece.len() as u64) < length {
                            file.sync_all()?;
                            files.remove(&daemon);
                        }
                    }
                    Ok::<_, io::Error>(files)
                };
                let snapshot = snapshot.to_owned();
                files = self.offload(move || store().map_err(failed(&snapshot))).await?;
            }
        }
        Ok(())
    }

    /// Gives each daemon a step with a part of `snapshot`. One that cannot read the part there is sent it.
    pub(super) async fn take_with_parts(
        &mut self,
        parts: &[(DaemonId, PartSummary)],
        snapshot: &Path,
        step: fn(Option<PathBuf>, PartSummary) -> Step,
    ) -> Result<BTreeMap<DaemonId, Answer>, Halt> {
        let shared = parts.iter().map(|&(daemon, part)| (daemon, step(Some(snapshot.into()), part)));
        let mut answers = self.take_each(shared).await?.answers;
        let lacks = |(daemon, _): &(DaemonId, _)| matches!(answers.get(daemon), Some(Answer::Lacking));
        let lacking: Vec<_> = parts.iter().copied().filter(lacks).collect();
        self.download(&lacking, snapshot).await?;
        answers.extend(
            self.take_each(lacking.iter().map(|&(daemon, part)| (daemon, step(None, part)))).await?.answers,
        );
        Ok(answers)
    }

    async fn download(&mut self, daemons: &[(DaemonId, PartSummary)], snapshot: &Path) -> Result<(), Halt> {
        self.refuse_followers(daemons.iter().map(|it| it.0))?;
        for daemons in daemons.chunks(MAX_TRANSFERS) {
            let (mut files, length) =
                (self.open_parts(daemons, snapshot, |path| File::open(path)).await?, piece_length(daemons));
            while !files.is_empty() {
                let load = move || {
                    let read = |(&daemon, file): (&DaemonId, &File)| {
                        let mut piece = Vec::new();
                        file.take(length).read_to_end(&mut piece).map(|_| (daemon, Bytes::from(piece)))
                    };
                    let pieces = files
                        .iter()
                        .map(read)
                        .collect::<io::Result<BTreeMap<_, _>>>()
                        .map_err(Failure::cannot("read a part"))?;
                    files.retain(|daemon, _| pieces[daemon].len() as u64 == length);
                    Ok((files, pieces))
                };
                let pieces;
                (files, pieces) = self.offload(load).await?;
                self.take_each(pieces.into_iter().map(|(daemon, piece)| (daemon, Step::Download(piece))))
                    .await?;
            }
        }
        Ok(())
    }

    /// Sends `daemon` these files of the journal, named from its directory.
    pub(super) async fn download_journal(
        &mut self,
        daemon: DaemonId,
        journal: &Journal,
        mut files: Vec<PathBuf>,
    ) -> Result<(), Halt> {
        self.refuse_followers([daemon].into_iter())?;
        let mut open = None::<(PathBuf, File)>;
        while open.is_some() || !files.is_empty() {
            let directory = journal.path().to_owned();
            let load = move || {
                let (mut pieces, mut room) = (Vec::new(), TRANSFER_BYTES.2);
                while room > 0 {
                    let next =
                        || files.pop().map(|path| Ok((path.clone(), File::open(directory.join(path))?)));
                    let Some((path, file)) = open.take().map(io::Result::Ok).or_else(next).transpose()?
                    else {
                        break;
                    };
                    let (mut bytes, found) = (Vec::new(), file.metadata()?);
                    let length = (&file).take(room).read_to_end(&mut bytes)? as u64;
                    open = (length == room).then(|| (path.clone(), file));
                    room = room.saturating_sub(length + PIECE_COST);
                    pieces.push(JournalPiece {
                        path,
                        bytes: bytes.into(),
                        mode: found.mode(),
                        modified: found.modified()?,
                    });
                }
                io::Result::Ok((pieces, files, open))
            };
            let pieces;
            (pieces, files, open) =
                self.offload(|| load().map_err(Failure::cannot("read the journal"))).await?;
            self.take_each([(daemon, Step::DownloadJournal(pieces))]).await?;
        }
        Ok(())
    }

    async fn open_parts(
        &mut self,
        daemons: &[(DaemonId, PartSummary)],
        snapshot: &Path,
        open: fn(&Path) -> io::Result<File>,
    ) -> Result<BTreeMap<DaemonId, File>, Halt> {
        let paths: Vec<_> = daemons
            .iter()
            .map(|(daemon, part)| (*daemon, snapshot.join(format!("part-{}", part.host))))
            .collect();
        let open = move |(daemon, path): (_, PathBuf)| {
            Ok((daemon, open(&path).map_err(Failure::cannot(format!("open {}", path.display())))?))
        };
        self.offload(move || paths.into_iter().map(open).collect()).await
    }
}

fn piece_length(daemons: &[(DaemonId, PartSummary)]) -> u64 {
    let (all, least, most) = TRANSFER_BYTES;
    (all / daemons.len() as u64).clamp(least, most)
}
