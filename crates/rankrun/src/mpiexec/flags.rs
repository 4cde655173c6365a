//! The flags of the other launchers: whose each is, and what it means.

use Meaning::*;

use super::Dialect::{self, Hydra, Intel, OpenMpi};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    Ranks,
    /// For one program.
    Host,
    Hosts,
    Hostfile,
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
    NoOversubscription,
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
    /// Changes nothing here. It has so many values.
    Idle(usize),
}

const FLAGS: &[(&str, Option<Dialect>, Meaning)] = &[
    ("n np", None, Ranks),
    ("c", Some(OpenMpi), Ranks),
    ("host", None, Host),
    ("H", Some(OpenMpi), Host),
    ("hosts hostlist", Some(Hydra), Hosts),
    ("hostfile machinefile", None, Hostfile),
    ("default-hostfile", Some(OpenMpi), Hostfile),
    ("f", Some(Hydra), Hostfile),
    ("machine", Some(Intel), Hostfile),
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
    ("nooversubscribe", Some(OpenMpi), NoOversubscription),
    ("mca gmca omca gomca prtemca pmixmca", Some(OpenMpi), Mca),
    ("x", Some(OpenMpi), Export),
    ("env", Some(Hydra), Env),
    ("genv", Some(Hydra), GlobalEnv),
    ("wdir wd", None, Directory),
    ("gwdir", Some(Intel), GlobalDirectory),
    ("path", None, Path),
    ("app", Some(OpenMpi), AppFile),
    ("configfile", Some(Hydra), AppFile),
    ("tag-output", Some(OpenMpi), Short(&Label, "[1,%r]<%s>:")),
    ("output", Some(OpenMpi), Output),
    ("l prepend-rank", Some(Hydra), Short(&Label, "[%r] ")),
    ("prepend-pattern", Some(Hydra), Label),
    ("timeout", None, Timeout),
    ("stdin", Some(OpenMpi), Native("--stdin")),
    ("iface", Some(Hydra), Native("--network")),
    ("launcher-exec bootstrap-exec", Some(Hydra), Agent),
    ("launcher bootstrap", Some(Hydra), Launcher),
    ("preload-binary", Some(OpenMpi), Switch("--ship")),
    ("disable-auto-cleanup", Some(Hydra), Switch("--keep-going")),
    ("enable-recovery", Some(OpenMpi), Switch("--keep-going")),
    ("with-ft", Some(OpenMpi), FaultTolerance),
    ("usize", Some(Hydra), Universe),
    ("v verbose", None, Switch("--verbose")),
    ("h help", None, Help),
    ("V version", None, Version),
    ("allow-run-as-root oversubscribe noprefix q quiet", Some(OpenMpi), Idle(0)),
    ("report-bindings display-map display-allocation", Some(OpenMpi), Idle(0)),
    ("prefix display", Some(OpenMpi), Idle(1)),
    ("envall genvall print-all-exitcodes", Some(Hydra), Idle(0)),
    ("print-rank-map", Some(Intel), Idle(0)),
    ("rmk", Some(Hydra), Idle(1)),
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

/// What one of Open MPI's parameters means, where it is its launcher's and not its library's.
pub fn of_parameter(name: &str) -> Option<Meaning> {
    Some(match name {
        "plm_rsh_agent" | "plm_ssh_agent" | "orte_rsh_agent" => Agent,
        "plm_rsh_args" | "plm_ssh_args" => AgentArguments,
        "mca_base_env_list" => ExportList,
        "orte_default_hostfile" | "prte_default_hostfile" => Hostfile,
        "rmaps_base_mapping_policy" | "rmaps_default_mapping_policy" => MapBy,
        "hwloc_base_binding_policy" | "hwloc_default_binding_policy" => BindTo,
        "rmaps_base_ranking_policy" | "rmaps_default_ranking_policy" => RankBy,
        _ => return None,
    })
}

/// The flags by their launchers, for `--help`.
pub fn listing() -> String {
    const IN_A_LINE: usize = 4;
    let groups = [
        (None, "Of all"),
        (Some(OpenMpi), "Open MPI's"),
        (Some(Hydra), "Hydra's"),
        (Some(Intel), "Intel MPI's"),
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
