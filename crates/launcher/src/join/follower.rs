//! A follower in a job that is joined: runs its host's daemon when the leader says so, and shows that host's output.

use std::time::{Duration, Instant};

use coordinator::{Outcome, Shutdown, stopped_by, timed_out};
use link::wait::{self, Signals};
use link::{Arrival, Connection, Link};
use proto::control::JobState;
use proto::{Bootstrap, Error, Order, Plan, Readers, Report, Spec};
use tokio::sync::mpsc;
use wire::{Audience, DaemonId};

use crate::console;
use crate::frontend::{self, Frontend};
use crate::join_protocol::{Assignment, FromFollower, FromLeader, Hello, Join, frame};
use crate::root::Root;

/// How long a daemon gets to clear up and exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

struct Follower {
    plan: Plan,
    frontend: Frontend,
    leader: Link,
    /// This host's daemon, what it was told, and whether it has spoken, so that it can be spoken to.
    daemon: Option<(Root, Spec, bool)>,
    /// The most ranks that this host's command line allows.
    max_ranks: u32,
    /// When `--timeout` runs out, until it has.
    timeout: Option<Instant>,
    shutdown: Option<Shutdown>,
    /// When this host leaves the job without word from the leader, and why.
    departure: Option<(Instant, Error)>,
}

pub(super) async fn follow(
    mut plan: Plan,
    join: &Join,
    hello: Hello,
    connection: Connection,
    signals: Signals,
) -> Result<(), Error> {
    if let Some(directory) = &plan.policy.directory {
        crate::location::describe_for_follower(directory, &mut plan.spec.attempt)?;
    }
    let _ = connection.keep_alive(plan.spec.settings.host_timeout);
    let (sender, mut inbox) = mpsc::channel(1);
    let leader = Link::new(DaemonId::ROOT, connection.socket, Some(connection.cipher), sender);
    leader.listen();
    leader.send(frame(&FromFollower::Hello(hello)));
    // Whoever writes a rank's stdin may be giving it commands.
    (plan.spec.settings.readers, plan.spec.attempt.is_restored) = (Readers::Nobody, plan.policy.resume);
    let mut follower = Follower {
        frontend: Frontend::open(signals, &plan, None)?,
        leader,
        daemon: None,
        max_ranks: join.ranks.unwrap_or(join.slots),
        timeout: plan.limits.timeout.map(|timeout| Instant::now() + timeout),
        shutdown: None,
        departure: None,
        plan,
    };
    let result = follower.serve(&mut inbox).await;
    follower.dismiss_daemon().await;
    follower
        .frontend
        .close(Outcome { result, shutdown: follower.shutdown, timeout: follower.timeout }, ())
        .await
}

impl Follower {
    async fn serve(&mut self, inbox: &mut mpsc::Receiver<(DaemonId, Arrival)>) -> Result<(), Error> {
        loop {
            tokio::select! {
                Some((_, arrival)) = inbox.recv() => match from_leader(arrival)? {
                    FromLeader::Assign(assignment) => self.start_daemon(*assignment).await?,
                    FromLeader::Spare => {
                        self.frontend.console().say("the job has all the hosts that it takes; this one waits as a spare");
                    }
                    FromLeader::Ended(outcome) => {
                        self.drain().await;
                        return outcome;
                    }
                },
                Some(arrival) = async { Some(self.daemon.as_mut()?.0.next().await) } => self.take(arrival),
                arrival = self.frontend.next() => self.serve_user(arrival)?,
                () = wait::until(self.timeout) => self.time_out()?,
                () = wait::until(self.departure.as_ref().map(|(time, _)| *time)) => {
                    return self.departure.take().map_or(Ok(()), |(_, why)| Err(why));
                }
            }
        }
    }

    async fn start_daemon(&mut self, assignment: Assignment) -> Result<(), Error> {
        self.drain().await;
        self.dismiss_daemon().await;
        let (identity, parent, spec) = assignment.accept(self.plan.spec.clone());
        let is_sound = (1..spec.daemons()).contains(&identity.daemon.0)
            && spec.job.id.bytes().all(|byte| byte.is_ascii_hexdigit())
            && spec.job.placement.program_ranks(0).end == spec.job.placement.size()
            && spec.ranks_of(identity.daemon).len() <= self.max_ranks;
        if !is_sound {
            return Err(Error::launcher(
                "the rankrun that leads the job asks for more than this host's command line does",
            ));
        }
        let bootstrap = Bootstrap { identity, parent: Some(parent), spec };
        let daemon = Root::start(&bootstrap)?;
        self.frontend.console().begin(&bootstrap.spec);
        self.daemon = Some((daemon, bootstrap.spec, false));
        Ok(())
    }

