//! The promises, as a function of a history.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use crate::history::{self, Answer, Entry, Event, Fact, Moment, Subject};

const NOTHING_LOST: &str = "no acknowledged change is lost";
const NO_OVERSPENDING: &str = "no token is overspent";
const NO_KEY: &str = "no decommissioned node gets a key";
const NO_REVOKED_USER: &str = "no revoked user is served";
const AUDIT_KEPT: &str = "no audit entry goes early";
const ONE_CLUSTER: &str = "there is one cluster and one line of CAs";
const SITE_OPENS: &str = "two neighbours open with no uplink, and one alone does not";
const UPDATED: &str = "every node runs the last acknowledged update";
const FALL_BACK_EXPLAINED: &str = "a node that falls back says why";
const ROLLED_OUT: &str = "each selected node runs the service's last acknowledged revision, once";
const CONVERGENCE: &str = "everything converges once the faults stop";

/// One breach of a promise.
pub struct Case {
    /// The entry of the history that shows it.
    pub at: Moment,
    pub what: String,
}

/// Each promise that is broken, with its cases.
pub fn check(history: &[Entry]) -> BTreeMap<&'static str, Vec<Case>> {
    let mut checker = Checker::default();
    history.iter().enumerate().for_each(|(at, entry)| checker.take_in(at, &entry.event));
    for (at, entry) in history.iter().enumerate() {
        if let Event::Token { id, uses, contenders } = &entry.event {
            let admitted = contenders
                .iter()
                .filter(|node| checker.ever.contains(&history::node(node)))
                .count();
            if admitted > *uses {
                let what = format!("token {id} has let in {admitted} nodes on {uses} uses");
                checker.fail(NO_OVERSPENDING, at, what);
            }
        }
    }
    checker.broken
}

#[derive(Default)]
struct Checker<'a> {
    records: Expectations<'a>,
    audit: Expectations<'a>,
    /// All records that were ever shown or acknowledged.
    ever: HashSet<&'a Fact>,
    doomed: HashSet<&'a str>,
    /// Where in the history each user's revocation was acknowledged.
    revoked: HashMap<&'a str, Moment>,
    identity: Option<(&'a str, u64, &'a str)>,
    wanted: HashMap<Subject, Wanted<'a>>,
    broken: BTreeMap<&'static str, Vec<Case>>,
}

/// The versions that the nodes may run after a round.
#[derive(Default)]
struct Wanted<'a> {
    acknowledged: Option<&'a str>,
    /// From calls with no answer, oldest first. Such a call may take effect even after a later one.
    in_doubt: Vec<&'a str>,
    /// How many of those are from earlier rounds, and so can no longer arrive.
    expired: usize,
}

/// What a series of reads must show, and what the latest does show.
#[derive(Default)]
struct Expectations<'a> {
    /// Whether each fact is to hold, and where in the history that was settled.
    settled: HashMap<&'a Fact, (bool, Moment)>,
    /// Those that the latest read is at odds with.
    disputed: BTreeSet<&'a Fact>,
    shown: HashSet<&'a Fact>,
}

