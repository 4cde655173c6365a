//! A job that shares its hosts with others: a step of a script, or one of several jobs in an allocation.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::time::Duration;

use plan::{Host, HostList, Placement, Request};
use pool::{Directory, Ledger, Listing, Shares, Wanted};
use proto::control::{StepState, StepStatus};
use proto::{Error, Spec};

use crate::locate::{Positions, this_host};

/// After so long, one of the steps that wait says so.
const LONG_WAIT: Duration = Duration::from_secs(30);

/// The slots that a job has taken. Dropping this frees them.
#[derive(Debug, Default)]
pub struct Claim {
    ledger: Option<Ledger>,
    /// Only a step of a script has one.
    listing: Option<Listing>,
}

impl Claim {
    /// Moves the job of `spec`, which is placed by `request`, to free slots. A step of a script waits for some.
    pub(crate) fn take(spec: &mut Spec, request: &Request) -> Result<Self, Error> {
        if let Some((_, pool)) = Directory::current() {
            environment::insist_on_changes(&mut spec.job, &pool.hosts_own);
        }
        let Some(hosts) = crate::batch::allocation().ok().flatten().filter(|_| !spec.job.is_script) else {
            return Ok(Self::default());
        };
        let (positions, alone) = (Positions::new(hosts.hosts(), &this_host()), spec.job.placement.clone());
        let position = &|host: &Host| positions.of(host);
        let wanted =
            Wanted { request, alone: &alone, width: slots_per_rank(spec), pool: hosts.hosts(), position };
        let Some((directory, _)) = Directory::current() else {
            return Ok(Self::in_allocation(spec, &wanted, ledger_of(&hosts)).unwrap_or_default());
        };

        let failed = Error::cannot("take slots for the step");
        let (id, name, ranks) = (spec.job.id.clone(), spec.job.name.clone(), alone.size());
        let waiting = StepStatus { id, name, state: StepState::Waiting, ranks, hosts: None };
        let is_long = std::cell::OnceCell::new();
        let explain = || {
            let what = format!("step {} is waiting for free slots, and others may be", waiting.name);
            let help = "`rankrun ps JOB` lists the steps; if they wait for each other, give the script more slots, as with --ppn";
            directory.is_first_to("wait").then(|| crate::warn(Error::launcher(what).help(help)))
        };
        let take = || {
            let (listing, ledger) = (Listing::new(directory)?, Ledger::open(&directory.slots())?);
            ledger
                .take(&wanted, |waited| match waited {
                    Duration::ZERO => listing.show(&waiting),
                    _ if waited >= LONG_WAIT => _ = is_long.get_or_init(explain),
                    _ => {}
                })
                .map(|taken| (taken, listing, ledger))
        };
        let (taken, listing, ledger) = take().map_err(failed)?;
        settle(spec, wanted.pool, taken);
        let hosts = Some(spec.host_names(spec.hosts()));
        listing.show(&StepStatus { state: StepState::Running, hosts, ..waiting });
        directory.await_release();
        Ok(Self { ledger: Some(ledger), listing: Some(listing) })
    }

    /// A job that cannot keep the books runs where it would alone.
    fn in_allocation(spec: &mut Spec, wanted: &Wanted, path: PathBuf) -> Option<Self> {
        let claim = Self { ledger: Some(Ledger::open(&path).ok()?), listing: None };
        settle(spec, wanted.pool, claim.ledger.as_ref()?.take_now(wanted).ok()??);
        spec.attempt.ledger = Some(path);
        Some(claim)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.ledger.take().filter(|_| self.listing.is_none()).into_iter().for_each(Ledger::remove);
    }
}

fn settle(spec: &mut Spec, pool: &[Host], (placement, shares): (Placement, Shares)) {
    let (positions, mut shares) = (Positions::new(pool, &this_host()), HashMap::<_, _>::from_iter(shares));
    let share = |host: Host| Some((shares.remove(&positions.of(&host)?)?, host.name));
    spec.attempt.shares = placement.hosts().iter().filter_map(share).map(|(it, name)| (name, it)).collect();
    spec.job.placement = placement;
}

/// A slot of Slurm's is a task, which may have several cores.
fn slots_per_rank(spec: &Spec) -> u32 {
    let per_slot = std::env::var("SLURM_CPUS_PER_TASK").ok().and_then(|count| count.parse::<u32>().ok());
    spec.settings.binding.cpus_per_rank.unwrap_or(1).div_ceil(per_slot.unwrap_or(1).max(1)).max(1)
}

fn ledger_of(allocation: &HostList) -> PathBuf {
    let mut key = DefaultHasher::new();
    (rustix::process::geteuid(), pool::batch_job(), wire::encode(allocation)).hash(&mut key);
    std::env::temp_dir().join(format!("rankrun.slots-{:016x}", key.finish()))
}
