//! The tables for a machine's interfaces and its disk.
#![cfg(test)]

use hearth_nodefile::{Network, NodeFile};

const NETWORK: &str = include_str!("../golden/network-1-interfaces.toml");
const INSTALL: &str = include_str!("../golden/install-1.toml");

fn plan(text: &str) -> Vec<String> {
    let line = |one: hearth_nodefile::Interface| {
        let (own, carriers) = (&one.addressing, one.device.carriers().join("+"));
        let how = if one.dhcp.unwrap() { "dhcp".into() } else { format!("{:?}", own.addresses) };
        format!("{} [{carriers}] {how} {:?} {}", one.name, own.mtu, own.routes.len())
    };
    Network::parse(text.as_bytes()).unwrap().plan().into_iter().map(line).collect()
}

#[test]
fn every_default_is_worked_out_and_the_table_is_written_as_it_was_read() {
    assert_eq!(
        plan(NETWORK),
        [
            "52:54:00:00:00:02 [] [] Some(9000) 0",
            "52:54:00:00:00:01 [] [] Some(9000) 0",
            "52:54:00:00:00:03 [] [192.168.0.2/24] Some(1400) 0",
            "bond0 [52:54:00:00:00:01+52:54:00:00:00:02] [] Some(9000) 0",
            "vlan10 [bond0] dhcp Some(1400) 2",
            "storage [bond0] [10.20.0.5/24] Some(9000) 0",
        ]
    );
    let network = Network::parse(NETWORK.as_bytes()).unwrap();
    assert_eq!(Network::parse(network.to_toml().as_bytes()).unwrap(), network);
    assert!(
        !format!("{} {} {network:?}", network.to_redacted_toml(), network.to_json())
            .contains("p%40ss")
    );

    let only = "[network]\naddresses = '10.0.0.5/24'\n[network.vlan]\nid = 7\nlink = 'ETH0'";
    assert_eq!(plan(only), ["eth0 [] [] None 0", "vlan7 [eth0] [10.0.0.5/24] None 0"]);
}

#[test]
fn a_table_that_could_cut_a_machine_off_is_refused() {
    for (from, to, words) in [
        ("link = \"bond0\"\n\n", "link = \"bond1\"\n\n", "bond1 is no card's MAC address"),
        ("link = \"bond0\"\n\n", "link = \"left\"\n\n", "left is in a bond already"),
        ("00:02\"]", "00:01\"]", "listed twice"),
        ("00:02\"]", "00:03\"]", "has addresses of its own"),
        ("\"lacp\"", "\"balance-rr\"", "active-backup or lacp"),
        ("id = 20", "id = 10", "the same interface"),
        ("id = 20", "id = 4095", "1 to 4094"),
        ("\"storage\"", "\"left\"", "a name of its own"),
        ("\"storage\"", "\"eth1\"", "the cards' names"),
        ("interface = \"vlan10\"", "", "not clear which interface"),
        ("interface = \"vlan10\"", "interface = \"left\"", "name the bond"),
        ("interface = \"vlan10\"", "interface = \"enp1s0\"", "give a MAC address"),
        ("mtu = 1400", "mtu = 140", "from 1280"),
        ("10.1.0.0/16", "10.1.0.1/16", "did you mean 10.1.0.0/16"),
        ("\"10.0.0.254\"", "\"fd00::1\"", "both be IPv4"),
        ("http://shop", "socks5://shop", "HTTP CONNECT"),
    ] {
        assert!(NETWORK.contains(from), "{from}");
        let error = Network::parse(NETWORK.replace(from, to).as_bytes()).unwrap_err().to_string();
        assert!(error.contains(words) && !error.contains("p%40ss"), "{to}: {error}");
    }
}

#[test]
fn a_disk_must_meet_every_rule() {
    let file = NodeFile::parse(INSTALL.as_bytes()).unwrap();
    assert_eq!(NodeFile::parse(file.to_toml().as_bytes()).unwrap(), file);
    let (install, model) = (file.install.unwrap(), "MICRON 7450 PRO");
    assert!(install.wipe && install.matches(100_000_000_000, model, "s64fne0r8"));
    assert!(!install.matches(99_999_999_999, model, "S64FNE0R8"));
    assert!(!install.matches(1 << 40, model, "S64FNE0R80"));
    assert!(!install.matches(1 << 40, "Micron 5400", "S64FNE0R8"));
    for (from, to, words) in [
        ("\"100GB\"", "100", "with its unit"),
        ("2TiB", "2GB", "above max_size"),
        ("S64FNE0R8", " ", "is empty"),
    ] {
        let error = NodeFile::parse(INSTALL.replace(from, to).as_bytes()).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}