impl<'a> Checker<'a> {
    fn take_in(&mut self, at: Moment, event: &'a Event) {
        match event {
            Event::Acknowledged { fact } => {
                self.ever.insert(fact);
                self.records.settle(fact, true, at);
            }
            Event::Removed { fact } => self.records.settle(fact, false, at),
            Event::Survey { began, through, gained, lost } => {
                self.ever.extend(gained);
                for wrong in self.records.read(*began, gained, lost) {
                    self.fail(NOTHING_LOST, at, format!("{through} {wrong}"));
                }
            }
            Event::Logged { fact } => self.audit.settle(fact, true, at),
            // A campaign is too short for any entry to come of age, so all that were ever seen must stay.
            Event::Audit { began, through, gained, lost } => {
                gained.iter().for_each(|fact| self.audit.settle(fact, true, at));
                for wrong in self.audit.read(*began, gained, lost) {
                    self.fail(AUDIT_KEPT, at, format!("{through} {wrong}"));
                }
            }
            Event::Revoked { user } => _ = self.revoked.entry(user).or_insert(at),
            Event::UserCall { began, user, through, call, is_served } => {
                let revoked = self.revoked.get(user.as_str()).filter(|at| *at < began);
                if let Some(line) = revoked.filter(|_| *is_served).map(|at| at + 1) {
                    let what = format!("{through} serves {call} to {user}, revoked in line {line}");
                    self.fail(NO_REVOKED_USER, at, what);
                }
            }
            Event::Doomed { node } => _ = self.doomed.insert(node),
            Event::Join { began, node, answer } => self.judge_join(at, *began, node, answer),
            Event::Identity { through, cluster, epoch, ca } => {
                let seen = (cluster.as_str(), *epoch, ca.as_str());
                let first = *self.identity.get_or_insert(seen);
                if seen != first {
                    let what = format!(
                        "{through} serves {seen:?}, and the first curator served {first:?}"
                    );
                    self.fail(ONE_CLUSTER, at, what);
                }
            }
            Event::OfflineBoot { machine, has_neighbour, is_open } => {
                match (has_neighbour, is_open) {
                    (true, false) => self.fail(SITE_OPENS, at, format!("{machine} stays shut")),
                    (false, true) => self.fail(SITE_OPENS, at, format!("{machine} opens alone")),
                    _ => {}
                }
            }
            Event::Asked { subject, version } => {
                self.wanted.entry(*subject).or_default().in_doubt.push(version);
            }
            Event::Started { subject, version } => {
                self.wanted.entry(*subject).or_default().acknowledge(version);
            }
            Event::FellBack { machine, reason } if reason.is_empty() => {
                self.fail(FALL_BACK_EXPLAINED, at, format!("{machine} gives no reason"));
            }
            Event::Runs { subject, machine, is_selected, versions } => {
                let wanted = self.wanted.entry(*subject).or_default();
                if let Some(wrong) = wanted.judge(*is_selected, versions) {
                    let promise = if *subject == Subject::Program { UPDATED } else { ROLLED_OUT };
                    self.fail(promise, at, format!("{machine} {wrong}"));
                }
            }
            Event::Unwell { why } => self.fail(CONVERGENCE, at, why.clone()),
            Event::Fault { .. }
            | Event::Healed { .. }
            | Event::Recovered { .. }
            | Event::UnsyncedWriteLost { .. }
            | Event::FellBack { .. }
            | Event::Token { .. } => {}
        }
    }

    fn judge_join(&mut self, at: Moment, began: Moment, node: &str, answer: &Answer) {
        let decommissioned = self.records.settled.get(&history::decommissioned(node));
        let is_gone = decommissioned.is_some_and(|(_, at)| *at < began);
        let (promise, what) = match answer {
            Answer::ItsKey | Answer::AnotherKey if is_gone => (NO_KEY, "has one".into()),
            Answer::Decommissioned if !self.doomed.contains(node) => {
                (NOTHING_LOST, "is decommissioned unasked".into())
            }
            Answer::ItsKey | Answer::Decommissioned => return,
            Answer::AnotherKey => (NOTHING_LOST, "is given another key".into()),
            Answer::Refused(why) => (NOTHING_LOST, format!("is refused its key: {why}")),
        };
        self.fail(promise, at, format!("{node} {what}"));
    }

    fn fail(&mut self, promise: &'static str, at: Moment, what: String) {
        self.broken.entry(promise).or_default().push(Case { at, what });
    }
}

impl<'a> Wanted<'a> {
    fn acknowledge(&mut self, version: &'a str) {
        self.acknowledged = Some(version);
        self.in_doubt.drain(..std::mem::take(&mut self.expired));
        self.in_doubt.pop();
    }

    /// Takes in what a machine runs after a round, and says what is wrong with that.
    fn judge(&mut self, is_selected: bool, versions: &[String]) -> Option<String> {
        self.expired = self.in_doubt.len();
        let last = self.acknowledged?;
        let is_allowed = |version: &str| version == last || self.in_doubt.contains(&version);
        match (is_selected, versions) {
            (false, []) => None,
            (false, _) => Some(format!("runs {versions:?}, and is not selected")),
            (true, [only]) if is_allowed(only.as_str()) => None,
            (true, _) => Some(format!("runs {versions:?}, and the last acknowledged is {last}")),
        }
    }
}

impl<'a> Expectations<'a> {
    fn settle(&mut self, fact: &'a Fact, holds: bool, at: Moment) {
        self.settled.entry(fact).or_insert((holds, at));
        self.compare(fact);
    }

    /// Takes in a read, and says what is wrong with it.
    fn read(
        &mut self,
        began: Moment,
        gained: &'a BTreeSet<Fact>,
        lost: &'a BTreeSet<Fact>,
    ) -> Vec<String> {
        self.shown.extend(gained);
        lost.iter().for_each(|fact| _ = self.shown.remove(fact));
        gained.iter().chain(lost).for_each(|fact| self.compare(fact));
        let is_due = |fact: &&Fact| self.settled[fact].1 < began;
        let describe = |fact: &Fact| {
            let verb = if self.shown.contains(fact) { "still shows" } else { "lacks" };
            format!("{verb} `{fact}`, against line {}", self.settled[fact].1 + 1)
        };
        self.disputed.extract_if(.., is_due).map(describe).collect()
    }

