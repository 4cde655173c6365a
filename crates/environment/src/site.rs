//! Defaults for communication libraries: what spares them work at start-up, and which network they use.
//!
//! A variable replaces a setting in the site's files instead of adding to it. So those files are read
//! first, and wherever the user or the site has chosen, or it is unclear what they chose, nothing is set.

mod saving;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use super::Environment;
use super::linkage::run_paths;

/// Open MPI's components that do nothing without special hardware.
const HARDWARE_COMPONENTS: [&str; 9] =
    ["psm", "psm2", "ofi", "openib", "uct", "usnic", "ugni", "portals4", "smcuda"];
const NET_DEVICES: &str = "UCX_NET_DEVICES";
const SITE_FILE: &str = "openmpi-mca-params.conf";
/// No more than this is read of a configuration file.
const MAX_FILE_BYTES: u64 = 1 << 20;

type Parameters = BTreeMap<String, String>;

/// Whether this host has an RDMA device.
pub fn has_rdma() -> bool {
    ["/sys/class/infiniband", "/sys/class/cxi"]
        .iter()
        .any(|class| fs::read_dir(class).is_ok_and(|mut devices| devices.next().is_some()))
}

/// Whether one of this host's verbs devices has a port that is up.
pub fn has_active_rdma_port() -> bool {
    let within =
        |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().flatten().map(|it| it.path());
    let mut ports = within("/sys/class/infiniband".into()).flat_map(|device| within(device.join("ports")));
    ports.any(|port| fs::read_to_string(port.join("state")).is_ok_and(|state| state.contains("ACTIVE")))
}

/// Whether this host has an RDMA device or a GPU.
pub fn has_accelerated_hardware() -> bool {
    let devices: [(&str, &[&str]); 2] = [
        ("/dev/dri", &["renderD"]),
        ("/dev", &["nvidia", "kfd", "dxg", "accel", "infiniband", "hfi1", "ipath", "kgni", "bxi"]),
    ];
    has_rdma()
        || devices.iter().any(|(directory, prefixes)| {
            let mut names =
                fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.file_name());
            names.any(|name| {
                prefixes.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
            })
        })
}

/// What the user and the site have configured for one program.
pub struct Site<'a> {
    variables: &'a Environment,
    accelerated: bool,
    /// Open MPI's parameters in the user's files, which win over a site's.
    user: Parameters,
    /// Those of each installation that the program might load.
    installations: Vec<Parameters>,
    /// UCX's, of the user and all installations.
    ucx: Parameters,
    /// NCCL's, of the user and the host.
    nccl: Parameters,
}

impl<'a> Site<'a> {
    /// Reads the files that `program` might, on a host that is `accelerated` by RDMA or a GPU, or is not.
    pub fn read(variables: &'a Environment, program: Option<&Path>, accelerated: bool) -> Self {
        let paths = |name: &str| variables.get(OsStr::new(name)).into_iter().flat_map(std::env::split_paths);
        let near = program
            .and_then(Path::parent)
            .map(Path::to_owned)
            .into_iter()
            .chain(program.into_iter().flat_map(run_paths));
        let directories: BTreeSet<_> = (near.chain(paths("LD_LIBRARY_PATH")).chain(paths("PATH")))
            .filter_map(|directory| Some(directory.parent()?.join("etc")))
            .chain(paths("OPAL_PREFIX").map(|prefix| prefix.join("etc")))
            .chain(paths("OPAL_SYSCONFDIR").chain(paths("UCX_CONFIG_DIR")))
            .chain(["/etc", "/etc/openmpi", "/etc/openmpi-x86_64"].map(PathBuf::from))
            .collect();
        let named = [
            "mca_base_param_files",
            "mca_param_files",
            "mca_base_param_file_prefix",
            "mca_base_envar_file_prefix",
        ]
        .into_iter()
        .filter_map(|name| variables.get(OsStr::new(&format!("OMPI_MCA_{name}")))?.to_str())
        .flat_map(|list| list.split([',', ':']).map(PathBuf::from).rev());
        let user = paths("HOME").map(|home| home.join(".openmpi/mca-params.conf")).chain(named);
        let ucx = (directories
            .iter()
            .flat_map(|directory| [directory.join("ucx"), directory.clone()])
            .chain(paths("HOME"))
            .chain(paths("PWD")))
        .map(|directory| directory.join("ucx.conf"));
        let users_nccl =
            paths("NCCL_CONF_FILE").chain(paths("HOME").map(|home| home.join(".nccl.conf"))).take(1);
        let nccl = users_nccl.chain(["/etc/nccl.conf".into()]);
        Self {
            variables,
            accelerated,
            nccl: nccl.filter_map(read_parameters).flatten().collect(),
            user: user.filter_map(read_parameters).flatten().collect(),
            installations: directories
                .iter()
                .map(|directory| directory.join(SITE_FILE))
                .filter_map(read_parameters)
                .collect(),
            ucx: ucx.filter_map(read_parameters).flatten().collect(),
        }
    }

