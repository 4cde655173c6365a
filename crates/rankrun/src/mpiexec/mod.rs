//! `rankrun mpiexec`: the command lines of Open MPI, Hydra and Intel MPI, translated into a job.
//!
//! `docs/mpiexec.md` has the table of flags.

mod flags;
mod hosts;
mod line;

use std::ffi::OsString;

use plan::ProgramRequest;
use proto::{Error, Kind};

use self::line::{App, Line};
use crate::launch::Launch;

pub use self::flags::names as flag_names;

pub const USAGE: &str = "mpiexec [FLAGS] PROGRAM [ARGS]... [: [FLAGS] PROGRAM [ARGS]...]...";
const HELP: &str = "Takes the flags of Open MPI's mpirun, of Hydra and of Intel MPI, with
one dash or two and their own meanings, and those of `rankrun run` that
they lack, such as --checkpoint-dir and --dry-run. Where the command
line does not show whose defaults it expects, RANKRUN_MPIEXEC can say:
openmpi, hydra or intel. docs/mpiexec.md says what each flag does.
";

pub fn help() -> String {
    format!("{HELP}\n{}", flags::listing())
}

/// Whose defaults a command line expects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Dialect {
    OpenMpi,
    Hydra,
    Intel,
}

pub fn translate(words: Vec<OsString>) -> Result<Launch, Error> {
    let line = match Line::parse(words)? {
        line if line.wants_help => return Err(finished(format!("Usage: {USAGE}\n\n{}", help()))),
        line if line.wants_version => {
            return Err(finished(format!("mpiexec (rankrun) {}\n", env!("CARGO_PKG_VERSION"))));
        }
        line => line,
    };
    let inherited = std::env::vars_os().map(|(name, _)| name);
    let mut names = inherited.chain(line.variables.iter().map(|(name, _)| name.clone()));
    if let Some(name) = names.find(|name| name == "I_MPI_PIN_PROCESSOR_LIST" || name == "I_MPI_PIN_DOMAIN") {
        launcher::warn(
            Error::usage(format!("{} binds no ranks here", name.display()))
                .help("use -bind-to and -cpus-per-rank"),
        );
    }
    let mut launch = crate::grammar::options_alone(&line.native)?.launch()?;
    let job = &mut launch.job;
    job.presentation.label = line.label.clone().or(job.presentation.label.take());
    let own_hosts = hosts::arrange(&line, job)?;
    let program = |(app, hosts): (&App, _)| {
        let mut words = app.words.iter().cloned();
        let name = words.next().unwrap_or_default();
        // `-path` is searched first, and PATH after it.
        let mut found =
            app.path.iter().flat_map(std::env::split_paths).map(|directory| directory.join(&name));
        launcher::Program {
            path: found
                .find(|path| path.is_file())
                .and_then(|path| std::path::absolute(path).ok())
                .map_or(name.clone(), Into::into),
            arguments: words.collect(),
            environment: [&line.variables[..], &app.variables].concat(),
            directory: app.directory.clone().or_else(|| line.directory.clone()),
            placement: ProgramRequest { ranks: app.ranks, hosts },
        }
    };
    job.programs = line.apps.iter().zip(own_hosts).map(program).collect();
    Ok(launch)
}

fn finished(text: String) -> Error {
    crate::render::print(text).err().unwrap_or(Error::new(Kind::Exit(0), ""))
}

/// From the user's word, the flags, the hostfile or the library that the program links, in that order.
fn dialect(line: &Line, hostfile: Option<&str>) -> Result<Dialect, Error> {
    let is_intel = std::env::var_os("I_MPI_ROOT").is_some();
    let hydra = if is_intel { Dialect::Intel } else { Dialect::Hydra };
    match std::env::var("RANKRUN_MPIEXEC").unwrap_or_default().as_str() {
        "openmpi" => return Ok(Dialect::OpenMpi),
        "hydra" | "mpich" => return Ok(Dialect::Hydra),
        "intel" => return Ok(Dialect::Intel),
        "" => {}
        other => {
            return Err(Error::usage(format!("RANKRUN_MPIEXEC is {other:.40}"))
                .help("set it to openmpi, hydra or intel"));
        }
    }
    let of_entry = |entry: &str| match entry.split('#').next()? {
        entry if entry.contains("slots") => Some(Dialect::OpenMpi),
        entry => entry.contains(':').then_some(hydra),
    };
    let of_library = |name: &String| match name.split_once(".so")? {
        ("libmpi" | "libmpi_mpifh", version) if version.starts_with(".40") => Some(Dialect::OpenMpi),
        ("libmpi" | "libmpifort", _) => Some(hydra),
        (name, _) => name.starts_with("libmpich").then_some(Dialect::Hydra),
    };
    let linked = || {
        line.apps
            .iter()
            .flat_map(|app| environment::libraries(&app.words[0]))
            .find_map(|name| of_library(&name))
    };
    let flagged = line.dialect.map(|dialect| if dialect == Dialect::Hydra { hydra } else { dialect });
    let told = flagged.or_else(|| hostfile?.lines().find_map(of_entry)).or_else(linked);
    Ok(told.unwrap_or(if is_intel { Dialect::Intel } else { Dialect::OpenMpi }))
}
