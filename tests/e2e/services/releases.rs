//! Shipping a program, and catching a bad release of it.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::harness::*;

const TILL: &str = r#"
name = "till"
selector = "till"
command = ["$(HEARTH_ARTIFACT_DIR)/till"]
canary = "ring=first"
on_failure = "roll-back"
healthy_after = "0s"
probe = { command = ["sh", "-c", 'cat "$HEARTH_RUN_DIR/ready"'], interval = "1s", failures = 2, grace = "1h" }
"#;

/// Pushes a script as the single file `till`.
fn push(lab: &Lab, version: &str, script: &str) {
    fs::write(
        lab.path("till"),
        format!("#!/bin/sh\necho version {version}\n{script}\nexec sleep 1d\n"),
    )
    .unwrap();
    lab.json(&format!("artifact push till:{version} till"));
}

fn apply(lab: &Lab, version: &str, flags: &str) -> Ran {
    let file = format!("artifact = 'till:{version}'\n{TILL}");
    // A release that is meant to work has all the time that a busy machine needs.
    fs::write(
        lab.path("till.toml"),
        if version == "deaf" { file.replace("1h", "0s") } else { file },
    )
    .unwrap();
    lab.ctl(&format!("service apply till.toml {flags}"))
}

fn versions(lab: &Lab, host: &Host) -> Vec<String> {
    let output = lab.wait_output(host, "till", |_| true);
    output.lines().filter_map(|line| line.strip_prefix("version ")).map(String::from).collect()
}

const GOOD: &str = r#"touch "$HEARTH_RUN_DIR/ready"; touch "$HEARTH_ARTIFACT_DIR/x""#;

#[test]
fn a_release_that_never_listens_stops_at_the_canary_and_is_rolled_back() {
    let (lab, [_member, canary, other]) = Lab::with_members(1, "");
    lab.json("node label node-2 till=yes ring=first");
    lab.json("node label node-3 till=yes");
    apply(&lab, "1", "").fails(1, &["there is no artifact till:1"]);
    push(&lab, "1", GOOD);
    apply(&lab, "1", "--wait").succeeds();
    lab.wait_output(&other, "till", |output| output.contains("Read-only file system"));
    lab.ctl("artifact delete till:1").fails(1, &["in use by service till"]);

    push(&lab, "deaf", "");
    apply(&lab, "deaf", "--wait")
        .fails(1, &["node-2", "has not passed within 2s", "No such file", "go back to revision 1"]);
    assert_eq!(
        lab.wait_placements("till", &["node-2 running 1", "node-3 running 1"])["rolled_back"],
        true
    );
    assert_eq!(
        [versions(&lab, &canary), versions(&lab, &other)],
        [vec!["1", "deaf", "1"], vec!["1"]]
    );

    push(&lab, "2", GOOD);
    apply(&lab, "2", "--wait").succeeds();
    lab.json("service restart till -l !ring --wait");
    assert_eq!([versions(&lab, &canary).len(), versions(&lab, &other).len()], [4, 3]);
    lab.json("service rollback till --wait");
    assert_eq!(versions(&lab, &other), ["1", "2", "2", "1"]);
    // Going back has fetched nothing, and only what runs stays unpacked.
    assert_eq!(other.log().matches("fetched the artifact").count(), 2);
    eventually(
        || hearth_files::list(&other.file("data/unpacked")).unwrap(),
        |dirs| dirs.len() == 1,
    );

    let shown = lab.json("service show till");
    let history: Vec<_> = shown["history"]
        .as_array()
        .unwrap()
        .iter()
        .map(|one| json!([one["change"], one["outcome"]]))
        .collect();
    let expected = json!([
        ["rollback to revision 1", "complete"],
        ["restart !ring", "complete"],
        ["apply till:2", "complete"],
        ["apply till:deaf", "rolled-back"],
        ["apply till:1", "complete"]
    ]);
    assert_eq!(json!(history), expected);
    assert_mentions(
        &lab.ctl("service show till").succeeds().stdout,
        &["artifact = \"till:1\"", "rolled-back", "node-3"],
    );
}

