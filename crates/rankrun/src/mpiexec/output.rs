//! Labels, time stamps and files for the ranks' output, in each launcher's form.

use std::path::{Path, PathBuf};

use launcher::Job;
use plan::open_mpi::Version;
use proto::{Error, FileNames};

use super::flags::unsupported;

#[derive(Debug, Default)]
pub struct Output {
    /// Hydra's, which is complete.
    pub label: Option<String>,
    /// The start of Open MPI's.
    tag: Option<&'static str>,
    has_time: bool,
    merges: bool,
    /// Version 4's `--output-filename` names a directory, and version 5's the start of each file's name.
    pub name: Option<String>,
    pub directory: Option<String>,
    /// Whether what goes to those is shown too.
    copies: Option<bool>,
    /// Hydra's names for the files of stdout and stderr.
    pub patterns: [Option<String>; 2],
}

impl Output {
    /// Reads version 5's `tag,timestamp` or `dir=out:nocopy`.
    pub fn read(&mut self, flag: &str, directives: &str) -> Result<(), Error> {
        for directive in directives.split(',') {
            let (key, value) = directive.split_once('=').unwrap_or((directive, ""));
            match key.to_lowercase().trim_end_matches(":raw") {
                "tag" => self.tag = Some("[1,%r]"),
                "rank" => self.tag = Some("[%r]"),
                "timestamp" => self.has_time = true,
                "merge" | "merge-stderr-to-stdout" => self.merges = true,
                "dir" | "directory" if !value.is_empty() => self.directory = Some(self.path(value)),
                "file" | "filename" if !value.is_empty() => self.name = Some(self.path(value)),
                // Output is passed on as it comes anyway.
                "" => {}
                _ => return Err(unsupported(&format!("{flag} {directive}"))),
            }
        }
        Ok(())
    }

    /// Takes `:nocopy` or `:copy` off.
    pub fn path(&mut self, text: &str) -> String {
        match text.rsplit_once(':').map(|(path, last)| (path, last.to_lowercase())) {
            Some((path, last)) if last == "nocopy" || last == "copy" => {
                self.copies = Some(last == "copy");
                path.into()
            }
            _ => text.into(),
        }
    }

    pub fn amend(&self, version: Version, job: &mut Job) -> Result<(), Error> {
        let (shown, is_four) = (&mut job.presentation, version == Version::Four);
        let tag = self.tag.or(self.has_time.then_some(""));
        let tag = tag.map(|tag| format!("{tag}<%s>:{}", if is_four { "" } else { " " }));
        shown.label = self.label.clone().or(tag).or(shown.label.take());
        let time = if is_four { "%a %b %e %T %Y" } else { "[%a %b %e %T %Y]" };
        shown.timestamp = self.has_time.then(|| time.into());
        job.settings.merges_output = self.merges;

        let both = |pattern: &str| [Some(pattern.to_owned()), Some(pattern.to_owned())];
        let (directory, patterns) =
            match (self.directory.as_ref().or(self.name.as_ref().filter(|_| is_four)), &self.name) {
                (Some(directory), _) => (PathBuf::from(directory), both("1/rank.%R/%s")),
                (None, Some(name)) => {
                    let (path, file) = (Path::new(name), Path::new(name).file_name().unwrap_or_default());
                    let named =
                        |end| Some(format!("{}.1.%R.{end}", file.to_string_lossy().replace('%', "%%")));
                    (path.parent().unwrap_or(path).to_owned(), [named("out"), named("err")])
                }
                (None, None) if self.patterns == [None, None] => return Ok(()),
                (None, None) => (PathBuf::new(), self.patterns.clone()),
            };
        let is_shared = |pattern: &String| !pattern.contains("%r") && !pattern.contains("%R");
        let is_one = patterns[0] == patterns[1] && !patterns.iter().flatten().any(|it| it.contains("%s"));
        if job.policy.directory.is_some() && (is_one || patterns.iter().flatten().any(is_shared)) {
            return Err(Error::usage("a file that several streams share cannot go back with the job")
                .help("give each its own, as in -outfile-pattern out.%r, or redirect mpiexec's output"));
        }
        let is_shown = self.copies.unwrap_or(is_four && self.patterns == [None, None]);
        (shown.output, shown.file_names) = (Some(directory), Some(FileNames { patterns, is_shown }));
        Ok(())
    }
}
