//! Decides from where all ranks stand whether a job is hung, and which ranks the others wait for.

use std::collections::BTreeMap;
use std::time::Duration;

use plan::RankSet;
use proto::text::{self, period, typed};
use proto::{Error, Hang, Kind, Spec, Standstill, Wait};

/// The most places that a report lists.
const MAX_PLACES: usize = 10;

type Groups = [(RankSet, Standstill)];

fn waits_for_ranks(wait: Wait) -> bool {
    matches!(wait, Wait::Message | Wait::Collective | Wait::Finalize)
}

/// A rank that wakes now and then, and waits for no other, may just have little to do. If all are stopped, someone has meant that.
pub(super) fn is_hung(groups: &Groups) -> bool {
    let any = |test: fn(&Standstill) -> bool| groups.iter().any(|(_, standstill)| test(standstill));
    any(|it| it.wait != Wait::Stopped)
        && !any(|it| it.has_woken && matches!(it.wait, Wait::Other | Wait::Lock))
}

/// Whether nothing from outside the job could end the wait.
pub(super) fn is_surely_stuck(groups: &Groups) -> bool {
    let is_closed = |it: &Standstill| {
        waits_for_ranks(it.wait) || it.wait == Wait::Stopped || it.wait == Wait::Lock && !it.has_woken
    };
    groups.iter().any(|(_, it)| waits_for_ranks(it.wait)) && groups.iter().all(|(_, it)| is_closed(it))
}

/// The ranks in each place, and whether the others wait for them. Those come first, and then the smallest groups.
fn judge(groups: Vec<(RankSet, Standstill)>) -> Vec<(bool, RankSet, Wait, String)> {
    let mut places = BTreeMap::<_, Vec<_>>::new();
    for (ranks, Standstill { wait, place, .. }) in groups {
        places.entry((wait, place)).or_default().extend(ranks.runs().map(|run| (run.start, run.end)));
    }
    let places =
        Vec::from_iter(places.into_iter().map(|((wait, place), runs)| (RankSet::from(runs), wait, place)));
    let count =
        |test: &dyn Fn(Wait) -> bool| places.iter().filter(|it| test(it.1)).map(|it| it.0.len()).sum::<u32>();
    let [stopped, messages, collectives, finalizing] =
        [Wait::Stopped, Wait::Message, Wait::Collective, Wait::Finalize].map(|wait| count(&|it| it == wait));
    let (elsewhere, sizes) =
        (count(&|it| !waits_for_ranks(it)), places.iter().filter(|it| it.1 == Wait::Collective));
    let smallest = sizes.map(|it| it.0.len()).min();

    let is_blamed = |ranks: &RankSet, wait| match wait {
        _ if stopped > 0 => wait == Wait::Stopped,
        _ if elsewhere > 0 => !waits_for_ranks(wait),
        // It takes two to wait for each other. A single one waits for a rank that has gone on without sending.
        _ if messages > 1 || collectives + finalizing == 0 => wait == Wait::Message,
        _ if finalizing > 0 => wait == Wait::Finalize,
        // They have skipped the collective in which the others are.
        _ => wait == Wait::Collective && Some(ranks.len()) == smallest,
    };
    let mut judged = Vec::from_iter(
        places.iter().cloned().map(|(ranks, wait, place)| (is_blamed(&ranks, wait), ranks, wait, place)),
    );
    judged.sort_by_key(|(is_blamed, ranks, ..)| (!is_blamed, ranks.len(), ranks.iter().next()));
    judged
}

/// `ends` says whether the job is ended for it.
pub(super) fn describe(spec: &Spec, groups: Vec<(RankSet, Standstill)>, time: Duration, ends: bool) -> Hang {
    let places = judge(groups);
    let hosts = |ranks: &RankSet| spec.host_names(spec.daemons_of(ranks).iter());
    let line = |(_, ranks, wait, place): &(bool, RankSet, Wait, String)| {
        let verb = if ranks.len() == 1 { "is" } else { "are" };
        let how = if *wait == Wait::Stopped { " stopped by a signal" } else { "" };
        format!("{} on {} {verb}{how} in {place:.300}", text::ranks(ranks), hosts(ranks))
    };
    let blamed = places.iter().filter(|it| it.0).flat_map(|it| it.1.runs().map(|run| (run.start, run.end)));
    let ranks = RankSet::from(Vec::from_iter(blamed));
    let mut report = Error::new(Kind::Timeout, format!("the job has made no progress for {}", period(time)));
    let (culprits, others) = places.split_at(places.partition_point(|it| it.0));
    if !culprits.is_empty() {
        report = report.because(Vec::from_iter(culprits.iter().take(2).map(line)).join("; "));
    }
    report = culprits.iter().skip(2).take(MAX_PLACES / 2).fold(report, |report, it| report.detail(line(it)));
    report = others
        .iter()
        .take(MAX_PLACES / 2)
        .fold(report, |report, it| report.detail(format!("meanwhile {}", line(it))));
    if let more @ 1.. =
        culprits.len().saturating_sub(2 + MAX_PLACES / 2) + others.len().saturating_sub(MAX_PLACES / 2)
    {
        report = report.detail(format!("other ranks are in {more} more places"));
    }
    let help = match ends {
        true => "if the job only waits for that long, raise --hang-timeout".into(),
        false => format!(
            "`rankrun stacks {}` shows more; --hang-timeout ends such a job, or has it recover",
            typed(&spec.job.id)
        ),
    };
    Hang { hosts: hosts(&ranks), ranks, report: report.help(help) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A letter for each rank's wait. Capitals are ranks that wake now and then, and a digit is a collective's place.
    fn groups(ranks: &str) -> Vec<(RankSet, Standstill)> {
        let group = |(rank, letter): (u32, char)| {
            let wait = match letter.to_ascii_lowercase() {
                's' => Wait::Stopped,
                'm' => Wait::Message,
                'f' => Wait::Finalize,
                'd' => Wait::DataLoader,
                'l' => Wait::Lock,
                'o' => Wait::Other,
                _ => Wait::Collective,
            };
            let standstill = Standstill { wait, place: letter.into(), has_woken: letter.is_uppercase() };
            (RankSet::from(vec![(rank, rank + 1)]), standstill)
        };
        (0..).zip(ranks.chars()).map(group).collect()
    }

    #[test]
    fn the_ranks_that_the_others_wait_for_are_blamed() {
        let cases = [
            ("11l1", "2"),
            ("1sl1", "1"),
            ("D1", "0"),
            ("1mmf", "1-2"),
            ("mf", "1"),
            ("11f", "2"),
            ("1211", "1"),
            ("mm", "0-1"),
            ("12", "0-1"),
        ];
        for (ranks, blamed) in cases {
            let judged = judge(groups(ranks)).into_iter().filter(|it| it.0);
            assert_eq!(
                RankSet::from_iter(judged.flat_map(|it| Vec::from_iter(it.1.iter()))).to_string(),
                blamed,
                "{ranks}"
            );
        }
    }

    #[test]
    fn a_stopped_job_and_one_with_little_to_do_are_not_hung_and_few_are_surely_stuck() {
        let verdicts = |test: fn(&Groups) -> bool| {
            Vec::from_iter(
                ["ss", "OO", "oo", "O1", "o1", "l1", "s1", "12", "D"]
                    .into_iter()
                    .filter(|it| test(&groups(it))),
            )
        };
        assert_eq!(verdicts(is_hung), ["oo", "o1", "l1", "s1", "12", "D"]);
        assert_eq!(verdicts(is_surely_stuck), ["l1", "s1", "12"]);
    }
}
