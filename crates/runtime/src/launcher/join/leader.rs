//! The leader of a job that is joined: gathers the hosts, and keeps in touch with their launchers.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use plan::{Host, HostId, HostList, Placement, ProgramRequest, Request};
use tokio::sync::mpsc;
use wire::{Contact, DaemonId, Identity, Problem, Spec};

use super::meeting::{Notice, Venue};
use super::{Decree, Hello, Join, Plea, Summons, frame, unless_stopped};
use crate::failure::{Failure, period, warn};
use crate::job::Plan;
use crate::launcher::entry;
use crate::link::{self, Arrival, Connection, Inbox, Link, Task};
use crate::wait::{self, Signals};

/// How many callers there may be beyond the hosts that the job takes.
const SPARE_CALLERS: usize = 64;
/// How long the verdict gets to leave.
const PARTING_LIMIT: Duration = Duration::from_secs(1);

/// What the follower that serves a daemon has to say.
pub(in crate::launcher) enum Word {
    Signalled(DaemonId, i32),
    TimedOut(DaemonId),
    Failed(DaemonId, Problem),
    Gone(DaemonId),
}

/// Links are numbered as they come, since no follower is any daemon until all have come.
pub(in crate::launcher) struct Followers {
    links: BTreeMap<DaemonId, Link>,
    callers: u32,
    /// The link of each host after the first.
    seats: Vec<DaemonId>,
    inbox: (Inbox, mpsc::Receiver<(DaemonId, Arrival)>),
    calls: mpsc::Receiver<Connection>,
    listener: Option<Task>,
    most: usize,
    timeout: Duration,
    _notice: Option<Notice>,
}

pub(super) async fn lead(
    mut plan: Plan,
    join: &Join,
    own: Hello,
    venue: Venue,
    mut signals: Signals,
) -> Result<(), Failure> {
    let listener = tokio::net::TcpListener::from_std(venue.listener).map_err(Failure::cannot("listen"))?;
    let (sender, calls) = mpsc::channel(SPARE_CALLERS);
    let mut followers = Followers {
        links: BTreeMap::new(),
        callers: 0,
        seats: Vec::new(),
        inbox: mpsc::channel(SPARE_CALLERS),
        calls,
        listener: Some(Task::spawn(link::answer_calls(listener, venue.identity, sender))),
        most: *join.nodes.end() as usize + SPARE_CALLERS,
        timeout: plan.spec.settings.host_timeout,
        _notice: venue.notice,
    };
    let hosts = unless_stopped(&mut signals, followers.gather(join, own)).await;
    followers.listener.take_if(|_| join.frees_port);
    match hosts.and_then(|hosts| place(&mut plan.spec, join, &hosts)).and_then(|()| entry::enter(plan)) {
        Ok(entry) => entry.pursue(signals, Some(followers)).await,
        Err(failure) => {
            let outcome = Err(failure);
            followers.dismiss(&outcome).await;
            outcome
        }
    }
}

/// Places the job on the hosts that came, the leader's first.
fn place(spec: &mut Spec, join: &Join, hosts: &[Hello]) -> Result<(), Failure> {
    let (mut seen, mut named) = (BTreeMap::<String, u32>::new(), Vec::new());
    spec.aliases.clear();
    for (id, host) in (0..).map(HostId).zip(hosts) {
        let earlier = seen.entry(host.name.to_lowercase()).and_modify(|count| *count += 1).or_default();
        spec.aliases.extend((*earlier > 0).then_some(id));
        let name = if *earlier > 0 { format!("{}+{earlier}", host.name) } else { host.name.clone() };
        named.push(Host { name, user: None, slots: host.slots });
    }
    let programs = vec![ProgramRequest { ranks: join.ranks, hosts: None }];
    spec.placement = Placement::new(&Request {
        hosts: HostList::of(named)?,
        programs,
        ppn: None,
        map_by: spec.settings.binding.map_by,
    })?;
    if (spec.placement.hosts().len() as usize) < hosts.len() {
        return Err(Failure::usage(format!(
            "-n leaves some of the {} hosts without a rank\n  help: give --ppn, the ranks of each host, instead",
            hosts.len()
        )));
    }
    Ok(())
}

