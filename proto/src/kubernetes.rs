//! Kubernetes' networks, between the wire and the model.

use hearth_model::Invalid;
use hearth_model::kubernetes::Networks;

use crate::v1::KubernetesNetworks;

impl From<Networks> for KubernetesNetworks {
    fn from(networks: Networks) -> Self {
        Self {
            pod_cidr: networks.pod_cidr().to_string(),
            service_cidr: networks.service_cidr().to_string(),
            pod_network: networks.pod_network.to_string(),
        }
    }
}

impl TryFrom<&KubernetesNetworks> for Networks {
    type Error = Invalid;

    fn try_from(wire: &KubernetesNetworks) -> Result<Self, Invalid> {
        Self::new(wire.pod_cidr.parse()?, wire.service_cidr.parse()?, wire.pod_network.parse()?)
    }
}
