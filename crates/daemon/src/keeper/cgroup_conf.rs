//! Reads from this node's `cgroup.conf` whom Slurm signals.

use std::path::PathBuf;

/// Whether Slurm signals every process in the job's control group, which no rank can leave.
pub(super) fn signals_every_process() -> bool {
    // Slurm names its configuration to each task, where that has come from the controller too.
    let read = || {
        std::env::var_os("SLURM_JOB_ID")?;
        std::fs::read(PathBuf::from(std::env::var_os("SLURM_CONF")?).with_file_name("cgroup.conf")).ok()
    };
    read().is_some_and(|text| signals_children(&String::from_utf8_lossy(&text)))
}

fn signals_children(conf: &str) -> bool {
    let conf = conf.to_ascii_lowercase().replace(['=', '"'], " ");
    let words = conf.lines().flat_map(|line| line.split('#').take(1)).flat_map(str::split_whitespace);
    let settings = words.clone().zip(words.skip(1)).filter(|&(key, _)| key == "signalchildrenprocesses");
    matches!(settings.last(), Some((_, "yes" | "true" | "up" | "1")))
}

#[cfg(test)]
mod tests {
    use super::signals_children;

    #[test]
    fn the_setting_is_read_as_slurm_reads_it() {
        assert!(signals_children("ConstrainCores=yes\nSignalChildrenProcesses=yes # all\n"));
        assert!(signals_children("ConstrainCores=no signalchildrenprocesses = \"True\""));
        assert!(!signals_children("#SignalChildrenProcesses=yes\nConstrainCores=yes\n"));
        assert!(!signals_children("SignalChildrenProcesses=yes\nSignalChildrenProcesses=no\n"));
    }
}
