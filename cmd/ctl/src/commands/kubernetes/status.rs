//! What `ctl kubernetes status` and `ctl kubernetes wait` print.

use hearth_model::format_duration;
use hearth_proto::convert::duration_from_wire;
use hearth_proto::v1::KubernetesNodeStatus;
use hearth_terminal::Terminal;
use serde_json::{Value, json};

use crate::client::kubernetes::Kubernetes;
use crate::output::{self, or_null};

pub fn json(Kubernetes { cluster, nodes }: &Kubernetes) -> Value {
    let (is_enabled, cluster) = (cluster.is_some(), cluster.clone().unwrap_or_default());
    let networks = cluster.networks.unwrap_or_default();
    json!({
        "enabled": is_enabled,
        "artifact": or_null(&cluster.artifact),
        "version": or_null(&cluster.version),
        "upgrade": or_null(&cluster.upgrade),
        "pod_cidr": or_null(&networks.pod_cidr),
        "service_cidr": or_null(&networks.service_cidr),
        "network": or_null(&networks.pod_network),
        "drain_timeout": duration_from_wire(cluster.drain_timeout).ok().map(format_duration),
        "images": cluster.images,
        "nodes": nodes.iter().map(node_json).collect::<Value>(),
    })
}

pub fn show(found: &Kubernetes, terminal: &Terminal) {
    let (is_enabled, cluster) =
        (found.cluster.is_some(), found.cluster.clone().unwrap_or_default());
    let (nodes, networks) = (&found.nodes, cluster.networks.unwrap_or_default());
    let fields = [
        ("Version", format!("{}, from {}", cluster.version, cluster.artifact)),
        ("Upgrading", cluster.upgrade),
        ("Pods", format!("{}, by {}", networks.pod_cidr, networks.pod_network)),
        ("Services", networks.service_cidr),
        ("Images", cluster.images.join(", ")),
    ];
    let mut text = match is_enabled {
        true => output::fields(fields.into_iter().filter(|(_, value)| !value.is_empty())),
        false => "Kubernetes is not enabled.".into(),
    };
    if !nodes.is_empty() {
        let row = |node: &KubernetesNodeStatus| {
            [
                &node.name,
                &roles(node).join(","),
                &node.state,
                &node.version,
                &node.pod_cidr,
                &node.reason,
            ]
            .map(String::clone)
        };
        text += &format!(
            "\n\n{}",
            output::table(
                ["NODE", "ROLES", "STATE", "VERSION", "POD CIDR", "REASON"],
                nodes.iter().map(row)
            )
        );
    }
    terminal.result(json(found), text);
}

fn roles(node: &KubernetesNodeStatus) -> Vec<&'static str> {
    [node.is_controller.then_some("controller"), node.is_worker.then_some("worker")]
        .into_iter()
        .flatten()
        .collect()
}

fn node_json(node: &KubernetesNodeStatus) -> Value {
    json!({
        "id": node.id,
        "name": node.name,
        "kubernetes_name": or_null(&node.kubernetes_name),
        "roles": roles(node),
        "state": node.state,
        "reason": or_null(&node.reason),
        "version": or_null(&node.version),
        "address": or_null(&node.address),
        "pod_cidr": or_null(&node.pod_cidr),
        "etcd": or_null(&node.etcd),
    })
}
