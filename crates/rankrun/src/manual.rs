//! Manual pages, made from the grammar of the command line.

use std::io;
use std::path::Path;

use clap::{Command, CommandFactory};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};
use proto::Error;

use crate::options::CommandLine;

const SEE_ALSO: &str = "rankrun(1) lists the commands. The manual, whose reference.md has the variables, signals and \
    limits, is in /usr/share/doc/rankrun/docs or in the docs directory of the source.";

/// The whole grammar, with the commands whose words clap does not read at first.
pub fn grammar() -> Command {
    let mut grammar = CommandLine::command()
        .disable_help_subcommand(true)
        .mut_subcommand("mpiexec", |command| {
            command.override_usage(crate::mpiexec::USAGE).after_help(crate::mpiexec::help())
        })
        .mut_subcommand("torchrun", |command| {
            command
                .args(crate::torchrun::grammar().get_arguments().cloned())
                .after_help(crate::options::TIMES)
        });
    grammar.build();
    grammar
}

pub fn write_pages(directory: &Path) -> Result<(), Error> {
    std::fs::create_dir_all(directory)
        .and_then(|()| write_page(grammar(), directory))
        .map_err(Error::cannot(&format!("write to {}", directory.display())))
}

/// Writes those of its subcommands too.
fn write_page(mut command: Command, directory: &Path) -> io::Result<()> {
    let source = concat!("rankrun ", env!("CARGO_PKG_VERSION"));
    let (man, mut page) = (Man::new(command.clone()).source(source), Vec::new());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    let usage = command.render_usage().to_string().replace("Usage: ", "").replace("\n       ", "\n");
    verbatim("SYNOPSIS", &usage).to_writer(&mut page)?;
    man.render_options_section(&mut page)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut page)?;
    }
    if let Some(notes) = command.get_after_help() {
        verbatim("NOTES", &notes.to_string()).to_writer(&mut page)?;
    }
    Roff::new().control("SH", ["SEE ALSO"]).text([roman(SEE_ALSO)]).to_writer(&mut page)?;
    std::fs::write(directory.join(man.get_filename()), page)?;
    command.get_subcommands().try_for_each(|command| write_page(command.clone(), directory))
}

fn verbatim(heading: &str, text: &str) -> Roff {
    let mut section = Roff::new();
    section.control("SH", [heading]).control("nf", []).text([roman(text)]).control("fi", []);
    section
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
        let options = grammar.find_subcommand("run").unwrap().get_arguments().filter_map(clap::Arg::get_long);
        for long in options.filter(|long| *long != "help") {
            assert!(reference.contains(&format!("`--{long}`")), "{long}");
        }
    }
}
