//! Turns the keeper's notices, and the ranks' demands, into reports.

use std::io;
use std::os::fd::OwnedFd;

use plan::Rank;
use wire::{Channel, Ending, Exit, Message, Problem, Report, Stream, Tag};

use super::{Host, cannot_serve, cannot_wire_up};
use crate::daemon::mesh::Mesh;
use crate::daemon::wire_up::{Demand, WireUp};
use crate::keeper::{Ends, Notice};

impl Host {
    pub(super) fn note(
        &mut self,
        notice: Notice,
        descriptors: Vec<OwnedFd>,
        mesh: &mut Mesh,
    ) -> Result<(), Problem> {
        match notice {
            Notice::Surveyed(survey) => {
                (self.cores, self.survey) = (survey.as_ref().map_or(0, |survey| survey.cores), Some(survey))
            }
            Notice::Grown(problem) => mesh.report(&Report::Grown(problem)),
            Notice::Shipped => mesh.report(&Report::Shipped),
            Notice::Spawned(rank, pid) => {
                self.started.0.push((rank, pid));
                self.started.1 -= 1;
                if self.started.1 == 0 {
                    mesh.report(&Report::Started(std::mem::take(&mut self.started.0)));
                }
                self.adopt(rank, descriptors).map_err(cannot_serve)?;
            }
            Notice::Failed(problem) => return Err(problem),
            Notice::Exited { rank, ending, late } => self.exited(rank, ending, late, mesh)?,
            Notice::Counted => mesh.report(&Report::Counted),
            Notice::Stacks(stacks) => mesh.report(&Report::Stacks(stacks)),
            Notice::Ends(labels) => self.returned.extend(labels.into_iter().zip(descriptors)),
            Notice::Restored(record, session, pids) => {
                self.recording.exempt(session);
                self.restored(&record, pids, mesh)?
            }
            Notice::Checkpoint(answer) => self.pass_answer(answer, mesh)?,
            Notice::Registered(_) | Notice::Created(_) => {}
            Notice::Vacant => mesh.report(&Report::Vacant),
            Notice::Swept(left) => {
                if !left.is_empty() {
                    mesh.report(&Report::Unkillable(left));
                }
                if !self.recording.end() {
                    self.swept();
                }
            }
        }
        Ok(())
    }

    fn adopt(&mut self, rank: Rank, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        let ends = Ends::from_descriptors(descriptors).ok_or(rustix::io::Errno::MFILE)?;
        self.outputs.add(Stream(rank, Channel::Stdout), ends.stdout)?;
        self.outputs.add(Stream(rank, Channel::Stderr), ends.stderr)?;
        ends.stdin.map_or(Ok(()), |stdin| self.inputs.add(rank, stdin))?;
        self.wire_up.as_mut().map_or(Ok(()), |wire_up| wire_up.add(rank, ends.pmi))
    }

    fn exited(&mut self, rank: Rank, ending: Ending, late: bool, mesh: &mut Mesh) -> Result<(), Problem> {
        self.inputs.remove(rank);
        // An abort is reported before the exit that follows it.
        self.wire_up.as_mut().map(WireUp::catch_up);
        self.serve_demands(mesh)?;
        let unfinalized = self.wire_up.as_mut().is_some_and(|wire_up| wire_up.rank_exited(rank));
        self.library.catch_up();
        // The others hear of a failure once the launcher has judged it, so that theirs is not taken for its cause.
        if ending == Ending::Status(0) && !unfinalized {
            self.library.hub.rank_finished(rank);
            mesh.digest.finish(rank);
        } else {
            self.report_exit(Exit { rank, ending, late, unfinalized }, mesh);
        }
        if self.wire_up.as_ref().is_some_and(|wire_up| wire_up.exits() == self.ranks.len()) {
            mesh.send_digest();
        }
        self.wire_up.iter().for_each(|wire_up| wire_up.report_desertions(rank, mesh));
        Ok(())
    }

    fn report_exit(&mut self, exit: Exit, mesh: &mut Mesh) {
        let words = self.outputs.last_words(exit.rank);
        mesh.send_up(Message::new(Tag::REPORT, &Report::Exited(exit)).carrying(words));
    }

    pub(super) fn serve_demands(&mut self, mesh: &mut Mesh) -> Result<(), Problem> {
        while let Some(demand) =
            self.wire_up.as_mut().map_or(Ok(None), |it| it.poll(mesh)).map_err(cannot_wire_up)?
        {
            match demand {
                Demand::Abort(rank, code, words) => {
                    let exit = Exit {
                        rank,
                        ending: Ending::Abort(code, words),
                        late: self.counted,
                        unfinalized: false,
                    };
                    self.report_exit(exit, mesh);
                }
                Demand::Remove(path) => self.keeper.remove_at_end(path),
            }
        }
        Ok(())
    }
}
