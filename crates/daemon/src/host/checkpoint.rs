//! The daemon's part in saving and restoring: it keeps its hands off the ranks' descriptors meanwhile, and
//! all that it knows of them goes into the snapshot as one record.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use bytes::Bytes;
use hub::protocol::HookRequest;
use plan::Rank;
use proto::{Channel, Error, Kind, Report, Stream};
use serde::{Deserialize, Serialize};

use super::{Host, cannot_serve, cannot_wire_up};
use crate::keeper::{self, Command};
use crate::mesh::Mesh;
use crate::reply::ReplyTo;
use crate::wire_up::WireUp;
use crate::{input, library, output, wire_up};

const WHAT: &str = "cannot save the job";
/// Frozen ranks have only so much to say, but strangers may keep the PMIx port busy.
const MAX_LAST_TURNS: usize = 256;

/// The `daemon` record of a part. Part of the snapshot format.
#[derive(Serialize, Deserialize)]
struct Record {
    outputs: output::Saved,
    inputs: input::Saved,
    wire_up: wire_up::Saved,
    library: Option<library::Saved>,
}

impl Host {
    /// Passes a request on to the programs that take part in snapshots. Their answers go to `reply_to`, if anywhere.
    pub(super) fn run_hooks(&mut self, request: HookRequest, reply_to: Option<ReplyTo>) {
        let request = match request {
            // Whatever the launcher says, ranks write only here.
            HookRequest::Prepare(_) => HookRequest::Prepare(
                self.spec.saves_itself().then(|| self.keeper.session().join(keeper::SAVING).into()),
            ),
            request => request,
        };
        self.library.run_hooks(request, reply_to);
    }

    /// Takes all that the ranks have printed, with or without credit, where no image will hold their pipes.
    pub(super) fn flush_output(&mut self) {
        for rank in self.ranks.iter() {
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

    pub(super) fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
        self.library.set_paused(is_paused);
    }

    /// Takes what the ranks wrote before they froze, as far as it can be sent, and then leaves them alone.
    pub(super) fn pause(&mut self, mesh: &mut Mesh) -> Result<(), Error> {
        for _ in 0..MAX_LAST_TURNS {
            let was_busy = self.outputs.catch_up()
                | self.library.catch_up()
                | self.wire_up.as_mut().is_some_and(WireUp::catch_up);
            self.flush(mesh)?;
            if !was_busy {
                break;
            }
        }
        self.set_paused(true);
        Ok(())
    }

    /// Gives the keeper copies of the daemon's ends of the ranks' streams and sockets.
    pub(super) fn lend_descriptors(&mut self) -> Result<(), Error> {
        let clients = self.wire_up.iter().flat_map(WireUp::ends);
        let ends = self.outputs.ends().chain(self.inputs.ends()).chain(clients).chain(self.library.ends());
        let copy = |(label, end): (u64, BorrowedFd<'_>)| Ok((label, end.try_clone_to_owned()?));
        let copies: io::Result<Vec<(u64, OwnedFd)>> = ends.map(copy).collect();
        self.keeper.lend(copies.map_err(|error| Error::of_engine(WHAT, error))?);
        Ok(())
    }

    /// Gives the keeper what the daemon knows of the frozen ranks.
    pub(super) fn hand_over_state(&mut self) -> Result<(), Error> {
        let not_now = |why: &str| Error::failed(WHAT, why, "try again later").of_kind(Kind::NotNow);
        let wire_up = self.wire_up.as_ref().ok_or_else(|| not_now("its ranks have not started"))?;
        if let Some(rank) = self.library.hub().late_rank() {
            return Err(not_now(&format!("rank {rank} keeps changing its hooks")));
        } else if wire_up.is_introducing() {
            return Err(not_now("its ranks are in the middle of MPI_Init"));
        }
        let (outputs, inputs) = (self.outputs.save(), self.inputs.save());
        let record = wire::encode(&Record {
            outputs,
            inputs,
            wire_up: wire_up.save(),
            library: Some(self.library.save()),
        });
        self.keeper.send(&Command::DaemonState { record, local_files: self.recording.local_files() });
        Ok(())
    }

    /// Takes over ranks that the keeper has rebuilt. They are still stopped.
    pub(super) fn adopt_restored(
        &mut self,
        record: &Bytes,
        pids: Vec<(Rank, u32)>,
        mesh: &mut Mesh,
    ) -> Result<(), Error> {
        let record: Record = wire::decode(record)
            .map_err(|error| Error::failed("cannot read the daemon's state in the snapshot", error, ""))?;
        let mut ends = std::mem::take(&mut self.restored_ends);
        self.set_paused(true);
        self.outputs.load(record.outputs, &mut ends).map_err(cannot_serve)?;
        self.inputs.load(record.inputs, &mut ends).map_err(cannot_serve)?;
        let wire_up = WireUp::load(self.spec.clone(), self.me, record.wire_up, &mut ends);
        let wire_up = self.wire_up.insert(wire_up.map_err(cannot_serve)?);
        if let Some(&(_, pid)) = pids.first() {
            wire_up.restored_as(pid);
        }
        record.library.map_or(Ok(()), |saved| self.library.load(saved, &mut ends)).map_err(cannot_serve)?;
        self.library.listen().map_err(cannot_serve)?;
        mesh.report(&Report::Started(pids));
        Ok(())
    }

    /// Serves restored ranks again, now that they run.
    pub(super) fn resume_restored(&mut self, mesh: &mut Mesh) -> Result<(), Error> {
        self.set_paused(false);
        let (spec, host, hub) = (&self.spec, self.spec.host_name(self.me), self.library.hub_mut());
        hub.repeat_fences();
        hub.resume_restored(|rank| {
            let mut variables =
                environment::inherited(spec, &spec.job.programs[spec.job.placement.program_of(rank)]);
            variables.insert("RANKRUN_HOST".into(), (&host).into());
            variables.into_iter().collect()
        });
        self.wire_up.as_mut().map_or(Ok(()), |wire_up| wire_up.resume(mesh)).map_err(cannot_wire_up)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_daemons_record_of_format_1_is_read() {
        let (part, _) = samples::Sample::open("sample-v1").parts().next().unwrap();
        let record: Record = wire::decode(part.bytes("daemon").unwrap()).unwrap();
        assert!(wire::encode(&record).windows(12).any(|bytes| bytes == b"stored-value"));
        assert!(wire::encode(&record).windows(9).any(|bytes| bytes == b"hub-value"));
    }

    #[test]
    fn every_stored_record_of_a_daemon_is_read_whole() {
        samples::assert_compatible::<Record>("daemon");
    }
}
