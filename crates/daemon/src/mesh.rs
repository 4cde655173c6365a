//! A daemon's place among the others: drives the router and the liveness watch with real links.
//!
//! The root has the launcher in place of a parent. It passes reports up and orders down, and does not watch it. A
//! daemon that has joined another's job has a launcher beside its parent, to show its output.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use link::wait::Task;
use link::{Arrival, Connection, Inbox, Interfaces, Link};
use overlay::{Change, Liveness, Output, Router, Ticket, Timing};
use proto::text::reason;
use proto::{Error, Loss, Report, Spec, StartRequest, Starter};
use tokio::sync::mpsc;
use tokio::time::{Interval, MissedTickBehavior};
use wire::{Audience, Contact, DaemonId, Frame, Identity, Message, Tag};

use crate::batch::ReportBatch;
use crate::children::{Children, News};

/// Stands for the launcher among the root's links.
const LAUNCHER: DaemonId = DaemonId(u32::MAX);
/// How many frames may wait for the daemon before its links stop reading.
const INBOX_FRAMES: usize = 64;
/// How long a daemon's addresses get to answer.
const DIAL_LIMIT: Duration = Duration::from_secs(15);

pub(crate) enum Event {
    Message(DaemonId, Message),
    /// Another heartbeat's time has passed.
    Tick,
    /// [`Mesh::address`] may have an answer now.
    Settled,
    /// The way to the launcher is gone, and with it the job.
    Orphaned,
}

pub(crate) struct Mesh {
    spec: Rc<Spec>,
    me: Identity,
    interfaces: Interfaces,
    router: Router,
    uplink: DaemonId,
    links: BTreeMap<DaemonId, Link>,
    /// The peers whose direct links are to be read as soon as they are up.
    switched: BTreeSet<DaemonId>,
    inbox: (Inbox, mpsc::Receiver<(DaemonId, Arrival)>),
    calls: (mpsc::Sender<Connection>, mpsc::Receiver<Connection>),
    tasks: Vec<Task>,
    children: Children,
    /// The children that have neither called nor failed to.
    expected: BTreeSet<DaemonId>,
    /// This host's address on a path that has been seen to work.
    proven: Option<IpAddr>,
    timing: Timing,
    liveness: Liveness<DaemonId>,
    ticks: Interval,
    pings: BTreeMap<Ticket, (DaemonId, Instant)>,
    /// Goes out before any other report but output.
    batch: ReportBatch,
}

