//! Tells which of a scenario's faults are due.

use std::collections::BTreeMap;
use std::time::Duration;

use proto::Kind;

use super::record::Step;
use super::scenario::{Fault, Scenario, When};

/// The faults that come at a time, and not at a step.
pub(super) fn timed(scenario: &Scenario) -> impl Iterator<Item = (Duration, Fault)> {
    scenario
        .faults
        .iter()
        .filter_map(|&(when, fault)| if let When::Time(at) = when { Some((at, fault)) } else { None })
}

pub(super) struct Injections {
    faults: Vec<(When, Fault)>,
    /// The steps that keep failing, each on one machine.
    lasting: BTreeMap<(&'static str, String), Kind>,
}

impl Injections {
    pub fn new(scenario: &Scenario) -> Self {
        Self { faults: scenario.faults.clone(), lasting: BTreeMap::new() }
    }

    /// The faults that precede the step after the `earlier` ones, and the fault that changes its reply.
    pub fn at(
        &mut self,
        earlier: &[Step],
        name: &'static str,
        machine: String,
    ) -> (Vec<Fault>, Option<Fault>) {
        let is_due = |when| match when {
            When::Step(index) => index == earlier.len(),
            When::Before(its, count) => {
                its == name && count == earlier.iter().filter(|it| it.name == name).count()
            }
            When::Time(_) => false,
        };
        let (mut before, mut in_reply, key) = (Vec::new(), None, (name, machine));
        for &(_, fault) in self.faults.iter().filter(|(when, _)| is_due(*when)) {
            match fault {
                Fault::KeepsFailing(kind) => _ = self.lasting.insert(key.clone(), kind),
                Fault::Fails(_)
                | Fault::WrongReply
                | Fault::StaleReply
                | Fault::HookHangs
                | Fault::HookBusy => {
                    in_reply = Some(fault);
                }
                _ => before.push(fault),
            }
        }
        (before, self.lasting.get(&key).map(|&kind| Fault::Fails(kind)).or(in_reply))
    }
}
