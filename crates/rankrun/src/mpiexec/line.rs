//! Reads an `mpiexec` command line into what it asks for, whichever launcher it was written for.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::path::PathBuf;

use plan::{BindTo, MapBy};
use proto::{Error, Variables};

use super::Dialect;
use super::flags::{self, Meaning};
use crate::{grammar, launch, values};

/// One program, with the flags that stand before it.
#[derive(Debug, Default)]
pub struct App {
    pub ranks: Option<u32>,
    pub hosts: Vec<String>,
    pub variables: Variables,
    pub directory: Option<PathBuf>,
    pub path: Option<OsString>,
    /// Never empty.
    pub words: Vec<OsString>,
}

/// What a count of ranks is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Per {
    Host,
    Socket,
    Numa,
    Core,
}

#[derive(Debug, Default)]
pub struct Line {
    pub apps: Vec<App>,
    /// That of the first flag that only one launcher has.
    pub dialect: Option<Dialect>,
    pub hosts: Vec<String>,
    pub hostfile: Option<PathBuf>,
    pub density: Option<(u32, Per)>,
    pub map_by: Option<MapBy>,
    /// What the mapping binds to, unless the line says.
    pub implied_binding: Option<BindTo>,
    pub bind_to: Option<BindTo>,
    pub cpus_per_rank: Option<u32>,
    pub rank_by: Option<String>,
    pub forbids_oversubscription: bool,
    /// Whether a host has a slot for each hardware thread, where it would have one for each core.
    pub counts_threads: bool,
    pub variables: Variables,
    pub directory: Option<PathBuf>,
    pub label: Option<String>,
    /// The remote shell, and what to add to it.
    agent: Option<String>,
    agent_arguments: Option<String>,
    /// Options of `rankrun run`.
    pub native: Vec<OsString>,
    pub wants_help: bool,
    pub wants_version: bool,
}

struct Parser {
    words: VecDeque<OsString>,
    line: Line,
    app: App,
    has_read_file: bool,
}

impl Line {
    pub fn parse(words: Vec<OsString>) -> Result<Self, Error> {
        let mut parser = Parser {
            words: from_environment().into_iter().chain(words).collect(),
            line: Self::default(),
            app: App::default(),
            has_read_file: false,
        };
        let mut expects_program = true;
        while let Some(word) = parser.words.pop_front() {
            let text = word.to_string_lossy().into_owned();
            match text.strip_prefix("--").or(text.strip_prefix('-')).filter(|_| text != "-") {
                Some("") => {}
                Some(flag) => parser.flag(&text, flag)?,
                None if text == ":" => return Err(Error::usage("a `:` must stand between two programs")),
                None => {
                    let length =
                        parser.words.iter().position(|word| word == ":").unwrap_or(parser.words.len());
                    parser.app.words = [word].into_iter().chain(parser.words.drain(..length)).collect();
                    parser.line.apps.push(std::mem::take(&mut parser.app));
                    expects_program = parser.words.pop_front().is_some();
                }
            }
        }
        if expects_program && !parser.line.wants_help && !parser.line.wants_version {
            return Err(Error::usage("no program is named").help("mpiexec -n 4 ./solver"));
        }
        let mut line = parser.line;
        if (line.agent.is_some() || line.agent_arguments.is_some())
            && !line.native.iter().any(|word| word == "--ssh")
        {
            let (agent, arguments) = (line.agent.as_deref(), line.agent_arguments.as_deref());
            line.native
                .push(format!("--ssh={} {}", agent.unwrap_or("ssh"), arguments.unwrap_or_default()).into());
        }
        Ok(line)
    }
}

/// The flags that the launchers' variables stand for. Those on the line come later, and win.
fn from_environment() -> Vec<OsString> {
    let parameters = std::env::vars_os().filter_map(|(name, value)| {
        let name = name
            .to_str()
            .and_then(|name| name.strip_prefix("OMPI_MCA_").or(name.strip_prefix("PRTE_MCA_")))?;
        flags::of_parameter(name).map(|_| vec!["-mca".into(), name.into(), value])
    });
    let variables = [
        ("HYDRA_HOST_FILE", "-f"),
        ("I_MPI_HYDRA_HOST_FILE", "-machine"),
        ("I_MPI_PERHOST", "-perhost"),
        ("HYDRA_LAUNCHER_EXEC", "-launcher-exec"),
        ("HYDRA_IFACE", "-iface"),
        ("MPIEXEC_TIMEOUT", "-timeout"),
        ("I_MPI_JOB_TIMEOUT", "-timeout"),
    ];
    let is_set =
        |value: &OsString| !["", "0", "-1", "all", "allcores"].iter().any(|default| value == default);
    let flags = variables
        .into_iter()
        .filter_map(|(name, flag)| Some(vec![flag.into(), std::env::var_os(name).filter(is_set)?]));
    parameters.chain(flags).flatten().collect()
}

