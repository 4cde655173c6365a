//! The `/proc` of a restarted job where the kernel refuses it a real one: links into the machine's.
//!
//! The machine's `/proc` knows the job's processes and threads by their *outer* ids, and the job knows them by
//! their *inner* ones. [`sys::namespace::start_init`] lays out what does not depend on ids; this adds the rest:
//!
//! ```text
//! /proc/INNER           -> /proc/.host/OUTER
//! /proc/.threads/INNER  -> /proc/.host/OUTER/task/OUTER
//! ```
//!
//! An image holds only the paths that a real `/proc` would have, so it can be restarted with either kind.

use std::collections::HashMap;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::process::Pid;
use sys::namespace::HOST_PROC;
use sys::status::Status;

const THREADS: &str = "/proc/.threads";

/// A `/proc` that is made of links.
pub struct ProcLinks {
    /// The way to the root directory of a process of the job.
    root: PathBuf,
}

impl ProcLinks {
    /// The links of this process, which is inside the job's namespaces. `None` if its `/proc` is real.
    pub fn own() -> Option<Self> {
        Self::under("/".into())
    }

    /// The links of a process of the job, as seen from outside its namespaces.
    pub fn of(process: Pid) -> Option<Self> {
        Self::under(format!("/proc/{process}/root").into())
    }

    fn under(root: PathBuf) -> Option<Self> {
        Some(Self { root }).filter(|links| links.reach(HOST_PROC).exists())
    }

    /// Links every process and thread that shares a pid namespace with `member`, an entry of the machine's
    /// `/proc`, and unlinks those that have gone.
    pub fn refresh(&self, member: &str) -> io::Result<()> {
        let namespace_of = |process: &Path| fs::read_link(self.reach(process).join("ns/pid"));
        let ours = namespace_of(&Path::new(HOST_PROC).join(member))?;
        let (mut processes, mut threads) = (HashMap::new(), HashMap::new());
        let inner = |outer: PathBuf| Some((inner_id(&self.reach(&outer))?, outer));
        // Any of them may end meanwhile, and other users' namespaces cannot be read.
        for (_, process) in self.numbered(Path::new(HOST_PROC))? {
            if namespace_of(&process).is_ok_and(|theirs| theirs == ours) {
                let tasks = self.numbered(&process.join("task")).unwrap_or_default();
                threads.extend(tasks.into_iter().filter_map(|(_, thread)| inner(thread)));
                processes.extend(inner(process));
            }
        }
        fs::create_dir_all(self.reach(THREADS))?;
        self.relink(Path::new("/proc"), processes)?;
        self.relink(Path::new(THREADS), threads)
    }

    /// The process that a thread belongs to, both by their inner ids. Links them if they are new, so it must
    /// be called from inside the namespaces.
    pub fn admit(&self, thread: Pid) -> Option<Pid> {
        let linked = || {
            let status = Status::in_directory(self.reach(THREADS).join(thread.to_string())).ok()?;
            // An outer id may have been given to another thread since.
            let is_the_same = status.number("NSpid")? == thread.as_raw_pid();
            Pid::from_raw(status.number("NStgid")?).filter(|_| is_the_same)
        };
        linked().or_else(|| self.refresh("self").ok().and_then(|()| linked()))
    }

    /// Leaves the links that are right alone, since the job may be following them.
    fn relink(&self, directory: &Path, mut wanted: HashMap<i32, PathBuf>) -> io::Result<()> {
        for (id, link) in self.numbered(directory)? {
            let link = self.reach(link);
            if wanted.get(&id) == Some(&fs::read_link(&link)?) {
                wanted.remove(&id);
            } else {
                fs::remove_file(link)?;
            }
        }
        let directory = self.reach(directory);
        wanted.into_iter().try_for_each(|(id, target)| symlink(target, directory.join(id.to_string())))
    }

    /// The entries of one of the job's directories whose names are ids.
    fn numbered(&self, directory: &Path) -> io::Result<Vec<(i32, PathBuf)>> {
        let names = fs::read_dir(self.reach(directory))?.flatten().map(|entry| entry.file_name());
        Ok(names.filter_map(|name| Some((name.to_str()?.parse().ok()?, directory.join(name)))).collect())
    }

    /// How we reach what the job calls `path`.
    fn reach(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
    }
}

/// What a real `/proc` would call a file that the job has open. Other paths are returned as they are.
pub fn portable(shown_as: &Path) -> PathBuf {
    let Ok(rest) = shown_as.strip_prefix(HOST_PROC) else { return shown_as.to_owned() };
    let (mut outer, mut inner) = (PathBuf::from("/proc"), PathBuf::from("/proc"));
    for (depth, name) in rest.iter().enumerate() {
        let may_be_id = depth == 0 || depth == 2 && outer.ends_with("task");
        outer.push(name);
        match may_be_id.then(|| inner_id(&outer)).flatten() {
            Some(id) => inner.push(id.to_string()),
            None => inner.push(name),
        }
    }
    inner
}

/// The path by which a restored process reaches what a real `/proc` calls `path`.
pub fn local(path: &Path, process: Pid) -> PathBuf {
    let within_task = || {
        let mut names = path.strip_prefix("/proc").ok()?.iter();
        (names.nth(1)? == "task" && !names.as_path().as_os_str().is_empty()).then_some(names.as_path())
    };
    match within_task() {
        Some(rest) if ProcLinks::of(process).is_some() => Path::new(THREADS).join(rest),
        _ => path.to_owned(),
    }
}

/// The id by which the process or thread with this directory knows itself.
fn inner_id(directory: &Path) -> Option<i32> {
    Status::in_directory(directory).ok()?.number("NSpid")
}
