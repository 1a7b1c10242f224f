//! Changes of boot state that no one has planned.

use hearth_attest::{AttestationKey, EndorsementKey, Parcel};
use hearth_pki::{PrivateKey, RecoveryKey};
use hearth_proto::v1::{DeliverRequest, DescribeLockRequest};
use serde_json::json;

use crate::harness::*;

#[test]
fn a_locked_worker_is_listed_and_unlocked_also_when_killed_halfway() {
    let (lab, _first) = Lab::with_cluster("");
    let host = lab.worker();
    assert_eq!(lab.json("node unlock node-2")["changed"], false);
    host.update_firmware(7);
    host.start();
    let node = lab.wait_health(&host, "locked");
    assert_mentions(text(&node["reason"]), &["PCR 7 changed"]);
    assert_eq!(
        (text(&node["tpm"]["pcrs"]["7"]), &node["attested"]),
        (&*host.pcr(7), &json!(false))
    );
    std::fs::write(lab.path("wrong.key"), RecoveryKey::generate().to_file()).unwrap();
    lab.ctl("node unlock node-2 --recovery-key wrong.key").fails(1, &["another recovery key"]);

    for point in [
        "rescue: parcel opened#1",
        "reply Join#1",
        "write recovery.age: after#1",
        "write sealed: staged#1",
        "write sealed: after#1",
    ] {
        host.update_firmware(7);
        lab.wait_health(&host, "unreachable");
        host.start_with(|run| run.env("HEARTH_TEST_CRASH", point));
        std::thread::scope(|scope| {
            let unlocking = scope.spawn(|| lab.json("node unlock node-2 --timeout 90s"));
            host.wait_dead(point);
            host.start();
            assert_eq!(unlocking.join().unwrap()["nodes"][0]["moved_pcrs"], json!([7]), "{point}");
        });
        host.kill();
        host.start();
        host.wait_phase("running");
    }
    lab.wait_audited("node.unlock", "ok", "");
    lab.wait_audited("node.seal", "ok", &host.pcr(7));

    // Some updates clear the TPM, which leaves its endorsement key as it is.
    host.kill();
    host.tpm2("clear -c p");
    host.start();
    assert_mentions(text(&lab.wait_health(&host, "locked")["reason"]), &["cleared"]);
    lab.json("node unlock node-2 --timeout 90s");
    assert_eq!(lab.node(&host)["attested"], true);
}

#[test]
fn every_member_is_unlocked_with_no_quorum() {
    let (lab, hosts) = Lab::with_members::<4>(3, "");
    lab.json("node label node-1 data=intact");
    let addresses = hosts.each_ref().map(|host| host.address().to_string());
    for words in
        ["node-1 node-2 node-3 node-4".into(), format!("--node-address {}", addresses.join(","))]
    {
        hosts.iter().for_each(|host| host.update_firmware(7));
        hosts.iter().for_each(Host::start);
        hosts.iter().for_each(|host| drop(host.wait_phase("locked")));
        // One member alone still opens nothing, and forgets its secrets when it is killed.
        lab.json(&format!("node unlock --node-address {}", addresses[0]));
        hosts[0].wait_reason(&["cannot open alone"]);
        hosts[0].kill();
        hosts[0].start();
        hosts[0].wait_phase("locked");

        let unlocked = lab.json(&format!("node unlock --timeout 90s {words}"));
        assert_eq!(
            unlocked["nodes"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|node| node["changed"] == true)
                .count(),
            4
        );
        hosts.iter().for_each(|host| drop(host.wait_phase("running")));
    }
    hosts.iter().for_each(Host::kill);
    hosts.iter().for_each(Host::start);
    lab.json("cluster wait --nodes 4 --timeout 90s");
    assert_eq!(lab.node(&hosts[0])["labels"], json!({"data": "intact"}));
}

#[test]
fn an_impostor_learns_nothing_and_a_stranger_plants_nothing() {
    let (lab, _first) = Lab::with_cluster("");
    let (host, impostor) = (lab.worker(), lab.host());
    host.update_firmware(7);

    // It has a copy of the disk, and a TPM of its own.
    run(std::process::Command::new("cp").arg("-a").args([host.state_dir(), impostor.state_dir()]))
        .succeeds();
    impostor.start_with(|run| {
        run.args(["--listen", &host.address().to_string()])
            .env("HEARTH_TEST_TRACE", lab.path("trace"))
    });
    impostor.wait_phase("locked");
    let unlock = format!("node unlock --node-address {}", host.address());
    lab.ctl(&unlock).fails(1, &["does not have the TPM", "nothing was sent"]);
    lab.wait_audited("node.report-lock", "refused", "another TPM");
    assert_eq!(lab.node(&host)["health"], "unreachable");
    assert!(!std::fs::read_to_string(lab.path("trace")).unwrap().contains("parcel"));
    impostor.kill();

    host.start();
    host.wait_phase("locked");
    let mut envelope = lab.envelope(&host);
    envelope["configuration"]["join_key"] = json!(PrivateKey::generate());
    block_on(async {
        let (_, mut node) = hearth_client::dial_locked(&host.address().into()).await.unwrap();
        let lock =
            node.describe_lock(DescribeLockRequest {}).await.unwrap().into_inner().lock.unwrap();
        let endorsement_key =
            EndorsementKey::parse(&bytes(&envelope["configuration"]["endorsement_key"])).unwrap();
        let parcel = Parcel::wrap(
            &endorsement_key,
            &AttestationKey::parse(&lock.attestation_key).unwrap(),
            envelope.to_string().as_bytes(),
        );
        let refusal = node
            .deliver(DeliverRequest { parcel: Some(parcel.unwrap().into()) })
            .await
            .unwrap_err();
        assert_mentions(refusal.message(), &["another node's secrets"]);
    });

    lab.json("node decommission --yes node-2");
    lab.ctl(&unlock).fails(1, &["decommissioned"]);
    assert_eq!(host.status()["phase"], "locked");
}
