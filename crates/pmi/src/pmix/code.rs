//! The numbers that PMIx gives to commands, data types, statuses and special ranks.

use crate::error::Refusal;

pub const RANK_UNDEFINED: u32 = u32::MAX;
pub const RANK_WILDCARD: u32 = u32::MAX - 1;
pub const RANK_LOCAL_NODE: u32 = u32::MAX - 2;
pub const RANK_LOCAL_PEERS: u32 = u32::MAX - 4;

/// The one query that is answered: MPI Sessions cannot start without it.
pub const PROCESS_SETS: &str = "pmix.qry.psetnum";

pub fn status(outcome: Result<(), Refusal>) -> i32 {
    match outcome {
        Ok(()) => 0,
        Err(Refusal::Dead) => -7,
        Err(Refusal::Duplicate) => -53,
        Err(Refusal::TimedOut) => -24,
        Err(Refusal::Invalid) => -27,
        Err(Refusal::Exhausted) => -29,
        Err(Refusal::NotFound) => -46,
        Err(Refusal::Unsupported) => -47,
    }
}

pub mod command {
    pub const JOB_DATA: u8 = 0;
    pub const ABORT: u8 = 1;
    pub const COMMIT: u8 = 2;
    pub const FENCE: u8 = 3;
    pub const GET: u8 = 4;
    pub const FINALIZE: u8 = 5;
    pub const PUBLISH: u8 = 6;
    pub const LOOKUP: u8 = 7;
    pub const UNPUBLISH: u8 = 8;
    pub const SPAWN: u8 = 9;
    pub const CONNECT: u8 = 10;
    pub const DISCONNECT: u8 = 11;
    pub const NOTIFY: u8 = 12;
    pub const REGISTER_EVENTS: u8 = 13;
    pub const DEREGISTER_EVENTS: u8 = 14;
    pub const QUERY: u8 = 15;
    pub const JOB_CONTROL: u8 = 18;
    pub const GROUP_CONSTRUCT: u8 = 24;
    pub const GROUP_DESTRUCT: u8 = 28;
    pub const REFRESH_CACHE: u8 = 33;
    pub const RESOLVE_PEERS: u8 = 37;
    pub const RESOLVE_NODES: u8 = 38;
}

pub mod kind {
    pub const UNDEFINED: u16 = 0;
    pub const BOOL: u16 = 1;
    pub const BYTE: u16 = 2;
    pub const STRING: u16 = 3;
    pub const SIZE: u16 = 4;
    pub const PID: u16 = 5;
    pub const INT: u16 = 6;
    pub const INT8: u16 = 7;
    pub const INT16: u16 = 8;
    pub const INT32: u16 = 9;
    pub const INT64: u16 = 10;
    pub const UINT: u16 = 11;
    pub const UINT8: u16 = 12;
    pub const UINT16: u16 = 13;
    pub const UINT32: u16 = 14;
    pub const UINT64: u16 = 15;
    pub const FLOAT: u16 = 16;
    pub const DOUBLE: u16 = 17;
    pub const TIMEVAL: u16 = 18;
    pub const TIME: u16 = 19;
    pub const STATUS: u16 = 20;
    pub const VALUE: u16 = 21;
    pub const PROC: u16 = 22;
    pub const INFO: u16 = 24;
    pub const BYTES: u16 = 27;
    pub const PERSISTENCE: u16 = 30;
    pub const POINTER: u16 = 31;
    pub const SCOPE: u16 = 32;
    pub const RANGE: u16 = 33;
    pub const COMMAND: u16 = 34;
    pub const DIRECTIVES: u16 = 35;
    pub const TYPE: u16 = 36;
    pub const PROC_STATE: u16 = 37;
    pub const PROC_INFO: u16 = 38;
    pub const ARRAY: u16 = 39;
    pub const RANK: u16 = 40;
    pub const COMPRESSED_STRING: u16 = 42;
    pub const ALLOCATION: u16 = 43;
    pub const CHANNEL: u16 = 45;
    pub const VARIABLE: u16 = 46;
}
