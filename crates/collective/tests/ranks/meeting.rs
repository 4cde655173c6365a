//! How ranks find each other, whatever else is in the store or at their ports.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Mutex;
use std::time::Duration;

use rankrun_collective::{Context, Error, Interrupt, Options, Store, limits};

use crate::{BRIEF, PAIRS, assert_sums, options, threads};

/// Remembers all that is written to a store.
#[derive(Default)]
struct Recorder {
    store: store::Memory,
    writes: Mutex<Vec<(String, Vec<u8>)>>,
}

impl Store for Recorder {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), store::Error> {
        self.writes.lock().unwrap().push((key.into(), value.into()));
        self.store.set(key, value)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, store::Error> {
        self.store.get(key)
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Vec<u8>, store::Error> {
        self.store.wait(key, timeout)
    }
}

fn meet(store: &dyn Store, size: usize) {
    threads(size, |rank| assert_sums(&Context::new(rank, size, store, options(PAIRS(rank))).unwrap()));
}

#[test]
fn one_directory_serves_contexts_in_turn_whatever_their_sizes() {
    let directory = tempfile::tempdir().unwrap();
    let store = store::open(&format!("file://{}", directory.path().display())).unwrap();
    threads(3, |rank| {
        let contexts = [(); 4].map(|()| Context::new(rank, 3, &*store, options(rank)).unwrap());
        contexts.iter().for_each(assert_sums);
    });
    meet(&*store, 2);
    meet(&*store, 5);
}

#[test]
fn whatever_a_dead_run_had_written_when_it_died_is_ignored() {
    let earlier = Recorder::default();
    meet(&earlier, 3);
    let writes = earlier.writes.into_inner().unwrap();
    for written in 1..=writes.len() {
        let store = store::Memory::default();
        writes[..written].iter().for_each(|(key, value)| store.set(key, value).unwrap());
        // Alone with those keys, neither kind of rank gets anywhere.
        for (rank, absent) in [(1, 0), (0, 1)] {
            let hasty = Options { timeout: Duration::from_millis(5), ..options(0) };
            let error = Context::new(rank, 3, &store, hasty).unwrap_err();
            let is_named = error.ranks().contains(&absent) || rank == 1 && error.ranks() == [2];
            assert!(matches!(error, Error::Timeout { .. }) && is_named, "{error}");
        }
        writes[..written].iter().for_each(|(key, value)| store.set(key, value).unwrap());
        meet(&store, 3);
    }
    let store = store::Memory::default();
    writes.iter().for_each(|(key, _)| store.set(key, b"\xc1 junk").unwrap());
    meet(&store, 3);
}

#[test]
fn a_rank_that_never_comes_is_named() {
    let store = store::Memory::default();
    let error = Context::new(0, 2, &store, Options { timeout: BRIEF, ..options(0) }).unwrap_err();
    assert!(error.to_string().starts_with("timed out after 200ms waiting for rank 1\n"), "{error}");
}

#[test]
fn ranks_that_want_different_meshes_are_all_told() {
    let store = store::Memory::default();
    for error in
        threads(3, |rank| Context::new(rank, 3, &store, Options { base: 2 + rank / 2, ..options(0) }))
    {
        assert!(error.unwrap_err().to_string().contains("rank 2 wants a full mesh of 3 ranks with base 3"));
    }
}

#[test]
fn a_meeting_can_be_interrupted_and_refuses_what_makes_no_sense() {
    let store = store::Memory::default();
    let interrupted = Options { interrupt: Some(Interrupt::new(|| true)), ..options(0) };
    assert_eq!(Context::new(1, 2, &store, interrupted).unwrap_err(), Error::Interrupted);
    let nowhere = Options { device: Some("nosuch0".into()), ..options(0) };
    for (rank, size, options) in
        [(0, 0, options(0)), (2, 2, options(0)), (0, usize::MAX, options(0)), (0, 2, nowhere)]
    {
        assert!(matches!(Context::new(rank, size, &store, options), Err(Error::Invalid(_))));
    }
}

/// The addresses on loopback in what ranks have written, where each is 127.0.0.1 and a 16-bit port in MessagePack.
fn addresses(recorder: &Recorder) -> Vec<SocketAddr> {
    let book = recorder.writes.lock().unwrap().last().unwrap().1.clone();
    let ports = book.windows(8).filter_map(|window| window.strip_prefix(b"\x94\x7f\0\0\x01\xcd"));
    ports.map(|port| ([127, 0, 0, 1], u16::from_be_bytes([port[0], port[1]])).into()).collect()
}

#[test]
fn strangers_at_the_ports_get_no_link_and_stall_nothing() {
    let store = Recorder::default();
    let contexts =
        threads(4, |rank| Context::new(rank, 4, &store, Options { lazy: true, ..options(rank) }).unwrap());
    let addresses = addresses(&store);
    assert_eq!(addresses.len(), 4);
    let mut idle = Vec::new();
    for (address, claimed_rank) in addresses.into_iter().zip([2u8, 3, 0, 200]) {
        idle.extend((0..limits::MAX_STRANGERS + 10).map(|_| TcpStream::connect(address).unwrap()));
        let (mut impostor, mut reply) = (TcpStream::connect(address).unwrap(), Vec::new());
        impostor.write_all(&[&[claimed_rank, 0, 0, 0][..], &[7; 64]].concat()).unwrap();
        impostor.read_to_end(&mut reply).unwrap();
        assert_eq!(reply.len(), 32, "it gets the challenge, and nothing more");
    }
    assert_eq!(idle[0].read_to_end(&mut Vec::new()).unwrap(), 32, "the oldest has made way");
    threads(4, |rank| {
        let mut all = [0u8; 4];
        contexts[rank].alltoall(&[rank as u8; 4], &mut all).unwrap();
        assert_eq!(all, [0, 1, 2, 3]);
    });
}
