//! `rankrun mpiexec`: the command lines of Open MPI, Hydra, Intel MPI and Cray PALS, translated into a job.
//!
//! `docs/mpiexec.md` has the table of flags.

mod dialect;
mod flags;
mod hosts;
mod line;
mod output;
mod parameters;
mod policies;
mod wrappers;

use std::ffi::OsString;

use plan::{HostId, Placement, ProgramRequest};
use proto::{Error, Kind};

use self::hosts::Lists;
use self::line::{App, Line};
use crate::launch::Launch;

pub use self::flags::names as flag_names;

pub const USAGE: &str = "mpiexec [FLAGS] PROGRAM [ARGS]... [: [FLAGS] PROGRAM [ARGS]...]...";
const HELP: &str = "Takes the flags of Open MPI's mpirun, of Hydra and of Intel MPI, with
one dash or two and their own meanings, and those of `rankrun run` that
they lack, such as --checkpoint-dir and --dry-run. Where the command
line does not show whose defaults it expects, RANKRUN_MPIEXEC can say:
openmpi4, openmpi5, hydra or intel.
";

pub fn help() -> String {
    format!("{HELP}\n{}", flags::listing())
}

/// Whose defaults a command line expects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Dialect {
    OpenMpi,
    Hydra,
    Intel,
    /// Its flags are its own, and its defaults are taken to be Hydra's.
    Pals,
}

pub fn translate(words: Vec<OsString>) -> Result<Launch, Error> {
    let mut line = match Line::parse(Vec::new(), &words)? {
        line if line.wants_help => return Err(finished(format!("Usage: {USAGE}\n\n{}", help()))),
        line if line.wants_version => {
            return Err(finished(format!("mpiexec (rankrun) {}\n", env!("CARGO_PKG_VERSION"))));
        }
        line => line,
    };
    let mut lists = Lists::read(&line)?;
    let (dialect, version) = dialect::find(&line, lists.text.as_deref())?;
    if dialect == Dialect::OpenMpi {
        let defaults = from_files(&line);
        if !defaults.is_empty() {
            let hostfile = line.default_hostfile.clone();
            line = Line::parse(defaults, &words)?;
            // A hostfile may be a pipe, which can be read only once.
            if line.default_hostfile != hostfile || !line.default_hosts.is_empty() {
                lists = Lists::read(&line)?;
            }
        }
        line.warnings.extend(unheeded_variables());
    }
    line.warnings.iter().for_each(launcher::warn);

    let mut launch = crate::grammar::options_alone(&line.native)?.launch()?;
    launch.job.programs = line.apps.iter().map(|app| program(&line, app)).collect();
    hosts::arrange(&line, lists, dialect, version, &mut launch)?;
    let job = &mut launch.job;
    line.output.amend(version, job)?;
    (job.forwarded, job.settings.shows_bindings) = (line.forwarded.clone(), line.shows_bindings);
    if let Some(placement) = job.placement.as_ref().filter(|_| line.shows_placement && !launch.dry_run) {
        launcher::warn(describe(placement));
    }
    if !line.wrapper.is_empty() {
        job.name.get_or_insert_with(|| launcher::default_name(line.apps[0].words[0].as_ref()));
    }
    Ok(launch)
}

fn program(line: &Line, app: &App) -> launcher::Program {
    let mut words = app.words.iter().cloned();
    let name = words.next().unwrap_or_default();
    // `-path` is searched first, and PATH after it.
    let mut found = app.path.iter().flat_map(std::env::split_paths).map(|directory| directory.join(&name));
    let path = found.find(|path| path.is_file()).and_then(|path| std::path::absolute(path).ok());
    let mut words = line.wrapper.iter().cloned().chain([path.map_or(name.clone(), Into::into)]).chain(words);
    launcher::Program {
        path: words.next().unwrap_or_default(),
        arguments: words.collect(),
        environment: [&line.variables[..], &app.variables].concat(),
        directory: app.directory.clone().or_else(|| line.directory.clone()),
        placement: ProgramRequest { ranks: app.ranks, hosts: None },
    }
}

fn finished(text: String) -> Error {
    crate::render::print(text).err().unwrap_or(Error::new(Kind::Exit(0), ""))
}

/// The flags that Open MPI's files of parameters stand for.
fn from_files(line: &Line) -> Vec<OsString> {
    let variables = std::env::vars_os().collect();
    let site = environment::Site::read(&variables, Some(line.apps[0].words[0].as_ref()), false);
    let obeyed = site.parameters().filter(|(name, _)| parameters::meaning(name).is_some());
    obeyed.flat_map(|(name, value)| ["-mca".into(), name.into(), value.into()]).collect()
}

/// Warns of variables that would have placed ranks. Those that tune Open MPI's daemons are set by batch systems too.
fn unheeded_variables() -> impl Iterator<Item = String> {
    std::env::vars_os().filter_map(|(name, _)| {
        let name = name.to_str()?;
        let parameter = name.strip_prefix("OMPI_MCA_").or(name.strip_prefix("PRTE_MCA_"))?;
        (parameters::is_of_placement(parameter) && parameters::meaning(parameter).is_none())
            .then(|| format!("{name} is for Open MPI's own launcher, and has no effect here"))
    })
}

fn describe(placement: &Placement) -> Error {
    let row = |(host, id): (plan::Host, u32)| {
        format!("{} slots={}: ranks {}", host.name, host.slots, placement.ranks_on(HostId(id)))
    };
    placement
        .hosts()
        .iter()
        .zip(0..)
        .map(row)
        .fold(Error::launcher("the job's hosts and ranks"), Error::detail)
}
