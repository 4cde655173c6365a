//! Carries out the launcher's orders, or passes them on to the keeper.

use std::io;
use std::rc::Rc;
use std::time::Instant;

use bytes::Bytes;
use plan::Rank;
use proto::request::{
    AddHosts, Examine, FillPool, FindProgress, Grow, Hook, PlanUndo, Reply, Request, Unpack,
};
use proto::{Error, Go, JobUpdate, Order, Report, Starter};
use tracing::debug;
use wire::{DaemonId, Message};

use super::{Host, LINGER, LINGER_BYTES, Stage, cannot_serve, cannot_wire_up};
use crate::keeper::{self, Command};
use crate::library::Library;
use crate::mesh::Mesh;
use crate::reply::ReplyTo;
use crate::wire_up::WireUp;

impl Host {
    pub fn obey(&mut self, message: Message, mesh: &mut Mesh) -> Result<(), Error> {
        match wire::decode(&message.body).map_err(|error| Error::failed("cannot read an order", error, ""))? {
            Order::Request(id, request) => {
                debug!("request {}: {}", id.0, request.name());
                let reply_to = ReplyTo::of(id, &request);
                let served = self.admit(&request).and_then(|()| self.serve(*request, reply_to, mesh));
                served.transpose().map_or(Ok(()), |reply| self.reply(reply_to, reply, mesh))?;
            }
            Order::Go(go) => self.go(go, mesh).map_err(cannot_serve)?,
            Order::Input if self.spec.is_guest(self.me) => {}
            Order::Input => self.inputs.push(&message.payload),
            Order::Credit(credit) => self.outputs.grant(credit),
            Order::Continue(_) if self.is_paused => {}
            Order::Continue(stream) => self.outputs.hurry(stream),
            Order::Resize(rows, columns) => {
                self.outputs.resize((rows, columns));
                self.keeper.send(&Command::Signal(libc::SIGWINCH));
            }
            Order::Signal(signal) => self.keeper.send(&Command::Signal(signal)),
            Order::Inquire(ranks, round, at_once) => {
                self.wire_up
                    .iter_mut()
                    .for_each(|wire_up| wire_up.inquire(ranks.clone(), round, at_once, mesh));
            }
            Order::Update(update) => self.update(update, mesh)?,
            Order::Ping => (0..self.spec.daemons()).for_each(|daemon| mesh.ping(DaemonId(daemon))),

            Order::Hook(_) | Order::Hurry | Order::Thaw | Order::DropPart | Order::Release
                if !self.spec.is_savable() => {}
            Order::Hook(request) => self.run_hooks(request, None),
            Order::Hurry => self.library.hub_mut().time_out_hooks(),
            Order::Thaw => self.keeper.send(&Command::Thaw),
            Order::DropPart => self.keeper.send(&Command::DropPart),
            Order::Release => self.keeper.send(&Command::Release),

            Order::Finish if self.stage == Stage::Serving => {
                self.is_finished = true;
                self.stage = Stage::Lingering(Instant::now() + LINGER, self.outputs.sent() + LINGER_BYTES);
            }
            Order::Finish | Order::Kill | Order::KillSaved { drops_output: false } => self.sweep(),
            Order::KillSaved { drops_output: true } => {
                if self.spec.is_savable() {
                    self.outputs.forget();
                }
                self.sweep();
            }
        }
        Ok(())
    }

    /// In a job that is joined, a host runs and touches only what its own command line says. So it takes no program,
    /// part or journal from the leader, and sends none. Only a leader that shares its directory may ask about paths.
    fn admit(&self, request: &Request) -> Result<(), Error> {
        let is_admitted = match request {
            _ if self.spec.attempt.starter != Starter::Join => true,
            Request::Ship(_) | Request::Grow(_) | Request::AddHosts(_) => {
                return Err(Error::launcher("the hosts of a job that is joined run only their own programs"));
            }
            Request::Stacks(_)
            | Request::MeasureUsage(_)
            | Request::ListSteps(_)
            | Request::FindProgress(_)
            | Request::Diagnose(_)
            | Request::Census(_)
            | Request::Terminate(_)
            | Request::Benchmark(_) => true,
            _ if self.spec.attempt.checkpoints.is_none() => false,
            Request::Upload(_) | Request::Download(_) | Request::DownloadJournal(_) => false,
            Request::Examine(Examine { source })
            | Request::Unpack(Unpack { source })
            | Request::FillPool(FillPool { source }) => !source.is_downloaded,
            Request::PlanUndo(PlanUndo { is_downloaded: true, .. }) => false,
            Request::Look(_) | Request::Recheck(_) | Request::PlanUndo(_) => self.recording.has_token(),
            Request::Hook(_)
            | Request::BeginPart(_)
            | Request::FinishPart(_)
            | Request::DrainFabric(_)
            | Request::CloseFabric(_)
            | Request::OpenFabric(_)
            | Request::JoinFabric(_)
            | Request::ResumeFabric(_)
            | Request::Freeze(_)
            | Request::Settle(_)
            | Request::ListClosing(_)
            | Request::Count(_)
            | Request::SaveImages(_)
            | Request::TakeShare(_)
            | Request::SaveFiles(_)
            | Request::FindPool(_)
            | Request::LinkPool(_)
            | Request::FlushOutput(_)
            | Request::Record(_)
            | Request::SyncFiles(_)
            | Request::Wake(_)
            | Request::Undo(_)
            | Request::Restore(_)
            | Request::KeepUndo(_)
            | Request::CutBack(_) => true,
        };
        if is_admitted { Ok(()) } else { Err(Error::unshared_directory()) }
    }