impl Mesh {
    /// Links to the parent, and begins to start the children.
    pub async fn join(spec: Rc<Spec>, me: Identity, parent: Option<Contact>) -> Result<Self, Error> {
        let settings = &spec.settings;
        let (interfaces, timing) =
            (Interfaces::find(spec.network().as_ref())?, Timing::new(settings.host_timeout));
        let (inbox, calls) = (mpsc::channel(INBOX_FRAMES), mpsc::channel(INBOX_FRAMES));
        let mut liveness = Liveness::new(timing);
        let answering =
            (spec.daemons() > 1).then(|| listen(&spec, &me, &interfaces, &calls.0)).transpose()?;
        let (port, task) = answering.unzip();
        let (uplink, link, proven) = match parent {
            None => {
                (LAUNCHER, Link::new(LAUNCHER, launcher().map_err(cannot_link)?, None, inbox.0.clone()), None)
            }
            Some(parent) => {
                let Connection { peer, socket, cipher } =
                    call_parent(&spec, &me, &interfaces, &parent).await?;
                liveness.watch(peer, timing.lease);
                let proven = socket.local_addr().map_err(cannot_link)?.ip().to_canonical();
                (peer, Link::new(peer, socket, Some(cipher), inbox.0.clone()), Some(proven))
            }
        };
        let mut links = BTreeMap::from([(uplink, link)]);
        if spec.is_guest(me.daemon) {
            links.insert(
                LAUNCHER,
                Link::new(LAUNCHER, launcher().map_err(cannot_link)?, None, inbox.0.clone()),
            );
        }
        links.values().for_each(Link::listen);

        let contact = interfaces.contact(me.daemon, port.unwrap_or(0), proven);
        let router = Router::new(contact.clone(), me.epoch, spec.tree());
        let mut children = Children::new(spec.clone(), me.clone());
        router.children().for_each(|daemon| children.start(StartRequest { daemon, parent: contact.clone() }));
        let mut ticks = tokio::time::interval(timing.interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            expected: router.children().collect(),
            links,
            switched: BTreeSet::new(),
            pings: BTreeMap::new(),
            batch: ReportBatch::default(),
            spec,
            me,
            interfaces,
            router,
            uplink,
            inbox,
            calls,
            tasks: task.into_iter().collect(),
            children,
            proven,
            timing,
            liveness,
            ticks,
        })
    }

    /// Takes a `spec` that has more daemons, and begins to start those that are this one's children.
    pub fn grow(&mut self, spec: Rc<Spec>) -> Result<(), Error> {
        let (before, mut contact) = (self.spec.daemons(), self.router.contact().clone());
        if before == 1 {
            let (port, task) = listen(&spec, &self.me, &self.interfaces, &self.calls.0)?;
            contact = self.interfaces.contact(self.me.daemon, port, None);
            self.tasks.push(task);
        }
        self.router.grow(contact.clone(), &spec.tree());
        self.children.grow(spec.clone());
        self.spec = spec;
        for daemon in self.router.children().filter(|child| child.0 >= before) {
            self.expected.insert(daemon);
            self.children.start(StartRequest { daemon, parent: contact.clone() });
        }
        Ok(())
    }

    /// This host's address towards the others. The root learns it from its children's calls.
    pub fn address(&self) -> Option<IpAddr> {
        self.proven.or_else(|| self.expected.is_empty().then(|| self.interfaces.default_address()))
    }

    /// Listens where the other hosts' restored ranks can reach this one's.
    pub fn listen_for_resolver(&self) -> Result<std::net::TcpListener, Error> {
        Interfaces::listen_on(
            self.address(),
            self.spec.settings.ports.as_ref().filter(|_| self.spec.daemons() > 1),
        )
    }

    pub fn send(&mut self, audience: Audience, message: Message) -> Result<(), overlay::Error> {
        self.router.send(audience, message)
    }

    pub fn report(&mut self, report: &Report) {
        self.send_up(Message::new(Tag::REPORT, report));
    }

    /// Sends a message to the root.
    pub fn send_up(&mut self, message: Message) {
        self.send_batch();
        self.send_to_root(message);
    }

    pub fn send_batch(&mut self) {
        let (finished, closed) = self.batch.take();
        finished.into_iter().for_each(|report| self.send_to_root(Message::new(Tag::REPORT, &report)));
        closed.into_iter().for_each(|report| self.show(&report, Bytes::new()));
    }

    fn send_to_root(&mut self, message: Message) {
        if let Err(error) = self.router.send(DaemonId::ROOT.into(), message) {
            self.report(&Report::Failed(Error::failed("cannot report", error, "")));
        }
    }

    /// Sends a report about output to the launcher that shows it: the one beside this daemon, if there is any.
    pub fn show(&mut self, report: &Report, payload: Bytes) {
        let message = Message::new(Tag::REPORT, report).carrying(payload).bulk();
        match self.links.get(&LAUNCHER) {
            Some(launcher) => {
                launcher.send(Frame::new(self.me.epoch, self.me.daemon, LAUNCHER.into(), message))
            }
            None => self.send_to_root(message),
        }
    }

    pub fn interfaces(&self) -> &Interfaces {
        &self.interfaces
    }

    /// The routine news that waits to be sent together.
    pub fn batch(&mut self) -> &mut ReportBatch {
        &mut self.batch
    }

    /// Asks for a direct link to `peer`.
    pub fn connect(&mut self, peer: DaemonId) {
        self.router.connect(peer);
    }

    pub fn is_linked_to(&self, peer: DaemonId) -> bool {
        self.router.is_linked_to(peer)
    }

    /// Reports the time of a round trip to `peer`.
    pub fn ping(&mut self, peer: DaemonId) {
        self.pings.insert(self.router.ping(peer), (peer, Instant::now()));
    }

    /// Tells the neighbours that this host lives.
    pub fn heartbeat(&mut self) {
        for neighbour in self.router.children().chain(self.router.parent()).collect::<Vec<_>>() {
            self.router.heartbeat(neighbour);
        }
    }

    /// Sends what is waiting to be sent, and serves the links until there is something for the daemon.
    pub async fn next(&mut self) -> Event {
        loop {
            let event = match self.router.poll() {
                Some(output) => self.carry_out(output),
                None => tokio::select! {
                    Some((peer, arrival)) = self.inbox.1.recv() => self.take(peer, arrival),
                    Some(connection) = self.calls.1.recv() => self.adopt(connection),
                    Some(news) = self.children.next() => self.relay(news),
                    _ = self.ticks.tick() => Some(self.tick()),
                    () = link::wait::until(self.batch.due) => {
                        self.send_batch();
                        None
                    }
                },
            };
            if let Some(event) = event {
                return event;
            }
        }
    }

    /// Closes every link, which ends the daemons below.
    pub fn leave(self) -> Children {
        self.children
    }

    fn carry_out(&mut self, output: Output) -> Option<Event> {
        match output {
            Output::Transmit(peer, frame) => self.links.get(&peer)?.send(frame),
            Output::Dial(contact) => {
                let (addresses, calls) = (self.interfaces.order(&contact, None), self.calls.0.clone());
                let call = link::dial(self.me.clone(), contact.daemon(), addresses, DIAL_LIMIT);
                self.tasks.push(Task::spawn(async move {
                    if let Ok(connection) = call.await {
                        let _ = calls.send(connection).await;
                    }
                }));
            }
            Output::Listen(peer) => {
                self.switched.insert(peer);
                self.links.get(&peer)?.listen();
            }
            Output::Deliver(from, message) => match message.tag {
                Tag::NONE => {}
                Tag::REPORT | Tag::START if self.uplink != LAUNCHER => {}
                Tag::REPORT => {
                    self.links.get(&LAUNCHER)?.send(Frame::new(self.me.epoch, from, LAUNCHER.into(), message))
                }
                Tag::START => {
                    let request: StartRequest = wire::decode(&message.body).ok()?;
                    if request.parent.daemon() == from {
                        self.children.start(request);
                    }
                }
                _ => return Some(Event::Message(from, message)),
            },
            Output::Completed(ticket) => {
                let (peer, sent) = self.pings.remove(&ticket)?;
                self.report(&Report::Pong(peer, sent.elapsed()));
            }
            Output::Gap(peer) => {
                let what = format!("lost messages from {}", self.spec.host_name(peer));
                self.report(&Report::Failed(Error::failed(what, "the link between the two hosts broke", "")));
            }
        }
        None
    }

    fn take(&mut self, peer: DaemonId, arrival: Arrival) -> Option<Event> {
        let outcome = match arrival {
            Arrival::Frame(frame) if peer == LAUNCHER && self.uplink != LAUNCHER => {
                return Some(Event::Message(DaemonId::ROOT, frame.message));
            }
            Arrival::Frame(frame) if peer == LAUNCHER => self.router.send(frame.audience, frame.message),
            // What a link had read before it was given up is dropped with it.
            Arrival::Frame(frame) => {
                self.links.get(&peer).map_or(Ok(()), |_| self.router.handle(peer, frame))
            }
            Arrival::Closed(why) => return self.lose(peer, Loss::Link(why)),
        };
        self.lose(peer, Loss::Link(outcome.err()?.to_string()))
    }

    fn lose(&mut self, peer: DaemonId, loss: Loss) -> Option<Event> {
        self.links.remove(&peer)?;
        self.liveness.forget(peer);
        if peer == self.uplink || peer == LAUNCHER {
            return Some(Event::Orphaned);
        } else if self.router.is_neighbour(peer) {
            self.report(&Report::Lost(peer, loss));
        } else {
            self.router.link_down(peer);
        }
        None
    }

    fn adopt(&mut self, connection: Connection) -> Option<Event> {
        let peer = connection.peer;
        let is_child = self.expected.remove(&peer);
        if is_child {
            self.children.linked(peer);
            self.liveness.watch(peer, self.timing.silence_limit);
            // A caller on this very host shows nothing about the network. In a script that has moved, a caller's old
            // address may be this machine's.
            let is_foreign = |far: SocketAddr| self.interfaces.name_of(far.ip().to_canonical()).is_none();
            let far = connection.socket.peer_addr().is_ok_and(is_foreign)
                || self.spec.attempt.starter == Starter::Agent && self.spec.is_remote(peer);
            let near = connection.socket.local_addr().ok().filter(|_| far);
            self.proven = self.proven.or(near.map(|near| near.ip().to_canonical()));
        } else if connection.keep_alive(self.spec.settings.host_timeout).is_err()
            || !self.router.link_up(peer)
        {
            return None;
        }
        let link = Link::new(peer, connection.socket, Some(connection.cipher), self.inbox.0.clone());
        if is_child || self.switched.contains(&peer) {
            link.listen();
        }
        self.links.insert(peer, link);
        is_child.then_some(Event::Settled)
    }

    fn relay(&mut self, news: News) -> Option<Event> {
        match news {
            News::Delegate(request) => self.send_up(Message::new(Tag::START, &request)),
            News::Report(report) => {
                self.report(&report);
                let Report::Unreachable(daemon, _) = *report else { return None };
                return self.expected.remove(&daemon).then_some(Event::Settled);
            }
        }
        None
    }

    fn tick(&mut self) -> Event {
        for (peer, change) in self.liveness.tick(|peer| self.links.get(&peer).is_some_and(Link::take_heard)) {
            match change {
                Change::Lost(silence) => {
                    if let Some(event) = self.lose(peer, Loss::Silence(silence)) {
                        return event;
                    }
                }
                _ if peer == self.uplink => {}
                Change::Silent(silence) => self.report(&Report::Silent(peer, silence)),
                Change::Heard => self.report(&Report::Heard(peer)),
            }
        }
        Event::Tick
    }
}

