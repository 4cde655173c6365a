//! A group of ranks that can talk to each other, and how one is made from another.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use store::Store;

use crate::algorithm::{Shares, exchange};
use crate::call::{Call, Kind};
use crate::engine::{Node, Pace, PeerId, WaitPolicy};
use crate::error::{Error, Result, require};
use crate::mesh::{Locality, Mesh};
use crate::options::Options;
use crate::process::Process;
use crate::request::{Queue, Request};
use crate::session::{Session, cells};
use crate::topology::{Team, Topology};

/// A group of ranks, with its own order of collectives and its own tags.
///
/// A clone is another handle to the same context. Collectives on one context are for one thread at a time;
/// messages, and different contexts, may be used from any number of threads. The links close when the last
/// context that shares them is dropped.
#[derive(Clone)]
pub struct Context {
    shared: Arc<Shared>,
    timeout: Duration,
}

struct Shared {
    membership: Membership,
    topology: Topology,
    pace: Pace,
    queue: Queue,
}

/// A context's entry in the engine.
struct Membership {
    mesh: Arc<Mesh>,
    id: u64,
}

impl Drop for Membership {
    fn drop(&mut self) {
        if self.mesh.process.is_current() {
            let mut engine = self.mesh.node.lock();
            engine.forget(self.id);
            self.mesh.node.wake_others(&mut engine);
        }
    }
}

impl Context {
    /// Meets the other ranks at `store`, and connects to them. It returns once all have come.
    ///
    /// The store is not needed afterwards. It may hold an earlier run's keys, and may serve any number of
    /// contexts in turn. Those that are made at the same time each need a [prefix](store::Prefixed).
    pub fn new(rank: usize, size: usize, store: &dyn Store, options: Options) -> Result<Self> {
        let (mesh, locality) = Mesh::meet(rank, size, store, options)?;
        let peers: Vec<_> = (0..size as PeerId).collect();
        // Until it is known who shares a host, each rank is taken to have its own.
        let topology = Topology::new(peers.clone(), peers.clone(), rank);
        let timeout = mesh.options.timeout;
        let first = Self::assemble(Membership { mesh, id: Mesh::FIRST_CONTEXT }, topology, false, timeout);

        let mut all = vec![locality; size];
        let membership = first.introduce(&mut all)?;
        membership.mesh.stop_listening_unless_lazy();
        let topology = Topology::new(peers, all.iter().map(|locality| locality.host).collect(), rank);
        Ok(Self::assemble(membership, topology, locality.is_crowded(&all), timeout))
    }

    /// A context of one rank, which needs no store.
    pub fn alone() -> Result<Self> {
        Self::new(0, 1, &store::Memory::default(), Options::default())
    }

    fn introduce(&self, all: &mut [Locality]) -> Result<Membership> {
        let (membership, (team, nothing)) =
            (self.derive(Kind::Connect, all)?, (self.team(), Shares::even(0, 1, self.size())));
        if !membership.mesh.options.lazy {
            // A word from every other rank shows that every link is up.
            exchange::alltoall(
                &mut self.session(Call::new(Kind::Connect))?,
                team,
                (&[], &nothing),
                (&[], &nothing),
            )?;
        }
        Ok(membership)
    }

    /// Agrees on a new context's id, while every rank fills in its element of `all` for the others.
    fn derive<T: bytemuck::Pod>(&self, kind: Kind, all: &mut [T]) -> Result<Membership> {
        let shares = Shares::even(size_of_val(all), 1, self.size());
        let mut session = self.session(Call::new(kind))?;
        let id = session.register_context();
        let result =
            exchange::allgather(&mut session, self.team(), cells(bytemuck::cast_slice_mut(all)), &shares);
        drop(session);
        let membership = Membership { mesh: self.shared.membership.mesh.clone(), id };
        result.map(|()| membership)
    }

    fn assemble(membership: Membership, topology: Topology, is_crowded: bool, timeout: Duration) -> Self {
        let me = topology.peers[topology.rank];
        let others = topology.peers.iter().copied().filter(|&peer| peer != me).collect();
        membership.mesh.node.lock().group(membership.id).others = others;
        let pace = match topology.host_count {
            _ if is_crowded => Pace::Crowded,
            1 => Pace::Spin,
            _ => Pace::Yield,
        };
        let shared = Arc::new(Shared { membership, topology, pace, queue: Queue::default() });
        Self { shared, timeout }
    }

    /// A new context of the same ranks, over the same links. It is a collective, and costs a barrier.
    pub fn duplicate(&self) -> Result<Self> {
        let membership = self.derive::<u8>(Kind::Duplicate, &mut [])?;
        Ok(self.select(membership, &Vec::from_iter(0..self.size())))
    }

    /// A new context of the ranks that give the same `color`, in the order of their `key` and then of their
    /// ranks. It is a collective, and costs a small allgather. A rank without a color gets no context.
    ///
    /// ```
    /// # let context = rankrun_collective::Context::alone()?;
    /// let half = context.split(Some(context.rank() as i64 % 2), 0)?.expect("it gave a color");
    /// assert_eq!(half.rank(), context.rank() / 2);
    /// # Ok::<(), rankrun_collective::Error>(())
    /// ```
    pub fn split(&self, color: Option<i64>, key: i64) -> Result<Option<Self>> {
        let mine = [color.is_some().into(), color.unwrap_or(0), key];
        let mut all = vec![mine; self.size()];
        let membership = self.derive(Kind::Split, &mut all)?;
        let mut ranks: Vec<_> = (0..self.size()).filter(|&rank| all[rank][..2] == mine[..2]).collect();
        ranks.sort_by_key(|&rank| all[rank][2]);
        Ok(color.map(|_| self.select(membership, &ranks)))
    }

