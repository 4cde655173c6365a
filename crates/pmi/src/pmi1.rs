//! PMI-1, which MPICH and Intel MPI speak: one line of `key=value` fields for each request and reply.

use std::collections::BTreeMap;

use bytes::Bytes;
use plan::Rank;

use crate::client::{Caller, ClientId, ReplyTo, Stage};
use crate::error::{Refusal, Violation};
use crate::fields::{Fields, Served, field};
use crate::job_request::{App, JobReply, JobRequest};
use crate::limits::{MAX_HANDSHAKE, MAX_PMI_MESSAGE, MAX_SPAWN};
use crate::mapping::MAX_VALUE;
use crate::output::Outbox;
use crate::saved;
use crate::service::{Completion, Service};

#[derive(Debug)]
pub(crate) struct Session {
    rank: Rank,
    initialized: bool,
    /// Whether the client is inside a spawn request, the only request that has a line for each field.
    is_spawning: bool,
    spawn: Spawn,
}

/// A spawn of several programs is one request for each, with one reply after the last.
#[derive(Debug, Default)]
struct Spawn {
    apps: Vec<App>,
    keys: Vec<(Bytes, Bytes)>,
    /// The fields of the request that is being read.
    fields: BTreeMap<String, Bytes>,
    bytes: usize,
}

impl Spawn {
    /// Takes in the request whose fields have been read. Returns whether it was the last.
    fn add_program(&mut self) -> bool {
        let fields = std::mem::take(&mut self.fields);
        let number = |name: &str| {
            fields.get(name).and_then(|digits| str::from_utf8(digits).ok()?.parse::<u32>().ok()).unwrap_or(0)
        };
        let pairs = |kind: &'static str| {
            let field = |part, index| fields.get(&format!("{kind}_{part}_{index}")).cloned();
            Vec::from_iter((0..).map_while(|index| field("key", index).zip(field("val", index))))
        };
        let info =
            |name: &str| pairs("info").into_iter().find(|(key, _)| key == name).map(|(_, value)| value);
        // MPICH counts them from 1, and Flux's specification from 0.
        let first = usize::from(!fields.contains_key("arg0"));
        let arguments = (first..).map_while(|index| fields.get(&format!("arg{index}")));
        self.keys.extend(pairs("preput"));
        self.apps.push(App {
            words: fields.get("execname").into_iter().chain(arguments).cloned().collect(),
            variables: Vec::new(),
            directory: info("wdir").unwrap_or_default(),
            hosts: info("host").or_else(|| info("hosts")).unwrap_or_default(),
            hostfile: info("hostfile").unwrap_or_default(),
            // Hydra starts on any host that it is given.
            adds_hosts: true,
            ranks: number("nprocs"),
        });
        number("spawnssofar") >= number("totspawns")
    }
}

/// One request, without its newline.
struct Line<'a>(&'a [u8]);

impl<'a> Line<'a> {
    /// From the value of the field `name` to the end of the line, for values that may hold spaces.
    fn tail(&self, name: &str) -> Option<&'a [u8]> {
        let mut starts = (0..self.0.len()).filter(|&at| at == 0 || self.0[at - 1] == b' ');
        starts.find_map(|at| self.0[at..].strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    }

    fn word(&self, name: &str) -> Option<&'a [u8]> {
        self.tail(name)?.split(|&byte| byte == b' ').next()
    }

    fn number(&self, name: &str) -> Option<i32> {
        str::from_utf8(self.word(name)?).ok()?.parse().ok()
    }
}

