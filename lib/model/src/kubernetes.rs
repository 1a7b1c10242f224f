//! Kubernetes: its versions, its networks, and the names that Hearth gives things in it.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::name::{ArtifactName, is_dns_word, is_domain};
use crate::text::{named_enum, quoted};
use crate::{Invalid, NodeId, NodeName, PodCidr, UserRole, serde_as_text};

pub const API_PORT: u16 = 6443;
/// The name that clients check in an API server's certificate, whatever address they have dialled.
pub const API_SERVER_NAME: &str = "kubernetes";
pub const DNS_DOMAIN: &str = "cluster.local";
pub const DEFAULT_POD_CIDR: &str = "10.244.0.0/16";
pub const DEFAULT_SERVICE_CIDR: &str = "10.96.0.0/16";
/// Kubernetes cannot revoke a certificate, so this is how long a revoked user stays in.
pub const USER_CERTIFICATE_LIFETIME: Duration = Duration::from_mins(5);
/// The programs read a new certificate only every five minutes, and a node renews at a third of the life.
pub const LEAST_NODE_CERTIFICATE_LIFETIME: Duration = Duration::from_mins(10);
/// A node's certificates are in this group, with the node's id at its end. An API server refuses them once that
/// node is out.
pub const NODE_GROUP_PREFIX: &str = "hearth:node:";
/// Kubernetes is made for no more.
pub const MAX_NODES: usize = 5000;

/// The file that marks a directory as a bundle, and that has its [`BundleInfo`].
pub const BUNDLE_INFO: &str = "hearth-kubernetes.json";
/// The images in a bundle. The domain is reserved for private use, so they cannot be pulled by mistake.
pub const PAUSE_IMAGE: &str = "hearth.internal/pause:bundled";
pub const DNS_IMAGE: &str = "hearth.internal/coredns:bundled";

const NODE_PREFIX_LENGTH: u8 = 24;
/// It must leave room for a node's id, in the 63 bytes of the label `kubernetes.io/hostname`.
const MAX_NAME_STEM: usize = 30;

named_enum! {
    /// How pods on different nodes reach each other.
    PodNetwork, "a pod network" {
        WireGuard = "wireguard",
        /// A plain route to each node. All nodes must be on one link.
        Routes = "routes",
        /// The user brings a CNI plugin.
        None = "none",
    }
}

named_enum! {
    /// How a node fares with its part of Kubernetes.
    KubernetesState, "a state in Kubernetes" {
        Starting = "starting",
        Ready = "ready",
        Draining = "draining",
        /// It has no role in Kubernetes any more, and has yet to remove it.
        Leaving = "leaving",
        /// It keeps trying.
        Failing = "failing",
        Unreachable = "unreachable",
    }
}

/// A release of Kubernetes, or of a program beside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

/// What a bundle says of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BundleInfo {
    /// Of the bundle's own format.
    pub version: u32,
    /// As Rust names it, such as `x86_64`.
    pub architecture: String,
    pub kubernetes: Version,
    pub etcd: Version,
    pub containerd: Version,
    pub coredns: Version,
}

/// The cluster's address ranges. They never change while Kubernetes is enabled.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Networks {
    pod_cidr: PodCidr,
    service_cidr: PodCidr,
    pub pod_network: PodNetwork,
}

impl Version {
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self { major, minor, patch }
    }

    /// The first version in what a program prints of itself.
    pub fn find_in(text: &str) -> Option<Self> {
        text.split(|c: char| !c.is_ascii_digit() && c != '.').find_map(|word| word.parse().ok())
    }
}

