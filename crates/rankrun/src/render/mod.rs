//! Results as text for people, or as JSON.

pub mod ranks;
pub mod restart;
mod stacks;

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use indicatif::HumanBytes;
use launcher::control::RunningJob;
use launcher::{Examination, Inspection};
use plan::{CpuSet, HostId, Level, Rank, Topology};
use proto::control::{Saved, StepStatus};
use proto::text::{period, printable};
use proto::{Error, Plan};
use serde::{Serialize, Serializer};

pub use stacks::stacks;

pub fn print(text: String) -> Result<(), Error> {
    write(|out| out.write_all(printable(&text).as_bytes()))
}

pub fn print_json(value: &impl Serialize) -> Result<(), Error> {
    write(|out| serde_json::to_writer(&mut *out, value).map_err(io::Error::from).and_then(|()| writeln!(out)))
}

fn write(fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Error> {
    let mut out = BufWriter::new(io::stdout().lock());
    match fill(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.map_err(Error::cannot("write to stdout")),
    }
}

pub fn table<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [heading.map(String::from)].into_iter().chain(rows).collect();
    let widths: [_; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width + 2 - cell.chars().count()));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// A state, by the word that JSON has for it.
fn word(state: impl Serialize) -> String {
    serde_json::to_value(state).ok().and_then(|value| Some(value.as_str()?.to_owned())).unwrap_or_default()
}

pub fn steps(steps: &[StepStatus], json: bool) -> Result<(), Error> {
    let row = |it: &StepStatus| {
        let hosts = it.hosts.clone().unwrap_or("-".into());
        [it.id.clone(), it.name.clone(), word(it.state), it.ranks.to_string(), hosts]
    };
    if json {
        print_json(&steps)
    } else {
        print(table(["STEP", "NAME", "STATE", "RANKS", "HOSTS"], steps.iter().map(row)))
    }
}

pub fn jobs(jobs: &[RunningJob], json: bool) -> Result<(), Error> {
    let row = |job: &RunningJob| {
        [job.id.clone(), job.name.clone(), word(job.state), job.ranks.to_string(), job.hosts.to_string()]
    };
    if json {
        print_json(&jobs)
    } else {
        print(table(["ID", "NAME", "STATE", "RANKS", "HOSTS"], jobs.iter().map(row)))
    }
}

pub fn saved(saved: &Saved) -> String {
    format!("snapshot {} is durable: {} in {}\n", saved.seq, HumanBytes(saved.bytes), saved.path.display())
}

pub fn snapshots(inspection: &Inspection, json: bool) -> Result<(), Error> {
    if json {
        return print_json(&inspection.snapshots);
    }
    let row = |it: &launcher::Inspected| {
        let state = match &it.damage {
            Some(_) => "damaged",
            None if it.complete && !it.exact => "inexact",
            None if it.complete => "complete",
            None => "incomplete",
        };
        [
            it.seq.to_string(),
            it.created.clone(),
            it.ranks.to_string(),
            HumanBytes(it.bytes).to_string(),
            HumanBytes(it.new_bytes).to_string(),
            HumanBytes(it.journal_bytes).to_string(),
            it.pause_seconds.map_or("-".into(), |seconds| period(Duration::from_secs_f64(seconds))),
            state.into(),
        ]
    };
    let mut text = table(
        ["SEQ", "CREATED", "RANKS", "SIZE", "NEW", "JOURNAL", "PAUSE", "STATE"],
        inspection.snapshots.iter().map(row),
    );
    if inspection.snapshots.is_empty() {
        text = "The directory has no snapshots.\n".into();
    }
    if inspection.journal_bytes > 0 {
        text += &format!("The journal of the job's files takes {}.\n", HumanBytes(inspection.journal_bytes));
    }
    text.extend(inspection.job.iter().map(|job| format!("\n{job}\n")));
    text.extend(inspection.is_finished.then_some("It has run to its end.\n"));
    print(text)
}

