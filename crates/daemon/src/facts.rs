//! What `rankrun doctor` learns of a host.

use std::net::IpAddr;

use plan::Level;
use proto::{Error, Facts};
use rustix::process::Resource;

use crate::keeper::Preflight;
use crate::mesh::Mesh;

const MIN_KERNEL: (u32, u32) = (5, 10);
/// Open MPI 5 maps 16 MiB for each rank, and a container has 64 MiB unless it asks for more.
const SHARED_MEMORY_PER_CORE: u64 = 16 << 20;
const MIN_FILES: u64 = 1024;

pub(crate) fn gather(preflight: Option<&Preflight>, address: IpAddr, mesh: &Mesh) -> Facts {
    let system = rustix::system::uname();
    let (release, machine) = (system.release().to_string_lossy(), system.machine().to_string_lossy());
    let shape = preflight.map(|preflight| preflight.shape).unwrap_or_default();
    let (cores, file_limit) =
        (shape.count(Level::Core), rustix::process::getrlimit(Resource::Nofile).maximum);
    let problems =
        [old_kernel(&release), few_files(file_limit), little_shared_memory(cores), little_locked_memory()];
    Facts {
        interface: mesh.interfaces().name_of(address).unwrap_or_default().to_owned(),
        kernel: format!("{release} {machine}"),
        shape,
        file_limit,
        problems: problems
            .into_iter()
            .flatten()
            .chain(preflight.into_iter().flat_map(|preflight| preflight.warnings.clone()))
            .collect(),
    }
}

fn old_kernel(release: &str) -> Option<Error> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
    let (major, minor) = MIN_KERNEL;
    ((numbers.next()??, numbers.next()??) < MIN_KERNEL).then(|| {
        Error::failed(
            "the kernel is old",
            format!("rankrun is made for Linux {major}.{minor} or later"),
            "upgrade it",
        )
    })
}

fn few_files(limit: Option<u64>) -> Option<Error> {
    let why =
        format!("the hard limit is {}, and each rank takes four", limit.filter(|&limit| limit < MIN_FILES)?);
    Some(Error::failed("few files can be open", why, "raise `nofile` in /etc/security/limits.conf"))
}

fn little_shared_memory(cores: u32) -> Option<Error> {
    let free =
        rustix::fs::statvfs("/dev/shm").map_or(0, |mount| mount.f_bavail.saturating_mul(mount.f_frsize));
    (free < u64::from(cores) * SHARED_MEMORY_PER_CORE).then(|| {
        let why =
            format!("/dev/shm has {} MiB free, and MPI ranks die of SIGBUS when it is full", free >> 20);
        Error::failed("shared memory is short", why, "clear or enlarge /dev/shm; in Docker, pass --shm-size")
    })
}

fn little_locked_memory() -> Option<Error> {
    let limit = rustix::process::getrlimit(Resource::Memlock).current.filter(|&limit| limit < 1 << 30)?;
    environment::has_rdma().then_some(())?;
    let why = format!("the limit is {} KiB, and RDMA locks all the memory that it sends", limit >> 10);
    Some(Error::failed(
        "little memory can be locked",
        why,
        "set `memlock unlimited` in /etc/security/limits.conf",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_are_compared_by_number() {
        let releases = ["4.18.0-553.el8", "5.4.0", "5.10.0-9", "6.1.0", "strange"];
        assert_eq!(releases.map(|release| old_kernel(release).is_some()), [true, true, false, false, false]);
    }
}
