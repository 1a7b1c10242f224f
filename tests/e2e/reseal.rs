//! Changes of boot state that the owner has planned.

use serde_json::json;

use crate::harness::*;

#[test]
fn a_worker_and_then_all_members_come_up_once_under_changed_pcrs() {
    let (lab, hosts) = Lab::with_members::<4>(3, "");
    let worker = &hosts[3];
    lab.json("node reseal node-4 --next-boot --timeout 90s");
    // An update may take several boots.
    worker.kill();
    worker.start();
    worker.wait_phase("running");
    worker.update_firmware(7);
    worker.start();
    worker.wait_phase("running");
    lab.wait_audited(
        "node.seal",
        "ok",
        &format!("used its permit; it is sealed to 7={}", worker.pcr(7)),
    );
    worker.update_firmware(7);
    worker.start();
    worker.wait_phase("locked");
    lab.wait_health(worker, "locked");
    lab.ctl("node reseal node-4 --next-boot").fails(1, &["ctl node unlock"]);

    for member in &hosts[..3] {
        lab.json(&format!("node label {} kept=yes", member.name()));
    }
    lab.json("node reseal -l kept --next-boot --timeout 90s");
    hosts[..3].iter().for_each(|member| member.update_firmware(7));
    for _ in ["on the permit", "on the new seal"] {
        hosts[..3].iter().for_each(Host::kill);
        hosts[..3].iter().for_each(Host::start);
        hosts[..3].iter().for_each(|member| drop(member.wait_phase("running")));
        assert_eq!(lab.json("node list -l kept").as_array().unwrap().len(), 3);
    }
    assert!(hosts.iter().all(|host| !has_permit(host)));
    lab.wait_health(worker, "locked");
}

#[test]
fn a_permit_ends_when_it_expires_or_is_cancelled_and_overrides_no_policy() {
    let (lab, _first) = Lab::with_cluster("--attestation enforce");
    let host = lab.worker();
    lab.json("node reseal node-2 --next-boot --timeout 90s");
    assert!(has_permit(&host));
    lab.json("node reseal node-2 --cancel --timeout 90s");
    assert!(!has_permit(&host));
    lab.json("node reseal node-2 --next-boot --ttl 3s --timeout 90s");
    eventually(|| has_permit(&host), |has| !has);

    // It is cancelled while the node is off, and then given again.
    lab.json("attestation policy add old --from-node node-2");
    lab.json("node reseal node-2 --next-boot --timeout 90s");
    host.update_firmware(7);
    lab.wait_health(&host, "unreachable");
    lab.json("node reseal node-2 --cancel");
    let before = host.fingerprint();
    host.start();
    host.wait_reason(&["matches no policy"]);
    lab.json("attestation policy add new --from-node node-2");
    host.wait_reason(&["permit to reseal was cancelled"]);
    assert_mentions(text(&lab.node(&host)["reason"]), &["--next-boot"]);
    assert_eq!(host.fingerprint(), before, "going back to the old firmware would still work");
    lab.json("node reseal node-2 --next-boot --timeout 90s");
    host.wait_phase("running");
    eventually(
        || lab.node(&host),
        |node| node["tpm"]["reseal_expires"].is_null() && node["attested"] == true,
    );
    assert!(!has_permit(&host));

    // It expires while the node is off.
    lab.json("node reseal node-2 --next-boot --timeout 90s");
    host.update_firmware(7);
    host.start_with(|run| crate::clocks::with_clock(run, &host.write("clock", b"+25h")));
    assert_eq!(host.wait_reason(&["permit to reseal expired at", "PCR 7"])["phase"], "locked");
    lab.wait_audited("node.reseal", "ok", "once under changed PCRs");
}

#[test]
fn a_crash_at_any_write_of_a_reseal_or_a_change_of_pcrs_loses_nothing() {
    let (lab, first) = Lab::with_cluster("");
    let host = lab.worker();
    let points = [
        "TPM: key sealed#1",
        "write recovery.age: after#1",
        "write sealed: staged#1",
        "write sealed: after#1",
    ];
    let crash_then_boot = |point: &str| {
        host.start_with(|run| run.env("HEARTH_TEST_CRASH", point));
        host.wait_dead(point);
        host.start();
        host.wait_phase("running");
    };
    for (point, pcrs) in points.into_iter().zip([[7, 8], [4, 7], [7, 9], [7, 16]]) {
        lab.json("node reseal node-2 --next-boot --timeout 90s");
        host.update_firmware(7);
        crash_then_boot(point);
        assert!(!has_permit(&host), "{point}");

        host.kill();
        lab.json(&format!("cluster configure --set pcrs={},{}", pcrs[0], pcrs[1]));
        crash_then_boot(point);
        for node in [&host, &first] {
            eventually(|| lab.node(node), |node| node["tpm"]["sealed_pcrs"] == json!(pcrs));
            assert_eq!(lab.envelope(node)["pcrs"], json!(pcrs));
        }
    }
    lab.ctl("cluster configure --set pcrs=10").fails(2, &["IMA"]);
    first.cut_power();
    first.start();
    host.update_firmware(16);
    host.start();
    assert_eq!(lab.wait_health(&host, "locked")["tpm"]["moved_pcrs"], json!([16]));
}

fn has_permit(host: &Host) -> bool {
    host.stored("boot/sealed").unwrap()["body"]["sealed"].get("spare").is_some()
}
