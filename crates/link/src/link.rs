//! A link: frames in both directions over one socket, sealed where it crosses a network.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;

use proto::text::reason;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, mpsc};
use wire::{Cipher, DaemonId, Decoder, Frame, Lane, MAX_RECORD};

use crate::wait::Task;

/// About how much is sealed for one system call.
const BATCH_BYTES: usize = 256 << 10;
/// The room that is made beyond a frame's end. If another large frame starts there, what has come of it is moved.
const AHEAD_BYTES: usize = 16 << 10;
/// A link that has carried nothing large keeps buffers of this size.
const IDLE_BYTES: usize = 4 << 10;

/// What a link tells its owner.
#[derive(Debug)]
pub enum Arrival {
    /// The next frame.
    Frame(Frame),
    /// The link is of no more use, for this reason.
    Closed(String),
}

/// Where links put their arrivals, each with its link's peer.
pub type Inbox = mpsc::Sender<(DaemonId, Arrival)>;

#[derive(Default)]
struct Shared {
    /// By lane. Bulk is bounded by its senders' credit, and control by the lease of a peer that does not read.
    queues: RefCell<[VecDeque<Frame>; 2]>,
    cipher: Option<RefCell<Cipher>>,
    queued: Notify,
    emptied: Notify,
    opened: Notify,
    heard: Cell<bool>,
}

/// Dropping it closes the socket, and loses what was not yet written.
pub struct Link {
    shared: Rc<Shared>,
    _task: Task,
}

impl Link {
    /// Takes over a socket. Nothing is read from it before [`Self::listen`].
    pub fn new(
        peer: DaemonId,
        socket: impl AsyncRead + AsyncWrite + 'static,
        cipher: Option<Cipher>,
        inbox: Inbox,
    ) -> Self {
        let shared = Rc::new(Shared { cipher: cipher.map(RefCell::new), ..Shared::default() });
        let state = shared.clone();
        let task = Task::spawn(async move {
            let (reading, writing) = tokio::io::split(socket);
            // After a failed write the reader still hands over all that came, and then finds the cause.
            let write = async {
                let _ = state.write(writing).await;
                std::future::pending().await
            };
            let why = tokio::select! {
                ended = state.read(peer, reading, &inbox) => ended.map_or_else(|error| reason(&error), |()| "its connection closed".into()),
                never = write => never,
            };
            let _ = inbox.send((peer, Arrival::Closed(why))).await;
        });
        Self { shared, _task: task }
    }

    /// Begins to read.
    pub fn listen(&self) {
        self.shared.opened.notify_one();
    }

    /// Queues a frame, without waiting.
    pub fn send(&self, frame: Frame) {
        self.shared.queues.borrow_mut()[usize::from(frame.message.lane == Lane::Bulk)].push_back(frame);
        self.shared.queued.notify_one();
    }

    /// Waits until all that is queued has been written.
    pub async fn flush(&self) {
        let emptied = self.shared.emptied.notified();
        self.shared.queued.notify_one();
        emptied.await;
    }

    /// Whether any byte has come since the last call. A large frame on a slow network is not silence.
    pub fn take_heard(&self) -> bool {
        self.shared.heard.take()
    }
}

impl Shared {
    async fn read(
        &self,
        peer: DaemonId,
        mut socket: impl AsyncRead + Unpin,
        inbox: &Inbox,
    ) -> io::Result<()> {
        self.opened.notified().await;
        let (mut decoder, mut ahead) = (Decoder::default(), IDLE_BYTES);
        loop {
            decoder.make_room(ahead);
            let length = socket.read_buf(decoder.buffer()).await?;
            if length == 0 {
                return Ok(());
            }
            if let Some(cipher) = &self.cipher {
                decoder.open(length, &mut cipher.borrow_mut()).map_err(io::Error::other)?;
            }
            ahead = (length * 2).clamp(IDLE_BYTES, AHEAD_BYTES);
            self.heard.set(true);
            while let Some(frame) = decoder.next_frame().map_err(io::Error::other)? {
                inbox.send((peer, Arrival::Frame(frame))).await.map_err(|_| io::ErrorKind::BrokenPipe)?;
            }
        }
    }

    async fn write(&self, mut socket: impl AsyncWrite + Unpin) -> io::Result<()> {
        let (mut heads, mut out) = (Vec::new(), Vec::new());
        loop {
            self.queued.notified().await;
            while let Some(frame) = self.next_frame() {
                frame.encode_head(&mut heads);
                let payload = &frame.message.payload[..];
                // Small frames share a record and a system call. A large payload is sent from where it lies.
                if payload.len() + heads.len() <= IDLE_BYTES {
                    heads.extend_from_slice(payload);
                    continue;
                }
                self.put(&mut socket, &heads, payload, &mut out).await?;
                heads.clear();
            }
            self.put(&mut socket, &heads, &[], &mut out).await?;
            heads.clear();
            if self.queues.borrow().iter().all(VecDeque::is_empty) {
                self.emptied.notify_waiters();
            }
        }
    }

    fn next_frame(&self) -> Option<Frame> {
        self.queues.borrow_mut().iter_mut().find_map(VecDeque::pop_front)
    }

    async fn put(
        &self,
        socket: &mut (impl AsyncWrite + Unpin),
        heads: &[u8],
        payload: &[u8],
        out: &mut Vec<u8>,
    ) -> io::Result<()> {
        let Some(cipher) = &self.cipher else {
            return socket.write_all_buf(&mut bytes::Buf::chain(heads, payload)).await;
        };
        let mut records = heads.chunks(MAX_RECORD).chain(payload.chunks(MAX_RECORD)).peekable();
        while let Some(record) = records.next() {
            cipher.borrow_mut().seal(record, out).map_err(io::Error::other)?;
            if out.len() >= BATCH_BYTES || records.peek().is_none() {
                socket.write_all(out).await?;
                out.clear();
            }
        }
        Ok(())
    }
}
