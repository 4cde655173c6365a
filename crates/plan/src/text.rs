//! Text files as editors save them: UTF-8 or UTF-16 with any line ending in, plain lines out.

use crate::error::Error;

/// The text with `\n` line ends, ordinary spaces, and none of the marks that editors hide.
///
/// `bytes` are UTF-8, unless a byte order mark says UTF-16. What does not decode is harmless in a comment, so it is
/// replaced here. Pass all other text to [`require_decoded`].
pub fn normalize_text(bytes: &[u8]) -> String {
    let plain = |c: char| match c {
        '\n' | '\r' | '\u{85}' | '\u{2028}' | '\u{2029}' => Some('\n'),
        // Byte order marks (`cat` leaves them mid-file), zero-width spaces, and DOS's end of file.
        '\u{feff}' | '\u{200b}' | '\u{2060}' | '\u{1a}' => None,
        c if c.is_whitespace() => Some(' '),
        c => Some(c),
    };
    encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n").chars().filter_map(plain).collect()
}

/// Refuses a part of what [`normalize_text`] returned if it did not decode. The error names `file` and `line`.
pub fn require_decoded(text: &str, file: &str, line: usize) -> Result<(), Error> {
    // UTF-16 without its mark is valid UTF-8, but full of zeros.
    if text.contains([char::REPLACEMENT_CHARACTER, '\0']) {
        let help = "save the file as UTF-8, or as UTF-16 with a byte order mark";
        return Err(Error::new("this line is not text in UTF-8", help).at(format!("{file}:{line}")));
    }
    Ok(())
}
