//! Decides which rankrun leads, and links the others to it.

use std::fs::{self, File};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use wire::{Contact, DaemonId, Epoch, Identity, JobKey, Spec};

use super::{Join, Place};
use crate::failure::{Failure, period, reason};
use crate::link::{self, Connection, Interfaces};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const DIAL_LIMIT: Duration = Duration::from_secs(5);
/// How often a port may answer with another secret before that is taken for the user's mistake.
const MAX_STRANGERS: u32 = 8;
/// Every follower goes by this number while they meet.
const FOLLOWER: DaemonId = DaemonId(1);

pub(super) enum Role {
    Leader(Venue),
    Follower(Connection),
}

/// Where the leader receives the others.
pub(super) struct Venue {
    pub listener: TcpListener,
    pub identity: Identity,
    pub notice: Option<Notice>,
}

/// The leader's address in the shared directory, and its claim to be the one there.
pub(super) struct Notice {
    path: PathBuf,
    _lock: Option<File>,
}

impl Drop for Notice {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

pub(super) async fn find_role(join: &Join, spec: &Spec) -> Result<Role, Failure> {
    let key = JobKey(blake3::derive_key("rankrun join, version 1", &join.secret));
    let identity = |daemon| Identity { daemon, epoch: Epoch::default(), key: key.clone() };
    let interfaces = Interfaces::find(spec.settings.network.as_ref())
        .map_err(|problem| Failure::of(&problem, &spec.head, ""))?;
    let (deadline, mut pause, mut strangers) = (Instant::now() + join.timeout, FIRST_PAUSE, 0);
    loop {
        let addresses = match &join.place {
            Place::Tcp(host, port) => {
                let addresses = tokio::net::lookup_host((&**host, *port)).await.map(Vec::from_iter);
                let is_here = host.eq_ignore_ascii_case(&spec.head)
                    || addresses.iter().flatten().any(|address| interfaces.has(address.ip()));
                match join
                    .node_rank
                    .map_or(is_here, |rank| rank == 0)
                    .then(|| Interfaces::listen_on(None, Some(&(*port..=*port))))
                {
                    Some(Ok(listener)) => {
                        return Ok(Role::Leader(Venue {
                            listener,
                            identity: identity(DaemonId::ROOT),
                            notice: None,
                        }));
                    }
                    Some(Err(problem)) if join.node_rank.is_some() => {
                        return Err(Failure::launcher(format!(
                            "cannot listen on port {port}: {}\n  help: meet at another port",
                            problem.why
                        )));
                    }
                    _ => {}
                }
                addresses.map_err(|error| format!("\n{host}: {}", reason(&error)))
            }
            Place::Directory(directory) => {
                let failed = Failure::cannot(format!("meet in {}", directory.display()));
                if let Some((listener, notice)) = claim(directory, join, spec, &interfaces).map_err(failed)? {
                    return Ok(Role::Leader(Venue {
                        listener,
                        identity: identity(DaemonId::ROOT),
                        notice: Some(notice),
                    }));
                }
                read_notice(directory, &interfaces)
                    .ok_or_else(|| "\nno leader has left its address there".to_owned())
            }
        };
        let outcomes = match addresses {
            Ok(addresses) => {
                match link::dial(identity(FOLLOWER), DaemonId::ROOT, addresses, DIAL_LIMIT).await {
                    Ok(connection) => return Ok(Role::Follower(connection)),
                    Err(outcomes) => outcomes,
                }
            }
            Err(outcome) => outcome,
        };
        // An address in a directory may be left from an earlier run.
        strangers += u32::from(outcomes.contains(link::STRANGER) && matches!(join.place, Place::Tcp(..)));
        if strangers == MAX_STRANGERS || Instant::now() > deadline {
            let (what, help) = match strangers {
                0 => (
                    format!("found no job to join within {}", period(join.timeout)),
                    "check that the first host has started, or allow more time with --start-timeout",
                ),
                _ => (
                    "cannot join the job".to_owned(),
                    "check that every host has the same secret, and that no other job uses the port",
                ),
            };
            return Err(Failure::launcher(crate::failure::explained(&what, &outcomes, help)));
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// Becomes the leader in `directory`, if this host is to be it, or is the first to try.
fn claim(
    directory: &Path,
    join: &Join,
    spec: &Spec,
    interfaces: &Interfaces,
) -> io::Result<Option<(TcpListener, Notice)>> {
    fs::create_dir_all(directory)?;
    let lock = match join.node_rank {
        Some(0) => None,
        Some(_) => return Ok(None),
        None => match File::options().create(true).append(true).open(directory.join("leader.lock"))? {
            lock if lock.try_lock().is_ok() => Some(lock),
            _ => return Ok(None),
        },
    };
    let listener =
        interfaces.listen(spec.settings.ports.as_ref()).map_err(|problem| io::Error::other(problem.why))?;
    let (path, draft) = (directory.join("leader"), directory.join(format!("leader.{}", spec.id)));
    fs::write(&draft, interfaces.contact(DaemonId::ROOT, listener.local_addr()?.port(), None).to_string())?;
    fs::rename(draft, &path)?;
    Ok(Some((listener, Notice { path, _lock: lock })))
}

fn read_notice(directory: &Path, interfaces: &Interfaces) -> Option<Vec<SocketAddr>> {
    let path = directory.join("leader");
    path.metadata().ok().filter(|found| found.is_file() && found.len() < 4096)?;
    let contact: Contact = fs::read_to_string(path).ok()?.parse().ok()?;
    Some(interfaces.order(&contact, None))
}
