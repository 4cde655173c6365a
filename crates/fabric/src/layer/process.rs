//! All that the layer has in one process, and the lock around it.

use std::collections::BTreeMap;
use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::endpoint::{Endpoint, Names, Tags};
use super::library::{Library, Namespace};
use super::name::Name;
use super::network::{Limits, Network, Port};
use super::packet::PIECE;
use crate::control::{self, Reply, Status};

static PROCESS: Mutex<Option<Process>> = Mutex::new(None);
/// The layer's thread holds this while it wants or has the process. A rank that polls would starve it otherwise.
static GATE: Mutex<()> = Mutex::new(());
static IS_WANTED: AtomicBool = AtomicBool::new(false);

/// The fewest bits of a tag that leave Open MPI and MPICH enough.
const MIN_TAG_BITS: u32 = 48;

/// Every call of MPI's takes this lock, whatever its threading: the layer's thread may come at any time.
pub fn enter() -> MutexGuard<'static, Option<Process>> {
    if IS_WANTED.load(Ordering::Relaxed) {
        drop(GATE.lock());
    }
    PROCESS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The process, with MPI kept out until this is dropped.
pub struct Pause {
    pub process: MutexGuard<'static, Option<Process>>,
    _gate: MutexGuard<'static, ()>,
}

impl Pause {
    pub fn begin() -> Self {
        let gate = GATE.lock().unwrap_or_else(PoisonError::into_inner);
        IS_WANTED.store(true, Ordering::Relaxed);
        let process = PROCESS.lock().unwrap_or_else(PoisonError::into_inner);
        IS_WANTED.store(false, Ordering::Relaxed);
        Self { process, _gate: gate }
    }
}

pub struct Process {
    /// By the index in their handles.
    pub endpoints: Vec<Option<Endpoint>>,
    /// Those of the first network, which MPI has been told.
    pub limits: Limits,
    pub names: Rc<Names>,
    /// The endpoints whose ports were taken for a snapshot, and are not yet in use again.
    detached: Option<Vec<usize>>,
    network: Option<(Network, Library)>,
    namespace: Namespace,
    /// The file of MPI's libfabric.
    libfabric: String,
    directory: PathBuf,
    /// As the process had them when libfabric started.
    variables: BTreeMap<OsString, OsString>,
}

// SAFETY: the pointers are to memory of the process, and the shared counts are only touched under the lock.
unsafe impl Send for Process {}

impl Process {
    /// Tries the network that the keeper has chosen, and giving it up, so that no snapshot is the first to fail at that.
    pub fn new(directory: PathBuf, libfabric: String) -> Option<Self> {
        let mut process = Self {
            endpoints: Vec::new(),
            limits: Limits { inject: 0, message: 0, tag_bits: MIN_TAG_BITS },
            names: Rc::default(),
            detached: None,
            network: None,
            namespace: Namespace::new().inspect_err(|why| publish(&directory, Err(why.clone()))).ok()?,
            libfabric,
            directory,
            variables: std::env::vars_os().collect(),
        };
        process.read_names();
        process.limits = process.network().ok()?.limits;
        process.unload().inspect_err(|why| publish(&process.directory, Err(why.clone()))).ok()?;
        Some(process)
    }

    pub fn tags(&self) -> Tags {
        Tags(self.limits.tag_bits)
    }

    pub fn open_endpoints(&mut self) -> impl Iterator<Item = &mut Endpoint> {
        self.endpoints.iter_mut().flatten()
    }

    fn network(&mut self) -> Result<&Network, String> {
        let network = match self.network.take() {
            Some(network) => network,
            None => self.load().inspect_err(|why| publish(&self.directory, Err(why.clone())))?,
        };
        Ok(&self.network.insert(network).0)
    }

    fn load(&mut self) -> Result<(Network, Library), String> {
        let variables = self.environment()?;
        let provider =
            variables.iter().find_map(|it| Some(it.to_str().ok()?.strip_prefix("FI_PROVIDER=")?.to_owned()));
        let library = self.namespace.load(&self.libfabric.clone(), variables)?;
        let is_fit = |network: Network| match network.limits {
            Limits { tag_bits, .. } if tag_bits < self.limits.tag_bits => Err(format!(
                "{} has tags of {tag_bits} bits, and {} are needed",
                network.description, self.limits.tag_bits
            )),
            Limits { message, .. } if message < PIECE => {
                Err(format!("{} takes no message of {PIECE} bytes", network.description))
            }
            _ => Ok(network),
        };
        match Network::open(&library, &provider.unwrap_or_default()).and_then(is_fit) {
            Ok(network) => Ok((network, library)),
            Err(why) => self.namespace.unload(library).and(Err(why)),
        }
    }

