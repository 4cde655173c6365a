//! Starts the daemons below this one, and those that others ask the root to start.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use link::start::{self, Binary, Shell};
use proto::text::reason;
use proto::{Bootstrap, Error, Kind, Report, Spec, StartRequest};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use wire::{Contact, DaemonId, Identity};

/// The most remote shells that log in at once. One that takes longer than [`LOGIN_TIMEOUT`] stops counting.
const MAX_LOGINS: usize = 64;
/// After this long, a daemon other than the root takes it that only the head may log in to hosts.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long daemons that have lost their link get to clear up before their remote shells are killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) enum News {
    /// For the launcher.
    Report(Box<Report>),
    /// For the root.
    Delegate(StartRequest),
}

struct Starter {
    spec: Rc<Spec>,
    me: Identity,
    binary: Rc<Binary>,
    logins: Semaphore,
    /// Each task sends a few, and one more for each retry.
    news: mpsc::UnboundedSender<News>,
}

pub(crate) struct Children {
    starter: Rc<Starter>,
    news: mpsc::UnboundedReceiver<News>,
    /// Those that carry a daemon end with it.
    shells: JoinSet<()>,
    /// Takes one contact for each daemon that is to start in a Slurm step.
    step: Option<mpsc::UnboundedSender<Contact>>,
    logging_in: Vec<(DaemonId, tokio::task::AbortHandle)>,
}

impl Children {
    pub fn new(spec: Rc<Spec>, me: Identity) -> Self {
        let (sender, news) = mpsc::unbounded_channel();
        let starter =
            Starter { spec, me, binary: Rc::default(), logins: Semaphore::new(MAX_LOGINS), news: sender };
        Self { starter: Rc::new(starter), news, shells: JoinSet::new(), step: None, logging_in: Vec::new() }
    }

    /// Takes a `spec` that has more daemons. Under Slurm they get a step of their own.
    pub fn grow(&mut self, spec: Rc<Spec>) {
        let Starter { me, binary, news, .. } = &*self.starter;
        let (me, binary, news) = (me.clone(), binary.clone(), news.clone());
        self.starter = Rc::new(Starter { spec, me, binary, logins: Semaphore::new(MAX_LOGINS), news });
        self.step = None;
    }

    pub fn start(&mut self, request: StartRequest) {
        let (starter, daemon) = (self.starter.clone(), request.daemon);
        let is_mine = request.parent.daemon() == starter.me.daemon;
        let is_root = starter.me.daemon == DaemonId::ROOT;
        match starter.spec.attempt.starter {
            proto::Starter::Join if is_root => return starter.report(Report::StartByFollower(request)),
            proto::Starter::Slurm if is_root && starter.spec.step_node(daemon).is_some() => {
                return self.start_in_step(request.parent);
            }
            proto::Starter::Agent if is_root && starter.spec.is_remote(daemon) => {
                return drop(self.shells.spawn_local(async move {
                    if let Err(error) = starter.ask_agent(request).await {
                        let why = format!("the script's agent cannot be reached: {}", reason(&error));
                        starter.report(Report::Unreachable(daemon, Error::cannot_start_daemon(why)));
                    }
                }));
            }
            // Only the root can start a daemon on the launcher's machine.
            proto::Starter::Ssh if starter.spec.is_remote(daemon) => {}
            _ if is_root => {}
            _ => return drop(starter.news.send(News::Delegate(request))),
        }
        let task = self.shells.spawn_local(async move {
            let news = match starter.carry(&request).await {
                Some(error) => News::Report(Report::Unreachable(daemon, error).into()),
                None => News::Delegate(request),
            };
            let _ = starter.news.send(news);
        });
        self.logging_in.extend(is_mine.then_some((daemon, task)));
    }

