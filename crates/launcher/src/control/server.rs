//! The launcher's end of the control socket, and of the mailbox in its checkpoint directory.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::time::Duration;

use link::wait::Task;
use proto::control::{ControlRequest, Response};
use proto::{Error, JobSpec};
use snapshot::Catalog;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

use super::holder::Holder;
use super::mailbox::{self, Taken};

/// The most callers at once. Others are turned away.
const MAX_CALLERS: usize = 64;
const MAX_REQUEST_BYTES: u64 = 1 << 20;
/// More than any request gets, progress aside.
const MAX_REPLIES: usize = 8;
/// How long the last replies get to leave.
const CLOSING_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a caller gets to say what it wants.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// A request. Its caller waits until this is dropped.
pub(crate) struct Call {
    request: ControlRequest,
    replies: mpsc::Sender<Response>,
}

impl Call {
    fn new(request: ControlRequest) -> (Self, mpsc::Receiver<Response>) {
        let (replies, receiver) = mpsc::channel(MAX_REPLIES);
        (Self { request, replies }, receiver)
    }

    pub fn request(&self) -> &ControlRequest {
        &self.request
    }

    /// A caller that lags does without progress.
    pub fn tell(&self, reply: Response) {
        if !matches!(reply, Response::Progress(..)) || self.replies.capacity() == MAX_REPLIES {
            let _ = self.replies.try_send(reply);
        }
    }
}

pub(crate) struct Server {
    listener: UnixListener,
    calls: (mpsc::Sender<Call>, mpsc::Receiver<Call>),
    callers: JoinSet<Option<()>>,
    held: Vec<Call>,
    mail: mpsc::Receiver<(ControlRequest, Taken)>,
    _collector: Option<Task>,
}

impl Server {
    /// Takes requests that are left in `mailbox` too, if there is one.
    pub fn open(job: &JobSpec, mailbox: Option<&Catalog>) -> Result<Self, Error> {
        let listen = || {
            let listener = std::os::unix::net::UnixListener::bind_addr(&address(job)?)?;
            listener.set_nonblocking(true)?;
            UnixListener::from_std(listener)
        };
        let listener = listen().map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => Error::launcher(format!("job {} is running already", job.id))
                .help(format!("end it with `rankrun kill {}`", job.id)),
            _ => Error::cannot("open the job's control socket")(error),
        })?;
        mailbox.into_iter().for_each(|directory| Holder::announce(job, directory));
        let (sender, mail) = mpsc::channel(1);
        let _collector = mailbox.map(|directory| Task::spawn(collect(directory.clone(), sender)));
        Ok(Self {
            listener,
            calls: mpsc::channel(MAX_CALLERS),
            callers: JoinSet::new(),
            held: Vec::new(),
            mail,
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
                    Ok((socket, _)) if has_room && link::is_own_user(&socket) => drop(self.callers.spawn_local(serve(socket, self.calls.0.clone()))),
                    Ok(_) => {}
                    Err(_) => sleep(Duration::from_millis(50)).await,
                },
                Some((request, taken)) = self.mail.recv(), if has_room => {
                    let (call, replies) = Call::new(request);
                    self.callers.spawn_local(answer(taken, replies));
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
        let _ = timeout(CLOSING_TIMEOUT, async { while callers.join_next().await.is_some() {} }).await;
    }
}

fn address(job: &JobSpec) -> io::Result<SocketAddr> {
    let (ranks, hosts) = (job.placement.size(), job.placement.hosts().len());
    SocketAddr::from_abstract_name(format!("{}{}/{ranks}/{hosts}/{}", super::prefix(), job.id, job.name))
}

async fn collect(directory: Catalog, mail: mpsc::Sender<(ControlRequest, Taken)>) {
    loop {
        sleep(mailbox::interval(&directory)).await;
        let directory = directory.clone();
        for taken in spawn_blocking(move || mailbox::collect(&directory)).await.unwrap_or_default() {
            let _ = mail.send(taken).await;
        }
    }
}

async fn answer(taken: Taken, mut replies: mpsc::Receiver<Response>) -> Option<()> {
    loop {
        let reply = replies.recv().await?;
        if !matches!(reply, Response::Queued | Response::Progress(..)) {
            return spawn_blocking(move || taken.answer(&reply)).await.ok();
        }
    }
}

async fn serve(mut socket: UnixStream, calls: mpsc::Sender<Call>) -> Option<()> {
    let mut request = Vec::new();
    timeout(REQUEST_TIMEOUT, (&mut socket).take(MAX_REQUEST_BYTES).read_to_end(&mut request))
        .await
        .ok()?
        .ok()?;
    let (call, mut replies) = Call::new(wire::decode(&request).ok()?);
    calls.send(call).await.ok()?;
    while let Some(reply) = replies.recv().await {
        let body = wire::encode(&reply);
        socket.write_all(&[&(body.len() as u64).to_le_bytes()[..], &body].concat()).await.ok()?;
    }
    Some(())
}
