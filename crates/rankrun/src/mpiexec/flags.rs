//! The flags of the other launchers: whose each is, and what it means.

use Meaning::*;
use proto::Error;

use super::Dialect::{self, Hydra, Intel, OpenMpi, Pals};
use crate::values;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    Ranks,
    /// For one program.
    Host,
    Hosts,
    /// For one program, under Open MPI.
    Hostfile,
    GlobalHostfile,
    DefaultHostfile,
    DefaultHosts,
    DefaultSlots,
    NoLocal,
    Rankfile,
    PhysicalSlots,
    Mapper,
    Pattern,
    CpuList,
    CpuBind,
    Depth,
    MemoryBinding,
    Wrapper,
    Tools,
    Forwarded,
    OutputFile,
    OutputDirectory,
    /// Of stdout or of stderr.
    FilePattern(usize),
    Display,
    ShowPlacement,
    ShowBindings,
    PerHost,
    PerSocket,
    MapBy,
    BindTo,
    RankBy,
    CpusPerRank,
    ThreadsAsSlots,
    Mca,
    Export,
    Env,
    GlobalEnv,
    Directory,
    GlobalDirectory,
    Path,
    AppFile,
    Label,
    Output,
    Launcher,
    FaultTolerance,
    Universe,
    Oversubscribe(bool),
    Timeout,
    Agent,
    AgentArguments,
    ExportList,
    Help,
    Version,
    /// The same as this option of `rankrun run`, with the same value.
    Native(&'static str),
    /// The same as this switch of `rankrun run`.
    Switch(&'static str),
    /// Short for this flag with this value.
    Short(&'static Meaning, &'static str),
    /// A parameter that means this if it is true.
    If(&'static Meaning),
    /// Or if it is false.
    Unless(&'static Meaning),
    /// Asks for what is so already. It has so many values.
    Idle(usize),
    /// Has no effect here, and gets a warning. It has so many values.
    Unheeded(usize),
}

const FLAGS: &[(&str, Option<Dialect>, Meaning)] = &[
    ("n np", None, Ranks),
    ("c", Some(OpenMpi), Ranks),
    ("host", None, Host),
    ("H", Some(OpenMpi), Host),
    ("hosts hostlist", Some(Hydra), Hosts),
    ("hostfile machinefile", None, Hostfile),
    ("default-hostfile", Some(OpenMpi), DefaultHostfile),
    ("f", Some(Hydra), GlobalHostfile),
    ("machine", Some(Intel), GlobalHostfile),
    ("nolocal", None, NoLocal),
    ("skip-launch-node", Some(Hydra), NoLocal),
    ("rankfile rf", Some(OpenMpi), Rankfile),
    ("ppr", Some(OpenMpi), Pattern),
    ("cpu-list cpu-set", Some(OpenMpi), CpuList),
    ("cpu-bind", Some(Pals), CpuBind),
    ("depth d", Some(Pals), Depth),
    ("membind", Some(Hydra), MemoryBinding),
    ("mem-bind", Some(Pals), MemoryBinding),
    ("binding", Some(Hydra), BindTo),
    ("ppn", Some(Hydra), PerHost),
    ("perhost grr", Some(Intel), PerHost),
    ("rr", Some(Intel), Short(&PerHost, "1")),
    ("N npernode", Some(OpenMpi), PerHost),
    ("pernode", Some(OpenMpi), Short(&PerHost, "1")),
    ("npersocket", Some(OpenMpi), PerSocket),
    ("map-by", None, MapBy),
    ("bynode", Some(OpenMpi), Short(&MapBy, "node")),
    ("byslot", Some(OpenMpi), Short(&MapBy, "slot")),
    ("bycore", Some(OpenMpi), Short(&MapBy, "core")),
    ("bysocket", Some(OpenMpi), Short(&MapBy, "socket")),
    ("bind-to", None, BindTo),
    ("bind-to-core", Some(OpenMpi), Short(&BindTo, "core")),
    ("bind-to-socket", Some(OpenMpi), Short(&BindTo, "socket")),
    ("bind-to-none", Some(OpenMpi), Short(&BindTo, "none")),
    ("rank-by", Some(OpenMpi), RankBy),
    ("cpus-per-proc cpus-per-rank", Some(OpenMpi), CpusPerRank),
    ("use-hwthread-cpus", Some(OpenMpi), ThreadsAsSlots),
    ("oversubscribe", Some(OpenMpi), Oversubscribe(true)),
    ("nooversubscribe", Some(OpenMpi), Oversubscribe(false)),
    ("mca gmca omca gomca prtemca pmixmca", Some(OpenMpi), Mca),
    ("x", Some(OpenMpi), Export),
    ("env", Some(Hydra), Env),
    ("genv", Some(Hydra), GlobalEnv),
    ("genvlist envlist", Some(Hydra), Forwarded),
    ("genvnone envnone", Some(Hydra), Short(&Forwarded, "")),
    ("gtool", Some(Intel), Tools),
    ("wdir wd", None, Directory),
    ("gwdir", Some(Intel), GlobalDirectory),
    ("path", None, Path),
    ("app", Some(OpenMpi), AppFile),
    ("configfile", Some(Hydra), AppFile),
    ("tag-output", Some(OpenMpi), Short(&Output, "tag")),
    ("timestamp-output", Some(OpenMpi), Short(&Output, "timestamp")),
    ("merge-stderr-to-stdout", Some(OpenMpi), Short(&Output, "merge")),
    ("output-filename", Some(OpenMpi), OutputFile),
    ("output-directory", Some(OpenMpi), OutputDirectory),
    ("outfile-pattern outfile", Some(Hydra), FilePattern(0)),
    ("errfile-pattern errfile", Some(Hydra), FilePattern(1)),
    ("output", Some(OpenMpi), Output),
    ("l prepend-rank", Some(Hydra), Short(&Label, "[%r] ")),
    ("prepend-pattern", Some(Hydra), Label),
    ("timeout", None, Timeout),
    ("stdin", Some(OpenMpi), Native("--stdin")),
    ("iface", Some(Hydra), Native("--network")),
    ("launcher-exec bootstrap-exec", Some(Hydra), Agent),
    ("launcher bootstrap", Some(Hydra), Launcher),
    ("preload-binary", Some(OpenMpi), Switch("--ship")),
    ("transfer", Some(Pals), Switch("--ship")),
    ("do-not-launch", Some(OpenMpi), Switch("--dry-run")),
    ("disable-auto-cleanup", Some(Hydra), Switch("--keep-going")),
    ("enable-recovery", Some(OpenMpi), Switch("--keep-going")),
    ("with-ft", Some(OpenMpi), FaultTolerance),
    ("usize", Some(Hydra), Universe),
    ("v verbose", None, Switch("--verbose")),
    ("h help", None, Help),
    ("V version", None, Version),
    ("report-bindings", None, ShowBindings),
    ("display-map display-devel-map display-allocation", Some(OpenMpi), ShowPlacement),
    ("display", Some(OpenMpi), Display),
    ("print-rank-map", Some(Intel), ShowPlacement),
    ("allow-run-as-root noprefix q quiet", Some(OpenMpi), Idle(0)),
    ("prefix", Some(OpenMpi), Idle(1)),
    ("envall genvall disable-x enable-auto-cleanup", Some(Hydra), Idle(0)),
    ("rmk", Some(Hydra), Idle(1)),
    ("no-transfer line-buffer", Some(Pals), Idle(0)),
    ("pmi", Some(Pals), Idle(1)),
    ("print-all-exitcodes", Some(Hydra), Unheeded(0)),
    ("demux topolib", Some(Hydra), Unheeded(1)),
];

/// Every flag, without its dashes.
pub fn names() -> impl Iterator<Item = &'static str> {
    FLAGS.iter().flat_map(|(names, ..)| names.split(' '))
}

/// Looks up a flag, without its dashes.
pub fn find(name: &str) -> Option<(Option<Dialect>, Meaning)> {
    FLAGS
        .iter()
        .find(|(names, ..)| names.split(' ').any(|known| known == name))
        .map(|&(_, dialect, meaning)| (dialect, meaning))
}

pub fn count(flag: &str, text: &str) -> Result<u32, Error> {
    values::count(text).map_err(|help| Error::usage(format!("{flag} cannot be {text:.40}")).help(help))
}

pub fn unsupported(what: &str) -> Error {
    Error::usage(format!("mpiexec's {what:.80} is not supported, and ignoring it could change the result"))
        .help("`rankrun mpiexec --help` lists the flags that are")
}

/// The flags by their launchers, for `--help`.
pub fn listing() -> String {
    const IN_A_LINE: usize = 4;
    let groups = [
        (None, "Of all"),
        (Some(OpenMpi), "Open MPI's"),
        (Some(Hydra), "Hydra's"),
        (Some(Intel), "Intel MPI's"),
        (Some(Pals), "Cray PALS's"),
    ];
    let group = |(dialect, title)| {
        let own = FLAGS.iter().filter(|(_, whose, _)| *whose == dialect);
        let names = Vec::from_iter(own.flat_map(|(names, ..)| names.split(' ')));
        let lines = names.chunks(IN_A_LINE).map(|names| format!("  -{}\n", names.join(" -")));
        format!("{title}:\n{}", String::from_iter(lines))
    };
    groups.map(group).join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flag_is_listed_once_and_documented() {
        let names: Vec<_> = names().collect();
        let manual = include_str!("../../../../docs/mpiexec.md");
        for name in &names {
            assert_eq!(names.iter().filter(|other| *other == name).count(), 1, "{name}");
            assert!([' ', '`'].iter().any(|end| manual.contains(&format!("-{name}{end}"))), "{name}");
        }
    }
}
