//! `ctl image`, checked by other programs than its own.

use crate::harness::*;
use crate::rig::*;

#[test]
fn the_same_inputs_give_the_same_bytes_to_any_user() {
    with_rig(|rig| {
        rig.init("");
        let flags = format!("{} --config first.toml", rig.signing_flags());
        let image = rig.build(&format!("{flags} --out root.img"));

        // With no rights at all, from wherever the checkout is.
        let [ctl, hearthd] = ["ctl", "hearthd"].map(program);
        let [kernel, modules] = ["HEARTH_KERNEL", "HEARTH_MODULES"].map(variable);
        run(std::process::Command::new("cp")
            .arg("-rL")
            .args([ctl, hearthd, kernel.clone(), modules.clone()])
            .arg(rig.path("")))
        .succeeds();
        let [kernel, modules] =
            [kernel, modules].map(|path| path.file_name().unwrap().display().to_string());
        rig.sh(&format!(
            "chmod -R a+rwX .
             TZ=Asia/Tokyo HEARTH_CONFIG_DIR=none setpriv --reuid=65534 --regid=65534 --clear-groups \
                 ./ctl image build --kernel {kernel} --modules {modules} {flags} --out nobody.img
             cmp root.img nobody.img"
        ));

        rig.sh("mcopy -i root.img@@1M ::EFI/BOOT/BOOTX64.EFI system.efi
                sbverify --cert /usr/share/ovmf/PkKek-1-snakeoil.pem system.efi
                mtype -i root.img@@1M ::node.toml | cmp - first.toml");
        assert_eq!(image["system_size"], rig.path("system.efi").metadata().unwrap().len());
        assert_eq!(rig.sh("stat -c %a nobody.img"), "600\n");
        let guest = rig.guest(1, "root.img");
        assert_eq!(
            [guest.extent(1), guest.extent(2)],
            [(1 << 20, 256 << 20), (257 << 20, 256 << 20)]
        );
        assert!(guest.partition(2) == vec![0; 256 << 20]);

        // Another node file leaves the system as it is, and nothing of the first.
        let secret = value_in(&rig.path("first.toml"), "claim_secret");
        let pin = "0".repeat(64);
        let join = format!("[register]\nendpoints = \"10.9.0.1\"\nca_pins = \"sha256:{pin}\"\n");
        std::fs::write(rig.path("join.toml"), join).unwrap();
        for changed in [true, false] {
            assert_eq!(
                rig.json("image configure vm-1/disk.img --config join.toml")["changed"],
                changed
            );
        }
        assert!(!guest.shows(&secret));
        assert_eq!(rig.sh("stat -c %a vm-1/disk.img"), "600\n");
        std::fs::write(rig.path("slot"), guest.partition(1)).unwrap();
        rig.sh("fsck.fat -n slot; mtype -i slot ::node.toml | cmp - join.toml
                mtype -i slot ::EFI/BOOT/BOOTX64.EFI | cmp - system.efi");
    });
}

#[test]
fn bad_input_is_named_and_writes_nothing() {
    with_rig(|rig| {
        rig.sh("echo '[register]' >bad.toml; echo mine >taken.img");
        for (flags, words) in [
            ("--config bad.toml", "has no endpoints"),
            ("--kernel bad.toml", "not an x86-64 Linux kernel"),
            ("--kernel /dev/zero", "not a regular file"),
            ("--modules .", "does not hold the modules of this kernel"),
            ("--module no_such", "no module no_such"),
            ("--stub /bin/sh", "no x86-64 UEFI program"),
            ("--hearthd /bin/sh", "is not hearthd"),
            ("--etcd bad.toml", "not an x86-64 Linux program"),
            ("--cmdline é", "ASCII"),
            ("--size 10M", "from 1G"),
            ("--sign-key bad.toml", "--sign-cert"),
            ("--sign-key bad.toml --sign-cert bad.toml", "cannot sign"),
        ] {
            run(&mut rig.build_command(&format!("{flags} --out new.img"))).fails(2, &[words]);
        }
        run(&mut rig.build_command("--out taken.img")).fails(1, &["--force"]);
        rig.init("");
        rig.ctl("image configure taken.img --config first.toml")
            .fails(2, &["no image of Hearth's"]);
        assert_eq!(
            rig.sh("ls -A; cat taken.img"),
            "bad.toml\ncontexts\nfirst.toml\ntaken.img\nmine\n"
        );
    });
}
