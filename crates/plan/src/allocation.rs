//! The hosts and slots that a batch system has given a job.

use crate::error::{Error, quoted};
use crate::host::{Host, HostList};

/// Slurm numbers the steps that are not `srun`'s, such as an interactive shell, from here.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// Where a batch system says what it has allocated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Allocation {
    /// In variables, which have been read.
    Hosts(HostList),
    /// In this hostfile.
    File(String),
}

impl Allocation {
    /// That of Slurm, PBS, LSF or Grid Engine, whichever `variable` shows. One task of many in a Slurm step
    /// has none.
    pub fn find(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, Error> {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let is_step = is_slurm_step(variable);
        if is_step && variable("SLURM_STEP_NUM_TASKS").as_deref() != Some("1") {
            return Ok(None);
        }
        let of_job = |name| slurm_variable(name, variable);
        if let Some(nodes) = of_job("SLURM_JOB_NODELIST") {
            let cpus = of_job("SLURM_JOB_CPUS_PER_NODE");
            let tasks = of_job("SLURM_TASKS_PER_NODE").or(cpus.clone());
            // In a step, the tasks are those of the step, which has only one of the nodes.
            return slurm(&nodes, tasks.as_deref())
                .or_else(|error| if is_step { slurm(&nodes, cpus.as_deref()) } else { Err(error) })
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

/// Whether `variable` is that of a task that `srun` has started.
pub fn is_slurm_step(variable: impl Fn(&str) -> Option<String>) -> bool {
    variable("SLURM_STEP_ID").and_then(|id| id.parse::<u32>().ok()).is_some_and(|id| id < FIRST_SPECIAL_STEP)
}

/// What Slurm says of a job, or of the first component of a heterogeneous one, which `salloc` names no other way.
pub fn slurm_variable(name: &str, variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    variable(name).or_else(|| variable(&format!("{name}_HET_GROUP_0")))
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
        let component = [("SLURM_JOB_NODELIST_HET_GROUP_0", "a"), ("SLURM_TASKS_PER_NODE_HET_GROUP_0", "3")];
        assert_eq!(find(&component), hosts("a:3"));
        assert_eq!(find(&[("LSB_MCPU_HOSTS", "a 4 b 2 ")]), hosts("a:4,b:2"));
        assert_eq!(find(&[("PBS_NODEFILE", "/f")]), Ok(Some(Allocation::File("/f".into()))));
        assert_eq!(find(&[("PE_HOSTFILE", "")]), Ok(None));
    }

    #[test]
    fn a_steps_only_task_has_every_cpu_of_the_job_and_one_of_many_has_nothing() {
        let in_step_of = |tasks| {
            let job = [("SLURM_JOB_NODELIST", "a,b"), ("SLURM_JOB_CPUS_PER_NODE", "4,2")];
            let step =
                [("SLURM_STEP_ID", "0"), ("SLURM_STEP_NUM_TASKS", tasks), ("SLURM_TASKS_PER_NODE", tasks)];
            find(&[&job[..], &step].concat())
        };
        assert_eq!((in_step_of("1"), in_step_of("2")), (hosts("a:4,b:2"), Ok(None)));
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
