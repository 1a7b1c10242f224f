//! Which TPMs and which boot states the cluster accepts.

use hearth_attest::VendorCertificate;
use serde_json::json;

use crate::harness::*;

#[test]
fn a_listed_ek_of_each_kind_gets_in_once_with_no_token_and_no_approval() {
    let (lab, first) = Lab::with_cluster("--tpm-mode required");
    assert_eq!(
        (&lab.node(&first)["attested"], &lab.node(&first)["tpm"]["ek_kind"]),
        (&json!(true), &json!("p-256"))
    );
    let hosts =
        [("rsa", "rsa-2048"), ("ecc", "p-256"), ("ecc384", "p-384")].map(|(algorithm, kind)| {
            let host = lab.host_from("vendor");
            let hash = if kind == "p-384" {
                host.tpm2("readpublic -c 0x81010016 -f der -o ek.der");
                format!("sha256:{}", hearth_pki::sha256_hex(&host.read("ek.der")))
            } else {
                host.ek_hash(algorithm)
            };
            lab.json(&format!(
                "attestation trust add --ek {} --label kind={kind} --force --out join.toml",
                hash.to_uppercase()
            ));
            host.start_from(&lab.path("join.toml"));
            host.wait_phase("running");
            let node = lab.node(&host);
            assert_eq!(
                [&node["tpm"]["ek_hash"], &node["tpm"]["ek_kind"], &node["labels"]["kind"]],
                [&hash, kind, kind]
            );
            assert_eq!(node["attested"], true);
            (host, hash)
        });
    let unlisted = lab.host();
    unlisted.start_from(&lab.path("join.toml"));
    unlisted.wait_reason(&["no token", "trust add --ek sha256:"]);

    let (stolen, hash) = &hosts[0];
    lab.json("node decommission --yes node-2");
    stolen.kill();
    stolen.hearthd("reset --yes").succeeds();
    stolen.start_from(&lab.path("join.toml"));
    stolen.wait_reason(&["has already admitted node"]);
    lab.json(&format!("attestation trust add --ek {hash}"));
    stolen.wait_phase("running");
    assert_eq!(lab.json("attestation trust list").as_array().unwrap().len(), 3);
}

#[test]
fn a_vendors_ca_vouches_for_its_tpms_through_intermediates() {
    let (lab, _first) = Lab::with_cluster("--tpm-mode required");
    let [carrying, bare, foreign] =
        ["vendor", "vendor", "rival"].map(|vendor| lab.host_from(vendor));
    // One TPM has only an RSA certificate, wrapped and padded, and its intermediate in two pieces.
    carrying.tpm2("nvread 0x1c00002 -o certificate");
    let certificate = carrying.read("certificate");
    let length = u16::try_from(certificate.len()).unwrap().to_be_bytes();
    carrying.write_index(
        "0x1c00002",
        &[&[0x04, 0x82], &length[..], &certificate, &[0xff; 100]].concat(),
    );
    carrying.tpm2("nvundefine -C p 0x1c00016");
    let intermediate =
        VendorCertificate::find_all(&std::fs::read(lab.path("vendor/intermediate.pem")).unwrap());
    for (index, piece) in
        ["0x1c00100", "0x1c00101"].into_iter().zip(intermediate[0].der().chunks(700))
    {
        carrying.write_index(index, piece);
    }

    lab.ctl("attestation trust add --ca first.toml").fails(2, &["no certificate"]);
    lab.ctl(&format!("attestation trust add --ca {}/certificate", carrying.name()))
        .fails(2, &["not that of a CA"]);
    let root = lab.json("attestation trust add --ca vendor/root.pem")["id"].clone();
    assert_eq!(lab.json("attestation trust add --ca vendor/root.pem")["changed"], false);
    let file = lab.token_file("");
    for host in [&carrying, &bare, &foreign] {
        host.start_from(&file);
    }
    carrying.wait_phase("awaiting-approval");
    let approved = lab.ctl("node approve node-2").succeeds().stdout;
    let tpm = lab.node(&carrying)["tpm"].clone();
    assert_eq!((&tpm["trusted_by"], &tpm["ek_kind"]), (&root, &json!("rsa-2048")));
    assert_mentions(&approved, &[text(&tpm["ek_hash"]), "swtpm-localca", "PCR 7"]);
    for host in [&bare, &foreign] {
        host.wait_reason(&["is not trusted", "swtpm-localca"]);
    }
    lab.wait_audited("node.register", "refused", "is not trusted");

    lab.json("attestation trust add --ca vendor/intermediate.pem");
    bare.wait_phase("awaiting-approval");
    // With nothing to enforce it, an untrusted TPM gets in and is reported.
    lab.json("cluster configure --set tpm=best-effort");
    foreign.wait_phase("awaiting-approval");
    lab.json("node approve node-4");
    let node = lab.wait_health(&foreign, "healthy");
    assert!(
        node["attested"] == false && text(&node["reason"]).contains("is not trusted"),
        "{node}"
    );
    lab.json("attestation trust add --ca rival/intermediate.pem");
    eventually(|| lab.node(&foreign), |node| node["attested"] == true);
    lab.json(&format!("attestation trust remove {}", text(&root)));
    assert_eq!(lab.node(&carrying)["attested"], true);
}

