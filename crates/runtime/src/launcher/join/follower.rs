//! A follower in a job that is joined: runs its host's daemon when it is summoned, and shows that host's output.

use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use wire::{Audience, Bootstrap, DaemonId, Message, Order, Readers, Report, Spec, Tag};

use super::{Decree, Hello, Join, Plea, Summons, frame};
use crate::control::JobState;
use crate::failure::Failure;
use crate::job::Plan;
use crate::launcher::root::Root;
use crate::launcher::{Haste, Launcher, console, requests};
use crate::link::{Arrival, Connection, Link};
use crate::wait::{self, Signals};

/// How long a daemon gets to clear up and exit.
const EXIT_PATIENCE: Duration = Duration::from_secs(3);

struct Follower {
    launcher: Launcher,
    leader: Link,
    /// This host's daemon, what it was told, and whether it has spoken, so that it can be spoken to.
    daemon: Option<(Root, Spec, bool)>,
    /// The most ranks that this host's command line allows.
    most_ranks: u32,
    /// When this host leaves the job without a verdict, and why.
    departure: Option<(Instant, Failure)>,
}

pub(super) async fn follow(
    mut plan: Plan,
    join: &Join,
    hello: Hello,
    connection: Connection,
    signals: Signals,
) -> Result<(), Failure> {
    let _ = connection.keep_alive(plan.spec.settings.host_timeout);
    let (sender, mut decrees) = mpsc::channel(1);
    let leader = Link::new(DaemonId::ROOT, connection.socket, Some(connection.cipher), sender);
    leader.listen();
    leader.send(frame(&Plea::Hello(hello)));
    // Whoever writes a rank's stdin may be giving it commands.
    (plan.spec.settings.readers, plan.spec.is_restored) = (Readers::Nobody, plan.survival.resume);
    let (launcher, most_ranks) = (Launcher::new(signals, plan, None)?, join.ranks.unwrap_or(join.slots));
    let mut follower = Follower { launcher, leader, daemon: None, most_ranks, departure: None };
    let outcome = follower.serve(&mut decrees).await;
    follower.dismiss_daemon().await;
    follower.launcher.close(outcome).await
}

impl Follower {
    async fn serve(&mut self, decrees: &mut mpsc::Receiver<(DaemonId, Arrival)>) -> Result<(), Failure> {
        loop {
            let launcher = &mut self.launcher;
            tokio::select! {
                Some((_, arrival)) = decrees.recv() => match arrival {
                    Arrival::Frame(frame) => match wire::decode(&frame.message.body).map_err(Failure::launcher)? {
                        Decree::Summons(summons) => self.obey(*summons).await?,
                        Decree::Verdict(verdict) => {
                            self.drain().await;
                            return verdict.map_or(Ok(()), |(status, message)| Err(Failure::new(status, message)));
                        }
                    },
                    Arrival::Closed(why) => return Err(Failure::launcher(format!("lost the rankrun that leads the job: {why}"))),
                },
                Some(arrival) = async { Some(self.daemon.as_mut()?.0.next().await) } => self.take(arrival),
                event = launcher.console.next() => self.show(event),
                signal = launcher.signals.next() => self.signalled(signal)?,
                call = launcher.desk.next() => {
                    let is_ended = launcher.answer_without_ranks(call, JobState::Running, "it is led by the rankrun on another host\n  help: ask there");
                    is_ended.map_or(Ok(()), |_| self.signalled(libc::SIGINT))?;
                }
                () = wait::until(launcher.timeout) => match launcher.time_out() {
                    _ if launcher.plan.spec.is_savable && self.daemon.is_some() => self.leader.send(frame(&Plea::TimedOut)),
                    failure => return Err(failure),
                },
                () = wait::until(self.departure.as_ref().map(|(time, _)| *time)) => return self.departure.take().map_or(Ok(()), |(_, why)| Err(why)),
            }
        }
    }

