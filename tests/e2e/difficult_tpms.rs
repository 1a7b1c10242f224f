//! TPMs that are busy, slow, owned by another system, or short of an algorithm.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use crate::harness::*;

const ENDORSEMENT: u32 = 0x4000_000b;
const NV_UNAVAILABLE: u32 = 0x923;
const WARNINGS: [u32; 4] = [NV_UNAVAILABLE, 0x90a, 0x922, 0x908];
/// `TPM_RC_TYPE`, of the second parameter.
const NO_SUCH_TYPE: u32 = 0x2ca;
const STORAGE_KEY: &str =
    "-a fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|restricted|decrypt -c srk.ctx";

fn start(host: &Host, tcti: &str) {
    host.start_with(|run| run.args(["--tpm", tcti]));
}

fn enrol(lab: &Lab, host: &Host, tcti: &str) {
    host.give_node_file(&std::fs::read(lab.token_file("--auto-approve")).unwrap()).unwrap();
    start(host, tcti);
    host.wait_phase("running");
    lab.wait_health(host, "healthy");
}

/// Through a curator, and then at its own address.
#[track_caller]
fn assert_unlocks(lab: &Lab, host: &Host, tcti: &str) {
    host.cut_power();
    for target in [host.name().into(), format!("--node-address {}", host.address())] {
        host.update_firmware(7);
        start(host, tcti);
        lab.wait_health(host, "locked");
        assert_eq!(lab.json(&format!("node unlock {target}"))["changed"], true);
        eventually(
            || lab.node(host),
            |node| node["attested"] == true && node["health"] == "healthy",
        );
    }
}

#[test]
fn a_warning_is_never_taken_for_an_absence() {
    let (lab, _first) = Lab::with_cluster("");
    let host = lab.host_from("vendor");
    lab.json("attestation trust add --ca vendor/intermediate.pem");
    // Each kind of command fails six times over, which is more than the library repeats it.
    let seen = std::sync::Mutex::new(std::collections::BTreeMap::<_, usize>::new());
    let tcti = host.proxy_tpm(move |command| {
        let mut seen = seen.lock().unwrap();
        let (kinds, hierarchy) =
            (seen.len(), (command.code() == CREATE_PRIMARY).then(|| command.number(10)));
        let count = seen.entry((command.code(), hierarchy)).or_default();
        *count += 1;
        (*count <= 6).then(|| tpm_reply(WARNINGS[kinds % 4], &[]))
    });
    enrol(&lab, &host, &tcti);
    assert!(lab.node(&host)["tpm"]["trusted_by"].is_string());
    assert_unlocks(&lab, &host, &tcti);
}

#[test]
fn a_node_that_the_last_release_has_left_with_no_way_to_unlock_makes_up_for_it() {
    let (lab, _first) = Lab::with_cluster("");
    let (host, has_failed) = (lab.host(), AtomicBool::new(false));
    let tcti = host.proxy_tpm(move |command| {
        let is_due = command.code() == CREATE_PRIMARY && command.number(10) == ENDORSEMENT;
        (is_due && !has_failed.swap(true, SeqCst)).then(|| tpm_reply(NV_UNAVAILABLE, &[]))
    });
    let key = || lab.envelope(&host)["configuration"]["endorsement_key"].clone();
    host.install(Version::Released);
    enrol(&lab, &host, &tcti);
    assert!(key().is_null());
    host.kill();
    host.install(Version::Current);
    start(&host, &tcti);
    eventually(key, |key| key.is_string());
    assert_unlocks(&lab, &host, &tcti);
}

#[test]
fn a_tpm_with_passwords_enrols_and_is_unlocked() {
    let (lab, _first) = Lab::with_cluster("");
    for (shared_key, passwords) in [("rsa2048", "o"), ("", "e"), ("ecc256", "oe")] {
        let host = lab.host_from("vendor");
        if !shared_key.is_empty() {
            host.tpm2(&format!("createprimary -C o -G {shared_key}:aes128cfb {STORAGE_KEY}"));
            host.tpm2("evictcontrol -C o -c srk.ctx 0x81000001");
        }
        passwords
            .chars()
            .for_each(|hierarchy| drop(host.tpm2(&format!("changeauth -c {hierarchy} secret"))));
        let checked = host.hearthd(&format!("check --machine --tpm {}", host.tcti())).stdout;
        assert_eq!(
            checked.contains("has an endorsement password"),
            passwords.contains('e'),
            "{checked}"
        );
        enrol(&lab, &host, &host.tcti());
        assert_eq!(lab.node(&host)["tpm"]["ek_issuer"].is_string(), passwords == "o");
        assert_unlocks(&lab, &host, &host.tcti());
        host.kill();
    }

    let host = lab.host();
    host.tpm2("changeauth -c o secret");
    host.start_from(&lab.token_file("--auto-approve"));
    host.wait_reason(&["owner password", "0x81000001", "clear the TPM"]);
    assert!(host.fingerprint().is_empty());
}

#[test]
fn a_tpm_with_no_ecc_enrols_and_is_unlocked() {
    let (lab, _first) = Lab::with_cluster("");
    let host = lab.host();
    let tcti =
        host.proxy_tpm(|command| command.makes_ecc_key().then(|| tpm_reply(NO_SUCH_TYPE, &[])));
    enrol(&lab, &host, &tcti);
    assert_eq!(lab.node(&host)["tpm"]["ek_kind"], "rsa-2048");
    assert_unlocks(&lab, &host, &tcti);
}

