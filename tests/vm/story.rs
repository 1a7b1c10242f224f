//! Write one image to two disks, and have a cluster.

use serde_json::json;

use crate::harness::*;
use crate::rig::*;

#[test]
fn one_image_makes_a_cluster_that_outlasts_a_power_cut() {
    with_rig(|rig| {
        rig.dnsmasq("");
        let secret = value_in(&rig.init("--storage encrypted"), "claim_secret");
        let image = rig.build("--config first.toml --program /bin/busybox --out hearth.img");
        let [first, second] = [1, 2].map(|number| rig.guest(number, "hearth.img"));
        assert!(first.shows(&secret));
        first.boot();
        let cluster =
            rig.json(&format!("takeownership --endpoint {} --timeout 6m", first.address()));

        let join = rig.token_file("--timeout 5m");
        rig.configure(&second, &join);
        second.boot();
        second.wait_phase("awaiting-approval");
        rig.json("node approve vm-2 --timeout 5m");
        rig.json("node label vm-2 kept=yes --timeout 5m");
        let guests = [&first, &second];
        guests.iter().for_each(|guest| guest.wait_line(&["the node file is erased"]));
        let ids = guests.map(|guest| guest.field("Node").unwrap());
        guests.iter().for_each(|guest| guest.cut_power());

        for secret in [secret, value_in(&join, "token")] {
            assert!(!guests.iter().any(|guest| guest.shows(&secret)));
        }
        // Every vault begins with these words.
        assert!(!guests.iter().any(|guest| guest.shows("hearth vault 1")));
        assert!(first.shows("hearth sealed 1"));
        assert_mentions(
            &rig.luks_dump(&second),
            &["hearth-volume-1", &ids[1], "aes-xts-plain64", "0: luks2"],
        );
        let table = "sfdisk --dump vm-2/disk.img | sed -n 's/.*start= *//; s/ uuid=[^,]*,//p'";
        assert_eq!(rig.sh(table), include_str!("../golden/partitions-1"));
        rig.sh("sfdisk --verify vm-1/disk.img 2>&1 | grep 'No errors detected'");

        guests.iter().for_each(|guest| guest.boot());
        for (guest, id) in guests.iter().zip(ids) {
            guest.wait_phase("running");
            let node = eventually(|| rig.describe(guest), |node| node["attested"] == true);
            assert_eq!([&node["id"], &node["storage"]], [&json!(id), &json!("encrypted")]);
            assert_eq!(node["address"], format!("{}:7835", guest.address()));
            assert_eq!(node["tpm"]["pcrs"]["11"], image["pcr11"]);
            assert_eq!(node["tpm"]["sealed_pcrs"], json!([4, 7, 11, 12]));
            let address = format!("{}/24", guest.address());
            // The console's lines come one by one, and the pin's is after the phase's.
            eventually(
                || {
                    ["Name", "Node", "Addresses", "CA pin"]
                        .map(|name| guest.field(name).unwrap_or_default())
                },
                |shown| *shown == [&guest.name, &id, &address, text(&cluster["ca_pin"])],
            );
        }
        assert_eq!(rig.describe(&second)["labels"]["kept"], "yes");

        // An image keeps the kernel's log, from the first line of each boot.
        let kernel = "node logs vm-2 --path root.roles.kernel --grep Linux --timeout 5m";
        let boots = || rig.ctl(&format!("{kernel} --since 1h")).stdout;
        eventually(boots, |lines| lines.contains("[0.000] Linux version"));
        let lines = rig.json("node inspect vm-2 kernel-log --timeout 5m");
        assert_mentions(&lines.to_string(), &["Linux version"]);
        let disks = rig.json("node inspect vm-2 disks --timeout 5m");
        assert_mentions(&disks.to_string(), &["/dev/mapper/hearth-", "written_bytes"]);

        // These are released, and only an image has them.
        for field in ["changed", "path", "size", "system_size", "kernel", "signed"] {
            assert!(image.get(field).is_some(), "{field} is not in {image}");
        }
        let tree = || rig.ctl("-o json node tree vm-2").stdout;
        let names = ["console", "devices", "power", "disk", "network", "time", "node-file"];
        eventually(tree, |tree| {
            names.iter().all(|name| tree.contains(&format!("\"root.platform.{name}\"")))
        });

        let script =
            "id -u; cat /dev/tpmrm0; ls /var/lib/hearth/boot; df .; echo over; exec sleep 9999";
        let keys = format!("selector = 'kept'\ncommand = ['busybox', 'sh', '-c', '{script}']");
        rig.apply(&format!("name = 'plain'\n{keys}"));
        rig.apply(&format!("name = 'mighty'\nuser = 'root'\n{keys}"));
        let log = || rig.ctl("node logs vm-2 --path root.roles.services").stdout;
        let log = eventually(log, |log| {
            log.contains("plain: over") && log.contains("no service as root")
        });
        assert_mentions(
            &log,
            &["plain: 65534", "Permission denied", "No such file", "/dev/mapper/hearth-"],
        );
    });
}

#[test]
fn the_demo_runs_on_virtual_machines() {
    with_rig(|rig| {
        let mut up = rig.ctl_command("-o json dev up --vm --nodes 2");
        up.envs(["HEARTH_KERNEL", "HEARTH_MODULES"].map(|name| (name, variable(name))));
        let nodes = run(&mut up).succeeds().json()["nodes"].clone();
        for (index, name) in ["node-1", "node-2"].into_iter().enumerate() {
            let seen = ["name", "health", "storage"].map(|key| text(&nodes[index][key]));
            assert_eq!(seen, [name, "healthy", "encrypted"]);
            // Any other address would lead `ctl` off this machine.
            assert!(text(&nodes[index]["address"]).starts_with("localhost:"));
        }
        eventually(|| rig.json("dev status"), |status| status["nodes"][1]["phase"] == "running");
        rig.json("dev down --purge");
        assert_eq!(processes_in(&rig.path("contexts")), [""; 0]);
    });
}
