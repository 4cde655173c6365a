//! This executable, as something to recognise on another host or to send there.

use std::cell::OnceCell;
use std::fs::File;
use std::io::{self, Read};

use elf::ElfStream;
use elf::endian::AnyEndian;
use elf::note::Note;
use proto::Error;
use proto::text::quoted;
use ring::digest;
use tokio::io::{AsyncWrite, AsyncWriteExt};

/// Opens even after the file has been replaced or removed.
pub const SELF: &str = "/proc/self/exe";
const PIECE_BYTES: usize = 64 << 10;

/// Names this build: by the hash that the linker has left in the executable, or else by one of all of it.
pub fn build_id() -> io::Result<String> {
    match linkers_id(File::open(SELF)?) {
        Some(id) => Ok(id),
        None => Ok(blake3::Hasher::new().update_reader(File::open(SELF)?)?.finalize().to_string()),
    }
}

fn linkers_id(executable: File) -> Option<String> {
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(executable).ok()?;
    let section = *elf.section_header_by_name(".note.gnu.build-id").ok()??;
    let mut notes = elf.section_data_as_notes(&section).ok()?;
    notes.find_map(|note| if let Note::GnuBuildId(id) = note { Some(hex::encode(id.0)) } else { None })
}

/// Remembers the executable's SHA-256. That is slower than the build's id, and only a host that lacks the
/// build needs it: a shell can check it without running what it checks.
#[derive(Default)]
pub struct Binary(OnceCell<String>);

impl Binary {
    /// The line that tells the remote script what to expect.
    pub(super) fn describe(&self) -> io::Result<&str> {
        if let Some(known) = self.0.get() {
            return Ok(known);
        }
        let (mut file, mut sum, mut piece) =
            (File::open(SELF)?, digest::Context::new(&digest::SHA256), vec![0; PIECE_BYTES]);
        while let length @ 1.. = file.read(&mut piece)? {
            sum.update(&piece[..length]);
        }
        let description = format!("{} {}\n", hex::encode(sum.finish()), file.metadata()?.len());
        Ok(self.0.get_or_init(|| description))
    }

    pub(super) async fn send(to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let (mut file, mut piece) = (File::open(SELF)?, vec![0; PIECE_BYTES]);
        while let length @ 1.. = file.read(&mut piece)? {
            to.write_all(&piece[..length]).await?;
        }
        Ok(())
    }

    /// Whether it can run on a host whose `uname -m` prints `machine`.
    pub(super) fn check_machine(machine: &str) -> Result<(), Error> {
        let here = rustix::system::uname().machine().to_string_lossy().into_owned();
        if machine == here {
            return Ok(());
        }
        let why = format!("its CPU is {machine:.40}, and this rankrun is built for {here}");
        Err(Error::cannot_start_daemon(why)
            .help("start the job from a host of the same architecture, with a rankrun built for it"))
    }
}

/// Explains the word with which the remote script gave up.
pub(super) fn failure(word: &str, errors: &[u8]) -> Error {
    let (why, help) = match word {
        "unrunnable" => (
            "this rankrun does not run there; its C library may be too old",
            "build rankrun on the oldest system among the hosts",
        ),
        "unchecked" => (
            "it lacks this build of rankrun, and has no sha256sum to check a copy with",
            "install coreutils there, or this rankrun at the same path as here",
        ),
        _ => (
            "it lacks this build of rankrun, and has no directory that can hold a program and run it",
            "install this rankrun there at the same path as here, or make room in ~/.cache or /tmp",
        ),
    };
    Error::cannot_start_daemon(format!("{why}{}", quoted(errors))).help(help)
}
