//! What the firmware's event log says of a boot.

use hearth_pki::{sha256, sha256_hex};
use serde_json::json;

use crate::harness::*;

const VARIABLE: u32 = 0x8000_0001;
const PROGRAM: u32 = 0x8000_0003;
/// As large as a real list.
const DBX_BYTES: usize = 40_000;

/// A boot of a machine. Each number stands for the contents of a part.
#[derive(Clone, Copy)]
struct Boot {
    db: u8,
    dbx: u8,
    kernel: u8,
    shim: [u8; 32],
}

const USUAL: Boot = Boot { db: 1, dbx: 1, kernel: 1, shim: [9; 32] };

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

impl Boot {
    /// Each with its PCR, kind, digest and data.
    fn events(self) -> [(u32, u32, [u8; 32], Vec<u8>); 4] {
        let list = |name: &str, value: &[u8]| {
            let vendor = hearth_model::image::guid_bytes(0xd719b2cb_3d3a_4596_a3bc_dad00e67656f);
            let [name_length, length] =
                [name.len(), value.len()].map(|length| (length as u64).to_le_bytes());
            let data = [&vendor[..], &name_length, &length, &utf16(name), value].concat();
            (7, VARIABLE, sha256(&data), data)
        };
        let path = utf16("\\EFI\\debian\\shimx64.efi\0");
        let shim =
            [&[0; 32][..], &[4, 4, path.len() as u8 + 4, 0], &path, &[0x7f, 0xff, 4, 0]].concat();
        [
            list("db", &[self.db]),
            list("dbx", &vec![self.dbx; DBX_BYTES]),
            (4, PROGRAM, self.shim, shim),
            (4, PROGRAM, [self.kernel; 32], Vec::new()),
        ]
    }

    fn log(self) -> Vec<u8> {
        let mut log =
            [&[0; 28][..], &[32, 0, 0, 0], &[0; 24], &[1, 0, 0, 0, 11, 0, 32, 0]].concat();
        for (pcr, kind, digest, data) in self.events() {
            let [pcr, kind, banks, length] =
                [pcr, kind, 1, data.len() as u32].map(u32::to_le_bytes);
            log.extend([&pcr[..], &kind, &banks, &[11, 0], &digest, &length, &data].concat());
        }
        log
    }

    fn run(self, host: &Host) {
        self.run_with_log(host, self);
    }

    fn run_with_log(self, host: &Host, logged: Self) {
        host.cut_power();
        for (pcr, _, digest, _) in self.events() {
            host.tpm2(&format!(
                "pcrextend {pcr}:sha256={}",
                data_encoding::HEXLOWER.encode(&digest)
            ));
        }
        let log = host.write("event-log", &logged.log());
        host.start_with(|run| run.arg("--tpm-event-log").arg(log));
    }

    fn enrol(self, lab: &Lab) -> Host {
        let host = lab.host();
        host.give_node_file(
            &std::fs::read(lab.token_file("--auto-approve --label shop=yes")).unwrap(),
        )
        .unwrap();
        self.run(&host);
        self.wait_saved(&host);
        host
    }

    fn wait_saved(self, host: &Host) {
        let saved = || std::fs::read(host.file("boot/event-log")).ok().map(|log| sha256_hex(&log));
        eventually(saved, |saved| *saved == Some(sha256_hex(&self.log())));
    }
}

#[test]
fn a_fleet_that_one_update_has_locked_is_unlocked_and_an_odd_machine_is_not() {
    let (lab, _first) = Lab::with_cluster("");
    let other_model = Boot { db: 2, ..USUAL };
    let [one, two, odd] = [USUAL, other_model, USUAL].map(|boot| boot.enrol(&lab));
    assert_eq!(lab.json("node unlock -l shop=yes")["changed"], false);
    let updated = Boot { dbx: 2, ..USUAL };
    updated.run(&one);
    Boot { dbx: 2, ..other_model }.run(&two);
    // Its log tells the same story, and its TPM another.
    Boot { db: 3, ..updated }.run_with_log(&odd, updated);
    one.wait_reason(&["the `dbx` list", "PCR 7 is"]);
    let [node, _, odd_node] = [&one, &two, &odd].map(|host| lab.wait_health(host, "locked"));
    assert_mentions(text(&node["reason"]), &["PCR 7 changed (the `dbx` list)"]);
    assert_eq!(odd_node["tpm"]["changes"], json!([]));

    let change = text(&node["tpm"]["change_id"]);
    lab.ctl("node unlock -l shop=yes --yes").fails(
        1,
        &["2 different changes", change, "node-2, node-3 (PCR 7 changed: the `dbx` list)"],
    );
    lab.ctl("node unlock -l shop=yes --change abc").fails(1, &["has locked no node", change]);
    let unlocked = lab.json(&format!("node unlock -l shop=yes --change {change}"));
    assert_eq!(unlocked["nodes"].as_array().unwrap().len(), 2);
    [&one, &two].into_iter().for_each(Host::wait_well);
    assert_eq!(odd.status()["phase"], "locked");

    updated.wait_saved(&one);
    Boot { db: 4, ..updated }.run(&one);
    one.wait_phase("locked");
    let unlocked = lab.json(&format!("node unlock --node-address {}", one.address()));
    assert_eq!(unlocked["nodes"][0]["changes"], json!(["the `db` list"]));
}

