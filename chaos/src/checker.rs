//! The promises, as a function of a history.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use crate::history::{self, Answer, Entry, Event, Fact, Moment};

const NOTHING_LOST: &str = "no acknowledged change is lost";
const NO_OVERSPENDING: &str = "no token is overspent";
const NO_KEY: &str = "no decommissioned node gets a key";
const ONE_CLUSTER: &str = "there is one cluster and one CA";
const CONVERGENCE: &str = "everything converges once the faults stop";

/// Each promise that is broken, with its cases.
pub fn check(history: &[Entry]) -> BTreeMap<&'static str, Vec<String>> {
    let mut checker = Checker::default();
    history.iter().enumerate().for_each(|(at, entry)| checker.take_in(at, &entry.event));
    for entry in history {
        if let Event::Token { id, uses, contenders } = &entry.event {
            let admitted = contenders
                .iter()
                .filter(|node| checker.ever.contains(&history::node(node)))
                .count();
            if admitted > *uses {
                checker.fail(
                    NO_OVERSPENDING,
                    format!("token {id} has let in {admitted} nodes on {uses} uses"),
                );
            }
        }
    }
    checker.broken
}

#[derive(Default)]
struct Checker<'a> {
    /// Whether each fact is to hold, and where in the history that was acknowledged.
    settled: HashMap<&'a Fact, (bool, Moment)>,
    /// Those that the latest survey is at odds with.
    disputed: BTreeSet<&'a Fact>,
    shown: HashSet<&'a Fact>,
    /// All that were ever shown or acknowledged.
    ever: HashSet<&'a Fact>,
    doomed: HashSet<&'a str>,
    identity: Option<(&'a str, u64, &'a str)>,
    broken: BTreeMap<&'static str, Vec<String>>,
}

impl<'a> Checker<'a> {
    fn take_in(&mut self, at: Moment, event: &'a Event) {
        match event {
            Event::Acknowledged { fact } => {
                self.ever.insert(fact);
                self.settle(fact, true, at);
            }
            Event::Removed { fact } => self.settle(fact, false, at),
            Event::Survey { began, through, gained, lost } => {
                self.ever.extend(gained);
                self.shown.extend(gained);
                lost.iter().for_each(|fact| _ = self.shown.remove(fact));
                gained.iter().chain(lost).for_each(|fact| self.compare(fact));
                let is_due = |fact: &&Fact| self.settled[fact].1 < *began;
                for fact in self.disputed.extract_if(.., is_due).collect::<Vec<_>>() {
                    let verb = if self.shown.contains(fact) { "still shows" } else { "lacks" };
                    self.fail(NOTHING_LOST, format!("line {}: {through} {verb} `{fact}`", at + 1));
                }
            }
            Event::Doomed { node } => _ = self.doomed.insert(node),
            Event::Join { began, node, answer } => {
                let is_gone = self
                    .settled
                    .get(&history::decommissioned(node))
                    .is_some_and(|(_, at)| at < began);
                let line = at + 1;
                match answer {
                    Answer::ItsKey | Answer::AnotherKey if is_gone => {
                        self.fail(NO_KEY, format!("line {line}: {node} has one"))
                    }
                    Answer::Decommissioned if !self.doomed.contains(node.as_str()) => self.fail(
                        NOTHING_LOST,
                        format!("line {line}: {node} is decommissioned unasked"),
                    ),
                    Answer::ItsKey | Answer::Decommissioned => {}
                    Answer::AnotherKey => {
                        self.fail(NOTHING_LOST, format!("line {line}: {node} is given another key"))
                    }
                    Answer::Refused(why) => self.fail(
                        NOTHING_LOST,
                        format!("line {line}: {node} is refused its key: {why}"),
                    ),
                }
            }
            Event::Identity { through, cluster, epoch, ca } => {
                let seen = (cluster.as_str(), *epoch, ca.as_str());
                let first = *self.identity.get_or_insert(seen);
                if seen != first {
                    self.fail(
                        ONE_CLUSTER,
                        format!(
                            "{through} serves {seen:?}, and the first curator served {first:?}"
                        ),
                    );
                }
            }
            Event::Unwell { why } => self.fail(CONVERGENCE, why.clone()),
            Event::Fault { .. } | Event::Healed { .. } | Event::Token { .. } => {}
        }
    }