impl Session {
    pub fn new(rank: Rank) -> Self {
        Self { rank, initialized: false, is_spawning: false, spawn: Spawn::default() }
    }

    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// Serves the line at the start of `input`, if it is whole.
    pub fn serve(
        &mut self,
        service: &mut Service,
        client: ClientId,
        input: &[u8],
    ) -> Result<Option<Served>, Violation> {
        let limit = if self.initialized { MAX_PMI_MESSAGE } else { MAX_HANDSHAKE };
        let Some(end) = input.iter().take(limit).position(|&byte| byte == b'\n') else {
            return if input.len() < limit { Ok(None) } else { Err(Violation::TooLong(limit)) };
        };
        let line = Line(input[..end].trim_ascii_end());
        let caller = Caller { client, rank: self.rank, reply_to: ReplyTo::Pmi1 };
        let mut changes_version = false;
        if self.is_spawning || line.0.starts_with(b"mcmd=") {
            self.spawn_line(service, caller, line.0)?;
        } else {
            match line.word("cmd").ok_or(Violation::Malformed("a PMI-1 line has no cmd"))? {
                b"init" => changes_version = self.init(service, client, line.number("pmi_version")),
                command => self.command(service, caller, command, &line)?,
            }
        }
        Ok(Some(Served { length: end + 1, changes_version }))
    }

    fn spawn_line(&mut self, service: &mut Service, caller: Caller, line: &[u8]) -> Result<(), Violation> {
        self.spawn.bytes += line.len() + 64;
        if self.spawn.bytes > MAX_SPAWN {
            return Err(Violation::TooLong(MAX_SPAWN));
        }
        self.is_spawning = line != b"endcmd";
        if self.is_spawning {
            let (name, value) = line.split_at(line.iter().position(|&byte| byte == b'=').unwrap_or(0));
            let value = Bytes::copy_from_slice(value.get(1..).unwrap_or_default());
            self.spawn.fields.insert(String::from_utf8_lossy(name).into(), value);
        } else if self.spawn.add_program() {
            let Spawn { apps, keys, .. } = std::mem::take(&mut self.spawn);
            service.ask_launcher(caller, JobRequest::Spawn { apps, keys }, "spawn_result");
        }
        Ok(())
    }

    /// Returns whether the client has chosen PMI-2, which also opens with this line.
    fn init(&mut self, service: &mut Service, client: ClientId, version: Option<i32>) -> bool {
        let outcome = match version {
            Some(1) => Ok(vec![field("pmi_version", 1), field("pmi_subversion", 1)]),
            Some(2) => Ok(vec![field("pmi_version", 2), field("pmi_subversion", 0)]),
            _ => Err(Refusal::Unsupported),
        };
        if outcome.is_ok() {
            self.initialized = true;
            service.set_stage(self.rank, Stage::Initialized);
        }
        reply(service.outbox(), client, "response_to_init", outcome);
        version == Some(2)
    }

    fn command(
        &mut self,
        service: &mut Service,
        caller: Caller,
        command: &[u8],
        line: &Line<'_>,
    ) -> Result<(), Violation> {
        let (rank, job) = (self.rank, service.job());
        let world = job.world_of(rank);
        let (name, outcome) = match command {
            b"abort" => {
                let words = line.tail("message").or(line.tail("error_msg")).unwrap_or_default();
                service.abort(rank, line.number("exitcode").unwrap_or(1), words);
                return Ok(());
            }
            _ if !self.initialized => {
                return Err(Violation::Malformed("a PMI-1 request came before init"));
            }
            b"get_maxes" => {
                let names = [field("kvsname_max", 256), field("keylen_max", 64)];
                ("maxes", Ok(names.into_iter().chain([field("vallen_max", MAX_VALUE)]).collect()))
            }
            b"get_appnum" => {
                ("appnum", Ok(vec![field("appnum", job.placement.program_of(rank) - world.programs.start)]))
            }
            b"get_my_kvsname" => ("my_kvsname", Ok(vec![field("kvsname", &world.namespace)])),
            b"get_universe_size" => ("universe_size", Ok(vec![field("size", job.universe)])),
            b"put" => ("put_result", put(service, rank, line)),
            b"get" => ("get_result", get(service, rank, line)),
            b"barrier_in" => {
                service.barrier(caller);
                return Ok(());
            }
            b"finalize" => {
                // The connection stays, since a script may start another program on the same descriptor.
                self.initialized = false;
                service.set_stage(rank, Stage::Finalized);
                ("finalize_ack", Ok(Vec::new()))
            }
            b"publish_name" | b"unpublish_name" | b"lookup_name" => {
                let [name, port] = [line.word("service"), line.tail("port")]
                    .map(|text| Bytes::copy_from_slice(text.unwrap_or_default()));
                let (request, reply) = match command {
                    b"publish_name" => {
                        (JobRequest::Publish { names: vec![(name, port)], once: false }, "publish_result")
                    }
                    b"unpublish_name" => (JobRequest::Unpublish(vec![name]), "unpublish_result"),
                    _ => {
                        (JobRequest::Lookup { names: vec![name], awaited: 0, timeout: None }, "lookup_result")
                    }
                };
                service.ask_launcher(caller, request, reply);
                return Ok(());
            }
            _ => ("error", Err(Refusal::Unsupported)),
        };
        reply(service.outbox(), caller.client, name, outcome);
        Ok(())
    }

