//! The keeper's part for the libfabric layer in its ranks: it chooses their network, and passes the steps on.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use environment::Site;
use fabric::Directory;
use plan::Rank;
use proto::request::{Drained, OpenFabric, Opened};
use proto::text::reason;
use proto::{Error, Kind, Spec};

use super::messages::Notice;
use super::session::{Session, out_of_turn};

/// How long ranks get to take the layer, before the user is told that they have not.
const TAKING_TIMEOUT: Duration = Duration::from_secs(10);
const TCP: &str = "tcp";

#[derive(Default)]
pub(super) struct Fabric {
    /// `None` unless the job has the layer.
    directory: Option<Directory>,
    /// On the host of rank 0, until one of its processes has said what it has opened.
    awaited: Option<Awaited>,
    /// What that host has last told the user.
    told: Option<String>,
    is_tcp_only: bool,
}

struct Awaited {
    /// `None` once the user has been warned.
    warn_at: Option<Instant>,
}

impl Fabric {
    /// Puts the layer where the ranks will find it. `interface` reaches the other hosts.
    pub fn install(&mut self, session: &Session, interface: Option<&str>) -> Result<&Path, Error> {
        let directory = self.directory.insert(Directory::within(session.directory()));
        let install = || {
            directory.create()?;
            choose(directory, session.spec(), provider(session.spec()), interface)
        };
        install().map_err(Error::cannot("write the libfabric layer"))?;
        self.awaited = speaks(session).then(|| Awaited { warn_at: Some(Instant::now() + TAKING_TIMEOUT) });
        Ok(directory.path())
    }

    /// Takes over the layer of restored ranks, if they have it. `known` is the session directory that they know.
    pub fn adopt(&mut self, known: &Path, can_use_rdma: bool) {
        self.is_tcp_only = !can_use_rdma;
        self.directory = Some(Directory::within(known)).filter(|directory| directory.path().is_dir());
    }

    /// Tells the user which network the job uses, when that is known. Only MPI knows whether it will take the layer.
    pub fn poll(&mut self, session: &mut Session, have_ranks_ended: bool) {
        let (Some(directory), Some(awaited)) = (&self.directory, &mut self.awaited) else { return };
        let why = match directory.network() {
            Some(outcome) => {
                self.awaited = None;
                match outcome {
                    Ok(network) => return self.announce(session, network),
                    Err(why) => why,
                }
            }
            None if awaited.warn_at.take_if(|at| have_ranks_ended || *at <= Instant::now()).is_some() => {
                "only what goes through libfabric can be saved, and no rank uses that so far".into()
            }
            None => return,
        };
        let why = format!("{why}, so MPI is told to use TCP, which is slower");
        session.tell(&Notice::Network(Err(Error::failed(
            "RDMA is turned off",
            why,
            "for full speed, use an MPI that is built with libfabric, over verbs",
        ))));
    }

    fn announce(&mut self, session: &mut Session, network: String) {
        if speaks(session) && self.told.replace(network.clone()).as_ref() != Some(&network) {
            session.tell(&Notice::Network(Ok(network)));
        }
    }

    fn directory(&self) -> io::Result<&Directory> {
        self.directory.as_ref().ok_or_else(out_of_turn)
    }

    pub fn drain(&self) -> Result<Drained, Error> {
        let status = self.directory().and_then(Directory::drain).map_err(cannot_save)?;
        Ok(Drained {
            is_open: status.endpoints > 0,
            is_busy: status.busy > 0,
            sent: status.sent,
            received: status.received,
        })
    }

    pub fn close(&self) -> Result<(), Error> {
        self.directory().and_then(Directory::close).map_err(cannot_save)
    }

    pub fn open(&mut self, session: &Session, request: &OpenFabric) -> Result<Option<Opened>, Error> {
        let Some(directory) = &self.directory else { return Ok(None) };
        let provider = if request.falls_back { TCP } else { provider(session.spec()) };
        if self.is_tcp_only && provider != TCP {
            let why = "restored threads cannot share a device where /proc/sys is read-only";
            return Err(Error::failed(
                format!("cannot use {provider}"),
                why,
                "restart outside the container, or as root",
            ));
        }
        let opened = choose(directory, session.spec(), provider, request.interface.as_deref())
            .and_then(|()| directory.open());
        let names =
            opened.map_err(|error| Error::failed(format!("cannot use {provider}"), reason(&error), ""))?;
        Ok(Some(Opened { provider: provider.into(), names: names.into() }))
    }

    pub fn join(&self, names: &[u8]) -> Result<(), Error> {
        self.directory().and_then(|directory| directory.join(names)).map_err(cannot_resume)
    }

    pub fn resume(&mut self, session: &mut Session) -> Result<(), Error> {
        let directory = self.directory().map_err(cannot_resume)?;
        directory.resume().map_err(cannot_resume)?;
        match directory.network() {
            Some(Ok(network)) => self.announce(session, network),
            None if session.spec().attempt.is_restored && speaks(session) => {
                self.awaited.get_or_insert(Awaited { warn_at: None });
            }
            _ => {}
        }
        Ok(())
    }
}

/// Whether this host tells the user about the job's network.
fn speaks(session: &Session) -> bool {
    session.host().is_ok_and(|host| host == session.spec().job.placement.host_of(Rank(0)))
}

/// The real provider that this host would like.
fn provider(spec: &Spec) -> &str {
    match &spec.settings.fabric {
        proto::Fabric::Provider(name) => name,
        proto::Fabric::Auto if environment::has_active_rdma_port() => "verbs",
        proto::Fabric::Auto | proto::Fabric::Off => TCP,
    }
}

fn choose(directory: &Directory, spec: &Spec, provider: &str, interface: Option<&str>) -> io::Result<()> {
    let variables = environment::inherited(spec, spec.job.programs.first().ok_or_else(out_of_turn)?);
    directory.choose(&Site::read(&variables, None, true).below_layer(
        provider,
        interface,
        spec.job.placement.size(),
    ))
}

fn cannot_resume(error: io::Error) -> Error {
    Error::failed("cannot give MPI its network back", reason(&error), "")
}

fn cannot_save(error: io::Error) -> Error {
    let failure = |help| Error::failed(super::save::WHAT, reason(&error), help);
    match error.kind() {
        io::ErrorKind::TimedOut => {
            failure("see whether it is stopped, or raise --checkpoint-timeout").of_kind(Kind::Stuck)
        }
        _ => failure("run the job with --fabric off"),
    }
}