impl Parser {
    fn flag(&mut self, spelt: &str, flag: &str) -> Result<(), Error> {
        let (name, attached) = flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
        attached.into_iter().for_each(|value| self.words.push_front(value.into()));
        let Some((dialect, meaning)) = flags::find(name) else {
            let takes_value = grammar::run_option(name).ok_or_else(|| unsupported(spelt))?;
            self.line.native.push(format!("--{name}").into());
            let value = takes_value.then(|| self.value(spelt)).transpose()?;
            self.line.native.extend(value);
            return Ok(());
        };
        self.line.dialect = self.line.dialect.or(dialect);
        self.apply(spelt, meaning)
    }

    fn value(&mut self, flag: &str) -> Result<OsString, Error> {
        self.words.pop_front().ok_or_else(|| Error::usage(format!("{flag} needs a value")))
    }

    fn text(&mut self, flag: &str) -> Result<String, Error> {
        Ok(self.value(flag)?.to_string_lossy().into_owned())
    }

    fn count(&mut self, flag: &str) -> Result<u32, Error> {
        count(flag, &self.text(flag)?)
    }

    fn apply(&mut self, flag: &str, meaning: Meaning) -> Result<(), Error> {
        match meaning {
            Meaning::Ranks => self.app.ranks = Some(self.count(flag)?),
            Meaning::Host => self.text(flag).map(|hosts| self.app.hosts.push(hosts))?,
            Meaning::Hosts => self.text(flag).map(|hosts| self.line.hosts.push(hosts))?,
            Meaning::Hostfile => self.line.hostfile = Some(self.value(flag)?.into()),
            Meaning::PerHost => self.line.density = Some((self.count(flag)?, Per::Host)),
            Meaning::PerSocket => self.line.density = Some((self.count(flag)?, Per::Socket)),
            Meaning::MapBy => self.text(flag).and_then(|policy| self.line.map(flag, &policy))?,
            Meaning::BindTo => self.text(flag).and_then(|policy| self.line.bind(flag, &policy))?,
            Meaning::RankBy => self.line.rank_by = Some(self.text(flag)?.to_lowercase()),
            Meaning::CpusPerRank => self.line.cpus_per_rank = Some(self.count(flag)?),
            Meaning::ThreadsAsSlots => self.line.counts_threads = true,
            Meaning::NoOversubscription => self.line.forbids_oversubscription = true,
            Meaning::Mca => {
                let name = self.text(flag)?;
                let prefix = if flag.ends_with("pmixmca") { "PMIX" } else { "OMPI" };
                match flags::of_parameter(&name) {
                    Some(meaning) => self.apply(&format!("{flag} {name}"), meaning)?,
                    None => self.value(flag).map(|value| {
                        self.line.variables.push((format!("{prefix}_MCA_{name}").into(), value))
                    })?,
                }
            }
            Meaning::Export => self.value(flag).map(|setting| self.export(setting))?,
            Meaning::ExportList => self
                .text(flag)?
                .split(';')
                .filter(|it| !it.is_empty())
                .for_each(|setting| self.export(setting.into())),
            Meaning::Timeout => match self.value(flag)? {
                none if none == "0" => {}
                limit => self.line.native.extend(["--timeout".into(), limit]),
            },
            // Open MPI takes a list of alternatives.
            Meaning::Agent => self.line.agent = self.text(flag)?.split(" : ").next().map(Into::into),
            Meaning::AgentArguments => self.line.agent_arguments = Some(self.text(flag)?),
            Meaning::Env | Meaning::GlobalEnv => {
                let name = self.value(flag)?;
                let variable = if name.as_encoded_bytes().contains(&b'=') {
                    launch::variables(&[name])?
                } else {
                    vec![(name, self.value(flag)?)]
                };
                if meaning == Meaning::Env { &mut self.app.variables } else { &mut self.line.variables }
                    .extend(variable);
            }
            Meaning::Directory => self.app.directory = Some(self.value(flag)?.into()),
            Meaning::GlobalDirectory => self.line.directory = Some(self.value(flag)?.into()),
            Meaning::Path => self.app.path = Some(self.value(flag)?),
            Meaning::AppFile => self.value(flag).and_then(|path| self.read_file(flag, path.into()))?,
            Meaning::Label => self.line.label = Some(self.text(flag)?),
            Meaning::Output => match self.text(flag)?.to_lowercase().as_str() {
                "tag" => self.line.label = Some("[1,%r]<%s>: ".into()),
                other => return Err(unsupported(&format!("{flag} {other}"))),
            },
            Meaning::Launcher => match self.text(flag)?.as_str() {
                shell @ ("ssh" | "rsh") => _ = self.line.agent.get_or_insert(shell.into()),
                "slurm" => {}
                other => return Err(unsupported(&format!("{flag} {other}"))),
            },
            Meaning::FaultTolerance => match self.text(flag)?.as_str() {
                "ulfm" | "mpi" => self.line.native.push("--keep-going".into()),
                "no" => {}
                other => return Err(unsupported(&format!("{flag} {other}"))),
            },
            Meaning::Universe => self.count(flag).map(|size| {
                self.line.variables.push(("MPIEXEC_UNIVERSE_SIZE".into(), size.to_string().into()))
            })?,
            Meaning::Help => self.line.wants_help = true,
            Meaning::Version => self.line.wants_version = true,
            Meaning::Native(option) => {
                self.value(flag).map(|value| self.line.native.extend([option.into(), value]))?
            }
            Meaning::Switch(option) => self.line.native.push(option.into()),
            Meaning::Short(meaning, value) => {
                self.words.push_front(value.into());
                self.apply(flag, *meaning)?;
            }
            Meaning::Idle(values) => (0..values).try_for_each(|_| self.value(flag).map(drop))?,
        }
        Ok(())
    }

