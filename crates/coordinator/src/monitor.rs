//! Follows the hosts and ranks of one attempt through their reports, and decides whether the attempt has failed.

mod process_table;
mod root_cause;
mod stalls;

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use hub::protocol::EndingKind;
use plan::{Host, Rank, RankSet};
use proto::control::JobState;
use proto::text::{self, period};
use proto::{Ending, Error, Event, Exit, Growth, JobUpdate, Kind, Loss, Order, Plan, Report, Spec};
use tracing::info;
use wire::{Audience, DaemonId};

use self::process_table::Presence;
pub(crate) use self::process_table::ProcessTable;
pub(crate) use self::root_cause::RootCause;
use self::stalls::Stalls;
use crate::interface::{Output, StreamOrder};
use crate::port::Port;

pub(crate) struct Monitor {
    port: Port,
    plan: Rc<Plan>,
    spec: Rc<Spec>,
    state: JobState,
    processes: ProcessTable,
    cause: RootCause,
    stalls: Stalls,
    /// The daemons whose machines are lost, or cannot take the job.
    unfit: BTreeSet<DaemonId>,
    /// The first rank to leave MPI without finalizing, and when the others' grace period runs out.
    unfinalized_rank: Option<(Rank, Instant)>,
    /// The ranks whose MPI programs have ended without finalizing, inside a script that may run on.
    left_mpi: BTreeSet<Rank>,
    /// When the ranks began to run, and the job's age then.
    released: Option<(Instant, Duration)>,
    /// Whether every machine could restore the job.
    can_restore: bool,
    is_adding_hosts: bool,
}

impl Monitor {
    pub fn new(port: Port, plan: Rc<Plan>, spec: Rc<Spec>) -> Self {
        port.emit(Event::StateChanged(JobState::Starting));
        Self {
            state: JobState::Starting,
            processes: ProcessTable::new(&spec),
            cause: RootCause::new(spec.settings.keep_going),
            stalls: Stalls::default(),
            unfit: BTreeSet::new(),
            unfinalized_rank: None,
            left_mpi: BTreeSet::new(),
            released: None,
            can_restore: true,
            is_adding_hosts: false,
            port,
            plan,
            spec,
        }
    }

    pub fn spec(&self) -> &Rc<Spec> {
        &self.spec
    }

    pub fn processes(&self) -> &ProcessTable {
        &self.processes
    }

    pub fn cause(&self) -> &RootCause {
        &self.cause
    }

    pub fn cause_mut(&mut self) -> &mut RootCause {
        &mut self.cause
    }

    pub fn state(&self) -> JobState {
        self.state
    }

    pub fn set_state(&mut self, state: JobState) {
        self.state = state;
        self.port.emit(Event::StateChanged(state));
    }

    /// Whether the ranks have started, and are not being ended.
    pub fn is_running(&self) -> bool {
        matches!(self.state, JobState::Running | JobState::Saving)
    }

    pub fn can_restore(&self) -> bool {
        self.can_restore
    }

    /// The ranks run from now on. The job had run for `age` before.
    pub fn release(&mut self, age: Duration) {
        self.released = Some((self.port.now(), age));
        self.set_state(JobState::Running);
    }

    /// How long the job has run, over all its attempts and launchers.
    pub fn age(&self) -> Duration {
        self.released.map(|(then, age)| age + (self.port.now() - then)).unwrap_or_default()
    }

    pub fn grow(&mut self, growth: &Growth) {
        let spec = Rc::make_mut(&mut self.spec);
        spec.job.grow(growth);
        spec.attempt.spawned.push(growth.world.clone());
        self.processes.grow(growth.placement.size());
        self.port.send(Output::Streams(StreamOrder::Grow(self.spec.clone())));
    }

    /// Takes a `spec` that has more hosts, whose daemons are being started until [`Self::end_addition`].
    pub fn add_hosts(&mut self, spec: Spec) {
        self.processes.add_daemons(&spec);
        (self.spec, self.is_adding_hosts) = (spec.into(), true);
        self.port.send(Output::Streams(StreamOrder::Grow(self.spec.clone())));
    }

    /// Gives up on those that are not up, since they would miss the order to end.
    pub fn end_addition(&mut self) {
        self.processes.expected().into_iter().for_each(|daemon| self.processes.lose(daemon));
        self.is_adding_hosts = false;
    }

    /// Whether some daemons may miss an order to all, although the ranks run.
    pub fn is_adding_hosts(&self) -> bool {
        self.is_adding_hosts
    }

