//! The cluster's TPM and storage modes, on machines with and without a TPM.

use std::os::unix::fs::PermissionsExt;

use crate::harness::*;

#[test]
fn every_tpm_mode_with_and_without_a_tpm() {
    let cases = [
        ("required", true, "present-and-used"),
        ("best-effort", true, "present-and-used"),
        ("best-effort", false, "not-present"),
        ("disabled", true, "present-but-unused"),
        ("disabled", false, "not-present"),
    ];
    for (mode, has_tpm, usage) in cases {
        let lab = Lab::new();
        let enrol = |file: &std::path::Path| {
            let host = lab.host();
            let tpm = if has_tpm { host.tcti() } else { "none".into() };
            for _ in ["first boot", "reboot"] {
                host.kill();
                host.start_with(|run| run.args(["--tpm", &tpm, "--config"]).arg(file));
                host.wait_phase("running");
            }
            let is_sealed = host.stored("boot/sealed").unwrap()["body"].get("sealed").is_some();
            assert_eq!(is_sealed, usage == "present-and-used");
            assert_eq!(
                host.file("boot/sealed").metadata().unwrap().permissions().mode() & 0o777,
                0o600
            );
            host
        };
        lab.take_ownership(&enrol(&lab.init(&format!("--tpm-mode {mode}"))));
        enrol(&lab.token_file("--auto-approve"));
        assert!(lab.nodes().iter().all(|node| node["tpm_usage"] == usage), "{mode}, {has_tpm}");
    }
}

#[test]
fn a_first_node_that_its_own_file_forbids_exits_2() {
    let lab = Lab::new();
    let host = lab.host();
    run(host.run().args(["--tpm", "none", "--config"]).arg(lab.init("--tpm-mode required")))
        .fails(2, &["TPM"]);
    for storage in ["encrypted", "authenticated"] {
        run(host.run().arg("--config").arg(lab.init(&format!("--storage {storage}"))))
            .fails(2, &[storage, "secrets"]);
    }
    assert!(host.fingerprint().is_empty());
}

#[test]
fn a_stricter_policy_binds_new_nodes_only() {
    let (lab, first) = Lab::with_cluster("");
    let (old, new, file) = (lab.host(), lab.host(), lab.token_file("--auto-approve"));
    let start =
        |host: &Host| host.start_with(|run| run.args(["--tpm", "none", "--config"]).arg(&file));
    start(&old);
    old.wait_phase("running");

    lab.json("cluster configure --set tpm=required");
    start(&new);
    new.wait_reason(&["required", "no TPM"]);
    let liar = Simulated::new(&lab, &first);
    let refusal = block_on(liar.send(liar.request(&Simulated::token_in(&file)))).unwrap_err();
    assert_eq!(refusal.reason, hearth_model::Reason::PolicyForbids);
    lab.json("cluster configure --set tpm=best-effort storage=encrypted");
    new.wait_reason(&["encrypted"]);

    old.kill();
    start(&old);
    old.wait_phase("running");
    assert_eq!(lab.nodes().len(), 2);
}

#[test]
fn a_tpm_that_cannot_be_opened_is_never_taken_for_none() {
    let lab = Lab::new();
    let host = lab.host_off();
    host.start_from(&lab.init(""));
    host.wait_reason(&["TPM at", "is unavailable"]);
    assert!(host.fingerprint().is_empty());
    host.start_tpm().unwrap();
    lab.take_ownership(&host);
    assert_eq!(lab.node(&host)["tpm_usage"], "present-and-used");
}

#[test]
fn a_node_whose_keys_predate_the_policy_is_told_to_reset() {
    let (lab, _first) = Lab::with_cluster("");
    let (host, file) = (lab.host(), lab.token_file(""));
    lab.json(&format!("token revoke {}", Simulated::token_in(&file).id()));
    host.start_with(|run| run.args(["--tpm", "none", "--config"]).arg(&file));
    host.wait_reason(&["revoked"]);
    lab.json("cluster configure --set tpm=required");
    std::fs::rename(lab.token_file(""), file).unwrap();
    host.wait_reason(&["required", "hearthd reset"]);
}

/// A sole member is attested just after its curator starts to serve.
#[test]
fn sigterm_exits_0_while_the_tpm_is_at_work() {
    let (lab, host) = Lab::with_cluster("");
    host.kill();
    for _ in 0..5 {
        let mut daemon = host.spawn(host.run());
        lab.json("cluster status --timeout 90s");
        host.signal(rustix::process::Signal::TERM);
        assert_eq!(daemon.wait().unwrap().code(), Some(0));
    }
}