    /// Open MPI's parameters in the user's files, after those on which all installations here agree.
    pub fn parameters(&self) -> impl Iterator<Item = (&String, &String)> {
        let is_agreed = |&(name, value): &(&String, &String)| {
            self.installations.iter().all(|other| other.get(name).is_none_or(|its| its == value))
        };
        self.installations.iter().flatten().filter(is_agreed).chain(&self.user)
    }

    /// Spares MPI libraries the search for hardware that this host lacks.
    pub fn tuning(&self) -> Vec<(String, String)> {
        if self.accelerated {
            return Vec::new();
        }
        let mut settings = Vec::new();
        // Someone who configures libfabric, or the layer that only it can serve here, means to use it.
        if !(self.sets("FI_PROVIDER")
            || self.mentions("ofi_")
            || self.values("pml").any(|list| !list.starts_with('^') && list.contains("cm")))
        {
            settings.extend(self.exclude("mtl", &["psm", "psm2", "ofi"]));
            settings.extend(self.exclude("btl", &["ofi"]));
        }
        // UCX_MEM_MMAP_HOOK_MODE stays as it is, slow though that is: `none` deadlocks OpenSHMEM under Open MPI 5, and
        // `reloc` deadlocks UCX 1.13, both in `malloc`.
        // Loading these, with their own libraries, is a good part of MPICH's start. hwloc can read XML by itself.
        settings.extend(self.unless_set("UCX_MODULES", "^ib,rdmacm"));
        settings.extend(self.unless_set("HWLOC_PLUGINS_BLACKLIST", "hwloc_gl,hwloc_opencl,hwloc_xml_libxml"));
        settings
    }

    /// Keeps Gloo on `interface`, since it would use whatever this host's name resolves to. With `all`,
    /// keeps the other TCP transports there too, though they could use several networks.
    pub fn steering(&self, interface: &str, all: bool) -> Vec<(String, String)> {
        let transports = [
            ("GLOO_SOCKET_IFNAME", true),
            ("OMPI_MCA_btl_tcp_if_include", all && !self.mentions("btl_tcp_if_")),
            ("FI_TCP_IFACE", all),
            // These two also choose among RDMA devices.
            (NET_DEVICES, all && !self.accelerated),
        ];
        transports
            .into_iter()
            .filter(|(_, wanted)| *wanted)
            .filter_map(|(name, _)| self.unless_set(name, interface))
            // NCCL takes a bare name for a prefix, so `eth1` would let `eth10` in.
            .chain(self.unless_set("NCCL_SOCKET_IFNAME", &format!("={interface}")).filter(|_| all))
            // A restored rank keeps its variables, on a host that may have no such interface.
            .chain(self.unless_set("RANKRUN_DEVICE", &format!("{interface}?")).filter(|_| all))
            .collect()
    }

    /// Keeps the traffic of the job with this `id` apart from that of others on Omni-Path. Open MPI 5 cannot use PSM2
    /// without a key, and libfabric's OPX would give all jobs of an allocation the same.
    pub fn job_keys(&self, id: &str) -> Vec<(String, String)> {
        let digits = blake3::hash(id.as_bytes()).to_hex();
        let keys = [
            ("OMPI_MCA_orte_precondition_transports", format!("{}-{}", &digits[..16], &digits[16..32])),
            ("FI_OPX_UUID", digits[..32].to_owned()),
        ];
        keys.iter().filter_map(|(name, key)| self.unless_set(name, key)).collect()
    }