fn cannot_link(error: io::Error) -> Error {
    Error::failed("cannot link to other daemons", reason(&error), "")
}

/// Returns the port, and the task that answers the other daemons' calls there.
fn listen(
    spec: &Spec,
    me: &Identity,
    interfaces: &Interfaces,
    calls: &mpsc::Sender<Connection>,
) -> Result<(u16, Task), Error> {
    let listener = interfaces.listen(spec.settings.ports.as_ref())?;
    let listener = tokio::net::TcpListener::from_std(listener).map_err(cannot_link)?;
    let port = listener.local_addr().map_err(cannot_link)?.port();
    Ok((port, Task::spawn(link::answer_calls(listener, me.clone(), calls.clone()))))
}

/// The root's socket to the launcher.
fn launcher() -> io::Result<tokio::net::UnixStream> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.set_nonblocking(true)?;
    tokio::net::UnixStream::from_std(socket)
}

async fn call_parent(
    spec: &Spec,
    me: &Identity,
    interfaces: &Interfaces,
    parent: &Contact,
) -> Result<Connection, Error> {
    let login = std::env::var("SSH_CONNECTION").ok();
    let hint = login.and_then(|login| login.split(' ').next()?.parse().ok());
    let limit = DIAL_LIMIT.min(spec.settings.start_limit() / 2);
    link::dial(me.clone(), parent.daemon(), interfaces.order(parent, hint), limit).await.map_err(|link::Unreached { outcomes, .. }| {
        let why = format!("it reaches {} at none of its addresses{outcomes}", spec.host_name(parent.daemon()));
        let help = "name a network that joins the hosts with --network, or open ports with --ports; if hosts can reach only the launcher's, give a --fanout as large as their number";
        Error::cannot_start_daemon(why).help(help)
    })
}