    /// For ranks that this attempt never starts.
    pub fn count_as_exited(&mut self, ranks: impl Iterator<Item = Rank>) {
        ranks.for_each(|rank| self.processes.ended(rank, &Ending::Status(0)));
    }

    /// Notes that the machine of `daemon` cannot take the job.
    pub fn refuse(&mut self, daemon: DaemonId, error: Error) {
        self.unfit.insert(daemon);
        self.cause.host_failed(daemon, error);
    }

    /// The machines that are lost, or cannot take the job. Some may repeat.
    pub fn unfit_machines(&self) -> Vec<Host> {
        self.unfit.iter().filter_map(|&daemon| Some(self.spec.machine(self.spec.host_of(daemon)?))).collect()
    }

    pub fn into_outcome(self) -> Result<(), Error> {
        self.cause.outcome(&self.spec)
    }

    /// Takes a report about hosts or ranks. Gives back one that a phase may be waiting for.
    pub fn hear(&mut self, from: DaemonId, report: Report) -> Option<Report> {
        let host = |daemon| self.spec.host_name(daemon);
        match report {
            Report::Ready(mut ready) => {
                info!("{} is up at {}", host(from), ready.address);
                self.processes.set(from, Presence::Ready);
                self.can_restore &= ready.can_restore;
                ready.error.take().into_iter().for_each(|error| self.refuse(from, error));
                return Some(Report::Ready(ready));
            }
            Report::Unreachable(daemon, error) if self.processes.presence(daemon) == Presence::Expected => {
                self.refuse(daemon, error);
                self.processes.lose(daemon);
            }
            Report::Lost(daemon, loss) => self.lose(daemon, loss),
            Report::Silent(daemon, silence) => {
                let limit = self.spec.settings.host_timeout;
                self.port.emit(Event::HostSilent { host: host(daemon), silence, limit });
            }
            Report::Heard(daemon) => self.port.emit(Event::HostHeard { host: host(daemon) }),
            Report::Failed(error) => self.cause.host_failed(from, error),
            Report::Unkillable(pids) => self.port.emit(Event::Unkillable { host: host(from), pids }),
            Report::Drained => self.processes.set(from, Presence::Drained),

            Report::Started(pids) => {
                info!("{} started", self.spec.place(&[from].into()));
                pids.into_iter().for_each(|(rank, pid)| self.processes.started(rank, pid));
            }
            Report::Finished(ranks) => {
                info!("{} exited with status 0", text::ranks(&ranks));
                self.count_as_exited(ranks.iter());
            }
            Report::Exited(exit) => self.exited(from, exit),
            Report::Left(rank) => {
                self.left_mpi.insert(rank);
                self.note_unfinalized(rank);
            }
            Report::Stalled(ranks, round, waited) => {
                let daemons = std::cell::LazyCell::new(|| self.spec.daemons_of(&ranks));
                if self.stalls.stalled(&ranks, round, waited, || daemons.len() as usize) {
                    info!("{} waits in a fence", host(from));
                    let inquiry = Order::Inquire(ranks.clone(), round, waited >= stalls::WORTH_A_WARNING);
                    self.port.order(daemons.iter().collect(), inquiry);
                }
            }
            Report::Missing(ranks, round, missing) => self.miss(&ranks, round, &missing),
            other => return Some(other),
        }
        None
    }

    fn exited(&mut self, from: DaemonId, exit: Exit) {
        info!("rank {} {}", exit.rank, exit.ending);
        self.processes.ended(exit.rank, &exit.ending);
        let is_unfinalized = exit.unfinalized && exit.ending == Ending::Status(0);
        if is_unfinalized {
            self.note_unfinalized(exit.rank);
        }
        if self.cause.tolerates(&exit) && self.state != JobState::Ending {
            let (rank, host, ending) = (exit.rank, self.spec.host_name(from), exit.ending.clone());
            self.port.emit(Event::RankFailed { rank, host, ending, goes_on: true });
            self.update(Audience::ALL, JobUpdate::Died(rank));
            self.announce(&exit);
        } else if is_unfinalized {
            self.announce(&exit);
        }
        self.cause.exited(exit);
    }

    /// Tells the programs that link rankrun's library of a rank's failure. Its own daemon passes the news on, so that
    /// the news follows the rank's last messages.
    pub fn announce(&self, exit: &Exit) {
        let daemon = self.spec.daemon_of(exit.rank);
        let (ranks, host) = (RankSet::from_iter([exit.rank]), self.spec.host_name(daemon));
        let ending =
            hub::protocol::Ending { ranks, host, kind: EndingKind::Failed, how: exit.ending.to_string() };
        self.update(daemon.into(), JobUpdate::Lost(ending));
    }

