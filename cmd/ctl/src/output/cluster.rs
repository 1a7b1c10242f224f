//! How a cluster's status is shown.

use hearth_proto::v1::GetStatusResponse;
use serde_json::{Value, json};

use crate::output;

pub fn status_json(status: &GetStatusResponse) -> Value {
    let members = status.members.iter().map(|member| {
        json!({
            "node_id": member.node_id,
            "name": member.name,
            "voter": member.voter,
            "healthy": member.healthy,
            "leader": member.leader,
            "stage": member.stage,
            "address": member.address,
        })
    });
    json!({
        "id": status.cluster_id,
        "domain": status.domain,
        "epoch": status.epoch,
        "ca_pin": status.ca_pins.first(),
        "members": members.collect::<Value>(),
        "endpoints": status.endpoints,
        "healthy_nodes": status.healthy_nodes,
        "user_selector": output::or_null(&status.user_selector),
        "pending": output::or_null(&status.pending),
        "format_level": status.format_level,
        "last_backup": output::time(status.last_backup),
        "damaged_records": status.damaged_records,
        "user": status.user,
        "user_role": status.user_role,
    })
}

pub fn status_text(status: &GetStatusResponse) -> String {
    let fields = output::fields([
        ("Cluster", status.cluster_id.clone()),
        ("Domain", status.domain.clone()),
        ("Epoch", status.epoch.to_string()),
        ("CA pin", status.ca_pins.join(", ")),
        ("Endpoints", status.endpoints.join(", ")),
        ("Healthy nodes", status.healthy_nodes.to_string()),
        ("Pending", status.pending.clone()),
        ("You are", format!("{} ({})", status.user, status.user_role)),
    ]);
    let members = status.members.iter().map(|member| {
        let [healthy, leader] = [member.healthy, member.leader].map(output::yes_or_no);
        [
            member.name.clone(),
            member.node_id.clone(),
            member.address.clone(),
            member.stage.clone(),
            healthy,
            leader,
        ]
    });
    format!(
        "{fields}\n\n{}",
        output::table_sparing(
            ["MEMBER", "ID", "ADDRESS", "STAGE", "HEALTHY", "LEADER"],
            members,
            &["ID"]
        )
    )
}
