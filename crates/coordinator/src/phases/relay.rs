//! Moves the parts of a snapshot, and the journal, to and from the hosts that do not share the checkpoint directory.

use journal::Share;
use proto::request::{Access, Download, DownloadJournal, Reply, Request, Source, Upload};
use proto::{Ask, Error};
use snapshot::PartSummary;
use wire::DaemonId;

use crate::attempt::{Attempt, PhaseError};
use crate::barrier::ask_each;
use crate::task::{AppendParts, OpenJournalFiles, ReadJournalFiles, ReadParts};

/// How much of their parts all hosts together have on the way.
const BYTES_FOR_ALL: u64 = 16 << 20;
/// The least and the most that one host has on the way.
const BYTES_FOR_ONE: (u64, u64) = (64 << 10, 4 << 20);
/// The most parts that are moved at once.
const MAX_TRANSFERS: usize = 256;

type Parts = [(DaemonId, PartSummary)];

fn piece_length(parts: &Parts) -> u64 {
    (BYTES_FOR_ALL / parts.len() as u64).clamp(BYTES_FOR_ONE.0, BYTES_FOR_ONE.1)
}

/// A follower's own daemon would refuse the requests, but a follower need not run that daemon.
fn refuse_followers(attempt: &Attempt<'_>, mut daemons: impl Iterator<Item = DaemonId>) -> Result<(), Error> {
    let spec = attempt.spec();
    let follower = daemons.find(|&daemon| spec.is_guest(daemon));
    follower.map_or(Ok(()), |daemon| Err(Error::unshared_directory().on(&spec.host_name(daemon))))
}

/// Fetches the parts that these daemons have kept, into the snapshot that is being taken. They are in order.
pub(super) async fn upload(attempt: &mut Attempt<'_>, parts: &Parts) -> Result<(), PhaseError> {
    refuse_followers(attempt, parts.iter().map(|&(daemon, _)| daemon))?;
    for parts in parts.chunks(MAX_TRANSFERS) {
        let (mut unfinished, length, mut offset) = (parts.to_vec(), piece_length(parts), 0);
        while !unfinished.is_empty() {
            let replies =
                ask_each(attempt, unfinished.iter().map(|&(daemon, _)| (daemon, Upload { length }))).await?;
            let mut pieces = Vec::new();
            for ((daemon, bytes), (_, part)) in replies.each.into_iter().zip(&unfinished) {
                if bytes.len() as u64 != length.min(part.bytes - offset) {
                    let error =
                        Error::failed("cannot save the job", "its part has another length than it said", "");
                    return Err(PhaseError::Hosts(vec![(daemon, error)]));
                }
                pieces.push((*part, bytes));
            }
            attempt.perform(AppendParts { pieces }).await?;
            offset += length;
            unfinished.retain(|(_, part)| part.bytes > offset);
        }
    }
    Ok(())
}

/// Gives each daemon a request about a part of snapshot `seq`. A daemon that cannot read its part is sent it.
pub(super) async fn ask_about_parts<T, R: Ask<Request, Reply, Reply = Access<T>>>(
    attempt: &mut Attempt<'_>,
    seq: u64,
    parts: &Parts,
    request: fn(Source) -> R,
) -> Result<Vec<(DaemonId, T)>, PhaseError> {
    let requests = |parts: &Parts, is_downloaded| {
        Vec::from_iter(
            parts.iter().map(|&(daemon, summary)| (daemon, request(Source { seq, summary, is_downloaded }))),
        )
    };
    let (mut replies, lacking) = split(ask_each(attempt, requests(parts, false)).await?.each);
    let parts =
        Vec::from_iter(parts.iter().copied().filter(|(daemon, _)| lacking.binary_search(daemon).is_ok()));
    download(attempt, seq, &parts).await?;
    replies.extend(require_access(ask_each(attempt, requests(&parts, true)).await?.each)?);
    Ok(replies)
}

/// The replies of the daemons that had what they needed, and the other daemons.
pub(super) fn split<T>(replies: Vec<(DaemonId, Access<T>)>) -> (Vec<(DaemonId, T)>, Vec<DaemonId>) {
    let (mut done, mut lacking) = (Vec::new(), Vec::new());
    for (daemon, reply) in replies {
        match reply {
            Access::Done(reply) => done.push((daemon, reply)),
            Access::Lacking => lacking.push(daemon),
        }
    }
    (done, lacking)
}

/// The replies of daemons that have been sent what they need.
pub(super) fn require_access<T>(
    replies: Vec<(DaemonId, Access<T>)>,
) -> Result<Vec<(DaemonId, T)>, PhaseError> {
    let (done, lacking) = split(replies);
    let error = |daemon| (daemon, Error::failed("cannot restart", "it lacks what it has been sent", ""));
    if lacking.is_empty() {
        Ok(done)
    } else {
        Err(PhaseError::Hosts(lacking.into_iter().map(error).collect()))
    }
}

async fn download(attempt: &mut Attempt<'_>, seq: u64, parts: &Parts) -> Result<(), PhaseError> {
    refuse_followers(attempt, parts.iter().map(|&(daemon, _)| daemon))?;
    for parts in parts.chunks(MAX_TRANSFERS) {
        let (mut unfinished, length, mut offset) = (parts.to_vec(), piece_length(parts), 0);
        while !unfinished.is_empty() {
            let parts = unfinished.iter().map(|&(_, part)| part).collect();
            let pieces = attempt.perform(ReadParts { seq, parts, offset, length }).await?;
            let mut are_full = Vec::from_iter(pieces.iter().map(|it| it.len() as u64 == length)).into_iter();
            let requests =
                unfinished.iter().zip(pieces).map(|(&(daemon, _), piece)| (daemon, Download { piece }));
            ask_each(attempt, requests).await?;
            offset += length;
            unfinished.retain(|_| are_full.next() == Some(true));
        }
    }
    Ok(())
}

/// Sends `daemon` the files of the journal that it needs for its `share`.
pub(super) async fn download_journal(
    attempt: &mut Attempt<'_>,
    daemon: DaemonId,
    share: Share,
) -> Result<(), PhaseError> {
    refuse_followers(attempt, [daemon].into_iter())?;
    attempt.perform(OpenJournalFiles { share }).await?;
    loop {
        let pieces = attempt.perform(ReadJournalFiles { length: BYTES_FOR_ONE.1 }).await?;
        if pieces.is_empty() {
            return Ok(());
        }
        ask_each(attempt, [(daemon, DownloadJournal { pieces })]).await?;
    }
}
