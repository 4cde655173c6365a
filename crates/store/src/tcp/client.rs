//! One connection to a store's server.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::proof::{self, CHALLENGE, Key, MARK, Role};
use super::protocol::{MISSING, PRESENT, Request};
use crate::{Error, MAX_VALUE, Secret};

const DIAL_LIMIT: Duration = Duration::from_secs(3);
/// How long a server may be silent when it owes an answer.
const REPLY_LIMIT: Duration = Duration::from_secs(60);

/// What a client shows a server, and what it asks of one.
pub(super) struct Access {
    /// PyTorch's server asks for none, so there need be no home to find it in.
    key: LazyLock<Result<Key, Error>>,
    takes_any_server: bool,
}

/// A reason that waiting does not change. It ends with its help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

impl Access {
    pub fn new(takes_any_server: bool) -> Self {
        Self { key: LazyLock::new(Key::find), takes_any_server }
    }

    pub fn key(&self) -> io::Result<Key> {
        self.key.as_ref().copied().map_err(refusal)
    }
}

fn refusal(why: impl ToString) -> io::Error {
    io::Error::other(Refusal(why.to_string()))
}

pub(super) fn is_refusal(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<Refusal>())
}

/// After an error it is out of step, and must be dropped.
pub(super) struct Connection(TcpStream);

/// PyTorch puts a slash before every key of a program's.
fn rooted(key: &str) -> Vec<u8> {
    format!("/{key}").into()
}

impl Connection {
    pub fn open(address: SocketAddr, access: &Access) -> io::Result<Self> {
        let stream = TcpStream::connect_timeout(&address, DIAL_LIMIT)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(REPLY_LIMIT))?;
        stream.set_write_timeout(Some(REPLY_LIMIT))?;
        let mut connection = Self(stream);
        connection.send(&[Request::Hello, Request::Ping(MARK)])?;
        match connection.array()? {
            CHALLENGE => connection.prove(&access.key()?, address.port())?,
            MARK if access.takes_any_server || connection.is_own_process() => {}
            MARK => {
                return Err(refusal(
                    "its server asks for no secret, and may be another user's\n  \
                     help: if it is your PyTorch's TCPStore, add ?serve=pytorch to the URL; otherwise choose another port",
                ));
            }
            _ => return Err(stranger()),
        }
        Ok(connection)
    }

    fn prove(&mut self, key: &Key, port: u16) -> io::Result<()> {
        let (servers, mut own) = (self.array()?, proof::Nonce::default());
        getrandom::fill(&mut own)?;
        let answer = [own, key.proof(Role::Client, port, &servers, &own).into()].concat();
        self.0.write_all(&answer).map_err(in_words)?;
        match key.proof(Role::Server, port, &servers, &own) == self.array::<32>()? {
            true => Ok(()),
            false => Err(refusal(format!("its server has another secret\n  help: {}", Secret::HOW_TO_SHARE))),
        }
    }

    /// Whether the kernel says that the server is this user's, which it can only within one host.
    fn is_own_process(&self) -> bool {
        sys::peer::tcp_user(&self.0).is_ok_and(|user| user == Some(rustix::process::geteuid().as_raw()))
    }

    pub fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.confirm(Request::Set(&rooted(key), value))
    }

    pub fn get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.send(&[Request::Check(vec![&rooted(key)])])?;
        self.is_present()?.then(|| self.value(key)).transpose()
    }

    pub fn wait(&mut self, key: &str, timeout: Duration) -> io::Result<Option<Vec<u8>>> {
        self.send(&[Request::Wait(vec![&rooted(key)])])?;
        let is_cancelled = !self.is_readable_within(timeout)?;
        if is_cancelled {
            self.send(&[Request::Cancel])?;
        }
        let is_present = self.is_present()?;
        if is_present && is_cancelled && self.is_present()? {
            return Err(stranger());
        }
        is_present.then(|| self.value(key)).transpose()
    }

    /// Sends a request that has no reply, and returns when the server has acted on it.
    fn confirm(&mut self, request: Request) -> io::Result<()> {
        self.send(&[request, Request::Ping(MARK)])?;
        if self.array()? == MARK { Ok(()) } else { Err(stranger()) }
    }

    fn value(&mut self, key: &str) -> io::Result<Vec<u8>> {
        self.send(&[Request::Get(&rooted(key))])?;
        let length = u64::from_ne_bytes(self.array()?);
        if length > MAX_VALUE as u64 {
            return Err(io::Error::other(format!(
                "a value of {length} bytes is over the limit of {MAX_VALUE}"
            )));
        }
        let mut value = vec![0; length as usize];
        self.receive(&mut value)?;
        Ok(value)
    }

    fn is_present(&mut self) -> io::Result<bool> {
        match self.array()? {
            [PRESENT] => Ok(true),
            [MISSING] => Ok(false),
            _ => Err(stranger()),
        }
    }

    fn is_readable_within(&self, timeout: Duration) -> io::Result<bool> {
        let start = Instant::now();
        loop {
            let left = timeout.saturating_sub(start.elapsed()).try_into().ok();
            match poll(&mut [PollFd::new(&self.0, PollFlags::IN)], left.as_ref()) {
                Err(Errno::INTR) => {}
                ready => return Ok(ready? > 0),
            }
        }
    }

    fn send(&mut self, requests: &[Request]) -> io::Result<()> {
        let mut bytes = Vec::new();
        requests.iter().for_each(|request| request.encode(&mut bytes));
        self.0.write_all(&bytes).map_err(in_words)
    }

    fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.receive(&mut bytes).map(|()| bytes)
    }

    fn receive(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        self.0.read_exact(bytes).map_err(in_words)
    }
}

fn stranger() -> io::Error {
    io::Error::other("what answers there is not a store")
}

fn in_words(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::UnexpectedEof => io::Error::other("the server closed the connection"),
        ErrorKind::WouldBlock => io::Error::other(format!("the server was silent for {REPLY_LIMIT:?}")),
        _ => error,
    }
}
