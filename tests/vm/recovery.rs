//! `ctl node recover` and `ctl node reset`: every recovery, with no rescue system.

use std::os::unix::fs::FileExt;

use serde_json::json;

use crate::harness::*;
use crate::rig::*;

/// While the EFI partition has the file `crash`, `hearthd` dies at the worst moment of a restore.
const CRASH: &str =
    r#"HEARTH_TEST_ARM=/efi/crash HEARTH_TEST_CRASH="restore: old store removed#1""#;
const ARM: &str = "echo >crash; mcopy -i vm-1/disk.img@@1M crash ::";
const DISARM: &str = "mdel -i vm-1/disk.img@@1M ::crash";

/// Waits for the boot that follows a recovery, and for a phase in it.
#[track_caller]
fn wait_restart(guest: &Guest, boots: usize, phase: &str) {
    let is_there = |console: String| {
        let boot = console.split("hearth: init starts the node").nth(boots).unwrap_or_default();
        boot.lines().any(|line| line.split_whitespace().eq(["Phase:", phase]))
    };
    eventually(|| (boots, phase, is_there(guest.console())), |(_, _, is_there)| *is_there);
}

fn fingerprint(guest: &Guest) -> String {
    let shown = eventually(|| guest.field("Machine"), Option::is_some);
    shown.unwrap().replace("fingerprint ", "")
}

#[test]
fn ctl_recovers_a_member_from_a_new_tpm_and_restores_its_cluster() {
    with_rig(|rig| {
        rig.dnsmasq("");
        rig.init("--storage encrypted");
        run(rig.build_command("--config first.toml --out hearth.img").args(["--cmdline", CRASH]))
            .succeeds();
        let guest = rig.guest(1, "hearth.img");
        let at = format!("--node-address {} --timeout 6m", guest.address());
        guest.boot();
        rig.json(&format!("takeownership --endpoint {} --timeout 6m", guest.address()));
        guest.wait_line(&["the node file is erased"]);
        let (id, old_tpm) = (guest.field("Node").unwrap(), fingerprint(&guest));
        rig.json("node label vm-1 kept=yes --timeout 5m");
        rig.json("backup create --out backup.age --timeout 5m");
        guest.cut_power();

        rig.sh("rm -r vm-1/tpm");
        rig.sh(ARM);
        guest.boot();
        guest.wait_phase("locked");
        let new_tpm = fingerprint(&guest);
        let other_key = hearth_pki::RecoveryKey::generate().to_file();
        std::fs::write(rig.path("other.key"), other_key.as_bytes()).unwrap();
        let recover = |flags: &str| rig.ctl(&format!("-o json node recover {at} {flags}"));
        let refused = |flags: &str, words: &[&str]| {
            rig.ctl(&format!("node recover {at} {flags}")).fails(1, words);
        };
        refused("--recovery-key other.key", &["another recovery key"]);
        refused("", &["nothing was sent", &new_tpm]);
        refused(&format!("--fingerprint {old_tpm}"), &["nothing was sent"]);
        refused(&format!("--from backup.age --fingerprint {new_tpm}"), &["blank machine"]);
        for (flags, words) in [("", "with --node"), ("--node vm-2", "--node names another")] {
            rig.ctl(&format!("node recover {at} --fingerprint {new_tpm} {flags}"))
                .fails(2, &[words]);
        }
        let sealed = recover(&format!("--fingerprint {new_tpm} --node {id}")).succeeds().json();
        assert_eq!(sealed["node_id"], id);
        assert!(!guest.shows("\"spare\""));
        wait_restart(&guest, 2, "running");
        assert_eq!(rig.describe(&guest)["tpm"]["sealed_pcrs"], json!([4, 7, 11, 12]));

        // The new TPM is now in the envelope, and is proof enough.
        refused("--sole-member --node vm-1", &["the outcome is not known"]);
        let power_cycle = |meanwhile: &str| {
            guest.cut_power();
            rig.sh(meanwhile);
            guest.boot();
        };
        power_cycle(DISARM);
        guest.wait_line(&["a restore was cut off"]);
        assert_eq!(recover("--sole-member --node vm-1").succeeds().json()["epoch"], 2);
        wait_restart(&guest, 2, "running");
        assert_eq!(rig.describe(&guest)["labels"]["kept"], "yes");

        rig.ctl(&format!("node reset {at} --confirm vm-2")).fails(2, &["nothing was wiped"]);
        assert_eq!(rig.json(&format!("node reset {at} --confirm {id}"))["fingerprint"], new_tpm);
        assert!(guest.partition(4)[..16 << 20] == vec![0; 16 << 20]);
        power_cycle(ARM);
        guest.wait_line(&["this machine is blank"]);
        refused("--from backup.age", &["nothing was sent"]);

        // The first try leaves a volume whose key is lost.
        let restore = format!("--from backup.age --epoch 3 --fingerprint {new_tpm}");
        refused(&restore, &["the outcome is not known"]);
        power_cycle(DISARM);
        guest.wait_line(&["this machine is blank"]);
        let restored = recover(&restore).succeeds().json();
        wait_restart(&guest, 2, "running");
        assert_eq!(restored["node_id"], guest.field("Node").unwrap());
        assert_eq!(rig.json(&format!("node describe {id} --timeout 5m"))["labels"]["kept"], "yes");
        assert_eq!(rig.json("cluster status --timeout 5m")["epoch"], 3);
    });
}

#[test]
fn ctl_reseals_a_worker_and_resets_it_to_enrol_again() {
    with_rig(|rig| {
        rig.dnsmasq("");
        let _first = rig.cluster_at_gateway();
        rig.ctl(&format!("node recover --node-address {GATEWAY}")).fails(1, &["not an image"]);
        rig.json("token create --auto-approve --out join.toml");
        rig.build("--config join.toml --out hearth.img");
        let guest = rig.guest(1, "hearth.img");
        let at = format!("--node-address {} --timeout 6m", guest.address());
        guest.boot();
        guest.wait_line(&["the node file is erased"]);
        let id = guest.field("Node").unwrap();

        rig.ctl(&format!("node recover {at} --sole-member")).fails(1, &["no consensus member"]);
        assert_eq!(rig.json(&format!("node recover {at}"))["node_id"], id);
        wait_restart(&guest, 2, "running");

        rig.json("node suspend vm-1 --yes");
        rig.ctl(&format!("node recover {at}")).fails(1, &["suspended", "nothing was sent"]);
        rig.json("node resume vm-1");

        // Both headers of the volume are lost.
        let disk = std::fs::File::options().write(true).open(guest.disk()).unwrap();
        disk.write_all_at(&[7; 1 << 16], guest.extent(4).0).unwrap();
        let efi = guest.partition(1);
        rig.json(&format!("node reset {at} --confirm vm-1 --config join.toml"));
        rig.json(&format!("node decommission --yes {id}"));
        wait_restart(&guest, 3, "running");
        let new = guest.field("Node").unwrap();
        assert_ne!(new, id);
        assert_eq!(rig.json(&format!("node describe {new}"))["state"], "up");
        assert!(guest.partition(1) == efi);
    });
}