    /// Has Open MPI 5 return an error for a dead rank, where it would wait for ever.
    pub fn fault_tolerance(&self) -> Option<(String, String)> {
        self.unless_set("OMPI_MCA_mpi_ft_enable", "1")
    }

    /// Keeps UCX's large messages off TCP in a job on one host. Ranks that are restarted in `MPI_Init` disagree
    /// on the id of their pid namespace, which rules out CMA, and MPICH 4 over TCP hangs in `MPI_Finalize`.
    pub fn without_tcp_rendezvous(&self) -> Option<(String, String)> {
        self.unless_set("UCX_TCP_PUT_ENABLE", "n")
    }

    /// Keeps Open MPI's segments in `directory`. It names them after the host, which may be another daemon's too.
    pub fn private_segments(&self, directory: &Path) -> Vec<(String, String)> {
        let names = ["btl_vader", "btl_sm", "osc_sm", "osc_rdma"]
            .map(|part| format!("OMPI_MCA_{part}_backing_directory"));
        names.iter().filter_map(|name| self.unless_set(name, directory.to_str()?)).collect()
    }

    fn sets(&self, name: &str) -> bool {
        self.variables.contains_key(OsStr::new(name))
            || self.ucx.contains_key(name)
            || self.nccl.contains_key(name)
    }

    fn unless_set(&self, name: &str, value: &str) -> Option<(String, String)> {
        (!self.sets(name)).then(|| (name.to_owned(), value.to_owned()))
    }

    /// Whether any of Open MPI's parameters that are set has `part` in its name.
    fn mentions(&self, part: &str) -> bool {
        let in_variables = self.variables.keys().filter_map(|name| name.to_str()?.strip_prefix("OMPI_MCA_"));
        let in_files =
            self.installations.iter().chain([&self.user]).flat_map(|file| file.keys().map(String::as_str));
        in_variables.chain(in_files).any(|name| name.contains(part))
    }

    /// Every value that one of Open MPI's parameters might have. It is empty where that is the default.
    fn values(&self, parameter: &str) -> impl Iterator<Item = &str> {
        let variable =
            self.variables.get(OsStr::new(&format!("OMPI_MCA_{parameter}"))).and_then(|value| value.to_str());
        let chosen = variable.or(self.user.get(parameter).map(String::as_str));
        let sites = self.installations.iter().map(move |file| file.get(parameter).map_or("", String::as_str));
        chosen.into_iter().chain(sites.filter(move |_| chosen.is_none()))
    }

    /// The framework's list of exclusions, with `components` added.
    fn exclude(&self, framework: &str, components: &[&str]) -> Option<(String, String)> {
        let lists = self.values(framework).map(|list| {
            let names = if list.is_empty() { list } else { list.strip_prefix('^')? };
            Some(names.split(',').map(str::trim).filter(|name| !name.is_empty()).collect::<BTreeSet<_>>())
        });
        let lists: Vec<_> = lists.collect::<Option<_>>()?;
        let all: BTreeSet<_> = lists.iter().flatten().chain(components).copied().collect();
        // One installation's exclusion of a real transport must not reach another.
        let harmless =
            |name: &&str| HARDWARE_COMPONENTS.contains(name) || lists.iter().all(|list| list.contains(name));
        let value = all.iter().all(harmless).then(|| format!("^{}", Vec::from_iter(all).join(",")))?;
        self.unless_set(&format!("OMPI_MCA_{framework}"), &value)
    }
}

fn read_parameters(path: PathBuf) -> Option<Parameters> {
    let mut text = Vec::new();
    File::open(path.is_file().then_some(&path)?).ok()?.take(MAX_FILE_BYTES).read_to_end(&mut text).ok()?;
    let parameter = |line: &str| {
        let line = line.split('#').next()?.trim();
        let (name, value) = match line.trim_start_matches('-').strip_prefix("mca ") {
            Some(flag) => flag.trim().split_once(char::is_whitespace)?,
            None => line.split_once('=')?,
        };
        Some((name.trim().to_owned(), value.trim().trim_matches(['"', '\'']).to_owned()))
    };
    Some(String::from_utf8_lossy(&text).lines().filter_map(parameter).collect())
}

