//! The user's choices that daemons act on, and that a restart may change.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;
use overlay::FenceAlgorithm;
use plan::{Binding, Pinning, Rank};
use serde::{Deserialize, Serialize};

/// The options that daemons act on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// How ranks are bound to CPUs.
    pub binding: Binding,
    /// Takes the place of that in a job that imitates another launcher, or has a rankfile.
    pub pinning: Option<Pinning>,
    /// Whether each host says which CPUs its ranks have.
    pub shows_bindings: bool,
    /// Whether a rank's stderr is its stdout.
    pub merges_output: bool,
    /// How many GPUs each rank sees, if they are shared out.
    pub gpus_per_rank: Option<u32>,
    /// Whether each rank runs on the NUMA node of the GPU that has its local rank.
    pub near_gpu: bool,
    /// Who reads the launcher's stdin.
    pub readers: Readers,
    /// How fences travel.
    pub fence: FenceAlgorithm,
    /// Whether MPI libraries are spared the search for hardware that is not there.
    pub tune: bool,
    /// Whether the launcher sends the programs.
    pub ship: bool,
    /// The remote shell and its options, if the user chose.
    pub ssh: Option<Vec<String>>,
    /// The one network to use.
    pub network: Option<Network>,
    /// What MPI uses between hosts in a job with memory images. A snapshot does not store it.
    pub fabric: Fabric,
    /// Where daemons may listen.
    pub ports: Option<RangeInclusive<u16>>,
    /// The most children that a daemon has.
    pub fanout: u32,
    /// How long hosts may take to come up, if the user said.
    pub start_timeout: Option<Duration>,
    /// The silence after which a host counts as lost.
    pub host_timeout: Duration,
    /// Whether the other ranks go on when one fails.
    pub keep_going: bool,
    /// Whether each step is explained.
    pub verbose: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            binding: Binding::default(),
            pinning: None,
            shows_bindings: false,
            merges_output: false,
            gpus_per_rank: None,
            near_gpu: false,
            readers: Readers::One(Rank(0)),
            fence: FenceAlgorithm::Auto,
            tune: true,
            ship: false,
            ssh: None,
            network: None,
            fabric: Fabric::Auto,
            ports: None,
            fanout: 32,
            start_timeout: None,
            host_timeout: Duration::from_secs(60),
            keep_going: false,
            verbose: false,
        }
    }
}

impl Settings {
    /// How long hosts may take to come up.
    pub fn start_limit(&self) -> Duration {
        self.start_timeout.unwrap_or(Duration::from_secs(60))
    }

    /// How long a host that refuses ssh, or has no address yet, is tried again. Unless the user expects a
    /// wait this is short, because a misspelt name looks the same.
    pub fn retry_limit(&self) -> Duration {
        self.start_timeout.unwrap_or(Duration::from_secs(10))
    }
}

/// The ranks that read the launcher's stdin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Readers {
    /// None of them.
    Nobody,
    /// This one.
    One(Rank),
    /// Each gets all of it.
    All,
}

impl Readers {
    /// Whether `rank` is one.
    pub fn includes(self, rank: Rank) -> bool {
        self == Self::All || self == Self::One(rank)
    }
}

/// A network, as `--network` names it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Network {
    /// By its addresses.
    Subnet(IpNet),
    /// By the interface that every host has on it.
    Interface(String),
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Subnet(subnet) => subnet.fmt(f),
            Self::Interface(name) => name.fmt(f),
        }
    }
}

/// Whether ranks get the libfabric layer, and over which provider.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fabric {
    /// Over verbs, in a job on several hosts that all have RDMA.
    #[default]
    Auto,
    /// Ranks that have the layer already use it over TCP.
    Off,
    /// Over the provider of this name.
    Provider(String),
}