    /// Returns the reply, unless the keeper or another part of the daemon will give it.
    fn serve(
        &mut self,
        mut request: Request,
        reply_to: ReplyTo,
        mesh: &mut Mesh,
    ) -> Result<Option<Reply>, Error> {
        let mut descriptors = Vec::new();
        match request {
            Request::Hook(Hook { request }) => {
                self.run_hooks(request, Some(reply_to));
                return Ok(None);
            }
            Request::Record(record) => {
                self.recording.begin(record, self.keeper.pid(), reply_to);
                return Ok(None);
            }
            Request::SyncFiles(_) => {
                self.recording.sync_files(reply_to);
                return Ok(None);
            }
            Request::Benchmark(benchmark) => {
                return self
                    .benchmarks
                    .begin(benchmark, reply_to, mesh)
                    .map(|()| None)
                    .map_err(cannot_wire_up);
            }
            Request::AddHosts(AddHosts { spec }) => {
                self.spec = spec.into();
                return mesh.grow(self.spec.clone()).map(|()| Some(Reply::AddHosts(())));
            }
            Request::FlushOutput(_) => {
                self.flush_output();
                return Ok(Some(Reply::FlushOutput(())));
            }
            Request::FindProgress(FindProgress { round, witness }) if self.has_heard_from_ranks(round) => {
                return Ok(Some(Reply::FindProgress(witness.or(self.ranks.iter().next()))));
            }
            Request::Census(_) if self.keeper.is_gone() => return Ok(Some(Reply::Census(()))),
            Request::Terminate(_) if self.keeper.is_gone() => return Ok(Some(Reply::Terminate(()))),

            // The rest is the keeper's, for some of which the daemon has a first part.
            Request::Census(_) => self.has_census = true,
            Request::Terminate(_) => self.is_terminating = true,
            Request::Grow(Grow { ref growth }) if !self.keeper.is_gone() => {
                Rc::make_mut(&mut self.spec).job.grow(growth);
                self.ranks = self.spec.ranks_of(self.me);
                self.library.grow(self.spec.clone());
                self.outputs.cut_at_lines();
                self.wire_up.iter_mut().for_each(|wire_up| wire_up.grow(&self.spec, growth, self.cores));
            }
            Request::OpenFabric(ref mut open) => {
                open.interface =
                    mesh.address().and_then(|address| mesh.interfaces().name_of(address)).map(Into::into);
            }
            Request::Settle(_) => self.lend_descriptors()?,
            Request::SaveImages(_) => self.hand_over_state()?,
            Request::SaveFiles(_) => self.keeper.send(&Command::Savers(self.library.savers().clone())),
            Request::Examine(_) => descriptors.push(mesh.listen_for_resolver()?.into()),
            _ => {}
        }
        self.keeper.send_with(&Command::Request(reply_to, request.into()), descriptors);
        Ok(None)
    }

    /// Whether the ranks have printed anything or passed a safe point since the round before, or wait for their reader.
    fn has_heard_from_ranks(&mut self, round: u64) -> bool {
        let heard = self.outputs.sent() + self.library.hub().progress_reports();
        let (last_round, before) = std::mem::replace(&mut self.heard, (round, heard));
        last_round + 1 == round && heard != before || self.outputs.is_held_up()
    }

    fn go(&mut self, go: Go, mesh: &mut Mesh) -> io::Result<()> {
        let is_first = !std::mem::replace(&mut self.has_begun, true) && !self.spec.attempt.is_restored;
        let Some(wire_up) = self.wire_up.as_mut().filter(|_| is_first) else { return Ok(()) };
        let address = if go.master_address.is_loopback() { Some(go.master_address) } else { mesh.address() };
        let interface = address.and_then(|address| mesh.interfaces().carrier_of(address)).map(str::to_owned);
        if go.resumed_without.is_some() {
            self.library.hub_mut().set_restored_from(&self.keeper.session().join(keeper::RESTORED));
        }
        let finished = go.resumed_without.clone().unwrap_or_default();
        self.keeper.send(&Command::Begin(go, interface));
        for rank in self.ranks.iter() {
            if finished.contains(rank) {
                self.started.1 -= 1;
                self.inputs.remove(rank);
                self.library.hub_mut().rank_finished(rank);
                wire_up.rank_exited(rank);
            } else {
                self.keeper.send(&spawn(rank, wire_up, &self.library)?);
            }
        }
        if self.spec.is_guest(self.me) {
            // The launcher beside this daemon may send to it only once it has heard from it.
            mesh.show(&Report::Started(Vec::new()), Bytes::new());
        }
        Ok(())
    }

    fn update(&mut self, update: JobUpdate, mesh: &mut Mesh) -> Result<(), Error> {
        match (update, &mut self.wire_up) {
            (JobUpdate::Lost(ending), _) => self.library.hub_mut().lose(ending),
            (JobUpdate::Populate(_), _) if self.spec.attempt.starter == Starter::Join => {}
            (JobUpdate::Populate(first), Some(wire_up)) => {
                for rank in self.ranks.iter().filter(|&rank| rank >= first) {
                    self.started.1 += 1;
                    self.keeper.send(&spawn(rank, wire_up, &self.library).map_err(cannot_serve)?);
                }
            }
            (update, Some(wire_up)) => wire_up.update(update),
            (_, None) => {}
        }
        self.serve_rank_requests(mesh)
    }
}

fn spawn(rank: Rank, wire_up: &WireUp, library: &Library) -> io::Result<Command> {
    Ok(Command::Spawn(rank, [wire_up.environment(rank)?, vec![library.variable()]].concat()))
}
