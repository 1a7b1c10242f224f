//! Machines that are not QEMU at its best: their clocks, boot orders, disks and firmware files.

use hearth_launcher::Firmware;
use serde_json::json;

use crate::harness::*;
use crate::rig::*;

#[test]
fn a_clock_that_is_years_ahead_and_an_empty_drive_strand_no_node() {
    with_rig(|rig| {
        rig.dnsmasq("");
        let _first = rig.cluster_at_gateway();
        rig.build("--sector-size 4096 --out hearth.img");
        let guest = rig.guest(1, "hearth.img");
        rig.configure(&guest, &rig.token_file(""));
        let machine = "-smbios type=1,manufacturer=Acme,product=Till,serial=SN7 -global virtio-blk-device.serial=D42 \
                       -global virtio-blk-device.logical_block_size=4096 -global virtio-blk-device.physical_block_size=4096";
        guest.boot_with(&Firmware::Uefi, &format!("{machine} -rtc base=2046-01-01"));
        guest.wait_phase("awaiting-approval");
        let own = &rig.describe(&guest)["inventory"];
        assert_eq!([&own["vendor"], &own["model"], &own["serial"]], ["Acme", "Till", "SN7"]);
        assert_eq!(
            own["disks"],
            json!([{"name": "vda", "model": null, "serial": "D42", "bytes": 1 << 30}])
        );
        assert_eq!(
            own["cards"],
            json!([{"name": "eth0", "mac": "52:54:00:00:00:01", "driver": "virtio_net"}])
        );
        rig.json("node approve vm-1");
        guest.wait_line(&["the hardware clock is set too"]);
        guest.wait_line(&["also opens after failed attempts"]);
        rig.json("node reboot vm-1");
        eventually(|| guest.console().matches("s after the kernel").count(), |boots| *boots == 2);
        let console = guest.console();
        assert!(!console.rsplit("init starts the node").next().unwrap().contains("2046-"));

        let loader = || rig.describe(&guest)["tpm"]["pcrs"]["4"].clone();
        let usual = loader();
        guest.cut_power();
        guest.boot_with(&Firmware::Uefi, &format!("{machine} -device ide-cd,bootindex=0"));
        guest.wait_phase("running");
        assert_ne!(loader(), usual);
        assert_mentions(
            &rig.describe(&guest)["tpm"]["changes"].to_string(),
            &["an extra boot attempt"],
        );
    });
}

/// The firmware cannot boot from QEMU's card, so QEMU loads the kernel.
#[test]
fn an_image_has_its_modules_firmware_and_finds_itself_on_emmc() {
    with_rig(|rig| {
        rig.sh("mkdir -p firmware/rtl_nic; echo one >firmware/real; ln -s ../real firmware/rtl_nic/rtl8168h-2.fw; echo two >firmware/rtl_nic/rtl8125b-2.fw.zst");
        let (kernel, mut build) = (
            variable("HEARTH_FULL_KERNEL"),
            rig.build_command("--firmware firmware --size 1G --out card.img"),
        );
        let image = run(build
            .env("HEARTH_KERNEL", &kernel)
            .env("HEARTH_MODULES", variable("HEARTH_FULL_MODULES")))
        .succeeds()
        .json();
        assert_eq!(
            image["firmware"],
            json!(["rtl_nic/rtl8125b-2.fw.zst", "rtl_nic/rtl8168h-2.fw"])
        );
        let files = rig.sh(
            "mcopy -i card.img@@1M ::EFI/BOOT/BOOTX64.EFI system.efi; objcopy -O binary --only-section .initrd system.efi initrd
             zstd -dc initrd | busybox cpio -t",
        );
        assert_mentions(
            &files,
            &[
                "lib/firmware/rtl_nic/rtl8168h-2.fw",
                "mpi3mr.ko",
                "sp5100_tco.ko",
                "i2c-piix4.ko",
                "intel_pmc_bxt.ko",
            ],
        );
        let guest = rig.guest(1, "/dev/null");
        let direct = Firmware::Direct {
            kernel,
            initrd: rig.path("initrd"),
            command_line: "console=ttyS0 quiet".into(),
        };
        guest.boot_with(&direct, "-device sdhci-pci -drive if=none,id=card,format=raw,file=../card.img -device sd-card,drive=card");
        guest.wait_line(&["made the state and data partitions on /dev/mmcblk0"]);
    });
}
