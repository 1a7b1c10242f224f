//! Kubernetes' rules, on a simulated fleet.

use hearth_model::artifact::Digest;
use hearth_model::kubernetes::{KubernetesState, PodNetwork};
use jiff::Timestamp;

use super::*;
use crate::rules::rollout::advance;
use crate::rules::tests::apply;

const NODES: u8 = 7;

/// Nodes 0 to 2 are controllers, nodes 3 to 5 are workers, and node 6 has no role. All have one name.
struct Fleet(State);

fn id(number: u8) -> NodeId {
    NodeId::from_bytes([number; 16])
}

fn name(text: &str) -> ArtifactName {
    text.parse().unwrap()
}

impl Fleet {
    /// It runs from the bundle `1.33.0`.
    fn new(pod_cidr: &str, host_range: &str) -> Self {
        let mut fleet = Self(crate::store::golden().0);
        let (member, mut node) = fleet
            .0
            .all::<MemberRecord>()
            .map(|(id, _)| (*id, fleet.0.get::<NodeRecord>(id).unwrap().clone()))
            .next()
            .unwrap();
        node.name = "Till".parse().unwrap();
        for number in 0..NODES {
            node.roles = [Role::kubernetes_controller(), Role::kubernetes_worker()]
                .get(usize::from(number / 3))
                .cloned()
                .into_iter()
                .collect();
            fleet
                .change(|txn| {
                    txn.put(&id(number), &node);
                    txn.put(
                        &id(number),
                        &StatusRecord::new("192.168.0.1".parse().unwrap(), Timestamp::MIN),
                    );
                    Ok(txn.put(
                        &PresenceId { node: id(number), curator: member },
                        &PresenceRecord::default(),
                    ))
                })
                .unwrap();
        }
        for member in Vec::from_iter(fleet.0.table::<MemberRecord>().keys().copied()) {
            let status = StatusRecord::new("192.168.0.1".parse().unwrap(), Timestamp::MIN);
            fleet
                .change(|txn| {
                    Ok(txn.put(&member, &StatusRecord { service_level: 1, ..status.clone() }))
                })
                .unwrap();
        }
        let host = HostRecord {
            name: node.name,
            join_key: node.join_key,
            policy: Default::default(),
            pod_cidrs: [host_range.parse().unwrap()].into(),
            made_by: None,
        };
        fleet.change(|txn| Ok(txn.put(&id(5), &host))).unwrap();
        for (number, version) in (1..).zip(["1.33.0", "1.33.1", "1.34.0", "1.34.1", "1.35.0"]) {
            let (digest, kind) = (Digest([number; 32]), ArtifactKind::Archive);
            let contents = hearth_model::ArtifactContents {
                digest,
                size: 1,
                kind,
                manifest_digest: digest,
                manifest_size: 1,
            };
            let bundle = Some(BundleVersions {
                kubernetes: version.parse().unwrap(),
                etcd: "3.5.16".parse().unwrap(),
            });
            fleet
                .change(|txn| {
                    Ok(txn.put(
                        &name(version),
                        &ArtifactRecord { bundle, ..ArtifactRecord::new(contents, Timestamp::MIN) },
                    ))
                })
                .unwrap();
        }
        let networks = Networks::new(
            pod_cidr.parse().unwrap(),
            "10.96.0.0/16".parse().unwrap(),
            PodNetwork::Routes,
        )
        .unwrap();
        let (spec, keys) = (
            Spec { artifact: name("1.33.0"), networks, drain_timeout: Duration::ZERO },
            Keys::generate(&Default::default()).unwrap(),
        );
        fleet.change(|txn| enable(txn, &spec, &keys, Request::by_admin())).unwrap();
        fleet.settle();
        fleet
    }

    fn change<T>(
        &mut self,
        rule: impl FnOnce(&mut Txn) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        self.0.revision += 1;
        apply(&mut self.0, rule)
    }

    fn settle(&mut self) {
        while self.change(places::settle).unwrap() {}
    }

    fn record(&self) -> &KubernetesRecord {
        self.0.get(&Only).unwrap()
    }

    fn ranges(&self) -> Vec<String> {
        let range =
            |number| Some(self.0.get::<KubernetesNodeRecord>(&id(number))?.pod_cidr.to_string());
        let mut ranges: Vec<_> = (0..NODES).filter_map(range).collect();
        ranges.sort();
        ranges
    }

