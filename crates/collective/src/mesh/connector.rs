//! The thread that dials and accepts. It waits for no one connection, so a stranger or a dead address stalls nothing.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::device::{Listeners, Route, SOCKET_FLAGS};
use super::handshake::{Credentials, Handshake, Progress};
use super::rendezvous::{AddressBook, RankInfo};
use crate::engine::{Engine, Node, PeerId};
use crate::limits::MAX_STRANGERS;
use crate::transport::Link;
use crate::tuning::{DIAL_STAGGER, SLICE};

/// How often a peer is dialled again after it has hung up, as it does to make way for newer connections.
const REDIALS: u32 = 8;

/// Dropping it ends the thread, and closes the ports.
pub struct Running {
    node: Arc<Node>,
    is_over: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Release);
        self.node.dial_bell.ring();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// The attempts to reach one peer.
struct Dial {
    untried: VecDeque<Route>,
    attempts: Vec<(Route, Handshake)>,
    /// When the next route gets its turn, unless all attempts fail sooner. Never, beside a Unix socket.
    next: Option<Instant>,
    redials: u32,
    /// Whether the peer has declined, because another connection between the two is ahead.
    is_declined: bool,
    failures: Vec<String>,
}

impl Dial {
    fn note(&mut self, route: Route, error: &io::Error) {
        let has_hung_up = matches!(
            error.kind(),
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
        );
        match route {
            _ if has_hung_up && self.redials < REDIALS => {
                self.redials += 1;
                self.untried.push_front(route);
            }
            Route::Local(_) if error.kind() == ErrorKind::ConnectionRefused => {}
            Route::Local(_) => self.failures.push(format!("its Unix socket: {error}")),
            Route::Network(address) => self.failures.push(format!("{address}: {error}")),
        }
    }
}

pub struct Connector {
    node: Arc<Node>,
    me: Credentials,
    infos: Vec<RankInfo>,
    listeners: Listeners,
    /// Accepted connections that have yet to prove themselves, oldest first.
    accepted: VecDeque<Handshake>,
    dials: BTreeMap<PeerId, Dial>,
    /// By peer: whether it has a link, or has been given up.
    is_settled: Vec<bool>,
}

impl Connector {
    pub fn new(
        node: Arc<Node>,
        rank: PeerId,
        AddressBook { secret, infos }: AddressBook,
        listeners: Listeners,
    ) -> Self {
        let is_settled = (0..infos.len()).map(|peer| peer == rank as usize).collect();
        let me = Credentials { rank, secret };
        Self { node, me, infos, listeners, accepted: VecDeque::new(), dials: BTreeMap::new(), is_settled }
    }

    pub fn start(mut self) -> io::Result<Running> {
        let (node, is_over) = (self.node.clone(), Arc::new(AtomicBool::new(false)));
        let flag = is_over.clone();
        let thread = sys::signal::spawn_with_signals_blocked("rankrun-connect", move || {
            while !flag.load(Ordering::Acquire) {
                self.take_orders();
                for peer in Vec::from_iter(self.dials.keys().copied()) {
                    self.advance_dial(peer);
                }
                self.accept();
                self.advance_accepted();
                self.wait();
            }
        })?;
        Ok(Running { node, is_over, thread: Some(thread) })
    }

    fn with_engine<T>(&self, action: impl FnOnce(&mut Engine) -> T) -> T {
        let mut engine = self.node.lock();
        let result = action(&mut engine);
        self.node.wake_others(&mut engine);
        result
    }

    fn take_orders(&mut self) {
        for peer in self.with_engine(|engine| std::mem::take(&mut engine.to_dial)) {
            if !self.is_settled[peer as usize] {
                let (mine, theirs) = (&self.infos[self.me.rank as usize], &self.infos[peer as usize]);
                let untried = Route::all(mine, theirs, &self.listeners.interfaces);
                let (attempts, failures) = (Vec::new(), Vec::new());
                self.dials.insert(
                    peer,
                    Dial { untried, attempts, next: None, redials: 0, is_declined: false, failures },
                );
            }
        }
    }

