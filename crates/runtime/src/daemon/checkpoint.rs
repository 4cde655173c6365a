//! The daemon's part in saving and restoring: it keeps its hands off the ranks' descriptors meanwhile, and
//! all that it knows of them goes into the snapshot as one value.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use bytes::Bytes;
use hub::protocol::{Cue, Sequel};
use plan::Rank;
use serde::{Deserialize, Serialize};
use wire::{Channel, Message, Problem, Report, Starter, Stream, Tag};

use super::host::{Host, cannot_serve, cannot_wire_up, read_order};
use super::mesh::Mesh;
use super::wire_up::WireUp;
use super::{input, library, output, wire_up};
use crate::checkpoint::{Answer, Reply, Setback, Step};
use crate::environment;
use crate::failure::problem;
use crate::keeper::{self, Request};

/// Frozen ranks have only so much to say, but strangers may keep the PMIx port busy.
const MAX_LAST_TURNS: usize = 256;

/// What a descriptor of the daemon's is. It is the top byte of the descriptor's label in a snapshot.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Output = 0,
    Input = 1,
    Client = 2,
    Listener = 3,
    Library = 4,
}

impl Kind {
    pub fn label(self, id: u64) -> u64 {
        (self as u64) << 56 | id
    }

    pub fn take(self, id: u64, ends: &mut Ends) -> io::Result<OwnedFd> {
        ends.remove(&self.label(id)).ok_or_else(|| io::Error::other("a socket is missing from the snapshot"))
    }
}

/// The descriptors of a restored job, by their labels.
pub(super) type Ends = BTreeMap<u64, OwnedFd>;

/// Part of the snapshot format.
#[derive(Serialize, Deserialize)]
struct State<W, H> {
    outputs: output::Saved,
    inputs: input::Saved,
    wire_up: W,
    library: Option<library::Saved<H>>,
}

