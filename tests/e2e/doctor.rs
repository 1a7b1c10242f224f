//! `ctl doctor`.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn its_own_commands_mend_what_it_finds() {
    let (lab, _hosts) = Lab::with_members::<3>(1, "");
    let found = findings(&lab);
    assert_eq!(checks(&found), ["members", "backup", "recovery-key", "secure-boot"]);
    assert_eq!(lab.ctl("doctor --strict -o json").fails(1, &[]).json()["findings"][0], found[0]);
    std::fs::create_dir(lab.path("offline")).unwrap();
    let path = format!(
        "{}:{}",
        program("ctl").parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    for finding in &found {
        let command = text(finding["commands"].as_array().unwrap().last().unwrap());
        let mut shell = Command::new("sh");
        shell
            .env_clear()
            .current_dir(lab.path(""))
            .env("HEARTH_CONFIG_DIR", lab.path("contexts"))
            .env("PATH", &path);
        run(shell.args(["-c", &command.replace("/PATH/TO/OFFLINE/MEDIUM", "offline")])).succeeds();
        lab.wait_voters(3);
    }
    eventually(
        || lab.ctl("doctor --strict"),
        |ran| ran.code == Some(0) && ran.stdout == "Nothing needs fixing.\n",
    );
    assert_mentions(
        &lab.ctl("doctor --backup-age 0s").succeeds().stdout,
        &["The last backup was taken"],
    );
}

#[test]
fn a_wrong_clock_and_a_missing_tpm_are_laid_at_their_node() {
    let (lab, _first) = Lab::with_cluster("");
    let host = lab.host_off();
    let (clock, file) = (lab.path("clock"), lab.token_file("--auto-approve"));
    std::fs::write(&clock, "-200").unwrap();
    host.start_with(|run| {
        crate::clocks::with_clock(run, &clock).args(["--tpm=none", "--config"]).arg(file)
    });
    let id = host.wait_phase("running")["node_id"].clone();
    let found = eventually(|| findings(&lab), |found| checks(found).contains(&"clock-skew"));
    for check in ["clock-skew", "unsealed"] {
        assert_eq!(found.iter().find(|one| one["check"] == check).unwrap()["nodes"], json!([id]));
    }
    assert_eq!(lab.nodes()[1]["version"], env!("CARGO_PKG_VERSION"));
}

fn findings(lab: &Lab) -> Vec<Value> {
    lab.json("doctor")["findings"].as_array().unwrap().clone()
}

fn checks(findings: &[Value]) -> Vec<&str> {
    findings.iter().map(|finding| text(&finding["check"])).collect()
}
