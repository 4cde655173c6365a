//! Opening a link: dialling a contact's addresses, and answering calls.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use proto::text::{period, reason};
use rustix::net::sockopt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use wire::{ANSWER_BYTES, Cipher, DaemonId, GREETING_BYTES, Identity, Opened, SEAL_BYTES};

use crate::wait::Task;

/// What is said of an address whose listener lacks the key.
const STRANGER: &str = "something that is not this job's daemon answered";
/// The start that each address has on the next. It makes the choice repeatable where several work.
const HEAD_START: Duration = Duration::from_millis(50);
/// The most callers that have not yet proved themselves. One more pushes out the oldest.
const MAX_UNPROVEN: usize = 256;
/// How long a caller has to prove itself.
const PROOF_LIMIT: Duration = Duration::from_secs(30);

/// A socket whose far end has proved to be `peer`.
pub struct Connection {
    /// Who it is.
    pub peer: DaemonId,
    /// The way there.
    pub socket: TcpStream,
    /// Seals and opens what crosses it.
    pub cipher: Cipher,
}

/// Why [`dial`] made no link.
pub struct Unreached {
    /// What came of each address, each on a new line.
    pub outcomes: String,
    /// Whether something answered that lacks the key.
    pub met_stranger: bool,
}

impl Connection {
    /// Has the kernel watch a link that carries no heartbeats, and keep firewalls from forgetting it.
    pub fn keep_alive(&self, limit: Duration) -> io::Result<()> {
        sockopt::set_socket_keepalive(&self.socket, true)?;
        let second = Duration::from_secs(1);
        sockopt::set_tcp_keepidle(&self.socket, (limit / 3).clamp(second, 60 * second))?;
        sockopt::set_tcp_keepintvl(&self.socket, (limit / 10).clamp(second, 10 * second))?;
        Ok(sockopt::set_tcp_user_timeout(&self.socket, limit.as_millis().min(i32::MAX as u128) as u32)?)
    }

    /// Sends an empty record: the caller's proof, or the callee's acceptance.
    async fn confirm(&mut self) -> io::Result<()> {
        let mut record = Vec::new();
        self.cipher.seal(&[], &mut record).map_err(io::Error::other)?;
        self.socket.write_all(&record).await
    }

    async fn await_confirmation(&mut self) -> io::Result<()> {
        let mut record = [0; SEAL_BYTES];
        self.socket.read_exact(&mut record).await?;
        match self.cipher.open(&mut record) {
            Ok(Opened { sealed: SEAL_BYTES, .. }) => Ok(()),
            _ => Err(io::Error::other(wire::Error::Stranger)),
        }
    }
}

/// Links to `peer` through the first of `addresses` that proves to be it.
pub async fn dial(
    me: Identity,
    peer: DaemonId,
    addresses: Vec<SocketAddr>,
    limit: Duration,
) -> Result<Connection, Unreached> {
    let (deadline, mut met_stranger) = (Instant::now() + limit, false);
    let mut outcomes = vec![format!("no answer within {}", period(limit)); addresses.len()];
    let (mut waiting, mut attempts) = (addresses.iter().copied().enumerate().peekable(), JoinSet::new());
    while waiting.peek().is_some() || !attempts.is_empty() {
        if let Some((index, address)) = waiting.next() {
            let me = me.clone();
            attempts.spawn_local(async move { (index, greet(&me, peer, address).await) });
        }
        let next = if waiting.peek().is_some() { Instant::now() + HEAD_START } else { deadline };
        let (index, attempt) = match timeout_at(next, attempts.join_next()).await {
            Ok(Some(Ok(finished))) => finished,
            _ if next == deadline => break,
            _ => continue,
        };
        // Only one connection at a time is confirmed, so the callee never has two to choose from.
        let confirmed = async {
            let mut connection = attempt?;
            connection.confirm().await?;
            connection.await_confirmation().await?;
            Ok::<_, io::Error>(connection)
        };
        match timeout(PROOF_LIMIT, confirmed).await {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                (outcomes[index], met_stranger) = (STRANGER.into(), true);
            }
            Ok(Err(error)) => outcomes[index] = reason(&error),
            Err(_) => {}
        }
    }
    let lines = addresses.iter().zip(outcomes).map(|(address, outcome)| format!("\n{address}: {outcome}"));
    Err(Unreached { outcomes: lines.collect(), met_stranger })
}

async fn greet(me: &Identity, peer: DaemonId, address: SocketAddr) -> io::Result<Connection> {
    let mut socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let (greeting, caller) = me.call(peer).map_err(io::Error::other)?;
    socket.write_all(&greeting).await?;
    let mut answer = [0; ANSWER_BYTES];
    socket.read_exact(&mut answer).await?;
    Ok(Connection { peer, socket, cipher: caller.finish(&answer).map_err(io::Error::other)? })
}

/// Hands over every caller that has the job's key. Others are closed without a word.
pub async fn answer_calls(listener: TcpListener, me: Identity, proven: mpsc::Sender<Connection>) {
    let mut unproven = VecDeque::<Task>::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Out of descriptors, most likely. Strangers are the first to give theirs back.
            unproven.pop_front();
            sleep(HEAD_START).await;
            continue;
        };
        unproven.retain(|task| !task.is_finished());
        if unproven.len() == MAX_UNPROVEN {
            unproven.pop_front();
        }
        let (me, proven) = (me.clone(), proven.clone());
        unproven.push_back(Task::spawn(async move {
            if let Ok(Ok(connection)) = timeout(PROOF_LIMIT, answer(&me, socket)).await {
                let _ = proven.send(connection).await;
            }
        }));
    }
}

async fn answer(me: &Identity, mut socket: TcpStream) -> io::Result<Connection> {
    socket.set_nodelay(true)?;
    let mut greeting = [0; GREETING_BYTES];
    socket.read_exact(&mut greeting).await?;
    let (peer, answer, cipher) = me.answer(&greeting).map_err(io::Error::other)?;
    socket.write_all(&answer).await?;
    let mut connection = Connection { peer, socket, cipher };
    connection.await_confirmation().await?;
    connection.confirm().await?;
    Ok(connection)
}