    /// Has the tasks of the Slurm step start the children of `parent`.
    fn start_in_step(&mut self, parent: Contact) {
        let parents = self.step.get_or_insert_with(|| {
            let (starter, (sender, parents)) = (self.starter.clone(), mpsc::unbounded_channel());
            let (identity, spec) = (starter.me.clone(), Spec::clone(&starter.spec));
            let bootstrap = Bootstrap { identity, parent: Some(parent.clone()), spec };
            self.shells.spawn_local(async move {
                let failed = |daemon, error| starter.report(Report::Unreachable(daemon, error));
                let error = start::slurm::carry(bootstrap, parents, failed).await;
                let daemons =
                    starter.spec.newest_daemons().filter(|&daemon| starter.spec.step_node(daemon).is_some());
                daemons.for_each(|daemon| failed(daemon, error.clone()));
            });
            sender
        });
        let _ = parents.send(parent);
    }

    /// Notes that `daemon` has called, so that its shell is worth waiting for at the end.
    pub fn linked(&mut self, daemon: DaemonId) {
        self.logging_in.retain(|(other, _)| *other != daemon);
    }

    pub async fn next(&mut self) -> Option<News> {
        self.news.recv().await
    }

    /// Waits, briefly, for the daemons to exit.
    pub async fn wait(mut self) {
        self.step = None;
        self.logging_in.iter().for_each(|(_, task)| task.abort());
        let _ = timeout(EXIT_TIMEOUT, async { while self.shells.join_next().await.is_some() {} }).await;
        self.shells.shutdown().await;
    }
}

impl Starter {
    /// Starts a daemon and waits for its end. Returns why it ended, or `None` if it is for the root to start.
    async fn carry(&self, request: &StartRequest) -> Option<Error> {
        let daemon = request.daemon;
        let opened = match self.me.daemon {
            DaemonId::ROOT => self.insist(daemon).await,
            _ => Ok(timeout(LOGIN_TIMEOUT, Shell::open(&self.spec, daemon)).await.ok()?.ok()?),
        };
        let mut shell = match opened {
            Ok(shell) => shell,
            Err(error) => return Some(error),
        };
        let identity = Identity { daemon, ..self.me.clone() };
        let bootstrap =
            Bootstrap { identity, parent: Some(request.parent.clone()), spec: Spec::clone(&self.spec) };
        let started = shell.start(bootstrap, &self.binary).await;
        Some(match started {
            Ok(()) => shell.ended().await,
            Err(error) => error,
        })
    }

    async fn ask_agent(&self, StartRequest { daemon, parent }: StartRequest) -> io::Result<()> {
        let host =
            self.spec.host_of(daemon).and_then(|host| self.spec.attempt.pool_hosts.get(host.0 as usize));
        let (&host, (directory, _)) = host.zip(pool::Directory::current()).ok_or(io::ErrorKind::NotFound)?;
        let (identity, spec) = (Identity { daemon, ..self.me.clone() }, Spec::clone(&self.spec));
        let request = pool::DaemonRequest::encode(host, &Bootstrap { identity, parent: Some(parent), spec });
        let _turn = self.logins.acquire().await;
        loop {
            match UnixStream::connect(directory.agent()).await {
                // The agent starts with the script, and may have a long queue. The launcher limits the wait.
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::NotFound
                            | io::ErrorKind::ConnectionRefused
                            | io::ErrorKind::WouldBlock
                    ) =>
                {
                    sleep(Duration::from_millis(1)).await
                }
                agent => return agent?.write_all(&request).await,
            }
        }
    }

    /// Logs in, trying again for as long as the host may just be late.
    async fn insist(&self, daemon: DaemonId) -> Result<Shell, Error> {
        let (deadline, mut pause) = (Instant::now() + self.spec.settings.retry_limit(), FIRST_PAUSE);
        loop {
            let turn = self.logins.acquire().await;
            let mut login = std::pin::pin!(Shell::open(&self.spec, daemon));
            let prompt = timeout(LOGIN_TIMEOUT, &mut login).await;
            drop(turn);
            match if let Ok(outcome) = prompt { outcome } else { login.await } {
                Err(error) if error.kind() == Kind::NotNow && Instant::now() < deadline => {
                    self.report(Report::Retrying(daemon, error));
                }
                outcome => return outcome,
            }
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    fn report(&self, report: Report) {
        let _ = self.news.send(News::Report(report.into()));
    }
}
