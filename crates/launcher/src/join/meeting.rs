//! Decides which rankrun leads, and links the others to it.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::{Duration, Instant};

use link::{Connection, Interfaces};
use proto::text::{period, reason};
use proto::{Error, Spec};
use store::{Claim, Directory, PersistentStore, Redis, Secret, WaitLimit};
use wire::{Contact, DaemonId, Epoch, Identity, JobKey};

use crate::join_protocol::{Join, Place};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const DIAL_LIMIT: Duration = Duration::from_secs(5);
/// How often a port may answer with another secret before that is taken for the user's mistake.
const MAX_STRANGERS: u32 = 8;
/// Every follower goes by this number while they meet.
const FOLLOWER: DaemonId = DaemonId(1);
/// In a store, the key of the leader's address and the name of its claim.
const LEADER: &str = "leader";

pub(super) enum Role {
    Leader(Post),
    Follower(Connection),
}

/// Where the leader receives the others.
pub(super) struct Post {
    pub listener: TcpListener,
    pub identity: Identity,
    pub advertisement: Option<Advertisement>,
}

/// The leader's address in a store, and its claim to be the one there.
pub(super) struct Advertisement {
    store: Arc<dyn PersistentStore>,
    claim: Option<Claim>,
    /// Once it is in the store.
    address: Option<Vec<u8>>,
}

impl Advertisement {
    /// Returns if this host has stalled for so long that the others look for a new leader.
    pub async fn lost(&self) -> Error {
        while !self.claim.as_ref().is_some_and(Claim::is_lost) {
            tokio::time::sleep(LONGEST_PAUSE).await;
        }
        let why = "this host was their leader and has stalled, so that another may lead now";
        Error::failed("cannot gather the job's hosts", why, "run the command again")
    }
}

impl Drop for Advertisement {
    fn drop(&mut self) {
        // A leader that stalls loses its claim, and the address is then its successor's.
        if self.store.get(LEADER).is_ok_and(|found| found == self.address) {
            let _ = self.store.remove(LEADER);
        }
    }
}

/// What a host finds in a store.
enum Finding {
    /// This host is to lead.
    Vacancy(Advertisement),
    Leader(Contact),
    /// Why there is none yet.
    Nothing(String),
}

