//! Answers a shell's Tab key from the grammar of the command line.
//!
//! The scripts that `clap_complete` writes cannot follow a `run` that is left out, or name the jobs that are running.
//! Those beside this file pass the line to `rankrun --complete`. That prints what the shell is to look for by itself,
//! and then a line for each word that it offers, with a tab before the word's meaning.

use clap::{Arg, Command};

use crate::options::Shell;

pub const FLAG: &str = "--complete";

impl Shell {
    pub fn script(self) -> &'static str {
        match self {
            Self::Bash => include_str!("bash.sh"),
            Self::Fish => include_str!("fish"),
            Self::Zsh => include_str!("zsh"),
        }
    }
}

/// What the shell looks for, and the words with their meanings.
type Offer = (&'static str, Vec<(String, String)>);

/// The answer for a line whose last word is being typed.
pub fn answer(words: &[String]) -> String {
    let (typed, before) = words.split_last().map_or(("", words), |(last, before)| (last, before));
    let (kind, offered) = offer(&crate::manual::grammar(), before, typed);
    let lines = offered.into_iter().filter(|(word, _)| word.starts_with(typed));
    lines.fold(format!("{kind}\n"), |text, (word, meaning)| format!("{text}{word}\t{meaning}\n"))
}

fn offer(command: &Command, before: &[String], typed: &str) -> Offer {
    if !command.has_subcommands() {
        return within(command, before, typed);
    } else if let Some(named) = before.first().and_then(|word| command.find_subcommand(word)) {
        return offer(named, &before[1..], typed);
    }
    let run = command.find_subcommand("run").filter(|_| !typed.is_empty() || !before.is_empty());
    let (kind, mut offered) = run.map_or(("nothing", Vec::new()), |run| within(run, before, typed));
    let names = command.get_subcommands().filter(|_| before.is_empty());
    offered.extend(names.map(|it| (it.get_name().to_owned(), meaning(it.get_about()))));
    (kind, offered)
}

fn within(command: &Command, before: &[String], typed: &str) -> Offer {
    if command.get_name() == "mpiexec" {
        let flags = crate::mpiexec::flag_names().filter(|_| typed.starts_with('-'));
        return ("files", flags.map(|name| (format!("-{name}"), String::new())).collect());
    }
    let (mut words, mut given) = (before.iter(), 0);
    let is_in_program = |given| given > 0 && command.get_positionals().any(Arg::is_trailing_var_arg_set);
    while let Some(word) = words.next() {
        if is_in_program(given) {
            given = usize::from(word != ":");
        } else if !word.starts_with('-') {
            given += 1;
        } else if let Some(option) = crate::grammar::awaiting_value(word, command)
            && words.next().is_none()
        {
            return values(option);
        }
    }
    if is_in_program(given) {
        ("files", Vec::new())
    } else if typed.starts_with('-') {
        let spell = |option: &Arg| {
            let long = option.get_long().map(|long| format!("--{long}"));
            Some((long.or(option.get_short().map(|short| format!("-{short}")))?, meaning(option.get_help())))
        };
        ("nothing", command.get_arguments().filter(|it| !it.is_hide_set()).filter_map(spell).collect())
    } else {
        command.get_positionals().nth(given).map_or(("nothing", Vec::new()), values)
    }
}

/// Goes by what `--help` calls the value.
fn values(argument: &Arg) -> Offer {
    let name = argument.get_value_names().and_then(<[_]>::first).map_or("", |name| name.as_str());
    let mut words = Vec::from_iter(argument.get_possible_values().iter().map(|it| it.get_name().to_owned()));
    for part in name.split('|') {
        if part == "JOB" && argument.is_positional() {
            words.extend(launcher::control::list().into_iter().flatten().map(|job| job.name));
        } else if part.starts_with(char::is_lowercase) {
            words.push(part.to_owned());
        }
    }
    let kind = match name {
        "PROGRAM" => "programs",
        "FILE" | "SCRIPT" => "files",
        _ if name.ends_with("DIR") => "directories",
        _ => "nothing",
    };
    (kind, words.into_iter().map(|word| (word, String::new())).collect())
}

fn meaning(help: Option<&clap::builder::StyledStr>) -> String {
    let help = help.map(ToString::to_string).unwrap_or_default();
    help.split([';', '[']).next().unwrap_or_default().trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_place_in_a_line_gets_its_own_kind_of_word() {
        for (line, expected) in [
            ("mig", "programs migrate"),
            ("--keep-g", "nothing --keep-going"),
            ("-np 4 --label ./so", "programs"),
            ("-n ", "nothing"),
            ("run --bind-to n", "nothing none numa"),
            ("--checkpoint-mode a", "nothing app"),
            ("--hostfile ", "files"),
            ("-n 4 ./solver --l", "files"),
            ("./master : -n 2 w", "programs"),
            ("restart ", "directories"),
            ("restart snaps ", "nothing"),
            ("bench p", "nothing pingpong"),
            ("torchrun --nn", "nothing --nnodes"),
            ("torchrun --nnodes 2 tr", "files"),
            ("mpiexec -hostf", "files -hostfile"),
        ] {
            let answer = super::answer(&Vec::from_iter(line.split(' ').map(String::from)));
            let words = Vec::from_iter(answer.lines().filter_map(|line| line.split('\t').next()));
            assert_eq!(words.join(" "), expected, "{line}");
        }
    }
}
