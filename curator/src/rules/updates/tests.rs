//! The rollout of an update through a simulated fleet.

use hearth_model::artifact::Digest;

use super::*;
use crate::rules::rollout::{advance, describe};
use crate::rules::tests::apply;

const NOON: Timestamp = Timestamp::constant(12 * 3600, 0);

/// Daemons with the label `fleet`. Nodes 0 to 2 are the members, and node 3 also has the label `canary`.
struct Fleet {
    state: State,
    name: ArtifactName,
}

fn id(number: u8) -> NodeId {
    NodeId::from_bytes([number; 16])
}

fn spec() -> UpdateSpec {
    UpdateSpec {
        selector: "fleet".parse().unwrap(),
        canary: "canary".parse().ok(),
        batch: Some(2),
        window: None,
        healthy_after: Duration::ZERO,
        fall_back_after: SHORTEST_START,
    }
}

impl Fleet {
    fn new() -> Self {
        let state = crate::store::golden().0;
        let (first, member) =
            state.all::<MemberRecord>().map(|(id, it)| (*id, it.clone())).next().unwrap();
        let mut node = state.get::<NodeRecord>(&first).unwrap().clone();
        let mut fleet = Self { state, name: "v2".parse().unwrap() };
        let status = StatusRecord {
            version: Some("1".into()),
            software: Some(SoftwareReport { digest: Digest([1; 32]), committed: 0, update: None }),
            ..StatusRecord::new("10.0.0.1".parse().unwrap(), NOON)
        };
        node.claimed_labels.clear();
        fleet.change(|txn| {
            txn.unguarded().all::<MemberRecord>().for_each(|(id, _)| txn.delete::<MemberRecord>(id))
        });
        for number in 0..8 {
            node.labels = if number == 3 { "fleet=,canary=" } else { "fleet=" }.parse().unwrap();
            node.name = format!("n{number}").parse().unwrap();
            fleet.change(|txn| {
                txn.put(&id(number), &node);
                txn.put(&id(number), &status);
                (number < 3).then(|| txn.put(&id(number), &member));
            });
            fleet.connect(number, true);
        }
        fleet
    }

    fn change<T>(&mut self, rule: impl FnOnce(&mut Txn) -> T) -> T {
        self.state.revision += 1;
        apply(&mut self.state, |txn| Ok(rule(txn))).unwrap()
    }

    fn start(&mut self, name: &str, spec: UpdateSpec) -> Result<bool, Refusal> {
        self.name = name.parse().unwrap();
        let (name, digest) = (self.name.clone(), Digest([name.as_bytes()[1]; 32]));
        let (kind, manifest_digest) = (ArtifactKind::Program, digest);
        let contents = hearth_model::ArtifactContents {
            digest,
            size: 1,
            kind,
            manifest_digest,
            manifest_size: 1,
        };
        self.change(|txn| txn.put(&name, &ArtifactRecord::new(contents, NOON)));
        self.change(|txn| {
            Ok(resource::apply::<UpdateRecord>(txn, &name, &spec, Request::by_admin())?.changed)
        })
    }

    fn record(&self) -> &UpdateRecord {
        self.state.get(&self.name).unwrap()
    }

    fn connect(&mut self, number: u8, is_here: bool) {
        let presence =
            PresenceId { node: id(number), curator: id(if number < 3 { number } else { 0 }) };
        self.change(|txn| match is_here {
            true => _ = txn.put(&presence, &PresenceRecord::default()),
            false => txn.delete::<PresenceRecord>(&presence),
        });
    }

    fn report(&mut self, numbers: impl IntoIterator<Item = u8>, state: UpdateState) {
        let UpdateRecord { id: update, attempt, digest, .. } = *self.record();
        for number in numbers {
            let mut status = self.state.get::<StatusRecord>(&id(number)).unwrap().clone();
            let software = status.software.as_mut().unwrap();
            software.update = Some(UpdateReport {
                id: update,
                attempt,
                state,
                reason: Some("why".into()),
                log: vec![],
            });
            if state == UpdateState::Committed {
                *software = SoftwareReport { digest, committed: update, update: None };
            }
            self.change(|txn| txn.put(&id(number), &status));
        }
    }

    /// Takes a step, and returns the nodes whose turn it is.
    fn turn(&mut self) -> Vec<u8> {
        let name = self.name.clone();
        self.change(|txn| advance::<UpdateRecord>(txn, &name, NOON, |_| true));
        let is_turn = |number: &u8| {
            let is_done = self.record().is_committed(software(&self.state, id(*number)).unwrap());
            !is_done && self.record().is_turn_of(&self.state, id(*number))
        };
        (0..8).filter(is_turn).collect()
    }

    /// Lets each wave commit, until there is none.
    fn waves(&mut self) -> Vec<Vec<u8>> {
        let next = || {
            let wave = Some(self.turn()).filter(|wave| !wave.is_empty())?;
            self.report(wave.clone(), UpdateState::Committed);
            Some(wave)
        };
        std::iter::from_fn(next).collect()
    }

    fn reason(&self) -> String {
        describe(&self.state, &self.name, self.record(), NOON)
    }
}

fn sizes(waves: &[Vec<u8>]) -> Vec<usize> {
    waves.iter().map(Vec::len).collect()
}

