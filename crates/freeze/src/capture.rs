//! Turns a stopped job into an image, leaving the job as it was.

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use netvirt::Translations;
use netvirt::{HostConnections, Pairing};
use rustix::process::Pid;
use snapshot::PartWriter;
use sys::family::is_dead;
use sys::maps::{self, Map};
use sys::memory::Memory;

use crate::bulk::Bulk;
use crate::descriptor::{Census, RaisedLimit, Table, require_room};
use crate::error::{During, Error, Result};
use crate::files::kept::{KeptFiles, Use};
use crate::files::private::PrivateDirectories;
use crate::files::stored::Store;
use crate::files::temporary;
use crate::host::{Host, View};
use crate::image::{Image, Living, Process, State};
use crate::ipc::{Ownership, SystemV};
use crate::memory::AddressSpace;
use crate::memory::sysv::Segments;
use crate::memory::vdso::Vdso;
use crate::process::family::{self, Kinship};
use crate::process::{self, Execution};
use crate::remote::Remote;
use crate::stop::{Frozen, Stopped, StoppedThread};

/// What processes have in common, gathered as each is captured.
#[derive(Default)]
pub(crate) struct Shared {
    pub kept: KeptFiles,
    pub store: Store,
    pub segments: Segments,
    pub bulk: Bulk,
    /// Describes each connection that leaves the job.
    pub outside: Vec<String>,
    view: Option<View>,
    temporary: Vec<PathBuf>,
}

/// The files of a job's that only its host has.
#[derive(Clone, Debug, Default)]
pub struct LocalFiles {
    /// Directories that are saved whole, and that a restore replaces whole.
    pub private: Vec<PathBuf>,
    /// Directories for temporary files. A small file there that the job has open is made again where it is missing.
    pub temporary: Vec<PathBuf>,
    /// What the job has made in `/dev/shm`, whether or not it is open.
    pub shared_memory: Vec<PathBuf>,
}

impl Shared {
    /// Notes a file that stays where it is.
    pub fn keep(&mut self, process: Pid, path: &Path, used: Use) -> Result<()> {
        let is_new = !self.kept.contains(path);
        self.kept.note(path, used)?;
        // Programs and libraries are large, and the same in every snapshot.
        let is_wanted =
            is_new && used != Use::Mapped && temporary::wants_copy(process, path, &self.temporary);
        if is_wanted && self.store.add_copy(path) {
            self.kept.note_copy(path);
        }
        Ok(())
    }
}

/// A process, with its descriptors unless it is dead.
type Member<'a> = (&'a Stopped, Kinship, Option<Table>);

impl Frozen {
    /// Brings the bytes in this host's TCP connections to rest, and lists the connections that leave it, for
    /// [`pair`](netvirt::pair). Every host must have stopped, and all must do this at the same time: each makes
    /// room for what the others still have to send. Gives up on bytes that have not moved for a second.
    ///
    /// `ours` are the caller's ends of the job's pipes, terminals and sockets, its listeners included. Nobody
    /// may use them from now until the capture has returned. Read terminals empty first: one that holds more
    /// than 4000 bytes cannot be saved.
    pub fn settle(&self, ours: &[(u64, BorrowedFd)]) -> Result<HostConnections> {
        let _limit = RaisedLimit::new();
        self.unless_killed(self.addresses().and_then(|report| self.census(ours)?.0.settle(&report.aliases)))
    }

