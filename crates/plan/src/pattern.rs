//! Host names with ranges, such as `r[1-2]n[01-16,20]`: expanding them, and folding names back.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use crate::error::{Error, quoted};

/// DNS allows no longer name.
pub(crate) const MAX_NAME: usize = 253;
/// Numbers of up to this many digits fit a `u64`.
const MAX_DIGITS: usize = 18;

/// A name in which each pair of brackets stands for a choice of numbers.
pub(crate) struct Pattern<'a> {
    /// Literal text, and the brackets that follow it.
    parts: Vec<(&'a str, Choice)>,
    tail: &'a str,
}

/// What one pair of brackets holds.
#[derive(Default)]
struct Choice {
    spans: Vec<Span>,
    count: u64,
}

struct Span {
    /// How many numbers the spans before this one have.
    offset: u64,
    first: u64,
    width: usize,
}

impl<'a> Pattern<'a> {
    pub fn parse(text: &'a str) -> Result<Self, Error> {
        let bad = |why: &str| {
            Error::new(format!("{} {why}", quoted(text)), "write a range as in node[1-4] or node[01-16,20]")
        };
        let (mut parts, mut tail) = (Vec::new(), text);
        while let Some((literal, rest)) = tail.split_once('[') {
            let (inside, rest) = rest.split_once(']').ok_or_else(|| bad("has a `[` without a `]`"))?;
            if parts.len() == MAX_NAME {
                return Err(bad("has too many ranges for a host name"));
            }
            parts.push((literal, Choice::parse(inside).map_err(bad)?));
            tail = rest;
        }
        Ok(Self { parts, tail })
    }

    /// How many names it stands for, or `u64::MAX` if more.
    pub fn count(&self) -> u64 {
        self.parts.iter().fold(1, |count, (_, choice)| count.saturating_mul(choice.count))
    }

    /// The names, with the last range running fastest. The caller has bounded [`Self::count`].
    pub fn names(&self) -> impl Iterator<Item = String> {
        let count = self.count();
        (0..count).map(move |index| {
            let (mut name, mut period) = (String::new(), count);
            for (literal, choice) in &self.parts {
                period /= choice.count;
                name += literal;
                name += &choice.nth(index / period % choice.count);
            }
            name + self.tail
        })
    }
}

impl Choice {
    fn parse(inside: &str) -> Result<Self, &'static str> {
        let number = |text: &str| match text.parse::<u64>() {
            Ok(number) if is_number(text) && text.len() <= MAX_DIGITS => Ok(number),
            _ => Err("has something other than numbers and ranges in its brackets"),
        };
        let mut choice = Self::default();
        for span in inside.split(',') {
            let (low, high) = span.split_once('-').unwrap_or((span, span));
            let (first, last) = (number(low.trim())?, number(high.trim())?);
            let length = last.checked_sub(first).ok_or("has a range that runs backwards")? + 1;
            if choice.spans.len() > crate::MAX_HOSTS as usize {
                return Err("has more ranges than a job may have hosts");
            }
            choice.spans.push(Span { offset: choice.count, first, width: low.trim().len() });
            choice.count = choice.count.saturating_add(length);
        }
        Ok(choice)
    }

    fn nth(&self, index: u64) -> String {
        let span = &self.spans[self.spans.partition_point(|span| span.offset <= index) - 1];
        format!("{:01$}", span.first + (index - span.offset), span.width)
    }
}

pub(crate) fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The non-empty pieces between separators. A separator in brackets belongs to its range.
pub(crate) fn split_outside_brackets(
    text: &str,
    is_separator: impl Fn(char) -> bool,
) -> impl Iterator<Item = &str> {
    let mut inside = false;
    text.split(move |c| {
        inside = c == '[' || (inside && c != ']');
        !inside && is_separator(c)
    })
    .filter(|piece| !piece.is_empty())
}

/// Folds names into a list that `-H` accepts, such as `node[3-4],gpu1`. Repeats are dropped.
pub fn compress_hosts(names: impl IntoIterator<Item: AsRef<str>>) -> String {
    let names = Vec::from_iter(names);
    let mut families: Vec<((&str, &str), Vec<&str>)> = Vec::new();
    let mut index = HashMap::new();
    for name in &names {
        let (prefix, digits, suffix) = split_at_last_number(name.as_ref());
        let family = *index.entry((prefix, suffix, digits.is_empty())).or_insert_with(|| {
            families.push(((prefix, suffix), Vec::new()));
            families.len() - 1
        });
        families[family].1.push(digits);
    }
    let fold = |((prefix, suffix), mut numbers): ((&str, &str), Vec<&str>)| {
        numbers.sort_unstable_by_key(|digits| (digits.len(), *digits));
        numbers.dedup();
        match numbers[..] {
            [only] => format!("{prefix}{only}{suffix}"),
            _ => format!("{prefix}[{}]{suffix}", fold_numbers(&numbers)),
        }
    };
    families.into_iter().map(fold).collect::<Vec<_>>().join(",")
}

fn split_at_last_number(name: &str) -> (&str, &str, &str) {
    let (head, suffix) = name.split_at(name.trim_end_matches(|c: char| !c.is_ascii_digit()).len());
    let (prefix, digits) = head.split_at(head.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    // Brackets in an IPv6 address would mean something else.
    if digits.is_empty() || digits.len() > MAX_DIGITS || name.contains(':') {
        return (name, "", "");
    }
    (prefix, digits, suffix)
}

fn fold_numbers(sorted: &[&str]) -> String {
    let mut spans: Vec<RangeInclusive<&str>> = Vec::new();
    let continues = |span: &RangeInclusive<&str>, digits: &str| {
        span.end().parse().is_ok_and(|last: u64| digits == format!("{:01$}", last + 1, span.start().len()))
    };
    for &digits in sorted {
        match spans.last_mut() {
            Some(span) if continues(span, digits) => *span = span.start()..=digits,
            _ => spans.push(digits..=digits),
        }
    }
    let show = |span: RangeInclusive<&str>| match span.into_inner() {
        (first, last) if first == last => first.to_owned(),
        (first, last) => format!("{first}-{last}"),
    };
    spans.into_iter().map(show).collect::<Vec<_>>().join(",")
}
