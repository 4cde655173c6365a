//! The launcher's end of the control socket, and of the mailbox in its checkpoint directory.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};
use wire::Spec;

use crate::control::mailbox::{self, Letter};
use crate::control::{self, Reply, Request};
use crate::failure::Failure;
use crate::link::Task;

/// The most callers at once. Others are turned away.
const MAX_CALLERS: usize = 64;
const MAX_REQUEST_BYTES: u64 = 1 << 20;
/// More than any request gets, progress aside.
const MAX_REPLIES: usize = 8;
/// How long the last replies get to leave.
const CLOSING_LIMIT: Duration = Duration::from_millis(500);
/// How long a caller gets to say what it wants.
const REQUEST_LIMIT: Duration = Duration::from_secs(10);

/// A request. Its caller waits until this is dropped.
pub(super) struct Call {
    pub request: Request,
    replies: mpsc::Sender<Reply>,
}

impl Call {
    fn new(request: Request) -> (Self, mpsc::Receiver<Reply>) {
        let (replies, receiver) = mpsc::channel(MAX_REPLIES);
        (Self { request, replies }, receiver)
    }

    pub fn tell(&self, reply: Reply) {
        let _ = self.replies.try_send(reply);
    }

    /// For what a caller that lags can do without.
    pub fn tell_if_idle(&self, reply: Reply) {
        if self.replies.capacity() == MAX_REPLIES {
            self.tell(reply);
        }
    }
}

pub(super) struct Desk {
    listener: UnixListener,
    calls: (mpsc::Sender<Call>, mpsc::Receiver<Call>),
    callers: JoinSet<Option<()>>,
    held: Vec<Call>,
    letters: mpsc::Receiver<(Request, Letter)>,
    _collector: Option<Task>,
}

impl Desk {
    /// Takes requests that are left in `mailbox` too, if there is one.
    pub fn open(spec: &Spec, mailbox: Option<&Path>) -> Result<Self, Failure> {
        let listen = || {
            let listener = std::os::unix::net::UnixListener::bind_addr(&control::address(spec)?)?;
            listener.set_nonblocking(true)?;
            UnixListener::from_std(listener)
        };
        let listener = listen().map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => Failure::launcher(format!(
                "job {0} is running already\n  help: end it with `rankrun kill {0}`",
                spec.id
            )),
            _ => Failure::cannot("open the job's control socket")(error),
        })?;
        mailbox.into_iter().for_each(|directory| control::Holder::announce(spec, directory));
        let (sender, letters) = mpsc::channel(1);
        let _collector = mailbox.map(|directory| Task::spawn(collect(directory.to_owned(), sender)));
        Ok(Self {
            listener,
            calls: mpsc::channel(MAX_CALLERS),
            callers: JoinSet::new(),
            held: Vec::new(),
            letters,
            _collector,
        })
    }

    pub async fn next(&mut self) -> Call {
        loop {
            let has_room = self.callers.len() < MAX_CALLERS;
            tokio::select! {
                Some(call) = self.calls.1.recv() => return call,
                Some(_) = self.callers.join_next() => {}
                accepted = self.listener.accept() => match accepted {
                    Ok((socket, _)) if has_room && control::is_ours(&socket) => drop(self.callers.spawn_local(serve(socket, self.calls.0.clone()))),
                    Ok(_) => {}
                    Err(_) => sleep(Duration::from_millis(50)).await,
                },
                Some((request, letter)) = self.letters.recv(), if has_room => {
                    let (call, replies) = Call::new(request);
                    self.callers.spawn_local(answer(letter, replies));
                    return call;
                }
            }
        }
    }

    /// Keeps a caller waiting until the job has ended.
    pub fn hold(&mut self, call: Call) {
        self.held.push(call);
    }

    /// Lets the last replies out.
    pub async fn close(self) {
        let Self { listener, calls, mut callers, held, .. } = self;
        drop((listener, calls, held));
        let _ = timeout(CLOSING_LIMIT, async { while callers.join_next().await.is_some() {} }).await;
    }
}

async fn collect(directory: PathBuf, letters: mpsc::Sender<(Request, Letter)>) {
    loop {
        sleep(mailbox::INTERVAL).await;
        let directory = directory.clone();
        for letter in spawn_blocking(move || mailbox::collect(&directory)).await.unwrap_or_default() {
            let _ = letters.send(letter).await;
        }
    }
}

async fn answer(letter: Letter, mut replies: mpsc::Receiver<Reply>) -> Option<()> {
    loop {
        let reply = replies.recv().await?;
        if !matches!(reply, Reply::Queued | Reply::Progress(..)) {
            return spawn_blocking(move || letter.answer(&reply)).await.ok();
        }
    }
}

async fn serve(mut socket: UnixStream, calls: mpsc::Sender<Call>) -> Option<()> {
    let mut request = Vec::new();
    timeout(REQUEST_LIMIT, (&mut socket).take(MAX_REQUEST_BYTES).read_to_end(&mut request))
        .await
        .ok()?
        .ok()?;
    let (call, mut replies) = Call::new(wire::decode(&request).ok()?);
    calls.send(call).await.ok()?;
    while let Some(reply) = replies.recv().await {
        socket.write_all(&control::framed(&reply)).await.ok()?;
    }
    Some(())
}