    /// Writes the job into `part`. Whatever the outcome, the job stays stopped and can be resumed. No host
    /// may resume until all have returned from this.
    ///
    /// `ours` are the same as for [`settle`](Self::settle); a restore hands back new ones under the same
    /// labels. `progress` is told how many bytes are done, and of how many. Returns who is connected to what
    /// outside the job.
    pub fn capture(
        &self,
        ours: &[(u64, BorrowedFd)],
        files: &LocalFiles,
        pairing: &Pairing,
        part: &mut PartWriter,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Vec<String>> {
        let _limit = RaisedLimit::new();
        self.unless_killed(self.addresses().and_then(|report| {
            let (image, bulk, outside) = self.describe(ours, files, &report, pairing)?;
            bulk.write(part, progress)?;
            report.addresses.write(pairing.host(), part)?;
            image.write(part).map(|()| outside)
        }))
    }

    /// Whatever else went wrong, or even if nothing seemed to, a death is the reason to give.
    fn unless_killed<T>(&self, outcome: Result<T>) -> Result<T> {
        match self.processes.iter().find(|process| !process.threads.is_empty() && is_dead(process.pid)) {
            Some(killed) => Err(Error::not_now(format_args!("{killed} was killed while it was being saved"))),
            None => outcome,
        }
    }

    fn addresses(&self) -> Result<Translations> {
        let report = match &self.supervisor {
            Some(init) => init.translations()?,
            None => Translations::identity()?,
        };
        if report.holds_connection {
            return Err(Error::not_now("a rank is in the middle of accepting a TCP connection"));
        }
        Ok(report)
    }

    fn census(&self, ours: &[(u64, BorrowedFd)]) -> Result<(Census, Vec<Member<'_>>)> {
        let (mut census, mut members) = (Census::default(), Vec::new());
        for process in &self.processes {
            let action = format!("save {process}");
            let kinship = Kinship::capture(process).during(&action)?;
            let table = if process.threads.is_empty() {
                None
            } else {
                process::require_unconfined(process, self.home, self.is_filtered).during(&action)?;
                Some(census.add_process(process, kinship.pid).during(&action)?)
            };
            members.push((process, kinship, table));
        }
        census.add_ours(ours)?;
        Ok((census, members))
    }

    fn describe(
        &self,
        ours: &[(u64, BorrowedFd)],
        files: &LocalFiles,
        addresses: &Translations,
        pairing: &Pairing,
    ) -> Result<(Image, Bulk, Vec<String>)> {
        let mut shared =
            Shared { store: Store::new(), temporary: files.temporary.clone(), ..Shared::default() };
        let private = PrivateDirectories::capture(&files.private, &mut shared.store)?;
        let (census, members) = self.census(ours)?;
        let held = census.count();
        let descriptions = census.capture(&addresses.aliases, pairing, &mut shared)?;

        let mut processes = Vec::<Process>::new();
        for (process, mut kinship, table) in members {
            kinship.note_terminal(process, &descriptions)?;
            let parent =
                process.parent.and_then(|at| Some((processes[at].memory()?, Memory(self.processes[at].pid))));
            let state = match table {
                Some(table) => {
                    capture_living(process, kinship.pid, table, parent, &mut shared).map(State::Living)
                }
                None => family::wait_status(process).map(|wait_status| State::Zombie { wait_status }),
            };
            // A job that its user has suspended as a whole is to run again.
            let is_running = |rank| {
                !self.processes.iter().any(|it| it.rank == rank && it.parent.is_none() && it.is_suspended)
            };
            let is_suspended = process.is_suspended && is_running(process.rank);
            processes.push(Process {
                kinship,
                is_suspended,
                state: state.during(format_args!("save {process}"))?,
            });
        }

        let Shared { kept, mut store, mut segments, mut bulk, outside, view, .. } = shared;
        files.shared_memory.iter().try_for_each(|path| store.add_shared(path))?;
        let mut system_v = SystemV::default();
        if let Some(any) = self.processes.iter().find(|process| !process.threads.is_empty()) {
            let pids: Vec<_> = processes.iter().map(|process| process.kinship.pid).collect();
            let ownership = Ownership { pids: &pids, is_alone: self.supervisor.is_some() };
            system_v = interrogate(any, &maps::list(any.pid)?, |leader| {
                segments
                    .note_detached(any, leader, &pids, ownership.is_alone)
                    .during("list System V segments")?;
                SystemV::capture(any, leader, &ownership)
            })?;
        }
        for (process, saved) in
            self.processes.iter().zip(&mut processes).filter(|_| system_v.has_semaphores())
        {
            if let State::Living(living) = &mut saved.state {
                let ask = |leader: &Remote| Ok(system_v.adjustments_of(leader));
                living.adjustments = interrogate(process, &maps::list(process.pid)?, ask)?;
            }
        }
        let stored = store.finish(&mut bulk)?;
        require_room(held + stored.len() + kept.count_mapped())?;
        segments.add_contents(&mut bulk);
        Ok((
            Image {
                host: Host::capture(view)?,
                processes,
                descriptions,
                kept,
                stored,
                private,
                segments,
                system_v,
            },
            bulk,
            outside,
        ))
    }
}

fn capture_living(
    process: &Stopped,
    known_as: i32,
    descriptors: Table,
    parent: Option<(&AddressSpace, Memory)>,
    shared: &mut Shared,
) -> Result<Box<Living>> {
    let maps = maps::list_in_detail(process.pid)?;
    interrogate(process, &maps, |leader| {
        if shared.view.is_none() {
            shared.view = Some(View::capture(leader)?);
        }
        let memory = AddressSpace::capture(process, known_as, &maps, leader, parent, shared)?;
        Ok(Box::new(Living {
            memory,
            descriptors,
            execution: Execution::capture(process, leader)?,
            adjustments: Vec::new(),
        }))
    })
}

/// Lends `ask` a living process's leader, and leaves the process as it was.
fn interrogate<T>(process: &Stopped, maps: &[Map], ask: impl FnOnce(&Remote) -> Result<T>) -> Result<T> {
    let gadget = Vdso::find(maps)?.gadget(Memory(process.pid))?;
    let mut leader = Remote::new(process.threads[0].tracee, gadget)?;
    leader.map_scratch(None).during("borrow some memory in it")?;
    let answer = ask(&leader);
    leader.unmap_scratch()?;
    // Resuming does this too, but we might be killed before then, and ranks may be meant to survive us.
    process.threads.iter().try_for_each(StoppedThread::put_back)?;
    answer
}
