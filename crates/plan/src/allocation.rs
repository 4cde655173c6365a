//! The hosts and slots that a batch system has given a job.

use crate::error::{Error, quoted};
use crate::host::{Host, HostList};

/// Where a batch system says what it has allocated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Allocation {
    /// In variables, which have been read.
    Hosts(HostList),
    /// In this hostfile.
    File(String),
}

impl Allocation {
    /// That of Slurm, PBS, LSF or Grid Engine, whichever `variable` shows.
    pub fn find(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, Error> {
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        if let Some(nodes) = variable("SLURM_JOB_NODELIST") {
            let counts = variable("SLURM_TASKS_PER_NODE").or_else(|| variable("SLURM_JOB_CPUS_PER_NODE"));
            return slurm(&nodes, counts.as_deref())
                .map(|hosts| Some(Self::Hosts(hosts)))
                .map_err(|error| error.at("Slurm's allocation"));
        }
        if let Some(pairs) = variable("LSB_MCPU_HOSTS") {
            return HostList::from_hostfile("$LSB_MCPU_HOSTS", pairs.as_bytes())
                .map(|hosts| Some(Self::Hosts(hosts)));
        }
        Ok(["PBS_NODEFILE", "LSB_DJOB_HOSTFILE", "PE_HOSTFILE"]
            .into_iter()
            .find_map(variable)
            .map(Self::File))
    }
}

/// `counts` has one for each node, with repeats folded: `4(x2),1`.
fn slurm(nodes: &str, counts: Option<&str>) -> Result<HostList, Error> {
    let nodes = HostList::parse(nodes)?;
    let Some(counts) = counts else { return Ok(nodes) };
    let run = |run: &str| {
        let (slots, repeats) =
            run.strip_suffix(')').and_then(|run| run.split_once("(x")).unwrap_or((run, "1"));
        Some(std::iter::repeat_n(slots.parse::<u32>().ok()?, repeats.parse().ok()?))
    };
    let runs: Option<Vec<_>> = counts.split(',').map(run).collect();
    let slots: Vec<_> = runs.into_iter().flatten().flatten().take(nodes.hosts().len() + 1).collect();
    if slots.len() != nodes.hosts().len() {
        let problem =
            format!("{} is not a count for each of its {} nodes", quoted(counts), nodes.hosts().len());
        return Err(Error::new(problem, "name the hosts with -H"));
    }
    HostList::of(
        nodes
            .hosts()
            .iter()
            .zip(slots)
            .filter(|(_, slots)| *slots > 0)
            .map(|(node, slots)| Host { slots, ..node.clone() }),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(variables: &[(&str, &str)]) -> Result<Option<Allocation>, Error> {
        Allocation::find(|name| {
            variables.iter().find(|(set, _)| *set == name).map(|(_, value)| value.to_string())
        })
    }

    fn hosts(list: &str) -> Result<Option<Allocation>, Error> {
        HostList::parse(list).map(|hosts| Some(Allocation::Hosts(hosts)))
    }

    #[test]
    fn each_batch_systems_allocation_is_found() {
        let slurm = [("SLURM_JOB_NODELIST", "n[08-09,11],gpu1"), ("SLURM_TASKS_PER_NODE", "4(x2),1,2")];
        assert_eq!(find(&slurm), hosts("n08:4,n09:4,n11,gpu1:2"));
        assert_eq!(find(&[("LSB_MCPU_HOSTS", "a 4 b 2 ")]), hosts("a:4,b:2"));
        assert_eq!(find(&[("PBS_NODEFILE", "/f")]), Ok(Some(Allocation::File("/f".into()))));
        assert_eq!(find(&[("PE_HOSTFILE", "")]), Ok(None));
    }

    #[test]
    fn counts_that_do_not_match_slurms_nodes_are_refused_at_once() {
        for counts in ["1", "1(x3)", "1(x99999999999)", "a,b", "1(x2"] {
            assert!(
                find(&[("SLURM_JOB_NODELIST", "a,b"), ("SLURM_TASKS_PER_NODE", counts)]).is_err(),
                "{counts}"
            );
        }
    }
}
