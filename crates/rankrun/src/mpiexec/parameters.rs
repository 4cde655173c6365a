//! Open MPI's MCA parameters: which are its launcher's and not its library's, and what those mean.

use plan::open_mpi::Version;

use super::flags::Meaning::{self, *};

/// The starts of the names that decide where ranks run.
const OF_PLACEMENT: &str = "rmaps_ hwloc_base_ hwloc_default_";
/// The launcher's other frameworks.
const OF_LAUNCHER: &str =
    "orte prte ras plm odls iof oob rml routed grpcomm errmgr state rtc schizo filem regx";

const PARAMETERS: &[(&str, Meaning)] = &[
    ("plm_rsh_agent plm_ssh_agent orte_rsh_agent", Agent),
    ("plm_rsh_args plm_ssh_args", AgentArguments),
    ("mca_base_env_list", ExportList),
    ("orte_default_hostfile prte_default_hostfile", DefaultHostfile),
    ("orte_default_dash_host prte_default_dash_host", DefaultHosts),
    ("orte_set_default_slots prte_set_default_slots", DefaultSlots),
    ("rmaps", Mapper),
    ("rmaps_base_mapping_policy rmaps_base_schedule_policy rmaps_default_mapping_policy", MapBy),
    ("rmaps_base_ranking_policy rmaps_default_ranking_policy", RankBy),
    ("hwloc_base_binding_policy hwloc_default_binding_policy", BindTo),
    ("rmaps_rank_file_path orte_rankfile", Rankfile),
    ("rmaps_rank_file_physical", If(&PhysicalSlots)),
    ("rmaps_base_no_schedule_local", If(&NoLocal)),
    ("rmaps_base_no_oversubscribe", If(&Oversubscribe(false))),
    ("rmaps_base_oversubscribe", If(&Oversubscribe(true))),
    ("rmaps_base_pernode rmaps_ppr_pernode", If(&Short(&PerHost, "1"))),
    ("rmaps_base_n_pernode rmaps_ppr_n_pernode", PerHost),
    ("rmaps_base_n_persocket rmaps_ppr_n_persocket", PerSocket),
    ("rmaps_base_pattern rmaps_ppr_pattern", Pattern),
    ("rmaps_base_bynode", If(&Short(&MapBy, "node"))),
    ("rmaps_base_byslot", If(&Short(&MapBy, "slot"))),
    ("rmaps_base_bycore", If(&Short(&MapBy, "core"))),
    ("rmaps_base_cpus_per_proc rmaps_base_cpus_per_rank", CpusPerRank),
    ("rmaps_base_display_map rmaps_base_display_devel_map orte_display_alloc", If(&ShowPlacement)),
    ("hwloc_base_cpu_list hwloc_base_cpu_set hwloc_base_slot_list hwloc_default_cpu_list", CpuList),
    ("hwloc_base_bind_to_core", If(&Short(&BindTo, "core"))),
    ("hwloc_base_bind_to_socket", If(&Short(&BindTo, "socket"))),
    ("hwloc_base_use_hwthreads_as_cpus", If(&ThreadsAsSlots)),
    ("hwloc_base_report_bindings", If(&ShowBindings)),
    ("orte_fork_agent odls_base_exec_agent", Wrapper),
    ("orte_tag_output", If(&Short(&Output, "tag"))),
    ("orte_timestamp_output", If(&Short(&Output, "timestamp"))),
    ("iof_base_redirect_app_stderr_to_stdout", If(&Short(&Output, "merge"))),
    ("orte_output_filename", OutputFile),
    ("orte_do_not_launch", If(&Switch("--dry-run"))),
    ("orte_enable_recovery", If(&Switch("--keep-going"))),
    ("orte_abort_on_non_zero_status prte_abort_on_non_zero_status", Unless(&Switch("--keep-going"))),
];

/// What a parameter means, if it is obeyed here.
pub fn meaning(name: &str) -> Option<Meaning> {
    PARAMETERS.iter().find(|(names, _)| names.split(' ').any(|known| known == name)).map(|it| it.1)
}

/// Whether it can change a rank's host or CPUs.
pub fn is_of_placement(name: &str) -> bool {
    OF_PLACEMENT.split(' ').any(|start| name.starts_with(start))
}

/// Whether it is meant for `mpirun` or its daemons.
pub fn is_of_launcher(name: &str) -> bool {
    let framework = name.split('_').next();
    is_of_placement(name) || OF_LAUNCHER.split(' ').any(|known| Some(known) == framework)
}

/// The only version that has it by this name.
pub fn version(name: &str) -> Option<Version> {
    let starts = |starts: &str| starts.split(' ').any(|start| name.starts_with(start));
    let five = starts("prte_ plm_ssh_ rmaps_default_ hwloc_default_").then_some(Version::Five);
    five.or(starts("orte_ rmaps_base_ rmaps_ppr_ rmaps_rank_file_").then_some(Version::Four))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_parameter_is_documented() {
        let manual = include_str!("../../../../docs/mpiexec.md");
        for name in PARAMETERS.iter().flat_map(|(names, _)| names.split(' ')) {
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
    }
}