    async fn obey(&mut self, summons: Summons) -> Result<(), Failure> {
        self.drain().await;
        self.dismiss_daemon().await;
        let (identity, parent, spec) = summons.accept(self.launcher.plan.spec.clone());
        let is_sound = (1..spec.daemons()).contains(&identity.daemon.0)
            && spec.id.bytes().all(|byte| byte.is_ascii_hexdigit())
            && spec.placement.program_ranks(0).end == spec.placement.size()
            && spec.ranks_of(identity.daemon).len() <= self.most_ranks;
        if !is_sound {
            return Err(Failure::launcher(
                "the rankrun that leads the job asks for more than this host's command line does",
            ));
        }
        let directory = self
            .launcher
            .plan
            .survival
            .directory
            .as_ref()
            .and_then(|directory| std::path::absolute(directory).ok());
        let bootstrap = Bootstrap { identity, parent: Some(parent), spec, directory };
        let daemon = Root::start(&bootstrap).map_err(Failure::cannot("start a daemon on this host"))?;
        self.launcher.console.begin(&bootstrap.spec);
        self.daemon = Some((daemon, bootstrap.spec, false));
        Ok(())
    }

    fn take(&mut self, arrival: Arrival) {
        let Some((daemon, spec, has_spoken)) = &mut self.daemon else { return };
        let Arrival::Frame(frame) = arrival else {
            daemon
                .last_words()
                .into_iter()
                .for_each(|problem| self.leader.send(super::frame(&Plea::Failed(problem))));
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
            self.launcher.console.push(spec, frame.sender, stream, frame.message.payload.clone());
        }
    }

    /// Takes the rest of the output, until the daemon exits. The leader has ended it by now.
    async fn drain(&mut self) {
        let deadline = Instant::now() + EXIT_PATIENCE;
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
            daemon.dismiss(EXIT_PATIENCE).await;
        }
    }

    fn order(&self, order: &Order) {
        if let Some((daemon, _, true)) = &self.daemon {
            daemon.send(Audience::ALL, Message::new(Tag::ORDER, order));
        }
    }

    fn show(&mut self, event: console::Event) {
        match event {
            console::Event::Written => {}
            console::Event::Credit(_, credit) => self.order(&Order::Credit(credit)),
            console::Event::Awaited(stream) => self.order(&Order::Continue(stream)),
            console::Event::Broken(failure) if self.launcher.plan.spec.is_savable => {
                self.launcher.console.say(failure);
                self.leader.send(frame(&Plea::Signalled(libc::SIGTERM)));
            }
            console::Event::Broken(failure) => self.departure = Some((Instant::now(), failure)),
        }
    }

    /// What ends or saves the job is for the leader to do, on all hosts. Other signals go to the ranks here.
    fn signalled(&mut self, signal: i32) -> Result<(), Failure> {
        let (plan, takes_snapshot) =
            (&self.launcher.plan, Some(signal) == self.launcher.plan.survival.signal);
        let Some(failure) = requests::stopped_by(signal).filter(|_| !takes_snapshot) else {
            match signal {
                _ if takes_snapshot => self.leader.send(frame(&Plea::Signalled(signal))),
                libc::SIGTSTP => {}
                _ => self.order(&Order::Signal(signal)),
            }
            return Ok(());
        };
        // This host's output is in no snapshot, so a job that is being saved waits for its reader.
        let is_saved =
            plan.spec.is_savable && requests::saves_and_stops(signal, plan) && self.daemon.is_some();
        let was_asked = !is_saved && std::mem::replace(&mut self.launcher.haste, Haste::Asked) > Haste::None;
        if self.daemon.is_none() || signal == libc::SIGQUIT || signal == libc::SIGINT && was_asked {
            return Err(failure);
        }
        self.leader.send(frame(&Plea::Signalled(signal)));
        if !is_saved {
            self.departure.get_or_insert((Instant::now() + plan.presentation.grace + EXIT_PATIENCE, failure));
        }
        Ok(())
    }
}