#[test]
fn canaries_go_first_and_members_last_and_alone() {
    let mut fleet = Fleet::new();
    assert_eq!([fleet.start("v2", spec()), fleet.start("v2", spec())], [Ok(true), Ok(false)]);
    fleet.report([0, 1, 2, 4, 5, 6, 7], UpdateState::Staged);
    assert_eq!(
        (fleet.turn(), fleet.reason()),
        (vec![], "waiting for n3, which has not staged the update yet".into())
    );
    fleet.connect(3, false);
    assert_eq!(
        (fleet.turn(), fleet.reason()),
        (vec![], "waiting for n3, which is not connected".into())
    );
    fleet.connect(3, true);
    fleet.report([3], UpdateState::Staged);
    let waves = fleet.waves();
    assert_eq!((&waves[0], sizes(&waves)), (&vec![3], vec![1, 2, 2, 1, 1, 1]));
    assert!(waves[3..].iter().all(|wave| wave[0] < 3) && fleet.record().is_complete);
    assert_eq!(fleet.start("v2", spec()), Ok(false));
}

#[test]
fn a_member_waits_while_the_quorum_needs_it() {
    let mut fleet = Fleet::new();
    fleet.start("v2", spec()).unwrap();
    fleet.report(0..8, UpdateState::Staged);
    fleet.connect(2, false);
    assert_eq!(sizes(&fleet.waves()), [1, 2, 2]);
    assert!(!fleet.record().is_complete && fleet.reason().contains("the quorum needs"));

    // A turn that is not used yet is taken back.
    fleet.connect(2, true);
    let [member] = fleet.turn()[..] else { panic!("it is no member's turn") };
    let other = if member == 1 { 2 } else { 1 };
    fleet.connect(other, false);
    assert!(fleet.turn().is_empty());
    fleet.connect(other, true);

    // Nor does another update give a second member a turn.
    fleet.report([member], UpdateState::Trying);
    fleet.start("v3", spec()).unwrap();
    fleet.report((0..8).filter(|number| *number != member), UpdateState::Staged);
    assert_eq!(sizes(&fleet.waves()), [1, 2, 2]);
}

#[test]
fn a_halt_holds_until_a_resume_and_reaches_no_node_that_was_away() {
    let mut fleet = Fleet::new();
    fleet.connect(7, false);
    fleet.start("v2", spec()).unwrap();
    fleet.report(0..7, UpdateState::Staged);
    assert_eq!(fleet.turn(), [3]);
    fleet.report([3], UpdateState::FellBack);
    fleet.connect(7, true);
    assert_eq!(
        (fleet.turn(), fleet.record().halted.as_deref()),
        (vec![], Some("n3 fell back: why"))
    );
    assert_eq!(artifact(&fleet.state, id(7), fleet.state.get(&id(7)).unwrap()), None);

    let name = fleet.name.clone();
    assert_eq!(fleet.change(|txn| resume(txn, &name)), Ok(true));
    assert_eq!((fleet.turn(), fleet.record().attempt), (vec![3], 2));
    assert_eq!(fleet.change(|txn| pause(txn, &name)), Ok(true));
    assert!(fleet.turn().is_empty());
}

#[test]
fn nodes_that_were_away_come_in_waves_and_only_in_the_window() {
    let mut fleet = Fleet::new();
    fleet.start("v2", UpdateSpec { window: "13:00-14:00 UTC".parse().ok(), ..spec() }).unwrap();
    fleet.report(0..8, UpdateState::Staged);
    assert_eq!(
        (fleet.turn(), fleet.reason()),
        (vec![], "waiting for the window Mon-Sun 13:00-14:00 UTC".into())
    );

    fleet.start("v2", UpdateSpec { window: "11:00-13:00 UTC".parse().ok(), ..spec() }).unwrap();
    fleet.report(0..8, UpdateState::Staged);
    (5..8).for_each(|number| fleet.connect(number, false));
    assert_eq!((sizes(&fleet.waves()), fleet.record().is_complete), (vec![1, 1, 1, 1, 1], true));
    (5..8).for_each(|number| fleet.connect(number, true));
    assert_eq!((sizes(&fleet.waves()), fleet.record().is_complete), (vec![2, 1], true));
}

#[test]
fn cancelling_a_later_update_takes_no_node_back_to_an_earlier_one() {
    let mut fleet = Fleet::new();
    fleet.start("v2", spec()).unwrap();
    fleet.start("v3", UpdateSpec { selector: "canary".parse().unwrap(), ..spec() }).unwrap();
    fleet.report([3], UpdateState::Committed);
    let later = fleet.name.clone();
    fleet.change(|txn| txn.delete::<UpdateRecord>(&later));
    let needs =
        |fleet: &Fleet| artifact(&fleet.state, id(3), fleet.state.get(&id(3)).unwrap()).cloned();
    assert_eq!(needs(&fleet), None);
    assert_eq!((fleet.start("v2", spec()), needs(&fleet)), (Ok(true), "v2".parse().ok()));
}

#[test]
fn a_selector_that_matches_nothing_is_refused() {
    let mut fleet = Fleet::new();
    let nothing: Selector = "typo".parse().unwrap();
    for spec in [
        UpdateSpec { selector: nothing.clone(), ..spec() },
        UpdateSpec { canary: Some(nothing), ..spec() },
    ] {
        assert_eq!(fleet.start("v2", spec).unwrap_err().reason, Reason::Conflict);
    }
}
