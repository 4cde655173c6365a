//! Plays the ranks' parent: starts one rank, talks to it, saves it, kills it and restores it.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use netvirt::Resolver;
use rankrun_freeze::{Error, Frozen, LocalFiles, Pid, Restored, Waits};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{WaitOptions, waitpid};
use snapshot::storage::Directory;
use snapshot::{Catalog, Compression, Lock, PartReader, PartWriter, Snapshot};

use crate::cluster::{self, barrier, gather, host};

pub const STDIN: u64 = 0;
pub const STDOUT: u64 = 1;

/// Whether this case's jobs run behind the shield.
pub static IS_SHIELDED: AtomicBool = AtomicBool::new(false);

fn new_waits() -> Waits {
    let waits = Waits::default();
    waits.shield().set(IS_SHIELDED.load(Relaxed));
    waits
}

pub struct Job {
    pub rank: Pid,
    /// Our ends of its streams, by label.
    pub ours: Vec<(u64, OwnedFd)>,
    pub private: Vec<PathBuf>,
    /// Its files in shared memory and its POSIX queues.
    pub made: Vec<PathBuf>,
    pub restored: Option<Restored>,
    pub resolver: Option<SocketAddr>,
    pub waits: Waits,
    /// The connections to the outside, at the last snapshot.
    pub outside: RefCell<Vec<String>>,
}

/// Builds one of `tests/programs` into the working directory.
pub fn compile(name: &str) -> Command {
    let program = std::env::current_dir().unwrap().join(name);
    if !program.exists() {
        let source = Path::new("../programs").join(name).with_extension("c");
        let built =
            Command::new("cc").args(["-Wall", "-Werror", "-pthread", "-o", name]).arg(source).status();
        assert!(built.unwrap().success());
    }
    Command::new(program)
}

impl Job {
    /// Starts a rank, and waits until it is ready for its first snapshot.
    pub fn start(command: Command) -> Self {
        let mut job = Self::spawn(command);
        job.expect("ready");
        job
    }

    #[allow(clippy::zombie_processes, reason = "it is reaped by its pid")]
    pub fn spawn(mut command: Command) -> Self {
        let ((its_stdin, stdin), (stdout, its_stdout)) = (io::pipe().unwrap(), io::pipe().unwrap());
        command.stdin(its_stdin).stderr(its_stdout.try_clone().unwrap()).stdout(its_stdout).process_group(0);
        let rank = Pid::from_child(&command.spawn().unwrap());
        let ours = vec![(STDIN, stdin.into()), (STDOUT, stdout.into())];
        let waits = new_waits();
        waits.shield().cover(rank);
        Self {
            rank,
            ours,
            private: Vec::new(),
            made: Vec::new(),
            restored: None,
            resolver: None,
            waits,
            outside: RefCell::default(),
        }
    }

    pub fn end(&self, label: u64) -> File {
        self.ours.iter().find(|(one, _)| *one == label).unwrap().1.try_clone().unwrap().into()
    }

    #[allow(clippy::unbuffered_bytes, reason = "what follows the line must stay in the pipe")]
    pub fn line(&mut self) -> String {
        while !self.has_spoken_within(1) {}
        self.end(STDOUT)
            .bytes()
            .map(|byte| char::from(byte.unwrap()))
            .take_while(|&one| one != '\n')
            .collect()
    }

    /// Whether it has printed something or ended, within so many milliseconds.
    pub fn has_spoken_within(&self, milliseconds: u32) -> bool {
        let (stdout, tick) = (self.end(STDOUT), Timespec { tv_sec: 0, tv_nsec: 1_000_000 });
        (0..milliseconds).any(|_| {
            while self.waits.shield().is_up()
                && let Ok(Some((thread, status))) = rustix::process::wait(WaitOptions::NOHANG)
            {
                if status.stopped() {
                    self.waits.note_stop(thread, status.as_raw());
                }
            }
            self.waits.serve();
            poll(&mut [PollFd::new(&stdout, PollFlags::IN)], Some(&tick)) == Ok(1)
        })
    }

    #[track_caller]
    pub fn expect(&mut self, line: &str) {
        assert_eq!(self.line(), line);
    }

    pub fn proceed(&mut self) {
        self.end(STDIN).write_all(b"\n").unwrap();
    }