#[cfg(test)]
mod tests {
    use super::super::parse;
    use super::*;

    fn site<'a>(variables: &'a Environment, user: &str, installations: &[&str]) -> Site<'a> {
        let read = |text: &&str| {
            let file = tempfile::NamedTempFile::new().unwrap();
            fs::write(&file, text).unwrap();
            read_parameters(file.path().into()).unwrap()
        };
        let installations = installations.iter().map(read).collect();
        Site {
            variables,
            accelerated: false,
            user: read(&user),
            installations,
            ucx: Parameters::new(),
            nccl: Parameters::new(),
        }
    }

    fn btl(variables: &str, user: &str, installations: &[&str]) -> Option<String> {
        let tuning = site(&parse(variables), user, installations).tuning();
        tuning.into_iter().find(|(name, _)| name == "OMPI_MCA_btl").map(|(_, value)| value)
    }

    #[test]
    fn exclusions_are_added_to_those_in_force() {
        assert_eq!(btl("", "", &[]).unwrap(), "^ofi");
        assert_eq!(btl("", "", &["# btl = self\nbtl = ^uct, tcp # slow\r\n"]).unwrap(), "^ofi,tcp,uct");
        assert_eq!(btl("", "", &["btl=^uct", ""]).unwrap(), "^ofi,uct");
        assert_eq!(btl("", "--mca btl \"^vader\"", &["btl = self,tcp"]).unwrap(), "^ofi,vader");
    }

    #[test]
    fn a_choice_or_a_doubt_leaves_the_list_alone() {
        assert_eq!(btl("OMPI_MCA_btl=^tcp", "", &[]), None);
        assert_eq!(btl("", "", &["btl = self,ofi"]), None);
        assert_eq!(btl("", "", &["btl = ^tcp", ""]), None);
        assert_eq!(btl("OMPI_MCA_pml=cm", "", &[]), None);
        assert_eq!(btl("", "mtl_ofi_provider_include = tcp", &[]), None);
    }

    #[test]
    fn a_host_with_rdma_or_a_gpu_is_not_tuned() {
        assert_eq!(Site { accelerated: true, ..site(&parse(""), "", &[]) }.tuning(), []);
    }

    #[test]
    fn our_own_library_is_steered_with_the_others_to_an_interface_that_may_be_missing() {
        let device = |all| {
            let steering = site(&parse(""), "", &[]).steering("fast0", all);
            steering.into_iter().find(|(name, _)| name == "RANKRUN_DEVICE").map(|(_, value)| value)
        };
        assert_eq!([device(true), device(false)], [Some("fast0?".into()), None]);
    }

    #[test]
    fn nccl_is_steered_to_exactly_one_interface_unless_its_file_names_some() {
        let home = tempfile::tempdir().unwrap();
        let variables = parse(&format!("HOME={}", home.path().display()));
        let interface = || {
            let steering = Site::read(&variables, None, true).steering("eth1", true);
            steering.into_iter().find(|(name, _)| name == "NCCL_SOCKET_IFNAME").map(|(_, value)| value)
        };
        assert_eq!(interface().unwrap(), "=eth1");
        fs::write(home.path().join(".nccl.conf"), "NCCL_SOCKET_IFNAME=ib\n").unwrap();
        assert_eq!(interface(), None);
    }

    #[test]
    fn a_transport_whose_interfaces_were_chosen_is_not_steered() {
        let variables = parse("GLOO_SOCKET_IFNAME=ib0;UCX_NET_DEVICES=all;RANKRUN_DEVICE=ib0");
        let steering = site(&variables, "", &["btl_tcp_if_exclude = lo"]).steering("eth0", true);
        assert_eq!(
            Vec::from_iter(steering.iter().map(|(name, _)| name)),
            ["FI_TCP_IFACE", "NCCL_SOCKET_IFNAME"]
        );
    }
}
