//! Takes ranges out of a log in place, since the shell and others hold it open.
//!
//! The log is cut at the first range, and the bytes that stay are appended again. Meanwhile a file beside the copy
//! holds them, so that a launcher that is killed halfway loses none.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::comparison::common_prefix;
use super::log::Log;
use super::mark::{self, Slice};

/// Has a [`Header`], and then the bytes that stay.
const STAYING: &str = "staying";
const DRAFT: &str = "staying.draft";
const HEADER_BYTES: u64 = 48;
/// The most that is carried over of what others append while the bytes that stay are put aside.
const MAX_LATE: u64 = 16 << 20;
/// The most that is appended in one write.
const MAX_WRITE: u64 = 4 << 20;

/// The part of the log that is cut off, and its hash.
struct Header(Range<u64>, [u8; 32]);

/// Takes `ranges`, which are in order, out of the log.
pub(super) fn excise(log: &Log, ranges: &[Range<u64>]) -> io::Result<()> {
    let Some(first) = ranges.first() else { return Ok(()) };
    let mut file = log.reopen()?;
    let length = file.metadata()?.len();
    let staying = put_aside(log, &file, ranges, length)?;
    let late = mark::read(&file, length..file.metadata()?.len().min(length + MAX_LATE))?;
    file.set_len(first.start)?;
    if let Some(staying) = &staying {
        append(staying, HEADER_BYTES, &file)?;
    }
    file.write_all(&late)?;
    file.sync_data()?;
    staying.map_or(Ok(()), |_| discard(log))
}

fn discard(log: &Log) -> io::Result<()> {
    std::fs::remove_file(log.directory.join(STAYING)).and_then(|()| log.push(&[STAYING]))
}

/// Appends `staying` from offset `from` on. Each write ends with a line, since others may write between two.
fn append(staying: &File, mut from: u64, mut log: &File) -> io::Result<()> {
    loop {
        let bytes = mark::read(staying, from..from + MAX_WRITE)?;
        if (bytes.len() as u64) < MAX_WRITE {
            return log.write_all(&bytes);
        }
        let length = memchr::memrchr(b'\n', &bytes).map_or(bytes.len(), |newline| newline + 1);
        log.write_all(&bytes[..length])?;
        from += length as u64;
    }
}

/// Makes the bytes between and behind `ranges` durable, if there are any.
pub(super) fn put_aside(
    log: &Log,
    file: &File,
    ranges: &[Range<u64>],
    length: u64,
) -> io::Result<Option<File>> {
    let ends = ranges.iter().skip(1).map(|range| range.start).chain([length]);
    let gaps = Vec::from_iter(ranges.iter().zip(ends).map(|(range, end)| range.end..end));
    let Some(first) = ranges.first().filter(|_| gaps.iter().any(|gap| !gap.is_empty())) else {
        return Ok(None);
    };
    let mut draft = log.create(DRAFT)?;
    draft.set_len(0)?;
    let cut = first.start..length;
    draft.write_all(&[&cut.start.to_le_bytes()[..], &cut.end.to_le_bytes(), &hash(file, cut)?].concat())?;
    gaps.into_iter().try_for_each(|gap| io::copy(&mut Slice(file, gap), &mut draft).map(drop))?;
    draft.sync_data()?;
    std::fs::rename(log.directory.join(DRAFT), log.directory.join(STAYING))?;
    log.push(&[STAYING])?;
    File::open(&log.directory)?.sync_all().map(|()| Some(draft))
}

pub(super) fn is_unfinished(log: &Log) -> bool {
    log.directory.join(STAYING).exists()
}

/// Gives the log back the bytes that an removal had put aside when its launcher was killed.
pub(super) fn finish(log: &Log) -> io::Result<()> {
    let Some(staying) = log.open(STAYING)? else { return Ok(()) };
    let (Header(cut, its_hash), file) = (Header::read(&staying)?, log.reopen()?);
    let was_emptied = file.metadata()?.len() < cut.start;
    if !was_emptied && hash(&file, cut.clone())? != its_hash {
        let done = common_prefix((&staying, HEADER_BYTES..u64::MAX), (&file, cut.start))?;
        let is_whole = HEADER_BYTES + done == staying.metadata()?.len();
        // Behind another's lines, the line that was being appended begins anew.
        let done = if is_whole || cut.start + done == file.metadata()?.len() {
            done
        } else {
            let start = done.saturating_sub(MAX_LATE);
            let appended = mark::read(&file, cut.start + start..cut.start + done)?;
            memchr::memrchr(b'\n', &appended).map_or(start, |newline| start + newline as u64 + 1)
        };
        append(&staying, HEADER_BYTES + done, &file)?;
        file.sync_data()?;
    }
    discard(log)
}

impl Header {
    fn read(file: &File) -> io::Result<Self> {
        let (mut start, mut end, mut hash) = ([0; 8], [0; 8], [0; 32]);
        file.read_exact_at(&mut start, 0)?;
        file.read_exact_at(&mut end, 8)?;
        file.read_exact_at(&mut hash, 16)?;
        Ok(Self(u64::from_le_bytes(start)..u64::from_le_bytes(end), hash))
    }
}

fn hash(file: &File, range: Range<u64>) -> io::Result<[u8; 32]> {
    Ok(blake3::Hasher::new().update_reader(Slice(file, range))?.finalize().into())
}