    fn compare(&mut self, fact: &'a Fact) {
        match self.settled.get(fact) {
            Some((holds, _)) if *holds != self.shown.contains(fact) => self.disputed.insert(fact),
            _ => self.disputed.remove(fact),
        };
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

    fn set(facts: &[&str]) -> BTreeSet<Fact> {
        facts.iter().map(ToString::to_string).collect()
    }

    fn survey(began: Moment, gained: &[&str], lost: &[&str]) -> Event {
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
    fn a_user_is_refused_in_every_call_that_begins_after_the_revocation() {
        let revoked = |user: &str| Event::Revoked { user: user.into() };
        let call = |began, is_served| Event::UserCall {
            began,
            user: "a".into(),
            through: "node-1".into(),
            call: "GetConfig",
            is_served,
        };
        assert!(broken([revoked("a"), call(0, true), call(1, false)]).is_empty());
        assert!(broken([revoked("b"), call(1, true)]).is_empty());
        assert_eq!(broken([revoked("a"), call(1, true)]), [NO_REVOKED_USER]);
    }

    #[test]
    fn an_audit_entry_stays_once_it_is_seen_or_its_change_is_acknowledged() {
        let read = |began, gained: &[&str], lost: &[&str]| Event::Audit {
            began,
            through: "node-1".into(),
            gained: set(gained),
            lost: set(lost),
        };
        let logged = || Event::Logged { fact: "a".into() };
        assert!(broken([logged(), read(0, &["b"], &[]), read(2, &["a"], &[])]).is_empty());
        assert_eq!(broken([logged(), read(1, &["b"], &[])]), [AUDIT_KEPT]);
        assert_eq!(broken([read(0, &["b"], &[]), read(1, &[], &["b"])]), [AUDIT_KEPT]);
    }

    #[test]
    fn a_worker_with_no_uplink_opens_only_with_a_neighbour() {
        let boot = |has_neighbour, is_open| Event::OfflineBoot {
            machine: "a".into(),
            has_neighbour,
            is_open,
        };
        assert!(broken([boot(false, false), boot(true, true)]).is_empty());
        assert_eq!([broken([boot(false, true)]), broken([boot(true, false)])], [[SITE_OPENS]; 2]);
    }

    fn asked(version: &str) -> Event {
        Event::Asked { subject: Subject::Service, version: version.into() }
    }

    fn started(version: &str) -> Event {
        Event::Started { subject: Subject::Service, version: version.into() }
    }

    fn runs(is_selected: bool, versions: &[&str]) -> Event {
        let versions = versions.iter().map(ToString::to_string).collect();
        Event::Runs { subject: Subject::Service, machine: "a".into(), is_selected, versions }
    }

    #[test]
    fn a_selected_node_runs_the_last_revision_once_and_no_other_node_does() {
        let after_two = |last| broken([asked("1"), started("1"), asked("2"), started("2"), last]);
        assert!(after_two(runs(true, &["2"])).is_empty());
        assert!(after_two(runs(false, &[])).is_empty());
        for wrong in
            [runs(true, &["1"]), runs(true, &[]), runs(true, &["2", "2"]), runs(false, &["2"])]
        {
            assert_eq!(after_two(wrong), [ROLLED_OUT]);
        }
    }

    #[test]
    fn a_call_with_no_answer_may_take_effect_until_its_round_is_over() {
        let late = || runs(true, &["1"]);
        assert!(
            broken([asked("1"), asked("2"), started("2"), late(), asked("3"), late()]).is_empty()
        );
        assert_eq!(
            broken([
                asked("1"),
                asked("2"),
                started("2"),
                late(),
                asked("3"),
                started("3"),
                late()
            ]),
            [ROLLED_OUT]
        );
    }

    #[test]
    fn a_node_must_follow_an_update_and_explain_a_fall_back() {
        let subject = Subject::Program;
        let after_update = |program: &str| {
            let versions = vec![program.into()];
            broken([
                Event::Asked { subject, version: "new".into() },
                Event::Started { subject, version: "new".into() },
                Event::Runs { subject, machine: "a".into(), is_selected: true, versions },
            ])
        };
        assert!(after_update("new").is_empty());
        assert_eq!(after_update("old"), [UPDATED]);
        let fell_back =
            |reason: &str| Event::FellBack { machine: "a".into(), reason: reason.into() };
        assert!(broken([fell_back("it lost power")]).is_empty());
        assert_eq!(broken([fell_back("")]), [FALL_BACK_EXPLAINED]);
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
