//! The thread that serves a [`Table`] to its clients.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::mem::MaybeUninit;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use super::proof::{CHALLENGE, Key, MARK, Nonce, REFUSAL, Role};
use super::protocol::{PRESENT, ParseError, Request};
use super::table::{ClientId, MAX_BYTES, Refused, Table};

/// Each holds at most one request and one reply.
const MAX_CLIENTS: usize = 1 << 20;
/// After so long without a request, clients that stay connected are taken to have what they came for.
const QUIET: Duration = Duration::from_secs(1);
/// The longest that the owner is kept for the clients' sake.
const MAX_LINGER: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(100);

const LISTENER: u64 = 0;
const OWNER: u64 = 1;

/// The owner's words to the thread, which closes its end when the owner may go.
const LEAVE: u8 = 0;
const STOP: u8 = 1;

pub(super) struct Server {
    line: UnixStream,
    thread: Option<JoinHandle<()>>,
    /// A forked child has a copy of this value, but not the thread.
    process: u32,
    refusals: Arc<AtomicU64>,
}

impl Server {
    /// Without a `key`, it serves whoever reaches it.
    pub fn start(listener: TcpListener, key: Option<Key>) -> io::Result<Self> {
        let ((line, owner), epoll) = (UnixStream::pair()?, epoll::create(epoll::CreateFlags::CLOEXEC)?);
        listener.set_nonblocking(true)?;
        epoll::add(&epoll, &listener, EventData::new_u64(LISTENER), EventFlags::IN | EventFlags::ET)?;
        epoll::add(&epoll, &owner, EventData::new_u64(OWNER), EventFlags::IN | EventFlags::ONESHOT)?;
        let refusals = Arc::<AtomicU64>::default();
        let service = Service {
            refusals: refusals.clone(),
            port: listener.local_addr()?.port(),
            key,
            listener,
            owner,
            epoll,
            table: Table::default(),
            clients: HashMap::new(),
            last_id: OWNER,
            last_request: Instant::now(),
        };
        let thread = sys::signal::spawn_with_signals_blocked("rankrun-store", || service.run())?;
        Ok(Self { line, thread: Some(thread), process: std::process::id(), refusals })
    }

    /// How many clients it has hung up on, for breaking the protocol or a limit.
    pub fn refusals(&self) -> u64 {
        self.refusals.load(Ordering::Relaxed)
    }

    /// Returns when the port is free.
    pub fn stop(mut self) {
        self.say(STOP);
        let _ = self.thread.take().map(JoinHandle::join);
    }

    fn say(&self, word: u8) {
        // The thread may have ended, and a C program does not ignore SIGPIPE.
        let _ = rustix::net::send(&self.line, &[word], rustix::net::SendFlags::NOSIGNAL);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(self.thread.take());
        } else if self.thread.is_some() {
            self.say(LEAVE);
            let _ = self.line.set_read_timeout(Some(MAX_LINGER));
            let _ = self.line.read_exact(&mut [0]);
        }
    }
}

struct Service {
    port: u16,
    key: Option<Key>,
    refusals: Arc<AtomicU64>,
    listener: TcpListener,
    owner: UnixStream,
    epoll: OwnedFd,
    table: Table,
    clients: HashMap<ClientId, Client>,
    last_id: ClientId,
    last_request: Instant,
}

struct Client {
    stream: TcpStream,
    input: Vec<u8>,
    output: Vec<u8>,
    stage: Stage,
}

/// How far a client has come with its [proof](super::proof).
#[derive(Clone, Copy)]
enum Stage {
    New,
    Challenged(Nonce),
    Proven,
    /// It is closed once it has been told.
    Refused,
}

impl Service {
    fn run(mut self) {
        // An error ends the connections, which is how clients hear of it.
        let _ = self.serve();
        // A forked child may have copies of these, so closing them would not do.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        self.clients.values().for_each(|client| _ = client.stream.shutdown(Shutdown::Both));
        let _ = self.owner.shutdown(Shutdown::Both);
    }

    fn serve(&mut self) -> io::Result<()> {
        let (mut is_owned, mut has_backlog) = (true, false);
        let mut events = [MaybeUninit::uninit(); 256];
        while is_owned || !self.clients.is_empty() {
            let tick = TICK.try_into().ok().filter(|_| has_backlog || !is_owned);
            let ready: &[epoll::Event] = match epoll::wait(&self.epoll, &mut events, tick.as_ref()) {
                Err(Errno::INTR) => continue,
                ready => ready?.0,
            };
            for event in ready {
                match event.data.u64() {
                    LISTENER => has_backlog = true,
                    OWNER => {
                        let mut word = [STOP];
                        self.owner.read_exact(&mut word)?;
                        if word == [STOP] {
                            return Ok(());
                        }
                        is_owned = false;
                    }
                    client => self.serve_from(client),
                }
            }
            // Out of descriptors, the others stay queued until some come free.
            has_backlog = has_backlog && self.admit().is_err();
            if !is_owned && !self.table.has_waiters() && self.last_request.elapsed() > QUIET {
                let _ = self.owner.shutdown(Shutdown::Write);
            }
        }
        Ok(())
    }

