//! DHCP, bonds and VLANs, and changing the network of a running node.

use crate::harness::*;
use crate::rig::*;

/// Its first card is on the switch, and so is its second. The third and the fourth lead to another guest.
const CARDS: &str = "-nic tap,ifname=second,script=no,downscript=no,model=virtio-net-pci,id=second,mac=52:54:00:00:01:02";
const BONDED: &str = r#"
[network]
[[network.link]]
name = "spare"
mac = "52:54:00:00:01:02"

[[network.bond]]
name = "uplink"
mode = "active-backup"
links = ["52:54:00:00:00:05", "spare"]
routes = [{ to = "10.88.0.0/16", via = "10.9.0.3" }]

[[network.bond]]
name = "trunk"
mode = "lacp"
links = ["52:54:00:00:02:01", "52:54:00:00:02:02"]

[[network.vlan]]
id = 20
link = "trunk"
addresses = ["10.20.0.5/24"]
mtu = 9000
"#;

/// Two cables between two guests. LACP does not cross a bridge, and needs a card that has a speed.
fn cables(side: u8) -> String {
    let cable = |number: u8| {
        let [own, other] = [side, 5 - side].map(|side| format!("127.0.0.1:70{side}{number}"));
        format!(
            "-netdev socket,id=cable{number},udp={other},localaddr={own} -device virtio-net-pci,netdev=cable{number},speed=1000,duplex=full,mac=52:54:00:00:0{side}:0{number}"
        )
    };
    [1, 2].map(cable).join(" ")
}

#[test]
fn a_running_node_takes_bonds_and_a_vlan_and_goes_back_from_settings_that_cut_it_off() {
    with_rig_alone(|rig| {
        rig.dnsmasq(
            "--dhcp-host=52:54:00:00:00:05,vm-5,10.9.0.15,infinite --dhcp-option=26,1400 --enable-ra \
             --dhcp-option=121,0.0.0.0/0,10.9.0.1,10.77.0.0/16,10.9.0.2 --dhcp-range=fd09::100,fd09::1ff,64,2m",
        );
        let _first = rig.cluster_at_gateway();
        rig.build("--out hearth.img");
        let (guest, peer) = (rig.guest(5, "hearth.img"), rig.guest(2, "hearth.img"));
        rig.sh("ip tuntap add second mode tap; ip link set second master switch up");
        rig.configure(&guest, &rig.token_file("--auto-approve"));
        let mut shell = rig.boot_init(&guest, &format!("{CARDS} {}", cables(2)));
        let mut far_end = rig.boot_rescue(&peer, "", &cables(3));
        guest.wait_phase("running");
        guest.wait_line(&["has fd09::1", "from DHCP for IPv6"]);
        assert_mentions(
            &shell.ok("ip route"),
            &["default via 10.9.0.1", "10.77.0.0/16 via 10.9.0.2"],
        );
        assert_mentions(
            &shell.ok("ip -o address | grep 10.9.0.15; ip link"),
            &["valid_lft forever", "mtu 1400"],
        );

        let apply = |settings: &str, flags: &str| {
            std::fs::write(rig.path("network.toml"), settings).unwrap();
            rig.ctl(&format!("-o json node network vm-5 --apply network.toml {flags}"))
        };
        assert_eq!(apply(BONDED, "--revert-after 4m").succeeds().json()["changed"], true);
        assert_eq!(apply(BONDED, "").succeeds().json()["changed"], false);
        assert_mentions(&shell.ok("ip route"), &["10.88.0.0/16 via 10.9.0.3 dev uplink"]);
        assert_mentions(&shell.ok("cat /var/lib/hearth/boot/network.toml"), &["active-backup"]);
        far_end.ok(
            r#"/usr/sbin/modprobe -a bonding 8021q; cd /sys/class/net; echo +bond >bonding_masters
               echo 802.3ad >bond/bonding/mode; echo 100 >bond/bonding/miimon; echo fast >bond/bonding/lacp_rate
               for card in eth*; do if grep -q :03: $card/address; then ip link set $card down; echo +$card >bond/bonding/slaves; fi; done
               ip link set bond mtu 9000 up; ip link add link bond name tagged type vlan id 20
               ip address add 10.20.0.6/24 dev tagged; ip link set tagged up"#,
        );
        eventually(
            || far_end.run("ping -c 1 -W 2 -s 8000 10.20.0.5").code,
            |code| *code == Some(0),
        );
        eventually(
            || shell.ok("cat /sys/class/net/trunk/bonding/ad_num_ports"),
            |ports| ports == "2",
        );

        let active = shell.ok(
            "cd /sys/class/net; cat $(cat uplink/bonding/active_slave)/bonding_slave/perm_hwaddr",
        );
        let cable = if active.ends_with("01:02") { "second" } else { "first" };
        guest
            .ask(&format!(
                r#"{{"execute":"set_link","arguments":{{"name":"{cable}","up":false}}}}"#
            ))
            .unwrap();
        eventually(|| shell.run("ping -c 1 -W 2 10.9.0.1").code, |code| *code == Some(0));

        // A wrong address, and then a wrong proxy, which leaves the old connection standing.
        for wrong in [
            "[network]\naddresses = '10.66.0.5/24'",
            &BONDED.replace("[network]", "[network]\nproxy = 'ann:secret@10.9.0.1:9'"),
        ] {
            let undone = || guest.console().matches("the former ones are back").count();
            let before = undone();
            apply(wrong, "--revert-after 20s").fails(1, &["former"]);
            eventually(undone, |count| *count > before);
            let now = eventually(|| rig.ctl("node network vm-5"), |ran| ran.code == Some(0)).stdout;
            assert!(now.contains("uplink") && !now.contains("proxy"), "{now}");
        }
        assert!(
            !guest.console().contains("secret")
                && rig.audit("").iter().any(|entry| entry.contains("node.network"))
        );
    });
}
