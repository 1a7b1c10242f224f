//! What opens an image's disk, and what does not.

use std::os::unix::fs::FileExt;

use hearth_launcher::Firmware;
use serde_json::json;

use crate::harness::*;
use crate::rig::*;

#[test]
fn another_tpm_or_command_line_leaves_the_disk_locked_and_untouched() {
    with_rig(|rig| {
        rig.dnsmasq("");
        let _first = rig.cluster_at_gateway();
        rig.build("--out hearth.img");
        let guest = rig.guest(1, "hearth.img");
        rig.configure(&guest, &rig.token_file("--auto-approve"));
        guest.boot();
        guest.wait_line(&["the node file is erased"]);
        let id = guest.field("Node");
        rig.ctl("node poweroff vm-1").fails(2, &["--yes"]);
        rig.ctl("node reboot node-1").fails(1, &["runs hearthd as a daemon"]);
        assert_eq!(rig.json("node poweroff vm-1 --yes")["changed"], true);
        guest.wait_off();
        eventually(|| rig.describe(&guest), |node| node["health"] == "unreachable");
        rig.ctl("node reboot vm-1").fails(1, &["not connected"]);

        let stored = || {
            std::fs::write(rig.path("state"), guest.partition(3)).unwrap();
            let files =
                "for file in sealed recovery.age; do debugfs -R \"cat boot/$file\" state; done";
            (rig.sh(files), guest.partition(4))
        };
        let before = stored();
        assert!(before.0.starts_with("hearth sealed 1"));
        rig.sh("mv vm-1/tpm own-tpm");
        guest.boot();
        guest.wait_line(&["Reason:", "another TPM"]);
        guest.wait_phase("locked");
        guest.press_power_button().unwrap();
        guest.wait_off();
        assert!(stored() == before);

        // A new image goes over the old one, and takes the partition table with it.
        let changed = rig.build("--cmdline HEARTH_LOG_LEVEL=info --out changed.img");
        rig.sh("rm -r vm-1/tpm; mv own-tpm vm-1/tpm; dd if=changed.img of=vm-1/disk.img bs=1M conv=notrunc");
        guest.boot();
        guest.wait_line(&["Reason:", "the boot state has changed", "PCR 11"]);
        eventually(|| rig.describe(&guest), |node| node["health"] == "locked");
        assert!(stored() == before);

        rig.json("node unlock vm-1 --yes --timeout 5m");
        guest.wait_phase("running");
        assert_eq!(rig.json("node reboot vm-1")["changed"], true);
        eventually(|| guest.console().matches("s after the kernel").count(), |boots| *boots == 2);
        guest.wait_line(&["hearth: ready for the reboot"]);
        assert_eq!(guest.field("Node"), id);
        assert_eq!(rig.describe(&guest)["tpm"]["pcrs"]["11"], changed["pcr11"]);

        assert_mentions(&rig.luks_dump(&guest), &["0: luks2"]);
        rig.json("node decommission vm-1 --yes");
        guest.wait_phase("decommissioned");
        guest.cut_power();
        assert!(!rig.luks_dump(&guest).contains(": luks2"));
    });
}

#[test]
fn secure_boot_takes_the_signed_image_and_no_other() {
    with_rig(|rig| {
        rig.dnsmasq("");
        let _first = rig.cluster_at_gateway();
        let flags = rig.signing_flags();
        let image = rig.build(&format!("{flags} --cmdline word=original --out hearth.img"));
        let guest = rig.guest(1, "hearth.img");
        rig.configure(&guest, &rig.token_file("--auto-approve"));
        guest.boot_with(&Firmware::SecureBoot, "");
        guest.wait_line(&["Secure Boot is on"]);
        guest.wait_phase("running");
        let tpm = &rig.describe(&guest)["tpm"];
        assert_eq!([&tpm["sealed_pcrs"], &tpm["pcrs"]["11"]], [&json!([7]), &image["pcr11"]]);
        guest.cut_power();

        let at = memchr::memmem::find(&guest.partition(1), b"word=original").unwrap() as u64;
        let disk = std::fs::File::options().write(true).open(guest.disk()).unwrap();
        disk.write_all_at(b"word=tampered", guest.extent(1).0 + at).unwrap();
        guest.boot_with(&Firmware::SecureBoot, "");
        guest.wait_line(&["failed to load", "Access Denied"]);
        assert!(!guest.console().contains("hearth: init"));
    });
}