    /// The process's variables with the keeper's settings, in which an empty value removes a variable.
    fn environment(&self) -> Result<Vec<CString>, String> {
        let settings =
            fs::read_to_string(self.directory.join(control::SETTINGS)).map_err(|error| error.to_string())?;
        let mut variables = self.variables.clone();
        if let Some(list) = variables.get_mut(std::ffi::OsStr::new("FI_PROVIDER_PATH")) {
            let others = std::env::split_paths(list).filter(|directory| *directory != self.directory);
            *list = std::env::join_paths(Vec::from_iter(others)).unwrap_or_default();
        }
        variables.extend(
            settings
                .lines()
                .filter_map(|line| line.split_once('='))
                .map(|(name, value)| (name.into(), value.into())),
        );
        let assignment = |(name, value): (OsString, OsString)| {
            CString::new([&name.into_vec(), &b"="[..], value.as_bytes()].concat()).ok()
        };
        Ok(variables.into_iter().filter(|(_, value)| !value.is_empty()).filter_map(assignment).collect())
    }

    fn unload(&mut self) -> Result<(), String> {
        let Some((network, library)) = self.network.take() else { return Ok(()) };
        drop(network);
        self.namespace.unload(library)
    }

    fn read_names(&mut self) {
        let names = fs::read(self.directory.join(control::NAMES)).unwrap_or_default();
        self.names = Rc::new(Name::all_in(&names).map(|name| (name.id(), name)).collect());
    }

    /// Opens a port for an endpoint. Only one for tagged messages shows that MPI has chosen the layer for its traffic.
    pub fn port(&mut self, id: u64, is_tagged: bool) -> Result<Port, String> {
        let network = self.network()?;
        let (port, description) = (network.port(id)?, network.description.clone());
        if is_tagged {
            publish(&self.directory, Ok(description.into()));
        }
        Ok(port)
    }

    /// Closes one of MPI's endpoints, and the device with the last.
    pub fn retire(&mut self, index: usize) {
        if let Some(endpoint) = self.endpoints[index].take() {
            let (line, path) = (endpoint.retire().line(), self.directory.join(control::RETIRED));
            // Without the line, the job's counts do not come out even, and no snapshot is taken.
            let _ = File::options()
                .append(true)
                .create(true)
                .open(path)
                .and_then(|mut it| it.write_all(line.as_bytes()));
        }
        if self.open_endpoints().next().is_none() {
            let _ = self.unload();
        }
    }

    pub fn status(&mut self) -> Status {
        self.open_endpoints().map(|endpoint| endpoint.status()).sum()
    }

    pub fn close(&mut self) -> Result<(), String> {
        let has_port = |index: &usize| self.endpoints[*index].as_ref().is_some_and(|it| it.port().is_ok());
        let attached = Vec::from_iter((0..self.endpoints.len()).filter(has_port));
        self.detached.get_or_insert(attached);
        self.open_endpoints().for_each(Endpoint::detach);
        self.unload()
    }

    pub fn open(&mut self) -> Reply {
        self.close()?;
        // A process that has had no endpoint yet tries too, since the job falls back to TCP only now. One that is done
        // with MPI must not: it may be in `exit`, which runs the destructors of what is being loaded.
        if self.endpoints.is_empty() {
            self.network()?;
        }
        let mut reply = Vec::new();
        for index in self.detached.clone().unwrap_or_default() {
            let Some(Endpoint { id, is_tagged, .. }) = self.endpoints[index] else { continue };
            let port = self.port(id, is_tagged)?;
            reply.extend(port.name.0);
            if let Some(endpoint) = &mut self.endpoints[index] {
                endpoint.attach(port);
            }
        }
        Ok(reply)
    }

    pub fn join(&mut self) -> Result<(), String> {
        self.read_names();
        let names = self.names.clone();
        self.open_endpoints().try_for_each(|endpoint| endpoint.rejoin(names.clone())).map_err(|error| {
            format!(
                "the network does not take a rank's receives: {}",
                std::io::Error::from_raw_os_error(error)
            )
        })?;
        self.detached = None;
        Ok(())
    }

    pub fn resume(&mut self) -> Result<(), String> {
        self.open_endpoints().for_each(Endpoint::resume);
        self.detached.as_ref().map_or(Ok(()), |_| Err("the layer has no network".into()))
    }
}

/// Tells the keeper what has come of opening the network.
fn publish(directory: &Path, outcome: Reply) {
    let draft = directory.join(format!("{}.{:x}", control::NETWORK, random_id()));
    let _ = fs::write(&draft, control::encode(&outcome))
        .and_then(|()| fs::rename(draft, directory.join(control::NETWORK)));
}

/// A number that no other process of the job draws, even one that was forked or restored from the same image.
pub fn random_id() -> u64 {
    let mut bytes = [0; 8];
    let drawn = File::open("/dev/urandom").and_then(|mut source| source.read_exact(&mut bytes));
    drawn.map(|()| u64::from_ne_bytes(bytes)).expect("rankrun's libfabric layer needs /dev/urandom")
}
