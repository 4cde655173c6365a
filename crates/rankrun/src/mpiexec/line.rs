//! Reads an `mpiexec` command line into what it asks for, whichever launcher it was written for.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::path::PathBuf;

use plan::open_mpi::Version;
use plan::{CpuSet, Level};
use proto::{Error, Variables};

use super::flags::{self, Meaning, count, unsupported};
use super::output::Output;
use super::policies::Policies;
use super::{Dialect, parameters, wrappers};
use crate::{grammar, launch};

/// One program, with the flags that stand before it.
#[derive(Debug, Default)]
pub struct App {
    pub ranks: Option<u32>,
    pub hosts: Vec<String>,
    pub hostfile: Option<PathBuf>,
    pub variables: Variables,
    pub directory: Option<PathBuf>,
    pub path: Option<OsString>,
    /// Never empty.
    pub words: Vec<OsString>,
}

/// The slots of a host that has no count.
#[derive(Clone, Copy, Debug)]
pub enum DefaultSlots {
    Fixed(u32),
    Objects(Level),
}

#[derive(Debug, Default)]
pub struct Line {
    pub apps: Vec<App>,
    /// That of the first flag that only one launcher has.
    pub dialect: Option<Dialect>,
    /// Likewise, of Open MPI.
    pub version: Option<Version>,
    pub hosts: Vec<String>,
    pub hostfile: Option<PathBuf>,
    pub default_hosts: Vec<String>,
    pub default_hostfile: Option<PathBuf>,
    pub default_slots: Option<DefaultSlots>,
    /// Whether every host stands for this one.
    pub forks: bool,
    pub policies: Policies,
    pub variables: Variables,
    /// The only variables to take from the caller, if not all.
    pub forwarded: Option<Vec<OsString>>,
    pub directory: Option<PathBuf>,
    /// What stands before each program.
    pub wrapper: Vec<OsString>,
    pub output: Output,
    pub shows_placement: bool,
    pub shows_bindings: bool,
    pub warnings: Vec<String>,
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
    /// `defaults` are flags that give way to the variables, as those do to `words`.
    pub fn parse(defaults: Vec<OsString>, words: &[OsString]) -> Result<Self, Error> {
        let mut parser = Parser {
            words: [defaults, from_environment(), words.to_vec()].concat().into(),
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
        parameters::meaning(name).map(|_| vec!["-mca".into(), name.into(), value])
    });
    let variables = [
        ("HYDRA_HOST_FILE", "-f"),
        ("I_MPI_HYDRA_HOST_FILE", "-machine"),
        ("I_MPI_PERHOST", "-perhost"),
        ("HYDRA_LAUNCHER_EXEC", "-launcher-exec"),
        ("HYDRA_IFACE", "-iface"),
        ("MPIEXEC_TIMEOUT", "-timeout"),
        ("I_MPI_JOB_TIMEOUT", "-timeout"),
        ("I_MPI_GTOOL", "-gtool"),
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
        self.note_version(
            ["prtemca", "display", "output", "output-directory"].contains(&name).then_some(Version::Five),
        );
        self.apply(spelt, meaning)
    }

    fn note_version(&mut self, version: Option<Version>) {
        self.line.version = self.line.version.or(version);
    }

    /// The value of a flag that all launchers have, whose form may tell whose it is.
    fn policy(&mut self, flag: &str) -> Result<(String, String), Error> {
        let policy = self.text(flag)?;
        let lower = policy.to_lowercase();
        let has =
            |words: &str| lower.split([':', ',', '=']).any(|part| words.split(' ').any(|word| word == part));
        let is_counted = lower.split_once(':').is_some_and(|(_, count)| count.parse::<u32>().is_ok());
        if has("user rr") || is_counted {
            self.line.dialect.get_or_insert(Dialect::Hydra);
        } else if has("slot node ppr seq rankfile pe pe-list span oversubscribe overload-allowed") {
            self.line.dialect.get_or_insert(Dialect::OpenMpi);
        }
        self.note_version(has("package hwtcpus corecpus pe-list rankfile").then_some(Version::Five));
        Ok((flag.into(), policy))
    }

    /// Obeys one of Open MPI's parameters, or passes it on to the library.
    fn parameter(&mut self, flag: &str) -> Result<(), Error> {
        let name = self.text(flag)?;
        let spelt = format!("{flag} {name}");
        self.note_version(parameters::version(&name));
        if let Some(meaning) = parameters::meaning(&name) {
            return self.apply(&spelt, meaning);
        } else if parameters::is_of_launcher(&name) || flag.ends_with("prtemca") {
            self.line
                .warnings
                .push(format!("{spelt} is for Open MPI's own launcher, and has no effect here"));
        }
        let (prefix, value) = (if flag.ends_with("pmixmca") { "PMIX" } else { "OMPI" }, self.value(flag)?);
        self.line.variables.push((format!("{prefix}_MCA_{name}").into(), value));
        Ok(())
    }

