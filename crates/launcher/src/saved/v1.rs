//! The launcher's record in format 1, and its migration. Never change these types. A field that is added to
//! one of the [`parts`] which they share needs `#[serde(default)]`.

use std::ffi::OsString;
use std::time::Duration;

use bytes::Bytes;
use plan::{HostId, HostTable, Placement, RankSet};
use proto::Stream;
use serde::{Deserialize, Serialize};

use super::{Marks, parts};
use crate::stdin;

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    plan: Plan,
    exited: RankSet,
    input: stdin::Mark,
    output: Vec<(Stream, Bytes)>,
    age: Duration,
}

#[derive(Serialize, Deserialize)]
struct Plan {
    spec: Spec,
    presentation: Presentation,
    survival: Survival,
}

#[derive(Serialize, Deserialize)]
struct Spec {
    id: String,
    name: String,
    placement: Placement,
    machines: HostTable,
    is_restored: bool,
    is_savable: bool,
    #[serde(default)]
    saves_itself: bool,
    #[serde(default)]
    lives: u32,
    restarts: u32,
    starter: Starter,
    is_in_slurm: bool,
    elastic: Option<parts::Elastic>,
    home: Option<HostId>,
    aliases: Vec<HostId>,
    head: String,
    programs: Vec<parts::Program>,
    environment: Vec<(OsString, OsString)>,
    umask: u32,
    terminals: [Option<(u16, u16)>; 2],
    build: Option<Build>,
    settings: parts::Settings,
}

#[derive(PartialEq, Serialize, Deserialize)]
enum Starter {
    Ssh,
    Slurm,
    Join,
}

#[derive(Serialize, Deserialize)]
struct Build {
    id: String,
    path: OsString,
}

#[derive(Serialize, Deserialize)]
struct Presentation {
    label: Option<String>,
    logs: Option<parts::Logs>,
    output: Option<OsString>,
    timeout: Option<Duration>,
    grace: Duration,
}

#[derive(Serialize, Deserialize)]
struct Survival {
    directory: Option<OsString>,
    resume: bool,
    #[serde(default)]
    patience: Option<Duration>,
    every: Option<Duration>,
    signal: Option<i32>,
    margin: Option<Duration>,
    keep: usize,
    compress: bool,
    max_restarts: u32,
    spares: Vec<parts::Host>,
}

impl From<Record> for super::Record {
    fn from(
        Record { plan: Plan { spec, presentation, survival }, exited, input, output, age }: Record,
    ) -> Self {
        let Spec { id, name, placement, programs, environment, umask, terminals, elastic, .. } = spec;
        let Presentation { label, logs, output: files, timeout, grace } = presentation;
        let Survival {
            directory,
            resume,
            patience,
            every,
            signal,
            margin,
            keep,
            compress,
            max_restarts,
            spares,
        } = survival;
        let mode = Some(if spec.saves_itself { parts::Mode::App } else { parts::Mode::Image });
        let local_hosts = spec.home.map_or(0, |_| spec.aliases.len() as u32 + 1);
        Self {
            was_local: spec.starter != Starter::Join && local_hosts == placement.hosts().len(),
            job: parts::Job {
                is_script: false,
                id,
                name,
                placement,
                programs,
                environment,
                umask,
                terminals,
                elastic,
                mode,
            },
            machines: spec.machines,
            generation: spec.lives,
            settings: spec.settings,
            limits: parts::Limits { timeout, grace, hang_timeout: None },
            policy: parts::Policy {
                directory,
                resume,
                timeout: patience,
                every: every.map(parts::Period::Fixed),
                signal,
                margin,
                keep,
                compress,
                max_restarts,
                spares,
                no_rollback: Vec::new(),
            },
            presentation: parts::Presentation {
                label,
                logs,
                output: files,
                file_names: None,
                timestamp: None,
            },
            scripts: Vec::new(),
            exited,
            age,
            cost: None,
            marks: Marks { input, unwritten: output, streams: None },
        }
    }
}
