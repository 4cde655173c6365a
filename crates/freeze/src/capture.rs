//! Turns a stopped job into an image, leaving the job as it was.

use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use snapshot::PartWriter;
use sys::maps::{self, Map};

use crate::address::Memory;
use crate::bulk::Bulk;
use crate::descriptor::{Census, RaisedLimit, Table};
use crate::error::{During, Error, Result};
use crate::files::kept::KeptFiles;
use crate::files::private::PrivateDirectories;
use crate::files::stored::Store;
use crate::host::{Host, View};
use crate::image::{Image, Living, Process, State};
use crate::memory::AddressSpace;
use crate::memory::sysv::Segments;
use crate::memory::vdso::Vdso;
use crate::network::cut::{Ends, Pairing};
use crate::network::door::Door;
use crate::network::supervisor::{Control, Report};
use crate::process::family::{self, Kinship};
use crate::process::{self, Execution};
use crate::remote::Remote;
use crate::stop::{Frozen, Stopped, StoppedThread, is_dead};

/// What processes have in common, gathered as each is captured.
#[derive(Default)]
pub(crate) struct Shared {
    pub kept: KeptFiles,
    pub store: Store,
    pub segments: Segments,
    pub bulk: Bulk,
    view: Option<View>,
}

/// A process, with its descriptors unless it is dead.
type Member<'a> = (&'a Stopped, Kinship, Option<Table>);

impl Frozen {
    /// Brings the bytes in this host's TCP connections to rest, and lists the connections that leave it, for
    /// [`pair`](crate::pair). Every host must have stopped, and all must do this at the same time: each makes
    /// room for what the others still have to send. Gives up on bytes that have not moved for a second.
    ///
    /// `ours` are the caller's ends of the job's pipes, terminals and sockets, its listeners included. Nobody
    /// may use them from now until the capture has returned. Read terminals empty first: one that holds more
    /// than 4000 bytes cannot be saved.
    pub fn settle(&self, ours: &[(u64, BorrowedFd)]) -> Result<Ends> {
        let _limit = RaisedLimit::new();
        self.unless_killed(self.addresses().and_then(|report| self.census(ours)?.0.settle(&report.aliases)))
    }

    /// Writes the job into `part`. Whatever the outcome, the job stays stopped and can be resumed. No host
    /// may resume until all have returned from this.
    ///
    /// `ours` are the same as for [`settle`](Self::settle); a restore hands back new ones under the same
    /// labels. `private_dirs` are saved whole, and a restore replaces them whole. `progress` is told how many
    /// bytes are done, and of how many.
    pub fn capture(
        &self,
        ours: &[(u64, BorrowedFd)],
        private_dirs: &[PathBuf],
        pairing: &Pairing,
        part: &mut PartWriter,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<()> {
        let _limit = RaisedLimit::new();
        self.unless_killed(self.addresses().and_then(|report| {
            let (image, bulk) = self.describe(ours, private_dirs, &report, pairing)?;
            bulk.write(part, progress)?;
            Door::describe(pairing.host, &report.homes, part)?;
            image.write(part)
        }))
    }

    /// Whatever else went wrong, or even if nothing seemed to, a death is the reason to give.
    fn unless_killed<T>(&self, outcome: Result<T>) -> Result<T> {
        match self.processes.iter().find(|process| !process.threads.is_empty() && is_dead(process.pid)) {
            Some(killed) => Err(Error::not_now(format_args!("{killed} was killed while it was being saved"))),
            None => outcome,
        }
    }

    fn addresses(&self) -> Result<Report> {
        let report = self.supervisor.as_ref().map_or_else(Report::of_unmoved_ranks, Control::report)?;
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
        private_dirs: &[PathBuf],
        addresses: &Report,
        pairing: &Pairing,
    ) -> Result<(Image, Bulk)> {
        let mut shared = Shared { store: Store::new(), ..Shared::default() };
        let private = PrivateDirectories::capture(private_dirs, &mut shared.store)?;
        let (census, members) = self.census(ours)?;
        let descriptions = census.capture(&addresses.aliases, pairing, &mut shared)?;

        let mut processes = Vec::new();
        for (process, kinship, table) in members {
            let state = match table {
                Some(table) => capture_living(process, kinship.pid, table, &mut shared).map(State::Living),
                None => family::wait_status(process).map(|wait_status| State::Zombie { wait_status }),
            };
            processes.push(Process { kinship, state: state.during(format_args!("save {process}"))? });
        }

        let Shared { kept, store, mut segments, mut bulk, view } = shared;
        if let Some(any) = self.processes.iter().find(|process| !process.threads.is_empty()) {
            let pids: Vec<_> = processes.iter().map(|process| process.kinship.pid).collect();
            let note =
                |leader: &Remote| segments.note_detached(any, leader, &pids, self.supervisor.is_some());
            interrogate(any, &maps::list_in_detail(any.pid)?, note).during("list System V segments")?;
        }
        let stored = store.finish(&mut bulk)?;
        segments.add_contents(&mut bulk);
        Ok((
            Image { host: Host::capture(view)?, processes, descriptions, kept, stored, private, segments },
            bulk,
        ))
    }
}

fn capture_living(
    process: &Stopped,
    known_as: i32,
    descriptors: Table,
    shared: &mut Shared,
) -> Result<Box<Living>> {
    let maps = maps::list_in_detail(process.pid)?;
    interrogate(process, &maps, |leader| {
        if shared.view.is_none() {
            shared.view = Some(View::capture(leader)?);
        }
        let memory = AddressSpace::capture(process, known_as, &maps, leader, shared)?;
        Ok(Box::new(Living { memory, descriptors, execution: Execution::capture(process, leader)? }))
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
