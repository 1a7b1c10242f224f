//! Installers: from a CD drive, a stick, PXE and HTTP.

use hearth_launcher::Firmware;

use crate::rig::*;

const FOUR_K: &str = "-global virtio-blk-device.logical_block_size=4096 -global virtio-blk-device.physical_block_size=4096";
/// OVMF removes every boot entry for a disk that has no place in QEMU's order.
const SECOND_DISK: &str = "-drive if=none,id=second,format=raw,file=second.img -device nvme,drive=second,serial=S123,bootindex=2";

/// Also makes a guest whose two disks are blank.
fn build(rig: &Rig, table: &str, flags: &str) -> Guest {
    let file = std::fs::read_to_string(rig.token_file("--auto-approve")).unwrap();
    std::fs::write(rig.path("install.toml"), format!("{file}\n[install]\n{table}")).unwrap();
    rig.build(&format!("--config install.toml {flags}"));
    let guest = rig.guest(1, "/dev/null");
    rig.sh("truncate -s 2G vm-1/second.img");
    guest
}

fn boot_from_network(guest: &Guest, more: &str) {
    let flags = format!(
        "-netdev tap,id=net,ifname=vm-1,script=no,downscript=no {SECOND_DISK} {more} \
         -fw_cfg name=opt/org.tianocore/IPv6PXESupport,string=n \
         -device virtio-net-pci,netdev=net,mac=52:54:00:00:00:01,romfile=,bootindex=0"
    );
    guest
        .start(&Firmware::Uefi, &flags.split_whitespace().map(Into::into).collect::<Vec<_>>())
        .unwrap();
}

#[test]
fn a_cd_installs_once_on_large_sectors_although_it_may_wipe_and_stays_in_the_drive() {
    with_rig(|rig| {
        rig.dnsmasq("");
        let _first = rig.cluster_at_gateway();
        let guest = build(rig, "max_size = '1.5GB'\nwipe = true", "--format iso --out hearth.iso");
        let drive = "-drive if=none,id=cd,media=cdrom,file=../hearth.iso -device ide-cd,drive=cd,bootindex=0";
        guest.boot_with(&Firmware::Uefi, &format!("{drive} {FOUR_K} {SECOND_DISK}"));
        guest.wait_line(&["Hearth is installed on vda"]);
        guest.wait_line(&["the node file is erased"]);
        let id = guest.field("Node");
        guest.cut_power();
        guest.boot_with(&Firmware::Uefi, &format!("{drive} {FOUR_K} {SECOND_DISK}"));
        guest.wait_line(&["has Hearth already"]);
        guest.wait_phase("running");
        assert_eq!(guest.field("Node"), id);
        assert_eq!(rig.sh("stat -c %b vm-1/second.img"), "0\n");
    });
}

#[test]
fn a_stick_refuses_two_disks_that_match() {
    with_rig(|rig| {
        let _first = rig.cluster_at_gateway();
        let guest = build(rig, "", "--format iso --out hearth.iso");
        rig.sh("truncate -s 4G hearth.iso");
        let stick = "-device qemu-xhci -drive if=none,id=stick,format=raw,file=../hearth.iso -device usb-storage,drive=stick,bootindex=0";
        guest.boot_with(&Firmware::Uefi, &format!("{stick} {SECOND_DISK}"));
        guest.wait_line(&["2 disks match [install]", "serial S123"]);
        assert_eq!(rig.sh("stat -c %b vm-1/disk.img vm-1/second.img"), "0\n0\n");
    });
}

#[test]
fn pxe_leaves_a_disk_that_has_data() {
    with_rig(|rig| {
        let _first = rig.cluster_at_gateway();
        let guest = build(rig, "model = 'qemu nvme'", "--format efi --out hearth.efi");
        rig.sh("install -D -m 644 hearth.efi /run/tftp/hearth.efi");
        rig.dnsmasq("--enable-tftp --tftp-root=/run/tftp --dhcp-boot=hearth.efi");
        let before = rig.sh("mke2fs -q vm-1/second.img; head -c 4M vm-1/second.img | sha256sum");
        boot_from_network(&guest, "");
        guest.wait_line(&["cannot install on nvme0n1", "it has data", "wipe = true"]);
        assert_eq!(rig.sh("head -c 4M vm-1/second.img | sha256sum"), before);
        rig.ctl("artifact push system:1 hearth.efi").fails(2, &["this is an installer"]);
    });
}

#[test]
fn http_overwrites_the_disk_that_it_is_told_to() {
    with_rig(|rig| {
        let _first = rig.cluster_at_gateway();
        let guest = build(rig, "serial = 's123'\nwipe = true", "--format efi --out hearth.efi");
        rig.dnsmasq(
            "--dhcp-vendorclass=set:http,HTTPClient --dhcp-option-force=tag:http,60,HTTPClient \
             --dhcp-boot=tag:http,http://10.9.0.1:8080/hearth.efi",
        );
        rig.serve("busybox", "httpd -f -p 10.9.0.1:8080");
        rig.sh("mke2fs -q vm-1/second.img");
        boot_from_network(&guest, "-fw_cfg name=opt/org.tianocore/IPv4PXESupport,string=n");
        guest.wait_line(&["Hearth is installed on nvme0n1"]);
        guest.wait_phase("running");
        assert_eq!(rig.sh("stat -c %b vm-1/disk.img"), "0\n");
    });
}
