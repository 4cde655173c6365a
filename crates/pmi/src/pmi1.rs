//! PMI-1, which MPICH and Intel MPI speak: one line of `key=value` fields for each request and reply.

use bytes::Bytes;
use plan::Rank;
use serde::{Deserialize, Serialize};

use crate::limits::{MAX_HANDSHAKE, MAX_PMI_MESSAGE};
use crate::mapping::MAX_VALUE;
use crate::output::ClientId;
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
            Self::Exhausted => "limit_exceeded",
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Session {
    rank: Rank,
    initialized: bool,
    /// Set inside a spawn request, the only one that has a line for each field.
    spawn: Option<Spawn>,
}

/// A spawn of several programs is one request for each, with one reply after the last.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Spawn {
    total: i32,
    so_far: i32,
}

impl Session {
    pub fn new(rank: Rank) -> Self {
        Self { rank, initialized: false, spawn: None }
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
        if session.spawn.is_some() || line.0.starts_with(b"mcmd=") {
            session.spawn = self.spawn_line(client, session.spawn.unwrap_or_default(), &line);
            self.set_protocol(client, Protocol::Pmi1(session));
        } else {
            let command = line.word("cmd").ok_or(Violation::Malformed("a PMI-1 line has no cmd"))?;
            self.pmi1_command(client, session, command, &line)?;
        }
        Ok(Some(end + 1))
    }

    fn spawn_line(&mut self, client: ClientId, spawn: Spawn, line: &Line<'_>) -> Option<Spawn> {
        if line.0 != b"endcmd" {
            let total = line.number("totspawns").unwrap_or(spawn.total);
            return Some(Spawn { total, so_far: line.number("spawnssofar").unwrap_or(spawn.so_far) });
        }
        if spawn.so_far >= spawn.total {
            self.answer_pmi1(client, "spawn_result", Err(Refusal::Unsupported));
        }
        None
    }

    fn pmi1_command(
        &mut self,
        client: ClientId,
        session: Session,
        command: &[u8],
        line: &Line<'_>,
    ) -> Result<(), Violation> {
        let rank = session.rank;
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
            b"get_appnum" => ("appnum", Ok(vec![field("appnum", self.job.placement.program_of(rank))])),
            b"get_my_kvsname" => ("my_kvsname", Ok(vec![field("kvsname", &self.job.namespace)])),
            b"get_universe_size" => ("universe_size", Ok(vec![field("size", self.job.size())])),
            b"put" => ("put_result", self.pmi1_put(line)),
            b"get" => ("get_result", self.pmi1_get(line)),
            b"barrier_in" => {
                self.barrier(Caller { client, rank, reply_to: ReplyTo::Pmi1 });
                return Ok(());
            }
            b"finalize" => {
                self.pmi_finalize(client, rank);
                ("finalize_ack", Ok(Vec::new()))
            }
            b"publish_name" => ("publish_result", Err(Refusal::Unsupported)),
            b"unpublish_name" => ("unpublish_result", Err(Refusal::Unsupported)),
            b"lookup_name" => ("lookup_result", Err(Refusal::Unsupported)),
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

    fn pmi1_key<'a>(&self, line: &Line<'a>) -> Result<&'a [u8], Refusal> {
        let is_ours = line.word("kvsname") == Some(self.job.namespace.as_bytes());
        line.word("key").filter(|_| is_ours).ok_or(Refusal::Invalid)
    }

    fn pmi1_put(&mut self, line: &Line<'_>) -> Result<Fields, Refusal> {
        self.put_pair(self.pmi1_key(line)?, line.tail("value").ok_or(Refusal::Invalid)?)?;
        Ok(Vec::new())
    }

    fn pmi1_get(&mut self, line: &Line<'_>) -> Result<Fields, Refusal> {
        let value = self.pair(self.pmi1_key(line)?).ok_or(Refusal::NotFound)?;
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
