//! PMI-1, which MPICH and Intel MPI speak: one line of `key=value` fields for each request and reply.

use std::collections::BTreeMap;

use bytes::Bytes;
use plan::Rank;
use serde::{Deserialize, Serialize};

use crate::limits::{MAX_HANDSHAKE, MAX_PMI_MESSAGE, MAX_SPAWN};
use crate::mapping::MAX_VALUE;
use crate::output::ClientId;
use crate::question::{App, Question};
use crate::server::{Caller, Protocol, Refusal, ReplyTo, Server, Stage, Violation};

/// The fields of a successful reply, in PMI-1 or PMI-2.
pub(crate) type Fields = Vec<(&'static str, Bytes)>;

pub(crate) fn field(name: &'static str, value: impl ToString) -> (&'static str, Bytes) {
    (name, value.to_string().into())
}

impl Refusal {
    /// With no spaces, which would end a PMI-1 field.
    pub(crate) fn pmi_message(self) -> &'static str {
        match self {
            Self::NotFound => "key_not_found",
            Self::TimedOut => "timed_out",
            Self::Unsupported => "not_supported_by_rankrun",
            Self::Invalid => "invalid_request",
            Self::Duplicate => "name_is_taken",
            Self::Dead => "a_rank_has_died",
            Self::Exhausted => "limit_exceeded",
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Session {
    rank: Rank,
    initialized: bool,
    /// Whether it is inside a spawn request, the only one that has a line for each field.
    is_spawning: bool,
}

/// A spawn of several programs is one request for each, with one reply after the last.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Spawn {
    apps: Vec<App>,
    keys: Vec<(Bytes, Bytes)>,
    /// Those of the request that is being read.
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
            ranks: number("nprocs"),
        });
        number("spawnssofar") >= number("totspawns")
    }
}

impl Session {
    pub fn new(rank: Rank) -> Self {
        Self { rank, initialized: false, is_spawning: false }
    }
}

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

impl Server {
    /// Serves the line at the start of `input`, if it is whole, and returns its length.
    pub(crate) fn serve_pmi1(
        &mut self,
        client: ClientId,
        mut session: Session,
        input: &[u8],
    ) -> Result<Option<usize>, Violation> {
        let limit = if session.initialized { MAX_PMI_MESSAGE } else { MAX_HANDSHAKE };
        let Some(end) = input.iter().take(limit).position(|&byte| byte == b'\n') else {
            return if input.len() < limit { Ok(None) } else { Err(Violation::TooLong(limit)) };
        };
        let line = Line(input[..end].trim_ascii_end());
        if session.is_spawning || line.0.starts_with(b"mcmd=") {
            session.is_spawning = self.spawn_line(client, session.rank, line.0)?;
            self.set_protocol(client, Protocol::Pmi1(session));
        } else {
            let command = line.word("cmd").ok_or(Violation::Malformed("a PMI-1 line has no cmd"))?;
            self.pmi1_command(client, session, command, &line)?;
        }
        Ok(Some(end + 1))
    }

    /// Returns whether the request goes on.
    fn spawn_line(&mut self, client: ClientId, rank: Rank, line: &[u8]) -> Result<bool, Violation> {
        let Some(spawn) = self.clients.get_mut(&client).map(|client| &mut client.spawn) else {
            return Ok(false);
        };
        spawn.bytes += line.len() + 64;
        if spawn.bytes > MAX_SPAWN {
            return Err(Violation::TooLong(MAX_SPAWN));
        } else if line != b"endcmd" {
            let (name, value) = line.split_at(line.iter().position(|&byte| byte == b'=').unwrap_or(0));
            spawn.fields.insert(
                String::from_utf8_lossy(name).into(),
                Bytes::copy_from_slice(value.get(1..).unwrap_or_default()),
            );
            return Ok(true);
        } else if spawn.add_program() {
            let Spawn { apps, keys, .. } = std::mem::take(spawn);
            self.ask(
                Caller { client, rank, reply_to: ReplyTo::Pmi1 },
                Question::Spawn { apps, keys },
                "spawn_result",
            );
        }
        Ok(false)
    }

