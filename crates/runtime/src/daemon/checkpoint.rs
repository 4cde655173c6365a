//! The daemon's part in saving and restoring: it keeps its hands off the ranks' descriptors meanwhile, and
//! all that it knows of them goes into the snapshot as one value.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use bytes::Bytes;
use plan::Rank;
use serde::{Deserialize, Serialize};
use wire::{Message, Problem, Report, Tag};

use super::host::{Host, cannot_serve};
use super::mesh::Mesh;
use super::wire_up::WireUp;
use super::{input, output, wire_up};
use crate::checkpoint::{Answer, Reply, Setback, Step};
use crate::failure::problem;
use crate::keeper::Request;

/// Frozen ranks have only so much to say, but strangers may keep the PMIx port busy.
const MAX_LAST_TURNS: usize = 256;

/// What a descriptor of the daemon's is. It is the top byte of the descriptor's label in a snapshot.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Output = 0,
    Input = 1,
    Client = 2,
    Listener = 3,
}

impl Kind {
    pub fn label(self, id: u64) -> u64 {
        (self as u64) << 56 | id
    }
}

/// The descriptors of a restored job, by their labels.
pub(super) type Ends = BTreeMap<u64, OwnedFd>;

/// Part of the snapshot format.
#[derive(Serialize, Deserialize)]
struct State<W> {
    outputs: output::Saved,
    inputs: input::Saved,
    wire_up: W,
}

impl Host {
    pub(super) fn pass_step(&mut self, payload: &[u8], mesh: &mut Mesh) -> Result<(), Problem> {
        let step = wire::decode(payload).map_err(|error| problem("cannot read an order", error, ""))?;
        let step = match self.spec.is_guest(self.me) {
            true => Step::confine(step, self.directory.as_deref()),
            false => Ok(step),
        };
        let step = match step {
            Ok(step) => step,
            Err(problem) => return self.pass_answer(Err(Setback::Failed(problem)), mesh),
        };
        let (mut record, mut door) = (Bytes::new(), Vec::new());
        match (&step, &self.wire_up) {
            (Step::Settle, Some(wire_up)) => {
                let ends = self.outputs.ends().chain(self.inputs.ends()).chain(wire_up.ends());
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
            (Step::Save { .. }, Some(wire_up)) if wire_up.is_introducing() => {
                let why = "its ranks are in the middle of MPI_Init";
                let problem = problem("cannot save the job", why, "try again later");
                return self.pass_answer(Err(Setback::NotNow(problem)), mesh);
            }
            (Step::Save { .. }, Some(wire_up)) => {
                record = wire::encode(&State {
                    outputs: self.outputs.save(),
                    inputs: self.inputs.save(),
                    wire_up: wire_up.save(),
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

    pub(super) fn pass_answer(
        &mut self,
        answer: Result<Answer, Setback>,
        mesh: &mut Mesh,
    ) -> Result<(), Problem> {
        match answer {
            Ok(Answer::Frozen) => self.pause(mesh)?,
            Ok(Answer::Thawed) => {
                self.is_paused = false;
                return Ok(());
            }
            Ok(Answer::Released) => {
                self.is_paused = false;
                self.wire_up
                    .as_mut()
                    .map_or(Ok(()), |wire_up| wire_up.resume(mesh))
                    .map_err(super::host::cannot_wire_up)?;
                return Ok(());
            }
            _ => {}
        }
        // It follows the output, so the launcher has all that is not in the snapshot.
        self.speak(mesh)?;
        let reply: Reply = (answer, self.wire_up.as_ref().map(WireUp::traffic).unwrap_or_default());
        mesh.send_up(Message::new(Tag::REPORT, &Report::Checkpoint).carrying(wire::encode(&reply)).bulk());
        Ok(())
    }

    /// Takes what the ranks wrote before they froze, as far as it can be sent, and then leaves them alone.
    fn pause(&mut self, mesh: &mut Mesh) -> Result<(), Problem> {
        for _ in 0..MAX_LAST_TURNS {
            let was_busy = self.outputs.catch_up() | self.wire_up.as_mut().is_some_and(WireUp::catch_up);
            self.speak(mesh)?;
            if !was_busy {
                break;
            }
        }
        self.is_paused = true;
        Ok(())
    }

    pub(super) fn restored(
        &mut self,
        record: &[u8],
        pids: Vec<(Rank, u32)>,
        mesh: &mut Mesh,
    ) -> Result<(), Problem> {
        let state: State<wire_up::Saved<pmi::Server>> = wire::decode(record)
            .map_err(|error| problem("cannot read the daemon's state in the snapshot", error, ""))?;
        let mut ends = std::mem::take(&mut self.returned);
        self.is_paused = true;
        self.outputs.load(state.outputs, &mut ends).map_err(cannot_serve)?;
        self.inputs.load(state.inputs, &mut ends).map_err(cannot_serve)?;
        self.wire_up =
            Some(WireUp::load(self.spec.clone(), self.me, state.wire_up, &mut ends).map_err(cannot_serve)?);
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
        let state: State<wire_up::Saved<pmi::Server>> = wire::decode(part.bytes("daemon").unwrap()).unwrap();
        assert!(wire::encode(&state).windows(12).any(|bytes| bytes == b"stored-value"));
    }
}
