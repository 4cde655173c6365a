//! Finds out which launcher a command line was written for.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use plan::open_mpi::Version;
use proto::Error;

use super::Dialect;
use super::line::Line;

/// From the user's word, the flags, the hostfile, the library that the program links, the variables that bind ranks,
/// or the MPI that is installed, in that order.
pub fn find(line: &Line, hostfile: Option<&str>) -> Result<(Dialect, Version), Error> {
    let is_intel = std::env::var_os("I_MPI_ROOT").is_some();
    let hydra = if is_intel { Dialect::Intel } else { Dialect::Hydra };
    let named = match std::env::var("RANKRUN_MPIEXEC").unwrap_or_default().as_str() {
        "openmpi4" => return Ok((Dialect::OpenMpi, Version::Four)),
        "openmpi5" => return Ok((Dialect::OpenMpi, Version::Five)),
        "openmpi" => Some(Dialect::OpenMpi),
        "hydra" | "mpich" => Some(Dialect::Hydra),
        "intel" => Some(Dialect::Intel),
        "" => None,
        other => {
            return Err(Error::usage(format!("RANKRUN_MPIEXEC is {other:.40}"))
                .help("set it to openmpi, openmpi4, openmpi5, hydra or intel"));
        }
    };
    let of_entry = |entry: &str| match entry.split('#').next()? {
        entry if entry.contains("slots") => Some(Dialect::OpenMpi),
        entry => entry.contains(':').then_some(hydra),
    };
    let of_library = |name: &String| match name.split_once(".so")? {
        ("libmpi" | "libmpi_mpifh", version) if version.starts_with(".40") => Some(Dialect::OpenMpi),
        ("libmpi" | "libmpifort", _) => Some(hydra),
        (name, _) => name.starts_with("libmpich").then_some(Dialect::Hydra),
    };
    let programs = || line.apps.iter().map(|app| &*app.words[0]);
    let linked = || programs().flat_map(environment::libraries).find_map(|name| of_library(&name));
    let of_variable = |name: &OsStr| match name.to_str()? {
        "HYDRA_BINDING" => Some(Dialect::Hydra),
        name => name.starts_with("I_MPI_PIN").then_some(Dialect::Intel),
    };
    let binding = || {
        let names = std::env::vars_os().chain(line.variables.iter().cloned());
        names.filter_map(|(name, _)| of_variable(&name)).max()
    };
    let flagged = line.dialect.map(|dialect| match dialect {
        Dialect::Hydra => hydra,
        Dialect::Pals => Dialect::Hydra,
        own => own,
    });
    let dialect = named
        .or(flagged)
        .or_else(|| hostfile?.lines().find_map(of_entry))
        .or_else(linked)
        .or(is_intel.then_some(Dialect::Intel))
        .or_else(binding)
        .or_else(|| installed(line).next().map(|(dialect, _)| dialect))
        .unwrap_or(Dialect::OpenMpi);
    if dialect != Dialect::OpenMpi {
        return Ok((dialect, Version::default()));
    }
    let version = programs()
        .find_map(linked_version)
        .or(line.version)
        .or_else(|| installed(line).find_map(|(_, version)| version));
    Ok((dialect, version.unwrap_or_default()))
}

/// Both versions call their library `libmpi.so.40`, but only version 4's needs ORTE.
fn linked_version(program: &OsStr) -> Option<Version> {
    let needed = environment::libraries(environment::library(program, "libmpi.so.40")?.as_os_str());
    Some(if needed.iter().any(|name| name.starts_with("libopen-rte")) {
        Version::Four
    } else {
        Version::Five
    })
}

/// The launchers beside the first program, as in a Python environment, and then those on the `PATH`.
fn installed(line: &Line) -> impl Iterator<Item = (Dialect, Option<Version>)> {
    let program = line.apps.first().map(|app| Path::new(&app.words[0]));
    let own = program.filter(|path| path.components().count() > 1).and_then(Path::parent).map(PathBuf::from);
    let path = Vec::from_iter(std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()));
    own.filter(|own| !path.contains(own)).into_iter().chain(path).flat_map(|directory| {
        let has = |name: &str| directory.join(name).exists();
        let open_mpi = [("orted", Version::Four), ("prted", Version::Five)].into_iter().find(|it| has(it.0));
        // Intel's has a second kind of proxy.
        let hydra = if has("hydra_bstrap_proxy") { Dialect::Intel } else { Dialect::Hydra };
        let mut found = [
            open_mpi.map(|it| (Dialect::OpenMpi, Some(it.1))),
            has("hydra_pmi_proxy").then_some((hydra, None)),
        ];
        // Debian has both in one directory, and a link to the one that is in use.
        if directory
            .join("mpiexec")
            .canonicalize()
            .is_ok_and(|real| real.extension() == Some("hydra".as_ref()))
        {
            found.reverse();
        }
        found.into_iter().flatten()
    })
}
