//! PMI-2, which Slurm's libpmi2 speaks: six characters of length, then `key=value;` fields.

use bytes::Bytes;
use plan::Rank;

use crate::limits::{MAX_KEY, MAX_PMI_MESSAGE};
use crate::output::ClientId;
use crate::pmi1::{Fields, field};
use crate::server::{Caller, Refusal, ReplyTo, Server, Violation};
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

impl Server {
    /// Serves the message at the start of `input`, if it is whole, and returns its length.
    pub(crate) fn serve_pmi2(
        &mut self,
        client: ClientId,
        rank: Rank,
        input: &[u8],
    ) -> Result<Option<usize>, Violation> {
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
        self.pmi2_command(Caller { client, rank, reply_to: ReplyTo::Pmi2 { thread } }, command, &message);
        Ok(Some(LENGTH_FIELD + length))
    }

    fn introduction(&self, rank: Rank, world: &World) -> Fields {
        let mut fields = vec![
            field("pmi-version", 2),
            field("pmi-subversion", 0),
            field("rank", world.own(rank)),
            field("size", world.size()),
            field("appnum", self.job.placement.program_of(rank) - world.programs.start),
            field("debugged", "FALSE"),
            field("pmiverbose", "FALSE"),
        ];
        // By this alone a client knows that it was spawned.
        let parent = world.index.checked_sub(1).map(|index| self.job.spawned[index].parent);
        fields.extend(parent.map(|parent| field("spawner-jobid", self.job.world_of(parent).namespace)));
        fields
    }

    fn pmi2_command(&mut self, caller: Caller, command: &[u8], message: &Message<'_>) {
        let (rank, world, done) = (caller.rank, self.job.world_of(caller.rank), |()| Vec::new());
        let outcome = match command {
            b"fullinit" => Ok(self.introduction(rank, &world)),
            b"job-getid" => Ok(vec![field("jobid", &world.namespace)]),
            b"kvs-put" => message.pair().and_then(|(key, value)| self.put_pair(rank, key, value)).map(done),
            b"kvs-fence" => return self.barrier(caller),
            b"kvs-get" => match message.get("jobid") {
                Ok(job) if !job.is_empty() && job != world.namespace.as_bytes() => Err(Refusal::Invalid),
                _ => message.get("key").map(|key| lookup(self.pair(rank, key))),
            },
            b"info-getjobattr" => message.get("key").map(|key| match key {
                b"universeSize" => lookup(Some(self.job.universe.to_string().into())),
                _ => lookup(self.pair(rank, key)),
            }),
            b"info-putnodeattr" => {
                message.pair().and_then(|(key, value)| self.put_attribute(key, value)).map(done)
            }
            b"info-getnodeattr" => {
                let wait = message.get("wait").is_ok_and(|wait| wait.eq_ignore_ascii_case(b"TRUE"));
                match message.get("key") {
                    Ok(key) => return self.get_attribute(caller, key, wait),
                    Err(refusal) => Err(refusal),
                }
            }
            b"finalize" => {
                self.pmi_finalize(caller.client, caller.rank);
                Ok(Vec::new())
            }
            // PMI-2's abort has no exit status.
            b"abort" => return self.abort(caller.rank, 1, message.get("msg").unwrap_or_default()),
            _ => Err(Refusal::Unsupported),
        };
        self.answer_pmi2(&caller, command, outcome);
    }

    pub(crate) fn answer_attribute(&mut self, caller: &Caller, value: Result<Option<Bytes>, Refusal>) {
        self.answer_pmi2(caller, b"info-getnodeattr", value.map(lookup));
    }

    pub(crate) fn answer_pmi2(&mut self, caller: &Caller, command: &[u8], outcome: Result<Fields, Refusal>) {
        let mut fields = vec![("cmd", [command, b"-response"].concat().into())];
        if let ReplyTo::Pmi2 { thread: Some(thread) } = &caller.reply_to {
            fields.push(("thrid", thread.clone()));
        }
        fields.push(field("rc", if outcome.is_ok() { 0 } else { -1 }));
        fields.extend(outcome.unwrap_or_else(|refusal| vec![field("errmsg", refusal.pmi_message())]));
        let mut body = Vec::new();
        for (name, value) in fields {
            body.extend([name.as_bytes(), b"="].concat());
            body.extend(
                value.iter().flat_map(|&byte| std::iter::repeat_n(byte, 1 + usize::from(byte == b';'))),
            );
            body.push(b';');
        }
        self.send(caller.client, [format!("{:<LENGTH_FIELD$}", body.len()).into_bytes(), body].concat());
    }
}
