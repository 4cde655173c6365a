//! Defaults that keep communication libraries to what can be saved from outside: rankrun's libfabric layer, or else
//! shared memory and TCP.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use proto::Error;

use super::super::linkage::{libraries, run_paths};
use super::{NET_DEVICES, Site};

const PROVIDER: &str = "FI_PROVIDER";
const PROVIDER_PATH: &str = "FI_PROVIDER_PATH";
/// Older libfabrics open every verbs device when they start, whichever provider is asked for, and never close it. They
/// stop short of that at a limit that makes no sense.
const NO_VERBS: (&str, &str) = ("FI_VERBS_RX_IOV_LIMIT", "-1");

/// What keeps UCX and its like off RDMA, with the layer or without.
const WITHOUT_RDMA: [(&str, &str); 5] = [
    ("UCX_TLS", "self,sm,tcp"),
    // These open the devices even if no transport is to use them.
    ("UCX_MODULES", "^ib,rdmacm"),
    ("OMPI_MCA_osc", "^ucx"),
    ("OMPI_MCA_coll", "^hcoll,ucc"),
    NO_VERBS,
];
const OVER_TCP: [(&str, &str); 3] =
    [("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "self,vader,tcp"), (PROVIDER, "tcp")];
/// Only exclusions, so that an Open MPI without libfabric is left with shared memory and TCP.
const OVER_LAYER: [(&str, &str); 3] = [
    ("OMPI_MCA_pml", "^ucx,yalla"),
    ("OMPI_MCA_mtl", "^psm,psm2,portals4"),
    ("OMPI_MCA_btl", "^openib,uct,usnic,ugni,portals4,smcuda"),
];

impl Site<'_> {
    /// Keeps libraries to what can be saved from outside: no io_uring, and RDMA only through the `layer`, which is given
    /// by its directory. `program` is the one that this site was read for.
    pub fn savable(&self, has_rdma: bool, layer: Option<&Path>, program: &Path) -> Vec<(String, String)> {
        // Open MPI 5 would ask the kernel for routes between addresses that a moved job no longer has.
        let mut wanted = vec![("USE_LIBUV", "0"), ("OMPI_MCA_reachable", "weighted")];
        let mut forced = Vec::new();
        if has_rdma {
            wanted.extend(WITHOUT_RDMA);
            forced.extend(self.devices_without_tcp().map(|_| (NET_DEVICES.into(), "all".into())));
        }
        if let Some(directory) = layer.and_then(Path::to_str) {
            wanted.extend(OVER_LAYER);
            wanted.extend(self.has_two_netmods(program).then_some(("MPIR_CVAR_CH4_NETMOD", "ofi")));
            let others = self.value(PROVIDER_PATH).map(|others| format!(":{others}")).unwrap_or_default();
            forced.extend([
                (fabric::VARIABLE.into(), directory.into()),
                (PROVIDER.into(), format!("{},tcp", fabric::NAME)),
                (PROVIDER_PATH.into(), format!("{directory}{others}")),
            ]);
        } else if has_rdma {
            wanted.extend(OVER_TCP);
        }
        wanted.into_iter().filter_map(|(name, value)| self.unless_set(name, value)).chain(forced).collect()
    }

    /// Whether the user has left the choice of libfabric's provider open, or has made the one that the layer would.
    pub fn allows_layer(&self) -> bool {
        self.value(PROVIDER).is_none_or(|name| ["verbs", "verbs;ofi_rxm"].contains(&name))
    }

    /// The variables in which the layer's own copy of libfabric differs from MPI's. An empty value removes one.
    pub fn below_layer(&self, provider: &str, interface: Option<&str>, ranks: u32) -> Vec<(String, String)> {
        let wanted = [
            (NO_VERBS.0, if provider == "verbs" { "" } else { NO_VERBS.1 }),
            ("FI_TCP_IFACE", interface.unwrap_or_default()),
            // Queues are sized by this, and the default of 1024 is too much for some devices.
            ("FI_UNIVERSE_SIZE", &ranks.min(1024).to_string()),
            // What a program does on one network must not hang on the next: rxm takes 2048 receives, and tcp stops
            // reading from a peer after 64 unexpected messages.
            ("FI_OFI_RXM_RX_SIZE", "16384"),
            ("FI_TCP_MAX_SAVED", "1000000"),
            // These would catch the program's signals.
            ("IPATH_NO_BACKTRACE", "1"),
            ("HFI_NO_BACKTRACE", "1"),
        ];
        // The default monitor hooks the copy's own C library. It would miss the program's `free`, and send stale pages.
        let monitor = self.value("FI_MR_CACHE_MONITOR").filter(|name| ["disabled", "kdreg2"].contains(name));
        let forced = [(PROVIDER, provider), ("FI_MR_CACHE_MONITOR", monitor.unwrap_or("userfaultfd"))];
        let wanted = wanted.into_iter().filter_map(|(name, value)| self.unless_set(name, value));
        wanted.chain(forced.map(|(name, value)| (name.into(), value.into()))).collect()
    }

    /// Whether the program's MPICH has both UCX and libfabric. One that has only UCX fails if it is asked for the other.
    fn has_two_netmods(&self, program: &Path) -> bool {
        let search =
            self.variables.get(OsStr::new("LD_LIBRARY_PATH")).into_iter().flat_map(std::env::split_paths);
        // An interpreter in a virtual environment finds its libraries there.
        let beside = program.parent().and_then(Path::parent).map(|prefix| prefix.join("lib"));
        let places: Vec<PathBuf> = run_paths(program).into_iter().chain(search).chain(beside).collect();
        let wanted = libraries(program.as_os_str())
            .into_iter()
            .find(|name| name.starts_with("libmpi") && name.contains(".so.12"));
        let name = wanted.filter(|name| name == "libmpich.so.12").unwrap_or("libmpi.so.12".into());
        places.iter().map(|place| place.join(&name)).find(|library| library.is_file()).is_some_and(
            |library| {
                let needed = libraries(library.as_os_str());
                ["libfabric.", "libucp."]
                    .iter()
                    .all(|prefix| needed.iter().any(|name| name.starts_with(prefix)))
            },
        )
    }

    /// What [`Self::savable`] does on a host with RDMA and without the layer, for the user. `cause` is why that is not used.
    pub fn rdma_warning(&self, cause: &str) -> Error {
        let why = format!("{cause}, so MPI is told to use shared memory and TCP");
        Error::failed("RDMA is turned off", why + &self.notes(&OVER_TCP), "")
    }

    /// Names the user's variables that bear on RDMA in a job with the layer, if there are any.
    pub fn layer_warning(&self) -> Option<Error> {
        let why = "only what goes through libfabric can be saved".to_owned();
        let notes = Some(self.notes(&OVER_LAYER[..1])).filter(|notes| !notes.is_empty())?;
        Some(Error::failed("UCX must stay off RDMA", why + &notes, ""))
    }

    /// A line for each variable of the user's that is replaced, or that stays in place of UCX's or of these `defaults`.
    fn notes(&self, defaults: &[(&str, &str)]) -> String {
        let replaced = self.devices_without_tcp().map(|devices| {
            format!("\n{NET_DEVICES}={devices} names no interface for TCP, so ranks get {NET_DEVICES}=all")
        });
        let kept = defaults.iter().chain(&WITHOUT_RDMA[..2]).filter(|(name, _)| self.sets(name));
        let kept = kept.map(|(name, _)| {
            format!("\n{name} stays as you set it; if it asks for RDMA, MPI may not start, or every snapshot will be refused")
        });
        replaced.into_iter().chain(kept).collect()
    }

    /// The user's list of UCX's devices, if UCX would find none in it once it is kept to TCP, and fail `MPI_Init`.
    fn devices_without_tcp(&self) -> Option<&str> {
        let list = self.value(NET_DEVICES).or(self.ucx.get(NET_DEVICES).map(String::as_str))?;
        let addresses = sys::interface::addresses().unwrap_or_default();
        let has_tcp = |name: &str| name == "all" || addresses.iter().any(|it| it.interface == name);
        (!self.sets("UCX_TLS") && !list.starts_with('^') && !list.split(',').any(has_tcp)).then_some(list)
    }

    fn value(&self, name: &str) -> Option<&str> {
        self.variables.get(OsStr::new(name))?.to_str()
    }
}
