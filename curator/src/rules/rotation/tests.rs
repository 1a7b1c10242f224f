//! Rotations on a simulated fleet, whose nodes hear their orders late and in any order.

use std::collections::BTreeSet;

use hearth_model::NodeId;
use hearth_pki::{Certificate, ClusterUnlockKey, PrivateKey, SecretKey};
use hearth_proto::v1::TrustOrder;

use super::*;
use crate::rules::tests::apply;
use crate::rules::{rollout, unlock_keys};

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);
const WORKERS: u8 = 6;

struct Fleet {
    state: State,
    owner: PrivateKey,
    /// Each with the last order that it has carried out, and the CAs of its two services' certificates.
    nodes: Vec<(NodeId, TrustOrder, [u64; 2])>,
}

impl Fleet {
    fn new() -> Self {
        let (mut state, owner) = (crate::store::golden().0, PrivateKey::generate());
        let member = members::voters(&state).next().unwrap();
        let ids: Vec<_> =
            (1..=WORKERS).map(|byte| NodeId::from_bytes([byte; 16])).chain([member]).collect();
        let others: Vec<_> =
            state.all::<NodeRecord>().map(|(id, _)| *id).filter(|id| *id != member).collect();
        let make = |txn: &mut Txn| {
            let (node, old) =
                (txn.get::<NodeRecord>(&member).unwrap(), txn.single::<OwnerRecord>()?);
            others.iter().for_each(|id| txn.delete::<NodeRecord>(id));
            for id in &ids {
                txn.put(id, node);
                txn.put(&PresenceId { node: *id, curator: member }, &PresenceRecord::default());
            }
            let signer = P256Authority::generate(&Default::default())?;
            txn.put(&Only, &ServiceAuthorityRecord { signer, next: None, former: None });
            Ok(txn.put(&Only, &OwnerRecord { key: owner.public(), ..old.clone() }))
        };
        apply(&mut state, make).unwrap();
        apply(&mut state, successions::begin).unwrap();
        let mut fleet = Self {
            nodes: ids.iter().map(|id| (*id, TrustOrder::default(), [0; 2])).collect(),
            state,
            owner,
        };
        (0..ids.len()).for_each(|index| fleet.obey(index, true));
        fleet
    }

    fn signers(&self) -> [&Certificate; 2] {
        let services = self.state.get::<ServiceAuthorityRecord>(&Only).unwrap();
        [
            self.state.get::<AuthorityRecord>(&Only).unwrap().signer.certificate(),
            services.signer.certificate(),
        ]
    }

    fn begin(&mut self, id: u64, is_compromised: bool) -> Result<bool, Refusal> {
        let request = Request { id, is_compromised, force: false };
        let Some(mut proposal) = Proposal::for_rotation(&mut Txn::new(&self.state), request)?
        else {
            return Ok(false);
        };
        proposal.draft.succession.sign_as_owner(&self.owner);
        apply(&mut self.state, |txn| proposal.accept(txn, NOW)).map(|()| true)
    }

    /// A certificate may also be renewed at any time for its age.
    fn obey(&mut self, index: usize, renews: bool) {
        let (id, old, mut issuers) = self.nodes[index].clone();
        let (mut order, signers) = (order::of(&self.state, id, true), self.signers());
        order.version = if order.version == 0 { old.version } else { order.version };
        if order.service_cas.is_empty() {
            order.service_cas = signers.map(|ca| ca.der().into()).into();
        }
        for (issuer, signer) in issuers.iter_mut().zip(signers) {
            if renews || !order.issuers.is_empty() && !order.issuers.contains(issuer) {
                *issuer = signer.subject_id();
            }
        }
        let trust = TrustReport {
            version: order.version,
            service_steps: [order.step].into(),
            ..Default::default()
        };
        let status = StatusRecord {
            version: Some("1".into()),
            trust: Some(trust),
            ..StatusRecord::new("10.0.0.1".parse().unwrap(), NOW)
        };
        apply(&mut self.state, |txn| Ok(txn.put(&id, &status))).unwrap();
        if order.rotation > old.rotation {
            let (version, key) = (
                UnlockKeyVersion { epoch: 1, rotation: order.rotation },
                ClusterUnlockKey(SecretKey::generate()),
            );
            apply(&mut self.state, |txn| unlock_keys::replace(txn, id, version, &key)).unwrap();
        }
        self.nodes[index] = (id, order, issuers);
    }

    fn advance(&mut self, is_gone: impl Fn(NodeId) -> bool) {
        match finished_stage(&self.state).cloned() {
            Some(finished) => apply(&mut self.state, |txn| next_stage(txn, &finished)).unwrap(),
            None => {
                _ = apply(&mut self.state, |txn| {
                    Ok(rollout::advance::<RotationRecord>(txn, &Only, NOW, &is_gone))
                })
            }
        }
    }

