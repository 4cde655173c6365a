//! How much more memory this process can take before anyone is killed for it.

use std::fs;
use std::path::{Path, PathBuf};

/// One version of control groups: where its memory controller is mounted, and what that calls things.
#[derive(Debug)]
struct Controller {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The lines of `memory.stat` that count the page cache, which the kernel gives up first.
    cache: [&'static str; 2],
}

const V1: Controller = Controller {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};
const V2: Controller = Controller {
    mount: "sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
};

/// The limits that bind this process: the host's memory, and that of each control group around it.
#[derive(Debug)]
pub struct Headroom {
    meminfo: PathBuf,
    groups: Vec<(PathBuf, u64, &'static Controller)>,
}

impl Headroom {
    /// Reads the limits.
    pub fn find() -> Self {
        Self::below(Path::new("/"))
    }

    fn below(root: &Path) -> Self {
        let meminfo = root.join("proc/meminfo");
        let (total, mut groups) = (field(&read(&meminfo), "MemTotal:") << 10, Vec::new());
        for line in read(&root.join("proc/self/cgroup")).lines() {
            let (controller, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, "", path] => (&V2, path),
                [_, names, path] if names.split(',').any(|name| name == "memory") => (&V1, path),
                _ => continue,
            };
            // In a container the mount itself may be the group, and the path below it missing.
            for group in Path::new(path.trim_start_matches('/')).ancestors() {
                let group = root.join(controller.mount).join(group);
                let limit = controller.limits.iter().filter_map(|name| number(&group.join(name))).min();
                groups.extend(limit.filter(|&limit| limit < total).map(|limit| (group, limit, controller)));
            }
        }
        Self { meminfo, groups }
    }

    /// What is left now under the tightest limit, in bytes.
    pub fn bytes(&self) -> u64 {
        let left = self.groups.iter().map(|(group, limit, controller)| {
            let stat = read(&group.join("memory.stat"));
            let cache: u64 = controller.cache.iter().map(|name| field(&stat, name)).sum();
            (limit + cache).saturating_sub(number(&group.join(controller.usage)).unwrap_or(u64::MAX))
        });
        left.fold(field(&read(&self.meminfo), "MemAvailable:") << 10, u64::min)
    }
}

/// More than this host's CPUs can fault in within 20 ms. What others may need that fast is not safe to hold.
pub fn burst() -> u64 {
    (512 << 20) * crate::cpus::all() as u64
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn number(path: &Path) -> Option<u64> {
    read(path).trim().parse().ok()
}

/// The number after `name` at the start of a line, or 0.
fn field(text: &str, name: &str) -> u64 {
    let words = text.lines().map(str::split_whitespace).find_map(|mut it| (it.next()? == name).then_some(it));
    words.and_then(|mut words| words.next()?.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headroom(files: &[(&str, &str)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [("proc/meminfo", "MemTotal: 100 kB\nMemAvailable: 50 kB\n")].iter().chain(files)
        {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        }
        Headroom::below(root.path()).bytes()
    }

    #[test]
    fn the_tightest_limit_counts_and_the_page_cache_does_not() {
        assert_eq!(headroom(&[]), 50 << 10);
        let slurm = [
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "9000\n"),
            ("sys/fs/cgroup/job/memory.high", "8000\n"),
            ("sys/fs/cgroup/job/memory.current", "7000\n"),
            ("sys/fs/cgroup/job/memory.stat", "anon 6000\ninactive_file 300\nactive_file 200\n"),
        ];
        assert_eq!(headroom(&slurm), 1500);
        let docker = [
            ("proc/self/cgroup", "5:cpu:/docker/ab\n4:memory:/docker/ab\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "7000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 300\n"),
        ];
        assert_eq!(headroom(&docker), 2300);
    }
}
