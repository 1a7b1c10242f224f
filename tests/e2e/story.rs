//! The README's story, and the JSON that scripts rely on.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn bootstrap_take_ownership_register_reboot_join() {
    let lab = Lab::new();
    let (first, second) = (lab.host(), lab.host());
    let file = lab.init("--domain example.test --label zone=file --label rack=1");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let given = std::fs::read(&file).unwrap();
    first.start_with(|run| run.arg("--config").arg(&file).args(["--label", "zone=flag"]));
    let cluster = lab.take_ownership(&first);
    let id = first.wait_phase("running")["node_id"].clone();
    assert_eq!((&cluster["domain"], &cluster["epoch"]), (&json!("example.test"), &json!(1)));
    assert_fields(
        &cluster["members"][0],
        json!({"node_id": id, "voter": true, "healthy": true, "leader": true}),
    );
    assert_eq!(
        first.status(),
        json!({"phase": "running", "node_id": id, "reason": null, "ca_pin": lab.json("cluster status")["ca_pin"]})
    );
    assert_fields(
        &lab.nodes()[0],
        json!({
            "id": id, "name": "node-1", "state": "up", "suspended": false, "health": "healthy",
            "reason": null, "address": first.address(), "roles": ["consensus"],
            "labels": {"rack": "1", "zone": "flag"}, "tpm_usage": "present-and-used",
            "storage": "secrets", "attested": true,
        }),
    );
    assert_eq!(std::fs::read(&file).unwrap(), given);
    let again = lab.take_ownership(&first);
    assert_eq!((&cluster["changed"], &again["changed"]), (&json!(true), &json!(false)));
    assert_eq!(again["ca_pin"], cluster["ca_pin"]);

    let file = lab.token_file("--label a=token");
    let labelled =
        std::fs::read_to_string(file).unwrap() + "[labels]\na = 'file'\nb = 'file'\nc = 'file'\n";
    second.give_node_file(labelled.as_bytes()).unwrap();
    second.start_with(|run| run.args(["--label", "a=flag", "--label", "b=flag"]));
    let id = second.wait_phase("awaiting-approval")["node_id"].clone();
    assert_fields(
        &lab.node(&second),
        json!({"id": id, "state": "new", "certificate_expires": null}),
    );
    assert_eq!(lab.json("node approve node-2")["changed"], true);
    assert_eq!(lab.json("node approve node-2")["changed"], false);
    second.wait_phase("running");
    assert_fields(
        &lab.node(&second),
        json!({"state": "up", "labels": {"a": "token", "b": "flag", "c": "file"}}),
    );
    assert!(!second.file("boot/node.toml").exists());

    first.cut_power();
    second.cut_power();
    second.start();
    assert_eq!(second.wait_reason(&["no curator at"])["phase"], "joining");
    first.start();
    assert_eq!(second.wait_phase("running")["node_id"], id);
    assert_eq!(lab.json("cluster wait --nodes 2 --voters 1")["ca_pin"], cluster["ca_pin"]);
    lab.gives_up("cluster wait --nodes 3 --timeout 2s", "2 of 3 nodes");
}

#[test]
fn sigterm_stops_the_tree_and_exits_0() {
    let lab = Lab::new();
    let host = lab.host();
    host.give_node_file(&std::fs::read(lab.init("")).unwrap()).unwrap();
    let mut daemon = host.spawn(host.run());
    host.wait_phase("running");
    host.signal(Signal::TERM);
    assert_eq!(daemon.wait().unwrap().code(), Some(0));
    assert_eq!(processes_in(&host.state_dir()), [""; 0]);
    host.hearthd("status").fails(1, &["no hearthd answers"]);
    assert!(!host.log().contains("ERROR"), "{}", host.log());
}

#[test]
fn settings_change_all_together_or_not_at_all() {
    let (lab, _first) = Lab::with_cluster("");
    let defaults = json!({
        "domain": "hearth.internal", "tpm": "best-effort", "pcrs": [7], "storage": "secrets",
        "certificate_lifetime": "24h", "endpoints": [],
    });
    assert_fields(&lab.json("cluster config"), defaults.clone());
    lab.ctl("cluster configure --set tpm=required domain=other.test").fails(2, &["never changes"]);
    lab.ctl("cluster configure --set certificate_lifetime=4s").fails(2, &["at least 5s"]);
    lab.ctl("cluster configure --set endpoint=a").fails(2, &["did you mean endpoints?"]);
    assert_fields(&lab.json("cluster config"), defaults);

    let change = "cluster configure --set tpm=required --set endpoints=localhost,[::1]:1";
    assert_fields(&lab.json(change), json!({"changed": true, "tpm": "required"}));
    assert_eq!(lab.json(change)["changed"], false);
    assert_mentions(
        &std::fs::read_to_string(lab.token_file("")).unwrap(),
        &[r#"["localhost:7835", "[::1]:1"]"#],
    );
}

#[test]
fn openssl_reads_the_context_and_agrees_on_the_pin() {
    let (lab, _first) = Lab::with_cluster("");
    let script = "openssl verify -CAfile ca.pem client.pem && openssl pkey -noout -in client.key && \
        openssl x509 -in ca.pem -pubkey -noout | openssl pkey -pubin -outform der | sha256sum";
    let output =
        run(Command::new("sh").args(["-c", script]).current_dir(lab.context_file(""))).succeeds();
    let status = lab.json("cluster status");
    assert_mentions(&output.stdout, &[text(&status["ca_pin"]).strip_prefix("sha256:").unwrap()]);
}

#[test]
fn the_library_example_bootstraps_a_cluster() {
    let lab = Lab::new();
    let example =
        run(Command::new(program("examples/bootstrap")).arg(lab.host().tcti())).succeeds();
    assert_mentions(&example.stdout, &["our cluster is running", "sha256:"]);
}

#[track_caller]
fn assert_fields(object: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(object.get(key), Some(value), "{key} in {object:#}");
    }
}
