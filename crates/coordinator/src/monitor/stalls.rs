//! Fences that ranks have been waiting in: finds out for whom, once for all the hosts that report one.

use std::collections::BTreeMap;
use std::time::Duration;

use plan::RankSet;

/// A wait below this is reported only so that a rank that has exited is noticed.
pub(crate) const WORTH_A_WARNING: Duration = Duration::from_secs(5);

struct Stall {
    round: u64,
    waited: Duration,
    answers_due: usize,
    missing: Vec<(u32, u32)>,
}

/// The latest stalled round of each set of ranks. The daemons limit how many sets there are.
#[derive(Default)]
pub(crate) struct Stalls(BTreeMap<RankSet, Stall>);

impl Stalls {
    /// Takes a daemon's report. Returns whether it is news, about which the fence's `hosts` are to be asked.
    pub fn stalled(
        &mut self,
        ranks: &RankSet,
        round: u64,
        waited: Duration,
        hosts: impl FnOnce() -> usize,
    ) -> bool {
        let is_news = self.0.get(ranks).is_none_or(|known| (known.round, known.waited) < (round, waited));
        if is_news {
            self.0.insert(ranks.clone(), Stall { round, waited, answers_due: hosts(), missing: Vec::new() });
        }
        is_news
    }

    /// Takes a host's answer. After the last one, returns the wait and the missing ranks if they are worth a warning.
    pub fn answered(
        &mut self,
        ranks: &RankSet,
        round: u64,
        missing: &RankSet,
    ) -> Option<(Duration, RankSet)> {
        let stall = self.0.get_mut(ranks).filter(|stall| stall.round == round && stall.answers_due > 0)?;
        stall.missing.extend(missing.runs().map(|run| (run.start, run.end)));
        stall.answers_due -= 1;
        let warn = stall.answers_due == 0 && stall.waited >= WORTH_A_WARNING && !stall.missing.is_empty();
        warn.then(|| (stall.waited, std::mem::take(&mut stall.missing).into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_wait_is_warned_of_once_with_every_hosts_answer() {
        let (mut stalls, all) = (Stalls::default(), RankSet::all(4));
        let (one, three) = (RankSet::from(vec![(1, 2)]), RankSet::from(vec![(3, 4)]));
        for (waited, warning) in [(Duration::from_millis(250), None), (Duration::from_secs(10), Some("1,3"))]
        {
            assert!(stalls.stalled(&all, 0, waited, || 2) && !stalls.stalled(&all, 0, waited, || 2));
            assert_eq!(stalls.answered(&all, 0, &three), None);
            assert_eq!(
                stalls.answered(&all, 0, &one).map(|(_, missing)| missing.to_string()).as_deref(),
                warning
            );
            assert_eq!(stalls.answered(&all, 0, &one), None);
        }
    }
}
