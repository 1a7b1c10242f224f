//! What Hearth keeps in Kubernetes: the rights of its users, cluster DNS, and each node's labels and pod CIDR.
//!
//! The controller that leads etcd does this. Nothing flows back to Hearth.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hearth_model::kubernetes::{DNS_DOMAIN, DNS_IMAGE, Networks, user_group};
use hearth_model::{NodeId, UserRole};
use hearth_supervisor::Context;
use http::StatusCode;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::api::Api;
use super::nodes::Node;
use super::programs::until;
use super::{Shared, control_plane};

/// Marks the nodes that are Hearth's.
const ID_LABEL: &str = "hearth.internal/node-id";
/// How soon an object that someone has deleted is back.
const RECHECK: Duration = Duration::from_mins(5);
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
/// Above 1023, so that CoreDNS needs no privilege.
const DNS_PORT: u16 = 5353;

pub(super) async fn run(shared: Shared, context: Context) -> anyhow::Result<()> {
    let (api, mut leads) = (control_plane::admin(&shared), shared.leads.subscribe());
    until(|| api.is_ready()).await;
    loop {
        if leads.borrow_and_update().is_none() {
            context.healthy();
            leads.changed().await?;
            continue;
        }
        tokio::select! {
            kept = timeout(RECHECK, keep(&shared, &api, &context)) => kept.unwrap_or(Ok(()))?,
            changed = leads.changed() => changed?,
        }
    }
}

async fn keep(shared: &Shared, api: &Api, context: &Context) -> anyhow::Result<()> {
    for (path, object) in rights() {
        api.apply(&path, &object).await?.success()?;
    }
    // They are made once, so that an admin can change them.
    for (path, object) in dns(&shared.place.networks) {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        if api.get(&format!("{path}/{name}")).await?.status == StatusCode::NOT_FOUND {
            api.create(path, &object).await?.success_or(StatusCode::CONFLICT)?;
        }
    }
    let listed = api.list_metadata(&format!("/api/v1/nodes?labelSelector={ID_LABEL}")).await?;
    let entry = |item: &Value| {
        let (name, id) =
            (item["metadata"]["name"].as_str()?, item["metadata"]["labels"][ID_LABEL].as_str()?);
        Some((name.to_owned(), (id.parse().ok()?, None)))
    };
    // By name: whose it is, and what has last been applied to it.
    let mut present: BTreeMap<String, (NodeId, Option<Arc<Node>>)> =
        listed["items"].as_array().into_iter().flatten().filter_map(entry).collect();
    let mut changes = shared.nodes.subscribe();
    loop {
        changes.mark_unchanged();
        let nodes = shared.nodes.wait().await;
        if nodes.is_current {
            let has_left = |name: &String, (id, _): &mut (NodeId, _)| {
                nodes.all.get(id).is_none_or(|node| !node.has_pods || node.name != *name)
            };
            for (name, _) in Vec::from_iter(present.extract_if(.., has_left)) {
                api.delete(&format!("/api/v1/nodes/{name}"))
                    .await?
                    .success_or(StatusCode::NOT_FOUND)?;
                tracing::info!("the node {name} is removed from Kubernetes");
            }
            for (id, node) in nodes.all.iter().filter(|(_, node)| node.has_pods) {
                if present.get(&node.name).is_none_or(|(_, applied)| applied.as_ref() != Some(node))
                {
                    apply_node(api, *id, node).await?;
                    present.insert(node.name.clone(), (*id, Some(node.clone())));
                }
            }
        }
        context.healthy();
        changes.changed().await?;
    }
}

async fn apply_node(api: &Api, id: NodeId, node: &Node) -> anyhow::Result<()> {
    let (path, object) = (format!("/api/v1/nodes/{}", node.name), node_object(id, node));
    let mut reply = api.apply(&path, &object).await?;
    // A restored object may have another pod CIDR, and that cannot be changed.
    if reply.status == StatusCode::UNPROCESSABLE_ENTITY
        && reply.body["message"].as_str().is_some_and(|words| words.contains("spec.podCIDR"))
    {
        api.delete(&path).await?.success_or(StatusCode::NOT_FOUND)?;
        reply = api.apply(&path, &object).await?;
    }
    // One node that Kubernetes refuses must not hold up the others.
    match (reply.status, reply.success()) {
        (StatusCode::UNPROCESSABLE_ENTITY, Err(error)) => tracing::warn!("{}: {error}", node.name),
        (_, outcome) => drop(outcome?),
    }
    Ok(())
}

fn node_object(id: NodeId, node: &Node) -> Value {
    let mut labels = node.labels.clone();
    labels.insert(ID_LABEL.into(), id.to_string());
    // The kubelet sets this only when it starts.
    labels.insert("kubernetes.io/hostname".into(), node.name.clone());
    let roles = ["worker"].into_iter().chain(node.is_controller.then_some("control-plane"));
    labels.extend(roles.map(|role| (format!("node-role.kubernetes.io/{role}"), String::new())));
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": node.name, "labels": labels},
        "spec": {"podCIDR": node.pod_cidr, "podCIDRs": [node.pod_cidr]},
    })
}

