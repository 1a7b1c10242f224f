//! How nodes, and changes to nodes, are shown.

use hearth_attest::PcrValue;
use hearth_model::printable;
use hearth_proto::convert::list_to_wire;
use hearth_proto::v1::{Inventory, Node, NodeChange};
use hearth_terminal::Terminal;
use serde_json::{Value, json};

use crate::output::{self, or_null};

const SECURE_BOOT_PCR: u32 = 7;
pub const HEADER: [&str; 12] = [
    "NAME", "ID", "STATE", "HEALTH", "ROLES", "ADDRESS", "VERSION", "TPM", "ATTESTED", "LABELS",
    "DIGEST", "REASON",
];
/// The columns that a narrow terminal does without, in order.
pub const SPARE: &[&str] =
    &["DIGEST", "TPM", "ID", "LABELS", "ATTESTED", "VERSION", "ADDRESS", "ROLES"];

pub fn json(node: &Node) -> Value {
    json!({
        "id": node.id,
        "name": node.name,
        "state": node.state,
        "suspended": node.suspended,
        "health": node.health,
        "reason": or_null(&node.reason),
        "last_seen": output::time(node.last_seen),
        "address": or_null(&node.address),
        "roles": node.roles,
        "labels": node.labels,
        "tpm_usage": node.tpm_usage,
        "storage": node.storage,
        "attested": node.attested,
        "certificate_expires": output::time(node.certificate_expires),
        "version": or_null(&node.version),
        "digest": or_null(&node.digest),
    })
}

pub fn full_json(node: &Node) -> Value {
    let mut json = json(node);
    json["registered"] = output::time(node.registered).into();
    json["token_id"] = or_null(&node.token_id).into();
    json["join_key"] = node.join_key.clone().into();
    json["claimed_labels"] = node.claimed_labels.clone().into();
    json["secure_boot"] = node.secure_boot.into();
    json["image"] = node.image.into();
    json["registration"] = or_null(&node.registration).into();
    json["host"] = or_null(&node.host).into();
    json["pod_cidrs"] = node.pod_cidrs.clone().into();
    json["envelope_current"] = node.envelope_current.into();
    json["tpm"] = tpm_json(node);
    json["inventory"] = node.inventory.as_ref().map(inventory_json).into();
    json["clones"] = node.clones.clone().into();
    json
}

pub fn table(nodes: &[Node]) -> String {
    output::table_sparing(HEADER, nodes.iter().map(row), SPARE)
}

pub fn description(node: &Node) -> String {
    let time = |time| output::time(time).unwrap_or_default();
    let own = [
        ("Name", node.name.clone()),
        ("Id", node.id.clone()),
        ("State", state(node)),
        ("Health", node.health.clone()),
        ("Reason", node.reason.clone()),
        ("Last seen", time(node.last_seen)),
        ("Address", node.address.clone()),
        ("Roles", node.roles.join(",")),
        ("Labels", output::labels(&node.labels)),
        ("Self-claimed labels", node.claimed_labels.join(",")),
        ("Storage", node.storage.clone()),
        ("Certificate expires", time(node.certificate_expires)),
        ("Registered", time(node.registered)),
        ("Token", node.token_id.clone()),
        ("Registration", node.registration.clone()),
        ("Host", node.host.clone()),
        ("Pod CIDRs", node.pod_cidrs.join(",")),
        ("Envelope current", output::yes_or_no(node.envelope_current)),
        ("Join key", node.join_key.clone()),
        ("Version", node.version.clone()),
        ("Digest", node.digest.clone()),
        ("Secure Boot", output::yes_or_no(node.secure_boot)),
        ("Runs as", if node.image { "the operating system" } else { "a daemon" }.into()),
    ];
    let sealing = node.tpm.iter().flat_map(|tpm| {
        let permit = match (output::time(tpm.reseal_expires), tpm.reseal_armed) {
            (Some(end), true) => format!("until {end}"),
            (Some(end), false) => format!("until {end}, and not yet on its disk"),
            (None, _) => String::new(),
        };
        [("Sealed to PCRs", list_to_wire(&tpm.sealed_pcrs).join(",")), ("Permit to reseal", permit)]
    });
    output::fields(
        own.into_iter()
            .chain(sealing)
            .map(|(name, value)| (name.to_owned(), value))
            .chain(hardware(node)),
    )
}

/// What it says of its machine, its TPM's identity, and the PCRs that anything has been measured into.
pub fn hardware(node: &Node) -> Vec<(String, String)> {
    let mut fields: Vec<_> = node.inventory.iter().flat_map(inventory_fields).collect();
    let failure = node.tpm.as_ref().and_then(|tpm| or_null(&tpm.failure));
    let attested =
        failure.map_or_else(|| output::yes_or_no(node.attested), |why| format!("no: {why}"));
    fields.extend([("TPM".into(), node.tpm_usage.clone()), ("Attested".into(), attested)]);
    let Some(tpm) = &node.tpm else { return fields };
    let key =
        or_null(&tpm.ek_hash).map(|hash| format!("{hash} ({})", tpm.ek_kind)).unwrap_or_default();
    let voucher = or_null(&tpm.trusted_by)
        .map_or("not verified".into(), |entry| format!("trusted by {entry}"));
    let issuer = or_null(&tpm.ek_issuer).unwrap_or("none");
    fields.extend([
        ("Endorsement key".into(), key),
        ("EK certificate".into(), format!("{issuer} ({voucher})")),
    ]);
    if !tpm.changes.is_empty() {
        fields.push(("Last change at boot".into(), tpm.changes.join(", ")));
    }
    for (index, value) in &tpm.pcrs {
        let is_used = value.parse::<PcrValue>().is_ok_and(|value| !value.is_unused());
        if is_used || tpm.sealed_pcrs.contains(index) || *index == SECURE_BOOT_PCR {
            let moved = if tpm.moved_pcrs.contains(index) { " (changed)" } else { "" };
            fields.push((format!("PCR {index}"), format!("{value}{moved}")));
        }
    }
    fields
}

