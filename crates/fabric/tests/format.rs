//! A snapshot holds the layer that its job started with, so every later keeper must steer that layer. This one is spelt
//! out as format 2 has it, and takes nothing from the crate. It may change only while that format is unreleased.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;

use rankrun_fabric::{Directory, Status};

/// Expects `command` from `step`, and gives `reply`.
fn exchange<T: Send>(layer: &UnixListener, command: u8, reply: &str, step: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let (keeper, mut heard) = (scope.spawn(step), [0]);
        let (mut connection, _) = layer.accept().unwrap();
        connection.read_exact(&mut heard).unwrap();
        // Nobody waits for the reply to the last command.
        let _ = connection.write_all(reply.as_bytes());
        drop(connection);
        assert_eq!(heard, [command]);
        keeper.join().unwrap()
    })
}

#[test]
fn a_keeper_steers_the_layer_of_format_2() {
    let session = tempfile::tempdir().unwrap();
    let (keeper, file) = (Directory::within(session.path()), |name| session.path().join("fabric").join(name));
    let read = |name| fs::read_to_string(file(name)).unwrap();
    keeper.create().unwrap();
    let layer = UnixListener::bind(file("1f.socket")).unwrap();

    fs::write(file("retired"), "0 0 100 200\n").unwrap();
    let status = exchange(&layer, b'd', "+2 1 30 40\n", || keeper.drain()).unwrap();
    assert_eq!(status, Status { endpoints: 2, busy: 1, sent: 130, received: 240 });
    assert!(Path::exists(&file("paused")));
    exchange(&layer, b'c', "+", || keeper.close()).unwrap();

    keeper.choose(&[("FI_PROVIDER".into(), "verbs".into()), ("GONE".into(), String::new())]).unwrap();
    assert_eq!(read("settings"), "FI_PROVIDER=verbs\nGONE=\n");
    assert_eq!(exchange(&layer, b'o', "-no device", || keeper.open()).unwrap_err().to_string(), "no device");
    assert_eq!(exchange(&layer, b'o', "+own", || keeper.open()).unwrap(), b"own");
    assert_eq!(read("retired"), "");
    exchange(&layer, b'j', "+", || keeper.join(b"own and others")).unwrap();
    assert_eq!(read("names"), "own and others");
    exchange(&layer, b'r', "+", || keeper.resume()).unwrap();
    assert!(!Path::exists(&file("paused")));

    fs::write(file("network"), "+verbs on mlx5_0").unwrap();
    assert_eq!(keeper.network(), Some(Ok("verbs on mlx5_0".into())));
}