    /// The node says that it has pods, and that all its parts work as they are assigned.
    fn report(&mut self, number: u8) {
        let working = Part::ALL.map(|part| Some(self.record().bundle_for(part, id(number)).digest));
        let (cluster_id, state, images) =
            (self.record().id, KubernetesState::Ready, BTreeSet::new());
        let kubernetes = Some(KubernetesReport {
            cluster_id,
            state,
            reason: None,
            wants_etcd_data: false,
            has_pods: number >= 3,
            working,
            images,
            rotation_step: 0,
        });
        let status =
            StatusRecord { kubernetes, ..self.0.get::<StatusRecord>(&id(number)).unwrap().clone() };
        self.change(|txn| Ok(txn.put(&id(number), &status))).unwrap();
    }

    fn upgrade(&mut self, to: &str) -> Result<bool, Refusal> {
        self.change(|txn| upgrade::start(txn, &name(to), Some(2), UserRole::Admin))
    }

    /// Takes steps until the rollout waits, and returns for what part and for how many nodes.
    fn wave(&mut self) -> Option<(Part, usize)> {
        while self
            .change(|txn| Ok(advance::<KubernetesRecord>(txn, &Only, Timestamp::MIN, |_| true)))
            .unwrap()
        {}
        self.record()
            .upgrade
            .as_ref()
            .map(|upgrade| (upgrade.progress.part, upgrade.progress.wave.len()))
    }

    fn pass(&mut self, waves: usize) -> Vec<(Part, usize)> {
        let pass = |_| {
            (0..NODES).for_each(|number| self.report(number));
            self.wave()
        };
        (0..waves).map_while(pass).collect()
    }

    fn bundles(&self, part: Part) -> Vec<String> {
        let mut all: Vec<_> = (0..3)
            .map(|number| self.record().bundle_for(part, id(number)).artifact.to_string())
            .collect();
        all.sort();
        all
    }
}

#[test]
fn nodes_get_their_own_names_and_ranges_and_a_host_keeps_its_range() {
    let mut fleet = Fleet::new("10.244.0.0/16", "10.244.1.0/25");
    assert_eq!(
        fleet.ranges(),
        ["0.0/24", "1.0/25", "2.0/24", "3.0/24", "4.0/24", "5.0/24"]
            .map(|end| format!("10.244.{end}"))
    );
    let names: BTreeSet<_> =
        fleet.0.all::<KubernetesNodeRecord>().map(|(_, place)| place.name.as_str()).collect();
    assert!(names.len() == 6 && names.contains("till"));
    assert!(fleet.record().founder.is_some_and(|founder| (0..3).map(id).any(|own| own == founder)));

    let mut host = fleet.0.get::<HostRecord>(&id(5)).unwrap().clone();
    for (range, node, by, words) in [
        ("10.244.9.0/24", 5, UserRole::Admin, "first take its roles"),
        ("10.244.2.0/25", 6, UserRole::Admin, "overlaps 10.244.2.0/24"),
        ("172.16.0.0/24", 6, UserRole::Operator, "needs the role admin"),
    ] {
        host.pod_cidrs = [range.parse().unwrap()].into();
        assert!(
            places::check_host(&fleet.0, id(node), &host, by).unwrap_err().message.contains(words),
            "{range}"
        );
    }
    fleet.change(disable).unwrap();
    fleet.settle();
    assert_eq!(fleet.ranges(), [""; 0]);
}

#[test]
fn a_node_that_can_have_no_range_says_why() {
    let fleet = Fleet::new("10.244.0.0/22", "192.168.0.0/24");
    let obstacles = places::obstacles(&fleet.0, fleet.record());
    assert!(obstacles[&id(5)].contains("the address of a node"));
    assert_eq!(obstacles.values().filter(|why| why.contains("used up")).count(), 1);
}

#[test]
fn a_report_keeps_a_leaving_worker_and_makes_no_node_one() {
    let mut fleet = Fleet::new("10.244.0.0/16", "10.244.1.0/24");
    [3, 6].into_iter().for_each(|number| fleet.report(number));
    for number in [3, 4] {
        fleet
            .change(|txn| {
                nodes::set_role(txn, id(number), &Role::kubernetes_worker(), false, Timestamp::MIN)
            })
            .unwrap();
    }
    fleet.settle();
    assert_eq!(
        [3, 4, 6].map(|number| fleet.0.get::<KubernetesNodeRecord>(&id(number)).is_some()),
        [true, false, false]
    );
}

#[test]
fn an_upgrade_goes_by_parts_and_skips_no_minor_version() {
    use Part::*;
    let mut fleet = Fleet::new("10.244.0.0/16", "10.244.1.0/24");
    assert!(fleet.upgrade("1.35.0").unwrap_err().message.contains("upgrade to 1.34 first"));
    fleet.upgrade("1.34.0").unwrap();
    // No controller has said that it works, so none may restart.
    assert_eq!(fleet.wave(), Some((Etcd, 0)));
    assert_eq!(
        fleet.pass(20),
        [[(Etcd, 1); 3].as_slice(), &[(Controller, 1); 3], &[(Worker, 2), (Worker, 1)]].concat()
    );
    assert!(fleet.upgrade("1.33.1").unwrap_err().message.contains("cannot go back"));
}

