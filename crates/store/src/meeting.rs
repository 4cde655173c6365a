//! Finds out from a launcher's variables who this process is, and where the job's ranks meet.

mod rendezvous;

use std::sync::Arc;

use self::rendezvous::Rendezvous;
use crate::deadline::Deadline;
use crate::{Error, Memory, Prefixed, Serve, Store, Tcp, Url, WaitLimit};

/// The most ranks in a job.
const MAX_RANKS: u32 = 1 << 24;

/// What launchers call the rank and the size. The first pair that is set counts.
const IDENTITIES: [(&str, &str); 4] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    // A batch script, which is one process, has SLURM_NTASKS too.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

/// What tells jobs apart that use one store at the same time. Each is the same for all ranks of a job.
const JOB_NAMES: [&[&str]; 4] = [
    &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
    &["RANKRUN_JOB"],
    &["PMIX_NAMESPACE"],
    &["SLURM_JOB_ID", "SLURM_STEP_ID"],
];

/// This process's place in its job, and a store that the job's ranks share.
#[derive(Clone)]
pub struct Meeting {
    /// From 0 to `size - 1`.
    pub rank: u32,
    /// How many ranks there are.
    pub size: u32,
    /// It starts empty: no key of an earlier run, attempt or meeting is in it.
    pub store: Arc<dyn Store>,
}

/// Meets the other ranks of this job. **Every rank calls this**, as often as the others do.
///
/// The rank and the size are in `RANK` and `WORLD_SIZE`, or in the variables of Open MPI, Hydra or Slurm. A
/// process with none of them is a job of one rank. The store is the first of these:
///
/// 1. The one whose [`Url`] is in `RANKRUN_STORE`.
/// 2. That of torchrun's agent.
/// 3. One that rank 0 serves, and tells of at `MASTER_ADDR` and `MASTER_PORT`. That port may be PyTorch's
///    already, and is free for PyTorch afterwards.
///
/// ```
/// # use rankrun_store as store;
/// # use std::time::Duration;
/// let store::Meeting { rank, size, store } = store::from_env()?;
/// store.set(&format!("name/{rank}"), b"here")?;
/// let next = store.wait(&format!("name/{}", (rank + 1) % size), Duration::from_secs(30))?;
/// assert_eq!(next, b"here");
/// # Ok::<(), store::Error>(())
/// ```
pub fn from_env() -> Result<Meeting, Error> {
    from_env_with(WaitLimit::default(), |name| std::env::var(name).ok())
}

/// Like [`from_env`], with this limit on waiting, and with `variable` in place of the environment.
pub fn from_env_with(limit: WaitLimit, variable: impl Fn(&str) -> Option<String>) -> Result<Meeting, Error> {
    let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
    let (rank, size) = identity(&variable)?;
    let job = JOB_NAMES
        .iter()
        .find_map(|names| names.iter().map(|name| variable(name)).collect::<Option<Vec<_>>>());
    let rendezvous = Rendezvous::new(&job.unwrap_or_default().join("."), rank, size, Deadline::new(limit));
    let store: Arc<dyn Store> = if let Some(url) = variable("RANKRUN_STORE") {
        let url: Url = url.parse().map_err(|error| Error::Invalid(format!("RANKRUN_STORE: {error}")))?;
        Arc::new(in_shared_store(&rendezvous, url.open(limit)?)?)
    } else if size == 1 {
        Arc::new(Memory::new())
    } else {
        let (host, port) = master(&variable)?;
        if variable("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True") {
            Arc::new(in_shared_store(
                &rendezvous,
                Tcp::open_within(&host, port, Serve::PyTorch, &rendezvous.deadline)?,
            )?)
        } else if rank == 0 {
            Arc::new(as_server(&rendezvous, &host, port)?)
        } else {
            Arc::new(as_client(&rendezvous, &host, port)?)
        }
    };
    Ok(Meeting { rank, size, store })
}

