//! The launcher's end of the control socket, where `ps`, `kill` and `stacks` call.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use plan::{Rank, RankSet};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use wire::{DaemonId, Spec, Thread};

use crate::control::{self, Reply, Request};
use crate::link::Task;

/// The most callers at once. Others are turned away.
const MAX_CALLERS: usize = 64;
const MAX_REQUEST_BYTES: u64 = 1 << 20;
/// How long a caller gets to say what it wants.
const REQUEST_LIMIT: Duration = Duration::from_secs(10);
/// How long hosts get to read their ranks' stacks.
const STACKS_LIMIT: Duration = Duration::from_secs(20);

/// A request. Its caller waits until this is answered or dropped.
pub(super) struct Call {
    pub request: Request,
    replies: mpsc::Sender<Reply>,
}

impl Call {
    pub fn reply(self, reply: Reply) {
        let _ = self.replies.try_send(reply);
    }
}

pub(super) struct Desk {
    calls: mpsc::Receiver<Call>,
    held: Vec<Call>,
    _listener: Task,
}

impl Desk {
    pub fn open(spec: &Spec) -> io::Result<Self> {
        let listener = std::os::unix::net::UnixListener::bind_addr(&control::address(spec)?)?;
        listener.set_nonblocking(true)?;
        let (sender, calls) = mpsc::channel(MAX_CALLERS);
        Ok(Self {
            calls,
            held: Vec::new(),
            _listener: Task::spawn(listen(UnixListener::from_std(listener)?, sender)),
        })
    }

    pub async fn next(&mut self) -> Call {
        match self.calls.recv().await {
            Some(call) => call,
            None => std::future::pending().await,
        }
    }

    /// Keeps a caller waiting until the launcher exits.
    pub fn hold(&mut self, call: Call) {
        self.held.push(call);
    }
}

async fn listen(listener: UnixListener, calls: mpsc::Sender<Call>) {
    let mut callers = JoinSet::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        while callers.try_join_next().is_some() {}
        if control::is_ours(&socket).is_some() && callers.len() < MAX_CALLERS {
            callers.spawn_local(serve(socket, calls.clone()));
        }
    }
}

async fn serve(mut socket: UnixStream, calls: mpsc::Sender<Call>) -> Option<()> {
    let mut request = Vec::new();
    timeout(REQUEST_LIMIT, (&mut socket).take(MAX_REQUEST_BYTES).read_to_end(&mut request))
        .await
        .ok()?
        .ok()?;
    let (sender, mut replies) = mpsc::channel(2);
    calls.send(Call { request: wire::decode(&request).ok()?, replies: sender }).await.ok()?;
    while let Some(reply) = replies.recv().await {
        socket.write_all(&control::framed(&reply)).await.ok()?;
    }
    Some(())
}

/// The ranks' stacks, as they come in for those who have asked.
pub(super) struct Stacks {
    pub callers: Vec<Call>,
    pub deadline: Instant,
    due: BTreeSet<DaemonId>,
    groups: BTreeMap<Result<Vec<Thread>, String>, Vec<Rank>>,
}

impl Stacks {
    pub fn new(due: BTreeSet<DaemonId>) -> Self {
        Self { callers: Vec::new(), deadline: Instant::now() + STACKS_LIMIT, due, groups: BTreeMap::new() }
    }

    /// Returns whether that was the last host.
    pub fn add(&mut self, daemon: DaemonId, stacks: Vec<(Rank, Result<Vec<Thread>, String>)>) -> bool {
        if self.due.remove(&daemon) {
            stacks.into_iter().for_each(|(rank, threads)| self.groups.entry(threads).or_default().push(rank));
        }
        self.due.is_empty()
    }

    pub fn hand_over(mut self, spec: &Spec, running: &RankSet) {
        let unheard: Vec<_> =
            running.iter().filter(|&rank| self.due.contains(&spec.daemon_of(rank))).collect();
        if !unheard.is_empty() {
            self.groups.insert(Err("the host did not answer".into()), unheard);
        }
        let groups: Vec<_> =
            self.groups.into_iter().map(|(threads, ranks)| (RankSet::from_iter(ranks), threads)).collect();
        self.callers.into_iter().for_each(|call| call.reply(Reply::Stacks(groups.clone())));
    }
}
