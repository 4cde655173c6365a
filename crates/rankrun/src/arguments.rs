//! Splits a command line into rankrun's own words and each program's, and has clap read the former.

use std::ffi::OsString;

use clap::{CommandFactory, Parser};
use proto::Error;

use crate::advice;
use crate::grammar::{awaiting_value, read, summary};
use crate::options::{Command, CommandLine, Program};

pub fn parse(mut words: Vec<OsString>) -> Result<Command, Error> {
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
            let help = "only -n, -H, --hostfile, -x and --wdir may follow a `:`; to pass `:` to the program, put `--` before its name";
            Error::usage(format!("after `:`: {}", summary(&error))).help(help)
        })?;
    }
    Ok(command)
}

/// Cuts at each lone `:`, and puts `--` before each program, so that clap leaves its arguments alone.
fn split(words: Vec<OsString>, options: &clap::Command) -> Result<Vec<Vec<OsString>>, Error> {
    let (mut words, mut segments, mut segment) = (words.into_iter(), Vec::new(), Vec::new());
    while let Some(word) = words.next() {
        let text = word.to_string_lossy();
        if text == "--" {
            segment.extend([word].into_iter().chain(words.by_ref()));
        } else if text == ":" {
            return Err(Error::usage("a `:` must stand between two programs")
                .help("rankrun -n 1 ./master : -n 7 ./worker"));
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Each program as its count of ranks and its words.
    fn programs(line: &str) -> Result<Vec<String>, Error> {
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
            assert_eq!(programs(line).map_err(|failure| failure.status()), Err(2), "{line}");
        }
    }
}
