//! Hostfiles. One grammar covers the dialects of Open MPI, Hydra, PBS, LSF, Grid Engine and DeepSpeed:
//! a line names hosts, and each may be followed by a count and by `key=value` settings.

use crate::error::{Error, escaped, quoted};
use crate::host::{HostList, HostListBuilder, Mention, Mentioned, parse_slots};
use crate::pattern::{is_number, split_outside_brackets};
use crate::text;

/// The size of the largest hostfile.
pub const MAX_HOSTFILE_BYTES: usize = 16 << 20;

const LINE_HELP: &str = "write one host a line, as in `node1 slots=4`, and start other text with #";

impl HostList {
    /// Reads a hostfile in any dialect. `name` is only for errors.
    pub fn from_hostfile(name: &str, contents: &[u8]) -> Result<Self, Error> {
        Ok(HostListBuilder::default().read_hostfile(name, contents)?.finish())
    }
}

impl Mentioned {
    /// Reads a hostfile as [`HostList::from_hostfile`] does.
    pub fn in_hostfile(name: &str, contents: &[u8]) -> Result<Vec<Self>, Error> {
        Ok(HostListBuilder::recording().read_hostfile(name, contents)?.mentions())
    }
}

impl HostListBuilder {
    fn read_hostfile(mut self, name: &str, contents: &[u8]) -> Result<Self, Error> {
        let name = escaped(name, 200);
        if contents.len() > MAX_HOSTFILE_BYTES {
            return Err(Error::new(
                format!("hostfile {name} is larger than the limit of {} MiB", MAX_HOSTFILE_BYTES >> 20),
                "check that it is the right file; ranges such as node[1-999] make a long one short",
            ));
        }
        let text = text::normalize_text(contents);
        let lines = || (1..).zip(text.lines().map(without_comment)).filter(|(_, line)| !line.is_empty());
        let only_line = lines().nth(1).is_none();
        for (number, line) in lines() {
            text::require_decoded(line, &name, number)?;
            read_line(&tidy(line), only_line, &mut self).map_err(|e| e.at(format!("{name}:{number}")))?;
        }
        self.unless_empty().ok_or_else(|| Error::new(format!("hostfile {name} names no host"), LINE_HELP))
    }
}

pub(crate) fn without_comment(line: &str) -> &str {
    let end = [line.find('#'), line.find("//").filter(|&at| !line[..at].ends_with(':'))];
    line[..end.into_iter().flatten().min().unwrap_or(line.len())].trim()
}

/// Drops quotes, and the spaces that people put around `=` and around the `:` before a count.
pub(crate) fn tidy(line: &str) -> String {
    let is_name = |c: Option<char>| c.is_some_and(char::is_alphanumeric);
    // One within a name stays, to be refused.
    let unquote = |(at, c): (usize, char)| {
        let is_inner =
            is_name(line[..at].chars().next_back()) && is_name(line[at + c.len_utf8()..].chars().next());
        if ['"', '\'', '“', '”', '‘', '’'].contains(&c) && !is_inner { ' ' } else { c }
    };
    let unquoted: String = line.char_indices().map(unquote).collect();
    let mut tidy = String::with_capacity(line.len());
    for word in unquoted.split_whitespace() {
        let is_open = tidy.ends_with('=') || (tidy.ends_with(':') && !tidy.ends_with("::"));
        let continues = word.starts_with('=') || (word.starts_with(':') && !word.starts_with("::"));
        if !is_open && !continues {
            tidy.push(' ');
        }
        tidy += word;
    }
    tidy
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    split_outside_brackets(line, |c| " ,;".contains(c))
}

fn read_line(line: &str, only_line: bool, builder: &mut HostListBuilder) -> Result<(), Error> {
    let mut words = words(line).take(if is_grid_engine(line) { 2 } else { usize::MAX });
    let Some(first) = words.next() else { return Ok(()) };
    let mut entry = Entry::new(first)?;
    let mut several = false;
    // Bare words in a row are how LSF lists hosts, but also how a title or a table's header looks.
    let mut add = |entry: Entry<'_>, several: bool| {
        let mention = entry.finish()?;
        if several && !only_line && mention.slots.is_none() {
            return Err(Error::new(format!("cannot read {} as a host", quoted(line.trim())), LINE_HELP));
        }
        builder.add(&mention)
    };
    for word in words {
        if let Some((key, value)) = word.split_once('=') {
            entry.set(key, value)?;
        } else if entry.in_binding && is_cpu_list(word) {
            // The rest of a list such as `binding=user:0,2+3,4-7`.
            entry.mention.binding.get_or_insert_default().extend([",", word]);
        } else if is_count(word) {
            entry.set("slots", word)?;
        } else {
            several = true;
            add(std::mem::replace(&mut entry, Entry::new(word)?), several)?;
        }
    }
    add(entry, several)
}

