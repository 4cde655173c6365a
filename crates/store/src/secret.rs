//! The secret by which one user's processes know each other: where it is found, and how the first is made.

use std::fmt;
use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::Error;

/// Where the secret that nobody has named is, below the home directory.
const IN_HOME: &str = ".config/rankrun/secret";
const MAX_BYTES: u64 = 64 << 10;
const HOW_TO_MAKE: &str = "make one with `head -c 32 /dev/urandom | base64`";

/// What the hosts of a job know and other users do not.
#[derive(Clone)]
pub struct Secret(Vec<u8>);

impl Secret {
    /// The help for hosts whose secrets differ.
    pub const HOW_TO_SHARE: &str = "every host needs the same secret; where hosts share no home, copy \
        ~/.config/rankrun/secret from one to the others with `scp -p`, or set RANKRUN_SECRET to the same long random \
        text on all";

    /// The variable in which a launcher gives its ranks [`Self::store_key`], in place of the secret.
    pub const STORE_KEY_VARIABLE: &str = "RANKRUN_STORE_KEY";

    /// The one that everybody knows, for `--insecure`.
    pub fn public() -> Self {
        Self(Vec::new())
    }

    /// The one that [is named](Self::named), or else the one in the home directory, which is made if need be.
    pub fn find(file: Option<&Path>) -> Result<Self, Error> {
        Self::named(file)?.map_or_else(Self::in_home, Ok)
    }

    /// The one in `file`, in the file that `RANKRUN_SECRET_FILE` names, or in `RANKRUN_SECRET`.
    pub fn named(file: Option<&Path>) -> Result<Option<Self>, Error> {
        match file.map(PathBuf::from).or_else(|| std::env::var_os("RANKRUN_SECRET_FILE").map(PathBuf::from)) {
            Some(path) => Self::read(File::open(&path).map_err(unreadable(&path))?, &path).map(Some),
            None => Self::in_variable(),
        }
    }

    /// The one in `RANKRUN_SECRET`.
    pub fn in_variable() -> Result<Option<Self>, Error> {
        let text = std::env::var_os("RANKRUN_SECRET");
        text.map(|text| Self::parse(text.as_encoded_bytes(), "RANKRUN_SECRET")).transpose()
    }

    /// Its bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// What opens this user's [`Tcp`](crate::Tcp) stores, and nothing else.
    pub fn store_key(&self) -> String {
        blake3::Hash::from(blake3::derive_key("rankrun tcp store, version 1", &self.0)).to_string()
    }

    fn parse(text: &[u8], origin: impl fmt::Display) -> Result<Self, Error> {
        // An editor may have saved one host's copy in another way. Random bytes that are no text stay as they are.
        let plain = match encoding_rs::UTF_8.decode(text) {
            (text, _, false) => {
                let text = text.replace("\r\n", "\n");
                Vec::from_iter(text.split(['\r', '\n']).map(str::trim_ascii)).join("\n").into_bytes()
            }
            (.., true) => text.into(),
        };
        match plain.trim_ascii() {
            [] => Err(Error::Invalid(format!("the secret is empty in {origin}\n  help: {HOW_TO_MAKE}"))),
            secret => Ok(Self(secret.into())),
        }
    }

    fn read(file: File, path: &Path) -> Result<Self, Error> {
        let mut text = Vec::new();
        if file.take(MAX_BYTES + 1).read_to_end(&mut text).map_err(unreadable(path))? as u64 > MAX_BYTES {
            return Err(unreadable(path)(io::Error::other(format!("it is over {} KiB", MAX_BYTES >> 10))));
        }
        Self::parse(&text, path.display())
    }

    fn in_home() -> Result<Self, Error> {
        let cannot_make = |why: String| {
            Error::Invalid(format!(
                "cannot make a secret to keep other users out: {why}\n  \
                 help: set RANKRUN_SECRET to the same text on every host; {HOW_TO_MAKE}"
            ))
        };
        let home = std::env::home_dir().filter(|home| home.is_absolute() && home.is_dir());
        let path = home.ok_or_else(|| cannot_make("HOME is not a directory".into()))?.join(IN_HOME);
        let file = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                create(&path).map_err(|error| cannot_make(format!("{}: {error}", path.display())))?;
                File::open(&path)
            }
            opened => opened,
        };
        let file = file.map_err(unreadable(&path))?;
        let found = file.metadata().map_err(unreadable(&path))?;
        if found.uid() != rustix::process::geteuid().as_raw() || found.mode() & 0o077 != 0 {
            return Err(Error::Invalid(format!(
                "the secret in {0} is not yours alone\n  \
                 help: remove {0} to get a new one, or set RANKRUN_SECRET to the same text on every host",
                path.display()
            )));
        }
        Self::read(file, &path)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Hosts that share a home may all do this at once. The first whole file to get the name stays.
fn create(path: &Path) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let mut draft = tempfile::NamedTempFile::new_in(directory)?;
    let half = || crate::nonce::nonce().map_err(io::Error::other);
    writeln!(draft, "{}{}", half()?, half()?)?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(lost) if lost.error.kind() != ErrorKind::AlreadyExists => Err(lost.error),
        _ => Ok(()),
    }
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| {
        Error::Invalid(format!(
            "cannot read the secret {}: {error}\n  help: check that it is the right file, and on this host",
            path.display()
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: impl AsRef<[u8]>) -> Vec<u8> {
        Secret::parse(text.as_ref(), "a test").unwrap().0
    }

    #[test]
    fn a_secret_is_the_same_however_an_editor_has_saved_it() {
        for text in ["ab\ncd", "ab\ncd\n\n", "ab\r\ncd\r\n", "ab\rcd\r", "\u{feff}ab \r\ncd \r\n"] {
            assert_eq!(parsed(text), b"ab\ncd", "{text:?}");
        }
        assert_eq!(parsed(Vec::from_iter("\u{feff}ab\r\n".encode_utf16().flat_map(u16::to_le_bytes))), b"ab");
    }

    #[test]
    fn bytes_that_are_no_text_are_all_kept() {
        assert_eq!(parsed(b"\x80\r\n\x81"), b"\x80\r\n\x81");
    }

    #[test]
    fn a_byte_order_mark_and_a_line_end_are_no_secret() {
        let error = Secret::parse("\u{feff}\r\n".as_bytes(), "a test").unwrap_err();
        assert!(error.to_string().starts_with("the secret is empty in a test"), "{error}");
    }
}