#[test]
fn an_unfinished_upgrade_is_replaced_a_node_at_a_time() {
    let mut fleet = Fleet::new("10.244.0.0/16", "10.244.1.0/24");
    fleet.upgrade("1.34.0").unwrap();
    fleet.pass(2);
    // No API server has run it yet.
    fleet.upgrade("1.33.0").unwrap();
    assert_eq!(fleet.bundles(Part::Etcd), ["1.33.0", "1.33.0", "1.34.0"]);
    fleet.pass(20);

    fleet.upgrade("1.34.0").unwrap();
    fleet.pass(5);
    assert!(fleet.upgrade("1.33.0").unwrap_err().message.contains("cannot go back"));
    fleet.upgrade("1.34.1").unwrap();
    assert_eq!(fleet.bundles(Part::Controller), ["1.33.0", "1.34.0", "1.34.1"]);
    fleet.pass(20);
    assert_eq!(fleet.bundles(Part::Controller), ["1.34.1"; 3]);
}

#[test]
fn only_a_member_of_its_etcd_changes_the_record_and_no_departure_costs_the_quorum() {
    let mut fleet = Fleet::new("10.244.0.0/16", "10.244.1.0/24");
    let (cluster, founder) = (fleet.record().id, fleet.record().founder.unwrap());
    let mut record = |leader, voters: &[NodeId]| {
        fleet.change(|txn| {
            record_members(
                txn,
                (cluster, leader),
                &voters.iter().copied().collect(),
                &BTreeSet::new(),
            )
        })
    };
    assert_eq!(record(id(3), &[id(3)]).unwrap_err().reason, Reason::NotAllowed);
    record(founder, &[0, 1, 2].map(id)).unwrap();
    fleet.report(1);
    assert_eq!([0, 3].map(|number| can_spare(&fleet.0, id(number))), [Some(false), None]);
    fleet.report(2);
    assert_eq!(can_spare(&fleet.0, id(0)), Some(true));
    let mut may_go = |going: &[u8], is_cut_off| {
        fleet
            .change(|txn| {
                check_departure(txn, &Vec::from_iter(going.iter().copied().map(id)), is_cut_off)
            })
            .is_ok()
    };
    assert_eq!(
        [
            may_go(&[0], true),
            may_go(&[0, 1], true),
            may_go(&[0, 1], false),
            may_go(&[0, 1, 2], false)
        ],
        [true, false, true, false]
    );
}

#[test]
fn nodes_past_a_limit_get_no_place_and_say_why() {
    let mut fleet = Fleet::new("10.128.0.0/9", "10.244.1.0/25");
    // The fleet has three of each already.
    for (like, more, places, words) in
        [(0, 7, 12, "at most 9 controllers"), (3, 4989_u16, 5000, "at most 5000 nodes")]
    {
        let node = fleet.0.get::<NodeRecord>(&id(like)).unwrap().clone();
        let mut last = [0xf0 + like; 16];
        for number in 0..more {
            last[1..3].copy_from_slice(&number.to_be_bytes());
            fleet.change(|txn| Ok(txn.put(&NodeId::from_bytes(last), &node))).unwrap();
        }
        fleet.settle();
        assert_eq!(fleet.0.all::<KubernetesNodeRecord>().len(), places);
        let obstacles = places::obstacles(&fleet.0, fleet.record());
        assert!(obstacles[&NodeId::from_bytes(last)].contains(words), "{obstacles:?}");
    }
}

#[test]
fn only_so_many_images_are_imported() {
    let mut fleet = Fleet::new("10.244.0.0/16", "10.244.1.0/25");
    let bundle = fleet.0.get::<ArtifactRecord>(&name("1.33.0")).unwrap().clone();
    let image = ArtifactRecord { kind: ArtifactKind::Container, bundle: None, ..bundle };
    let mut import = |number: usize| {
        fleet
            .change(|txn| {
                let name = name(&format!("box:{number}"));
                txn.put(&name, &image);
                Ok(name)
            })
            .and_then(|name| fleet.change(|txn| set_image(txn, &name, true, UserRole::Admin)))
    };
    (0..64).for_each(|number| assert!(import(number).unwrap()));
    assert_eq!(import(64).unwrap_err().reason, Reason::LimitReached);
    assert_eq!(import(0), Ok(false));
}
