//! How nodes are shown.

use hearth_proto::v1::Node;
use serde_json::{Value, json};

use crate::show::{self, or_null};

const HEADER: [&str; 9] =
    ["NAME", "ID", "STATE", "HEALTH", "ROLES", "ADDRESS", "TPM", "LABELS", "REASON"];

pub fn json(node: &Node) -> Value {
    json!({
        "id": node.id,
        "name": node.name,
        "state": node.state,
        "suspended": node.suspended,
        "health": node.health,
        "reason": or_null(&node.reason),
        "last_seen": show::time(node.last_seen),
        "address": or_null(&node.address),
        "roles": node.roles,
        "labels": node.labels,
        "tpm_usage": node.tpm_usage,
        "storage": node.storage,
        "attested": node.attested,
        "certificate_expires": show::time(node.certificate_expires),
    })
}

pub fn full_json(node: &Node) -> Value {
    let mut json = json(node);
    json["registered"] = show::time(node.registered).into();
    json["token_id"] = or_null(&node.token_id).into();
    json["join_key"] = node.join_key.clone().into();
    json["claimed_labels"] = node.claimed_labels.clone().into();
    json["version"] = or_null(&node.version).into();
    json["registration"] = or_null(&node.registration).into();
    json["host"] = or_null(&node.host).into();
    json["pod_cidrs"] = node.pod_cidrs.clone().into();
    json["envelope_current"] = node.envelope_current.into();
    json
}

pub fn table(nodes: &[Node]) -> String {
    show::table(HEADER, nodes.iter().map(row))
}

pub fn description(node: &Node) -> String {
    let time = |time| show::time(time).unwrap_or_default();
    show::fields([
        ("Name", node.name.clone()),
        ("Id", node.id.clone()),
        ("State", state(node)),
        ("Health", node.health.clone()),
        ("Reason", node.reason.clone()),
        ("Last seen", time(node.last_seen)),
        ("Address", node.address.clone()),
        ("Roles", node.roles.join(",")),
        ("Labels", show::labels(&node.labels)),
        ("Self-claimed labels", node.claimed_labels.join(",")),
        ("TPM", node.tpm_usage.clone()),
        ("Storage", node.storage.clone()),
        ("Attested", show::yes_or_no(node.attested)),
        ("Certificate expires", time(node.certificate_expires)),
        ("Registered", time(node.registered)),
        ("Token", node.token_id.clone()),
        ("Registration", node.registration.clone()),
        ("Host", node.host.clone()),
        ("Pod CIDRs", node.pod_cidrs.join(",")),
        ("Envelope current", show::yes_or_no(node.envelope_current)),
        ("Join key", node.join_key.clone()),
        ("Version", node.version.clone()),
    ])
}

/// A node's line in the table.
pub fn row(node: &Node) -> [String; 9] {
    [
        node.name.clone(),
        node.id.clone(),
        state(node),
        node.health.clone(),
        node.roles.join(","),
        node.address.clone(),
        node.tpm_usage.clone(),
        show::labels(&node.labels),
        node.reason.clone(),
    ]
}

/// By name, with `node-2` before `node-10`.
pub fn sort(nodes: &mut [Node]) {
    nodes.sort_by_cached_key(|node| {
        let stem = node.name.trim_end_matches(|c: char| c.is_ascii_digit());
        (stem.to_owned(), node.name.len(), node.name.clone(), node.id.clone())
    });
}

fn state(node: &Node) -> String {
    if node.suspended { format!("{},suspended", node.state) } else { node.state.clone() }
}