    fn admit(&mut self) -> io::Result<()> {
        while self.clients.len() < MAX_CLIENTS {
            let stream = match self.listener.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                accepted => accepted?.0,
            };
            stream.set_nonblocking(true)?;
            stream.set_nodelay(true)?;
            self.last_id += 1;
            let interest = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
            epoll::add(&self.epoll, stream.as_fd(), EventData::new_u64(self.last_id), interest)?;
            let stage = if self.key.is_some() { Stage::New } else { Stage::Proven };
            self.clients.insert(self.last_id, Client { stream, input: vec![], output: vec![], stage });
        }
        Err(ErrorKind::QuotaExceeded.into())
    }

    /// Serves a client as far as its socket allows, and then those whom that has woken.
    fn serve_from(&mut self, first: ClientId) {
        let mut due = vec![(first, None)];
        while let Some((id, news)) = due.pop() {
            let Some(client) = self.clients.get_mut(&id) else { continue };
            client.output.extend(news);
            let outcome = client.converse(self.key.as_ref().map(|key| (key, self.port)), |request, out| {
                let woken = self.table.handle(id, request, out)?;
                due.extend(woken.into_iter().map(|waiter| (waiter, Some(PRESENT))));
                Ok(())
            });
            if matches!(client.stage, Stage::Proven) {
                self.last_request = Instant::now();
            }
            if outcome.kind() != ErrorKind::WouldBlock {
                self.refusals
                    .fetch_add(u64::from(outcome.kind() == ErrorKind::InvalidData), Ordering::Relaxed);
                let _ = client.stream.shutdown(Shutdown::Both);
                self.clients.remove(&id);
                self.table.forget(id);
            }
        }
    }
}

impl Client {
    /// Goes on until something stops it. A request is read only when the last reply has been written.
    fn converse(
        &mut self,
        lock: Option<(&Key, u16)>,
        mut handle: impl FnMut(Request, &mut Vec<u8>) -> Result<(), Refused>,
    ) -> io::Error {
        loop {
            match self.step(lock, &mut handle) {
                Err(error) if error.kind() != ErrorKind::Interrupted => return error,
                _ => {}
            }
        }
    }

    fn step(
        &mut self,
        lock: Option<(&Key, u16)>,
        handle: impl FnOnce(Request, &mut Vec<u8>) -> Result<(), Refused>,
    ) -> io::Result<()> {
        if !self.output.is_empty() {
            let written = self.stream.write(&self.output)?;
            self.output = self.output.split_off(written);
            return Ok(());
        }
        if let Some(lock) = lock.filter(|_| !matches!(self.stage, Stage::Proven)) {
            return self.check_proof(lock);
        }
        let mut rest = &self.input[..];
        match Request::decode(&mut rest) {
            Ok(request) => {
                handle(request, &mut self.output).map_err(|Refused| ErrorKind::InvalidData)?;
                self.input = rest.to_vec();
                Ok(())
            }
            Err(ParseError::Incomplete) if self.input.len() < MAX_BYTES => self.read(),
            Err(_) => Err(ErrorKind::InvalidData.into()),
        }
    }

    /// Takes the next step of the proof, given the server's key and port.
    fn check_proof(&mut self, (key, port): (&Key, u16)) -> io::Result<()> {
        let mut greeting = Vec::new();
        [Request::Hello, Request::Ping(MARK)].iter().for_each(|request| request.encode(&mut greeting));
        self.stage = match (self.stage, self.input.as_chunks()) {
            (Stage::New, _) if self.input == greeting => {
                let mut nonce = Nonce::default();
                getrandom::fill(&mut nonce)?;
                self.output = [&CHALLENGE[..], &nonce].concat();
                Stage::Challenged(nonce)
            }
            (Stage::New, _) if greeting.starts_with(&self.input) => return self.read(),
            (Stage::Challenged(_), ([] | [_], _)) => return self.read(),
            (Stage::Challenged(own), ([clients, shown], [])) => {
                let is_right = key.proof(Role::Client, port, &own, clients) == *shown;
                let answer =
                    if is_right { key.proof(Role::Server, port, &own, clients).into() } else { REFUSAL };
                self.output = answer.into();
                if is_right { Stage::Proven } else { Stage::Refused }
            }
            _ => return Err(ErrorKind::InvalidData.into()),
        };
        self.input.clear();
        Ok(())
    }

    fn read(&mut self) -> io::Result<()> {
        let mut piece = [0; 16 << 10];
        match self.stream.read(&mut piece)? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            length => self.input.extend_from_slice(&piece[..length]),
        }
        Ok(())
    }
}
