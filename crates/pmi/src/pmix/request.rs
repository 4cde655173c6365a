//! The handshake and the requests of a PMIx client, parsed from their bytes.

use std::time::Duration;

use bytes::Bytes;
use plan::{MAX_RANKS, Rank};

use super::code::{self, command};
use super::dynamic;
use super::unpack::{Error, Info, Result, Unpacker};
use crate::client::{Collective, GetMode};
use crate::error::{Refusal, Violation};
use crate::job_request::JobRequest;
use crate::limits::{MAX_CLEANUPS, MAX_DIRECTIVES};
use crate::store::Scope;

const PATH_MAX: usize = 4096;
const UNSUPPORTED: Error = Error::Refused(Refusal::Unsupported);

pub struct Handshake<'a> {
    pub namespace: &'a [u8],
    pub rank: Rank,
    /// The first number of the client's version.
    pub release: u8,
}

impl<'a> Handshake<'a> {
    /// What follows the buffer type differs between releases, and none of it matters.
    pub fn parse(body: &'a [u8]) -> std::result::Result<Self, Violation> {
        const PLAIN_CLIENT: u8 = 0;
        const UNDESCRIBED: u8 = 1;
        let cut_short = |_| Violation::Malformed("a PMIx handshake ends too soon");
        let mut body = Unpacker(body);
        let _security = c_string(&mut body).map_err(cut_short)?;
        let _credential = body.word().and_then(|length| body.take(length as usize)).map_err(cut_short)?;
        if body.byte().map_err(cut_short)? != PLAIN_CLIENT {
            return Err(Violation::Refused("only the job's ranks are served, and not PMIx tools"));
        }
        let mut rest = || -> Result<_> {
            let (namespace, rank) = (c_string(&mut body)?, Rank(body.word()?));
            let release = c_string(&mut body)?.first().map_or(0, |digit| digit.wrapping_sub(b'0'));
            Ok((Self { namespace, rank, release }, c_string(&mut body)?, body.byte()?))
        };
        match rest().map_err(cut_short)? {
            (handshake, b"v3", UNDESCRIBED) => Ok(handshake),
            _ => Err(Violation::Refused(
                "the client did not choose the v3 encoding; check its PMIX_* variables",
            )),
        }
    }
}

fn c_string<'a>(body: &mut Unpacker<'a>) -> Result<&'a [u8]> {
    let length = body.0.iter().position(|&byte| byte == 0).unwrap_or(body.0.len());
    Ok(&body.take(length + 1)?[..length])
}

/// A rank, or one of the special numbers that stand for several.
pub struct Member<'a> {
    pub namespace: &'a [u8],
    pub rank: u32,
}

pub struct GetRequest<'a> {
    pub of: Member<'a>,
    pub key: Option<&'a [u8]>,
    pub timeout: Option<Duration>,
    pub mode: GetMode,
}

pub enum Request<'a> {
    JobData,
    /// The ranks on a host, or without one, the hosts.
    Resolve {
        host: Option<&'a [u8]>,
        namespace: &'a [u8],
    },
    Abort {
        code: i32,
        message: &'a [u8],
    },
    /// Keys and their packed values.
    Commit(Vec<(Scope, &'a [u8], &'a [u8])>),
    Fence {
        members: Vec<Member<'a>>,
        collect: bool,
        collective: Option<Collective>,
    },
    Job(JobRequest),
    Notify {
        status: i32,
        range: u8,
        details: &'a [u8],
    },
    Get(GetRequest<'a>),
    Finalize,
    RegisterEvents,
    DeregisterEvents,
    CountProcessSets,
    /// Paths, and whether each is a directory.
    Cleanup(Vec<(&'a str, bool)>),
}

impl<'a> Request<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Self> {
        let body = &mut Unpacker(body);
        Ok(match body.item()?.byte()? {
            command::JOB_DATA => Self::JobData,
            command::RESOLVE_PEERS => {
                Self::Resolve { host: Some(body.item()?.string()?), namespace: body.item()?.string()? }
            }
            command::RESOLVE_NODES => Self::Resolve { host: None, namespace: body.item()?.string()? },
            command::ABORT => {
                Self::Abort { code: body.item()?.word()? as i32, message: body.item()?.string()? }
            }
            command::COMMIT => commit(body)?,
            command::FENCE => Self::Fence {
                members: members(body)?,
                collect: flag(&body.infos()?, "pmix.collect"),
                collective: None,
            },
            command::CONNECT => {
                Self::Fence { members: members(body)?, collect: false, collective: Some(Collective::Connect) }
            }
            command::DISCONNECT => Self::Fence { members: members(body)?, collect: false, collective: None },
            number @ (command::GROUP_CONSTRUCT | command::GROUP_DESTRUCT) => {
                let collective = Collective::Group(Bytes::copy_from_slice(body.item()?.key()?));
                Self::Fence {
                    members: members(body)?,
                    collect: false,
                    collective: (number == command::GROUP_CONSTRUCT).then_some(collective),
                }
            }
            command::PUBLISH => Self::Job(dynamic::publish(body)?),
            command::LOOKUP => Self::Job(dynamic::lookup(body)?),
            command::UNPUBLISH => Self::Job(dynamic::unpublish(body)?),
            command::SPAWN => Self::Job(dynamic::spawn(body)?),
            command::NOTIFY => {
                let (status, range, details) = (body.item()?.word()? as i32, body.item()?.byte()?, body.0);
                body.infos().map(|_| Self::Notify { status, range, details })?
            }
            command::GET => get(body)?,
            command::REFRESH_CACHE => Self::Get(GetRequest {
                of: target(body)?,
                key: None,
                timeout: None,
                mode: GetMode::RefreshCommand,
            }),
            command::FINALIZE => Self::Finalize,
            command::REGISTER_EVENTS => Self::RegisterEvents,
            command::DEREGISTER_EVENTS => Self::DeregisterEvents,
            command::QUERY => query(body)?,
            command::JOB_CONTROL => job_control(body)?,
            _ => return Err(UNSUPPORTED),
        })
    }
}