/// An operator makes no pods: a pod can be root on a member, and in Hearth only an admin can be that.
fn rights() -> Vec<(String, Value)> {
    let object = |kind: &str, name: &str, mut body: Value| {
        (body["apiVersion"], body["kind"], body["metadata"]) =
            ("rbac.authorization.k8s.io/v1".into(), kind.into(), json!({"name": name}));
        (format!("{RBAC}/{}s/{name}", kind.to_lowercase()), body)
    };
    let rule = |group: &str, resources: &[&str], verbs: &[&str]| json!({"apiGroups": [group], "resources": resources, "verbs": verbs});
    let role = |name: &str, rules: &[Value]| object("ClusterRole", name, json!({"rules": rules}));
    let binding = |role: &str, subjects: Vec<Value>| {
        let reference =
            json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role});
        object(
            "ClusterRoleBinding",
            &format!("hearth:{}", role.trim_start_matches("hearth:")),
            json!({"roleRef": reference, "subjects": subjects}),
        )
    };
    let from = |least: UserRole| {
        let roles = UserRole::ALL.iter().filter(|role| **role >= least);
        roles.map(|role| json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Group", "name": user_group(*role)})).collect()
    };
    let (read, watch) = (["get", "list", "watch"], ["list", "watch"]);
    vec![
        binding("cluster-admin", from(UserRole::Admin)),
        binding("view", from(UserRole::Viewer)),
        role("hearth:view-nodes", &[rule("", &["nodes"], &read)]),
        binding("hearth:view-nodes", from(UserRole::Viewer)),
        role("hearth:evict", &[rule("", &["pods/eviction"], &["create"])]),
        binding("hearth:evict", from(UserRole::Operator)),
        role(
            "hearth:dns",
            &[
                rule("", &["endpoints", "services", "pods", "namespaces"], &watch),
                rule("discovery.k8s.io", &["endpointslices"], &watch),
            ],
        ),
        binding(
            "hearth:dns",
            vec![json!({"kind": "ServiceAccount", "name": "coredns", "namespace": "kube-system"})],
        ),
    ]
}

/// Each object, with the path of its collection. The names are those that other tools look for.
fn dns(networks: &Networks) -> [(&'static str, Value); 4] {
    let labels = json!({"k8s-app": "kube-dns"});
    let corefile = format!(
        ".:{DNS_PORT} {{\n    errors\n    health\n    ready\n    kubernetes {DNS_DOMAIN} in-addr.arpa ip6.arpa {{\n        \
         fallthrough in-addr.arpa ip6.arpa\n    }}\n    forward . /etc/resolv.conf\n    cache 30\n    reload\n    loadbalance\n}}\n"
    );
    let port = |name: &str, protocol: &str| json!({"name": name, "protocol": protocol, "port": 53, "targetPort": DNS_PORT});
    let service = json!({"selector": labels, "clusterIP": networks.dns_address(), "ports": [port("dns", "UDP"), port("dns-tcp", "TCP")]});
    let container = json!({
        "name": "coredns",
        "image": DNS_IMAGE,
        "imagePullPolicy": "Never",
        "args": ["-conf", "/etc/coredns/Corefile"],
        "resources": {"requests": {"cpu": "50m", "memory": "70Mi"}, "limits": {"memory": "170Mi"}},
        "volumeMounts": [{"name": "config", "mountPath": "/etc/coredns", "readOnly": true}],
        "livenessProbe": {"httpGet": {"path": "/health", "port": 8080}, "initialDelaySeconds": 60, "timeoutSeconds": 5},
        "readinessProbe": {"httpGet": {"path": "/ready", "port": 8181}, "periodSeconds": 2, "timeoutSeconds": 5},
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}, "readOnlyRootFilesystem": true},
    });
    let apart = json!({"weight": 100, "podAffinityTerm": {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}});
    let pod = json!({
        "serviceAccountName": "coredns",
        "priorityClassName": "system-cluster-critical",
        "dnsPolicy": "Default",
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [apart]}},
        "containers": [container],
        "volumes": [{"name": "config", "configMap": {"name": "coredns"}}],
    });
    let deployment = json!({"replicas": 2, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    let named = |name: &str| json!({"name": name, "labels": labels});
    [
        ("/api/v1/namespaces/kube-system/serviceaccounts", json!({"metadata": named("coredns")})),
        (
            "/api/v1/namespaces/kube-system/configmaps",
            json!({"metadata": named("coredns"), "data": {"Corefile": corefile}}),
        ),
        (
            "/apis/apps/v1/namespaces/kube-system/deployments",
            json!({"metadata": named("coredns"), "spec": deployment}),
        ),
        (
            "/api/v1/namespaces/kube-system/services",
            json!({"metadata": named("kube-dns"), "spec": service}),
        ),
    ]
}
