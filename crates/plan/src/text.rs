//! Text files as editors save them: any common encoding and line ending in, plain lines out.

/// The text with `\n` line ends, ordinary spaces, and none of the marks that editors hide.
pub fn normalize_text(bytes: &[u8]) -> String {
    let plain = |c: char| match c {
        '\n' | '\r' | '\u{85}' | '\u{2028}' | '\u{2029}' => Some('\n'),
        // Byte order marks (`cat` leaves them mid-file), zero-width spaces, and DOS's end of file.
        '\u{feff}' | '\u{200b}' | '\u{2060}' | '\u{1a}' => None,
        c if c.is_whitespace() => Some(' '),
        c => Some(c),
    };
    decode(bytes).replace("\r\n", "\n").chars().filter_map(plain).collect()
}

fn decode(bytes: &[u8]) -> String {
    match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes),
        _ => {
            // Outside comments, the only byte of a legacy encoding that can be meant is a no-break space.
            let legacy = |byte: &u8| if *byte == 0xa0 { ' ' } else { char::REPLACEMENT_CHARACTER };
            let chunks = bytes.utf8_chunks();
            chunks.flat_map(|chunk| chunk.valid().chars().chain(chunk.invalid().iter().map(legacy))).collect()
        }
    }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    let (pairs, odd_byte) = bytes.as_chunks();
    let text = char::decode_utf16(pairs.iter().copied().map(unit));
    let cut_short = odd_byte.iter().map(|_| char::REPLACEMENT_CHARACTER);
    text.map(|c| c.unwrap_or(char::REPLACEMENT_CHARACTER)).chain(cut_short).collect()
}
