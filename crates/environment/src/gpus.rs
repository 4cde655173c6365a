//! The GPUs that a job may use on this host.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use plan::CpuSet;
use proto::Error;
use rustix::fs::Access;

use super::Environment;

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const LEVEL_ZERO: &str = "ZE_AFFINITY_MASK";
/// PCI's numbers for vendors.
const AMD: &str = "0x1002";
const INTEL: &str = "0x8086";
/// Where the graphics of an Intel CPU are. Nearly every laptop has them, and its jobs are not meant for them.
const INTEGRATED: &str = "0000:00:02.0";

/// How many GPUs a job that is started here may use.
pub fn gpus() -> u32 {
    visible_gpus(&std::env::vars_os().collect()).1.len() as u32
}

/// The variable that limits a rank's GPUs, and those that the job may use.
pub fn visible_gpus(variables: &Environment) -> (&'static str, Vec<String>) {
    visible_below(Path::new("/"), variables)
}

/// For each of so many local ranks, this process's CPUs on the NUMA node of the GPU that has its number.
pub fn cpus_near_gpus(variables: &Environment, ranks: u32) -> Result<Vec<CpuSet>, Error> {
    let allowed = sys::process::allowed_cpus().map_err(Error::cannot("find this process's CPUs"))?;
    cpus_below(Path::new("/"), variables, ranks, &allowed.into_iter().collect())
}

fn cpus_below(
    root: &Path,
    variables: &Environment,
    ranks: u32,
    allowed: &CpuSet,
) -> Result<Vec<CpuSet>, Error> {
    let (visible, cards) = (visible_below(root, variables).1, cards(root));
    let near = |local: usize| {
        let name = visible.get(local)?;
        let by_uuid = || cards.iter().find(|(_, uuid)| uuid.starts_with(name));
        let (card, _) = name.parse().map_or_else(|_| by_uuid(), |number: usize| cards.get(number))?;
        let cpus: CpuSet = std::fs::read_to_string(card.join("local_cpulist")).ok()?.trim().parse().ok()?;
        Some(CpuSet::from_iter(cpus.iter().filter(|&cpu| allowed.contains(cpu)))).filter(|it| !it.is_empty())
    };
    let unknown = |local| {
        Error::usage(format!("local rank {local} has no GPU, or none of the job's CPUs is near it"))
            .help("leave --numa-binding out, or start one worker for each GPU")
    };
    (0..ranks as usize).map(|local| near(local).ok_or_else(|| unknown(local))).collect()
}

/// The place in sysfs and the UUID, if it has one, of each GPU that this process may open, in the order of the bus.
fn cards(root: &Path) -> Vec<(PathBuf, String)> {
    let nvidia = std::fs::read_dir(root.join("proc/driver/nvidia/gpus")).into_iter().flatten().flatten();
    let nvidia = nvidia.filter_map(|entry| {
        let facts = std::fs::read_to_string(entry.path().join("information")).ok()?;
        let fact = |name| facts.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let card = (root.join("sys/bus/pci/devices").join(entry.file_name()), fact("GPU UUID:")?.to_owned());
        may_open(&root.join(format!("dev/nvidia{}", fact("Device Minor:")?))).then_some(card)
    });
    let mut cards = Vec::from_iter(nvidia);
    if cards.is_empty() {
        let vendor = if amd(root) > 0 { AMD } else { INTEL };
        cards.extend(render_nodes(root, vendor).into_iter().map(|card| (card, String::new())));
    }
    cards.sort_by(|(a, _), (b, _)| a.file_name().cmp(&b.file_name()));
    cards
}

fn visible_below(root: &Path, variables: &Environment) -> (&'static str, Vec<String>) {
    // Slurm sets the lists of all vendors, so the hardware decides. HIP's list, or else CUDA's, counts within ROCR's.
    let (names, unset, count): (&[_], _, _) = match (nvidia(root), amd(root), render_nodes(root, INTEL).len())
    {
        (0, count @ 1.., _) => (&[HIP, CUDA, ROCR], CUDA, count),
        (0, 0, count @ 1..) => (&[LEVEL_ZERO], LEVEL_ZERO, count),
        (count, ..) => (&[CUDA, HIP, ROCR, LEVEL_ZERO], CUDA, count),
    };
    let listed = names.iter().find_map(|&name| {
        let list = variables.get(OsStr::new(name))?.to_string_lossy();
        // Beside ROCR's list, PyTorch counts by HIP's and overlooks CUDA's.
        let is_overlooked = name == CUDA && names[0] == HIP && variables.contains_key(OsStr::new(ROCR));
        let name = if is_overlooked { HIP } else { name };
        Some((name, list.split(',').map(str::trim).filter(|gpu| !gpu.is_empty()).map(String::from).collect()))
    });
    // Each library numbers the devices that it can open from 0, whatever their files are called.
    listed.unwrap_or_else(|| (unset, (0..count).map(|gpu| gpu.to_string()).collect()))
}

fn nvidia(root: &Path) -> usize {
    devices(&root.join("dev"), "nvidia").count()
}

/// ROCm needs a device of its own besides, which a machine that only shows pictures may lack.
fn amd(root: &Path) -> usize {
    if may_open(&root.join("dev/kfd")) { render_nodes(root, AMD).len() } else { 0 }
}