impl Followers {
    /// Waits for the hosts. Returns them in the order of their ranks.
    async fn gather(&mut self, join: &Join, own: Hello) -> Result<Vec<Hello>, Failure> {
        let (least, most) = (*join.nodes.start() as usize, *join.nodes.end() as usize);
        let (mut come, mut deadline, mut is_last_call) =
            (BTreeMap::<DaemonId, Hello>::new(), Instant::now() + join.timeout, false);
        while come.len() + 1 < most && Instant::now() < deadline {
            if come.len() + 1 >= least && !std::mem::replace(&mut is_last_call, true) {
                deadline = Instant::now() + join.last_call;
            }
            tokio::select! {
                (link, plea) = self.hear() => match plea {
                    Some(Plea::Hello(hello)) => match objection(&own, &hello, come.values()) {
                        Some(objection) => self.turn_away(link, objection),
                        None => drop(come.insert(link, hello)),
                    },
                    _ => drop((come.remove(&link), self.links.remove(&link))),
                },
                () = wait::until(Some(deadline)) => {}
            }
        }
        let mut come: Vec<_> = come.into_iter().collect();
        come.sort_by(|(_, a), (_, b)| {
            (a.node_rank, a.name.len(), &a.name).cmp(&(b.node_rank, b.name.len(), &b.name))
        });
        let hosts: Vec<_> = [own].into_iter().chain(come.iter().map(|(_, hello)| hello.clone())).collect();
        self.seats = come.into_iter().map(|(link, _)| link).collect();
        let (count, names) = (hosts.len(), plan::compress_hosts(hosts.iter().map(|host| &*host.name)));
        if count < least {
            let help = format!(
                "check that the others have started with the same --join, or allow more time with --start-timeout\n  help: {}",
                store::Secret::HOW_TO_SHARE
            );
            return Err(Failure::launcher(format!(
                "only {count} of {least} hosts joined within {}: {names:.400}\n  help: {help}",
                period(join.timeout)
            )));
        } else if count < most {
            warn(format!("starting on the {count} of up to {most} hosts that came; the job will not grow"));
        }
        Ok(hosts)
    }

    /// The next plea on any link, or `None` for one that has closed.
    async fn hear(&mut self) -> (DaemonId, Option<Plea>) {
        loop {
            tokio::select! {
                Some(connection) = self.calls.recv() => if self.links.len() < self.most && connection.keep_alive(self.timeout).is_ok() {
                    self.callers = self.callers.wrapping_add(1);
                    let link = Link::new(DaemonId(self.callers), connection.socket, Some(connection.cipher), self.inbox.0.clone());
                    link.listen();
                    self.links.insert(DaemonId(self.callers), link);
                },
                Some((link, arrival)) = self.inbox.1.recv() => {
                    let Arrival::Frame(frame) = arrival else { return (link, None) };
                    return (link, wire::decode(&frame.message.body).ok());
                }
            }
        }
    }

    /// It closes the link when it has read this.
    fn turn_away(&self, link: DaemonId, why: String) {
        let verdict = Decree::Verdict(Some((crate::status::LAUNCHER, format!("cannot join the job: {why}"))));
        self.links.get(&link).into_iter().for_each(|link| link.send(frame(&verdict)));
    }

    pub async fn next(&mut self) -> Word {
        loop {
            let (link, plea) = self.hear().await;
            if plea.is_none() {
                self.links.remove(&link);
            }
            match (
                self.seats.iter().position(|&seat| seat == link).map(|seat| DaemonId(seat as u32 + 1)),
                plea,
            ) {
                (Some(daemon), Some(Plea::Signalled(signal))) => return Word::Signalled(daemon, signal),
                (Some(daemon), Some(Plea::TimedOut)) => return Word::TimedOut(daemon),
                (Some(daemon), Some(Plea::Failed(problem))) => {
                    return Word::Failed(daemon, Problem { status: problem.status.max(1), ..problem });
                }
                (Some(daemon), None) => return Word::Gone(daemon),
                _ => self.turn_away(link, "it has started without this host, and will not grow".into()),
            }
        }
    }

    /// Has a follower start its daemon. Returns false if it is gone.
    pub fn summon(&self, identity: Identity, parent: Contact, spec: &Spec) -> bool {
        let seat = (identity.daemon.0 as usize).checked_sub(1).and_then(|seat| self.seats.get(seat));
        let summons = Summons::new(identity, parent, spec);
        seat.and_then(|seat| self.links.get(seat))
            .map(|link| link.send(frame(&Decree::Summons(summons.into()))))
            .is_some()
    }

    /// Tells every follower how the job has ended.
    pub async fn dismiss(self, outcome: &Result<(), Failure>) {
        let verdict =
            frame(&Decree::Verdict(outcome.clone().err().map(|failure| (failure.status, failure.message))));
        self.links.values().for_each(|link| link.send(verdict.clone()));
        let flush = async {
            for link in self.links.values() {
                link.flush().await;
            }
        };
        let _ = tokio::time::timeout(PARTING_LIMIT, flush).await;
    }
}

/// Why `hello` cannot join `own` and those who have `come`.
fn objection<'a>(own: &Hello, hello: &Hello, mut come: impl Iterator<Item = &'a Hello>) -> Option<String> {
    if hello.terms != own.terms || hello.node_rank.is_some() != own.node_rank.is_some() {
        Some(format!(
            "{} differs in its version of rankrun, in --nodes or -n, or in having --node-rank or --checkpoint-dir",
            own.name
        ))
    } else if hello.name.len() > 64
        || hello.name.contains(char::is_control)
        || !(1..=plan::MAX_RANKS).contains(&hello.slots)
    {
        Some("this host's name or number of ranks is not valid".into())
    } else {
        let rank = hello.node_rank?;
        let holder = come.find(|other| other.node_rank == Some(rank)).or((rank == 0).then_some(own))?;
        Some(format!("{} has node rank {rank} already", holder.name))
    }
}