    fn update(&self, audience: Audience, update: JobUpdate) {
        self.port.order(audience, Order::Update(update));
    }

    fn note_unfinalized(&mut self, rank: Rank) {
        self.unfinalized_rank.get_or_insert((rank, self.port.now() + self.plan.limits.grace));
    }

    /// When [`Self::judge_unfinalized`] is due.
    pub fn unfinalized_deadline(&self) -> Option<Instant> {
        self.unfinalized_rank.map(|(_, deadline)| deadline)
    }

    /// Fails the job if any rank may still be waiting for the one that left MPI without finalizing.
    pub fn judge_unfinalized(&mut self) {
        let Some((rank, _)) = self.unfinalized_rank.take() else { return };
        let left = std::mem::take(&mut self.left_mpi);
        if self.spec.settings.keep_going || self.processes.running().iter().all(|other| left.contains(&other))
        {
            return;
        } else if self.processes.has_ended(rank) {
            return self.cause.missed(rank, true);
        }
        let host = self.spec.host_name(self.spec.daemon_of(rank));
        let what = format!(
            "the MPI program of rank {rank} on {host} ended without MPI_Finalize, and the script around it runs on"
        );
        self.cause.interrupt(Error::new(Kind::Unfinalized, what));
    }

    /// The `missing` ranks have not joined this round of the fence over `ranks`.
    fn miss(&mut self, ranks: &RankSet, round: u64, missing: &RankSet) {
        if let Some(rank) = missing.iter().find(|&rank| self.processes.has_ended(rank)) {
            if self.spec.settings.keep_going {
                return self.update(Audience::ALL, JobUpdate::Died(rank));
            }
            self.cause.missed(rank, false);
        } else if let Some((waited, missing)) = self.stalls.answered(ranks, round, missing) {
            let hosts = self.spec.host_names(self.spec.daemons_of(&missing).iter());
            self.port.emit(Event::FenceStalled { job: self.spec.job.id.clone(), waited, missing, hosts });
        }
    }

    fn lose(&mut self, daemon: DaemonId, loss: Loss) {
        if self.processes.is_needed(daemon) {
            let (why, help) = match loss {
                Loss::Link(why) => (why, ""),
                Loss::Silence(silence) => {
                    self.unfit.insert(daemon);
                    let help =
                        "check the host and its network; --host-timeout sets how long silence is borne";
                    (format!("it has been silent for {}", period(silence)), help)
                }
            };
            // A job that can go back to a snapshot, or to its start, loses less by that than by going on.
            let can_go_back = self.spec.is_savable() || self.plan.policy.max_restarts > 0;
            let goes_on = self.is_running()
                && self.spec.settings.keep_going
                && daemon != DaemonId::ROOT
                && !(self.cause.has_failed() || can_go_back);
            if self.is_running() {
                for lost in self.processes.at_work_below(daemon) {
                    self.lose_ranks(
                        lost,
                        if lost == daemon { &why } else { "the way to it is gone" },
                        goes_on,
                    );
                }
            }
            let error = Error::failed("lost the daemon", why, help);
            if goes_on {
                self.cause.host_tolerated(daemon, error)
            } else {
                self.cause.host_failed(daemon, error)
            }
        }
        self.processes.lose(daemon);
    }

    fn lose_ranks(&mut self, daemon: DaemonId, why: &str, goes_on: bool) {
        let host = self.spec.host_name(daemon);
        let ranks: RankSet =
            self.spec.ranks_of(daemon).iter().filter(|&it| !self.processes.has_ended(it)).collect();
        if ranks.is_empty() {
            return;
        }
        self.port.emit(Event::HostLost {
            host: host.clone(),
            ranks: ranks.clone(),
            why: why.into(),
            goes_on,
        });
        if goes_on {
            self.port.send(Output::Streams(StreamOrder::DropReader(daemon)));
            for rank in ranks.iter() {
                self.processes.ended(rank, &Ending::Signal(libc::SIGKILL));
                self.update(Audience::ALL, JobUpdate::Died(rank));
            }
        }
        let how = format!("was lost with its host: {why}");
        self.update(
            Audience::ALL,
            JobUpdate::Lost(hub::protocol::Ending { ranks, host, kind: EndingKind::HostLost, how }),
        );
    }
}
