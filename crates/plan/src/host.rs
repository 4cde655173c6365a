//! Hosts and lists of them: what makes a valid name, and how mentions add up.

use std::collections::HashMap;
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, quoted};
use crate::pattern::{MAX_NAME, Pattern, is_number, split_outside_brackets};
use crate::rank::{MAX_HOSTS, MAX_RANKS};

const MAX_USER: usize = 64;

/// A machine that may run ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// A name or an address; IPv6 addresses have no brackets.
    pub name: String,
    /// The account to log in to, where it is not the one that ssh would choose.
    pub user: Option<String>,
    /// How many ranks it takes before it counts as full.
    pub slots: u32,
}

/// Distinct hosts in the order of their first mention. Never empty.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostList(Vec<Host>);

/// One mention of a host, for the launchers to which the order of mentions or a missing count matters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mentioned {
    /// With the slots of this mention alone.
    pub host: Host,
    /// Whether it gives a count of slots.
    pub is_counted: bool,
    /// Hydra's `binding=`.
    pub binding: Option<String>,
}

impl Mentioned {
    /// Reads a list as [`HostList::parse`] does.
    pub fn in_list(list: &str) -> Result<Vec<Self>, Error> {
        Ok(HostListBuilder::recording().read_list(list)?.mentions())
    }
}

impl HostList {
    /// Reads a list such as `node[01-16]:4,gpu1,ada@bigmem,[2001:db8::7]:2`.
    pub fn parse(list: &str) -> Result<Self, Error> {
        Ok(HostListBuilder::default().read_list(list)?.finish())
    }

    /// One host with one slot. The name is trusted, so it must not be one that ssh will be given.
    pub fn single(name: &str) -> Self {
        Self(vec![Host { name: name.to_owned(), user: None, slots: 1 }])
    }

    /// The list that mentions each of `hosts`, whose names are trusted.
    pub fn of(hosts: impl IntoIterator<Item = Host>) -> Result<Self, Error> {
        let mut list = Self(Vec::new());
        list.extend(Self(hosts.into_iter().collect()))?;
        if list.0.is_empty() { Self::parse("") } else { Ok(list) }
    }

    /// The hosts, each with the slots of all its mentions.
    pub fn hosts(&self) -> &[Host] {
        &self.0
    }

    /// Adds the mentions of `other`. After an error the list is unchanged.
    pub fn extend(&mut self, other: HostList) -> Result<(), Error> {
        let mut builder = HostListBuilder::default();
        self.0.iter().cloned().chain(other.0).try_for_each(|host| builder.add_host(host))?;
        self.0 = builder.hosts;
        Ok(())
    }
}

/// One `[user@]hosts[:slots]`, with its ranges not yet expanded.
pub(crate) struct Mention<'a> {
    pub user: Option<&'a str>,
    pub hosts: &'a str,
    pub slots: Option<u32>,
    pub binding: Option<String>,
}

impl<'a> Mention<'a> {
    pub fn parse(entry: &'a str) -> Result<Self, Error> {
        let (user, rest) = entry.split_once('@').map_or((None, entry), |(user, rest)| (Some(user), rest));
        if is_ipv6(rest) {
            return Ok(Self { user, hosts: rest, slots: None, binding: None });
        }
        let (hosts, slots) = match rest.rsplit_once(':') {
            Some((hosts, slots)) if !slots.contains(']') => (hosts, Some(parse_slots(slots)?)),
            _ => (rest, None),
        };
        let bracketed = hosts.strip_prefix('[').and_then(|hosts| hosts.strip_suffix(']'));
        Ok(Self {
            user,
            hosts: bracketed.filter(|inside| is_ipv6(inside)).unwrap_or(hosts),
            slots,
            binding: None,
        })
    }
}

pub(crate) fn parse_slots(text: &str) -> Result<u32, Error> {
    match text.parse() {
        Ok(slots @ 1..=MAX_RANKS) if is_number(text) => Ok(slots),
        _ => Err(Error::new(
            format!("{} is not a valid number of slots", quoted(text)),
            format!("give a whole number from 1 to {MAX_RANKS}, or leave the host out"),
        )),
    }
}

/// Sums mentions into a list.
#[derive(Default)]
pub(crate) struct HostListBuilder {
    hosts: Vec<Host>,
    /// By lower-case name, since DNS ignores case.
    index: HashMap<String, usize>,
    /// Names that came from ranges. Repeats count too, or a short input could ask for endless work.
    expanded: u64,
    /// Kept only if they are asked for.
    mentions: Option<Vec<Mentioned>>,
}

