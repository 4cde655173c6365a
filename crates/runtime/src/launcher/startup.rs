//! Starting a job. No rank runs until every host is up and has found that it can run its own.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::io::Read;
use std::time::{Duration, Instant};

use plan::{Rank, RankSet};
use wire::{Audience, DaemonId, Go, Message, Order, Problem, Ready, Report, Starter, Tag};

use super::Haste;
use super::archive::Origin;
use super::attempt::Attempt;
use super::roster::Presence;
use crate::control::{JobState, Reply};
use crate::failure::{Failure, period};
use crate::{environment, start};

/// After a first host has failed, how long the others get to say whether they fail too.
const STRAGGLER_PATIENCE: Duration = Duration::from_secs(3);
/// How much of a shipped program is on its way at once.
const SHIP_BYTES: u64 = 1 << 20;

impl Attempt<'_> {
    /// Returns whether the ranks run, or what is wrong with the snapshot.
    pub(super) async fn start(&mut self, origin: Option<&Origin>) -> Result<bool, String> {
        let hosts = self.await_hosts(STRAGGLER_PATIENCE).await;
        if self.verdict.is_alarmed() {
            return Ok(false);
        }
        self.warn(&hosts);
        // A host that is restored says at once if none of its ranks reads any more.
        let readers = self.spec.settings.readers;
        let reads = |daemon: &DaemonId| {
            !self.spec.is_guest(*daemon)
                && self.spec.ranks_of(*daemon).iter().any(|rank| readers.includes(rank))
        };
        self.launcher.input.begin(hosts.keys().copied().filter(reads));
        let runs = match origin {
            Some(origin) if self.spec.saves_itself => {
                self.restore(Some(origin)).await?
                    && self.spawn(&hosts, Some(origin.record.exited.clone())).await
            }
            Some(origin) => self.restore(Some(origin)).await?,
            None => self.spawn(&hosts, None).await,
        };
        if runs {
            self.launcher.console.explain(|| "the ranks run".into());
            self.launcher.wishes.finish(&Reply::Done);
            self.released =
                Some((Instant::now(), origin.map(|origin| origin.record.age).unwrap_or_default()));
            self.state = JobState::Running;
        }
        Ok(runs)
    }

    fn warn(&mut self, hosts: &BTreeMap<DaemonId, Ready>) {
        let warnings = hosts.iter().map(|(&daemon, host)| (daemon, &host.warnings[..]));
        Failure::each(&self.spec, warnings).into_iter().for_each(|it| self.launcher.console.say(it));
        self.is_movable = hosts.values().all(|host| host.can_restore);
    }

    async fn spawn(&mut self, hosts: &BTreeMap<DaemonId, Ready>, resumed_without: Option<RankSet>) -> bool {
        if self.spec.settings.ship
            && let Err(failure) = self.ship().await
        {
            self.verdict.interrupt(failure);
        }
        let Some(first) = hosts.get(&self.spec.daemon_of(Rank(0))).filter(|_| !self.verdict.is_alarmed())
        else {
            return false;
        };
        if self.spec.takes_images() && self.restore(None).await != Ok(true) {
            return false;
        }
        let go = Go {
            resumed_without,
            master_address: first.address,
            master_port: first.master_port.unwrap_or_default(),
            steer: self.spec.placement.hosts().len() > 1
                && (self.spec.network().is_some() || self.has_false_paths(hosts)),
        };
        self.order(Audience::ALL, &Order::Go(go));
        true
    }

    /// Notes that the machine of `daemon` cannot take the job.
    pub(super) fn refuse(&mut self, daemon: DaemonId, problem: Problem) {
        self.unfit.insert(daemon);
        self.verdict.problem(daemon, problem);
    }

    /// Waits for every daemon to be ready or to fail. Once one has failed, the rest get `patience`.
    pub(super) async fn await_hosts(&mut self, patience: Duration) -> BTreeMap<DaemonId, Ready> {
        let (mut hosts, mut retried) = (BTreeMap::new(), BTreeMap::<DaemonId, Problem>::new());
        let (total, limit) = (self.spec.placement.hosts().len(), self.spec.settings.start_limit());
        let (mut deadline, mut cut_short) = (Instant::now() + limit, None);
        let mut due = self.roster.at_work();
        let mut progress = self.launcher.console.progress("starting hosts", total.into(), false);
        while !due.is_empty() && self.launcher.haste == Haste::None {
            let (now, losses) = (Instant::now(), self.roster.losses());
            if now >= deadline {
                self.give_up_on(&due, retried);
                break;
            } else if self.verdict.is_alarmed() && now >= *cut_short.get_or_insert(now + patience) {
                break;
            }
            let wake = [
                Some(deadline),
                cut_short,
                progress.show(
                    hosts.len() as u64
                        - u64::from(self.spec.home.is_none() && hosts.contains_key(&DaemonId::ROOT)),
                ),
            ];
            let was_suspended = self.is_suspending;
            let report = self.step(wake.into_iter().flatten().min()).await;
            // The time for which Ctrl-Z has stopped the launcher is not the hosts'.
            if was_suspended {
                deadline = Instant::now() + limit;
            }
            match report {
                Some((daemon, Report::Ready(mut ready), _)) => {
                    self.launcher
                        .console
                        .explain(|| format!("{} is up at {}", self.spec.host_name(daemon), ready.address));
                    self.roster.set(daemon, Presence::Ready);
                    ready.problem.take().into_iter().for_each(|problem| self.refuse(daemon, problem));
                    due.remove(&daemon);
                    hosts.insert(daemon, ready);
                    // Unless the user set one, the limit is on making no progress.
                    if self.spec.settings.start_timeout.is_none() {
                        deadline = Instant::now() + limit;
                    }
                }
                Some((_, Report::Retrying(daemon, problem), _)) => {
                    self.launcher.console.explain(|| {
                        format!("trying again: {}", Failure::at(&self.spec, &[daemon].into(), &problem))
                    });
                    retried.insert(daemon, problem);
                }
                _ if losses != self.roster.losses() => due.retain(|&daemon| self.roster.is_at_work(daemon)),
                _ => {}
            }
        }
        hosts
    }

    fn give_up_on(&mut self, late: &BTreeSet<DaemonId>, mut retried: BTreeMap<DaemonId, Problem>) {
        // The root reports only once its children have called.
        let mut late = late.clone();
        if late.len() > 1 {
            late.remove(&DaemonId::ROOT);
        }
        let why = format!("it did not come up within {}", period(self.spec.settings.start_limit()));
        let check = match self.spec.starter {
            Starter::Ssh => "`ssh HOST true` works",
            Starter::Slurm => "`srun --overlap true` works",
            Starter::Join => "the rankrun there still runs",
        };
        let help = format!("check that {check}, or allow more time with --start-timeout");
        for daemon in self.roster.topmost(&late) {
            self.refuse(daemon, retried.remove(&daemon).unwrap_or_else(|| start::cannot_start(&why, &help)));
        }
    }

    /// Whether a host has an address that does not lead to it from the others.
    fn has_false_paths(&self, hosts: &BTreeMap<DaemonId, Ready>) -> bool {
        let distinct = hosts.iter().filter(|(daemon, _)| {
            self.spec.host_of(**daemon).is_some_and(|host| !self.spec.aliases.contains(&host))
        });
        let mut seen = HashSet::new();
        distinct
            .into_iter()
            .any(|(_, host)| host.has_bridge || !host.addresses.iter().all(|address| seen.insert(*address)))
    }

    async fn ship(&mut self) -> Result<(), Failure> {
        for (index, program) in self.spec.programs.clone().iter().enumerate() {
            let found = environment::locate(program, &environment::inherited(&self.spec, program), false);
            let path = found.map_err(|problem| Failure::of(&problem, &self.spec.head, ""))?;
            let unreadable = || Failure::cannot(format!("read {}", path.display()));
            let file = File::open(&path).map_err(unreadable())?;
            let mut progress =
                self.launcher.console.progress("shipping", file.metadata().map_or(0, |it| it.len()), true);
            let mut sent = 0;
            while !self.verdict.is_alarmed() {
                let mut piece = Vec::new();
                let length = (&file).take(SHIP_BYTES).read_to_end(&mut piece).map_err(unreadable())?;
                let order = Message::new(Tag::ORDER, &Order::Ship { program: index });
                self.root.send(Audience::ALL, order.carrying(piece.into()).bulk());
                self.gather(
                    None,
                    |it| it.verdict.is_alarmed(),
                    |report| matches!(report, Report::Shipped).then_some(()),
                )
                .await;
                sent += length as u64;
                progress.show(sent);
                if (length as u64) < SHIP_BYTES {
                    break;
                }
            }
            self.launcher.console.explain(|| format!("shipped {}", path.display()));
        }
        Ok(())
    }
}
