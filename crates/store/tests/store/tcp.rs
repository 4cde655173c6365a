//! Stores that one of their users serves.

use std::cell::OnceCell;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use rankrun_store::{Error, Serve, Store, Tcp, WaitLimit, open};

use crate::{LONG, Port, assert_says, contract};

fn tcp(port: u16, serve: Serve) -> Tcp {
    Tcp::open("127.0.0.1", port, serve, WaitLimit::of(LONG)).unwrap()
}

#[test]
fn tcp_keeps_the_contract() {
    let port = Port::reserve();
    let url = format!("tcp://127.0.0.1:{}", port.number);
    let server = open(&url).unwrap();
    contract::check(&server, &open(&url).unwrap());
}

#[test]
fn of_many_that_open_at_once_one_serves() {
    let port = Port::reserve();
    let mut stores = std::thread::scope(|threads| {
        [(); 16].map(|()| threads.spawn(|| tcp(port.number, Serve::IfFirst))).map(|it| it.join().unwrap())
    });
    stores.sort_by_key(Tcp::is_server);
    assert_eq!(stores.iter().filter(|store| store.is_server()).count(), 1);
    stores[0].set("k", b"v").unwrap();
    assert!(stores.iter().all(|store| store.get("k").unwrap().is_some()));
}

#[test]
fn a_late_server_is_waited_for() {
    let (port, server) = (Port::reserve(), OnceCell::new());
    let start_it = || !server.get_or_init(|| tcp(port.number, Serve::Yes)).is_server();
    let limit = WaitLimit { timeout: LONG, is_interrupted: &start_it };
    Tcp::open("127.0.0.1", port.number, Serve::No, limit).unwrap().set("k", b"v").unwrap();
    assert_eq!(server.get().unwrap().get("k").unwrap().unwrap(), b"v");
}

#[test]
fn the_wait_for_a_server_ends_with_its_reason_or_when_interrupted() {
    let port = Port::reserve();
    let open = |limit| Tcp::open("127.0.0.1", port.number, Serve::No, limit);
    assert_says(open(WaitLimit::of(Duration::ZERO)), &["found no store at tcp://127.0.0.1:", "refused"]);
    assert!(matches!(open(WaitLimit { timeout: LONG, is_interrupted: &|| true }), Err(Error::Interrupted)));
}

#[test]
fn the_server_outlives_its_owner_until_the_last_client_has_left() {
    let port = Port::reserve();
    let (server, client) = (tcp(port.number, Serve::Yes), tcp(port.number, Serve::No));
    assert_says(
        Tcp::open("127.0.0.1", port.number, Serve::Yes, WaitLimit::of(LONG)),
        &["cannot serve", "in use"],
    );
    server.set("k", b"v").unwrap();
    drop(server);
    assert_eq!(client.get("k").unwrap().unwrap(), b"v");
    drop(client);
    let start = std::time::Instant::now();
    while TcpListener::bind(("127.0.0.1", port.number)).is_err() {
        assert!(start.elapsed() < LONG, "the port is still taken");
        std::thread::yield_now();
    }
}

#[test]
fn a_client_that_talks_nonsense_is_dropped_and_one_that_stalls_holds_up_nobody() {
    let server = tcp(0, Serve::Yes);
    let connect = |bytes: &[u8]| {
        let mut stream = TcpStream::connect(("127.0.0.1", server.port())).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    };
    let _stalled = connect(&[0]);
    for nonsense in [&b"GET / HTTP/1.0\r\n\r\n"[..], b"\x0dping"] {
        assert_eq!(connect(nonsense).read(&mut [0]).unwrap_or(0), 0);
    }
    server.set("k", b"v").unwrap();
}

#[test]
fn another_kind_of_server_is_not_taken_for_a_store() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let other = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(b"SSH-2.0\r\n").map(|()| stream)
    });
    assert_says(
        Tcp::open("127.0.0.1", port, Serve::IfFirst, WaitLimit::of(Duration::ZERO)),
        &["not a store"],
    );
    other.join().unwrap().unwrap();
}

#[test]
fn a_client_that_skips_the_proof_changes_nothing() {
    let server = tcp(0, Serve::Yes);
    let mut stream = TcpStream::connect(("127.0.0.1", server.port())).unwrap();
    // What PyTorch's client would send: its greeting, a ping, and a value for the key `k`.
    let (magic, key, value) = (0x3C85_F7CE_u32.to_ne_bytes(), 2u64.to_ne_bytes(), 64u64.to_ne_bytes());
    stream.write_all(&[&[0][..], &magic, b"\x0drank"].concat()).unwrap();
    stream.read_exact(&mut [0; 36]).unwrap();
    stream.write_all(&[&[1][..], &key, b"/k", &value, &[7; 64]].concat()).unwrap();
    assert_eq!(stream.read(&mut [0]).unwrap_or(0), 0);
    assert_eq!(server.get("k").unwrap(), None);
}