    fn is_true(&mut self, flag: &str) -> Result<bool, Error> {
        match self.text(flag)?.to_lowercase().as_str() {
            "true" | "t" | "yes" | "y" | "enabled" => Ok(true),
            "false" | "f" | "no" | "n" | "disabled" | "" => Ok(false),
            number => number
                .parse::<i64>()
                .map(|number| number != 0)
                .map_err(|_| Error::usage(format!("{flag} cannot be {number:.40}")).help("give 1 or 0")),
        }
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
            Meaning::Hostfile => self.app.hostfile = Some(self.value(flag)?.into()),
            Meaning::GlobalHostfile => self.line.hostfile = Some(self.value(flag)?.into()),
            Meaning::DefaultHostfile => {
                self.line.default_hostfile = Some(self.value(flag)?).filter(|it| it != "none").map(Into::into)
            }
            Meaning::DefaultHosts => self.line.default_hosts = vec![self.text(flag)?],
            Meaning::DefaultSlots => {
                let text = self.text(flag)?;
                let objects = text.trim_end_matches('s').parse().map(DefaultSlots::Objects);
                self.line.default_slots =
                    Some(objects.or_else(|_| count(flag, &text).map(DefaultSlots::Fixed))?);
            }
            Meaning::NoLocal => self.line.policies.avoids_own_host = true,
            Meaning::Rankfile => self.line.policies.rankfile = Some(self.value(flag)?.into()),
            Meaning::PhysicalSlots => self.line.policies.is_physical = true,
            Meaning::PerHost => self.line.policies.per_host = Some(self.count(flag)?),
            Meaning::PerSocket | Meaning::Pattern => {
                let object = if meaning == Meaning::PerSocket { ":socket" } else { "" };
                let policy = format!("ppr:{}{object}", self.text(flag)?);
                self.line.policies.map_by.push((flag.into(), policy));
            }
            Meaning::Mapper => match self.text(flag)?.as_str() {
                "seq" => self.line.policies.map_by.push((flag.into(), "seq".into())),
                // These follow from the other flags.
                "round_robin" | "ppr" | "rank_file" => {}
                other => return Err(unsupported(&format!("{flag} {other}"))),
            },
            Meaning::MapBy => self.policy(flag).map(|policy| self.line.policies.map_by.push(policy))?,
            Meaning::BindTo => self.line.policies.bind_to = Some(self.policy(flag)?),
            Meaning::RankBy => self.line.policies.rank_by = Some(self.policy(flag)?),
            Meaning::CpusPerRank => self.line.policies.options.width = Some(self.count(flag)?),
            Meaning::CpuList => self.line.policies.options.cpus = CpuSet::in_order(&self.text(flag)?)?,
            Meaning::ThreadsAsSlots => self.line.policies.options.counts_threads = true,
            Meaning::Oversubscribe(allowed) => self.line.policies.options.oversubscribes = Some(allowed),
            Meaning::Depth => self.line.policies.depth = Some(self.count(flag)?),
            Meaning::CpuBind => {
                let text = self.text(flag)?.to_lowercase();
                let binding = text.strip_prefix("verbose").map(|rest| rest.trim_start_matches([',', ':']));
                self.line.shows_bindings |= binding.is_some();
                self.line.policies.cpu_bind =
                    Some(binding.unwrap_or(&text).to_owned()).filter(|it| !it.is_empty());
            }
            Meaning::MemoryBinding => match self.text(flag)?.as_str() {
                // That is how Linux places memory unasked.
                "none" | "firsttouch" => {}
                other => return Err(unsupported(&format!("{flag} {other}"))),
            },
            Meaning::Wrapper => self.line.wrapper = wrappers::agent(flag, &self.text(flag)?)?,
            Meaning::Tools => self.line.wrapper = wrappers::tools(flag, &self.text(flag)?)?,
            Meaning::Forwarded => {
                let names = self.text(flag)?;
                self.line.forwarded.get_or_insert_default().extend(names.split(',').map(Into::into));
            }
            Meaning::Mca => self.parameter(flag)?,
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
            Meaning::Label => self.line.output.label = Some(self.text(flag)?),
            Meaning::Output => self.text(flag).and_then(|text| self.line.output.read(flag, &text))?,
            Meaning::OutputFile | Meaning::OutputDirectory => {
                let (text, output) = (self.text(flag)?, &mut self.line.output);
                let path = Some(output.path(&text));
                *if meaning == Meaning::OutputFile { &mut output.name } else { &mut output.directory } = path;
            }
            Meaning::FilePattern(channel) => self.line.output.patterns[channel] = Some(self.text(flag)?),
            Meaning::ShowPlacement => self.line.shows_placement = true,
            Meaning::ShowBindings => self.line.shows_bindings = true,
            Meaning::Display => {
                for item in self.text(flag)?.to_lowercase().split(',') {
                    match item.split([':', '=', '-']).next() {
                        Some("map" | "alloc" | "allocation") => self.line.shows_placement = true,
                        Some("bind" | "binding" | "bindings") => self.line.shows_bindings = true,
                        _ => self.line.warnings.push(format!("{flag} {item} has no effect here")),
                    }
                }
            }
            Meaning::Launcher => match self.text(flag)?.as_str() {
                shell @ ("ssh" | "rsh") => _ = self.line.agent.get_or_insert(shell.into()),
                "slurm" => {}
                "fork" => self.line.forks = true,
                other => return Err(unsupported(&format!("{flag} {other}"))),
            },
            Meaning::FaultTolerance => match self.text(flag)?.as_str() {
                "ulfm" | "mpi" => self.line.native.push("--keep-going".into()),
                "no" => {}
                other => return Err(unsupported(&format!("{flag} {other}"))),
            },
            Meaning::Universe => match self.text(flag)?.as_str() {
                "SYSTEM" | "INFINITE" => {}
                size => {
                    let size = count(flag, size)?.to_string();
                    self.line.variables.push(("MPIEXEC_UNIVERSE_SIZE".into(), size.into()));
                }
            },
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
            Meaning::If(meant) | Meaning::Unless(meant) => {
                if self.is_true(flag)? == matches!(meaning, Meaning::If(_)) {
                    self.apply(flag, *meant)?;
                }
            }
            Meaning::Unheeded(values) => {
                self.line.warnings.push(format!("{flag} has no effect here"));
                self.apply(flag, Meaning::Idle(values))?;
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
            Err(failure) => self.line.warnings.push(failure.headline()),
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