    /// Waits until it has stopped itself with a signal.
    pub fn await_stop(&self) {
        assert!(waitpid(Some(self.rank), WaitOptions::UNTRACED).unwrap().unwrap().1.stopped());
    }

    /// Lets it pass its last snapshot, and requires it to end well with nothing more to say.
    #[track_caller]
    pub fn finish(mut self) {
        self.proceed();
        let status = loop {
            self.waits.serve();
            match rustix::process::wait(WaitOptions::NOHANG).unwrap() {
                Some((thread, status)) if status.stopped() => self.waits.note_stop(thread, status.as_raw()),
                Some((process, status)) if process == self.rank => break status,
                _ => std::thread::sleep(Duration::from_millis(1)),
            }
        };
        kill_all();
        assert_eq!(io::read_to_string(self.end(STDOUT)).unwrap(), "");
        assert_eq!(status.exit_status(), Some(0), "{status:?}");
    }

    pub fn stop(&self) -> Result<Frozen, Error> {
        Frozen::stop(&[(0, self.rank)], self.restored.as_ref(), false, &self.waits)
    }

    /// Takes a snapshot. The job runs on.
    pub fn save(&self) -> Result<Snapshot, Error> {
        self.capture(&self.stop()?)
    }

    /// Takes a snapshot and kills the job before it can run again.
    pub fn save_and_kill(self) -> Snapshot {
        let frozen = self.stop().unwrap();
        let snapshot = self.capture(&frozen).unwrap();
        kill_frozen(frozen);
        snapshot
    }

    pub fn restart(self) -> Self {
        let private = self.private.clone();
        Self { private, ..Self::restore(&self.save_and_kill()).unwrap() }
    }

    pub fn restore(snapshot: &Snapshot) -> Result<Self, Error> {
        let part = part_of(snapshot);
        rankrun_freeze::check(&part)?.unusable.pop().map_or(Ok(()), |(_, error)| Err(error))?;
        let resolver = Resolver::new(&part, TcpListener::bind((cluster::address(), 0)).unwrap())?;
        let resolvers = gather(resolver.info());
        let mut restored =
            rankrun_freeze::restore(&part, resolver, &resolvers, b"secret", None, &mut |_, _| {})?;
        barrier();
        let waits = new_waits();
        restored.release(&waits);
        let (rank, ours) = (restored.ranks[0].1, std::mem::take(&mut restored.ours));
        Ok(Self {
            rank,
            ours,
            private: Vec::new(),
            made: restored.made.clone(),
            restored: Some(restored),
            resolver: Some(resolvers[host() as usize].address()),
            waits,
            outside: RefCell::default(),
        })
    }

    pub fn capture(&self, frozen: &Frozen) -> Result<Snapshot, Error> {
        let ours: Vec<_> = self.ours.iter().map(|(label, end)| (*label, end.as_fd())).collect();
        barrier();
        let mut ends = frozen.settle(&ours)?;
        ends.closing = rankrun_freeze::closing_connections();
        let pairings = netvirt::pair(&(0..).zip(gather(ends)).collect())?;
        let catalog = Catalog::new(Directory::create(format!("snapshots-{}", host()).as_ref())?);
        let pending = Lock::take(&catalog)?.begin()?;
        let mut part = PartWriter::create(catalog.storage().clone(), pending.seq(), 0, Compression::None)?;
        let files =
            LocalFiles { private: self.private.clone(), made: self.made.clone(), ..LocalFiles::default() };
        self.outside.replace(frozen.capture(&ours, &files, &pairings[&host()], &mut part, &mut |_, _| {})?);
        barrier();
        Ok(pending.commit(1, vec![part.finish(&mut |_, _| {})?], Vec::new())?)
    }
}

pub fn part_of(snapshot: &Snapshot) -> PartReader {
    snapshot.part(&snapshot.manifest.parts[0]).unwrap()
}

pub fn kill_frozen(frozen: Frozen) {
    frozen.kill();
    kill_all();
}

pub fn kill_all() {
    assert_eq!(sys::family::kill_descendants(&[], Duration::from_secs(20)), []);
}

pub fn has_no_children() -> bool {
    sys::family::children(rustix::process::getpid()).is_empty()
}
