//! What someone meant who typed another launcher's flag, or a command that there is not.

use std::path::Path;

use clap::Command;
use proto::{Error, Kind};

use crate::{grammar, mpiexec, torchrun};

/// Flags, mostly of `srun`, and what stands for them here.
const FLAGS: [(&str, &str); 10] = [
    ("ntasks", "-n"),
    ("ntasks-per-node nproc-per-node nproc_per_node npernode perhost", "--ppn"),
    ("N w nodelist host", "-H to name the hosts, and --ppn for the ranks on each"),
    ("nodefile machinefile", "--hostfile"),
    ("c cpus-per-task", "--cpus-per-rank"),
    ("gpus-per-task gres G gpus gpus-per-node", "--gpus-per-rank"),
    ("export", "-x"),
    ("D chdir", "--wdir"),
    ("t time", "--timeout"),
    ("l", "--label"),
];
const COMMANDS: [(&str, &str); 4] =
    [("resume", "restart"), ("stop cancel", "kill"), ("list status jobs", "ps"), ("version", "--version")];

fn look_up(table: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    table.iter().find(|(names, _)| names.split(' ').any(|it| it == name)).map(|&(_, ours)| ours)
}

/// Refuses a word that clap would misread as several short options, or mistake for one that is spelt alike.
/// `next` is the word after it.
pub fn check_option(word: &str, next: Option<&str>, run: &Command) -> Result<(), Error> {
    let flag = word.split('=').next().unwrap_or_default();
    let (name, is_long) = (flag.trim_start_matches('-'), flag.starts_with("--"));
    let is_own = grammar::long_option(name, run).is_some() || name == "help";
    let is_short = |letter| letter == 'h' || run.get_arguments().any(|it| it.get_short() == Some(letter));
    let help = if is_long && is_own || !is_long && name.len() == 1 && name.starts_with(is_short) {
        return Ok(());
    } else if is_own {
        format!("write --{name}")
    } else if let Some(ours) = look_up(&FLAGS, name) {
        let value = word.split_once('=').map(|(_, value)| value).or(next);
        value.and_then(|value| translate(ours, value)).unwrap_or_else(|| format!("use {ours}"))
    } else if mpiexec::flag_names().any(|known| known == name) {
        "`rankrun mpiexec` takes the flags of mpirun".into()
    } else if grammar::long_option(&name.replace('_', "-"), &torchrun::grammar()).is_some() {
        "`rankrun torchrun` takes the flags of torchrun".into()
    } else if flag.starts_with("-h") {
        // clap would print the help, and exit 0.
        "`rankrun run --help` lists the options".into()
    } else {
        return Ok(());
    };
    Err(Error::usage(format!("{flag:.40} is not an option")).help(help))
}

/// The help for an option of ours that reads its value otherwise than `srun` reads `value`.
fn translate(ours: &str, value: &str) -> Option<String> {
    match ours {
        "--timeout" => Some(match slurm_seconds(value)? {
            0 => "leave it out; a job has no time limit without --timeout".into(),
            seconds => {
                let units = [("d", 86400), ("h", 3600), ("m", 60), ("s", 1)];
                let (unit, scale) = units.into_iter().find(|(_, scale)| seconds % scale == 0)?;
                format!("use --timeout {}{unit}", seconds / scale)
            }
        }),
        "-x" => {
            let quote = |it: &str| match it.split_once('=') {
                Some((name, value)) => Some(format!("-x {name}={}", shlex::try_quote(value).ok()?)),
                None => Some(format!("-x {it}")),
            };
            let variables = value.split(',').filter(|it| !["ALL", "NONE", ""].contains(it));
            Some(match variables.map(quote).collect::<Option<Vec<_>>>()?.join(" ") {
                none if none.is_empty() => "leave it out; ranks get your environment".into(),
                options => format!("use {options}"),
            })
        }
        _ => None,
    }
}

/// Reads Slurm's M, M:S, H:M:S, D-H, D-H:M and D-H:M:S.
fn slurm_seconds(time: &str) -> Option<u64> {
    let (days, clock) = time.split_once('-').map_or((None, time), |(days, clock)| (Some(days), clock));
    let number = |text: &str| text.parse::<u32>().ok().map(u64::from);
    let parts = clock.split(':').map(number).collect::<Option<Vec<_>>>().filter(|parts| parts.len() <= 3)?;
    let scales = if days.is_some() || parts.len() == 3 { &[3600, 60, 1][..] } else { &[60, 1] };
    let seconds: u64 = parts.iter().zip(scales).map(|(part, scale)| part * scale).sum();
    Some(seconds + days.map_or(Some(0), number)? * 86400)
}

/// Refuses a first word that is nearly a command, and no program here.
pub fn check_command(word: &str, grammar: &Command) -> Result<(), Error> {
    let is_alike = |name: &&str| word.len() > 3 && strsim::osa_distance(word, name) <= 1 + name.len() / 8;
    let alike = || grammar.get_subcommands().map(Command::get_name).find(is_alike);
    let Some(meant) = look_up(&COMMANDS, word).or_else(alike) else { return Ok(()) };
    let search = std::env::var_os("PATH").unwrap_or_default();
    if Path::new(word).is_file() || std::env::split_paths(&search).any(|place| place.join(word).is_file()) {
        return Ok(());
    }
    let help = format!("did you mean `rankrun {meant}`? `rankrun run {word}` looks on the job's hosts");
    Err(Error::new(Kind::NotFound, format!("{word} is neither a command nor a program here")).help(help))
}