fn identity(variable: &impl Fn(&str) -> Option<String>) -> Result<(u32, u32), Error> {
    for (rank_name, size_name) in IDENTITIES {
        match (variable(rank_name), variable(size_name)) {
            (Some(rank), Some(size)) => {
                let numbers = rank.parse().ok().zip(size.parse().ok());
                return numbers.filter(|&(rank, size)| rank < size && size <= MAX_RANKS).ok_or_else(|| {
                    Error::Invalid(format!(
                        "{rank_name}={rank} and {size_name}={size} do not name a rank of a job\n  \
                         help: ranks count from 0, and there are at most {MAX_RANKS}"
                    ))
                });
            }
            (Some(_), None) | (None, Some(_)) if rank_name == "RANK" => {
                return Err(Error::Invalid(
                    "only one of RANK and WORLD_SIZE is set\n  help: set both".into(),
                ));
            }
            _ => {}
        }
    }
    Ok((0, 1))
}

fn master(variable: &impl Fn(&str) -> Option<String>) -> Result<(String, u16), Error> {
    let host = variable("MASTER_ADDR").map(|host| host.trim_matches(['[', ']']).to_owned());
    let port = variable("MASTER_PORT").and_then(|port| port.parse().ok()).filter(|&port| port != 0);
    host.zip(port).ok_or_else(|| {
        Error::Invalid(
            "the launcher has not said where the ranks meet\n  help: set MASTER_ADDR and MASTER_PORT to a free \
             port of rank 0's host, or RANKRUN_STORE to the URL of a store"
                .into(),
        )
    })
}

/// A part of `store` that nobody has used. No variable could name it: the agents of one torchrun job count its
/// restarts differently.
fn in_shared_store<S: Store>(rendezvous: &Rendezvous, store: S) -> Result<Prefixed<S>, Error> {
    let part = if rendezvous.rank == 0 {
        let part = format!("rankrun/{}", crate::nonce::nonce()?);
        rendezvous.announce(&store, &part, &Prefixed::new(&store, &part))?;
        part
    } else {
        let part = rendezvous.ask(&store)?;
        rendezvous.arrive(&Prefixed::new(&store, &part))?;
        part
    };
    Ok(Prefixed::new(store, format!("{part}/keys")))
}

fn as_server(rendezvous: &Rendezvous, host: &str, port: u16) -> Result<Prefixed<Tcp>, Error> {
    let store = Tcp::open_within(host, 0, Serve::Yes, &rendezvous.deadline)?;
    // If the port is taken, it is by PyTorch's store, which does as well: only the number of a port passes there.
    let shared = Tcp::open_first(host, port, &[Serve::Yes, Serve::PyTorch], &rendezvous.deadline)?;
    let announced = rendezvous.announce(&shared, &store.port().to_string(), &store);
    shared.close();
    announced.and_then(|()| rendezvous.release(&store))?;
    Ok(Prefixed::new(store, "keys"))
}

fn as_client(rendezvous: &Rendezvous, host: &str, port: u16) -> Result<Prefixed<Tcp>, Error> {
    let ask = || rendezvous.ask(&Tcp::open_within(host, port, Serve::PyTorch, &rendezvous.deadline)?);
    let address = match ask() {
        // What answered may have been a store of PyTorch's that rank 0 was about to close.
        Err(Error::Other(_)) => ask()?,
        answer => answer?,
    };
    let port = address.parse().map_err(|_| {
        Error::other(
            "rank 0 meets in another way\n  help: give every rank the same TORCHELASTIC_USE_AGENT_STORE",
        )
    })?;
    let store = Tcp::open_within(host, port, Serve::No, &rendezvous.deadline)?;
    rendezvous.arrive(&store)?;
    // Until then, PyTorch's client would find rank 0's temporary store at the port.
    rendezvous.wait_for_release(&store)?;
    Ok(Prefixed::new(store, "keys"))
}