    fn advance_dial(&mut self, peer: PeerId) {
        let Some(dial) = self.dials.get_mut(&peer) else { return };
        for (route, mut handshake) in std::mem::take(&mut dial.attempts) {
            match handshake.advance(&self.me) {
                Ok(Progress::Taken) => return self.settle(peer, handshake.into_link()),
                Ok(Progress::Declined) => (dial.is_declined, dial.next) = (true, None),
                Ok(_) => dial.attempts.push((route, handshake)),
                Err(error) => dial.note(route, &error),
            }
        }
        while !dial.is_declined
            && (dial.attempts.is_empty() || dial.next.is_some_and(|next| next <= Instant::now()))
        {
            dial.next = None;
            let Some(route) = dial.untried.pop_front() else { break };
            let is_local = matches!(route, Route::Local(_));
            match route.dial().and_then(|socket| Handshake::dial(socket, is_local, &self.me, peer)) {
                Ok(handshake) => {
                    dial.attempts.push((route, handshake));
                    dial.next = (!is_local).then(|| Instant::now() + DIAL_STAGGER);
                }
                Err(error) => {
                    dial.note(route, &error);
                    dial.next = Some(Instant::now());
                }
            }
        }
        if dial.attempts.is_empty() && !dial.is_declined {
            let why =
                if dial.failures.is_empty() { "it has no address".into() } else { dial.failures.join("; ") };
            self.settle(peer, Err(io::Error::other(why)));
        }
    }

    fn accept(&mut self) {
        for (index, listener) in self.listeners.sockets.iter().enumerate() {
            for _ in 0..MAX_STRANGERS {
                match rustix::net::accept_with(listener, SOCKET_FLAGS) {
                    Ok(socket) => self.accepted.extend(Handshake::greet(socket, index == 0, &self.me)),
                    Err(error @ (Errno::MFILE | Errno::NFILE)) => {
                        let trouble =
                            format!("this rank cannot accept a connection: {error}; raise `ulimit -n`");
                        self.with_engine(|engine| engine.trouble = Some(trouble));
                        // The listener stays readable.
                        std::thread::sleep(SLICE);
                        break;
                    }
                    Err(_) => break,
                }
            }
        }
    }

    fn advance_accepted(&mut self) {
        for mut handshake in std::mem::take(&mut self.accepted) {
            match handshake.advance(&self.me) {
                Ok(Progress::Proved(peer)) if self.wants(peer) => match handshake.take(&self.me) {
                    Ok(link) => self.settle(peer, Ok(link)),
                    Err(error) => {
                        let trouble = format!("this rank could not take a connection: {error}");
                        self.with_engine(|engine| engine.trouble = Some(trouble));
                    }
                },
                Ok(Progress::Proved(_)) => handshake.decline(&self.me),
                Ok(_) => self.accepted.push_back(handshake),
                Err(_) => {}
            }
        }
        self.accepted.drain(..self.accepted.len().saturating_sub(self.infos.len() + MAX_STRANGERS));
    }

    /// Of two ranks that dial each other, the higher one's connection is kept.
    fn wants(&self, peer: PeerId) -> bool {
        self.is_settled.get(peer as usize) == Some(&false)
            && !(peer < self.me.rank && self.dials.contains_key(&peer))
    }

    fn settle(&mut self, peer: PeerId, link: io::Result<Link>) {
        self.dials.remove(&peer);
        self.is_settled[peer as usize] = true;
        self.with_engine(|engine| match link {
            Ok(link) => engine.install(peer, link),
            Err(error) => engine.lose(peer, format!("it has ended, or cannot be reached ({error})")),
        });
    }

    /// The listener speaks first, so a connection that is being made is watched for input too.
    fn wait(&self) {
        let attempts = self.dials.values().flat_map(|dial| &dial.attempts).map(|(_, handshake)| handshake);
        let sockets =
            attempts.chain(&self.accepted).map(|handshake| &handshake.socket).chain(&self.listeners.sockets);
        let next = self.dials.values().filter_map(|dial| dial.next).min();
        self.node.dial_bell.poll(
            &mut sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect(),
            next.map(|next| next.saturating_duration_since(Instant::now())),
        );
    }
}