impl HostListBuilder {
    pub fn recording() -> Self {
        Self { mentions: Some(Vec::new()), ..Self::default() }
    }

    fn read_list(mut self, list: &str) -> Result<Self, Error> {
        for entry in split_outside_brackets(list, |c| c == ',' || c.is_whitespace()) {
            Mention::parse(entry)
                .and_then(|mention| self.add(&mention))
                .map_err(|e| e.at(format!("host list, at {}", quoted(entry))))?;
        }
        self.unless_empty()
            .ok_or_else(|| Error::new("the host list is empty", "name some hosts, as in -H a,b:4"))
    }

    pub fn add(&mut self, mention: &Mention<'_>) -> Result<(), Error> {
        mention.user.map_or(Ok(()), check_user)?;
        if is_ipv6(mention.hosts) {
            return self.add_named(mention.hosts.to_owned(), mention);
        }
        let pattern = Pattern::parse(mention.hosts)?;
        if pattern.count() > 1 {
            self.expanded = self.expanded.saturating_add(pattern.count());
        }
        if self.expanded > u64::from(MAX_HOSTS) {
            return Err(too_many_hosts(mention.hosts));
        }
        pattern.names().try_for_each(|name| {
            check_name(&name)?;
            self.add_named(name, mention)
        })
    }

    fn add_named(&mut self, name: String, mention: &Mention<'_>) -> Result<(), Error> {
        let host = Host { name, user: mention.user.map(str::to_owned), slots: mention.slots.unwrap_or(1) };
        if let Some(mentions) = &mut self.mentions {
            let (is_counted, binding) = (mention.slots.is_some(), mention.binding.clone());
            mentions.push(Mentioned { host: host.clone(), is_counted, binding });
        }
        self.add_host(host)
    }

    fn add_host(&mut self, host: Host) -> Result<(), Error> {
        let next = self.hosts.len();
        let index = *self.index.entry(host.name.to_ascii_lowercase()).or_insert(next);
        let Some(known) = self.hosts.get_mut(index) else {
            if next == MAX_HOSTS as usize {
                return Err(too_many_hosts(&host.name));
            }
            self.hosts.push(host);
            return Ok(());
        };
        match (&known.user, host.user) {
            (Some(first), Some(second)) if *first != second => {
                return Err(Error::new(
                    format!("{} has two users, {first} and {second}", quoted(&host.name)),
                    "a job logs in to each host as one user; keep one of them",
                ));
            }
            (None, user) => known.user = user,
            _ => {}
        }
        known.slots = known.slots.saturating_add(host.slots);
        if known.slots > MAX_RANKS {
            let problem = format!("the slots of {} add up to more than {MAX_RANKS}", quoted(&host.name));
            return Err(Error::new(problem, "give it fewer: no job has more ranks than that"));
        }
        Ok(())
    }

    pub fn unless_empty(self) -> Option<Self> {
        (!self.hosts.is_empty()).then_some(self)
    }

    pub fn finish(self) -> HostList {
        HostList(self.hosts)
    }

    pub fn mentions(self) -> Vec<Mentioned> {
        self.mentions.unwrap_or_default()
    }
}

pub(crate) fn too_many_hosts(culprit: &str) -> Error {
    Error::new(
        format!("{} takes the job past the limit of {MAX_HOSTS} hosts", quoted(culprit)),
        "check the ranges, and name fewer hosts",
    )
}

fn is_ipv6(text: &str) -> bool {
    text.parse::<Ipv6Addr>().is_ok()
}

/// Whether a word means only itself to ssh and to any shell.
fn is_inert(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && word.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

fn check_name(name: &str) -> Result<(), Error> {
    let help = if is_number(name) {
        "a count of slots follows its host, as in node1:4"
    } else if name.len() > MAX_NAME {
        "a name has at most 253 characters"
    } else if !is_inert(name) {
        "a name has letters, digits, `-`, `.` and `_`, and starts with a letter or digit"
    } else {
        return Ok(());
    };
    Err(Error::new(format!("{} is not a host name", quoted(name)), help))
}

fn check_user(user: &str) -> Result<(), Error> {
    if is_inert(user) && user.len() <= MAX_USER {
        return Ok(());
    }
    Err(Error::new(
        format!("{} is not a user name", quoted(user)),
        "use letters, digits, `-`, `.` and `_`, or set `User` for the host in ~/.ssh/config",
    ))
}