    /// Like Open MPI, this only warns of a variable that is not set.
    fn export(&mut self, setting: OsString) {
        match launch::variables(&[setting]) {
            Ok(variable) if self.line.apps.is_empty() => self.line.variables.extend(variable),
            Ok(variable) => self.app.variables.extend(variable),
            Err(failure) => launcher::warn(failure.headline()),
        }
    }

    /// Each line of such a file is a program with its flags, or flags for all that follow.
    fn read_file(&mut self, flag: &str, path: PathBuf) -> Result<(), Error> {
        if std::mem::replace(&mut self.has_read_file, true) {
            return Err(Error::usage(format!("{flag} may be given only once")));
        }
        let contents = launcher::read_input(&path, "file of programs")?;
        let text = plan::normalize_text(&contents).replace("\\\n", " ");
        let mut words = Vec::new();
        for (number, line) in (1..).zip(text.lines()) {
            let unclosed = || Error::usage(format!("{}:{number}: a quote is not closed", path.display()));
            let own = shlex::split(line).ok_or_else(unclosed)?;
            own.iter()
                .try_for_each(|word| plan::require_decoded(word, &path.display().to_string(), number))?;
            let mut own = Vec::from_iter(own.into_iter().map(OsString::from));
            own.pop_if(|last| last == ":");
            let probe = Parser {
                words: own.clone().into(),
                line: Line::default(),
                app: App::default(),
                has_read_file: true,
            };
            let names_program = probe
                .reaches_program()
                .map_err(|failure| failure.during(format!("{}:{number}", path.display())))?;
            words.extend(own.into_iter().chain(names_program.then(|| ":".into())));
        }
        words.pop_if(|last| last == ":");
        self.words.extend(words);
        Ok(())
    }

    fn reaches_program(mut self) -> Result<bool, Error> {
        while let Some(word) = self.words.pop_front().map(|word| word.to_string_lossy().into_owned()) {
            match word.strip_prefix('-') {
                Some(flag) => self.flag(&word, flag.trim_start_matches('-'))?,
                None => return Ok(true),
            }
        }
        Ok(false)
    }
}

impl Line {
    /// `node`, `socket:PE=4`, `ppr:2:socket:pe=2` and the like.
    fn map(&mut self, flag: &str, policy: &str) -> Result<(), Error> {
        let (lower, refusal) = (policy.to_lowercase(), || unsupported(&format!("{flag} {policy}")));
        let mut parts = lower.split([':', ',']);
        match parts.next().unwrap_or_default() {
            "" => {}
            "ppr" => {
                let ranks = count(flag, parts.next().unwrap_or_default())?;
                let per = match parts.next().unwrap_or_default() {
                    "node" => Per::Host,
                    "socket" | "package" => Per::Socket,
                    "numa" => Per::Numa,
                    "core" => Per::Core,
                    _ => return Err(refusal()),
                };
                self.density = Some((ranks, per));
            }
            object => {
                self.map_by = Some(object.parse().map_err(|_| refusal())?);
                self.implied_binding = (object == "core").then_some(BindTo::Core);
            }
        }
        for modifier in parts {
            match (modifier, modifier.strip_prefix("pe=")) {
                (_, Some(cores)) => self.cpus_per_rank = Some(count(flag, cores)?),
                ("oversubscribe" | "corecpus", _) => {}
                ("hwtcpus", _) => self.counts_threads = true,
                ("nooversubscribe", _) => self.forbids_oversubscription = true,
                _ => return Err(refusal()),
            }
        }
        Ok(())
    }

    /// `core`, `none`, or Hydra's `core:4`.
    fn bind(&mut self, flag: &str, policy: &str) -> Result<(), Error> {
        let (lower, refusal) = (policy.to_lowercase(), || unsupported(&format!("{flag} {policy}")));
        let (object, modifier) = lower.split_once(':').unwrap_or((&lower, ""));
        self.bind_to = Some(object.parse().map_err(|_| refusal())?);
        if !matches!(modifier, "" | "if-supported" | "overload-allowed") {
            self.cpus_per_rank =
                Some(values::count(modifier).ok().filter(|_| object == "core").ok_or_else(refusal)?);
        }
        Ok(())
    }
}

fn count(flag: &str, text: &str) -> Result<u32, Error> {
    values::count(text).map_err(|help| Error::usage(format!("{flag} cannot be {text:.40}")).help(help))
}

pub fn unsupported(what: &str) -> Error {
    Error::usage(format!("mpiexec's {what:.80} is not supported, and ignoring it could change the result"))
        .help("`rankrun mpiexec --help` lists the flags that are")
}
