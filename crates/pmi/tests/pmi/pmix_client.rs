//! The client's half of PMIx, written apart from the server's code so that each checks the other.

use crate::cluster::{Cluster, Connection, NAMESPACE};

pub const NOT_FOUND: i32 = -46;
pub const NOT_SUPPORTED: i32 = -47;
pub const WILDCARD: u32 = u32::MAX - 1;
pub const TRUE: &[u8] = &[0, 1, 1];

pub fn word(number: u32) -> Vec<u8> {
    number.to_be_bytes().into()
}

pub fn size(number: usize) -> Vec<u8> {
    [&[0, 15], &(number as u64).to_be_bytes()[..]].concat()
}

pub fn string(text: &str) -> Vec<u8> {
    [&word(text.len() as u32 + 1), text.as_bytes(), &[0]].concat()
}

pub fn text_value(text: &str) -> Vec<u8> {
    [vec![0, 3], string(text)].concat()
}

pub fn item(field: impl AsRef<[u8]>) -> Vec<u8> {
    [&word(1), field.as_ref()].concat()
}

pub fn list(fields: &[Vec<u8>]) -> Vec<u8> {
    let count = if fields.is_empty() { Vec::new() } else { word(fields.len() as u32) };
    [item(size(fields.len())), count, fields.concat()].concat()
}

pub fn info(key: &str, value: &[u8]) -> Vec<u8> {
    [&string(key), &word(0), value].concat()
}

pub fn handshake(namespace: &str, rank: u32, encoding: &str) -> Vec<u8> {
    let body = [
        &b"native\0\0\0\0\x08credentl\0"[..],
        namespace.as_bytes(),
        b"\0",
        &word(rank),
        b"4.2.2\0",
        encoding.as_bytes(),
        b"\0\x01hash\0\0",
    ]
    .concat();
    [[u32::MAX, u32::MAX, body.len() as u32, 0].map(u32::to_ne_bytes).concat(), body].concat()
}

pub fn request(command: u8, items: &[Vec<u8>]) -> Vec<u8> {
    let body = [item([command]), items.concat()].concat();
    [[0, 101, body.len() as u32, 0].map(word).concat(), body].concat()
}

/// A commit of packed values; scope 1 is the same host and 2 the others.
pub fn commit_in(scopes: &[u8], values: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let pairs: Vec<u8> =
        values.iter().flat_map(|(key, value)| item([&string(key)[..], value].concat())).collect();
    let buffer = item([vec![1], size(pairs.len()), pairs].concat());
    request(2, &scopes.iter().map(|&scope| [item([scope]), buffer.clone()].concat()).collect::<Vec<_>>())
}

pub fn commit(values: &[(&str, &str)]) -> Vec<u8> {
    commit_in(&[1, 2], &values.iter().map(|&(key, text)| (key, text_value(text))).collect::<Vec<_>>())
}

pub fn fence(ranks: &[u32], collect: bool) -> Vec<u8> {
    let members: Vec<_> = ranks.iter().map(|&rank| [string(NAMESPACE), word(rank)].concat()).collect();
    request(3, &[list(&members), list(&Vec::from_iter(collect.then(|| info("pmix.collect", TRUE))))])
}

pub fn get_with(rank: u32, key: &str, infos: &[Vec<u8>]) -> Vec<u8> {
    request(4, &[item(string(NAMESPACE)), item(word(rank)), list(infos), item(string(key))])
}

pub fn get(rank: u32, key: &str) -> Vec<u8> {
    get_with(rank, key, &[])
}

pub fn holds(bytes: &[u8], part: impl AsRef<[u8]>) -> bool {
    bytes.windows(part.as_ref().len()).any(|window| window == part.as_ref())
}

/// Whether a reply has this key with this text.
pub fn has(reply: &[u8], key: &str, text: &str) -> bool {
    holds(reply, [string(key), text_value(text)].concat())
}

/// The status of each reply in `bytes`.
pub fn statuses(mut bytes: &[u8]) -> Vec<i32> {
    let mut statuses = Vec::new();
    while !bytes.is_empty() {
        let at = |offset| i32::from_be_bytes(*bytes[offset..].first_chunk().unwrap());
        assert_eq!((at(4), at(16)), (101, 1), "a reply repeats the tag and starts with one status");
        statuses.push(at(20));
        bytes = &bytes[16 + at(8) as usize..];
    }
    statuses
}

impl Cluster {
    /// Connects every rank by PMIx.
    pub fn pmix_ranks(&mut self) -> Vec<Connection> {
        let ranks = 0..self.placement.size();
        let connect = |rank| {
            let connection = self.connect_pmix(self.host_of(rank));
            assert_eq!(self.exchange(connection, &handshake(NAMESPACE, rank, "v3"))[..4], [0; 4]);
            connection
        };
        ranks.map(connect).collect()
    }

    /// Sends a request, and returns the statuses of the replies that have come.
    pub fn call(&mut self, connection: Connection, request: &[u8]) -> Vec<i32> {
        statuses(&self.exchange(connection, request))
    }

    /// Takes all of `ranks` through a fence over the whole job.
    pub fn fence_all(&mut self, ranks: &[Connection], collect: bool) {
        for rank in ranks {
            self.servers[rank.host].receive(rank.client, &fence(&[WILDCARD], collect));
        }
        for &rank in ranks {
            assert_eq!(statuses(&self.read(rank)), [0]);
        }
    }
}
