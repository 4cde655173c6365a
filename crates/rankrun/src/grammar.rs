//! Looks options up in clap's grammar, and has clap read words by it.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{Arg, CommandFactory, Parser};
use proto::{Error, Kind};

use crate::options::{Command, CommandLine, Run};

/// The option whose value is the word after `flag`.
pub fn awaiting_value<'a>(flag: &str, options: &'a clap::Command) -> Option<&'a Arg> {
    let has_value = |option: &&Arg| option.get_action().takes_values();
    if let Some(long) = flag.strip_prefix("--").or((flag == "-np").then_some("np")) {
        return long_option(long, options).filter(has_value);
    }
    // In `-vn`, the first letter that takes a value has the rest of the word, if there is any.
    let (at, option) = flag.char_indices().find_map(|(at, letter)| {
        Some((at, options.get_arguments().filter(has_value).find(|it| it.get_short() == Some(letter))?))
    })?;
    (at + 1 == flag.len()).then_some(option)
}

pub fn long_option<'a>(name: &str, options: &'a clap::Command) -> Option<&'a Arg> {
    options.get_arguments().find(|option| option.get_long() == Some(name))
}

/// Whether an option of `run`, by its long name, takes a value. `None` if there is no such option.
pub fn run_option(name: &str) -> Option<bool> {
    Some(long_option(name, CommandLine::command().find_subcommand("run")?)?.get_action().takes_values())
}

/// Reads options of `run`, for a caller that has the programs from elsewhere.
pub fn options_alone(options: &[OsString]) -> Result<Run, Error> {
    match read([&["run".into()], options, &["--".into(), "program".into()]].concat())? {
        Command::Run(run) => Ok(*run),
        _ => unreachable!("the first word is `run`"),
    }
}

pub fn read(words: Vec<OsString>) -> Result<Command, Error> {
    let line = CommandLine::try_parse_from([&OsString::from("rankrun")].into_iter().chain(&words));
    line.map(|line| line.command).map_err(|error| {
        let (grammar, mut path) = (CommandLine::command(), String::from("rankrun"));
        let mut command = &grammar;
        for word in &words {
            let Some(named) = command.find_subcommand(word) else { break };
            (command, path) = (named, format!("{path} {}", named.get_name()));
        }
        failure(&error, &format!("see `{path} --help`"))
    })
}

/// `help` is given where clap has none. If help was asked for, this prints it.
pub fn failure(error: &clap::Error, help: &str) -> Error {
    match error.kind() {
        ErrorKind::DisplayHelp
        | ErrorKind::DisplayVersion
        | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            let _ = error.print();
            Error::new(Kind::Exit(error.exit_code() as u8), "")
        }
        _ => match summary(error) {
            explained if explained.contains("help: ") => Error::usage(explained),
            bare => Error::usage(bare).help(help),
        },
    }
}

/// clap's message, without its usage text and in rankrun's form.
pub fn summary(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let text = text
        .split("\nUsage: ")
        .next()
        .unwrap_or_default()
        .split("\nFor more information")
        .next()
        .unwrap_or_default();
    let useful = |line: &&str| !line.trim().is_empty() && !line.contains("as a value, use");
    let lines: Vec<_> = text.trim_start_matches("error: ").lines().filter(useful).collect();
    lines.join("\n").replace("  tip: ", "  help: ")
}