    fn take(&mut self, arrival: Arrival) {
        let Some((daemon, spec, has_spoken)) = &mut self.daemon else { return };
        let Arrival::Frame(frame) = arrival else {
            daemon.last_words().into_iter().for_each(|error| self.tell(FromFollower::Failed(error)));
            self.daemon = None;
            return;
        };
        *has_spoken = true;
        let streams = match wire::decode(&frame.message.body) {
            Ok(Report::Output(stream)) => vec![stream],
            Ok(Report::Closed(streams)) => streams,
            _ => Vec::new(),
        };
        for stream in streams {
            self.frontend.console().push(spec, frame.sender, stream, frame.message.payload.clone());
        }
    }

    /// Takes the rest of the output, until the daemon exits. The leader has ended it by now.
    async fn drain(&mut self) {
        let deadline = Instant::now() + EXIT_TIMEOUT;
        while let Some((daemon, ..)) = &mut self.daemon {
            tokio::select! {
                biased;
                arrival = daemon.next() => self.take(arrival),
                () = wait::until(Some(deadline)) => break,
            }
        }
    }

    async fn dismiss_daemon(&mut self) {
        if let Some((daemon, ..)) = self.daemon.take() {
            daemon.dismiss(EXIT_TIMEOUT).await;
        }
    }

    fn tell(&self, message: FromFollower) {
        self.leader.send(frame(&message));
    }

    fn order(&self, order: &Order) {
        if let Some((daemon, _, true)) = &self.daemon {
            daemon.send(Audience::ALL, order.message());
        }
    }

    fn serve_user(&mut self, arrival: frontend::Arrival) -> Result<(), Error> {
        match arrival {
            frontend::Arrival::Signal(signal) => return self.signalled(signal),
            frontend::Arrival::Call(call) => {
                let refusal = Error::launcher("it is led by the rankrun on another host").help("ask there");
                if self.frontend.answer_without_ranks(call, JobState::Running, refusal).is_some() {
                    return self.signalled(libc::SIGINT);
                }
            }
            frontend::Arrival::Console(event) => self.show(event),
        }
        Ok(())
    }

    fn show(&mut self, event: console::Event) {
        match event {
            console::Event::Written => {}
            console::Event::Credit(_, credit) => self.order(&Order::Credit(credit)),
            console::Event::Awaited(stream) => self.order(&Order::Continue(stream)),
            console::Event::Broken(error) if self.plan.spec.is_savable() => {
                self.frontend.console().say(error);
                self.tell(FromFollower::Signalled(libc::SIGTERM));
            }
            console::Event::Broken(error) => self.departure = Some((Instant::now(), error)),
        }
    }

    fn time_out(&mut self) -> Result<(), Error> {
        self.timeout = None;
        if !self.plan.spec.is_savable() || self.daemon.is_none() {
            self.shutdown = Some(Shutdown::Graceful);
            return Err(timed_out(&self.plan.limits));
        }
        self.tell(FromFollower::TimedOut);
        Ok(())
    }

    /// What ends or saves the job is for the leader to do, on all hosts. Other signals go to the ranks here.
    fn signalled(&mut self, signal: i32) -> Result<(), Error> {
        let takes_snapshot = Some(signal) == self.plan.policy.signal;
        let Some(error) = stopped_by(signal).filter(|_| !takes_snapshot) else {
            match signal {
                _ if takes_snapshot => self.tell(FromFollower::Signalled(signal)),
                libc::SIGTSTP => {}
                _ => self.order(&Order::Signal(signal)),
            }
            return Ok(());
        };
        // This host's output is in no snapshot, so a job that is being saved waits for its reader.
        let is_saved =
            self.plan.spec.is_savable() && self.plan.policy.saves_and_stops(signal) && self.daemon.is_some();
        let was_asked = !is_saved && self.shutdown.replace(Shutdown::Graceful).is_some();
        if self.daemon.is_none() || Shutdown::by(signal, was_asked, &self.plan.spec) == Shutdown::Forced {
            return Err(error);
        }
        self.tell(FromFollower::Signalled(signal));
        if !is_saved {
            self.departure.get_or_insert((Instant::now() + self.plan.limits.grace + EXIT_TIMEOUT, error));
        }
        Ok(())
    }
}

fn from_leader(arrival: Arrival) -> Result<FromLeader, Error> {
    match arrival {
        Arrival::Frame(frame) => wire::decode(&frame.message.body).map_err(Error::launcher),
        Arrival::Closed(why) => Err(Error::launcher("lost the rankrun that leads the job").because(why)),
    }
}
