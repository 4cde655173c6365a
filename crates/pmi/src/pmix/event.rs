//! PMIx events: those that ranks raise for each other, and the death of a rank.

use bytes::Bytes;
use plan::Rank;

use super::code::command;
use super::framing;
use super::pack::{Packer, Value};
use crate::client::ClientId;
use crate::job::Job;
use crate::job_request::Event;
use crate::service::Service;

const PROCESS_ABORTED: i32 = -7;
/// The tag of a message that answers no request.
const EVENT_TAG: u32 = 0;

/// Who is to hear of an event.
pub mod range {
    pub const HOST: u8 = 2;
    pub const WORLD: u8 = 3;
    pub const GLOBAL: u8 = 5;
}

/// Sends `event` to those of `listeners` that are in its range, but not to its source.
pub(crate) fn raise(service: &mut Service, listeners: &[(ClientId, Rank)], event: &Event) {
    let (world, is_here) = (service.job().world_of(event.source), service.ranks().is_local(event.source));
    let is_in_range = |rank: Rank| match event.range {
        range::HOST => is_here,
        range::WORLD => world.ranks.contains(&rank.0),
        _ => true,
    };
    let message = pack(service.job(), event.status, event.source, &event.details);
    for &(client, rank) in listeners.iter().filter(|&&(_, rank)| rank != event.source && is_in_range(rank)) {
        framing::send(service.outbox(), client, rank, EVENT_TAG, message.clone());
    }
}

pub(crate) fn announce_death(service: &mut Service, listeners: &[(ClientId, Rank)], dead: Rank) {
    let (world, mut details) = (service.job().world_of(dead), Packer::default());
    details.infos(&[("pmix.evproc", Value::Process(&world.namespace, world.own(dead)))]);
    let message = pack(service.job(), PROCESS_ABORTED, dead, &details.finish());
    for &(client, rank) in listeners {
        framing::send(service.outbox(), client, rank, EVENT_TAG, message.clone());
    }
}

fn pack(job: &Job, status: i32, source: Rank, details: &[u8]) -> Bytes {
    let (world, mut message) = (job.world_of(source), Packer::default());
    message
        .item()
        .raw(&[command::NOTIFY])
        .item()
        .word(status as u32)
        .item()
        .string(&world.namespace)
        .word(world.own(source))
        .raw(details);
    message.finish()
}