/// What `--dry-run` shows.
pub fn placement(plan: &Plan, topology: &Topology, json: bool) -> Result<(), Error> {
    let (placement, tuning) = (&plan.spec.job.placement, launcher::tuning(&plan.spec));
    let (mut cpus, mut problem) = (Vec::new(), None);
    for host in (0..placement.hosts().len()).map(HostId) {
        cpus.push(
            plan.spec
                .cpus_on(host, topology)
                .map_err(|error| problem.get_or_insert(error))
                .unwrap_or_default(),
        );
    }
    if let Some(problem) = problem {
        launcher::warn(Error::from(problem).during("a host like this one could not bind its ranks"));
    }
    if json {
        return print_json(&DryRun { ranks: (placement, &cpus), tuning: tuning.into_iter().collect() });
    }
    let row = |(host, id): (plan::Host, u32)| {
        let ranks = placement.ranks_on(HostId(id));
        let programs: std::collections::BTreeSet<_> =
            ranks.iter().map(|rank| placement.program_of(rank)).collect();
        let programs: Vec<_> =
            programs.into_iter().map(|index| plan.spec.job.programs[index].path.to_string_lossy()).collect();
        [host.name, ranks.to_string(), programs.join(", ")]
    };
    let mut text = table(["HOST", "RANKS", "PROGRAM"], placement.hosts().iter().zip(0..).map(row));
    if cpus.iter().any(|cpus| !cpus.is_empty()) {
        let row = |(host, cpus): (plan::Host, &Vec<CpuSet>)| {
            [host.name, Vec::from_iter(cpus.iter().map(CpuSet::to_string)).join(" ")]
        };
        text += "\nOn hosts like this one, the ranks are bound:\n";
        text += &table(["HOST", "CPUS OF EACH RANK"], placement.hosts().iter().zip(&cpus).map(row));
    }
    if !tuning.is_empty() {
        text += "\nOn a host like this one, these are set to speed up MPI_Init, unless --no-tune is given:\n";
        text.extend(tuning.iter().map(|(name, value)| format!("  {name}={value}\n")));
    }
    print(text)
}

#[derive(Serialize)]
struct DryRun<'a> {
    #[serde(serialize_with = "each_rank")]
    ranks: Ranks<'a>,
    tuning: std::collections::BTreeMap<String, String>,
}

/// With the CPUs of each host's ranks, where they are bound.
type Ranks<'a> = (&'a plan::Placement, &'a [Vec<CpuSet>]);

/// One at a time, since there may be millions.
fn each_rank<S: Serializer>(&(placement, cpus): &Ranks, serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Placed {
        rank: u32,
        host: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        cpus: Option<String>,
    }
    serializer.collect_seq((0..placement.size()).map(Rank).map(|rank| {
        let host = placement.host_of(rank);
        let cpus = cpus[host.0 as usize].get(placement.local_rank(rank) as usize);
        Placed { rank: rank.0, host: placement.host(host).name, cpus: cpus.map(CpuSet::to_string) }
    }))
}

pub fn examination(examination: &Examination) -> String {
    let row = |(host, finding): &(String, Option<launcher::Finding>)| {
        let Some(launcher::Finding { address, round_trip, facts }) = finding else {
            return [host, "not up", "", "", "", "", ""].map(String::from);
        };
        [
            host.clone(),
            if facts.problems.is_empty() { "ok" } else { "see below" }.into(),
            format!("{address} ({})", facts.interface),
            round_trip.map_or("-".into(), |time| format!("{:.2}ms", time.as_secs_f64() * 1e3)),
            facts.shape.count(Level::Core).to_string(),
            facts.file_limit.map_or("unlimited".into(), |limit| limit.to_string()),
            facts.kernel.clone(),
        ]
    };
    let mut text = table(
        ["HOST", "STATE", "ADDRESS", "PING", "CORES", "FILES", "KERNEL"],
        examination.hosts.iter().map(row),
    );
    text += &format!("\nEvery host that is up runs this build of rankrun {}.\n", env!("CARGO_PKG_VERSION"));
    text.extend(examination.warnings.iter().map(|warning| format!("\n{warning}\n")));
    text
}
