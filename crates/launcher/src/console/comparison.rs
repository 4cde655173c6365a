//! Compares a log with its copy, to find what going back to a mark takes out of it and puts into it. Changes nothing.

use std::fs::File;
use std::io;
use std::ops::Range;

use super::log::{Log, MAX_SEARCHED, Run};
use super::mark::{self, LAST_BYTES, Mark};

/// How much is compared or searched at once, and the longest unfinished line that is moved.
const CHUNK: u64 = 64 << 10;
/// A write that SIGKILL cuts short ends at a multiple of this.
const PAGE: u64 = 4096;
/// Fewer bytes than this, in a place that is not listed, may be anyone's.
const MIN_SEARCHED: u64 = 16;

#[derive(Debug)]
pub(super) struct Difference {
    /// The ranges of the log to take out, in order.
    pub surplus: Vec<Range<u64>>,
    /// The range of the copy that the log then lacks. It ends at the mark.
    pub missing: Range<u64>,
    /// Whether someone has moved the ranks' bytes within the log.
    pub is_edited: bool,
}

struct Comparison<'a> {
    log: &'a File,
    copy: &'a File,
    runs: Vec<Run>,
}

impl Difference {
    /// `mark` fits `copy`.
    pub fn of(log: &Log, copy: &File, mark: &Mark) -> io::Result<Self> {
        let (file, length, end) = (log.reopen()?, copy.metadata()?.len(), mark.length);
        let mut it = Comparison { log: &file, copy, runs: log.runs(length)? };
        it.find_last_write(end)?;
        let before: Vec<_> = it.within(end.saturating_sub(LAST_BYTES as u64)..end).collect();
        let last = before.last().filter(|run| run.copy.end == end);
        let (mut missing, mut cut_from, mut is_edited) = (end..end, end, false);
        match last {
            Some(last) if it.has_all(&before)? => {
                // Otherwise the lines that stay would come between the start of this one and its end.
                if length > end || file.metadata()?.len() > last.offset + last.length() {
                    cut_from = it.start_of_line(end)?;
                    missing.start = cut_from;
                }
            }
            _ => {
                let (present, offset) = it.prefix(end)?;
                is_edited = last.map_or(Ok(false), |last| it.has_elsewhere(last, offset))?;
                missing.start = if is_edited { end } else { present };
            }
        }
        Ok(Self { surplus: it.places(cut_from..length)?, missing, is_edited })
    }

    pub fn changes_log(&self) -> bool {
        !self.surplus.is_empty() || !self.missing.is_empty()
    }
}

