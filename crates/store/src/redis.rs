//! A store in a Redis server, whose keys expire.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use redis::{Cmd, Connection, ConnectionInfo, FromRedisValue, IntoConnectionInfo, RedisError, cmd};

use crate::claim::{LEASE_SECONDS, Renewal};
use crate::deadline::{Deadline, wait_by_polling};
use crate::nonce::nonce;
use crate::process_local::ProcessLocal;
use crate::{Claim, Error, MAX_VALUE, PersistentStore, Store, WaitLimit, limits};

const DEFAULT_EXPIRY: u32 = 24 * 3600;
const DIAL_LIMIT: Duration = Duration::from_secs(5);
const REPLY_LIMIT: Duration = Duration::from_secs(30);
/// Keeps a password off the command line.
const PASSWORD: &str = "RANKRUN_REDIS_PASSWORD";

/// Sets the expiry of a claim, unless it has passed to another process. Zero removes it.
const RENEW: &str = "return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('EXPIRE', KEYS[1], ARGV[2])";

/// Which Redis server, and how to use it. It never shows its password.
#[derive(Clone, PartialEq, Eq)]
pub struct RedisUrl {
    server: url::Url,
    prefix: String,
    expiry: u32,
}

impl RedisUrl {
    pub(crate) fn new(mut server: url::Url) -> Result<Self, &'static str> {
        let (mut prefix, mut expiry) = (String::new(), DEFAULT_EXPIRY);
        for (name, value) in server.query_pairs() {
            match &*name {
                "prefix" => prefix = value.into_owned(),
                "expire" => {
                    expiry =
                        value.parse().ok().filter(|&seconds| seconds > 0).ok_or("expire= takes seconds")?
                }
                _ => return Err("a Redis store's options are prefix= and expire="),
            }
        }
        server.set_query(None);
        let url = Self { server, prefix, expiry };
        match url.info() {
            Ok(_) if url.server.fragment().is_none() => Ok(url),
            _ => Err("give redis://[USER:PASSWORD@]HOST[:PORT][/DATABASE]"),
        }
    }

    fn info(&self) -> Result<ConnectionInfo, RedisError> {
        let info = self.server.as_str().into_connection_info()?;
        let mut settings = info.redis_settings().clone().set_skip_set_lib_name();
        if let (None, Ok(password)) = (self.server.password(), std::env::var(PASSWORD)) {
            settings = settings.set_password(password);
        }
        Ok(info.set_redis_settings(settings))
    }

    fn connect(&self) -> Result<Connection, RedisError> {
        let mut connection = redis::Client::open(self.info()?)?.get_connection_with_timeout(DIAL_LIMIT)?;
        connection.set_read_timeout(Some(REPLY_LIMIT))?;
        connection.set_write_timeout(Some(REPLY_LIMIT))?;
        cmd("PING").exec(&mut connection)?;
        Ok(connection)
    }

    fn explain(&self, error: &RedisError) -> String {
        let help = match (error.kind(), error.code()) {
            (redis::ErrorKind::AuthenticationFailed, _) | (_, Some("NOAUTH" | "WRONGPASS")) => {
                format!("give its password in {PASSWORD}, or in the URL")
            }
            (_, Some("NOPERM")) => {
                "allow its user PING, GET, SET, DEL, EXPIRE and EVAL on the keys rankrun:*".to_owned()
            }
            _ => "check that the server runs, and that this host can reach it".to_owned(),
        };
        format!("cannot use the store at {self}: {error}\n  help: {help}")
    }
}

impl fmt::Display for RedisUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "redis://{}", &self.server[url::Position::BeforeHost..])
    }
}

impl fmt::Debug for RedisUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A store in a Redis server. Clones share one connection, which closes with the last of them.
#[derive(Clone)]
pub struct Redis {
    url: RedisUrl,
    connection: Arc<Mutex<Option<ProcessLocal<Connection>>>>,
}

impl Redis {
    /// Connects, as soon as the server is up.
    pub fn open(url: &RedisUrl, limit: WaitLimit) -> Result<Self, Error> {
        let mut problem = String::new();
        let connection = Deadline::new(limit).poll(|| match url.connect() {
            Ok(connection) => Ok(Some(connection)),
            Err(error) if error.is_io_error() || error.code() == Some("LOADING") => {
                problem = url.explain(&error);
                Ok(None)
            }
            Err(error) => Err(Error::other(url.explain(&error))),
        })?;
        let connection = connection.ok_or(Error::Absent(problem))?;
        Ok(Self { url: url.clone(), connection: Arc::new(Mutex::new(Some(ProcessLocal::new(connection)))) })
    }

    fn key(&self, kind: &str, key: &str) -> String {
        format!("rankrun:{}:{kind}:{key}", self.url.prefix)
    }

    /// Servers close idle connections, so a command is tried once more on a new one. All can be repeated.
    fn ask<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Error> {
        let mut kept = self.connection.lock().unwrap_or_else(PoisonError::into_inner);
        let reply =
            match kept.as_mut().and_then(ProcessLocal::get).map(|connection| command.query(connection)) {
                Some(reply) if !reply.as_ref().is_err_and(RedisError::is_io_error) => reply,
                _ => self.url.connect().and_then(|mut connection| {
                    let reply = command.query(&mut connection);
                    *kept = Some(ProcessLocal::new(connection));
                    reply
                }),
            };
        // Its reply may still come, and would be taken for the next command's.
        kept.take_if(|_| reply.as_ref().is_err_and(RedisError::is_io_error));
        reply.map_err(|error| Error::other(self.url.explain(&error)))
    }
}

impl Store for Redis {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), Error> {
        limits::check(key, value)?;
        self.ask(cmd("SET").arg(self.key("value", key)).arg(value).arg("EX").arg(self.url.expiry))
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        limits::check(key, &[])?;
        match self.ask::<Option<Vec<u8>>>(cmd("GET").arg(self.key("value", key)))? {
            Some(value) if value.len() > MAX_VALUE => Err(Error::other(format!(
                "another program has left {} bytes under {key:?} at {}\n  help: add ?prefix=NAME to the URL",
                value.len(),
                self.url
            ))),
            value => Ok(value),
        }
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Vec<u8>, Error> {
        wait_by_polling(self, key, timeout)
    }
}

impl PersistentStore for Redis {
    fn claim(&self, name: &str) -> Result<Option<Claim>, Error> {
        let (key, mark) = (self.key("claim", name), nonce()?);
        self.ask::<()>(cmd("SET").arg(&key).arg(&mark).arg("NX").arg("EX").arg(LEASE_SECONDS))?;
        let store = self.clone();
        let renew = move |seconds: u64| {
            store.ask::<bool>(cmd("EVAL").arg(RENEW).arg(1).arg(&key).arg(&mark).arg(seconds))
        };
        // The reply to SET would mislead if the command had to be repeated. And a server that forbids scripts must
        // say so now, or the claim would lapse unnoticed.
        if !renew(LEASE_SECONDS)? {
            return Ok(None);
        }
        let claim = Claim::renewed(move |renewal| {
            renew(if renewal == Renewal::Extend { LEASE_SECONDS } else { 0 }).unwrap_or(true)
        });
        claim.map(Some)
    }

    fn remove(&self, key: &str) -> Result<(), Error> {
        self.ask(cmd("DEL").arg(self.key("value", key)))
    }
}
