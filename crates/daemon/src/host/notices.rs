//! Turns the keeper's notices, and the ranks' requests, into reports.

use std::io;
use std::os::fd::OwnedFd;

use plan::Rank;
use proto::request::Reply;
use proto::{Channel, Ending, Error, Exit, Report, Stream};

use super::{Host, cannot_serve, cannot_wire_up};
use crate::keeper::{Notice, RankStreams};
use crate::mesh::Mesh;
use crate::wire_up::{RankRequest, WireUp};

impl Host {
    pub(super) fn note(
        &mut self,
        notice: Notice,
        descriptors: Vec<OwnedFd>,
        mesh: &mut Mesh,
    ) -> Result<(), Error> {
        match notice {
            Notice::Preflight(preflight) => {
                (self.cores, self.preflight) = (
                    preflight.as_ref().map_or(0, |preflight| preflight.shape.count(plan::Level::Core)),
                    Some(preflight),
                )
            }
            Notice::Reply(to, reply) => {
                match reply.as_deref() {
                    Ok(Reply::Freeze(())) => self.pause(mesh)?,
                    Ok(Reply::Wake(())) => self.library.set_paused(false),
                    _ => {}
                }
                self.reply(to, reply.map(|reply| *reply), mesh)?;
            }
            Notice::Progress(to, done, total) => mesh.send_up(to.progress(done, total)),
            Notice::Log(line) => mesh.report(&Report::Log(line)),
            Notice::Spawned(rank, pid) => {
                self.started.0.push((rank, pid));
                self.started.1 -= 1;
                if self.started.1 == 0 {
                    mesh.report(&Report::Started(std::mem::take(&mut self.started.0)));
                }
                self.adopt(rank, descriptors).map_err(cannot_serve)?;
            }
            Notice::Failed(error) => return Err(error),
            Notice::Exited { rank, ending, late } => self.exited(rank, ending, late, mesh)?,
            Notice::Descriptors(labels) => self.restored_ends.extend(labels.into_iter().zip(descriptors)),
            Notice::Restored(record, session, pids) => {
                self.recording.exempt(session.into());
                self.adopt_restored(&record, pids, mesh)?
            }
            Notice::Network(network) => mesh.report(&Report::Network(network)),
            Notice::Thawed => self.set_paused(false),
            Notice::Released => self.resume_restored(mesh)?,
            Notice::Registered(_) | Notice::Created(_) => {}
            Notice::Detached(names) if self.is_finished => {
                let warning = Error::launcher(format!("killed {names} on {}", self.spec.host_name(self.me)))
                    .because("the ranks have ended, and had left it running in the background")
                    .help("have the rank wait for it, or start it outside the job");
                mesh.report(&Report::Warning(warning));
            }
            Notice::Detached(_) => {}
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
        let ends = RankStreams::from_descriptors(descriptors).ok_or(rustix::io::Errno::MFILE)?;
        self.outputs.add(Stream(rank, Channel::Stdout), ends.stdout)?;
        self.outputs.add(Stream(rank, Channel::Stderr), ends.stderr)?;
        ends.stdin.map_or(Ok(()), |stdin| self.inputs.add(rank, stdin))?;
        self.wire_up.as_mut().map_or(Ok(()), |wire_up| wire_up.add(rank, ends.pmi))
    }

    fn exited(&mut self, rank: Rank, ending: Ending, late: bool, mesh: &mut Mesh) -> Result<(), Error> {
        if !self.spec.shares_stdin() {
            self.inputs.remove(rank);
        }
        // An abort is reported before the exit that follows it.
        self.wire_up.as_mut().map(WireUp::catch_up);
        self.serve_rank_requests(mesh)?;
        let unfinalized = self.wire_up.as_mut().is_some_and(|wire_up| wire_up.rank_exited(rank));
        self.library.catch_up();
        // The others hear of a failure once the launcher has judged it, so that theirs is not taken for its cause.
        if ending == Ending::Status(0) && !unfinalized {
            self.library.hub_mut().rank_finished(rank);
            mesh.batch().finish(rank);
        } else {
            self.report_exit(rank, ending, late, unfinalized, mesh);
            // Agents end with their script, also when the launcher is ending the job and judges nothing.
            if self.spec.job.is_script && rank == Rank(0) {
                self.library.hub_mut().rank_finished(rank);
            }
        }
        if self.wire_up.as_ref().is_some_and(|wire_up| wire_up.exits() == self.ranks.len()) {
            mesh.send_batch();
        }
        self.wire_up.iter().for_each(|wire_up| wire_up.report_desertions(rank, mesh));
        Ok(())
    }

    fn report_exit(&mut self, rank: Rank, ending: Ending, late: bool, unfinalized: bool, mesh: &mut Mesh) {
        let last_words = self.outputs.last_words(rank);
        mesh.report(&Report::Exited(Exit { rank, ending, late, unfinalized, last_words }));
    }

    pub(super) fn serve_rank_requests(&mut self, mesh: &mut Mesh) -> Result<(), Error> {
        while let Some(request) =
            self.wire_up.as_mut().map_or(Ok(None), |it| it.poll(mesh)).map_err(cannot_wire_up)?
        {
            match request {
                RankRequest::Abort(rank, code, words) => {
                    self.report_exit(rank, Ending::Abort(code, words), self.has_census, false, mesh);
                }
                RankRequest::Remove(path) => self.keeper.remove_at_end(path),
            }
        }
        Ok(())
    }
}
