//! The records, as the documents that would declare them.

use hearth_attest::boot;
use hearth_model::{DocumentKind, NodeId, NodeState, Rights, TokenTerms};
use hearth_nodefile::{Document, Host, NodeSpec, Settings, Spec};

use super::super::resource::{self, Resource};
use super::super::{groups, scope};
use crate::records::*;
use crate::store::{State, Txn};

pub(crate) struct Stored {
    pub document: Document,
    /// Whether the user's selector and role leave it within their reach.
    pub is_seen: bool,
}

/// Every resource of a kind. A decommissioned node is none.
pub(crate) fn all(state: &State, kind: DocumentKind, rights: &Rights) -> Vec<Stored> {
    let seen = |spec: Spec, is_seen| Stored { document: spec.into(), is_seen };
    match kind {
        DocumentKind::Settings => {
            let settings =
                |(_, cluster): (_, &ClusterRecord)| Spec::Settings(Settings::of(&cluster.config));
            state.all().map(|one| seen(settings(one), true)).collect()
        }
        DocumentKind::Service => (state.all::<ServiceRecord>())
            .map(|(name, record)| {
                let spec = Spec::Service(name.clone(), record.newest.service.clone().into());
                seen(spec, scope::check_service(&mut Txn::new(state), rights, name).is_ok())
            })
            .collect(),
        DocumentKind::Node => (state.all::<NodeRecord>())
            .filter(|(_, node)| node.state != NodeState::Decommissioned)
            .map(|(id, record)| seen(node(*id, record), scope::has(&rights.selector, record)))
            .collect(),
        DocumentKind::Trust => {
            state.all::<TrustRecord>().map(|(_, one)| seen(trust(one), true)).collect()
        }
        DocumentKind::Group => groups::list(state)
            .map(|(name, grant)| seen(Spec::Group(name.clone(), grant.rights.clone()), true))
            .collect(),
        DocumentKind::Host => resources(state, rights, |_, record| host(record)),
        DocumentKind::Policy => resources(state, rights, policy),
        DocumentKind::Registration => {
            resources(state, rights, |name, record: &RegistrationRecord| {
                let duration = record.duration().unwrap_or_default();
                let terms =
                    TokenTerms::new(duration, record.policy.clone(), record.description.clone());
                Spec::Registration { name: name.clone(), url: Some(record.uri.clone()), terms }
            })
        }
        DocumentKind::LinkPolicy => resources(state, rights, |name, record: &LinkRecord| {
            let LinkRecord { selector, limits } = record.clone();
            Spec::LinkPolicy { name: name.clone(), selector, limits }
        }),
        DocumentKind::OfflinePolicy => resources(state, rights, |name, record: &OfflineRecord| {
            let OfflineRecord { selector, limit, alone } = record.clone();
            Spec::OfflinePolicy { name: name.clone(), selector, limit, alone }
        }),
        _ => Vec::new(),
    }
}

fn resources<R: Resource>(
    state: &State,
    rights: &Rights,
    declare: fn(&R::Id, &R) -> Spec,
) -> Vec<Stored> {
    let stored = |(id, record): (&R::Id, &R)| Stored {
        document: declare(id, record).into(),
        is_seen: record.is_seen(state, id, rights),
    };
    resource::list::<R>(state).map(stored).collect()
}

fn node(id: NodeId, record: &NodeRecord) -> Spec {
    Spec::Node(NodeSpec {
        name: Some(record.name.clone()),
        id: Some(id),
        roles: Some(record.roles.clone()),
        labels: Some(record.granted_labels().into_owned()),
    })
}

fn host(record: &HostRecord) -> Spec {
    let mut host = Host::new(record.name.clone(), record.join_key);
    (host.roles, host.labels) = (record.policy.roles.clone(), record.policy.labels.clone());
    host.pod_cidrs = record.pod_cidrs.clone();
    Spec::Host(host)
}

fn policy(name: &hearth_model::PolicyName, record: &PolicyRecord) -> Spec {
    let (mut pcrs, artifact) = (record.pcrs.clone(), record.artifact.clone().map(|(name, _)| name));
    pcrs.0.retain(|index, _| {
        artifact.is_none() || ![boot::LOADER_PCR, boot::SYSTEM_PCR].contains(index)
    });
    Spec::Policy { name: name.clone(), selector: record.selector.clone(), pcrs, artifact }
}

fn trust(record: &TrustRecord) -> Spec {
    match &record.subject {
        Trusted::Ca { certificate, .. } => Spec::TrustedCa(certificate.0.clone()),
        Trusted::Ek { hash, policy, .. } => Spec::TrustedEk(*hash, policy.clone()),
    }
}
