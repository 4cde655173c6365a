//! Writes an object of any size: in one request, or else as a multipart upload of equal *pieces*.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rusty_s3::actions::CreateMultipartUpload;
use snapshot::Error;
use snapshot::storage::{Object, Upload};

use crate::client::{Client, sign};
use crate::failure::Failure;
use crate::object::Remote;

/// S3 wants at least 5 MiB in each piece but the last, and some other servers want them all alike.
const MIN_PIECE: usize = 8 << 20;
/// S3 takes 10,000. The rest is for what follows the reserved bytes.
const RESERVED_PIECES: u64 = 9000;
const MAX_PIECES: u16 = 10_000;
/// An object is known by so many of its last bytes, which in a part are its digest.
const LAST_BYTES: usize = 32;
/// So that a host which was taken for dead cannot replace the object of a later try.
const IF_NEW: (&str, &str) = ("if-none-match", "*");

/// Dropping it removes the pieces, which would be paid for and never listed.
pub(crate) struct Multipart {
    client: Arc<Client>,
    key: String,
    filling: Mutex<Filling>,
    /// The upload's id, from its first piece until it is complete.
    id: Mutex<Option<String>>,
    etags: Mutex<BTreeMap<u16, String>>,
}

struct Filling {
    piece_length: usize,
    /// How many pieces are full.
    pieces: u16,
    /// The next piece. It is sent only once more bytes follow, so it always has the object's end.
    bytes: Vec<u8>,
    length: u64,
}

impl Multipart {
    pub fn new(client: Arc<Client>, key: &str) -> Self {
        let filling =
            Mutex::new(Filling { piece_length: MIN_PIECE, pieces: 0, bytes: Vec::new(), length: 0 });
        Self { client, key: key.into(), filling, id: Mutex::default(), etags: Mutex::default() }
    }

    fn id(&self, object: &str) -> Result<String, Failure> {
        let mut id = self.id.lock();
        if id.is_none() {
            let answer = self.client.send(
                |bucket, keys| sign(bucket.create_multipart_upload(keys, object)),
                &[],
                &[],
            )?;
            *id = Some(answer.parse(CreateMultipartUpload::parse_response)?.upload_id().into());
        }
        Ok(id.clone().unwrap_or_default())
    }

    /// The first has the `number` 1.
    fn send_piece(&self, number: u16, bytes: &[u8]) -> Result<(), Failure> {
        if number > MAX_PIECES {
            return Err(Failure::Unexpected("takes no object of more than 10,000 pieces"));
        }
        let object = self.client.location.object(&self.key);
        let id = self.id(&object)?;
        let answer = self.client.send(
            |bucket, keys| sign(bucket.upload_part(keys, &object, number, &id)),
            &[],
            bytes,
        )?;
        self.etags.lock().insert(number, answer.etag()?);
        Ok(())
    }

    fn complete(&self, Filling { pieces, bytes, .. }: &Filling) -> Result<(), Failure> {
        if *pieces == 0 {
            return self.client.put(&self.key, bytes, Some(IF_NEW)).map(drop);
        }
        self.send_piece(pieces + 1, bytes)?;
        let object = self.client.location.object(&self.key);
        let (id, etags) = (self.id(&object)?, self.etags.lock());
        let etags = || etags.values().map(String::as_str);
        let body = self.client.bucket().complete_multipart_upload(None, &object, &id, etags()).body();
        let complete = |bucket: &rusty_s3::Bucket, keys: Option<&_>| {
            sign(bucket.complete_multipart_upload(keys, &object, &id, etags()))
        };
        self.client.send(complete, &[IF_NEW], body.as_bytes())?;
        *self.id.lock() = None;
        Ok(())
    }

    /// Whether a try whose answer was lost has stored it.
    fn is_stored(&self, Filling { bytes, length, .. }: &Filling) -> bool {
        let last = &bytes[bytes.len().saturating_sub(LAST_BYTES)..];
        matches!(Remote::open(&self.client, &self.key), Ok(Some(it)) if it.length() == *length && it.ends_with(last))
    }
}

impl Upload for Multipart {
    fn reserve(&self, bytes: u64) {
        let mut filling = self.filling.lock();
        if filling.pieces == 0 {
            filling.piece_length = filling.piece_length.max((bytes / RESERVED_PIECES) as usize);
        }
    }

    fn append(&self, mut chunk: &[u8]) -> Result<u64, Error> {
        let (mut filling, mut full) = (self.filling.lock(), Vec::new());
        let (offset, piece_length) = (filling.length, filling.piece_length);
        filling.length += chunk.len() as u64;
        while !chunk.is_empty() {
            if filling.bytes.len() == piece_length {
                filling.pieces = filling.pieces.saturating_add(1);
                full.push((
                    filling.pieces,
                    std::mem::replace(&mut filling.bytes, Vec::with_capacity(piece_length)),
                ));
            }
            let (head, rest) = chunk.split_at(chunk.len().min(piece_length - filling.bytes.len()));
            filling.bytes.extend_from_slice(head);
            chunk = rest;
        }
        drop(filling);
        let sent = full.iter().try_for_each(|(number, bytes)| self.send_piece(*number, bytes));
        sent.map(|()| offset).map_err(self.client.failed("write", &self.key))
    }

    fn finish(self: Box<Self>) -> Result<u64, Error> {
        let filling = self.filling.lock();
        match self.complete(&filling) {
            Err(failure) if failure.is_transient() || !self.is_stored(&filling) => {
                Err(self.client.failed("write", &self.key)(failure))
            }
            _ => Ok(filling.length),
        }
    }
}

impl Drop for Multipart {
    fn drop(&mut self) {
        if let Some(id) = self.id.get_mut().take() {
            // What stays goes when its snapshot is removed.
            let _ = abort(&self.client, &self.client.location.object(&self.key), &id);
        }
    }
}

impl std::fmt::Debug for Multipart {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.client.name(&self.key).fmt(out)
    }
}

pub(crate) fn abort(client: &Client, object: &str, id: &str) -> Result<(), Failure> {
    client.send(|bucket, keys| sign(bucket.abort_multipart_upload(keys, object, id)), &[], &[]).map(drop)
}
