//! `s3://BUCKET/PREFIX`.

use std::fmt;
use std::str::FromStr;

/// S3 allows 1024 bytes in a key. The rest is for our own names.
const MAX_PREFIX: usize = 768;

/// A bucket, and the prefix that one job has there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    pub(crate) bucket: String,
    /// Its components, each followed by a slash. It may be empty.
    prefix: String,
}

impl Location {
    /// The bucket's name for our `key`.
    pub(crate) fn object(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    /// What begins the names of all objects below `key`, which may be empty.
    pub(crate) fn below(&self, key: &str) -> String {
        self.object(key) + if key.is_empty() { "" } else { "/" }
    }
}

impl FromStr for Location {
    type Err = String;

    /// Slashes that are doubled or come last mean nothing, as in a path.
    fn from_str(text: &str) -> Result<Self, String> {
        let rest = text.strip_prefix("s3://").ok_or("give s3://BUCKET/PREFIX")?;
        let (bucket, path) = rest.split_once('/').unwrap_or((rest, ""));
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        if !(3..=255).contains(&bucket.len()) || !bucket.bytes().all(is_allowed) || bucket.starts_with('.') {
            return Err(
                "give s3://BUCKET/PREFIX, where BUCKET has three or more letters, digits, dots or hyphens"
                    .into(),
            );
        }
        let components = Vec::from_iter(path.split('/').filter(|component| !component.is_empty()));
        // HTTP clients and proxies would resolve these, and so reach another job's objects.
        if components.iter().any(|component| matches!(*component, "." | "..")) {
            return Err("give a prefix without the components . and ..".into());
        } else if path.len() > MAX_PREFIX || path.contains(char::is_control) {
            return Err(format!("give a prefix of at most {MAX_PREFIX} bytes, without control characters"));
        }
        Ok(Self { bucket: bucket.into(), prefix: components.iter().map(|it| format!("{it}/")).collect() })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(format!("s3://{}/{}", self.bucket, self.prefix).trim_end_matches('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_prefix_is_one_location() {
        for text in ["s3://bucket/a b/c", "s3://bucket//a b//c/"] {
            let location: Location = text.parse().unwrap();
            assert_eq!((&*location.to_string(), &*location.below("d")), ("s3://bucket/a b/c", "a b/c/d/"));
        }
        assert_eq!("s3://bucket/".parse::<Location>().unwrap().below(""), "");
    }

    #[test]
    fn what_could_name_another_place_is_refused() {
        for text in [
            "s3://",
            "s3:///a",
            "s3://key:secret@bucket/a",
            "s3://bucket/a/../b",
            "s3://bucket/a\nb",
            "s3://...",
        ] {
            assert!(text.parse::<Location>().is_err(), "{text}");
        }
    }
}
