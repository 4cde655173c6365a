//! The header that precedes each PMIx message.

use bytes::Bytes;
use plan::Rank;

use crate::client::ClientId;
use crate::error::Violation;
use crate::output::Outbox;

/// A client index, a tag, the body's length and four bytes of padding.
pub const HEADER: usize = 16;
/// A message up to this size is worth copying to join it to its header.
const SMALL_MESSAGE: usize = 16 << 10;

/// The tag and body of the message at the start of `input`, if it is whole.
pub fn read(input: &[u8], word: fn([u8; 4]) -> u32, limit: usize) -> Result<Option<(u32, &[u8])>, Violation> {
    let Some((header, rest)) = input.split_first_chunk::<HEADER>() else { return Ok(None) };
    let (words, _) = header.as_chunks();
    let (tag, length) = (word(words[1]), word(words[2]) as usize);
    if length > limit {
        return Err(Violation::TooLong(limit));
    }
    Ok(rest.get(..length).map(|body| (tag, body)))
}

/// Sends `body` to a client of `rank`.
pub fn send(outbox: &mut Outbox, client: ClientId, rank: Rank, tag: u32, body: Bytes) {
    let header = [rank.0, tag, body.len() as u32, 0].map(u32::to_be_bytes).concat();
    if body.len() <= SMALL_MESSAGE {
        outbox.send(client, [&header, &body[..]].concat());
    } else {
        outbox.send(client, header);
        outbox.send(client, body);
    }
}