impl Comparison<'_> {
    fn within(&self, range: Range<u64>) -> impl Iterator<Item = Run> {
        self.runs.iter().filter_map(move |run| run.within(range.clone()))
    }

    /// How much of the start of `run` the log has.
    fn present(&self, run: &Run) -> io::Result<u64> {
        let same = common_prefix((self.copy, run.copy.clone()), (self.log, run.offset))?;
        let end = run.offset + same;
        if same == run.length() || end.is_multiple_of(PAGE) || end == self.log.metadata()?.len() {
            return Ok(same);
        }
        // Another's line may begin as the ranks' next one would have.
        let start = same.saturating_sub(CHUNK);
        Ok(match memchr::memrchr(b'\n', &mark::read(self.log, run.offset + start..end)?) {
            Some(newline) => start + newline as u64 + 1,
            None if start == 0 => 0,
            None => same,
        })
    }

    /// Corrects the last run beyond `mark`, if another's write overtook the launcher's last and it was killed then.
    fn find_last_write(&mut self, mark: u64) -> io::Result<()> {
        let Some(run) = self.runs.last().and_then(|run| run.within(mark..u64::MAX)) else { return Ok(()) };
        // That write began with a line, or else where the two files first differ.
        for same in
            [self.present(&run)?, common_prefix((self.copy, run.copy.clone()), (self.log, run.offset))?]
        {
            let (copy, from) = (run.copy.start + same..run.copy.end, run.offset + same);
            if !(MIN_SEARCHED..MAX_SEARCHED).contains(&(run.length() - same)) {
                continue;
            }
            let window = mark::read(self.log, from..from + 2 * MAX_SEARCHED)?;
            if let Some(found) = memchr::memmem::find(&window, &mark::read(self.copy, copy.clone())?) {
                self.runs.last_mut().into_iter().for_each(|run| run.copy.end = copy.start);
                self.runs.push(Run { copy, offset: from + found as u64 });
                break;
            }
        }
        Ok(())
    }

    fn has_all(&self, runs: &[Run]) -> io::Result<bool> {
        runs.iter().try_fold(true, |all, run| Ok(all && self.present(run)? == run.length()))
    }

    /// How much of the copy's first `length` bytes the log has without a gap, and where in the log that ends.
    fn prefix(&self, length: u64) -> io::Result<(u64, u64)> {
        let (mut at, mut offset) = (0, 0);
        for run in self.within(0..length) {
            let present = if run.copy.start == at { self.present(&run)? } else { 0 };
            if present == 0 {
                break;
            }
            (at, offset) = (at + present, run.offset + present);
        }
        Ok((at, offset))
    }

    /// Where in the copy the line starts that is unfinished at `end`. Gives `end` if it cannot be moved.
    fn start_of_line(&self, end: u64) -> io::Result<u64> {
        let start = end.saturating_sub(CHUNK);
        let newline = memchr::memrchr(b'\n', &mark::read(self.copy, start..end)?);
        let start = newline.map_or(if start == 0 { 0 } else { end }, |newline| start + newline as u64 + 1);
        let runs: Vec<_> = self.within(start..end).collect();
        let is_there = runs.iter().map(Run::length).sum::<u64>() == end - start && self.has_all(&runs)?;
        Ok(if is_there { start } else { end })
    }

    /// Whether the log has the bytes of a short `run` anywhere from `offset` on.
    fn has_elsewhere(&self, run: &Run, mut offset: u64) -> io::Result<bool> {
        let mut wanted = mark::read(self.copy, run.copy.clone())?;
        // So few bytes might be the end of anyone's line.
        if wanted.len() < LAST_BYTES {
            wanted.insert(0, b'\n');
        }
        let mut window = vec![b'\n'];
        loop {
            let chunk = mark::read(self.log, offset..offset + CHUNK)?;
            offset += chunk.len() as u64;
            window.drain(..window.len().saturating_sub(wanted.len()));
            window.extend_from_slice(&chunk);
            let is_found = memchr::memmem::find(&window, &wanted).is_some();
            if is_found || chunk.is_empty() {
                return Ok(is_found);
            }
        }
    }

    /// Where the log has the bytes of this `range` of the copy.
    fn places(&self, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        let place = |run: Run| Ok(run.offset..run.offset + self.present(&run)?);
        let mut places = self.within(range).map(place).collect::<io::Result<Vec<_>>>()?;
        // Offsets come twice in a log that was emptied while the job ran.
        places.sort_by_key(|place| place.start);
        let mut end = 0;
        places.retain_mut(|place| {
            place.start = place.start.max(end);
            end = end.max(place.end);
            !place.is_empty()
        });
        Ok(places)
    }
}

/// For how many bytes a range of one file equals what another has from an offset on.
pub(super) fn common_prefix(
    (one, range): (&File, Range<u64>),
    (other, offset): (&File, u64),
) -> io::Result<u64> {
    let mut same = 0;
    loop {
        let ours = mark::read(one, range.start + same..range.end.min(range.start + same + CHUNK))?;
        let theirs = mark::read(other, offset + same..offset + same + ours.len() as u64)?;
        if ours.is_empty() || ours != theirs {
            return Ok(same + ours.iter().zip(&theirs).take_while(|(a, b)| a == b).count() as u64);
        }
        same += ours.len() as u64;
    }
}