    fn stage(&self) -> RotationStage {
        self.state.get::<RotationRecord>(&Only).unwrap().stage
    }

    fn cas_of(&self, index: usize) -> BTreeSet<u64> {
        self.nodes[index]
            .1
            .service_cas
            .iter()
            .map(|der| Certificate::try_from(der.as_slice()).unwrap().subject_id())
            .collect()
    }
}

#[test]
fn at_every_moment_each_service_trusts_the_certificate_of_every_other() {
    for seed in 0..4 {
        let (mut fleet, mut random) = (Fleet::new(), fastrand::Rng::with_seed(seed));
        for number in 1..=2 {
            let old = fleet.signers().map(Certificate::subject_id);
            assert_eq!([fleet.begin(number, false), fleet.begin(9, false)], [Ok(true), Ok(false)]);
            while fleet.stage() != RotationStage::Complete {
                match random.usize(..fleet.nodes.len() + 3) {
                    index if index < fleet.nodes.len() => fleet.obey(index, random.bool()),
                    _ => fleet.advance(|_| false),
                }
                let issuers: BTreeSet<_> =
                    fleet.nodes.iter().flat_map(|(_, _, issuers)| *issuers).collect();
                assert!(
                    (0..fleet.nodes.len()).all(|index| fleet.cas_of(index).is_superset(&issuers)),
                    "seed {seed}"
                );
            }
            assert!(
                (0..fleet.nodes.len())
                    .all(|index| old.iter().all(|ca| !fleet.cas_of(index).contains(ca)))
            );
            assert!(
                fleet
                    .state
                    .all::<NodeRecord>()
                    .all(|(_, node)| node.unlock_key_version.rotation == number)
            );
            assert_eq!(fleet.begin(number, false), Ok(false));
        }
    }
}

#[test]
fn a_compromise_at_any_stage_drops_both_cas_at_once_and_waits_for_no_lost_node() {
    for stage in [RotationStage::Trusting, RotationStage::Signing, RotationStage::Retiring] {
        let mut fleet = Fleet::new();
        let lost = fleet.nodes[0].0;
        let go_to = |fleet: &mut Fleet, stage| {
            for _ in 0..100 {
                if fleet.stage() != stage {
                    (1..fleet.nodes.len()).for_each(|index| fleet.obey(index, false));
                    fleet.advance(|id| id == lost);
                }
            }
            assert_eq!(fleet.stage(), stage);
        };
        fleet.begin(1, false).unwrap();
        go_to(&mut fleet, stage);
        let old = fleet.signers().map(Certificate::subject_id);
        assert_eq!(fleet.begin(2, true), Ok(true));
        fleet.obey(1, false);
        assert!(fleet.cas_of(1).len() == 2 && fleet.cas_of(1).is_disjoint(&old.into()));
        assert_eq!(
            successions::last(&fleet.state).unwrap().cas(),
            fleet.signers()[0].clone().into()
        );
        go_to(&mut fleet, RotationStage::Complete);
    }
}

#[test]
fn a_late_call_brings_no_earlier_unlock_key_back() {
    let mut fleet = Fleet::new();
    let id = fleet.nodes[0].0;
    fleet.begin(1, true).unwrap();
    let mut replace = |epoch, rotation| {
        let key = ClusterUnlockKey(SecretKey::generate());
        apply(&mut fleet.state, |txn| {
            unlock_keys::replace(txn, id, UnlockKeyVersion { epoch, rotation }, &key)
        })
        .is_ok()
    };
    assert_eq!(
        [replace(1, 2), replace(2, 1), replace(1, 1), replace(1, 0)],
        [false, false, true, false]
    );
}

#[test]
fn a_member_that_becomes_a_worker_during_its_turn_holds_nothing_up() {
    let mut fleet = Fleet::new();
    let member = fleet.nodes[usize::from(WORKERS)].0;
    fleet.begin(1, false).unwrap();
    fleet.advance(|_| false);
    assert!(fleet.state.get::<RotationRecord>(&Only).unwrap().wave.contains(&member));
    let demote = |txn: &mut Txn| {
        let (record, other) = (txn.get::<MemberRecord>(&member).unwrap(), fleet.nodes[0].0);
        txn.put(&other, record);
        for (node, ..) in &fleet.nodes {
            txn.put(&PresenceId { node: *node, curator: other }, &PresenceRecord::default());
        }
        txn.delete::<MemberRecord>(&member);
        Ok(())
    };
    apply(&mut fleet.state, demote).unwrap();
    for _ in 0..100 {
        (0..fleet.nodes.len()).for_each(|index| fleet.obey(index, false));
        fleet.advance(|_| false);
    }
    assert_eq!(fleet.stage(), RotationStage::Complete);
}
