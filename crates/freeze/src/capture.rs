//! Turns a stopped job into an image, leaving the job as it was.

use std::collections::BTreeSet;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use netvirt::{HostConnections, Pairing, Translations};
use snapshot::PartWriter;
use sys::family::is_dead;
use sys::ipc::QUEUE_DIRECTORY;
use sys::maps::{self, Map};
use sys::memory::Memory;

use crate::blobs::BlobQueue;
use crate::descriptor::limit::{RaisedLimit, require_room};
use crate::descriptor::{Inventory, Table};
use crate::error::{During, Error, Result};
use crate::files::collector::FileCollector;
use crate::files::private::PrivateDirectories;
use crate::files::stored::SHARED_MEMORY;
use crate::files::temporary::MadeFiles;
use crate::frozen::Frozen;
use crate::host::{HostRecord, HostView};
use crate::image::{Image, Living, Process, State};
use crate::ipc::SystemV;
use crate::ipc::objects::Ownership;
use crate::ipc::posix_queue::Queue;
use crate::memory::AddressSpace;
use crate::memory::sysv::SegmentCollector;
use crate::memory::vdso::{SavedVdso, Vdso};
use crate::process::ids::ProcessIds;
use crate::process::{Execution, zombie};
use crate::remote::Remote;
use crate::stopped::{StoppedProcess, StoppedThread};

/// The files of a job's that only its host has.
#[derive(Clone, Debug, Default)]
pub struct LocalFiles {
    /// Directories that are saved whole, and that a restore replaces whole.
    pub private: Vec<PathBuf>,
    /// Directories for temporary files. A small file there that the job has open is made again where it is missing.
    pub temporary: Vec<PathBuf>,
    /// What the job has made there and in `/dev/shm`, and its POSIX queues as paths in `/dev/mqueue`, whether open or not.
    pub made: Vec<PathBuf>,
}

/// The state of one capture, while it visits the living processes in turn.
struct Capture<'a> {
    files: FileCollector,
    segments: SegmentCollector,
    blobs: BlobQueue,
    ownership: Ownership<'a>,
    /// How many living processes have yet to be visited.
    unvisited: usize,
    /// The job's POSIX queues that no process has open.
    closed_queues: BTreeSet<&'a PathBuf>,
    /// These four are the same for all processes, so the first is asked.
    queues: Vec<Queue>,
    view: Option<HostView>,
    vdso: Option<SavedVdso>,
    system_v: SystemV,
}