/// The places in sysfs of the vendor's GPUs.
fn render_nodes(root: &Path, vendor: &str) -> Vec<PathBuf> {
    let card = |name: String| root.join("sys/class/drm").join(name).join("device").canonicalize().ok();
    let is_wanted = |card: &PathBuf| {
        std::fs::read_to_string(card.join("vendor")).is_ok_and(|its| its.trim() == vendor)
            && !(vendor == INTEL && card.ends_with(INTEGRATED))
    };
    devices(&root.join("dev/dri"), "renderD").filter_map(card).filter(is_wanted).collect()
}

/// The names in `directory` that are `prefix` and a number, and that this process may open.
fn devices(directory: &Path, prefix: &str) -> impl Iterator<Item = String> {
    let names = std::fs::read_dir(directory).into_iter().flatten().flatten();
    names.filter_map(|entry| entry.file_name().into_string().ok()).filter(move |name| {
        name.strip_prefix(prefix).is_some_and(|number| number.parse::<u32>().is_ok())
            && may_open(&directory.join(name))
    })
}

/// A control group's rules apply to `access` too, and opening a GPU may take seconds to wake it.
fn may_open(device: &Path) -> bool {
    rustix::fs::access(device, Access::READ_OK | Access::WRITE_OK).is_ok()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::super::parse;
    use super::*;

    /// `cards` have render nodes, and are each a vendor and a place on the bus.
    fn visible(files: &[&str], cards: &[(&str, &str)], variables: &str) -> String {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        fs::create_dir_all(at("dev/dri")).unwrap();
        files.iter().for_each(|name| fs::write(at("dev").join(name), "").unwrap());
        for (number, (vendor, place)) in (128..).zip(cards) {
            let class = at(&format!("sys/class/drm/renderD{number}"));
            [&class, &at(place)].iter().for_each(|directory| fs::create_dir_all(directory).unwrap());
            fs::write(at(place).join("vendor"), format!("{vendor}\n")).unwrap();
            std::os::unix::fs::symlink(at(place), class.join("device")).unwrap();
            fs::write(at(&format!("dev/dri/renderD{number}")), "").unwrap();
        }
        let (name, gpus) = visible_below(root.path(), &parse(variables));
        format!("{name}={}", gpus.join(","))
    }

    #[test]
    fn the_cards_of_each_vendor_are_counted_and_a_cpus_own_graphics_are_not() {
        let (amd, intel) = ([(AMD, "a"), (AMD, "b")], [(INTEL, INTEGRATED), (INTEL, "a"), (INTEL, "b")]);
        assert_eq!(visible(&["nvidia3", "nvidiactl"], &intel, ""), "CUDA_VISIBLE_DEVICES=0");
        assert_eq!(visible(&["kfd"], &amd, ""), "CUDA_VISIBLE_DEVICES=0,1");
        assert_eq!(visible(&[], &amd, ""), "CUDA_VISIBLE_DEVICES=");
        assert_eq!(visible(&[], &intel, ""), "ZE_AFFINITY_MASK=0,1");
        assert_eq!(visible(&[], &intel[..1], ""), "CUDA_VISIBLE_DEVICES=");
    }

    #[test]
    fn the_list_that_the_hosts_cards_obey_last_is_the_one_to_share_out() {
        let both = "ROCR_VISIBLE_DEVICES=4,5;HIP_VISIBLE_DEVICES=0,1";
        let all = format!("{both};CUDA_VISIBLE_DEVICES=2;ZE_AFFINITY_MASK=3");
        assert_eq!(visible(&[], &[], both), "HIP_VISIBLE_DEVICES=0,1");
        assert_eq!(visible(&["kfd"], &[(AMD, "a")], &all), "HIP_VISIBLE_DEVICES=0,1");
        let slurms = "ROCR_VISIBLE_DEVICES=4,5;CUDA_VISIBLE_DEVICES=0,1";
        assert_eq!(visible(&["kfd"], &[(AMD, "a")], slurms), "HIP_VISIBLE_DEVICES=0,1");
        assert_eq!(visible(&[], &[(INTEL, "a")], &all), "ZE_AFFINITY_MASK=3");
        assert_eq!(visible(&["nvidia0"], &[], &all), "CUDA_VISIBLE_DEVICES=2");
    }

    #[test]
    fn each_rank_gets_the_cpus_near_the_gpu_that_has_its_number() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: String, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        for (place, minor, cpus) in [("0000:b3:00.0", 0, "4-7\n"), ("0000:17:00.0", 1, "0-3\n")] {
            let facts = format!("Model: \t\t H100\nGPU UUID: \t GPU-{minor}abc\nDevice Minor: \t {minor}\n");
            write(format!("proc/driver/nvidia/gpus/{place}/information"), &facts);
            write(format!("sys/bus/pci/devices/{place}/local_cpulist"), cpus);
            write(format!("dev/nvidia{minor}"), "");
        }
        let near = |variables, ranks| {
            let cpus = cpus_below(root.path(), &parse(variables), ranks, &"1-6".parse().unwrap());
            cpus.map(|cpus| Vec::from_iter(cpus.iter().map(CpuSet::to_string)).join(" ")).ok()
        };
        assert_eq!(near("A=B", 2).unwrap(), "1-3 4-6");
        assert_eq!(near("CUDA_VISIBLE_DEVICES=1,GPU-1a", 2).unwrap(), "4-6 1-3");
        assert_eq!(near("A=B", 3), None);
    }
}