    pub fn save(&self) -> (saved::Pmi1Session, saved::Spawn) {
        let &Self { rank, initialized, is_spawning, spawn: Spawn { ref apps, ref keys, ref fields, bytes } } =
            self;
        let spawn = saved::Spawn { apps: apps.clone(), keys: keys.clone(), fields: fields.clone(), bytes };
        (saved::Pmi1Session { rank, initialized, is_spawning }, spawn)
    }

    pub fn restore(session: saved::Pmi1Session, spawn: saved::Spawn) -> Self {
        let saved::Pmi1Session { rank, initialized, is_spawning } = session;
        let saved::Spawn { apps, keys, fields, bytes } = spawn;
        Self { rank, initialized, is_spawning, spawn: Spawn { apps, keys, fields, bytes } }
    }
}

fn key<'a>(service: &Service, rank: Rank, line: &Line<'a>) -> Result<&'a [u8], Refusal> {
    let is_ours = line.word("kvsname") == Some(service.job().world_of(rank).namespace.as_bytes());
    line.word("key").filter(|_| is_ours).ok_or(Refusal::Invalid)
}

fn put(service: &mut Service, rank: Rank, line: &Line<'_>) -> Result<Fields, Refusal> {
    service.put_pair(rank, key(service, rank, line)?, line.tail("value").ok_or(Refusal::Invalid)?)?;
    Ok(Vec::new())
}

fn get(service: &mut Service, rank: Rank, line: &Line<'_>) -> Result<Fields, Refusal> {
    let value = service.pair(rank, key(service, rank, line)?).ok_or(Refusal::NotFound)?;
    // A PMI-2 client can put a value that no line can carry.
    if value.contains(&b'\n') { Err(Refusal::Invalid) } else { Ok(vec![("value", value)]) }
}

pub(crate) fn complete(outbox: &mut Outbox, client: ClientId, completion: Completion) {
    match completion {
        Completion::Fence(outcome) => reply(outbox, client, "barrier_out", outcome.map(|_| Vec::new())),
        Completion::Job { reply: job_reply, pmi1_reply } => {
            reply(outbox, client, &pmi1_reply, job_fields(job_reply))
        }
        // PMI-1 has no such requests.
        Completion::Get(_) | Completion::Attribute(_) => {}
    }
}

fn job_fields(reply: JobReply) -> Result<Fields, Refusal> {
    match reply {
        JobReply::Refused(refusal) => Err(refusal),
        // A PMIx client can publish a value that no line can carry.
        JobReply::Found(found) if found.iter().any(|(.., value)| value.contains(&b'\n')) => {
            Err(Refusal::Invalid)
        }
        JobReply::Found(found) => Ok(found.into_iter().map(|(.., value)| ("port", value)).collect()),
        JobReply::Done | JobReply::Spawned(_) => Ok(Vec::new()),
    }
}

fn reply(outbox: &mut Outbox, client: ClientId, command: &str, outcome: Result<Fields, Refusal>) {
    let mut line = format!("cmd={command} rc={}", if outcome.is_ok() { 0 } else { -1 }).into_bytes();
    for (name, value) in outcome.unwrap_or_else(|refusal| vec![field("msg", refusal.pmi_message())]) {
        line.extend([b" ", name.as_bytes(), b"=", &value].concat());
    }
    line.push(b'\n');
    outbox.send(client, line);
}