fn is_cpu_list(word: &str) -> bool {
    word.split(['+', '-', 'x']).all(is_number)
}

/// Whether a word was meant as a count, even a bad one such as `-1` or `4.0`. `10.0.0.1` was not.
fn is_count(word: &str) -> bool {
    word.parse::<f64>().is_ok() && !word.contains(char::is_alphabetic)
}

/// Recognises `host count queue [binding or processors]`, whose queue must not be taken for a second host.
fn is_grid_engine(line: &str) -> bool {
    let mut words = words(line).peekable();
    let (Some(host), Some(count), Some(queue)) = (words.next(), words.next(), words.next()) else {
        return false;
    };
    let is_unset = |word: &str| ["UNDEFINED", "<NULL>"].iter().any(|mark| word.eq_ignore_ascii_case(mark));
    let (queue, queue_host) = queue.split_once('@').unwrap_or((queue, ""));
    let same_host = queue_host.split('.').next() == host.split('.').next();
    is_number(count)
        && (queue.ends_with(".q") || same_host || words.peek().is_some_and(|word| is_unset(word)))
        && words.all(|word| is_unset(word) || word.split([':', '-']).all(is_number))
}

#[derive(Clone, Copy)]
enum Setting {
    Slots,
    MaxSlots,
    User,
    Binding,
    /// Hydra's `ifhn=` is passed over, since daemons find the address that works.
    Interface,
}

impl Setting {
    fn named(key: &str) -> Option<Self> {
        Some(match key.to_ascii_lowercase().replace('-', "_").as_str() {
            "slots" | "cpu" | "count" => Self::Slots,
            "max_slots" | "slots_max" | "max_cpu" | "cpu_max" | "max_count" | "count_max" => Self::MaxSlots,
            "user" | "username" | "user_name" => Self::User,
            "binding" => Self::Binding,
            "ifhn" => Self::Interface,
            _ => return None,
        })
    }
}

/// A host and the settings read for it so far.
struct Entry<'a> {
    mention: Mention<'a>,
    max_slots: Option<u32>,
    in_binding: bool,
}

impl<'a> Entry<'a> {
    fn new(word: &'a str) -> Result<Self, Error> {
        if word.contains('=') {
            return Err(Error::new(format!("{} has no host before it", quoted(word)), LINE_HELP));
        }
        let mention = Mention::parse(word)?;
        // A machine may well be called `cpu`, but `slots 4` is a setting that lost its `=`.
        if mention.hosts.to_ascii_lowercase().ends_with("slots") || mention.hosts.eq_ignore_ascii_case("slot")
        {
            return Err(Error::new(format!("{} is neither a host nor a setting", quoted(word)), LINE_HELP));
        }
        Ok(Self { mention, max_slots: None, in_binding: false })
    }

    fn set(&mut self, key: &str, value: &'a str) -> Result<(), Error> {
        let Some(setting) = Setting::named(key) else {
            let help = match key {
                "port" => "set `Port` for the host in ~/.ssh/config, or use --ssh 'ssh -p PORT'",
                _ => "the settings are slots=, max_slots= and user=",
            };
            return Err(Error::new(format!("unknown setting {}", quoted(key)), help));
        };
        self.in_binding = matches!(setting, Setting::Binding);
        let (repeated, what) = match setting {
            Setting::Slots => (self.mention.slots.replace(parse_slots(value)?).is_some(), "counts of slots"),
            Setting::MaxSlots => (self.max_slots.replace(parse_slots(value)?).is_some(), "max_slots"),
            Setting::User => (self.mention.user.replace(value).is_some_and(|old| old != value), "users"),
            Setting::Binding => (self.mention.binding.replace(value.to_owned()).is_some(), "bindings"),
            Setting::Interface => return Ok(()),
        };
        if repeated {
            return Err(Error::new(format!("{} has two {what}", quoted(self.mention.hosts)), "keep one"));
        }
        Ok(())
    }

    fn finish(self) -> Result<Mention<'a>, Error> {
        if let (Some(slots), Some(max)) = (self.mention.slots, self.max_slots)
            && slots > max
        {
            let problem = format!("{} has {slots} slots but max_slots={max}", quoted(self.mention.hosts));
            return Err(Error::new(problem, "lower slots, or raise max_slots"));
        }
        Ok(Mention { slots: self.mention.slots.or(self.max_slots), ..self.mention })
    }
}
