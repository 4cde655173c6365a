//! Signs requests, sends them, and repeats those that fail for a passing reason.

use std::io::Read;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rusty_s3::{Credentials, S3Action, UrlStyle};
use tracing::debug;
use ureq::http::{HeaderMap, Request};
use url::Url;

use crate::failure::{Failure, Refusal};
use crate::location::Location;
use crate::settings::Settings;

/// For how long a request is repeated.
pub(crate) const RETRY_TIME: Duration = Duration::from_secs(20);
/// The first and the longest pause between tries. Each is cut short at random, so that hosts do not come back together.
const RETRY_PAUSE: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(4));
/// For how long a signature holds. S3 allows clocks to differ by as much.
const SIGNATURE_TIME: Duration = Duration::from_secs(15 * 60);
/// The longest answer. Listings have 1000 names, and reads are made in pieces of this size.
pub(crate) const MAX_ANSWER: usize = 16 << 20;

#[derive(Debug)]
pub(crate) struct Client {
    pub location: Location,
    pub settings: Settings,
    pub retry_time: Duration,
    bucket: rusty_s3::Bucket,
}

/// A request's method and URL. Whoever sees that URL can make the request too, so it is never shown.
pub(crate) struct Signed(&'static str, Url);

pub(crate) struct Answer {
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

pub(crate) fn sign<'a, A: S3Action<'a>>(action: A) -> Signed {
    Signed(A::METHOD.to_str(), action.sign(SIGNATURE_TIME))
}

impl Client {
    pub fn new(location: Location, settings: Settings) -> Result<Self, Failure> {
        let Settings { endpoint, region, .. } = &settings;
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let url = endpoint.clone().unwrap_or_else(|| format!("https://s3.{region}.{domain}"));
        // Amazon's certificate covers a bucket as a host name only if that is a single label.
        let is_label = location.bucket.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        let style = if endpoint.is_none() && is_label { UrlStyle::VirtualHost } else { UrlStyle::Path };
        let bucket = url
            .parse()
            .ok()
            .and_then(|url| rusty_s3::Bucket::new(url, style, location.bucket.clone(), region.clone()).ok());
        let wrong = if endpoint.is_some() {
            "endpoint is no URL such as https://HOST:PORT"
        } else {
            "region is no name"
        };
        let bucket = bucket.ok_or_else(|| Failure::Settings(format!("the {wrong}")))?;
        Ok(Self { location, settings, retry_time: RETRY_TIME, bucket })
    }

    pub fn bucket(&self) -> &rusty_s3::Bucket {
        &self.bucket
    }

    /// What messages call `key`.
    pub fn name(&self, key: &str) -> PathBuf {
        let root = PathBuf::from(self.location.to_string());
        if key.is_empty() { root } else { root.join(key) }
    }

    /// For `map_err`: the failure to do `action` to `key`.
    pub fn failed<'a>(
        &'a self,
        action: &'static str,
        key: &'a str,
    ) -> impl FnOnce(Failure) -> snapshot::Error + 'a {
        move |failure| failure.at(action, self.name(key))
    }

    /// Stores a whole object, if the `condition` holds.
    pub fn put(&self, key: &str, bytes: &[u8], condition: Option<(&str, &str)>) -> Result<Answer, Failure> {
        let object = self.location.object(key);
        self.send(|bucket, keys| sign(bucket.put_object(keys, &object)), condition.as_slice(), bytes)
    }

    /// `None` if there is no such object.
    pub fn get(&self, key: &str, headers: &[(&str, &str)]) -> Result<Option<Answer>, Failure> {
        let object = self.location.object(key);
        match self.send(|bucket, keys| sign(bucket.get_object(keys, &object)), headers, &[]) {
            Err(failure) if failure.is("NoSuchKey") => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// `action` makes the request anew for each try. The server may have carried out a try that seemed to fail.
    pub fn send(
        &self,
        action: impl Fn(&rusty_s3::Bucket, Option<&Credentials>) -> Signed,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Result<Answer, Failure> {
        let (began, mut pause, mut has_renewed) = (Instant::now(), RETRY_PAUSE.0, false);
        loop {
            let credential = self.settings.credential()?;
            let (key, secret) = (credential.access_key_id, credential.secret_access_key);
            let credentials = match credential.session_token.filter(|token| !token.is_empty()) {
                Some(token) => Credentials::new_with_token(key, secret, token),
                None => Credentials::new(key, secret),
            };
            match self.try_once(action(&self.bucket, Some(&credentials)), headers, body) {
                Err(failure) if failure.is_transient() && began.elapsed() + pause < self.retry_time => {
                    debug!("trying again, since {failure}");
                    std::thread::sleep(
                        pause.mul_f64(getrandom::u32().map_or(1.0, |it| f64::from(it) / f64::from(u32::MAX))),
                    );
                    pause = (pause * 2).min(RETRY_PAUSE.1);
                }
                Err(failure) if is_about_credentials(&failure) && !has_renewed => {
                    has_renewed = true;
                    self.settings.forget_credential();
                }
                outcome => return outcome,
            }
        }
    }

    fn try_once(
        &self,
        Signed(method, url): Signed,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Result<Answer, Failure> {
        let request = Request::builder().method(method).uri(url.as_str());
        let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        let exchange = || {
            let (head, mut answer) = match method {
                "PUT" | "POST" => self.settings.agent.run(request.body(body)?),
                _ => self.settings.agent.run(request.body(())?),
            }?
            .into_parts();
            let mut body =
                Vec::with_capacity(answer.content_length().map_or(0, |it| MAX_ANSWER.min(it as usize)));
            answer.as_reader().take(MAX_ANSWER as u64).read_to_end(&mut body)?;
            Ok((head, body))
        };
        let (head, body) =
            exchange().map_err(|error| Failure::Transport(url.origin().ascii_serialization(), error))?;
        let (status, answer) = (head.status, Answer { headers: head.headers, body });

        // A POST gets its status before the work is done.
        let refusal =
            (method == "POST" || !status.is_success()).then(|| Refusal::parse(&answer.body)).flatten();
        if status.is_success() && refusal.is_none() {
            return Ok(answer);
        }
        let mut refusal = refusal.unwrap_or_default();
        (refusal.status, refusal.region) =
            (status.as_u16(), answer.header("x-amz-bucket-region").map(String::from));
        Err(Failure::Refused(refusal))
    }
}

fn is_about_credentials(failure: &Failure) -> bool {
    ["ExpiredToken", "InvalidAccessKeyId", "InvalidToken"].iter().any(|code| failure.is(code))
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn etag(&self) -> Result<String, Failure> {
        self.header("etag").map(String::from).ok_or(Failure::Unexpected("gives no ETag"))
    }

    /// Gives the body to one of `rusty_s3`'s parsers.
    pub fn parse<T, E>(&self, parse: impl FnOnce(&str) -> Result<T, E>) -> Result<T, Failure> {
        let parsed = std::str::from_utf8(&self.body).ok().and_then(|text| parse(text).ok());
        parsed.ok_or(Failure::Unexpected("gives an answer that is not S3's"))
    }
}