fn flag(infos: &[Info<'_>], key: &str) -> bool {
    infos.iter().any(|info| info.key == key.as_bytes() && info.is_set())
}

fn members<'a>(body: &mut Unpacker<'a>) -> Result<Vec<Member<'a>>> {
    body.list(MAX_RANKS as usize, |body| Ok(Member { namespace: body.string()?, rank: body.word()? }))
}

fn target<'a>(body: &mut Unpacker<'a>) -> Result<Member<'a>> {
    Ok(Member { namespace: body.item()?.string()?, rank: body.item()?.word()? })
}

fn commit<'a>(body: &mut Unpacker<'a>) -> Result<Request<'a>> {
    let mut values = Vec::new();
    while !body.is_empty() {
        let scopes: &[Scope] = match body.item()?.byte()? {
            1 => &[Scope::SameHost],
            2 => &[Scope::OtherHosts],
            3 => &[Scope::SameHost, Scope::OtherHosts],
            _ => return Err(Error::Refused(Refusal::Invalid)),
        };
        let _buffer_type = body.item()?.byte()?;
        let mut buffer = Unpacker(body.bytes()?);
        while !buffer.is_empty() {
            let (key, value) = (buffer.item()?.key()?, buffer.value()?);
            values.extend(scopes.iter().map(|&scope| (scope, key, value)));
        }
    }
    Ok(Request::Commit(values))
}

fn get<'a>(body: &mut Unpacker<'a>) -> Result<Request<'a>> {
    let (of, infos) = (target(body)?, body.infos()?);
    let key = if body.is_empty() { None } else { Some(body.item()?.key()?).filter(|key| !key.is_empty()) };
    // An int, in which 0 means no limit.
    let seconds = infos.iter().find(|info| info.key == b"pmix.timeout").and_then(Info::number);
    let timeout = seconds.filter(|seconds| (1..=i32::MAX as u64).contains(seconds)).map(Duration::from_secs);
    // Reserved keys come from the launcher, so there is no use in waiting for one.
    let mode = if flag(&infos, "pmix.immediate") || key.is_some_and(|key| key.starts_with(b"pmix.")) {
        GetMode::Immediate
    } else if flag(&infos, "pmix.get.refresh") {
        GetMode::Refresh
    } else {
        GetMode::Wait
    };
    Ok(Request::Get(GetRequest { of, key, timeout, mode }))
}

fn query<'a>(body: &mut Unpacker<'a>) -> Result<Request<'a>> {
    let queries = body.list(MAX_DIRECTIVES, |body| {
        for _ in 0..body.word()? {
            if body.string()? != code::PROCESS_SETS.as_bytes() {
                return Err(UNSUPPORTED);
            }
        }
        (0..body.size()?).try_for_each(|_| body.info().map(drop))
    })?;
    if queries.is_empty() { Err(Error::Refused(Refusal::Invalid)) } else { Ok(Request::CountProcessSets) }
}

fn job_control<'a>(body: &mut Unpacker<'a>) -> Result<Request<'a>> {
    let _targets = members(body)?;
    let mut paths = Vec::new();
    for info in body.infos()? {
        let directory = match info.key {
            b"pmix.reg.cleanup" => false,
            b"pmix.reg.cleanupdir" => true,
            _ => continue,
        };
        for path in info.text().ok_or(Error::Refused(Refusal::Invalid))?.split(',') {
            if !path.starts_with('/') || path.len() > PATH_MAX || path.contains('\0') {
                return Err(Error::Refused(Refusal::Invalid));
            }
            if paths.len() == MAX_CLEANUPS as usize {
                return Err(Error::Refused(Refusal::Exhausted));
            }
            paths.push((path, directory));
        }
    }
    if paths.is_empty() { Err(UNSUPPORTED) } else { Ok(Request::Cleanup(paths)) }
}
