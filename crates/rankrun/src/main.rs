//! The `rankrun` command: turns a command line into a job description, and results into text.

mod advice;
mod agent;
mod arguments;
mod bench;
mod commands;
mod completion;
mod debug;
mod doctor;
mod grammar;
mod launch;
mod manual;
mod mpiexec;
mod options;
mod render;
mod torchrun;
mod values;

use std::process::ExitCode;

use proto::Error;

// With the unwinder linked in, the binary needs no libgcc_s on the hosts that it sends itself to.
#[cfg(target_env = "gnu")]
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle,+whole-archive")]
unsafe extern "C" {}

fn main() -> ExitCode {
    // Tokio would swallow a task's panic, and the job would hang. Not every build has this workspace's profiles.
    let explain = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        explain(panic);
        std::process::abort()
    }));
    let mut words = std::env::args_os();
    let called = std::path::PathBuf::from(words.next().unwrap_or_default());
    let mut words: Vec<_> = words.collect();
    let outcome = match &words[..] {
        [flag] if flag == link::start::DAEMON_FLAG => return daemon::run().into(),
        [flag] if flag == pool::AGENT_FLAG => agent::run(),
        [flag] if flag == link::start::BUILD_ID_FLAG => link::start::build_id()
            .map_err(Error::cannot("read rankrun's own executable"))
            .and_then(|id| render::print(id + "\n")),
        [flag, line @ ..] if flag == completion::FLAG => {
            render::print(completion::answer(&Vec::from_iter(line.iter().map(|it| it.display().to_string()))))
        }
        _ => {
            agent::become_the_scripts_own();
            // By the name of a symbolic link, which may have a suffix, as `mpiexec.hydra` does.
            match called.file_stem().and_then(|name| name.to_str()) {
                Some("mpiexec" | "mpirun") => words.insert(0, "mpiexec".into()),
                Some("torchrun") => words.insert(0, "torchrun".into()),
                Some(name) if pool::SUBMITTERS.contains(&name) => {
                    return report(agent::become_submitter(name, &words));
                }
                _ => {}
            }
            arguments::parse(words).and_then(commands::execute)
        }
    };
    outcome.map_or_else(report, |()| ExitCode::SUCCESS)
}

fn report(failure: Error) -> ExitCode {
    if !failure.is_silent() {
        launcher::warn(&failure);
    }
    link::wait::pass_on_interruption();
    failure.status().into()
}
