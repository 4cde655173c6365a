//! Reads the values of options. An error completes the sentence "invalid value X for OPTION:".

use std::ffi::OsStr;
use std::ops::RangeInclusive;
use std::path::{Component, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use clap::builder::{PathBufValueParser, TypedValueParser};
use overlay::FenceAlgorithm;
use plan::Rank;
use proto::{Network, Period, Readers};
use store::{Serve, Url};

/// Ten years. A deadline must fit the clock.
const MAX_SECONDS: f64 = 10.0 * 365.0 * 86400.0;
/// The kernel's limit on an interface's name.
const MAX_INTERFACE: usize = 15;

/// A path with no symbolic link in it, as far as it exists. The job may have yet to make the rest.
pub fn real_path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| {
        let mut real = PathBuf::new();
        for component in std::path::absolute(path)?.components() {
            match component {
                Component::ParentDir => drop(real.pop()),
                name => real.push(name),
            }
            real = real.canonicalize().unwrap_or(real);
        }
        std::io::Result::Ok(real)
    })
}

/// A path, or an `s3://` URL. Taken as it stands, `gs://bucket` would be a local directory called `gs:`.
pub fn checkpoint_dir() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| match path.to_string_lossy().split_once("://") {
        Some(("s3", _)) => {
            let url = path.to_str().ok_or("give a prefix in UTF-8")?;
            url.parse().map(|location: s3::Location| location.to_string().into())
        }
        Some((scheme, _)) if !scheme.contains('/') => Err(format!(
            "snapshots cannot be kept at a URL such as {scheme}://\n  help: give the path of a directory, or s3://BUCKET/PREFIX"
        )),
        _ => Ok(path.clone()),
    })
}

/// A command, split as a shell would.
#[derive(Clone, Debug)]
pub struct Words(pub Vec<String>);

pub fn plain<T: FromStr<Err = plan::Error>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: plan::Error| error.to_string())
}

pub fn count(text: &str) -> Result<u32, String> {
    let count = text.parse().ok().filter(|count| (1..=plan::MAX_RANKS).contains(count));
    count.ok_or_else(|| format!("give a whole number from 1 to {}", plan::MAX_RANKS))
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let number = |text: &str| {
        text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.').then(|| text.parse::<f64>().ok())?
    };
    let units = [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0), ("d", 86400.0)];
    let seconds = match units.into_iter().find_map(|(unit, scale)| Some((text.strip_suffix(unit)?, scale))) {
        Some((count, scale)) => number(count).map(|count| count * scale),
        None if text.matches(':').count() <= 2 => {
            text.split(':').try_fold(0.0, |sum, part| Some(sum * 60.0 + number(part)?))
        }
        None => None,
    };
    match seconds {
        Some(seconds) if seconds <= MAX_SECONDS => Ok(Duration::from_secs_f64(seconds)),
        Some(_) => Err("give at most ten years".into()),
        None => Err("give a time such as 500ms, 90s, 10m, 2h, 1:30:00, or bare seconds".into()),
    }
}

pub fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "give a time above zero".into())
}

/// A time, or a share such as `2%`.
pub fn period(text: &str) -> Result<Period, String> {
    let Some(percent) = text.strip_suffix('%') else {
        return positive_duration(text).map(Period::Fixed).map_err(|help| help + "; or a share such as 2%");
    };
    let percent = percent.parse::<f64>().ok().filter(|percent| (0.01..=50.0).contains(percent));
    percent
        .map(|percent| Period::Share(percent / 100.0))
        .ok_or_else(|| "give a share from 0.01% to 50%".into())
}

/// A time, or `none`.
#[derive(Clone, Copy, Debug)]
pub struct Limit(pub Option<Duration>);

pub fn limit(text: &str) -> Result<Limit, String> {
    let limit = (text != "none").then(|| positive_duration(text)).transpose();
    limit.map(Limit).map_err(|help| help + "; or `none`")
}

pub fn hang_timeout(text: &str) -> Result<Limit, String> {
    Some(limit(text)?)
        .filter(|limit| limit.0.is_none_or(|timeout| timeout.as_secs() >= 1))
        .ok_or_else(|| "give 1s or more, or a healthy job will be taken for hung".into())
}

pub fn host_timeout(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|timeout| timeout.as_secs() >= 1)
        .ok_or_else(|| "give 1s or more, or healthy hosts will be lost".into())
}

pub fn nodes(text: &str) -> Result<RangeInclusive<u32>, String> {
    let (least, most) = text.split_once(':').unwrap_or((text, text));
    let range = least
        .parse()
        .ok()
        .zip(most.parse().ok())
        .filter(|&(least, most)| 0 < least && least <= most && most <= plan::MAX_HOSTS);
    range
        .map(|(least, most)| least..=most)
        .ok_or_else(|| format!("give a number from 1 to {}, or MIN:MAX", plan::MAX_HOSTS))
}

/// `HOST:PORT`, with an IPv6 address in brackets.
pub fn endpoint(text: &str, default_port: Option<u16>) -> Result<(String, u16), String> {
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok()),
        None => (text, default_port),
    };
    let host = host.trim_start_matches('[').trim_end_matches(']');
    port.filter(|_| !host.is_empty())
        .map(|port| (host.to_owned(), port))
        .ok_or_else(|| "give HOST:PORT".into())
}

/// Parses where hosts meet. A function would not do: clap repeats what one refuses, password and all.
#[derive(Clone)]
pub struct Place;