    fn pmi1_command(
        &mut self,
        client: ClientId,
        session: Session,
        command: &[u8],
        line: &Line<'_>,
    ) -> Result<(), Violation> {
        let (rank, world) = (session.rank, self.job.world_of(session.rank));
        let (reply, outcome) = match command {
            b"init" => ("response_to_init", self.pmi_init(client, rank, line.number("pmi_version"))),
            b"abort" => {
                let words = line.tail("message").or(line.tail("error_msg")).unwrap_or_default();
                self.abort(rank, line.number("exitcode").unwrap_or(1), words);
                return Ok(());
            }
            _ if !session.initialized => {
                return Err(Violation::Malformed("a PMI-1 request came before init"));
            }
            b"get_maxes" => {
                let names = [field("kvsname_max", 256), field("keylen_max", 64)];
                ("maxes", Ok(names.into_iter().chain([field("vallen_max", MAX_VALUE)]).collect()))
            }
            b"get_appnum" => (
                "appnum",
                Ok(vec![field("appnum", self.job.placement.program_of(rank) - world.programs.start)]),
            ),
            b"get_my_kvsname" => ("my_kvsname", Ok(vec![field("kvsname", &world.namespace)])),
            b"get_universe_size" => ("universe_size", Ok(vec![field("size", self.job.universe)])),
            b"put" => ("put_result", self.pmi1_put(rank, line)),
            b"get" => ("get_result", self.pmi1_get(rank, line)),
            b"barrier_in" => {
                self.barrier(Caller { client, rank, reply_to: ReplyTo::Pmi1 });
                return Ok(());
            }
            b"finalize" => {
                self.pmi_finalize(client, rank);
                ("finalize_ack", Ok(Vec::new()))
            }
            b"publish_name" | b"unpublish_name" | b"lookup_name" => {
                let [name, port] = [line.word("service"), line.tail("port")]
                    .map(|text| Bytes::copy_from_slice(text.unwrap_or_default()));
                let (question, reply) = match command {
                    b"publish_name" => {
                        (Question::Publish { names: vec![(name, port)], once: false }, "publish_result")
                    }
                    b"unpublish_name" => (Question::Unpublish(vec![name]), "unpublish_result"),
                    _ => (Question::Lookup { names: vec![name], awaited: 0, timeout: None }, "lookup_result"),
                };
                self.ask(Caller { client, rank, reply_to: ReplyTo::Pmi1 }, question, reply);
                return Ok(());
            }
            _ => ("error", Err(Refusal::Unsupported)),
        };
        self.answer_pmi1(client, reply, outcome);
        Ok(())
    }

    /// PMI-2 also opens with this line, and changes its framing after the reply.
    fn pmi_init(&mut self, client: ClientId, rank: Rank, version: Option<i32>) -> Result<Fields, Refusal> {
        let (protocol, version, subversion) = match version {
            Some(1) => (Protocol::Pmi1(Session { initialized: true, ..Session::new(rank) }), 1, 1),
            Some(2) => (Protocol::Pmi2(rank), 2, 0),
            _ => return Err(Refusal::Unsupported),
        };
        self.set_protocol(client, protocol);
        self.set_stage(rank, Stage::Initialized);
        Ok(vec![field("pmi_version", version), field("pmi_subversion", subversion)])
    }

    /// The connection stays, since a script may start another program on the same descriptor.
    pub(crate) fn pmi_finalize(&mut self, client: ClientId, rank: Rank) {
        self.set_protocol(client, Protocol::Pmi1(Session::new(rank)));
        self.set_stage(rank, Stage::Finalized);
    }

    fn pmi1_key<'a>(&self, rank: Rank, line: &Line<'a>) -> Result<&'a [u8], Refusal> {
        let is_ours = line.word("kvsname") == Some(self.job.world_of(rank).namespace.as_bytes());
        line.word("key").filter(|_| is_ours).ok_or(Refusal::Invalid)
    }

    fn pmi1_put(&mut self, rank: Rank, line: &Line<'_>) -> Result<Fields, Refusal> {
        self.put_pair(rank, self.pmi1_key(rank, line)?, line.tail("value").ok_or(Refusal::Invalid)?)?;
        Ok(Vec::new())
    }

    fn pmi1_get(&mut self, rank: Rank, line: &Line<'_>) -> Result<Fields, Refusal> {
        let value = self.pair(rank, self.pmi1_key(rank, line)?).ok_or(Refusal::NotFound)?;
        // A PMI-2 client can put a value that no line can carry.
        if value.contains(&b'\n') { Err(Refusal::Invalid) } else { Ok(vec![("value", value)]) }
    }

    pub(crate) fn answer_pmi1(&mut self, client: ClientId, command: &str, outcome: Result<Fields, Refusal>) {
        let mut line = format!("cmd={command} rc={}", if outcome.is_ok() { 0 } else { -1 }).into_bytes();
        for (name, value) in outcome.unwrap_or_else(|refusal| vec![field("msg", refusal.pmi_message())]) {
            line.extend([b" ", name.as_bytes(), b"=", &value].concat());
        }
        line.push(b'\n');
        self.send(client, line);
    }
}
