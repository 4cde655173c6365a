//! Stores in a real Redis.

use std::cell::OnceCell;
use std::io::Write;
use std::process::{Child, Command, Stdio};

use rankrun_store::{PersistentStore, Redis, Store, Url, WaitLimit, open};

use crate::{LONG, Port, assert_says, contract};

const PROGRAM: &str = "/usr/bin/redis-server";

struct Server(Child);

impl Server {
    fn start(port: &Port) -> Self {
        let options = ["--bind", "127.0.0.1", "--save", "", "--requirepass", "ses/ame", "--port"];
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL", PROGRAM]).args(options).arg(port.number.to_string());
        Self(command.stdout(Stdio::null()).spawn().unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A port for the server, if that is installed.
fn port() -> Option<Port> {
    if !std::fs::exists(PROGRAM).unwrap() {
        assert!(std::env::var_os("CI").is_none(), "this test needs {PROGRAM}; see tests/install-peers");
        let _ = writeln!(std::io::stderr(), "skipped a test of stores: it needs {PROGRAM}");
        return None;
    }
    Some(Port::reserve())
}

fn url(port: &Port, rest: &str) -> String {
    format!("redis://:ses%2Fame@127.0.0.1:{}{rest}", port.number)
}

fn redis(url: &str, limit: WaitLimit) -> Redis {
    let Ok(Url::Redis(url)) = url.parse() else { panic!("{url}") };
    Redis::open(&url, limit).unwrap()
}

#[test]
fn a_late_redis_keeps_the_contract_and_keeps_prefixes_and_databases_apart() {
    let Some(port) = port() else { return };
    let server = OnceCell::new();
    let start_it = || server.get_or_init(|| Server::start(&port)).0.id() == 0;
    let a = redis(&url(&port, ""), WaitLimit { timeout: LONG, is_interrupted: &start_it });
    let b = redis(&url(&port, "/0"), WaitLimit::of(LONG));
    contract::check(&a, &b);
    contract::check_lasting(&a, &b);
    for other in ["/1", "?prefix=other"] {
        assert_eq!(open(&url(&port, other)).unwrap().get("k").unwrap(), None);
    }
}

#[test]
fn keys_expire_and_a_closed_connection_is_made_again() {
    let Some(port) = port() else { return };
    let server = Server::start(&port);
    let store = open(&url(&port, "?expire=5000")).unwrap();
    let mut admin = ::redis::Client::open(url(&port, "")).unwrap().get_connection().unwrap();
    assert_eq!(::redis::cmd("CLIENT").arg(&["KILL", "TYPE", "normal"]).query(&mut admin), Ok(1));
    store.set("k", b"v").unwrap();
    let left: i64 = ::redis::cmd("TTL").arg("rankrun::value:k").query(&mut admin).unwrap();
    assert!((1..=5000).contains(&left), "{left}");
    drop(server);
    assert!(!assert_says(store.wait("other", LONG), &["redis://127.0.0.1:", "refused"]).contains("ses"));
}

#[test]
fn a_wrong_or_missing_password_fails_at_once_and_is_not_shown() {
    let Some(port) = port() else { return };
    let _server = Server::start(&port);
    for login in ["", ":hunter2@", "ada:hunter2@"] {
        let opened = open(&format!("redis://{login}127.0.0.1:{}", port.number));
        assert!(!assert_says(opened, &["RANKRUN_REDIS_PASSWORD"]).contains("hunter2"));
    }
}

#[test]
fn a_claim_that_could_not_be_renewed_is_refused() {
    let Some(port) = port() else { return };
    let _server = Server::start(&port);
    let store = redis(&url(&port, ""), WaitLimit::of(LONG));
    let mut admin = ::redis::Client::open(url(&port, "")).unwrap().get_connection().unwrap();
    ::redis::cmd("ACL").arg(&["SETUSER", "default", "-@scripting"]).exec(&mut admin).unwrap();
    assert_says(store.claim("leader"), &["help: allow", "EVAL"]);
}