#[test]
fn a_policy_is_reported_until_it_is_enforced_and_then_gates_the_unlock_key() {
    let (lab, _first) = Lab::with_cluster("");
    let (host, bare) = (lab.host(), lab.host_off());
    host.start_with(|run| {
        run.args(["--label", "lax=yes", "--config"])
            .arg(lab.token_file("--auto-approve --label model=a"))
    });
    bare.start_with(|run| {
        run.args(["--tpm", "none", "--config"]).arg(lab.token_file("--auto-approve"))
    });
    lab.json("cluster wait --nodes 3 --timeout 90s");
    let attested = || lab.nodes().iter().map(|node| node["attested"] == true).collect::<Vec<_>>();
    assert_eq!(attested(), [true, true, false]);
    lab.json("attestation policy add old --from-node node-2 --pcrs 4,7 -l model=a");
    // A label that the node has claimed for itself chooses no policy.
    lab.json(&format!("attestation policy add lax --pcr 0={} -l lax", "00".repeat(32)));

    host.update_firmware(4);
    host.start();
    host.wait_phase("running");
    assert_eq!(attested(), [true, false, false]);
    lab.wait_audited("node.attest", "failed", "differs in PCR 4");
    lab.ctl("cluster configure --set attestation=enforce").fails(
        2,
        &["node-2 (its boot state matches no policy)", "node-3 (it uses no TPM)", "--yes"],
    );
    assert_eq!(lab.json("cluster config")["attestation"], "report");
    assert_mentions(
        &lab.ctl("cluster configure --set attestation=enforce --yes").succeeds().stderr,
        &["node-2"],
    );
    lab.json("cluster wait --nodes 3");

    host.update_firmware(4);
    bare.kill();
    host.start();
    bare.start_with(|run| run.args(["--tpm", "none"]));
    assert_eq!(host.wait_reason(&["matches no policy", "--from-node"])["phase"], "joining");
    bare.wait_reason(&["uses no TPM"]);
    assert_mentions(text(&lab.node(&host)["reason"]), &["gets no unlock key"]);
    let new = lab.json("attestation policy add new --from-node node-2 --pcrs 4 -l model=a");
    host.wait_phase("running");
    assert_eq!(
        (&new["pcrs"], &lab.node(&host)["attested"]),
        (&json!({"4": host.pcr(4)}), &json!(true))
    );
    lab.ctl("attestation policy remove new").fails(2, &["node-2"]);
    lab.ctl("attestation policy add new --from-node node-1").fails(1, &["already another policy"]);
    lab.ctl("attestation policy add bad --pcr 7=abc").fails(2, &["64 hex digits"]);
    lab.json("attestation policy remove old");

    // A new node is held where its state can be seen, and accepted.
    let late = lab.host();
    late.start_from(&lab.token_file("--auto-approve --label model=a"));
    late.wait_reason(&["matches no policy"]);
    lab.json("attestation policy add late --from-node node-4 -l model=a");
    late.wait_phase("running");

    lab.json("cluster configure --set attestation=off");
    bare.wait_phase("running");
    host.kill();
    host.start();
    host.wait_phase("running");
    assert_eq!((attested(), &lab.node(&host)["tpm"]["pcrs"]), (vec![false; 4], &json!({})));
    lab.json("cluster configure --set attestation=report");
    eventually(attested, |attested| *attested == [true, true, false, true]);
}

#[test]
fn members_open_on_sealing_alone_and_are_attested_once_there_is_a_quorum() {
    let (lab, members) = Lab::with_members::<2>(2, "--attestation enforce");
    lab.json("attestation policy add known --from-node node-1 --pcrs 4");
    members.iter().for_each(|member| member.update_firmware(4));
    members.iter().for_each(Host::start);
    for member in &members {
        member.wait_phase("running");
        let node = lab.node(member);
        assert_eq!(
            (&node["attested"], text(&node["tpm"]["pcrs"]["4"])),
            (&json!(false), &*member.pcr(4))
        );
    }
}

#[test]
fn members_that_a_quorum_refuses_do_not_open_each_other() {
    let (lab, members) = Lab::with_members::<5>(5, "--attestation enforce");
    lab.json("attestation policy add known --from-node node-1 --pcrs 4");
    members[3..].iter().for_each(|member| member.update_firmware(4));
    lab.json("cluster wait --nodes 3 --timeout 90s");
    members[3..].iter().for_each(Host::start);
    for member in &members[3..] {
        assert_eq!(member.wait_reason(&["matches no policy"])["phase"], "joining");
    }
    lab.json("attestation policy add new --from-node node-4 --pcrs 4");
    lab.wait_voters(5);
    assert!(
        members.iter().all(|member| !member.log().contains("gets its unlock key from this member"))
    );
}

#[test]
fn a_listed_ek_with_no_certificate_is_found_and_is_used_up_by_any_way_in() {
    let (lab, _first) = Lab::with_cluster("--attestation enforce");
    let host = lab.host();
    lab.json(&format!("attestation trust add --ek {} --out join.toml", host.ek_hash("rsa")));
    host.start_from(&lab.token_file("--auto-approve"));
    host.wait_phase("running");
    host.kill();
    host.hearthd("reset --yes").succeeds();
    host.start_from(&lab.path("join.toml"));
    host.wait_reason(&["has already admitted node"]);
}

#[test]
fn a_node_with_a_new_tpm_is_refused_until_the_old_is_forgotten() {
    let (lab, _first) = Lab::with_cluster("--attestation enforce");
    let host = lab.worker();
    let old = lab.node(&host)["tpm"]["ek_hash"].clone();
    host.stop(hearth_launcher::Stop::AtOnce).unwrap();
    std::fs::remove_dir_all(host.dir().join("tpm")).unwrap();
    host.start_tpm().unwrap();
    host.start();
    host.wait_phase("locked");
    lab.wait_audited("node.report-lock", "refused", "another TPM");
    host.kill();
    lab.recover(&host, "").fails(1, &["forget-tpm"]);
    lab.json("node forget-tpm node-2 --yes");
    lab.recover(&host, "").succeeds();
    host.start();
    let node = lab.wait_health(&host, "healthy");
    assert!(node["attested"] == true && node["tpm"]["ek_hash"] != old);
}