impl Host {
    pub(super) fn pass_step(&mut self, payload: &[u8], mesh: &mut Mesh) -> Result<(), Problem> {
        let step = read_order(payload)?;
        let step = match self.spec.starter == Starter::Join {
            true => Step::confine(step, self.directory.as_deref(), self.recording.has_token()),
            false => Ok(step),
        };
        let step = match step {
            Ok(step) => step,
            Err(problem) => return self.pass_answer(Err(Setback::Failed(problem)), mesh),
        };
        let (mut record, mut door) = (Bytes::new(), Vec::new());
        match (&step, &self.wire_up) {
            (Step::Cue(cue), _) => {
                self.cue(cue.clone());
                return Ok(());
            }
            (Step::Record(recording), _) => {
                self.recording.begin(recording.clone(), self.keeper.pid());
                return Ok(());
            }
            (Step::SyncFiles, _) => {
                self.recording.sync_files();
                return Ok(());
            }
            (Step::Hurry, _) => {
                self.library.hub.hurry();
                return Ok(());
            }
            (Step::Pack(_), _) => record = wire::encode(&self.savers),
            (Step::EmptyPipes, _) => {
                self.empty_pipes();
                return self.pass_answer(Ok(Answer::Done), mesh);
            }
            (Step::Settle, Some(wire_up)) => {
                let ends = self
                    .outputs
                    .ends()
                    .chain(self.inputs.ends())
                    .chain(wire_up.ends())
                    .chain(self.library.ends());
                match ends
                    .map(|(label, end): (u64, BorrowedFd<'_>)| Ok((label, end.try_clone_to_owned()?)))
                    .collect::<io::Result<_>>()
                {
                    Ok(ends) => self.keeper.lend(ends),
                    Err(error) => {
                        return self.pass_answer(Err(Setback::of("cannot save the job", error)), mesh);
                    }
                }
            }
            (Step::Save(..), Some(wire_up))
                if wire_up.is_introducing() || self.library.hub.latecomer().is_some() =>
            {
                let why = self
                    .library
                    .hub
                    .latecomer()
                    .map_or("its ranks are in the middle of MPI_Init".into(), |rank| {
                        format!("rank {rank} keeps changing its hooks")
                    });
                let problem = problem("cannot save the job", why, "try again later");
                return self.pass_answer(Err(Setback::NotNow(problem)), mesh);
            }
            (Step::Save(..), Some(wire_up)) => {
                self.keeper.ask(&Request::SharedMemory(self.recording.shared_memory()));
                record = wire::encode(&State {
                    outputs: self.outputs.save(),
                    inputs: self.inputs.save(),
                    wire_up: wire_up.save(),
                    library: Some(self.library.save()),
                });
            }
            (Step::Examine(..), _) => match mesh.open_door() {
                Ok(listener) => door.push(listener.into()),
                Err(problem) => return self.pass_answer(Err(Setback::Failed(problem)), mesh),
            },
            (Step::Retire, _) => self.outputs.forget(),
            _ => {}
        }
        self.keeper.ask_with(&Request::Checkpoint(step, record), door);
        Ok(())
    }

    fn cue(&mut self, cue: Cue) {
        let is_awaited = cue != Cue::Resume(Sequel::Continue) && self.spec.host_of(self.me).is_some();
        let cue = match cue {
            // Whatever the launcher says, ranks write only here.
            Cue::Prepare(_) => Cue::Prepare(
                self.spec.saves_itself.then(|| self.keeper.session().join(keeper::SAVING).into()),
            ),
            cue => cue,
        };
        self.library.rehearsals += u64::from(cue == Cue::Count);
        if cue == Cue::Stow {
            self.savers = self.library.hub.cast();
        }
        // A rank that has ended, or has just added a hook, may not have been heard yet.
        self.library.catch_up();
        self.library.hub.cue(cue, is_awaited);
    }

    /// Takes all that the ranks have printed, with or without credit, where no image will hold their pipes.
    fn empty_pipes(&mut self) {
        for rank in self.spec.ranks_of(self.me).iter() {
            for _ in 0..MAX_LAST_TURNS {
                let before = self.outputs.sent();
                self.outputs.hurry(Stream(rank, Channel::Stdout));
                self.outputs.hurry(Stream(rank, Channel::Stderr));
                self.outputs.work();
                if self.outputs.sent() == before {
                    break;
                }
            }
        }
    }

    fn set_paused(&mut self, is_paused: bool) {
        (self.is_paused, self.library.is_paused) = (is_paused, is_paused);
    }

    pub(super) fn pass_answer(
        &mut self,
        answer: Result<Answer, Setback>,
        mesh: &mut Mesh,
    ) -> Result<(), Problem> {
        match answer {
            Ok(Answer::Frozen) => self.pause(mesh)?,
            Ok(Answer::Thawed) => {
                self.set_paused(false);
                return Ok(());
            }
            Ok(Answer::Woken) => self.library.is_paused = false,
            Ok(Answer::Released) => {
                self.set_paused(false);
                let (spec, host) = (&self.spec, self.spec.host_name(self.me));
                self.library.hub.repeat_fences();
                self.library.hub.release(|rank| {
                    let mut variables =
                        environment::inherited(spec, &spec.programs[spec.placement.program_of(rank)]);
                    variables.insert("RANKRUN_HOST".into(), (&host).into());
                    variables.into_iter().collect()
                });
                self.wire_up
                    .as_mut()
                    .map_or(Ok(()), |wire_up| wire_up.resume(mesh))
                    .map_err(cannot_wire_up)?;
                return Ok(());
            }
            _ => {}
        }
        // It follows the output, so the launcher has all that is not in the snapshot.
        self.speak(mesh)?;
        self.reply(answer, mesh);
        Ok(())
    }

    pub(super) fn reply(&self, answer: Result<Answer, Setback>, mesh: &mut Mesh) {
        let reply: Reply =
            (answer, self.wire_up.as_ref().map(WireUp::traffic).unwrap_or_default() + self.library.traffic());
        mesh.send_up(Message::new(Tag::REPORT, &Report::Checkpoint).carrying(wire::encode(&reply)).bulk());
    }

    /// Takes what the ranks wrote before they froze, as far as it can be sent, and then leaves them alone.
    fn pause(&mut self, mesh: &mut Mesh) -> Result<(), Problem> {
        for _ in 0..MAX_LAST_TURNS {
            let was_busy = self.outputs.catch_up()
                | self.library.catch_up()
                | self.wire_up.as_mut().is_some_and(WireUp::catch_up);
            self.speak(mesh)?;
            if !was_busy {
                break;
            }
        }
        self.set_paused(true);
        Ok(())
    }

    pub(super) fn restored(
        &mut self,
        record: &[u8],
        pids: Vec<(Rank, u32)>,
        mesh: &mut Mesh,
    ) -> Result<(), Problem> {
        let state: State<wire_up::Saved<pmi::Server>, hub::Hub> = wire::decode(record)
            .map_err(|error| problem("cannot read the daemon's state in the snapshot", error, ""))?;
        let mut ends = std::mem::take(&mut self.returned);
        self.set_paused(true);
        self.outputs.load(state.outputs, &mut ends).map_err(cannot_serve)?;
        self.inputs.load(state.inputs, &mut ends).map_err(cannot_serve)?;
        let wire_up = WireUp::load(self.spec.clone(), self.me, state.wire_up, &mut ends);
        let wire_up = self.wire_up.insert(wire_up.map_err(cannot_serve)?);
        if let Some(&(_, pid)) = pids.first() {
            wire_up.restored_as(pid);
        }
        state.library.map_or(Ok(()), |saved| self.library.load(saved, &mut ends)).map_err(cannot_serve)?;
        self.library.listen().map_err(cannot_serve)?;
        mesh.report(&Report::Started(pids));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_daemons_record_of_format_1_is_read() {
        let (_, part) = crate::sample::open();
        let state: State<wire_up::Saved<pmi::Server>, hub::Hub> =
            wire::decode(part.bytes("daemon").unwrap()).unwrap();
        assert!(wire::encode(&state).windows(12).any(|bytes| bytes == b"stored-value"));
        assert!(wire::encode(&state).windows(9).any(|bytes| bytes == b"hub-value"));
    }

    #[test]
    fn every_stored_record_of_a_daemon_is_read_whole() {
        samples::assert_compatible::<State<wire_up::Saved<pmi::Server>, hub::Hub>>("daemon");
    }
}
