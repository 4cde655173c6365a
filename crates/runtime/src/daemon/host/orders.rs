//! Turns the launcher's orders into requests to the keeper.

use std::io;
use std::rc::Rc;
use std::time::Instant;

use bytes::Bytes;
use plan::Rank;
use wire::{DaemonId, Go, Message, Order, Problem, Report, Starter};

use super::{Host, LINGER, LINGER_BYTES, Stage, cannot_serve, cannot_wire_up, read_order};
use crate::daemon::library::Library;
use crate::daemon::mesh::Mesh;
use crate::daemon::wire_up::WireUp;
use crate::dynamic::Ruling;
use crate::keeper::{self, Request};

impl Host {
    pub fn obey(&mut self, message: Message, mesh: &mut Mesh) -> Result<(), Problem> {
        match read_order(&message.body)? {
            Order::Ship { .. } | Order::Input if self.spec.is_guest(self.me) => {}
            Order::Ship { program } => self.keeper.ask(&Request::Ship(program, message.payload)),
            Order::Go(go) => self.go(go, mesh).map_err(cannot_serve)?,
            Order::Input => self.inputs.push(&message.payload),
            Order::Credit(credit) => self.outputs.grant(credit),
            Order::Continue(_) if self.is_paused => {}
            Order::Continue(stream) => self.outputs.hurry(stream),
            Order::Resize(rows, columns) => {
                self.outputs.resize((rows, columns));
                self.keeper.ask(&Request::Signal(libc::SIGWINCH));
            }
            Order::Signal(signal) => self.keeper.ask(&Request::Signal(signal)),
            Order::Census if self.keeper.is_gone() => mesh.report(&Report::Counted),
            Order::Census => {
                self.counted = true;
                self.keeper.ask(&Request::Census);
            }
            Order::Inquire(ranks, round, is_roll_call) => {
                self.wire_up
                    .iter_mut()
                    .for_each(|wire_up| wire_up.inquire(ranks.clone(), round, is_roll_call, mesh));
            }
            Order::Stacks => self.keeper.ask(&Request::Stacks),
            Order::Checkpoint => self.pass_step(&message.payload, mesh)?,
            Order::Rule => self.abide(&message.payload, mesh)?,
            Order::Ping => (0..self.spec.daemons()).for_each(|daemon| mesh.ping(DaemonId(daemon))),
            Order::Trial(trial) => self.trials.begin(trial, mesh).map_err(cannot_wire_up)?,
            Order::Terminate if self.keeper.is_gone() => mesh.report(&Report::Vacant),
            Order::Terminate => self.keeper.ask(&Request::Terminate),
            Order::Finish if self.stage == Stage::Serving => {
                self.stage = Stage::Lingering(Instant::now() + LINGER, self.outputs.sent() + LINGER_BYTES);
            }
            Order::Finish | Order::Kill => self.sweep(),
        }
        Ok(())
    }

    fn go(&mut self, go: Go, mesh: &mut Mesh) -> io::Result<()> {
        let is_first = !std::mem::replace(&mut self.has_begun, true) && !self.spec.is_restored;
        let Some(wire_up) = self.wire_up.as_mut().filter(|_| is_first) else { return Ok(()) };
        let address = if go.master_address.is_loopback() { Some(go.master_address) } else { mesh.address() };
        let interface = address.and_then(|address| mesh.interfaces.name_of(address)).map(str::to_owned);
        if go.resumed_without.is_some() {
            self.library.hub.set_restored_from(&self.keeper.session().join(keeper::RESTORED));
        }
        let finished = go.resumed_without.clone().unwrap_or_default();
        self.keeper.ask(&Request::Begin(go, interface));
        for rank in self.ranks.iter() {
            if finished.contains(rank) {
                self.started.1 -= 1;
                self.inputs.remove(rank);
                self.library.hub.rank_finished(rank);
                wire_up.rank_exited(rank);
            } else {
                self.keeper.ask(&spawn(rank, wire_up, &self.library)?);
            }
        }
        if self.spec.is_guest(self.me) {
            // Its launcher may speak once it has been spoken to.
            mesh.show(&Report::Started(Vec::new()), Bytes::new());
        }
        wire_up.connect_early(mesh);
        Ok(())
    }

    fn abide(&mut self, payload: &[u8], mesh: &mut Mesh) -> Result<(), Problem> {
        let ruling = read_order(payload)?;
        match (&ruling, &self.wire_up) {
            (Ruling::Grow(_) | Ruling::Populate(_), _) if self.spec.starter == Starter::Join => return Ok(()),
            (Ruling::Grow(_), _) if self.keeper.is_gone() => return Ok(()),
            (Ruling::Grow(growth), _) => {
                growth.apply(Rc::make_mut(&mut self.spec));
                self.ranks = self.spec.ranks_of(self.me);
                self.library.grow(self.spec.clone());
                self.outputs.cut_at_lines();
                self.keeper.ask(&Request::Grow(growth.clone()));
            }
            (Ruling::Lost(ending), _) => self.library.hub.lose(ending.clone()),
            (Ruling::Populate(first), Some(wire_up)) => {
                for rank in self.ranks.iter().filter(|rank| rank >= first) {
                    self.started.1 += 1;
                    self.keeper.ask(&spawn(rank, wire_up, &self.library).map_err(cannot_serve)?);
                }
            }
            _ => {}
        }
        let is_crowded = self.ranks.len() as usize > self.cores;
        if let Some(wire_up) = &mut self.wire_up {
            wire_up.abide(ruling, &self.spec, is_crowded);
        }
        self.serve_demands(mesh)
    }
}

fn spawn(rank: Rank, wire_up: &WireUp, library: &Library) -> io::Result<Request> {
    Ok(Request::Spawn(rank, [wire_up.environment(rank)?, vec![library.variable()]].concat()))
}