impl FromStr for Version {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let numbers: Option<Vec<u32>> = text.split('.').map(|part| part.parse().ok()).collect();
        match numbers.as_deref() {
            Some(&[major, minor, patch]) => Ok(Self { major, minor, patch }),
            _ => Err(Invalid::new(format!("{} is not a version, such as 1.34.3", quoted(text)))),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

serde_as_text!(Version);

impl BundleInfo {
    pub const FORMAT: u32 = 1;

    pub fn check_format(&self) -> Result<(), Invalid> {
        if self.version == Self::FORMAT {
            return Ok(());
        }
        let format = self.version;
        Err(Invalid::new(format!(
            "the bundle has format version {format}, which this release does not read; upgrade Hearth"
        )))
    }
}

impl Networks {
    pub fn new(
        pod_cidr: PodCidr,
        service_cidr: PodCidr,
        pod_network: PodNetwork,
    ) -> Result<Self, Invalid> {
        let (pods, services) = (pod_cidr.0, service_cidr.0);
        let fault = if pods.addr().is_ipv6() || services.addr().is_ipv6() {
            "pods and services have only IPv4 addresses".into()
        } else if !(8..=NODE_PREFIX_LENGTH).contains(&pods.prefix_len()) {
            format!(
                "the pod CIDR is from /8 to /{NODE_PREFIX_LENGTH}, and each node gets a /{NODE_PREFIX_LENGTH} of it"
            )
        } else if !(12..=28).contains(&services.prefix_len()) {
            "the service CIDR is from /12 to /28".into()
        } else if pod_cidr.overlaps(&service_cidr) {
            format!("the pod CIDR {pods} overlaps the service CIDR {services}")
        } else {
            return Ok(Self { pod_cidr, service_cidr, pod_network });
        };
        Err(Invalid::new(fault))
    }

    pub fn pod_cidr(&self) -> PodCidr {
        self.pod_cidr
    }

    pub fn service_cidr(&self) -> PodCidr {
        self.service_cidr
    }

    /// Where pods reach the API servers.
    pub fn api_address(&self) -> Ipv4Addr {
        self.service_address(1)
    }

    pub fn dns_address(&self) -> Ipv4Addr {
        self.service_address(10)
    }

    /// The ranges that nodes can be given, in order.
    pub fn node_ranges(&self) -> impl Iterator<Item = PodCidr> + use<> {
        self.pod_cidr.0.subnets(NODE_PREFIX_LENGTH).into_iter().flatten().map(PodCidr)
    }

    /// Refuses an address that a node cannot have in Kubernetes.
    pub fn check_node_address(&self, address: IpAddr) -> Result<Ipv4Addr, Invalid> {
        let ranges = [("pod", self.pod_cidr), ("service", self.service_cidr)];
        let fault = match (address, ranges.iter().find(|(_, range)| range.0.contains(&address))) {
            (_, Some((kind, range))) => format!("is inside the {kind} CIDR {range}"),
            (IpAddr::V6(_), _) => "is not IPv4".into(),
            (IpAddr::V4(address), _) if address.is_loopback() || address.is_unspecified() => {
                "is not one that pods can reach".into()
            }
            (IpAddr::V4(address), _) => return Ok(address),
        };
        Err(Invalid::new(format!("the node's address {address} {fault}")))
    }

    fn service_address(&self, number: u32) -> Ipv4Addr {
        match self.service_cidr.0 {
            IpNet::V4(range) => (range.network().to_bits() + number).into(),
            IpNet::V6(_) => Ipv4Addr::UNSPECIFIED,
        }
    }
}

/// The names that a node may have in Kubernetes: its own if that will do, and else one with its id.
pub fn node_names(name: &NodeName, id: NodeId) -> impl Iterator<Item = String> + use<> {
    let own = name.as_str().to_ascii_lowercase();
    let plain = own.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let stem = plain[..plain.len().min(MAX_NAME_STEM)].trim_matches('-');
    let unique = format!("{}-{id}", if stem.is_empty() { "node" } else { stem });
    Some(own).filter(|own| own.len() <= 63 && is_domain(own)).into_iter().chain([unique])
}

/// What containerd calls the image that a pod names as the artifact is named, if an image can have that name.
pub fn image_reference(artifact: &ArtifactName) -> Option<String> {
    let (name, tag) = artifact.as_str().split_once(':').unwrap_or((artifact.as_str(), "latest"));
    let is_name = name.split(['.', '_']).all(is_dns_word);
    let is_tag = tag.starts_with(|c: char| c.is_ascii_alphanumeric()) && !tag.contains([':', '+']);
    (is_name && is_tag).then(|| format!("docker.io/library/{name}:{tag}"))
}

/// The RBAC group of the users who have a role.
pub fn user_group(role: UserRole) -> String {
    format!("hearth:{role}s")
}

/// Whether a label that a node has given itself goes to Kubernetes. A kubelet may not set the others either, since
/// they can decide which pods, and so which secrets, a node gets.
pub fn may_claim_label(key: &str) -> bool {
    let domain = key.split_once('/').map_or("", |(domain, _)| domain);
    let is_reserved = |top: &str| {
        domain.strip_suffix(top).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    };
    domain == "topology.kubernetes.io" || !["kubernetes.io", "k8s.io"].into_iter().any(is_reserved)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn networks(pods: &str, services: &str) -> Result<Networks, Invalid> {
        Networks::new(pods.parse()?, services.parse()?, PodNetwork::Routes)
    }

    #[test]
    fn the_default_networks_have_the_usual_addresses() {
        let networks = networks(DEFAULT_POD_CIDR, DEFAULT_SERVICE_CIDR).unwrap();
        assert_eq!(
            [networks.api_address(), networks.dns_address()].map(|it| it.to_string()),
            ["10.96.0.1", "10.96.0.10"]
        );
        assert_eq!(networks.node_ranges().count(), 256);
        for (address, is_good) in [
            ("10.9.0.2", true),
            ("10.96.0.1", false),
            ("10.244.3.1", false),
            ("127.0.0.1", false),
            ("fd00::1", false),
        ] {
            assert_eq!(
                networks.check_node_address(address.parse().unwrap()).is_ok(),
                is_good,
                "{address}"
            );
        }
    }

    #[test]
    fn bad_networks_are_refused_with_the_cause() {
        for (pods, services, cause) in [
            ("10.0.0.0/8", "10.96.0.0/16", "overlaps"),
            ("10.244.0.0/25", "10.96.0.0/16", "/24"),
            ("10.244.0.0/16", "10.96.0.0/29", "/28"),
            ("fd00::/16", "10.96.0.0/16", "IPv4"),
        ] {
            assert!(
                networks(pods, services).unwrap_err().to_string().contains(cause),
                "{pods} {services}"
            );
        }
    }

    #[test]
    fn every_node_gets_a_name_that_kubernetes_takes() {
        let id = NodeId::from_bytes([7; 16]);
        let names = |name: &str| node_names(&name.parse().unwrap(), id).collect::<Vec<_>>();
        assert_eq!(names("Till-1.shop"), ["till-1.shop".to_owned(), format!("till-1-shop-{id}")]);
        assert_eq!(names("é"), [format!("node-{id}")]);
        for name in ["rack 4 $(x)", "10.0.0.1", "-", &"x".repeat(253)] {
            assert!(names(name).iter().all(|name| name.len() <= 63 && is_domain(name)), "{name}");
        }
    }

    #[test]
    fn a_bundle_of_version_one_is_read_and_written_as_it_was() {
        let golden = include_str!("../golden/hearth-kubernetes-1.json");
        let info: BundleInfo = serde_json::from_str(golden).unwrap();
        assert_eq!(
            (info.check_format(), serde_json::to_string_pretty(&info).unwrap()),
            (Ok(()), golden.into())
        );
        assert!(BundleInfo { version: 2, ..info }.check_format().is_err());
    }

    #[test]
    fn a_version_is_found_as_each_program_prints_it() {
        for (text, version) in [
            ("Kubernetes v1.34.3", "1.34.3"),
            (
                "containerd github.com/containerd/containerd 1.6.20~ds1 1.6.20~ds1-1+deb12u3",
                "1.6.20",
            ),
            ("CoreDNS-1.8.4\nlinux/amd64, go1.16.4", "1.8.4"),
            ("etcd Version: 3.5.16\nGit SHA: 1", "3.5.16"),
        ] {
            assert_eq!(Version::find_in(text).unwrap().to_string(), version);
        }
    }

    #[test]
    fn only_some_artifacts_can_name_an_image() {
        let reference = |name: &str| image_reference(&name.parse().unwrap());
        assert_eq!(reference("till-ui:1.4_RC").unwrap(), "docker.io/library/till-ui:1.4_RC");
        assert_eq!(reference("till").unwrap(), "docker.io/library/till:latest");
        assert_eq!(
            ["Till:1", "till:1+2", "till:", "a..b:1", "a:b:c"].map(reference),
            [const { None }; 5]
        );
    }

    #[test]
    fn a_node_cannot_give_itself_a_reserved_label() {
        let keys = [
            "zone",
            "topology.kubernetes.io/zone",
            "notk8s.io/x",
            "node-restriction.kubernetes.io/pci",
            "k8s.io/x",
        ];
        assert_eq!(keys.map(may_claim_label), [true, true, true, false, false]);
    }
}
