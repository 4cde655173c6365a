//! Refuses to resume a job whose script has been edited. Its ranks hold the old code, or an offset into it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use proto::text::typed;
use proto::{Error, JobSpec, Script};

/// `m` is not among them, since solvers write their results under it.
const EXTENSIONS: [&str; 10] = ["bash", "jl", "js", "lua", "mjs", "pl", "py", "R", "rb", "sh"];
/// Only so much of a script is compared.
const MAX_BYTES: u64 = 16 << 20;
/// Only so many words of a command line are looked at.
const MAX_WORDS: usize = 256;

/// The first script of each program: later ones are its data.
pub(super) fn of(job: &JobSpec) -> Vec<Script> {
    let first_of = |program: &proto::Program| {
        let words = [&program.path].into_iter().chain(&program.arguments).take(MAX_WORDS);
        let path = words.map(|word| program.directory.join(word)).find(|path| is_script(path))?;
        Some(Script { hash: hash_of(&path)?, path })
    };
    job.programs.iter().filter_map(first_of).collect()
}

/// One that has gone is needed only if a rank has it open, which the hosts check.
pub(super) fn require_unchanged(scripts: &[Script], directory: &Path) -> Result<(), Error> {
    let is_edited = |script: &&Script| hash_of(&script.path).is_some_and(|now| now != script.hash);
    scripts.iter().find(is_edited).map_or(Ok(()), |edited| {
        let (path, directory) = (edited.path.display(), typed(directory));
        Err(Error::launcher(format!("{path} has been edited since the job began, and the saved ranks would not run the new code")).help(format!("undo the edit, start afresh with another --checkpoint-dir, or go on with `rankrun restart {directory} --force`")))
    })
}

fn is_script(path: &Path) -> bool {
    let has_extension = || path.extension().is_some_and(|own| EXTENSIONS.iter().any(|known| own == *known));
    let mut start = [0; 2];
    path.is_file()
        && (has_extension()
            || File::open(path).and_then(|mut it| it.read_exact(&mut start)).is_ok() && start == *b"#!")
}

fn hash_of(path: &Path) -> Option<[u8; 32]> {
    Some(blake3::Hasher::new().update_reader(File::open(path).ok()?.take(MAX_BYTES)).ok()?.finalize().into())
}