impl clap::builder::TypedValueParser for Place {
    type Value = launcher::Place;

    fn parse_ref(
        &self,
        command: &clap::Command,
        _: Option<&clap::Arg>,
        text: &OsStr,
    ) -> Result<Self::Value, clap::Error> {
        let text = text.to_string_lossy();
        let problem = match text.parse() {
            _ if text.starts_with(['/', '.']) => return Ok(launcher::Place::Directory((*text).into())),
            Ok(Url::Directory(path)) => return Ok(launcher::Place::Directory(path)),
            Ok(Url::Tcp { host, port, serve: Serve::IfFirst }) => {
                return Ok(launcher::Place::Tcp(host, port));
            }
            Ok(Url::Redis(url)) => return Ok(launcher::Place::Redis(url)),
            Err(error) if text.starts_with("redis:") => error.to_string(),
            _ => "give tcp://HOST:PORT, file:///DIRECTORY or redis://HOST[:PORT]".to_owned(),
        };
        Err(command.clone().error(
            clap::error::ErrorKind::ValueValidation,
            format!("invalid value for '--join <URL>': {problem}"),
        ))
    }
}

pub fn signal(text: &str) -> Result<i32, String> {
    sys::signal::parse(text).ok_or_else(|| "give a signal such as TERM, SIGUSR1 or 9".into())
}

/// A signal that means nothing else to a launcher, or that takes a snapshot anyway.
pub fn spare_signal(text: &str) -> Result<i32, String> {
    let spare = [
        libc::SIGUSR1,
        libc::SIGUSR2,
        libc::SIGHUP,
        libc::SIGALRM,
        libc::SIGURG,
        libc::SIGXCPU,
        libc::SIGPWR,
        libc::SIGTERM,
    ];
    Some(signal(text)?)
        .filter(|signal| spare.contains(signal) || *signal >= libc::SIGRTMIN())
        .ok_or_else(|| "give USR1, USR2, HUP, ALRM, URG, XCPU, PWR or a real-time signal".into())
}

pub fn hosts(text: &str) -> Result<plan::HostList, String> {
    plan::HostList::parse(text).map_err(|error| error.to_string())
}

pub fn readers(text: &str) -> Result<Readers, String> {
    match text {
        "all" => Ok(Readers::All),
        "none" => Ok(Readers::Nobody),
        _ => text
            .parse()
            .map(|rank| Readers::One(Rank(rank)))
            .map_err(|_| "give a rank, `all` or `none`".into()),
    }
}

pub fn fence(text: &str) -> Result<FenceAlgorithm, String> {
    let named = FenceAlgorithm::ALL.into_iter().find(|algorithm| algorithm.name() == text);
    named.ok_or_else(|| "give auto, tree, ring or bruck".into())
}

pub fn command(text: &str) -> Result<Words, String> {
    let words = shlex::split(text).filter(|words| !words.is_empty());
    words.map(Words).ok_or_else(|| "give a command such as 'ssh -p 2222', with its quotes closed".into())
}

pub fn fabric(text: &str) -> Result<proto::Fabric, String> {
    match text {
        "auto" => Ok(proto::Fabric::Auto),
        "off" => Ok(proto::Fabric::Off),
        _ if !text.is_empty() && text.chars().all(|it| it.is_ascii_alphanumeric() || "_;".contains(it)) => {
            Ok(proto::Fabric::Provider(text.into()))
        }
        _ => Err("give auto, off, or one of libfabric's providers, such as verbs or tcp".into()),
    }
}

pub fn network(text: &str) -> Result<Network, String> {
    let is_name = text.starts_with(char::is_alphabetic)
        && text.len() <= MAX_INTERFACE
        && !text.contains(['/', ' ', ',']);
    match text.parse().or_else(|_| text.parse::<std::net::IpAddr>().map(Into::into)) {
        Ok(subnet) => Ok(Network::Subnet(subnet)),
        Err(_) if is_name => Ok(Network::Interface(text.into())),
        Err(_) => Err("give one network, such as 10.1.0.0/16, or one interface, such as eth0".into()),
    }
}

pub fn ports(text: &str) -> Result<RangeInclusive<u16>, String> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    let range = low.parse().ok().zip(high.parse().ok()).filter(|&(low, high)| 0 < low && low <= high);
    range
        .map(|(low, high)| low..=high)
        .ok_or_else(|| "give a range within 1-65535, such as 50000-50100".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_in_every_documented_form() {
        let read = ["500ms", "90s", "10m", "2h", "1:30:00", "1:30", "7", "0.5", "1d"]
            .map(|text| duration(text).unwrap().as_millis());
        assert_eq!(read, [500, 90_000, 600_000, 7_200_000, 5_400_000, 90_000, 7000, 500, 86_400_000]);
    }

    #[test]
    fn what_is_no_time_is_refused() {
        for text in
            ["", "s", "-1", "1e3", "inf", "nan", "1:2:3:4", "1::2", "1 m", "5x", "99999999999999999999h"]
        {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn ports_and_networks_must_make_sense() {
        assert_eq!((ports("5-7"), ports("9")), (Ok(5..=7), Ok(9..=9)));
        assert!(["7-5", "0-5", "1-65536", "-", "a-b"].iter().all(|text| ports(text).is_err()));
        assert!(["10.0.0.0/33", "10.0.0", "", "eth0,eth1"].iter().all(|text| network(text).is_err()));
    }
}
