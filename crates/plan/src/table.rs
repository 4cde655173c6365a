//! A job's hosts by number, in a form whose size follows the irregularities of their names.
//!
//! Every daemon is sent the table. `node[000001-100000]` is one entry.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::host::Host;
use crate::rank::HostId;
use crate::saved;

/// The most digits that are taken for a number.
const MAX_DIGITS: usize = 18;

/// Hosts in order. Cloning it is cheap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "saved::HostTable", into = "saved::HostTable")]
pub struct HostTable(Arc<[Series]>);

/// Hosts that differ only in one number in their names, which counts up.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Series {
    first: Host,
    /// Where that number is in the first's name.
    digits: Range<usize>,
    /// How many hosts the table has up to its last.
    end: u32,
}

impl From<HostTable> for saved::HostTable {
    fn from(HostTable(series): HostTable) -> Self {
        let save = |Series { first: Host { name, user, slots }, digits, end }| saved::Series {
            first: saved::Host { name, user, slots },
            digits,
            end,
        };
        series.iter().cloned().map(save).collect()
    }
}

impl From<saved::HostTable> for HostTable {
    fn from(series: saved::HostTable) -> Self {
        let restore = |saved::Series { first: saved::Host { name, user, slots }, digits, end }| Series {
            first: Host { name, user, slots },
            digits,
            end,
        };
        Self(series.into_iter().map(restore).collect())
    }
}

impl HostTable {
    /// How many hosts it has.
    pub fn len(&self) -> u32 {
        self.0.last().map_or(0, |series| series.end)
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The host with this number.
    pub fn get(&self, id: HostId) -> Option<Host> {
        let index = self.0.partition_point(|series| series.end <= id.0);
        let start = index.checked_sub(1).map_or(0, |before| self.0[before].end);
        self.0.get(index).map(|series| advanced(&series.first, &series.digits, id.0 - start))
    }

    /// Every host.
    pub fn iter(&self) -> impl Iterator<Item = Host> + '_ {
        (0..self.len()).filter_map(|id| self.get(HostId(id)))
    }

    /// The slots of all hosts together.
    pub fn slots(&self) -> u64 {
        let starts = [0].into_iter().chain(self.0.iter().map(|series| series.end));
        let slots = |(series, start): (&Series, u32)| {
            u64::from(series.end.saturating_sub(start)) * u64::from(series.first.slots)
        };
        self.0.iter().zip(starts).map(slots).sum()
    }
}

impl FromIterator<Host> for HostTable {
    fn from_iter<I: IntoIterator<Item = Host>>(hosts: I) -> Self {
        let (mut table, mut length) = (Vec::<Series>::new(), 0);
        for (end, host) in (1..).zip(hosts) {
            let follows = |series: &Series| {
                let fits = |digits: &Range<usize>| advanced(&series.first, digits, length) == host;
                if length == 1 {
                    numbers_in(&series.first.name).find(fits)
                } else {
                    Some(series.digits.clone()).filter(fits)
                }
            };
            match table.last_mut().and_then(|series| Some((follows(series)?, series))) {
                Some((digits, series)) => (series.digits, series.end, length) = (digits, end, length + 1),
                None => {
                    table.push(Series { first: host, digits: 0..0, end });
                    length = 1;
                }
            }
        }
        Self(table.into())
    }
}

/// The host that is `steps` after `first` in its series.
fn advanced(first: &Host, digits: &Range<usize>, steps: u32) -> Host {
    let mut host = first.clone();
    if let Some(number) = first.name.get(digits.clone()).and_then(|digits| digits.parse::<u64>().ok()) {
        host.name.replace_range(
            digits.clone(),
            &format!("{:01$}", number.saturating_add(steps.into()), digits.len()),
        );
    }
    host
}

fn numbers_in(name: &str) -> impl Iterator<Item = Range<usize>> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let placed = runs
        .scan(0, |end, run| Some((std::mem::replace(end, *end + run.len())..*end, run[0].is_ascii_digit())));
    placed.filter(|(place, is_number)| *is_number && place.len() <= MAX_DIGITS).map(|(place, _)| place)
}