#[test]
fn a_node_that_is_cut_off_goes_back_by_itself() {
    let (lab, [member, node]) = Lab::with_members(1, "");
    lab.json("node label node-2 till=yes ring=first");
    push(&lab, "1", GOOD);
    apply(&lab, "1", "--wait").succeeds();
    push(&lab, "late", r#"until [ -e "$HEARTH_DATA_DIR/fail" ]; do sleep 0.1; done; exit 3"#);
    apply(&lab, "late", "").succeeds();
    lab.wait_output(&node, "till", |output| output.contains("version late"));
    eventually(
        || lab.service("till")["nodes"][0].to_string(),
        |node| node.contains("starting") && node.contains("its probe fails"),
    );

    member.kill();
    fs::write(node.file("data/services/till/fail"), "").unwrap();
    eventually(|| node.log(), |log| log.matches("version 1").count() == 2);
    member.start();
    let service = lab.wait_rollout("till", "halted");
    assert_mentions(text(&service["reason"]), &["exit status: 3", "runs the former revision"]);
    lab.wait_placements("till", &["node-2 running 1"]);
    assert_eq!(versions(&lab, &node), ["1", "late", "1"]);
}

#[test]
fn a_service_whose_probe_fails_is_restarted_and_says_why() {
    let (lab, first) = Lab::with_cluster("");
    let (ip, site) = (first.address().ip(), lab.path("site"));
    fs::create_dir_all(site.join("bin")).unwrap();
    fs::write(
        site.join("bin/serve"),
        "#!/bin/sh\necho up >ready\nexec busybox httpd -f -p $HEARTH_NODE_ADDRESS:8080\n",
    )
    .unwrap();
    fs::set_permissions(site.join("bin/serve"), fs::Permissions::from_mode(0o700)).unwrap();
    lab.json("artifact push site site");
    let common = "selector = ''\nhealthy_after = '0s'\n[probe]\ninterval = '200ms'\ngrace = '1h'";
    lab.apply(&format!("name = 'web'\nartifact = 'site'\ncommand = ['$(HEARTH_ARTIFACT_DIR)/bin/serve']\n{common}\nhttp = 'http://$(HEARTH_NODE_ADDRESS):8080/ready'"));
    lab.apply(&format!("name = 'near'\ncommand = ['sleep', '1d']\n{common}\ntcp = '{ip}:8080'"));
    lab.apply(&format!("name = 'deaf'\ncommand = ['sleep', '1d']\n{common}\ntcp = '{ip}:8081'"));
    lab.apply(&format!("name = 'slow'\ncommand = ['sleep', '1d']\n{common}\ncommand = ['sleep', '1h']\ntimeout = '100ms'"));
    let wait = |name, state, words: &str| {
        eventually(
            || lab.service(name)["nodes"][0].take(),
            |node| node["state"] == state && node["last_error"].to_string().contains(words),
        )
    };
    wait("web", "running", "");
    wait("near", "running", "");
    wait("deaf", "starting", "Connection refused");
    wait("slow", "starting", "no answer within 100ms");

    fs::remove_file(first.file("data/services/web/ready")).unwrap();
    eventually(|| first.file("data/services/web/ready").exists(), |is_back| *is_back);
    wait("web", "running", "/ready answers 404");
}

#[test]
fn the_old_revision_gets_its_certificates_while_the_new_one_cannot_be_unpacked() {
    let (lab, first) = Lab::with_cluster("");
    let file = "name = 'till'\nselector = ''\nhealthy_after = '0s'\ncertificate_lifetime = '6s'
        command = ['sh', '-c', 'while sleep 0.5; do cksum <$HEARTH_RUN_DIR/cert.pem; done']
        probe = { command = ['true'], interval = '100ms', failures = 1000 }";
    lab.apply(file);
    lab.wait_rollout("till", "complete");
    fs::write(first.file("data/unpacked"), "").unwrap();
    push(&lab, "1", "");
    lab.apply(&format!("artifact = 'till:1'\n{file}"));
    assert_mentions(
        text(&lab.wait_rollout("till", "halted")["reason"]),
        &["cannot unpack its artifact"],
    );
    let count = |output: &str| output.lines().collect::<BTreeSet<_>>().len();
    let before = count(&lab.wait_output(&first, "till", |_| true));
    lab.wait_output(&first, "till", |output| count(output) >= before + 3);
}