/// A process's ids, and its descriptors unless it is a zombie.
type Listed = (ProcessIds, Option<Table>);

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
        let settle = |translations: Translations| self.inventory(ours)?.0.settle(&translations.aliases);
        self.unless_killed(self.translations().and_then(settle))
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
        self.unless_killed(self.translations().and_then(|translations| {
            let mut outside = Vec::new();
            let (image, blobs) = self.describe(ours, files, &translations, pairing, &mut outside)?;
            blobs.write(part, progress)?;
            translations.addresses.write(pairing.host(), part)?;
            image.write(part).map(|()| outside)
        }))
    }

    /// Replaces any outcome by "not now" if a process has been killed meanwhile.
    fn unless_killed<T>(&self, outcome: Result<T>) -> Result<T> {
        match self.processes().iter().find(|process| !process.is_zombie() && is_dead(process.pid())) {
            Some(killed) => Err(Error::not_now(format_args!("{killed} was killed while it was being saved"))),
            None => outcome,
        }
    }

    fn translations(&self) -> Result<Translations> {
        let translations = match self.init() {
            Some(init) => init.translations()?,
            None => Translations::identity()?,
        };
        if translations.holds_connection {
            return Err(Error::not_now("a rank is in the middle of accepting a TCP connection"));
        }
        Ok(translations)
    }

    fn inventory(&self, ours: &[(u64, BorrowedFd)]) -> Result<(Inventory, Vec<Listed>)> {
        let (mut inventory, mut listed) = (Inventory::default(), Vec::new());
        for process in self.processes() {
            let action = format!("save {process}");
            let ids = ProcessIds::capture(process).during(&action)?;
            let table = if process.is_zombie() {
                None
            } else {
                self.require_unconfined(process).during(&action)?;
                Some(inventory.add_process(process, ids.pid).during(&action)?)
            };
            listed.push((ids, table));
        }
        inventory.add_ours(ours)?;
        Ok((inventory, listed))
    }

    /// Makes the image, and lists the blobs that go with it. Writes nothing.
    fn describe(
        &self,
        ours: &[(u64, BorrowedFd)],
        local: &LocalFiles,
        translations: &Translations,
        pairing: &Pairing,
        outside: &mut Vec<String>,
    ) -> Result<(Image, BlobQueue)> {
        let mut files = FileCollector::new(local.temporary.clone());
        let private = PrivateDirectories::capture(&local.private, files.stored())?;
        let (inventory, listed) = self.inventory(ours)?;
        let open = inventory.count();
        let (mut descriptions, masters) =
            inventory.capture(&translations.aliases, pairing, &mut files, outside)?;

        let (mut closed_queues, made): (BTreeSet<_>, BTreeSet<_>) =
            local.made.iter().partition(|path| path.starts_with(QUEUE_DIRECTORY));
        descriptions.queues.iter().filter_map(Queue::path).for_each(|open| _ = closed_queues.remove(&open));

        let pids = Vec::from_iter(listed.iter().map(|(ids, _)| ids.pid));
        let mut capture = Capture {
            files,
            segments: SegmentCollector::default(),
            blobs: BlobQueue::default(),
            ownership: Ownership { pids: &pids, is_alone: self.init().is_some() },
            unvisited: self.processes().iter().filter(|process| !process.is_zombie()).count(),
            closed_queues,
            queues: Vec::new(),
            view: None,
            vdso: None,
            system_v: SystemV::default(),
        };
        let mut processes = Vec::<Process>::new();
        for (process, (mut ids, table)) in self.processes().iter().zip(listed) {
            ids.note_terminal(process, &masters)?;
            let parent = process
                .parent()
                .and_then(|at| Some((processes[at].memory()?, Memory(self.processes()[at].pid()))));
            let state = match table {
                Some(table) => capture.visit(process, ids.pid, table, parent).map(State::Living),
                None => zombie::wait_status(process).map(|wait_status| State::Zombie { wait_status }),
            };
            let state = state.during(format_args!("save {process}"))?;
            processes.push(Process { ids, is_suspended: self.stays_suspended(process), state });
        }

        let Capture { files, segments, mut blobs, queues, view, vdso, system_v, .. } = capture;
        descriptions.queues.extend(queues);
        let (kept, mut stored) = files.finish();
        let (shared_memory, temporary): (BTreeSet<_>, BTreeSet<_>) =
            made.into_iter().partition(|path: &&PathBuf| path.starts_with(SHARED_MEMORY));
        shared_memory.iter().try_for_each(|path| stored.add_shared(path))?;
        let made = MadeFiles::capture(temporary, &kept, &mut stored);
        let stored = stored.finish(&mut blobs)?;
        require_room(open + stored.len() + kept.count_mapped())?;
        let living =
            Vec::from_iter(self.processes().iter().filter(|it| !it.is_zombie()).map(StoppedProcess::pid));
        let (host, segments) = (HostRecord::capture(view, vdso, &living)?, segments.finish(&mut blobs));
        Ok((Image { host, processes, descriptions, kept, stored, made, private, segments, system_v }, blobs))
    }

    /// Whether a signal has stopped a process, but not its rank. A rank that is stopped has been suspended by the
    /// user, and comes back running with all its descendants.
    fn stays_suspended(&self, process: &StoppedProcess) -> bool {
        let is_its_rank =
            |other: &&StoppedProcess| other.rank() == process.rank() && other.parent().is_none();
        process.is_suspended()
            && !self.processes().iter().filter(is_its_rank).any(StoppedProcess::is_suspended)
    }
}

impl Capture<'_> {
    /// Asks a living process all that `/proc` does not show. `known_as` is its pid as it knows it.
    fn visit(
        &mut self,
        process: &StoppedProcess,
        known_as: i32,
        descriptors: Table,
        parent: Option<(&AddressSpace, Memory)>,
    ) -> Result<Box<Living>> {
        let maps = maps::list_in_detail(process.pid())?;
        with_leader(process, &maps, |leader| {
            if self.view.is_none() {
                // Before the clocks are read, so that the copy holds no later time than a restart goes on from.
                self.vdso = Some(SavedVdso::capture(&Vdso::find(&maps)?, leader).during("copy its vDSO")?);
                self.view = Some(HostView::capture(leader)?);
                self.system_v = SystemV::capture(process, leader, &self.ownership)?;
                for path in &self.closed_queues {
                    let queue = Queue::capture_closed(path, leader);
                    self.queues.extend(queue.during(format_args!("save {}", path.display()))?);
                }
            }
            let (memory, pages) = AddressSpace::capture(
                process,
                known_as,
                &maps,
                leader,
                parent,
                &mut self.files,
                &mut self.segments,
            )?;
            self.blobs.append(pages);
            self.unvisited -= 1;
            if self.unvisited == 0 {
                self.segments
                    .note_detached(process, leader, &self.ownership)
                    .during("list System V segments")?;
            }
            let execution = Execution::capture(process, leader)?;
            Ok(Box::new(Living {
                memory,
                descriptors,
                execution,
                adjustments: self.system_v.adjustments_of(leader),
            }))
        })
    }
}

/// Lends `ask` a living process's leader to make calls with, and leaves the process as it was.
fn with_leader<T>(
    process: &StoppedProcess,
    maps: &[Map],
    ask: impl FnOnce(&Remote) -> Result<T>,
) -> Result<T> {
    let gadget = Vdso::find(maps)?.gadget(Memory(process.pid()))?;
    let mut leader = Remote::new(process.threads()[0].tracee(), gadget)?;
    leader.map_scratch(None).during("borrow some memory in it")?;
    let answer = ask(&leader);
    leader.unmap_scratch()?;
    // Resuming does this too, but we might be killed before then, and ranks may be meant to survive us.
    process.threads().iter().try_for_each(StoppedThread::put_back)?;
    answer
}