    fn settle(&mut self, fact: &'a Fact, holds: bool, at: Moment) {
        self.settled.entry(fact).or_insert((holds, at));
        self.compare(fact);
    }

    fn compare(&mut self, fact: &'a Fact) {
        match self.settled.get(fact) {
            Some((holds, _)) if *holds != self.shown.contains(fact) => self.disputed.insert(fact),
            _ => self.disputed.remove(fact),
        };
    }

    fn fail(&mut self, promise: &'static str, case: String) {
        self.broken.entry(promise).or_default().push(case);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn broken<const N: usize>(events: [Event; N]) -> Vec<&'static str> {
        check(&events.map(|event| Entry { time: 0.0, event })).into_keys().collect()
    }

    fn acknowledged(fact: &str) -> Event {
        Event::Acknowledged { fact: fact.into() }
    }

    fn survey(began: Moment, gained: &[&str], lost: &[&str]) -> Event {
        let set = |facts: &[&str]| facts.iter().map(ToString::to_string).collect();
        Event::Survey { began, through: "node-1".into(), gained: set(gained), lost: set(lost) }
    }

    #[test]
    fn a_change_must_show_in_every_read_that_begins_after_it() {
        assert!(
            broken([acknowledged("a"), survey(0, &[], &[]), survey(2, &["a"], &[])]).is_empty()
        );
        assert_eq!(
            broken([acknowledged("a"), survey(0, &[], &[]), survey(2, &[], &[])]),
            [NOTHING_LOST]
        );
        assert_eq!(
            broken([acknowledged("a"), survey(1, &["a"], &[]), survey(2, &[], &["a"])]),
            [NOTHING_LOST]
        );
        let removed = || Event::Removed { fact: "a".into() };
        assert!(broken([survey(0, &["a"], &[]), removed(), survey(2, &[], &["a"])]).is_empty());
        assert_eq!(
            broken([survey(0, &["a"], &[]), removed(), survey(2, &[], &[])]),
            [NOTHING_LOST]
        );
    }

    #[test]
    fn a_use_counts_whether_or_not_its_answer_arrived() {
        let token =
            || Event::Token { id: "t".into(), uses: 1, contenders: vec!["a".into(), "b".into()] };
        assert!(broken([token(), acknowledged("node a"), survey(2, &["node a"], &[])]).is_empty());
        assert_eq!(
            broken([token(), acknowledged("node a"), survey(2, &["node a", "node b"], &[])]),
            [NO_OVERSPENDING]
        );
    }

    #[test]
    fn a_key_is_given_whole_until_its_node_is_decommissioned() {
        let join = |began, answer| Event::Join { began, node: "a".into(), answer };
        assert!(broken([acknowledged("decommissioned a"), join(0, Answer::ItsKey)]).is_empty());
        assert_eq!(broken([acknowledged("decommissioned a"), join(1, Answer::ItsKey)]), [NO_KEY]);
        assert_eq!(broken([join(0, Answer::AnotherKey)]), [NOTHING_LOST]);
        assert_eq!(broken([join(0, Answer::Decommissioned)]), [NOTHING_LOST]);
        assert!(
            broken([Event::Doomed { node: "a".into() }, join(0, Answer::Decommissioned)])
                .is_empty()
        );
        assert_eq!(broken([join(0, Answer::Refused("unknown".into()))]), [NOTHING_LOST]);
    }

    #[test]
    fn a_second_ca_and_a_stuck_cluster_are_caught() {
        let identity = |ca: &str| Event::Identity {
            through: "node-1".into(),
            cluster: "c".into(),
            epoch: 1,
            ca: ca.into(),
        };
        assert!(broken([identity("x"), identity("x")]).is_empty());
        assert_eq!(broken([identity("x"), identity("y")]), [ONE_CLUSTER]);
        assert_eq!(broken([Event::Unwell { why: "stuck".into() }]), [CONVERGENCE]);
    }
}
