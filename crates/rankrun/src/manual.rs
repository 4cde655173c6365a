//! Shell completions and manual pages, made from the grammar of the command line.

use std::path::Path;

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use runtime::Failure;

use crate::options::CommandLine;

/// The grammar with its help for the commands whose words clap does not read at first.
fn grammar() -> Command {
    CommandLine::command()
        .disable_help_subcommand(true)
        .mut_subcommand("mpiexec", |command| command.after_help(crate::mpiexec::help()))
        .mut_subcommand("torchrun", |command| {
            command.args(crate::torchrun::grammar().get_arguments().cloned())
        })
}

pub fn completions(shell: Shell) -> String {
    // `run` may be left out, so its options are offered from the start.
    let grammar = grammar();
    let run = grammar.find_subcommand("run").into_iter().flat_map(Command::get_arguments);
    let options = Vec::from_iter(run.filter(|option| !option.is_positional()).cloned());
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut grammar.args(options), "rankrun", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

pub fn write_pages(directory: &Path) -> Result<(), Failure> {
    std::fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(grammar(), directory))
        .map_err(Failure::cannot(&format!("write to {}", directory.display())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reference_names_every_command_and_every_option_of_run() {
        let (grammar, reference) = (grammar(), include_str!("../../../docs/reference.md"));
        for name in grammar.get_subcommands().map(Command::get_name).filter(|name| *name != "run") {
            assert!(reference.contains(&format!("rankrun {name} ")), "{name}");
        }
        for long in grammar.find_subcommand("run").unwrap().get_arguments().filter_map(clap::Arg::get_long) {
            assert!(reference.contains(&format!("`--{long}`")), "{long}");
        }
    }
}