    fn select(&self, membership: Membership, ranks: &[usize]) -> Self {
        let Topology { peers, hosts, .. } = self.topology();
        let [peers, hosts] = [peers, hosts].map(|all| ranks.iter().map(|&rank| all[rank]).collect());
        let rank = ranks.iter().position(|&rank| rank == self.rank()).unwrap_or(0);
        Self::assemble(
            membership,
            Topology::new(peers, hosts, rank),
            self.shared.pace == Pace::Crowded,
            self.timeout,
        )
    }

    /// This rank, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.topology().rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.topology().peers.len()
    }

    /// The [size of bcube's groups](Options::base).
    #[inline]
    pub fn base(&self) -> usize {
        self.shared.membership.mesh.options.base
    }

    /// The number of hosts: of sets of ranks that share memory.
    pub fn hosts(&self) -> usize {
        self.topology().host_count
    }

    /// Whether `rank` is on this rank's host.
    pub fn is_local(&self, rank: usize) -> bool {
        self.topology().hosts.get(rank) == self.topology().hosts.get(self.rank())
    }

    /// How long this handle's waits may last while nothing arrives.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Another handle to this context, with another timeout.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// Breaks the context, from any thread. Its waits and later calls fail with [`Error::Aborted`] on every rank.
    pub fn abort(&self) {
        if !self.process().is_current() {
            return;
        }
        let mut engine = self.node().lock();
        let group = engine.group(self.id());
        let first = group.begun - u64::from(group.is_in_call);
        engine.fail(self.id(), first, Error::Aborted { rank: self.rank() });
        self.node().wake_others(&mut engine);
    }

    /// Runs collectives in the background, where they advance without the caller.
    ///
    /// They take their place in the context's order now: after all that was started earlier, and before any
    /// later collective, blocking or not. `work` owns its buffers.
    ///
    /// ```
    /// # use rankrun_collective::{Context, Op};
    /// # let context = Context::alone()?;
    /// let mut gradients = vec![0.5f32; 1000];
    /// let request = context.start(move |context| {
    ///     context.allreduce(&mut gradients, Op::Average)?;
    ///     Ok(gradients)
    /// })?;
    /// // Compute meanwhile.
    /// assert_eq!(request.wait()?[0], 0.5);
    /// # Ok::<(), rankrun_collective::Error>(())
    /// ```
    pub fn start<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Context) -> Result<T> + Send + 'static,
    ) -> Result<Request<T>> {
        self.process().check()?;
        require!(!self.queue().is_this_thread(), "a request cannot start another on its own context");
        let (request, promise) = Request::new(self.wait_policy().interrupt.cloned(), self.process());
        let context = self.clone();
        self.queue().push(Box::new(move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| work(&context))).inspect_err(|_| context.abort());
            context.queue().finish_one();
            // First, so that the caller's handle is the last, and dropping that closes the links.
            drop(context);
            promise.fulfil(outcome);
        }))?;
        Ok(request)
    }

    /// Waits for all that has been [started](Self::start). Every collective does so before it touches its arrays.
    #[inline]
    pub fn drain(&self) -> Result<()> {
        self.process().check()?;
        if self.queue().is_idle() || self.queue().is_this_thread() {
            return Ok(());
        }
        // An interrupt breaks the context, as it would inside the collective.
        self.start(|_| Ok(()))?.wait().inspect_err(|_| self.abort())
    }

    /// Begins a collective, after those that are in the background.
    #[inline]
    pub(crate) fn session(&self, call: Call) -> Result<Session<'_>> {
        self.drain()?;
        Session::begin(self.node(), self.id(), self.topology(), self.wait_policy(), call)
    }

    #[inline]
    pub(crate) fn wait_policy(&self) -> WaitPolicy<'_> {
        let interrupt = self.shared.membership.mesh.options.interrupt.as_ref();
        WaitPolicy { pace: self.shared.pace, timeout: self.timeout, interrupt, is_greedy: false }
    }

    pub(crate) fn check_rank(&self, rank: usize) -> Result<()> {
        require!(
            rank < self.size(),
            "there is no rank {rank} among {} ranks, which count from 0",
            self.size()
        );
        Ok(())
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.shared.membership.id
    }

    #[inline]
    pub(crate) fn node(&self) -> &Arc<Node> {
        &self.shared.membership.mesh.node
    }

    #[inline]
    pub(crate) fn process(&self) -> Process {
        self.shared.membership.mesh.process
    }

    #[inline]
    pub(crate) fn topology(&self) -> &Topology {
        &self.shared.topology
    }

    #[inline]
    pub(crate) fn team(&self) -> Team<'_> {
        self.topology().everyone()
    }

    #[inline]
    fn queue(&self) -> &Queue {
        &self.shared.queue
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Context(rank {} of {})", self.rank(), self.size())
    }
}
