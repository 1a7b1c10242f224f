//! Who a node or a user is in Kubernetes. Only the records decide that, so there is no request to approve.

use std::net::Ipv4Addr;

use hearth_model::kubernetes::{API_SERVER_NAME, DNS_DOMAIN, NODE_GROUP_PREFIX, user_group};
use hearth_model::{NodeId, UserName, UserRole};
use hearth_pki::kubernetes::Identity;

use crate::records::{KubernetesRecord, Part};

/// The use of the one certificate that the front proxy's CA signs.
pub(crate) const FRONT_PROXY: &str = "front-proxy";

pub(crate) fn of_user(name: &UserName, role: UserRole) -> Identity {
    // The prefix keeps a user from being taken for one of Kubernetes' own.
    Identity::Client { user: format!("hearth:user:{name}"), groups: [Some(user_group(role)), None] }
}

/// The identities that a part needs, each with the name of its use.
pub(crate) fn of_part(
    record: &KubernetesRecord,
    part: Part,
    (id, name, address): (NodeId, &str, Ipv4Addr),
) -> Vec<(&'static str, Identity)> {
    let client = |user: &str, group: Option<&str>| Identity::Client {
        user: user.into(),
        groups: [Some(format!("{NODE_GROUP_PREFIX}{id}")), group.map(Into::into)],
    };
    match part {
        Part::Etcd => Vec::new(),
        Part::Controller => {
            let suffixes = ["", ".default", ".default.svc", &format!(".default.svc.{DNS_DOMAIN}")];
            let server = Identity::Server {
                name: "kube-apiserver".into(),
                dns_names: suffixes.map(|suffix| format!("{API_SERVER_NAME}{suffix}")).into(),
                addresses: vec![record.networks.api_address().into(), address.into()],
            };
            vec![
                ("api-server", server),
                ("admin", client(&format!("hearth:controller:{name}"), Some("system:masters"))),
                ("controller-manager", client("system:kube-controller-manager", None)),
                ("scheduler", client("system:kube-scheduler", None)),
                (FRONT_PROXY, client("front-proxy-client", None)),
            ]
        }
        Part::Worker => {
            let user = format!("system:node:{name}");
            // It has no DNS name: a node chooses its own name, and could choose the API servers'.
            let server = Identity::Server {
                name: user.clone(),
                dns_names: Vec::new(),
                addresses: vec![address.into()],
            };
            vec![
                ("kubelet", client(&user, Some("system:nodes"))),
                ("kubelet-server", server),
                ("kube-proxy", client("system:kube-proxy", None)),
            ]
        }
    }
}