#[test]
fn a_slow_sole_member_is_unlocked_by_its_name_and_makes_each_key_once() {
    let (lab, host) = Lab::with_cluster("");
    let made = Arc::new(AtomicUsize::new(0));
    let count = made.clone();
    let tcti = host.proxy_tpm(move |command| {
        if command.code() == CREATE_PRIMARY {
            count.fetch_add(1, SeqCst);
            std::thread::sleep(Duration::from_millis(2500));
        }
        None
    });
    host.update_firmware(7);
    start(&host, &tcti);
    host.wait_phase("locked");
    assert_eq!(lab.json("node unlock node-1")["nodes"][0]["name"], "node-1");
    host.wait_phase("running");
    eventually(|| lab.node(&host), |node| node["attested"] == true);
    assert_eq!(made.load(SeqCst), 3);
}

#[test]
fn a_certificate_in_the_high_range_is_found_although_the_tpm_has_a_newer_property() {
    let (lab, _first) = Lab::with_cluster("--tpm-mode required");
    lab.sh("openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=vendor -keyout ca.key -out ca.pem");
    lab.json("attestation trust add --ca ca.pem");
    let policy = data_encoding::HEXLOWER
        .decode(b"ca3d0a99a2b93906f7a3342414efcfb3a385d44cd1fd459089d19b5071c0b7a0");
    let own_template = "-L policy -a fixedtpm|fixedparent|sensitivedataorigin|userwithauth|adminwithpolicy|restricted|decrypt";
    for (index, kind, make) in [
        (
            "0x1c00012",
            "rsa-2048",
            format!("createprimary -C e -G rsa2048:aes128cfb {own_template}"),
        ),
        ("0x1c00014", "p-256", format!("createprimary -C e -G ecc256:aes128cfb {own_template}")),
        ("0x1c0001c", "rsa-3072", "createek -G rsa3072".into()),
    ] {
        let host = lab.host();
        host.write("policy", policy.as_ref().unwrap());
        host.tpm2(&format!("{make} -c ek.ctx"));
        host.tpm2("readpublic -c ek.ctx -f pem -o ek.pem");
        lab.sh(&format!(
            "openssl x509 -new -force_pubkey {0}/ek.pem -subj /CN=tpm -CA ca.pem -CAkey ca.key -outform der -out {0}/ek.der",
            host.name()
        ));
        host.write_index(index, &host.read("ek.der"));
        // A TPM gives all of its properties that fit, if it is asked for more than one.
        let tcti = host.proxy_tpm(|command| {
            let asks_for_several = command.code() == GET_CAPABILITY
                && command.number(10) == 6
                && command.number(18) > 1;
            asks_for_several
                .then(|| tpm_reply(0, &[0, 0, 0, 0, 6, 0, 0, 0, 1, 0, 0, 1, 0x2f, 0, 0, 0, 0]))
        });
        enrol(&lab, &host, &tcti);
        let tpm = &lab.node(&host)["tpm"];
        assert!(tpm["ek_kind"] == kind && tpm["trusted_by"].is_string(), "{tpm}");
        let added = lab
            .json(&format!("attestation trust add --trust-only --ek-cert {}/ek.der", host.name()));
        assert_eq!(added["entries"][0]["subject"], tpm["ek_hash"]);
        host.kill();
    }
    lab.ctl("attestation trust add --ek-cert ca.pem").fails(2, &["use --ca"]);
    lab.ctl("attestation trust add --ek-cert ca.key").fails(2, &["has no certificate"]);
    let nothing = hearth_pki::sha256_hex(&[]);
    lab.ctl(&format!("attestation trust add --ek {nothing}")).fails(2, &["no bytes", "--ek-cert"]);
}

#[test]
fn a_permit_and_an_unlock_work_after_the_passwords_are_removed() {
    let (lab, _first) = Lab::with_cluster("");
    let host = lab.host();
    host.tpm2(&format!("createprimary -C o -G rsa2048:aes128cfb {STORAGE_KEY}"));
    host.tpm2("evictcontrol -C o -c srk.ctx 0x81000001");
    ["o", "e"]
        .into_iter()
        .for_each(|hierarchy| drop(host.tpm2(&format!("changeauth -c {hierarchy} secret"))));
    enrol(&lab, &host, &host.tcti());
    let key = || lab.envelope(&host)["configuration"]["endorsement_key"].clone();
    let substitute = key();
    host.kill();
    ["o", "e"]
        .into_iter()
        .for_each(|hierarchy| drop(host.tpm2(&format!("changeauth -c {hierarchy} -p secret"))));
    lab.json("node forget-tpm --yes node-2");
    host.start();
    eventually(key, |key| *key != substitute);
    lab.json("node reseal node-2 --next-boot");
    host.update_firmware(7);
    host.start();
    host.wait_well();
    eventually(|| lab.node(&host), |node| node["tpm"]["reseal_expires"].is_null());
    host.update_firmware(7);
    host.start();
    lab.wait_health(&host, "locked");
    lab.json("node unlock node-2");
    host.wait_well();
}
