//! Reads files of the journal piece by piece, for a host that does not share it.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use journal::Journal;
use proto::request::JournalPiece;

/// What a piece takes besides its bytes, at most.
const PIECE_COST: u64 = 256;

pub(super) struct JournalFiles {
    directory: PathBuf,
    /// Named from that directory.
    unread: Vec<PathBuf>,
    begun: Option<(PathBuf, File)>,
}

impl JournalFiles {
    pub fn new(journal: &Journal, files: Vec<PathBuf>) -> Self {
        Self { directory: journal.path().into(), unread: files, begun: None }
    }

    /// Gives about `room` more bytes, or nothing at the end.
    pub fn read(&mut self, mut room: u64) -> io::Result<Vec<JournalPiece>> {
        let mut pieces = Vec::new();
        while room > 0
            && let Some((path, file)) = self.next_file()?
        {
            let (mut bytes, found) = (Vec::new(), file.metadata()?);
            let length = (&file).take(room).read_to_end(&mut bytes)? as u64;
            self.begun = (length == room).then(|| (path.clone(), file));
            room = room.saturating_sub(length + PIECE_COST);
            let (mode, modified) = (found.mode(), found.modified()?);
            pieces.push(JournalPiece { path: path.into(), bytes: bytes.into(), mode, modified });
        }
        Ok(pieces)
    }

    fn next_file(&mut self) -> io::Result<Option<(PathBuf, File)>> {
        let open = |path: PathBuf| File::open(self.directory.join(&path)).map(|file| (path, file));
        self.begun.take().map(Ok).or_else(|| self.unread.pop().map(open)).transpose()
    }
}
