//! What has to be the same for a job to be resumed, rather than be another job.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::spec::{JobSpec, is_credential};
use crate::text::typed;

/// The most programs, and variables, that a message names.
const MAX_SHOWN: usize = 8;

/// A job's programs, with their arguments, ranks and variables. Part of the snapshot format.
#[derive(Debug, Serialize, Deserialize)]
pub struct CommandLine(Vec<Program>);

#[derive(Debug, Serialize, Deserialize)]
struct Program {
    words: Vec<OsString>,
    directory: OsString,
    ranks: usize,
    variables: BTreeMap<OsString, OsString>,
}

impl CommandLine {
    /// The command line of `job`.
    pub fn of(job: &JobSpec) -> Self {
        let program = |(index, program): (usize, &crate::spec::Program)| Program {
            words: [&program.path].into_iter().chain(&program.arguments).cloned().collect(),
            directory: program.directory.clone().into(),
            ranks: job.placement.program_ranks(index).len(),
            variables: program.environment.iter().filter(|(name, _)| lasts(name)).cloned().collect(),
        };
        // A script's agents are as many as the hosts that it began on.
        let count = if job.is_script { 1 } else { job.programs.len() };
        Self(job.programs.iter().enumerate().take(count).map(program).collect())
    }

    /// The same, with as many ranks for each program as `other` has.
    pub fn sized_as(mut self, other: &Self) -> Self {
        self.0.iter_mut().zip(&other.0).for_each(|(program, other)| program.ranks = other.ranks);
        self
    }

    /// How `given` differs from this saved one, if it does. Variables may hold secrets, so they are only named.
    pub fn contrast(&self, given: &Self) -> Option<String> {
        let changed = self.0.iter().zip(&given.0).flat_map(|(saved, given)| {
            let added = given.variables.keys().filter(|name| !saved.variables.contains_key(*name));
            saved
                .variables
                .keys()
                .filter(|name| saved.variables.get(*name) != given.variables.get(*name))
                .chain(added)
        });
        let changed: Vec<_> = changed.take(MAX_SHOWN).map(|name| name.to_string_lossy()).collect();
        let variables =
            if changed.is_empty() { String::new() } else { format!("\nchanged: {}", changed.join(", ")) };
        let is_same = self.0.len() == given.0.len()
            && self.0.iter().zip(&given.0).all(|(saved, given)| saved.is(given));
        (!is_same).then(|| format!("saved: {self}\ngiven: {given}{variables}"))
    }
}

/// `rankrun torchrun` makes some variables up anew for each run, and credentials are renewed.
fn lasts(name: &OsString) -> bool {
    let is_ours = |prefix: &&str| name.as_encoded_bytes().starts_with(prefix.as_bytes());
    !["TORCHELASTIC_", "MASTER_"].iter().any(is_ours) && !is_credential(name)
}

impl Program {
    /// Format 1 has credentials too.
    fn lasting(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.variables.iter().filter(|(name, _)| lasts(name))
    }

    fn is(&self, other: &Self) -> bool {
        // A login shell knows a directory by its links, and a batch job by its real name.
        let real = |program: &Self| {
            std::fs::canonicalize(&program.directory).unwrap_or(program.directory.clone().into())
        };
        (&self.words, self.ranks) == (&other.words, other.ranks)
            && self.lasting().eq(other.lasting())
            && real(self) == real(other)
    }
}

impl fmt::Display for CommandLine {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let program = |Program { words, directory, ranks, .. }: &Program| {
            format!(
                "-n {ranks} --wdir {} {:.400}",
                typed(directory),
                Vec::from_iter(words.iter().map(typed)).join(" ")
            )
        };
        out.write_str(&self.0.iter().take(MAX_SHOWN).map(program).collect::<Vec<_>>().join(" : "))
    }
}
