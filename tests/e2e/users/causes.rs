//! A change needs the right to all that it causes.

use hearth_pki::PrivateKey;

use crate::harness::*;

#[test]
fn an_operator_changes_no_policy_and_no_member_by_a_label_or_a_host() {
    let (lab, first) = Lab::with_cluster("");
    lab.add_user("op", "operator");
    block_on(Simulated::new(&lab, &first).enrol(&lab));
    for (name, selector) in [("strict", "tier=db"), ("lax", "lax")] {
        lab.json(&format!(
            "attestation policy add {name} --pcr 7={} -l {selector}",
            "00".repeat(32)
        ));
    }
    lab.apply("name = 'web'\nselector = 'web'\ncommand = ['sleep', '1d']");
    let allowed = |words: &str| drop(lab.ctl_as("op", words).succeeds());
    let denied = |words: &str, cause: &str| {
        drop(lab.ctl_as("op", words).fails(1, &[cause, "needs the role admin"]))
    };

    // A worker gets services and its first policy from an operator, and keeps that policy.
    allowed("node label simulated web=yes tier=db");
    denied("node label simulated tier-", "take it out of the attestation policy strict");
    denied("node label simulated tier=web", "take it out of the attestation policy strict");
    denied("node label simulated lax=yes", "put it under the attestation policy lax");
    allowed("node label simulated web- rack=7");
    lab.json("node label simulated tier-");

    // A member gets only labels that cause nothing.
    allowed("node label node-1 rack=7");
    denied("node label node-1 tier=db", "put it under the attestation policy strict");
    denied("node label node-1 web=yes", "start the service web");
    lab.json("node label node-1 web=yes");
    denied("node label node-1 web-", "stop the service web");
    allowed("node label node-1 web=too");
    lab.apply("name = 'told'\nrole = 'consensus'\ncommand = ['echo', '$(HEARTH_NODE_LABELS)']");
    denied("node label node-1 rack=8", "restart the service told");
    assert_eq!(lab.node(&first)["labels"], serde_json::json!({"rack": "7", "web": "too"}));

    let write = |name: &str, key: &str, labels: &str| {
        let record =
            format!("[[host]]\nname = '{name}'\npublic_key = '{key}'\nlabels = {{ {labels} }}");
        std::fs::write(lab.path("hosts.toml"), record).unwrap();
    };
    write("member", text(&lab.node(&first)["join_key"]), "");
    lab.json("host apply hosts.toml");
    denied("host delete member --yes", "the role consensus");
    let key = PrivateKey::generate().public().to_string();
    write("worker", &key, "tier = 'db'");
    allowed("host apply hosts.toml");
    write("worker", &key, "");
    denied("host apply hosts.toml", "take it out of the attestation policy strict");
    allowed("host delete worker --yes");
}
