//! What the cluster wants this node to run of Kubernetes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hearth_artifact::Reserve;
use hearth_model::artifact::{ArtifactName, Digest};
use hearth_model::kubernetes::Networks;
use hearth_model::{Address, Invalid, NodeId, PodCidr};
use hearth_proto::convert::{duration_from_wire, list_from_wire};
use hearth_proto::v1;

use crate::session::Assignment;

/// `None` also if this release cannot read it. Kubernetes then stays as it is.
pub(crate) struct Assigned(pub(super) Option<Order>);

#[derive(Clone, PartialEq)]
pub(super) struct Order {
    /// 0 if Kubernetes is disabled.
    pub cluster_id: u64,
    /// With none, the node removes all that it has.
    pub place: Option<Place>,
    /// For each [`Part`].
    pub bundles: [Option<Digest>; 3],
    pub is_worker: bool,
    pub members: Members,
    pub is_founder: bool,
    pub first_data: Option<Digest>,
    pub images: BTreeMap<ArtifactName, Digest>,
    pub drain_timeout: Duration,
    /// It changes when the CAs, or the key for service accounts, do.
    pub rotation_step: u64,
    pub renews_tokens: bool,
    pub reserve: Reserve,
}

/// Every program is started again when this changes.
#[derive(Clone, PartialEq)]
pub(super) struct Place {
    pub name: String,
    pub pod_cidr: PodCidr,
    pub networks: Networks,
    pub host: String,
}

/// Those of Kubernetes' etcd.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Members {
    pub voters: BTreeSet<NodeId>,
    pub learners: BTreeSet<NodeId>,
}

/// In the order of their starts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Part {
    Etcd,
    Controller,
    Worker,
}

impl Part {
    pub const ALL: [Self; 3] = [Self::Etcd, Self::Controller, Self::Worker];

    /// Its runnable's.
    pub fn name(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::Controller => "controller",
            Self::Worker => "worker",
        }
    }
}

impl Members {
    pub fn all(&self) -> impl Iterator<Item = NodeId> {
        self.voters.union(&self.learners).copied()
    }
}

impl From<&Assignment> for Assigned {
    fn from(Assignment { message, address, .. }: &Assignment) -> Self {
        let reserve =
            if message.roster_generation == 0 { Reserve::Worker } else { Reserve::Member };
        Self(message.kubernetes.as_ref().and_then(|order| parse(order, address, reserve).ok()))
    }
}

fn parse(
    wire: &v1::KubernetesOrder,
    address: &Address,
    reserve: Reserve,
) -> Result<Order, Invalid> {
    let place = |networks: &v1::KubernetesNetworks| {
        let (name, host) = (wire.name.clone(), address.host().into());
        Ok::<_, Invalid>(Place {
            name,
            pod_cidr: wire.pod_cidr.parse()?,
            networks: networks.try_into()?,
            host,
        })
    };
    let digest = |text: &str| (!text.is_empty()).then(|| text.parse()).transpose();
    let image = |(name, digest): (&String, &String)| Ok((name.parse()?, digest.parse()?));
    let (members, ids) = (wire.members.clone().unwrap_or_default(), |ids| {
        list_from_wire(ids).map(BTreeSet::from_iter)
    });
    Ok(Order {
        cluster_id: wire.cluster_id,
        place: wire.networks.as_ref().map(place).transpose()?,
        bundles: [
            digest(&wire.etcd_bundle)?,
            digest(&wire.controller_bundle)?,
            digest(&wire.worker_bundle)?,
        ],
        is_worker: wire.is_worker,
        members: Members { voters: ids(&members.voters)?, learners: ids(&members.learners)? },
        is_founder: wire.is_founder,
        first_data: digest(&wire.first_data)?,
        images: wire.images.iter().map(image).collect::<Result<_, Invalid>>()?,
        drain_timeout: duration_from_wire(wire.drain_timeout).unwrap_or_default(),
        rotation_step: wire.rotation_step,
        renews_tokens: wire.renews_tokens,
        reserve,
    })
}
