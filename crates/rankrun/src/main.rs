//! The `rankrun` command: turns a command line into a job description, and results into text.

mod arguments;
mod commands;
mod options;
mod render;
mod values;

use std::process::ExitCode;

use runtime::Failure;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let outcome = match &arguments[..] {
        [flag] if flag == runtime::DAEMON_FLAG => return runtime::run_daemon().into(),
        [flag] if flag == runtime::BUILD_ID_FLAG => runtime::build_id()
            .map_err(Failure::cannot("read rankrun's own executable"))
            .and_then(|id| render::print(id + "\n")),
        _ => arguments::parse(arguments).and_then(commands::execute),
    };
    outcome.map_or_else(report, |()| ExitCode::SUCCESS)
}

fn report(failure: Failure) -> ExitCode {
    if !failure.message.is_empty() {
        runtime::warn(&failure);
    }
    failure.status.into()
}