pub(super) async fn find_role(join: &Join, spec: &Spec) -> Result<Role, Error> {
    let run_id = join.run_id.as_ref().map_or(String::new(), |id| format!("\0{id}"));
    let key = JobKey(blake3::derive_key(
        "rankrun join, version 1",
        &[join.secret.as_bytes(), run_id.as_bytes()].concat(),
    ));
    let identity = |daemon| Identity { daemon, epoch: Epoch::default(), key: key.clone() };
    let interfaces =
        Interfaces::find(spec.settings.network.as_ref()).map_err(|error| error.on(&spec.attempt.head))?;
    let (deadline, mut pause, mut strangers) = (Instant::now() + join.timeout, FIRST_PAUSE, 0);
    loop {
        let addresses = match &join.place {
            Place::Tcp(host, port) => {
                let addresses = tokio::net::lookup_host((&**host, *port)).await.map(Vec::from_iter);
                let is_here = host.eq_ignore_ascii_case(&spec.attempt.head)
                    || addresses.iter().flatten().any(|address| interfaces.has(address.ip()));
                let leads = join.node_rank.map(|rank| rank == 0).or(join.leads);
                match leads.unwrap_or(is_here).then(|| Interfaces::listen_on(None, Some(&(*port..=*port)))) {
                    Some(Ok(listener)) => {
                        return Ok(Role::Leader(Post {
                            listener,
                            identity: identity(DaemonId::ROOT),
                            advertisement: None,
                        }));
                    }
                    Some(Err(error)) if leads.is_some() => {
                        return Err(Error::failed(
                            format!("cannot listen on port {port}"),
                            error.cause(),
                            "meet at another port",
                        ));
                    }
                    _ => {}
                }
                addresses.map_err(|error| format!("\n{host}: {}", reason(&error)))
            }
            Place::Directory(_) | Place::Redis(_) => {
                let (place, node_rank) = (join.place.clone(), join.node_rank);
                match in_store(move || look(&place, node_rank)).await? {
                    Finding::Vacancy(advertisement) => {
                        return take_lead(advertisement, identity(DaemonId::ROOT), spec, &interfaces).await;
                    }
                    Finding::Leader(contact) => Ok(interfaces.order(&contact, None)),
                    Finding::Nothing(why) => Err(format!("\n{why}")),
                }
            }
        };
        let outcomes = match addresses {
            Ok(addresses) => {
                match link::dial(identity(FOLLOWER), DaemonId::ROOT, addresses, DIAL_LIMIT).await {
                    Ok(connection) => return Ok(Role::Follower(connection)),
                    Err(unreached) => {
                        strangers += u32::from(unreached.met_stranger);
                        unreached.outcomes
                    }
                }
            }
            Err(outcome) => outcome,
        };
        if strangers == MAX_STRANGERS || Instant::now() > deadline {
            let (what, help) = match strangers {
                0 => (
                    format!("found no job to join within {}", period(join.timeout)),
                    "check that the first host has started, or allow more time with --start-timeout".to_owned(),
                ),
                _ => (
                    "cannot join the job: its leader has another secret or --rdzv-id, or another job has the port".to_owned(),
                    Secret::HOW_TO_SHARE.to_owned(),
                ),
            };
            return Err(Error::launcher(what + &outcomes).help(help));
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// Takes the lead if this host is to have it, or is the first to try. Otherwise looks for the leader.
fn look(place: &Place, node_rank: Option<u32>) -> Result<Finding, store::Error> {
    let store: Arc<dyn PersistentStore> = match place {
        // An address is no secret, and the hosts may know the user by different numbers.
        Place::Directory(path) => Arc::new(Directory::open_public(path)?),
        Place::Redis(url) => match Redis::open(url, WaitLimit::of(Duration::ZERO)) {
            Err(store::Error::Absent(why)) => {
                return Ok(Finding::Nothing(why.lines().next().unwrap_or_default().to_owned()));
            }
            opened => Arc::new(opened?),
        },
        Place::Tcp(..) => unreachable!("the leader itself listens at a port"),
    };
    let claim = if node_rank.is_none() { store.claim(LEADER)? } else { None };
    if node_rank == Some(0) || claim.is_some() {
        return Ok(Finding::Vacancy(Advertisement { store, claim, address: None }));
    }
    let contact = store.get(LEADER)?.and_then(|text| String::from_utf8(text).ok()?.parse().ok());
    Ok(contact
        .map_or_else(|| Finding::Nothing("no leader has left its address there".into()), Finding::Leader))
}

async fn take_lead(
    mut advertisement: Advertisement,
    identity: Identity,
    spec: &Spec,
    interfaces: &Interfaces,
) -> Result<Role, Error> {
    let listener =
        interfaces.listen(spec.settings.ports.as_ref()).map_err(|error| error.on(&spec.attempt.head))?;
    let port = listener.local_addr().map_err(Error::cannot("listen for the other hosts"))?.port();
    let contact = interfaces.contact(DaemonId::ROOT, port, None).to_string();
    advertisement.address = Some(contact.clone().into());
    let advertisement =
        in_store(move || advertisement.store.set(LEADER, contact.as_bytes()).map(|()| advertisement)).await?;
    Ok(Role::Leader(Post { listener, identity, advertisement: Some(advertisement) }))
}

/// A store may be slow, and a signal must not wait for it.
async fn in_store<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, store::Error> + Send + 'static,
) -> Result<T, Error> {
    let outcome =
        tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(store::Error::other(error)));
    outcome.map_err(|error| Error::launcher(format!("cannot meet the other hosts: {error}")))
}