#[test]
fn a_node_that_fails_a_policy_is_told_what_has_changed() {
    let (lab, _first) = Lab::with_cluster("");
    let host = USUAL.enrol(&lab);
    lab.json("attestation policy add shops --from-node node-2 --pcrs 4 -l shop=yes");
    lab.json("cluster configure --set attestation=enforce");
    Boot { kernel: 2, ..USUAL }.run(&host);
    host.wait_reason(&["differs in PCR 4 (the kernel)"]);
    assert_eq!(lab.node(&host)["tpm"]["changes"], json!(["the kernel"]));
}

#[test]
fn a_daemon_warns_before_the_reboot_that_an_upgrade_will_lock_it() {
    in_own_namespaces(|| {
        let (lab, _first) = Lab::with_cluster("");
        let [dbx, shim] = [
            "/sys/firmware/efi/efivars/dbx-d719b2cb-3d3a-4596-a3bc-dad00e67656f",
            "/boot/efi/EFI/debian/shimx64.efi",
        ];
        lab.sh(&format!(
            "mount -t tmpfs none /sys/firmware; mount -t tmpfs none /boot; mkdir -p $(dirname {dbx} {shim}); cp {} {shim}",
            hearth_image::DEFAULT_STUB
        ));
        let set_dbx = |byte| std::fs::write(dbx, vec![byte; 4 + DBX_BYTES]).unwrap();
        set_dbx(1);
        let boot = Boot {
            shim: hearth_image::authenticode(std::fs::read(shim).unwrap()).unwrap(),
            ..USUAL
        };
        let host = boot.enrol(&lab);
        let flags =
            ["check", "--machine", "--tpm", &host.tcti(), "--tpm-event-log", "node-2/event-log"];
        let check = || run(lab.hearthd(&host).args(flags)).stdout;
        host.kill();
        assert_mentions(&check(), &["it gives the PCRs' values"]);
        boot.run(&host);
        host.wait_well();

        set_dbx(2);
        lab.sh(&format!("printf new | dd of={shim} bs=1 seek=5000 conv=notrunc"));
        let warned = |node: &serde_json::Value| {
            text(&node["reason"]).contains("the `dbx` list and shim changed")
        };
        assert_mentions(
            text(&eventually(|| lab.node(&host), warned)["reason"]),
            &["next boot may lock", "ctl node reseal"],
        );
        lab.json("node reseal node-2 --next-boot");
        host.wait_well();
        Boot {
            dbx: 2,
            shim: hearth_image::authenticode(std::fs::read(shim).unwrap()).unwrap(),
            ..boot
        }
        .run(&host);
        host.wait_well();
    });
}

#[test]
fn a_locked_node_cannot_make_up_its_earlier_boot() {
    let (lab, _first) = Lab::with_cluster("");
    let other_system = Boot { db: 3, ..USUAL };
    let [honest, liar, model] = [USUAL, USUAL, other_system].map(|boot| boot.enrol(&lab));
    model.kill();
    liar.kill();
    // It says that it is sealed to another system's values, and has that system's log.
    let (mut sealed, file) = (liar.stored("boot/sealed").unwrap(), liar.file("boot/sealed"));
    sealed["header"]["tpm"]["pcrs"] =
        model.stored("boot/sealed").unwrap()["header"]["tpm"]["pcrs"].take();
    let json = sealed.to_string();
    std::fs::write(file, format!("hearth sealed 1 {}\n{json}", sha256_hex(json.as_bytes())))
        .unwrap();
    std::fs::write(liar.file("boot/event-log"), other_system.log()).unwrap();
    Boot { dbx: 2, ..USUAL }.run(&honest);
    Boot { dbx: 2, ..other_system }.run(&liar);
    let [honest, liar] = [&honest, &liar].map(|host| lab.wait_health(host, "locked")["tpm"].take());
    assert_ne!(honest["change_id"], liar["change_id"]);
    assert_eq!(liar["changes"], json!([]));
}
