//! Programs that ranks are started under: Open MPI's `orte_fork_agent` and Intel's `-gtool`.

use std::ffi::OsString;

use proto::Error;

use super::flags::unsupported;

/// The words that start every rank under `command`.
pub fn agent(flag: &str, command: &str) -> Result<Vec<OsString>, Error> {
    Ok(split(flag, command)?.into_iter().map(Into::into).collect())
}

/// The words that start some ranks under tools, for `gdb:0,3; valgrind -q:4-7`. The ranks stay one program, so a
/// shell picks them.
pub fn tools(flag: &str, tools: &str) -> Result<Vec<OsString>, Error> {
    let branch = |entry: &str| {
        let refusal = || unsupported(&format!("{flag} {entry}"));
        let (command, ranks) = entry.rsplit_once(':').ok_or_else(refusal)?;
        let words = split(flag, command)?;
        let command = shlex::try_join(words.iter().map(String::as_str)).map_err(|_| refusal())?;
        let test = |run: &str| {
            let (first, last) = run.split_once('-').unwrap_or((run, run));
            let [first, last] = [first, last].map(|rank| rank.trim().parse::<u32>().ok());
            Some(format!("[ $PMI_RANK -ge {} -a $PMI_RANK -le {} ]", first?, last?))
        };
        let tests = match ranks.trim() {
            "all" => vec!["true".into()],
            ranks => ranks.split(',').map(test).collect::<Option<Vec<_>>>().ok_or_else(refusal)?,
        };
        Ok(format!("if {}; then exec {command} \"$@\"; fi; ", tests.join(" || ")))
    };
    let entries = tools.split(';').filter(|entry| !entry.trim().is_empty());
    let script = entries.map(branch).collect::<Result<String, Error>>()? + "exec \"$@\"";
    Ok(["/bin/sh", "-c", &script, "gtool"].map(Into::into).into())
}

fn split(flag: &str, command: &str) -> Result<Vec<String>, Error> {
    shlex::split(command).filter(|words| !words.is_empty()).ok_or_else(|| {
        Error::usage(format!("{flag} cannot be {command:.80}")).help("name a command, and close its quotes")
    })
}
