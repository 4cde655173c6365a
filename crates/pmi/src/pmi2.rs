//! PMI-2, which Slurm's libpmi2 speaks: six characters of length, then `key=value;` fields.

use bytes::Bytes;
use plan::Rank;

use crate::client::{Caller, ClientId, ReplyTo, Stage};
use crate::error::{Refusal, Violation};
use crate::fields::{Fields, Served, field};
use crate::job::Job;
use crate::limits::{MAX_KEY, MAX_PMI_MESSAGE};
use crate::output::Outbox;
use crate::service::{Completion, Service};
use crate::world::World;

const LENGTH_FIELD: usize = 6;

struct Message<'a>(Vec<(&'a [u8], Vec<u8>)>);

impl<'a> Message<'a> {
    fn parse(mut body: &'a [u8]) -> Result<Self, Violation> {
        let mut fields = Vec::new();
        while !body.is_empty() {
            let equals = body.iter().position(|&byte| byte == b'=');
            let (name, rest) = body.split_at(equals.ok_or(Violation::Malformed("a PMI-2 field has no ="))?);
            let mut value = Vec::new();
            body = &rest[1..];
            body = loop {
                match body {
                    [b';', b';', rest @ ..] => {
                        value.push(b';');
                        body = rest;
                    }
                    [b';', rest @ ..] => break rest,
                    [byte, rest @ ..] => {
                        value.push(*byte);
                        body = rest;
                    }
                    [] => return Err(Violation::Malformed("a PMI-2 field has no ;")),
                }
            };
            fields.push((name, value));
        }
        Ok(Self(fields))
    }

    fn get(&self, name: &str) -> Result<&[u8], Refusal> {
        let found = self.0.iter().find(|(key, _)| *key == name.as_bytes());
        found.map(|(_, value)| value.as_slice()).ok_or(Refusal::Invalid)
    }

    fn pair(&self) -> Result<(&[u8], &[u8]), Refusal> {
        Ok((self.get("key")?, self.get("value")?))
    }
}

/// A missing key is no error in PMI-2.
fn lookup(value: Option<Bytes>) -> Fields {
    match value {
        Some(value) => vec![field("found", "TRUE"), ("value", value)],
        None => vec![field("found", "FALSE")],
    }
}

/// Serves the message at the start of `input`, if it is whole.
pub(crate) fn serve(
    service: &mut Service,
    client: ClientId,
    rank: Rank,
    input: &[u8],
) -> Result<Option<Served>, Violation> {
    let Some((length, rest)) = input.split_at_checked(LENGTH_FIELD) else { return Ok(None) };
    let length = str::from_utf8(length.trim_ascii()).ok().and_then(|digits| digits.parse().ok());
    let length: usize = length.ok_or(Violation::Malformed("a PMI-2 length is not a number"))?;
    if length > MAX_PMI_MESSAGE {
        return Err(Violation::TooLong(MAX_PMI_MESSAGE));
    }
    let Some(body) = rest.get(..length) else { return Ok(None) };
    let message = Message::parse(body)?;
    let command = message.get("cmd").map_err(|_| Violation::Malformed("a PMI-2 message has no cmd"))?;
    // Threads of one client tell their replies apart by this.
    let thread = message.get("thrid").ok().map(Bytes::copy_from_slice);
    if thread.as_ref().is_some_and(|thread| thread.len() > MAX_KEY) {
        return Err(Violation::Malformed("a PMI-2 thread id is too long"));
    }
    serve_command(service, Caller { client, rank, reply_to: ReplyTo::Pmi2 { thread } }, command, &message);
    // The connection outlives `finalize`, since a script may start another program on the same descriptor.
    Ok(Some(Served { length: LENGTH_FIELD + length, changes_version: command == b"finalize" }))
}

fn init_fields(job: &Job, rank: Rank, world: &World) -> Fields {
    let mut fields = vec![
        field("pmi-version", 2),
        field("pmi-subversion", 0),
        field("rank", world.own(rank)),
        field("size", world.size()),
        field("appnum", job.placement.program_of(rank) - world.programs.start),
        field("debugged", "FALSE"),
        field("pmiverbose", "FALSE"),
    ];
    // Only this field tells a client that it was spawned.
    let parent = world.index.checked_sub(1).map(|index| job.spawned[index].parent);
    fields.extend(parent.map(|parent| field("spawner-jobid", job.world_of(parent).namespace)));
    fields
}

fn serve_command(service: &mut Service, caller: Caller, command: &[u8], message: &Message<'_>) {
    let (rank, world, done) = (caller.rank, service.job().world_of(caller.rank), |()| Vec::new());
    let outcome = match command {
        b"fullinit" => Ok(init_fields(service.job(), rank, &world)),
        b"job-getid" => Ok(vec![field("jobid", &world.namespace)]),
        b"kvs-put" => message.pair().and_then(|(key, value)| service.put_pair(rank, key, value)).map(done),
        b"kvs-fence" => return service.barrier(caller),
        b"kvs-get" => match message.get("jobid") {
            Ok(job) if !job.is_empty() && job != world.namespace.as_bytes() => Err(Refusal::Invalid),
            _ => message.get("key").map(|key| lookup(service.pair(rank, key))),
        },
        b"info-getjobattr" => message.get("key").map(|key| match key {
            b"universeSize" => lookup(Some(service.job().universe.to_string().into())),
            _ => lookup(service.pair(rank, key)),
        }),
        b"info-putnodeattr" => {
            message.pair().and_then(|(key, value)| service.put_attribute(key, value)).map(done)
        }
        b"info-getnodeattr" => {
            let wait = message.get("wait").is_ok_and(|wait| wait.eq_ignore_ascii_case(b"TRUE"));
            match message.get("key") {
                Ok(key) => return service.get_attribute(caller, key, wait),
                Err(refusal) => Err(refusal),
            }
        }
        b"finalize" => {
            service.set_stage(rank, Stage::Finalized);
            Ok(Vec::new())
        }
        // PMI-2's abort has no exit status.
        b"abort" => return service.abort(caller.rank, 1, message.get("msg").unwrap_or_default()),
        _ => Err(Refusal::Unsupported),
    };
    reply(service.outbox(), &caller, command, outcome);
}

pub(crate) fn complete(outbox: &mut Outbox, caller: &Caller, completion: Completion) {
    match completion {
        Completion::Fence(outcome) => reply(outbox, caller, b"kvs-fence", outcome.map(|_| Vec::new())),
        Completion::Attribute(value) => reply(outbox, caller, b"info-getnodeattr", value.map(lookup)),
        // PMI-2 has no such requests.
        Completion::Get(_) | Completion::Job { .. } => {}
    }
}

fn reply(outbox: &mut Outbox, caller: &Caller, command: &[u8], outcome: Result<Fields, Refusal>) {
    let mut fields = vec![("cmd", [command, b"-response"].concat().into())];
    if let ReplyTo::Pmi2 { thread: Some(thread) } = &caller.reply_to {
        fields.push(("thrid", thread.clone()));
    }
    fields.push(field("rc", if outcome.is_ok() { 0 } else { -1 }));
    fields.extend(outcome.unwrap_or_else(|refusal| vec![field("errmsg", refusal.pmi_message())]));
    let mut body = Vec::new();
    for (name, value) in fields {
        body.extend([name.as_bytes(), b"="].concat());
        body.extend(value.iter().flat_map(|&byte| std::iter::repeat_n(byte, 1 + usize::from(byte == b';'))));
        body.push(b';');
    }
    outbox.send(caller.client, [format!("{:<LENGTH_FIELD$}", body.len()).into_bytes(), body].concat());
}
