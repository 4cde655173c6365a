//! The daemon's part in `rankrun bench`: times round trips and fences on the links that a job would use.

use std::time::{Duration, Instant};

use bytes::Bytes;
use overlay::{FenceId, FenceOutput, Fences};
use plan::RankSet;
use proto::request::{Benchmark, Reply, Timed, Work};
use proto::{Spec, Traffic};
use wire::{DaemonId, DaemonSet, Lane, Message, Tag};

use crate::mesh::Mesh;
use crate::reply::ReplyTo;

pub(crate) struct Benchmarks {
    me: DaemonId,
    members: DaemonSet,
    fences: Fences,
    /// How many fences there have been, in all benchmarks.
    round: u64,
    running: Option<Running>,
}

struct Running {
    request: Benchmark,
    reply_to: ReplyTo,
    data: Bytes,
    began: Instant,
    times: Vec<Duration>,
}

impl Benchmarks {
    pub fn new(spec: &Spec, me: DaemonId) -> Self {
        let members = spec.daemons_of(&RankSet::all(spec.job.placement.size()));
        Self {
            me,
            members,
            fences: Fences::new(me, spec.settings.fence, spec.settings.fanout),
            round: 0,
            running: None,
        }
    }

    pub fn begin(
        &mut self,
        request: Benchmark,
        reply_to: ReplyTo,
        mesh: &mut Mesh,
    ) -> Result<(), overlay::Error> {
        match request.work {
            Work::PingPong(peer, Lane::Control) => mesh.connect(peer),
            Work::PingPong(_, Lane::Bulk) => {}
            Work::Fence(algorithm) => {
                self.fences.set_algorithm(algorithm);
                self.fences.partners(&self.members).into_iter().for_each(|partner| mesh.connect(partner));
            }
        }
        // Unlike any other host's, as real data is.
        let data =
            self.me.0.to_le_bytes().into_iter().cycle().take(request.bytes.min(wire::MAX_PAYLOAD)).collect();
        self.running = Some(Running { request, reply_to, data, began: Instant::now(), times: Vec::new() });
        self.start_round(mesh)?;
        self.flush(mesh)
    }

    pub fn hear(&mut self, from: DaemonId, message: Message, mesh: &mut Mesh) -> Result<(), overlay::Error> {
        match message.tag {
            Tag::BENCHMARK_PING => mesh.send(from.into(), Message { tag: Tag::BENCHMARK_PONG, ..message }),
            Tag::BENCHMARK_PONG => self.end_round(mesh),
            _ => self.fences.handle(message).and_then(|()| self.flush(mesh)),
        }
    }

    fn start_round(&mut self, mesh: &mut Mesh) -> Result<(), overlay::Error> {
        let Some(running) = &mut self.running else { return Ok(()) };
        running.began = Instant::now();
        let payload = running.data.clone();
        match running.request.work {
            Work::PingPong(peer, lane) => mesh
                .send(peer.into(), Message { tag: Tag::BENCHMARK_PING, lane, payload, body: Bytes::new() }),
            Work::Fence(_) => {
                self.round += 1;
                self.fences.contribute(
                    FenceId { ranks: RankSet::default(), round: self.round },
                    self.members.clone(),
                    payload,
                )
            }
        }
    }

    fn end_round(&mut self, mesh: &mut Mesh) -> Result<(), overlay::Error> {
        self.running.iter_mut().for_each(|running| running.times.push(running.began.elapsed()));
        if let Some(Running { request, reply_to, times, .. }) =
            self.running.take_if(|it| it.times.len() >= it.request.rounds)
        {
            let is_direct = matches!(request.work, Work::PingPong(peer, _) if mesh.is_linked_to(peer));
            let timed = Reply::Benchmark(Timed { rounds: times, is_direct });
            mesh.send_up(reply_to.reply(Ok(timed), Traffic::default()));
        }
        self.start_round(mesh)
    }

    fn flush(&mut self, mesh: &mut Mesh) -> Result<(), overlay::Error> {
        while let Some(output) = self.fences.poll() {
            match output {
                FenceOutput::Connect(partner) => mesh.connect(partner),
                FenceOutput::Send(audience, message) => {
                    mesh.send(audience, Message { tag: Tag::BENCHMARK_FENCE, ..message })?
                }
                FenceOutput::Done(..) => self.end_round(mesh)?,
            }
        }
        Ok(())
    }
}