fn inventory_fields(machine: &Inventory) -> Vec<(String, String)> {
    let own = [
        ("Machine", format!("{} {}", machine.vendor, machine.model)),
        ("Serial number", machine.serial.clone()),
        ("Firmware", machine.firmware.clone()),
        ("CPU", format!("{} × {}", machine.cpu_count, machine.cpu)),
        ("Memory", format!("{:.1} GiB", machine.memory_bytes as f64 / f64::from(1 << 30))),
    ];
    let disks = machine.disks.iter().map(|disk| ("Disk", disk.to_string()));
    let cards = machine
        .cards
        .iter()
        .map(|card| ("Network card", format!("{} ({}, {})", card.name, card.mac, card.driver)));
    let all = own.into_iter().chain(disks).chain(cards).chain([("TPM chip", machine.tpm.clone())]);
    all.filter(|(_, value)| !value.trim().is_empty())
        .map(|(name, value)| (name.into(), value))
        .collect()
}

fn inventory_json(machine: &Inventory) -> Value {
    let disks = machine.disks.iter().map(|disk| {
        json!({"name": disk.name, "model": or_null(&disk.model), "serial": or_null(&disk.serial), "bytes": disk.bytes})
    });
    let cards = machine
        .cards
        .iter()
        .map(|card| json!({"name": card.name, "mac": card.mac, "driver": or_null(&card.driver)}));
    json!({
        "vendor": or_null(&machine.vendor),
        "model": or_null(&machine.model),
        "serial": or_null(&machine.serial),
        "firmware": or_null(&machine.firmware),
        "cpu": or_null(&machine.cpu),
        "cpu_count": machine.cpu_count,
        "memory_bytes": machine.memory_bytes,
        "disks": disks.collect::<Value>(),
        "cards": cards.collect::<Value>(),
        "tpm": or_null(&machine.tpm),
    })
}

pub fn tpm_json(node: &Node) -> Value {
    let Some(tpm) = &node.tpm else { return Value::Null };
    json!({
        "ek_hash": or_null(&tpm.ek_hash),
        "ek_kind": or_null(&tpm.ek_kind),
        "ek_issuer": or_null(&tpm.ek_issuer),
        "trusted_by": or_null(&tpm.trusted_by),
        "failure": or_null(&tpm.failure),
        "pcrs": tpm.pcrs,
        "pcrs_since": output::time(tpm.pcrs_since),
        "sealed_pcrs": tpm.sealed_pcrs,
        "moved_pcrs": tpm.moved_pcrs,
        "changes": tpm.changes,
        "change_id": or_null(&tpm.change_id),
        "reseal_expires": output::time(tpm.reseal_expires),
    })
}

/// A node's line in the table.
pub fn row(node: &Node) -> [String; 12] {
    [
        node.name.clone(),
        node.id.clone(),
        state(node),
        node.health.clone(),
        node.roles.join(","),
        node.address.clone(),
        node.version.clone(),
        node.tpm_usage.clone(),
        output::yes_or_no(node.attested),
        output::labels(&node.labels),
        node.digest.trim_start_matches("sha256:").chars().take(12).collect(),
        node.reason.clone(),
    ]
}

fn state(node: &Node) -> String {
    if node.suspended { format!("{},suspended", node.state) } else { node.state.clone() }
}

pub fn show_changes(changes: &[NodeChange], terminal: &Terminal, words: impl Fn(bool) -> String) {
    let (json, lines) = describe_changes(changes, words);
    terminal.result(json, lines.join("\n"));
}

/// The JSON for all the changes, and a line for each. `words` is told whether the node has changed.
pub fn describe_changes(
    changes: &[NodeChange],
    words: impl Fn(bool) -> String,
) -> (Value, Vec<String>) {
    let json = changes.iter().map(|one| {
        let mut json = json!({"id": one.id, "name": one.name, "changed": one.changed});
        if !one.key_holders.is_empty() {
            json["key_holders"] = one
                .key_holders
                .iter()
                .map(|holder| json!({"id": holder.id, "name": holder.name}))
                .collect();
        }
        json
    });
    let json =
        json!({"changed": changes.iter().any(|one| one.changed), "nodes": json.collect::<Value>()});
    (
        json,
        changes
            .iter()
            .map(|one| printable(&format!("{} ({}) {}", one.name, one.id, words(one.changed))))
            .collect(),
    )
}
