//! A rank's directory in a snapshot that the program writes: its files, and the messages that were on their way.
//!
//! Part of the snapshot format.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use hub::frame;
use hub::protocol::{FIRST_TOOL, Request};
use plan::Rank;
use serde::{Deserialize, Serialize};

use crate::Message;
use crate::line::Line;
use crate::outbox::Parcel;
use crate::state::State;

const MESSAGES: &str = "messages";

#[derive(Serialize, Deserialize)]
struct Stowed {
    unread: Vec<Message>,
    /// Each with its receiver, unless that is every rank, and its tag.
    unsent: Vec<(Option<Rank>, u32, Bytes)>,
}

/// The directory that the program sees.
pub(crate) fn files_in(directory: &Path) -> PathBuf {
    directory.join("files")
}

pub(crate) fn make_empty(files: &Path) -> io::Result<()> {
    match fs::remove_dir_all(files) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => fs::create_dir_all(files),
    }
}

/// Nothing can be removed from a read-only directory, such as the copy of one. Directories' modes are not saved.
pub(crate) fn make_removable(files: &Path) {
    let mut unvisited = Vec::from_iter((!files.is_symlink()).then(|| files.to_owned()));
    while let Some(directory) = unvisited.pop() {
        let _ = fs::set_permissions(&directory, fs::Permissions::from_mode(0o700));
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        unvisited.extend(entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir())).map(|it| it.path()));
    }
}

pub(crate) fn stow(line: &Line, directory: &Path) -> io::Result<()> {
    let stowed = {
        let state = line.lock();
        let unsent = state.outbox.unsent().filter(|parcel| parcel.to.is_none_or(|to| to.0 < FIRST_TOOL));
        let payload =
            |parcel: &Parcel| Bytes::copy_from_slice(&parcel.frame[parcel.frame.len() - parcel.length..]);
        Stowed {
            unread: state.inbox.unread(),
            unsent: unsent.map(|it| (it.to, it.tag, payload(it))).collect(),
        }
    };
    let mut file = BufWriter::new(File::create(directory.join(MESSAGES))?);
    rmp_serde::encode::write_named(&mut file, &stowed).map_err(io::Error::other)?;
    file.flush()
}

pub(crate) fn unstow(state: &mut State, directory: &Path) -> io::Result<()> {
    let Stowed { unread, unsent } =
        rmp_serde::from_slice(&fs::read(directory.join(MESSAGES))?).map_err(io::Error::other)?;
    for Message { source, tag, data } in unread {
        if source >= FIRST_TOOL {
            state.ends.lose_tool(Rank(source));
        }
        state.inbox.arrive(Rank(source), tag, data, false, &mut state.unwritten);
    }
    for (to, tag, data) in unsent {
        let frame = frame::whole(&Request::Send { to, tag }, &[&data]);
        let parcel = Parcel { to, tag, frame, length: data.len(), receipt: Default::default() };
        state.outbox.push(parcel, &mut state.ends, &mut state.unwritten);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_stored_file_of_messages_is_read_whole() {
        samples::assert_compatible::<Stowed>(MESSAGES);
    }
}
