//! Splits a command line into rankrun's own words and each program's, and has clap read the former.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{Arg, CommandFactory, Parser};
use runtime::Failure;

use crate::advice;
use crate::options::{Command, CommandLine, Program, Run};

pub fn parse(mut words: Vec<OsString>) -> Result<Command, Failure> {
    let grammar = CommandLine::command();
    // clap does not know their flags.
    if matches!(&words[..], [help, name] if help == "help" && (name == "mpiexec" || name == "torchrun")) {
        words = vec![words.remove(1), "--help".into()];
    }
    let first = words.first().map(|word| word.to_string_lossy().into_owned());
    match first.as_deref() {
        Some("run") => drop(words.remove(0)),
        Some("mpiexec" | "mpirun") => return Ok(Command::Mpiexec { words: words.split_off(1) }),
        Some("torchrun") => return Ok(Command::Torchrun { words: words.split_off(1) }),
        None | Some("help" | "-h" | "--help" | "-V" | "--version") => return read(words),
        Some(name) if grammar.find_subcommand(name).is_some() => return read(words),
        Some(word) => advice::check_command(word, &grammar)?,
    }
    let options = grammar.find_subcommand("run").unwrap_or(&grammar);
    let mut segments = split(words, options)?.into_iter();
    let mut command = read([vec!["run".into()], segments.next().unwrap_or_default()].concat())?;
    if let Command::Run(run) = &mut command {
        run.others = segments.map(Program::try_parse_from).collect::<Result<_, _>>().map_err(|error| {
            let help = "\n  help: only -n, -H, --hostfile, -x and --wdir may follow a `:`; to pass `:` to the program, put `--` before its name";
            Failure::usage(format!("after `:`: {}{help}", summary(&error)))
        })?;
    }
    Ok(command)
}

/// Cuts at each lone `:`, and puts `--` before each program, so that clap leaves its arguments alone.
fn split(words: Vec<OsString>, options: &clap::Command) -> Result<Vec<Vec<OsString>>, Failure> {
    let (mut words, mut segments, mut segment) = (words.into_iter(), Vec::new(), Vec::new());
    while let Some(word) = words.next() {
        let text = word.to_string_lossy();
        if text == "--" {
            segment.extend([word].into_iter().chain(words.by_ref()));
        } else if text == ":" {
            return Err(Failure::usage(
                "a `:` must stand between two programs\n  help: rankrun -n 1 ./master : -n 7 ./worker",
            ));
        } else if text.starts_with('-') && text != "-" {
            let word =
                if text == "-np" || text.starts_with("-np=") { format!("-{text}").into() } else { word };
            let text = word.to_string_lossy();
            advice::check_option(&text, words.as_slice().first().and_then(|next| next.to_str()), options)?;
            let has_value = awaiting_value(&text, options).is_some();
            segment.push(word);
            segment.extend(words.by_ref().take(has_value.into()));
        } else {
            segment.extend(["--".into(), word]);
            let before = words.len();
            let length = segment.len();
            segment.extend(words.by_ref().take_while(|word| word != ":"));
            if before - words.len() > segment.len() - length {
                segments.push(std::mem::take(&mut segment));
            }
        }
    }
    segments.push(segment);
    Ok(segments)
}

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
pub fn options_alone(options: &[OsString]) -> Result<Run, Failure> {
    match read([&["run".into()], options, &["--".into(), "program".into()]].concat())? {
        Command::Run(run) => Ok(*run),
        _ => unreachable!("the first word is `run`"),
    }
}

fn read(words: Vec<OsString>) -> Result<Command, Failure> {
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
pub fn failure(error: &clap::Error, help: &str) -> Failure {
    match error.kind() {
        ErrorKind::DisplayHelp
        | ErrorKind::DisplayVersion
        | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            let _ = error.print();
            Failure::new(error.exit_code() as u8, "")
        }
        _ => match summary(error) {
            explained if explained.contains("help: ") => Failure::usage(explained),
            bare => Failure::usage(format!("{bare}\n  help: {help}")),
        },
    }
}

/// clap's message, without its usage text and in rankrun's form.
fn summary(error: &clap::Error) -> String {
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Each program as its count of ranks and its words.
    fn programs(line: &str) -> Result<Vec<String>, Failure> {
        let Command::Run(run) = parse(line.split(' ').map(OsString::from).collect())? else {
            panic!("not a run")
        };
        let describe = |program: &Program| {
            format!("{}x {}", program.ranks.unwrap_or(0), program.words.join(" ".as_ref()).display())
        };
        Ok([&run.first].into_iter().chain(&run.others).map(describe).collect())
    }

    #[test]
    fn the_grammar_is_sound() {
        CommandLine::command().debug_assert();
        Program::command().debug_assert();
    }

    #[test]
    fn everything_after_the_program_is_its_own() {
        assert_eq!(programs("-np 2 --label a -n 3 --help -- -np").unwrap(), ["2x a -n 3 --help -- -np"]);
        assert_eq!(programs("run -vn2 --name ps ps").unwrap(), ["2x ps"]);
        assert_eq!(programs("-n 1 -vn 2 a").unwrap(), ["2x a"]);
    }

    #[test]
    fn a_lone_colon_parts_programs_unless_two_dashes_came_first() {
        assert_eq!(programs("-n 1 a x : -np 2 b : c").unwrap(), ["1x a x", "2x b", "0x c"]);
        assert_eq!(programs("-n 1 -- a x : -n 2 b").unwrap(), ["1x a x : -n 2 b"]);
        assert_eq!(programs("a : -- b : c").unwrap(), ["0x a", "0x b : c"]);
    }

    #[test]
    fn a_line_without_a_program_or_with_a_misplaced_option_is_wrong_usage() {
        for line in
            ["-n 2", "a :", ": a", "a : : b", "a : --label b", "--lable a", "-n 0 a", "-n -1 a", "--json a"]
        {
            assert_eq!(programs(line).map_err(|failure| failure.status), Err(2), "{line}");
        }
    }
}
