//! Runs the commands under "From a rescue system" in `docs/images.md`.

use crate::harness::*;
use crate::rig::*;

const PAGE: &str = include_str!("../../docs/images.md");

#[test]
fn an_image_node_is_recovered_reset_and_restored_by_the_runbook() {
    with_rig(|rig| {
        let section =
            PAGE.split("\n## ").find(|section| section.starts_with("From a rescue system"));
        let blocks = section.unwrap().split("```sh\n").skip(1);
        let blocks = blocks.map(|rest| {
            rest.split("```").next().unwrap().replace("/dev/sda", "/dev/vda").replace("&&\n", "&& ")
        });
        let [reseal, sole_member, reset, restore] = &blocks.collect::<Vec<_>>()[..] else {
            panic!()
        };

        rig.dnsmasq("");
        rig.init("");
        rig.build("--config first.toml --out hearth.img");
        let guest = rig.guest(1, "hearth.img");
        guest.boot();
        rig.json(&format!("takeownership --endpoint {} --timeout 6m", guest.address()));
        guest.wait_line(&["the node file is erased"]);
        let id = guest.field("Node");
        rig.json("node label vm-1 kept=yes --timeout 5m");
        rig.json("backup create --out backup.age --timeout 5m");
        guest.cut_power();

        rig.sh("rm -r vm-1/tpm");
        let files = "contexts/default/recovery.key backup.age";
        let mut shell = rig.boot_rescue(&guest, files, "");
        assert_mentions(&shell.ok(reseal), &["is sealed again"]);
        assert_mentions(&shell.ok(sole_member), &["in epoch 2"]);
        guest.cut_power();
        guest.boot();
        guest.wait_phase("running");
        assert_eq!(guest.field("Node"), id);
        let node = rig.describe(&guest);
        assert_eq!(node["labels"]["kept"], "yes");
        assert_eq!(node["tpm"]["sealed_pcrs"], serde_json::json!([4, 7, 11, 12]));
        guest.cut_power();

        let mut shell = rig.boot_rescue(&guest, files, "");
        shell
            .run(&restore.replace("umount /mnt", ""))
            .fails(1, &["only into an empty state directory"]);
        // The copy of its key that opens in any boot state has gone.
        assert!(!shell.ok("cat /mnt/boot/sealed; umount /mnt").contains("spare"));
        shell
            .run("hearthd reset --state-dir /mnt --data-device /dev/vda4 --yes")
            .fails(1, &["names no node"]);
        assert_mentions(&shell.ok(reset), &["Wiped the node"]);
        assert!(guest.partition(4)[..16 << 20] == vec![0; 16 << 20]);
        // The lost cluster was in epoch 2, and no node is left to say so.
        shell.ok(&restore.replace("backup.age", "backup.age --epoch 3"));
        guest.cut_power();
        guest.boot();
        guest.wait_phase("running");
        assert_ne!(guest.field("Node"), id);
        let old = rig.json(&format!("node describe {} --timeout 5m", id.unwrap()));
        assert_eq!(old["labels"]["kept"], "yes");
        let new = rig.json(&format!("node describe {} --timeout 5m", guest.field("Node").unwrap()));
        assert_eq!(new["storage"], "encrypted");
    });
}
