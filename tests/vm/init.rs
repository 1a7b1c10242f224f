//! `hearthd` as PID 1: processes, the network and the clock.

use jiff::Timestamp;

use crate::harness::*;
use crate::rig::*;
use crate::shell::Shell;

const DEAD_BATTERY: &str = "-rtc base=2001-01-01";
const STATIC: &str = r#"
[network]
interface = "52:54:00:00:00:01"
hostname = "vm-1"
addresses = ["10.9.0.77/24", "fd09::77/64"]
gateways = ["10.9.0.1", "fd09::1"]
dns = ["fd09::1"]
"#;

#[track_caller]
fn assert_on_time(shell: &mut Shell) {
    let before = Timestamp::now().as_second();
    let theirs: i64 = shell.ok("date +%s").parse().unwrap();
    assert!(
        (before - 60..Timestamp::now().as_second() + 60).contains(&theirs),
        "{theirs} at {before}"
    );
}

#[test]
fn a_static_node_takes_its_time_from_the_cluster_and_init_outlasts_faults() {
    with_rig(|rig| {
        let dnsmasq = rig.dnsmasq("");
        let first = rig.cluster_at_gateway();
        let file = rig.token_file("--auto-approve");
        let text = std::fs::read_to_string(&file).unwrap().replace(GATEWAY, "curator.test");
        std::fs::write(&file, text + STATIC).unwrap();
        rig.build("--out hearth.img");
        let guest = rig.guest(1, "hearth.img");
        rig.configure(&guest, &file);
        let mut shell = rig.boot_init(&guest, DEAD_BATTERY);
        guest.wait_line(&["the node file is erased"]);
        guest.wait_line(&["the clock is set", "the curator at curator.test"]);
        assert_on_time(&mut shell);
        assert_mentions(&first.log(), &["(vm-1) registers from [fd09::77]"]);
        assert_mentions(
            &shell.ok("ip route; ip -6 route"),
            &["default via 10.9.0.1", "default via fd09::1"],
        );
        assert_eq!(rig.describe(&guest)["address"], "10.9.0.77:7835");
        assert!(!std::fs::read_to_string(dnsmasq.log_file()).unwrap().contains("DHCPDISCOVER"));

        let limits =
            shell.ok("for pid in $(pidof hearthd); do grep 'open files' /proc/$pid/limits; done");
        assert_eq!(limits.matches("524288").count(), 2, "{limits}");

        // A zombie would keep its directory.
        let orphan = shell.ok("(sleep 1 >/dev/null 2>&1 & echo $!)");
        eventually(|| shell.run(&format!("test -d /proc/{orphan}")).code, |code| *code == Some(1));
        shell.ok("kill -9 $(pidof hearthd | tr ' ' '\\n' | grep -vx 1)");
        guest.wait_line(&["hearth: hearthd was ended by signal 9; starting again"]);
        eventually(|| guest.console().matches("s after the kernel").count(), |runs| *runs == 2);
        eventually(|| shell.run("cat /var/lib/hearth/boot/clock").code, |code| *code == Some(0));
        guest.press_power_button().unwrap();
        guest.wait_off();

        // It has no node file now, and no curator to ask for the time.
        first.kill();
        let mut shell = rig.boot_init(&guest, DEAD_BATTERY);
        guest.wait_line(&["the clock is set", "the last time that was saved"]);
        guest.wait_line(&["Addresses: 10.9.0.77/24 fd09::77/64"]);
        assert!(shell.ok("date +%Y").parse::<u32>().unwrap() > 2025);
    });
}

#[test]
fn a_blank_machine_says_what_it_lacks_and_follows_dhcp_and_ntp() {
    with_rig(|rig| {
        rig.build("--out hearth.img");
        let guest = rig.guest(1, "hearth.img");
        let mut shell = rig.boot_init(&guest, DEAD_BATTERY);
        guest.wait_line(&["Reason:", "no DHCP server answers on eth0 (52:54:00:00:00:01)"]);

        // -x leaves this machine's clock alone.
        std::fs::write(
            rig.path("chrony.conf"),
            "local stratum 8\nallow\ncmdport 0\npidfile /run/chronyd.pid\n",
        )
        .unwrap();
        rig.serve("chronyd", "-d -x -u root -f chrony.conf");
        let options = format!(
            "--dhcp-option=option:ntp-server,{GATEWAY} --dhcp-option=option:T1,5 --dhcp-authoritative"
        );
        // dnsmasq's first option is the message's type, and 5 grants an address.
        rig.sh("nft 'add table ip t; add chain ip t c { type filter hook output priority 0; }; \
                add rule ip t c udp sport 67 @th,1984,24 0x350105 drop'");
        let dnsmasq = rig.dnsmasq(&options);
        // A cable that is plugged in again does not wait for the client's next try.
        for (is_up, words) in [(false, "there is no link on eth0"), (true, "does not grant it")] {
            let arguments = format!(r#"{{"name":"virtio-net-pci.0","up":{is_up}}}"#);
            guest.ask(&format!(r#"{{"execute":"set_link","arguments":{arguments}}}"#)).unwrap();
            guest.wait_line(&[words]);
        }
        rig.sh("nft flush ruleset");
        guest.wait_line(&["Addresses: 10.9.0.11/24"]);
        guest.wait_line(&["the clock is set", "the NTP server 10.9.0.1"]);
        assert_on_time(&mut shell);
        guest.wait_line(&["Reason:", "this machine is blank, and has no node file"]);
        assert_eq!(shell.ok("hostname; cat /etc/resolv.conf"), "vm-1\nnameserver 10.9.0.1");

        let count =
            |word| std::fs::read_to_string(dnsmasq.log_file()).unwrap().matches(word).count();
        let (discoveries, leases) = (count("DHCPDISCOVER"), count("DHCPACK"));
        eventually(|| count("DHCPACK"), |renewed| *renewed >= leases + 2);
        assert_eq!(count("DHCPDISCOVER"), discoveries);
    });
}
