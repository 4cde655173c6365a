//! Pages that a forked process still shares with its parent. They are stored once, and a restore shares them again by
//! forking the child from a parent that has its memory.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use sys::memory::{Memory, page_size};

use crate::blobs::push_extent;

/// How many bytes are compared at once.
const BATCH: u64 = 1 << 20;

/// The pages among `candidates` that hold the same bytes in child and parent. Without root, the kernel tells only that
/// a page is shared, and not with whom.
pub fn alike(candidates: &[Range<u64>], child: Memory, parent: Memory) -> io::Result<Vec<Range<u64>>> {
    let (mut alike, size, mut buffers) = (Vec::new(), page_size(), [Vec::new(), Vec::new()]);
    let files = [child.as_file()?, parent.as_file()?];
    for extent in candidates {
        for start in extent.clone().step_by(BATCH as usize) {
            for (buffer, file) in buffers.iter_mut().zip(&files) {
                buffer.resize(BATCH.min(extent.end - start) as usize, 0);
                file.read_exact_at(buffer, start)?;
            }
            let pages = buffers[0].chunks(size as usize).zip(buffers[1].chunks(size as usize));
            for (page, _) in
                (start..).step_by(size as usize).zip(pages).filter(|(_, (one, other))| one == other)
            {
                push_extent(&mut alike, page..page + size);
            }
        }
    }
    Ok(alike)
}

/// The parts of `extents` that are in none of `holes`. Both are in order, and do not overlap among themselves.
pub fn without(extents: &[Range<u64>], holes: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut rest = Vec::new();
    for extent in extents {
        let (mut start, first) = (extent.start, holes.partition_point(|hole| hole.end <= extent.start));
        for hole in holes[first..].iter().take_while(|hole| hole.start < extent.end) {
            rest.push(start..hole.start);
            start = hole.end;
        }
        rest.push(start..extent.end);
    }
    rest.retain(|range| !range.is_empty());
    rest
}

#[cfg(test)]
mod tests {
    #[test]
    fn holes_may_span_extents_and_touch_their_ends() {
        let rest = super::without(&[0..10, 20..30, 40..50], &[0..2, 5..22, 25..26, 40..50]);
        assert_eq!(rest, [2..5, 22..25, 26..30]);
    }
}
